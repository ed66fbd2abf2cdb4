"""What a worker is given: the dataset, and the trainer's program as it is at `iter()`.

A forked worker inherits the trainer's memory. A spawned worker has only what importing gave it, so
it would miss whatever the trainer has changed since. This package keeps one rule:

    In a worker, every name in the user's modules either has the value that it had in the trainer
    at `iter()`, or raises an error that names it when it is used.

    pickling/   `pickler.pack` makes a payload in the trainer, `store` puts it into shared memory,
                and `unpacking.unpack` loads it in a worker. The dataset is one strict pickle: if a
                part that workers read cannot be sent, the loader raises.
    state/      The values in the user's modules, and some in libraries. This is lenient: a value
                that cannot be sent raises only where it is used. Its `__init__.py` explains it.
    keeping/    Long lists and other plain data, which a warm worker keeps while they are unchanged.
    arrays/     Keeps the bytes of arrays and tensors out of the pickles.
    handles/    Open files, databases, locks and queues, which a worker opens again or shares.
    program/    Whether workers import the script, which code they run, the process's settings, and
                the guard that keeps a second import from changing files.
"""
