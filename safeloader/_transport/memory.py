"""Memory that several processes share: making, sending and mapping it, and running out of it.

A `SharedFile` is a piece of shared memory, and a `MemoryMap` shows it in this process. They
hold the workers' batches, the dataset's arrays and each worker's status page. The system calls
behind both are in `posix.py` and `windows.py`.

**Sending.** A `SharedFile` is sent by pickling it. The pickle holds only the file's key, size and
name, so the descriptor has to travel beside the pickle:

    sender                                        receiver
    collect_files(dumps, message)
      |-- the files' descriptors --- socket --->  1. `received` records each file under its key
      '-- the pickle --------------- socket --->  2. `_find` looks the key up as it is unpickled

A `Channel` does this by itself. The start of a process and multiprocessing's queues carry the
descriptor along too, in multiprocessing's own way. Code that makes any other pickle must send the
files with it, which is what `with_files` is for.

If no descriptor came, as is always the case on Windows, `_find` opens the memory by its name. That
works only while the sender still holds the file, so a sender must keep a file until it has arrived.

A pickle that a user may store must not name `_find`. It holds the file's `reference()` instead.

**Running out.** Linux and macOS give a file its pages only when they are first touched. If none is
left then, the process is killed, and there is no exception to catch. So fill a file with `write`,
or `reserve` a range before writing to it through a mapping. Both raise OSError instead, and
`explaining_shortage` adds what the user can do about it.

A worker imports this module before torch, so it must import neither torch nor NumPy.
"""

from __future__ import annotations

import contextlib
import contextvars
import ctypes
import errno
import mmap
import os
import sys
import tempfile
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from multiprocessing import reduction
from multiprocessing.context import get_spawning_popen
from typing import Any, TypeVar

from safeloader._interrupts import new_lock, with_cleanup
from safeloader._machine import cgroups
from safeloader._transport import forks
from safeloader._transport.backends import EXHAUSTED, file_key, libc, uses_memfd

if sys.platform == "win32":
    from safeloader._transport import windows as system
else:
    from safeloader._transport import posix as system

_T = TypeVar("_T")
_Range = TypeVar("_Range", bound=tuple[Any, ...])
_MADV_POPULATE_READ = 22

# This process's one object for each piece of memory, by key. The table keeps none of them alive.
_open_files: weakref.WeakValueDictionary[Hashable, SharedFile] = weakref.WeakValueDictionary()
# Inside `collect_files`, the files that have been pickled so far, by key.
_pickled_files: contextvars.ContextVar[dict[Hashable, SharedFile] | None] = contextvars.ContextVar(
    "pickled_files", default=None
)
# A thread holds this while it is in `SharedFile.exclusively`, for any file. POSIX locks belong to
# a process, so they do not keep its threads apart. With one lock for all files, no process holds
# one file while it waits for another, which the system could mistake for a deadlock.
_turn = new_lock()
_is_locking = False  # whether the thread that holds `_turn` is inside `exclusively`


@forks.in_child
def _forget_turn() -> None:
    """Give a forked child a new lock, since the thread that held the old lock is not there."""
    global _turn, _is_locking
    _turn, _is_locking = new_lock(), False


