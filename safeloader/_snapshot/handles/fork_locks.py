"""Lets a `Lock` or a `Value` of multiprocessing's fork context reach a spawned worker.

Such an object holds a semaphore whose name was deleted as soon as it was made, so only a forked
child can share it. A spawned worker needs a name to open it by. So the semaphore is swapped for a
new one that has a name. That is safe as long as nobody holds the lock and no other process has it.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import pickle
import sys
from multiprocessing import sharedctypes, synchronize
from pathlib import Path
from typing import Any

from safeloader._compat.processes import as_if_starting, replace_semaphore, semaphore_of
from safeloader._interrupts import uninterrupted
from safeloader._user_code import namespace_of


def make_shareable(obj: Any, depth: int = 3) -> None:
    """Prepare a multiprocessing object for a spawned worker, or raise `PicklingError`.

    A lock or a shared value of the fork context gets a named semaphore. Any other object of that
    context, such as an `Event` or a `Queue`, is refused.
    """
    lock = obj.get_lock() if issubclass(type(obj), sharedctypes.SynchronizedBase) else obj
    if type(lock) in (synchronize.Lock, synchronize.RLock) and _is_nameless(lock):
        uninterrupted(_swap, lock, obj)
    elif _is_nameless(lock):
        raise pickle.PicklingError("a multiprocessing object of the fork context cannot be sent")
    for part in namespace_of(obj).values() if depth else ():
        if type(part).__module__ == synchronize.__name__ and _has_nameless(part, depth):
            raise pickle.PicklingError(
                "a multiprocessing object of the fork context cannot be sent"
            )


def _has_nameless(obj: object, depth: int) -> bool:
    """Whether this object, or a lock up to `depth` levels inside it, has a nameless semaphore."""
    parts = [x for x in namespace_of(obj).values() if type(x).__module__ == synchronize.__name__]
    return _is_nameless(obj) or (depth > 0 and any(_has_nameless(x, depth - 1) for x in parts))


def _is_nameless(lock: object) -> bool:
    semaphore = semaphore_of(lock)
    return semaphore is not None and semaphore.name is None and sys.platform != "win32"


def _swap(lock: Any, holder: Any) -> None:
    """Give `lock` a new, named semaphore, or raise if it is held or another process may have it.

    `holder` is the shared value that the lock belongs to, or else the lock itself.
    """
    old = semaphore_of(lock)
    if _may_be_shared(old.handle):
        raise pickle.PicklingError("a forked process shares this lock of the fork context")
    if old._count() or not old.acquire(False):
        raise pickle.PicklingError("this lock of the fork context is held")
    context = multiprocessing.get_context("spawn")
    try:
        replace_semaphore(lock, as_if_starting(None, lambda: type(lock)(ctx=context)), holder)
    finally:
        old.release()


def _may_be_shared(address: int) -> bool:
    """Whether another process maps the semaphore at this address. Only Linux can rule that out."""
    try:
        own = Path("/proc/self/maps").read_text(errors="replace").splitlines()
        program = os.readlink("/proc/self/exe")
    except OSError:
        return True
    file = next((line.split(None, 3)[3] for line in own if line.startswith(f"{address:x}-")), None)
    for process in Path("/proc").iterdir():
        if process.name.isdigit() and int(process.name) != os.getpid():
            with contextlib.suppress(OSError):  # it has ended, or is another user's
                is_same_program = os.readlink(process / "exe") == program
                if (
                    is_same_program
                    and file
                    and file in (process / "maps").read_text(errors="replace")
                ):
                    return True
    return file is None
