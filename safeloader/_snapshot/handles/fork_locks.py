"""Lets a lock, value, event or queue of multiprocessing's fork context reach a spawned worker.

Each of them is built on semaphores whose names were deleted as soon as they were made, so only a
forked child can share them. A spawned worker needs a name to open a semaphore by. So each semaphore
is swapped for a new one that has a name and the same count. That is safe as long as the object is
idle: nobody holds it or waits for it, and no other process has it.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safeloader._compat.processes import as_if_starting
from safeloader._compat.semaphores import is_in_use, rebind_methods, replace_semaphore, semaphore_of
from safeloader._interrupts import uninterrupted
from safeloader._user_code import namespace_of


def make_shareable(obj: Any) -> None:
    """Prepare a multiprocessing object for a spawned worker, or raise `PicklingError`."""
    if sys.platform == "win32":  # its semaphores travel as handles, and need no names
        return
    parts = [*_parts(obj)]
    nameless = [x for x in parts if (semaphore := semaphore_of(x)) and semaphore.name is None]
    if nameless and _may_be_shared([semaphore_of(lock).handle for lock in nameless]):
        raise pickle.PicklingError("a forked process shares this object of the fork context")
    if nameless and is_in_use(parts):
        raise pickle.PicklingError("this object of the fork context is in use")
    if nameless:
        uninterrupted(as_if_starting, None, _swap, nameless, parts)
    else:  # its lock may have been swapped as a part of another object
        rebind_methods(parts)


def _parts(obj: object) -> Iterator[Any]:
    """Yield the object, and the locks, semaphores and conditions that it is made of."""
    yield obj
    for part in list(namespace_of(obj).values()):
        if type(part).__module__ == "multiprocessing.synchronize":
            yield from _parts(part)


def _swap(nameless: list[Any], parts: list[Any]) -> None:
    for lock in nameless:
        replace_semaphore(lock)
    rebind_methods(parts)


def _may_be_shared(addresses: list[int]) -> bool:
    """Whether another process maps a semaphore at these addresses. Only Linux can rule that out."""
    try:
        own = Path("/proc/self/maps").read_text(errors="replace").splitlines()
        program = os.readlink("/proc/self/exe")
    except OSError:
        return True
    starts = tuple(f"{address:x}-" for address in addresses)
    files = [line.split(None, 3)[3] for line in own if line.startswith(starts)]
    for process in Path("/proc").iterdir():
        if process.name.isdigit() and int(process.name) != os.getpid():
            with contextlib.suppress(OSError):  # it has ended, or is another user's
                if os.readlink(process / "exe") == program:
                    theirs = (process / "maps").read_text(errors="replace")
                    if any(file in theirs for file in files):
                        return True
    return len(files) < len(set(addresses))
