"""Copies the tensors of one batch to a device, and builds the batch again around the copies.

`Copier` walks the batch. It sends each tensor that it meets, and lets an object that has its own
`to()`, such as a `PackedSequence`, decide what moves. While such a method runs, `_redirect` catches
its calls of `Tensor.to` and `Tensor.pin_memory`, so that they too can take the direct path.

On a device with streams the copies are only queued, on a copying stream, and a `PendingCopy` stands
for them. The caller's own stream is called the consumer. Its queued steps may lag far behind the
host, so a batch that the caller has freed may not have been read yet, and torch's allocator may
give us that very memory for a new batch. Each dense tensor is therefore sent in three steps:

1. Allocate its memory on the consumer's stream. From then on torch treats the tensor exactly as
   one from `.to(device)`: once freed, the memory is reused only in the order of that stream.
2. Make the copying stream wait for all that the consumer has queued so far, which includes the
   last step that read this memory.
3. Queue the copy.

The wait comes after the allocation. In the other order, another thread could queue a step and free
its batch in between, and the copy would overwrite that batch before the step had read it.

We cannot come between the allocation and the copy of a sparse tensor, or of whatever an object's
own method allocates. There the wait comes first, and the memory belongs to the copying stream.

`Tensor.record_stream` is no substitute for the wait. It cannot reach memory inside a native object,
does nothing under a pluggable allocator, and makes a forked child abort when it frees the tensor.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch

from safeloader._compat.cuda import is_wrapper, requested_device
from safeloader._device.choice import backend, with_accepted_dtype
from safeloader._device.direct import Reader, Sources, is_composite
from safeloader._device.pinning import Intercepting
from safeloader._device.walk import UNHANDLED, Rebuilder, holds_tensor, shallow_copy
from safeloader._interrupts import with_cleanup, with_setting

# These names end in an underscore, as those of torch's in-place methods do, but they only read.
_READ_ONLY = frozenset({"__get__", "__getitem__", "__len__"})


class PendingCopy:
    """One batch's copy on a copying stream, with all that must stay alive until it is over.

    Its owner calls `queue`, and must call `finish` before it drops this object or hands out
    `moved`. That holds even if `queue` has raised, since some copies may be under way by then.
    """

    def __init__(self, host: Any, device: torch.device, stream: Any, consumer: Any) -> None:
        self.host = host  # the batch as it came
        self.moved: Any = None  # the batch on the device
        self._device, self._backend = device, backend(device)
        self._stream, self._consumer = stream, consumer
        self._done: Any = None  # an event after the last copy
        self._readers: list[Reader] = []
        self._targets: list[torch.UntypedStorage] = []

    @property
    def is_queued(self) -> bool:
        """Whether the whole batch was queued. It is false if an error cut `queue` short."""
        return self._done is not None

    def queue(self, sources: Sources | None) -> None:
        """Queue the copies of the whole batch. `sources` is None if memory cannot be pinned."""
        if sources is not None:
            sources.readers = self._readers
        copier = Copier(self._device, sources, self)
        select = self._backend.set_stream
        self.moved = with_setting(select, self._consumer, self._stream, copier.copy, self.host)
        self._done = self._stream.record_event()

    def finish(self) -> None:
        """Wait for the copies, and only then let go of the memory that they read and write."""
        (self._done if self.is_queued else self._stream).synchronize()
        self._readers.clear()
        self._targets.clear()

    def follow_consumer(self) -> None:
        """Make the copying stream wait for the steps that have been queued so far."""
        self._stream.wait_stream(self._consumer)

    def allocate(self, source: torch.Tensor) -> torch.Tensor:
        """Return a device tensor like `source`, to which the copying stream may safely write."""
        self._backend.set_stream(self._consumer)
        try:
            target = torch.empty_like(source, device=self._device)
        finally:
            self._backend.set_stream(self._stream)
        # An object's method may drop the tensor at once, as `x.to(device).float()` does. If that
        # freed the memory, the next step could be given it while our copy is still to come.
        self._targets.append(target.untyped_storage())
        self.follow_consumer()  # after the allocation: see the top of this file
        return target

    def stream_is_current(self) -> bool:
        """Tell whether the copying stream is current. An object's method may select another."""
        return bool(self._backend.current_stream(self._device) == self._stream)


