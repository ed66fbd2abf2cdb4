"""In the trainer: writes the user's modules into the table.

Modules, classes and functions become `Owner`s, and every other value a `Record`. A part that is too
large or cannot be pickled is cut out of its holder, and leaves a `Gap`. `choosing.py` may send it
after all, and `holes.py` turns what is left into `Hole`s.
"""

from __future__ import annotations

import collections
import contextlib
import copyreg
import enum
import functools
import itertools
import marshal
import math
import pickle
import sys
import types
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from safeloader._inspection.changes import Ledger
from safeloader._inspection.graph import Node, Step, per_code, reachable
from safeloader._inspection.ownership import is_users
from safeloader._inspection.parts import (
    attributes_of,
    base_of,
    globals_in,
    seed_of,
    written_in_python,
)
from safeloader._interrupts import raise_if_from_handler
from safeloader._snapshot.arrays.buffers import Arrays
from safeloader._snapshot.pickling import identities, instances
from safeloader._snapshot.pickling.definitions import is_pickled_by_name
from safeloader._snapshot.program.modules import ModuleIndex, ModuleInfo, find
from safeloader._snapshot.state.kinds import (
    built_by_metaclass,
    can_be_split,
    is_plain,
    is_sealed,
    kind_of_instances,
    registrations,
    root_label,
)
from safeloader._snapshot.state.records import (
    MANY_OBJECTS,
    SMALL,
    Contents,
    RecordPacker,
    Shadows,
    TooLarge,
    has_identity,
    out_of_band,
    paths_in,
    refused,
)
from safeloader._snapshot.state.table import (
    DEFINITIONS_OF,
    KEEP,
    PROCESS,
    VALUES_OF,
    Entry,
    Kind,
    Named,
    Owner,
    Record,
    Scope,
    at_of,
    spell,
)
from safeloader._transport import forks, tokens
from safeloader._user_code import namespace_of

_CLASS_BODY = "__module__", "__doc__", "__slots__", "__orig_bases__", "_type_", "_length_"
_NAMED_KINDS = Kind.CLASS, Kind.FUNCTION, Kind.CACHE  # these have a `__qualname__`
_TABLES = list, dict, collections.defaultdict, collections.OrderedDict
_LONGEST_PATH = 32  # steps. Each node spells out its path, so a long chain would take square time
_marshalled = per_code(marshal.dumps)
_versions = itertools.count(1)


@dataclass(eq=False)
class Gap:
    """A value that has not been pickled. Its `error` is a `TooLarge` unless it cannot be."""

    obj: Any
    path: Node | None
    error: Exception
    section: Section


@dataclass(eq=False)
class Section:
    """The nodes of one module's values or definitions, or of one variable of a library."""

    root: Any  # the module's globals, or what says how the variable was described
    ledger: Ledger | None  # None if it cannot be kept for a later epoch
    nodes: dict[int, Any] = field(default_factory=dict)
    objects: dict[int, Any] = field(default_factory=dict)  # this keeps their ids from being reused
    contents: dict[int, Contents] = field(default_factory=dict)  # of the records
    inside: dict[int, tuple[int, int]] = field(default_factory=dict)  # as in `State.inside`
    refers: dict[int, tuple[Any, Node | None]] = field(default_factory=dict)  # with their paths
    homes: list[tuple[str, object]] = field(default_factory=list)  # globals that must not change
    definitions: list[Any] = field(default_factory=list)  # the classes and functions with tokens
    values: Section | None = None  # for a module's globals: the section of its steady values
    frozen: tuple[int, bytes] | None = None  # its version and its pickle, once it is complete


# The sections of earlier epochs, by name. A forked child would have its parent's tokens in them.
earlier: dict[str, Section] = {}
forks.in_child(earlier.clear)
# The `_outline` of each list or dict that was too large last time, by its id. Weighing it is slow.
_large: dict[int, object] = {}


