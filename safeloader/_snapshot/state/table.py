"""The form in which the trainer's state travels: one table of nodes.

A node's *key* is the id of its object in the trainer. An *entry* is either a plain value, such as a
number or a short string, or `[key]` for a node.

An `At` says where the trainer found a node's object, so that a worker can look at the same place
among the objects that its imports have made. It is a key, followed by the steps of `graph.py`.
"""

from __future__ import annotations

import enum
from typing import Any, NamedTuple

from safeloader._inspection.graph import Node, Step

Entry = Any
At = tuple[Any, ...]
KEEP: Entry = [0]  # the entry for a name that keeps the value which the worker's import gave it
ITEMS = "[]"  # in `Hole.needs`: stands for the items of any container in the object
PROCESS = "<process>"  # in a `Named`: the module of an object such as `sys.stdout`
DELETE: Entry = [-1]  # in a `Reset`: the attribute or item is to be deleted
# A module has three sections, so that one value which must be sent again does not cost a new look
# at all the rest. Its globals have the module's name. These endings follow that name for its
# classes and functions, and for the values in which a `Ledger` would see any change.
DEFINITIONS_OF, VALUES_OF = ":definitions", ":values"


def at_of(path: Node | None) -> At | None:
    """Write a path in the form in which a worker follows it."""
    if path is None:
        return None
    root, *steps = path.chain()
    return id(root.obj), *((node.step, node.key) for node in steps)


def spell(path: Node | None) -> str:
    """Write a path for a message, as in `app.config.SESSION.locks['first']`."""
    return path.path().replace(".cell_contents", "") if path else "a value"


class Named(NamedTuple):
    """Something that a library or the process owns. A worker looks it up."""

    module: str
    path: str


class Kind(enum.Enum):
    """The kinds of `Owner`. Each comment says what its *shell* holds, from which it is made."""

    SCOPE = enum.auto()  # the globals of a module: a `Scope`
    MODULE = enum.auto()  # its globals
    CLASS = enum.auto()  # its qualified name, metaclass and bases, body, and ABC registrations
    FUNCTION = enum.auto()  # its marshalled code, its globals and its cells
    CELL = enum.auto()  # a captured variable: nothing
    CACHE = enum.auto()  # an `lru_cache`: the function that it wraps, and its parameters
    INSTANCE = enum.auto()  # an enum member, or an object too large for one pickle: class and seed


class Scope(NamedTuple):
    name: str
    is_listed: bool  # whether `sys.modules` has it
    is_importable: bool
    machinery: dict[str, Any]  # such as `__file__`, for a module that is built from its names


class Owner(NamedTuple):
    """An object that has names. A worker keeps its own if that has the same shell, or makes one."""

    kind: Kind
    at: At | None
    shell: Any
    names: dict[str, Entry]
    token: int | None  # for a class or function that a batch cannot refer to by name


class Record(NamedTuple):
    """The pickle of any other value. It refers to other nodes by persistent ids.

    A second pickle follows in `data`. It lists the objects inside the value, so that other nodes
    can refer to them: see `State.inside`.
    """

    at: At | None
    where: str
    data: bytes | memoryview
    first_span: int
    buffers: tuple[tuple[int, int], ...]  # the span and size of each out-of-band buffer
    opens: bool  # whether loading it opens a file


class Use(enum.Enum):
    """What a worker has in the place of a hole."""

    OWN = enum.auto()  # its own object, updated by the hole's `parts`
    OWN_IF_EQUAL = enum.auto()  # its own object, once the trainer has confirmed that it is equal
    VARIABLE = enum.auto()  # a library's own object, updated by `parts`, or else those parts
    ERROR = enum.auto()


class Hole(NamedTuple):
    """A value of which no complete copy is sent, or whose copy must not replace the original."""

    at: At | None
    where: str  # its name for messages, with the line that made it
    why: str
    class_name: str
    use: Use = Use.ERROR
    parts: Record | None = None  # a pickle with a `Shadow` for each part that cannot be sent
    prunes: bool = False  # whether entries that only the worker has are to be deleted
    is_rebound: bool = False  # whether a library's variable may now hold another object
    # Plain attributes that the holder of the worker's own object must have, for that to be usable.
    companions: dict[str, Any] = {}
    # By attribute: why the worker's own object is useless unless that attribute can be updated.
    needs: dict[str, str] = {}


class Variable(NamedTuple):
    """A name in a library's module or class, with the trainer's value."""

    owner: Named
    name: str
    entry: Entry  # `KEEP` for a flag that marks set-up as done, or a registry that workers fill
    # If the worker lacks the value: the error for using it, or "" to go on with the worker's own.
    error: str


class Reset(NamedTuple):
    """An attribute or an item that goes back to how it was before worker code first made it."""

    holder: int  # a key
    step: Step
    name: Any
    entry: Entry  # the value, or `DELETE`
    at: At | None = None  # for an item: it stays as None if the worker's import has None there


class State(NamedTuple):
    """All that a worker needs to take on the trainer's state."""

    # By name: a version, and the pickle of a dict of nodes. Version 0 is good for one epoch only.
    sections: dict[str, tuple[int, bytes]]
    # Objects that a pickle holds: the key of its node, or None for the dataset's, and a position.
    inside: dict[int, tuple[int | None, int]]
    modules: dict[str, int]  # the key of each module's globals
    read: dict[int, None]  # the nodes that worker code is seen to reach, in that order
    imports: list[str]
    variables: list[Variable]
    # Set-up to repeat: a name, a function with its arguments, and whether a failure is an error.
    calls: list[tuple[str, list[Entry], bool]]
    resets: list[Reset]
    logs: list[int]  # the keys of the descriptors from `logs_among`, as a worker was given them
    buffers: tuple[tuple[int, int], ...]  # as in a `Record`, for the dataset's pickle
    # The fingerprints of the records for which a worker's own equal object is better than a copy.
    digests: dict[int, bytes]
