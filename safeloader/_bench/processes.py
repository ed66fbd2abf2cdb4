"""CPU time and memory of this process and the ones that it starts."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any


class ProcessTree:
    """Descendants that are there already, such as another loader's workers, are left out."""

    def __init__(self) -> None:
        import psutil

        self._own = psutil.Process()
        self._older = set(self._own.children(recursive=True))
        self._unreadable = psutil.Error

    def cpu_seconds(self) -> float:
        """The time of a process that has ended is in its parent's, where the system keeps that."""
        return self._total(lambda process: sum(process.cpu_times()[:4]))

    def memory_bytes(self) -> int:
        return int(self._total(self._memory))

    def _memory(self, process: Any) -> int:
        """PSS divides a shared page among its users. Without it, ours are counted once, here."""
        try:
            info = process.memory_full_info()
        except self._unreadable:
            return int(process.memory_info().rss)
        return int(getattr(info, "pss", info.rss if process is self._own else info.uss))

    def _total(self, measure: Callable[[Any], float]) -> float:
        total = 0.0
        for process in {self._own, *self._own.children(recursive=True)} - self._older:
            with contextlib.suppress(self._unreadable):  # it has just ended
                total += measure(process)
        return total
