"""Finds every object that a pickler refuses, and groups them by the edit that would fix them.

1. A `DryRun` dumps the objects, and records each reduction and each refusal.
2. `faults` walks those reductions. So it sees exactly what the pickler saw, and nothing that
   `__getstate__` leaves out. A reduction is a nest of tuples that means nothing to the user, so
   each part is looked for among the object's attributes and items, to give it a path that can be
   typed. Each reference to a refused object is a `Fault`.
3. `grouped` climbs from each refused object to the one that the user knows, such as from a lock to
   the `Thread` that holds it. It then folds repeats: the same attribute of a million records is
   one `Cause`, with a count.
"""

from __future__ import annotations

import types
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from safeloader._check import kinds
from safeloader._check.kinds import Kind
from safeloader._check.picklers import (
    MAKE_BLANKS,
    DryRun,
    PlainRun,
    Refusal,
    objects_in,
    pickles_itself,
)
from safeloader._inspection import graph
from safeloader._inspection.graph import ATOMS, CONTAINERS, Edge, Node, Reduction, Step
from safeloader._inspection.ownership import is_librarys_own, is_user_class, is_users
from safeloader._inspection.parts import are_same
from safeloader._user_code import namespace_of

_MOST_CAUSES = 200  # any further ones are folded by their kind alone
_MOST_EXAMPLES = 3
_SHALLOW = 20  # if pickle ran out of stack within so many steps, nesting is not the reason
# A container that a reduction makes to wrap its parts is small, and near the top of the reduction.
_LONGEST_WRAPPER = 64
_DEEPEST_WRAPPER = 3
# Kinds that the user makes even where a library holds them, like a lambda among a module's hooks.
_MADE_BY_USER = (*kinds.DEFINITIONS, kinds.NON_LEAF, kinds.CUDA_TENSOR, kinds.GETATTR)
_FUNCTIONS = (kinds.LAMBDA, kinds.LOCAL_FUNCTION)
# These kinds only refer to other objects, so a report never names them in place of their contents.
_MERE_LINKS = (kinds.MODULE, kinds.DICT_VIEW, kinds.WEAK_REFERENCE)


class Fault(NamedTuple):
    """One reference to an object that the pickler refused."""

    node: Node
    error: Refusal
    kind: Kind


@dataclass
class Cause:
    """One thing for the user to fix."""

    key: Hashable  # equal for causes that one edit would fix, also from one epoch to the next
    kind: Kind
    named: Node  # the object to report
    offender: Node  # the object that was refused, which is `named` or a part of it
    error: Refusal
    others: list[Node] = field(default_factory=list)  # the first few repeats
    count: int = 1
    is_plain: bool = False  # whether it was plain pickle that refused, and not safeloader's

    @property
    def is_in_library(self) -> bool:
        """Whether the offender is a library's lambda or local function, in that library's object.

        The report then names the object, since the user cannot edit the function.
        """
        return self.kind in _FUNCTIONS and self.named is not self.offender

    @property
    def roots(self) -> set[str]:
        """The names of the roots that hold the reported object or any of the listed repeats."""
        return {str(node.chain()[0].key) for node in (self.named, *self.others)}

    @property
    def is_in_sampler(self) -> bool:
        """Whether only the sampler holds the object, so that no loader sends it to a worker."""
        return self.roots <= {"sampler", "batch_sampler"}

    @property
    def is_mixed(self) -> bool:
        """Whether this holds the overflow past `_MOST_CAUSES`, which no single edit would fix."""
        return self.key == self.kind.name


def find_causes(run: DryRun, roots: Mapping[str, object]) -> list[Cause]:
    """Find everything under the roots that the run refuses."""
    run.try_out(*roots.values())
    if not run.refusals:
        return []
    is_plain = type(run) is PlainRun
    if (causes := grouped(faults(run, roots), is_plain)) or not is_plain:
        return causes
    # No path leads to what was refused, such as a reduction's state setter. It is a fault still.
    return [unexplained(*next(iter(roots.items())), next(iter(run.refusals.values())))]


def unexplained(name: str, obj: object, error: Refusal) -> Cause:
    """Make a cause that blames a whole root, for an error that no fault explains."""
    root = Node.root(name, obj)
    kind = kinds.TOO_DEEP if error.cls is RecursionError else kinds.OTHER
    return Cause((kind.name, name), kind, root, root, error)


def merged(first: list[Cause], second: list[Cause]) -> list[Cause]:
    """Join the causes that two picklers found. A cause that is in both is taken from `first`."""
    known = {cause.key for cause in first}
    return [*first, *(cause for cause in second if cause.key not in known)]


