"""`safeloader.benchmark`, which times a loader at several worker counts.

    benchmark.py    checks the arguments, and measures one row after another. Start here.
    measuring.py    times one loader, with its CPU time and memory
    streams.py      pulls batches from safeloader's loader or torch's, and counts their samples
    obstacles.py    decides whether torch's own loaders may be tried
    profiling.py    finds which lines and transforms a sample's time goes to
    results.py      the rows, the advice drawn from them, the table and the plot

psutil, rich and matplotlib are optional, so they are imported only inside the functions that use
them.
"""
