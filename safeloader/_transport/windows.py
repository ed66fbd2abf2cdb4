"""The system calls behind shared memory on Windows. `posix.py` says what each function does.

The memory is a named section that the paging file backs, and the name is its key. The name lasts
while any process has a handle, and the pages while any process has a handle or a view. Windows
charges a section against its commit limit in full when the section is made, and again for each
private view.

The mmap module is of no use here: asked for a section that has gone, it makes an empty one.
"""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Hashable
from typing import Any

from safeloader._transport.backends import PREFIX, bytes_at, mapped_buffer

assert sys.platform == "win32"  # so a type checker for another system skips the rest

_INVALID_HANDLE_VALUE, _PAGE_READWRITE = -1, 4
_FILE_MAP_COPY, _FILE_MAP_WRITE, _FILE_MAP_READ = 1, 2, 4
_GRANULARITY = 1 << 16  # a view must start at a multiple of this
_WAIT_TIMEOUT, _WAIT_FAILED = 0x102, -1

_kernel = ctypes.WinDLL("kernel32", use_last_error=True)
_pointer, _number, _text = ctypes.c_void_p, ctypes.c_uint32, ctypes.c_wchar_p
_kernel.CreateFileMappingW.argtypes = _pointer, _pointer, _number, _number, _number, _text
_kernel.OpenFileMappingW.argtypes = _number, ctypes.c_int, _text
_kernel.MapViewOfFile.argtypes = _pointer, _number, _number, _number, ctypes.c_size_t
_kernel.CreateMutexW.argtypes = _pointer, ctypes.c_int, _text
_kernel.WaitForSingleObject.argtypes = _pointer, _number
for _name in ("UnmapViewOfFile", "CloseHandle", "ReleaseMutex"):
    getattr(_kernel, _name).argtypes = (_pointer,)
for _name in ("CreateFileMappingW", "OpenFileMappingW", "MapViewOfFile", "CreateMutexW"):
    getattr(_kernel, _name).restype = _pointer

_mutex: int | None = None  # the one that this process holds, or is waiting for

close = _kernel.CloseHandle


def create(size: int) -> tuple[int, Hashable]:
    name = f"Local\\{PREFIX}{os.urandom(16).hex()}"
    high, low = divmod(size, 1 << 32)
    made = _kernel.CreateFileMappingW(_INVALID_HANDLE_VALUE, None, _PAGE_READWRITE, high, low, name)
    return _checked(made), name


def name_of(handle: int, key: Hashable) -> str | None:
    return str(key)


def open_named(name: str, key: Hashable) -> int:
    return _checked(_kernel.OpenFileMappingW(_FILE_MAP_READ | _FILE_MAP_WRITE, False, name))


def write(handle: int, offset: int, data: memoryview) -> None:
    if data:
        before = offset % _GRANULARITY
        address = _map(handle, _FILE_MAP_WRITE, offset - before, before + data.nbytes)
        try:
            bytes_at(address + before, data.nbytes)[:] = data.cast("B")
        finally:
            _kernel.UnmapViewOfFile(address)


def reserve(handle: int, offset: int, size: int) -> None:
    """Do nothing, because every page was claimed when the section was made."""


def view(handle: int, size: int, private: bool) -> Any:
    address = _map(handle, _FILE_MAP_COPY if private else _FILE_MAP_WRITE, 0, size)
    return mapped_buffer(address, size, _kernel.UnmapViewOfFile, address)


def seal(handle: int) -> None:
    """Do nothing, because no page of a section is ever discarded."""


def lock(handle: int, key: Hashable) -> None:
    # This makes the mutex, or opens it if another process holds it or waits for it. If its holder
    # has died, the wait succeeds. The wait is in steps, so that Ctrl-C can end it.
    global _mutex
    _mutex = _checked(_kernel.CreateMutexW(None, False, f"{key}-lock"))
    while (result := _kernel.WaitForSingleObject(_mutex, 100)) == _WAIT_TIMEOUT:
        pass
    _checked(result != _WAIT_FAILED)


def unlock(handle: int, key: Hashable) -> None:
    global _mutex
    if (mutex := _mutex) is not None:
        _kernel.ReleaseMutex(mutex)
        _mutex = None
        _kernel.CloseHandle(mutex)


def _checked(result: int | None) -> int:
    """Return the result of a call into kernel32, or raise its error if the call failed."""
    if not result:
        raise ctypes.WinError(ctypes.get_last_error())
    return result


def _map(handle: int, access: int, offset: int, size: int) -> int:
    """Map a range of a section, and return its address."""
    return _checked(_kernel.MapViewOfFile(handle, access, *divmod(offset, 1 << 32), size))
