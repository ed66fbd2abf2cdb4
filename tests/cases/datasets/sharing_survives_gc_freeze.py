"""Must stay shared, with the portable memory back end too: a shared tensor and a memmap after
gc.freeze()."""

import gc
import os

import numpy as np
import torch

from safeloader import DataLoader


class Counting:
    def __init__(self):
        self.counter = torch.zeros(1).share_memory_()
        self.table = np.memmap("table", np.int64, "w+", shape=(1,))

    def __len__(self):
        return 1

    def __getitem__(self, i):
        self.counter += 1
        self.table[0] += 1
        return 0


if __name__ == "__main__":
    os.environ["SAFELOADER_MEMORY"] = "files"
    data = Counting()
    gc.freeze()
    list(DataLoader(data, num_workers=1))
    assert (data.counter.item(), data.table[0]) == (1, 1), "the worker wrote to a copy"
    assert gc.get_freeze_count()
    print("OK")
