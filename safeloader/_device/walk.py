"""Finds the tensors in a batch of any shape, and rebuilds the batch around their replacements.

A batch is whatever the user's `collate_fn` returns: a dict, a named tuple, a dataclass, a library's
own container, or any nesting of these. The walk needs no list of such types. It sees every object
as the items of a built-in container, if it is one, plus its attributes. A container that is written
in Python, such as a `UserDict`, keeps its items in an attribute and so needs nothing special.

`Rebuilder` keeps three promises:

- The original is not changed. With `num_workers=0`, it may be an object that the dataset keeps.
- Types are kept. Items and attributes are set past a class's own hooks, so a frozen dataclass or a
  read-only dict is rebuilt too.
- An object that is met twice is rebuilt once, so shared parts stay shared and cycles end.
"""

from __future__ import annotations

import contextlib
import copy
import enum
import types
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

_SCALARS = frozenset({str, int, float, bool, bytes, type(None)})
_NOT_DATA = (type, types.ModuleType, types.FunctionType, types.MethodType, enum.Enum, np.generic)
_BUILT_IN = (list, tuple, set, frozenset, deque)

UNHANDLED: Any = object()


def objects_in(value: object) -> Iterator[object]:
    """Yield each object that can be reached from `value` through items and attributes, once."""
    seen: dict[int, object] = {}  # keeps the objects alive, so that no id is used twice
    stack = [value]
    while stack:
        item = stack.pop()
        if type(item) in _SCALARS or id(item) in seen or isinstance(item, _NOT_DATA):
            continue
        seen[id(item)] = item
        yield item
        if type(item) is list or type(item) is tuple:  # the usual cases need no search
            stack += item
        elif type(item) is not torch.Tensor or vars(item):
            stack += (*(child for _, child in _items(item)), *attributes(item).values())


def tensors_in(value: object) -> Iterator[torch.Tensor]:
    """Yield each tensor among `objects_in(value)`."""
    return (item for item in objects_in(value) if isinstance(item, torch.Tensor))


def holds_tensor(value: object) -> bool:
    """Tell whether any tensor can be reached from `value` through items and attributes."""
    return next(tensors_in(value), None) is not None


def attributes(value: object) -> dict[str, Any]:
    """Return what the object has in `__dict__` and `__slots__`, without running its own hooks."""
    found: dict[str, Any] = {}
    with contextlib.suppress(AttributeError):
        own = object.__getattribute__(value, "__dict__")
        found.update(() if own is value else own)  # a dict may be its own `__dict__`
    for cls in type(value).__mro__:
        for name, member in vars(cls).items() if "__slots__" in vars(cls) else ():
            if isinstance(member, types.MemberDescriptorType):
                with contextlib.suppress(AttributeError):
                    found[name] = member.__get__(value)
    return found


def shallow_copy(value: Any) -> Any:
    """Return a new object with the same items and attributes, even where `copy.copy` fails."""
    try:
        clone = copy.copy(value)
    except (TypeError, KeyError, RecursionError):
        clone = value  # its constructor takes other arguments, or its __getattr__ needs state
    if clone is value:
        base: Any = next(cls for cls in (dict, list, object) if isinstance(value, cls))
        clone = base.__new__(type(value))
        if base is not object:
            base.__init__(clone, value)
    copied = attributes(clone)
    for name, attribute in attributes(value).items():
        if name not in copied:  # left out by __getstate__, which copy uses too
            object.__setattr__(clone, name, attribute)
    return clone


class Rebuilder:
    """Rebuilds one batch, with some of its values replaced. A subclass defines `replace`.

    `replace` sees each value first. If it returns `UNHANDLED`, the value is taken apart, and its
    items and attributes are rebuilt in the same way.
    """

    def __init__(self) -> None:
        # The original and its result, by the original's id. Keeping the original keeps its id.
        self._done: dict[int, tuple[object, Any]] = {}

    def replace(self, value: Any) -> Any:
        """Return what takes the place of `value`, or `UNHANDLED` to have it taken apart."""
        raise NotImplementedError

    def rebuild(self, value: Any) -> Any:
        """Return `value` with the replacements made. An object met twice is rebuilt once."""
        if type(value) in _SCALARS or isinstance(value, _NOT_DATA):
            return value
        if id(value) not in self._done:
            result = self.replace(value)
            self._done[id(value)] = value, self.take_apart(value) if result is UNHANDLED else result
        return self._done[id(value)][1]

    def take_apart(self, value: Any) -> Any:
        """Rebuild the items and attributes of `value`, without offering it to `replace`."""
        # Plain lists and dicts are the usual case, and need no search for attributes. Each is
        # recorded before it is filled, since its items may point back to it.
        if type(value) is list:
            items: list[Any] = []
            self._done[id(value)] = value, items
            items += map(self.rebuild, value)
            return items
        if type(value) is dict:
            entries: dict[Any, Any] = {}
            self._done[id(value)] = value, entries
            entries.update((key, self.rebuild(item)) for key, item in value.items())
            return entries
        frozen = isinstance(value, tuple | set | frozenset | types.MappingProxyType)
        return self._remake(value) if frozen else self._refill(value)

    def carry_attributes(self, source: object, target: object) -> None:
        """Give `target` the rebuilt attributes of `source`."""
        for name, attribute in attributes(source).items():
            object.__setattr__(target, name, self.rebuild(attribute))

    def _refill(self, value: Any) -> Any:
        """Rebuild a mutable object, by copying it and setting the parts that have changed."""
        if not holds_tensor(value):
            return value
        clone = shallow_copy(value)
        self._done[id(value)] = value, clone  # before its parts, which may point back to it
        # A container written in Python keeps its items in an attribute that the copy may share.
        for name, attribute in attributes(clone).items():
            if (moved := self.rebuild(attribute)) is not attribute:
                object.__setattr__(clone, name, moved)
        for key, item in list(_items(clone)):
            if (moved := self.rebuild(item)) is not item:
                _setter(clone)(key, moved)
        return clone

    def _remake(self, value: Any) -> Any:
        """Rebuild a tuple, a set or a mapping proxy, by making a new object from the new items."""
        old = dict(_items(value))
        new = {key: self.rebuild(item) for key, item in old.items()}
        if all(new[key] is old[key] for key in old) and not holds_tensor(attributes(value)):
            return value
        cls = type(value)
        if cls is types.MappingProxyType:
            return cls(new)
        # A tuple that is defined in C, such as the result of `torch.max`, has `n_fields`, and only
        # its own class can make it.
        if isinstance(value, tuple) and not hasattr(cls, "n_fields"):
            clone = tuple.__new__(cls, new.values())  # named tuples and other subclasses alike
        else:
            clone = cls(list(new.values()))
        self.carry_attributes(value, clone)
        return clone


def _items(value: Any) -> Iterator[tuple[Any, Any]]:
    """Return the keys or indices of a built-in container, each with its item. Others have none."""
    if isinstance(value, dict):
        return iter(dict.items(value))
    if isinstance(value, types.MappingProxyType):
        return iter(value.items())
    if isinstance(value, _BUILT_IN):
        return enumerate(value)
    if isinstance(value, np.ndarray) and value.dtype == object:
        return np.ndenumerate(value)
    return iter(())


def _setter(container: Any) -> Callable[[Any, Any], None]:
    """Return a function that replaces an item of the container.

    It is the built-in type's own method, since a subclass may forbid setting or do more besides.
    """
    base: Any = next(cls for cls in (dict, list, deque, np.ndarray) if isinstance(container, cls))
    setter: Callable[[Any, Any], None] = base.__setitem__.__get__(container)
    return setter
