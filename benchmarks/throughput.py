"""Samples per second of every loader on each workload, as a ratio to torch fork's.

Each workload has a fresh process, in which the loaders take turns. safeloader and torch-fork always
run. SPDL and Grain come with the `peers` extra.
"""

import contextlib
import functools
import itertools
import math
from pathlib import Path

from benchmarks import common
from benchmarks.common import Rate, Ratio, Share
from benchmarks.loaders import BASELINE, LOADERS, OURS, needs, rate_of_round
from benchmarks.plot import draw
from benchmarks.workloads import TARGET_WORKERS, WORKLOADS
from safeloader._bench.streams import Stream

CASES = WORKLOADS


def turn(stream: Stream, width: int, seconds: float, ahead: int) -> float:
    """Return the rate of a loader that works on `width` batches side by side.

    Each of them may be up to `ahead` batches further than its prefetching alone would take it.
    """
    common.wait_for_quiet()
    for _ in range((6 + ahead) * max(2, width)):  # use up what was made while the others ran
        stream.pull()
    return rate_of_round(stream, seconds, math.lcm(2, width))


def measure(
    name: str, workers: int, loaders: list[str], rounds: int, seconds: float
) -> dict[str, common.Median]:
    """Return the rate of each loader that can run the workload."""
    workload, turns = WORKLOADS[name], {}
    arguments = {"batch_size": workload.batch_size, "collate_fn": workload.collate_fn}
    with contextlib.ExitStack() as stack:
        for loader in loaders:
            try:
                # A dataset each: torch's spawn loader moves its tensors into shared memory.
                opened = LOADERS[loader](workload.dataset(), workers, workload.threads, **arguments)
                stream = stack.enter_context(opened)
                for _ in range(workers):
                    stream.pull()
            except Exception as error:
                if loader == OURS:
                    raise
                common.note(f"{loader} failed on {name}: {error!r}")
                continue
            # Each of SPDL's threads has a batch of its own.
            width = workers * workload.threads if loader.startswith("spdl") else workers
            ahead = common.RUN_AHEAD if loader == OURS else 0
            turns[loader] = functools.partial(turn, stream, width, seconds, ahead)
        return common.take_turns(turns, rounds)


def run(
    cases: list[str],
    loaders: tuple[str, ...] = tuple(LOADERS),
    workers: tuple[int, ...] = (TARGET_WORKERS,),
    rounds: int = 3,
    seconds: float = 0.5,
    plot: Path | None = None,
) -> common.Rows:
    wanted = (OURS, BASELINE, *loaders)
    names = [name for name in LOADERS if name in wanted and common.can_run(name, needs(name))]
    rows = []
    for workload, count in itertools.product(cases, workers):
        common.note(f"Measuring {workload}, num_workers={count}")
        rates = common.in_fresh_process(measure, workload, count, names, rounds, seconds)
        row = {"workload": workload, "workers": count} | dict.fromkeys(names, "failed")
        fork = rates.get(BASELINE)
        for name, rate in rates.items():
            row[name] = Ratio(rate / fork) if fork and name != BASELINE else Rate(rate)
        target = WORKLOADS[workload].target if fork and count == TARGET_WORKERS else None
        row["safeloader's spread"] = Share(rates[OURS].spread)
        row["target"] = common.at_least(row[OURS], target)
        rows.append(row)
        yield "Samples per second, over torch fork's with as many workers", row
    if plot:
        draw(rows, plot)
