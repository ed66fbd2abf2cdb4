"""Reads a pickle's opcodes without building or importing anything."""

from __future__ import annotations

import codecs
import pickletools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, BinaryIO

from safeloader._checkpoint.byte_streams import size_of
from safeloader._compat.serialization import LEGACY_MAGIC, modern_name

_OPCODES = {opcode.code.encode("latin1"): opcode for opcode in pickletools.opcodes}
_PUTS = ("PUT", "BINPUT", "LONG_BINPUT")
_GETS = ("GET", "BINGET", "LONG_BINGET")
_PYTHON_2_STRINGS = ("STRING", "BINSTRING", "SHORT_BINSTRING")
_DOTTED_NAME = re.compile(r"[\w.<>-]+")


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


@dataclass
class Outline:
    """What `outline` found in one pickle, up to its end or its first flaw."""

    names: list[tuple[str, str]] = field(default_factory=list)  # the module and name of each global
    has_python_2_bytes: bool = False  # whether it has a `str` of Python 2 that is not ASCII
    flaw: Exception | None = None  # why the opcodes could not be read to their end


def outline(stream: BinaryIO) -> Outline:
    """Read through the pickle at the stream's position, without building or importing anything."""
    result = Outline()
    memo: dict[int, str | None] = {}
    # From protocol 4, a global's module and name are the top two items of the stack. So those two
    # are followed, and are None where they are not strings.
    below: str | None = None
    top: str | None = None
    try:
        for opcode, argument in _operations(stream):
            if opcode.name == "MEMOIZE" or opcode.name in _PUTS:
                memo[len(memo) if argument is None else argument] = top
            elif opcode.name in _GETS:
                below, top = top, memo.get(argument)
            elif opcode.name != "FRAME":
                if opcode.name in ("GLOBAL", "INST"):
                    result.names.append(modern_name(*argument))
                elif opcode.name == "STACK_GLOBAL" and below and top:
                    result.names.append(modern_name(below, top))
                elif opcode.name in _PYTHON_2_STRINGS and not argument.isascii():
                    result.has_python_2_bytes = True
                below, top = top, argument if isinstance(argument, str) else None
    except (ValueError, EOFError) as error:
        result.flaw = error
    return result


def starts_old_pickle(stream: BinaryIO) -> bool:
    """Whether a pickle of protocol 0 or 1 starts at the stream's position.

    These protocols have no signature, and ordinary text can look like a few of their opcodes. So
    the opcodes must be well formed up to something that text is unlikely to hold: the first entry
    of the memo, torch's magic number, or a STOP that ends the file.
    """
    try:
        for number, (opcode, argument) in enumerate(_operations(stream)):
            if opcode.proto > 1 or (number == 0 and opcode.stack_before):
                return False
            if opcode.name in _PUTS:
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
            yield opcode, (_read_name(source), _read_name(source))
        elif opcode.name == "STRING":
            text = pickletools.read_stringnl(source, decode=False)
            yield opcode, codecs.decode(text, "unicode_escape")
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
