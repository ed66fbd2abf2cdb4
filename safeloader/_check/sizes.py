"""Measures the parts of what a loader sends, for the lint's notes and for when sending is slow."""

from __future__ import annotations

import copyreg
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from safeloader._check.picklers import PICKLE_HOOKS, PlainRun, QuickRun
from safeloader._inspection.graph import Edge, Node, Step, class_attribute, contents, walk
from safeloader._inspection.values import RANDOM_GENERATORS
from safeloader._user_code import namespace_of

Part = tuple[str, int]  # a path such as "dataset.rows", and its bytes

_MOST_NAMED = 3
_MOST_PARTS = 300
_DEEPEST_PART = 6
_LONGEST_SPLIT = 16  # a container with more items is measured as one part


class Measured(NamedTuple):
    """What dumping one part has added to a run."""

    node: Node
    total_bytes: int
    pickled_bytes: int  # without the contents of arrays and tensors
    generators: list[object]  # the random generators in it


def measure(run: PlainRun, roots: Mapping[str, object]) -> Iterator[Measured]:
    """Dump the roots part by part. Nothing is dumped twice, so this costs as much as one dump."""
    nodes = [*itertools.islice(walk(roots, _split, dict(run.skipped)), _MOST_PARTS)]
    holders = dict.fromkeys(node.parent for node in reversed(nodes) if node.parent)
    # A holder goes after all that it holds. Otherwise it would be charged with their bytes.
    for node in [*(node for node in nodes if node not in holders), *holders]:
        total, pickled, generators = run.total_bytes, run.sink.size, len(run.generators)
        run.try_out(node.obj)
        added = run.total_bytes - total, run.sink.size - pickled
        yield Measured(node, *added, run.generators[generators:])


def _split(node: Node) -> list[Edge]:
    """List the items or attributes of an object that can be dumped and measured separately.

    The list is empty for a long container, and for an object that controls its own pickling, since
    that object might leave some of its attributes out.
    """
    obj: Any = node.obj
    cls, own = type(obj), namespace_of(obj)
    if node.depth >= _DEEPEST_PART:
        return []
    if cls in (list, tuple, dict):
        return [*contents(obj)] if len(obj) <= _LONGEST_SPLIT else []
    if own.keys() & PICKLE_HOOKS or not _has_default_pickling(cls):
        return []
    return [(Step.ATTRIBUTE, name, value) for name, value in own.items() if type(name) is str]


def _has_default_pickling(cls: type) -> bool:
    """Whether the class leaves pickling to `object`, so that all of its `__dict__` is pickled."""
    if cls in copyreg.dispatch_table or issubclass(cls, (type, *RANDOM_GENERATORS)):
        return False
    hooks = *PICKLE_HOOKS, "__getattr__"
    is_default = all(class_attribute(cls, hook) is vars(object).get(hook) for hook in hooks)
    return is_default and cls.__module__ != "builtins"


def largest_parts(
    roots: Mapping[str, object], not_pickled: Iterable[object] = (), extra: Iterable[Part] = ()
) -> tuple[Part, ...]:
    """The three parts that take most of the pickle, largest first. This pickles the roots once.

    The contents of arrays do not count, since they go through shared memory and cost little time.

    Args:
        roots: What is sent, by the names that paths start with, such as "dataset".
        not_pickled: Objects under the roots that stay in the trainer, or are shared as they are.
        extra: Other things that are sent, such as globals, which the caller has measured.
    """
    parts = [(x.node.path(), x.pickled_bytes) for x in measure(QuickRun(not_pickled), roots)]
    return largest([*parts, *extra])


def largest(measured: Iterable[Part]) -> tuple[Part, ...]:
    """The three largest parts, without any that has under a hundredth of all the bytes."""
    parts = sorted(measured, key=lambda part: -part[1])
    total = sum(size for _, size in parts)
    return tuple(part for part in parts[:_MOST_NAMED] if part[1] > total / 100)
