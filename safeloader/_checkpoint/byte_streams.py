"""Gets verified bytes out of a file. Nothing here knows about pickles or tensors.

- `opened` turns a path or a file object into a *stream*: a binary file that can seek, and whose
  position 0 is the start of the data. The rest of the package relies on both, since it reads a
  pickle a second time to explain a failure.
- `decompressed` gives such a stream of the content of compressed data.
- `Archive` reads the records of the zip archive that `torch.save` writes.

A checksum covers a whole record, or all of the compressed data, so it can be compared only once the
last byte has been read. Everything here therefore reads to the end before it returns. If bytes were
handed on as they came, a damaged pickle could be run before the damage was found.
"""

from __future__ import annotations

import contextlib
import functools
import gzip
import io
import os
import pkgutil
import struct
import sys
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO, Any, BinaryIO, cast

from safeloader._checkpoint.load_errors import Damaged, Foreign, SeveralObjects
from safeloader._interrupts import raise_if_from_handler

# ---- Files and compressed data ----


CHUNK = 1 << 20  # bytes read at a time
_COMPRESSED_CHUNK = 1 << 14  # smaller, since zlib may unpack it to a thousand times its size
_IN_MEMORY = 1 << 24  # a copy that is larger than this goes to a temporary file
# These are imported on first use, because some builds of Python lack them.
_DECOMPRESSORS = {
    "bz2": "bz2:BZ2Decompressor",
    "xz": "lzma:LZMADecompressor",
    "lzma": "lzma:LZMADecompressor",
}
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


@contextlib.contextmanager
def opened(file: Any) -> Iterator[BinaryIO]:
    """Give a stream over a path's content, or over the rest of a file object, which stays open.

    An ordinary file or a `BytesIO` at its start is read in place. Anything else, such as a pipe, a
    `GzipFile` or a file on another machine, is copied first.
    """
    if isinstance(file, str | os.PathLike):
        with open(file, "rb") as own, opened(own) as stream:
            yield stream
    elif isinstance(file, io.TextIOBase) or not hasattr(file, "read"):
        raise TypeError(
            f"load takes a path or a binary file object, not {type(file).__name__}. "
            'Fix: open files with "rb", and wrap bytes in io.BytesIO.'
        )
    elif type(file) in (io.BufferedReader, io.BytesIO) and file.seekable() and not file.tell():
        yield file
    else:
        with _spooled(iter(functools.partial(file.read, CHUNK), b"")) as stream:
            yield stream


def decompressed(stream: BinaryIO, kind: str) -> BinaryIO:
    """Return a stream over the decompressed content. `kind` is a name such as "gzip".

    All of the data is decompressed now, so that its checksum is verified before anything is built.
    """
    if kind in _DECOMPRESSORS:
        return _spooled(_members(stream, pkgutil.resolve_name(_DECOMPRESSORS[kind])))
    return _spooled(_members(stream, functools.partial(zlib.decompressobj, _GZIP_OR_ZLIB)))


def size_of(stream: BinaryIO) -> int:
    """Return the stream's length in bytes, and leave its position as it was."""
    position = stream.tell()
    size = stream.seek(0, os.SEEK_END)
    stream.seek(position)
    return size


def read_exactly(stream: Any, memory: memoryview) -> None:
    """Fill `memory` from the stream. Raises `Damaged` if the stream ends first."""
    while memory:
        if not (count := stream.readinto(memory[:CHUNK])):
            raise Damaged("the data of a tensor ends early")
        memory = memory[count:]


@contextlib.contextmanager
def _reporting_damage(*also: type[Exception]) -> Iterator[None]:
    """Raise `Damaged` for data that a decompressor or `zipfile` rejects inside the block.

    `also` names further errors that mean damage. An error of the operating system, such as a
    failing disk, says nothing about the file's content and passes through.
    """
    try:
        yield
    except Exception as error:
        raise_if_from_handler(error)
        lzma_error = getattr(sys.modules.get("lzma"), "LZMAError", ())  # Python may lack lzma
        rejected = isinstance(error, (EOFError, zlib.error, zipfile.BadZipFile, lzma_error, *also))
        # gzip and bz2 report bad data by an `OSError` with no errno.
        if rejected or (type(error) in (OSError, gzip.BadGzipFile) and not error.errno):  # type: ignore[attr-defined]
            raise Damaged(error) from error
        raise


def _members(stream: BinaryIO, new_decompressor: Any) -> Iterator[bytes]:
    """Decompress a file, which may be several compressed members end to end.

    `bz2.open` and `lzma.open` are not used, because they take a damaged later member for the end of
    the file and report nothing.
    """
    decompressor = new_decompressor()
    while data := stream.read(_COMPRESSED_CHUNK):
        while data or not (decompressor.eof or getattr(decompressor, "needs_input", True)):
            if decompressor.eof:
                if not (data := data.lstrip(b"\0")):  # padding
                    break
                decompressor = new_decompressor()
            # bz2 and xz can expand a millionfold, and keep the input that a limit leaves over.
            limit = CHUNK if hasattr(decompressor, "needs_input") else 0
            yield decompressor.decompress(data, limit)
            data = decompressor.unused_data
    if not decompressor.eof:
        raise Damaged("the compressed data ends early")


