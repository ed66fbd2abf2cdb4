"""Casts double precision down for a device that refuses it, as Apple's MPS does."""

from __future__ import annotations

import functools

import torch

from safeloader._errors import warn

_SINGLE = {torch.float64: torch.float32, torch.complex128: torch.complex64}


def acceptable(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """The tensor itself, or a copy in single precision if `device` refuses its dtype."""
    dtype = tensor.dtype
    if dtype in _SINGLE and device.type != "cuda" and _refuses(device, dtype):
        return tensor.to(_SINGLE[dtype])
    return tensor


@functools.cache
def _refuses(device: torch.device, dtype: torch.dtype) -> bool:
    """Try the dtype on the device, and warn if only its single precision is taken."""
    if _takes(device, dtype) or not _takes(device, _SINGLE[dtype]):
        return False
    warn(
        f"The {device.type} device has no {dtype}, so such tensors in a batch arrive as "
        f"{_SINGLE[dtype]}. default_collate makes torch.float64 of Python floats. "
        f"Fix: have the dataset return {_SINGLE[dtype]} tensors."
    )
    return True


def _takes(device: torch.device, dtype: torch.dtype) -> bool:
    try:
        torch.zeros(1, dtype=dtype, device="cpu").to(device)
    except torch.OutOfMemoryError:
        raise
    except (TypeError, RuntimeError):
        return False
    return True
