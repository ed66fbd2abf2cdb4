"""The private parts of torch's loader and storage classes that the engine relies on."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import dataloader
from torch.utils.data._utils import collate, worker
from torch.utils.data.datapipes import datapipe

# Its __init__ and _reset make the random draws that start an epoch, and warn about pinning.
BaseIterator = dataloader._BaseDataLoaderIter
collate_fn_map: dict[Any, Callable[..., Any]] = collate.default_collate_fn_map
collate_tensors: Callable[..., Any] = collate.collate_tensor_fn
collate_arrays: Callable[..., Any] = collate.collate_numpy_array_fn
collate_ints: Callable[..., Any] = collate.collate_int_fn
sharding_init_fn: Callable[..., None] = dataloader._sharding_worker_init_fn


def added_collate_functions() -> dict[Any, Callable[..., Any]]:
    """The entries of `default_collate_fn_map` that are not torch's own."""
    return {
        kind: function
        for kind, function in collate_fn_map.items()
        if getattr(function, "__module__", None) != collate.__name__
    }


def set_worker_info(**fields: Any) -> None:
    """Make `get_worker_info()` answer with these fields, or with None if there are none."""
    worker._worker_info = worker.WorkerInfo(**fields) if fields else None


def unwrap_datapipe(dataset: Any) -> tuple[Any, Callable[[Any], Any] | None]:
    """The DataPipe inside the wrapper that pickles it with plain pickle, and that wrapper."""
    if isinstance(dataset, datapipe._DataPipeSerializationWrapper):
        return dataset._datapipe, type(dataset)
    return dataset, None


def is_profiling() -> bool:
    return bool(torch.autograd.profiler._is_profiler_enabled)


def untyped_storage(storage: Any) -> Any:
    return storage._untyped_storage


def typed_storage(storage: torch.UntypedStorage, dtype: torch.dtype) -> Any:
    """The public way warns that typed storages are deprecated, yet tensors pickle with them."""
    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)
