"""Reads a pickle's opcodes without building anything."""

from __future__ import annotations

import codecs
import pickletools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, BinaryIO

from safeloader._files.streams import size_of
from safeloader._torch.serialization import LEGACY_MAGIC
from safeloader._torch.unpickler import modern_name

_OPCODES = {opcode.code.encode("latin1"): opcode for opcode in pickletools.opcodes}
_PUTS = ("PUT", "BINPUT", "LONG_BINPUT")
_GETS = ("GET", "BINGET", "LONG_BINGET")
_PYTHON_2_STRINGS = ("STRING", "BINSTRING", "SHORT_BINSTRING")
_DOTTED_NAME = re.compile(r"[\w.<>-]+")


class BoundedReader:
    """Fails a read past the end before memory is set aside for a length that is nonsense."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self._size = size_of(stream)

    def read(self, count: int) -> bytes:
        if count > 256:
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
        if count > self._size:
            raise EOFError("the pickle ends early")


@dataclass
class Outline:
    """What one pickle holds, up to its end or its first flaw."""

    names: list[tuple[str, str]] = field(default_factory=list)  # the module and name of each global
    has_python_2_bytes: bool = False  # a `str` of Python 2 that is not ASCII
    flaw: Exception | None = None


def outline(stream: BinaryIO) -> Outline:
    """Survey the pickle at the stream's position."""
    result = Outline()
    memo: dict[int, str | None] = {}
    below: str | None = None  # the top two items of the stack, where they are strings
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
    """Whether the stream starts a pickle of protocol 0 or 1, which have no signature.

    It does if it is well formed as far as the first entry of the memo, or torch's magic number,
    or else to its very end.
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
    """Each opcode with its argument. `pickletools.genops` fails on lines that are not ASCII."""
    source: Any = BoundedReader(stream)
    while True:
        code = source.read(1)
        if (opcode := _OPCODES.get(code)) is None:
            raise ValueError(f"{code!r} is not an opcode of pickle")
        if opcode.name in ("GLOBAL", "INST"):
            yield opcode, (_name(source), _name(source))
        elif opcode.name == "STRING":
            text = pickletools.read_stringnl(source, decode=False)
            yield opcode, codecs.decode(text, "unicode_escape")
        else:
            yield opcode, opcode.arg.reader(source) if opcode.arg else None
        if opcode.name == "STOP":
            return


def _name(source: BoundedReader) -> str:
    name = source.readline()[:-1].decode()
    if not _DOTTED_NAME.fullmatch(name):
        raise ValueError(f"{name[:40]!r} is not the name of a module or a class")
    return name
