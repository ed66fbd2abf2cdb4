"""Finds the random generators that a dataset's code can draw from, and gives each a name.

With `seeding="batch"`, a generator's seed depends on its name, such as `dataset.transform.rng`.
Saved states and users' results depend on those names, so a generator's name must stay the same from
release to release. There are therefore two searches:

1. The *near* search follows attributes, items, closures and the globals that methods name, and only
   the first few records of a container. Its edges and limits decide names, and must never change.
2. The *full* search follows everything, from the dataset and from all the globals and class
   attributes that its code reaches. It names the generators that the first has missed. Walking a
   million records in Python takes seconds, so the garbage collector's lists of references first
   show whether there is any such generator.
"""

from __future__ import annotations

import collections
import gc
import itertools
import logging
import random
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from safeloader._compat.loading import global_generators
from safeloader._inspection import parts
from safeloader._inspection.graph import (
    ATOMS,
    Edge,
    Node,
    Step,
    Variable,
    attributes,
    captured,
    class_attribute,
    contents,
    items,
    per_class,
    walk,
)
from safeloader._inspection.names import reads
from safeloader._inspection.ownership import is_user_class, is_users, user_methods
from safeloader._inspection.values import RANDOM_GENERATORS
from safeloader._snapshot.pickling.stand_ins import StandIn
from safeloader._snapshot.program.modules import ModuleIndex
from safeloader._snapshot.program.reach import Reach
from safeloader._user_code import is_user_module, namespace_of

_SEEDABLE = (*RANDOM_GENERATORS, np.random.BitGenerator)
_LEAVES = (*RANDOM_GENERATORS, type, types.ModuleType, torch.Tensor, np.ndarray, logging.Logger)
_PARTS = (*RANDOM_GENERATORS, torch.utils.data.Dataset, torch.nn.Module)
_MOST_OBJECTS = 50_000
_MOST_ITEMS = 256  # read from a container, unless `_is_part` holds for one of them
_MOST_RECORDS = 16  # of one type in one container


def near_generators(roots: Mapping[str, object]) -> dict[str, Node]:
    """Run the near search, and return the generators by name, except the three global ones."""
    nodes = itertools.islice(walk(roots, _near_edges), _MOST_OBJECTS)
    return {x.path(): x for x in nodes if _is_own_generator(x.obj, RANDOM_GENERATORS)}


def all_generators(roots: Mapping[str, object]) -> dict[str, Node]:
    """Every generator that code under these roots can get to, by its name."""
    found = near_generators(roots)
    known = {id(node.obj) for node in found.values()}
    search, reach, everything = _Search(), Reach(ModuleIndex(None)), dict(roots)
    fresh = [*roots.values()]
    reach.widen()
    while fresh:  # the classes and functions that are found may read further globals
        definitions, classes = search.definitions_under(fresh)
        reach.add_instances_of(classes)
        reach.add(definitions)
        reach.follow()
        new = {name: x for name, x in sorted(reach.labels.items()) if name not in everything}
        everything |= new
        fresh = [*new.values()]
    if missing := search.generators - known:
        for node in walk(everything, _all_edges):
            if id(node.obj) in missing:
                found[node.path()] = node
    return found


def _is_own_generator(obj: object, kinds: tuple[type, ...]) -> bool:
    is_global = obj is torch.default_generator or any(obj is each for each in global_generators)
    return issubclass(type(obj), kinds) and not (is_global or isinstance(obj, random.SystemRandom))


# ---- The full search ----


class _Search:
    """Finds the ids of all generators under some objects, breadth first.

    It reads plain containers with `gc.get_referents`, so that no Python code runs for each of them.
    """

    def __init__(self) -> None:
        self.generators: set[int] = set()
        self._seen: dict[int, object] = {}

    def definitions_under(self, objects: list[Any]) -> tuple[list[Any], list[type]]:
        """Search these objects. Return the definitions in them, and the classes of instances."""
        definitions, classes = [], set()
        while objects:
            kinds = {*map(type, objects)} - ATOMS
            if tensors := {cls for cls in kinds if issubclass(cls, torch.Tensor)}:  # often many
                objects = [obj for obj in objects if type(obj) not in tensors]
            # A tuple or a dict that the collector does not track holds only plain values.
            tracked = [*filter(gc.is_tracked, objects)]
            if rare := {cls for cls in kinds if issubclass(cls, (np.ndarray, *_SEEDABLE))}:
                tracked += itertools.compress(objects, map(rare.__contains__, map(type, objects)))
            level = dict(zip(map(id, tracked), tracked, strict=True))
            for key in level.keys() & self._seen.keys():
                del level[key]
            self._seen |= level
            classes |= kinds
            special = {cls for cls in kinds if _is_special(cls)}
            is_special = [*map(special.__contains__, map(type, level.values()))]
            plain = itertools.compress(level.values(), map(False.__eq__, is_special))
            objects = gc.get_referents(*plain)
            for obj in itertools.compress(level.values(), is_special):
                if _is_own_generator(obj, _SEEDABLE):
                    self.generators.add(id(obj))
                elif issubclass(type(obj), (type, types.FunctionType, types.ModuleType)):
                    definitions.append(obj)
                objects += [child for _, _, child in _all_edges(Node.root("", obj))]
        return definitions, [*classes]


