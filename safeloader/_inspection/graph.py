"""The one walker of object graphs, and the paths by which it names what it finds.

`walk` visits each object under some roots once, nearest first, and without recursion. It knows
nothing about objects: the caller passes a function that says which edges leave each one. Most such
functions are built from `attributes` and `contents`, which run none of the object's own code, so a
walk cannot wake a lazy module or trip over a faulty `__getattr__`.

Each visit is a `Node`, whose `path()` is an expression for the object, such as
`dataset.parts[2].rng`. A walk has no limits of its own. To bound one, stop iterating, or give no
edges for nodes past some `depth`.
"""

from __future__ import annotations

import collections
import contextlib
import enum
import functools
import itertools
import keyword
import types
import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from safeloader._user_code import namespace_of

_LONGEST_KEY = 120


class Step(enum.Enum):
    """How a node is reached from its parent. Each comment says what the node's `key` is."""

    ROOT = enum.auto()  # its name
    ATTRIBUTE = enum.auto()  # the attribute's name
    ITEM = enum.auto()  # an index, or a key that can be typed
    MEMBER = enum.auto()  # its position in a set, or among a dict's keys
    VALUE = enum.auto()  # its position among a dict's values
    CLASS = enum.auto()  # none: the class of an instance shares the instance's path
    INTERNAL = enum.auto()  # the text that digs it out of the parent's reduction
    BINDING = enum.auto()  # a `Variable`


class Variable(NamedTuple):
    """A name that worker code reads, such as a global, a class attribute or a captured variable."""

    owner: object  # the function or class that has it or reads it, if known
    name: str
    role: str  # what a message calls it, such as "global"; empty if it is not worth a mention
    suffix: str  # the text that leads to its value, such as `.__globals__['LOCK']`
    start: str | None = None  # what `suffix` follows, if not the path so far
    file: str | None = None  # for a global, the file of its module


Reduction = tuple[Any, ...]  # what `__reduce__` returns: a callable, its arguments, the state, ...
Edge = tuple[Step, Any, object]  # a step, its key, and the object that it leads to


class Node:
    """An object that a walk has found, and the step by which it was reached from its parent."""

    __slots__ = ("depth", "key", "obj", "order", "parent", "step")

    def __init__(
        self, obj: object, parent: Node | None, step: Step, key: Any, order: int = 0
    ) -> None:
        self.obj, self.parent, self.step, self.key = obj, parent, step, key
        self.order = order  # it grows from one sibling to the next
        self.depth: int = 0 if parent is None else parent.depth + 1

    @classmethod
    def root(cls, name: str, obj: object) -> Node:
        return cls(obj, None, Step.ROOT, name)

    def upwards(self) -> Iterator[Node]:
        """Yield this node, then its parent, and so on up to the root."""
        node: Node | None = self
        while node is not None:
            yield node
            node = node.parent

    def chain(self) -> list[Node]:
        """The nodes from the root to this one."""
        return [*self.upwards()][::-1]

    def path(self) -> str:
        """An expression that gives the object, starting from the name of its root."""
        text = ""
        for node in self.chain():
            text = node._extend(text)
        return text

    def _extend(self, text: str) -> str:
        """Add this node's step to `text`, which is the path of its parent."""
        match self.step:
            case Step.ATTRIBUTE if self.key.isidentifier() and not keyword.iskeyword(self.key):
                return f"{text}.{self.key}"
            case Step.ATTRIBUTE:
                return f"vars({text})[{self.key!r}]"
            case Step.ITEM:
                return f"{text}[{self.key!r}]"
            case Step.MEMBER:
                return f"list({text})[{self.key}]"
            case Step.VALUE:
                return f"list({text}.values())[{self.key}]"
            case Step.CLASS:
                return text
            case Step.BINDING if self.key.start is not None:
                return f"{self.key.start}{self.key.suffix}"
            case Step.BINDING:
                of_instance = self.parent is not None and self.parent.step is Step.CLASS
                return f"{text}{'.__class__' if of_instance else ''}{self.key.suffix}"
            case _:
                return f"{text}{self.key}"


def can_be_typed(key: Any) -> bool:
    """Whether a path can show this key: its `repr` is short, safe to call, and gives it back."""
    if type(key) in (str, bytes):
        return len(key) <= _LONGEST_KEY
    if type(key) is int:
        return key.bit_length() <= 128
    if type(key) is tuple:
        return len(key) <= 8 and all(type(part) is not tuple and can_be_typed(part) for part in key)
    return key is None or type(key) is bool or (type(key) is float and abs(key) < 1e300)


# Atoms are the values that refer to no other object.
ATOMS = frozenset({type(None), bool, int, float, str, bytes, bytearray})
CONTAINERS = frozenset({tuple, list, dict, set, frozenset})
# Built-in types keep these references in fields of their own, and not in a `__dict__`.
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


