"""Reduces the objects that pickle refuses, or would copy where a forked worker shares them."""

from __future__ import annotations

import collections
import contextlib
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

from safeloader._inspect.places import is_user_module, namespace_of
from safeloader._state import rebuild
from safeloader._state.bindings import Reduction
from safeloader._torch.loading import collate_fn_map

FILE_TYPES = (io.TextIOWrapper, io.BufferedReader, io.FileIO, io.BufferedWriter, io.BufferedRandom)
_SPAWN_ONLY_MODULES = {
    f"multiprocessing.{name}" for name in ("connection", "queues", "sharedctypes", "synchronize")
}
_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9
_HOOKS = {
    *("__reduce__", "__reduce_ex__", "__getstate__", "__setstate__"),
    *("__getnewargs__", "__getnewargs_ex__"),
}
_FILLABLE = {object, dict, list, set, collections.OrderedDict, collections.defaultdict}
_PLAIN_ERRORS = {Exception, ValueError, RuntimeError, TypeError, KeyError, IndexError}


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
    return all(_HOOKS.isdisjoint(vars(base)) for base in cls.__mro__[:-1])


def _native_base(cls: type) -> type:
    return next(base for base in cls.__mro__ if base in _FILLABLE or not written_in_python(base))


def written_in_python(cls: type) -> bool:
    native = isinstance(vars(cls).get("__new__"), types.BuiltinFunctionType)
    return cls.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE and not native


def is_only_state(cls: type) -> bool:
    """Whether an instance is its attributes and items, with no say in how it is pickled."""
    base = _native_base(cls)
    written = [each for each in cls.__mro__ if each not in base.__mro__]
    if base is cls or not (base in _FILLABLE or base in _PLAIN_ERRORS):
        return False
    return all(written_in_python(each) and _HOOKS.isdisjoint(vars(each)) for each in written)


def forwards_attributes(cls: type) -> bool:
    """pickle asks the empty, new object for `__setstate__`, and such a `__getattr__` fails."""
    return any("__getattr__" in vars(base) for base in cls.__mro__) and is_only_state(cls)


def loading_runs_own_code(cls: Any) -> bool:
    """pickle would call its `__new__`, `__init__`, `__setitem__` or the like, at the wrong time."""
    return is_only_state(cls) and (
        _native_base(cls) is not object
        or cls.__new__ is not object.__new__
        or (cls.__setattr__ is not object.__setattr__ and hasattr(cls, "__slots__"))
    )


def reduce_by_attributes(obj: Any) -> Reduction:
    cls, base = type(obj), _native_base(type(obj))
    state = dict(namespace_of(obj))
    for each in cls.__mro__:
        for name, slot in vars(each).items():
            if isinstance(slot, types.MemberDescriptorType):
                with contextlib.suppress(AttributeError):  # an empty slot
                    state[name] = slot.__get__(obj)
    items: object = None
    if issubclass(base, dict):
        items = dict(base.items(obj))
    elif issubclass(base, (list, set)):
        items = list(base.__iter__(obj))
    elif issubclass(base, BaseException):
        items = obj.args
    contents = base, items, None if namespace_of(obj) is obj else state
    return rebuild.blank, (base, cls), contents, None, None, rebuild.fill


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
    decoder = next((part for part in parts if type(part) is io.IncrementalNewlineDecoder), None)
    if decoder is None:
        return strings[0]
    if strings != [""]:  # the other string is the text that has been decoded
        return "" if len(strings) == 2 else None
    state = decoder.getstate()
    decoder.reset()
    translated = decoder.decode("\r".encode(file.encoding), True) == "\n"
    decoder.setstate(state)
    return None if translated else ""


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
