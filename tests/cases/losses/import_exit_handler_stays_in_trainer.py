"""A module's top level registers an exit handler that deletes its scratch file. A worker that ends
must not run it, as a forked one does not."""

import importlib
import os
import sys
import tempfile
import time
from pathlib import Path

from safeloader import DataLoader

MODULE = """
import atexit, pathlib
atexit.register(pathlib.Path("scratch").absolute().unlink, True)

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
        (here / "scratch").write_text("in use")
        batches = list(DataLoader(run.Rows(), batch_size=None, num_workers=1, reuse_workers=False))
        for _ in range(30):  # the worker is ending
            time.sleep(0.1)
            assert (here / "scratch").exists(), "a worker ran the exit handler"
        os.chdir(start)
    print("OK")
