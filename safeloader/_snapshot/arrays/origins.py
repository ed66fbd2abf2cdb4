"""Tells, from an address, whether the memory there is shared or maps a file.

Such memory is not copied for workers: they map it again.
"""

from __future__ import annotations

import bisect
import contextlib
import ctypes
import functools
import gc
import itertools
import mmap
import os
import re
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.shared_memory import SharedMemory
from typing import Any, NamedTuple

import numpy as np
import torch

from safeloader._snapshot.handles.files import KnownFile, list_open_files
from safeloader._snapshot.handles.spawning import CTYPES, is_shared_ctypes
from safeloader._transport.backends import PREFIX, descriptor_path
from safeloader._transport.memory import MemoryMap, SharedFile

# Matches the shared and the read-only mappings in /proc/self/maps. A private, writable mapping may
# hold the trainer's edits, so it is copied.
_MAY_BE_SHARED = re.compile(r"(?m)^(\w+-\w+) (...s|r--p) (\w+) \S+ (\d+) *(.*)$")
_COMPARED_PARTS, _COMPARED_BYTES = 8, 4096
_FROZEN_BY_PYTHON = 2000  # 3.12 starts with a few hundred frozen objects


@dataclass(frozen=True)
class MappedFile(KnownFile):
    """A file that the trainer maps into memory. It unpickles as a mapping of the whole file."""

    writable: bool

    def __reduce__(self) -> tuple[Any, ...]:
        if self.path.startswith("/proc/") and os.path.islink(self.path):  # it has been deleted
            file = SharedFile.borrow(int(os.path.basename(self.path)))
            return _map_sent, (file, self.writable)
        return _map_again, (KnownFile(self.path, self.inode), self.writable)


# The answers of `Origins.find`, by the holder's id and the address. Each is kept with a weak
# reference to the holder, which removes the entry when the holder is freed.
_known: dict[tuple[int, int], tuple[object, tuple[MappedFile, int] | None]] = {}


def _map_again(path: str, writable: bool) -> mmap.mmap:
    access = mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ
    with open(path, "r+b" if writable else "rb") as file:
        return mmap.mmap(file.fileno(), 0, access=access)


def _map_sent(file: SharedFile, writable: bool) -> Any:
    if writable:
        return MemoryMap(file).buffer
    return mmap.mmap(file.handle, 0, access=mmap.ACCESS_READ)


def _mapped_file(path: str, writable: bool) -> MappedFile | None:
    return MappedFile(path, os.stat(path).st_ino, writable) if os.path.isfile(path) else None


class _Range(NamedTuple):
    """A range of addresses that is shared or maps a file, with a function that finds its source."""

    start: int
    end: int
    offset: int  # of `start` in the source
    source: Callable[[], object]  # gives None if no other process can reach the memory
    is_writable: bool = True


