"""Lets pickles that name a private module of an earlier release go on loading.

A pickle names each class by its module. Today's classes all give `safeloader` as their module, so
they can move freely. Earlier releases gave private modules, which no longer exist. Each of those
gets an empty module in `sys.modules`, in which pickle finds today's object under the old name.
"""

from __future__ import annotations

import functools
import pkgutil
import sys
from collections.abc import Callable
from types import ModuleType

OLD_NAMES = {
    "safeloader._bench.rows.Row": "safeloader:Row",
    "safeloader._bench.sweep.benchmark": "safeloader:benchmark",
    "safeloader._context.get_context": "safeloader:get_context",
    "safeloader._context.context_for": "safeloader:context_for",
    # A loader's engine and its options are now made anew from the loader's attributes.
    "safeloader._epoch.engine.Engine": "builtins:bool",
    "safeloader._epoch.options.Options": "types:SimpleNamespace",
    "safeloader._epoch.options.AutoWorkers": "safeloader:AutoWorkers",
    "safeloader._files.loading.load": "safeloader:load",
    "safeloader._files.saving.save": "safeloader:save",
    "safeloader._install.install": "safeloader:install",
    "safeloader._loader.DataLoader": "safeloader:DataLoader",
    "safeloader._loader.options.CarriedOptions": "safeloader:CarriedOptions",
    "safeloader._payload.shared_list.SharedList": "safeloader:SharedList",
    "safeloader._payload.shared_list._tensor": "safeloader:SharedList._tensor",
    "safeloader._probe.api.check_picklable": "safeloader:check_picklable",
}
# These modules exist today. Each has its old names, or sets its own `__getattr__`.
_STILL_THERE = {"safeloader._loader", "safeloader._bench"}


def finder(module: str) -> Callable[[str], object]:
    """The `__getattr__` for a module that had some of the old names."""
    return functools.partial(_find, module)


def _find(module: str, name: str) -> object:
    if f"{module}.{name}" not in OLD_NAMES:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return pkgutil.resolve_name(OLD_NAMES[f"{module}.{name}"])


def add_old_modules() -> None:
    """Put the old modules, and the packages that they were in, into `sys.modules`."""
    for old in OLD_NAMES:
        name = old.rpartition(".")[0]
        while name != "safeloader" and name not in _STILL_THERE:
            module = sys.modules[name] = ModuleType(name)
            vars(module).update(__getattr__=finder(name), __path__=[], __file__=__file__)
            name = name.rpartition(".")[0]
