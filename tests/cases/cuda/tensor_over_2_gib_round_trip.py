"""Must work: 800x3x480x640 floats come back whole, with no zeros after the 2 GiB mark."""

import tempfile
from pathlib import Path

import torch

import safeloader

with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "frames.pt")
    numbers = torch.arange(1.0, 801.0)
    safeloader.save(numbers.view(-1, 1, 1, 1).expand(800, 3, 480, 640).contiguous(), path)
    frames = safeloader.load(path)
assert frames.shape == (800, 3, 480, 640)
assert frames.amin(dim=(1, 2, 3)).equal(numbers) and frames.amax(dim=(1, 2, 3)).equal(numbers)
print("OK")
