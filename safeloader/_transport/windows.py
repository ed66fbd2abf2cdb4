"""Shared memory on Windows: a named section, backed by the paging file.

Its name lasts while any process has a handle, and its pages while any has a handle or a view.
The mmap module is of no use here: asked for a section that has gone, it makes an empty one.
`posix` has the same functions, but for `memory_status`.
"""

from __future__ import annotations

import ctypes
import functools
import os
import sys
import tempfile
import weakref
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

from safeloader._transport.backends import PREFIX, bytes_at

assert sys.platform == "win32" or not TYPE_CHECKING

_INVALID_HANDLE_VALUE, _PAGE_READWRITE, _FILE_MAP_COPY, _FILE_MAP_WRITE = -1, 4, 1, 2
_FILE_MAP_READ = 4
_GRANULARITY = 1 << 16  # of the offset of a view


@functools.cache
def _kernel() -> ctypes.WinDLL:
    kernel = ctypes.WinDLL("kernel32", use_last_error=True)
    pointer, number, text = ctypes.c_void_p, ctypes.c_uint32, ctypes.c_wchar_p
    kernel.CreateFileMappingW.argtypes = pointer, pointer, number, number, number, text
    kernel.OpenFileMappingW.argtypes = number, ctypes.c_int, text
    kernel.MapViewOfFile.argtypes = pointer, number, number, number, ctypes.c_size_t
    for function in (kernel.CreateFileMappingW, kernel.OpenFileMappingW, kernel.MapViewOfFile):
        function.restype = pointer
    kernel.UnmapViewOfFile.argtypes = kernel.CloseHandle.argtypes = (pointer,)
    return kernel


def _checked(result: int | None) -> int:
    if not result:
        raise ctypes.WinError(ctypes.get_last_error())
    return result


def new_file() -> int:
    """The descriptor of a new, empty file, which Windows deletes with its last handle.

    Pass it on by handle. Once one handle of such a file has closed, its name cannot be opened.
    """
    with tempfile.TemporaryFile(buffering=0, prefix=PREFIX) as file:
        return os.dup(file.fileno())


def create(size: int) -> tuple[int, Hashable]:
    """New memory, charged in full at once: its handle, and its name as the key."""
    name = f"Local\\{PREFIX}{os.urandom(16).hex()}"
    arguments = _INVALID_HANDLE_VALUE, None, _PAGE_READWRITE, *divmod(size, 1 << 32), name
    return _checked(_kernel().CreateFileMappingW(*arguments)), name


def name_of(handle: int, key: Hashable) -> str | None:
    return str(key)


def open_named(name: str, key: Hashable) -> int:
    return _checked(_kernel().OpenFileMappingW(_FILE_MAP_READ | _FILE_MAP_WRITE, False, name))


def close(handle: int) -> None:
    _kernel().CloseHandle(handle)


def write(handle: int, offset: int, data: memoryview) -> None:
    if data:
        before = offset % _GRANULARITY
        address = _map(handle, _FILE_MAP_WRITE, offset - before, before + data.nbytes)
        try:
            bytes_at(address + before, data.nbytes)[:] = data.cast("B")
        finally:
            _kernel().UnmapViewOfFile(address)


def reserve(handle: int, offset: int, size: int) -> None:
    """Do nothing: every page was claimed with the section."""


def view(handle: int, size: int, private: bool) -> Any:
    """Map the section as a buffer. A private view is charged in full to this process as well."""
    address = _map(handle, _FILE_MAP_COPY if private else _FILE_MAP_WRITE, 0, size)
    buffer = (ctypes.c_char * size).from_address(address)
    weakref.finalize(buffer, _kernel().UnmapViewOfFile, address).atexit = False
    return buffer


def seal(handle: int) -> None:
    """Do nothing: no page of a section is ever discarded."""


def memory_status() -> tuple[int, int]:
    """The bytes of memory that are installed, and those that are free and can be committed."""
    # MEMORYSTATUSEX. Its first word holds its own size, and its last three are of no interest.
    status = (ctypes.c_uint64 * 8)(64)
    _checked(_kernel().GlobalMemoryStatusEx(status))
    _, installed, free, _, uncommitted = status[:5]
    return installed, min(free, uncommitted)


def _map(handle: int, access: int, offset: int, size: int) -> int:
    return _checked(_kernel().MapViewOfFile(handle, access, *divmod(offset, 1 << 32), size))
