"""What a check costs: `python benchmarks/checking.py [--scale 0.1] [--json FILE]`.

A clean check is timed against one `pickle.dumps` of the same dataset, in alternating rounds, and
the medians are compared. The exit status is 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import pickle
import statistics
import sys
import threading
import time
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import reporting

from safeloader import check_picklable

ROUNDS = 3
Row = tuple[str, str, str, bool]  # case, result, target, whether it is met


class Rows:
    def __init__(self, rows: object, transform: object = None) -> None:
        self.rows, self.transform = rows, transform

    def __getitem__(self, index: int) -> int:
        return index


def seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def against_dumps(dataset: Rows, clean: Rows) -> tuple[float, str]:
    check = partial(check_picklable, dataset, raise_exception=False)
    rounds = [(seconds(check), seconds(partial(pickle.dumps, clean))) for _ in range(ROUNDS)]
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    return ours / theirs, f"{ours:.2f} s, {ours / theirs:.2f}x pickle.dumps"


def pairs(scale: float) -> Iterator[Row]:
    rows = [(f"train/n{n % 1000:08}/{n}.jpeg", n % 1000) for n in range(int(1_300_000 * scale))]
    ratio, result = against_dumps(Rows(rows), Rows(rows))
    yield f"{len(rows):,} (path, label) pairs", result, "1.5x", ratio <= 1.5
    _, result = against_dumps(Rows(rows, lambda x: x), Rows(rows))
    yield "the same, and a lambda", result, "none", True


def array(scale: float) -> Iterator[Row]:
    dataset = Rows(np.zeros(int(1e9 * scale), np.uint8))
    tracemalloc.start()
    check_picklable(dataset)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    yield f"an array of {1000 * scale:.0f} MB", f"{peak / 1e6:.2f} MB allocated", "1 MB", peak < 1e6


def offenders(scale: float) -> Iterator[Row]:
    count = int(1_000_000 * scale)
    for name, make in {
        "lambdas": lambda: lambda: 0,
        "locks": threading.Lock,
        "objects that hold a lock": lambda: Rows(threading.Lock()),
    }.items():
        dataset = Rows([make() for _ in range(count)])
        start = time.perf_counter()
        report = check_picklable(dataset, raise_exception=False)
        took = time.perf_counter() - start
        met = took <= 30 and [finding.count for finding in report.findings] == [count]
        yield (
            f"{count:,} {name}",
            f"{took:.1f} s, {len(str(report).splitlines())} lines",
            "30 s",
            met,
        )


def nesting(scale: float) -> Iterator[Row]:
    depth = int(1_000_000 * scale)
    chain: list[object] = []
    for _ in range(depth):
        chain = [chain]
    kinds = [each.kind for each in check_picklable(Rows(chain), raise_exception=False).findings]
    yield f"lists nested {depth:,} deep", ", ".join(kinds), "a finding", kinds == ["too-deep"]


def main() -> int:
    parser = argparse.ArgumentParser(description="What a check costs.")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies every size")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the table there")
    options = parser.parse_args()
    check_picklable([lambda: 0], raise_exception=False)  # imports are not timed
    rows = [row for part in (pairs, array, offenders, nesting) for row in part(options.scale)]
    lines = [(*row[:2], "" if row[2] == "none" else reporting.verdict(*row[2:])) for row in rows]
    reporting.print_table("What a check costs", ["`check_picklable` of", "takes", "at most"], lines)
    named = [dict(zip(("case", "result", "target", "met"), row, strict=True)) for row in rows]
    reporting.save(options.json, {"machine": reporting.machine(), "checking": named})
    return 0 if all(row["met"] for row in named) else 1


if __name__ == "__main__":
    sys.exit(main())
