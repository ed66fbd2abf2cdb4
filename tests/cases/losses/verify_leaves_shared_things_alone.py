"""What verify= reads must not use up a queue of a map-style dataset, or write to a shared tensor."""

import warnings

import torch

import safeloader


class Counted:
    def __init__(self):
        self.reads = torch.zeros((), dtype=torch.int64).share_memory_()

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return int(self.reads.add_(1))


class Fed(Counted):
    def __init__(self):
        self.queue = safeloader.get_context().Queue()
        for item in range(1, 30):
            self.queue.put(item)

    def __getitem__(self, index):
        return self.queue.get()


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for make in Counted, Fed:
        got = list(safeloader.DataLoader(make(), None, num_workers=1, verify=2))
        assert got == [1, 2, 3, 4], (make, got)
    print("OK")
