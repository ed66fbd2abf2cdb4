"""Reduces the objects that pickle refuses, or would copy where a forked worker shares them."""

from __future__ import annotations

import copyreg
import ctypes
import functools
import gc
import io
import os
import pickle
import random
import sys
import types
from typing import Any

import numpy as np
import torch

from safeloader._places import is_user_module, namespace_of
from safeloader._shipping import rebuild
from safeloader._shipping.bindings import Reduction
from safeloader._torch.loading import collate_fn_map

FILE_TYPES = (io.TextIOWrapper, io.BufferedReader, io.FileIO, io.BufferedWriter, io.BufferedRandom)
_SPAWN_ONLY_MODULES = {
    f"multiprocessing.{name}" for name in ("connection", "queues", "sharedctypes", "synchronize")
}


def _process_objects() -> dict[str, object]:
    """Each process has its own. A copy of a global generator would miss the worker's seed."""
    return {
        "random": random.random.__self__,  # type: ignore[attr-defined]
        "numpy": np.random.rand.__self__,  # type: ignore[attr-defined]
        "torch": torch.default_generator,
        "environ": os.environ,
        "stdout": sys.stdout,
        "stderr": sys.stderr,
        "collate": collate_fn_map,
    }


def process_object(name: str) -> object:
    return _process_objects()[name]


def process_object_names() -> dict[int, str]:
    return {id(value): name for name, value in _process_objects().items()}


def reduce_sentinel(sentinel: object) -> Reduction | None:
    """A library compares with its own `object()` or `MISSING`, not with a copy."""
    if type(sentinel) is object:
        place = _library_sentinels(len(sys.modules)).get(id(sentinel))
    else:
        module = sys.modules.get(type(sentinel).__module__)
        names = [name for name, value in namespace_of(module).items() if value is sentinel]
        place = (module, names[0]) if names else None
    return (getattr, place) if place and getattr(*place, None) is sentinel else None


@functools.lru_cache(maxsize=1)
def _library_sentinels(_module_count: int) -> dict[int, tuple[Any, str]]:
    return {
        id(value): (module, name)
        for module in reversed(list(sys.modules.values()))
        for name, value in list(namespace_of(module).items())
        if type(value) is object and not is_user_module(module)
    }


def has_default_pickling(cls: type) -> bool:
    hooks = "__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__getnewargs__"
    own = [vars(base) for base in cls.__mro__[:-1]]
    return not any(hook in body for body in own for hook in (*hooks, "__getnewargs_ex__"))


def forwards_attributes(cls: type) -> bool:
    """pickle asks the empty, new object for `__setstate__`, and such a `__getattr__` fails."""
    native = [base for base in cls.__mro__ if isinstance(vars(base).get("__new__"), type(len))]
    return (
        any("__getattr__" in vars(base) for base in cls.__mro__)
        and {*native} <= {object, dict, list}
        and has_default_pickling(cls)
    )


def reduce_by_attributes(obj: Any) -> Reduction:
    cls = type(obj)
    state = dict(namespace_of(obj))
    for base in cls.__mro__:
        for name, slot in vars(base).items():
            if isinstance(slot, types.MemberDescriptorType):
                try:
                    state[name] = slot.__get__(obj)
                except AttributeError:  # an empty slot
                    continue
    items = list.__iter__(obj) if issubclass(cls, list) else None
    pairs = iter(dict.items(obj)) if issubclass(cls, dict) else None
    new = copyreg.__newobj__  # type: ignore[attr-defined]
    return new, (cls,), state or None, items, pairs, rebuild.set_attributes


def reduce_file(file: Any) -> Reduction:
    """A file that is open for reading is opened again, at the same position."""
    if file.closed:
        return _closed_file, (isinstance(file, io.TextIOBase),)
    text = isinstance(file, io.TextIOWrapper)
    binary = file.buffer if text else file
    raw = binary.raw if isinstance(binary, io.BufferedReader) else binary
    if type(raw) is not io.FileIO or file.writable() or not file.seekable():
        raise pickle.PicklingError("only a file on disk that is open for reading can be sent")
    options: dict[str, Any] = {"mode": "rb", "buffering": 0 if file is raw else -1}
    if text:
        options = {"encoding": file.encoding, "errors": file.errors, "newline": _newline(file)}
    return _reopen, (_path_of(raw), options, file.tell())


def _path_of(file: io.FileIO) -> str:
    candidates = [os.path.realpath(f"/proc/self/fd/{file.fileno()}")]
    if not isinstance(file.name, int):
        candidates.insert(0, os.path.abspath(os.fsdecode(file.name)))
    for path in candidates:
        if os.path.exists(path) and os.path.samestat(os.stat(path), os.fstat(file.fileno())):
            return path
    raise pickle.PicklingError(f"{file.name!r} was deleted or replaced after it was opened")


def _newline(file: io.TextIOWrapper) -> str | None:
    """The `newline=` argument. No attribute has it, but the file refers to it."""
    parts = gc.get_referents(file)
    strings = [part for part in parts if type(part) is str]
    strings = [text for text in strings if text is not file.encoding and text is not file.errors]
    has_decoded_text = any(type(part) is tuple for part in parts)
    return strings[0] if len(strings) > has_decoded_text else None


def _reopen(path: str, options: dict[str, Any], position: int) -> Any:
    file = open(path, **options)  # noqa: SIM115
    file.seek(position)
    return file


def _closed_file(text: bool) -> io.IOBase:
    with io.StringIO() if text else io.BytesIO() as file:
        return file


def is_spawn_only(cls: type) -> bool:
    """Whether multiprocessing lets this type travel only while a process is being started."""
    return any(base.__module__ in _SPAWN_ONLY_MODULES for base in cls.__mro__)


def is_shared_ctypes(obj: object) -> bool:
    """Whether this is a `RawArray` or a `RawValue`."""
    kinds = ctypes.Array, ctypes.Structure, ctypes.c_int.__base__
    return issubclass(type(obj), kinds) and hasattr(obj, "_wrapper")  # type: ignore[arg-type]


def refuse_fork_locks(obj: object, depth: int = 3) -> None:
    """The fork context deletes a semaphore's name at once, so no other process can open it."""
    for part in namespace_of(obj).values():
        if type(part).__name__ == "SemLock" and part.name is None:
            raise pickle.PicklingError(
                "a multiprocessing object of the fork context cannot be sent"
            )
        if depth and is_spawn_only(type(part)):
            refuse_fork_locks(part, depth - 1)