class Origins:
    """A snapshot of this process's shared mappings, taken when it is first needed."""

    def __init__(self, from_proc: bool) -> None:
        self._list_ranges = Origins._from_proc if from_proc else Origins._from_objects
        self._file = functools.cache(_mapped_file)  # so that a worker maps each file once
        self._is_there = functools.cache(MappedFile.is_there)

    @functools.cached_property
    def _ranges(self) -> list[_Range]:
        return sorted(self._list_ranges(self), key=lambda found: found.start)

    def find(self, holder: object, start: int) -> tuple[object, int] | None:
        """Find where the memory at address `start`, which belongs to `holder`, comes from.

        Return None if the memory is private. Otherwise return its source, such as a `MappedFile`,
        and the offset in that source. The source is None if no other process can open it.

        The answer for private memory or a file is kept while `holder` lives, so later epochs need
        not list the mappings again.
        """
        key = id(holder), start
        if key in _known and ((known := _known[key][1]) is None or self._is_there(known[0])):
            return known
        origin: Any = None
        at = bisect.bisect_right(self._ranges, start, key=lambda found: found.start) - 1
        if at >= 0 and start < (found := self._ranges[at]).end:
            source = found.source()
            # Nothing is lost by copying a read-only mapping of a file that has been deleted.
            if source is not None or found.is_writable:
                origin = source, found.offset + start - found.start
        if origin is None or isinstance(origin[0], MappedFile):
            forget = functools.partial(_known.pop, key)
            _known[key] = weakref.ref(holder, forget), origin
        return origin  # type: ignore[no-any-return]

    def _file_of(self, array: np.memmap[Any, Any]) -> MappedFile | None:
        path = os.fspath(array.filename or "")
        return self._file(path, array.mode != "r") if _seems_to_map(array, path) else None

    def _from_proc(self) -> Iterator[_Range]:
        """Yield the ranges that Linux lists as shared, or as read-only mappings of files."""
        with open("/proc/self/maps", "rb") as maps:
            lines = _MAY_BE_SHARED.findall(os.fsdecode(maps.read()))
        for span, access, offset, inode, path in lines:
            # Treat safeloader's own memory, such as a batch's, as private, so that it is copied.
            # The same goes for a private mapping that has no file.
            if path.startswith(f"/memfd:{PREFIX}") or (access[3], inode) == ("p", "0"):
                continue
            start, end = (int(bound, 16) for bound in span.split("-"))
            source = functools.partial(self._listed_file, path, int(inode), access[1] == "w")
            yield _Range(start, end, int(offset, 16), source, access[1] == "w")

    def _listed_file(self, path: str, inode: int, writable: bool) -> MappedFile | None:
        """The file that /proc lists. A deleted one is reached through a descriptor for it."""
        if path.endswith(" (deleted)"):
            descriptor = self._descriptors.get((path, inode))
            path = "" if descriptor is None else descriptor_path(descriptor)
        return self._file(path, writable)

    @functools.cached_property
    def _descriptors(self) -> dict[tuple[str, int], int]:
        return {(file.path, file.status.st_ino): file.descriptor for file in list_open_files()}

    def _from_objects(self) -> Iterator[_Range]:
        """The ranges of all objects that own shared memory, for a system with no /proc."""
        obj: Any
        for obj in _possible_owners():
            cls = type(obj)
            if issubclass(cls, np.memmap) and type(obj.base) is mmap.mmap and obj.mode != "c":
                source = functools.partial(self._file_of, obj)
                start = obj.ctypes.data
                yield _Range(start, start + obj.nbytes, obj.offset, source, obj.mode != "r")
            elif issubclass(cls, SharedMemory) and obj.buf is not None:
                yield _range(np.frombuffer(obj.buf, np.uint8).ctypes.data, obj.size, obj)
            elif is_shared_ctypes(obj):
                yield _range(ctypes.addressof(obj), ctypes.sizeof(obj), obj)
            elif cls in (torch.Tensor, torch.nn.Parameter) and obj.is_cpu:
                with contextlib.suppress(RuntimeError):  # not every tensor has a storage
                    if (storage := obj.untyped_storage()).is_shared():
                        yield _range(storage.data_ptr(), storage.nbytes(), storage)


def _seems_to_map(array: Any, path: str) -> bool:
    """Whether the path can be opened, and has the size and some of the bytes that the array maps.

    Without /proc there is no other way to tell that a file has been replaced since it was mapped.
    """
    mapping = array.base
    start = array.offset - array.offset % mmap.ALLOCATIONGRANULARITY
    try:
        with open(path, "rb" if array.mode == "r" else "r+b", buffering=0) as file:
            for at in range(0, len(mapping), max(_COMPARED_BYTES, len(mapping) // _COMPARED_PARTS)):
                file.seek(start + at)
                part = mapping[at : at + _COMPARED_BYTES]
                # Bytes that another process is writing prove nothing.
                if file.read(len(part)) != part and part == mapping[at : at + _COMPARED_BYTES]:
                    return False
            return bool(os.fstat(file.fileno()).st_size == mapping.size())
    except OSError:  # such as a NamedTemporaryFile on Windows
        return False


def _possible_owners() -> Iterator[Any]:
    """Find every live object that may own shared memory, such as a memmap or a tensor."""
    classes: list[Any] = [np.memmap, SharedMemory, *CTYPES]
    for cls in classes:  # the list grows, so this reaches every subclass
        classes += type.__subclasses__(cls)
    wanted = {*map(id, classes), id(torch.Tensor), id(torch.nn.Parameter)}
    objects = _all_objects()  # perhaps a million, so no Python code runs for each
    return itertools.compress(objects, map(wanted.__contains__, map(id, map(type, objects))))


def _all_objects() -> list[object]:
    """List the objects that the garbage collector tracks, even those hidden by `gc.freeze()`."""
    if gc.get_freeze_count() < _FROZEN_BY_PYTHON:
        return gc.get_objects()
    gc.collect()  # or today's garbage would be frozen too
    gc.unfreeze()
    try:
        return gc.get_objects()
    finally:
        gc.freeze()


def _range(start: int, size: int, source: object) -> _Range:
    return _Range(start, start + size, 0, lambda: source)
