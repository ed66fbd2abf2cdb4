"""Keeps two things that pickle loses: which constant a value *is*, and the order of a set.

Pickle never asks a reducer about a string, a float or a set. So these are swapped for *substitutes*
by `persistent_id`.
"""

from __future__ import annotations

import ast
import datetime
import decimal
import functools
import gc
import itertools
import linecache
import math
import pathlib
import pickle
import re
import sys
from collections.abc import Container, Iterable, Iterator
from pkgutil import resolve_name
from types import FunctionType
from typing import Any

import numpy as np

from safeloader._inspection.graph import Reduction, captured
from safeloader._inspection.names import compared_by_identity
from safeloader._inspection.ownership import is_user_class, is_users
from safeloader._inspection.parts import (
    DEFINITIONS,
    are_same,
    attributes_of,
    base_of,
    items_of,
    seed_of,
)
from safeloader._user_code import namespace_of

# These are copied wherever they are met, unless some code tests them with `is`.
IMMUTABLE = (
    *(pathlib.PurePath, range, slice, np.generic),
    *(datetime.date, datetime.timedelta, decimal.Decimal),
)
_COMPARED = re.compile(r"\bis (?:not )?(\w+)")
_NOT_EMPTY_SET = pickle.EMPTY_SET + pickle.MEMOIZE + pickle.MARK
_FROZENSET = pickle.FROZENSET + pickle.MEMOIZE


class _Substitute:
    """Pickles as a call that gives the worker's version of `original`."""

    def __init__(self, original: Any, *reduction: Any) -> None:
        self.original, self._reduction = original, reduction

    def __reduce__(self) -> Reduction:
        return self._reduction


# The constants that some code tests with `is`, by their ids. Both only grow.
substitutes: dict[int, Any] = {
    id(np.nan): _Substitute(np.nan, resolve_name, ("numpy:nan",)),
    id(math.nan): _Substitute(math.nan, resolve_name, ("math:nan",)),
}
compared: dict[int, object] = {}  # tuples and the like, which need only be pickled once


def learn_constants(functions: Iterable[FunctionType], libraries: Iterable[str]) -> bool:
    """Record the constants that these functions and modules test with `is`. Tell if any is new."""
    count = len(substitutes) + len(compared)
    for function in functions:
        for operand in compared_by_identity(function.__code__):
            value = _value_of(operand, function)
            if type(value) is str:
                substitutes.setdefault(id(value), _Substitute(value, _interned, (value.encode(),)))
            elif type(value) is float:
                same = _Substitute(value, _one_float, (id(value), value.hex()))
                substitutes.setdefault(id(value), same)
            elif type(value) in (tuple, bytes, frozenset) or issubclass(type(value), IMMUTABLE):
                compared[id(value)] = value
    for module in libraries:
        for name in _compared_in(module):
            if type(value := namespace_of(sys.modules.get(module)).get(name)) is str:
                named = _Substitute(value, resolve_name, (f"{module}:{name}",))
                substitutes.setdefault(id(value), named)
    return count != len(substitutes) + len(compared)


def _interned(text: bytes) -> str:
    return sys.intern(text.decode())


@functools.cache
def _one_float(_trainers_id: int, text: str) -> float:
    return float.fromhex(text)


def _value_of(node: ast.expr, function: FunctionType) -> object:
    """The value of a literal, a global or a dotted name in a function, or None."""
    match node:
        case ast.Constant(value=str(text)):
            return next((x for x in function.__code__.co_consts if x == text), None)
        case ast.Name(id=name):
            return function.__globals__.get(name)
        case ast.Attribute(value=owner, attr=name):
            holder = _value_of(owner, function)
            return (vars(holder) if isinstance(holder, type) else namespace_of(holder)).get(name)
    return None


@functools.cache
def _compared_in(module: str) -> list[str]:
    """The names of the strings that a library's module has as globals, and tests with `is`."""
    scope = namespace_of(sys.modules.get(module))
    names = {name for name, x in [*scope.items()] if type(x) is str and name[:2] != "__"}
    text = "".join(linecache.getlines(str(scope.get("__file__")))) if names else ""
    return sorted(names.intersection(_COMPARED.findall(text)))


# ---- The order of sets ----


def sets_in(data: bytes) -> bool:
    """Whether a pickle may hold a set of several members."""
    return _NOT_EMPTY_SET in data or _FROZENSET in data


def ordered_sets(
    roots: list[Any], iterated: Container[str] | None = None, skipped: Iterable[int] = ()
) -> dict[int, Any]:
    """Make a substitute for each set that the user's objects or plain containers hold, by its id.

    `iterated` names the attributes to look into, and None means all. A library's own sets are left
    alone, since its compiled code may insist on the exact class. So are the objects whose ids
    are `skipped`.
    """
    found, seen = {}, {*skipped}
    levels: dict[bool, list[Any]] = {True: roots, False: []}  # by whether the holder is the user's
    while any(levels.values()):
        objects, levels = levels, {True: [], False: []}
        for is_own, level in objects.items():
            for obj in filter(gc.is_tracked, level):
                cls = type(obj)
                if id(obj) in seen:
                    continue
                seen.add(id(obj))
                if cls in (set, frozenset) and is_own and len(obj) > 1:
                    found[id(obj)] = _Substitute(obj, _in_order, (cls, [*obj]))
                if cls is FunctionType and is_users(obj):
                    levels[True] += captured(obj).values()
                elif (base := base_of(cls)) and not issubclass(cls, DEFINITIONS):
                    is_users_own = is_user_class(cls) or cls.__name__.endswith("Namespace")
                    if base is not object and not is_users_own:
                        levels[is_own] += gc.get_referents(obj)
                        continue
                    levels[True] += [*seed_of(obj, base), *items_of(obj)]
                    attributes = attributes_of(obj).items()
                    names = iterated if is_users_own else None
                    levels[is_users_own] += [
                        x for y, x in attributes if names is None or y in names
                    ]
    return found


def _in_order(cls: Any, members: list[Any]) -> Any:
    """Make a set that iterates as the trainer's does. It is a plain set if that happens to."""
    plain = cls(members)
    if are_same([*plain], members):
        return plain
    ordered = (_OrderedSet if cls is set else _OrderedFrozenset)(members)
    ordered._order = dict.fromkeys(members)
    return ordered


class _Ordered:
    """A set's order depends on the process's hash seed, and on how the set has grown."""

    _order: dict[Any, None]
    _plain: Any

    def __iter__(self: Any) -> Iterator[Any]:
        added = itertools.filterfalse(self._order.__contains__, self._plain.__iter__(self))
        return itertools.chain(filter(self.__contains__, self._order), added)

    def __repr__(self: Any) -> str:
        text = f"{{{', '.join(map(repr, self))}}}" if self else ""
        return text if text and self._plain is set else f"{self._plain.__name__}({text})"

    def __reduce__(self: Any) -> Reduction:
        return self._plain, ([*self],)


class _OrderedSet(_Ordered, set[Any]):
    _plain = set

    def pop(self) -> Any:
        for first in self:
            self.remove(first)
            self._order.pop(first, None)
            return first
        return super().pop()


class _OrderedFrozenset(_Ordered, frozenset[Any]):
    _plain = frozenset
