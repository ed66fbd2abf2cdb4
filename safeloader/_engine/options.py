"""The arguments that safeloader adds to torch's loader, and how a loader comes by them.

`Options` lists them. A loader's options have up to three sources: the attributes of a
`safeloader.DataLoader`, the `CarriedOptions` of a loader that a framework has rebuilt from such a
loader, and a call of `install`. `combine` puts them together.

To add an argument, give `Options` a field and a check, and add it to the constructor in
`_loader/dataloader.py`, which must store it with `set_late_arguments`. `install` then accepts it
too. If workers need it, add it to `Batching`, which `iterator.py` fills in. If the scheduler needs
it, add it to `Rules`, which `worker_iterator.py` fills in.
"""

from __future__ import annotations

import dataclasses
import numbers
import os
from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch
from torch.utils.data import DataLoader, IterableDataset

from safeloader._device import resolve_device
from safeloader._engine.limits import share_of_cpus

_PICKLING = ("warn", "strict", "quiet")
_SEEDING = ("worker", "batch")


class AutoWorkers(int):
    """The value that `num_workers="auto"` is stored as.

    To a framework that reads it, it is a plain count: this rank's share of the CPUs. A loader that
    is built from it tunes itself again.
    """

    __module__ = "safeloader"

    def __new__(cls, count: int | None = None) -> AutoWorkers:
        return super().__new__(cls, share_of_cpus() if count is None else count)


def as_count(num_workers: Any) -> Any:
    """Turn a `num_workers` argument into a value that torch's loader accepts."""
    if not isinstance(num_workers, str):
        return num_workers
    if num_workers != "auto":
        raise ValueError(f'num_workers={num_workers!r} is unknown. Fix: pass a count, or "auto".')
    return AutoWorkers()


@dataclasses.dataclass(frozen=True)
class Options:
    """A loader's options, which are checked as this object is made.

    `safeloader.DataLoader` explains each of them. `num_workers`, if given, replaces the loader's
    own count.
    """

    device: torch.device | str | int | None = None
    pickling: Literal["warn", "strict", "quiet"] = "warn"
    reuse_workers: bool = True
    import_script: bool | None = None
    max_restarts: int = 3
    max_skipped: int = 0
    seeding: Literal["worker", "batch"] = "worker"
    fetch_threads: int = 1
    verify: int = 0
    share_imports: bool = False
    num_workers: Any = None

    def __post_init__(self) -> None:
        resolve_device(self.device)
        for name, known in (("pickling", _PICKLING), ("seeding", _SEEDING)):
            if (value := getattr(self, name)) not in known:
                raise ValueError(f"{name}={value!r} is unknown. Fix: pass one of {known}.")
        for name in ("reuse_workers", "share_imports"):
            if (value := getattr(self, name)) not in (True, False):
                raise TypeError(f"{name}={value!r}. Fix: pass True or False.")
        if self.import_script not in (True, False, None):
            raise TypeError(f"import_script={self.import_script!r}. Fix: pass True, False or None.")
        for name, least in (("max_restarts", 0), ("max_skipped", 0), ("fetch_threads", 1)):
            _check_count(name, getattr(self, name), least)
        if isinstance(self.verify, bool):
            raise TypeError(f"verify={self.verify} is not a count. Fix: pass one, as in verify=8.")
        _check_count("verify", self.verify, 0)
        if self.num_workers is not None:
            object.__setattr__(self, "num_workers", as_count(self.num_workers))
            _check_count("num_workers", self.num_workers, 0)

    def workers_for(self, loader: DataLoader[Any]) -> int:
        """The loader's number of workers. With "auto", it is this rank's share of the CPUs."""
        return int(loader.num_workers if self.num_workers is None else self.num_workers)

    def shares_imports(self) -> bool:
        """Whether workers are forked from the importer.

        For tests, SAFELOADER_SHARE_IMPORTS=1 turns this on for every loader.
        """
        return bool(self.share_imports) or os.environ.get("SAFELOADER_SHARE_IMPORTS") == "1"

    def is_tuned(self, loader: DataLoader[Any]) -> bool:
        """Whether the number of workers changes during the run."""
        iterable = isinstance(loader.dataset, IterableDataset)
        return isinstance(self.num_workers, AutoWorkers) and not iterable

    def is_seeded_by_batch(self, loader: DataLoader[Any]) -> bool:
        """Whether each batch has a seed of its own. Tuning the number of workers implies that."""
        return self.seeding == "batch" or self.is_tuned(loader)


