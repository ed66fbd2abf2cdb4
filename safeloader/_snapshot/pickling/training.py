"""Decides which attributes of the dataset's objects stay in the trainer, and are not sent.

An attribute stays behind if no worker code reads it, and it either cannot be pickled or holds a
model, an optimizer, a process group or a framework's trainer.

An attribute that worker code does read, and that cannot be pickled, may be a handle that this code
makes on first use. It is then sent as it was before that use: `self._client` as None, for example.
"""

from __future__ import annotations

import functools
import itertools
import threading
import types
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils import data

from safeloader._compat.loading import SUBMODULES
from safeloader._inspection import graph
from safeloader._inspection.graph import Edge, Node, Reduction, Step, Variable
from safeloader._inspection.names import names_used_by, reads
from safeloader._inspection.ownership import is_user_class
from safeloader._inspection.parts import attributes_of, written_in_python
from safeloader._snapshot.pickling import hooks, instances
from safeloader._snapshot.pickling.stand_ins import Withheld
from safeloader._snapshot.program.first_use import UNSET, FirstUse, may_have_settings
from safeloader._snapshot.program.modules import ModuleIndex
from safeloader._snapshot.program.reach import NAMESPACES, Reach, is_indexed
from safeloader._user_code import namespace_of

MODEL, TRAINER, UNPICKLABLE = "a model", "a trainer", "it cannot be pickled"
MADE_AGAIN = "workers make it on first use"
# By the name of a library's class, with its package where the name alone says too little.
_KINDS = {
    **dict.fromkeys(("Trainer", "Fabric", "accelerate.Accelerator", "fastai.Learner"), TRAINER),
    **dict.fromkeys(("mmengine.Runner", "ignite.Engine"), TRAINER),
    **dict.fromkeys(("torch.Optimizer", "torch.LRScheduler"), "an optimizer"),
    **dict.fromkeys(("torch.ProcessGroup", "torch.DeviceMesh"), "a process group"),
    "torch.DistributedDataParallel": "a distributed model",
}
_LEAVES = type, types.ModuleType, torch.Tensor
_FIRST_INSTANCES = 64  # this many instances of each class have all their attributes looked at
_FIRST_ITEMS = 16  # this many items of each container are looked at
_MOST_NODES = 3000
_WHY = (
    "no code that workers were seen to run reads it. Fix: name it in __getitem__ or collate_fn, "
    "or keep what workers need of it in an attribute of its own."
)
_DROPPED = (
    "its class's __getstate__ or __reduce__ drops it, and it cannot be pickled. Fix: keep what "
    'workers need of it in an attribute of its own, or pass pickling="quiet" to go on without it.'
)


class LeftBehind(NamedTuple):
    """An attribute that was not sent."""

    path: str
    reason: str
    owner: object
    name: str
    value: object


@dataclass
class AttributeHints:
    """What earlier pickles of one dataset have shown, as attribute names by class name.

    `suspect` has the attributes that were left behind, which are then checked in every instance.
    `read` has the attributes that were left behind by mistake, since worker code reads them.
    """

    suspect: defaultdict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    read: defaultdict[str, set[str]] = field(default_factory=lambda: defaultdict(set))


