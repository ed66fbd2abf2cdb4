"""Pickles one value of the trainer's state, within a budget, and finds what keeps it from that."""

from __future__ import annotations

import contextvars
import enum
import io
import logging
import math
import pickle
import re
import threading
import types
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from safeloader._inspection.changes import Ledger
from safeloader._inspection.graph import (
    CONTAINERS,
    Edge,
    Node,
    Reduction,
    class_attribute,
    per_class,
    walk,
)
from safeloader._inspection.ownership import is_user_class, is_users
from safeloader._inspection.parts import (
    DEFINITIONS,
    PLAIN,
    attributes_of,
    base_of,
    can_change,
    edges_of,
    items_of,
)
from safeloader._interrupts import raise_if_from_handler
from safeloader._snapshot.arrays.buffers import Arrays
from safeloader._snapshot.handles import reducers as handles
from safeloader._snapshot.pickling import instances
from safeloader._snapshot.pickling.identities import IMMUTABLE
from safeloader._snapshot.pickling.packer import Packer
from safeloader._snapshot.pickling.training import training_kind
from safeloader._snapshot.program import adapters
from safeloader._snapshot.program.advice import CORE_PACKAGES
from safeloader._snapshot.program.modules import ModuleIndex

SMALL = 1 << 20  # bytes. A value up to this size is always sent
MODERATE = 16 << 20  # bytes. The limit for a value that worker code may or may not read
_BYTES_FOR_AN_OBJECT = 64
MANY_OBJECTS = 5000  # a client such as boto3's has twenty times as many, nearly all private
_CONSTANTS = (
    *(*IMMUTABLE, re.Pattern, logging.Logger, enum.Enum, type(...), np.dtype, np.ufunc),
    *(torch.dtype, torch.device, types.GenericAlias, types.UnionType, types.CodeType),
    *(types.WrapperDescriptorType, types.MethodDescriptorType, *DEFINITIONS),
)
_BY_PARTS = contextvars.ContextVar, threading.local, types.MappingProxyType
# Large objects of libraries that have failed, with their errors. Finding that out again is slow.
refused: dict[int, tuple[weakref.ref[Any], Exception]] = {}


class TooLarge(Exception):
    """The value is over the limit, or is of a kind that is sent only if workers read it."""


@dataclass(eq=False)
class Shadow:
    """Stands, in a hole's parts, for an object that must not be copied.

    It has the object's items and attributes, unless the object is compiled or tied to its process.
    """

    class_name: str
    items: list[Any] | None = None
    attributes: dict[str, Any] | None = None


class Shadows(enum.IntEnum):
    """Which objects a pickle replaces by shadows."""

    NONE = 0
    HANDLES = 1  # those that would otherwise be culprits
    HANDLES_AND_CODE = 2  # and the classes and functions that a library has made at run time
    ALL_PRIVATE = 3  # and the private attributes of a library's object, unless they are plain


@dataclass
class Contents:
    """What pickling a value has met."""

    inner: list[object] = field(default_factory=list)  # the objects whose identity matters
    referred: dict[int, object] = field(default_factory=dict)  # the objects that have nodes
    paths: dict[int, Node] = field(default_factory=dict)  # to some of those objects
    # The parts that were too large or failed, with their errors. With any, the pickle is useless.
    culprits: list[tuple[object, Exception]] = field(default_factory=list)
    classes: set[type] = field(default_factory=set)  # of the instances
    from_libraries: list[object] = field(default_factory=list)  # classes and functions, by name
    is_steady: bool = True  # whether a `Ledger` can show that the value has not changed
    uses_librarys_hook: bool = False  # then the copy may lack something that the original has
    size: float = 0  # in bytes, with its arrays
    has_sets: bool = False
    has_shadows: bool = False


