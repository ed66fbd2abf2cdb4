"""Reads one pickle, building either anything or only tensors, arrays and plain containers.

torch's `weights_only` reader supplies the list of what a tensor needs. It cannot do the reading:
it knows only protocol 2, and can be told about NumPy only for the whole process.
"""

from __future__ import annotations

import _compat_pickle
import builtins
import collections
import functools
import pickle
import pickletools
import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, BinaryIO, ClassVar, cast

import numpy as np
import torch

from safeloader._files import arrays
from safeloader._files.kinds import size_of
from safeloader._files.problems import Damaged, Problem, Refused, Unbuildable
from safeloader._torch.serialization import registered_globals, storage_kind, tensor_globals

_BUILT_IN = "bool bytes dict Ellipsis float frozenset int list range slice str tuple"


@dataclass(frozen=True)
class Rules:
    trusted: bool
    checksummed: bool  # the bytes are known to be those that were written
    replacements: Mapping[str, Any]  # by full name
    encoding: str = "utf-8"  # of strings from Python 2


def unpickle(
    stream: BinaryIO, rules: Rules, persistent_load: Callable[[Any], Any] | None = None
) -> Any:
    """The pickle at the stream's position, which ends up just after it."""
    start = stream.tell()
    unpickler: Any = (_Trusting if rules.trusted else _Restricted)(stream, rules)
    if persistent_load is not None:
        unpickler.persistent_load = persistent_load
    try:
        return unpickler.load()
    except (Damaged, torch.OutOfMemoryError):
        raise
    except Exception as error:
        if not rules.checksummed and (flaw := _flaw(stream, start)):
            raise Damaged(flaw) from error
        if isinstance(error, Problem | MemoryError | OSError) or "allocate memory" in str(error):
            raise
        if rules.trusted and not isinstance(error, pickle.UnpicklingError):
            raise  # from the code of what is being built
        raise (Unbuildable if rules.checksummed else Damaged)(error) from error


def _flaw(stream: BinaryIO, start: int) -> Exception | None:
    """What is wrong with the pickle's structure, found without building anything."""
    stream.seek(start)
    try:
        collections.deque(pickletools.genops(cast(BinaryIO, _Bounded(stream))), maxlen=0)
    except (ValueError, EOFError) as error:
        return error
    return None


class _Bounded:
    """Fails a read past the end before memory is set aside for a length that is nonsense."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self._size = size_of(stream)
        self.readline = stream.readline

    def read(self, count: int) -> bytes:
        if count > 256:
            self.expect(count)
        data = self._stream.read(count)
        if len(data) < count:
            raise EOFError("the pickle ends early")
        return data

    def expect(self, count: int) -> None:
        if count > self._size:
            raise EOFError("the pickle ends early")


def _replacement(module: str, name: str, rules: Rules) -> Any:
    return rules.replacements.get(f"{module}.{name}") or storage_kind(module, name)


class _Trusting(pickle.Unpickler):
    def __init__(self, stream: BinaryIO, rules: Rules) -> None:
        super().__init__(stream, encoding=rules.encoding)
        self._rules = rules

    def find_class(self, module: str, name: str) -> Any:
        module = "torch._tensor" if module == "torch.tensor" else module  # renamed in torch 1.9
        return _replacement(module, name, self._rules) or super().find_class(module, name)


class _Restricted(pickle._Unpickler):
    """The pure-Python reader, as only it lets a subclass say which objects may be given a state."""

    dispatch: ClassVar[dict[int, Any]] = dict(pickle._Unpickler.dispatch)
    stack: list[Any]
    memo: dict[int, Any]
    read: Callable[[int], bytes]

    def __init__(self, stream: BinaryIO, rules: Rules) -> None:
        self._source = _Bounded(stream)
        super().__init__(self._source, encoding=rules.encoding)
        self._rules = rules

    @functools.cached_property
    def _registered(self) -> dict[str, Any]:
        return registered_globals()

    def find_class(self, module: str, name: str) -> Any:
        renamed = _compat_pickle.IMPORT_MAPPING.get(module, module), name
        module, name = _compat_pickle.NAME_MAPPING.get((module, name), renamed)
        if (found := _replacement(module, name, self._rules)) is not None:
            return found
        full_name = f"{module}.{name}"
        allowed = _always_allowed() if full_name in _always_allowed() else self._registered
        if full_name not in allowed:
            raise Refused(full_name)
        return allowed[full_name]

    def _build(self) -> None:
        target, state = self.stack[-2:]
        if isinstance(target, arrays.PendingDtype):
            slot = next((key for key in reversed(self.memo) if self.memo[key] is target), -1)
            self.memo[slot] = target.finish(state)
            self.stack[-2:] = [self.memo[slot]]
        elif type(target) is np.ndarray:
            arrays.fill(target, self.stack.pop())
        elif type(target) is collections.OrderedDict or self._is_registered(target):
            pickle._Unpickler.dispatch[pickle.BUILD[0]](cast(Any, self))
        else:
            raise Refused(f"state for a {type(target).__module__}.{type(target).__qualname__}")

    def _is_registered(self, target: object) -> bool:
        return any(type(target) is cls for cls in self._registered.values())

    def _bytearray(self) -> None:
        (count,) = struct.unpack("<Q", self.read(8))
        self._source.expect(count)
        data = bytearray(count)
        for start in range(0, count, 1 << 20):  # in pieces, or a large array would be held twice
            piece = self.read(min(1 << 20, count - start))
            data[start : start + len(piece)] = piece
        self.stack.append(data)

    dispatch[pickle.BUILD[0]] = _build
    dispatch[pickle.BYTEARRAY8[0]] = _bytearray


@functools.cache
def _always_allowed() -> dict[str, Any]:
    return {
        **tensor_globals(),
        **arrays.GLOBALS,
        **{f"builtins.{name}": getattr(builtins, name) for name in _BUILT_IN.split()},
        "collections.defaultdict": collections.defaultdict,
        "collections.deque": collections.deque,
    }
