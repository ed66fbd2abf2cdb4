"""Explains or defers each attempt to use CUDA in a worker.

A worker cannot see any GPU, so such an attempt would fail with an obscure message. The guard turns
it into a `WorkerCudaError` that names the user's line. One case is allowed: if the loader has
`device=`, `tensor.cuda()` gives a copy on the CPU and a warning, since the loader will move the
batch.

Only the entry points to CUDA are replaced, so no other tensor call pays for the guard.
"""

from __future__ import annotations

import functools
import re
import sys
import traceback
import warnings
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn

import torch

from safeloader._compat import cuda as internals
from safeloader._errors import SafeLoaderWarning, WorkerCudaError
from safeloader._user_code import user_line

_BEFORE_TORCHS_OWN = 7  # a priority among the deserializers, of which torch's start at 10
_NO_CUDA = re.compile(
    r"No CUDA GPUs are available|no CUDA-capable device|(cudaError|CUDA_ERROR_)No_?Device"
    r"|Found no NVIDIA driver|CUDA driver version is insufficient|without ATen_cuda library"
    r"|(compiled|linked) with(out)? (support for )?CUDA|from the 'CUDA' backend"
    r"|Cannot access accelerator device|pin_memory allocator|pinned memory allocator"
    r"|Device type CUDA is not supported|Cannot get CUDA generator",
    re.IGNORECASE,
)
_GIVE_A_DEVICE = (
    'remove the move and pass device="cuda" to safeloader.DataLoader, which then copies each '
    "batch in the main process. torch's own DataLoader has no such argument: with that, move "
    "each batch in the training loop"
)
_STAY_ON_THE_HOST = (
    "work on the CPU here, and run what needs the GPU on the batches in the training loop "
    '(safeloader.DataLoader puts them there with device="cuda"), or set num_workers=0'
)
_PIN_IN_THE_LOADER = (
    'remove the call, and pass pin_memory=True to the loader or device="cuda" to '
    "safeloader.DataLoader"
)

_destination: str | None = None
_reported: set[tuple[str, int]] = set()


def set_destination(device: str | None) -> None:
    """Record the device to which the loader sends its batches.

    None means that they stay on the host.
    """
    global _destination
    _destination = device
    _reported.clear()


@functools.cache
def install() -> None:
    """Replace torch's entry points to CUDA by guarded versions.

    Call this before importing the user's code, which might keep references to the originals.
    """
    internals.intercept_startup(_refuser("uses CUDA"))
    internals.hide_devices()
    _replace(torch.Tensor, "to", _guarded_to(torch.Tensor.to))
    _replace(torch.Tensor, "cuda", _guarded_cuda)
    _replace(torch.Tensor, "pin_memory", _refuser("pins memory", _PIN_IN_THE_LOADER))
    # These fail in their own ways, or not at all, before they would start CUDA.
    _replace(torch.cuda, "set_device", _refuser("selects a CUDA device"))
    for cls in (torch.cuda.Stream, torch.cuda.Event):
        _replace(cls, "__new__", _refuser(f"makes a CUDA {cls.__name__.lower()}"))
    torch.serialization.register_package(_BEFORE_TORCHS_OWN, lambda storage: None, _restore)
    internals.redirect_wrapper_tensors(_is_out_of_reach)


def explained(error: BaseException) -> BaseException:
    """Return a `WorkerCudaError` if this error comes from finding no GPU, and otherwise the error.

    Native code, torch's or another library's, can reach for CUDA without passing the guard.
    """
    if isinstance(error, WorkerCudaError) or not _NO_CUDA.search(_text(error)):
        return error
    refusal = _refusal(_culprit(error), "uses CUDA", _STAY_ON_THE_HOST)
    refusal.__cause__ = error
    return refusal.with_traceback(error.__traceback__)


def _text(error: BaseException) -> str:
    return "".join(traceback.format_exception_only(error))  # survives a broken __str__


def _replace(owner: object, name: str, function: Callable[..., Any]) -> None:
    setattr(owner, name, functools.wraps(getattr(owner, name))(function))


def _guarded_to(original: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def to(self: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        if (args and type(args[0]) is torch.dtype) or not _is_cuda(args, kwargs):
            return original(self, *args, **kwargs)
        _defer(sys._getframe(1))
        kwargs.pop("device", None)
        return original(self.clone(), "cpu", *args[1:], **kwargs)

    return to


def _guarded_cuda(
    self: torch.Tensor,
    device: object = None,
    non_blocking: bool = False,
    memory_format: torch.memory_format = torch.preserve_format,
) -> torch.Tensor:
    _defer(sys._getframe(1))
    return self.clone(memory_format=memory_format)


def _is_cuda(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    device = internals.requested_device(args, kwargs)
    return device is not None and device.type == "cuda"


def _defer(caller: FrameType) -> None:
    """Warn once for each line that its move of a tensor to CUDA is left to the loader.

    Raises `WorkerCudaError` instead if the loader has no device, or if a whole module is being
    moved.
    """
    filename, line = place = _culprit(caller)
    if internals.moves_a_module(caller):
        raise _refusal(place, "moves a module to CUDA", _STAY_ON_THE_HOST)
    if _destination is None:
        raise _refusal(place, "moves a tensor to CUDA", _GIVE_A_DEVICE)
    if place not in _reported:
        _reported.add(place)
        message = (
            f"{filename}:{line} moves a tensor to CUDA in a worker. It gets a copy on the CPU "
            f"instead, and the loader sends each batch to {_destination}. Fix: remove the move."
        )
        warnings.warn_explicit(message, SafeLoaderWarning, filename, line)


def _refuser(what: str, fix: str = _STAY_ON_THE_HOST) -> Callable[..., NoReturn]:
    """Make a function that raises `WorkerCudaError`, saying that the user's line does `what`."""

    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise _refusal(_culprit(sys._getframe(1)), what, fix)

    return refuse


def _refusal(place: tuple[str, int], what: str, fix: str) -> WorkerCudaError:
    return WorkerCudaError(
        f"{place[0]}:{place[1]} {what} in a DataLoader worker. Workers cannot use CUDA: "
        f"each would need a context of its own on the GPU.\nFix: {fix}."
    )


def _culprit(origin: FrameType | BaseException) -> tuple[str, int]:
    """Return the file and line to blame: the user's, or failing that the innermost."""
    line = user_line(origin, or_innermost=True)
    return (line.filename, line.lineno) if line else ("<unknown>", 0)


def _restore(storage: Any, location: str) -> Any:
    """Keep a storage that is being unpickled on the CPU, if its own device is not available."""
    return storage if _is_out_of_reach(location) else None


def _is_out_of_reach(location: str) -> bool:
    """Whether a worker cannot use the device that `location` names, such as "cuda:0"."""
    kind = location.partition(":")[0]
    if kind in ("cpu", "meta"):
        return False
    available = getattr(getattr(torch, kind, None), "is_available", None)
    return kind == "cuda" or available is None or not available()
