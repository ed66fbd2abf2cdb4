"""A large value that __getitem__ names must be sent, however many records another global holds."""

from types import SimpleNamespace

import numpy as np

import safeloader

RECORDS = [{"boxes": [number], "labels": [number]} for number in range(7500)]
config = SimpleNamespace(data=SimpleNamespace(train=SimpleNamespace(weights=None)))


class Photos:
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return RECORDS[index]["labels"][0] + int(config.data.train.weights[index])


if __name__ == "__main__":
    config.data.train.weights = np.arange(500_000)
    got = list(safeloader.DataLoader(Photos(), batch_size=None, num_workers=1))
    assert got == [0, 2], got
    print("OK")
