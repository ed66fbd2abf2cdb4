"""Notices that objects have changed, and puts them back as they were."""

from __future__ import annotations

import collections
import contextvars
import gc
import itertools
import threading
from typing import Any

from safeloader._inspection.parts import (
    ABSENT,
    CACHED_FUNCTION,
    COLLECTIONS,
    are_same,
    attributes_of,
    items_of,
    set_attribute,
    set_items,
)
from safeloader._user_code import namespace_of

# The garbage collector does not show a thread's own values, or the order of an `OrderedDict`.
_HIDDEN = threading.local, contextvars.ContextVar, collections.OrderedDict


class Saved:
    """The items and attributes that one object had, so that they can be put back."""

    __slots__ = "attributes", "items", "obj"

    def __init__(self, obj: Any) -> None:
        self.obj, self.items, self.attributes = obj, items_of(obj), attributes_of(obj)

    def restore(self) -> None:
        """Put back the saved items and attributes."""
        if not are_same(items_of(self.obj), self.items):
            set_items(self.obj, self.items)
        now = attributes_of(self.obj)
        for name in [*now.keys() - self.attributes.keys(), *self.attributes]:
            if now.get(name, ABSENT) is not (value := self.attributes.get(name, ABSENT)):
                set_attribute(self.obj, name, value)


class Ledger:
    """Records what objects refer to, and tells later at the speed of C whether any has changed.

    The record holds the parts themselves and not their ids, since the id of a freed object may be
    given to another object.
    """

    def __init__(self) -> None:
        self._views: list[Any] = []  # live views of containers and namespaces
        self._others: list[object] = []  # objects whose references the collector can list
        self._hidden: list[object] = []  # objects that must be taken apart to be read
        self._sizes: list[int] = []
        self._parts: tuple[list[object], list[object], list[object]] = [], [], []

    def add(self, obj: Any) -> None:
        """Record what an object refers to now."""
        cls = type(obj)
        if issubclass(cls, _HIDDEN):
            self._hidden.append(obj)
            self._parts[2].extend(_all_parts(obj))
        elif cls in COLLECTIONS:
            self._add_views(obj)
        elif issubclass(cls, type):
            members = type.__getattribute__(obj, "__dict__")
            self._add_views(members.keys(), members.values())
        else:
            tables: list[Any] = [obj] if issubclass(cls, dict) else []
            if cls is CACHED_FUNCTION:
                tables += [part for part in gc.get_referents(obj) if type(part) is dict]
            elif cls is not dict:
                tables.append(namespace_of(obj))
                self._others.append(obj)
                self._parts[1].extend(gc.get_referents(obj))
            for table in tables:
                self._add_views(dict.keys(table), dict.values(table))

    def extend(self, other: Ledger) -> None:
        """Record all that another ledger has recorded."""
        self._views += other._views
        self._others += other._others
        self._hidden += other._hidden
        self._sizes += other._sizes
        for parts, more in zip(self._parts, other._parts, strict=True):
            parts += more

    def _add_views(self, *views: Any) -> None:
        for view in views:
            self._views.append(view)
            self._sizes.append(len(view))
            self._parts[0].extend(view)

    def is_unchanged(self) -> bool:
        """Whether each object still refers to just what it did when it was added."""
        return (
            [*map(len, self._views)] == self._sizes
            and are_same([*itertools.chain.from_iterable(self._views)], self._parts[0])
            and are_same(gc.get_referents(*self._others), self._parts[1])
            and are_same([x for obj in self._hidden for x in _all_parts(obj)], self._parts[2])
        )


def _all_parts(obj: object) -> list[object]:
    attributes = attributes_of(obj)
    return [*items_of(obj), *attributes, *attributes.values(), ABSENT]
