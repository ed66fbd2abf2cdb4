"""The way from a root to an object, written as an expression that gives the object."""

from __future__ import annotations

import enum
import keyword
from collections.abc import Iterator
from typing import Any, NamedTuple

_LONGEST_KEY = 120


class Step(enum.Enum):
    """How a node hangs on its parent. The comments say what its key is."""

    ROOT = enum.auto()  # its name
    ATTRIBUTE = enum.auto()  # the attribute's name
    ITEM = enum.auto()  # an index, or a key that can be typed
    MEMBER = enum.auto()  # its position in a set, or among a dict's keys
    VALUE = enum.auto()  # its position among a dict's values
    CLASS = enum.auto()  # none: the class of an instance shares the instance's path
    INTERNAL = enum.auto()  # the text that digs it out of the parent's reduction
    BINDING = enum.auto()  # a `Variable`


class Variable(NamedTuple):
    """A name that worker code reads: a global, a class attribute or a captured variable."""

    owner: object  # the function or class that has it or reads it, if known
    name: str
    role: str
    suffix: str  # the text that leads to its value
    start: str | None = None  # what `suffix` follows, if not the path so far
    file: str | None = None  # that of a global's module


Edge = tuple[Step, Any, object]  # a step, its key, and the object that it leads to


class Node:
    """An object, and how it was reached. Holding it also keeps its `id` from being reused."""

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
        """This node, its parent, and so on to the root."""
        node: Node | None = self
        while node is not None:
            yield node
            node = node.parent

    def chain(self) -> list[Node]:
        """The nodes from the root to this one."""
        return [*self.upwards()][::-1]

    def path(self) -> str:
        text = ""
        for node in self.chain():
            text = node._extend(text)
        return text

    def _extend(self, text: str) -> str:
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
    """Whether `repr(key)` is short, safe to call, and gives the key again."""
    if type(key) in (str, bytes):
        return len(key) <= _LONGEST_KEY
    if type(key) is int:
        return key.bit_length() <= 128
    if type(key) is tuple:
        return len(key) <= 8 and all(type(part) is not tuple and can_be_typed(part) for part in key)
    return key is None or type(key) is bool or (type(key) is float and abs(key) < 1e300)
