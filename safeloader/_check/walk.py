"""Follows a pickler through an object graph, and goes on past each failure.

The walk is breadth first, so an object is reported by its shortest path, and it does not recurse.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from safeloader._check import edges
from safeloader._check.paths import Edge, Node
from safeloader._check.picklers import ATOMS, CONTAINERS, Refusal, Rules

# Reductions can make new objects without end. These bounds hold once pickle has hit its own.
_DEEPEST = 200
_MOST_NODES = 1_000_000


class Fault(NamedTuple):
    """An object that the pickler refused."""

    node: Node
    error: Refusal


class Walk:
    """Visits each object once, however many roots lead to it."""

    def __init__(self, rules: Rules, skipped: Iterable[object] = ()) -> None:
        self._rules = rules
        self._seen: dict[int, object] = {id(obj): obj for obj in skipped}
        self._errors: dict[int, Refusal] = {}
        self.deepest: Node | None = None

    def faults(self, root: Node, *, bounded: bool = False) -> Iterator[Fault]:
        """Every reference to a refused object. Set `bounded` if the graph may have no end."""
        seen, errors = self._seen, self._errors
        self.deepest = root
        queue: deque[tuple[Node | None, Iterable[Edge]]] = deque()
        queue.append((None, [(root.step, root.key, root.obj)]))
        while queue:
            parent, children = queue.popleft()
            try:
                for step, key, obj in children:
                    if id(obj) not in seen:
                        seen[id(obj)] = obj
                        node = self.deepest = Node(obj, parent, step, key, len(seen))
                        if onward := self._open(obj):
                            queue.append((node, onward))
                    if id(obj) in errors:
                        yield Fault(Node(obj, parent, step, key, len(seen)), errors[id(obj)])
            except Exception as error:  # the iterator of a reduction raised, as it would for pickle
                yield Fault(parent or root, Refusal.of(error))
            if bounded and (self.deepest.depth > _DEEPEST or len(seen) > _MOST_NODES):
                return

    def _open(self, obj: object) -> Iterable[Edge] | None:
        if type(obj) in CONTAINERS:
            return edges.of_container(obj)
        if type(obj) in ATOMS:
            return None
        try:
            reduction = self._rules.reduce(obj)
        except Exception as error:
            self._errors[id(obj)] = Refusal.of(error)
            return None
        if reduction is None:
            return None
        if (objection := self._rules.objection(obj, reduction)) is not None:
            self._errors[id(obj)] = Refusal.of(objection)
        bindings = self._rules.bindings(obj, reduction[2]) if len(reduction) > 2 else None
        if bindings is None:
            return edges.of_reduction(obj, reduction)
        return itertools.chain(bindings, edges.of_reduction(obj, reduction[:2]))
