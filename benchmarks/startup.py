"""What an epoch's start costs in time and memory, with 4 workers."""

import functools
import gc
import importlib
import itertools
import time
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import data

import safeloader
from benchmarks import common
from benchmarks.loaders import BASELINE, LOADERS, OURS, needs
from safeloader._bench.streams import touch
from safeloader._engine.pool import shared_pool
from safeloader._importer import shared_imports

WORKERS, BATCH_SIZE, BATCHES = 4, 32, 16
SET_UP_SECONDS = 15
SPAWN = "torch-spawn"
GIB, MILLION = 2**30, 1_000_000
Figures = dict[str, float]


class Setup(NamedTuple):
    """What the dataset holds, and which method of `Scenes` measures it."""

    scene: str
    array_bytes: int = 0
    pairs: int = 0
    imports: tuple[str, ...] = ()
    shared: bool = False  # whether safeloader has `share_imports=True`

    @property
    def is_cold(self) -> bool:
        return self.scene in ("cold", "two")

    @property
    def process(self) -> tuple[Any, ...]:
        """Setups for which this is equal share a process, and so its warm workers."""
        return self.is_cold, self.imports, self.shared

    def rounds(self, wanted: int) -> int:
        """How often it is measured: once if that takes long, and more often if it is quick."""
        if self.scene in ("set-up", "two", "further") or (self.is_cold and self.array_bytes):
            return 1
        spawns = self.scene in ("fresh", "one-more") and not self.shared
        return wanted if self.is_cold or self.pairs or spawns else 2 * wanted - 1


class Case(NamedTuple):
    """safeloader's figure over that of `against`: another loader, or ours on another setup."""

    title: str
    setup: Setup
    against: str | Setup
    target: float | None = None  # the highest ratio allowed
    figure: str = "seconds"
    limit: float | None = None  # the highest figure allowed, in place of a ratio

    def sides(self) -> list[tuple[Setup, str]]:
        """The two measurements that it compares, safeloader's first."""
        own = isinstance(self.against, Setup)
        return [(self.setup, OURS), (self.against, OURS) if own else (self.setup, self.against)]

    def against_text(self) -> str:
        if isinstance(self.against, str):
            return self.against
        return "one loader" if self.setup.scene == "two" else "a tenth of the size"


