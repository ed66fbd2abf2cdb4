"""Must equal fork, or raise: a module's in-memory database gets its rows in main. Workers must not
query an empty one."""

import functools
import sqlite3

import torch

import safeloader

ForkLoader = functools.partial(torch.utils.data.DataLoader, multiprocessing_context="fork")
DB = sqlite3.connect(":memory:")
DB.execute("create table boxes (image, label)")


class Boxes:
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return [row[0] for row in DB.execute("select label from boxes where image = ?", (index,))]


def epoch(loader_class):
    return list(loader_class(Boxes(), batch_size=None, num_workers=1))


if __name__ == "__main__":
    DB.executemany("insert into boxes values (?, ?)", [(0, "cat"), (1, "dog")])
    DB.commit()
    expected = epoch(ForkLoader)
    try:
        got = epoch(safeloader.DataLoader)
    except Exception as error:
        assert "Original Traceback" not in str(error) or "Fix:" in str(error), error
        assert "DB" in str(error), error
    else:
        assert got == expected, f"got {got}, and fork gives {expected}"
    print("OK")
