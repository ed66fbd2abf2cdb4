"""An epoch, as the trainer runs it. Nothing in this package runs in a worker.

`iter(loader)` makes the `EpochIterator` of `iterator.py`, which calls `begin_epoch` in `start.py`.
That builds a whole `Epoch`. `next()` then calls `Epoch.next_batch` in `epoch.py`, which gets each
result from one of two subclasses. Both draw their tasks from the cursor. `local_epoch.py` makes the
batch itself, and `worker_epoch.py` uses these parts:

    cursor ----tasks----> worker_epoch ---tasks---> scheduler
                             |      ^                  | commands    ^ events
                   batches   v      +-----results------v-------------+
                          iterator                   group ---borrows---> pool
                             |                         |
                             v                         v
                       training loop           a process for each worker

The scheduler decides and does no I/O, and the group does the I/O and decides nothing. So every
order of arrivals, deaths and timeouts can be tested without a process.

    arguments, options   the table of the loader's own arguments, and a loader's values for them
    tasks                a batch to be made, the queue of open tasks, and the epoch's position
    loader_state         what lasts from one epoch of a loader to the next
    delivery             pickles the dataset for workers
    running_ahead        opens more tasks behind a slow sample
    stats                each part's figures, and the user's `Stats`
    limits               how many workers fit, and when to advise `share_imports`
    pool/                the processes
    resume/              the cursor, and saved states
    scheduling/          the schedulers, and the tuner of `num_workers="auto"`
    verify/              `verify=`

This file imports nothing, since the command line reads `arguments` and must not import torch.
"""
