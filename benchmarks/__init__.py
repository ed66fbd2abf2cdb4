"""safeloader's benchmarks. `python -m benchmarks --help` lists the parts.

A part is a module with a dict of `CASES` and a generator `run(cases, ...)`, which yields the title
of a table with each row. The other parameters of `run` become the part's flags, and their defaults
the flags' defaults. `common.py` has what every part uses to take turns, read memory and print.
"""
