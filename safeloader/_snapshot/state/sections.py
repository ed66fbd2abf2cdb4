"""In a worker: holds the table's sections from epoch to epoch, and finds the nodes in them.

A section stays applied while the trainer sends the same version of it, and worker code changes
nothing in it. Otherwise it is undone, together with each section that holds any of its copies.
"""

from __future__ import annotations

import abc
import collections
import pickle
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from safeloader._inspection.changes import Ledger
from safeloader._inspection.parts import ABSENT, SHELL_FIELDS, follow
from safeloader._snapshot.pickling.fingerprints import Compare
from safeloader._snapshot.pickling.stand_ins import Refusal
from safeloader._snapshot.state.table import (
    DEFINITIONS_OF,
    At,
    Entry,
    Kind,
    Named,
    Owner,
    Record,
    State,
)
from safeloader._transport import tokens
from safeloader._user_code import namespace_of

_NO_COPY = "its holder could not be copied. Fix: keep the part on the dataset."
# Unpickles a record, given how to get a node's object and whether it may import a module.
LoadRecord = Callable[[Record, Callable[[int], Any], bool], tuple[Any, Any]]


class Later(Exception):
    """Making a value now would import a module or open a file, or it needs an unfinished pickle."""


@dataclass(eq=False)
class Applied:
    """What the worker has done for one section of the table."""

    version: int  # 0 if it is to be undone when the epoch ends
    nodes: dict[int, Any]
    ledger: Ledger = field(default_factory=Ledger)
    undos: list[Callable[[], object]] = field(default_factory=list)
    uses: set[Applied] = field(default_factory=set)  # the sections whose copies it holds
    tokens: list[tuple[Any, int]] = field(default_factory=list)


class Sections(abc.ABC):
    """The nodes that a worker has been sent, and the objects that it has made for them."""

    def __init__(self) -> None:
        self.made: dict[int, Any] = {}
        self._sections: dict[str, Applied] = {}
        self._section_of: dict[int, Applied] = {}
        self._before: dict[int, dict[str, Any]] = {}  # each own owner's names, after the import
        self._inner: dict[int, Any] = {}  # the objects inside each record, or None while it loads
        self._unfilled: collections.deque[Callable[[], object]] = collections.deque()
        self._postponed: list[Callable[[], object]] = []
        self._held: list[Any] | None = None  # the dataset's objects that nodes refer to
        self._depth = 0
        self._lock = threading.RLock()

    @abc.abstractmethod
    def _make(self, key: int, node: Any, force: bool) -> Any:
        """Make the object for a node."""

    def begin(self, state: State, load: LoadRecord, compare: Compare | None) -> None:
        """Take a new table, and undo the sections that it replaces."""
        self.state, self._load_record, self._compare = state, load, compare
        versions = {name: version for name, (version, _) in state.sections.items()}
        self.drop({x for name, x in self._sections.items() if x.version != versions.get(name)})
        for name, (version, data) in state.sections.items():
            if name not in self._sections:
                section = self._sections[name] = Applied(version, pickle.loads(data))
                self._section_of |= dict.fromkeys(section.nodes, section)
            for definition, token in self._sections[name].tokens:
                tokens.adopt(definition, token)
        for name in state.modules:  # a worker gets to a module's definitions through its globals
            self._sections[name].uses.add(self._sections[name + DEFINITIONS_OF])

    def end(self) -> None:
        """Undo the sections that served one epoch, or in which worker code has changed anything."""
        is_whole, sections = self._held is not None, self._sections.values()
        self.drop({x for x in sections if not (is_whole and x.version and x.ledger.is_unchanged())})
        self._postponed, self._unfilled, self._held = [], collections.deque(), None
        vars(self).pop("_load_record", None)  # it holds the payload's memory

    def drop(self, dropped: set[Applied] | None = None) -> None:
        """Undo these sections, or else all, together with any that holds their copies."""
        dropped = {*self._sections.values()} if dropped is None else dropped
        while more := {x for x in self._sections.values() if x.uses & dropped} - dropped:
            dropped |= more
        for name in [name for name, x in self._sections.items() if x in dropped]:
            section = self._sections.pop(name)
            while section.undos:
                section.undos.pop()()
            for key in section.nodes:
                for table in (self._section_of, self.made, self._before, self._inner):
                    table.pop(key, None)

    def postpone(self, step: Callable[[], object]) -> None:
        """Have a step that raised `Later` tried again, unless the dataset is loaded already."""
        if self._held is None:
            self._postponed.append(step)

    def _retry(self) -> None:
        postponed, self._postponed = self._postponed, []
        for step in postponed:
            step()

    def get(self, entry: Entry, force: bool = True, user: Applied | None = None) -> Any:
        """The worker's object for an entry, which the section `user` is going to hold.

        Unless `force` is set, this may raise `Later`.
        """
        if type(entry) is not list:
            return entry
        (key,) = entry
        force = force or key in self.state.read
        if key not in self._section_of:
            return self._inside(key, force, user)
        node = self._node(key)
        if key not in self.made:
            with self._lock:
                self._depth += 1
                try:
                    if key not in self.made:  # another thread may have made it
                        self.made.setdefault(key, self._make(key, node, force))
                    while self._depth == 1 and self._unfilled:
                        self._unfilled.popleft()()
                finally:
                    self._depth -= 1
        if user and key not in self._before and type(node) is not Named:
            user.uses.add(self._section_of[key])
        return self.made[key]

    def _node(self, key: int) -> Any:
        return self._section_of[key].nodes[key]

    def _inside(self, key: int, force: bool, user: Applied | None) -> Any:
        """Get an object that is part of a record's value, or of the dataset."""
        record, position = self.state.inside[key]
        if record is None:
            if user:
                user.version = 0
            if self._held is None:
                raise Later
            return self._held[position]
        self.get([record], force, user)
        if record in self._inner:
            return self._inner[record][position]
        return Refusal(f"A part of {self._node(record).where}", _NO_COPY)

    def own(self, at: At | None) -> Any:
        """What the worker's imports have left at a place, or `ABSENT`."""
        if not at or at[0] not in self._section_of:
            return ABSENT
        start, *steps = at
        node, name = self._node(start), steps[0][1] if steps else ""
        if steps and start in self._before and name not in SHELL_FIELDS:
            return follow(self._before[start].get(name, ABSENT), steps[1:])
        is_scope = type(node) is Owner and node.kind is Kind.SCOPE
        if type(node) is Named:
            holder = self.get([start])
        elif is_scope and node.shell.is_listed:
            holder = namespace_of(sys.modules.get(node.shell.name))
        else:
            holder = self.own(node.at)
        if steps and type(holder) is dict and (is_scope or type(node) is Named):
            return follow(holder.get(name, ABSENT), steps[1:])
        return follow(holder, steps)
