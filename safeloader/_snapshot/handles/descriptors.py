"""Gives workers the files that a dataset knows only by their descriptors, as from `os.open`.

A descriptor is a plain number, so pickling cannot tell it from a label, and in a spawned worker the
same number stands for another file or for none. So no number is looked at. Instead, if worker code
calls a function that works on a descriptor, such as `os.pread`, workers inherit every file that the
trainer has open, under the same numbers, just as forked workers do.

A running process cannot be given a number that it already uses, so this takes new workers whenever
the trainer has opened another file. That is why it is not done for every dataset.

Workers also inherit each log that a top level opens with mode "w". A worker's import opens that log
again, and the trainer would write over the worker's lines unless the two shared one position.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import gc
import io
import itertools
import os
import pickle
import stat
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from multiprocessing import reduction
from types import CodeType
from typing import Any

from safeloader._inspection.parts import DEFINITIONS
from safeloader._machine.resources import open_descriptors

_LAYERS, _FIELDS = 4, 32  # how deep a wrapped file is looked for, and in how large an object
_SURE_NAMES = frozenset({"pread", "preadv", "pwrite", "readv", "lseek", "fdopen"})
# These names have other uses, and so count only straight after their module's name.
_QUALIFIED = {("mmap", "mmap"), *(("os", name) for name in ("read", "write", "dup", "fstat"))}


@dataclass
class Inherited:
    """Unpickles as a descriptor that the process was started with.

    A worker that the importer forks gets its descriptors under other numbers, so it cannot serve if
    `keeps_number` is set.
    """

    descriptor: int
    keeps_number: bool

    def __reduce__(self) -> tuple[Any, ...]:
        duplicate = getattr(reduction, "DupFd")(self.descriptor)  # noqa: B009
        return _detach, (duplicate, self.descriptor if self.keeps_number else None)


@functools.cache
def inherited(descriptor: int, _device: int, _inode: int, keeps_number: bool = False) -> Inherited:
    """Return one `Inherited` for each open file, whose device and inode are in the cache's key.

    Objects that are given at a worker's start are told apart by id. With a new object in each
    epoch, the worker could not be used again.
    """
    return Inherited(descriptor, keeps_number)


def _detach(duplicate: Any, wanted: int | None) -> int:
    descriptor = int(duplicate.detach())
    if wanted not in (None, descriptor):
        raise pickle.PicklingError(
            "The dataset's code uses file descriptors by number, and with share_imports a worker "
            "gets them under other numbers. Fix: turn share_imports off, or keep file objects."
        )
    return descriptor


def files_to_inherit(worker_code: Iterable[CodeType]) -> list[Inherited]:
    """List what workers must be given as they start, if this code may use a descriptor."""
    if sys.platform == "win32" or not any(map(_uses_descriptors, worker_code)):
        return []
    return [
        inherited(number, status.st_dev, status.st_ino, keeps_number=True)
        for number, status in open_descriptors().items()
        # A file with no name is left out, since shared memory is such a file, and comes and goes.
        if number > 2 and stat.S_ISREG(status.st_mode) and status.st_nlink
    ]


def with_wrapped(obj: object) -> list[object]:
    """List an object and what it wraps: a `csv.DictWriter` has a writer, which has a file."""
    found = {id(obj): obj}
    for _ in range(_LAYERS):
        wrappers = [x for x in found.values() if not issubclass(type(x), (io.IOBase, *DEFINITIONS))]
        for parts in map(gc.get_referents, wrappers):
            found |= {id(x): x for x in parts} if len(parts) <= _FIELDS else {}
    return [*found.values()]


def logs_among(objects: Iterable[Any]) -> list[Inherited]:
    """List the descriptors of those objects that are files, opened with the mode "w" or "x"."""
    found = []
    for obj in objects if sys.platform != "win32" else ():
        with contextlib.suppress(OSError, ValueError, AttributeError):  # closed, or in memory
            if issubclass(type(obj), io.IOBase) and {"w", "x"} & {*str(obj.mode)}:
                status = os.fstat(number := obj.fileno())
                if number > 2 and stat.S_ISREG(status.st_mode):
                    found.append(inherited(number, status.st_dev, status.st_ino))
    return found


def share_position(trainers: int) -> None:
    """In a worker: give its own descriptors that append to this log the trainer's position."""
    if sys.platform != "win32":
        import fcntl

        for number, status in open_descriptors().items():
            is_log = number > 2 and os.path.samestat(status, os.fstat(trainers))
            if is_log and number != trainers and fcntl.fcntl(number, fcntl.F_GETFL) & os.O_APPEND:
                os.dup2(trainers, number, inheritable=False)


def needs_spawning(at_start: Iterable[object]) -> bool:
    """Tell whether workers that get these objects cannot be forked by the importer."""
    return any(type(each) is Inherited and each.keeps_number for each in at_start)


@functools.lru_cache(4096)
def _uses_descriptors(code: CodeType) -> bool:
    """Tell whether this code, or a function inside it, names a call that takes a descriptor."""
    names = set(code.co_names)
    if names & _SURE_NAMES or any(type(x) is tuple and "closefd" in x for x in code.co_consts):
        return True
    # `mmap.mmap(file.fileno(), 0)` is common, and takes its number from a file object.
    if "fileno" not in names and any(map(names.issuperset, _QUALIFIED)):
        used = [each.argval for each in dis.get_instructions(code) if each.opcode in dis.hasname]
        if not _QUALIFIED.isdisjoint(itertools.pairwise(used)):
            return True
    return any(_uses_descriptors(each) for each in code.co_consts if type(each) is CodeType)
