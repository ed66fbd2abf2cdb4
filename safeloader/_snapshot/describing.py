"""Describes the trainer's objects as a graph of nodes, one section at a time.

`Describer.part` follows an object to all that it holds. Whatever `parts.py` can take apart becomes
a node with its parts. Anything else is *set apart*: the section only marks its place, and
`state.py` decides in each epoch what to send for it.

The walk is bounded by weight. An object weighs about as many units as it holds objects, or half
kilobytes. Once a container weighs more than the limit, the nodes under it are taken back, and it is
set apart as large. So a global with a million records costs no more than a global with a thousand.
Classes, functions and modules are never large, though their attributes may be.

A library's object is described whole or not at all. A copy of a client with a stand-in for one of
its sockets would fail in ways that nobody could explain.
"""

from __future__ import annotations

import abc
import collections.abc
import contextlib
import copyreg
import datetime
import decimal
import enum
import itertools
import logging
import marshal
import pathlib
import pickle
import re
import sys
import types
import weakref
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch

from safeloader._inspection.graph import per_class, per_code
from safeloader._inspection.ownership import is_user_class
from safeloader._inspection.parts import (
    CACHE_MACHINERY,
    CACHED_FUNCTION,
    Ledger,
    attributes_of,
    base_of,
    cache_entries,
    can_change,
    file_of,
    globals_in,
    has_identity,
    is_mapping,
    items_of,
    seed_of,
    written_in_python,
)
from safeloader._snapshot import first_use
from safeloader._snapshot.handles import reducers as handles
from safeloader._snapshot.handles import spawning
from safeloader._snapshot.nodes import (
    ClassFacts,
    FunctionFacts,
    Kind,
    ModuleFacts,
    Node,
    Part,
    Piece,
)
from safeloader._snapshot.pickling import definitions, instances
from safeloader._snapshot.pickling.instances import NANS
from safeloader._snapshot.pieces import SMALL_BYTES, PiecePacker, TooLarge, is_costly
from safeloader._snapshot.program import adapters
from safeloader._snapshot.program.modules import ModuleIndex, ModuleInfo
from safeloader._transport import tokens
from safeloader._user_code import namespace_of

SMALL = 2000  # the weight up to which a value of the user's is always sent
_BYTES_FOR_A_UNIT = SMALL_BYTES // SMALL
_ATOMS_FOR_A_UNIT = 4
_WEIGHT_OF_A_LARGE = 100  # so that a list of many large objects is soon large itself
_DEEPEST = 40
_PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes})
_CONTAINERS = dict, list, set, tuple, frozenset, collections.deque
_CLASS_BODY = "__module__", "__doc__", "__slots__", "__orig_bases__", "_type_", "_length_"
_COLLATED = collections.abc.Mapping, collections.abc.Sequence  # default_collate asks about these
_CONSTANTS = (
    *(re.Pattern, pathlib.PurePath, logging.Logger, enum.Enum, range, type, type(...)),
    *(datetime.date, datetime.timedelta, decimal.Decimal, np.dtype, np.number, np.ufunc),
    *(torch.dtype, torch.device, types.GenericAlias, types.UnionType, types.BuiltinFunctionType),
    *(types.WrapperDescriptorType, types.MethodDescriptorType, types.CodeType),
)
_marshalled = per_code(marshal.dumps)
# The objects that have been found to be large, by id, so that later epochs need not weigh them.
_large: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class Verdict(enum.Enum):
    """What a first look at an object that is set apart has shown."""

    SMALL = enum.auto()
    LARGE = enum.auto()
    UNPICKLABLE = enum.auto()
    # Sent both as parts and as a pickle. The worker loads the pickle, unless its own object has
    # handles that will do.
    SPARE = enum.auto()


class Path(NamedTuple):
    """How an object was reached: it is the attribute or the item `key` of `owner`."""

    parent: Path | None
    owner: Any
    key: Any
    is_attribute: bool
    in_library: bool

    @property
    def is_root(self) -> bool:
        """Whether this is the name in a library for which a section is made."""
        return self.in_library and self.parent is None

    def upwards(self) -> Iterator[Path]:
        step: Path | None = self
        while step is not None:
            yield step
            step = step.parent


class Apart(NamedTuple):
    """An object that is not described by its parts. `state.py` decides what to send for it."""

    obj: Any
    path: Path
    verdict: Verdict