class Capture:
    """The table for one payload.

    Args:
        held: The objects in the dataset's pickle, by their ids.
        arrays: The dataset's arrays. The spans of the state's arrays follow theirs.
    """

    def __init__(self, modules: ModuleIndex, held: Mapping[int, Any], arrays: Arrays) -> None:
        self.modules = modules
        self.sections = {"": Section(None, None)}  # the nameless one has what no module holds
        self.nodes: dict[int, Any] = {}
        self.objects: dict[int, Any] = {}
        self.contents: dict[int, Contents] = {}
        self.inside: dict[int, tuple[int, int]] = {}
        self.gaps: dict[int, Gap] = {}
        self.reserved: set[int] = set()  # libraries' variables, which get their nodes later
        self.named: dict[int, Named] = {}  # libraries' objects that have no name of their own
        self.scopes: dict[str, int] = {}  # the key of each module's globals
        self.arrays, self.at_start = Arrays(arrays.copies_devices), list[object]()
        self.splits_instances = False  # whether each instance becomes an `Owner`
        self._held, self._first_span = held, len(arrays.spans)
        self._large: dict[int, object] = {}
        self._pending: dict[int, tuple[Any, Node | None, Section]] = {}
        self._queue: collections.deque[int] = collections.deque()
        self._places: dict[int, tuple[Node | None, Section]] = {}  # of this epoch's records
        self._process_objects = instances.process_object_names()
        self.packer = RecordPacker(modules, arrays.copies_devices, self._has_node)

    # ---- Sections ----

    def add_modules(self, modules: Iterable[ModuleInfo]) -> None:
        """Describe these modules, or take their sections from an earlier epoch."""
        modules = [x for x in modules if x.name not in self.scopes]
        for module in modules:
            self.scopes[module.name] = id(module.namespace)
            keeps, values = module is not self.modules.main, module.name + VALUES_OF
            for name in (module.name + DEFINITIONS_OF, values):
                if not self.reuse(name, module.namespace):
                    self.open(name, module.namespace, keeps)
            # Values are found through the globals, so new values need a new look at those too.
            if not (self.sections[values].frozen and self.reuse(module.name, module.namespace)):
                self.open(module.name, module.namespace, keeps)
            self.sections[module.name].values = self.sections[values]
        for module in modules:
            if not self.sections[module.name].frozen:
                self.entry(module.namespace, None, self.sections[module.name])
                self.finish()

    def reuse(self, name: str, root: object) -> bool:
        """Add the section of this name from an earlier epoch, if it is still true."""
        section = earlier.get(name)
        if not (section and section.ledger):
            return False
        is_alike = section.root is root or (type(root) is tuple and section.root == root)
        taken = self._held.keys(), self.inside.keys(), self.nodes.keys(), self.reserved
        is_free = all(keys.isdisjoint(section.inside.keys()) for keys in taken)
        is_free = is_free and self.nodes.keys().isdisjoint(section.nodes.keys())
        now_held = (section.objects[key] for key in section.contents.keys() & self._held.keys())
        is_free = is_free and not any(map(self._is_in_a_pickle, now_held))
        at_home = is_alike and all(section.root.get(name) is x for name, x in section.homes)
        if not (is_free and at_home and section.ledger.is_unchanged()):
            return False
        self.sections[name] = section
        self.nodes |= section.nodes
        self.objects |= section.objects
        self.contents |= section.contents
        self.inside |= section.inside
        return True

    def open(self, name: str, root: object, keeps: bool = True) -> Section:
        """Begin a new section."""
        self.sections[name] = Section(root, Ledger() if keeps else None)
        return self.sections[name]

    def add_orphans(self) -> set[int]:
        """Describe what a reused section refers to, if the section that had it has changed."""
        found = set()
        for section in [x for x in self.sections.values() if x.frozen]:
            for key in [*itertools.filterfalse(self.nodes.__contains__, section.refers)]:
                if key not in self.inside and key not in self.reserved:
                    self.entry(*section.refers[key], self.sections[""])
                    found.add(key)
        self.finish()
        return found

    def close(self) -> tuple[dict[str, tuple[int, bytes]], dict[int, Any], list[object]]:
        """Return `State.sections`, `State.inside`, and the dataset's objects that are shared."""
        referred = set[int]().union(*(x.refers for x in self.sections.values()))
        inside: dict[int, Any] = {key: self.inside[key] for key in referred & self.inside.keys()}
        shared = sorted(referred.difference(self.nodes, inside))
        inside |= {key: (None, position) for position, key in enumerate(shared)}
        # A kept section must not keep alive what the program deletes, such as a model.
        unsteady = (key for key, x in self.contents.items() if not x.is_steady)
        passing = {*shared, *self.gaps, *unsteady}
        for section in self.sections.values():
            if not section.frozen:
                is_kept = section.ledger and passing.isdisjoint(section.refers)
                section.frozen = next(_versions) if is_kept else 0, pickle.dumps(section.nodes, 5)
        del self.packer  # it refers to this table, which would keep the dataset until a collection
        _large.clear()
        _large.update(self._large)
        earlier.clear()
        earlier.update({name: x for name, x in self.sections.items() if x.frozen and x.frozen[0]})
        frozen = {name: x.frozen for name, x in self.sections.items() if x.frozen}
        return frozen, inside, [self._held[key] for key in shared]

    def all_objects(self) -> dict[int, object]:
        """The objects that have nodes or are inside records, by their ids."""
        return self.objects | {id(x): x for each in self.contents.values() for x in each.inner}

    # ---- Nodes ----

    def add(self, values: Iterable[object]) -> list[Entry]:
        """Describe values that no module need hold, and return their entries."""
        entries = [*map(self.entry, values)]
        self.finish()
        return entries

    def entry(self, value: Any, path: Node | None = None, section: Section | None = None) -> Entry:
        """The entry for a value. If it needs a node, `finish` will make that in this section."""
        if is_plain(value):
            return value
        key, section = id(value), section or self.sections[""]
        section.refers.setdefault(key, (value, path))
        if not (key in self.nodes or key in self._pending or key in self.reserved):
            self._pending[key] = value, path, section
            self._queue.append(key)
        return [key]

    def finish(self) -> None:
        """Make the nodes for all entries so far."""
        while self._queue:
            key = self._queue.popleft()
            obj, path, section = self._pending.pop(key)
            if key in self.nodes:
                continue
            if named := self._name_in_library(obj):
                self.put(obj, named, section)
            elif kind := self._kind_of(obj):
                self.add_owner(kind, obj, path, section)
            elif not self._is_in_a_pickle(obj):
                self.add_record(obj, path, section, SMALL)

    def put(self, obj: object, node: Any, section: Section) -> None:
        """Make this the node of an object."""
        self.nodes[id(obj)] = section.nodes[id(obj)] = node
        self.objects[id(obj)] = section.objects[id(obj)] = obj
        self.gaps.pop(id(obj), None)
        if type(node) is Gap:
            self.gaps[id(obj)], section.ledger = node, None

    def _has_node(self, obj: object) -> bool:
        """Whether a pickle is to refer to this object, and not hold a copy of it."""
        if kind := self._kind_of(obj):
            return not (kind in _NAMED_KINDS and is_pickled_by_name(obj, self.modules))
        key = id(obj)
        if key in self.nodes:
            return has_identity(type(obj)) or type(obj) is tuple or key in identities.compared
        return key in self.reserved or key in self.named or self._is_in_a_pickle(obj)

    def _is_in_a_pickle(self, obj: object) -> bool:
        key = id(obj)
        is_held = key in self._held and (has_identity(type(obj)) or key in identities.compared)
        return key in self.inside or (is_held and key not in self._process_objects)

    def _name_in_library(self, obj: Any) -> Named | None:
        if name := self._process_objects.get(id(obj)):
            return Named(PROCESS, name)
        if self._kind_of(obj) is Kind.SCOPE:
            module = self.modules.of_namespace(obj)
            return Named(module.name, "__dict__") if module.library else None
        if issubclass(type(obj), types.ModuleType):
            module = self.modules.of_namespace(namespace_of(obj))
            if module.library:
                return Named(*(self.modules.library_name(obj) or (module.name, "")))
        named = self.modules.library_name(obj)
        return Named(*named) if named else self.named.get(id(obj))

    def _kind_of(self, obj: Any) -> Kind | None:
        cls = type(obj)
        if cls is dict:
            return Kind.SCOPE if "__builtins__" in obj or "__spec__" in obj else None
        kind = kind_of_instances(cls)
        if kind is Kind.CLASS and (not written_in_python(obj) or cls in copyreg.dispatch_table):
            return None
        return kind or (Kind.INSTANCE if self.splits_instances and can_be_split(cls) else None)

    # ---- Owners ----

    def add_owner(self, kind: Kind, obj: Any, path: Node | None, section: Section) -> None:
        """Describe a module, class, function, cell or instance by its shell and its names."""
        if kind is Kind.SCOPE:
            home = self.modules.of_namespace(obj)
            home_name = home.name if home.listed else None
        else:
            path, home_name = self._home(kind, obj, section) or (path, None)
        if home_name and (own := self.sections.get(home_name)) and not own.frozen:
            section = own
            if path and path.parent and path.parent.obj is own.root:
                own.homes.append((path.key, obj))
        if section.ledger:
            section.ledger.add(obj)
        is_split = kind is Kind.INSTANCE and not isinstance(obj, enum.Enum)
        goes_on = is_split and path and path.depth < _LONGEST_PATH
        root = path if goes_on and path else Node.root(root_label(kind, obj, path), obj)

        def entry(value: object, *steps: Any) -> Entry:
            if is_plain(value):
                return value
            node = root
            for name in steps:
                node = Node(value, node, Step.ATTRIBUTE if type(name) is str else Step.ITEM, name)
            return self.entry(value, node if steps else None, section)

        names = globals_in(obj) if kind is Kind.SCOPE else attributes_of(obj)
        shell: tuple[Any, ...] = ()
        is_definition = kind in (Kind.CLASS, Kind.FUNCTION)
        is_found = is_definition and self.modules.is_imported(obj)
        if kind is Kind.SCOPE:
            machinery = {x: obj.get(x) for x in ("__file__", "__package__", "__path__")}
            machinery = {name: x for name, x in machinery.items() if type(x) in (str, list)}
            shell = Scope(home.name, home.listed, home.imported, machinery)
        elif kind is Kind.MODULE:
            shell, names = (entry(namespace_of(obj), "__dict__"),), {}
        elif kind is Kind.CLASS:
            body = {name: entry(vars(obj)[name]) for name in _CLASS_BODY if name in vars(obj)}
            is_inherited = type(obj) is type(obj.__bases__[0])  # ctypes' metaclasses have no names
            bases = [None if is_inherited else entry(type(obj), "__class__")]
            bases += map(entry, obj.__bases__)
            registered = [(entry(parent), entry(child)) for parent, child in registrations(obj)]
            shell = obj.__qualname__, bases, body, registered
            if sys.version_info >= (3, 14) and not is_found and vars(obj).get("__annotate_func__"):
                with contextlib.suppress(Exception):  # they are evaluated, and may name anything
                    names["__annotations__"] = obj.__annotations__
        elif kind is Kind.FUNCTION:
            cells = [entry(x, "__closure__", at) for at, x in enumerate(obj.__closure__ or ())]
            shell = _marshalled(obj.__code__), entry(obj.__globals__, "__globals__"), cells
            with contextlib.suppress(Exception):  # since Python 3.14, this evaluates them
                if not self.modules.finds(obj, wrapped=True) and obj.__annotations__:
                    names["__annotations__"] = obj.__annotations__
        elif kind is Kind.CACHE:
            shell = entry(obj.__wrapped__, "__wrapped__"), obj.cache_parameters()
        elif kind is Kind.INSTANCE:
            shell = entry(type(obj)), [*map(entry, seed_of(obj, base_of(type(obj)) or object))]
        token = None
        if is_definition and not is_found:
            token = tokens.issue(obj)
            section.definitions.append(obj)
        is_imported_class = kind is Kind.CLASS and self.modules.finds(obj)
        kept = built_by_metaclass(obj, names) if is_imported_class else ()
        entries = {name: KEEP if name in kept else entry(x, name) for name, x in names.items()}
        at = None if is_split else at_of(path)
        self.put(obj, Owner(kind, at, shell, entries, token), section)

    def _home(self, kind: Kind, obj: Any, section: Section) -> tuple[Node, str | None] | None:
        """The place at which a definition's own name leads to it, and the name of its section."""
        if kind is Kind.INSTANCE and isinstance(obj, enum.Enum):
            members = Node(None, Node.root("", type(obj)), Step.ATTRIBUTE, "_member_map_")
            return Node(obj, members, Step.ITEM, obj._name_), None
        if not (kind in _NAMED_KINDS and self.modules.holds(obj, wrapped=False)):
            return None
        module = self.modules.of_definition(obj)
        assert module is not None
        outer, _, name = obj.__qualname__.rpartition(".")
        first, _, rest = outer.partition(".")
        holder = find(module.namespace[first], rest) if outer else module.namespace
        self.entry(holder, None, section)
        return Node(obj, Node.root("", holder), Step.ATTRIBUTE, name), module.name + DEFINITIONS_OF

    # ---- Records ----

    def add_record(self, obj: Any, path: Node | None, section: Section, limit: float) -> None:
        """Pickle a value, with a gap for each part that will not go. Failing that, it is a gap."""
        try:
            if limit == SMALL and type(obj) in _TABLES and _large.get(id(obj)) == _outline(obj):
                raise TooLarge
            record = self.pickle(obj, path, section, limit)
        except Exception as error:
            raise_if_from_handler(error)
            if type(error) is TooLarge and type(obj) in _TABLES:
                self._large[id(obj)] = _outline(obj)
            self.put(obj, Gap(obj, path, error.with_traceback(None), section), section)
        else:
            if section.values and id(obj) in section.values.contents:  # see `_section_for`
                section = section.values
            self.put(obj, record, section)
            self._places[id(obj)] = path, section

    def untangle(self, key: int) -> None:
        """Pickle anew any records that lead from this one back to it.

        A worker can only load a record after those that it refers to. A circle comes about when a
        gap is filled, as by a model whose hook refers to the model's owner. Without their nodes,
        the members go inside the first pickle that meets them.
        """
        holders: dict[int, set[int]] = collections.defaultdict(set)

        def parts(holder: int) -> set[int]:
            found = {self.inside.get(x, (x,))[0] for x in self.contents[holder].referred}
            for part in (found := found & self._places.keys()):
                holders[part].add(holder)
            return found

        reachable([key], parts)
        if not holders[key]:
            return
        circle = [key, *reachable([key], holders.__getitem__) - {key}]
        members = [(self.objects[x], *self._places.pop(x)) for x in circle]
        for obj, _, section in members:
            section.ledger = None
            for table in (self, section):
                for part in table.contents.pop(id(obj)).inner:
                    table.inside.pop(id(part), None)
                del table.nodes[id(obj)], table.objects[id(obj)]
        for obj, path, section in members:
            if id(obj) not in self.inside:
                self.add_record(obj, path, section, math.inf)

    def pickle(
        self,
        obj: Any,
        path: Node | None,
        section: Section,
        limit: float,
        shadows: Shadows = Shadows.NONE,
    ) -> Record:
        """Make the record of a value, or raise. `RecordPacker.pickle` explains the arguments."""
        self.packer.substitutes = identities.substitutes
        data, arrays, contents = self.packer.pickle(obj, limit, ledger := Ledger(), shadows)
        self._cut(obj, path, section, contents)
        is_machinery = path and str(path.key).startswith("__") and "defaults" not in str(path.key)
        ordered = identities.ordered_sets([obj]) if contents.has_sets and not shadows else {}
        if contents.culprits or (ordered and not is_machinery):
            self.packer.substitutes = identities.substitutes | ordered
            data, arrays, contents = self.packer.pickle(obj, limit, ledger := Ledger(), shadows)
            for _, error in contents.culprits:
                raise error
        contents.is_steady &= not arrays.spans
        if limit == SMALL and not shadows:
            section = self._section_for(obj, path, section, contents)
        # A worker finds its own version of a lambda or a gap only through the holder.
        wanted = [
            x
            for key, x in contents.referred.items()
            if key in self.gaps or ((limit <= SMALL or shadows) and self._is_new_owner(x))
        ]
        contents.paths = paths_in(obj, path, wanted, contents)
        for key, value in contents.referred.items():
            self.entry(value, contents.paths.get(key), section)
        inside = {id(x): (id(obj), at) for at, x in enumerate(contents.inner) if x is not obj}
        self.inside |= inside
        section.inside |= inside
        self.contents[id(obj)] = section.contents[id(obj)] = contents
        if not contents.is_steady:
            section.ledger = None
        elif section.ledger:
            section.ledger.extend(ledger)
        first_span = self._first_span + len(self.arrays.spans)
        self.arrays.extend(arrays)
        self.at_start += self.packer.at_start
        buffers = out_of_band(arrays)
        return Record(at_of(path), spell(path), data, first_span, buffers, self.packer.opens)

    def _section_for(
        self, obj: object, path: Node | None, section: Section, contents: Contents
    ) -> Section:
        """Choose a small record's section.

        A global goes with its module's values if it is *steady*: a `Ledger` would see any change.
        """
        values = section.values
        if not (values and path and path.parent and path.parent.obj is values.root):
            return section
        parts = [self.contents[x] for x in contents.referred if x in self.contents]
        is_steady = all(x.is_steady for x in (contents, *parts))
        if values.frozen or not (is_steady and self.gaps.keys().isdisjoint(contents.referred)):
            return section
        values.homes.append((path.key, obj))
        return values

    def _is_new_owner(self, obj: object) -> bool:
        is_new = id(obj) not in self.nodes and id(obj) not in self._pending
        return is_new and self._kind_of(obj) is not None and not self.modules.holds(obj, False)

    def _cut(self, obj: Any, path: Node | None, section: Section, contents: Contents) -> None:
        """Make a gap of each culprit in a value. Raise the error of one that is the whole value.

        Inside a library's object, that whole object becomes the gap, since a copy of it would not
        work with the worker's own handle.
        """
        culprits = [x for x, _ in contents.culprits]
        paths = paths_in(obj, path or Node.root("a value", obj), culprits, contents)
        for culprit, error in contents.culprits:
            if (node := paths.get(id(culprit))) is None:
                raise error
            for holder in node.upwards():
                if holder is not node and is_users(holder.obj):
                    break
                node = holder if is_sealed(type(holder.obj)) else node
                if holder.obj is obj:
                    break
            is_slow = len(contents.inner) > MANY_OBJECTS and node.obj is not culprit
            if is_slow and type(error) is not TooLarge:
                with contextlib.suppress(TypeError):  # not every object has weak references
                    forget = functools.partial(refused.pop, id(node.obj))
                    refused[id(node.obj)] = weakref.ref(node.obj, forget), error
            if node.obj is obj:
                raise error
            if id(node.obj) not in self.nodes or type(error) is TooLarge:
                place = self._pending.get(id(node.obj), (None, None))[1] or (path and node)
                self.put(node.obj, Gap(node.obj, place, error, section), section)


def _outline(table: Any) -> object:
    """The length of a list or dict and the id of its first value, which a refill changes."""
    return len(table), id(next(iter(table if type(table) is list else table.values()), None))
