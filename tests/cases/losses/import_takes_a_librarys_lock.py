"""A module's top level takes a file lock, as Hugging Face's caches do. A worker's import must get that
lock too, and give it back."""

import importlib
import os
import sys
import tempfile
from pathlib import Path

from safeloader import DataLoader

MODULE = """
import calendar, filelock
for kind in filelock.FileLock, filelock.SoftFileLock:
    with kind(kind.__name__, timeout=5):
        pass
calendar.setfirstweekday(6)

class Rows:
    def __len__(self): return 2
    def __getitem__(self, index):
        return calendar.firstweekday()
"""

if __name__ == "__main__":
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        start, here = os.getcwd(), Path(folder)
        os.chdir(here)
        sys.path.insert(0, folder)
        (here / "setup_run.py").write_text(MODULE)
        run = importlib.import_module("setup_run")
        batches = list(DataLoader(run.Rows(), batch_size=None, num_workers=1))
        assert batches == [6, 6], batches
        with run.filelock.SoftFileLock("SoftFileLock", timeout=5):
            pass
        os.chdir(start)
    print("OK")