@dataclass
class Section:
    """The nodes for one of the user's modules, or for one name in a library, with their objects."""

    data: bytes = b""  # the pickled nodes
    objects: dict[int, Any] = field(default_factory=dict)  # by the keys of their nodes
    apart: list[Apart] = field(default_factory=list)
    modules: set[str] = field(default_factory=set)  # the user's modules that it refers to
    # The definitions that other modules' sections describe: their globals, their name, the object.
    elsewhere: list[tuple[dict[str, Any], str, object]] = field(default_factory=list)
    changeable: list[object] = field(default_factory=list)  # the objects that `watch` watches
    definitions: list[Any] = field(default_factory=list)  # classes and functions with a token
    _ledger: Ledger | None = None

    def watch(self) -> None:
        """Note what the objects hold now, so that `is_current` can tell if that changes."""
        self._ledger = Ledger(self.changeable)

    def is_current(self) -> bool:
        """Whether describing the same objects again would give the same nodes."""
        if self._ledger is None or not self._ledger.is_unchanged():
            return False
        return all(namespace.get(name) is value for namespace, name, value in self.elsewhere)


class _Treatment(enum.Enum):
    """How the instances of a class are described."""

    OWN = enum.auto()  # an instance of a built-in class or the user's, which is taken apart
    LIBRARYS = enum.auto()  # a library's instance, which is taken apart if all of it can be sent
    CONSTANT = enum.auto()  # it never changes, so its pickle is kept in its node
    PIECE = enum.auto()  # it is set apart, and pickled by itself in each epoch


@per_class
def _treatment(cls: type) -> _Treatment:
    """Choose how the instances of this class are described."""
    base, is_users = base_of(cls), is_user_class(cls)
    has_reducer = handles.reducer_for(cls) or adapters.reducer_for(cls)
    if (
        has_reducer
        or definitions.is_wrapt_wrapper(cls)
        or spawning.is_spawn_only(cls)
        or handles.is_process_bound(cls)
    ):
        return _Treatment.PIECE
    if base is cls or (base and is_users and cls not in copyreg.dispatch_table):
        is_ours = any(str(each.__module__).startswith("safeloader") for each in cls.__mro__)
        return _Treatment.PIECE if is_ours else _Treatment.OWN
    is_marker = cls.__module__ in ("typing", "typing_extensions") or cls.__name__ == "_FIELD_BASE"
    if is_marker or issubclass(cls, _CONSTANTS):
        return _Treatment.CONSTANT
    if base is None or cls in cloudpickle.Pickler.dispatch_table or instances.hook_owners(cls):
        return _Treatment.PIECE
    holds_users_values = base is not object or cls.__name__ == "Namespace"
    return _Treatment.OWN if holds_users_values else _Treatment.LIBRARYS


class _SetApart(Exception):
    """Ends the description of the innermost container, which is then set apart."""


