"""What runs in a worker process, which lives through many epochs and many datasets.

    entry.py        prepares the interpreter, and only then imports the loop, and with it torch
    loop.py         answers the trainer's messages until the socket closes. Start here.
    loading.py      rebuilds a dataset, clears it away, and checks that the worker is clean
    forgetting.py   undoes what an epoch has left in libraries
    cuda_guard.py   explains or defers each attempt to use CUDA
    probing.py      the `worker_init_fn` and `collate_fn` of a probe

The making of a batch is in `_batches`, since the trainer runs that too. This file must import
nothing, because `entry.py` has to run before torch is imported.
"""
