"""Records what plain data consists of, and tells later whether any of it has changed.

*Plain data* is made of lists, tuples, dicts, named tuples, NumPy's arrays of objects and simple
instances, such as dataclasses, with numbers, strings and paths at the ends. A tokenizer of the
`tokenizers` library counts too.

Such data has changed exactly if some container now holds other objects than it did. So a `Watch`
keeps the objects that each container held, and compares their addresses. It never calls `==`, for
which 1 and 1.0 are equal. It reads all the containers of one class and depth together, so that the
loops run in C. That makes a look many times quicker than pickling or unpickling.
"""

from __future__ import annotations

import collections
import contextlib
import copyreg
import ctypes
import dataclasses
import datetime
import decimal
import enum
import functools
import gc
import itertools
import operator
import pathlib
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from safeloader._inspection.ownership import is_user_class
from safeloader._inspection.parts import PLAIN, base_of, slots_of
from safeloader._interrupts import raise_if_from_handler
from safeloader._snapshot.handles.spawning import registered_reducers
from safeloader._snapshot.pickling.instances import hook_owners
from safeloader._transport.backends import libc

_DICTS = dict, collections.defaultdict, collections.OrderedDict
CONTAINERS = frozenset({list, tuple, *_DICTS})
_VALUES = {
    *(*PLAIN, range, datetime.date, datetime.timedelta, decimal.Decimal),
    *(pathlib.PosixPath, pathlib.WindowsPath, pathlib.PurePosixPath, pathlib.PureWindowsPath),
    *({*np.sctypeDict.values()} - {np.void}),  # a void may be a view of an array
}
DEFINED = type, enum.Enum  # each process has its own classes and enum members
_LONG = 64  # items. A shorter container is quick to pickle again
_AT_ONCE = 2048  # objects. What so few hold stays in the processor's cache while it is compared
_DEEPEST = 64  # levels. Data that is nested more deeply is not worth watching
_WORD = ctypes.sizeof(ctypes.c_void_p)


class _NotPlain(Exception):
    """The data holds something that a `Watch` cannot see into."""


class _Reading(NamedTuple):
    """What some objects of one class hold."""

    parts: list[Any]  # compared by identity
    facts: list[Any]  # such as lengths, compared by equality


class Watch:
    """Records the plain data under any number of containers, which are called its roots."""

    def __init__(self) -> None:
        self.roots: dict[int, Any] = {}  # by their ids
        self.classes: set[type] = set()  # of all the objects
        self.definitions: dict[int, Any] = {}  # those, and the classes that are held as values
        self.counts: dict[int, int] = {}  # of the references under each root
        self.is_tree = True  # whether no container is held twice, so that there is no cycle
        self._seen: set[int] = set()
        self._addresses: list[np.ndarray] = []
        self._readings: dict[int, list[tuple[type, list[Any], _Reading]]] = {}  # by root
        self._tokenizers: list[tuple[Any, Any, Any, bool | None]] = []

    @property
    def count(self) -> int:
        return sum(self.counts.values())

    def add(self, root: Any) -> bool:
        """Record all that a root holds. If that is not plain, record nothing and return False."""
        with contextlib.suppress(_NotPlain):
            self._add(root)
        return id(root) in self.roots

    def _add(self, root: Any) -> None:
        levels, readings, classes, seen = [[root]], [], set[type](), set[int]()
        held_classes, is_tree = list[type](), True
        for level in levels:  # grows
            kinds = {*map(type, level)}
            if len(levels) > _DEEPEST or not all(map(is_plain, kinds - classes)):
                raise _NotPlain
            classes |= kinds
            below: list[Any] = []
            for cls in kinds - _VALUES:
                is_wanted = map(operator.is_, map(type, level), itertools.repeat(cls))
                group = level if len(kinds) == 1 else [*itertools.compress(level, is_wanted)]
                if issubclass(cls, DEFINED):
                    held_classes += {*group} if issubclass(cls, type) else ()
                    continue
                # A tuple cannot change, so it is read only once, and a million need no `seen`.
                if cls is not tuple or np.unique(_addresses(group)).size < len(group):
                    new = dict(zip(map(id, group), group, strict=True))
                    for key in (new.keys() & self._seen) | (new.keys() & seen):
                        del new[key]
                    is_tree &= cls is tuple or len(new) == len(group)
                    group = [*new.values()]
                    seen.update(new)
                for start in range(0, len(group), _AT_ONCE):
                    below += (reading := _read(cls, some := group[start : start + _AT_ONCE])).parts
                    readings += [(cls, some, reading)] if cls is not tuple else []
            levels += [below] if below else []
        self.roots[id(root)], self._readings[id(root)] = root, readings
        self.classes |= {cls for cls in classes if not issubclass(cls, type)}
        self.definitions |= {id(cls): cls for cls in (*self.classes, *held_classes)}
        self.counts[id(root)] = sum(map(len, levels))
        self.is_tree &= is_tree
        self._seen |= seen
        self._addresses += map(_addresses, levels)
        self._tokenizers += [
            (x, x.truncation, x.padding, getattr(x, "encode_special_tokens", None))
            for cls, group, _ in readings
            if is_tokenizer(cls)
            for x in group
        ]

    def changed(self) -> list[int]:
        """Return the ids of the roots under which anything has changed."""
        readings = self._readings.items()
        return [key for key, found in readings if not all(itertools.starmap(_is_current, found))]

    def among(self, keys: Iterable[int]) -> list[int]:
        """Of these ids, return those of objects in the data."""
        if len(self._addresses) > 1:
            self._addresses = [np.sort(np.concatenate(self._addresses))]
        known, wanted = self._addresses[0], np.fromiter(keys, np.uintp)
        nearest = known[np.minimum(np.searchsorted(known, wanted), len(known) - 1)]
        return [*wanted[nearest == wanted].tolist()]

    def reset_tokenizers(self) -> None:
        """Put back the settings that transformers changes whenever a tokenizer is called."""
        for tokenizer, truncation, padding, encodes_special in self._tokenizers:
            tokenizer.enable_truncation(**truncation) if truncation else tokenizer.no_truncation()
            tokenizer.enable_padding(**padding) if padding else tokenizer.no_padding()
            if encodes_special is not None:
                tokenizer.encode_special_tokens = encodes_special