class Describer:
    """Describes objects into one section.

    Args:
        home: The module that the section is for, if any. The top-level definitions of the user's
            other modules are only referred to.
        limit: The weight above which an object is large.
        held: The ids of the objects that the dataset's pickle holds.
    """

    def __init__(
        self,
        modules: ModuleIndex,
        packer: PiecePacker,
        home: ModuleInfo | None = None,
        limit: int = SMALL,
        held: Container[int] = (),
    ) -> None:
        self.section = Section()
        self._modules, self._packer, self._home = modules, packer, home
        self._limit, self._held = limit, held
        self._nodes: dict[int, Node | None] = {}  # None while its parts are being described
        self._process_objects = instances.process_object_names()
        self._registered = spawning.registered_reducers()
        self._descriptors = home is not None and _opens_descriptors(home)
        self._weight = self._depth = 0
        self._withheld: Verdict | None = None  # the worst verdict under the current object

    def finish(self) -> Section:
        """Pickle the nodes, and return the section."""
        nodes = {key: tuple(node) for key, node in self._nodes.items() if node}
        self.section.data = pickle.dumps(nodes, 5)
        return self.section

    def set_root(self, part: Part) -> None:
        """Record the part that this section describes, such as a module's globals.

        It is stored as the seed of a node with the key 0, which is where a worker starts.
        """
        self._nodes[0] = _node(Kind.GLOBALS, seed=[part])

    def part(self, value: Any, path: Path) -> Part:
        """Describe a value, and return the part that stands for it."""
        cls, key = type(value), id(value)
        if self._is_plain(value):
            is_number = cls is int and self._descriptors
            return self._number(value, path) if is_number else value
        if key not in self._nodes:
            if home := self._home_elsewhere(value):
                self.section.elsewhere.append((home.namespace, value.__name__, value))
                self.section.modules.add(home.name)
                return [key, home.name, value.__name__]
            self._nodes[key], self.section.objects[key] = None, value
            self._nodes[key] = self._describe(value, path)
        return [key]

    def _is_plain(self, value: Any) -> bool:
        """Whether a value is written as itself, with no node. A plain string adds to the weight."""
        cls = type(value)
        if cls is tuple:
            return len(value) < 64 and not self._descriptors and self._are_plain(value)
        if cls is str or cls is bytes:
            self._weight += len(value) // _BYTES_FOR_A_UNIT if len(value) < SMALL_BYTES else 0
            return len(value) < SMALL_BYTES
        return cls in _PLAIN and value is not NANS[0] and value is not NANS[1]

    def _are_plain(self, values: Any) -> bool:
        """Whether all these values are plain and small together. No Python code runs for each."""
        if not _PLAIN.issuperset(map(type, values)) or NANS[0] in values or NANS[1] in values:
            return False
        return sum(map(sys.getsizeof, values)) < SMALL_BYTES

    def _number(self, number: int, path: Path) -> Part:
        """Describe an integer in a module that may keep file descriptors as plain numbers.

        If a file is open under this number, the part also names that file. A worker whose own
        number leads to the same file then keeps its number. An integer that may have been assigned
        after the import is sent as it is.
        """
        name = next((str(step.key) for step in path.upwards() if step.is_attribute), "")
        file = file_of(number)
        lines = (
            first_use.lines_that_assign(name, self._home.file if self._home else None)
            if file
            else []
        )
        return number if not file or any(line.is_later for line in lines) else {number: file}

    def _home_elsewhere(self, value: Any) -> ModuleInfo | None:
        """The other module of the user's whose section describes this definition, if any."""
        if type(value) is not types.FunctionType and not issubclass(type(value), type):
            return None
        home = self._modules.of_definition(value)
        if home is None or home.library or home is self._home or not home.listed:
            return None
        return home if home.namespace.get(value.__name__) is value else None

    def _describe(self, obj: Any, path: Path) -> Node:
        """Make the node for an object that is not plain, and has not been met before."""
        cls = type(obj)
        if name := self._process_objects.get(id(obj)):
            return _node(Kind.NAMED, (instances.__name__, f"PROCESS.{name}"))
        if named := self._modules.library_name(obj):
            return _node(Kind.NAMED, named)
        if issubclass(cls, types.ModuleType):
            return self._module(obj, path)
        if cls is dict and (module := _module_of(obj)):
            return _node(Kind.GLOBALS, seed=[self.part(module, path)])
        if cls is types.FunctionType or (issubclass(cls, type) and _is_made_by_statement(obj)):
            # A definition adds nothing to the weight of whatever happens to hold it.
            outer = self._weight, self._withheld
            node = (
                self._function(obj, path) if cls is types.FunctionType else self._class(obj, path)
            )
            self._weight, self._withheld = outer
            return node
        treatment = _Treatment.OWN if cls is CACHED_FUNCTION else _treatment(cls)
        is_sentinel = cls is object or (treatment is _Treatment.LIBRARYS and not attributes_of(obj))
        if is_sentinel and not path.is_root and instances.reduce_sentinel(obj):
            treatment = _Treatment.CONSTANT  # a library compares it with `is`
        elif issubclass(cls, weakref.ref) and not _refers_to_a_definition(obj):
            treatment = _Treatment.PIECE  # which pickle refuses
        elif cls is types.BuiltinMethodType and _is_function(obj):
            treatment = _Treatment.CONSTANT
        if id(obj) in self._held and has_identity(obj) and treatment is not _Treatment.CONSTANT:
            if self._home is None or treatment is _Treatment.PIECE:
                return self._set_apart(obj, path, Verdict.SMALL)
        elif _large.get(id(obj)) is obj or is_costly(obj):
            return self._set_apart(obj, path, Verdict.LARGE)
        if treatment in (_Treatment.CONSTANT, _Treatment.PIECE) or cls in self._registered:
            return self._piece(obj, path, treatment)
        return self._bounded(obj, path, treatment)

    # ---- Objects that are set apart ----

    def _set_apart(self, obj: object, path: Path, verdict: Verdict) -> Node:
        """List an object for `state.py` to decide on, and return a node that marks its place."""
        self.section.apart.append(Apart(obj, path, verdict))
        if verdict is not Verdict.SMALL and self._withheld is not Verdict.UNPICKLABLE:
            self._withheld = verdict
        if verdict is Verdict.LARGE:
            self._weight += _WEIGHT_OF_A_LARGE
            with contextlib.suppress(TypeError):  # not every object has weak references
                _large[id(obj)] = obj
        return _node(Kind.APART, in_library=path.in_library)

    def _piece(self, obj: object, path: Path, treatment: _Treatment) -> Node:
        """Try to pickle an object that cannot be taken apart.

        A small constant gets a node that holds its pickle. Anything else is set apart, as small,
        large or unpicklable.
        """
        try:
            pickled = self._packer.small_piece(obj)
        except TooLarge:
            return self._set_apart(obj, path, Verdict.LARGE)
        except pickle.PicklingError:
            return self._set_apart(obj, path, Verdict.UNPICKLABLE)
        if treatment is _Treatment.CONSTANT and not pickled.arrays.spans:
            references = [self.part(each, path) for each in pickled.references]
            return _node(Kind.CONSTANT, Piece(pickled.data, references, pickled.modules))
        self._weight += 4 + pickled.size // _BYTES_FOR_A_UNIT
        if pickled.opens:  # a library's object is not to be rebuilt around another handle
            self._withheld = Verdict.UNPICKLABLE
        return self._set_apart(obj, path, Verdict.SMALL)

    # ---- Objects that are taken apart ----

    def _bounded(self, obj: Any, path: Path, treatment: _Treatment) -> Node:
        """Describe an object by its parts, or set it apart if `_instance` gives up on it.

        In that case, all that was added to the section for its parts is removed again.
        """
        section = self.section
        lists: list[Any] = [
            section.apart,
            section.changeable,
            section.definitions,
            section.elsewhere,
        ]
        marks = len(self._nodes), [*map(len, lists)]
        start, outer, depth = self._weight, self._withheld, self._depth
        self._withheld, self._depth = None, depth + 1
        try:
            node = self._instance(obj, path, treatment, start)
            self._withheld = self._withheld or outer
            return node
        except _SetApart:
            while len(self._nodes) > marks[0]:
                section.objects.pop(self._nodes.popitem()[0], None)
            for entries, length in zip(lists, marks[1], strict=True):
                del entries[length:]
            is_stuck = treatment is _Treatment.LIBRARYS and self._withheld is Verdict.UNPICKLABLE
            self._weight, self._withheld = start, outer
            return self._set_apart(obj, path, Verdict.UNPICKLABLE if is_stuck else Verdict.LARGE)
        finally:
            self._depth = depth

    def _instance(self, obj: Any, path: Path, treatment: _Treatment, start: int) -> Node:
        """Make the node for a container, an instance or a cached function, with all its parts.

        Raise `_SetApart` if the object is too heavy or too deeply nested, or if it is a library's
        and one of its parts may not be sent. `start` is the weight before this object.
        """
        cls: Any = type(obj)
        base: Any = base_of(cls)
        is_users = is_user_class(cls)
        # The user's own object may hold several heavy attributes, and still be small itself.
        most = start + self._limit * (10 if is_users and base is object else 1)
        size = obj.cache_info().currsize if cls is CACHED_FUNCTION else 0
        size = base.__len__(obj) if base and issubclass(base, _CONTAINERS) else size
        if self._depth > _DEEPEST or size > self._limit * _ATOMS_FOR_A_UNIT:
            raise _SetApart
        if base in (str, bytes) and base.__len__(obj) >= SMALL_BYTES:
            raise _SetApart
        in_library = path.in_library and not is_users
        self._weight += 1 + size // _ATOMS_FOR_A_UNIT

        def describe(values: list[Any], keys: Any, is_attribute: bool = False) -> list[Part]:
            if not self._descriptors and self._are_plain(values):
                return values
            parts = []
            for key, value in zip(keys, values, strict=False):
                parts.append(self.part(value, Path(path, obj, key, is_attribute, in_library)))
                if self._weight > most or (self._withheld and treatment is _Treatment.LIBRARYS):
                    raise _SetApart
            return parts

        if can_change(obj):
            self.section.changeable.append(obj)
        if cls is CACHED_FUNCTION:
            seed = describe([obj.__wrapped__], ["__wrapped__"], True)
            entries = describe([*itertools.chain(*cache_entries(obj))], itertools.count())
            added = {x: value for x, value in vars(obj).items() if x not in CACHE_MACHINERY}
            added = dict(zip(added, describe([*added.values()], added, True), strict=True))
            return Node(Kind.CACHE, obj.cache_parameters(), seed, entries, added, in_library)
        seed = [self.part(cls, path), *describe(seed_of(obj, base), itertools.count())]
        items = items_of(obj)
        # A mapping's keys and values alternate, and the path of each value has the key before it.
        keys = (
            (items[at & ~1] for at in range(len(items))) if is_mapping(obj) else itertools.count()
        )
        items = describe(items, keys)
        attributes = attributes_of(obj)
        parts = describe([*attributes.values()], attributes, True)
        attributes = dict(zip(attributes, parts, strict=True))
        # A class's own pickle hooks may know how to do without a handle.
        hooks = instances.hook_owners(cls) if is_users and not issubclass(cls, enum.Enum) else []
        has_pickle = any(self._withheld is Verdict.UNPICKLABLE or is_user_class(x) for x in hooks)
        if has_pickle:
            self.section.apart.append(Apart(obj, path, Verdict.SPARE))
        return Node(Kind.INSTANCE, has_pickle, seed, items, attributes, in_library)

    def _members(
        self, owner: Any, members: dict[str, Any], path: Path | None, in_library: bool
    ) -> dict[str, Part]:
        """Describe the attributes of a module, a class or a function."""
        self.section.changeable.append(owner)
        return {
            name: self.part(value, Path(path, owner, name, True, in_library))
            for name, value in members.items()
        }

    def _function(self, function: types.FunctionType, path: Path) -> Node:
        """Make the node for a function, with its code, globals, closure and attributes."""
        scope = self._modules.of_namespace(function.__globals__)
        in_library = scope.library or function.__code__.co_filename.startswith("<@")
        is_found = self._modules.is_imported(function)
        start = None if is_found else path
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        seed = [self._scope(scope, path)]
        seed += [self.part(x, Path(start, function, name, False, in_library)) for name, x in cells]
        attributes = self._members(function, attributes_of(function), start, in_library)
        annotations = None
        with contextlib.suppress(Exception):  # since Python 3.14, this evaluates them
            if not is_found and function.__annotations__:
                annotations = self.part(function.__annotations__, path)
        code, token = _marshalled(function.__code__), self._token(function, is_found)
        facts = FunctionFacts(code, annotations, token)
        return Node(Kind.FUNCTION, tuple(facts), seed, [], attributes, in_library)

    def _class(self, cls: type, path: Path) -> Node:
        """Make the node for a class, with its metaclass, bases, members and ABC registrations."""
        is_found, in_library = self._modules.is_imported(cls), not is_user_class(cls)
        start = None if is_found or "<" not in cls.__qualname__ else path
        seed = [self.part(each, path) for each in (type(cls), *cls.__bases__)]
        body = {name: self.part(vars(cls)[name], path) for name in _CLASS_BODY if name in vars(cls)}
        body["__qualname__"] = cls.__qualname__
        members = attributes_of(cls)
        if sys.version_info >= (3, 14) and not is_found and vars(cls).get("__annotate_func__"):
            with contextlib.suppress(Exception):  # they are evaluated now, and may name anything
                members["__annotations__"] = cls.__annotations__
        # What a library's metaclass keeps on the class for itself is the library's state.
        managed = type(cls) not in (type, abc.ABCMeta) and not is_user_class(type(cls))
        hidden = {name: x for name, x in members.items() if managed and name.startswith("_")}
        for name, value in hidden.items():
            self.part(value, Path(start, cls, name, True, True))
        attributes = self._members(cls, members, start, in_library)
        pairs = [self.part(each, path) for pair in _registrations(cls) for each in pair]
        facts = ClassFacts(cls.__name__, body, self._token(cls, is_found))
        return Node(Kind.CLASS, tuple(facts), seed, pairs, attributes, in_library)

    def _token(self, definition: Any, is_found: bool) -> int | None:
        """Issue a token for a definition, unless `is_found` says that workers find it by name."""
        if is_found:
            return None
        self.section.definitions.append(definition)
        return tokens.issue(definition)

    def _module(self, module: types.ModuleType, path: Path) -> Node:
        """Make the node for a module: its name, or its globals if `sys.modules` lacks it."""
        info = self._modules.of_namespace(namespace_of(module))
        if info.library:
            return _node(Kind.NAMED, (info.name, ""))
        if info.listed:
            self.section.modules.add(info.name)
            return _node(Kind.MODULE, info.name)
        return _node(Kind.MODULE, seed=[self.namespace(info, path)])

    def _scope(self, scope: ModuleInfo, path: Path) -> Part:
        """Describe a function's globals, as their module if they have one."""
        module = sys.modules.get(scope.name) if scope.listed or scope.library else None
        return self.namespace(scope, path) if module is None else self.part(module, path)

    def namespace(self, module: ModuleInfo, path: Path | None = None) -> Part:
        """Describe the globals of a module."""
        names = module.namespace
        key = -id(names)  # the dict's own key is for code that holds it as a value
        if key not in self._nodes:
            self._nodes[key], self.section.objects[key] = None, names
            wanted = "__file__", "__package__", "__path__"
            machinery = {x: names[x] for x in wanted if type(names.get(x)) in (str, list)}
            facts = ModuleFacts(module.name, module.listed, module.imported, machinery)
            outer = self._weight, self._withheld
            in_library = (
                not module.listed and "__file__" not in names and bool(path and path.in_library)
            )
            attributes = self._members(names, globals_in(names), None, in_library)
            self._weight, self._withheld = outer
            self._nodes[key] = Node(Kind.NAMESPACE, tuple(facts), [], [], attributes, in_library)
        return [key]


