"""Shared memory that one process owns and others open by path.

On Linux it is a memfd, reached through /proc: it has no /dev/shm limit, and nothing is left after
a kill. Elsewhere, or with SAFELOADER_MEMORY=files, it is a temporary file.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import functools
import glob
import mmap
import os
import sys
import tempfile
import weakref
from collections.abc import Iterator
from typing import Any

if sys.platform == "linux":
    import fcntl

PREFIX = "safeloader-"
# Windows deletes such a file with its last handle, and only lets others open it the same way.
_OPEN_FLAGS = os.O_RDWR | getattr(os, "O_BINARY", 0) | getattr(os, "O_TEMPORARY", 0)
_MAP_NORESERVE, _MFD_CLOEXEC, _MFD_ALLOW_SEALING, _PR_GET_DUMPABLE = 0x4000, 1, 2, 3
_F_ADD_SEALS, _F_SEAL_FUTURE_WRITE, _MADV_POPULATE_READ = 1033, 0x10, 22
_EXHAUSTED = {errno.ENOMEM, errno.ENOSPC, errno.EFBIG, errno.EDQUOT}


def uses_proc() -> bool:
    """Whether memory is a memfd. A process that changed its user closes its /proc to others."""
    if sys.platform != "linux":
        return False
    else:
        if os.environ.get("SAFELOADER_MEMORY") == "files" or not os.path.isdir("/proc/self/fd"):
            return False
        return hasattr(libc(), "memfd_create") and libc().prctl(_PR_GET_DUMPABLE, 0, 0, 0, 0) == 1


def descriptor_path(descriptor: int) -> str:
    """A path by which another process can open this one's descriptor."""
    return f"/proc/{os.readlink('/proc/self')}/fd/{descriptor}"


@functools.cache
def libc() -> ctypes.CDLL:
    library = ctypes.CDLL("msvcrt" if sys.platform == "win32" else None, use_errno=True)
    pointer, size, integer = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    library.memcmp.argtypes = pointer, pointer, size
    if sys.platform == "linux":
        library.mmap.argtypes = pointer, size, integer, integer, integer, ctypes.c_long
        library.mmap.restype = pointer
        library.munmap.argtypes = pointer, size
        library.madvise.argtypes = pointer, size, integer
    return library


def bytes_at(address: int, size: int) -> Any:
    """A buffer over memory that the caller keeps alive."""
    return memoryview(_AnySize.from_address(address)).cast("B")[:size]


_AnySize: Any = ctypes.c_char * (1 << 46)


def format_bytes(size: float) -> str:
    for unit in ("bytes", "KiB", "MiB"):
        if size < 1024:
            return f"{size:.0f} {unit}"
        size /= 1024
    return f"{size:.1f} GiB"


@contextlib.contextmanager
def explaining_shortage(size: int = 0, descriptors: int = 1) -> Iterator[None]:
    """Turn running out of memory or descriptors into an error that gives the amount needed."""
    try:
        yield
    except OSError as error:
        if error.errno in _EXHAUSTED and size:
            where = "memory" if uses_proc() else f"space in {tempfile.gettempdir()}"
            raise OSError(
                error.errno,
                f"safeloader needs {format_bytes(size)} ({size} bytes) more of shared memory and "
                f"cannot get it: {error.strerror}. Fix: free some {where} or raise its limit, "
                "keep fewer batches, or lower batch_size, prefetch_factor or num_workers",
            ) from None
        if error.errno in (errno.EMFILE, errno.ENFILE):
            raise OSError(error.errno, _descriptor_advice(descriptors)) from None
        raise


def _descriptor_advice(needed: int) -> str:
    limit = ""
    if sys.platform != "win32":
        limit = f", and all {os.sysconf('SC_OPEN_MAX')} that it may have are in use"
    return (
        f"Too many open files: safeloader needs {needed} more file descriptors in this "
        f"process{limit}. Fix: raise the limit with `ulimit -n`, or lower num_workers"
    )