def _spooled(chunks: Iterator[bytes]) -> BinaryIO:
    """Collect the chunks into a stream, which is in memory if small and a temporary file if not.

    `tempfile.SpooledTemporaryFile` lacks `seekable` and `readinto` before Python 3.11.
    """
    with contextlib.ExitStack() as on_failure, _reporting_damage():
        spool: Any = io.BytesIO()
        for chunk in chunks:
            if isinstance(spool, io.BytesIO) and spool.tell() > _IN_MEMORY:
                start, spool = spool.getvalue(), on_failure.enter_context(tempfile.TemporaryFile())
                spool.write(start)
            spool.write(chunk)
        spool.seek(0)
        on_failure.pop_all()
    return cast(BinaryIO, spool)


# ---- torch's zip archive ----


_END_RECORD, _END_RECORD_SIZE = b"PK\x05\x06", 22
# One wrong byte can make a header claim encryption, an unknown compression method or a name that is
# not text, and `zipfile` raises a different class for each.
_HEADER_ERRORS = ValueError, RuntimeError, OverflowError
_TRAILER = struct.Struct("<56x4s4xQ4x22x")  # zip64 end record, its locator, the end record


class Archive:
    """The records of a file from `torch.save`, such as "data.pkl" and "data/0".

    Each record is verified as it is read. Call `check_the_rest` at the end, to verify the records
    that nothing asked for.
    """

    def __init__(self, stream: BinaryIO) -> None:
        if _follows_another(stream):
            raise SeveralObjects()
        with _reporting_damage(*_HEADER_ERRORS):
            self._zip = zipfile.ZipFile(stream)
        entries = self._zip.infolist()
        if not _fills_the_file(stream, self._zip):
            raise Damaged("other data lies around the archive, or its directory is wrong")
        # With torch.serialization.set_crc32_options(False), every checksum is written as zero.
        self.checksummed = any(entry.CRC for entry in entries)
        for entry in () if self.checksummed else entries:
            del entry.CRC  # zipfile does not verify an entry that lacks this attribute
        self._unread = set(entries)
        names = set(self._zip.namelist())
        folders = _checkpoint_folders(names)
        if len(folders) != 1 or f"{folders[0]}constants.pkl" in names:
            self.check_the_rest()  # a name may be missing because it is damaged
            raise _foreign_zip(names)
        self._records = {entry.filename.removeprefix(folders[0]): entry for entry in entries}

    def __contains__(self, name: str) -> bool:
        return name in self._records

    def size(self, name: str) -> int:
        """Return a record's length in bytes, as the archive's directory declares it."""
        return self._entry(name).file_size

    def read(self, name: str) -> bytes:
        """Return the whole of a record, once its checksum has been verified."""
        with self._open(self._entry(name)) as record:
            return record.read()

    def read_into(self, name: str, memory: memoryview) -> None:
        """Read a record into `memory`, which is a tensor's storage."""
        with self._open(self._entry(name)) as record:
            read_exactly(record, memory)

    def check_the_rest(self) -> None:
        """Verify every record that has not been read yet."""
        for entry in sorted(self._unread, key=lambda entry: entry.header_offset):
            with self._open(entry):
                pass

    def _entry(self, name: str) -> zipfile.ZipInfo:
        if name not in self._records:
            raise Damaged(f"its record {name!r} is missing")
        return self._records[name]

    @contextlib.contextmanager
    def _open(self, entry: zipfile.ZipInfo) -> Iterator[IO[bytes]]:
        """Open a record. Leaving the block reads whatever is left of it, and so verifies it."""
        with _reporting_damage(*_HEADER_ERRORS), self._zip.open(entry) as record:
            yield record
            while record.read(CHUNK):  # zipfile compares the checksum at the record's end
                pass
        self._unread.discard(entry)


def _follows_another(stream: BinaryIO) -> bool:
    """Whether the file is two archives end to end, as two saves to one open file leave.

    `zipfile` would quietly read only the last archive. That archive's zip64 locator tells its
    length, so this looks for another archive's end record just before its start.
    """
    trailer = size_of(stream) - _TRAILER.size
    if trailer < 0:
        return False
    stream.seek(trailer)
    locator, length = _TRAILER.unpack(stream.read())
    if locator != b"PK\x06\x07" or trailer - length < _END_RECORD_SIZE:
        return False
    stream.seek(trailer - length - _END_RECORD_SIZE)
    return stream.read(4) == _END_RECORD


def _fills_the_file(stream: BinaryIO, archive: zipfile.ZipFile) -> bool:
    """Whether the entries are all there, and the archive starts and ends where the file does.

    `zipfile` ignores data around an archive, and lets a damaged entry swallow the later entries.
    """
    entries = archive.infolist()
    end = stream.seek(-_END_RECORD_SIZE - len(archive.comment), os.SEEK_END)
    signature, count = struct.unpack("<4s6xH", stream.read(12))
    return (
        signature == _END_RECORD
        and count in (len(entries) & 0xFFFF, 0xFFFF)  # the field may be too small for the number
        and min((entry.header_offset for entry in entries), default=None) == 0
        and all(entry.header_offset + entry.compress_size <= end for entry in entries)
    )


def _checkpoint_folders(names: set[str]) -> list[str]:
    """Return each folder of a zip archive that holds torch's records, such as "run/"."""
    folders = [name.removesuffix("data.pkl") for name in names if name.endswith("data.pkl")]
    return [at for at in folders if f"{at}version" in names or f"{at}.data/version" in names]


def _foreign_zip(names: set[str]) -> Foreign:
    """Return the error for an intact zip archive that `torch.save` did not write."""
    if any(name.endswith("/constants.pkl") for name in names):
        return Foreign("a TorchScript archive", "open it with torch.jit.load, if you trust it")
    if all(name.endswith(".npy") for name in names):
        return Foreign("a NumPy .npz file", "open it with numpy.load")
    return Foreign("a zip archive of other files, or of several checkpoints", "unpack it first")
