"""The private parts of torch's loader and storage classes that the engine relies on."""

from __future__ import annotations

import functools
import inspect
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import dataloader
from torch.utils.data._utils import collate, worker
from torch.utils.data.datapipes import datapipe

from safeloader._compat.cuda import is_wrapper
from safeloader._compat.view import LoaderView
from safeloader._interrupts import with_setting

# The base class of torch's iterators. Its __init__ and _reset make the random draws that start an
# epoch, and warn about pinning.
BaseIterator = dataloader._BaseDataLoaderIter
collate_fn_map: dict[Any, Callable[..., Any]] = collate.default_collate_fn_map
collate_tensors: Callable[..., Any] = collate.collate_tensor_fn
collate_arrays: Callable[..., Any] = collate.collate_numpy_array_fn
collate_ints: Callable[..., Any] = collate.collate_int_fn
sharding_init_fn: Callable[..., None] = dataloader._sharding_worker_init_fn


def set_up_iterator(iterator: Any, loader: Any, start_sampler: bool = True) -> None:
    """Copy a loader's settings to its iterator, and make the random draws that start an epoch.

    With `start_sampler=False`, `iter()` is not called on the loader's sampler.
    """
    shown: Any = loader if start_sampler else LoaderView(loader, _index_sampler=())
    BaseIterator.__init__(iterator, shown)
    iterator._index_sampler = loader._index_sampler


def restart_sampler(iterator: Any, loader: Any) -> None:
    """Start the sampler again, as torch does for each epoch that has workers."""
    BaseIterator._reset(iterator, loader)


def added_collate_functions() -> dict[Any, Callable[..., Any]]:
    """The entries of `default_collate_fn_map` that are not torch's own."""
    return {
        kind: function
        for kind, function in collate_fn_map.items()
        if getattr(function, "__module__", None) != collate.__name__
    }


def is_unpatched(function: object) -> bool:
    """Whether this function or method was written in `torch.utils.data`, and not put there later.

    Its globals tell, which `functools.wraps` does not copy.
    """
    return str(getattr(function, "__globals__", {}).get("__name__")).startswith("torch.utils.data.")


def set_worker_info(**fields: Any) -> None:
    """Make `get_worker_info()` answer with these fields, or with None if there are none."""
    worker._worker_info = worker.WorkerInfo(**fields) if fields else None


def roots(dataset: Any, collate_fn: object, worker_init_fn: object) -> dict[str, object]:
    """Return the three objects that a loader sends to workers, by the names that reports use."""
    return {
        "dataset": unwrapped(dataset),
        "collate_fn": collate_fn,
        "worker_init_fn": worker_init_fn,
    }


def unwrapped(dataset: Any) -> Any:
    """Take a DataPipe out of the wrapper that torch's loader puts around it.

    The wrapper pickles the DataPipe in torch's own way, and so would bypass safeloader's pickler.
    Any other dataset is returned as it is.
    """
    is_wrapper = issubclass(type(dataset), datapipe._DataPipeSerializationWrapper)
    return dataset._datapipe if is_wrapper else dataset


def wrapped(dataset: Any) -> Any:
    """Put a DataPipe into the wrapper that torch's loader uses. Other datasets need no wrapper."""
    if issubclass(type(dataset), datapipe.IterDataPipe):
        return datapipe._IterDataPipeSerializationWrapper(dataset)
    if issubclass(type(dataset), datapipe.MapDataPipe):
        return datapipe._MapDataPipeSerializationWrapper(dataset)
    return dataset


def index_sampler(loader: Any) -> Any:
    """Return the loader's batch sampler if it makes batches, and otherwise its sampler."""
    return loader._index_sampler


def was_measured(loader: Any) -> bool:
    """Whether `len()` was called on this loader of an iterable dataset."""
    return loader._IterableDataset_len_called is not None


def is_profiling() -> bool:
    """Whether torch's profiler is recording."""
    return bool(torch.autograd.profiler._is_profiler_enabled)


def untyped_storage(storage: Any) -> Any:
    """Return the bytes behind a `TypedStorage`, without the warning that it is deprecated."""
    return storage._untyped_storage


