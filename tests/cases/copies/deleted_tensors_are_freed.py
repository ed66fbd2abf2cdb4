"""Tensors in a module's global dict must be freed when the program deletes it, and not only at the next iter()."""

import gc
import importlib
import sys
import tempfile
import weakref
from pathlib import Path

import torch

import safeloader

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "best_so_far.py").write_text("WEIGHTS = None\n")
        sys.path.insert(0, folder)
        best = importlib.import_module("best_so_far")
        best.WEIGHTS = {f"layer{number}": torch.zeros(300_000) for number in range(30)}
        first = weakref.ref(best.WEIGHTS["layer0"])
        assert list(safeloader.DataLoader([1], batch_size=None, num_workers=1)) == [1]
        best.WEIGHTS = None
        gc.collect()
        assert first() is None, "safeloader still holds the deleted tensors"
    print("OK")
