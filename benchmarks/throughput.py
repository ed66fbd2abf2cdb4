"""Samples per second of every loader on one workload, as a ratio to torch fork's."""

import contextlib
import math
import statistics
import sys
import time
from typing import Any

from loaders import BASELINE, LOADERS, OURS, batches_at_once
from workloads import TARGET_WORKERS, WORKLOADS

from safeloader._bench.benchmark import one_line
from safeloader._bench.measuring import ProcessTree, Stream, run_round

QUIET_SECONDS, QUIET_CORES = 0.2, 0.06


def measure(
    name: str, workers: int, loaders: list[str], rounds: int, seconds: float
) -> list[dict[str, Any]]:
    workload, tree = WORKLOADS[name], ProcessTree()
    arguments = {"batch_size": workload.batch_size, "collate_fn": workload.collate_fn}
    streams, errors = {}, {}
    with contextlib.ExitStack() as stack:
        for loader in loaders:
            try:
                # A dataset each: torch's spawn loader moves its tensors into shared memory.
                opened = LOADERS[loader](workload.dataset(), workers, workload.threads, **arguments)
                stream = stack.enter_context(opened)
                for _ in range(workers):
                    stream.pull()
                streams[loader] = stream
            except Exception as error:
                if loader == OURS:
                    raise
                errors[loader] = one_line(error)
        widths = {loader: batches_at_once(loader, workers, workload.threads) for loader in streams}
        seen = rates(streams, tree, widths, rounds, seconds)
    medians = {loader: statistics.median(values) for loader, values in seen.items()}
    base = medians.get(BASELINE)
    return [
        {
            "workload": name,
            "workers": workers,
            "loader": loader,
            "samples_per_second": medians.get(loader),
            "rounds": seen.get(loader, []),
            "ratio": medians[loader] / base if base and loader in medians else None,
            "target": workload.target if (loader, workers) == (OURS, TARGET_WORKERS) else None,
            "error": errors.get(loader),
        }
        for loader in loaders
    ]


def rates(
    streams: dict[str, Stream],
    tree: ProcessTree,
    widths: dict[str, int],
    rounds: int,
    seconds: float,
) -> dict[str, list[float]]:
    """Each stream's rate in each round, measured in turn so that drift hits all alike."""
    seen: dict[str, list[float]] = {name: [] for name in streams}
    for _ in range(rounds):
        for name, stream in streams.items():
            wait_for_quiet(tree)
            for _ in range(
                6 * max(2, widths[name])
            ):  # use up what was prefetched while the others ran
                stream.pull()
            seen[name].append(run_round(stream, seconds, math.lcm(2, widths[name])).rate)
    return seen


def wait_for_quiet(tree: ProcessTree) -> None:
    """Wait until the loader before has filled its buffers, so that it cannot slow the next."""
    for _ in range(50):
        before = tree.cpu_seconds()
        time.sleep(QUIET_SECONDS)
        if (cores := (tree.cpu_seconds() - before) / QUIET_SECONDS) < QUIET_CORES:
            return
    print(f"Idle loaders keep using {cores:.2f} cores, which lowers this rate.", file=sys.stderr)