class SharedFile:
    """A piece of zero-filled shared memory, which lasts while any process holds or maps it.

    This process holds it until `close` is called or the object is freed.
    """

    _handle: int | OSError  # an error here says why there is no handle
    _has_name = True  # whether a receiver that gets no descriptor may open it by its name

    def __init__(self, size: int) -> None:
        with explaining_shortage(size):
            self._own(*system.create(size), size)
        self._unwritten = size

    @classmethod
    def adopt(cls, handle: int, key: Hashable, size: int) -> SharedFile:
        """Take over an open handle to memory that exists already.

        If this process has an object for that memory, close the handle and return that object.
        """
        if (file := _open_files.get(key)) is not None:
            with _turn:  # closing any descriptor of a file would release the process's lock on it
                system.close(handle)
            return file
        file = cls.__new__(cls)
        file._own(handle, key, size)
        return file

    @classmethod
    def borrow(cls, descriptor: int) -> SharedFile:
        """Wrap the descriptor of any open file so that it can be sent, on Linux and macOS.

        The descriptor still belongs to its owner, who must keep it open until it has been sent.
        """
        file, status = cls.__new__(cls), os.fstat(descriptor)
        file._handle, file._key, file.size = descriptor, file_key(status), status.st_size
        return file

    @classmethod
    def duplicate(cls, descriptor: int) -> SharedFile:
        """Like `borrow`, but hold a duplicate of the descriptor, so the owner may close it at once.

        The file is never opened by its name, which would give it another position to write at.
        """
        file = cls.borrow(descriptor)
        file._handle, file._has_name = os.dup(descriptor), False
        weakref.finalize(file, os.close, file._handle)
        return file

    def _own(self, handle: int, key: Hashable, size: int) -> None:
        """Make this the process's object for the memory, which closes the handle when freed."""
        self._handle, self._key, self.size, self._unwritten = handle, key, size, 0
        self._finalizer = weakref.finalize(self, system.close, handle)
        self._finalizer.atexit = False  # at exit, a child that is still starting may yet open it
        _open_files[key] = self

    @property
    def handle(self) -> int:
        """The descriptor or Windows handle. Raises OSError if it was closed or never arrived."""
        if isinstance(self._handle, OSError):
            raise OSError(self._handle.errno, self._handle.strerror)
        return self._handle

    def close(self) -> None:
        """Let go of the memory now. Mappings that were made from it stay valid."""
        if not isinstance(self._handle, OSError):
            self._handle = OSError(errno.EBADF, "This shared memory has been closed")
            _open_files.pop(self._key, None)
            self._finalizer()

    def write(self, offset: int, data: memoryview) -> None:
        """Copy `data` in at `offset`. The first call checks that the whole file would fit."""
        with explaining_shortage(self.size):
            _check_limit(self._unwritten)
            self._unwritten = 0
            system.write(self.handle, offset, data)

    def write_unchecked(self, offset: int, data: memoryview) -> None:
        """Copy `data` in at `offset`, for a caller that watches the memory limit itself."""
        system.write(self.handle, offset, data)

    def reserve(self, offset: int, size: int) -> None:
        """Claim the pages of a range, so that writing to it through a mapping cannot crash.

        This may overwrite the range with zeros.
        """
        with explaining_shortage(size):
            _check_limit(size)
            system.reserve(self.handle, offset, size)

    def exclusively(self, work: Callable[..., _T], *arguments: Any) -> _T:
        """Call `work(*arguments)` while holding the file's lock against all threads and processes.

        If a process dies while it holds the lock, the system frees the lock.
        """

        def locked() -> _T:
            global _is_locking
            _is_locking = True
            system.lock(self.handle, self._key)
            return work(*arguments)

        def unlock() -> None:
            global _is_locking
            system.unlock(self.handle, self._key)
            _is_locking = False

        with _turn:
            if _is_locking:
                raise RuntimeError(
                    "A signal handler or a __del__ method wrote to shared memory in the middle of "
                    "another write. Fix: set a flag there, and write afterwards."
                )
            return with_cleanup(unlock, locked)

    def reference(self) -> Any:
        """Return what to pickle in place of the file, if the pickle may be stored by the user.

        That is a tuple of plain values. But while multiprocessing starts a process, it is the file
        itself, so that the descriptor goes along.
        """
        is_sent = _pickled_files.get() is not None
        if get_spawning_popen() is not None and not is_sent:
            return self
        return (*self.__reduce__()[1], is_sent)

    def address(self) -> tuple[Hashable, int, str | None]:
        """Return the key, the size and the name by which another process can open the file."""
        name = system.name_of(self.handle, self._key) if self._has_name else None
        return self._key, self.size, name

    @staticmethod
    def from_reference(reference: Any) -> SharedFile | None:
        """Return the file that `reference` stood for, or None if it can no longer be reached.

        A file that was sent along with the pickle is always returned. If it failed to arrive, it
        raises that error when it is used. A file that was not sent along may be a different file
        with the same key, so the caller must check its contents.
        """
        if isinstance(reference, SharedFile):
            return reference
        key, size, name, was_sent = reference
        file = _find(key, size, name)
        if was_sent:
            return file
        with contextlib.suppress(OSError):
            handle = file.handle
            # A stored pickle's key may have passed to another file, which must not be mapped
            # beyond its end. On Windows, keys are never used twice.
            if sys.platform == "win32" or os.fstat(handle).st_size == size:
                return file
        return None

    def __reduce__(self) -> tuple[Any, ...]:
        address = self.address()
        if (files := _pickled_files.get()) is not None:
            files[self._key] = self
        return _find, address


