"""The private parts of multiprocessing's locks, conditions and queues."""

from __future__ import annotations

import multiprocessing
from multiprocessing import synchronize
from typing import Any


def semaphore_of(lock: object) -> Any:
    """The system's semaphore inside one of multiprocessing's locks, or None for anything else."""
    return vars(lock).get("_semlock") if type(lock).__module__.endswith(".synchronize") else None


def is_in_use(parts: list[Any]) -> bool:
    """Whether a thread may be holding, or waiting for, one of multiprocessing's objects.

    `parts` is the object, followed by its locks, semaphores and conditions. A queue is in use from
    its first `put`, which starts a thread that keeps the queue's lock for good.
    """
    for part in parts:
        own = vars(part)
        if (semaphore := semaphore_of(part)) and not semaphore._get_value():
            # An event or a condition keeps counts in semaphores, where 0 is the usual value.
            if part is parts[0] or not isinstance(part, synchronize.Semaphore):
                return True
        elif "_sleeping_count" in own:
            if own["_sleeping_count"].get_value() != own["_woken_count"].get_value():
                return True
        elif own.get("_thread") is not None:
            return True
    return False


def replace_semaphore(lock: Any) -> None:
    """Give one of multiprocessing's locks a new semaphore, which has a name and the same count."""
    old, spawning = lock._semlock, multiprocessing.get_context("spawn")
    make: Any = synchronize.SemLock
    donor = make(old.kind, old._get_value(), old.maxvalue, ctx=spawning)
    vars(lock).update(vars(donor), _donor=donor)  # the name is deleted when the donor goes


def rebind_methods(parts: list[Any]) -> None:
    """Point the `acquire` and `release` that a value or condition keeps at its lock's semaphore."""
    for part in parts:
        own: dict[str, Any] = getattr(part, "__dict__", {})
        if "acquire" in own and semaphore_of(own.get("_lock")):
            own.update(acquire=own["_lock"].acquire, release=own["_lock"].release)
