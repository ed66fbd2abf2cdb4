"""A module's top level deletes files by commands. They must not run again, but a command whose output
is read must still give it."""

import importlib
import os
import sys
import tempfile
from pathlib import Path

from safeloader import DataLoader

MODULE = """
import os, subprocess, sys
NAMES = "first", "second"
DELETE = "import pathlib, sys; pathlib.Path(sys.argv[1]).unlink(True)"
subprocess.run([sys.executable, "-c", DELETE, "first"], check=True)
os.system(("del " if os.name == "nt" else "rm -f ") + "second")
VERSION = int(subprocess.check_output([sys.executable, "-c", "print(7)"]))

class Rows:
    def __len__(self): return 2
    def __getitem__(self, index):
        return VERSION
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
        assert batches == [7, 7], batches
        changed = [
            name
            for name in run.NAMES
            if not (here / name).exists() or (here / name).read_bytes() != b"result"
        ]
        assert not changed, f"a worker's import changed {changed}"
        assert {*os.listdir()} <= {*run.NAMES, "setup_run.py", "__pycache__"}, os.listdir()
        os.chdir(start)
    print("OK")
