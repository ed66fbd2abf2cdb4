"""Must work, as under fork on Linux: one worker deals items to another through a plain multiprocessing.Queue()."""

import multiprocessing

import torch

from safeloader import DataLoader


class Dealer(torch.utils.data.IterableDataset):
    def __init__(self):
        self.mailbox = multiprocessing.Queue()

    def __iter__(self):
        for n in range(3):
            if torch.utils.data.get_worker_info().id == 0:
                self.mailbox.put(100 + n)
                yield n
            else:
                yield self.mailbox.get(timeout=120)


if __name__ == "__main__":
    got = list(DataLoader(Dealer(), batch_size=None, num_workers=2))
    assert got == [0, 100, 1, 101, 2, 102], got
    print("OK")
