"""CPU time and memory of this process and the ones that it starts."""

from __future__ import annotations

import contextlib
import glob
from collections.abc import Callable
from typing import Any

from safeloader._workers.cpu_time import queued_seconds


class ProcessTree:
    """This process and its new descendants. Older ones, such as busy workers, are left out."""

    def __init__(self) -> None:
        import psutil

        self._own = psutil.Process()
        self._older = set(self._own.children(recursive=True))
        self._unreadable = psutil.Error

    def cpu_seconds(self) -> float:
        """CPU time so far. That of ended processes counts, where the system keeps it."""
        return self._total(lambda process: sum(process.cpu_times()[:4]))

    def queued_seconds(self) -> float:
        """The time so far for which threads could have run but had no CPU. Only Linux tells."""
        return self._total(_queued_seconds)

    def memory_bytes(self) -> int:
        return int(self._total(self._memory))

    def _memory(self, process: Any) -> int:
        """The process's PSS. Where there is none, shared pages count once, for this process."""
        try:
            info = process.memory_full_info()
        except (self._unreadable, OSError):
            return int(process.memory_info().rss)
        return int(getattr(info, "pss", info.rss if process is self._own else info.uss))

    def _total(self, measure: Callable[[Any], float]) -> float:
        total = 0.0
        for process in {self._own, *self._own.children(recursive=True)} - self._older:
            with contextlib.suppress(self._unreadable):  # it has just ended
                total += measure(process)
        return total


def _queued_seconds(process: Any) -> float:
    return sum(map(queued_seconds, glob.glob(f"/proc/{process.pid}/task/*")))
