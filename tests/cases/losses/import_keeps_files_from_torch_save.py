"""A module's top level writes a first checkpoint with torch.save. The run's later checkpoint must
stay."""

import importlib
import os
import sys
import tempfile
from pathlib import Path

from safeloader import DataLoader

MODULE = """
import torch
NAMES = ["best.pt"]
torch.save({"step": 0}, "best.pt")

class Rows:
    def __len__(self): return 2
    def __getitem__(self, index):
        return index
"""

if __name__ == "__main__":
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        start, here = os.getcwd(), Path(folder)
        os.chdir(here)
        sys.path.insert(0, folder)
        (here / "setup_run.py").write_text(MODULE)
        run = importlib.import_module("setup_run")
        for name in run.NAMES:
            (here / name).write_bytes(b"result")
        batches = list(DataLoader(run.Rows(), batch_size=None, num_workers=1))
        changed = [
            name
            for name in run.NAMES
            if not (here / name).exists() or (here / name).read_bytes() != b"result"
        ]
        assert not changed, f"a worker's import changed {changed}"
        assert {*os.listdir()} <= {*run.NAMES, "setup_run.py", "__pycache__"}, os.listdir()
        os.chdir(start)
    print("OK")
