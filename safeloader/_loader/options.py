"""Works out which options a loader runs with: its own, and those that are installed."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from torch.utils.data import IterableDataset

from safeloader._epoch.options import ARGUMENTS, AutoWorkers, Options

DEFAULTS = {field.name: field.default for field in dataclasses.fields(Options)}
_LATE = "_safeloader_arguments"


class CarriedOptions(str):
    """A loader's `pin_memory_device`, with that loader's options attached.

    accelerate replaces a loader by one of torch's, and copies only torch's arguments. This one
    has no other use, and unlike the context it is also there without workers.
    """

    options: dict[str, Any]


def carrying(text: str, options: dict[str, Any]) -> str:
    carrier = CarriedOptions(text)
    carrier.options = options
    return carrier


def set_late_arguments(loader: Any, **arguments: Any) -> None:
    """Make attributes of the arguments whose names a subclass may already use for itself."""
    taken = [x for x in arguments if x not in non_default(arguments) and hasattr(loader, x)]
    vars(loader)[_LATE] = arguments, taken
    for name, value in arguments.items():
        if name not in taken:
            setattr(loader, name, value)


def own_options(loader: Any) -> dict[str, Any]:
    """The options in the attributes of one of safeloader's loaders, short of a subclass's own."""
    if _LATE not in vars(loader):  # a mixed class that never calls our constructor
        return {}
    arguments, taken = vars(loader)[_LATE]
    options = {name: getattr(loader, name) for name in ARGUMENTS if name not in taken}
    if type(loader).__module__ != __package__:
        for name in arguments.keys() & options.keys():
            try:
                Options(**{name: options[name]})
            except (TypeError, ValueError):
                options[name] = arguments[name]
    return options


def non_default(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value != DEFAULTS[name]}


def combine(
    loader: Any, own: Mapping[str, Any], installed: Mapping[str, Any], warn: Callable[[str], None]
) -> Options:
    """A loader's own options, with installed ones for those that it leaves at their defaults.

    An installed option that cannot apply to this loader is left out, with a warning.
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
