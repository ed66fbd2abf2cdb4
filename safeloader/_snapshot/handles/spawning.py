"""Pickles the objects that multiprocessing only lets travel to a process that is being started.

Locks, queues, shared values and descriptors are such objects. Their pickle hooks ask
multiprocessing which process is starting, and have it duplicate their descriptors. But a payload is
pickled once for many workers, which may be running already. So `as_if_spawning` supplies a
substitute for that process, and `AtStart` marks what can really only be given to a new worker.
"""

from __future__ import annotations

import ctypes
import io
import os
import pickle
import stat
import sys
import types
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing import reduction
from typing import Any, TypeVar

from safeloader._compat.processes import as_if_starting
from safeloader._snapshot.handles.descriptors import inherited
from safeloader._snapshot.handles.fork_locks import make_shareable
from safeloader._snapshot.program.modules import layers
from safeloader._transport.backends import descriptor_path, uses_proc

_T = TypeVar("_T")
CTYPES: tuple[Any, ...] = ctypes.Array, ctypes.Structure, ctypes.c_int.__base__
_SPAWN_ONLY_MODULES = {
    f"multiprocessing.{name}" for name in ("connection", "queues", "sharedctypes", "synchronize")
}


@dataclass
class AtStart:
    """Marks an object that can only reach a worker as the worker is started."""

    value: object


def is_spawn_only(cls: type) -> bool:
    """Whether multiprocessing lets this type travel only while a process is being started."""
    return any(base.__module__ in _SPAWN_ONLY_MODULES for base in cls.__mro__)


def is_shared_ctypes(obj: object) -> bool:
    """Whether this is a `RawArray` or a `RawValue`."""
    return issubclass(type(obj), CTYPES) and hasattr(obj, "_wrapper")


# In a worker: the objects that it was given as it started, by their ids in the trainer.
started_with: dict[int, object] = {}


def given_at_start(key: int) -> object:
    """Return this worker's copy of an `AtStart` object, given the object's id in the trainer."""
    return started_with[key]


def registered_reducers() -> dict[type, Callable[[Any], Any]]:
    """The reducers that have been added with `multiprocessing.reduction.register`, by class.

    torch's and multiprocessing's own reducers are left out. They change the object, or make a
    pickle that only one process can load.
    """
    own = "multiprocessing.", "torch.multiprocessing."
    table = reduction.ForkingPickler(io.BytesIO()).dispatch_table
    return {
        cls: reduce
        for cls, reduce in table.items()
        if reduce is not pickle.dispatch_table.get(cls)  # type: ignore[attr-defined]
        and not str(getattr(reduce, "__module__", "")).startswith(own)
    }


def as_if_spawning(work: Callable[..., _T], *arguments: Any) -> _T:
    """Call a function that pickles for workers, as if they were being started just now."""
    return as_if_starting(_Workers(), work, *arguments)


def asks_about_spawning(cls: type) -> bool:
    """Whether a pickle hook of this class asks if a process is being started.

    Such a hook calls `get_spawning_popen`.
    """
    names = "__getstate__", "__reduce__", "__reduce_ex__"
    hooks = [vars(base)[name] for base in cls.__mro__ for name in names if name in vars(base)]
    return any(
        type(layer) is types.FunctionType and "get_spawning_popen" in layer.__code__.co_names
        for hook in hooks
        for layer in layers(hook)
    )


def reduce_shared_or_copied(obj: Any) -> Any:
    """Reduce an object whose pickle hook asks whether a process is being started.

    The hook is first told yes, so that it can share its locks and queues with workers. If that
    fails, it is told no, and workers get a copy, as they would under fork.
    """
    try:
        reduced = obj.__reduce_ex__(5)
        state = reduced[2] if len(reduced) > 2 and type(reduced[2]) is dict else {}
        for part in state.values():
            if is_spawn_only(type(part)):
                make_shareable(part)
    except Exception:
        return as_if_starting(None, obj.__reduce_ex__, 5)
    return reduced


class _Workers:
    """Takes the place of the `Popen` object of the process that multiprocessing is starting."""

    def duplicate_for_child(self, descriptor: int) -> _Duplicate:
        if sys.platform == "win32":
            raise pickle.PicklingError("a Windows handle can only be given to one process")
        return _Duplicate(descriptor)

    @dataclass
    class DupFd:
        descriptor: int

        def detach(self) -> int:
            return self.descriptor


@dataclass
class _Duplicate:
    """Unpickles, in any number of workers, as a new descriptor for the same file."""

    descriptor: int

    def __reduce__(self) -> tuple[Any, ...]:
        status = os.fstat(self.descriptor)
        if sys.platform == "linux" and uses_proc() and stat.S_ISREG(status.st_mode):
            import fcntl

            flags = fcntl.fcntl(self.descriptor, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND)
            position = os.lseek(self.descriptor, 0, os.SEEK_CUR)
            return _open, (descriptor_path(self.descriptor), flags, position)
        return os.dup, (AtStart(inherited(self.descriptor, status.st_dev, status.st_ino)),)


def _open(path: str, flags: int, position: int) -> int:
    descriptor = os.open(path, flags)
    os.lseek(descriptor, position, os.SEEK_SET)
    return descriptor
