"""How the arrays of an encoded batch are described, and how the trainer makes them again."""

from __future__ import annotations

import pickle
from typing import Any, NamedTuple

import numpy as np
import torch

from safeloader._transport.arena import Array, SlotRef, tensor_over
from safeloader._transport.inbox import Inbox

MOST_DIMENSIONS = 32  # of a NumPy 1 array
NUMPY_DTYPES = {
    getattr(torch, name): np.dtype(name).str
    for name in (
        *("bool", "uint8", "int8", "int16", "int32", "int64"),
        *("float16", "float32", "float64", "complex64", "complex128"),
    )
}

# One for each stretch of memory: (bytes or a SlotRef, is a tensor, dtype, shape, strides or None).
# They are plain tuples because a batch may hold thousands.
Part = tuple[Any, bool, Any, tuple[int, ...], Any]


class View(NamedTuple):
    """A tensor that shares its part with others, or whose dtype NumPy lacks."""

    part: int
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def decode(payload: bytes | SlotRef, inbox: Inbox) -> Any:
    """Make a batch from its payload.

    That holds the pickled batch, its parts, the part or view for each gap in the pickle, and the
    segments that the worker has left since its last batch. A list of tensors has no pickle.
    """
    data: Any = payload if type(payload) is bytes else _borrow_bytes(payload, inbox)
    body, parts, gaps, retired = pickle.loads(data)
    for number in retired:
        inbox.remove(number)
    made, borrowed = [], len(data)
    for memory, is_tensor, dtype, shape, strides in parts:
        if type(memory) is SlotRef:
            array = inbox.borrow(memory, shape, dtype, strides)
            borrowed += memory.size
        else:
            array = np.ndarray(shape, dtype, memory, 0, strides)
        made.append(tensor_over(array) if is_tensor else array)
    inbox.note_batch(borrowed)
    arrays = [made[gap] if type(gap) is int else _view(gap, made) for gap in gaps]
    # pickle hands its out-of-band "buffers" to the stream as they are.
    return pickle.loads(body, buffers=arrays) if body else arrays


def _borrow_bytes(ref: Any, inbox: Inbox) -> Array:
    inbox.note_batch(ref.size)
    return inbox.borrow(ref, (ref.size,), np.uint8)


def _view(view: View, made: list[Any]) -> torch.Tensor:
    storage = made[view.part].untyped_storage()
    tensor = torch.empty(0, dtype=view.dtype, device="cpu")
    return tensor.set_(storage, view.offset, view.shape, view.strides)


def filled(array: Any) -> Any:
    """Return the array that unpickling put in a gap."""
    return array


def empty_tensor(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """Make a host tensor that has no elements."""
    return torch.empty(shape, dtype=dtype, device="cpu")


def needing_grad(tensor: torch.Tensor) -> torch.Tensor:
    """Make the tensor a leaf that requires a gradient."""
    return tensor.requires_grad_()