class SharedFile:
    """Zero-filled memory. Others can open `path` until it is closed or dropped."""

    def __init__(self, size: int) -> None:
        self.size = size
        with explaining_shortage(size):
            if sys.platform == "linux" and uses_proc():
                self._descriptor = _new_memfd()
                self.path, leftover = descriptor_path(self._descriptor), None
            else:
                name = f"{PREFIX}{os.getpid()}-{os.urandom(8).hex()}"
                self.path = leftover = os.path.join(tempfile.gettempdir(), name)
                self._descriptor = os.open(self.path, _OPEN_FLAGS | os.O_CREAT | os.O_EXCL, 0o600)
            self.close = weakref.finalize(self, _close, self._descriptor, leftover, os.getpid())
            os.ftruncate(self._descriptor, size)

    def write(self, offset: int, data: memoryview) -> None:
        with explaining_shortage(self.size):
            os.lseek(self._descriptor, offset, os.SEEK_SET)
            while data:
                data = data[os.write(self._descriptor, data[: 1 << 30]) :]

    def reserve(self, offset: int, size: int) -> None:
        """Claim pages now, so that a full file system is an error and not a SIGBUS."""
        if sys.platform == "linux":
            with explaining_shortage(size):
                try:
                    os.posix_fallocate(self._descriptor, offset, size)
                except OSError as error:
                    if error.errno in _EXHAUSTED:
                        raise


def _new_memfd() -> int:
    """conda's Python is built for an old C library, and so lacks `os.memfd_create`."""
    flags = _MFD_CLOEXEC | _MFD_ALLOW_SEALING
    descriptor: int = libc().memfd_create(f"{PREFIX}memory".encode(), flags)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def _close(descriptor: int, path: str | None, owner: int) -> None:
    os.close(descriptor)
    if path and owner == os.getpid():
        with contextlib.suppress(OSError):
            os.unlink(path)


def remove_files_of(pid: int) -> None:
    """Delete the temporary files that a process left when it was killed."""
    if not uses_proc():
        for path in glob.glob(os.path.join(glob.escape(tempfile.gettempdir()), f"{PREFIX}{pid}-*")):
            with contextlib.suppress(OSError):
                os.unlink(path)


def open_shared(path: str, flags: int = 0) -> int:
    with explaining_shortage():
        return os.open(path, _OPEN_FLAGS | flags)


class Mapping:
    """A shared file in this process's memory, mapped until `buffer` is no longer referred to.

    Writes to a private mapping stay in this process.
    """

    def __init__(self, path: str, size: int, private: bool = False) -> None:
        self.size = size
        self._path = path
        self._sealed: Mapping | None = None
        descriptor = open_shared(path)
        try:
            self._identity = os.fstat(descriptor)
            with explaining_shortage(size):
                self.buffer = _map(descriptor, size, private)
        finally:
            os.close(descriptor)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.buffer))

    def discard(self, offset: int, size: int) -> bool:
        """Give whole pages back to the system. Returns whether it took them."""
        if sys.platform == "linux" and size > 0:
            return bool(libc().madvise(self.address + offset, size, mmap.MADV_REMOVE) == 0)
        return False

    def populate(self, offset: int, size: int) -> None:
        """Fault whole pages in with one call, where the system has such a call."""
        if sys.platform == "linux":
            libc().madvise(self.address + offset, size, _MADV_POPULATE_READ)

    def sealed(self) -> Mapping:
        """A second mapping of the same memory, from which no process can discard a page any more.

        Raises OSError if that cannot be promised. On Linux, nobody can map the memory afterwards.
        """
        if self._sealed is None:
            descriptor = open_shared(self._path)
            try:
                second = Mapping(self._path, self.size)
                for found in (second._identity, os.fstat(descriptor)):
                    if not os.path.samestat(found, self._identity):
                        raise FileNotFoundError(errno.ENOENT, "its owner has closed it")
                if sys.platform == "linux":  # elsewhere, `discard` does nothing
                    fcntl.fcntl(descriptor, _F_ADD_SEALS, _F_SEAL_FUTURE_WRITE)
                self._sealed = second
            finally:
                os.close(descriptor)
        return self._sealed


def _map(descriptor: int, size: int, private: bool) -> Any:
    if sys.platform == "linux" and uses_proc():
        # The mmap module would keep a descriptor open for as long as the caller keeps a batch.
        flags = mmap.MAP_PRIVATE | _MAP_NORESERVE if private else mmap.MAP_SHARED
        address = libc().mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, descriptor, 0)
        if address == ctypes.c_void_p(-1).value:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        buffer = (ctypes.c_char * size).from_address(address)
        weakref.finalize(buffer, libc().munmap, address, size).atexit = False
        return buffer
    return mmap.mmap(descriptor, size, access=mmap.ACCESS_COPY if private else mmap.ACCESS_WRITE)
