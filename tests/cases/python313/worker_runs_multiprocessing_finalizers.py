"""A worker that ends runs its `multiprocessing.util.Finalize` callbacks, as a forked worker does.

That is the usual way to flush something at a worker's end, and multiprocessing removes its own
semaphores by it. Since Python 3.13 the callbacks run from `atexit`. Run this on 3.13 or later.
"""

import multiprocessing.util
import os
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch

import safeloader


def flush_at_end(folder, worker):
    multiprocessing.util.Finalize(None, Path(folder, str(worker)).touch, exitpriority=1)


def flushed(cls, **options):
    with tempfile.TemporaryDirectory() as folder:
        init = partial(flush_at_end, folder)
        loader = cls(range(4), num_workers=2, worker_init_fn=init, **options)
        assert len(list(loader)) == 4
        getattr(loader, "close", int)()
        return sorted(os.listdir(folder))


if __name__ == "__main__":
    assert flushed(torch.utils.data.DataLoader, multiprocessing_context="fork") == ["0", "1"]
    got = {way: flushed(safeloader.DataLoader, share_imports=way) for way in (False, True)}
    assert got == {False: ["0", "1"], True: ["0", "1"]}, (
        f"{sys.version[:6]}, by share_imports: {got}"
    )
    print("OK")
