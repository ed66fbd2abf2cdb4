"""Finds every object that a pickler refuses, and groups them by the edit that would fix them.

pickle stops at its first error. So once a dump has failed, the same path is followed again here:

1. `FaultFinder` walks the object. It asks the pickler's `Rules` to reduce each object that it
   meets, and follows the parts of that reduction. So it sees exactly what the pickler would see,
   and nothing that `__getstate__` leaves out. Each reference to a refused object is a `Fault`.
2. A reduction is a nest of tuples that means nothing to the user. `_reduction_edges` therefore
   looks for each part among the object's attributes and items, to give it a path that can be typed.
3. `Causes` climbs from each refused object to the one that the user knows, such as from a lock to
   the `Thread` that holds it. It then folds repeats: the same attribute of a million records is
   one `Cause`, with a count.

The walk does not recurse, so it would never notice that an object is nested too deeply for pickle.
A separate dump finds that out first.
"""

from __future__ import annotations

import pickle
import types
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from safeloader._check import kinds
from safeloader._check.kinds import Kind
from safeloader._check.picklers import (
    MAKE_BLANKS,
    PlainRules,
    Reduction,
    Refusal,
    Rules,
    Survey,
    as_if_spawning,
    dump_past_refusals,
    objects_in,
    pickles_itself,
)
from safeloader._inspection import graph
from safeloader._inspection.graph import ATOMS, CONTAINERS, Edge, Node, Step
from safeloader._inspection.ownership import is_librarys_own, is_user_class, is_users
from safeloader._user_code import namespace_of

# Reductions can make new objects without end. These bound the walk once pickle has hit its limit.
_DEEPEST = 200
_MOST_NODES = 50_000
_MOST_CAUSES = 200  # any further ones are folded by their kind alone
_MOST_EXAMPLES = 3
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
    def root(self) -> str:
        """The name of the root, such as "dataset", that holds the reported object."""
        return str(self.named.chain()[0].key)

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


def find_causes(
    roots: Mapping[str, object], rules: Rules, skipped: Iterable[object] = ()
) -> list[Cause]:
    """Find everything under the roots that `rules` refuse, without looking into `skipped`."""
    return as_if_spawning(_find_causes, roots, rules, [*skipped])


def _find_causes(roots: Mapping[str, object], rules: Rules, done: list[object]) -> list[Cause]:
    causes, finder = Causes(), FaultFinder(rules, done)
    for name, obj in roots.items():
        too_deep = not dump_past_refusals(obj, rules.fresh(), done)
        explained = False
        for fault in finder.faults(name, obj, bounded=too_deep):
            explained = explained or fault.error.cls is RecursionError
            causes.add(fault)
        if too_deep and not explained:
            start = _start_of_nesting(finder.deepest or Node.root(name, obj))
            causes.add(Fault(start, Refusal.of(RecursionError())), kinds.TOO_DEEP)
        done.append(obj)
    return causes.in_order()


