"""Must equal fork, or raise: __getitem__ tests its split with `is`, which holds under fork because
Python interns the literal. The training set must still be augmented."""

import functools

import torch

import safeloader

ForkLoader = functools.partial(torch.utils.data.DataLoader, multiprocessing_context="fork")


class Images:
    def __init__(self, split):
        self.split = split

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return "augmented" if self.split == "train" else "plain"


def epoch(loader_class):
    return list(loader_class(Images("train"), batch_size=None, num_workers=1))


if __name__ == "__main__":
    expected = epoch(ForkLoader)
    try:
        got = epoch(safeloader.DataLoader)
    except Exception as error:
        assert "Original Traceback" not in str(error) or "Fix:" in str(error), error
        assert "split" in str(error), error
    else:
        assert got == expected, f"got {got}, and fork gives {expected}"
    print("OK")