class RecordPacker(Packer):
    """Pickles any number of values, one at a time.

    Args:
        has_node: Tells whether an object is to be referred to by its id, and not copied.
    """

    sends_captured = False  # a function's node has its captured variables

    def __init__(
        self, modules: ModuleIndex, copy_devices: bool, has_node: Callable[[object], bool]
    ) -> None:
        super().__init__(_Limited(), modules, copy_devices=copy_devices)
        self.arrays.by_storage = True
        self._has_node = has_node

    def pickle(
        self, obj: object, limit: float, ledger: Ledger, shadows: Shadows
    ) -> tuple[bytes, Arrays, Contents]:
        """Pickle a value of at most `limit` bytes, or raise.

        Each object is added to the ledger before it is read, so that a write by another thread
        cannot go unseen.
        """
        self._ledger, self._shadows, self._limit, self._root = ledger, shadows, limit, obj
        self._copies_tables = False
        try:
            return self._pickle()
        except RuntimeError as error:
            if "during iteration" not in str(error):
                raise
        self._copies_tables = True  # another thread is adding to a dict or a set
        return self._pickle()

    def _pickle(self) -> tuple[bytes, Arrays, Contents]:
        self.file.seek(0)
        self.file.truncate()
        self.file.room, self._contents = self._limit, Contents()
        self._met: dict[int, object] = {}
        self._inner: dict[int, object] = {}
        self._copies: dict[int, object] = {}
        self.library_definitions = self._contents.from_libraries
        self.at_start, self.opens = [], False
        self.handles.met_held_lock = self._limit < math.inf  # wait only for what workers read
        try:
            self.dump(self._root)
            in_arrays = sum(size for _, size in self.arrays.spans)
            if self.arrays.lost_sharing and self._limit < math.inf:
                raise TooLarge  # so that a copy is made only for code that reads it
            self._contents.size = self.file.tell() + in_arrays
            if in_arrays > self.file.room:
                raise TooLarge
            self.file.room, self._contents.inner = math.inf, [*self._inner.values()]
            self.dump(tuple(self._contents.inner))
        finally:
            self._met, self._inner, arrays = {}, {}, self.arrays.take()
            self.memo: Any = {}  # `clear_memo` would take as long as the largest value did
        return self.file.getvalue(), arrays, self._contents

    def persistent_id(self, obj: Any) -> Any:
        """Count an object against the budget. Return its key if it has a node of its own."""
        cls, key = type(obj), id(obj)
        self.file.room -= _BYTES_FOR_AN_OBJECT
        if cls in PLAIN:
            return self.substitutes.get(key)
        if key not in self._met:
            if self._is_shadowed_code(obj):
                return Shadow(cls.__name__, [], {})
            if obj is not self._root and self._has_node(obj):
                self._contents.referred[key] = obj
                return key
            is_many = self._shadows is Shadows.HANDLES_AND_CODE and len(self._met) > MANY_OBJECTS
            if self.file.room < 0 or is_many:
                raise TooLarge
            if cls in CONTAINERS and len(obj) * _BYTES_FOR_AN_OBJECT > self._limit:
                if obj is self._root or self._shadows:
                    raise TooLarge
                self._contents.culprits.append((obj, TooLarge()))
                return 0
            if cls is not tuple:
                self._meet(obj)
        return self.substitutes.get(key) or self._copies.get(key)

    def _is_shadowed_code(self, obj: object) -> bool:
        is_code = type(obj) is types.FunctionType or issubclass(type(obj), type)
        if not (self._shadows >= Shadows.HANDLES_AND_CODE and is_code) or is_users(obj):
            return False
        return self._has_node(obj) and not self.modules.library_name(obj)

    def _meet(self, obj: Any) -> None:
        cls, key = type(obj), id(obj)
        self._met[key] = obj
        if has_identity(cls):
            self._inner[key] = obj
            if _is_transparent(cls):
                self._ledger.add(obj)
        if cls is set or cls is frozenset:
            self._contents.has_sets |= len(obj) > 1
        if self._copies_tables and cls in (dict, set):
            self._copies[key] = obj.copy()

    def reducer_override(self, obj: Any) -> Any:
        """Reduce an object as `Packer` would, but note a failure and go on."""
        cls, contents = type(obj), self._contents
        if cls is Shadow or issubclass(cls, DEFINITIONS):
            return super().reducer_override(obj)
        is_limited, count = self._limit < math.inf, len(self.at_start)
        try:
            if id(obj) in refused and not self._shadows:
                raise refused[id(obj)][1]
            is_shadow = self._shadows and (_has_finalizer(cls) or self._is_shadowed_code(cls))
            if is_shadow or (is_limited and _is_costly(obj)):
                raise TooLarge
            reduction = self._reduce(obj)
            if is_limited and len(self.at_start) > count:  # it would take new workers
                del self.at_start[count:]
                raise TooLarge
        except RecursionError:
            raise
        except Exception as error:
            raise_if_from_handler(error)
            return self._leave_out(obj, error.with_traceback(None))
        if instances.is_looked_up(reduction):
            self._inner.pop(id(obj), None)
        else:
            contents.classes.add(cls)
            contents.is_steady &= _is_transparent(cls)
            contents.uses_librarys_hook |= _has_librarys_hook(cls)
        return reduction

    def _reduce(self, obj: Any) -> Any:
        cls = type(obj)
        if cls in weakref.ProxyTypes:  # it would pickle as a second copy of its object
            raise pickle.PicklingError("a weak proxy cannot be pickled")
        if cls is weakref.ref and obj.__callback__ is None and obj() is not None:
            is_lasting = issubclass(type(obj()), DEFINITIONS)
            self._contents.is_steady &= is_lasting
            if is_lasting or not self._shadows:
                return instances.reduce_by_parts(obj)
        # Among shadows, an object's own code must not run, unless it has hooks for that.
        is_inert = self._shadows and (cls is types.MethodType or _is_plain_instance(obj))
        if is_inert and self._shadows is Shadows.ALL_PRIVATE and cls is not types.MethodType:
            return self._shadow_of(obj)
        if is_inert or base_of(cls) in _BY_PARTS:
            return instances.reduce_by_parts(obj)
        try:
            if (reduction := super().reducer_override(obj)) is not NotImplemented:
                return reduction
            reduce = self.dispatch_table.get(cls)
            return reduce(obj) if reduce else obj.__reduce_ex__(5)
        except Exception:
            # A forked worker never calls the hook of the user's that has just refused.
            owners = instances.hook_owners(cls)
            if base_of(cls) and owners and all(map(is_user_class, owners)):
                return instances.reduce_by_parts(obj)
            raise

    def restored_attributes(self, obj: object, dropped: dict[str, Any]) -> dict[str, Any]:
        return dropped  # any that cannot be sent becomes a hole

    def _leave_out(self, obj: Any, error: Exception) -> Reduction:
        cls = type(obj)
        if not self._shadows:
            self._contents.culprits.append((obj, error))
            return int, ()
        self._contents.has_shadows = True
        is_costly = self._limit < math.inf and _is_costly(obj)
        is_large = type(error) is TooLarge and is_costly and not _has_finalizer(cls)
        if is_large and self._shadows is not Shadows.HANDLES:
            raise error
        if base_of(cls) is None or not can_change(obj) or handles.is_process_bound(cls) or is_large:
            self._inner.pop(id(obj), None)
            return Shadow, (cls.__name__,)
        self._ledger.add(obj)
        return self._shadow_of(obj)

    def _shadow_of(self, obj: object) -> Reduction:
        attributes = attributes_of(obj)
        if self._shadows is Shadows.ALL_PRIVATE and not isinstance(obj, torch.nn.Module):
            private = [x for x, y in attributes.items() if x[:1] == "_" and type(y) not in PLAIN]
            attributes |= {name: Shadow(type(attributes[name]).__name__) for name in private}
        return Shadow, (type(obj).__name__,), {"items": items_of(obj), "attributes": attributes}


