"""Reduces the instances that plain pickle would get wrong. There are three kinds:

- Objects of which each process has its own, such as `os.environ` or NumPy's global generator.
  A worker gets its own object in their place.
- A library's sentinels, such as `dataclasses.MISSING`, which are compared by identity.
- Instances whose own methods, such as `__getattr__`, would run while they are still half loaded.
"""

from __future__ import annotations

import collections
import contextvars
import functools
import os
import sys
import types
import weakref
from typing import Any

import torch

from safeloader._compat.loading import collate_fn_map, global_generators
from safeloader._inspection.graph import Reduction, per_class
from safeloader._inspection.parts import (
    attributes_of,
    base_of,
    items_of,
    make,
    seed_of,
    set_attributes,
    set_items,
    written_in_python,
)
from safeloader._snapshot.pickling.making import at_epochs_end
from safeloader._user_code import is_user_module, namespace_of

_HOOKS = {
    *("__reduce__", "__reduce_ex__", "__getstate__", "__setstate__"),
    *("__getnewargs__", "__getnewargs_ex__"),
}
_FILLABLE = {object, dict, list, set, collections.OrderedDict, collections.defaultdict}
_PLAIN_ERRORS = {Exception, ValueError, RuntimeError, TypeError, KeyError, IndexError}


def _process_objects() -> dict[str, object]:
    """The objects of which each process has its own, by name.

    A copy of a global generator would miss the worker's seed.
    """
    return {
        "random": global_generators[0],
        "numpy": global_generators[1],
        "torch": torch.default_generator,
        "environ": os.environ,
        "stdout": sys.stdout,
        "stderr": sys.stderr,
        "collate": collate_fn_map,
        "modules": sys.modules,
        "path": sys.path,
        "argv": sys.argv,
    }


def process_object(name: str) -> object:
    """This process's own object of that name."""
    return _process_objects()[name]


def process_object_names() -> dict[int, str]:
    """The names that `process_object` takes, by the id of the object."""
    return {id(value): name for name, value in _process_objects().items()}


def reduce_sentinel(sentinel: object) -> Reduction | None:
    """Reduce a library's sentinel to its module and name, or return None if it is not a sentinel.

    A sentinel, such as a global `object()` or `MISSING`, is compared by identity, so a copy would
    not do.
    """
    if type(sentinel) is object:
        place = _library_sentinels(len(sys.modules)).get(id(sentinel))
    else:
        module = sys.modules.get(type(sentinel).__module__)
        names = [name for name, value in namespace_of(module).items() if value is sentinel]
        place = (module, names[0]) if names else None
    return (getattr, place) if place and getattr(*place, None) is sentinel else None


@functools.lru_cache(maxsize=1)
def _library_sentinels(_module_count: int) -> dict[int, tuple[Any, str]]:
    """Map the id of each bare `object()` in a library's globals to its module and name.

    The argument is only the cache's key, so that the search is repeated after an import.
    """
    return {
        id(value): (module, name)
        for module in reversed(list(sys.modules.values()))
        for name, value in list(namespace_of(module).items())
        if type(value) is object and not is_user_module(module)
    }


def has_default_pickling(cls: type) -> bool:
    """Whether the class has none of pickle's hooks."""
    return all(_HOOKS.isdisjoint(vars(base)) for base in cls.__mro__[:-1])


@per_class
def _hook_positions(cls: type) -> list[int]:
    hooks = _HOOKS - {"__getnewargs__"} if issubclass(cls, tuple) else _HOOKS
    bases = enumerate(cls.__mro__)
    return [at for at, x in bases if written_in_python(x) and not hooks.isdisjoint(vars(x))]


def hook_owners(cls: type) -> list[type]:
    """The classes, among this one and its bases, that have pickle hooks written in Python."""
    return [cls.__mro__[at] for at in _hook_positions(cls)]


def _native_base(cls: type) -> type:
    """The nearest base that is a standard container or is compiled, such as `dict` or `object`."""
    return next(base for base in cls.__mro__ if base in _FILLABLE or not written_in_python(base))


def is_only_state(cls: type) -> bool:
    """Whether an instance is no more than its attributes and items.

    That holds for a class written in Python, with no pickle hooks, whose native base is `object`, a
    standard container or a common exception.
    """
    base = _native_base(cls)
    written = [each for each in cls.__mro__ if each not in base.__mro__]
    if base is cls or not (base in _FILLABLE or base in _PLAIN_ERRORS):
        return False
    return all(written_in_python(each) and _HOOKS.isdisjoint(vars(each)) for each in written)


def forwards_attributes(cls: type) -> bool:
    """Whether a class that `is_only_state` has a `__getattr__`.

    Pickle looks up `__setstate__` on an instance that is still empty. A `__getattr__` that reads
    `self.inner` then calls itself without end.
    """
    return any("__getattr__" in vars(base) for base in cls.__mro__) and is_only_state(cls)


def loading_runs_own_code(cls: Any) -> bool:
    """Whether unpickling may call the class's own methods before the instance has its attributes.

    For example, pickle fills a subclass of `dict` through its `__setitem__`, and only then sets the
    attributes which that method may need.
    """
    return is_only_state(cls) and (
        _native_base(cls) is not object
        or cls.__new__ is not object.__new__
        or (cls.__setattr__ is not object.__setattr__ and hasattr(cls, "__slots__"))
    )


def reduce_by_parts(obj: Any) -> Reduction:
    """Reduce an instance to its parts, so that loading it runs none of its own code."""
    cls, attributes = type(obj), attributes_of(obj)
    if isinstance(obj, BaseException):
        base = _native_base(cls)
        return _blank_error, (base, cls, obj.args), attributes, None, None, set_attributes
    base = base_of(cls) or object
    return make, (cls, base, seed_of(obj, base)), (items_of(obj), attributes), None, None, fill


def reduce_default_dict(table: Any) -> Reduction | None:
    """Reduce a `defaultdict` whose factory is its own method, as in a vocabulary that grows."""
    is_circular = getattr(table.default_factory, "__self__", None) is table
    return reduce_by_parts(table) if is_circular else None


def _blank_error(base: Any, cls: type, arguments: tuple[Any, ...]) -> Any:
    return base.__new__(cls, *arguments)


def fill(obj: Any, contents: tuple[list[Any], dict[str, Any]]) -> None:
    """Give a blank instance its items and then its attributes, without calling its own methods."""
    set_items(obj, contents[0])
    set_attributes(obj, contents[1])
    if type(obj) is contextvars.ContextVar:  # or its thread's context would keep it for good
        at_epochs_end(set_items, obj, [])
    elif type(obj) is weakref.ref:  # what keeps its object alive in the trainer may not be sent
        at_epochs_end(id, obj())


def is_looked_up(reduction: Any) -> bool:
    """Whether a reduction only names an object that each process has, and so makes no copy."""
    if type(reduction) is str:
        return True
    is_global = reduction[0] is getattr and type(reduction[1][0]) is types.ModuleType
    return is_global or reduction[0] is process_object
