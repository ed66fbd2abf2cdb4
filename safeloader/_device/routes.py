"""The ways from a host batch to the one that the caller gets."""

from __future__ import annotations

import contextlib
import functools
import signal
from collections import deque
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from safeloader._device.choice import accelerator, backend, with_index
from safeloader._device.copying import Copier
from safeloader._device.registry import Reader
from safeloader._device.sources import DIRECT, Sources
from safeloader._device.staging import pin_as_torch_does
from safeloader._device.walk import tensors_in
from safeloader._inspect.handlers import came_from_handler
from safeloader._torch.cuda import dense_parts

AHEAD = 2  # batches that are copied before their turn
LAG = 2  # batches handed out whose steps the device may have yet to finish

Upcoming = Iterable[tuple[int, Any]]

# By device, the events of the last steps of an epoch: short epochs must not outrun it either.
last_steps: dict[torch.device, deque[Any]] = {}


class Route:
    """Leaves each batch as it is."""

    def deliver(self, number: int, batch: Any, upcoming: Upcoming) -> Any:
        """The batch, safe to use on the calling thread's current stream."""
        return batch

    def describe(self) -> tuple[str, str]:
        """The name of the way that batches have gone, and why that was not the direct one."""
        return "plain", "there is no accelerator to pin memory for"

    def close(self) -> None:
        """Let go of whatever was kept for the device."""


class PinOnly(Route):
    """Gives the caller a copy in pinned memory."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def deliver(self, number: int, batch: Any, upcoming: Upcoming) -> Any:
        with _selected(self._device):
            return pin_as_torch_does(batch)

    def describe(self) -> tuple[str, str]:
        return "pinned", "without device=, pin_memory=True gives the caller a copy on the host"


class PlainCopy(Route):
    """Copies each batch in its turn, to a device without streams."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def deliver(self, number: int, batch: Any, upcoming: Upcoming) -> Any:
        return Copier(self._device).copy(batch)

    def describe(self) -> tuple[str, str]:
        return "plain", f"the {self._device.type} device has no streams"


class _Copy(NamedTuple):
    """A batch whose copy has been queued."""

    batch: Any
    done: Any  # an event on the side stream
    tensors: list[torch.Tensor]


class SideStream(Route):
    """Copies batches on a stream of their own, up to `AHEAD` before their turn."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._backend = backend(device)
        with _selected(device):
            self._stream = _side_stream(device)
            self._sources = Sources(device) if _can_pin() else None
        self._early: dict[int, tuple[Any, _Copy | None]] = {}  # host batches, and their copies
        self._reading: deque[tuple[Any, list[Reader]]] = deque()  # until each event
        self._steps = last_steps.pop(device, deque())

    def deliver(self, number: int, batch: Any, upcoming: Upcoming) -> Any:
        with _selected(self._device):
            consumer = self._backend.current_stream(self._device)
            self._wait_for_steps(consumer)
            while self._reading and self._reading[0][0].query():
                self._reading.popleft()
            host, copy = self._early.pop(number, (None, None))
            if copy is None or host is not batch:
                copy = self._start(batch, consumer)
            self._start_early(upcoming, consumer)
            consumer.wait_event(copy.done)
            # Or the allocator would give the memory to a later batch while the step still reads it.
            self._record(copy.tensors, consumer)
        return copy.batch

    def describe(self) -> tuple[str, str]:
        if self._sources is None:
            return "plain", f"memory cannot be pinned for the {self._device.type} device"
        reason = self._sources.reason()
        return "direct" if reason == DIRECT else "pinned", reason

    def close(self) -> None:
        if self._sources is not None and (self._reading or self._sources.readers):
            with contextlib.suppress(RuntimeError), _selected(self._device):  # the context is lost
                self._stream.synchronize()
            self._reading.clear()
            self._sources.readers.clear()
        self._early.clear()
        if self._steps:
            last_steps[self._device], self._steps = self._steps, deque()

    def _wait_for_steps(self, consumer: Any) -> None:
        """Keep the host within `LAG` steps of the device, which holds each batch until its own."""
        self._steps.append(consumer.record_event())
        while len(self._steps) > LAG:
            self._steps.popleft().synchronize()

    def _start(self, batch: Any, consumer: Any) -> _Copy:
        sources = self._sources
        copier = Copier(self._device, sources, functools.partial(self._wait_for_held, consumer))
        try:  # the context manager takes longer than a small batch's copies
            self._backend.set_stream(self._stream)
            moved = copier.copy(batch)
        finally:
            self._backend.set_stream(consumer)
        done = self._stream.record_event()
        if sources is not None and sources.readers:  # with any that an error has left
            self._reading.append((done, sources.readers))
            sources.readers = []
        return _Copy(moved, done, copier.made)

    def _start_early(self, upcoming: Upcoming, consumer: Any) -> None:
        """Start on the first upcoming batches, and drop the copies of those that no longer come."""
        early, gone, waiting = self._early, set(self._early), []
        for number, batch in upcoming:
            if number in gone:
                gone.remove(number)
            else:
                waiting.append((number, batch))
            if not gone and len(early) + len(waiting) >= AHEAD:
                break
        for number in gone:
            early.pop(number, None)
        for number, batch in waiting[: AHEAD - len(early)]:
            early[number] = batch, None
            try:
                early[number] = batch, self._start(batch, consumer)
            except Exception as error:
                # It is tried again in its turn. A kept error would keep the caller's frames alive.
                if came_from_handler(error, signal.valid_signals()):
                    raise

    def _wait_for_held(self, consumer: Any, value: object) -> None:
        """Order the side stream after the device tensors that an object's own `to` may read."""
        if held := [tensor for tensor in tensors_in(value) if tensor.device == self._device]:
            self._stream.wait_stream(consumer)
            self._record(held, self._stream)

    def _record(self, tensors: Iterable[torch.Tensor], stream: Any) -> None:
        for tensor in tensors:
            for part in dense_parts(tensor):
                if part.device == self._device:
                    part.record_stream(stream)


def choose_route(device: torch.device | None, pin: bool) -> Route:
    """The best route to `device`. One without an index is the calling thread's current one."""
    if device is None or device.type == "cpu":
        owner = accelerator() if pin else None
        return Route() if owner is None or owner.type == "mps" else PinOnly(with_index(owner))
    needed = ("Stream", "set_stream", "current_stream", "device")
    if all(hasattr(backend(device), name) for name in needed):
        return SideStream(with_index(device))
    return PlainCopy(with_index(device))


@functools.cache
def _side_stream(device: torch.device) -> Any:
    """The device's one copying stream. The allocator caches memory for each stream apart."""
    return backend(device).Stream(device)


def _can_pin() -> bool:
    try:
        return torch.empty(1, device="cpu", pin_memory=True).is_pinned()
    except RuntimeError:
        return False


def _selected(device: torch.device) -> Any:
    """Make `device` current. Without this, switching streams makes a context on device 0."""
    return getattr(backend(device), "device", contextlib.nullcontext)(device)
