"""The worker's side of shared memory: slots that are filled, lent to the trainer, and reused.

A slot holds one array and belongs to one process at a time. Slots are cut from a few sparse
segments, each twice as large as the last, so descriptors and mappings stay few however many
batches the caller keeps.
"""

from __future__ import annotations

import threading
import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from safeloader._transport.memory import Mapping, SharedFile

Array = np.ndarray[Any, Any]

SMALL = 1 << 15  # anything smaller travels in the message itself
_SMALLEST_SLOT = 1 << 16  # a whole number of pages everywhere
_FIRST_SEGMENT = 1 << 24
_SPARE_AFTER = 32  # batches for which a free slot keeps its pages


class NewSegment(NamedTuple):
    """Tells the trainer of a segment, before any batch that uses it."""

    number: int
    path: str
    size: int


class Abandoned(NamedTuple):
    """Tells the trainer that the segments so far will not be used again."""


class SlotRef(NamedTuple):
    """Bytes that now belong to the trainer, until it gives `slot` back."""

    slot: int
    segment: int
    offset: int
    size: int


@dataclass(eq=False)
class _Segment:
    number: int
    file: SharedFile
    mapping: Mapping
    used: int = 0


@dataclass(eq=False)
class Slot:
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
        return np.ndarray(shape, dtype, self.segment.mapping.buffer, self.offset, order=order)


class Arena:
    def __init__(self, announce: Callable[[object], None]) -> None:
        self._announce = announce
        self._lock = threading.RLock()
        self._count = 0
        self._batches = 0
        self.filled = 0
        self.leased: dict[int, Slot] = {}  # by address
        self._segment: _Segment | None = None
        self._free: defaultdict[int, list[Slot]] = defaultdict(list)
        self._lent: dict[int, Slot] = {}

    def take(self, size: int) -> Slot:
        capacity = max(_SMALLEST_SLOT, 1 << (size - 1).bit_length())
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
        self._lent[slot.number] = slot
        return SlotRef(slot.number, slot.segment.number, slot.offset + start, size or slot.size)

    def recall(self, number: int) -> None:
        """Take back a slot. A negative number says that the trainer has discarded its pages."""
        slot = self._lent.pop(abs(number), None)
        if slot is not None and slot.lease is None:
            if number < 0:
                self._discard(slot)
            self._release(slot)

    def end_batch(self) -> None:
        self._batches += 1
        if self._batches % _SPARE_AFTER == 0:
            self._discard_free(before=self._batches - _SPARE_AFTER)

    def abandon(self) -> None:
        """Leave the present segments to whoever still maps them, and start again."""
        if self.leased:  # the trainer would discard what this worker is still using
            return
        self._discard_free(before=self._batches + 1)
        self._free.clear()
        self._lent.clear()
        self._segment, self.filled = None, 0
        self._announce(Abandoned())

    def _release(self, slot: Slot) -> None:
        slot.freed_at = self._batches
        self._free[slot.capacity].append(slot)

    def _discard_free(self, before: int) -> None:
        with self._lock:
            for slots in list(self._free.values()):
                for slot in slots:
                    if slot.filled and slot.freed_at < before:
                        self._discard(slot)

    def _discard(self, slot: Slot) -> None:
        slot.segment.mapping.discard(slot.offset, slot.capacity)
        self.filled -= slot.filled
        slot.filled = 0

    def _cut(self, capacity: int) -> Slot:
        segment = self._segment
        if segment is None or segment.used + capacity > segment.file.size:
            try:
                ample = 2 * segment.file.size if segment else _FIRST_SEGMENT
                segment = self._grow(max(ample, capacity))
            except OSError:
                segment = self._grow(capacity)
        self._count += 1
        offset = segment.used
        segment.used += capacity
        return Slot(self._count, segment, offset, capacity, segment.mapping.address + offset)

    def _grow(self, size: int) -> _Segment:
        file = SharedFile(size)
        self._count += 1
        self._segment = _Segment(self._count, file, Mapping(file.path, size))
        self._announce(NewSegment(self._count, file.path, size))
        return self._segment