def typed_storage(storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.TypedStorage:
    """Make the storage that tensors pickle with, without the warning that it is deprecated."""
    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def reduce_tensor_subclass(tensor: Any) -> tuple[Any, ...] | None:
    """Reduce an instance of a tensor subclass to a plain tensor, its class and its attributes.

    Return None if the subclass has its own `__reduce_ex__` or `__torch_dispatch__`, since those
    three parts may then not describe the instance.
    """
    cls: Any = type(tensor)
    base = torch.Tensor
    if cls.__reduce_ex__ is not base.__reduce_ex__ or is_wrapper(tensor):
        return None
    with torch._C.DisableTorchFunctionSubclass():
        plain = tensor.detach().as_subclass(base)
        needs_grad = tensor.requires_grad and tensor.is_leaf
    return _rebuild_subclass, (plain, cls, needs_grad, torch._utils._get_obj_state(tensor))


def _rebuild_subclass(plain: torch.Tensor, cls: Any, needs_grad: bool, state: object) -> Any:
    """Unpickle the tensor that `reduce_tensor_subclass` took apart."""
    tensor = torch.Tensor._make_subclass(cls, plain, needs_grad)
    return torch._tensor._rebuild_from_type_v2(lambda: tensor, cls, (), state)


def set_deterministic(enabled: bool, warn_only: bool) -> None:
    """Set deterministic mode, without the seconds that importing the compiler would take."""
    torch._C._set_deterministic_algorithms(enabled, warn_only=warn_only)


SUBMODULES = "_modules"  # the key, in a module's `__dict__`, of its submodules by name


_BOXED = "dataset_holder"  # since torch 2.14 the dataset comes in a list, which the worker empties
# The parameters by which torch's worker loop is recognised, besides the dataset.
_ALWAYS = {"dataset_kind", "collate_fn", "init_fn", "data_queue"}


class WorkerCall(NamedTuple):
    """The arguments with which torch's loader starts the loop of one of its worker processes."""

    dataset: Any
    collate_fn: Any
    worker_init_fn: Any
    results: object  # the queue that all workers of one iterator share
    rest: dict[str, Any]  # every argument but the first three


def read_worker_call(
    target: Callable[..., object] | None, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> WorkerCall | None:
    """Take apart a process's target and arguments, if they are those of torch's worker loop.

    The loop is recognised by the names of its parameters. Any other call gives None.
    """
    if not inspect.isfunction(target):
        return None
    try:
        rest = dict(inspect.signature(target).bind(*args, **kwargs).arguments)
    except TypeError:
        return None
    if not rest.keys() >= _ALWAYS or rest.keys().isdisjoint({"dataset", _BOXED}):
        return None
    dataset = rest.pop(_BOXED)[0] if _BOXED in rest else rest.pop("dataset")
    collate_fn, init_fn = rest.pop("collate_fn"), rest.pop("init_fn")
    return WorkerCall(dataset, collate_fn, init_fn, rest["data_queue"], rest)


def worker_arguments(
    target: Callable[..., object],
    dataset: object,
    collate_fn: object,
    worker_init_fn: object,
    rest: dict[str, Any],
) -> dict[str, Any]:
    """Put the parts of a `WorkerCall` together again, as keyword arguments for `target`."""
    boxed = _BOXED in inspect.signature(target).parameters
    held = {_BOXED: [dataset]} if boxed else {"dataset": dataset}
    return {**rest, **held, "collate_fn": collate_fn, "init_fn": worker_init_fn}


_SMALL_STATE = np.random.SFC64(0)


def has_cached_gaussian() -> bool:
    """Whether NumPy's global generator has a cached value for its next normal draw.

    NumPy makes normal deviates in pairs, and keeps the second for the next call. `get_state` tells
    whether it has one, but takes 80 microseconds to copy the Mersenne Twister's state as well. So a
    bit generator with a small state is swapped in for that call.
    """
    own: Any = np.random.mtrand._rand
    swap = functools.partial(setattr, own, "_bit_generator")
    state = with_setting(swap, own._bit_generator, _SMALL_STATE, own.get_state, False)
    return bool(state["has_gauss"])


# The generators behind `random.random` and `np.random.rand`. A test may have replaced those names.
global_generators: tuple[Any, Any] = vars(random)["_inst"], vars(np.random.mtrand)["_rand"]


def print_options() -> dict[str, Any]:
    """torch's options for printing a tensor, as `torch.set_printoptions` takes them."""
    return dict(vars(torch._tensor_str.PRINT_OPTS))
