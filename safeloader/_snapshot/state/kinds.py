"""Tells what kind of node an object gets, and what a class's node needs besides its names."""

from __future__ import annotations

import abc
import collections
import enum
import sys
import types
from typing import Any

from safeloader._inspection.graph import Node, per_class
from safeloader._inspection.ownership import is_generated, is_user_class
from safeloader._inspection.parts import CACHED_FUNCTION, PLAIN, base_of
from safeloader._snapshot.pickling import identities, instances, making
from safeloader._snapshot.program.reach import NAMESPACES
from safeloader._snapshot.state.records import SMALL
from safeloader._snapshot.state.table import Kind, spell

_COLLATED = collections.abc.Mapping, collections.abc.Sequence  # default_collate asks about these


def is_plain(value: Any) -> bool:
    """Whether a value is written as itself, with no node."""
    cls = type(value)
    if id(value) in identities.substitutes or id(value) in identities.compared:
        return False
    if cls is tuple:
        return len(value) < 64 and all(type(x) is not tuple and is_plain(x) for x in value)
    return len(value) < SMALL if cls is str or cls is bytes else cls in PLAIN


@per_class
def kind_of_instances(cls: type) -> Kind | None:
    kinds: dict[type, Kind] = {
        types.FunctionType: Kind.FUNCTION,
        CACHED_FUNCTION: Kind.CACHE,
        type: Kind.CLASS,
    }
    kinds |= {types.ModuleType: Kind.MODULE, types.CellType: Kind.CELL}
    if issubclass(cls, enum.Enum) and is_user_class(cls) and base_of(cls):
        return Kind.INSTANCE
    return next((kind for base, kind in kinds.items() if issubclass(cls, base)), None)


def can_be_split(cls: type) -> bool:
    """Whether an instance is no more than its attributes, and the user's code reads those."""
    is_users = is_user_class(cls) and base_of(cls) is object and not instances.hook_owners(cls)
    return is_users or cls in NAMESPACES


@per_class
def is_sealed(cls: type) -> bool:
    """Whether this is a library's class, other than a container or a namespace."""
    is_open = base_of(cls) not in (object, None) or issubclass(cls, NAMESPACES)
    return not (is_open or is_user_class(cls))


def root_label(kind: Kind, obj: Any, path: Node | None) -> str:
    """The name with which the paths inside an owner begin. A cell has that of its variable."""
    if kind is Kind.CELL and path and (function := path.chain()[0]).obj is not obj:
        names = getattr(getattr(function.obj, "__code__", None), "co_freevars", None)
        return f"{function.key}.{names[path.key]}" if names else spell(path)
    return making.label_of(obj)


def registrations(cls: type) -> list[tuple[type, type]]:
    """List the pairs from `parent.register(child)` that involve this class.

    The class may be the parent, or a child of `Mapping` or `Sequence`.
    """
    pairs: list[tuple[type, Any]] = [
        (kind, cls) for kind in _COLLATED if kind not in cls.__mro__ and issubclass(cls, kind)
    ]
    if isinstance(cls, abc.ABCMeta) and (dump := getattr(abc, "_get_dump", None)):
        pairs += [(cls, child) for reference in dump(cls)[0] if (child := reference())]
    return pairs


def built_by_metaclass(cls: type, names: dict[str, Any]) -> list[str]:
    """The members that a library's metaclass has built, such as pydantic's validator."""
    package = str(type(cls).__module__).partition(".")[0]
    if package in sys.stdlib_module_names or is_user_class(type(cls)):
        return []

    def is_built(name: str, value: Any) -> bool:
        if type(value) is types.FunctionType:
            return is_generated(value)
        is_code = kind_of_instances(type(value)) or type(value) in (staticmethod, classmethod)
        is_special = name.startswith("__") and name.endswith("__")
        is_librarys = str(type(value).__module__).startswith(package)
        return not (is_code or is_plain(value)) and (is_special or is_librarys)

    return [name for name, value in names.items() if is_built(name, value)]
