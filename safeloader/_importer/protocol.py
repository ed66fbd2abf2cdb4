"""What the trainer and the importer tell each other. It is quick to import."""

from __future__ import annotations

import contextlib
import json
import os
import sys
from collections.abc import Iterable
from typing import NamedTuple

FIRST = "torch"  # the library that every importer begins with, and cannot do without
_NOTE_BYTES = 8192


class Step(NamedTuple):
    """Libraries for the importer to import, and the trainer's settings at that moment."""

    libraries: list[str]
    users: frozenset[str]  # the top-level modules that the trainer knows to be the user's
    environment: dict[str, str]
    path: list[str]
    argv: list[str]
    directory: str


def current_step(libraries: Iterable[str], users: Iterable[str] = ()) -> Step:
    """A step that imports these libraries under the settings that this process has now."""
    directory = os.sep
    with contextlib.suppress(OSError):  # it was deleted
        directory = os.getcwd()
    path = [os.fspath(entry) for entry in sys.path]
    return Step([*libraries], frozenset(users), dict(os.environ), path, [*sys.argv], directory)


class Note(NamedTuple):
    """What the importer is doing, or was doing when it stopped."""

    library: str = ""  # the library that it is importing, or "" between imports
    module: str = ""  # the module that it has reached within that library, which shows progress
    fault: str = ""  # how the library has broken the importer's rule

    def write(self, descriptor: int) -> None:
        if sys.platform == "linux":
            text = json.dumps([field[:200] for field in self])
            os.pwrite(descriptor, text.encode().ljust(_NOTE_BYTES), 0)

    @classmethod
    def read(cls, descriptor: int) -> Note:
        if sys.platform == "linux":
            with contextlib.suppress(ValueError, TypeError):  # it is empty, or half written
                return cls(*json.loads(os.pread(descriptor, _NOTE_BYTES, 0)))
        return cls()
