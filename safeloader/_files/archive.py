"""The zip archive that torch.save writes. Every byte that is handed out has been checked."""

from __future__ import annotations

import contextlib
import os
import queue
import struct
import threading
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO, BinaryIO

from safeloader._files.problems import Damaged, Foreign, Several
from safeloader._files.streams import CHUNK, decoding, read_exactly, size_of

_END_RECORD, _END_RECORD_SIZE = b"PK\x05\x06", 22
_TRAILER = struct.Struct("<56x4s4xQ4x22x")  # zip64 end record, its locator, the end record
_NAME_LENGTHS_AT = 26  # in a record's header, which ends with the two fields that they measure
_PIECE = 1 << 19


class Archive:
    def __init__(self, stream: BinaryIO) -> None:
        if _follows_another(stream):
            raise Several()
        self._stream = stream
        with _reading():
            self._zip = zipfile.ZipFile(stream)
        entries = self._zip.infolist()
        _check_extent(stream, entries, self._zip.comment)
        # With torch.serialization.set_crc32_options(False), every checksum is written as zero.
        self.checksummed = any(entry.CRC for entry in entries)
        for entry in () if self.checksummed else entries:
            del entry.CRC
        self._unread = set(entries)
        self._records = {entry.filename.partition("/")[2]: entry for entry in entries}
        if "data.pkl" not in self._records or "constants.pkl" in self._records:
            self.check_the_rest()  # a name may be missing because it is damaged
            raise _other_kind(self._zip.namelist())

    def __contains__(self, name: str) -> bool:
        return name in self._records

    def size(self, name: str) -> int:
        return self._entry(name).file_size

    def read(self, name: str) -> bytes:
        with self._open(self._entry(name)) as record:
            return record.read()

    def read_into(self, name: str, memory: memoryview) -> None:
        entry = self._entry(name)
        is_stored = entry.compress_type == zipfile.ZIP_STORED and entry.file_size == len(memory)
        if is_stored and self.checksummed and len(memory) > _PIECE:
            self._read_large(entry, memory)
        else:
            with self._open(entry) as record:
                read_exactly(record, memory)

    def check_the_rest(self) -> None:
        for entry in sorted(self._unread, key=lambda entry: entry.header_offset):
            with self._open(entry):
                pass

    def _read_large(self, entry: zipfile.ZipInfo, memory: memoryview) -> None:
        """Read straight into place, while a thread sums the pieces that have arrived."""
        with _reading():
            self._zip.open(entry).close()  # checks the record's header
        self._stream.seek(entry.header_offset + _NAME_LENGTHS_AT)
        self._stream.seek(sum(struct.unpack("<HH", self._stream.read(4))), os.SEEK_CUR)
        with _RunningChecksum() as checksum:
            for start in range(0, len(memory), _PIECE):
                read_exactly(self._stream, memory[start : start + _PIECE])
                checksum.add(memory[start : start + _PIECE])
        if checksum.value != entry.CRC:
            raise Damaged(f"Bad CRC-32 for file {entry.filename!r}")
        self._unread.discard(entry)

    def _entry(self, name: str) -> zipfile.ZipInfo:
        if name not in self._records:
            raise Damaged(f"its record {name!r} is missing")
        return self._records[name]

    @contextlib.contextmanager
    def _open(self, entry: zipfile.ZipInfo) -> Iterator[IO[bytes]]:
        with _reading():
            record = self._zip.open(entry)
        with record, decoding():
            yield record
            while record.read(CHUNK):
                pass
        self._unread.discard(entry)


class _RunningChecksum:
    """`value` is the CRC-32 of all that was added, once the block has ended."""

    def __init__(self) -> None:
        self.value = 0
        self._pieces: queue.SimpleQueue[memoryview | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="safeloader-checksum")

    def __enter__(self) -> _RunningChecksum:
        with contextlib.suppress(RuntimeError):  # no thread can start while Python shuts down
            self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._pieces.put(None)
        if self._thread.ident is None:
            self._run()
        else:
            self._thread.join()

    def add(self, piece: memoryview) -> None:
        self._pieces.put(piece)

    def _run(self) -> None:
        while (piece := self._pieces.get()) is not None:
            self.value = zlib.crc32(piece, self.value)


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    """Report a damaged header, which can claim encryption, any method or any name."""
    try:
        with decoding():
            yield
    except (ValueError, RuntimeError, OverflowError) as error:
        raise Damaged(error) from error


def _follows_another(stream: BinaryIO) -> bool:
    """Whether the last archive, measured by its zip64 locator, starts where another one ends."""
    trailer = size_of(stream) - _TRAILER.size
    if trailer < 0:
        return False
    stream.seek(trailer)
    locator, length = _TRAILER.unpack(stream.read())
    if locator != b"PK\x06\x07" or trailer - length < _END_RECORD_SIZE:
        return False
    stream.seek(trailer - length - _END_RECORD_SIZE)
    return stream.read(4) == _END_RECORD


def _check_extent(stream: BinaryIO, entries: list[zipfile.ZipInfo], comment: bytes) -> None:
    """Refuse data around the archive, which zipfile would pass over."""
    size = size_of(stream)
    if not entries or not all(
        entry.header_offset >= 0 and entry.header_offset + entry.compress_size <= size
        for entry in entries
    ):
        raise Damaged("its directory points outside the file")
    if min(entry.header_offset for entry in entries):
        raise Damaged("other data comes before the archive")
    stream.seek(-_END_RECORD_SIZE - len(comment), os.SEEK_END)
    if stream.read(4) != _END_RECORD:
        raise Damaged("other data follows the end of the archive")


def _other_kind(names: list[str]) -> Foreign:
    if any(name.endswith("/constants.pkl") for name in names):
        return Foreign("a TorchScript archive", "open it with torch.jit.load, if you trust it")
    if all(name.endswith(".npy") for name in names):
        return Foreign("a NumPy .npz file", "open it with numpy.load")
    return Foreign("a zip archive of other files", "unpack it first")
