"""Must give fork's samples, or raise: a large global that worker code does not name is changed
for the time of iter() only. Workers must not go on with the value that their import made."""

import operator
import sys

import torch

import safeloader

WEIGHTS = [1] * 100_000


class Weighted:
    def __init__(self):
        self.get = operator.attrgetter("WEIGHTS")

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.get(sys.modules[__name__])[index]


def epoch(loader):
    WEIGHTS[0] = 5
    batches = iter(loader)
    WEIGHTS[0] = 1
    return list(batches)


if __name__ == "__main__":
    options = {"batch_size": None, "num_workers": 1}
    forked = epoch(
        torch.utils.data.DataLoader(Weighted(), multiprocessing_context="fork", **options)
    )
    assert forked == [5, 1], forked
    try:
        got = epoch(safeloader.DataLoader(Weighted(), **options))
    except safeloader.PicklabilityError as error:
        assert "WEIGHTS" in str(error)
    else:
        assert got == forked, f"fork gave {forked}, and safeloader {got} with no error"
    print("OK")
