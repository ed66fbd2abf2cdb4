"""Reads a batch as training would, so that a lazy mapping pays for its page faults."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from safeloader._device.walk import attributes

_PAGE = 4096
_NO_ARRAYS = (str, int, float, bytes, type(None), np.generic, type, ModuleType, FunctionType)


def touch(batch: object) -> None:
    """Read one element from each page of the batch's arrays."""
    for array in large_arrays(batch):
        array.ravel("K")[:: max(1, _PAGE // array.itemsize)].copy()


def large_arrays(batch: object) -> Iterator[np.ndarray[Any, Any]]:
    """Views of the arrays and host tensors in a batch that are larger than a page."""
    seen: dict[int, object] = {}
    pending: list[Any] = [batch]
    while pending:
        item = pending.pop()
        if isinstance(item, torch.Tensor):
            if item.layout is torch.strided and item.nbytes > _PAGE and item.is_cpu:
                yield _as_array(item)
        elif isinstance(item, np.ndarray):
            if item.nbytes > _PAGE:
                yield np.asarray(item)
        elif not isinstance(item, _NO_ARRAYS) and id(item) not in seen:
            seen[id(item)] = item
            if isinstance(item, (list, tuple)):
                pending += item
            else:
                pending += (item if isinstance(item, Mapping) else attributes(item)).values()


def _as_array(tensor: torch.Tensor) -> np.ndarray[Any, Any]:
    try:
        return tensor.numpy()
    except (TypeError, RuntimeError):  # bfloat16, or it requires grad
        return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).numpy()
