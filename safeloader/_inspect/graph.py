"""Walks the objects that an object holds, without running any of their code."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from safeloader._inspect.paths import Edge, Node, Step, can_be_typed
from safeloader._inspect.places import namespace_of

ATOMS = frozenset({type(None), bool, int, float, str, bytes, bytearray})
CONTAINERS = frozenset({tuple, list, dict, set, frozenset})
_FIELDS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__self__", "__func__"),
    types.BuiltinMethodType: ("__self__",),
    types.MethodWrapperType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    collections.defaultdict: ("default_factory",),
    property: ("fget", "fset", "fdel"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    slice: ("start", "stop", "step"),
}
_SHORT_TUPLE = 64

_T = TypeVar("_T")


def walk(roots: Mapping[str, object], edges: Callable[[Node], Iterable[Edge]]) -> Iterator[Node]:
    """Each object that `edges` leads to from the roots, once, by its shortest path."""
    queue = collections.deque(Node.root(name, obj) for name, obj in roots.items())
    seen = {id(node.obj): node for node in reversed(queue)}
    while queue:
        node = queue.popleft()
        if seen[id(node.obj)] is not node:
            continue
        yield node
        for step, key, obj in edges(node):
            if id(obj) not in seen:
                seen[id(obj)] = Node(obj, node, step, key, len(seen))
                queue.append(seen[id(obj)])


def contents(obj: Any, most: int | None = None) -> Iterator[Edge]:
    """The items of a built-in container or of its subclass, out of the first `most`."""
    cls = type(obj)
    if issubclass(cls, dict):
        return pairs([*itertools.islice(dict.items(obj), most)])
    for base in (list, tuple, set, frozenset):
        if issubclass(cls, base):
            step = Step.ITEM if base in (list, tuple) else Step.MEMBER
            return items(itertools.islice(base.__iter__(obj), most), step)
    return iter(())


def items(values: Iterable[Any], step: Step = Step.ITEM) -> Iterator[Edge]:
    """An edge to each value, less the atoms and short tuples of atoms."""
    only_atoms = ATOMS.issuperset
    for position, item in enumerate(values):
        cls = type(item)
        if cls in ATOMS or (
            cls is tuple and len(item) < _SHORT_TUPLE and only_atoms(map(type, item))
        ):
            continue
        yield step, position, item


def pairs(entries: Iterable[tuple[Any, Any]]) -> Iterator[Edge]:
    """An edge to each key and value of a mapping, less the atoms."""
    for position, (key, value) in enumerate(entries):
        if type(key) not in ATOMS:
            yield Step.MEMBER, position, key
        if type(value) not in ATOMS:
            yield (Step.ITEM, key, value) if can_be_typed(key) else (Step.VALUE, position, value)


def attributes(obj: Any) -> Iterator[Edge]:
    """What is in the object's `__dict__`, its slots and the fields of a built-in type."""
    if issubclass(type(obj), tuple):
        names = class_attribute(type(obj), "_fields") or ()
        for name, item in zip(names, tuple.__iter__(obj), strict=False):
            yield Step.ATTRIBUTE, name, item
    for base in type(obj).__mro__:
        for name in _FIELDS.get(base, [*vars(base)] if "__slots__" in vars(base) else ()):
            field = vars(base).get(name)
            if isinstance(field, types.MemberDescriptorType | types.GetSetDescriptorType):
                # The slot may be empty, or left over from the class that `dataclass` replaced.
                with contextlib.suppress(AttributeError, TypeError):
                    yield Step.ATTRIBUTE, name, field.__get__(obj)
    for name, value in [*namespace_of(obj).items()]:
        if type(name) is str:
            yield Step.ATTRIBUTE, name, value


def captured(function: types.FunctionType) -> dict[str, Any]:
    """The variables of a closure that have been assigned."""
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            found[name] = cell.cell_contents
    return found


def class_attribute(cls: type, name: str) -> Any:
    """What instances inherit under this name, unbound, or None."""
    return next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), None)


def per_class(function: Callable[[type], _T]) -> Callable[[type], _T]:
    """Cache a function of a class, without keeping the class alive."""
    known: weakref.WeakKeyDictionary[type, _T] = weakref.WeakKeyDictionary()

    @functools.wraps(function)
    def cached(cls: type) -> _T:
        try:
            return known[cls]
        except KeyError:
            return known.setdefault(cls, function(cls))

    return cached