def is_long(obj: Any) -> bool:
    """Whether this is a container with so many items that it is worth keeping."""
    cls = type(obj)
    if cls is np.ndarray:
        return bool(obj.dtype == object and obj.size >= _LONG)
    return len(obj) >= _LONG if cls in CONTAINERS else is_tokenizer(cls)


def is_tokenizer(cls: type) -> bool:
    return cls.__name__ == "Tokenizer" and cls.__module__ == "tokenizers"


def is_plain(cls: type) -> bool:
    """Whether this class's instances can be part of plain data."""
    if cls in _VALUES or cls in CONTAINERS or cls is np.ndarray:
        return True
    if issubclass(cls, DEFINED) or is_tokenizer(cls):
        return True
    is_record = is_user_class(cls) or dataclasses.is_dataclass(cls) or issubclass(cls, tuple)
    has_hooks = hook_owners(cls) or cls in copyreg.dispatch_table or cls in registered_reducers()
    members = {name for base in cls.__mro__[:-1] if base is not tuple for name in vars(base)}
    is_inert = members.isdisjoint(("__del__", "__getattribute__"))
    return is_record and base_of(cls) in (object, tuple) and is_inert and not has_hooks


def _read(cls: Any, group: list[Any]) -> _Reading:
    """Read what these objects, all of one class, hold now."""
    try:
        if is_tokenizer(cls):
            return _Reading([*map(vars, group)], [x.__getstate__() for x in group])
        if cls is np.ndarray:
            if any(x.dtype != object for x in group):
                raise _NotPlain
            facts: list[Any] = [(x.shape, x.strides, x.flags.writeable) for x in group]
            return _Reading(_joined(x.ravel().tolist() for x in group), facts)
        namespaces = [*map(vars, group)] if cls.__dictoffset__ else []  # this may make them
        facts = [*map(len, group)] if cls in CONTAINERS else []
        if cls in _DICTS:
            parts = [*itertools.chain.from_iterable(group), *_values_of(group)]
        elif cls in CONTAINERS:  # each way is twice as quick as the other for its length
            parts = gc.get_referents(*group) if facts[0] < 16 else _joined(group)
        else:
            parts = [*map(type, group)]
        if cls is collections.defaultdict:
            parts += [x.default_factory for x in group]
        if cls not in CONTAINERS:
            parts += _joined(map(tuple.__iter__, group if issubclass(cls, tuple) else ()))
            parts += _joined(map(slot.__get__, group) for slot in slots_of(cls).values())
        parts += namespaces
        return _Reading(parts, facts)
    except Exception as error:  # a slot is empty, or a tokenizer has a part written in Python
        raise_if_from_handler(error)
        raise _NotPlain from None


def _is_current(cls: type, group: list[Any], before: _Reading) -> bool:
    try:
        now = _read(cls, group)
    except _NotPlain:
        return False
    if now.facts != before.facts or len(now.parts) != len(before.parts):
        return False
    return not libc().memcmp(_start(now.parts), _start(before.parts), len(now.parts) * _WORD)


def _joined(containers: Iterable[Any]) -> list[Any]:
    return functools.reduce(operator.iadd, containers, [])


def _values_of(tables: list[Any]) -> list[Any]:
    """List the values of dicts, perhaps among other things that they refer to."""
    if sys.version_info < (3, 13):  # later ones hide the values of an instance's `__dict__`
        return gc.get_referents(*tables)
    return _joined(map(dict.values, tables))


def _start(objects: list[Any]) -> int:
    """Where a list keeps the addresses of its items. Reading them there is far quicker than `id`.

    No other thread may have the list. Its last two fields are this place and its capacity.
    """
    return ctypes.c_size_t.from_address(id(objects) + list.__basicsize__ - 2 * _WORD).value


def _addresses(objects: list[Any]) -> np.ndarray:
    return np.frombuffer(ctypes.string_at(_start(objects), len(objects) * _WORD), np.uintp)
