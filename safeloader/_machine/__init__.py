"""Facts about the machine, and about the processes on it. Nothing here changes anything.

    resources.py   CPUs and memory, and what one process is using
    cgroups.py     the limits that a container sets
    ranks.py       this process's rank in a distributed job, and how many ranks share the machine

A worker imports this package before torch, which `ranks.py` needs. So this file imports nothing.
"""