def _node(
    kind: Kind, info: Any = None, seed: Any = (), items: Any = (), in_library: bool = False
) -> Node:
    return Node(kind, info, seed, items, {}, in_library)


def _module_of(namespace: dict[Any, Any]) -> types.ModuleType | None:
    """The module whose globals this dict is, if any."""
    name = namespace.get("__name__")
    module = sys.modules.get(name) if type(name) is str else None
    return module if namespace_of(module) is namespace else None


def _is_function(builtin: Any) -> bool:
    """Whether a builtin is a module's function, as opposed to an object's method."""
    return (
        builtin.__self__ is None
        or issubclass(type(builtin.__self__), (type, types.ModuleType))
        or (type(builtin.__self__).__name__.startswith(("PyCapsule", "pybind11")))
    )


def _refers_to_a_definition(reference: Any) -> bool:
    """Whether this is a plain weak reference to a class or function, as decorators keep."""
    is_plain = type(reference) is weakref.ref and reference.__callback__ is None
    return is_plain and issubclass(type(reference()), (type, types.FunctionType))


def _is_made_by_statement(cls: type) -> bool:
    """Whether a class is written in Python, and `copyreg` has no reducer for its metaclass."""
    return written_in_python(cls) and type(cls) not in copyreg.dispatch_table


def _registrations(cls: type) -> list[tuple[type, type]]:
    """List the pairs `(parent, child)` from `parent.register(child)` that involve this class.

    The class may be the parent, or a child of `Mapping` or `Sequence`.
    """
    pairs: list[tuple[type, Any]] = [
        (kind, cls) for kind in _COLLATED if kind not in cls.__mro__ and issubclass(cls, kind)
    ]
    if isinstance(cls, abc.ABCMeta) and (dump := getattr(abc, "_get_dump", None)):
        pairs += [(cls, child) for reference in dump(cls)[0] if (child := reference())]
    return sorted(pairs, key=lambda pair: pair[1].__qualname__)


def _opens_descriptors(module: ModuleInfo) -> bool:
    """Whether a module's code may keep the descriptor of a file as a plain number."""
    return module.imported and not module.names().isdisjoint(("fileno", "O_RDONLY", "O_RDWR"))