class AttributeFilter:
    """Decides which attributes stay behind, in the objects that `roots` holds or leads to.

    One filter serves all the attempts at one pickle. Testing whether an attribute can be pickled is
    slow, so it does that only for suspects, until `thorough` is set after a failed attempt.
    """

    def __init__(
        self,
        roots: Mapping[str, object],
        modules: ModuleIndex,
        can_pickle: Callable[[object], bool],
        hints: AttributeHints,
    ) -> None:
        self._roots, self._modules, self._can_pickle = roots, modules, can_pickle
        self._hints = hints
        self._bound: set[type] = set()
        self._frameworks: set[str] = set()
        self._answers: dict[tuple[type, str], bool] = {}
        self.reach = Reach(modules, by_class=True)
        self.thorough = False
        self.left: list[LeftBehind] = []
        self.goes_on = False  # whether workers do without a dropped attribute that cannot be sent
        self._dropped: set[tuple[type, str]] = set()  # the unread attributes that hooks drop

    def meet_method(self, method: types.MethodType) -> None:
        """Record that the pickle holds this bound method, which workers may therefore call."""
        cls = type(method.__self__)
        self._bound.add(cls)
        self.reach.add_method(cls, method.__func__)

    def applies_to(self, cls: type) -> bool:
        """Whether instances of this class may have attributes left behind.

        They may only if the code that reads their attributes can be followed. This also tells
        `reach` about the class.
        """
        if issubclass(cls, NAMESPACES):
            return True
        if not written_in_python(cls):
            return False
        if self._modules.is_library(cls):
            if _kind_of_class(cls) is TRAINER:
                self._frameworks.add(_package(cls))
            if _package(cls) in self._frameworks:
                self.reach.trusted.add(cls)
            elif cls not in self._bound and not issubclass(cls, data.Dataset):
                self.reach.add_library_class(cls)
                return False
        self.reach.add_class(cls)
        return True

    def apply(self, obj: object, reduction: Any, number: int) -> Any:
        """Return `obj`'s reduction, with a stand-in for each attribute that stays behind.

        `obj` is the `number`th instance of its class. A `reduction` of None means pickle's own.
        """
        if number >= _FIRST_INSTANCES and type(obj).__qualname__ not in self._hints.suspect:
            return reduction
        reduction = reduction or obj.__reduce_ex__(5)
        if type(reduction) is not tuple or len(reduction) < 3:
            return reduction
        return *reduction[:2], self._filter(obj, reduction[2], number), *reduction[3:]

    def reconsider(self) -> bool:
        """End an attempt at the pickle, and return whether another attempt is needed.

        It is needed if an attribute was left behind, and code that the pickler met later reads it.
        """
        self._answers.clear()
        left = {(type(x.owner), x.name) for x in self.left if x.reason is not MADE_AGAIN}
        wrong = [each for each in left | self._dropped if self._is_read(*each)]
        for cls, name in wrong:
            self._hints.read[cls.__qualname__].add(name)
        self._dropped.clear()
        return bool(wrong)

    def restored(self, obj: object, dropped: dict[str, Any]) -> dict[str, Any]:
        """Of the attributes that an object's hook drops, return those that workers need.

        If the user's hook drops one that worker code reads and that cannot be sent, its value is a
        stand-in, since going on without it might change the samples.
        """
        cls, found, is_users = type(obj), {}, hooks.has_users_hook(type(obj))
        for name, value in dropped.items():
            if is_users and not self._is_read(cls, name):
                self._dropped.add((cls, name))
            elif type(value) in graph.ATOMS:
                found[name] = value
            elif is_users and FirstUse(self.reach.functions).before_first_use(name, {}, cls):
                continue
            elif (is_users or not training_kind(value)) and self._can_pickle(value):
                found[name] = value
            elif is_users and not self.goes_on:
                found[name] = Withheld(f"{self._path_of(obj)}.{name}", _DROPPED)
        return found

    def _filter(self, obj: object, state: Any, number: int) -> Any:
        """Return `obj`'s pickled state, with the attributes that stay behind replaced."""
        if type(state) is tuple:
            return tuple(self._filter(obj, part, number) for part in state)
        if type(state) is not dict:
            return state
        cls, replaced = type(obj), {}
        suspects = self._hints.suspect.get(cls.__qualname__, ())
        for name, value in state.items() if len(state) <= _MOST_NODES else ():
            if type(value) in graph.ATOMS or not _is_attribute(obj, name, value):
                continue
            if name == SUBMODULES and issubclass(cls, torch.nn.Module):
                if self._is_only_bound(cls) and not self._is_read(cls, name):
                    replaced[name] = self._filter(obj, dict(value), number)
            elif number < _FIRST_INSTANCES or name in suspects:
                reason = self._reason(obj, name, value, self.thorough or name in suspects)
                if reason:
                    replaced[name] = self._leave(obj, name, value, reason)
                elif self.thorough or name in suspects:
                    replaced |= self._before_first_use(obj, name, state)
        if not replaced:
            return state
        return {name: x for name, x in {**state, **replaced}.items() if x is not UNSET}

    def _before_first_use(self, obj: object, name: str, state: dict[str, Any]) -> dict[str, Any]:
        """The attributes to send in place of an unpicklable handle that workers would make again.

        For `if self.db is None: self.db = connect()`, that is `{"db": None}`. A dict that workers
        fill as a cache loses its unpicklable entries, and a `threading.local` is sent empty. The
        result is empty if nothing is to be replaced.
        """
        value, making = state[name], FirstUse(self.reach.functions)
        reset = making.before_first_use(name, state, type(obj))
        if reset and is_user_class(type(value)) and may_have_settings(value):
            return {}
        is_cache = not reset and type(value) is dict and making.is_filled(name)
        own = attributes_of(value) if type(value) is threading.local else None
        is_local = own is not None and all(making.before_first_use(x, own, object) for x in own)
        if not (reset or is_cache or is_local) or self._can_pickle(value):
            return {}
        self._leave(obj, name, value, MADE_AGAIN)
        if is_cache:
            return {name: {key: x for key, x in value.items() if self._can_pickle(x)}}
        return reset or {name: _NewLocal()}

    def _reason(self, obj: object, name: str, value: object, try_pickling: bool) -> str | None:
        """The reason why this attribute stays behind, such as "a model", or None if it is sent."""
        if issubclass(type(value), threading.Thread) and not is_user_class(type(value)):
            bases = (base for base in type(obj).__mro__ if not is_user_class(base))
            if any(name in names_used_by(base) for base in bases):
                return MADE_AGAIN  # a library's own thread does not run in a forked worker either
        kind = training_kind(value, 2)
        if not (kind or try_pickling) or self._is_read(type(obj), name):
            return None
        if kind and (kind is not MODEL or not self._may_be_a_sample(obj)):
            return kind
        return UNPICKLABLE if try_pickling and not self._can_pickle(value) else None

    def _leave(self, obj: object, name: str, value: object, reason: str) -> Withheld:
        """Record that an attribute stays behind, and return the stand-in that takes its place."""
        path = f"{self._path_of(obj)}.{name}"
        self._hints.suspect[type(obj).__qualname__].add(name)
        self.left.append(LeftBehind(path, reason, obj, name, value))
        return Withheld(path, _WHY)

    def _path_of(self, obj: object) -> str:
        node = self._nodes.get(id(obj)) or self._inner_nodes.get(id(obj))
        return node.path() if node else type(obj).__name__

    def _is_read(self, cls: type, name: str) -> bool:
        """Whether worker code may read this attribute on an instance of `cls`."""
        if (cls, name) not in self._answers:
            self._is_only_bound(cls)  # this fills `reach.only_bound`, which `is_read` depends on
            known = name in self._hints.read.get(cls.__qualname__, ())
            self._answers[cls, name] = known or self.reach.is_read(cls, name)
        return self._answers[cls, name]

    def _is_only_bound(self, cls: type) -> bool:
        """Whether the roots hold instances of `cls` only as the `self` of methods or closures.

        An example is a data module that is there only because `collate_fn=self.collate`.
        """
        return bool(self._nodes) and cls in self.reach.only_bound

    def _may_be_a_sample(self, obj: object) -> bool:
        """Whether `obj` may go back to the trainer in a batch, where all of it would be read."""
        cls, node = type(obj), self._nodes.get(id(obj))
        if cls in self._bound or cls in self.reach.trusted or callable(obj) or is_indexed(cls):
            return False
        return node is None or any(type(each.obj) in graph.CONTAINERS for each in node.upwards())

    @functools.cached_property
    def _nodes(self) -> dict[int, Node]:
        """The objects near the roots, by id. The walk also fills `reach.only_bound`."""
        bound: set[type] = set()
        held = set(map(type, self._roots.values()))

        def edges(node: Node) -> Iterator[Edge]:
            for step, key, child in self._edges(node, type(node.obj) in bound):
                is_self = key == "__self__" or (step is Step.BINDING and key.name == "self")
                (bound if is_self else held).add(type(child))
                yield step, key, child

        found = self._walk(edges)
        self.reach.only_bound |= bound - held
        return found

    @functools.cached_property
    def _inner_nodes(self) -> dict[int, Node]:
        """Like `_nodes`, but including the objects inside models and frameworks' trainers."""
        return self._walk(lambda node: self._edges(node, True))

    def _walk(self, edges: Callable[[Node], Iterator[Edge]]) -> dict[int, Node]:
        nodes = itertools.islice(graph.walk(self._roots, edges), _MOST_NODES)
        return {id(node.obj): node for node in nodes}

    def _edges(self, node: Node, into_training: bool) -> Iterator[Edge]:
        """Yield the edges to what an object holds, or to the variables of the user's function.

        Models and other training objects are looked into only with `into_training`.
        """
        obj = node.obj
        if type(obj) is types.FunctionType:
            if not self._modules.of_namespace(obj.__globals__).library:
                yield from _variables(obj)
        elif not issubclass(type(obj), _LEAVES) and (into_training or not training_kind(obj)):
            yield from graph.contents(obj, _FIRST_ITEMS)
            yield from (e for e in graph.attributes(obj) if type(e[2]) not in graph.ATOMS)


