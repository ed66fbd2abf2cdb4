"""Takes batches to the loader's `device=`, or into pinned memory for `pin_memory=True`.

All of this runs in the trainer, inside `iter()`, `next()` or `close()`. Workers never use CUDA.
They leave each batch in shared memory, and its tensors reach a GPU in one of two ways:

    a worker's slot ------------- registered with CUDA -------------> GPU    the direct path
    any host tensor ---> a copy in torch's pinned memory -----------> GPU    the fallback

Either way the GPU reads pinned memory, so the copy can run on a side stream during the training
step. The batch that `next()` returns is nevertheless complete, and any stream may read it.
Where no more memory can be pinned, a tensor takes a plain `.to(device)` instead.

Each file uses only those below it:

    transfer.py   One epoch's batches: when each copy starts, and who waits for it. Start here.
    copying.py    One batch: moving its tensors, and the objects that have their own `to()`.
    direct.py     One tensor: whether it can go directly, and registering its slot if so.
    pinning.py    Copying a tensor into pinned memory, on several threads.
    choice.py     Checking `device=`, making the device current, and the dtypes that it takes.
    walk.py       Finding the tensors in a batch of any shape, and rebuilding it around new ones.

A mistake in the order of copies and waits gives wrong data and no error. The simulator in
`tests/cudasim` makes such mistakes show on a machine without a GPU.
"""

from safeloader._device.choice import resolve_device
from safeloader._device.transfer import Transfer, release_unused

__all__ = ["Transfer", "release_unused", "resolve_device"]
