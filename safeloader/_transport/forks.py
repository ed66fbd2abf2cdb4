"""Tells whether a forked child of this process can still read the memory that it inherited.

Each child inherits a locked file, both open and mapped, which the parent closes. The lock is free
once that child and its own forks have exited or called exec, whether or not anyone has reaped them.
The mapping keeps it, on Linux, for a child that closes all its descriptors.
"""

from __future__ import annotations

import contextlib
import math
import mmap
import os
import sys
import tempfile
import threading
from typing import BinaryIO

if sys.platform != "win32":
    import fcntl

count = 0  # of the forks so far


class Fork:
    """One forked child. If no lock can be made for it, it counts as running for ever."""

    def __init__(self) -> None:
        self.number = math.inf  # until the fork has returned
        self.lock: mmap.mmap | None = None
        self.probe: BinaryIO | None = None
        with contextlib.suppress(OSError):
            self.lock, self.probe = _locked_file()

    def is_running(self) -> bool:
        """Whether the child, or a fork of it, still has this process's memory."""
        if self.probe is not None and sys.platform != "win32":
            with contextlib.suppress(OSError, ValueError):
                fcntl.flock(self.probe, fcntl.LOCK_EX | fcntl.LOCK_NB)
                _running.discard(self)
                self.probe.close()
        return self in _running


_running: set[Fork] = set()
_under_way: dict[int, Fork] = {}  # by thread
_inherited: list[mmap.mmap | None] = []


def running_since(earlier_count: int) -> Fork | None:
    """A running child that was forked after `count` had this value, if there is one."""
    if _running:
        for fork in list(_running):
            if fork.number > earlier_count and fork.is_running():
                return fork
    return None


def forget_ended() -> None:
    """Close the descriptors that watch children which have ended."""
    for fork in list(_running):
        fork.is_running()


def watch_next() -> None:
    """Watch the child that this thread is about to fork."""
    forget_ended()
    fork = _under_way[threading.get_ident()] = Fork()
    _running.add(fork)


def _locked_file() -> tuple[mmap.mmap, BinaryIO]:
    """A mapping that holds a file's lock, and another opening of the file to test the lock with."""
    with tempfile.NamedTemporaryFile(prefix="safeloader-fork-") as file:
        file.truncate(1)
        if sys.platform != "win32":
            fcntl.flock(file, fcntl.LOCK_EX)
        return mmap.mmap(file.fileno(), 1), open(file.name, "r+b", buffering=0)


def _in_parent() -> None:
    global count
    if fork := _under_way.pop(threading.get_ident(), None):
        count += 1
        fork.number, fork.lock = count, None


def _in_child() -> None:
    _inherited.extend(fork.lock for fork in _under_way.values())
    for fork in _running:
        if fork.probe is not None:
            fork.probe.close()
        fork.probe = None
    _under_way.clear()


if sys.platform != "win32":
    os.register_at_fork(after_in_parent=_in_parent, after_in_child=_in_child)
