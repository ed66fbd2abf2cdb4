"""What an epoch's start costs in time and memory, with 4 workers."""

import contextlib
import importlib
import statistics
import time
from typing import Any, NamedTuple

import numpy as np
import torch
from loaders import BASELINE, LOADERS, OURS
from throughput import wait_for_quiet

from safeloader._bench.processes import ProcessTree
from safeloader._bench.touching import touch

WORKERS, BATCH_SIZE, BATCHES = 4, 32, 16
COLD_ROUNDS = 3  # at most: one takes torch's spawn loader half a minute
SPAWN = "torch-spawn"
GIB, MILLION = 2**30, 1_000_000


class Setup(NamedTuple):
    cold: bool = False  # to a batch from each new worker; or else a whole later epoch
    array_bytes: int = 0
    pairs: int = 0
    persistent: bool = False
    imports: tuple[str, ...] = ()


class Case(NamedTuple):
    """safeloader's figure over that of `against`: another loader, or ours on a smaller setup."""

    title: str
    setup: Setup
    against: str | Setup
    target: float | None = None  # the highest ratio allowed
    figure: str = "seconds"


COLD, COLD_ARRAY = Setup(cold=True), Setup(cold=True, array_bytes=GIB)
ARRAY, PAIRS = Setup(array_bytes=GIB), Setup(pairs=MILLION)
COLD_TENTH = COLD_ARRAY._replace(array_bytes=GIB // 10)
CASES = {
    "later": Case("Later epoch", Setup(), BASELINE, 0.5),
    "later-array": Case("Later epoch, 1 GiB array", ARRAY, BASELINE, 2),
    "later-imports": Case(
        "Later epoch, transformers and torchvision",
        Setup(imports=("transformers", "torchvision")),
        BASELINE,
        0.5,
    ),
    "cold": Case("Cold start", COLD, SPAWN, 0.8),
    # torch starts its workers one by one once a dataset's pickle outgrows a pipe's buffer.
    "cold-small": Case("Cold start, 1 MiB array", COLD._replace(array_bytes=2**20), SPAWN, 0.8),
    "cold-array": Case("Cold start, 1 GiB array", COLD_ARRAY, SPAWN, 0.35),
    "memory": Case("Memory added, 1 GiB array", COLD_ARRAY, SPAWN, 0.45, "bytes"),
    "cold-fork": Case("Cold start", COLD, BASELINE),
    "pairs": Case("Later epoch, a million paths", PAIRS, BASELINE),
    "pairs-persistent": Case(
        "Later epoch, a million paths, persistent", PAIRS._replace(persistent=True), BASELINE
    ),
    "tenfold-array": Case("Later epoch, 1 GiB array", ARRAY, Setup(array_bytes=GIB // 10), 10),
    "tenfold-pairs": Case("Later epoch, a million paths", PAIRS, Setup(pairs=MILLION // 10), 10),
    "tenfold-cold": Case("Cold start, 1 GiB array", COLD_ARRAY, COLD_TENTH, 10),
    "tenfold-memory": Case("Memory added, 1 GiB array", COLD_ARRAY, COLD_TENTH, 10, "bytes"),
}


class Holder(torch.utils.data.Dataset):
    """Cheap samples, from a dataset that holds an array or a list of (path, label) pairs."""

    def __init__(self, setup: Setup) -> None:
        self.cold = setup.cold
        self.array = np.arange(max(1, setup.array_bytes // 8))
        self.pairs = [(f"train/{n % 1000:04}/{n:08}.jpg", n % 1000) for n in range(setup.pairs)]

    def __len__(self) -> int:
        return BATCH_SIZE * BATCHES * (2 if self.cold else 1)

    def __getitem__(self, index: int) -> Any:
        batch, place = divmod(index, BATCH_SIZE)
        if self.cold and BATCHES - WORKERS <= batch < BATCHES and not place:
            touch(self.array)  # after the timing: PSS counts only the pages that have been read
        label = self.pairs[index][1] if self.pairs else index
        return torch.full((32,), float(self.array[index % len(self.array)])), label


def sides(case: Case) -> list[tuple[Setup, str]]:
    """The two measurements that a case compares, safeloader's first."""
    other = (case.against, OURS) if isinstance(case.against, Setup) else (case.setup, case.against)
    return [(case.setup, OURS), other]


def measure(setup: Setup, loaders: list[str], rounds: int) -> dict[str, dict[str, float]]:
    """Each loader's median figures, over rounds in which they take turns."""
    for name in setup.imports:
        importlib.import_module(name)
    dataset, tree = Holder(setup), ProcessTree()
    arguments = {"batch_size": BATCH_SIZE, "persistent_workers": setup.persistent}
    seen: dict[str, list[dict[str, float]]] = {name: [] for name in loaders}
    if setup.cold:
        for name in loaders * min(rounds, COLD_ROUNDS):
            seen[name].append(_cold_start(name, dataset, arguments, tree))
    else:
        with contextlib.ExitStack() as stack:
            opened = {name: LOADERS[name](dataset, WORKERS, **arguments) for name in loaders}
            streams = {name: stack.enter_context(one) for name, one in opened.items()}
            for name in loaders:
                _epoch(streams[name].loader, tree)
            for name in loaders * rounds:
                seen[name].append(_epoch(streams[name].loader, tree))
    return {
        name: {figure: statistics.median(run[figure] for run in runs) for figure in runs[0]}
        for name, runs in seen.items()
    }


def _cold_start(name: str, dataset: Any, arguments: Any, tree: ProcessTree) -> dict[str, float]:
    memory, began = tree.memory_bytes(), time.perf_counter()
    with LOADERS[name](dataset, WORKERS, **arguments) as stream:
        for _ in range(WORKERS):
            stream.pull()
        seconds = time.perf_counter() - began
        for _ in range(BATCHES - WORKERS):
            stream.pull()
        return {"seconds": seconds, "bytes": tree.memory_bytes() - memory}


def _epoch(loader: Any, tree: ProcessTree) -> dict[str, float]:
    wait_for_quiet(tree)
    began = time.perf_counter()
    samples = sum(len(labels) for _, labels in loader)
    seconds = time.perf_counter() - began
    if samples != BATCH_SIZE * BATCHES:
        raise AssertionError(f"an epoch gave {samples} samples")
    return {"seconds": seconds}
