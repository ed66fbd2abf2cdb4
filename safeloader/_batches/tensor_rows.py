"""Makes a whole batch of a `TensorDataset` with one indexing call for each of its tensors.

torch indexes every tensor once for each sample, and then stacks the rows again, which takes tens
of times as long. The short cut is taken only where it gives the very same batch. Everything else
goes the ordinary way, which also raises torch's own errors: a subclass, a patched class, a tensor
that needs a gradient, an index that is negative or out of range.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset, default_collate

from safeloader._compat.loading import collate_fn_map, is_unpatched
from safeloader._transport.collate import row_selector
from safeloader._transport.encoding import is_plain

_INTEGERS = {int, np.int32, np.int64}
_INDEX_DTYPES = np.dtype(np.int32), np.dtype(np.int64), torch.int32, torch.int64


def select_rows(dataset: Any, collate_fn: object, indices: Any) -> list[torch.Tensor] | None:
    """Return the batch with these indices, or None if it must be made the ordinary way.

    `dataset` is a `TensorDataset`, perhaps inside `Subset`s. All is checked again for each batch,
    since with no workers the training loop may change it at any time.
    """
    select = row_selector()
    if not (select and collate_fn is default_collate and is_unpatched(collate_fn)):
        return None
    if any(issubclass(tuple, kind) for kind in collate_fn_map):  # each sample is a tuple
        return None
    try:
        rows = _integers(indices)
        while rows and type(dataset) is Subset and _is_read_as_in_torch(dataset):
            dataset, rows = dataset.dataset, _integers(_look_up(dataset.indices, rows))
        if rows and type(dataset) is TensorDataset and _is_read_as_in_torch(dataset):
            chosen = torch.from_numpy(np.array(rows, np.int64))
            if all(map(_stacks_plainly, dataset.tensors)):
                return [select(tensor, chosen) for tensor in dataset.tensors]
    except (IndexError, OverflowError, RuntimeError):
        pass
    return None


def _is_read_as_in_torch(dataset: Any) -> bool:
    """Whether the methods that a loader calls to read this dataset are torch's own."""
    together = getattr(dataset, "__getitems__", None)
    return is_unpatched(type(dataset).__getitem__) and (not together or is_unpatched(together))


def _is_index_array(indices: Any) -> bool:
    is_array = type(indices) in (np.ndarray, torch.Tensor)
    return is_array and indices.ndim == 1 and indices.dtype in _INDEX_DTYPES


def _integers(indices: Any) -> Any:
    """Return the indices as a sequence of integers, or None if they are anything else."""
    if _is_index_array(indices):
        return indices.tolist()
    is_sequence = type(indices) in (list, tuple, range)
    return indices if is_sequence and _INTEGERS.issuperset(map(type, indices)) else None


def _look_up(indices: Any, rows: Any) -> Any:
    """Return these rows of a `Subset`'s indices, or None if those are of a class of the user's."""
    if _is_index_array(indices):
        return indices[np.array(rows, np.int64)]
    return [indices[row] for row in rows] if type(indices) in (list, tuple, range) else None


def _stacks_plainly(tensor: Any) -> bool:
    """Whether stacking rows of this tensor gives a plain tensor with the usual strides.

    Rows of four or five dimensions may be in a channels-last format, which `stack` would keep.
    """
    return is_plain(tensor) and (
        0 < tensor.ndim <= 4 or (tensor.stride(-1) == 1 and tensor.is_contiguous())
    )
