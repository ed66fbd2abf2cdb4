"""torch's spawn loader never pickles the sampler, so no warning may say that it could not."""

import warnings

import torch

import safeloader


class Filtered:
    def __init__(self, keep):
        self.keep = keep

    def __iter__(self):
        return filter(self.keep, range(6))


if __name__ == "__main__":
    arguments = {"sampler": Filtered(lambda index: index % 2), "batch_size": None, "num_workers": 1}
    assert list(
        torch.utils.data.DataLoader(range(6), multiprocessing_context="spawn", **arguments)
    ) == [1, 3, 5]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert list(safeloader.DataLoader(range(6), **arguments)) == [1, 3, 5]
    wrong = [str(each.message) for each in caught if "spawn loader could not" in str(each.message)]
    assert not wrong, wrong
    print("OK")
