"""The user's source files as the trainer first saw them, and whether they have changed since."""

from __future__ import annotations

import ast
import contextlib
import functools
import os
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from types import CodeType

from safeloader._inspection.graph import nested_code, per_code
from safeloader._interrupts import without_warnings

_seen: dict[tuple[str, int], Source] = {}


class Source:
    """One source file, with the text that it had when the trainer first read it.

    `code` is its compiled code, or None if it cannot be read or compiled. `holds(code)` tells
    whether a code object equals that code or any code nested in it.
    """

    def __init__(self, path: str, spec: object) -> None:
        self.path = path
        self._spec = spec  # keeps the id that identifies this import of the file
        self._stamp = self._first_stamp = _stamp(path)
        self.text = _read(path)
        self._differs = False
        self.holds: Callable[[CodeType], bool] = per_code(lambda code: code in self._all_code)

    @functools.cached_property
    def code(self) -> CodeType | None:
        loader = getattr(self._spec, "loader", None)
        if type(loader) is SourceFileLoader and _stamp(self.path) == self._first_stamp:
            with contextlib.suppress(Exception):  # its cached bytecode is much quicker to read
                return loader.get_code(loader.name)
        return None if self.text is None else compile_quietly(self.text, self.path)

    @functools.cached_property
    def _all_code(self) -> set[CodeType]:
        return set(nested_code(self.code)) if self.code else set()

    def compare(self, running: CodeType) -> None:
        """Mark the file as changed if this running code came from it but is not in its text.

        This finds an edit that was made after the import, but before the file was first read here.
        """
        if running.co_filename == self.path and self.text is not None and not self.holds(running):
            # A type checker's decorator may have compiled the function again, with checks added.
            # So it is no edit if the running code has all the words of the file's, and more.
            namesakes = (code for code in self._all_code if code.co_name == running.co_name)
            self._differs |= not any(_words(code) < _words(running) for code in namesakes)

    def changed(self) -> bool:
        """Whether the file has been seen to differ from what the trainer loaded."""
        if (stamp := _stamp(self.path)) != self._stamp:
            self._stamp = stamp
            self._differs |= _read(self.path) != self.text
        return self._differs


def source_of(path: str, spec: object) -> Source:
    """Return the `Source` for a module's file and spec, which is read only once.

    It is read again after `importlib.reload`, which makes a new spec.
    """
    key = path, id(spec)
    if key not in _seen:
        _seen[key] = Source(path, spec)
    return _seen[key]


def _words(code: CodeType) -> set[object]:
    """The names, numbers and strings that code uses."""
    constants = {x for x in code.co_consts if type(x) in (int, float, str)}
    return {*code.co_names, *constants}


@functools.lru_cache(maxsize=4096)
def compile_quietly(text: str | bytes, filename: str) -> CodeType | None:
    """Compile a module or a notebook's cell with no warnings. Return None if it is invalid."""
    flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    try:
        code: CodeType = without_warnings(compile, text, filename, "exec", flags, True)
    except (SyntaxError, ValueError):
        return None
    return code


def _stamp(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size


def _read(path: str) -> bytes | None:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return None
