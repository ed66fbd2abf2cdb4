"""Must equal the dict that a SharedCache replaces, or raise: the validation set is a deep copy of the
training set with other files. It must not get the training set's samples."""

import copy
import functools

import torch

import safeloader


class Photos:
    def __init__(self, paths, cache):
        self.paths, self.cache = paths, cache

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        if index not in self.cache:
            self.cache[index] = f"pixels of {self.paths[index]}"
        return self.cache[index]


def validation(loader_class, cache):
    train = Photos(["train0", "train1"], cache)
    held_out = copy.deepcopy(train)
    held_out.paths = ["val0", "val1"]
    list(loader_class(train, batch_size=None, num_workers=1))
    return list(loader_class(held_out, batch_size=None, num_workers=1))


if __name__ == "__main__":
    expected = validation(
        functools.partial(torch.utils.data.DataLoader, multiprocessing_context="fork"), {}
    )
    try:
        got = validation(safeloader.DataLoader, safeloader.SharedCache())
    except TypeError as error:
        assert "SharedCache" in str(error), error
    else:
        assert got == expected, f"got {got}, and fork with a dict gives {expected}"
    print("OK")
