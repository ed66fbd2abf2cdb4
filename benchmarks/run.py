"""Measures safeloader's throughput, start-up, memory and tuning beside torch, SPDL and Grain.

    python benchmarks/run.py --json results.json --plot throughput.png    # everything
    python benchmarks/run.py --parts throughput --workloads jpeg --workers 1,4 --loaders grain
    python benchmarks/run.py --parts startup --cases later,later-array
    python benchmarks/run.py --parts auto,first-batch,slow-step
    python benchmarks/run.py --show results.json --plot throughput.png    # measure nothing

Needs the `bench` extra and Pillow, and the `peers` extra for SPDL and Grain. Measurements run in
fresh processes. The loaders take turns, round after round, and the median round counts.
"""

import argparse
import contextlib
import importlib.util
import itertools
import json
import multiprocessing
import statistics
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import auto
import display
import reporting
import startup
import throughput
from loaders import BASELINE, LOADERS, OURS, missing
from reporting import note
from workloads import TARGET_WORKERS, WORKLOADS

from safeloader._bench.results import check_plot_file, require
from safeloader._cli.cli import duration, positive_count, worker_counts

warnings.filterwarnings("ignore", "This DataLoader will create")
Row = dict[str, Any]


@contextlib.contextmanager
def fresh_process() -> Iterator[Callable[..., Any]]:
    """Gives a way to call functions in a process where nothing has left threads or memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield lambda function, *arguments: pool.submit(function, *arguments).result()


def can_run(name: str, reason: str | None) -> bool:
    if reason:
        note(f"Skipping {name}: {reason}.")
    return not reason


def measure_throughput(options: argparse.Namespace) -> Iterator[Row]:
    wanted = (OURS, BASELINE, *options.loaders)
    loaders = [name for name in LOADERS if name in wanted and can_run(name, missing(name))]
    for name, workers in itertools.product(options.workloads, options.workers):
        note(f"Measuring {name}, num_workers={workers}")
        with fresh_process() as call:
            rows = call(throughput.measure, name, workers, loaders, options.rounds, options.seconds)
        yield from rows


def measure_startup(options: argparse.Namespace) -> Iterator[Row]:
    processes: dict[Any, dict[str, startup.Case]] = {}
    for name, case in startup.CASES.items():
        needed = [module.partition(".")[0] for module in case.setup.imports]
        absent = [f"it needs {x}" for x in needed if not importlib.util.find_spec(x)]
        reason = missing(case.sides()[1][1]) or next(iter(absent), None)
        if name in options.cases and can_run(name, reason):
            processes.setdefault(case.setup.process, {})[name] = case
    for cases in processes.values():
        with fresh_process() as call:
            yield from measure_cases(cases, options.rounds, call)


def measure_cases(cases: dict[str, startup.Case], rounds: int, call: Any) -> Iterator[Row]:
    """Measure each setup once, however many of these cases refer to it."""
    needed = {side for case in cases.values() for side in case.sides()}
    figures: dict[startup.Setup, Any] = {}
    for name, case in cases.items():
        note(f"Measuring {name}")
        for setup, _ in case.sides():
            if setup not in figures:
                loaders = [one for one in LOADERS if (setup, one) in needed]
                figures[setup] = call(startup.measure, setup, loaders, rounds)
        ours, other = (figures[setup][loader][case.figure] for setup, loader in case.sides())
        yield {
            "case": name,
            "title": case.title,
            "figure": case.figure,
            OURS: ours,
            "against": case.against_text(),
            "other": other,
            "ratio": ours / other,
            "target": case.target,
            "limit": case.limit,
        }


def measure_auto(options: argparse.Namespace) -> Iterator[Row]:
    names = [name for name in options.workloads if WORKLOADS[name].threads == 1]
    with fresh_process() as call:
        for name in sorted(names, key=lambda name: max(auto.fixed_counts(name))):
            note(f"Measuring auto on {name}")
            yield call(auto.measure, name, options.counts, options.rounds, options.seconds)


def measure_first_batch(options: argparse.Namespace) -> Iterator[Row]:
    if not can_run("first-batch", missing(BASELINE)):
        return
    note("Measuring auto's first batch")
    seen: dict[str, list[float]] = {OURS: [], BASELINE: []}
    for loader in list(seen) * options.rounds:
        with fresh_process() as call:
            seen[loader].append(call(auto.first_batch, loader))
    ours, fork = map(statistics.median, seen.values())
    yield {OURS: ours, "other": fork, "ratio": ours / fork}


def measure_slow_step(options: argparse.Namespace) -> Iterator[Row]:
    note("Measuring auto with a slow step")
    with fresh_process() as call:
        for step in auto.STEPS:
            yield call(auto.final_count, step, 10 * options.seconds)


PARTS = {
    "throughput": measure_throughput,
    "startup": measure_startup,
    "auto": measure_auto,
    "first-batch": measure_first_batch,
    "slow-step": measure_slow_step,
}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument

    def add_choice(flag: str, known: Iterable[str], remark: str = "") -> None:
        def names(text: str) -> list[str]:
            if not set(text.split(",")) <= set(known):
                raise argparse.ArgumentTypeError(f"{text!r} is not among {', '.join(known)}")
            return list(dict.fromkeys(text.split(",")))

        text = f"of {', '.join(known)} (default: all){remark}"
        add(flag, type=names, default=list(known), metavar="A,B", help=text)

    add_choice("--parts", PARTS)
    add_choice("--workloads", WORKLOADS)
    add_choice("--loaders", LOADERS, f"; {OURS} and {BASELINE} always run")
    add_choice("--cases", startup.CASES, ", for start-up")
    counts = {"type": worker_counts, "metavar": "N,N"}
    add("--workers", **counts, default=[TARGET_WORKERS], help="for throughput (default: 2)")
    add("--counts", **counts, help="that auto is compared with (default: 1 up to the CPUs)")
    add("--rounds", type=positive_count, default=3, help="default: 3")
    add("--seconds", type=duration, default=0.5, help="of one round (default: 0.5)")
    add("--json", type=Path, metavar="FILE", help="write every figure to this file")
    add("--plot", metavar="FILE", help="draw the throughput ratios")
    add("--show", type=Path, metavar="FILE", help="print and plot an earlier --json file")
    options = parser.parse_args()
    if 0 in options.workers:
        parser.error("--workers starts at 1; the loader torch-no-workers stands for 0")
    try:
        require("psutil")
        if options.plot:
            check_plot_file(options.plot)
        if options.json:
            options.json.touch()
        options.earlier = json.loads(options.show.read_text()) if options.show else None
    except (ImportError, OSError, ValueError) as error:
        parser.error(str(error))
    return options


def main() -> None:
    options = parse()
    results = options.earlier or {
        "machine": reporting.machine("spdl", "grain"),
        "rounds": options.rounds,
        "seconds": options.seconds,
        **{part: [] for part in PARTS},
    }
    try:
        for part in () if options.earlier else options.parts:
            for row in PARTS[part](options):
                results[part].append(row)
                reporting.save(options.json, results)
    finally:  # a long run that is cut short still shows what it has
        reporting.print_machine(results)
        for part, show in display.PRINTERS.items():
            if results.get(part):
                show(results[part])
    if options.plot:
        display.plot(results["throughput"], results["machine"]["cpus"], options.plot)


if __name__ == "__main__":
    main()
