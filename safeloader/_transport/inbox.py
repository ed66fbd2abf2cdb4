"""The trainer's side of one worker's shared memory: it borrows slots and gives them back."""

from __future__ import annotations

import mmap
import os
import weakref
from collections import deque
from typing import Any

import numpy as np

from safeloader._transport.arena import Array, NewSegment, SlotRef
from safeloader._transport.memory import Mapping

_SPARE_BATCHES = 6
_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_count_fork)


class _Lease(weakref.ref[Array]):
    """Ends when nothing refers to the array, or to a view or tensor made from it."""

    __slots__ = ("forks", "loan", "mapping")
    forks: int
    loan: SlotRef
    mapping: Mapping


class Inbox:
    def __init__(self) -> None:
        self._segments: dict[int, Mapping | OSError] = {}
        self._leases: dict[int, _Lease] = {}
        self._returned: deque[int] = deque()
        self._returned_bytes = 0
        self._largest_batch = 0
        self.withheld = False  # whether a slot has been kept for a forked child

    def add(self, segment: NewSegment) -> bool:
        """Returns whether the segment could be mapped."""
        try:
            self._segments[segment.number] = Mapping(segment.path, segment.size)
        except OSError as error:  # raised for each batch that needs it
            self._segments[segment.number] = error
            return False
        return True

    def borrow(self, loan: SlotRef, shape: Any, dtype: Any, strides: Any = None) -> Array:
        mapping = self._segments[loan.segment]
        if isinstance(mapping, OSError):
            raise mapping
        array: Array = np.ndarray(shape, dtype, mapping.buffer, loan.offset, strides)
        lease = self._leases[loan.slot] = _Lease(array, self._end)
        lease.loan, lease.mapping, lease.forks = loan, mapping, _forks
        return array

    def note_batch(self, size: int) -> None:
        if size > self._largest_batch:
            self._largest_batch = size

    def _end(self, lease: Any) -> None:
        loan = lease.loan
        if lease.forks != _forks:  # a forked child may still be reading it
            self.withheld = True
            return
        self._leases.pop(loan.slot, None)
        self._returned_bytes += loan.size
        if self._returned_bytes <= _SPARE_BATCHES * self._largest_batch:
            self._returned.append(loan.slot)
        else:  # the caller has dropped many batches at once, and the worker may be idle
            _discard(lease.mapping, loan.offset, loan.offset + loan.size)
            self._returned.append(-loan.slot)

    def take_returned(self) -> list[int]:
        self._returned_bytes = 0
        return [self._returned.popleft() for _ in range(len(self._returned))]

    def abandon(self) -> None:
        """The worker has left its segments. Give back every page that no batch is using."""
        segments, self._segments = self._segments, {}
        leases, self._leases = self._leases, {}
        self._largest_batch, self.withheld = 0, False
        for number, mapping in segments.items():
            loans = [lease.loan for lease in list(leases.values()) if lease.loan.segment == number]
            if loans and isinstance(mapping, Mapping):
                start = 0
                for loan in sorted(loans, key=lambda loan: loan.offset):
                    _discard(mapping, start, loan.offset)
                    start = loan.offset + loan.size
                _discard(mapping, start, mapping.size)


def _discard(mapping: Mapping, start: int, end: int) -> None:
    """Discard the pages that lie wholly in this range."""
    start += -start % mmap.PAGESIZE
    mapping.discard(start, end - end % mmap.PAGESIZE - start)
