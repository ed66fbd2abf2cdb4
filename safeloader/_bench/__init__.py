"""`safeloader.benchmark`, which times a loader at several worker counts.

    benchmark.py    checks the arguments, and measures one row after another. Start here.
    measuring.py    times one loader, with its CPU time and memory
    profiling.py    finds which lines and transforms a sample's time goes to
    results.py      the rows, the advice drawn from them, the table and the plot

psutil, rich and matplotlib are optional, so they are imported only inside the functions that use
them.
"""
