"""Puts a payload into shared memory, once for all workers.

Workers map it copy-on-write, and writes to the file would show through their mappings. So a
`Block` is never changed: the next epoch uses it again if its bytes are equal, or gets a new one.
"""

from __future__ import annotations

import ctypes
import itertools
import os
import weakref
from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from safeloader._interrupts import without_collector
from safeloader._snapshot.arrays.buffers import Span
from safeloader._snapshot.pickling.payload import Payload
from safeloader._snapshot.pickling.unpacking import PayloadRef
from safeloader._transport.backends import bytes_at, libc, uses_proc
from safeloader._transport.memory import MemoryMap, SharedFile, merge_overlaps

# Smaller spans go with the pickle, so that a changed counter does not cost a copy of a big array.
_LARGE = 1 << 20
_CHUNK = 1 << 25
_MOST_BLOCKS = 8  # for large spans. Each takes a descriptor, so the smaller ones share the last

_Piece = tuple[int, int, int]  # offset in the block, address, size

# The newest block of each size, so that loaders over the same arrays share one copy.
_live: weakref.WeakValueDictionary[Hashable, Block] = weakref.WeakValueDictionary()


class Block:
    """A shared file with a copy of some ranges of this process's memory, called pieces here."""

    def __init__(self, pieces: Sequence[_Piece]) -> None:
        self.file = SharedFile(_extent(pieces))
        self._mapping: MemoryMap | None = None
        for _, group in itertools.groupby(pieces, lambda piece: _batch_of(*piece)):
            self._write(list(group))

    def _write(self, pieces: list[_Piece]) -> None:
        """Write neighbouring pieces with one system call."""
        first, address, size = pieces[0]
        if len(pieces) > 1:
            joined = np.zeros(size := _extent(pieces) - first, np.uint8)
            address = joined.ctypes.data
            for offset, source, length in pieces:
                ctypes.memmove(address + offset - first, source, length)
        self.file.write(first, bytes_at(address, size))

    def holds(self, pieces: Sequence[_Piece]) -> bool:
        """Whether this block's bytes equal the current bytes of these pieces."""
        if _extent(pieces) != self.file.size:
            return False
        self._mapping = self._mapping or MemoryMap(self.file)
        start, compare = self._mapping.address, libc().memcmp

        def equal(piece: _Piece) -> bool:
            return not compare(start + piece[0], piece[1], piece[2])

        if self.file.size < len(pieces) * _LARGE or self.file.size < 4 * _CHUNK:
            return all(map(equal, pieces))
        chunks = [
            (offset + at, address + at, min(_CHUNK, size - at))
            for offset, address, size in pieces
            for at in range(0, size, _CHUNK)
        ]
        with ThreadPoolExecutor(min(4, os.cpu_count() or 1)) as threads:
            return all(threads.map(equal, chunks))


def _batch_of(offset: int, _address: int, size: int) -> int:
    """A key that groups pieces for writing: small neighbours together, each large piece alone."""
    return offset // _LARGE if size < _LARGE else -1 - offset


def _extent(pieces: Sequence[_Piece]) -> int:
    """The size of a block that holds these pieces, which is where the last piece ends."""
    return pieces[-1][0] + pieces[-1][2]


@dataclass
class SharedPayload:
    """A stored payload. Workers can load `ref` for as long as this object lives."""

    ref: PayloadRef
    blocks: list[Block]
    kept_alive: list[object]

    @property
    def size(self) -> int:
        kept = self.ref.kept.file.size if self.ref.kept else 0
        return kept + sum(block.file.size for block in self.blocks)


class PayloadCache:
    """Stores one dataset's payloads, and keeps the latest blocks for the next payload to reuse.

    The pickle and the small arrays are one block, and the state is another. Each large array has a
    block of its own, so that a change to one does not cost a copy of the others.
    """

    def __init__(self) -> None:
        self._blocks: list[Block] = []

    @without_collector
    def store(self, payload: Payload) -> SharedPayload:
        """Copy the payload into shared memory, unless a block has the same bytes already."""
        places, pieces = _lay_out(payload.arrays.spans + payload.state_arrays.spans)
        data, state = (np.frombuffer(x, np.uint8) for x in (payload.data, payload.state))
        offsets = [_add(pieces[0], part.ctypes.data, part.nbytes) for part in (places, data)]
        pieces.append([])
        state_offset = _add(pieces[-1], state.ctypes.data, state.nbytes)
        reused = [*map(self._reusable, pieces)]
        self.clear()  # free the old blocks first
        self._blocks = [block or Block(x) for block, x in zip(reused, pieces, strict=True)]
        _live.update({_kind(block.file.size): block for block in self._blocks})
        ref = PayloadRef(
            files=[block.file for block in self._blocks[:-1]],
            attached=payload.files,
            places=(offsets[0], len(places)),
            pickle=(offsets[1], data.nbytes),
            state=(self._blocks[-1].file, state_offset),
            kept=payload.plain_data.share() if payload.plain_data else None,
        )
        owners = *payload.arrays.shared_owners, *payload.state_arrays.shared_owners
        return SharedPayload(ref, self._blocks, [*payload.definitions, *owners, payload.plain_data])

    def clear(self) -> None:
        """Let go of the last blocks."""
        self._blocks = []

    def _reusable(self, pieces: list[_Piece]) -> Block | None:
        """Find a block with these bytes: one of the last, or any loader's newest of that size."""
        known = dict.fromkeys(filter(None, (*self._blocks, _live.get(_kind(_extent(pieces))))))
        return next((block for block in known if block.holds(pieces)), None)


def _kind(size: int) -> Hashable:
    return os.getpid(), uses_proc(), size


def _add(pieces: list[_Piece], address: int, size: int) -> int:
    """Append a piece to a block's layout, and return its offset.

    The offset equals the address modulo 16, so an array is aligned as it was in the trainer.
    """
    offset = (-(-_extent(pieces) // 64) * 64 if pieces else 0) + address % 16
    pieces.append((offset, address, size))
    return offset


def _lay_out(spans: list[Span]) -> tuple[np.ndarray, list[list[_Piece]]]:
    """Choose a place for each span of memory: small spans in block 0, and large ones in others.

    Return a table with each span's block and offset, and the pieces of each block. Spans that
    overlap, such as an array and its view, share a piece and so overlap in workers too.
    """
    ranges = [(address, address + size, number) for number, (address, size) in enumerate(spans)]
    groups = sorted(merge_overlaps(ranges), key=lambda group: group[2][0][2])
    large = sorted((x for x in groups if x[1] - x[0] >= _LARGE), key=lambda x: x[0] - x[1])
    blocks = {start: min(rank, _MOST_BLOCKS) for rank, (start, _, _) in enumerate(large, 1)}
    places = [0] * (2 * len(spans))
    pieces: list[list[_Piece]] = [[] for _ in range(1 + min(len(large), _MOST_BLOCKS))]
    for start, end, members in groups:
        block = blocks.get(start, 0)
        shift = _add(pieces[block], start, end - start) - start
        for address, _, number in members:
            places[2 * number], places[2 * number + 1] = block, address + shift
    return np.array(places, np.int64).reshape(-1, 2), pieces
