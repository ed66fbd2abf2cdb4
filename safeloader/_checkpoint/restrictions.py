"""What a pickle may do when `load` is not given `trusted=True`.

A pickle is a program for a small stack machine. It can look up any class or function by name (a
*global*), call it, and give the result any state. There are three ways to do harm with that, and a
section here for each. `restricted.RestrictedUnpickler` applies them all.

1. Running code, as by calling `os.system`. `Allowed` lists the globals that may be named, and
   `check_call` refuses arguments such as those of `bytes(10**12)`.
2. Corrupting memory through NumPy, which believes the state that it is given. A dtype can deny that
   it holds objects, which turns bytes from the file into pointers. So the pickle never gets NumPy's
   own classes. It gets stand-ins, which make each dtype by its constructor and check each array.
3. Overflowing the C stack, or hanging, with deeply nested containers. `NestingGuard` limits those.

Before you allow a new global, consider all three: the file chooses every argument of the call.
"""

from __future__ import annotations

import argparse
import builtins
import collections
import datetime
import functools
import gc
import math
import operator
import os
import pathlib
import zoneinfo
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from safeloader._checkpoint.load_errors import OverLimit, Refused
from safeloader._compat import serialization as unpickler
from safeloader._compat.serialization import registered_globals, tensor_globals
from safeloader._old_names import OLD_NAMES

# ---- The globals that may be named ----


# The classes whose instances may be given attributes. A `state_dict()` has `_metadata`.
WITH_ATTRIBUTES = (collections.OrderedDict, argparse.Namespace)

# Python cannot make another system's path, such as a WindowsPath on Linux. It becomes a pure path.
PATHS = {
    f"{module}.{name}": cls
    for module in ("pathlib", "pathlib._local")  # the second is Python 3.13's
    for name, cls in {
        "PosixPath": pathlib.PurePosixPath if os.name == "nt" else pathlib.PosixPath,
        "WindowsPath": pathlib.WindowsPath if os.name == "nt" else pathlib.PureWindowsPath,
        "PurePosixPath": pathlib.PurePosixPath,
        "PureWindowsPath": pathlib.PureWindowsPath,
    }.items()
}

_BUILT_IN = "bool bytes dict Ellipsis float frozenset int list object range slice str tuple"
_TIMES = "date datetime time timedelta timezone"
_COLLECTIONS = (
    *(list, tuple, set, frozenset, dict, torch.Size),
    *(collections.OrderedDict, collections.Counter, collections.deque),
)
# The types that each constructor may be given as its first argument. With anything else it could
# fill the memory, as `list(range(10**12))` and `bytes(10**12)` do.
_SOURCES: dict[type, tuple[type, ...]] = {
    **dict.fromkeys(_COLLECTIONS, (list, tuple, set, frozenset, dict)),
    **dict.fromkeys((bytes, bytearray), (bytes, bytearray, str, list)),
    str: (bytes, str, int, float),
}


class Allowed:
    """The globals that an untrusted pickle may name.

    They are a fixed list, and whatever the user has registered with
    `torch.serialization.safe_globals`. An instance reads the registrations only once, so make a new
    instance for each file.

    Attributes:
        by_name: Each allowed global, by a full name such as "datetime.date".
        registered: What the user has registered, and so vouches for with any state.
    """

    def __init__(self) -> None:
        found = registered_globals()
        todays = {old: new.replace(":", ".") for old, new in OLD_NAMES.items()}
        found |= {old: found[new] for old, new in todays.items() if new in found}
        self.by_name = {"builtins.getattr": _zone_constructor, **found, **_always_allowed()}
        self.registered = list(found.values())


def check_call(function: object, args: tuple[Any, ...]) -> None:
    """Raise `TypeError` for a call that could use unlimited time or memory.

    An example is `list(range(10**12))`. No pickler writes such a call, so no honest file is
    refused.
    """
    if function is unpickler.reconstruct and args[1] is not object:
        function, args = args[1], args[2:]  # `reconstruct(cls, base, x)` calls `base(x)`
    sources = _SOURCES.get(function) if type(function) is type else None
    if args and sources and not isinstance(args[0], sources):
        raise TypeError(f"{function} cannot be made from a {type(args[0]).__name__}")


def _zone_constructor(owner: object, name: object) -> Any:
    """Stand in for `getattr`, for the one use of it that is allowed.

    A time zone's pickle calls `getattr(ZoneInfo, "_unpickle")` to find its constructor. Any other
    use could reach any attribute of an allowed class, and from there any code.
    """
    if owner is not zoneinfo.ZoneInfo or name != unpickler.ZONE_CONSTRUCTOR:
        raise Refused(["builtins.getattr"])
    return lambda key, cached: zoneinfo.ZoneInfo(key)


@functools.cache
def _always_allowed() -> dict[str, Any]:
    """Return the fixed list by full name. torch's `weights_only` list covers tensors."""
    return {
        **tensor_globals(),
        **_NUMPY_GLOBALS,
        **{f"builtins.{name}": getattr(builtins, name) for name in _BUILT_IN.split()},
        **{f"datetime.{name}": getattr(datetime, name) for name in _TIMES.split()},
        "argparse.Namespace": argparse.Namespace,
        "collections.defaultdict": collections.defaultdict,
        "collections.deque": collections.deque,
        "torch.torch_version.TorchVersion": torch.torch_version.TorchVersion,
        unpickler.RECONSTRUCTOR: unpickler.reconstruct,
        "zoneinfo.ZoneInfo": zoneinfo.ZoneInfo,
    }


