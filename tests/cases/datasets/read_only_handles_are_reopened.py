"""Must work, and be named at start-up: files opened for reading in __init__ are opened again in
each worker."""

import sqlite3
import warnings
import zipfile

import h5py

from safeloader import DataLoader


class Records:
    def __init__(self):
        self.pixels = h5py.File("scans.h5", "r")["pixels"]
        self.archive = zipfile.ZipFile("notes.zip")
        self.labels = sqlite3.connect("labels.db")

    def __len__(self):
        return 4

    def __getitem__(self, i):
        (label,) = self.labels.execute("select name from labels where id = ?", (i,)).fetchone()
        return f"{self.pixels[i]} {self.archive.read(str(i)).decode()} {label}"


if __name__ == "__main__":
    with (
        h5py.File("scans.h5", "w") as file,
        zipfile.ZipFile("notes.zip", "w") as archive,
        sqlite3.connect("labels.db") as db,
    ):
        file["pixels"] = [10, 11, 12, 13]
        db.execute("create table labels (id, name)")
        for i in range(4):
            archive.writestr(str(i), f"note{i}")
            db.execute("insert into labels values (?, ?)", (i, "abcd"[i]))
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        got = list(DataLoader(Records(), batch_size=None, num_workers=2))
    assert got == [f"1{i} note{i} {'abcd'[i]}" for i in range(4)], got
    said = " ".join(str(warning.message) for warning in seen)
    assert all(f"dataset.{name}" in said for name in ("pixels", "archive", "labels")), said
    print("OK")
