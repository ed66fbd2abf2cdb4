"""Decides when to take a snapshot, so that snapshots cost little and replays stay short."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator

from safeloader._workers.cpu_time import thread_seconds

_CHEAP = 0.001  # seconds: a snapshot this quick can be taken at every batch
_MOST_BATCHES = 64
_LEAST_GAP = 0.02


class Pace:
    """An eager pace takes every snapshot that is cheap."""

    def __init__(self, eager: bool) -> None:
        self._eager = eager
        self._batches = 0
        self._cost = 0.0
        self._last = time.perf_counter()

    def due(self) -> bool:
        """Call it once for each batch."""
        self._batches += 1
        if self._cost < _CHEAP and (self._eager or self._batches >= _MOST_BATCHES):
            return True
        return time.perf_counter() - self._last > max(_LEAST_GAP, 20 * self._cost)

    @contextlib.contextmanager
    def taking(self) -> Iterator[None]:
        start = thread_seconds()
        yield
        self._batches, self._cost = 0, thread_seconds() - start
        self._last = time.perf_counter()