# The options that are also arguments and attributes of `safeloader.DataLoader`.
ARGUMENTS = tuple(x.name for x in dataclasses.fields(Options) if x.name != "num_workers")


def _check_count(name: str, count: Any, least: int) -> None:
    whole = isinstance(count, numbers.Integral)
    if not whole or count < least:
        kind = ValueError if whole else TypeError
        raise kind(f"{name}={count!r} is not a count. Fix: pass an integer, {least} or more.")


DEFAULTS = {field.name: field.default for field in dataclasses.fields(Options)}
_LATE = "_safeloader_arguments"  # the attribute in which `set_late_arguments` keeps its record

# The arguments of the first release. All others are stored with `set_late_arguments`.
_FIRST = {"device", "pickling", "reuse_workers", "import_script", "max_restarts", "max_skipped"}


class CarriedOptions(str):
    """A loader's `pin_memory_device` string, with that loader's options attached.

    accelerate replaces a loader by one of torch's, and copies only torch's arguments. So the
    options travel on one of those arguments. `pin_memory_device` has no other use, and unlike the
    multiprocessing context it is copied even if there are no workers.
    """

    __module__ = "safeloader"

    options: dict[str, Any]


def carrying(text: str, options: dict[str, Any]) -> str:
    """Attach options to the value of `pin_memory_device`."""
    carrier = CarriedOptions(text)
    carrier.options = options
    return carrier


def set_late_arguments(loader: Any, **arguments: Any) -> None:
    """Store arguments as attributes of the loader, unless a subclass uses their names for itself.

    These arguments were added after the first release. A subclass that was written before may have
    its own attribute `seeding`, say, which must neither be overwritten nor be read as our option.
    """
    taken = [x for x in arguments if x not in non_default(arguments) and hasattr(loader, x)]
    vars(loader)[_LATE] = arguments, taken
    for name, value in arguments.items():
        if name not in taken:
            setattr(loader, name, value)


def add_missing_arguments(loader: Any) -> None:
    """Give a loader from an earlier release's pickle the arguments that have been added since."""
    if _LATE in vars(loader):
        arguments, taken = vars(loader)[_LATE]
        missing = [name for name in ARGUMENTS if name not in _FIRST and name not in arguments]
        set_late_arguments(loader, **{name: DEFAULTS[name] for name in missing})
        added, also_taken = vars(loader)[_LATE]
        vars(loader)[_LATE] = {**arguments, **added}, [*taken, *also_taken]


def own_options(loader: Any) -> dict[str, Any]:
    """The options in the attributes of a `safeloader.DataLoader`."""
    if _LATE not in vars(loader):  # a mixed class that never calls our constructor
        return {}
    arguments, taken = vars(loader)[_LATE]
    options = {name: getattr(loader, name) for name in ARGUMENTS if name not in taken}
    if type(loader).__module__ != "safeloader":  # a subclass may have reused a name since
        for name in arguments.keys() & options.keys():
            try:
                Options(**{name: options[name]})
            except (TypeError, ValueError):
                options[name] = arguments[name]
    return options


def non_default(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options whose values are not the defaults."""
    return {name: value for name, value in options.items() if value != DEFAULTS[name]}


def combine(
    loader: Any, own: Mapping[str, Any], installed: Mapping[str, Any], warn: Callable[[str], None]
) -> Options:
    """Merge a loader's `own` options with the `installed` options, which `install` was given.

    The loader's own value wins unless it is the default. An installed option that cannot apply to
    this loader is left out, with a warning.
    """
    shared = dict(installed)
    if isinstance(getattr(loader, "dataset", None), IterableDataset):
        stream = f"{type(loader.dataset).__name__} is iterable"
        if shared.pop("seeding", None) == "batch":
            warn(
                f'seeding="batch" does not apply to this loader: {stream}. It draws as torch does.'
            )
        if shared.get("num_workers") and shared.pop("num_workers") != loader.num_workers:
            warn(
                f"This loader keeps num_workers={loader.num_workers}: {stream}, so another count "
                "could repeat or lose samples. Fix: change the count where the loader is built."
            )
    chosen = {**shared, **non_default(own)}
    if isinstance(count := getattr(loader, "num_workers", None), AutoWorkers):
        chosen["num_workers"] = count
    return Options(**chosen)
