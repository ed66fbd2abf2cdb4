"""What `check_picklable` costs.

A clean check takes turns with one `pickle.dumps` of the same dataset, and the medians are compared.
"""

import pickle
import threading
import time
import tracemalloc
from collections.abc import Iterator
from functools import partial

import numpy as np

from benchmarks import common
from benchmarks.common import Bytes, Ratio, Seconds, Verdict
from safeloader import check_picklable

ROUNDS = 3
Results = Iterator[tuple[str, object, Verdict | None]]  # what is checked, its cost, and the verdict
check = partial(check_picklable, raise_exception=False)


class Rows:
    def __init__(self, rows: object, transform: object = None) -> None:
        self.rows, self.transform = rows, transform

    def __getitem__(self, index: int) -> int:
        return index


def pairs(scale: float) -> Results:
    rows = [(f"train/n{n % 1000:08}/{n}.jpeg", n % 1000) for n in range(int(1_300_000 * scale))]
    for what, dataset, limit in [
        (f"{len(rows):,} (path, label) pairs", Rows(rows), 1.5),
        ("the same, and a lambda", Rows(rows, lambda x: x), None),
    ]:
        turns = {
            "check": partial(common.timed, check, dataset),
            "dumps": partial(common.timed, pickle.dumps, Rows(rows)),
        }
        ours, dumps = common.take_turns(turns, ROUNDS).values()
        ratio = Ratio(ours / dumps)
        yield what, f"{Seconds(ours)}, {ratio} pickle.dumps", common.at_most(ratio, limit)


def array(scale: float) -> Results:
    dataset = Rows(np.zeros(int(1e9 * scale), np.uint8))
    tracemalloc.start()
    check_picklable(dataset)
    peak = Bytes(tracemalloc.get_traced_memory()[1])
    tracemalloc.stop()
    yield f"an array of {1000 * scale:.0f} MB", peak, Verdict("under 1 MB", peak < 1e6)


def offenders(scale: float) -> Results:
    count = int(1_000_000 * scale)
    for name, make in {
        "lambdas": lambda: lambda: 0,
        "locks": threading.Lock,
        "objects that hold a lock": lambda: Rows(threading.Lock()),
    }.items():
        dataset, began = Rows([make() for _ in range(count)]), time.perf_counter()
        report = check(dataset)
        took = Seconds(time.perf_counter() - began)
        met = took <= 30 and [finding.count for finding in report.findings] == [count]
        lines = len(str(report).splitlines())
        yield f"{count:,} {name}", f"{took}, {lines} lines", Verdict("one finding in 30 s", met)


def nesting(scale: float) -> Results:
    depth = int(1_000_000 * scale)
    chain: list[object] = []
    for _ in range(depth):
        chain = [chain]
    kinds = ", ".join(finding.kind for finding in check(Rows(chain)).findings)
    yield f"lists nested {depth:,} deep", kinds, Verdict("a finding", kinds == "too-deep")


CASES = {"pairs": pairs, "array": array, "offenders": offenders, "nesting": nesting}


def run(cases: list[str], scale: float = 1.0) -> common.Rows:
    check([lambda: 0])  # imports are not timed
    for case in cases:
        for what, cost, verdict in CASES[case](scale):
            yield "`check_picklable`", {"of": what, "takes": cost, "target": verdict}
