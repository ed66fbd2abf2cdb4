"""Must equal fork, or raise: one-time set-up starts a library and draws a label permutation. The main
process has run it, so workers must use its permutation and not draw their own."""

import functools
import random

import torch
from PIL import Image

import safeloader

ForkLoader = functools.partial(torch.utils.data.DataLoader, multiprocessing_context="fork")
ready, permutation = False, None


def set_up():
    global ready, permutation
    if not ready:
        Image.init()
        permutation = random.sample(range(10), 10)
        ready = True


class Labels:
    def __len__(self):
        return 10

    def __getitem__(self, index):
        set_up()
        return permutation[index]


def epoch(loader_class):
    return list(loader_class(Labels(), batch_size=None, num_workers=1))


if __name__ == "__main__":
    Labels()[0]
    expected = epoch(ForkLoader)
    try:
        got = epoch(safeloader.DataLoader)
    except Exception as error:
        assert "Original Traceback" not in str(error) or "Fix:" in str(error), error
        assert "ready" in str(error), error
    else:
        assert got == expected, f"got {got}, and fork gives {expected}"
    print("OK")
