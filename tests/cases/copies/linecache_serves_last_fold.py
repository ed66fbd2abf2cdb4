"""Must equal fork, or raise: each fold writes its own train.txt, which the dataset reads with linecache.
A warm worker must not give the first fold's lines again."""

import functools
import linecache
import pathlib
import tempfile

import torch

import safeloader

ForkLoader = functools.partial(torch.utils.data.DataLoader, multiprocessing_context="fork")


class Lines:
    def __init__(self, path):
        self.path = str(path)

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return linecache.getline(self.path, index + 1).strip()


def folds(loader_class):
    seen = []
    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, "train.txt")
        for fold in range(2):
            path.write_text(f"fold {fold} a\nfold {fold} b\n")
            seen += loader_class(Lines(path), batch_size=None, num_workers=1)
    return seen


if __name__ == "__main__":
    expected = folds(ForkLoader)
    try:
        got = folds(safeloader.DataLoader)
    except Exception as error:
        assert "Original Traceback" not in str(error) or "Fix:" in str(error), error
        assert "linecache" in str(error), error
    else:
        assert got == expected, f"got {got}, and fork gives {expected}"
    print("OK")