@per_class
def _is_special(cls: type) -> bool:
    """Whether the full search must read this class's instances with `_all_edges`.

    For these classes, `gc.get_referents` would miss what an instance holds, or lead to objects that
    must not be searched, such as a function's globals.
    """
    return issubclass(
        cls, (*_LEAVES, *_SEEDABLE, types.FunctionType, StandIn, torch.utils.data.DataLoader)
    ) or (parts.base_of(cls) is None)


def _all_edges(node: Node) -> Iterator[Edge]:
    """Yield the edges that the full search follows from an object."""
    obj: Any = node.obj
    cls = type(obj)
    if issubclass(cls, np.ndarray) and obj.dtype == object:
        yield from items(obj.flat, Step.MEMBER)
    elif issubclass(cls, (*_LEAVES, *_SEEDABLE, StandIn, torch.utils.data.DataLoader)):
        return
    elif cls is types.FunctionType:
        yield from _function_edges(obj)
        yield from attributes(obj)
    elif cls is parts.CACHED_FUNCTION:
        yield from items([result for _, _, result in parts.cache_entries(obj)], Step.VALUE)
    else:
        yield from parts.edges_of(obj)


# ---- The near search ----


def _near_edges(node: Node) -> Iterator[Edge]:
    """Yield the edges that the near search follows from an object. They must never change."""
    obj: Any = node.obj
    if issubclass(type(obj), (*_LEAVES, StandIn)):
        return
    own = {name: value for _, name, value in attributes(obj)}
    shared = {name: class_attribute(type(obj), name) for name in _class_part_names(type(obj))}
    for name, value in {**shared, **own}.items():
        if type(value) not in ATOMS and name != "__dict__":
            yield Step.ATTRIBUTE, name, value
    if type(obj) is types.FunctionType:
        yield from _function_edges(obj)
    if is_users(obj):
        yield from _globals(obj)
    first = [*contents(obj, _MOST_ITEMS)]
    has_parts = any(_is_part(type(item)) for _, _, item in first)
    records: collections.Counter[type] = collections.Counter()
    for edge in contents(obj, _MOST_OBJECTS) if has_parts else first:
        cls = type(edge[2])
        records[cls] += 1
        if records[cls] <= _MOST_RECORDS or _is_part(cls):
            yield edge


def _function_edges(function: types.FunctionType) -> Iterator[Edge]:
    """Yield the edges to a function's captured variables and default arguments."""
    for name, value in captured(function).items():
        cell = function.__code__.co_freevars.index(name)
        yield Step.INTERNAL, f".__closure__[{cell}].cell_contents", value
    yield Step.ATTRIBUTE, "__defaults__", function.__defaults__
    yield Step.ATTRIBUTE, "__kwdefaults__", function.__kwdefaults__


def _globals(obj: Any) -> Iterator[Edge]:
    """Yield edges to the globals that may hold a generator and that this object's code names.

    The code is the function itself, or the user's methods of the object, except `__init__`. A
    global of another of the user's modules counts too, as in `utils.rng`.
    """
    for function in [obj] if type(obj) is types.FunctionType else user_methods(type(obj)):
        if function.__code__.co_name == "__init__":
            continue
        code, scope = function.__code__, function.__globals__
        bare, dotted = reads(code).globals, sorted(reads(code).attributes)
        found = [(scope, name) for name in bare if name in scope]
        for value in [scope[name] for _, name in found]:
            if type(value) is types.ModuleType and is_user_module(value):
                space = namespace_of(value)
                found += [(space, name) for name in dotted if name in space]
        for space, name in found:
            if _may_hold_a_generator(space[name]):
                start = str(space.get("__name__")).replace("__mp_main__", "__main__")
                variable = Variable(function, name, "global", f".{name}", start)
                yield Step.BINDING, variable, space[name]


def _may_hold_a_generator(value: Any) -> bool:
    """Whether the near search should look inside this value for a random generator.

    It looks inside generators, datasets, callables such as transforms, and short containers that
    hold any of these.
    """
    cls = type(value)
    if cls in (dict, list, tuple):
        items = value.values() if cls is dict else value
        return len(value) <= _MOST_ITEMS and any(callable(x) or _is_part(type(x)) for x in items)
    return _is_part(cls) or (callable(value) and not issubclass(cls, type))


@per_class
def _is_part(cls: type) -> bool:
    """Whether an instance is a generator, a dataset or a transform, and so not a record."""
    is_transform = class_attribute(cls, "__call__") and not class_attribute(cls, "__len__")
    return issubclass(cls, _PARTS) or bool(is_transform)


@per_class
def _class_part_names(cls: type) -> list[str]:
    """The class attributes that are generators, or in the user's classes, transforms."""
    return [
        name
        for base in cls.__mro__
        for name, value in vars(base).items()
        if issubclass(type(value), RANDOM_GENERATORS)
        or (
            is_user_class(base)
            and class_attribute(type(value), "__get__") is None
            and _may_hold_a_generator(value)
        )
    ]
