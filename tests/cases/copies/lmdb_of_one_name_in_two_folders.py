"""Must equal fork, or raise: the training and test databases have one name, and are opened from their
own folders. Workers must not read the test set for training."""

import functools
import os
import tempfile

import lmdb
import torch

import safeloader

ForkLoader = functools.partial(torch.utils.data.DataLoader, multiprocessing_context="fork")


class Records:
    def __init__(self, folder):
        os.mkdir(folder)
        os.chdir(folder)
        self.env = lmdb.open("images")
        with self.env.begin(write=True) as transaction:
            transaction.put(b"0", os.path.basename(folder).encode())

    def __len__(self):
        return 1

    def __getitem__(self, index):
        with self.env.begin() as transaction:
            return transaction.get(b"0")


def epoch(loader_class):
    start = os.getcwd()
    with tempfile.TemporaryDirectory() as root:
        train, test = Records(os.path.join(root, "train")), Records(os.path.join(root, "test"))
        try:
            return list(loader_class(train, batch_size=None, num_workers=1))
        finally:
            train.env.close()
            test.env.close()
            os.chdir(start)


if __name__ == "__main__":
    expected = epoch(ForkLoader)
    try:
        got = epoch(safeloader.DataLoader)
    except Exception as error:
        assert "Original Traceback" not in str(error) or "Fix:" in str(error), error
        assert "images" in str(error), error
    else:
        assert got == expected, f"got {got}, and fork gives {expected}"
    print("OK")
