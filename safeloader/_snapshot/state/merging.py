"""In a worker: updates an object in place, so that it equals a copy of the trainer's.

This is the only place that does so. It is for the objects that a copy cannot replace: a library's
variable, of which the library may keep aliases, and an object that cannot be pickled whole.
"""

from __future__ import annotations

import collections
import functools
import sys
from collections.abc import Container
from typing import Any

from safeloader._inspection.changes import Saved
from safeloader._inspection.graph import Edge, Node, reachable, walk
from safeloader._inspection.parts import (
    ABSENT,
    COLLECTIONS,
    DEFINITIONS,
    PLAIN,
    are_same,
    attributes_of,
    base_of,
    can_change,
    edges_of,
    is_mapping,
    is_same,
    items_of,
    set_attribute,
    set_items,
)
from safeloader._snapshot.handles import reducers as handles
from safeloader._snapshot.pickling.fingerprints import are_equal
from safeloader._snapshot.pickling.stand_ins import StandIn
from safeloader._snapshot.program.first_use import is_done_flag
from safeloader._snapshot.state.records import Shadow
from safeloader._snapshot.state.sections import Applied
from safeloader._snapshot.state.table import ITEMS

UNMATCHED: Any = object()  # the result where the trainer has a handle that the worker lacks
_ADDRESSES = range(1 << 44, 1 << 48)  # where 64-bit systems put memory
_LONG = 1000  # a longer container is filled with the copy's items, without a look at each