def faults(run: DryRun, roots: Mapping[str, object]) -> Iterator[Fault]:
    """Yield each reference to an object that the run has refused, among roots that it has dumped.

    A second reference is a fault too, because it may lead the user to another object: two
    instances of one local class are two offenders.
    """
    seen = dict(run.skipped)
    for name, root in roots.items():
        deepest, overflow = Node.root(name, root), None
        for node in graph.walk({name: root}, lambda x: _edges(run, x.obj), seen, run.refusals):
            deepest = node
            if (error := run.refusals.get(id(node.obj))) and error.cls is RecursionError:
                overflow = Fault(node, error, kinds.OTHER)
            elif error:
                yield Fault(node, error, kinds.of_offender(node.obj, error))
        if overflow and deepest.depth > _SHALLOW:
            yield Fault(_start_of_nesting(deepest), overflow.error, kinds.TOO_DEEP)
        elif overflow:
            yield overflow


def _start_of_nesting(deepest: Node) -> Node:
    """Find the node at which the nesting begins, such as the head of a long linked list.

    The types in the lower half of the path to `deepest` are taken to be the ones that repeat, and
    the result is the first node of such a type.
    """
    chain = deepest.chain()
    tail = {type(node.obj) for node in chain[len(chain) // 2 :]}
    return next(node for node in chain if type(node.obj) in tail)


def _edges(run: DryRun, obj: object) -> Iterable[Edge]:
    """The edges that the run has followed from an object."""
    if type(obj) in CONTAINERS:
        return graph.contents(obj)
    if (reduction := run.reductions.get(id(obj))) is None:
        return ()
    if len(reduction) > 2 and (variables := run.variables(obj, reduction[2])):
        return [*variables, *_reduction_edges(obj, reduction[:2])]
    return _reduction_edges(obj, reduction)


def _reduction_edges(obj: Any, reduction: Reduction) -> Iterator[Edge]:
    """The edges to the objects that a reduction refers to, named as the user would reach them.

    The reduction alone decides what is followed. The object's attributes only supply the names.
    """
    is_plain_array = issubclass(type(obj), np.ndarray) and not pickles_itself(obj)
    if is_plain_array and (objects := objects_in(obj)) is not None:
        yield Step.CLASS, None, type(obj)
        for _, position, item in graph.items(objects):
            index = tuple(map(int, np.unravel_index(position, obj.shape)))
            yield Step.ITEM, index[0] if len(index) == 1 else index, item
        return
    build, arguments, state, appended, entries = (*reduction, None, None, None)[:5]
    names = _PartNames(obj)
    if id(build) not in MAKE_BLANKS:
        yield from names.edges_to(build, ".__reduce_ex__(5)[0]")
    if issubclass(type(obj), BaseException) and arguments is obj.args:
        yield Step.ATTRIBUTE, "args", arguments
        arguments = ()
    for position, argument in enumerate(arguments or ()):
        yield from names.edges_to(argument, f".__reduce_ex__(5)[1][{position}]")
    yield from names.edges_to_state(state)
    yield from graph.items(appended or ())
    yield from graph.pairs(entries or ())


class _PartNames:
    """Finds the parts of a reduction among the attributes and items of the reduced object."""

    def __init__(self, obj: object) -> None:
        self._obj = obj
        self._by_id: dict[int, Edge] | None = None  # made on first use: most objects need none

    def edges_to_state(self, state: Any) -> Iterator[Edge]:
        """Yield a named edge to each value in a reduction's state, usually a `__dict__`."""
        if type(state) is not dict:
            yield from self.edges_to(state, ".__reduce_ex__(5)[2]")
            return
        own = namespace_of(self._obj)
        for name, value in [*state.items()]:
            if type(name) is not str or not _stands_for(value, own.get(name)):
                yield from self.edges_to({name: value}, ".__reduce_ex__(5)[2]")
            elif type(value) not in ATOMS:
                yield Step.ATTRIBUTE, name, value

    def edges_to(self, part: Any, suffix: str, depth: int = 0) -> Iterator[Edge]:
        """Yield an edge to one part of a reduction, named by the attribute or item that holds it.

        If the part is only a container that the reduction made, yield an edge to each of its items
        instead. `suffix` is the expression that takes the part out of the reduction, such as
        `.__reduce_ex__(5)[1][0]`. It names a part that no attribute or item holds.
        """
        if type(part) in ATOMS:
            return
        if part is type(self._obj):
            yield Step.CLASS, None, part
            return
        if self._by_id is None:
            visible = *graph.contents(self._obj), *graph.attributes(self._obj)
            self._by_id = {id(edge[2]): edge for edge in visible}  # so `.right` wins over `[1]`
        if id(part) in self._by_id:
            yield self._by_id[id(part)]
        elif type(part) in CONTAINERS and depth < _DEEPEST_WRAPPER and self._is_wrapper(part):
            for step, key, item in graph.contents(part):
                inner = f"{suffix}[{key!r}]" if step is Step.ITEM else suffix
                yield from self.edges_to(item, inner, depth + 1)
        else:
            yield Step.INTERNAL, suffix, part

    def _is_wrapper(self, container: Any) -> bool:
        """Whether this container probably exists only to wrap the parts of the reduction."""
        # A `Counter` and its like reduce to a plain copy of themselves, of any length.
        return len(container) < _LONGEST_WRAPPER or issubclass(type(self._obj), tuple(CONTAINERS))


def _stands_for(value: Any, attribute: Any) -> bool:
    """Whether a value in a state is this attribute, or a shallow copy with the same paths."""
    if type(value) is type(attribute) is dict:
        return value is attribute or all(attribute.get(key) is x for key, x in value.items())
    return value is attribute or (
        type(value) is type(attribute) is list and are_same(value, attribute)
    )


def grouped(found: Iterable[Fault], is_plain: bool = False) -> list[Cause]:
    """Group the faults that one edit would fix, in the order of the attributes that lead to them.

    An object that is reached by several paths counts once, under the first path.
    """
    causes: dict[Hashable, Cause] = {}
    counted: set[int] = set()
    for offender, error, own_kind in found:
        named, kind = _object_to_name(offender, own_kind)
        if id(named.obj) in counted:
            continue
        counted.add(id(named.obj))
        key = _key(kind, named, offender)
        if key not in causes and len(causes) >= _MOST_CAUSES:
            key = kind.name
        if cause := causes.get(key):
            cause.count += 1
            if len(cause.others) < _MOST_EXAMPLES:
                cause.others.append(named)
        else:
            causes[key] = Cause(key, kind, named, offender, error, is_plain=is_plain)
    return sorted(causes.values(), key=lambda cause: [x.order for x in cause.named.chain()])


def _object_to_name(offender: Node, kind: Kind) -> tuple[Node, Kind]:
    """Choose the object to report for a refused object, and return its node and its kind.

    The refused object is often an inner part that the user has never seen. So this climbs towards
    the root, and reports a holder in three cases:

    - The holder is of a known kind. A `Thread` is reported in place of its lock, as a thread.
    - The holder is a library's object, and the refused part is private to it. The kind stays that
      of the part.
    - The refused object is a library's lambda or local function, and the holder is an object of the
      same library, such as a client that holds callbacks.
    """
    named = offender.parent if offender.step is Step.CLASS and offender.parent else offender
    made_by_user = kind in _MADE_BY_USER
    in_library = not made_by_user  # false once the climb has met an object of the user's
    below = offender
    while (node := below.parent) is not None:
        cls = type(node.obj)
        if cls not in CONTAINERS:
            whole = kinds.of_type(cls)
            in_library = in_library and not is_users(node.obj)
            if whole and whole not in _MERE_LINKS and not (made_by_user and is_user_class(cls)):
                named, kind = node, whole
            elif in_library and _is_private(below):
                named = node
        below = node
    if kind in _FUNCTIONS and named is offender:
        named = _librarys_holder(offender) or offender
    return named, kind


def _librarys_holder(function: Node) -> Node | None:
    """Find the outermost object that holds this function and comes from the same library.

    Return None if there is no such object, or if the function is the user's. The search ends at an
    object of the user's, which is where the user could change something.
    """
    if is_users(function.obj):
        return None
    holder, library = None, _package(function.obj)
    for node in function.chain()[-2::-1]:
        if is_users(node.obj):
            break
        holder = node if _package(type(node.obj)) == library else holder
    return holder


def _package(definition: object) -> str:
    """Return the top-level package of a function or a class, such as "torch"."""
    return str(getattr(definition, "__module__", None)).partition(".")[0]


def _is_private(node: Node) -> bool:
    """Whether the object is a private part of its parent, as an attribute like `_lock` is."""
    if node.step is Step.ATTRIBUTE and node.parent is not None:
        underscored = node.key.startswith("_") and not node.key.endswith("__")
        return underscored or is_librarys_own(type(node.parent.obj), node.key)
    return node.step is Step.INTERNAL


def _key(kind: Kind, named: Node, offender: Node) -> Hashable:
    """Make a key that is equal for objects that one edit would fix.

    For a function or a class, that is its definition, or the class of the library's object that is
    named in its place. For other objects it is the nearest variable or class of the user's, with
    the attributes that lead down from there. Indices are left out, so
    `rows[0].lock` and `rows[1].lock` have one key.
    """
    obj: Any = offender.obj
    if kind in _FUNCTIONS and named is not offender:
        return "in a library", id(type(named.obj))
    if kind in kinds.DEFINITIONS:
        if type(obj) is types.FunctionType:
            return kind.name, obj.__code__.co_filename, obj.__code__
        return kind.name, getattr(obj, "__module__", None), kinds.definition_name(obj)
    if kind is kinds.GETATTR:
        return kind.name, id(type(obj))
    names: list[object] = []
    node = named
    while (parent := node.parent) is not None:
        if node.step is Step.BINDING:
            variable = node.key
            defined_in = variable.file or kinds.definition_name(variable.owner)
            return kind.name, type(named.obj), defined_in, variable.name, *names
        if node.step is Step.ATTRIBUTE:
            names.append(node.key)
            if is_user_class(type(parent.obj)):
                return kind.name, type(named.obj), type(parent.obj), *names
        node = parent
    return kind.name, type(named.obj), node.key, *names