class MemoryMap:
    """A shared file as this process sees it: `size` bytes at `address`, wrapped in `buffer`.

    The memory stays mapped for as long as anything refers to `buffer`, such as an array made from
    it. What is written to a `private` mapping is seen by this process alone.
    """

    def __init__(self, file: SharedFile, *, private: bool = False) -> None:
        self.size = file.size
        self._sealed: MemoryMap | None = None
        with explaining_shortage(self.size):
            self.buffer = system.view(file.handle, self.size, private)
        self.address = ctypes.addressof(self.buffer)
        # The file is kept for `sealed`. macOS has no CUDA to seal for, and allows few descriptors.
        self._file = None if sys.platform == "darwin" else file

    def release_file(self) -> None:
        """Stop holding the file's descriptor. The memory stays mapped, but cannot be sealed now."""
        self._file = None

    def discard(self, offset: int, size: int) -> bool:
        """Give a range of whole pages back to the system, and return whether it took them.

        The range then reads as zeros in every process. Only Linux can do this, and only if the
        memory has not been sealed.
        """
        if sys.platform == "linux" and size > 0:
            return bool(libc().madvise(self.address + offset, size, mmap.MADV_REMOVE) == 0)
        return False

    def populate(self, offset: int, size: int) -> None:
        """Fault a range of whole pages in at once, if the system has a call for that."""
        if sys.platform == "linux":
            libc().madvise(self.address + offset, size, _MADV_POPULATE_READ)

    def sealed(self) -> MemoryMap:
        """Keep every process from discarding this memory's pages, and return a second mapping.

        Memory must be sealed before it is registered with CUDA, because the GPU would go on reading
        the old page after a discard. On Linux, no process can make another shared, writable mapping
        afterwards. Raises OSError if the memory cannot be sealed.
        """
        if self._sealed is None:
            if (file := self._file) is None:
                raise OSError(errno.EBADF, "This shared memory has been released")
            second = MemoryMap(file)  # this comes first, because the seal would forbid it
            system.seal(file.handle)
            self._sealed, self._file, second._file = second, None, None
        return self._sealed


def merge_overlaps(ranges: Iterable[_Range]) -> Iterator[tuple[int, int, list[_Range]]]:
    """Group ranges of memory that overlap, and yield `(start, end, members)` in ascending order.

    A range is a sortable tuple `(start, end, ...)`. Ranges that only touch stay apart. So `(0, 4)`
    and `(2, 6)` form one group, from 0 to 6, and `(6, 8)` begins another.
    """
    members: list[_Range] = []
    end = 0
    for each in sorted(ranges):
        if members and each[0] >= end:
            yield members[0][0], end, members
            members = []
        if not members or each[1] > end:
            end = each[1]
        members.append(each)
    if members:
        yield members[0][0], end, members


# ---- Sending shared files ----


def collect_files(dumps: Callable[..., _T], *args: Any) -> tuple[_T, list[SharedFile]]:
    """Call `dumps(*args)`, and return its result and the shared files that it pickled.

    Send the files with the pickle. The receiver must hold them while it unpickles.
    """
    found: dict[Hashable, SharedFile] = {}
    # The variable is set in a copy of the context, so that no interrupt can leave it set here.
    context = contextvars.copy_context()
    context.run(_pickled_files.set, found)
    return context.run(dumps, *args), list(found.values())


def with_files(dumps: Callable[..., bytes], *args: Any) -> bytes:
    """Call `dumps(*args)`, and return its pickle as bytes that take its shared files along.

    Use this for a pickle that travels inside another message, and is unpickled later.
    """
    data, files = collect_files(dumps, *args)
    if files:
        data = _PickleWithFiles(data)
        data.files = files
    return data


class _PickleWithFiles(bytes):
    """A pickle that holds its files. Pickling these bytes in turn pickles the files too."""

    files: list[SharedFile]


def _find(key: Hashable, size: int, name: str | None) -> SharedFile:
    """Unpickle a `SharedFile`: find it among this process's files, or else open it by name.

    If both fail, return a file that raises the error when it is used. Raising here would lose the
    whole message that the file is part of.
    """
    if (file := _open_files.get(key)) is not None:
        return file
    try:
        with explaining_shortage():
            if name is None:  # a descriptor was sent, and the system dropped it for lack of room
                raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
            return SharedFile.adopt(system.open_named(name, key), key, size)
    except OSError as error:
        file = SharedFile.__new__(SharedFile)
        file._handle, file._key, file.size = OSError(error.errno, error.strerror), key, size
        return file


