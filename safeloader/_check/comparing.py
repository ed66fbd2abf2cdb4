"""Finds the first field in which two samples or batches differ, for `verify=` and for a probe.

Each side is first reduced to its `outline`. An outline holds none of the user's classes, so any
process can load it, and it shares no memory with the dataset, which may change afterwards.
"""

from __future__ import annotations

import copy
import pickle
import reprlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from safeloader._inspection.graph import ATOMS
from safeloader._interrupts import raise_if_from_handler
from safeloader._user_code import namespace_of

_DEEPEST_FIELD = 50
# A worker computes on one thread, which changes the order of floating-point sums.
_TOLERANCE = 1e-5


class Difference(NamedTuple):
    """Where two samples differ, and what each has there."""

    suffix: str  # leads from the sample to the field, as `['x'][1]` does
    left: str
    right: str


class Outline(NamedTuple):
    """Stands for an object in a comparison."""

    label: str  # such as "a list with 2 parts", or "torch.int64 of shape (3,)"
    fields: dict[str, Any]  # by their suffixes. An array has one, its elements, under ""


def outline(value: Any, depth: int = 0, seen: dict[int, tuple[Any, Any]] | None = None) -> Any:
    """Reduce a sample or a batch to plain values, arrays of numbers and `Outline`s."""
    if type(value) in ATOMS or isinstance(value, complex | set | frozenset):
        return copy.copy(value)  # a set or a bytearray may be the dataset's own
    if isinstance(value, torch.Tensor) and value.is_nested:
        value = value.unbind()
    elif isinstance(value, torch.Tensor | np.ndarray | np.generic):
        array = _as_array(value)
        elements = array if array.dtype.kind in "biufc" else outline(array.tolist(), depth, seen)
        return Outline(f"{value.dtype} of shape {(*value.shape,)}", {"": elements})
    seen = {} if seen is None else seen
    if id(value) not in seen and depth <= _DEEPEST_FIELD:
        seen[id(value)] = value, None  # for a field that refers back to it
        fields = {suffix: outline(x, depth + 1, seen) for suffix, x in _fields(value).items()}
        label = f"a {type(value).__qualname__} with {len(fields)} parts"
        seen[id(value)] = value, Outline(label, fields)
    return seen.get(id(value), (None, None))[1]


def first_difference(left: Any, right: Any) -> Difference | None:
    """Find the first field in which two results of `outline` differ.

    The result is None if they are equal up to rounding, and also if there is no telling, as for
    objects that show no state.
    """
    if type(left) is not type(right):
        is_same = False
    elif isinstance(left, np.ndarray | float | complex):
        return _numeric_difference(np.asarray(left), np.asarray(right))
    elif type(left) is not Outline:
        is_same = left == right
    elif is_same := left.label == right.label and left.fields.keys() == right.fields.keys():
        for suffix, part in left.fields.items():
            if inner := first_difference(part, right.fields[suffix]):
                return inner._replace(suffix=suffix + inner.suffix)
    return None if is_same else Difference("", _describe(left), _describe(right))


def _describe(value: object) -> str:
    return value.label if type(value) is Outline else reprlib.repr(value)


def _fields(value: Any) -> dict[str, Any]:
    """Return the parts of a value to compare, each under its suffix, such as `[0]` or `.label`.

    For a container these are its items. For any other object they are what pickle would save.
    """
    if isinstance(value, Mapping):
        return {f"[{key!r}]": item for key, item in value.items()}
    if isinstance(value, list | tuple):
        return {f"[{position}]": item for position, item in enumerate(value)}
    try:
        reduction: Any = value.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
    except Exception as error:
        raise_if_from_handler(error)
        return {}
    if isinstance(reduction, str):
        return {}
    _, arguments, state, items, *_ = tuple(reduction) + (None,) * 2
    if type(state) is dict and state.keys() <= namespace_of(value).keys():
        fields = {f".{name}": item for name, item in state.items()}
    else:
        fields = {".__reduce_ex__(4)[2]": state}
    return {**fields, ".__reduce_ex__(4)[1]": arguments, "[:]": items and [*items]}


def _numeric_difference(left: Any, right: Any) -> Difference | None:
    """Compare two arrays of one shape. Floating-point elements are equal within `_TOLERANCE`."""
    same = left == right
    if left.dtype.kind in "fc":
        # The absolute tolerance shrinks with the values, so that tiny values can still differ.
        scale = float(np.abs(left[np.isfinite(left)]).max(initial=0))
        same = np.isclose(left, right, _TOLERANCE, _TOLERANCE * min(scale, 1), equal_nan=True)
    if same.all():
        return None
    index = tuple(map(int, np.unravel_index(same.argmin(), same.shape)))
    suffix = f"[{', '.join(map(str, index))}]" if index else ""
    return Difference(suffix, str(left[index]), str(right[index]))


def _as_array(value: Any) -> np.ndarray[Any, Any]:
    """Copy the elements of an array, or of a tensor of any kind, into a plain NumPy array."""
    if not isinstance(value, torch.Tensor):
        return np.array(value)
    if value.is_meta:
        return np.zeros(0)
    tensor = value.detach().cpu().to_dense()
    if tensor.is_quantized or (tensor.is_floating_point() and tensor.itemsize < 4):
        tensor = tensor.dequantize() if tensor.is_quantized else tensor.float()  # NumPy lacks these
    return tensor.numpy(force=True).copy()
