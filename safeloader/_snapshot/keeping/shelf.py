"""In a worker: holds the kept data between epochs, for as long as it is unchanged and of use."""

from __future__ import annotations

import contextlib
import gc
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from safeloader._inspection.parts import are_same
from safeloader._machine.resources import free_memory, usable_cpus
from safeloader._snapshot.keeping.plain_data import Watch
from safeloader._snapshot.program.modules import find
from safeloader._transport.memory import MemoryMap, SharedFile

_BUDGET = 1 << 30  # bytes, for all that one worker keeps
_BYTES_FOR_A_REFERENCE = 48  # with a share of the small object that it leads to
_MANY = 20_000  # references. The garbage collector takes a while to walk as many


class KeptRef(NamedTuple):
    """Tells a worker of the pickle of some kept data."""

    token: bytes
    file: SharedFile  # a byte that is set once the trainer has no more use for it, then the pickle
    references: list[int]  # the keys of the classes in the pickle


@dataclass
class _Loaded:
    entries: list[Any]
    classes: list[Any]  # those that the pickle referred to
    watch: Watch
    mapping: MemoryMap
    is_frozen: bool = False  # whether the garbage collector passes it by

    @property
    def memory(self) -> memoryview:
        return memoryview(self.mapping.buffer).cast("B")

    @property
    def size(self) -> int:
        return self.mapping.size + _BYTES_FOR_A_REFERENCE * self.watch.count


class Shelf:
    """The data that this worker keeps, from the least recently used to the most."""

    def __init__(self) -> None:
        self._loaded: dict[bytes, _Loaded] = {}
        self._in_use: bytes | None = None
        self._threads: set[threading.Thread] = set()  # at the start of the epoch
        self._has_thawed = False

    def is_empty(self) -> bool:
        return not self._loaded

    def take(self, ref: KeptRef, classes: list[Any], load: Callable[[Any], list[Any]]) -> list[Any]:
        """Return the entries for an epoch. `load` unpickles them, if they are not here."""
        if ref.token in self._loaded and not are_same(self._loaded[ref.token].classes, classes):
            self._forget(ref.token)
        known: _Loaded | None = self._loaded.pop(ref.token, None)
        self.tidy()
        if not known:
            known = _Loaded([], classes, Watch(), MemoryMap(ref.file))
            known.mapping.release_file()
            known.entries = load(known.memory[1:])
            if not known.watch.add(known.entries):
                return known.entries
        self._loaded[ref.token], self._in_use = known, ref.token
        self._threads = {*threading.enumerate()}
        return known.entries

    def put_back(self) -> bool:
        """End an epoch, once its dataset is freed. Keep its data, if that is as it was.

        Return whether anything was let go, which the garbage collector may have to free.
        """
        token, self._in_use, count = self._in_use, None, len(self._loaded)
        self.tidy()
        if token in self._loaded:
            known = self._loaded[token]
            known.watch.reset_tokenizers()
            may_change = not self._threads.issuperset(threading.enumerate())
            if may_change or known.watch.changed() or not all(map(_is_imported, known.classes)):
                known.watch.is_tree = False  # worker code may have made a cycle in it
                self._forget(token)
            budget = min(_BUDGET, free_memory() // usable_cpus())
            while sum(x.size for x in self._loaded.values()) > budget:
                self._forget(next(iter(self._loaded)))
        self._threads = set()
        return len(self._loaded) < count

    def tidy(self) -> bool:
        """Let go of the data that the trainer has no more use for. Tell if there was any."""
        unused = [x for x, known in self._loaded.items() if known.memory[0] and x != self._in_use]
        for token in unused:
            self._forget(token)
        return bool(unused)

    def freeze(self, anyway: bool) -> None:
        """After a collection, have later ones pass by all that is left, if there is much of it."""
        is_much = any(x.watch.count > _MANY and not x.is_frozen for x in self._loaded.values())
        if anyway or is_much or self._has_thawed:
            gc.freeze()
            self._has_thawed = False
            for known in self._loaded.values():
                known.is_frozen = True

    def _forget(self, token: bytes) -> None:
        known = self._loaded.pop(token)
        if known.is_frozen and not known.watch.is_tree:  # only the collector can free a cycle
            gc.unfreeze()
            self._has_thawed = True


def _is_imported(cls: Any) -> bool:
    """Whether this class is the worker's own, and not one that was made for the epoch."""
    with contextlib.suppress(KeyError, AttributeError):
        return find(sys.modules[cls.__module__], cls.__qualname__) is cls
    return False


shelf = Shelf()
