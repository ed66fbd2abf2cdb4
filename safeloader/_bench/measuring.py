"""Times one loader: its rate, its waits, its start-up, its CPU time and its memory.

A `Stream` pulls a loader's batches without end, through as many epochs as it takes, and counts
their samples. `measure` takes these steps with it:

1. It times the first batch, which is the cold start.
2. It warms up. Workers that started early have filled their queues, and those batches would arrive
   faster than the loader can keep up.
3. It times several *rounds*. The variation between their rates is the row's spread.
4. It times the first batch of a later epoch.
"""

from __future__ import annotations

import contextlib
import glob
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from safeloader._bench.results import AUTO, Row
from safeloader._bench.streams import Stream
from safeloader._engine.scheduling.tuner import UNDECIDED
from safeloader._machine.resources import queued_seconds, usable_cpus

_ROUNDS = 5
_STEADY_SECONDS = 1.0  # "auto" has settled once its count has not changed for this long
_MOST_TUNING_SECONDS = 30.0
_CLOCK_ERROR = 0.02  # seconds. The system counts each CPU's time in ticks of about half of this.


def run_round(stream: Stream, seconds: float, burst: int, step: float = 0.0) -> list[float]:
    """Pull batches for about `seconds`, sleeping `step` seconds after each. Return each one's wait.

    Workers tend to finish together, so batches arrive in bursts of one for each worker. A round
    that ended inside a burst would get too high or too low a rate, so it runs on to a multiple of
    `burst` batches. A round in which an epoch begins has no such rhythm, and just ends on time.
    """
    waits: list[float] = []
    late = 0.0  # a sleep overshoots, which would look like slow loading, so the next is shorter
    epochs = stream.epochs
    began = now = time.perf_counter()
    while not waits or now - began < seconds or (len(waits) % burst and stream.epochs == epochs):
        stream.pull()
        asked, now = now, time.perf_counter()
        waits.append(now - asked)
        if step:
            time.sleep(step - late)
            due, now = now + step - late, time.perf_counter()
            late = min(now - due, step)
    return waits


def measure(name: str, stream: Stream, seconds: float, step: float) -> tuple[Row, float]:
    """Measure a stream that has not started.

    Return its row, and how many CPUs other programs left free in the meantime.
    """
    tree = ProcessTree()  # before the workers start, since it leaves out processes that exist now
    stream.new_epoch()
    workers = settle(stream, step) if name == AUTO else stream.loader.num_workers
    prefetched = workers * (stream.loader.prefetch_factor or 2)
    _warm_up(stream, workers, prefetched, seconds)

    rates: list[float] = []  # of each round
    waits: list[float] = []
    samples, spent = 0, 0.0
    busy_before, queued_before = stream.busy_seconds, tree.queued_seconds()
    cpu_before, began, idle_before = tree.cpu_seconds(), time.perf_counter(), idle_seconds()
    while len(rates) < 2 or spent < seconds:
        earlier, start = stream.samples, time.perf_counter()
        waits += run_round(stream, seconds / _ROUNDS, max(1, workers), step)
        took, pulled = time.perf_counter() - start, stream.samples - earlier
        rates.append(pulled / took)
        samples, spent = samples + pulled, spent + took
    cpu = max(0.0, tree.cpu_seconds() - cpu_before)
    idle, elapsed = idle_seconds() - idle_before, time.perf_counter() - began
    busy, queued = stream.busy_seconds - busy_before, tree.queued_seconds() - queued_before
    workers = stream.loader.stats().workers if name == AUTO else workers
    memory = tree.memory_bytes()

    if stream.epochs == 1:
        # No later epoch has begun, so start one. First let the workers finish what they have
        # prefetched, as they would have at an epoch's real end. It would hold up the new epoch.
        time.sleep(step + prefetched * statistics.fmean(waits))
        stream.new_epoch()
    row = Row(
        name,
        workers,
        samples_per_second=samples / spent,
        spread=statistics.stdev(rates),
        samples=samples,
        batches=len(waits),
        cold_start_seconds=stream.first_batch_seconds[0],
        later_start_seconds=statistics.median(stream.first_batch_seconds[1:]),
        median_wait_seconds=statistics.median(waits),
        p99_wait_seconds=float(np.percentile(waits, 99)),
        cpu_cores=cpu / elapsed,
        memory_bytes=memory,
        # The share of the time spent making batches that was neither on a CPU nor queued for one.
        waiting_share=max(0.0, 1 - (cpu + max(0.0, queued)) / busy) if busy > 0 else None,
    )
    on_offer = cpu + idle + usable_cpus() * _CLOCK_ERROR  # what the loader used, or nobody did
    return row, on_offer / elapsed