def out_of_band(arrays: Arrays) -> tuple[tuple[int, int], ...]:
    """The span and size of each out-of-band buffer of a pickle."""
    return tuple((span, arrays.spans[span][1]) for span in arrays.buffer_spans)


def paths_in(
    obj: object, path: Node | None, wanted: list[object], contents: Contents
) -> dict[int, Node]:
    """Find these objects inside a value, and return their paths, which go on from its `path`."""
    missing, found = {*map(id, wanted)}, dict[int, Node]()
    if not (missing and path):
        return found
    pickled = {id(obj), *map(id, contents.inner)} - {id(x) for x, _ in contents.culprits}

    def edges(node: Node) -> Iterable[Edge]:
        is_inside = id(node.obj) in pickled or type(node.obj) in (tuple, types.MethodType)
        return edges_of(node.obj) if is_inside else ()

    for node in walk({"": obj}, edges):
        if node.parent is None:
            node = path
        elif node.parent.obj is obj:
            node.parent = path
        if id(node.obj) in missing:
            found[id(node.obj)] = node
            if len(found) == len(missing):
                break
    return found


class _Limited(io.BytesIO):
    """A file in memory that raises `TooLarge` when it has no more room."""

    room = math.inf

    def write(self, data: Any) -> int:
        self.room -= memoryview(data).nbytes
        if self.room < 0:
            raise TooLarge
        return super().write(data)


