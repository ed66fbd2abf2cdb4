"""Must equal fork, or raise: the main process publishes the epoch through an anonymous mmap. Persistent
workers must see it change. A warning is not enough."""

import functools
import mmap

import numpy as np
import torch

import safeloader

ForkLoader = functools.partial(torch.utils.data.DataLoader, multiprocessing_context="fork")


class Curriculum:
    def __init__(self):
        self.epoch = np.frombuffer(mmap.mmap(-1, 8), np.int64)

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return int(self.epoch[0])


def epochs(loader_class):
    dataset, seen = Curriculum(), []
    loader = loader_class(dataset, batch_size=None, num_workers=1, persistent_workers=True)
    for dataset.epoch[0] in range(3):
        seen += loader
    return seen


if __name__ == "__main__":
    expected = epochs(ForkLoader)
    try:
        got = epochs(safeloader.DataLoader)
    except Exception as error:
        assert "Original Traceback" not in str(error) or "Fix:" in str(error), error
        assert "mmap" in str(error), error
    else:
        assert got == expected, f"got {got}, and fork gives {expected}"
    print("OK")
