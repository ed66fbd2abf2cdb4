"""`num_workers="auto"` against fixed counts and against fork, and what `seeding="batch"` costs."""

import contextlib
import math
import statistics
import time
from typing import Any

from loaders import BASELINE
from throughput import wait_for_quiet
from torch.utils import data
from workloads import TARGET_WORKERS, WORKLOADS

import safeloader
from safeloader._bench.measuring import OurStream, ProcessTree, run_round, settle
from safeloader._engine.limits import default_workers, usable_cpus

SEEDINGS = ("worker", "batch")
LEAST_OF_BEST = 0.9
STEPS = (0.02, 0.05)  # seconds; a batch of the storage workload takes about 0.035


def fixed_counts(name: str) -> list[int]:
    """The counts of one or more that `benchmark` would try.

    Only the storage workload can gain from more workers than CPUs.
    """
    cpus = usable_cpus()
    beyond = (2 * cpus, 4 * cpus) if name == "storage" else ()
    return sorted({*default_workers(cpus), TARGET_WORKERS, *beyond} - {0})


def open_stream(name: str, **arguments: Any) -> OurStream:
    """A stream that is never closed, so that its workers stay in the pool for the next."""
    workload = WORKLOADS[name]
    batching = {"batch_size": workload.batch_size, "collate_fn": workload.collate_fn}
    return OurStream(workload.dataset(), **batching, **arguments)


def measure(name: str, counts: list[int] | None, rounds: int, seconds: float) -> dict[str, Any]:
    """The median rate of "auto" and of each fixed count. They take turns with the same workers."""
    tree = ProcessTree()
    fixed = {
        (seeding, count): open_stream(name, num_workers=count, seeding=seeding)
        for count in counts or fixed_counts(name)
        for seeding in SEEDINGS
    }
    tuned = open_stream(name, num_workers="auto")
    _turn(fixed[max(fixed)], 0)
    wait_for_quiet(tree)
    settle(tuned)
    tuned.end_epoch()
    seen: dict[OurStream, list[float]] = {stream: [] for stream in (*fixed.values(), tuned)}
    for stream in list(seen) * rounds:
        seen[stream].append(_turn(stream, seconds))
    rate = statistics.median(seen[tuned])
    rows = [
        {"seeding": seeding, "workers": count, "samples_per_second": statistics.median(seen[one])}
        for (seeding, count), one in fixed.items()
    ]
    return {
        "workload": name,
        "samples_per_second": rate,
        "rounds": seen[tuned],
        "workers": tuned.loader.stats().workers,
        "fixed": rows,
        "target": LEAST_OF_BEST,
        "seeding_target": WORKLOADS[name].seeding_target,
    }


def _turn(stream: OurStream, seconds: float) -> float:
    """The rate of one round, in an epoch of its own whose first batches are not timed."""
    stream.new_epoch()
    workers = stream.loader.stats().workers
    for _ in range(1 + 3 * workers):
        stream.pull()
    rate = run_round(stream, seconds, max(1, workers)).rate
    stream.end_epoch()
    return rate


def final_count(step: float, seconds: float) -> dict[str, Any]:
    """The count that "auto" ends with on the storage workload, beside what this step needs."""
    alone = open_stream("storage")
    cost = statistics.median(run_round(alone, 0.2, 1).waits)
    tuned = open_stream("storage", num_workers="auto")
    settle(tuned, step)
    run_round(tuned, seconds, 1, step)
    workers, needed = tuned.loader.stats().workers, math.ceil(cost / step)
    tuned.end_epoch()
    return {
        "step_seconds": step,
        "batch_seconds": cost,
        "needed": needed,
        "workers": workers,
        "target": needed + 1,
    }


def first_batch(loader: str) -> float:
    """Seconds from building a process's first loader to its first batch of tabular rows."""
    workload, ours = WORKLOADS["tabular"], safeloader.DataLoader
    dataset, began = workload.dataset(), time.perf_counter()
    with contextlib.ExitStack() as stack:
        if loader == BASELINE:
            forking = {"num_workers": TARGET_WORKERS, "multiprocessing_context": "fork"}
            built = data.DataLoader(dataset, workload.batch_size, **forking)
        else:
            built = stack.enter_context(ours(dataset, workload.batch_size, num_workers="auto"))
        batches = iter(built)
        next(batches)
        return time.perf_counter() - began
