"""After install(), a library's subclass runs on warm spawned workers, and is still itself."""

import os

import torch
from torch.utils.data import DataLoader

import safeloader


class LibraryLoader(DataLoader):
    def __init__(self, dataset):
        self.device = "meta"  # its own attribute, which means nothing to us
        super().__init__(dataset, batch_size=2, shuffle=True, num_workers=1)


class Rows:
    def __len__(self):
        return 6

    def __getitem__(self, i):
        return i + torch.rand(()), os.getpid(), "VECLIB_MAXIMUM_THREADS" in os.environ


def epochs():
    torch.manual_seed(0)
    loader = LibraryLoader(Rows())
    return [torch.cat(part).tolist() for part in zip(*loader, *loader, strict=True)]


if __name__ == "__main__":
    os.environ.pop("VECLIB_MAXIMUM_THREADS", None)  # only safeloader's workers set it
    expected, _, _ = epochs()
    with safeloader.install():
        values, pids, ours = epochs()
        assert torch.utils.data.DataLoader is DataLoader
    assert values == expected and len(set(pids)) == 1 and all(ours)
    assert not any(epochs()[2]), "it is still installed"
    print("OK")
