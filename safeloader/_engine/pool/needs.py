"""What a loader needs of a worker, so that the pool can tell which idle workers will do."""

from __future__ import annotations

import hashlib
import pickle
import types
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from safeloader._inspection.graph import captured

_MOST_BYTES = 1 << 16  # of a worker_init_fn's arguments, beyond which they are not compared


class Needs(NamedTuple):
    """The conditions that a worker must meet to serve a loader.

    Not every idle worker will do, because some things cannot be undone in a process, such as
    importing the main script or running a `worker_init_fn`.
    """

    script: object  # the main script that the worker must have imported, or None
    at_start: Sequence[object]  # objects that reach a process only as it starts
    inits: frozenset[Hashable]  # see `InitFunction`
    fresh: bool  # whether the worker must never have served
    reloads: int  # the trainer's count of reloaded modules
    shared: bool = False  # whether the worker is to come from the importer, or be spawned


class InitFunction:
    """Identifies one loader's `worker_init_fn`, so that the pool knows which workers have run it.

    The function's effects cannot be undone. A "mark" is a hash of its code and its arguments, and a
    worker may serve a loader only if that loader has every mark that the worker has run. A loader
    keeps its earlier marks for as long as it keeps the function, so `lambda worker: seed(epoch +
    worker)` does not cost new workers in each epoch.
    """

    def __init__(self) -> None:
        self._function: object = None
        self._marks: frozenset[Hashable] = frozenset()
        self._unique = object()  # the mark of a function that cannot be compared with another

    def marks(self, function: object) -> frozenset[Hashable]:
        """Record `function` as the loader's current `worker_init_fn`, and return all its marks."""
        if function is not self._function:
            self._function, self._marks, self._unique = function, frozenset(), object()
        if function is not None:
            self._marks |= {_digest(function) or self._unique}
        return self._marks


def _digest(function: object) -> bytes | None:
    """A hash of a callable's code and arguments. None if they are large or cannot be pickled."""
    hasher = _Hasher()
    try:
        _CallablePickler(hasher, 5).dump(function)
    except Exception:
        return None
    return hasher.hash.digest()


class _Hasher:
    """A file-like object that hashes what is written to it, and raises beyond `_MOST_BYTES`."""

    def __init__(self) -> None:
        self.hash, self._size = hashlib.blake2b(), 0

    def write(self, data: Any) -> None:
        self._size += memoryview(data).nbytes
        if self._size > _MOST_BYTES:
            raise OverflowError
        self.hash.update(data)


class _CallablePickler(pickle.Pickler):
    """Writes each function as its code, its defaults and its captured variables."""

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is types.FunctionType:
            parts = obj.__defaults__, obj.__kwdefaults__, captured(obj), vars(obj)
            return int, (hash(obj.__code__), obj.__code__.co_filename), parts
        if type(obj) is types.MethodType:
            return int, (obj.__func__, obj.__self__)
        if isinstance(obj, types.ModuleType):
            return str, (obj.__name__,)
        if isinstance(obj, type) and "<locals>" in obj.__qualname__:
            return str, (obj.__module__, obj.__qualname__)
        if isinstance(obj, (torch.Tensor, np.ndarray)) and obj.nbytes > _MOST_BYTES:
            raise OverflowError
        return (int, (type(obj), obj.tolist())) if isinstance(obj, torch.Tensor) else NotImplemented
