"""The unpickler for files that are not trusted.

torch's `weights_only` reader cannot do this job: it knows only protocol 2, and can be told about
NumPy only for the whole process. Nor can the unpickler in C, which gives a state to any object.
"""

from __future__ import annotations

import pickle
import struct
from collections.abc import Callable
from typing import Any, BinaryIO, ClassVar

import numpy as np
import torch

from safeloader._files import arrays
from safeloader._files.allowed import WITH_ATTRIBUTES, Allowed, check_call
from safeloader._files.nesting import NestingGuard
from safeloader._files.opcodes import BoundedReader
from safeloader._files.problems import Refused
from safeloader._files.python2 import Python2Unpickler
from safeloader._files.streams import CHUNK
from safeloader._torch.unpickler import modern_name

_Handler = Callable[["RestrictedUnpickler"], None]


def _making_tuple(handler: _Handler) -> _Handler:
    def handle(self: RestrictedUnpickler) -> None:
        handler(self)
        self.nesting.add_tuple(self.stack[-1])

    return handle


def _calling(handler: _Handler, operands: int) -> _Handler:
    def handle(self: RestrictedUnpickler) -> None:
        check_call(self.stack[-operands], self.stack[1 - operands])
        handler(self)
        self.nesting.add_instance(self.stack[-1])

    return handle


def _setting_items(handler: _Handler, after_mark: bool) -> _Handler:
    def handle(self: RestrictedUnpickler) -> None:
        target = self.metastack[-1][-1] if after_mark else self.stack[-3]
        if type(target) is not dict and isinstance(target, torch.Tensor | np.ndarray):
            raise TypeError("a pickle does not assign to the elements of an array")
        handler(self)

    return handle


class RestrictedUnpickler(Python2Unpickler):
    """Builds only what `Allowed` lists, or what `replacement` gives for a module and a name."""

    dispatch: ClassVar[dict[int, Any]] = dict(Python2Unpickler.dispatch)

    def __init__(
        self, stream: BinaryIO, encoding: str, replacement: Callable[[str, str], Any]
    ) -> None:
        self._source = BoundedReader(stream)
        super().__init__(self._source, encoding)
        self._replacement = replacement
        self._allowed = Allowed()
        self.nesting = NestingGuard()

    def load(self) -> Any:
        try:
            result = super().load()
            self.nesting.check(result)
        except BaseException:
            self.nesting.dismantle()
            raise
        return result

    def find_class(self, module: str, name: str) -> Any:
        module, name = modern_name(module, name)
        return self._replacement(module, name) or self._allowed.find(f"{module}.{name}")

    def instantiate(self, cls: Any, args: tuple[Any, ...]) -> None:
        check_call(cls, args)
        super().instantiate(cls, args)
        self.nesting.add_instance(self.stack[-1])

    def set_state(self) -> None:
        target, state = self.stack[-2:]
        cls = type(target)
        if isinstance(target, arrays.PendingDtype):
            slot = next((key for key in reversed(self.memo) if self.memo[key] is target), -1)
            self.memo[slot] = target.finish(state)
            self.stack[-2:] = [self.memo[slot]]
        elif getattr(cls, "__setstate__", None) is np.ndarray.__setstate__:
            arrays.fill(target, self.stack.pop())
        elif cls in WITH_ATTRIBUTES and isinstance(state, dict):
            vars(target).update(self.stack.pop())
        elif self._allowed.is_registered(cls):
            super().set_state()
        else:
            raise Refused([], f"state for a {cls.__module__}.{cls.__qualname__}")

    def _bytearray(self) -> None:
        (count,) = struct.unpack("<Q", self.read(8))
        self._source.expect(count)
        data = bytearray(count)
        for start in range(0, count, CHUNK):  # in pieces, or a large array would be held twice
            piece = self.read(min(CHUNK, count - start))
            data[start : start + len(piece)] = piece
        self.stack.append(data)


_handlers = RestrictedUnpickler.dispatch
_handlers[pickle.BYTEARRAY8[0]] = RestrictedUnpickler._bytearray
for (_code,) in (pickle.TUPLE, pickle.TUPLE1, pickle.TUPLE2, pickle.TUPLE3):
    _handlers[_code] = _making_tuple(_handlers[_code])
for (_code,), _operands in ((pickle.REDUCE, 2), (pickle.NEWOBJ, 2), (pickle.NEWOBJ_EX, 3)):
    _handlers[_code] = _calling(_handlers[_code], _operands)
for (_code,), _after_mark in ((pickle.SETITEM, False), (pickle.SETITEMS, True)):
    _handlers[_code] = _setting_items(_handlers[_code], _after_mark)