class _NewLocal:
    """Unpickles as an empty `threading.local`."""

    def __reduce__(self) -> Reduction:
        return threading.local, ()


def training_kind(value: Any, depth: int = 0) -> str | None:
    """Say what kind of training object a value is, such as "a model" or "an optimizer", or None.

    A module counts as a model only if some parameter requires gradients. Containers are searched
    `depth` levels deep, so with a depth of 1 a list of optimizers is "an optimizer" too.
    """
    cls = type(value)
    if cls in graph.CONTAINERS:
        items = graph.contents(value, _FIRST_ITEMS) if depth else ()
        return next(filter(None, (training_kind(item, depth - 1) for _, _, item in items)), None)
    if kind := _kind_of_class(cls):
        return kind
    if issubclass(cls, torch.nn.Module) and SUBMODULES in namespace_of(value):
        weights = torch.nn.Module.named_parameters(value)
        return MODEL if any(weight.requires_grad for _, weight in weights) else None
    return None


@graph.per_class
def _kind_of_class(cls: type) -> str | None:
    """The entry of `_KINDS` for this class or a base, unless the user wrote the class so named."""
    for base in cls.__mro__:
        kind = _KINDS.get(base.__name__) or _KINDS.get(f"{_package(base)}.{base.__name__}")
        if kind and not is_user_class(base):
            return kind
    return None


