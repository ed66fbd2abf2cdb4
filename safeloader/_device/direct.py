"""The direct path: the GPU copies a tensor straight from the shared memory that a worker wrote.

A worker writes each large tensor into a slot, which is part of a segment of shared memory. Once
`cudaHostRegister` has pinned the slot where it lies, the trainer need not copy it on the host.
`Sources` decides for each tensor whether that is possible, and falls back on a pinned copy if not.
Where no more memory can be pinned, the tensor takes a plain, blocking copy.
`Registry` makes and ends the registrations. It keeps five rules, and CUDA reports no error when any
of the first four is broken:

1. A segment is sealed before it is registered, so that no process can discard its pages. After a
   discard, the worker would write to new pages while the GPU went on reading the old ones. Only
   Linux can seal memory, so other systems take the fallback.
2. What is registered is a second mapping of the segment, which the caller never sees. A tensor in
   registered memory counts as pinned, so the caller's `pin_memory()` would not copy it, and the
   slot could go back to its worker during the caller's own asynchronous copy.
3. A slot stays borrowed from its worker for as long as the GPU may read it. A `Reader` holds the
   slot, and whoever queues the copy keeps the reader until the copy is over.
4. Memory is unregistered before it is unmapped. Otherwise the GPU would read the old pages for
   whatever is mapped at that address next.
5. A tensor lies within one registration, since CUDA refuses a copy that spans two. Small slots are
   registered a block at a time, and each large slot by itself, when they are first read.

Registering is slow, so a registration lasts across batches and epochs. Unregistering waits for
every running kernel, and a kernel such as an NCCL receive may be waiting for this very rank. So
nothing is unregistered while any epoch is open. Batches of changing size would then pin more and
more slots, so registering stops at a *budget* of twice the bytes that the workers have in flight.
"""

from __future__ import annotations

import os
import sys
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from safeloader._compat.cuda import dense_parts, is_wrapper, map_parts
from safeloader._device.choice import on_device
from safeloader._device.pinning import is_one_run, pinned_copy, run_on_threads
from safeloader._device.walk import tensors_in
from safeloader._interrupts import new_lock, raise_if_from_handler
from safeloader._transport.memory import MemoryMap, format_bytes
from safeloader._transport.slots import BLOCK, SMALL, Lease, Segment, lease_of

# Why a tensor did not go directly, as `stats().transfer_reason` gives it.
DIRECT = ""  # it did go directly, so there is no reason
_TOO_SMALL = f"tensors under {format_bytes(SMALL)} are not worth a slot of shared memory"
_NO_SLOT = "the tensors are not in a worker's shared memory, as with num_workers=0"
_NOT_A_RUN = "the tensors have gaps, repeat elements or require a gradient"
_QUANTIZED = "quantized tensors cannot be pinned"
_OVER_BUDGET = "twice the batches in flight are pinned already, as after a change of their size"
_NO_PINNED_MEMORY = "the system has no more pinned memory"

_PORTABLE = 1  # cudaHostRegisterPortable: the memory counts as pinned for every device
# Each worker adds at least this to the budget, since small slots fill their blocks only in part.
_LEAST_SHARE = 4 * BLOCK


@dataclass(eq=False)
class Reader:
    """A tensor in registered memory. Its slot stays borrowed and registered while this lives."""

    tensor: torch.Tensor
    borrowed: object  # the array over the slot, which goes back to its worker when this is freed


