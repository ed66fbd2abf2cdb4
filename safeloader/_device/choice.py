"""Chooses the device that `device=` names, makes it current, and finds which dtypes it takes.

A CUDA context takes device memory for as long as the process lives, and torch makes one on
whichever device is current when it is first needed. Every rank of a job would so leave a context on
device 0. To avoid that, the choice is made in three steps:

1. `resolve_device` checks the argument when the loader is built, and makes no context. For a
   named device it does not even start the CUDA driver, after which no rank could be forked.
2. `with_index` turns a bare "cuda" into "cuda:1", say, when an epoch starts. By then the script has
   had its chance to call `torch.cuda.set_device`.
3. `on_device` makes that device current around all our work, and restores the caller's afterwards.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from safeloader._compat.cuda import return_to_device
from safeloader._errors import warn
from safeloader._interrupts import with_cleanup
from safeloader._user_code import user_line

_T = TypeVar("_T")

_CHOICES = 'Fix: pass "cpu", "cuda", "cuda:1", a torch.device, or "auto" for the best one here.'
_SINGLE_PRECISION = {torch.float64: torch.float32, torch.complex128: torch.complex64}


def resolve_device(device: object) -> torch.device | None:
    """Turn a `device=` argument into a device that exists, or raise an error that says why not.

    A device that was given without an index, such as "cuda", is returned without one.
    """
    if device is None:
        return None
    if isinstance(device, str) and device == "auto":
        return accelerator() or torch.device("cpu")
    if isinstance(device, bool) or not isinstance(device, str | int | torch.device):
        raise TypeError(f"{_as_given(device)} is not a device. {_CHOICES}")
    try:
        resolved = torch.device(device)
    except RuntimeError as error:
        raise ValueError(f"{_as_given(device)} does not name a device here. {_CHOICES}") from error
    count = _device_count(resolved)
    if resolved.type != "cpu" and not 0 <= (resolved.index or 0) < count:
        raise RuntimeError(
            f"{_as_given(device)} is not available: torch {torch.__version__} sees {count} "
            f"{resolved.type} device{'' if count == 1 else 's'} in this process. "
            'Fix: name one that is there, or pass device="auto" for the best one here.'
        )
    return resolved


def _device_count(device: torch.device) -> int:
    """Count the devices of this type. A type with no count of its own is tried out instead."""
    module = backend(device)
    if device.type == "cuda":  # this asks NVML, whereas `is_available` would start the driver
        return int(module.device_count())
    if hasattr(module, "device_count"):
        return int(module.device_count()) if module.is_available() else 0
    try:
        torch.empty(0, device=device)
    except (RuntimeError, ImportError):
        return 0
    return (device.index or 0) + 1


def _as_given(device: object) -> str:
    """Return the start of an error message, such as "train.py:12: device='gpu'"."""
    return f"{line}: device={device!r}" if (line := user_line()) else f"device={device!r}"


def accelerator() -> torch.device | None:
    """Return the accelerator that this process can use, without an index, or else None."""
    if not torch.accelerator.is_available():
        return None
    current = torch.accelerator.current_accelerator()
    return None if current is None else torch.device(current.type)


def backend(device: torch.device) -> Any:
    """Return torch's module for the device, such as `torch.cuda`, or None if it has none."""
    try:
        return torch.get_device_module(device.type)
    except RuntimeError:
        return None


def with_index(device: torch.device) -> torch.device:
    """Give a device that has no index the index of the calling thread's current device."""
    module = backend(device)
    if device.index is not None or not hasattr(module, "current_device"):
        return device
    return torch.device(device.type, module.current_device())


def on_device(device: torch.device, work: Callable[[], _T]) -> _T:
    """Call `work` while `device` is current, and then make the caller's device current again.

    Unlike `with torch.cuda.device(...)`, this restores the device wherever Ctrl-C lands.
    """
    module = backend(device)
    if not hasattr(module, "set_device") or (before := module.current_device()) == device.index:
        return work()

    def switched() -> _T:
        module.set_device(device.index)
        return work()

    return with_cleanup(lambda: return_to_device(module, before), switched)


def with_accepted_dtype(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Cast a tensor to single precision if `device` refuses double, as Apple's MPS does.

    Any other tensor is returned as it is.
    """
    dtype = tensor.dtype
    if dtype in _SINGLE_PRECISION and device.type != "cuda" and _needs_single(device, dtype):
        return tensor.to(_SINGLE_PRECISION[dtype])
    return tensor


@functools.cache
def _needs_single(device: torch.device, dtype: torch.dtype) -> bool:
    """Tell whether the device refuses `dtype` but takes it in single precision, and warn if so.

    The answer is cached, so the warning comes once for each device and dtype.
    """
    single = _SINGLE_PRECISION[dtype]
    if _accepts(device, dtype) or not _accepts(device, single):
        return False
    warn(
        f"The {device.type} device has no {dtype}, so such tensors in a batch arrive as "
        f"{single}. default_collate makes torch.float64 of Python floats. "
        f"Fix: have the dataset return {single} tensors."
    )
    return True


def _accepts(device: torch.device, dtype: torch.dtype) -> bool:
    """Find out whether the device takes a dtype, by sending it one element."""
    try:
        torch.zeros(1, dtype=dtype, device="cpu").to(device)
    except torch.OutOfMemoryError:  # a RuntimeError too, but it says nothing about the dtype
        raise
    except (TypeError, RuntimeError):
        return False
    return True
