"""Times a stream."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from safeloader._bench.processes import ProcessTree
from safeloader._bench.streams import OurStream, Stream
from safeloader._epoch.options import AutoWorkers
from safeloader._epoch.tuner import UNDECIDED

ROUNDS = 5
_STEADY_SECONDS = 1.0  # for which a tuned count must have stood
_MOST_TUNING_SECONDS = 30.0


@dataclass(frozen=True)
class Round:
    """A stretch of timed batches."""

    samples: int
    seconds: float
    waits: list[float]  # for each batch

    @property
    def rate(self) -> float:
        return self.samples / self.seconds


def run_round(stream: Stream, seconds: float, burst: int, step: float = 0.0) -> Round:
    """Pull for `seconds`, and on to a multiple of `burst` batches: workers finish together.

    A round in which an epoch begins has no such rhythm, and just ends on time.
    """
    waits: list[float] = []
    samples, epochs = stream.samples, stream.epochs
    began = now = time.perf_counter()
    while not waits or now - began < seconds or (len(waits) % burst and stream.epochs == epochs):
        stream.pull()
        asked, now = now, time.perf_counter()
        waits.append(now - asked)
        if step:
            time.sleep(step)
            now = time.perf_counter()
    return Round(stream.samples - samples, now - began, waits)


def measure(
    stream: Stream,
    workers: int,
    prefetch: int,
    seconds: float,
    step: float,
    report: Callable[[float], None],
) -> dict[str, Any]:
    """The figures of a `Row`, for a stream that has not started. `report` gets the share done."""
    tree = ProcessTree()
    stream.new_epoch()
    tuned = stream if isinstance(stream, OurStream) and isinstance(workers, AutoWorkers) else None
    if tuned:
        workers = settle(tuned, step)
    _warm_up(stream, workers, prefetch, seconds)

    rounds: list[Round] = []
    busy_before, queued_before = stream.busy_seconds, tree.queued_seconds()
    spent, cpu_before, began = 0.0, tree.cpu_seconds(), time.perf_counter()
    while len(rounds) < 2 or spent < seconds:
        rounds.append(run_round(stream, seconds / ROUNDS, max(1, workers), step))
        spent += rounds[-1].seconds
        report(min(1.0, spent / seconds))
    cpu = max(0.0, tree.cpu_seconds() - cpu_before)
    cores = cpu / (time.perf_counter() - began)
    busy, queued = stream.busy_seconds - busy_before, tree.queued_seconds() - queued_before
    workers = tuned.loader.stats().workers if tuned else workers
    memory = tree.memory_bytes()

    waits = [wait for one in rounds for wait in one.waits]
    if stream.epochs == 1:
        # An epoch that runs to its end leaves no prefetching behind to hold up the next.
        time.sleep(step + workers * prefetch * statistics.fmean(waits))
        stream.new_epoch()
    cold, *later = stream.first_batch_seconds
    return {
        "workers": workers,
        "samples_per_second": sum(one.samples for one in rounds) / spent,
        "spread": statistics.stdev(one.rate for one in rounds),
        "samples": sum(one.samples for one in rounds),
        "batches": len(waits),
        "cold_start_seconds": cold,
        "later_start_seconds": statistics.median(later),
        "median_wait_seconds": statistics.median(waits),
        "p99_wait_seconds": float(np.percentile(waits, 99)),
        "cpu_cores": cores,
        "memory_bytes": memory,
        "waiting_share": max(0.0, 1 - (cpu + max(0.0, queued)) / busy) if busy > 0 else None,
    }


def settle(stream: OurStream, step: float = 0.0) -> int:
    """Pull until `num_workers="auto"` has stopped changing its count, and return that count."""
    count, began = -1, time.perf_counter()
    now = changed = began
    while now - changed < _STEADY_SECONDS and now - began < _MOST_TUNING_SECONDS:
        run_round(stream, _STEADY_SECONDS / 10, 1, step)
        now, stats = time.perf_counter(), stream.loader.stats()
        if stats.workers != count or stats.workers_reason in UNDECIDED:
            count, changed = stats.workers, now
    return count


def _warm_up(stream: Stream, workers: int, prefetch: int, seconds: float) -> None:
    """Hear from every worker, then use up what the early ones made while the last was starting."""
    for _ in range(workers - 1):
        if stream.epochs == 1:
            stream.pull()
    deadline = time.perf_counter() + seconds
    for _ in range(workers * prefetch):
        if stream.epochs == 1 and time.perf_counter() < deadline:
            stream.pull()
