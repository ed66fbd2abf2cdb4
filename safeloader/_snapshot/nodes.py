"""The form in which the trainer's state travels: a graph of nodes.

Each object of the state is a `Node`, whose key is the object's id in the trainer. A node refers to
its *parts*, and a part is written in one of these ways:

    7, "text", None, (1, 2)     a plain value, as itself
    [140012]                    the node with that key
    [140012, "app", "Rows"]     the same, for `app.Rows`, which that module's section describes
    {7: (2049, 131)}            a number that is the descriptor of this device and inode

Nodes are grouped into *sections*: one for each of the user's modules, and one for each name in a
library. A section is a pickled dict of nodes, which holds no objects of the user's or of any
library. So reading it imports nothing and cannot fail, and equal bytes mean an unchanged section.
"""

from __future__ import annotations

import enum
from typing import Any, NamedTuple

Part = Any


class Kind(enum.IntEnum):
    """What sort of object a node is.

    Each comment says what the node's `info` holds and, after a semicolon, what its `seed` holds.
    """

    NAMED = enum.auto()  # a module and a path in it, for something that belongs to a library
    MODULE = enum.auto()  # a user's module's name; its namespace, if `sys.modules` lacks the module
    GLOBALS = enum.auto()  # no info; the module whose `__dict__` this is, or a section's root
    NAMESPACE = enum.auto()  # `ModuleFacts`, for the globals of one of the user's modules
    CLASS = enum.auto()  # `ClassFacts`; the metaclass, then the bases
    FUNCTION = enum.auto()  # `FunctionFacts`; the globals, then the closure's cells
    CACHE = enum.auto()  # the parameters of an `lru_cache`; the function inside
    INSTANCE = enum.auto()  # whether `State.pieces` has its pickle too; its class, then its seed
    CONSTANT = enum.auto()  # the `Piece` of an object that never changes, such as a path
    APART = enum.auto()  # no info: the object is in `State.pieces`, and is looked at in each epoch


class Node(NamedTuple):
    """One object. `parts.py` says what its seed, items and attributes are."""

    kind: int
    info: Any
    seed: list[Part]
    items: list[Part]
    attributes: dict[str, Part]
    # Whether the object is part of a library's state. A worker's library may have entries that the
    # trainer's lacks, so the worker does not delete those.
    in_library: bool


class ModuleFacts(NamedTuple):
    """The `info` of a node for a module's globals."""

    name: str
    listed: bool  # whether `sys.modules` has it
    importable: bool  # if not, a worker builds the module from its node, and never runs its file
    machinery: dict[str, Any]  # such as `__file__`, for a module that is built


class ClassFacts(NamedTuple):
    """The `info` of a node for a class."""

    name: str
    body: dict[str, Part]  # what must be there as the class is made, such as `__slots__`
    token: int | None  # how a batch refers to the class; None if its name is enough


class FunctionFacts(NamedTuple):
    """The `info` of a node for a function."""

    code: bytes  # marshalled
    annotations: Part  # only for a function that a worker has to make
    token: int | None


class LibraryName(NamedTuple):
    """A global of a library's module, or a member of one of its classes."""

    module: str
    owner: str  # the path of the class in the module, or empty
    name: str


class Piece(NamedTuple):
    """The pickle of an object that cannot be taken apart, such as an array."""

    data: Any  # bytes
    references: list[Part]  # the nodes that the pickle refers to by their positions here
    modules: list[str]  # the libraries that loading it would import
    first_span: int = 0  # the position of its first array among all the payload's arrays
    buffers: tuple[tuple[int, int], ...] = ()  # the span and size of each out-of-band buffer
    comparable: bool = True  # whether equal bytes mean an equal object
    opens: bool = False  # whether loading it opens a file


class Unsent(NamedTuple):
    """What a worker needs to know about an object that it is not sent."""

    where: str  # for a message: the line that made it, if that is known, and then its name
    why: str  # for a message: the reason and the fix
    class_name: str
    # If True, it was left out for its size, and a worker may use its own object once that is shown
    # to be equal. If False, it was left out because it cannot be pickled.
    is_large: bool
    replaced: bool  # whether the source may have put another object there since the import
    settings: dict[tuple[str, ...], Any]  # its plain public attributes, by their paths
    # Plain attributes that are assigned in the same method, as `self.path` is beside `self.file`.
    # If the worker's differ, then its own handle is refused.
    companions: dict[str, Any]


class Notice(NamedTuple):
    """A warning that a worker gives if it turns out to lack the trainer's value in a library."""

    text: str
    filename: str
    lineno: int


class LibraryRule(NamedTuple):
    """How a worker treats one name in a library."""

    keep_own: bool = False  # the worker's own value stays, whatever the trainer has
    restore: bool = False  # worker code sets it up, so all changes are undone after the epoch
    # The trainer may have set it up, so a worker imports whatever the keys of its entries need.
    is_set_up: bool = False
    # The user's code removes entries from it, so a worker drops those that the trainer lacks.
    deletes: bool = False
    notices: tuple[Notice, ...] = ()


class State(NamedTuple):
    """All of the trainer's state for one epoch."""

    modules: dict[str, bytes]  # the section of each of the user's modules
    libraries: dict[LibraryName, tuple[bytes, LibraryRule]]
    loose: bytes  # a section for the objects that no module holds, such as a lambda
    pieces: dict[int, Piece | Unsent]
    read: set[int]  # the keys of the nodes that worker code is seen to read
    imports: list[str]  # the modules that worker code is seen to use
    # By a node's key: the attributes to reset to their values from before their first use, so that
    # worker code makes them again. `first_use.py` explains it.
    resets: dict[int, dict[str, Any]]
    dropped: set[int]  # the keys of the entries of caches that worker code will make again
    held: list[int]  # the keys of the nodes that the dataset's own pickle holds
    calls: list[tuple[str, Part, list[Part]]]  # set-up to repeat: a name, a function, arguments


UNSET = ...  # in `State.resets`: before its first use, the name did not exist
