"""A module's top level drops and makes a table. The rows that the run has added since must stay."""

import importlib
import os
import sys
import tempfile
from pathlib import Path

from safeloader import DataLoader

MODULE = """
import contextlib, sqlite3
def execute(statement):
    with contextlib.closing(sqlite3.connect("run.db")) as connection, connection:
        return connection.execute(statement).fetchall()
execute("drop table if exists scores")
execute("create table scores(value)")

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
        run.execute("insert into scores values(3)")
        batches = list(DataLoader(run.Rows(), batch_size=None, num_workers=1))
        assert run.execute("select * from scores") == [(3,)]
        os.chdir(start)
    print("OK")
