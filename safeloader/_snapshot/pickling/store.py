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
from safeloader._snapshot.pickling.pickler import Payload
from safeloader._snapshot.pickling.unpacking import PayloadRef
from safeloader._transport.backends import bytes_at, libc, uses_proc
from safeloader._transport.memory import MemoryMap, SharedFile, merge_overlaps

# Smaller spans go with the pickle, so that a changed counter does not cost a copy of a big array.
_LARGE = 1 << 20
_CHUNK = 1 << 25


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
        return sum(block.file.size for block in self.blocks)


class PayloadCache:
    """Stores one dataset's payloads, and keeps the latest blocks for the next payload to reuse.

    There are three blocks: the pickle with the small arrays, the large arrays, and the state.
    """

    def __init__(self) -> None:
        self._blocks: list[Block | None] = [None, None, None]

    @without_collector
    def store(self, payload: Payload) -> SharedPayload:
        """Copy the payload into shared memory, unless a block has the same bytes already."""
        places, pieces = _lay_out(payload.arrays.spans + payload.state_arrays.spans)
        data = np.frombuffer(payload.data, np.uint8)
        offsets = [_add(pieces[0], part.ctypes.data, part.nbytes) for part in (places, data)]
        blocks = [self._block(at, part) for at, part in enumerate(pieces) if part]
        # The state has a block of its own, since it changes far more often than the dataset.
        described = np.frombuffer(payload.state, np.uint8)
        state_pieces: list[_Piece] = []
        _add(state_pieces, described.ctypes.data, described.nbytes)
        state = self._block(2, state_pieces)
        ref = PayloadRef(
            files=[block.file for block in blocks],
            attached=payload.files,
            places=(offsets[0], len(places)),
            pickle=(offsets[1], data.nbytes),
            state=(state.file, state_pieces[0][0]),
        )
        if not pieces[1]:
            self._blocks[1] = None
        return SharedPayload(
            ref,
            [*blocks, state],
            [
                *payload.definitions,
                *payload.arrays.shared_owners,
                *payload.state_arrays.shared_owners,
            ],
        )

    def clear(self) -> None:
        """Let go of the last blocks."""
        self._blocks = [None, None, None]

    def _block(self, at: int, pieces: list[_Piece]) -> Block:
        """Return a block that holds these pieces, and keep it at position `at`.

        The last block at that position is reused if its bytes are equal, and so is the newest block
        of the same size from any loader.
        """
        kind = os.getpid(), uses_proc(), _extent(pieces)
        known = dict.fromkeys(filter(None, (self._blocks[at], _live.get(kind))))
        block = self._blocks[at] = next((each for each in known if each.holds(pieces)), None)
        known.clear()  # free the old one first
        block = self._blocks[at] = _live[kind] = block or Block(pieces)
        return block


def _add(pieces: list[_Piece], address: int, size: int) -> int:
    """Append a piece to a block's layout, and return its offset.

    The offset equals the address modulo 16, so an array is aligned as it was in the trainer.
    """
    offset = (-(-_extent(pieces) // 64) * 64 if pieces else 0) + address % 16
    pieces.append((offset, address, size))
    return offset


def _lay_out(spans: list[Span]) -> tuple[np.ndarray, tuple[list[_Piece], list[_Piece]]]:
    """Choose a place for each span of memory: small spans in block 0, and large spans in block 1.

    Return a table with each span's block and offset, and the pieces of the two blocks. Spans that
    overlap, such as an array and its view, share a piece and so overlap in workers too.
    """
    ranges = [(address, address + size, number) for number, (address, size) in enumerate(spans)]
    places = [0] * (2 * len(spans))
    pieces: tuple[list[_Piece], list[_Piece]] = [], []
    for start, end, members in sorted(merge_overlaps(ranges), key=lambda group: group[2][0][2]):
        block = int(end - start >= _LARGE)
        shift = _add(pieces[block], start, end - start) - start
        for address, _, number in members:
            places[2 * number], places[2 * number + 1] = block, address + shift
    return np.array(places, np.int64).reshape(-1, 2), pieces
