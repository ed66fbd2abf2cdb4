"""The one place that reacts when this process is forked.

safeloader never forks the trainer, but the user's program may, for example through
`multiprocessing.Pool` or torch's own loader. The child then has a copy of all that the trainer
holds. That makes two jobs.

**The child lets go of what is its parent's.** A module asks for that with `in_child`. A child lets
go of these:

- The leases on slots. Otherwise, dropping a batch would discard pages that the parent still reads.
- The handles on the parent's workers, and their sockets. Otherwise the child would end those
  workers when it exits.
- The pool of workers. The child starts with an empty pool of its own.
- The record of the memory that is registered with CUDA, and the open routes to a device. They
  belong to the parent's CUDA context, so the child must neither use nor free them.
- The lock by which threads take turns to write to a `SharedCache`, since its holder is not there.
- The descriptors by which the parent watches its children, as described next.

**The parent watches the child.** A batch lies in shared memory, which a fork does not copy. If the
parent gave the batch's slot back to the worker, the child's batch would change too. So the slot has
to wait until the child has ended. The child is not ours to wait for, and it may fork again, so a
file lock tells when it has ended:

1. Before the fork, `watch_next` locks a temporary file and maps it. It also opens the file a second
   time, as a *probe*.
2. After the fork, the parent drops the mapping. Now only the child holds the lock.
3. The system frees the lock once the child and its own forks have exited or called exec, whether
   or not anyone has reaped them. `Fork.is_running` finds that out by trying to lock the probe.

The lock is held through a mapping because a daemon closes all its descriptors. On Linux, the
mapping keeps the lock even then.

A worker may import this module before torch, so it must import neither torch nor NumPy.
"""

from __future__ import annotations

import contextlib
import math
import mmap
import os
import sys
import tempfile
import threading
from collections.abc import Callable
from typing import BinaryIO, TypeVar

if sys.platform != "win32":
    import fcntl

_Hook = TypeVar("_Hook", bound=Callable[[], object])


# ---- Reacting to a fork ----


def in_child(function: _Hook) -> _Hook:
    """Have `function()` called in every child that is forked from now on, and return `function`.

    Functions are called in the order in which they were given. If one raises, Python prints the
    error and goes on with the next. A function must not wait for a lock, because the thread that
    held the lock does not exist in the child. On Windows, which cannot fork, this does nothing.

    Example:
        @forks.in_child
        def _forget_connections() -> None:
            _connections.clear()
    """
    _register(after_in_child=function)
    return function


def before_fork(function: _Hook) -> _Hook:
    """Have `function()` called just before every fork, by the thread that forks, and return it."""
    _register(before=function)
    return function


def _register(**hooks: Callable[[], object]) -> None:
    if sys.platform != "win32":
        os.register_at_fork(**hooks)


# ---- Watching children ----

count = 0  # how many watched children have been forked so far


class Fork:
    """A forked child that is being watched.

    `number` is the value that `count` took when the child was forked. If no lock can be made for
    the child, it never counts as ended: it is safer to keep its slots than to reuse them.
    """

    def __init__(self) -> None:
        # Until the fork has returned, the child may inherit any lease, however new.
        self.number = math.inf
        self.lock: mmap.mmap | None = None
        self.probe: BinaryIO | None = None
        with contextlib.suppress(OSError):
            self.lock, self.probe = _locked_file()

    def is_running(self) -> bool:
        """Return whether the child, or a fork of it, can still read the memory it inherited."""
        if self.probe is not None and sys.platform != "win32":
            # ValueError means that the probe is closed, because the end has been noticed already.
            with contextlib.suppress(OSError, ValueError):
                fcntl.flock(self.probe, fcntl.LOCK_EX | fcntl.LOCK_NB)
                _running.discard(self)
                self.probe.close()
        return self in _running


_running: set[Fork] = set()  # the children that are not known to have ended
_under_way: dict[int, Fork] = {}  # the forks that have yet to return, by the thread that forks
# In a child, the locks that it holds for as long as it runs.
_inherited: list[mmap.mmap | None] = []


def watch_next() -> None:
    """Watch the child that this thread is about to fork. Call it in a `before_fork` function."""
    forget_ended()
    fork = _under_way[threading.get_ident()] = Fork()
    _running.add(fork)


def running_since(earlier_count: int) -> Fork | None:
    """Return a child that is still running and was forked after `count` had this value, or None."""
    if _running:
        for fork in list(_running):
            if fork.number > earlier_count and fork.is_running():
                return fork
    return None


def forget_ended() -> None:
    """Stop watching the children that have ended, which frees a descriptor for each."""
    for fork in list(_running):
        fork.is_running()


def _locked_file() -> tuple[mmap.mmap, BinaryIO]:
    """Lock a new file, and return a mapping that holds the lock and a probe to test it with."""
    with tempfile.NamedTemporaryFile(prefix="safeloader-fork-") as file:
        file.truncate(1)
        if sys.platform != "win32":
            fcntl.flock(file, fcntl.LOCK_EX)
        # The probe is opened anew, by name. A duplicate of the descriptor would share the lock.
        return mmap.mmap(file.fileno(), 1), open(file.name, "r+b", buffering=0)


def _leave_lock_to_child() -> None:
    """In the parent, after a fork: number the child, and drop this process's hold on its lock."""
    global count
    if fork := _under_way.pop(threading.get_ident(), None):
        count += 1
        fork.number, fork.lock = count, None


def _keep_lock() -> None:
    """In the child, after a fork: keep the lock for good, and close the parent's probes."""
    _inherited.extend(fork.lock for fork in _under_way.values())
    # Without its probe, a fork never counts as ended. So this process never discards a slot that
    # its parent was keeping for another child.
    for fork in _running:
        if fork.probe is not None:
            fork.probe.close()
        fork.probe = None
    _under_way.clear()


_register(after_in_parent=_leave_lock_to_child, after_in_child=_keep_lock)