def _variables(function: types.FunctionType) -> Iterator[Edge]:
    """Yield an edge to each variable that a function captures, and each global that it reads."""
    for name, value in graph.captured(function).items():
        suffix = f".__closure__[{function.__code__.co_freevars.index(name)}].cell_contents"
        yield Step.BINDING, Variable(function, name, "", suffix), value
    for name in filter(function.__globals__.__contains__, reads(function.__code__).globals):
        yield Step.BINDING, Variable(function, name, "", name, ""), function.__globals__[name]


def _is_attribute(obj: object, name: object, value: object) -> bool:
    """Whether an entry of the pickled state is the object's attribute of that name."""
    own = namespace_of(obj)
    if type(name) is not str:
        return False
    submodules = own.get(SUBMODULES, {}) if issubclass(type(obj), torch.nn.Module) else {}
    if own.get(name) is value or (name in submodules and submodules[name] is value):
        return True
    return type(graph.class_attribute(type(obj), name)) is types.MemberDescriptorType


def _package(cls: type) -> str:
    return str(cls.__module__).partition(".")[0]


class _Undistributed(DistributedDataParallel):
    """A worker's copy of a distributed model. It has no process group, and runs the model alone."""

    def __init__(self, module: torch.nn.Module) -> None:
        torch.nn.Module.__init__(self)
        self.module, self.training = module, module.training

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def __reduce__(self) -> Reduction:
        return reduce_distributed(self)


def reduce_distributed(model: DistributedDataParallel) -> Reduction:
    """Reduce a distributed model that worker code reads to the model inside it."""
    return instances.reduce_by_parts(_Undistributed(model.module))