# ---- Stand-ins for NumPy ----


_MAX_DTYPE_DEPTH = 64
_ALIGNED_STRUCT = 0x80  # a bit of a dtype's flags
# The pickle gets this string in place of `numpy.ndarray`, which it could call on any buffer.
_ARRAY_CLASS = "numpy.ndarray"


@dataclass(frozen=True)
class PendingDtype:
    """Stands in for a dtype between the two steps in which a pickle makes it.

    A pickle calls `numpy.dtype(code)`, and then sets the result's state. The call gives this
    object, and the unpickler swaps it for the result of `finish` when the state arrives.
    """

    code: str
    align: bool = False
    copy: bool = True

    def finish(self, state: tuple[Any, ...]) -> np.dtype[Any]:
        """Make the real dtype by its constructor, which works out its flags for itself."""
        _, order, subarray, names, fields, size, _, flags, *rest = state
        metadata = rest[0] if rest else None
        description: Any = order + self.code
        if subarray is not None:
            description = subarray
        elif names is not None:
            description = _structure(names, fields, size)
        elif self.code in ("M8", "m8"):
            metadata, (unit, count, *_) = rest[0]
            unit = unit if isinstance(unit, str) else unit.decode()
            description += "" if unit == "generic" else f"[{count}{unit}]"
        options = {"metadata": metadata} if metadata else {}
        dtype: np.dtype[Any] = np.dtype(description, align=bool(flags & _ALIGNED_STRUCT), **options)
        _check_dtype_depth(dtype)
        return dtype


def fill_array(array: np.ndarray[Any, Any], state: tuple[Any, ...]) -> None:
    """Give a blank array its pickled state, after checking that the data fits the shape.

    An array that already has elements is refused, since views of it would point at freed memory.
    """
    *_, shape, dtype, _, data = state
    count = math.prod(map(operator.index, shape))
    if array.size or len(data) != (count if isinstance(data, list) else count * dtype.itemsize):
        raise ValueError(f"the data of a NumPy array does not fit its shape {shape} of {dtype}")
    array.__setstate__(state)


def _check_dtype_depth(dtype: np.dtype[Any]) -> None:
    """Raise `OverLimit` for a dtype so deeply nested that NumPy could overflow the stack."""
    level = [dtype]
    for _ in range(_MAX_DTYPE_DEPTH):
        inner = [each.base for each in level if each.subdtype]
        inner += [each[name] for each in level for name in each.names or ()]
        if not (level := list({id(each): each for each in inner}.values())):
            return
    raise OverLimit(f"a NumPy dtype that is nested more than {_MAX_DTYPE_DEPTH} deep")


def _structure(names: tuple[str, ...], fields: dict[str, Any], size: int) -> dict[str, Any]:
    """Describe a structured dtype in the form that `numpy.dtype` takes."""
    return {
        "names": names,
        "formats": [fields[name][0] for name in names],
        "offsets": [fields[name][1] for name in names],
        "titles": [(*fields[name], None)[2] for name in names],
        "itemsize": size,
    }


def _blank_array(cls: object, shape: object, code: object) -> np.ndarray[Any, Any]:
    """Stand in for NumPy's `_reconstruct`: make the empty array that `fill_array` fills.

    `cls` can be a subclass of `ndarray` only if the user has registered that subclass.
    """
    if cls is _ARRAY_CLASS:
        return np.empty(0, np.int8)
    if not (isinstance(cls, type) and issubclass(cls, np.ndarray)):
        raise TypeError("the class of a NumPy array is not an ndarray")
    return np.empty(0, np.int8).view(cls)


def _from_buffer(
    data: object, dtype: np.dtype[Any], shape: Any, order: Any, axes: Any = None
) -> np.ndarray[Any, Any]:
    """Stand in for NumPy's `_frombuffer`, by which protocol 5 makes an array from bytes."""
    if not isinstance(data, bytes | bytearray):
        raise TypeError(f"the data of a NumPy array is a {type(data).__name__}")
    flat = np.frombuffer(data, dtype)
    return flat.reshape(shape, order=order) if axes is None else flat.reshape(shape).transpose(axes)


def numpy_scalar(dtype: np.dtype[Any], data: bytes | str = b"") -> Any:
    """Stand in for NumPy's `scalar`, which makes a value such as `np.float32(1)` from bytes."""
    data = data.encode("latin1") if isinstance(data, str) else data  # from Python 2
    if not dtype.itemsize:
        return dtype.type()
    return _from_buffer(data, dtype, (1,), "C").copy()[0]


def _string_dtype(coerce: int, *missing: object) -> Any:
    """Stand in for the function by which a pickle makes a `StringDType`."""
    options = {"na_object": missing[0]} if missing else {}
    return np.dtypes.StringDType(coerce=bool(coerce), **options)


