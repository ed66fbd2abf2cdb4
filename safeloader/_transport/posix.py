"""The system calls behind shared memory on Linux and macOS. `backends.py` explains the terms.

The memory is a sparse file that is in no folder. A page costs nothing until it is written or
reserved.
"""

from __future__ import annotations

import ctypes
import errno
import fcntl
import mmap
import os
import sys
from collections.abc import Hashable
from typing import Any

from safeloader._transport import backends
from safeloader._transport.backends import file_key, libc

assert sys.platform != "win32"  # so a type checker for Windows skips the rest

_MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0
_F_ADD_SEALS, _F_SEAL_FUTURE_WRITE = 1033, 0x10
_ZEROS = 1 << 20  # how many bytes `reserve` writes at a time

close = os.close


def create(size: int) -> tuple[int, Hashable]:
    """Make `size` bytes of zero-filled memory, and return its handle and its key."""
    descriptor = backends.new_file()
    try:
        os.ftruncate(descriptor, size)
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor, file_key(os.fstat(descriptor))


def name_of(handle: int, key: Hashable) -> str | None:
    """Return the name that another process can give to `open_named`, or None if there is none.

    The name is sure to work only for as long as this process keeps the handle open.
    """
    if (backends.uses_memfd() or backends.uses_tcp()) and os.path.isdir("/proc/self/fd"):
        return backends.descriptor_path(handle)
    return None


def open_named(name: str, key: Hashable) -> int:
    """Open the memory that another process has named, and return a new handle to it."""
    # The owner may have closed the descriptor and reused its number. Look before opening, since it
    # may now be a pipe or a device, and again after, in case it changed between.
    if file_key(os.stat(name)) == key:
        descriptor = os.open(name, os.O_RDWR)
        if file_key(os.fstat(descriptor)) == key:
            return descriptor
        os.close(descriptor)
    raise FileNotFoundError(errno.ENOENT, "The owner of this shared memory has closed it", name)


def write(handle: int, offset: int, data: memoryview) -> None:
    """Copy `data` into the memory at `offset`."""
    while data:
        count = os.pwrite(handle, data[: 1 << 30], offset)
        data, offset = data[count:], offset + count


def reserve(handle: int, offset: int, size: int) -> None:
    """Claim the pages of a range now. This may overwrite the range with zeros."""
    if sys.platform == "linux":
        try:
            return os.posix_fallocate(handle, offset, size)
        except OSError as error:
            if error.errno in backends.EXHAUSTED:
                raise
    # macOS and some file systems have no such call. Writing to the pages claims them too.
    zeros = memoryview(bytes(min(size, _ZEROS)))
    for start in range(0, size, _ZEROS):
        write(handle, offset + start, zeros[: size - start])


def view(handle: int, size: int, private: bool) -> Any:
    """Map the memory, and return a buffer that unmaps it when the buffer is freed."""
    # The mmap module would keep a descriptor of its own open for each mapping.
    flags = mmap.MAP_PRIVATE | _MAP_NORESERVE if private else mmap.MAP_SHARED
    address = libc().mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, handle, 0)
    if address == ctypes.c_void_p(-1).value:
        raise backends.last_error()
    return backends.mapped_buffer(address, size, libc().munmap, address, size)


def seal(handle: int) -> None:
    """Keep every process from ever discarding a page of the memory."""
    if sys.platform == "linux":  # elsewhere, no page is ever discarded
        fcntl.fcntl(handle, _F_ADD_SEALS, _F_SEAL_FUTURE_WRITE)


def lock(handle: int, key: Hashable) -> None:
    """Wait for the memory's lock, and take it. The system frees it if this process dies.

    Only one thread of a process may be between `lock` and `unlock` at a time.
    """
    # `flock` would not do: processes that were sent one descriptor would share its lock.
    fcntl.lockf(handle, fcntl.LOCK_EX)


def unlock(handle: int, key: Hashable) -> None:
    """Free the memory's lock. This does nothing if the caller does not hold it."""
    fcntl.lockf(handle, fcntl.LOCK_UN)