class Merge:
    """One update of an own object from a copy.

    Args:
        final: The ids of the objects in the copy that other nodes have made. They stay as they are.
        taken: The ids of the own objects that any merge has updated. None is updated twice.
        section: Puts the own objects back when it is undone.
        prunes: Whether to delete the entries and attributes that only the worker has.
    """

    def __init__(
        self, final: Container[int], taken: set[int], section: Applied, prunes: bool
    ) -> None:
        self.results: dict[int, Any] = {}  # by the id of a copy: the object that took its place
        self.withheld: set[str] = set()  # the attributes that could not be updated
        self._final, self._taken, self._section, self._prunes = final, taken, section, prunes
        self._incomplete: set[int] = set()  # the copy's shadows, and all that leads to them
        self._with_handles: set[int] = set()  # the same for the shadows of compiled objects
        self._equal: dict[tuple[int, int], Any] = {}
        self._pending: list[tuple[Any, Any]] = []

    def run(self, own: Any, copy: Any, in_place: bool) -> Any:
        """Return the object to use: `own`, which is now up to date, or `copy`, or `UNMATCHED`."""
        holders = collections.defaultdict(list)

        def edges(node: Node) -> list[Edge]:
            found = [] if id(node.obj) in self._final else [*edges_of(node.obj)]
            for _, _, child in found:
                holders[id(child)].append(id(node.obj))
            return found

        shadows = [x.obj for x in walk({"": copy}, edges) if type(x.obj) is Shadow]
        compiled = [x for x in shadows if x.attributes is None]
        self._incomplete = reachable(map(id, shadows), holders.__getitem__)
        self._with_handles = reachable(map(id, compiled), holders.__getitem__)
        result = self._merge(own, copy, in_place)
        for pair in self._pending:  # grows
            self._update(*pair)
        return result

    def _merge(self, own: Any, new: Any, in_place: bool = False) -> Any:
        if own is new or is_same(own, new):
            return own
        if type(new) is StandIn:
            return UNMATCHED if own is ABSENT else own
        if type(new) in PLAIN or id(new) in self._final or issubclass(type(new), DEFINITIONS):
            return new
        if id(new) not in self.results:
            self.results[id(new)] = self._choose(own, new, in_place)
        return self.results[id(new)]

    def _choose(self, own: Any, new: Any, in_place: bool) -> Any:
        cls, is_incomplete = type(own), id(new) in self._incomplete
        is_alike = cls.__name__ == (new.class_name if type(new) is Shadow else type(new).__name__)
        is_alike &= is_incomplete or cls is type(new)
        if not is_alike or own is ABSENT:
            return UNMATCHED if is_incomplete else new
        if type(new) is Shadow and not (new.attributes or new.items):
            return own
        if cls.__module__ in ("threading", "_thread") and cls.__name__ != "_local":
            return own  # a thread of the worker's may be waiting on it
        is_open = base_of(cls) is not None and can_change(own) and id(own) not in self._taken
        is_table = base_of(cls) is cls and (is_mapping(own) or cls in COLLECTIONS)
        if is_open and (in_place or is_incomplete or is_table):
            self._taken.add(id(own))
            self._pending.append((own, new))
            return own
        if is_incomplete:
            return own
        return own if not handles.reducer_for(cls) and are_equal(own, new, self._equal) else new

    def _update(self, own: Any, new: Any) -> None:
        """Give an own object the items and attributes of its copy, until that is undone."""
        saved = Saved(own)
        cls: Any = type(own)
        self._section.undos.append(functools.partial(self._restore, saved, cls, len(sys.modules)))
        is_shadow = type(new) is Shadow
        items = new.items if is_shadow else items_of(new)
        if len(items) < _LONG or id(new) in self._incomplete:
            items = self._entries(saved, items) if is_mapping(own) else self._members(saved, items)
        if not are_same(items, saved.items):
            set_items(own, items)
        attributes = new.attributes if is_shadow else attributes_of(new)
        values = {x: self._merge(saved.attributes.get(x, ABSENT), y) for x, y in attributes.items()}
        lacks_handle = any(value is UNMATCHED for value in values.values())
        for name, value in values.items():
            before = saved.attributes.get(name, ABSENT)
            if value is before:
                continue
            # Private attributes and done flags describe the trainer's handle, and not the worker's.
            is_tied = id(new) in self._with_handles and (
                (lacks_handle and name.startswith("_"))
                or (value is True and is_done_flag(cls, name))
            )
            if value is UNMATCHED or is_tied or _is_process_number(name, before, value):
                self.withheld.add(name)
            else:
                set_attribute(own, name, value)
        for name in saved.attributes.keys() - values.keys() if self._prunes else ():
            set_attribute(own, name, ABSENT)
        self._section.ledger.add(own)

    def _entries(self, saved: Saved, new: list[Any]) -> list[Any]:
        """The keys and values that a mapping is to have, alternating."""
        left, found = dict(zip(saved.items[::2], saved.items[1::2], strict=True)), []
        for key, value in zip(new[::2], new[1::2], strict=True):
            if id(key) not in self._incomplete:
                mine = left.pop(key, ABSENT)
                value = self._merge(mine, value)
                if value is UNMATCHED:
                    value = mine
                    self.withheld.add(ITEMS)
                found += [] if value is ABSENT else [key, value]
        # An entry that only the worker has may come from a plug-in that only it has imported.
        # A key that is an address or an instance differs between processes, and tells nothing.
        pruned = (str, bytes, tuple, *DEFINITIONS) if self._prunes else ()
        return found + [x for pair in left.items() if not isinstance(pair[0], pruned) for x in pair]

    def _members(self, saved: Saved, new: list[Any]) -> list[Any]:
        """The items that a list, a deque or a set is to have."""
        mine = [] if isinstance(saved.obj, set) else saved.items
        found = [self._merge(mine[at] if at < len(mine) else ABSENT, x) for at, x in enumerate(new)]
        if any(x is UNMATCHED for x in found):
            self.withheld.add(ITEMS)
            return saved.items
        return found

    def _restore(self, saved: Saved, cls: Any, module_count: int) -> None:
        """Undo an update. A new entry stays if an import has made it, since none would again."""
        own: Any = saved.obj
        self._taken.discard(id(own))
        if type(own) is not cls:  # it has loaded itself, as nltk's corpora do
            return
        added, new_modules = {}, [*sys.modules][module_count:]
        if is_mapping(own) and new_modules:
            added = {x: y for x, y in dict.items(own) if _comes_from(new_modules, x, y)}
        saved.restore()
        for key, value in added.items():
            own.setdefault(key, value)


def _comes_from(modules: list[str], *values: Any) -> bool:
    """Whether any of these classes, functions or instances is defined in one of the modules."""
    definitions = (x if issubclass(type(x), DEFINITIONS) else type(x) for x in values)
    return any(getattr(each, "__module__", None) in modules for each in definitions)


def _is_process_number(name: str, own: object, value: object) -> bool:
    """Whether an attribute is an address or a descriptor, which is right for one process only."""
    if not (type(own) is int and type(value) is int):
        return False
    is_descriptor = not {"fd", "fileno"}.isdisjoint(name.split("_"))
    return is_descriptor or (own in _ADDRESSES and value in _ADDRESSES)
