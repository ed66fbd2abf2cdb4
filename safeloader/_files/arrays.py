"""Rebuilds NumPy objects from an untrusted pickle.

NumPy believes the state that it is given: a dtype can deny that it holds objects, which turns bytes
from the file into pointers. So dtypes are made by their constructor, which works that out itself.
"""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass
from typing import Any

import numpy as np

from safeloader._files.problems import OverLimit

_MAX_DTYPE_DEPTH = 64
_ALIGNED_STRUCT = 0x80
_ARRAY_CLASS = "numpy.ndarray"  # stands in for the class, which could be called on any buffer


@dataclass(frozen=True)
class PendingDtype:
    """`numpy.dtype(code)` before its state has been read."""

    code: str
    align: bool = False
    copy: bool = True

    def finish(self, state: tuple[Any, ...]) -> np.dtype[Any]:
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
        _check_nesting(dtype)
        return dtype


def fill(array: np.ndarray[Any, Any], state: tuple[Any, ...]) -> None:
    *_, shape, dtype, _, data = state
    count = math.prod(map(operator.index, shape))
    if array.size or len(data) != (count if isinstance(data, list) else count * dtype.itemsize):
        raise ValueError(f"the data of a NumPy array does not fit its shape {shape} of {dtype}")
    array.__setstate__(state)


def _check_nesting(dtype: np.dtype[Any]) -> None:
    """Refuse a dtype that NumPy would walk by too deep a recursion."""
    level = [dtype]
    for _ in range(_MAX_DTYPE_DEPTH):
        inner = [each.base for each in level if each.subdtype]
        inner += [each[name] for each in level for name in each.names or ()]
        if not (level := list({id(each): each for each in inner}.values())):
            return
    raise OverLimit(f"a NumPy dtype that is nested more than {_MAX_DTYPE_DEPTH} deep")


def _structure(names: tuple[str, ...], fields: dict[str, Any], size: int) -> dict[str, Any]:
    return {
        "names": names,
        "formats": [fields[name][0] for name in names],
        "offsets": [fields[name][1] for name in names],
        "titles": [(*fields[name], None)[2] for name in names],
        "itemsize": size,
    }


def _blank_array(cls: object, shape: object, code: object) -> np.ndarray[Any, Any]:
    """An array to fill. A pickle can name a subclass only if that has been registered."""
    if cls is _ARRAY_CLASS:
        return np.empty(0, np.int8)
    if not (isinstance(cls, type) and issubclass(cls, np.ndarray)):
        raise TypeError("the class of a NumPy array is not an ndarray")
    return np.empty(0, np.int8).view(cls)


def _from_buffer(
    data: object, dtype: np.dtype[Any], shape: Any, order: Any, axes: Any = None
) -> np.ndarray[Any, Any]:
    if not isinstance(data, bytes | bytearray):
        raise TypeError(f"the data of a NumPy array is a {type(data).__name__}")
    flat = np.frombuffer(data, dtype)
    return flat.reshape(shape, order=order) if axes is None else flat.reshape(shape).transpose(axes)


def scalar(dtype: np.dtype[Any], data: bytes | str = b"") -> Any:
    data = data.encode("latin1") if isinstance(data, str) else data  # from Python 2
    if not dtype.itemsize:
        return dtype.type()
    return _from_buffer(data, dtype, (1,), "C").copy()[0]


def _string_dtype(coerce: int, *missing: object) -> Any:
    options = {"na_object": missing[0]} if missing else {}
    return np.dtypes.StringDType(coerce=bool(coerce), **options)


GLOBALS: dict[str, Any] = {
    "numpy.dtype": PendingDtype,
    "numpy.ndarray": _ARRAY_CLASS,
    "numpy._core._internal._convert_to_stringdtype_kwargs": _string_dtype,
}
for _core in ("numpy.core", "numpy._core"):  # before and since NumPy 2
    GLOBALS[f"{_core}.multiarray._reconstruct"] = _blank_array
    GLOBALS[f"{_core}.multiarray.scalar"] = scalar
    GLOBALS[f"{_core}.numeric._frombuffer"] = _from_buffer
