"""Puts a payload into shared memory, once for all workers.

Workers map it copy-on-write, and writes to the file would show through their mappings. So a
`Block` is never changed: the next epoch uses it again if its bytes are equal, or gets a new one.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from safeloader._payload.arrays import Span
from safeloader._payload.pickler import Payload
from safeloader._payload.unpacking import PayloadRef
from safeloader._transport.memory import Mapping, SharedFile, bytes_at, libc

# Smaller spans go with the pickle, so that a changed counter does not cost a copy of a big array.
_LARGE = 1 << 20
_CHUNK = 1 << 25


class _Piece(NamedTuple):
    offset: int
    address: int
    size: int


class Block:
    """Shared memory that holds these pieces."""

    def __init__(self, pieces: Sequence[_Piece]) -> None:
        self.file = SharedFile(_extent(pieces))
        self._mapping: Mapping | None = None
        for piece in pieces:
            self.file.write(piece.offset, bytes_at(piece.address, piece.size))

    def holds(self, pieces: Sequence[_Piece]) -> bool:
        if _extent(pieces) != self.file.size:
            return False
        self._mapping = self._mapping or Mapping(self.file.path, self.file.size)
        start, compare = self._mapping.address, libc().memcmp

        def equal(piece: _Piece) -> bool:
            return not compare(start + piece.offset, piece.address, piece.size)

        if self.file.size < len(pieces) * _LARGE or self.file.size < 4 * _CHUNK:
            return all(map(equal, pieces))
        chunks = [
            _Piece(piece.offset + at, piece.address + at, min(_CHUNK, piece.size - at))
            for piece in pieces
            for at in range(0, piece.size, _CHUNK)
        ]
        with ThreadPoolExecutor(min(4, os.cpu_count() or 1)) as threads:
            return all(threads.map(equal, chunks))


def _extent(pieces: Sequence[_Piece]) -> int:
    return pieces[-1].offset + pieces[-1].size


@dataclass
class SharedPayload:
    """A stored payload. Workers can load `label` for as long as this object lives."""

    label: PayloadRef
    blocks: list[Block]
    kept_alive: list[object]

    @property
    def size(self) -> int:
        return sum(block.file.size for block in self.blocks)


class PayloadCache:
    """Stores the payloads of one dataset, and keeps the last blocks for the next."""

    def __init__(self) -> None:
        self._blocks: list[Block | None] = [None, None]

    def store(self, payload: Payload) -> SharedPayload:
        places, pieces = _lay_out(payload.arrays.spans)
        data = np.frombuffer(payload.data, np.uint8)
        offsets = [_add(pieces[0], part.ctypes.data, part.nbytes) for part in (places, data)]
        blocks = [self._block(at, part) for at, part in enumerate(pieces) if part]
        label = PayloadRef(
            files=[(block.file.path, block.file.size) for block in blocks],
            places=(offsets[0], len(places)),
            pickle=(offsets[1], data.nbytes),
            buffers=[(n, payload.arrays.spans[n].size) for n in payload.arrays.buffer_spans],
        )
        if not pieces[1]:
            self._blocks[1] = None
        return SharedPayload(label, blocks, [*payload.definitions, *payload.arrays.shared_owners])

    def clear(self) -> None:
        self._blocks = [None, None]

    def _block(self, at: int, pieces: list[_Piece]) -> Block:
        block = self._blocks[at]
        if block is None or not block.holds(pieces):
            block = self._blocks[at] = None  # free the old one first
            block = self._blocks[at] = Block(pieces)
        return block


def _add(pieces: list[_Piece], address: int, size: int) -> int:
    offset = -(-_extent(pieces) // 64) * 64 if pieces else 0
    pieces.append(_Piece(offset + address % 16, address, size))  # aligned as it was
    return pieces[-1].offset


def _lay_out(spans: list[Span]) -> tuple[np.ndarray, tuple[list[_Piece], list[_Piece]]]:
    """Each span's (block, offset), and each block's pieces. Spans that overlap still do."""
    groups: list[list[int]] = []  # [start, end, span numbers...]
    for number in sorted(range(len(spans)), key=spans.__getitem__):
        address, size = spans[number]
        if groups and address < groups[-1][1]:
            groups[-1][1] = max(groups[-1][1], address + size)
            groups[-1].append(number)
        else:
            groups.append([address, address + size, number])
    places = [(0, 0)] * len(spans)
    pieces: tuple[list[_Piece], list[_Piece]] = [], []
    for start, end, *numbers in sorted(groups, key=lambda group: group[2]):
        block = int(end - start >= _LARGE)
        offset = _add(pieces[block], start, end - start)
        for number in numbers:
            places[number] = block, offset + spans[number].address - start
    return np.array(places, np.int64).reshape(-1, 2), pieces
