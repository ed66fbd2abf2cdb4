"""Reads a pickle's opcodes without building or importing anything."""

from __future__ import annotations

import pickletools
import re
from collections.abc import Iterator
from typing import Any, BinaryIO

from safeloader._checkpoint.byte_streams import size_of
from safeloader._checkpoint.load_errors import Damaged
from safeloader._compat.serialization import LEGACY_MAGIC

_OPCODES = {opcode.code.encode("latin1"): opcode for opcode in pickletools.opcodes}
_PUTS = ("PUT", "BINPUT", "LONG_BINPUT")
_DOTTED_NAME = re.compile(r"[\w.<>-]+")
# joblib follows an instance of one of these classes with an array's bytes, which are not opcodes.
JOBLIB_ARRAYS = ("NumpyArrayWrapper", "NDArrayWrapper", "ZNDArrayWrapper")


class BoundedReader:
    """A stream for an unpickler, which raises `EOFError` instead of returning too little.

    A damaged length may be terabytes. Such a read fails before any memory is set aside for it.
    """

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self._size = size_of(stream)

    def read(self, count: int) -> bytes:
        if count > 256:  # a small read sets little aside, and is checked below
            self.expect(count)
        data = self._stream.read(count)
        if len(data) < count:
            raise EOFError("the pickle ends early")
        return data

    def readline(self) -> bytes:
        line = self._stream.readline()
        if not line.endswith(b"\n"):
            raise EOFError("the pickle ends early")
        return line

    def expect(self, count: int) -> None:
        """Raise `EOFError` if the whole stream is shorter than `count` bytes."""
        if count > self._size:
            raise EOFError("the pickle ends early")


def first_flaw(stream: BinaryIO) -> Exception | None:
    """Return why the pickle at the stream's position is not well formed, or None if it is."""
    try:
        for _, argument in _operations(stream):
            if isinstance(argument, str) and argument in JOBLIB_ARRAYS:
                break
    except (ValueError, EOFError) as error:
        return error
    return None


def starts_old_pickle(stream: BinaryIO) -> bool:
    """Whether a pickle of protocol 0 or 1 starts at the stream's position.

    These protocols have no signature, and ordinary text can look like a few of their opcodes. So
    the opcodes must be well formed up to something that text is unlikely to hold: the first entry
    of the memo, torch's magic number, or a STOP that ends the file.

    Protocol 0 is lines of text. Raises `Damaged` if a program has converted their ends.
    """
    try:
        for number, (opcode, argument) in enumerate(_operations(stream)):
            if opcode.proto > 1 or (number == 0 and opcode.stack_before):
                return False
            if opcode.name in _PUTS:
                stream.seek(stream.tell() - 2)
                if (
                    opcode.name == "PUT" and stream.read(2) == b"\r\n"
                ):  # each string would gain "\r"
                    raise Damaged("its line ends were changed to Windows', as git or an editor may")
                return argument in (0, 1)
            if argument == LEGACY_MAGIC:
                return True
        return not stream.read(1)
    except (ValueError, EOFError):
        return False


def _operations(stream: BinaryIO) -> Iterator[tuple[pickletools.OpcodeInfo, Any]]:
    """Yield each opcode with its argument, up to STOP.

    `pickletools.genops` does the same, but fails on names and strings that are not ASCII.
    """
    source: Any = BoundedReader(stream)
    while True:
        code = source.read(1)
        if (opcode := _OPCODES.get(code)) is None:
            raise ValueError(f"{code!r} is not an opcode of pickle")
        if opcode.name in ("GLOBAL", "INST"):
            _read_name(source)  # the module
            yield opcode, _read_name(source)
        elif opcode.name == "STRING":
            yield opcode, pickletools.read_stringnl(source, decode=False)
        else:
            yield opcode, opcode.arg.reader(source) if opcode.arg else None
        if opcode.name == "STOP":
            return


def _read_name(source: BoundedReader) -> str:
    """Read a line that names a module or a class. Raises `ValueError` if it is garbled."""
    name = source.readline()[:-1].decode()
    if not _DOTTED_NAME.fullmatch(name):
        raise ValueError(f"{name[:40]!r} is not the name of a module or a class")
    return name