class Copier(Rebuilder):
    """Moves one batch to `device`, and leaves the original batch as it was.

    With `pending`, the copies go to its copying stream, which must be current. With `sources` too,
    they read pinned memory, and the host does not wait for them. With neither, each copy is a plain
    `.to(device)`.
    """

    def __init__(
        self,
        device: torch.device,
        sources: Sources | None = None,
        pending: PendingCopy | None = None,
    ) -> None:
        super().__init__()
        self.device = device
        self.sources = sources
        self.pending = pending

    def copy(self, batch: Any) -> Any:
        """Return the batch with its tensors on the device."""
        if self.sources is None:
            return self.rebuild(batch)
        return with_cleanup(self.sources.end_batch, self._copy_from, self.sources, batch)

    def _copy_from(self, sources: Sources, batch: Any) -> Any:
        moved = self.rebuild(batch)
        sources.finish_pinning(moved)
        return moved

    def replace(self, value: Any) -> Any:
        """Move a tensor, or an object with its own `to` or `pin_memory` method."""
        cls = type(value)
        if isinstance(value, torch.Tensor):
            if value.is_meta or value.device == self.device:
                return value
            if _is_ordinary(value):
                return self._send_with_attributes(value)
            return self._call_own_to(value)
        moves = _moves_itself(value)
        pins = self.sources is not None and callable(getattr(cls, "pin_memory", None))
        if not (moves or pins):
            return UNHANDLED
        # These methods often work in place, and with no workers the object may be the dataset's.
        value = value if isinstance(value, tuple) else shallow_copy(value)
        if pins:
            value = self._call_method(value, value.pin_memory)
        return self._call_own_to(value) if moves else self.take_apart(value)

    def send(self, tensor: torch.Tensor) -> torch.Tensor:
        """Start the copy of one ordinary tensor, and return the tensor on the device."""
        if type(tensor) is not torch.Tensor and not is_wrapper(tensor):
            return self._send_with_attributes(tensor)
        source = with_accepted_dtype(tensor, self.device)
        if self.pending is None:
            return source.to(self.device)
        if self.sources is not None:
            source = self.sources.source_for(source)
        non_blocking = self.sources is not None and self.sources.is_pinned
        if is_composite(source) or source.is_quantized:  # torch allocates and copies in one call
            self.pending.follow_consumer()
            return source.to(self.device, non_blocking=non_blocking)
        return self.pending.allocate(source).copy_(source, non_blocking=non_blocking)

    def _send_with_attributes(self, tensor: torch.Tensor) -> torch.Tensor:
        """Send a tensor, and give the result the same subclass and the moved attributes."""
        cls = type(tensor)
        if is_wrapper(tensor):  # its attributes are its parts, which move with it
            return self.send(tensor)
        if cls is torch.Tensor:
            moved = self.send(tensor)
            if not tensor.__dict__:
                return moved
        else:
            moved = self.send(tensor.as_subclass(torch.Tensor)).as_subclass(cls)
        self._done[id(tensor)] = tensor, moved  # before its attributes, which may point back to it
        self.carry_attributes(tensor, moved)
        return moved

    def _call_own_to(self, value: Any) -> Any:
        """Move an object by its own `to`, which gets `non_blocking` only if it names that."""
        options = {}
        if "non_blocking" in _parameter_names(value.to):
            options["non_blocking"] = self.sources is not None
        return self._call_method(value, lambda: value.to(self.device, **options))

    def _call_method(self, value: Any, method: Callable[[], Any]) -> Any:
        """Return the result of one of the object's methods, or the object if it worked in place."""
        if self.pending is not None:
            # The method may write to memory that it allocates, or read a step's result.
            self.pending.follow_consumer()
        result = Intercepting(self._redirect).run(method)
        return value if result is None else result

    def _redirect(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Catch what an object's own `to` or `pin_memory` does to its host tensors.

        - A move to the loader's device is done by `send`.
        - Pinning is done by `Sources.pin`.
        - A write to a slot first waits for the copies that are still reading the slot.
        """
        tensor, sources = args[0] if args else None, self.sources
        if isinstance(tensor, torch.Tensor) and tensor.is_cpu and _is_ordinary(tensor):
            if func is torch.Tensor.to and self._can_take_over(args[1:], kwargs):
                # The original call still runs, on the moved tensor, to apply any dtype it names.
                args = (self.send(tensor), *args[1:])
            elif sources is None:
                pass
            elif func is torch.Tensor.pin_memory:
                return sources.pin(tensor)
            elif _may_write(func) and sources.is_being_read(tensor):
                torch.cuda.current_stream().synchronize()
        return func(*args, **kwargs)

    def _can_take_over(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Tell whether `send` may do the move that `Tensor.to(*args, **kwargs)` asks for."""
        if self.pending is not None and not self.pending.stream_is_current():
            return False  # the object orders its own stream, and we would not wait for that stream
        casts = any(isinstance(x, torch.dtype | torch.Tensor) for x in (*args, *kwargs.values()))
        if self.sources is None and casts:
            return False  # the device may refuse the dtype that the tensor has now
        return requested_device(args, kwargs) in (self.device, torch.device(self.device.type))


def _may_write(func: Callable[..., Any]) -> bool:
    """Tell whether a tensor's method works in place, or gives out an array that can be written."""
    name = getattr(func, "__name__", "")
    return name == "numpy" or (name.endswith("_") and name not in _READ_ONLY)


def _is_ordinary(tensor: torch.Tensor) -> bool:
    """Tell whether we know how to move this tensor. If not, it is left to its own `to`.

    A subclass that overrides `to` is not ordinary. Nor is one that wraps other tensors, except for
    torch's jagged nested tensor.
    """
    if is_wrapper(tensor):
        return tensor.layout is torch.jagged
    return type(tensor).to is torch.Tensor.to


def _moves_itself(value: object) -> bool:
    """Tell whether the object has a `to` method that moves it to a device.

    The name alone is not enough: the `to` of a physical quantity converts its unit. So the method
    must have a parameter such as `device`, or the object must hold a tensor.
    """
    method = getattr(type(value), "to", None)
    return callable(method) and (
        any(name.startswith("dev") for name in _parameter_names(method)) or holds_tensor(value)
    )


def _parameter_names(method: Callable[..., Any]) -> Iterable[str]:
    try:
        return inspect.signature(method).parameters
    except ValueError:  # a method that is written in C may have no signature
        return ()
