"""Keeps workers warm between epochs.

A pool belongs to one dataset object: a worker's module-level caches would leak from training to
validation. Every loader over that object shares it.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time
import weakref
from typing import Any

from safeloader._payload.pickler import Payload
from safeloader._payload.store import PayloadCache
from safeloader._state.reloads import Reloads
from safeloader._transport.memory import uses_proc
from safeloader._workers.worker import DESCRIPTORS, Worker, close_all

LINGER_SECONDS = 30.0  # for which a pool waits for a new loader
_SETTLE_SECONDS = 3.0  # for a sample of an abandoned epoch: about what a new worker would take

_lock = threading.RLock()
_pools: dict[int, Pool] = {}


class Pool:
    def __init__(self, dataset: object) -> None:
        self.cache = PayloadCache()
        self._key = id(dataset)
        self._idle: list[Worker] = []
        self._fits: weakref.WeakKeyDictionary[Worker, object] = weakref.WeakKeyDictionary()
        self._reloads = Reloads()
        self._claims = 0
        self._timer: threading.Timer | None = None
        self._strong: object = None
        self._finalizer: weakref.finalize[..., Any] | None = None
        try:
            self._finalizer = weakref.finalize(dataset, self._end)
            self._finalizer.atexit = False
        except TypeError:  # a list: hold it, so that its id is not reused
            self._strong = dataset

    def acquire(self, count: int, payload: Payload, warm: bool) -> list[Worker]:
        """Warm workers that can take this payload, and new ones for the rest."""
        fit = self._fit(payload)
        with _lock:
            idle, self._idle = self._idle, []
        chosen: list[Worker] = []
        try:
            deadline = time.monotonic() + _SETTLE_SECONDS
            usable = [w for w in idle if self._fits[w] == fit and w.settle(deadline)]
            close_all(worker for worker in idle if worker not in usable)
            chosen += usable[: count if warm else 0]
            self._idle += usable[len(chosen) :]
            while len(chosen) < count:
                chosen.append(Worker(payload.at_start, DESCRIPTORS * (count - len(chosen) + 2)))
                self._fits[chosen[-1]] = fit
        except BaseException:
            close_all([*chosen, *idle])
            raise
        return chosen

    def replace(self, dead: Worker) -> Worker:
        close_all([dead])
        worker = Worker(dead.at_start, 3 * DESCRIPTORS)
        self._fits[worker] = self._fits[dead]
        return worker

    def release(self, workers: list[Worker], in_use: object) -> None:
        kept = [worker for worker in workers if worker.reusable and _pools.get(self._key) is self]
        for worker in kept:
            worker.drop(in_use)
        with _lock:
            self._idle[:0] = kept
        close_all(worker for worker in workers if worker not in kept)

    def close(self) -> None:
        with _lock:
            idle, self._idle = self._idle, []
        close_all(idle)
        self.cache.clear()

    def _fit(self, payload: Payload) -> object:
        """What a worker gets only as it starts, and so must have in common with this epoch."""
        reloads = self._reloads.count()
        return payload.script, frozenset(map(id, payload.at_start)), reloads, uses_proc()

    def _claim(self) -> None:
        self._claims += 1
        if self._timer:
            self._timer.cancel()

    def _unclaim(self) -> None:
        with _lock:
            self._claims -= 1
            if self._claims:
                return
            if self._idle and self._strong is None and _pools.get(self._key) is self:
                self._timer = threading.Timer(LINGER_SECONDS, self._end_if_unclaimed)
                self._timer.daemon = True
                with contextlib.suppress(RuntimeError):  # no new threads at interpreter exit
                    return self._timer.start()
        self._end_if_unclaimed()

    def _end_if_unclaimed(self) -> None:
        with _lock:
            if not self._claims:
                self._end()

    def _end(self) -> None:
        if self._finalizer:
            self._finalizer.detach()
        if _pools.get(self._key) is self:
            del _pools[self._key]
        if self._timer:
            self._timer.cancel()
        self.close()


class Claim:
    """Keeps the dataset's pool for as long as a loader or an iterator holds this object."""

    def __init__(self, dataset: object) -> None:
        self._dataset = dataset
        with _lock:
            if id(dataset) not in _pools:
                _pools[id(dataset)] = Pool(dataset)
            self.pool = _pools[id(dataset)]
            self.pool._claim()
        weakref.finalize(self, self.pool._unclaim).atexit = False

    @property
    def is_current(self) -> bool:
        """False in a forked child, which makes pools of its own."""
        return _pools.get(id(self._dataset)) is self.pool


def _forget_pools() -> None:
    global _lock
    _lock = threading.RLock()
    _pools.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_pools)
