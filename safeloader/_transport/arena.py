"""The worker's side of shared memory: slots that are filled, lent to the trainer, and reused.

A slot holds one array and belongs to one process at a time. Slots are cut from a few sparse
segments, each larger than all before it, so descriptors and mappings stay few however many
batches the caller keeps.

A slot that stays free loses its pages. The trainer may seal a segment against that, for a GPU to
read it: such a segment is given up whole, once most of it has stayed free.
"""

from __future__ import annotations

import sys
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from safeloader._transport.memory import Mapping, SharedFile

Array = np.ndarray[Any, Any]

SMALL = 1 << 15  # anything smaller travels in the message itself
BLOCK = 1 << 23  # a slot lies within one block of its segment, or is a run of whole blocks
_SMALLEST_SLOT = 1 << 16  # a whole number of pages everywhere
_FIRST_SEGMENT = 1 << 24
_IS_SPARSE = sys.platform != "win32"  # whether a segment costs only the pages that are used
_SPARE_AFTER = 32  # batches for which a free slot keeps its pages
_RETIRE_AFTER = 128  # and for which it keeps a segment that cannot discard them


def tensor_over(array: Array) -> torch.Tensor:
    """A tensor whose storage keeps `array` alive, even after `share_memory_` has moved its data.

    NumPy and DLPack aliases refer to the storage, and go on pointing at the array's memory.
    """
    tensor = torch.from_numpy(array)
    tensor.untyped_storage().safeloader_memory = array  # type: ignore[attr-defined]
    return tensor


def _capacity(size: int) -> int:
    """The size of slot for `size` bytes: a power of two, or finer where unused room has a cost."""
    capacity = max(_SMALLEST_SLOT, 1 << (size - 1).bit_length())
    if _IS_SPARSE or capacity <= BLOCK:
        return capacity
    return size + -size % max(BLOCK, capacity // 8)


class NewSegment(NamedTuple):
    """Tells the trainer of a segment, before any batch that uses it."""

    number: int
    file: SharedFile


class SlotRef(NamedTuple):
    """Bytes that now belong to the trainer, until it gives `slot` back."""

    slot: int
    segment: int
    offset: int
    size: int
    slot_offset: int
    capacity: int


@dataclass(eq=False)
class _Segment:
    number: int
    file: SharedFile
    mapping: Mapping
    used: int = 0
    slots: list[Slot] = field(default_factory=list)  # none, once it is retired


@dataclass(eq=False)
class Slot:
    """Room for one array of up to `capacity` bytes."""

    number: int
    segment: _Segment
    offset: int
    capacity: int
    address: int
    size: int = 0
    filled: int = 0  # bytes that have pages behind them
    freed_at: int = 0
    lease: weakref.ref[Array] | None = None  # alive while this process refers to the slot

    def view(self, shape: tuple[int, ...], dtype: Any, order: Any = "C") -> Array:
        """An array at the start of the slot."""
        return np.ndarray(shape, dtype, self.segment.mapping.buffer, self.offset, order=order)


class Arena:
    """A worker's slots. `announce` sends a `NewSegment` to the trainer."""

    def __init__(self, announce: Callable[[object], None]) -> None:
        self._announce = announce
        self._lock = threading.RLock()
        self._count = 0
        self._batches = 0
        self.filled = 0
        self.leased: dict[int, Slot] = {}  # by address
        self.retired: list[int] = []  # segments of which the trainer has yet to be told
        self._segments: list[_Segment] = []
        self._free: defaultdict[int, list[Slot]] = defaultdict(list)
        self._lent: dict[int, Slot] = {}

    def take(self, size: int) -> Slot:
        """A free slot with pages for `size` bytes."""
        capacity = _capacity(size)
        with self._lock:
            free = self._free[capacity]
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
        """An array in a slot, which is free again once nothing here refers to it."""
        with self._lock:
            slot = self.take(size)
            array = slot.view(shape, dtype)
            self.leased[slot.address] = slot
            slot.lease = weakref.ref(array, lambda _: self._end_lease(slot))
        return array

    def _end_lease(self, slot: Slot) -> None:
        del self.leased[slot.address]
        slot.lease = None
        if slot.number not in self._lent:
            self._release(slot)

    def lend(self, slot: Slot, start: int = 0, size: int | None = None) -> SlotRef:
        """Hand a slot to the trainer, to read `size` bytes from `start`."""
        number, offset = slot.number, slot.offset
        self._lent[number] = slot
        size = size or slot.size
        return SlotRef(number, slot.segment.number, offset + start, size, offset, slot.capacity)

    def recall(self, number: int) -> None:
        """Take back a slot. A negative number says that the trainer has discarded its pages."""
        slot = self._lent.pop(abs(number), None)
        if slot is not None and slot.lease is None:
            if number < 0:
                self._discard(slot)
            self._release(slot)

    def end_batch(self) -> None:
        """Count a batch, and now and then give back the memory that has not been needed."""
        self._batches += 1
        if self._batches % _SPARE_AFTER == 0:
            with self._lock:
                self._trim()

    def _release(self, slot: Slot) -> None:
        if slot.segment.slots:
            slot.freed_at = self._batches
            self._free[slot.capacity].append(slot)
        else:
            self.filled -= slot.filled

    def _trim(self) -> None:
        stuck: defaultdict[_Segment, int] = defaultdict(int)
        for slot in [slot for slots in list(self._free.values()) for slot in slots if slot.filled]:
            age = self._batches - slot.freed_at
            if age > _SPARE_AFTER and not self._discard(slot) and age > _RETIRE_AFTER:
                stuck[slot.segment] += slot.filled
        for segment, spare in stuck.items():
            mostly = 2 * spare > sum(slot.filled for slot in segment.slots)
            if mostly and all(slot.lease is None for slot in segment.slots):
                self._retire(segment)

    def _discard(self, slot: Slot) -> bool:
        discarded = slot.segment.mapping.discard(slot.offset, slot.capacity)
        if discarded:
            self.filled -= slot.filled
            slot.filled = 0
        return discarded

    def _retire(self, segment: _Segment) -> None:
        """Stop using a segment. Its file closes when the last of its lent slots has come back."""
        self._segments.remove(segment)
        self.retired.append(segment.number)
        slots, segment.slots = segment.slots, []
        for slot in slots:
            if slot in self._free[slot.capacity]:
                self._free[slot.capacity].remove(slot)
                self.filled -= slot.filled

    def _cut(self, capacity: int) -> Slot:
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

    def _grow(self, capacity: int) -> _Segment:
        so_far = sum(segment.file.size for segment in self._segments)
        if _IS_SPARSE:
            ample = _FIRST_SEGMENT + so_far
        else:  # an eighth more, in whole slots
            ample = max(1 << 20, so_far // 8) // capacity * capacity
        try:
            return self._add_segment(max(ample, capacity))
        except OSError:
            return self._add_segment(capacity)

    def _add_segment(self, size: int) -> _Segment:
        file = SharedFile(size)
        self._count += 1
        segment = _Segment(self._count, file, Mapping(file))
        self._segments.append(segment)
        self._announce(NewSegment(segment.number, file))
        return segment