class Sources:
    """Chooses the pinned memory from which the device reads each host tensor of an epoch.

    The source of a tensor is its own slot if it can go directly, and otherwise a pinned copy.
    Batches are handled one at a time. Before each, the caller sets `readers` to a list that it will
    keep until the batch's copy is over. After each, it calls `end_batch`. Once a source could not
    be pinned, `is_pinned` is false, and the rest of the batch needs blocking copies.
    """

    def __init__(self, device: torch.device) -> None:
        self.readers: list[Reader] = []
        self.is_pinned = True
        self._device = device
        self._obstacle = _why_never_direct(device)
        self._bytes_by_way: Counter[tuple[str, str]] = Counter()  # by the route and its reason
        # These three describe the present batch, by the addresses of its storages.
        self._slots_being_read: set[int] = set()
        self._slots_left_unpinned: set[int] = set()  # by `pin`
        self._pinned_copies: dict[int, torch.Tensor] = {}  # made by `pin`

    def describe(self) -> tuple[str, str]:
        """Return the route that most bytes have taken so far, and why that was not "direct"."""
        counts, at_first = self._bytes_by_way, self._obstacle or "no host tensor has come"
        return max(counts, key=counts.__getitem__, default=("pinned", at_first))

    def source_for(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return an equal tensor that the device can read while the host goes on.

        A tensor that is not on the host, or that cannot be pinned, is returned as it is.
        """
        if not tensor.is_cpu:
            return tensor
        if tensor.is_quantized:
            self._bytes_by_way["pinned", _QUANTIZED] += tensor.nbytes
            return tensor
        if is_composite(tensor):
            if tensor.requires_grad:  # building it again from its parts would cut it from its graph
                return self._try_pinning(pinned_copy, tensor)
            rebuilt: torch.Tensor = map_parts(tensor, self.source_for)
            return rebuilt
        if self._pinned_copies and _address(tensor) in self._pinned_copies and is_one_run(tensor):
            return tensor
        reason = self._obstacle or _why_not_direct(tensor)
        if not reason and (lease := lease_of(tensor)) is not None:
            try:
                reader = registry.reader_for(tensor, lease, self._device)
            except OverBudget:
                self._bytes_by_way["plain", _OVER_BUDGET] += tensor.nbytes
                self.is_pinned = False
                return tensor
            except NotDirect as refusal:
                reason = str(refusal)
            else:
                self.readers.append(reader)
                self._slots_being_read.add(_address(tensor))
                self._bytes_by_way["direct", DIRECT] += tensor.nbytes
                return reader.tensor
        source = self._try_pinning(pinned_copy, tensor)
        way = ("plain", _NO_PINNED_MEMORY) if source is tensor else ("pinned", reason)
        self._bytes_by_way[way] += tensor.nbytes
        return source

    def _try_pinning(
        self, pin: Callable[[torch.Tensor], torch.Tensor], tensor: torch.Tensor
    ) -> torch.Tensor:
        """Return `pin(tensor)`, or the tensor itself if pinned memory is scarce, as under WSL2."""
        try:
            return pin(tensor)
        except RuntimeError as error:
            raise_if_from_handler(error)
            self.is_pinned = False
            return tensor

    def pin(self, tensor: torch.Tensor) -> torch.Tensor:
        """Stand in for `tensor.pin_memory()` inside a method of an object in the batch.

        A tensor that can go directly is left in its slot, since the object will most likely send it
        to the device next. If the object keeps it on the host, `finish_pinning` pins it after all.
        """
        if not self._obstacle:
            parts = dense_parts(tensor)
            if slots := {_address(part) for part in parts if not _why_not_direct(part)}:
                self._slots_left_unpinned |= slots
                return tensor
        if type(tensor) is not torch.Tensor:
            return self._try_pinning(type(tensor).pin_memory, tensor)
        copy = self.source_for(tensor)
        # The copy is remembered so that `source_for` does not copy it a second time.
        self._pinned_copies.update((_address(part), part) for part in dense_parts(copy))
        return copy

    def is_being_read(self, tensor: torch.Tensor) -> bool:
        """Tell whether the device may be reading this tensor's slot for the present batch."""
        return _lies_in(self._slots_being_read, tensor)

    def finish_pinning(self, moved: object) -> None:
        """Pin the tensors that `pin` left in their slots and that the moved batch still holds."""
        for tensor in tensors_in(moved) if self._slots_left_unpinned else ():
            # The memory of a sparse or nested tensor cannot be replaced.
            if _lies_in(self._slots_left_unpinned, tensor) and not is_composite(tensor):
                in_slot = tensor.as_subclass(torch.Tensor).detach()
                copy = self._try_pinning(pinned_copy, in_slot)
                tensor.data = in_slot.clone() if copy is in_slot else copy

    def end_batch(self) -> None:
        """Forget the addresses of the present batch, which a later batch may use again."""
        self._slots_being_read.clear()
        self._slots_left_unpinned.clear()
        self._pinned_copies.clear()
        self.is_pinned = True


def _why_never_direct(device: torch.device) -> str:
    """Return the reason why no tensor of this epoch can go directly, or `DIRECT` if some may."""
    if device.type != "cuda":
        return f"shared memory is registered only with CUDA, and the device is {device.type}"
    if torch.version.hip:  # ROCm calls its devices "cuda" too
        return "shared memory is registered only with CUDA, and this torch is built for ROCm"
    if not sys.platform.startswith("linux"):
        return "shared memory is registered only on Linux, which can seal it"
    if os.environ.get("SAFELOADER_DIRECT") == "0":
        return "SAFELOADER_DIRECT=0 is set"
    return DIRECT


def _why_not_direct(tensor: torch.Tensor) -> str:
    """Return the reason why this dense tensor cannot go directly, or `DIRECT` if it can."""
    if tensor.nbytes < SMALL:
        return _TOO_SMALL
    if lease_of(tensor) is None:
        return _NO_SLOT
    return DIRECT if is_one_run(tensor) else _NOT_A_RUN


def is_composite(tensor: torch.Tensor) -> bool:
    """Tell whether the tensor is made of other tensors, as a sparse or a nested tensor is."""
    return tensor.layout is not torch.strided or tensor.is_nested or is_wrapper(tensor)


def _lies_in(slots: set[int], tensor: torch.Tensor) -> bool:
    """Tell whether any part of the tensor lies in one of the slots at these addresses."""
    if not slots or not tensor.is_cpu:
        return False
    return any(_address(part) in slots for part in dense_parts(tensor))


def _address(tensor: torch.Tensor) -> int:
    """Return the address of the tensor's storage, which all its views share."""
    return tensor.untyped_storage().data_ptr()


class NotDirect(Exception):
    """A slot could not be registered. The message says why, and the tensor takes the fallback."""


class OverBudget(NotDirect):
    """The budget allows neither a registration nor a pinned copy, so the copy is a plain one."""


@dataclass(eq=False)
class _SealedSegment:
    """The second mapping of one segment, with the ranges of it that are registered."""

    mapping: MemoryMap
    device: torch.device  # whose context is used to register and unregister
    sizes: dict[int, int] = field(default_factory=dict)  # of each registered range, by its offset
    readers: weakref.WeakSet[Reader] = field(default_factory=weakref.WeakSet)


class Registry:
    """Keeps track of the shared memory that this process has registered with CUDA.

    All loaders use the one instance, `registry`, because they share workers and so segments.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Start with no registrations, and make no CUDA call. A forked child does this.

        The lock is new too, since a thread that the child lacks may have held the old lock.
        """
        self._lock = new_lock()
        self._segments: dict[Segment, _SealedSegment] = {}
        self._unsealable: weakref.WeakKeyDictionary[Segment, str] = weakref.WeakKeyDictionary()
        self._refusal = ""  # why CUDA refused to register. Once it has, it is not asked again
        self._met_budget = False  # whether the budget has kept a slot from being registered

    def reader_for(self, tensor: torch.Tensor, lease: Lease, device: torch.device) -> Reader:
        """Return the same tensor as seen through registered memory, or raise `NotDirect`.

        `tensor` must be one run of bytes in the slot of `lease`. The slot is registered if need be.
        """
        segment = lease.segment
        with self._lock:
            sealed = self._segments.get(segment) or self._seal(segment, device)
            self._cover(sealed, lease)
            flat = torch.frombuffer(
                sealed.mapping.buffer,
                dtype=tensor.dtype,
                count=tensor.numel(),
                offset=tensor.data_ptr() - segment.mapping.address,
            )
            reader = Reader(flat.as_strided(tensor.shape, tensor.stride()), lease())
            sealed.readers.add(reader)
        return reader

    def release_stale(self) -> None:
        """Between epochs, unregister each segment that its worker has left.

        If the budget was met, slots that are no longer used may be filling it, so all go.
        """
        for segment in list(self._segments):
            if segment.closed or self._met_budget:
                self._release(segment)
        self._met_budget = False

    def release_all(self) -> None:
        """Unregister the segments of running workers too, and forget any refusal by CUDA."""
        for segment in list(self._segments):
            self._release(segment)
        self._refusal, self._met_budget = "", False

    def _seal(self, segment: Segment, device: torch.device) -> _SealedSegment:
        """Seal a segment and map it a second time, or raise `NotDirect`."""
        if reason := self._refusal or self._unsealable.get(segment):
            raise NotDirect(reason)
        try:
            sealed = self._segments[segment] = _SealedSegment(segment.mapping.sealed(), device)
        except OSError as error:
            reason = self._unsealable[segment] = (
                f"a worker's shared memory could not be sealed ({error.strerror}), which takes a "
                "running worker, a memfd and Linux 5.1"
            )
            raise NotDirect(reason) from None
        return sealed

    def _cover(self, sealed: _SealedSegment, lease: Lease) -> None:
        """Make sure that one registration covers the lease's slot, or raise `NotDirect`.

        A registration cannot grow, so it covers the whole slot, whatever the present batch uses.
        """
        start = lease.ref.slot_offset - lease.ref.slot_offset % BLOCK
        if start in sealed.sizes:
            return
        if self._refusal:
            raise NotDirect(self._refusal)
        size = min(max(BLOCK, lease.ref.capacity), sealed.mapping.size - start)
        self._check_budget(size)
        # CUDA keeps a failure as the thread's last error, and that thread's next kernel launch
        # raises it. So the call is made on a thread that ends, and the registration outlives it.
        run_on_threads([lambda: self._register(sealed, start, size)])
        if start not in sealed.sizes:
            raise NotDirect(self._refusal)

    def _check_budget(self, size: int) -> None:
        """Raise `NotDirect` unless the workers that have sent a batch allow `size` more bytes."""
        inboxes = {segment.inbox() for segment in self._segments if not segment.closed}
        shares = [2 * inbox.bytes_in_flight() for inbox in inboxes if inbox]
        registered = sum(sum(sealed.sizes.values()) for sealed in self._segments.values())
        if registered + size > sum(max(share, _LEAST_SHARE) for share in shares):
            self._met_budget = True
            are_small = max(shares, default=0) <= _LEAST_SHARE  # then pinned copies cost little
            raise NotDirect(_OVER_BUDGET) if are_small else OverBudget()

    def _register(self, sealed: _SealedSegment, start: int, size: int) -> None:
        """Register one range of a segment, and record either the range or CUDA's refusal."""
        if start in sealed.sizes:  # `run_on_threads` may call this twice
            return
        # The pages are faulted in first, because kernel launches stall while CUDA does that.
        sealed.mapping.populate(start, size)
        torch.cuda.set_device(sealed.device)  # a new thread starts on device 0
        runtime = torch.cuda.cudart()
        code = runtime.cudaHostRegister(sealed.mapping.address + start, size, _PORTABLE)
        if int(code):
            self._refusal = (
                f"CUDA refused to register {format_bytes(size)} of shared memory: "
                f"{runtime.cudaGetErrorString(code)} (error {int(code)})"
            )
        else:
            sealed.sizes[start] = size

    def _release(self, segment: Segment) -> None:
        """Unregister a whole segment, unless a copy may still be reading from it."""
        with self._lock:
            sealed = self._segments.get(segment)
            if sealed is not None and not sealed.readers:
                # On another thread, Ctrl-C cannot come between a call and our record of it.
                run_on_threads([lambda: _unregister(sealed)])
                del self._segments[segment]  # last, since this may let the memory be unmapped


def _unregister(sealed: _SealedSegment) -> None:
    """End every registration of a segment.

    The results are not checked. A call fails only if the context is lost, and then nothing is
    pinned any more.
    """

    def unregister() -> None:
        while sealed.sizes:
            start, _ = sealed.sizes.popitem()
            torch.cuda.cudart().cudaHostUnregister(sealed.mapping.address + start)

    on_device(sealed.device, unregister)


registry = Registry()
