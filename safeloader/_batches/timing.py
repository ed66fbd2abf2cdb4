"""Times batches: how much of their time needs a CPU, and how often to take a snapshot."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Iterator

from safeloader._machine.resources import queued_seconds

# Windows counts CPU time in ticks of 16 ms, which is longer than much of what is measured.
_COARSE = sys.platform == "win32"
thread_seconds = time.perf_counter if _COARSE else time.thread_time


def wanted_cpu_seconds() -> float:
    """This process's CPU time, plus the time for which this thread was queued for a CPU.

    Without the second part, a sample that computes on a busy machine would seem to be waiting for
    storage.
    """
    return time.process_time() + queued_seconds()


class CpuShare:
    """Estimates the share of a batch's time that needs a CPU, from a few batches a second."""

    _GAP = 0.0 if _COARSE else 0.02  # seconds between two measured batches
    _LEAST = 0.2 if _COARSE else 0.0  # seconds of batches that make one measurement

    def __init__(self) -> None:
        self._share = 1.0
        self._next = self._cpu = self._wall = 0.0
        self._at_start: float | None = None

    def begin(self, now: float) -> None:
        """Note that a batch begins."""
        self._at_start = wanted_cpu_seconds() if now >= self._next else None

    def end(self, began: float, seconds: float) -> float:
        """The part of this batch's `seconds` that needed a CPU."""
        if self._at_start is not None and seconds > 0:
            self._cpu += wanted_cpu_seconds() - self._at_start
            self._wall += seconds
            self._next = began + self._GAP
            if self._wall >= self._LEAST:
                self._share, self._cpu, self._wall = min(1.0, self._cpu / self._wall), 0.0, 0.0
        return self._share * seconds


_CHEAP = 0.001  # seconds: a snapshot this quick can be taken at every batch
_MOST_BATCHES = 64
_LEAST_GAP = 0.02


class Pace:
    """Decides when to take a snapshot of a dataset or sampler.

    The batches since the last snapshot must be made again after a worker's death, or on resuming.
    So snapshots should be frequent, yet take no more than a twentieth of the time. An `eager` pace
    takes one after every batch, as long as they are cheap.
    """

    def __init__(self, eager: bool) -> None:
        self._eager = eager
        self._batches = 0
        self._cost = 0.0
        self._last = time.perf_counter()

    def due(self) -> bool:
        """Whether to take a snapshot now. Call it once for each batch."""
        self._batches += 1
        if self._cost < _CHEAP and (self._eager or self._batches >= _MOST_BATCHES):
            return True
        if self._batches == 1 and not self._eager:  # the epoch's start waits for its first batch
            return False
        return time.perf_counter() - self._last > max(_LEAST_GAP, 20 * self._cost)

    @contextlib.contextmanager
    def taking(self) -> Iterator[None]:
        """Time the block, which takes the snapshot."""
        start = thread_seconds()
        yield
        self._batches, self._cost = 0, thread_seconds() - start
        self._last = time.perf_counter()
