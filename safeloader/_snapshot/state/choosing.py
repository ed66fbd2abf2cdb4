"""Follows worker code through the table, and sends the large values that it reads."""

from __future__ import annotations

import collections
import math
from typing import Any

from safeloader._inspection.graph import Step
from safeloader._inspection.ownership import is_user_class
from safeloader._inspection.parts import attributes_of
from safeloader._snapshot.program.reach import Reach
from safeloader._snapshot.state.capture import Capture, Gap
from safeloader._snapshot.state.kinds import can_be_split
from safeloader._snapshot.state.records import MODERATE, TooLarge
from safeloader._snapshot.state.table import KEEP, Kind, Owner

# A large object of the user's is split into its attributes, so that only those which worker code
# names are sent. Each split may waste a budget on each attribute, so their number is bounded.
_MOST_SPLITS = 32


class Choice:
    """Finds the nodes that worker code reaches. A large value is pickled when it is reached.

    Its name and its bytes are then added to `sizes`.
    """

    def __init__(self, table: Capture, reach: Reach, sizes: list[tuple[str, int]]) -> None:
        self.read: dict[int, None] = {}  # the keys that are reached for certain
        self.reached: set[int] = set()  # with those that a computed name may reach
        self._table, self._reach, self._sizes = table, reach, sizes
        self._limit, self._done, self._splits = math.inf, 0, 0
        # The values of the attributes that no code names yet, by their holders' class and name.
        self._waiting: dict[tuple[type, str], list[object]] = collections.defaultdict(list)

    def follow(self) -> None:
        """Visit all that the code so far reaches."""
        reach, table = self._reach, self._table
        while True:
            reach.follow()
            for attribute in [x for x in self._waiting if reach.is_read(*x)]:
                reach.add(self._waiting.pop(attribute))
            if self._done == len(reach.values):
                return
            values, self._done = reach.values[self._done :], len(reach.values)
            modules = map(table.modules.named, sorted(reach.user_modules - table.scopes.keys()))
            table.add_modules(x for x in modules if x and not x.library)
            for value in values:
                self._visit(value)

    def follow_possible(self) -> None:
        """Also send the values of moderate size that code may get to by a computed name."""
        self._limit = MODERATE
        self._reach.widen()
        self.follow()

    def look_into(self, key: int) -> None:
        """Reach the classes, functions and other nodes that a record holds."""
        table, reach, contents = self._table, self._reach, self._table.contents[key]
        reach.add_instances_of(contents.classes)
        reach.add(contents.from_libraries)
        for key, obj in contents.referred.items():
            path = contents.paths.get(key) if key in table.gaps else None
            holder = type(path.parent.obj) if path and path.parent else object
            if path and path.step is Step.ATTRIBUTE and can_be_split(holder):
                self._waiting[holder, path.key].append(obj)
            else:
                reach.add([obj])

    def _visit(self, obj: Any) -> None:
        table, key = self._table, id(obj)
        self.reached.add(key)
        if self._limit == math.inf:
            self.read[key] = None
        if issubclass(type(obj), type) and is_user_class(obj):  # as from `__subclasses__`
            table.add([obj])
        if key in table.gaps:
            self._send(table.gaps[key])
        node = table.nodes.get(key)
        if key in table.contents:
            self.look_into(key)
        elif node is None and key in table.inside:
            self._reach.add([table.objects[table.inside[key][0]]])
        elif type(node) is Owner and node.kind is Kind.INSTANCE:
            self._reach.add_class(type(obj))
            for name, value in attributes_of(obj).items():
                self._waiting[type(obj), name].append(value)
        elif type(node) is Owner and node.kind in (Kind.FUNCTION, Kind.CELL, Kind.CACHE):
            entries = [*node.names.values(), *(node.shell[2] if node.kind is Kind.FUNCTION else ())]
            keys = [x[0] for x in entries if type(x) is list and x is not KEEP]
            keys = [x if x in table.objects else table.inside.get(x, (0,))[0] for x in keys]
            self._reach.add(table.objects[x] for x in keys if x in table.objects)

    def _send(self, gap: Gap) -> None:
        """Try again to pickle a value, now that worker code is seen to reach it."""
        table, obj, is_large = self._table, gap.obj, type(gap.error) in (TooLarge, RecursionError)
        if is_large and can_be_split(type(obj)) and self._splits < _MOST_SPLITS:
            self._splits += 1
            table.add_owner(Kind.INSTANCE, obj, gap.path, gap.section)
        elif is_large or self._limit == math.inf:  # a lock may have been released meanwhile
            table.add_record(obj, gap.path, gap.section, self._limit)
            if (failed := table.gaps.get(id(obj))) and type(failed.error) is RecursionError:
                table.splits_instances = True  # the table is flat, however long a chain is
                table.add_record(obj, gap.path, gap.section, self._limit)
                table.finish()
                table.splits_instances = False
            if id(obj) not in table.gaps:
                table.untangle(id(obj))
            if id(obj) not in table.gaps:
                record = table.nodes[id(obj)]
                self._sizes.append((record.where, len(record.data)))
        table.finish()
