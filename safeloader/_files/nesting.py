"""Limits how deeply an untrusted pickle nests.

Python hashes a tuple, and frees a deque or an array of objects, by a recursion in C that nothing
checks. Tuples are measured as they are made, since the next opcode may hash one. A mutable
container can grow at any time, so the whole graph is measured once, at the end.
"""

from __future__ import annotations

import collections
import gc
from collections.abc import Iterator
from typing import Any

import numpy as np

from safeloader._files.problems import OverLimit

MAX_DEPTH = 2000
MAX_TUPLE_ITEMS = 1 << 28  # sixty tuples that each hold the last one twice take years to hash

_LITERALS = frozenset({tuple, list, dict, set, frozenset})
_HASHED_BY_ITEM = frozenset({tuple, slice})


class NestingGuard:
    """Watches the objects of one pickle, and keeps them alive until they are safe to free."""

    def __init__(self) -> None:
        self._made: list[Any] = []
        self._nested: dict[int, tuple[int, int, object]] = {}  # by id: depth, items, the tuple

    def add_tuple(self, value: tuple[Any, ...] | slice) -> None:
        items = _items(value)
        if _HASHED_BY_ITEM.isdisjoint(map(type, items)):
            return
        depth, count = 0, len(items)
        for item in items:
            if type(item) in _HASHED_BY_ITEM:
                known = self._nested.get(id(item)) or (1, len(_items(item)), item)
                depth, count = max(depth, known[0] + 1), count + known[1]
        if depth > MAX_DEPTH:
            raise too_deep()
        if count > MAX_TUPLE_ITEMS:
            raise OverLimit(f"a tuple that unfolds to more than {MAX_TUPLE_ITEMS:,} items")
        self._nested[id(value)] = depth, count, value

    def add_instance(self, value: object) -> None:
        """Note what a call returned."""
        self._made.append(value)
        if type(value) is tuple or type(value) is slice:
            self.add_tuple(value)

    def check(self, result: object) -> None:
        """Raise OverLimit if the result, or anything made and dropped, nests too deeply."""
        kinds = _LITERALS | {type(value) for value in self._made}
        heights: dict[int, int] = {}  # by id; 0 while on the path, so that a cycle adds nothing
        seen: list[object] = []  # kept, so that no id is used again
        path: list[tuple[int, Iterator[object]]] = [(0, iter([result, *self._made]))]
        tallest = [0]  # among the children so far, for each step of the path
        while path:
            for child in path[-1][1]:
                if (height := heights.get(id(child))) is None:
                    if inner := [each for each in _children(child) if type(each) in kinds]:
                        heights[id(child)] = 0
                        seen.append(child)
                        path.append((id(child), iter(inner)))
                        tallest.append(0)
                        break
                    height = heights[id(child)] = 1
                    seen.append(child)
                if height > tallest[-1]:
                    tallest[-1] = height
            else:
                height = heights[path.pop()[0]] = tallest.pop() + 1
                if tallest:
                    tallest[-1] = max(tallest[-1], height)
            if len(path) - 1 + (tallest[-1] if tallest else 0) > MAX_DEPTH:
                raise too_deep()

    def dismantle(self) -> None:
        """Empty the containers that Python frees by recursion, after a failure."""
        for value in self._made:
            if type(value) in (collections.deque, collections.defaultdict):
                value.clear()
            elif isinstance(value, np.ndarray) and value.dtype.hasobject:
                np.asarray(value)[...] = np.zeros((), value.dtype)


def too_deep() -> OverLimit:
    return OverLimit(f"objects that are nested more than {MAX_DEPTH:,} deep")


def _items(value: tuple[Any, ...] | slice) -> tuple[Any, ...]:
    return (value.start, value.stop, value.step) if isinstance(value, slice) else value


def _children(value: object) -> list[Any]:
    if isinstance(value, np.ndarray) and value.dtype.hasobject:
        array = np.asarray(value)
        return [array[name] for name in array.dtype.names or ()] or list(array.flat)
    return gc.get_referents(value)
