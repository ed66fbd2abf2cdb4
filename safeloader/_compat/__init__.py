"""The private names of torch and of the standard library that safeloader relies on.

A private name can change in any release. So the rest of safeloader reaches such names through this
package, where each has a public name of our own and a note on what it does. If a new version of
torch or Python breaks one, this is the place to repair it.

    cuda.py            copies to a device, sparse tensors, and keeping workers away from CUDA
    forked.py          a child of `multiprocessing` that another process forks for us
    loading.py         the insides of torch's loader, its collating and its storages
    processes.py       starting a child of `multiprocessing`
    semaphores.py      the insides of multiprocessing's locks, conditions and queues
    serialization.py   torch's file formats and Python's unpickler, for `load`
    view.py            shows torch's iterators a loader with some attributes changed

`tests/test_public.py` fails if another package names a private attribute of torch. When you rely
on a new private name, add a test of what you expect of it, so that a change shows up as a failure.

This file must import nothing, because a worker imports `processes.py` before it may import torch.
"""