def walk(
    roots: Mapping[str, object],
    edges: Callable[[Node], Iterable[Edge]],
    seen: dict[int, object] | None = None,
    repeated: Container[int] = (),
) -> Iterator[Node]:
    """Yield each object that `edges` leads to from the roots, once, by its shortest path.

    A node is always yielded before `edges` is called for it, so what the caller learns from a node
    may decide its edges.

    Args:
        roots: The objects to start from, by the names that their paths start with.
        edges: Gives the edges that leave a node.
        seen: Objects to pass over, by their ids. The walk adds each object that it yields, so
            walks that share this dict never visit an object twice.
        repeated: The ids of objects to yield again for each further edge that leads to them. Their
            own edges are still followed only once. The caller may add to it during the walk.
    """
    seen = {} if seen is None else seen
    queue: collections.deque[Node] = collections.deque()
    parent: Node | None = None
    leaving: Iterable[Edge] = [(Step.ROOT, name, obj) for name, obj in roots.items()]
    while True:
        for step, key, obj in leaving:
            if id(obj) not in seen:
                seen[id(obj)] = obj  # holding the object keeps its id from being reused
                queue.append(node := Node(obj, parent, step, key, len(seen)))
                yield node
            elif id(obj) in repeated:
                yield Node(obj, parent, step, key, len(seen))
        if not queue:
            return
        parent = queue.popleft()
        leaving = edges(parent)


def contents(obj: Any, most: int | None = None) -> Iterator[Edge]:
    """The edges to the first `most` items of a dict, list, tuple or set, or of a subclass."""
    cls = type(obj)
    if issubclass(cls, dict):
        return pairs([*itertools.islice(dict.items(obj), most)])
    for base in (list, tuple, set, frozenset):
        if issubclass(cls, base):
            step = Step.ITEM if base in (list, tuple) else Step.MEMBER
            return items([*itertools.islice(base.__iter__(obj), most)], step)
    return iter(())


def items(values: Iterable[Any], step: Step = Step.ITEM) -> Iterator[Edge]:
    """Yield an edge to each value, except atoms and short tuples of atoms, which lead nowhere."""
    only_atoms = ATOMS.issuperset
    for position, item in enumerate(values):
        cls = type(item)
        if cls in ATOMS or (
            cls is tuple and len(item) < _SHORT_TUPLE and only_atoms(map(type, item))
        ):
            continue
        yield step, position, item


def pairs(entries: Iterable[tuple[Any, Any]]) -> Iterator[Edge]:
    """An edge to each key and each value of a mapping, unless it is an atom."""
    for position, (key, value) in enumerate(entries):
        if type(key) not in ATOMS:
            yield Step.MEMBER, position, key
        if type(value) not in ATOMS:
            yield (Step.ITEM, key, value) if can_be_typed(key) else (Step.VALUE, position, value)


def attributes(obj: Any) -> Iterator[Edge]:
    """The edges to what an object has in its `__dict__`, its slots and its built-in fields."""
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
    """The variables that a function captures, by name. Any that has no value yet is left out."""
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            found[name] = cell.cell_contents
    return found


def class_attribute(cls: type, name: str) -> Any:
    """What the class or a base defines under this name, or None. No descriptor is called."""
    return next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), None)


def per_class(function: Callable[[type], _T]) -> Callable[[type], _T]:
    """Cache a function of a class, without keeping the class alive."""
    return _by_identity(function)


def per_code(function: Callable[[types.CodeType], _T]) -> Callable[[types.CodeType], _T]:
    """Cache a function that takes a code object, by that object's identity.

    An ordinary cache would be slow, since hashing code walks all that is nested in it.
    """
    return _by_identity(function)


def _by_identity(function: Callable[[Any], _T]) -> Callable[[Any], _T]:
    """Cache a function's results by the id of its argument, for as long as the argument lives."""
    known: dict[int, tuple[object, _T]] = {}

    @functools.wraps(function)
    def cached(obj: Any) -> _T:
        key = id(obj)
        if key not in known:
            known[key] = weakref.ref(obj, lambda _: known.pop(key, None)), function(obj)
        return known[key][1]

    return cached


def nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    """This code, and that of each function, class and comprehension inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from nested_code(constant)


def reachable(starts: Iterable[_T], neighbours: Callable[[_T], Iterable[_T]]) -> set[_T]:
    """Collect `starts`, their neighbours, those neighbours' neighbours, and so on."""
    found, new = set[_T](), {*starts}
    while new:
        found |= new
        new = {neighbour for each in new for neighbour in neighbours(each)} - found
    return found
