"""Decides what to do with a value that cannot be pickled, in a module that workers import.

If importing the module makes it, the worker has its own. A settings object that holds such a
handle keeps it, and still gets the trainer's values for the rest.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from types import CodeType
from typing import Any

from safeloader._inspect.bytecode import Reads, nested_code
from safeloader._inspect.places import namespace_of
from safeloader._state.bindings import ATOMS, NAMESPACES, Binding, OwnHandle, OwnValue
from safeloader._state.edits import Edit, edits_named
from safeloader._state.modules import ModuleIndex, ModuleInfo
from safeloader._state.rebuild import describe
from safeloader._state.withheld import Withheld


class Handles:
    def __init__(self, homes: ModuleIndex, can_pickle: Callable[[Binding], bool]) -> None:
        self._homes = homes
        self._can_pickle = can_pickle
        self._running: set[tuple[str, int]] = set()
        self._assigned_by_workers: set[str] = set()
        self._filled_by_workers: set[str] = set()

    def meet_running(self, code: CodeType, reads: Reads) -> None:
        """Workers run this code, so they can open for themselves what it assigns."""
        self._running.update((part.co_filename, part.co_firstlineno) for part in nested_code(code))
        self._assigned_by_workers |= reads.assigned_attributes
        if reads.fills:
            self._filled_by_workers.update(reads.globals, reads.attributes, reads.self_attributes)

    def is_imported(self, owner: object) -> bool:
        if isinstance(owner, ModuleInfo):
            return owner.imported
        return self._homes.finds(owner, wrapped=True) is not None

    def leave_to_worker(self, binding: Binding) -> list[Binding] | None:
        """What to send in place of this binding, or None if the worker's own would be wrong."""
        owner = binding.owner.namespace if isinstance(binding.owner, ModuleInfo) else binding.owner
        return self._leave(binding, owner, self._where(binding, owner), frozenset())

    def in_place_of(self, binding: Binding) -> list[Binding]:
        """For a value that is not sent, as workers seem not to read it."""
        home = binding.owner
        if not isinstance(home, ModuleInfo) or home.library:
            return []
        edits = self._edits_of(binding, home.namespace)
        if home.imported and all(
            edit.on_import(self._homes) or self._runs_in_workers(edit) for edit in edits
        ):
            return []
        stand_in = Withheld(self._where(binding, home.namespace))
        return [Binding(home, binding.name, stand_in, "global")]

    def _where(self, binding: Binding, owner: object) -> str:
        made = self._edits_of(binding, owner)
        label = getattr(binding.owner, "__qualname__", None) or getattr(binding.owner, "name", "")
        return f"{made[-1].place + ': ' if made else ''}{label}.{binding.name}"

    def _leave(
        self, binding: Binding, owner: object, where: str, outer: frozenset[int]
    ) -> list[Binding] | None:
        value = binding.value
        later = [e for e in self._edits_of(binding, owner) if not e.on_import(self._homes)]
        if _holds_shared_state(value) or not all(map(self._runs_in_workers, later)):
            return None
        if later or binding.name in self._assigned_by_workers or id(value) in outer:
            return []
        is_cache = binding.name in self._filled_by_workers or binding.kind in ("closure", "default")
        if is_cache and type(value) in (list, set):
            return []
        own = OwnValue(binding.owner, binding.name, None, binding.kind)
        found: list[Binding] = [OwnHandle(own.owner, own.name, (describe(value), where), own.kind)]
        for part in self._parts(own, value):
            if isinstance(part.value, ATOMS) or self._can_pickle(part):
                found.append(part)
            elif not (is_cache and part.kind == "item"):  # else each worker adds its own
                step = f"[{part.name!r}]" if part.kind == "item" else f".{part.name}"
                if (instead := self._leave(part, value, where + step, outer | {id(value)})) is None:
                    return None
                found += instead
        return found

    def _parts(self, own: OwnValue, value: Any) -> list[Binding]:
        cls = type(value)
        parts = []
        if issubclass(cls, dict):
            parts += [Binding(own, key, item, "item") for key, item in value.items()]
        elif cls is list:
            parts += [Binding(own, at, item, "item") for at, item in enumerate(value)]
        if issubclass(cls, threading.local):
            parts += [Binding(own, name, part, "default") for name, part in vars(value).items()]
        elif issubclass(cls, NAMESPACES) or not self._homes.is_library(cls):
            parts += [Binding(own, *item, "attribute") for item in namespace_of(value).items()]
        return parts

    def _edits_of(self, binding: Binding, owner: object) -> list[Edit]:
        named = [e for e in edits_named(self._homes, binding.name) if not e.assignment.fills]
        through_cls = isinstance(owner, type)
        return [
            edit
            for edit in named
            if edit.owner() is owner or (through_cls and edit.assignment.owner == ("cls",))
        ]

    def _runs_in_workers(self, edit: Edit) -> bool:
        return (edit.site.code.co_filename, edit.site.code.co_firstlineno) in self._running


def _holds_shared_state(value: object) -> bool:
    """A worker's own `multiprocessing.Value` or `Queue` would silently not be the trainer's."""
    cls = type(value)
    return cls.__module__.startswith("multiprocessing.") and cls.__name__ not in ("Lock", "RLock")
