"""Must equal fork, or raise: the script makes new files private before it loads patient records. What
workers cache on disk must not be readable by everyone."""

import functools
import os
import tempfile

import torch

import safeloader

ForkLoader = functools.partial(torch.utils.data.DataLoader, multiprocessing_context="fork")


class Records:
    def __init__(self, cache):
        self.cache = cache

    def __len__(self):
        return 1

    def __getitem__(self, index):
        with open(os.path.join(self.cache, "0.bin"), "wb") as file:
            file.write(b"private")
        return index


def mode_of_cached_file(loader_class):
    os.umask(0o022)
    list(loader_class(range(2), num_workers=1))  # the public data
    os.umask(0o077)
    with tempfile.TemporaryDirectory() as folder:
        list(loader_class(Records(folder), num_workers=1))
        return oct(os.stat(os.path.join(folder, "0.bin")).st_mode & 0o777)


if __name__ == "__main__":
    expected = mode_of_cached_file(ForkLoader)
    try:
        got = mode_of_cached_file(safeloader.DataLoader)
    except Exception as error:
        assert "Original Traceback" not in str(error) or "Fix:" in str(error), error
        assert "umask" in str(error), error
    else:
        assert got == expected, f"got {got}, and fork gives {expected}"
    print("OK")