def _start_of_nesting(deepest: Node) -> Node:
    """Find the node at which the nesting begins, such as the head of a long linked list.

    The types in the lower half of the path to `deepest` are taken to be the ones that repeat, and
    the result is the first node of such a type. A short path gives the root.
    """
    chain = deepest.chain()
    tail = {type(node.obj) for node in chain[len(chain) // 2 :]}
    return next(node for node in chain if type(node.obj) in tail) if len(chain) > 20 else chain[0]


def plain_causes(survey: Survey) -> list[Cause]:
    """Find what torch's spawn loader could not send among the roots of a survey."""
    if survey.is_clean:
        return []
    causes = find_causes(survey.roots, PlainRules(), survey.skipped)
    for cause in causes:
        cause.is_plain = True
    if causes or survey.first_error is None:
        return causes
    name, error = survey.first_error
    return [unexplained(name, survey.roots[name], error)]


def unexplained(name: str, obj: object, error: Refusal) -> Cause:
    """Make a cause that blames a whole root, for a failed dump in which the walk found no fault."""
    root = Node.root(name, obj)
    kind = kinds.TOO_DEEP if error.cls is RecursionError else kinds.OTHER
    return Cause((kind.name, name), kind, root, root, error)


class FaultFinder:
    """Follows a pickler through objects, and goes on past each failure.

    An object is reduced only once, however many roots lead to it.
    """

    def __init__(self, rules: Rules, skipped: Iterable[object] = ()) -> None:
        self._rules = rules
        # The next four tables are keyed by the id of an object.
        self._seen: dict[int, object] = {id(obj): obj for obj in skipped}
        self._errors: dict[int, Refusal] = {}
        self._reductions: dict[int, Reduction] = {}  # those whose parts are still to be followed
        self._classes: dict[int, Node] = {}
        self.deepest: Node | None = None  # under the latest root

    def faults(self, name: str, root: object, *, bounded: bool = False) -> Iterator[Fault]:
        """Yield each reference to a refused object. Set `bounded` if the graph may have no end.

        A second reference is a fault too, because it may lead the user to another object: two
        instances of one local class are two offenders.
        """
        self.deepest = None
        most_nodes, stopped = len(self._seen) + _MOST_NODES, False
        broken: list[Fault] = []

        def edges(node: Node) -> Iterator[Edge]:
            nonlocal stopped
            if stopped:
                return
            try:
                yield from self._edges(node.obj)
            except Exception as error:  # an iterator in the reduction raised, as it does for pickle
                broken.append(Fault(node, Refusal.of(error)))
            stopped = bounded and (node.depth > _DEEPEST or len(self._seen) > most_nodes)

        for node in graph.walk({name: root}, edges, self._seen, repeated=self._errors):
            if node.step is Step.BINDING and (cls := self._classes.get(id(node.key.owner))):
                # A class attribute is met with the code that reads it, but is typed via its class.
                node.move_under(cls, node.key._replace(start=None))
            if id(node.obj) not in self._errors:
                self.deepest = node
                # This must not wait for `edges`: the very next edge may lead here again, and the
                # walk repeats only what is known by then to be refused.
                self._reduce(node)
            if error := self._errors.get(id(node.obj)):
                yield Fault(node, error)
        yield from broken

    def _reduce(self, node: Node) -> None:
        """Take the pickler's step for a new object, and keep its reduction or its error."""
        obj, cls = node.obj, type(node.obj)
        if cls in CONTAINERS or cls in ATOMS or cls is pickle.PickleBuffer:
            return  # pickle writes these itself
        if issubclass(cls, type):
            self._classes[id(obj)] = node
        try:
            if (reduction := self._rules.reduce(obj)) is not None:
                # It is kept before the veto, since a vetoed object may hold further offenders.
                self._reductions[id(obj)] = reduction
                self._rules.veto(obj, reduction)
        except Exception as error:
            self._errors[id(obj)] = self._rules.refusal(obj, error)

    def _edges(self, obj: object) -> Iterable[Edge]:
        if type(obj) in CONTAINERS:
            return graph.contents(obj)
        if (reduction := self._reductions.pop(id(obj), None)) is None:
            return ()
        variables = self._rules.variables(obj, reduction[2]) if len(reduction) > 2 else None
        if variables is None:
            return _reduction_edges(obj, reduction)
        return [*variables, *_reduction_edges(obj, reduction[:2])]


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
    if state is not None:
        yield from names.edges_to_state(state)
    if appended is not None:
        yield from graph.items(appended)
    if entries is not None:
        yield from graph.pairs(entries)


class _PartNames:
    """Finds the parts of a reduction among the attributes and items of the reduced object."""

    __slots__ = ("_by_id", "_obj")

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
            if type(value) in ATOMS and type(name) is str:
                continue
            if type(name) is not str:
                yield from self.edges_to({name: value}, ".__reduce_ex__(5)[2]")
            elif own.get(name) is value or _is_copy(own.get(name), value):
                yield Step.ATTRIBUTE, name, value
            else:
                yield from self.edges_to(value, f".__reduce_ex__(5)[2][{name!r}]")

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


def _is_copy(original: Any, value: Any) -> bool:
    """Whether `__getstate__` gave a shallow copy of an attribute, so that its path still holds."""
    if type(original) is not type(value) or type(value) not in (list, dict):
        return False
    if type(value) is dict:
        return all(original.get(key) is item for key, item in value.items())
    return len(original) == len(value) and [*map(id, original)] == [*map(id, value)]


class Causes:
    """Groups faults into causes, so that the faults that one edit would fix are reported once.

    An object that is reached by several paths counts once, under the first path that is added.
    """

    def __init__(self) -> None:
        self._found: dict[Hashable, Cause] = {}
        self._counted: set[int] = set()

    def add(self, fault: Fault, kind: Kind | None = None) -> None:
        """Add a fault to the cause that it repeats, or else start a new cause.

        The object to report is usually found by `_object_to_name`. If `kind` is given, the fault's
        own node is reported, with that kind.
        """
        offender = named = fault.node
        if kind is None:
            named, kind = _object_to_name(offender, kinds.of_offender(offender.obj, fault.error))
        if id(named.obj) in self._counted:
            return
        self._counted.add(id(named.obj))
        key = _key(kind, named, offender)
        if key not in self._found and len(self._found) >= _MOST_CAUSES:
            key = kind.name
        if (cause := self._found.get(key)) is None:
            self._found[key] = Cause(key, kind, named, offender, fault.error)
            return
        cause.count += 1
        if len(cause.others) < _MOST_EXAMPLES:
            cause.others.append(named)

    def in_order(self) -> list[Cause]:
        """Return the causes in the order of the attributes and items that lead to them."""
        return sorted(self._found.values(), key=lambda c: [x.order for x in c.named.chain()])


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
