"""Undoes what reading a dataset in the trainer has changed.

A probe and the benchmark both read samples in the trainer, where the user expects no
sample to be read. Reading may open a file, fill a cache, advance a random generator or edit an
array in place, and workers would then be sent the changed dataset. So `unchanged` walks the dataset
first, notes how to restore each object that it finds, and does so afterwards.

It does not look inside a library's objects, which other code may be using, except for their random
generators. Nor can it undo what has left the process, such as a write to a file.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import io
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils import data

from safeloader._batches import seeding
from safeloader._inspection.changes import Saved
from safeloader._inspection.graph import Edge, Node, Step, captured, contents, items, walk
from safeloader._inspection.names import names_in
from safeloader._inspection.ownership import is_user_class, is_users, methods
from safeloader._inspection.parts import ABSENT, COLLECTIONS, attributes_of
from safeloader._inspection.values import RANDOM_GENERATORS
from safeloader._machine.resources import free_memory
from safeloader._snapshot.program.generators import all_generators
from safeloader._user_code import is_user_module


@contextlib.contextmanager
def unchanged(dataset: object, *, thorough: bool = False) -> Iterator[None]:
    """Restore the global random generators and the dataset's contents when the block ends.

    The contents are the dataset's attributes, containers, random generators and file positions.
    With `thorough`, they also include the globals and class attributes that the user's code names,
    and the elements of arrays. Arrays are copied for the time of the block, as far as they fit in a
    quarter of the free memory.
    """
    roots = {"dataset": dataset}
    found = [node.obj for node in walk(roots, _all_parts if thorough else _restorable_parts)]
    generators = seeding.global_generators() + [x for x in found if type(x) in RANDOM_GENERATORS]
    if thorough:
        generators += [node.obj for node in all_generators(roots).values()]
    with contextlib.ExitStack() as stack:
        stack.callback(seeding.set_states, seeding.get_states(generators), generators)
        arrays = _array_restorers(found) if thorough else ()
        for restore in filter(None, [*arrays, *map(_restorer, found)]):
            stack.callback(restore)
        yield


@dataclass
class _Global:
    """A name in one of the user's modules, with the value that it has now."""

    namespace: dict[str, Any]
    name: str
    value: object  # or `ABSENT`

    def restore(self) -> None:
        if self.value is ABSENT:
            self.namespace.pop(self.name, None)
        else:
            self.namespace[self.name] = self.value


def _restorable_parts(node: Node) -> Iterator[Edge]:
    """Yield edges to an object's items, and to its attributes if those may be restored."""
    yield from contents(node.obj)
    if type(node.obj) is types.MethodType:
        yield Step.ATTRIBUTE, "__self__", node.obj.__self__
    elif _may_restore_attributes(type(node.obj)):
        yield from items(attributes_of(node.obj).values())


def _all_parts(node: Node) -> Iterator[Edge]:
    """The edges to what an object holds, and also to its code and to what that code names."""
    obj: Any = node.obj
    yield from _restorable_parts(node)
    if type(obj) is _Global:
        yield from items([obj.value])
    elif type(obj) is functools.partial:
        yield from items([obj.func, obj.args, obj.keywords])
    elif type(obj) is types.MethodType:
        yield from items([obj.__func__])
    elif not is_users(obj):
        return
    elif type(obj) is types.FunctionType:
        yield from items([*_globals_of(obj), *captured(obj).values(), obj.__defaults__])
    elif issubclass(type(obj), type):
        yield from items([*attributes_of(obj).values(), *methods(obj), *obj.__bases__])
    else:
        yield Step.CLASS, None, type(obj)


def _globals_of(function: types.FunctionType) -> Iterator[_Global]:
    """Yield the globals that a function may read or set, with their present values.

    They are sought in the function's own module, and in each user module that the function names.
    So `settings.LIMIT` yields `LIMIT` from the module `settings`.
    """
    namespaces = [function.__globals__]
    for namespace in namespaces:  # the loop appends to this list
        for name in names_in(function.__code__):
            value = namespace.get(name, ABSENT)
            if type(value) is types.ModuleType:
                if is_user_module(value) and not any(vars(value) is x for x in namespaces):
                    namespaces.append(vars(value))
            # A name that a package lacks may be a submodule that is imported later, and must stay.
            elif value is not ABSENT or "__path__" not in namespace:
                yield _Global(namespace, name, value)


def _array_restorers(objects: list[object]) -> Iterator[Callable[[], None]]:
    """Copy each writable array and tensor, smallest first, and yield what puts its contents back.

    Memory that is shared with a file or with other processes is left alone: others may write to it.
    """
    arrays: dict[object, Any] = {}
    for obj in objects:
        if type(obj) is np.ndarray:
            if obj.flags.writeable and not (obj.dtype.hasobject or isinstance(obj.base, np.memmap)):
                arrays[id(obj)] = obj
        elif issubclass(type(obj), torch.Tensor):
            tensor: Any = obj
            with contextlib.suppress(RuntimeError):  # a sparse tensor, say, has no storage
                if tensor.is_cpu and not tensor.is_shared():
                    storage = tensor.untyped_storage()
                    whole = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
                    arrays["storage", storage.data_ptr()] = whole
    room = free_memory() // 4
    for array in sorted(arrays.values(), key=lambda array: array.nbytes):
        if (room := room - array.nbytes) >= 0:
            yield functools.partial(_refill_array, array, copy.deepcopy(array))


def _refill_array(array: Any, before: Any) -> None:
    equal = np.array_equal if isinstance(array, np.ndarray) else torch.equal
    if array.shape == before.shape and not equal(array, before):
        array[...] = before


def _may_restore_attributes(cls: type) -> bool:
    """Whether the attributes of this class's instances count as part of the dataset.

    They do for the user's classes, datasets, `nn.Module`s, namespaces and transforms. A library's
    other objects are left alone, because other code may be using them.
    """
    if issubclass(cls, (type, types.ModuleType)):
        return False
    parts = data.Dataset, torch.nn.Module, types.SimpleNamespace
    return is_user_class(cls) or issubclass(cls, parts) or "transforms" in str(cls.__module__)


def _restorer(obj: Any) -> Callable[[], object] | None:
    """Make a function that gives this one object its present state again, if that can be done."""
    cls = type(obj)
    if cls is _Global:
        return functools.partial(_Global.restore, obj)
    is_class = issubclass(cls, type)
    if cls in COLLECTIONS or _may_restore_attributes(cls) or (is_class and is_user_class(obj)):
        return Saved(obj).restore
    if issubclass(cls, dict):
        return functools.partial(_refill_dict, obj, [*obj.items()])
    if cls in (io.TextIOWrapper, io.BufferedReader, io.FileIO, io.BytesIO, io.StringIO):
        with contextlib.suppress(OSError, ValueError):
            return functools.partial(_rewind, obj, obj.tell())
    return None


def _refill_dict(mapping: dict[Any, Any], pairs: list[tuple[Any, Any]]) -> None:
    """Give a dict its earlier items in their earlier order, if it has changed.

    This calls the dict's own methods, since a library's subclass may keep an index beside them.
    """
    if [(id(k), id(v)) for k, v in mapping.items()] != [(id(k), id(v)) for k, v in pairs]:
        mapping.clear()
        for key, value in pairs:
            mapping[key] = value


def _rewind(file: Any, position: int) -> None:
    if not file.closed:
        file.seek(position)
