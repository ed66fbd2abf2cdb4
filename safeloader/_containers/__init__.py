"""`SharedCache` and `SharedList`, which keep their contents in shared memory.

    shared_cache.py   a mapping that all processes fill, and how it reaches them
    entries.py        its keys and values as bytes
    jobs.py           how the ranks of a job find the cache of a name
    table.py          the hash table of bytes behind that mapping
    shared_list.py    a read-only sequence of pickled items

This file imports nothing, since every worker needs `shared_cache.py` and few need `shared_list.py`.
"""
