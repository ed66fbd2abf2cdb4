"""Reads and restores a dataset's state, and makes up for two traits of Hugging Face's streams.

The state of a shuffled Hugging Face stream leaves out the samples in its shuffle buffer. And such a
stream keeps a state that it was given, so that every later epoch would start from there too.
"""

from __future__ import annotations

import gc
import itertools
import sys
import types
from collections.abc import Iterator
from typing import Any

from safeloader._inspection.graph import Edge, Node, items, walk
from safeloader._interrupts import raise_if_from_handler
from safeloader._user_code import namespace_of

_LOADED_STATE = "_starting_state_dict"  # the attribute in which a stream keeps it
_MOST_OBJECTS = 50_000
_MOST_PARTS = 256  # of one object. A longer container holds records, or many parts of one kind.


def is_stateful(obj: Any) -> bool:
    """Whether an object has `state_dict` and `load_state_dict`."""
    try:
        return all(callable(getattr(obj, name, None)) for name in ("state_dict", "load_state_dict"))
    except Exception as error:  # a wrapper's `__getattr__` may raise anything
        raise_if_from_handler(error)
        return False


def load_dataset_state(dataset: Any, state: Any) -> None:
    """Give a dataset its saved state.

    A dataset that is its own iterator may accept a state only after `iter()`. So if loading fails
    for such a dataset, it is tried again after `iter()`.
    """
    try:
        dataset.load_state_dict(state)
    except Exception as error:
        raise_if_from_handler(error)
        if not hasattr(type(dataset), "__next__"):
            raise
        iter(dataset)
        dataset.load_state_dict(state)


class HuggingFaceStreams:
    """What has been found of Hugging Face's streams inside one dataset, however it wraps them."""

    def __init__(self) -> None:
        self.has_shuffle_buffer = False
        self._loaded: dict[int, tuple[object, object]] = {}  # by id: a stream, and its state

    def search(self, dataset: object, iterator: object = None) -> None:
        """Look through a dataset, and through its iterator, which may have built a stream."""
        classes = namespace_of(sys.modules.get("datasets.iterable_dataset"))
        if not classes or not (is_stateful(dataset) or is_stateful(iterator)):
            return
        nodes = walk({"dataset": dataset, "iterator": iterator}, _referents)
        for node in itertools.islice(nodes, _MOST_OBJECTS):
            if issubclass(type(node.obj), classes.get("BufferShuffledExamplesIterable", ())):
                self.has_shuffle_buffer = True
            elif issubclass(type(node.obj), classes.get("IterableDataset", ())):
                self._loaded[id(node.obj)] = node.obj, vars(node.obj).get(_LOADED_STATE)

    def forget_loaded_states(self) -> None:
        """Have the streams start their next epoch from the top, unless given a newer state."""
        for stream, state in self._loaded.values():
            if vars(stream).get(_LOADED_STATE) is state:
                setattr(stream, _LOADED_STATE, None)
        self._loaded.clear()


def _referents(node: Node) -> Iterator[Edge]:
    """The edges to all that an object holds, such as a generator's locals, but not to globals."""
    obj = node.obj
    is_globals = type(obj) is dict and ("__builtins__" in obj or "__spec__" in obj)
    if is_globals or issubclass(type(obj), (type, types.ModuleType, types.CodeType)):
        return iter(())
    return items(gc.get_referents(obj)[:_MOST_PARTS])
