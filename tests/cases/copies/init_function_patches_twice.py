"""Must equal fork, or raise: worker_init_fn wraps a library's function. Each epoch's worker must have one
wrapper, and not one more than the epoch before."""

import functools

import torch
from PIL import Image, ImageOps

import safeloader

ForkLoader = functools.partial(torch.utils.data.DataLoader, multiprocessing_context="fork")


def add_margin(worker):
    expand = ImageOps.expand
    ImageOps.expand = lambda image, border: expand(image, border + 1)


class Widths:
    def __len__(self):
        return 1

    def __getitem__(self, index):
        return ImageOps.expand(Image.new("L", (1, 1)), 0).width


def epochs(loader_class):
    loader = loader_class(Widths(), batch_size=None, num_workers=1, worker_init_fn=add_margin)
    return [width for _ in range(3) for width in loader]


if __name__ == "__main__":
    expected = epochs(ForkLoader)
    try:
        got = epochs(safeloader.DataLoader)
    except Exception as error:
        assert "Original Traceback" not in str(error) or "Fix:" in str(error), error
        assert "worker_init_fn" in str(error), error
    else:
        assert got == expected, f"got {got}, and fork gives {expected}"
    print("OK")
