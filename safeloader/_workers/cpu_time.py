"""Measures how long work needs a CPU, as opposed to waiting for storage."""

from __future__ import annotations

import contextlib
import os
import sys
import time


def wanted_cpu_seconds() -> float:
    """This process's CPU time, and on Linux the time for which this thread was queued for a CPU.

    Without that, a sample that computes on a busy machine would seem to be waiting for its data.
    """
    seconds = time.process_time()
    if sys.platform == "linux":
        with contextlib.suppress(OSError, ValueError, IndexError):
            descriptor = os.open("/proc/thread-self/schedstat", os.O_RDONLY)
            try:
                seconds += int(os.read(descriptor, 128).split()[1]) / 1e9
            finally:
                os.close(descriptor)
    return seconds


class CpuShare:
    """The share of a batch's time that needs a CPU. It is measured on a few batches."""

    _GAP = 0.02  # seconds

    def __init__(self) -> None:
        self._share = 1.0
        self._next = 0.0
        self._at_start: float | None = None

    def begin(self, now: float) -> None:
        self._at_start = wanted_cpu_seconds() if now >= self._next else None

    def end(self, began: float, seconds: float) -> float:
        """The part of this batch's `seconds` that needed a CPU."""
        if self._at_start is not None and seconds > 0:
            self._share = min(1.0, (wanted_cpu_seconds() - self._at_start) / seconds)
            self._next = began + self._GAP
        return self._share * seconds
