"""Finds the random generators that a dataset holds, without visiting all of its records."""

from __future__ import annotations

import collections
import itertools
import logging
import random
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from safeloader._inspect.graph import (
    ATOMS,
    attributes,
    captured,
    class_attribute,
    contents,
    per_class,
    walk,
)
from safeloader._inspect.paths import Edge, Node, Step

RANDOM_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_LEAVES = (*RANDOM_GENERATORS, type, types.ModuleType, torch.Tensor, np.ndarray, logging.Logger)
_PARTS = (*RANDOM_GENERATORS, torch.utils.data.Dataset, torch.nn.Module)
_MOST_OBJECTS = 50_000
_MOST_ITEMS = 256  # of a container with no part among them
_MOST_RECORDS = 16  # of one type in one container


def random_generators(roots: Mapping[str, object]) -> dict[str, Any]:
    """The generators under the roots by their shortest paths, less the three global ones.

    It follows attributes, items, bound methods, partials and closures. In a container it visits
    each dataset and transform, but only the first few records.
    """
    methods: list[Any] = [random.random, np.random.rand]
    shared = {id(torch.default_generator), *(id(method.__self__) for method in methods)}
    return {
        node.path(): node.obj
        for node in itertools.islice(walk(roots, _edges), _MOST_OBJECTS)
        if issubclass(type(node.obj), RANDOM_GENERATORS)
        and not issubclass(type(node.obj), random.SystemRandom)
        and id(node.obj) not in shared
    }


def _edges(node: Node) -> Iterator[Edge]:
    obj: Any = node.obj
    if issubclass(type(obj), _LEAVES):
        return
    own = {name: value for _, name, value in attributes(obj)}
    for name, value in {**_class_generators(type(obj)), **own}.items():
        if type(value) not in ATOMS and name != "__dict__":
            yield Step.ATTRIBUTE, name, value
    if type(obj) is types.FunctionType:
        for name, value in captured(obj).items():
            cell = obj.__code__.co_freevars.index(name)
            yield Step.INTERNAL, f".__closure__[{cell}].cell_contents", value
        yield Step.ATTRIBUTE, "__defaults__", obj.__defaults__
        yield Step.ATTRIBUTE, "__kwdefaults__", obj.__kwdefaults__
    first = [*contents(obj, _MOST_ITEMS)]
    has_parts = any(_is_part(type(item)) for _, _, item in first)
    records: collections.Counter[type] = collections.Counter()
    for edge in contents(obj, _MOST_OBJECTS) if has_parts else first:
        cls = type(edge[2])
        records[cls] += 1
        if records[cls] <= _MOST_RECORDS or _is_part(cls):
            yield edge


@per_class
def _is_part(cls: type) -> bool:
    """Whether an instance is a generator, a dataset or a transform, and so not a record."""
    is_transform = class_attribute(cls, "__call__") and not class_attribute(cls, "__len__")
    return issubclass(cls, _PARTS) or bool(is_transform)


def _class_generators(cls: type) -> dict[str, Any]:
    return {name: class_attribute(cls, name) for name in _class_generator_names(cls)}


@per_class
def _class_generator_names(cls: type) -> list[str]:
    members = (item for base in cls.__mro__ for item in vars(base).items())
    return [name for name, value in members if issubclass(type(value), RANDOM_GENERATORS)]
