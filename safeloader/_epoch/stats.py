"""The figures of an epoch."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from typing import Any

from safeloader._transport.memory import format_bytes
from safeloader._workers.fetching import show

_BOTTLENECK = 0.1  # of the epoch's time, spent waiting
_SLOW_PICKLE = 0.25  # seconds


@dataclass(frozen=True)
class Stats:
    """The current or last epoch of a loader."""

    __module__ = "safeloader"

    batches: int = 0
    samples: int = 0
    wait_seconds: float = 0.0  # in next(), start-up aside
    startup_seconds: float = 0.0  # from iter() until every worker had the dataset
    worker_busy: float = 0.0  # the share of their time that workers spent on batches, 0 to 1
    shared_bytes: int = 0
    restarts: int = 0
    skipped: tuple[Any, ...] = ()
    _workers: int = field(default=0, repr=False)
    _seconds: float = field(default=0.0, repr=False)  # since start-up ended
    _pickling_seconds: float = field(default=0.0, repr=False)

    def __str__(self) -> str:
        if not self.batches:
            return "No batch has been loaded yet."
        lines = [
            f"{self.batches} batches, {self.samples} samples in {self._seconds:.2f} s, "
            f"after {self.startup_seconds:.2f} s of start-up",
            f"The training loop waited {self.wait_seconds:.2f} s ({self._waiting:.0%}).",
        ]
        if self._workers:
            lines.append(
                f"Workers: {self._workers}, {self.worker_busy:.0%} busy, "
                f"{format_bytes(self.shared_bytes)} of shared memory, {self.restarts} restarted"
            )
        if self.skipped:
            lines.append(f"Skipped indices: {show(list(self.skipped))}")
        lines.append(self._verdict())
        if self._pickling_seconds > _SLOW_PICKLE:
            lines.append(
                f"Sending the dataset took {self._pickling_seconds:.1f} s. Small Python objects "
                "are pickled again each epoch: keep them in arrays, or set persistent_workers=True."
            )
        return "\n".join(lines)

    @property
    def _waiting(self) -> float:
        return min(1.0, self.wait_seconds / self._seconds) if self._seconds > 0 else 0.0

    def _verdict(self) -> str:
        if self._waiting < _BOTTLENECK:
            return "Loading is not the bottleneck."
        if not self._workers:
            return "Loading is the bottleneck: set num_workers, so that it overlaps with training."
        if self.worker_busy < 0.5:
            return (
                "Loading is the bottleneck, though workers are often idle: raise prefetch_factor."
            )
        return "Loading is the bottleneck: add workers, or make each sample cheaper."


class EpochCounters:
    """Counts while an epoch runs. Times are by `perf_counter`."""

    def __init__(self, workers: int) -> None:
        self.began = self.ready = self.latest = time.perf_counter()
        self.batches = self.samples = self.restarts = self.dataset_bytes = 0
        self.waited = self.busy = self.pickling = 0.0
        self.worker_bytes = [0] * workers
        self.skipped: list[Any] = []

    def stats(self) -> Stats:
        workers = len(self.worker_bytes)
        seconds = max(0.0, self.latest - self.ready)
        return Stats(
            batches=self.batches,
            samples=self.samples,
            wait_seconds=max(0.0, self.waited),
            startup_seconds=self.ready - self.began,
            worker_busy=min(1.0, self.busy / (workers * seconds)) if workers and seconds else 0.0,
            shared_bytes=self.dataset_bytes + sum(self.worker_bytes),
            restarts=self.restarts,
            skipped=tuple(self.skipped),
            _workers=workers,
            _seconds=seconds,
            _pickling_seconds=self.pickling,
        )