LATER, COLD = Setup("later"), Setup("cold")
ARRAY, PAIRS = Setup("later", array_bytes=GIB), Setup("later", pairs=MILLION)
COLD_ARRAY, COLD_TENTH = Setup("cold", array_bytes=GIB), Setup("cold", array_bytes=GIB // 10)
HEAVY = ("transformers.modeling_utils", "timm", "lightning")
# Small datasets come first: what a large one leaves in the process would slow fork down.
CASES = {
    "set-up": Case(f"First batch after {SET_UP_SECONDS} s of set-up", Setup("set-up"), BASELINE, 2),
    "new-dataset": Case("First batches of a new dataset", Setup("new"), BASELINE, 1),
    "later": Case("Later epoch", LATER, BASELINE, 0.5),
    "later-array": Case("Later epoch, 1 GiB array", ARRAY, BASELINE, 2),
    "tenfold-array": Case("Later epoch, 1 GiB array", ARRAY, Setup("later", GIB // 10), 10),
    "pairs": Case("Later epoch, a million paths", PAIRS, BASELINE),
    "tenfold-pairs": Case(
        "Later epoch, a million paths", PAIRS, Setup("later", pairs=MILLION // 10), 10
    ),
    "later-imports": Case(
        "Later epoch, transformers and torchvision",
        Setup("later", imports=("transformers", "torchvision")),
        BASELINE,
        0.5,
    ),
    "cold-fork": Case("Cold start", COLD, BASELINE),
    "cold": Case("Cold start", COLD, SPAWN, 0.8),
    "two-loaders": Case("Memory added, training and validation", Setup("two"), COLD, 1.1, "bytes"),
    # torch starts its workers one by one once a dataset's pickle outgrows a pipe's buffer.
    "cold-small": Case("Cold start, 1 MiB array", Setup("cold", 2**20), SPAWN, 0.8),
    "cold-array": Case("Cold start, 1 GiB array", COLD_ARRAY, SPAWN, 0.35),
    "memory": Case("Memory added, 1 GiB array", COLD_ARRAY, SPAWN, 0.45, "bytes"),
    "tenfold-cold": Case("Cold start, 1 GiB array", COLD_ARRAY, COLD_TENTH, 10),
    "tenfold-memory": Case("Memory added, 1 GiB array", COLD_ARRAY, COLD_TENTH, 10, "bytes"),
}
for _shared in (False, True):
    _name, _how = ("shared-", ", shared imports") if _shared else ("", "")
    CASES |= {
        f"{_name}one-more": Case(
            f"A new worker's first batch{_how}",
            Setup("one-more", shared=_shared),
            BASELINE,
            3 if _shared else None,
        ),
        f"{_name}fresh": Case(
            f"Later epoch, `reuse_workers=False`{_how}",
            Setup("fresh", shared=_shared),
            BASELINE,
            3 if _shared else None,
        ),
        f"{_name}further": Case(
            f"Memory of each further worker, transformers, timm and Lightning{_how}",
            Setup("further", imports=HEAVY, shared=_shared),
            BASELINE,
            figure="bytes",
            limit=30 * 2**20 if _shared else None,
        ),
    }
CASES["shared-cold"] = Case("Cold start, shared imports", Setup("cold", shared=True), SPAWN)


class Holder(data.Dataset):
    """Cheap samples, from a dataset that holds an array or a list of (path, label) pairs."""

    def __init__(self, setup: Setup) -> None:
        self.setup, self.cold = setup, setup.is_cold
        # The "further" scene's workers must import the libraries, as a script's would.
        self.libraries = [*map(importlib.import_module, setup.imports * (setup.scene == "further"))]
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


def build(name: str, dataset: Holder, workers: int = WORKERS) -> data.DataLoader:
    if name == OURS:
        reuse = dataset.setup.scene not in ("fresh", "one-more", "further")
        options = {"reuse_workers": reuse, "share_imports": dataset.setup.shared}
        return safeloader.DataLoader(
            dataset, BATCH_SIZE, num_workers=workers, pickling="quiet", **options
        )
    method = name.removeprefix("torch-")
    return data.DataLoader(dataset, BATCH_SIZE, num_workers=workers, multiprocessing_context=method)


def take(batches: Any, count: int) -> None:
    if len([*itertools.islice(batches, count)]) != count:
        raise AssertionError("an epoch ended early")


class Scenes:
    """One method for each kind of start. Each measures one loader once."""

    def __init__(self, setup: Setup) -> None:
        self.setup, self.dataset = setup, Holder(setup)
        self._loaders: dict[str, data.DataLoader] = {}

    def later(self, name: str) -> Figures:
        """A whole epoch of a loader that has had one."""
        began = self._warm_up(name)
        samples = sum(len(labels) for _, labels in self._loaders[name])
        if samples != BATCH_SIZE * BATCHES:
            raise AssertionError(f"an epoch gave {samples} samples")
        return {"seconds": time.perf_counter() - began}

    fresh = later  # `build` gives this scene `reuse_workers=False`

    def one_more(self, name: str) -> Figures:
        """From `iter()` to the first batch of one new process, as when a dead one is replaced."""
        began = self._warm_up(name, workers=1)
        batches = iter(self._loaders[name])
        take(batches, 1)
        return {"seconds": time.perf_counter() - began}

    def further(self, name: str) -> Figures:
        """The memory that each worker adds, from two workers to twice `WORKERS`."""
        sizes = []
        for workers in (2, 2 * WORKERS):
            batches = iter(build(name, self.dataset, workers))
            take(batches, workers)
            sizes.append(common.memory())
            list(batches)
        return {"bytes": (sizes[1] - sizes[0]) / (2 * WORKERS - 2)}

    def new(self, name: str) -> Figures:
        """From building a loader over another dataset object to a batch from each worker."""
        dataset, began = Holder(self.setup), self._warm_up(name)
        batches = iter(build(name, dataset))
        take(batches, WORKERS)
        return {"seconds": time.perf_counter() - began}

    def set_up(self, name: str) -> Figures:
        """From `iter()` to the first batch, when the loader was built before one core's work."""
        loader = build(name, self.dataset)
        ready = time.perf_counter() + (SET_UP_SECONDS if name == OURS else 0)  # fork starts nothing
        while (began := time.perf_counter()) < ready:
            pass
        batches = iter(loader)
        take(batches, 1)
        return {"seconds": time.perf_counter() - began}

    def cold(self, name: str) -> Figures:
        """From building a loader, with no worker running, to a batch from each worker."""
        memory, began = _end_workers(), time.perf_counter()
        batches = iter(build(name, self.dataset))
        take(batches, WORKERS)
        seconds = time.perf_counter() - began
        take(batches, BATCHES - WORKERS)
        return {"seconds": seconds, "bytes": common.memory() - memory}

    def two(self, name: str) -> Figures:
        """The most memory in the middle of an epoch, while two loaders take turns."""
        memory, seen = _end_workers(), []
        for loader in [build(name, Holder(self.setup)) for _ in range(2)] * 2:
            batches = iter(loader)
            take(batches, BATCHES)
            seen.append(common.memory() - memory)
            list(batches)
        return {"bytes": max(seen)}

    def _warm_up(self, name: str, workers: int = WORKERS) -> float:
        """Run a first epoch if there has been none, wait for quiet, and return the time."""
        if name not in self._loaders:
            self._loaders[name] = build(name, self.dataset, workers)
            list(self._loaders[name])
        common.wait_for_quiet()
        return time.perf_counter()


def _end_workers() -> int:
    """End what earlier rounds have left, and return the memory that remains."""
    gc.collect()
    shared_pool().end_idle()
    shared_imports.reset()
    shared_pool().keep(None)
    return common.memory()


def measure(setup: Setup, loaders: list[str], rounds: int) -> dict[str, Figures]:
    """Each loader's median figures, over rounds in which they take turns."""
    for name in setup.imports:
        importlib.import_module(name)
    shared_pool().keep(None)
    scene = getattr(Scenes(setup), setup.scene.replace("-", "_"))
    turns = {name: functools.partial(scene, name) for name in loaders}
    return common.take_turns(turns, setup.rounds(rounds))


def compare(cases: list[Case], rounds: int, call: Any) -> common.Rows:
    """Measure each setup once, however many of these cases refer to it."""
    needed = {side for case in cases for side in case.sides()}
    figures: dict[Setup, dict[str, Figures]] = {}
    for case in cases:
        common.note(f"Measuring: {case.title}")
        for setup, _ in case.sides():
            if setup not in figures:
                loaders = [name for name in LOADERS if (setup, name) in needed]
                figures[setup] = call(measure, setup, loaders, rounds)
        ours, other = (figures[setup][loader][case.figure] for setup, loader in case.sides())
        ours = common.Bytes(ours) if case.figure == "bytes" else common.Seconds(ours)
        row = {"case": case.title, **common.compared(ours, other, case.target, case.against_text())}
        row["target"] = common.at_most(ours, case.limit) or row["target"]
        yield f"Start-up and memory with {WORKERS} workers", row


def run(cases: list[str], rounds: int = 3) -> common.Rows:
    processes: dict[Any, list[Case]] = {}
    for name, case in CASES.items():
        libraries = [module.partition(".")[0] for module in case.setup.imports]
        if name in cases and common.can_run(name, needs(case.sides()[1][1]), *libraries):
            processes.setdefault(case.setup.process, []).append(case)
    for together in processes.values():
        with common.fresh_process() as call:
            yield from compare(together, rounds, call)
