"""Must give fork's samples: a library's object is set up at the top level, and never changed.

Its pickle leaves out attributes that the library does not know. A worker's own import has made the
right object, so a copy must not take its place. No request is made.
"""

import functools

import requests
import torch

import safeloader

SESSION = requests.Session()
SESSION.request = functools.partial(SESSION.request, timeout=5)
SESSION.retries = 3


class Pages:
    def __len__(self):
        return 1

    def __getitem__(self, index):
        return repr((getattr(SESSION, "retries", 0), getattr(SESSION.request, "keywords", None)))


if __name__ == "__main__":
    options = {"batch_size": None, "num_workers": 1}
    for method in "fork", "spawn":
        torchs = list(
            torch.utils.data.DataLoader(Pages(), multiprocessing_context=method, **options)
        )
        assert torchs == ["(3, {'timeout': 5})"], torchs
    got = list(safeloader.DataLoader(Pages(), **options))
    assert got == torchs, f"torch's fork and spawn gave {torchs}, and safeloader {got}"
    print("OK")
