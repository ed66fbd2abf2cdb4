"""The slots of shared memory in which a worker lends a batch's arrays to the trainer.

A *slot* holds one array. Slots are cut from a few large *segments*, which both processes map once.
So descriptors and mappings stay few, however many batches the user keeps. A worker owns its slots
through an `Arena`, and the trainer borrows them through one `Inbox` for each worker:

    Arena, in the worker                     Inbox, in the trainer

    a new segment -------- NewSegment -----> `add` maps the segment

    .--> FREE
    |     | `take` or `lease`
    |     v
    |   BEING FILLED
    |     | `lend`
    |     v
    |    LENT ------------- SlotRef -------> `borrow` makes an array in the slot
    |                                           | nothing refers to the array any more
    |                                           v
    '-- `recall` <------- slot number ------ `take_returned`

**A slot is free only when no process can read it.** If it were reused any sooner, a batch that the
user has kept would silently change. Each process holds a *lease* while it has an array in a slot.
A lease is a weak reference to that array, which every view, tensor and storage made from the array
keeps alive. So nobody gives a slot back by hand: that happens when Python frees the array. A slot
also waits for any child that the trainer forked while it held the lease; see `forks.py`.
On a Mac it waits for the GPU as well; see `MetalReaders`.

**Spare memory goes back to the system**, or one burst of kept batches would cost memory for good.
There are three ways:

- The worker discards the pages of a slot that has stayed free for a while.
- The trainer discards pages itself when the user drops many batches at once, or the worker ends.
- No page can be discarded off Linux, nor from a segment that is sealed for a GPU to read. The
  worker *retires* such a segment whole, once most of it has stayed free for a long while.

Leases end wherever Python happens to free an array: on any thread, and in the middle of any method
here. That is why loops run over copies of the tables.
"""

from __future__ import annotations

import copy
import mmap
import sys
import weakref
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from safeloader._interrupts import new_lock
from safeloader._transport import forks
from safeloader._transport.memory import MemoryMap, SharedFile

Array = np.ndarray[Any, Any]

SMALL = 1 << 15  # an array of fewer bytes gets no slot, and travels in the message itself
# Segments are registered with CUDA by the block, and a copy must lie within one registration. So a
# slot either lies within one block of its segment, or is a run of whole blocks.
BLOCK = 1 << 23

_SMALLEST_SLOT = 1 << 16  # a whole number of pages on every system
_FIRST_SEGMENT = 1 << 24
_IS_SPARSE = sys.platform != "win32"  # whether a segment costs only the pages that are used
_SPARE_AFTER = 32  # for this many batches, a free slot keeps its pages
_RETIRE_AFTER = 128  # for this many batches, a free slot keeps its segment from being retired
# If more than this many batches' worth of slots come back at once, the trainer discards the pages
# of the excess itself.
_SPARE_BATCHES = 6
_USUAL_BATCHES = 3  # a worker has two batches prefetched, and a third on its way back


class NewSegment(NamedTuple):
    """The message that tells the trainer of a segment. It comes before any batch that uses it."""

    number: int
    file: SharedFile


class SlotRef(NamedTuple):
    """Says where an array lies in a slot that has been lent to the trainer."""

    slot: int  # the slot's number, by which the trainer gives it back
    segment: int  # the segment's number
    offset: int  # where the array starts in the segment
    size: int  # the array's length in bytes
    slot_offset: int  # where the slot starts in the segment
    capacity: int  # the slot's length in bytes


def tensor_over(array: Array) -> torch.Tensor:
    """Return a tensor over the array's memory, whose storage keeps the array alive.

    `torch.from_numpy` alone lets go of the array when `share_memory_` moves the tensor's data. But
    NumPy and DLPack aliases of the tensor go on pointing at the old memory, and they hold only the
    storage. So the storage has to hold the array, and with it the lease.
    """
    tensor = torch.from_numpy(array)
    tensor.untyped_storage().safeloader_memory = array  # type: ignore[attr-defined]
    return tensor


# ---- In a worker ----


