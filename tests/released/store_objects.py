"""Usage: python store_objects.py FILE   Pickles one of each public object, as a user might.

Each release runs it to make an `objects-VERSION.pickle` beside it, which
`tests/test_compatibility.py` loads. Each object is pickled alone, so no failure hides another.
Add an entry here for each new form of a pickle or a saved state.
"""

import pickle
import random
import sys
import threading
from pathlib import Path

import torch
from torch.utils import data

import safeloader


class Noisy(data.Dataset):
    """Holds a generator of its own, which a saved state includes."""

    def __init__(self):
        self.generator = random.Random(0)

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return 100 * index + int(100 * self.generator.random())


class Stream(data.IterableDataset):
    """Has no state, so it is read again and compared with the saved checksums."""

    def __iter__(self):
        return iter(range(12))


class StatefulStream(data.IterableDataset):
    position = 0

    def __iter__(self):
        while self.position < 12:
            self.position += 1
            yield self.position

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def shuffled(dataset=range(12), **arguments):
    return safeloader.DataLoader(dataset, batch_size=2, shuffle=True, **arguments)


# For each saved state, a function that builds the loader which it belongs to.
LOADERS = {
    "auto state": lambda: shuffled(num_workers="auto"),
    "batch state": lambda: shuffled(num_workers=1, seeding="batch"),
    "worker state": lambda: shuffled(num_workers=1),
    "generator state": lambda: shuffled(Noisy(), num_workers=1),
    "local generator state": lambda: shuffled(Noisy(), generator=torch.Generator().manual_seed(1)),
    "stream state": lambda: safeloader.DataLoader(Stream(), 2, num_workers=1),
    "local stream state": lambda: safeloader.DataLoader(Stream(), 2),
    "stateful stream state": lambda: safeloader.DataLoader(StatefulStream(), 2, num_workers=1),
    "local stateful stream state": lambda: safeloader.DataLoader(StatefulStream(), 2),
}


def resumable(name):
    """A state after two batches, and the batches that follow it."""
    torch.manual_seed(0)
    loader = LOADERS[name]()
    batches = iter(loader)
    next(batches), next(batches)
    return loader.state_dict(), [batch.tolist() for batch in batches]


def objects():
    own = safeloader.DataLoader(range(6), 2, num_workers=1, max_skipped=7, pickling="quiet")
    list(own)
    with safeloader.install(max_restarts=5, num_workers="auto") as installation:
        adopted = data.DataLoader(range(6), 2, num_workers=1)
        list(adopted)
    try:
        safeloader.check_picklable({"lock": threading.Lock()})
    except safeloader.PicklabilityError as raised:
        error = raised
    return {
        "SharedList": safeloader.SharedList([("a", 1), {"x": torch.arange(3)}, None, Path]),
        "SharedCache": safeloader.SharedCache(5000),
        "named SharedCache": safeloader.SharedCache(5000, name="stored photos"),
        "DataLoader": own,
        "auto DataLoader": safeloader.DataLoader(range(6), 2, num_workers="auto"),
        "DataLoader with a context": safeloader.DataLoader(
            range(6), 2, num_workers=1, multiprocessing_context=own.multiprocessing_context
        ),
        "adopted loader": adopted,
        "rebuilt loader": data.DataLoader(
            range(6),
            2,
            num_workers=1,
            multiprocessing_context=own.multiprocessing_context,
            pin_memory_device=own.pin_memory_device,
        ),
        "context": safeloader.get_context(),
        "Installation": installation,
        "Stats": own.stats(),
        "Report": error.report,
        "PicklabilityError": error,
        "BenchmarkResult": safeloader.benchmark(
            range(64), workers=[0], seconds=0.05, profile=True, progress=False
        ),
        **{name: resumable(name) for name in LOADERS},
    }


if __name__ == "__main__":
    pickles = {name: pickle.dumps(obj, 4) for name, obj in objects().items()}
    Path(sys.argv[1]).write_bytes(pickle.dumps(pickles, 4))
