"""Measures safeloader's throughput, start-up and memory beside torch, SPDL and Grain.

    python benchmarks/run.py --json results.json --plot throughput.png    # everything
    python benchmarks/run.py --parts throughput --workloads tabular --workers 2 --loaders safeloader
    python benchmarks/run.py --parts startup --cases later,later-array
    python benchmarks/run.py --show results.json --plot throughput.png    # measure nothing

Needs the `bench` extra and Pillow, and the `peers` extra for SPDL and Grain. Each comparison runs
in a fresh process. Its loaders take turns, round after round, and the median round counts.
"""

import argparse
import importlib.metadata
import importlib.util
import json
import multiprocessing
import platform
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import startup
import throughput
from loaders import BASELINE, LOADERS, OURS, missing
from workloads import WORKLOADS

from safeloader._bench.extras import require
from safeloader._bench.plotting import check_file
from safeloader._cli.bench import duration, positive_count, worker_counts
from safeloader._epoch.limits import usable_cpus

warnings.filterwarnings("ignore", "This DataLoader will create")


def isolated(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call it in a new process, where no earlier run has left threads or shaped the allocator."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def measure_throughput(options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    loaders = []
    for name in LOADERS:
        if name in (OURS, BASELINE, *options.loaders):
            if reason := missing(name):
                note(f"Skipping {name}: {reason}.")
            else:
                loaders.append(name)
    for name in options.workloads:
        for workers in options.workers or WORKLOADS[name].workers:
            note(f"Measuring {name}, num_workers={workers}")
            timing = options.rounds, options.seconds
            yield from isolated(throughput.measure, name, workers, loaders, *timing)


def measure_startup(options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    cases = {}
    for name in options.cases:
        case = startup.CASES[name]
        absent = [f"it needs {x}" for x in case.setup.imports if not importlib.util.find_spec(x)]
        if reason := missing(startup.sides(case)[1][1]) or next(iter(absent), None):
            note(f"Skipping {name}: {reason}.")
        else:
            cases[name] = case
    needed = {side for case in cases.values() for side in startup.sides(case)}
    figures: dict[startup.Setup, Any] = {}
    for name, case in cases.items():
        note(f"Measuring {name}")
        values = []
        for setup, loader in startup.sides(case):
            if setup not in figures:
                loaders = [one for one in LOADERS if (setup, one) in needed]
                figures[setup] = isolated(startup.measure, setup, loaders, options.rounds)
            values.append(figures[setup][loader][case.figure])
        yield {
            "case": name,
            "title": case.title,
            "figure": case.figure,
            "safeloader": values[0],
            "against": case.against if isinstance(case.against, str) else "a tenth of the size",
            "other": values[1],
            "ratio": values[0] / values[1],
            "target": case.target,
        }


PARTS = {"throughput": measure_throughput, "startup": measure_startup}


def machine() -> dict[str, Any]:
    libraries = [x for x in ("torch", "numpy", "spdl", "grain") if importlib.util.find_spec(x)]
    return {
        "system": f"{platform.system()} {platform.machine()}",
        "cpus": usable_cpus(),
        "python": platform.python_version(),
        **{name: importlib.metadata.version(name) for name in libraries},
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
    add("--workers", type=worker_counts, metavar="N,N", help="default: 1,2,4; for storage 2,4,8")
    add("--rounds", type=positive_count, default=5, help="default: 5")
    add("--seconds", type=duration, default=1.0, help="of a throughput round (default: 1)")
    add("--json", type=Path, metavar="FILE", help="write every figure to this file")
    add("--plot", metavar="FILE", help="draw the throughput ratios")
    add("--show", type=Path, metavar="FILE", help="print and plot an earlier --json file")
    options = parser.parse_args()
    if 0 in (options.workers or ()):
        parser.error("--workers starts at 1; the loader torch-no-workers stands for 0")
    try:
        require("psutil", "rich")
        if options.plot:
            check_file(options.plot)
        if options.json:
            options.json.touch()
        options.earlier = json.loads(options.show.read_text()) if options.show else None
    except (ImportError, OSError, ValueError) as error:
        parser.error(str(error))
    return options


def main() -> None:
    options = parse()
    import display  # not at the top, which spawned workers import

    results = options.earlier or {
        "version": 1,
        "machine": machine(),
        "rounds": options.rounds,
        "seconds": options.seconds,
        **{part: [] for part in PARTS},
    }
    try:
        for part in () if options.earlier else options.parts:
            for row in PARTS[part](options):
                results[part].append(row)
                if options.json:
                    options.json.write_text(json.dumps(results, indent=2) + "\n")
    finally:  # a long run that is cut short still shows what it has
        print(", ".join(f"{name} {value}" for name, value in results["machine"].items()))
        if results["throughput"]:
            display.print_throughput(results["throughput"])
        if results["startup"]:
            display.print_startup(results["startup"])
    if options.plot:
        display.plot(results["throughput"], results["machine"]["cpus"], options.plot)


if __name__ == "__main__":
    main()