@dataclass(eq=False)
class _ArenaSegment:
    """A segment as its worker holds it. Slots are cut from it in order, and never joined again."""

    number: int
    file: SharedFile
    mapping: MemoryMap
    used: int = 0  # where the last slot ends
    slots: list[Slot] = field(default_factory=list)  # emptied when the segment is retired


@dataclass(eq=False)
class Slot:
    """Room in a segment for one array of up to `capacity` bytes."""

    number: int
    segment: _ArenaSegment
    offset: int
    capacity: int
    address: int
    size: int = 0  # how many bytes the present array takes
    filled: int = 0  # how many bytes have pages behind them
    freed_at: int = 0  # how many batches the arena had counted when the slot last became free
    lease: weakref.ref[Array] | None = None  # set while the worker has an array from `Arena.lease`

    def view(self, shape: tuple[int, ...], dtype: Any, order: Any = "C") -> Array:
        """Return an array at the start of the slot. It does not keep the slot from being reused."""
        return np.ndarray(shape, dtype, self.segment.mapping.buffer, self.offset, order=order)


class Arena:
    """All the slots of one worker. It calls `announce` to send a `NewSegment` to the trainer."""

    def __init__(self, announce: Callable[[object], None]) -> None:
        self._announce = announce
        self._lock = new_lock()
        # The last number given to a slot or a segment. No slot is number 0, because the trainer
        # negates the number of a slot whose pages it has discarded.
        self._count = 0
        self._batches = 0
        self.filled = 0  # how many bytes of all the slots have pages behind them
        self.leased: dict[int, Slot] = {}  # the slots in which the worker has an array, by address
        self.retired: list[int] = []  # the retired segments of which the trainer has yet to be told
        self._segments: list[_ArenaSegment] = []
        self._free: defaultdict[int, list[Slot]] = defaultdict(list)  # by capacity
        self._lent: dict[int, Slot] = {}  # by number

    def take(self, size: int) -> Slot:
        """Return a slot with pages for `size` bytes, which the caller must fill and then `lend`."""
        capacity = _capacity(size)
        with self._lock:
            free = self._free[capacity]
            # Taking the slot that was freed last lets the others grow old and lose their pages.
            slot = free.pop() if free else self._cut(capacity)
        if size > slot.filled:
            try:
                slot.segment.file.reserve(slot.offset, size)
            except OSError:
                self._release(slot)
                raise
            self.filled += size - slot.filled
            slot.filled = size
        slot.size = size
        return slot

    def lease(self, shape: tuple[int, ...], dtype: Any, size: int) -> Array:
        """Return an array of `size` bytes in a slot, which may be handed to the user's code.

        The slot is free again once nothing in the worker refers to the array, unless it is lent.
        """
        with self._lock:
            slot = self.take(size)
            array = slot.view(shape, dtype)
            self.leased[slot.address] = slot
            slot.lease = weakref.ref(array, lambda _: self._end_lease(slot))
        return array

    def lend(self, slot: Slot, start: int = 0, size: int | None = None) -> SlotRef:
        """Mark a slot as lent, and return the reference to send to the trainer.

        The reference covers the slot's whole array, or else `size` bytes of it from `start`.
        """
        number, offset = slot.number, slot.offset
        self._lent[number] = slot
        size = size or slot.size
        return SlotRef(number, slot.segment.number, offset + start, size, offset, slot.capacity)

    def recall(self, number: int) -> None:
        """Take back a lent slot. A negative number means that the trainer discarded its pages."""
        slot = self._lent.pop(abs(number), None)
        if slot is not None and slot.lease is None:
            if number < 0:
                self._discard(slot)  # so that its pages are claimed again before the next write
            self._release(slot)

    def end_batch(self) -> None:
        """Count a batch, and now and then give the system the memory that has not been needed."""
        self._batches += 1
        if self._batches % _SPARE_AFTER == 0:
            with self._lock:
                self._trim()

    def _end_lease(self, slot: Slot) -> None:
        """Note that the worker's array in a slot has been freed."""
        del self.leased[slot.address]
        slot.lease = None
        if slot.number not in self._lent:
            self._release(slot)

    def _release(self, slot: Slot) -> None:
        """Make a slot free for reuse, or forget it if its segment has been retired."""
        if slot.segment.slots:
            slot.freed_at = self._batches
            self._free[slot.capacity].append(slot)
        else:
            self.filled -= slot.filled

    def _trim(self) -> None:
        """Discard the pages of slots that have stayed free, or else retire their segments."""
        stuck: defaultdict[_ArenaSegment, int] = defaultdict(int)  # bytes that cannot be discarded
        for slot in [slot for slots in list(self._free.values()) for slot in slots if slot.filled]:
            age = self._batches - slot.freed_at
            if age > _SPARE_AFTER and not self._discard(slot) and age > _RETIRE_AFTER:
                stuck[slot.segment] += slot.filled
        for segment, spare in stuck.items():
            mostly = 2 * spare > sum(slot.filled for slot in segment.slots)
            # A leased slot may yet be lent, and the trainer could not find it in a retired segment.
            if mostly and all(slot.lease is None for slot in segment.slots):
                self._retire(segment)

    def _discard(self, slot: Slot) -> bool:
        """Give a slot's pages back to the system, and return whether it took them."""
        discarded = slot.segment.mapping.discard(slot.offset, slot.capacity)
        if discarded:
            self.filled -= slot.filled
            slot.filled = 0
        return discarded

    def _retire(self, segment: _ArenaSegment) -> None:
        """Stop using a segment. Its file closes when the last of its lent slots has come back."""
        self._segments.remove(segment)
        self.retired.append(segment.number)
        slots, segment.slots = segment.slots, []
        for slot in slots:
            if slot in self._free[slot.capacity]:
                self._free[slot.capacity].remove(slot)
                self.filled -= slot.filled

    def _cut(self, capacity: int) -> Slot:
        """Cut a new slot from the newest segment, or from a new segment if that one is full."""
        segment = self._segments[-1] if self._segments else None
        offset = segment.used if segment else 0
        if offset % BLOCK + capacity > BLOCK:
            offset += -offset % BLOCK
        if segment is None or offset + capacity > segment.file.size:
            segment, offset = self._grow(capacity), 0
        self._count += 1
        slot = Slot(self._count, segment, offset, capacity, segment.mapping.address + offset)
        segment.used = offset + capacity
        segment.slots.append(slot)
        return slot

    def _grow(self, capacity: int) -> _ArenaSegment:
        """Add a segment that has room for a slot of this capacity, and for more if possible.

        A sparse segment is larger than all the others together, since unused room is free. Where
        it is not free, the arena grows by about an eighth, in whole slots.
        """
        so_far = sum(segment.file.size for segment in self._segments)
        if _IS_SPARSE:
            ample = _FIRST_SEGMENT + so_far
        else:
            ample = max(1 << 20, so_far // 8) // capacity * capacity
        try:
            return self._add_segment(max(ample, capacity))
        except OSError:
            return self._add_segment(capacity)

    def _add_segment(self, size: int) -> _ArenaSegment:
        """Make and map a segment, and tell the trainer of it."""
        file = SharedFile(size)
        self._count += 1
        segment = _ArenaSegment(self._count, file, MemoryMap(file))
        self._segments.append(segment)
        self._announce(NewSegment(segment.number, file))
        return segment


def _capacity(size: int) -> int:
    """Return the capacity of the slots that hold arrays of `size` bytes.

    It is a power of two, so that arrays of similar sizes can use the same slots. Where unused room
    has a cost, large slots come in finer steps.
    """
    capacity = max(_SMALLEST_SLOT, 1 << (size - 1).bit_length())
    if _IS_SPARSE or capacity <= BLOCK:
        return capacity
    return size + -size % max(BLOCK, capacity // 8)


# ---- In the trainer ----


class Segment:
    """One of a worker's segments, as the trainer maps it."""

    def __init__(self, mapping: MemoryMap, inbox: Inbox) -> None:
        self.mapping = mapping
        self.inbox = weakref.ref(inbox)
        self.borrowed: dict[int, SlotRef] = {}  # the slots that may still be read, by number
        self.closed = False  # whether the worker has retired it, or has ended

    def discard(self, start: int, end: int) -> bool:
        """Discard the pages that lie wholly in this range, and return whether that was possible."""
        start += -start % mmap.PAGESIZE
        return self.mapping.discard(start, end - end % mmap.PAGESIZE - start)

    def close(self) -> None:
        """Note that the worker has left the segment, and discard the pages that no batch uses.

        One batch that the user keeps is enough to keep the whole segment mapped. If there is no
        such batch, nothing needs discarding, since the memory goes with the mapping.
        """
        self.closed = True
        self.mapping.release_file()
        if refs := sorted(self.borrowed.copy().values(), key=lambda ref: ref.offset):
            start = 0
            for ref in refs:
                self.discard(start, ref.offset)
                start = ref.offset + ref.size
            self.discard(start, self.mapping.size)


class Lease(weakref.ref[Array]):
    """A weak reference to a batch's array. Its slot is not reused until that array is freed."""

    __slots__ = ("forks", "ref", "segment")
    forks: int  # `forks.count` when the lease began. Any later child has inherited the array.
    ref: SlotRef
    segment: Segment


# Every lease of this process, by its array's address. This table also keeps the leases alive, and
# a weak reference calls back only while it is alive itself.
_leases: dict[int, Lease] = {}


def lease_of(tensor: torch.Tensor) -> Lease | None:
    """Return the lease on the slot that holds a dense host tensor, or None if it is in no slot."""
    return _leases.get(tensor.untyped_storage().data_ptr())


@forks.before_fork
def _watch_child() -> None:
    """Watch the child that is about to be forked, if it will inherit any array in a slot."""
    if _leases:
        forks.watch_next()


# Without its leases, a child neither returns nor discards the slots that its parent has borrowed.
forks.in_child(_leases.clear)


class MetalReaders:
    """Keeps a batch's memory from being used again while Apple's GPU may still read it.

    After `batch.to("mps", non_blocking=True)`, Metal reads the host's own pages later, in the order
    of its queue, and some releases of torch do not keep the tensor alive until then. So an event is
    queued after an array has been freed, and its memory waits for that event. The host never waits.
    """

    def __init__(self) -> None:
        self._freed: deque[object] = deque()  # the bytes of small arrays, which had no slots
        self._waiting: deque[tuple[Any, list[int], list[object]]] = deque()  # event, slots, bytes

    def watch(self, array: Array, memory: object) -> None:
        """Hold the bytes of a small array once it is freed, or Python would give them out again."""
        weakref.finalize(array, self._freed.append, memory)

    def finished_with(self, slots: list[int]) -> list[int]:
        """Take the slots whose leases have just ended, and return those that the GPU has left."""
        freed = [self._freed.popleft() for _ in range(len(self._freed))]
        if (slots or freed) and torch.mps.current_allocated_memory():
            event = torch.mps.Event()
            event.record()
            self._waiting.append((event, slots, freed))
            slots = []
        while self._waiting and self._waiting[0][0].query():
            slots += self._waiting.popleft()[1]
        return slots


class Inbox:
    """Maps one worker's segments, makes arrays in them, and collects the slots that can go back."""

    def __init__(self) -> None:
        self._segments: dict[int, Segment | OSError] = {}  # an error says why one is not mapped
        self._kept_for: dict[forks.Fork, list[Lease]] = {}  # ended leases that wait for a child
        self._returned: deque[int] = deque()
        self._returned_bytes = 0  # how much has come back since the last `take_returned`
        self._largest_batch = 0
        self.largest_of_epoch = 0  # bytes of a batch; whoever begins an epoch sets it back to 0
        self.metal = MetalReaders() if torch.mps.is_available() else None

    def add(self, new: NewSegment) -> bool:
        """Map a new segment, and return whether that was possible.

        If it was not, the error is raised later, for each batch that lies in the segment.
        """
        try:
            self._segments[new.number] = Segment(MemoryMap(new.file), self)
        except OSError as error:
            self._segments[new.number] = copy.copy(error)  # a copy keeps no frames alive
            return False
        return True

    def remove(self, number: int) -> None:
        """Let go of a segment that the worker has left. Batches that lie in it stay valid."""
        segment = self._segments.pop(number, None)
        if isinstance(segment, Segment):
            segment.close()

    def borrow(self, ref: SlotRef, shape: Any, dtype: Any, strides: Any = None) -> Array:
        """Return the array in a slot that the worker has lent, and take a lease on the slot.

        Call this only once for each reference, or the slot would go back while it is being read.
        """
        segment = self._segments[ref.segment]
        if isinstance(segment, OSError):
            raise copy.copy(segment)
        mapping = segment.mapping
        array: Array = np.ndarray(shape, dtype, mapping.buffer, ref.offset, strides)
        lease = Lease(array, self._end)
        lease.ref, lease.segment, lease.forks = ref, segment, forks.count
        segment.borrowed[ref.slot] = ref
        _leases[mapping.address + ref.offset] = lease
        return array

    def note_batch(self, size: int) -> None:
        """Record a batch's size in bytes.

        The largest size decides when so much memory has come back that its pages are discarded.
        """
        if size > self.largest_of_epoch:
            self.largest_of_epoch, self._largest_batch = size, max(size, self._largest_batch)

    def bytes_in_flight(self) -> int:
        """Return how many bytes of batches the worker has in flight.

        The trainer sees only the batches that have come, so a worker that lags is taken to have the
        usual number.
        """
        segments = [each for each in list(self._segments.values()) if isinstance(each, Segment)]
        borrowed = sum(ref.size for each in segments for ref in list(each.borrowed.values()))
        return max(borrowed, _USUAL_BATCHES * self._largest_batch)

    def take_returned(self) -> list[int]:
        """Return the numbers of the slots that can go back. The worker passes each to `recall`."""
        self._returned_bytes = 0
        if self._kept_for:
            self._release_kept()
        returned = self._returned
        # A lease may end meanwhile. Copying the queue and then clearing it would lose that slot.
        slots = [returned.popleft() for _ in range(len(returned))]
        return slots if self.metal is None else self.metal.finished_with(slots)

    def abandon(self) -> None:
        """Let go of every segment, once the worker has ended. Any thread may call this."""
        self._release_kept()
        self._kept_for.clear()  # these slots stay in `Segment.borrowed`, and so keep their pages
        forks.forget_ended()
        for number in list(self._segments):
            self.remove(number)

    def _end(self, lease: Any) -> None:
        """End a lease. Python calls this when it frees the lease's array."""
        _leases.pop(lease.segment.mapping.address + lease.ref.offset, None)
        self._release(lease)

    def _release(self, lease: Lease) -> None:
        """Queue an ended lease's slot for its worker, unless a forked child can still read it."""
        if fork := forks.running_since(lease.forks):
            self._kept_for.setdefault(fork, []).append(lease)
            return
        ref, segment = lease.ref, lease.segment
        segment.borrowed.pop(ref.slot, None)
        self._returned_bytes += ref.size
        # When the user drops many batches at once, the worker may be idle and never discard them.
        spare = segment.closed or self._returned_bytes > _SPARE_BATCHES * self._largest_batch
        # Discard first: once the slot is in the queue, the worker may write a new batch to it.
        discarded = spare and segment.discard(ref.offset, ref.offset + ref.size)
        self._returned.append(-ref.slot if discarded else ref.slot)

    def _release_kept(self) -> None:
        """Release the slots that were kept for children that have now ended."""
        for fork in list(self._kept_for):
            if not fork.is_running():
                for lease in self._kept_for.pop(fork, ()):
                    self._release(lease)  # which keeps it again if another child has it too
