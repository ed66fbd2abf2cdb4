"""`num_workers="auto"` against fixed counts and against fork, and what `seeding="batch"` costs.

On each workload "auto" settles, and then takes turns with each fixed count under both seedings.
"first-batch" times a process's first batch, and "slow-step" compares the final count with what a
slow training step needs.
"""

import contextlib
import functools
import math
import statistics
import time
from typing import Any

from torch.utils import data

import safeloader
from benchmarks import common
from benchmarks.common import Rate, Ratio, Row, Seconds, Share
from benchmarks.loaders import rate_of_round
from benchmarks.workloads import TARGET_WORKERS, WORKLOADS
from safeloader._bench import measuring
from safeloader._bench.streams import OurStream
from safeloader._engine.limits import default_workers, usable_cpus

TUNED = [name for name, workload in WORKLOADS.items() if workload.threads == 1]
CASES = [*TUNED, "first-batch", "slow-step"]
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


def turn(stream: OurStream, seconds: float) -> float:
    """The rate of one round, in an epoch of its own whose first batches are not timed."""
    stream.new_epoch()
    workers = stream.loader.stats().workers
    for _ in range(1 + 3 * workers):
        stream.pull()
    rate = rate_of_round(stream, seconds, max(1, workers))
    stream.end_epoch()
    return rate


def against_fixed(name: str, counts: list[int], rounds: int, seconds: float) -> Row:
    """Compare "auto" with each fixed count. They take turns with the same workers."""
    streams: dict[Any, OurStream] = {
        (seeding, count): open_stream(name, num_workers=count, seeding=seeding)
        for count in counts
        for seeding in SEEDINGS
    }
    tuned = streams["auto"] = open_stream(name, num_workers="auto")
    turn(streams["worker", max(counts)], 0)
    common.wait_for_quiet()
    measuring.settle(tuned, 0)
    tuned.end_epoch()
    turns = {key: functools.partial(turn, stream, seconds) for key, stream in streams.items()}
    rates = common.take_turns(turns, rounds)

    row = {"workload": name, "auto": Rate(rates["auto"]), "workers": tuned.loader.stats().workers}
    for seeding in SEEDINGS:
        rate, best = max((rates[seeding, count], count) for count in counts)
        row[f'best count with `seeding="{seeding}"`'] = best
        ratio = row[f'auto over "{seeding}"'] = Ratio(rates["auto"] / rate)
        row[f'target over "{seeding}"'] = common.at_least(ratio, LEAST_OF_BEST)
    if TARGET_WORKERS in counts:
        cost = Share(1 - rates["batch", TARGET_WORKERS] / rates["worker", TARGET_WORKERS])
        row[f'cost of "batch" with {TARGET_WORKERS} workers'] = cost
        row["target of that"] = common.at_most(cost, WORKLOADS[name].seeding_target)
    return row


def final_count(step: float, seconds: float) -> Row:
    """The count that "auto" ends with on the storage workload, beside what this step needs."""
    alone = open_stream("storage")
    cost = statistics.median(measuring.run_round(alone, 0.2, 1))
    tuned = open_stream("storage", num_workers="auto")
    measuring.settle(tuned, step)
    measuring.run_round(tuned, seconds, 1, step)
    workers, needed = tuned.loader.stats().workers, math.ceil(cost / step)
    tuned.end_epoch()
    row = {"step": Seconds(step), "a batch takes": Seconds(cost), "workers needed": needed}
    return row | {"auto ends with": workers, "target": common.at_most(workers, needed + 1)}


def first_batch(loader: str) -> float:
    """Seconds from building a process's first loader to its first batch of tabular rows."""
    workload, ours = WORKLOADS["tabular"], safeloader.DataLoader
    dataset, began = workload.dataset(), time.perf_counter()
    with contextlib.ExitStack() as stack:
        if loader == "fork":
            forking = {"num_workers": TARGET_WORKERS, "multiprocessing_context": "fork"}
            built = data.DataLoader(dataset, workload.batch_size, **forking)
        else:
            built = stack.enter_context(ours(dataset, workload.batch_size, num_workers="auto"))
        batches = iter(built)
        next(batches)
        return time.perf_counter() - began


def run(
    cases: list[str], workers: list[int] | None = None, rounds: int = 3, seconds: float = 0.5
) -> common.Rows:
    with common.fresh_process() as call:
        for name in sorted((x for x in cases if x in TUNED), key=lambda x: max(fixed_counts(x))):
            common.note(f"Measuring auto on {name}")
            row = call(against_fixed, name, workers or fixed_counts(name), rounds, seconds)
            yield '`num_workers="auto"` against the best fixed count', row
    if "first-batch" in cases and common.can_run("first-batch", "fork"):
        start = functools.partial(common.in_fresh_process, first_batch)
        turns = {name: functools.partial(start, name) for name in ("auto", "fork")}
        ours, fork = common.take_turns(turns, rounds).values()
        title = "From building a process's first loader to its first batch"
        yield title, common.compared(Seconds(ours), fork, None)
    if "slow-step" in cases:
        with common.fresh_process() as call:
            for step in STEPS:
                yield "On storage, with a slow training step", call(final_count, step, 10 * seconds)
