"""How a loader comes by its options, which are the `Arguments` and a number of workers.

A loader's options have up to three sources: the attributes of a `safeloader.DataLoader`, those
of the loader that a framework has rebuilt it from, and a call of `install`. `combine` puts them
together.
"""

from __future__ import annotations

import dataclasses
import inspect
import os
from collections.abc import Callable, Mapping
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from safeloader._batches.messages import Batching
from safeloader._engine.arguments import ARGUMENTS, Accepts, Arguments
from safeloader._engine.limits import share_of_cpus
from safeloader._user_code import frames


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
class Options(Arguments):
    """A loader's options. `num_workers`, if given, replaces the loader's own count."""

    num_workers: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_workers is not None:
            object.__setattr__(self, "num_workers", as_count(self.num_workers))
            Accepts("", least=0).check("num_workers", self.num_workers)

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

    def batching_of(self, loader: DataLoader[Any]) -> Batching:
        """How this loader's samples become batches. Tuning implies `seeding="batch"`."""
        return Batching(
            iterable=isinstance(loader.dataset, IterableDataset),
            auto_collation=loader.batch_sampler is not None,
            size=loader.batch_size or 1,
            drop_last=loader.drop_last,
            max_skipped=self.max_skipped,
            seeded=self.seeding == "batch" or self.is_tuned(loader),
            threads=self.fetch_threads,
        )


DEFAULTS = {field.name: field.default for field in dataclasses.fields(Options)}
# The attribute with the arguments whose names a subclass uses for something else.
_HIDDEN = "_safeloader_hidden_arguments"
_ABSENT = object()


def store_arguments(loader: Any, arguments: Mapping[str, Any]) -> None:
    """Make each argument an attribute of the loader, from which its option is read in each epoch.

    A subclass may have such an attribute already. A valid value, such as `seeding = "batch"`, is
    the option unless an argument overrides it. Anything else, such as a method named `resume`, is
    the subclass's own, and the argument is kept apart. So is a `device` of its own, since many
    subclasses of torch's loader have one, and move their batches themselves.
    """
    hidden = vars(loader).setdefault(_HIDDEN, {})
    for name, value in arguments.items():
        if inspect.getattr_static(loader, name, _ABSENT) is _ABSENT:
            object.__setattr__(loader, name, value)
        elif (present := getattr(loader, name, _ABSENT)) == value:
            continue
        elif (name == "device" and present is not None) or not _is_valid(name, present):
            hidden[name] = value
        elif value != DEFAULTS[name]:
            object.__setattr__(loader, name, value)


def note_assignment(loader: Any, name: str, value: Any) -> None:
    """Keep an argument apart if a subclass is about to use its attribute for something else.

    That is so if one of the loader's own methods assigns a `device`, or a value that the argument
    cannot have, as in `self.resume = True`. From anywhere else, such a value is a mistake.
    """
    hidden = vars(loader).get(_HIDDEN)
    if hidden is None or name in hidden:
        return
    present = getattr(loader, name, DEFAULTS[name])
    is_option = str(value) == str(present) if name == "device" else _is_valid(name, value)
    if not is_option and any(
        frame.f_code.co_name != "__setattr__"
        and frame.f_code.co_varnames[:1] == ("self",)
        and frame.f_locals.get("self") is loader
        for frame, _ in frames()
    ):
        hidden[name] = present


def _is_valid(name: str, value: Any) -> bool:
    try:
        ARGUMENTS[name].check(name, value)
    except (TypeError, ValueError):
        return False
    return True


def complete_arguments(loader: Any) -> None:
    """Give a loader from an earlier release's pickle the arguments that have been added since."""
    given, taken = vars(loader).pop("_safeloader_arguments", ({}, ()))
    hidden = vars(loader).setdefault(_HIDDEN, {name: given[name] for name in taken})
    missing = ARGUMENTS.keys() - vars(loader).keys() - hidden.keys()
    store_arguments(loader, {name: DEFAULTS[name] for name in missing})


def own_options(loader: Any) -> dict[str, Any]:
    """The options in the attributes of a `safeloader.DataLoader`."""
    hidden = vars(loader).get(_HIDDEN)
    if hidden is None:  # a mixed class that never calls our constructor
        return {}
    return {name: hidden[name] if name in hidden else getattr(loader, name) for name in ARGUMENTS}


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
