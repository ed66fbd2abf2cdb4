"""Measures how long work needs a CPU, as opposed to waiting for storage."""

from __future__ import annotations

import contextlib
import sys
import time

# Windows counts CPU time in ticks of 16 ms, which is longer than much of what is measured.
_COARSE = sys.platform == "win32"
thread_seconds = time.perf_counter if _COARSE else time.thread_time


def queued_seconds(thread: str = "/proc/thread-self") -> float:
    """How long the thread with this folder could have run but had no CPU. Only Linux tells."""
    if sys.platform == "linux":
        with (
            contextlib.suppress(OSError, ValueError, IndexError),
            open(f"{thread}/schedstat", "rb", buffering=0) as file,
        ):
            return int(file.read(128).split()[1]) / 1e9
    return 0.0


def wanted_cpu_seconds() -> float:
    """This process's CPU time, and the time for which this thread was queued for a CPU.

    Without that, a sample that computes on a busy machine would seem to be waiting for its data.
    """
    return time.process_time() + queued_seconds()


class CpuShare:
    """The share of a batch's time that needs a CPU. It is measured on a few batches."""

    _GAP = 0.0 if _COARSE else 0.02  # seconds between two measured batches
    _LEAST = 0.2 if _COARSE else 0.0  # seconds of batches that make one measurement

    def __init__(self) -> None:
        self._share = 1.0
        self._next = self._cpu = self._wall = 0.0
        self._at_start: float | None = None

    def begin(self, now: float) -> None:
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
