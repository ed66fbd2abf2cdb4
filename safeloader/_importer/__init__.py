"""Both sides of `share_imports`: the process that forks workers, and its keeper.

`importer` is that process. In the trainer, `shared_imports` keeps it running and asks it for
workers, and `import_list` chooses its libraries. This file imports none of them, since `safeloader
run` imports `import_list` in every Python process, and that must be quick.
"""
