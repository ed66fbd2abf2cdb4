"""Must equal fork, or raise: an authorizer hides a private column. It must not reach the batches."""

import functools
import os
import sqlite3
import tempfile

import torch

import safeloader

ForkLoader = functools.partial(torch.utils.data.DataLoader, multiprocessing_context="fork")


def hide_email(action, table, column, database, trigger):
    return sqlite3.SQLITE_IGNORE if column == "email" else sqlite3.SQLITE_OK


class People:
    def __init__(self, path):
        self.db = sqlite3.connect(path)
        self.db.executescript("create table t (age, email); insert into t values (40, 'private');")
        self.db.set_authorizer(hide_email)

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return repr(self.db.execute("select * from t").fetchone())


def epoch(loader_class):
    with tempfile.TemporaryDirectory() as folder:
        return list(
            loader_class(People(os.path.join(folder, "p.db")), batch_size=None, num_workers=1)
        )


if __name__ == "__main__":
    expected = epoch(ForkLoader)
    try:
        got = epoch(safeloader.DataLoader)
    except Exception as error:
        assert "Original Traceback" not in str(error) or "Fix:" in str(error), error
        assert "authorizer" in str(error), error
    else:
        assert got == expected, f"got {got}, and fork gives {expected}"
    print("OK")
