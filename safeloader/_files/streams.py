"""Turns a path, a file object or compressed data into a stream that can seek and starts at 0."""

from __future__ import annotations

import contextlib
import functools
import gzip
import io
import os
import tempfile
import zlib
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, cast

from safeloader._files.problems import Damaged

CHUNK = 1 << 20
_IN_MEMORY = 1 << 24
_DECOMPRESSORS = ("gzip", "bz2", "lzma", "zipfile", "compression")  # they seek by starting again


def opened(file: Any) -> BinaryIO:
    """A stream over the rest of `file`. Closing it leaves a file object open."""
    if isinstance(file, str | os.PathLike):
        if os.path.isfile(file):
            return open(file, "rb")
        with open(file, "rb") as pipe:
            return _spooled(_chunks(pipe))
    if isinstance(file, io.TextIOBase) or not hasattr(file, "read"):
        raise TypeError(
            f"load takes a path or a binary file object, not {type(file).__name__}. "
            'Fix: open files with "rb", and wrap bytes in io.BytesIO.'
        )
    decompresses = type(file).__module__.partition(".")[0] in _DECOMPRESSORS
    if not decompresses and _can_seek(file):
        return io.BufferedReader(_Window(file))
    return _spooled(_chunks(file))


def decompressed(stream: BinaryIO, kind: str) -> BinaryIO:
    """Decompress all of it, so that its checksum is verified before anything is built."""
    if kind == "gzip":
        return _spooled(_chunks(gzip.GzipFile(fileobj=stream, mode="rb")))
    if kind == "zlib":
        return _spooled(_inflated(stream))
    # Imported here because some builds of Python lack them.
    if kind == "bz2":
        import bz2

        return _spooled(_members(stream, bz2.BZ2Decompressor))
    import lzma

    return _spooled(_members(stream, lzma.LZMADecompressor))


def size_of(stream: BinaryIO) -> int:
    position = stream.tell()
    size = stream.seek(0, os.SEEK_END)
    stream.seek(position)
    return size


def read_exactly(stream: Any, memory: memoryview) -> None:
    while memory:
        if not (count := stream.readinto(memory[:CHUNK])):
            raise Damaged("the data of a tensor ends early")
        memory = memory[count:]


@contextlib.contextmanager
def decoding() -> Iterator[None]:
    """Reports what a decompressor or the zip reader rejects. Errors of the system pass through."""
    try:
        yield
    except (OSError, EOFError, zlib.error) as error:
        if isinstance(error, OSError) and not _is_about_content(error):
            raise
        raise Damaged(error) from error
    except Exception as error:
        if type(error).__name__ in ("LZMAError", "BadZipFile"):
            raise Damaged(error) from error
        raise


def _is_about_content(error: OSError) -> bool:
    return type(error) in (OSError, gzip.BadGzipFile) and error.errno is None


def _can_seek(file: Any) -> bool:
    try:
        file.seek(file.tell())
    except (OSError, AttributeError, ValueError):
        return False
    return True


def _chunks(file: Any) -> Iterator[bytes]:
    return iter(functools.partial(file.read, CHUNK), b"")


def _members(stream: BinaryIO, start: Callable[[], Any]) -> Iterator[bytes]:
    """Every stream of a bz2 or xz file. Their own readers stop quietly at a damaged later one."""
    decompressor = start()
    for data in _chunks(stream):
        while data or not (decompressor.eof or decompressor.needs_input):
            if decompressor.eof:
                if not (data := data.lstrip(b"\0")):  # padding
                    break
                decompressor = start()
            yield decompressor.decompress(data, CHUNK)
            data = decompressor.unused_data
    if not decompressor.eof:
        raise Damaged("the compressed data ends early")


def _inflated(stream: BinaryIO) -> Iterator[bytes]:
    """The content of a zlib stream, which is how joblib compresses by default."""
    decompressor = zlib.decompressobj()
    while not decompressor.eof:
        data = decompressor.unconsumed_tail or stream.read(CHUNK)
        chunk = decompressor.decompress(data, CHUNK)
        if not (data or chunk or decompressor.eof):
            raise Damaged("the compressed data ends early")
        yield chunk
    if decompressor.unused_data or stream.read(1):
        raise Damaged("other data follows the end of the compressed data")


def _spooled(chunks: Iterator[bytes]) -> BinaryIO:
    with contextlib.ExitStack() as on_failure, decoding():
        spool: Any = io.BytesIO()
        for chunk in chunks:
            if isinstance(spool, io.BytesIO) and spool.tell() > _IN_MEMORY:
                start, spool = spool.getvalue(), on_failure.enter_context(tempfile.TemporaryFile())
                spool.write(start)
            spool.write(chunk)
        spool.seek(0)
        on_failure.pop_all()
    return cast(BinaryIO, spool)


class _Window(io.RawIOBase):
    """A file object from its current position on. A buffer on top mends its short reads."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._start = file.tell()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._file.seek(offset + self._start if whence == os.SEEK_SET else offset, whence)
        if self._file.tell() < self._start:
            self._file.seek(self._start)
        return self._file.tell() - self._start

    def readinto(self, buffer: Any) -> int:
        data = self._file.read(min(len(buffer), CHUNK))
        buffer[: len(data)] = data
        return len(data)
