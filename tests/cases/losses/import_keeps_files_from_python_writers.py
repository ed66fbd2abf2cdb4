"""A module's top level resets files through Python's own functions. What the run has put there since
must stay, and no draft may be left."""

import importlib
import os
import sys
import tempfile
from pathlib import Path

from safeloader import DataLoader

MODULE = """
import json, os, pathlib, tarfile
from os import remove
import numpy as np
NAMES = "removed", "unlinked", "text", "json", "array.npy", "arrays.npz", "tar", "atomic"
if os.path.exists("removed"): remove("removed")
pathlib.Path("unlinked").unlink(missing_ok=True)
pathlib.Path("text").write_text("")
with open("json", "w") as file: json.dump({}, file)
np.save("array.npy", [0])
np.savez("arrays.npz", a=[0])
tarfile.open("tar", "w").close()
pathlib.Path("draft").write_text("")
os.replace("draft", "atomic")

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
