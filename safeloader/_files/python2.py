"""Reads the strings of Python 2, which used one type for text and for bytes."""

from __future__ import annotations

import datetime
import pickle
from typing import Any, ClassVar

import numpy as np

from safeloader._files import arrays
from safeloader._torch.unpickler import PythonUnpickler

_TAKE_BYTES = (
    *(datetime.date, datetime.datetime, datetime.time),
    *(arrays.scalar, np.float64().__reduce__()[0]),
)


class Python2Unpickler(PythonUnpickler):
    """Decodes a string as text where it can, yet gives NumPy and `datetime` the bytes as they were.

    Those two take bytes in the form of Latin-1 text.
    """

    dispatch: ClassVar[dict[int, Any]] = dict(PythonUnpickler.dispatch)

    def __init__(self, source: Any, encoding: str) -> None:
        super().__init__(source, encoding=encoding)
        self._as_latin1: dict[int, tuple[str, str]] = {}  # by id of the text, which is kept

    def decode(self, data: bytes) -> str:
        try:
            text = super().decode(data)
        except UnicodeDecodeError:
            return data.decode("latin1")
        if len(text) != len(data):
            self._as_latin1[id(text)] = text, data.decode("latin1")
        return text

    def reduce(self) -> None:
        if self._as_latin1 and any(self.stack[-2] is each for each in _TAKE_BYTES):
            self._restore_bytes()
        PythonUnpickler.dispatch[pickle.REDUCE[0]](self)

    def build(self) -> None:
        if self._as_latin1 and isinstance(self.stack[-2], np.ndarray):
            self._restore_bytes()
        self.set_state()

    def set_state(self) -> None:
        """Give the state on top of the stack to the object below it."""
        PythonUnpickler.dispatch[pickle.BUILD[0]](self)

    def _restore_bytes(self) -> None:
        if isinstance(items := self.stack[-1], tuple):
            self.stack[-1] = tuple(self._as_latin1.get(id(item), (item,))[-1] for item in items)

    dispatch[pickle.REDUCE[0]] = reduce
    dispatch[pickle.BUILD[0]] = build
