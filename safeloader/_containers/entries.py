"""Turns the keys and values of a `SharedCache` into bytes that every process can read, and back."""

from __future__ import annotations

import contextlib
import decimal
import fractions
import functools
import importlib
import marshal
import numbers
import operator
import os
import pathlib
import pickle
import reprlib
import sys
from typing import Any

import numpy as np
import torch

from safeloader._transport import tokens
from safeloader._transport.backends import bytes_at
from safeloader._transport.encoding import BatchPickler, TokenPickler
from safeloader._user_code import user_line

# ---- Keys ----


def encode_key(key: object) -> bytes:
    """Return bytes that are equal for keys that are equal, such as 3, 3.0 and `np.int64(3)`."""
    try:
        # Later versions of marshal's format also record which objects are shared or interned.
        return marshal.dumps(key if type(key) is int else _plain(key), 2)
    except _BadKey as error:
        (part,) = error.args
    fix = "use a number, a string, bytes, a path or a tuple of those, such as the sample's index"
    if isinstance(part, torch.Tensor | np.ndarray | list):
        fix = "use int(index) for one number, or a tuple for several"
    is_nan = isinstance(part, numbers.Number) and part != part
    what = "NaN equals no key" if is_nan else f"its type is {type(part).__name__}"
    if part is not key:
        what = f"it holds {reprlib.repr(part)}, and {what}"
    raise TypeError(
        f"{reprlib.repr(key)} cannot be a key of a SharedCache{_where()}: {what}. Fix: {fix}."
    )


class _BadKey(Exception):
    """A key cannot be encoded. The exception's argument is the part of the key that is at fault."""


def _plain(key: Any) -> Any:
    """Return the one value that stands for all keys equal to this key, or to this part of a key.

    For 255.0 that is 255. What marshal cannot write becomes a list, which no key can be.
    """
    if isinstance(key, str):
        return str.__str__(key)  # without its subclass
    if isinstance(key, bytes):
        return bytes(memoryview(key))
    if isinstance(key, tuple):
        return tuple(map(_plain, key))
    if isinstance(key, pathlib.PureWindowsPath):  # these are equal whatever their case
        return ["nt", str(key).lower()]
    if isinstance(key, pathlib.PurePath):
        return ["posix", str(key)]
    if isinstance(key, numbers.Integral | np.bool_) and not isinstance(key, np.timedelta64):
        return int(key)
    if isinstance(key, complex | np.complexfloating) and key == key:
        return complex(key.real + 0.0, key.imag) if key.imag else _plain(key.real)  # -0.0 is 0.0
    if isinstance(key, float | np.floating | fractions.Fraction | decimal.Decimal) and key == key:
        if key in (float("inf"), float("-inf")):
            return float(key)
        top, bottom = map(int, key.as_integer_ratio())  # a Fraction may hold NumPy's integers
        return top if bottom == 1 else ["ratio", (top, bottom)]
    raise _BadKey(key)


def decode_key(data: bytes) -> Any:
    """Turn bytes back into a key, in the plainest type that is equal: 3.0 comes back as 3."""
    return _from_plain(marshal.loads(data))


def _from_plain(value: Any) -> Any:
    match value:
        case tuple():
            return tuple(map(_from_plain, value))
        case ["ratio", terms]:
            ratio = fractions.Fraction(*terms)
            return float(ratio) if abs(ratio) < 1 << 53 and float(ratio) == ratio else ratio
        case [system, path]:
            foreign = pathlib.PureWindowsPath if system == "nt" else pathlib.PurePosixPath
            return pathlib.Path(path) if system == os.name else foreign(path)
    return value


def _where() -> str:
    line = user_line()
    return f", at {line}" if line else ""


# ---- Values ----

_ATOMS = frozenset({str, bytes, int, float, bool, type(None)})
# Every process can import these packages, and none of them is ever sent by value.
_EVERYWHERE = sys.stdlib_module_names | {"cloudpickle", "numpy", "safeloader", "torch"}


