"""Both sides of `share_imports`: the process that forks workers, and its keeper.

    importer.py         that process. Start here.
    protocol.py         what it and the trainer tell each other
    shared_imports.py   in the trainer: keeps it running, and asks it for workers
    import_list.py      in the trainer: chooses its libraries

This file imports none of them, since `safeloader run` imports `import_list` in every Python
process, and that must be quick.
"""
