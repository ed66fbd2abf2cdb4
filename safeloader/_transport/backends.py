"""Chooses the mechanisms for each system, and has the helpers that all systems share.

               shared memory                  channel       how memory reaches another process
    Linux      a memfd                        Unix socket   as a descriptor, or else through /proc
    macOS      a deleted temporary file       Unix socket   as a descriptor
    Windows    a section of the paging file   TCP           by its name

No shared memory has a name in any folder. So nothing can delete it while it is in use, and nothing
is left behind when a process is killed.

`posix.py` and `windows.py` have the same functions, and `memory.py` calls those of this platform.
In them, a *handle* is this process's hold on a piece of memory: a descriptor, or a Windows handle.
A *key* identifies the memory, and is the same in every process. A call that fails raises OSError.

For tests, Linux can be told to use the mechanisms of the other systems: `SAFELOADER_MEMORY=files`
chooses those of macOS, and `SAFELOADER_CHANNEL=tcp` those of Windows. Linux also falls back on
temporary files by itself where it cannot make a memfd.

A worker imports this module before torch, so it must import neither torch nor NumPy.
"""

from __future__ import annotations

import ctypes
import errno
import functools
import os
import sys
import tempfile
import weakref
from collections.abc import Callable, Hashable
from typing import Any

PREFIX = "safeloader-"  # starts the name of each memfd, temporary file and section
# The errors which mean that memory or disk space has run out.
EXHAUSTED = frozenset({errno.ENOMEM, errno.ENOSPC, errno.EFBIG, errno.EDQUOT})

_PR_GET_DUMPABLE = 3
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
# ctypes makes a new type for each length of array. `bytes_at` slices this huge one instead.
_AnySize: Any = ctypes.c_char * (1 << 46)


# ---- Which mechanisms are in use ----


def uses_memfd() -> bool:
    """Return whether new shared memory is a memfd, which is a file that exists only in memory."""
    chosen = sys.platform == "linux" and os.environ.get("SAFELOADER_MEMORY") != "files"
    return chosen and _has_memfd()


def uses_tcp() -> bool:
    """Return whether new channels are TCP connections, which cannot carry descriptors."""
    chosen = sys.platform == "linux" and os.environ.get("SAFELOADER_CHANNEL") == "tcp"
    return chosen or os.name == "nt"


def uses_proc() -> bool:
    """Return whether other processes can be relied on to open this one's files through /proc.

    They cannot once this process has changed its user, because Linux then closes its folder in
    /proc to others.
    """
    is_there = uses_memfd() and os.path.isdir("/proc/self/fd")
    return is_there and libc().prctl(_PR_GET_DUMPABLE, 0, 0, 0, 0) == 1


def in_use() -> tuple[bool, ...]:
    """Return a value that changes whenever any of the three choices above does.

    A worker keeps the choices that it started with. The pool compares this value to tell whether
    an idle worker still agrees with the trainer.
    """
    return uses_memfd(), uses_tcp(), uses_proc()


@functools.cache
def _has_memfd() -> bool:
    """Find out whether memfds work here, by making one.

    An old C library lacks the call, and a sandbox may forbid it.
    """
    if not hasattr(libc(), "memfd_create"):
        return False
    try:
        os.close(new_memfd())
    except OSError as error:
        # The answer is cached for good, so a passing shortage must not count as "no".
        return error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM)
    return True


# ---- Addresses, descriptors and the C library ----


@functools.cache
def libc() -> ctypes.CDLL:
    """Return the C library, with signatures declared for the functions that take pointers."""
    library = ctypes.CDLL("msvcrt" if sys.platform == "win32" else None, use_errno=True)
    pointer, size, integer = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    library.memcmp.argtypes = pointer, pointer, size
    if sys.platform != "win32":
        library.mmap.argtypes = pointer, size, integer, integer, integer, ctypes.c_long
        library.mmap.restype = pointer
        library.munmap.argtypes = pointer, size
        library.madvise.argtypes = pointer, size, integer
    return library


def bytes_at(address: int, size: int) -> Any:
    """Return a writable view of the bytes at an address. The caller must keep that memory alive."""
    return memoryview(_AnySize.from_address(address)).cast("B")[:size]


def descriptor_path(descriptor: int) -> str:
    """Return the path in /proc by which another process can open one of this process's files."""
    return f"/proc/{os.readlink('/proc/self')}/fd/{descriptor}"


def file_key(status: os.stat_result) -> Hashable:
    """Return a value that identifies a file, and is the same in every process that has it open."""
    return status.st_dev, status.st_ino


def new_file() -> int:
    """Make an empty file that is deleted when it is last closed, and return its descriptor.

    Pass the file on by its descriptor, never by name. On Windows, its name can no longer be opened
    once any of its handles has been closed.
    """
    if uses_memfd():
        return new_memfd()
    with tempfile.TemporaryFile(buffering=0, prefix=PREFIX) as file:
        return os.dup(file.fileno())


def new_memfd(label: str = "memory") -> int:
    """Make an empty memfd that can be sealed, and return its descriptor. /proc shows `label`."""
    # conda's Python is built for an old C library, and so lacks `os.memfd_create`.
    flags = _MFD_CLOEXEC | _MFD_ALLOW_SEALING
    descriptor: int = libc().memfd_create(f"{PREFIX}{label}".encode(), flags)
    if descriptor < 0:
        raise last_error()
    return descriptor


def last_error() -> OSError:
    """Return the error of this thread's last failed call into `libc()`."""
    return OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def mapped_buffer(address: int, size: int, unmap: Callable[..., object], *arguments: int) -> Any:
    """Return a buffer over a new mapping. Freeing the buffer calls `unmap(*arguments)`."""
    buffer = (ctypes.c_char * size).from_address(address)
    # It is not unmapped at exit, when other threads and exit handlers may still be reading it.
    weakref.finalize(buffer, unmap, *arguments).atexit = False
    return buffer
