"""The ways from a host batch to a delivered one, each split into its two threads' halves."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from safeloader._device.choice import accelerator, backend, with_index
from safeloader._device.copying import Copier
from safeloader._device.walk import tensors_in
from safeloader._torch.cuda import dense_parts, pin_batch


@dataclass(frozen=True)
class Staged:
    batch: Any
    arrival: Any = None  # an event on the side stream, after the last copy
    tensors: Iterable[torch.Tensor] = ()


class Route:
    """Leaves a batch as it is."""

    def stage(self, batch: Any) -> Staged:
        """Start the batch on its way. Any thread may do this."""
        return Staged(batch)

    def deliver(self, staged: Staged) -> Any:
        """Make it safe to use on the calling thread's current stream."""
        return staged.batch


class PinOnly(Route):
    def __init__(self, device: torch.device) -> None:
        self._device = device

    def stage(self, batch: Any) -> Staged:
        with _selected(self._device):
            return Staged(pin_batch(batch))


class PlainCopy(Route):
    """For a device without streams. The consumer copies, as such a backend may have one queue."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def deliver(self, staged: Staged) -> Any:
        return Copier(self._device, pin=False).rebuild(staged.batch)


class SideStream(Route):
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._backend = backend(device)
        with _selected(device):
            self._stream = _side_stream(device)
            self._pin = _can_pin()

    def stage(self, batch: Any) -> Staged:
        copier = Copier(self._device, self._pin)
        with _selected(self._device):
            self._wait_for_residents(batch)
            with self._backend.stream(self._stream):
                moved = copier.rebuild(batch)
                return Staged(moved, self._stream.record_event(), copier.made)

    def deliver(self, staged: Staged) -> Any:
        with _selected(self._device):
            consumer = self._backend.current_stream()
            consumer.wait_event(staged.arrival)
            # Or the allocator would give the memory to a later batch while the step still reads it.
            self._record(staged.tensors, consumer)
        return staged.batch

    def _wait_for_residents(self, batch: Any) -> None:
        """With no workers a batch may hold device tensors, which an object's `to` may read."""
        if residents := [tensor for tensor in tensors_in(batch) if tensor.device == self._device]:
            self._stream.wait_stream(self._backend.current_stream())
            self._record(residents, self._stream)

    def _record(self, tensors: Iterable[torch.Tensor], stream: Any) -> None:
        for tensor in tensors:
            for part in dense_parts(tensor):
                if part.device == self._device:
                    part.record_stream(stream)


def choose_route(device: torch.device | None, pin: bool) -> Route:
    if device is None or device.type == "cpu":
        owner = accelerator() if pin else None
        return Route() if owner is None or owner.type == "mps" else PinOnly(with_index(owner))
    needed = ("Stream", "stream", "current_stream", "device")
    if all(hasattr(backend(device), name) for name in needed):
        return SideStream(with_index(device))
    return PlainCopy(with_index(device))


@functools.cache
def _side_stream(device: torch.device) -> Any:
    """One for good: the allocator caches memory per stream, so one per epoch would multiply it."""
    return backend(device).Stream(device)


def _can_pin() -> bool:
    try:
        return torch.empty(1, device="cpu", pin_memory=True).is_pinned()
    except RuntimeError:
        return False


@contextlib.contextmanager
def _selected(device: torch.device) -> Iterator[None]:
    """Make `device` current. Without this, switching streams makes a context on device 0."""
    select = getattr(backend(device), "device", contextlib.nullcontext)
    with select(device):
        yield
