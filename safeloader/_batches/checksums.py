"""Checksums of batches, by which resuming sees whether a stream or a sampler repeats itself.

Two runs must agree on the checksum of equal batches. Their pickles need not be equal: a set's order
depends on the process, and the padding of a record is arbitrary. Pickling may also change an
object, as when it decodes a lazy image. So a checksum is made from values alone, and calls no
method of the user's objects.
"""

from __future__ import annotations

import pathlib
import types
import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from safeloader._inspection.graph import attributes
from safeloader._interrupts import raise_if_from_handler

_PLAIN = {type(None), bool, int, float, complex, str}
_MOST_ELEMENTS = 1 << 16  # of an array. A larger array is sampled at even steps.
_MOST_ITEMS = 1 << 10  # of a list, likewise
_DEEPEST = 16
# An object's attributes count as this many levels. Deeper objects are rarely a batch's data.
_OBJECT_DEPTH = 6


def is_checked(count: int) -> bool:
    """Whether an epoch's batch, counting from 1, gets a checksum. Batches 1, 2, 4, 8... do."""
    return not count & (count - 1)


def checksum(value: object) -> int:
    """The checksum of a batch, or of a batch's indices. It is 0 if they cannot be read."""
    try:
        return _checksum(value, 0, {})
    except Exception as error:  # a check must not fail a batch
        raise_if_from_handler(error)
        return 0


def _checksum(value: Any, depth: int, known: dict[int, tuple[object, int]]) -> int:
    """`known` has each object that was met, by its id, so that none is read twice."""
    if type(value) in _PLAIN:
        return _of_text(value)
    if id(value) not in known and depth <= _DEEPEST:
        known[id(value)] = value, 0  # for a part that refers back to it
        known[id(value)] = value, _of_object(value, depth + 1, known)
    return known.get(id(value), (None, 0))[1]


def _of_object(value: Any, depth: int, known: dict[int, tuple[object, int]]) -> int:
    cls = type(value)
    if issubclass(cls, torch.Tensor):
        return _of_tensor(value)
    if issubclass(cls, (np.ndarray, np.generic)):
        array = np.asarray(value)
        if array.dtype.kind not in "OVT" and array.dtype.char not in "gG":
            return zlib.crc32(array.flat[:: _step(array.size, _MOST_ELEMENTS)].tobytes())
        # The bytes of these arrays hold addresses or padding.
        return _checksum(array.flat[:: _step(array.size, _MOST_ITEMS)].tolist(), depth, known)
    if issubclass(cls, (bytes, bytearray)):
        return zlib.crc32(value)
    if issubclass(cls, pathlib.PurePath):
        return _of_text(value.parts)
    if issubclass(cls, (list, tuple)):
        base: Any = list if issubclass(cls, list) else tuple
        items = base.__getitem__(value, slice(None, None, _step(base.__len__(value), _MOST_ITEMS)))
        is_plain = _PLAIN.issuperset(map(type, items))
        return _of_text(items if is_plain else [_checksum(x, depth, known) for x in items])
    unordered: Iterable[Any]
    if issubclass(cls, dict):
        unordered = dict.items(value)
    elif issubclass(cls, (set, frozenset)):
        unordered = value
    elif issubclass(cls, (type, types.ModuleType, types.FunctionType)):
        unordered = ()
    else:
        depth += _OBJECT_DEPTH
        # A private integer is often an id, a cached hash or a descriptor.
        unordered = [
            (name, part)
            for _, name, part in attributes(value)
            if not (name.startswith("_") and type(part) is int)
        ]
    return sum(_checksum(part, depth, known) for part in unordered) & 0xFFFFFFFF


def _of_tensor(tensor: torch.Tensor) -> int:
    """The checksum of a dense tensor's elements. A sparse tensor, say, counts only by its dtype."""
    is_dense = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)
    if tensor.is_meta or not is_dense or not tensor.numel():
        return _of_text(tensor.dtype)
    flat = tensor.detach().as_subclass(torch.Tensor).reshape(-1)
    sampled = flat[:: _step(tensor.numel(), _MOST_ELEMENTS)]
    dense = torch.empty(len(sampled), dtype=tensor.dtype, device="cpu").copy_(sampled)
    return zlib.crc32(dense.view(torch.uint8).numpy().tobytes())


def _step(length: int, most: int) -> int:
    """The step that takes at most `most` items. It is odd, so that it visits every column."""
    return -(-length // most) | 1


def _of_text(value: object) -> int:
    return zlib.crc32(ascii(value).encode())
