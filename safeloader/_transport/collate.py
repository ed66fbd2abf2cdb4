"""Makes torch's `default_collate` stack samples straight into slots, which saves a copy.

`default_collate` walks the structure of the samples, and looks up the type of each leaf in the
table `default_collate_fn_map`. A worker replaces three entries of that table with the methods of a
`Collator`. So this works too when the user's own `collate_fn` calls `default_collate`. Later, the
`Encoder` finds that a tensor lies in a slot already, and lends that slot to the trainer.

The batch must be the one that torch's own workers would make. Each method therefore takes a short
cut only where that can make no difference, and leaves every other case, and its error, to torch.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from safeloader._compat import loading
from safeloader._transport.encoding import MOST_DIMENSIONS, NUMPY_DTYPES
from safeloader._transport.slots import SMALL, Arena, Array, tensor_over

_TORCH_DTYPES = {np.dtype(name): dtype for dtype, name in NUMPY_DTYPES.items()}


def row_selector() -> Callable[[torch.Tensor, torch.Tensor], torch.Tensor] | None:
    """Return a function that picks rows of a tensor, as `default_collate` would stack them here.

    Returns None if the user has given tensors a collate function of their own.
    """
    stack = loading.collate_fn_map.get(torch.Tensor)
    if type(collator := getattr(stack, "__self__", None)) is Collator:
        return collator.rows
    if stack is loading.collate_tensors and loading.is_unpatched(stack):
        return lambda tensor, chosen: tensor.index_select(0, chosen)
    return None


class Collator:
    """The collate functions of one worker, which stack into the slots of its arena."""

    def __init__(self, arena: Arena) -> None:
        self._arena = arena

    def functions(self) -> dict[Any, Callable[..., Any]]:
        """Return the entries to put into `default_collate_fn_map`."""
        return {torch.Tensor: self.tensors, np.ndarray: self.arrays, int: self.ints}

    def tensors(self, batch: Sequence[Any], *, collate_fn_map: Any = None) -> Any:
        """Stack tensors into a slot, or else as torch does when it has no workers.

        torch's workers also stack into memory that they made beforehand. That fails for some
        samples, such as tensors that require a gradient, although they collate without workers.
        """
        first = batch[0]
        if first.layout is not torch.strided or first.is_nested:
            return loading.collate_tensors(batch)  # this raises torch's own error
        if first.is_cpu and not first.is_quantized:
            out = self._empty((len(batch), *first.shape), first.dtype)
            try:
                return torch.stack(batch, out=out)  # type: ignore[arg-type]
            except (RuntimeError, TypeError):
                pass  # if the samples are at fault, the next line raises again
        return torch.stack(list(batch)).detach()

    def arrays(self, batch: Sequence[Any], *, collate_fn_map: Any = None) -> Any:
        """Stack NumPy arrays into one tensor.

        torch first makes a tensor of each array. That step is skipped if the arrays all have one
        shape and dtype, and the user has not given tensors a collate function of their own.
        """
        shape, dtype = batch[0].shape, batch[0].dtype
        alike = all(type(x) is np.ndarray and x.shape == shape and x.dtype == dtype for x in batch)
        ours = collate_fn_map is not None and collate_fn_map.get(torch.Tensor) == self.tensors
        if not (alike and ours and shape and batch[0].size and dtype in _TORCH_DTYPES):
            return loading.collate_arrays(batch, collate_fn_map=collate_fn_map)
        out = self._empty((len(batch), *shape), _TORCH_DTYPES[dtype])
        np.concatenate(batch, out=out.numpy().reshape(-1, *shape[1:]))
        return out

    def ints(self, batch: Sequence[Any], *, collate_fn_map: Any = None) -> Any:
        """Make one tensor of Python integers, through NumPy, which is quicker than torch."""
        if {*map(type, batch)} == {int}:
            try:
                return tensor_over(np.array(batch, np.int64))
            except OverflowError:
                pass
        return loading.collate_ints(batch)

    def rows(self, tensor: torch.Tensor, chosen: torch.Tensor) -> torch.Tensor:
        """Copy the `chosen` rows of a tensor into a slot, as `tensors` would stack them."""
        out = self._empty((len(chosen), *tensor.shape[1:]), tensor.dtype)
        return torch.index_select(tensor, 0, chosen, out=out)

    def _empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """Return an uninitialised tensor to stack into, which lies in a slot if it is large."""
        size = math.prod(shape) * dtype.itemsize
        if not size or len(shape) > MOST_DIMENSIONS:
            return torch.empty(shape, dtype=dtype)
        if dtype in NUMPY_DTYPES:
            return tensor_over(self._array(shape, NUMPY_DTYPES[dtype], size))
        # NumPy lacks this dtype, so take raw bytes and have torch reinterpret them.
        return tensor_over(self._array((size,), np.uint8, size)).view(dtype).view(shape)

    def _array(self, shape: tuple[int, ...], dtype: Any, size: int) -> Array:
        """Return an uninitialised array of `size` bytes, which lies in a slot if it is large."""
        return np.empty(shape, dtype) if size < SMALL else self._arena.lease(shape, dtype, size)
