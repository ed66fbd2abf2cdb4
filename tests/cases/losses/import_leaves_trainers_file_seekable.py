"""The main process rewrites a status file in place, through a handle that workers never use. It must
not be turned into an appending one."""

import importlib
import os
import sys
import tempfile
from pathlib import Path

from safeloader import DataLoader

MODULE = """
STATUS = open("status", "w")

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
        run.STATUS.write("step 0")
        batches = list(DataLoader(run.Rows(), batch_size=None, num_workers=1))
        run.STATUS.seek(0)
        run.STATUS.write("step 1")
        run.STATUS.close()
        assert (here / "status").read_text() == "step 1", (here / "status").read_text()
        os.chdir(start)
    print("OK")
