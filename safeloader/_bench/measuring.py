"""Times a stream."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from safeloader._bench.processes import ProcessTree
from safeloader._bench.streams import Stream

ROUNDS = 5


@dataclass(frozen=True)
class Round:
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
    _warm_up(stream, workers, prefetch, seconds)

    rounds: list[Round] = []
    spent, cpu_before, began = 0.0, tree.cpu_seconds(), time.perf_counter()
    while len(rounds) < 2 or spent < seconds:
        rounds.append(run_round(stream, seconds / ROUNDS, max(1, workers), step))
        spent += rounds[-1].seconds
        report(min(1.0, spent / seconds))
    cores = (tree.cpu_seconds() - cpu_before) / (time.perf_counter() - began)
    memory = tree.memory_bytes()

    waits = [wait for one in rounds for wait in one.waits]
    if stream.epochs == 1:
        # An epoch that runs to its end leaves no prefetching behind to hold up the next.
        time.sleep(step + workers * prefetch * statistics.fmean(waits))
        stream.new_epoch()
    cold, *later = stream.first_batch_seconds
    return {
        "samples_per_second": sum(one.samples for one in rounds) / spent,
        "spread": statistics.stdev(one.rate for one in rounds),
        "samples": sum(one.samples for one in rounds),
        "batches": len(waits),
        "cold_start_seconds": cold,
        "later_start_seconds": statistics.median(later),
        "median_wait_seconds": statistics.median(waits),
        "p99_wait_seconds": float(np.percentile(waits, 99)),
        "cpu_cores": max(0.0, cores),
        "memory_bytes": memory,
    }


def _warm_up(stream: Stream, workers: int, prefetch: int, seconds: float) -> None:
    """Hear from every worker, then use up what the early ones made while the last was starting."""
    for _ in range(workers - 1):
        if stream.epochs == 1:
            stream.pull()
    deadline = time.perf_counter() + seconds
    for _ in range(workers * prefetch):
        if stream.epochs == 1 and time.perf_counter() < deadline:
            stream.pull()
