"""After verify= says "Verified", the epoch must give what it would have given without verify=."""

import collections
import itertools

import numpy as np
import torch

import safeloader


class Shards(torch.utils.data.IterableDataset):
    def __init__(self):
        self.waiting = collections.deque(range(4))

    def __iter__(self):
        while self.waiting:
            yield self.waiting.popleft()


class Crops:
    def __init__(self):
        self.sizes = itertools.cycle([32, 64, 96])

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return next(self.sizes)


class Clips:
    def __init__(self):
        self.clips = np.array([np.full(length, 8.0) for length in (1, 2, 3, 4)], object)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        clip = self.clips[index]
        clip /= 2
        return float(clip[0])


if __name__ == "__main__":
    wrong = {}
    for make, expected in {Shards: [0, 1, 2, 3], Crops: [32, 64, 96, 32], Clips: [4.0] * 4}.items():
        got = list(
            safeloader.DataLoader(
                make(), batch_size=None, num_workers=1, verify=2, share_imports=True
            )
        )
        if got != expected:
            wrong[make.__name__] = got
    assert not wrong, wrong
    print("OK")
