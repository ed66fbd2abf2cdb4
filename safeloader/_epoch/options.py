"""The arguments that safeloader adds to torch's loader."""

from __future__ import annotations

import dataclasses
import numbers
from typing import Any, Literal

import torch
from torch.utils.data import DataLoader, IterableDataset

from safeloader._device import resolve_device
from safeloader._epoch.limits import share_of_cpus

_PICKLING = ("warn", "strict", "quiet")
_SEEDING = ("worker", "batch")


class AutoWorkers(int):
    """What `num_workers="auto"` is stored as.

    To a framework that reads it, it is a plain count: this rank's share of the CPUs. A loader that
    is built from it tunes itself again.
    """

    def __new__(cls, count: int | None = None) -> AutoWorkers:
        return super().__new__(cls, share_of_cpus() if count is None else count)


def as_count(num_workers: Any) -> Any:
    """A `num_workers` argument as torch's loader can take it."""
    if not isinstance(num_workers, str):
        return num_workers
    if num_workers != "auto":
        raise ValueError(f'num_workers={num_workers!r} is unknown. Fix: pass a count, or "auto".')
    return AutoWorkers()


@dataclasses.dataclass(frozen=True)
class Options:
    """They are checked as it is made. `num_workers`, if given, replaces the loader's own."""

    device: torch.device | str | int | None = None
    pickling: Literal["warn", "strict", "quiet"] = "warn"
    reuse_workers: bool = True
    import_script: bool | None = None
    max_restarts: int = 3
    max_skipped: int = 0
    seeding: Literal["worker", "batch"] = "worker"
    fetch_threads: int = 1
    num_workers: Any = None

    def __post_init__(self) -> None:
        resolve_device(self.device)
        for name, known in (("pickling", _PICKLING), ("seeding", _SEEDING)):
            if (value := getattr(self, name)) not in known:
                raise ValueError(f"{name}={value!r} is unknown. Fix: pass one of {known}.")
        if self.reuse_workers not in (True, False):
            raise TypeError(f"reuse_workers={self.reuse_workers!r}. Fix: pass True or False.")
        if self.import_script not in (True, False, None):
            raise TypeError(f"import_script={self.import_script!r}. Fix: pass True, False or None.")
        for name, least in (("max_restarts", 0), ("max_skipped", 0), ("fetch_threads", 1)):
            _check_count(name, getattr(self, name), least)
        if self.num_workers is not None:
            object.__setattr__(self, "num_workers", as_count(self.num_workers))
            _check_count("num_workers", self.num_workers, 0)

    def workers_for(self, loader: DataLoader[Any]) -> int:
        return int(loader.num_workers if self.num_workers is None else self.num_workers)

    def is_tuned(self, loader: DataLoader[Any]) -> bool:
        """Whether the count of workers changes during the run."""
        iterable = isinstance(loader.dataset, IterableDataset)
        return isinstance(self.num_workers, AutoWorkers) and not iterable

    def is_seeded_by_batch(self, loader: DataLoader[Any]) -> bool:
        return self.seeding == "batch" or self.is_tuned(loader)


# The names that are attributes of safeloader's own loader, beside torch's.
ARGUMENTS = tuple(x.name for x in dataclasses.fields(Options) if x.name != "num_workers")


def _check_count(name: str, count: Any, least: int) -> None:
    whole = isinstance(count, numbers.Integral)
    if not whole or count < least:
        kind = ValueError if whole else TypeError
        raise kind(f"{name}={count!r} is not a count. Fix: pass an integer, {least} or more.")