def encode_value(key: object, value: object, classes: set[type]) -> bytes:
    """Pickle a value. `key` is for the error message, and `classes` is passed on to `_refer`."""
    is_plain_array = type(value) is np.ndarray and value.flags.carray and not value.dtype.hasobject
    if is_plain_array or type(value) in _ATOMS:  # the usual values, which need no rule of ours
        return pickle.dumps(value, 5)
    try:
        return _ValuePickler(functools.partial(_refer, classes, True)).dumps(value)
    except (pickle.PicklingError, TypeError, AttributeError, ValueError, RuntimeError) as error:
        raise pickle.PicklingError(
            f"The {type(value).__name__} for the key {reprlib.repr(key)} cannot be stored in a "
            f"SharedCache{_where()}: {error}. Fix: store plain data in host memory, such as the "
            "pixels in place of an open file."
        ) from error


def decode_value(key: object, data: bytes) -> Any:
    try:
        return pickle.loads(data)
    except (ImportError, AttributeError) as error:
        raise pickle.UnpicklingError(
            f"The value for the key {reprlib.repr(key)} of a SharedCache cannot be read in this "
            f"process{_where()}: {error}. Fix: store arrays, tensors and plain values, or "
            "instances of classes that every process can import."
        ) from error


class _ValuePickler(BatchPickler):
    """Pickles what a batch may hold, but with the bytes of tensors and arrays in the pickle."""

    def _tensor(self, tensor: torch.Tensor) -> Any:
        if not (tensor.is_cpu or tensor.is_meta):  # no worker could read it
            raise pickle.PicklingError(f"it holds a tensor on {tensor.device}")
        return super()._tensor(tensor)

    def _gap(self, array: Any) -> Any:
        """Put a tensor's or an array's bytes into the pickle, where a batch would use a slot."""
        if type(array) is np.ndarray:  # a read-only array would come back read-only
            return (array if array.flags.writeable else array.copy("K")).__reduce_ex__(5)
        dense = array if array.is_contiguous() else array.clone()  # without a view's holes
        data = bytearray(bytes_at(dense.data_ptr(), dense.nbytes))
        return _tensor, (data, dense.dtype, tuple(dense.shape), dense.stride())


def _tensor(data: bytearray, dtype: torch.dtype, *layout: tuple[int, ...]) -> torch.Tensor:
    """Rebuild a tensor. It is cloned, since a tensor made by `frombuffer` cannot be resized."""
    return torch.frombuffer(data, dtype=dtype).as_strided(*layout).clone()  # type: ignore[arg-type]


def _refer(classes: set[type], may_copy: bool, definition: Any) -> Any:
    """Reduce a class or function so that each process finds its own, or return None to copy it.

    The writer does not know who will read a value. So the pickle gives every way that there is to
    find the definition, and `_definition` tries them in turn.
    """
    module, name = getattr(definition, "__module__", None) or "", definition.__qualname__
    token = tokens.by_copy.get(id(definition))
    has_name = False
    with contextlib.suppress(KeyError, AttributeError):
        has_name = operator.attrgetter(name)(sys.modules[module]) is definition
    if module.partition(".")[0] in _EVERYWHERE and (has_name or module == "builtins"):
        return None
    pickled = None
    if token is None and not has_name:  # a lambda, or something that is local to a function
        if not (isinstance(definition, type) and may_copy):
            return None
        classes.add(definition)  # a token holds only for as long as its class lives
        pickled = TokenPickler(functools.partial(_refer, classes, False)).dumps(definition)
    return _definition, (token or tokens.issue(definition), module, name, pickled)


def _definition(token: int, module: str, name: str, pickled: bytes | None) -> Any:
    """Find a class or function by its token, or else load its copy, or else import it."""
    with contextlib.suppress(KeyError):
        if (found := tokens.resolve(token)).__qualname__ == name:
            return found
    if pickled is not None:
        return pickle.loads(pickled)
    return operator.attrgetter(name)(importlib.import_module(module))