@per_class
def _is_constant(cls: type) -> bool:
    is_marker = cls.__name__ in ("_FIELD_BASE", "_tuplegetter", "_Substitute")
    is_typing = cls.__module__ in ("typing", "typing_extensions")
    return is_marker or is_typing or issubclass(cls, _CONSTANTS)


@per_class
def has_identity(cls: type) -> bool:
    """Whether it matters that two references lead to one such object, and not to two copies."""
    immutable = tuple, frozenset, types.MethodType, types.BuiltinMethodType, types.MappingProxyType
    return not (cls in PLAIN or cls in immutable or _is_constant(cls))


@per_class
def _is_transparent(cls: type) -> bool:
    """Whether an instance is nothing but the references that a `Ledger` records."""
    is_special = handles.reducer_for(cls) or adapters.reducer_for(cls) or hasattr(cls, "__del__")
    is_plain = base_of(cls) not in (None, contextvars.ContextVar) and not is_special
    return _is_constant(cls) or (is_plain and not instances.hook_owners(cls))


def _is_plain_instance(obj: object) -> bool:
    """Whether an object is only its attributes, and is no sentinel of a library."""
    cls = type(obj)
    is_plain = base_of(cls) is object and _is_transparent(cls) and not _is_constant(cls)
    return is_plain and not handles.is_process_bound(cls) and bool(attributes_of(obj))


@per_class
def _has_librarys_hook(cls: type) -> bool:
    """Whether a third-party library decides how an instance is pickled."""
    owners = [cls] if base_of(cls) is None else instances.hook_owners(cls)
    packages = {str(x.__module__).partition(".")[0] for x in owners if not is_user_class(x)}
    return not (_is_constant(cls) or packages <= CORE_PACKAGES)


def _is_costly(obj: Any) -> bool:
    """Whether to send this object only if workers read it, whatever its pickle's size.

    That holds for what belongs to training, for a tensor whose copy would wait for its device, and
    for an object whose copy would run a library's finalizer, which may delete the trainer's files.
    """
    cls = type(obj)
    if issubclass(cls, torch.Tensor):
        return not obj.is_cpu or obj.requires_grad
    is_engine = str(cls.__module__).startswith(("safeloader._engine", "safeloader._loader"))
    is_loader = is_engine or issubclass(cls, torch.utils.data.DataLoader)
    return is_loader or _has_finalizer(cls) or training_kind(obj) is not None


@per_class
def _has_finalizer(cls: type) -> bool:
    finalizer = class_attribute(cls, "__del__")  # the user's own are switched off in workers
    return type(finalizer) is types.FunctionType and not is_users(finalizer)
