"""A module's top level writes files in ways that need a real file, and then sets up a library and
makes an object that cannot be pickled. Workers must have both."""

import importlib
import os
import sys
import tempfile
from pathlib import Path

from safeloader import DataLoader

MODULE = """
import calendar, hashlib, os
import numpy as np
np.savez("statistics.npz", mean=[0.5])
with open("notes", "w+") as file:
    file.write("1"); file.flush(); os.fsync(file.fileno()); file.seek(0)
    assert file.read() == "1"
calendar.setfirstweekday(6)
SALTED = hashlib.sha256(b"salt")

class Rows:
    def __len__(self): return 2
    def __getitem__(self, index):
        return [calendar.firstweekday(), SALTED.hexdigest()]
"""

if __name__ == "__main__":
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        start, here = os.getcwd(), Path(folder)
        os.chdir(here)
        sys.path.insert(0, folder)
        (here / "setup_run.py").write_text(MODULE)
        run = importlib.import_module("setup_run")
        batches = list(DataLoader(run.Rows(), batch_size=None, num_workers=1))
        assert batches == [run.Rows()[0]] * 2, batches
        os.chdir(start)
    print("OK")