_NUMPY_GLOBALS: dict[str, Any] = {
    "numpy.dtype": PendingDtype,
    "numpy.ndarray": _ARRAY_CLASS,
    "numpy._core._internal._convert_to_stringdtype_kwargs": _string_dtype,
}
for _core in ("numpy.core", "numpy._core"):  # before and since NumPy 2
    _NUMPY_GLOBALS[f"{_core}.multiarray._reconstruct"] = _blank_array
    _NUMPY_GLOBALS[f"{_core}.multiarray.scalar"] = numpy_scalar
    _NUMPY_GLOBALS[f"{_core}.numeric._frombuffer"] = _from_buffer


# ---- Limits on nesting ----


_MAX_DEPTH = 2000
_MAX_TUPLE_ITEMS = 1 << 28  # sixty tuples that each hold the last one twice take years to hash

_LITERALS = frozenset({tuple, list, dict, set, frozenset})
_HASHED_BY_ITEM = frozenset({tuple, slice})


class NestingGuard:
    """Limits how deeply the objects of one pickle nest.

    Python hashes a tuple, and frees a deque or an array of objects, by a recursion in C that
    nothing checks. Too deep a nest crashes the process. Tuples are measured as they are made, since
    the very next opcode may hash one. A mutable container can grow at any time, so the whole graph
    is measured once, by `check` at the end.

    Until then the guard holds every object that a call has made. Otherwise the pickle could drop a
    deep nest, and have it freed, before it was measured.
    """

    def __init__(self) -> None:
        self._made: list[Any] = []  # what the pickle's calls have returned
        # For each tuple that holds tuples, by its id: its depth, its items when unfolded, itself.
        self._nested: dict[int, tuple[int, int, object]] = {}

    def add_tuple(self, value: tuple[Any, ...] | slice) -> None:
        """Measure a new tuple or slice. Raises `OverLimit` if it is not safe to hash."""
        items = _items(value)
        if _HASHED_BY_ITEM.isdisjoint(map(type, items)):
            return
        depth, count = 0, len(items)
        for item in items:
            if type(item) in _HASHED_BY_ITEM:
                known = self._nested.get(id(item)) or (1, len(_items(item)), item)
                depth, count = max(depth, known[0] + 1), count + known[1]
        if depth > _MAX_DEPTH:
            raise too_deep()
        if count > _MAX_TUPLE_ITEMS:
            raise OverLimit(f"a tuple that unfolds to more than {_MAX_TUPLE_ITEMS:,} items")
        self._nested[id(value)] = depth, count, value

    def add_instance(self, value: object) -> None:
        """Hold an object that a call has returned, until `check` has measured it."""
        self._made.append(value)
        if type(value) is tuple or type(value) is slice:
            self.add_tuple(value)

    def check(self, result: object) -> None:
        """Raise `OverLimit` if the result, or anything made and dropped, nests too deeply."""
        # A depth-first walk, with its own stack so that it cannot overflow. An object's height is
        # the length of the longest chain of containers that starts at it.
        kinds = _LITERALS | {type(value) for value in self._made}
        heights: dict[int, int] = {}  # by id; 0 while on the path, so that a cycle adds nothing
        seen: list[object] = []  # kept, so that no id is used again
        path: list[tuple[int, Iterator[object]]] = [(0, iter([result, *self._made]))]
        tallest = [0]  # among the children so far, for each step of the path
        while path:
            for child in path[-1][1]:
                if (height := heights.get(id(child))) is None:
                    seen.append(child)
                    if inner := [each for each in _children(child) if type(each) in kinds]:
                        heights[id(child)] = 0
                        path.append((id(child), iter(inner)))
                        tallest.append(0)
                        break
                    height = heights[id(child)] = 1
                tallest[-1] = max(tallest[-1], height)
            else:  # every child has been measured
                height = heights[path.pop()[0]] = tallest.pop() + 1
                if tallest:
                    tallest[-1] = max(tallest[-1], height)
            if len(path) - 1 + (tallest[-1] if tallest else 0) > _MAX_DEPTH:
                raise too_deep()

    def dismantle(self) -> None:
        """After a failure, empty the containers that Python would free by recursion."""
        for value in self._made:
            if type(value) in (collections.deque, collections.defaultdict):
                value.clear()
            elif isinstance(value, np.ndarray) and value.dtype.hasobject:
                np.asarray(value)[...] = np.zeros((), value.dtype)


def too_deep() -> OverLimit:
    """Return the error for objects that nest more deeply than an untrusted file may."""
    return OverLimit(f"objects that are nested more than {_MAX_DEPTH:,} deep")


def _items(value: tuple[Any, ...] | slice) -> tuple[Any, ...]:
    return (value.start, value.stop, value.step) if isinstance(value, slice) else value


def _children(value: object) -> list[Any]:
    """Return the objects that `value` holds. `gc` cannot see into a NumPy array of objects."""
    if isinstance(value, np.ndarray) and value.dtype.hasobject:
        array = np.asarray(value)
        return [array[name] for name in array.dtype.names or ()] or list(array.flat)
    return gc.get_referents(value)