if sys.platform != "win32":

    def received(descriptor: int) -> SharedFile:
        """Take over a descriptor that another process has sent, and return its file."""
        os.set_inheritable(descriptor, False)
        status = os.fstat(descriptor)
        return SharedFile.adopt(descriptor, file_key(status), status.st_size)

    def _reduce_for_multiprocessing(file: SharedFile) -> tuple[Any, ...]:
        """Have multiprocessing send a file's descriptor, unless `collect_files` will see to it."""
        if _pickled_files.get() is not None:
            return file.__reduce__()
        return _detach, (reduction.DupFd(file.handle),)

    def _detach(duplicate: Any) -> SharedFile:
        """Unpickle a file whose descriptor multiprocessing has sent."""
        return received(duplicate.detach())

    reduction.register(SharedFile, _reduce_for_multiprocessing)


# ---- Running out of memory or descriptors ----

_UNCHECKED_BYTES = 1 << 24  # how much a process may claim between two looks at its memory limit
_claimed = 0  # how much this process has claimed since its last look

# These are NOT_ENOUGH_MEMORY, OUTOFMEMORY, NO_SYSTEM_RESOURCES and COMMITMENT_LIMIT.
_EXHAUSTED_ON_WINDOWS = frozenset({8, 14, 1450, 1455})
_USE_LESS = "keep fewer batches, or lower batch_size, prefetch_factor or num_workers"
_PAGING_ADVICE = (
    "Windows charges each worker in full for torch and for the dataset's arrays, even for memory "
    "that workers share. Fix: enlarge the paging file, close other programs, keep large arrays in "
    f'files opened with numpy.load(mmap_mode="r"), {_USE_LESS}'
)


def format_bytes(size: float) -> str:
    """Write a number of bytes for people to read, such as "512 KiB" or "1.5 GiB"."""
    for unit in ("bytes", "KiB", "MiB"):
        if size < 1024:
            return f"{size:.0f} {unit}"
        size /= 1024
    return f"{size:.1f} GiB"


@contextlib.contextmanager
def explaining_shortage(size: int = 0, descriptors: int = 1) -> Iterator[None]:
    """If the block runs out of memory or descriptors, raise an OSError that says what to do.

    `size` and `descriptors` are how many bytes and descriptors the block needs, for the message.
    Any other error passes through unchanged.
    """
    try:
        yield
    except OSError as error:
        # These blocks nest. An inner block's advice on memory stands, but the outermost block
        # knows best how many descriptors are needed in all.
        if hasattr(error, "safeloader_explained"):
            raise
        cause = str(error.strerror).rstrip(".")
        if size:
            amount = f"{format_bytes(size)} ({size} bytes)"
            cause = f"safeloader needs {amount} more of shared memory and cannot get it: {cause}"
        if (code := getattr(error, "winerror", None)) in _EXHAUSTED_ON_WINDOWS:
            raise _explained(errno.ENOMEM, f"{cause} (WinError {code}). {_PAGING_ADVICE}") from None
        if error.errno in EXHAUSTED and size:
            raise _explained(error.errno, f"{cause}. {_memory_advice()}") from None
        if error.errno in (errno.EMFILE, errno.ENFILE):
            raise OSError(error.errno, _descriptor_advice(descriptors)) from None
        raise


def _explained(number: int | None, message: str) -> OSError:
    """Make an error that has its advice. A subclass would show a private name to the user."""
    error = OSError(number, message)
    vars(error)["safeloader_explained"] = True
    return error


def _check_limit(size: int) -> None:
    """Raise ENOMEM if `size` more bytes would take this process over its memory limit.

    Linux would grant the pages of a memfd, and then kill a process for them. Reading the limit
    takes several files, so it is read only after every `_UNCHECKED_BYTES`.
    """
    global _claimed
    _claimed += size
    if _claimed >= _UNCHECKED_BYTES:
        _claimed = 0
        if uses_memfd() and (spare := cgroups.spare_memory()) is not None and size > spare:
            reason = f"only {format_bytes(spare)} is left under the machine's or container's limit"
            raise OSError(errno.ENOMEM, reason)


def _memory_advice() -> str:
    where = "memory" if uses_memfd() else f"space in {tempfile.gettempdir()}"
    return (
        f"Fix: free some {where} or raise its limit, {_USE_LESS}. The dataset's arrays are held "
        'twice, unless they are in files opened with numpy.load(mmap_mode="r")'
    )


def _descriptor_advice(needed: int) -> str:
    limit = ""
    if sys.platform != "win32":
        limit = f", and all {os.sysconf('SC_OPEN_MAX')} that it may have are in use"
    return (
        f"Too many open files: safeloader needs {needed} more file descriptors in this "
        f"process{limit}. Fix: raise the limit with `ulimit -n`, or lower num_workers"
    )
