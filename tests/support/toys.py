"""Datasets for the loader's tests. `fill` says what is in one."""

import multiprocessing
import random

import numpy as np
import torch
import warm_spawn
from torch.utils.data import IterableDataset, get_worker_info

import safeloader

HAS_FORK = "fork" in multiprocessing.get_all_start_methods()


def noisy(index):
    info = get_worker_info()
    return {
        "index": index,
        "torch": torch.rand(2),
        "numpy": np.random.rand(2),
        "python": random.random(),
        "worker": (info.id, info.num_workers, info.seed) if info else -1,
    }


def same(index):
    return index


class Box:
    def __init__(self):
        self.fill()

    def fill(self, read=same, length=12, **attributes):
        vars(self).clear()
        vars(self).update(attributes, read=read, length=length)
        return self


class Map(Box):
    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.read(index)


def shard(length):
    """This worker's part of a stream. The parts are of unequal length."""
    info = get_worker_info()
    if info is None:
        return range(length)
    edges = [length * n * n // info.num_workers**2 for n in (info.id, info.id + 1)]
    return range(*edges)


class Stream(Box, IterableDataset):
    def __iter__(self):
        return (self.read(index) for index in shard(self.length))


class StatefulStream(Box, IterableDataset):
    """After an epoch its state says "at the end", until it is iterated again."""

    position = start = 0

    def __iter__(self):
        start, self.start = self.start, 0
        self.position = start
        for index in shard(self.length)[start:]:
            sample = self.read(index)
            self.position += 1
            yield sample

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = self.start = state["position"]


def loader(dataset, **arguments):
    return safeloader.DataLoader(dataset, **{"num_workers": 2, "pickling": "quiet", **arguments})


def torch_loader(dataset, **arguments):
    arguments = {"num_workers": 2, **arguments}
    if arguments["num_workers"]:
        context = "fork" if HAS_FORK else warm_spawn.Context()
        arguments.setdefault("multiprocessing_context", context)
    return torch.utils.data.DataLoader(dataset, **arguments)


def seed(value):
    random.seed(value)
    np.random.seed(value)
    torch.manual_seed(value)


def plain(value):
    """Nested lists that are equal only if types, dtypes and values are."""
    if isinstance(value, (torch.Tensor, np.ndarray)):
        return [type(value).__name__, str(value.dtype), value.tolist()]
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [type(value).__name__, *map(plain, value)]
    return value


def outcomes(iterable):
    """Each batch, or the error that takes its place."""
    found, iterator = [], iter(iterable)
    while len(found) < 200:
        try:
            batch = next(iterator)
        except StopIteration:
            break
        except Exception as error:
            batch = error
        found.append(batch.tolist() if isinstance(batch, torch.Tensor) else batch)
    return found
