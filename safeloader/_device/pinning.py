"""Copies host tensors into torch's pinned memory, and shares a large copy among several threads.

A GPU can read memory while the host goes on only if that memory is pinned. `pinned_copy` serves
the tensors that cannot take the direct path, and `pin_as_torch_does` serves `pin_memory=True`.

One thread fills pinned memory several times more slowly than the GPU reads it, so a large tensor is
split among threads. They are our own. torch's pool will not do, because torchrun cuts it to one
thread, and because it stalls when the workers keep the cores busy.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from torch.overrides import TorchFunctionMode

from safeloader._compat.cuda import leave_function_mode, pin_batch
from safeloader._interrupts import uninterrupted, with_cleanup
from safeloader._machine.resources import usable_cpus

_T = TypeVar("_T")

# The least that a thread is given. Copying it takes about ten times as long as starting the thread.
_BYTES_PER_THREAD = 1 << 22
_MOST_THREADS = 8
# torch copies fewer bytes than this without its pool of threads, so such a copy is left to torch.
_SERIAL_BYTES = 1 << 15

_usable_cpus = functools.cache(usable_cpus)  # reading the quota takes longer than a small copy


def is_one_run(tensor: torch.Tensor) -> bool:
    """Tell whether copying one unbroken run of bytes copies the whole tensor.

    That holds for a contiguous tensor and for its transpose. It does not hold for a view with gaps,
    for an expanded tensor, or for a tensor that is more than its bytes: a sparse, nested or
    quantized tensor, a lazy conjugate or negation, or a tensor that requires a gradient.
    """
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        return False
    if tensor.requires_grad or tensor.is_conj() or tensor.is_neg():
        return False
    if tensor.is_contiguous():
        return True
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return tensor.permute(order).is_contiguous()


def pinned_copy(tensor: torch.Tensor) -> torch.Tensor:
    """Return a copy of the tensor in pinned memory.

    A dense tensor is copied even if it is pinned already. Its owner may be a dataset that refills
    one buffer, and would then write to it while the device reads it.
    """
    if tensor.layout is not torch.strided or tensor.is_nested:
        return tensor.pin_memory()
    # Unlike pin_memory(), this closes gaps. torch would close them later, in pageable memory.
    copy = torch.empty_like(tensor, device="cpu", pin_memory=True)
    if tensor.nbytes < _SERIAL_BYTES or not is_one_run(tensor):
        return copy.copy_(tensor)
    copy_bytes(copy, tensor)
    return copy


def copy_bytes(target: torch.Tensor, source: torch.Tensor) -> None:
    """Copy one run of bytes to another of its size, on several threads if it is large."""
    size = source.nbytes
    threads = max(1, min(size // _BYTES_PER_THREAD, _MOST_THREADS, _usable_cpus()))
    step = -(-size // threads)

    # Each thread holds the tensors, in case a signal handler's exception ends the wait for it.
    def copy_part(at: int) -> None:
        ctypes.memmove(target.data_ptr() + at, source.data_ptr() + at, min(step, size - at))

    if threads == 1:
        copy_part(0)
    else:
        run_on_threads([functools.partial(copy_part, at) for at in range(0, size, step)])


def pin_as_torch_does(batch: Any) -> Any:
    """Return the batch that torch's loader gives under `pin_memory=True`.

    torch's own function walks the batch, so exactly the same objects are pinned. Only the copying
    of large tensors is ours.
    """
    return Intercepting(_pin_on_threads).run(lambda: pin_batch(batch))


def _pin_on_threads(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Replace `Tensor.pin_memory` by `pinned_copy` for a large tensor that is one run of bytes.

    For such a tensor the two give the same result, and `pinned_copy` may use several threads.
    """
    if func is torch.Tensor.pin_memory and type(tensor := args[0]) is torch.Tensor:
        large = tensor.is_cpu and is_one_run(tensor) and tensor.nbytes >= _SERIAL_BYTES
        if large and not tensor.is_pinned():
            return pinned_copy(tensor)
    return func(*args, **kwargs)


class Intercepting(TorchFunctionMode):
    """Calls `handler(func, args, kwargs)` in place of each of torch's functions, during `run`."""

    def __init__(self, handler: Callable[..., Any]) -> None:
        super().__init__()
        self._handler = handler

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._handler(func, args, kwargs or {})

    def run(self, work: Callable[[], _T]) -> _T:
        """Call `work` on this thread. Unlike `with`, this ends the mode wherever Ctrl-C lands."""

        def intercepted() -> _T:
            self.__enter__()  # type: ignore[no-untyped-call]
            return work()

        return with_cleanup(lambda: leave_function_mode(self), intercepted)


def run_on_threads(calls: Sequence[Callable[[], object]]) -> None:
    """Run the calls on other threads, wait for them all, and raise the first error.

    Ctrl-C is put off until they have ended. If threads run out, this thread makes every call
    itself, so a call must do no harm when it is made twice.
    """

    def run() -> None:
        try:
            with ThreadPoolExecutor(_MOST_THREADS) as pool:
                jobs: list[Callable[[], object]] = [pool.submit(call).result for call in calls]
        except RuntimeError:  # Python is exiting, or the process is at its limit of threads
            jobs = list(calls)
        for job in jobs:
            job()

    uninterrupted(run)