def settle(stream: Stream, step: float) -> int:
    """Pull until `num_workers="auto"` has stopped changing its count, and return that count."""
    count, began = -1, time.perf_counter()
    now = changed = began
    while now - changed < _STEADY_SECONDS and now - began < _MOST_TUNING_SECONDS:
        run_round(stream, _STEADY_SECONDS / 10, 1, step)
        now, stats = time.perf_counter(), stream.loader.stats()
        if stats.workers != count or stats.workers_reason in UNDECIDED:
            count, changed = stats.workers, now
    return count


def _warm_up(stream: Stream, workers: int, prefetched: int, seconds: float) -> None:
    """Take a batch from every worker, and then the batches that the workers have prefetched.

    Workers that started early filled their queues while the last worker was still starting, so
    those batches must not be timed. The warm-up stops early if the first epoch ends.
    """
    for _ in range(workers - 1):
        if stream.epochs == 1:
            stream.pull()
    deadline = time.perf_counter() + seconds
    for _ in range(prefetched):
        if stream.epochs == 1 and time.perf_counter() < deadline:
            stream.pull()


# ---- CPU time and memory ----


def idle_seconds() -> float:
    """Return how long the CPUs that this process may run on have been idle so far, in sum."""
    import psutil

    # An affinity is no help where a container shows only its own CPUs, numbered from 0.
    times = psutil.cpu_times(percpu=True)
    allowed = getattr(os, "sched_getaffinity", lambda _: ())(0)
    own = [times[at] for at in allowed] if allowed and max(allowed) < len(times) else times
    return sum(each.idle + getattr(each, "iowait", 0.0) for each in own)


class ProcessTree:
    """Measures this process, together with the descendants that it starts from now on.

    Descendants that exist already, such as another loader's busy workers, are left out.
    """

    def __init__(self) -> None:
        import psutil

        self._own = psutil.Process()
        self._older = set(self._own.children(recursive=True))
        self._unreadable = psutil.Error

    def cpu_seconds(self) -> float:
        """Return the CPU time so far, with that of ended children where the system keeps it."""
        return self._total(lambda process: sum(process.cpu_times()[:4]))

    def queued_seconds(self) -> float:
        """Return how long threads have waited for a free CPU so far. It is 0 except on Linux."""
        return self._total(
            lambda process: sum(map(queued_seconds, glob.glob(f"/proc/{process.pid}/task/*")))
        )

    def memory_bytes(self) -> int:
        """Return the memory in use now, with each shared page counted once."""
        return int(self._total(self._memory))

    def _memory(self, process: Any) -> int:
        """Return one process's part of the memory.

        On Linux that is its proportional set size (PSS), which divides each shared page among its
        users. Elsewhere this process counts all of its pages, and the others count only their
        private pages.
        """
        try:
            info = process.memory_full_info()
        except (self._unreadable, OSError):
            return int(process.memory_info().rss)
        return int(getattr(info, "pss", info.rss if process is self._own else info.uss))

    def _total(self, measure: Callable[[Any], float]) -> float:
        """Add up `measure(process)` over this process and its new descendants."""
        total = 0.0
        for process in {self._own, *self._own.children(recursive=True)} - self._older:
            with contextlib.suppress(self._unreadable):  # it has just ended
                total += measure(process)
        return total
