"""The user's source files as the trainer first saw them, and whether they have changed since."""

from __future__ import annotations

import functools
import os
import warnings
from types import CodeType

from safeloader._shipping.bytecode import nested_code

_seen: dict[tuple[str, int], Source] = {}


class Source:
    """One file. `code` is None if it cannot be read or compiled."""

    def __init__(self, path: str, spec: object) -> None:
        self.path = path
        self._spec = spec  # keeps the id that identifies this import of the file
        self._stamp = _stamp(path)
        self.text = _read(path)
        self.code = compile_quietly(self.text, path) if self.text is not None else None
        self._differs = False

    @functools.cached_property
    def _all_code(self) -> set[CodeType]:
        return set(nested_code(self.code)) if self.code else set()

    def compare(self, running: CodeType) -> None:
        """Notice an edit made before the first look: the running code is not in the file."""
        if running.co_filename == self.path and self.text is not None:
            self._differs |= running not in self._all_code

    def changed(self) -> bool:
        if (stamp := _stamp(self.path)) != self._stamp:
            self._stamp = stamp
            self._differs |= _read(self.path) != self.text
        return self._differs


def source_of(path: str, spec: object) -> Source:
    """A module has a new spec after `importlib.reload`, and then its file is read again."""
    key = path, id(spec)
    if key not in _seen:
        _seen[key] = Source(path, spec)
    return _seen[key]


@functools.lru_cache(maxsize=4096)
def compile_quietly(text: str | bytes, filename: str) -> CodeType | None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return compile(text, filename, "exec", dont_inherit=True)
        except (SyntaxError, ValueError):
            return None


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
