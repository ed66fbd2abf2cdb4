"""Wraps the private parts of torch that have to do with devices and with kinds of tensor.

They serve three users: the copies to a device, the encoding of sparse batches, and the guard that
keeps workers off CUDA. If a new torch renames one of these parts, only this file has to change.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from types import FrameType
from typing import Any, NoReturn

import torch
from torch.utils.data._utils.pin_memory import pin_memory

_BY_ROW, _BY_COLUMN = (torch.sparse_csr, torch.sparse_bsr), (torch.sparse_csc, torch.sparse_bsc)
SPARSE_LAYOUTS = (torch.sparse_coo, *_BY_ROW, *_BY_COLUMN)

# The function by which torch's loader pins a batch under `pin_memory=True`.
pin_batch: Callable[[Any], Any] = pin_memory


def return_to_device(backend: Any, index: int) -> None:
    """Make a device current again. Unlike `set_device`, this makes no context on it."""
    getattr(backend, "_maybe_exchange_device", backend.set_device)(index)


def hide_devices() -> None:
    """Make `torch.cuda.device_count()` give 0, whatever `os.environ` says of visible devices."""
    vars(torch.cuda)["_parse_visible_devices"] = list


def leave_function_mode(mode: torch.overrides.TorchFunctionMode) -> None:
    """End `mode` if it is the innermost mode of this thread, and otherwise do nothing."""
    if torch.overrides._get_current_function_mode() is mode:
        mode.__exit__(None, None, None)


def requested_device(args: Sequence[Any], kwargs: Mapping[str, Any]) -> torch.device | None:
    """Return the device that `Tensor.to(*args, **kwargs)` names, or None if it names none.

    A bare index, as in `tensor.to(0)`, is taken to mean a CUDA device.
    """
    target = args[0] if args else kwargs.get("device", kwargs.get("other", kwargs.get("tensor")))
    if isinstance(target, torch.Tensor):
        return target.device
    if isinstance(target, int) and not isinstance(target, bool):
        return torch.device("cuda", target)
    return torch.device(target) if isinstance(target, str | torch.device) else None


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Tell whether the tensor is of a subclass that handles torch's operations by itself.

    Such a tensor, like a jagged nested tensor, keeps its data in tensors among its attributes.
    """
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def dense_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Return plain dense tensors that share the memory of `tensor`.

    For a sparse tensor these are its indices and its values. A dense tensor is its own only part.
    """
    if is_wrapper(tensor):
        return [part for part in vars(tensor).values() if type(part) is torch.Tensor]
    if tensor.layout is torch.sparse_coo:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in _BY_ROW:
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if tensor.layout in _BY_COLUMN:
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    if tensor.is_nested or tensor.is_quantized:
        blank = torch.empty(0, dtype=torch.uint8, device=tensor.device)
        return [blank.set_(tensor.untyped_storage())]
    return [tensor]


def map_parts(tensor: Any, function: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """Build a sparse or nested host tensor again, with `function` applied to each dense part.

    A tensor of any other kind is returned as it is.
    """
    if tensor.layout in SPARSE_LAYOUTS:
        parts, *others = sparse_arguments(tensor)
        return sparse_tensor([function(part) for part in parts], *others)
    if tensor.layout is torch.jagged:  # its offsets stay, as torch knows its ragged size by them
        names, context = tensor.__tensor_flatten__()
        inner = {name: getattr(tensor, name) for name in names}
        inner["_values"] = function(inner["_values"])
        return tensor.__tensor_unflatten__(inner, context, tensor.shape, tensor.stride())
    if not tensor.is_nested:
        return tensor
    sizes, strides = tensor._nested_tensor_size(), tensor._nested_tensor_strides()
    offsets = tensor._nested_tensor_storage_offsets()
    return torch._nested_view_from_buffer(function(tensor.values()), sizes, strides, offsets)


def sparse_arguments(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Return the arguments from which `sparse_tensor` makes this sparse tensor again."""
    coalesced = tensor.layout is torch.sparse_coo and tensor.is_coalesced()
    return dense_parts(tensor), SPARSE_LAYOUTS.index(tensor.layout), tuple(tensor.shape), coalesced


def sparse_tensor(parts: list[Any], layout: int, shape: Any, coalesced: bool) -> torch.Tensor:
    """Make a sparse host tensor over these parts, which are neither copied nor checked.

    `layout` is an index into `SPARSE_LAYOUTS`.
    """
    options: dict[str, Any] = {"size": shape, "device": "cpu", "check_invariants": False}
    if SPARSE_LAYOUTS[layout] is torch.sparse_coo:
        return torch.sparse_coo_tensor(*parts, is_coalesced=coalesced, **options)
    return torch.sparse_compressed_tensor(*parts, layout=SPARSE_LAYOUTS[layout], **options)


def intercept_startup(refuse: Callable[[], NoReturn]) -> None:
    """Make torch call `refuse` wherever it would start CUDA in this process.

    Replacing the Python function is enough, since torch's C++ side looks it up by name each time.
    """
    start = torch.cuda._lazy_init
    for name, module in list(sys.modules.items()):
        if name.startswith("torch.cuda") and vars(module).get("_lazy_init") is start:
            vars(module)["_lazy_init"] = refuse

    def exchange_device(index: int | None) -> int:  # behind `with torch.cuda.device(index)`
        return refuse() if index is None or index >= 0 else -1

    vars(torch.cuda)["_exchange_device"] = exchange_device


def redirect_wrapper_tensors(to_host: Callable[[str], bool]) -> None:
    """Make wrapper and XLA tensors load on the host if `to_host` is true of their saved device.

    Other tensors are redirected through `torch.serialization.register_package`. That misses these
    two kinds, because their pickles name a device and hold no storage with a device's tag.
    """
    locate: Callable[[Any], Any] = torch._utils._get_restore_location

    def restore_location(device: Any) -> Any:
        location = locate(device)
        return "cpu" if to_host(str(location)) else location

    vars(torch._utils)["_get_restore_location"] = restore_location


def moves_a_module(frame: FrameType) -> bool:
    """Tell whether `frame`, which calls `Tensor.to` or `.cuda`, is moving a whole `nn.Module`."""
    return frame.f_back is not None and frame.f_back.f_code is torch.nn.Module._apply.__code__
