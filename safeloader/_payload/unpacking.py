"""Rebuilds a stored payload in a worker."""

from __future__ import annotations

import io
import pickle
from typing import Any, NamedTuple

import numpy as np

from safeloader._payload.arrays import locate_span
from safeloader._state import rebuild
from safeloader._transport.memory import Mapping

# The objects that this worker was given as it started, by their id in the trainer.
started_with: dict[int, object] = {}


class PayloadRef(NamedTuple):
    """Where a payload is. `places` and `pickle` are in the first file."""

    files: list[tuple[str, int]]  # path, size
    places: tuple[int, int]  # offset and length of the table of (file, offset) for each span
    pickle: tuple[int, int]  # offset, size
    buffers: list[tuple[int, int]]  # span and size of each of pickle's out-of-band buffers


def given_at_start(key: int) -> object:
    return started_with[key]


def definition(token: int, label: PayloadRef) -> Any:
    """A class or function that did not come with the dataset. It is unpacked once."""
    return rebuild.definitions[token] if token in rebuild.definitions else unpack(label)


def unpack(label: PayloadRef) -> Any:
    """The packed object. The state that its code reads is assigned on the way."""
    buffers = [Mapping(path, size, private=True).buffer for path, size in label.files]
    offset, count = label.places
    places = np.ndarray((count, 2), np.int64, buffers[0], offset).tolist()

    def locate(span: int) -> tuple[Any, int]:
        file, offset = places[span]
        return buffers[file], offset

    def view(buffer: Any, offset: int, size: int) -> memoryview:
        return memoryview(buffer).cast("B")[offset : offset + size]

    unpickler = pickle.Unpickler(
        io.BytesIO(view(buffers[0], *label.pickle)),
        buffers=[view(*locate(span), size) for span, size in label.buffers],
    )
    token = locate_span.set(locate)
    try:
        obj = unpickler.load()
        while unpickler.load() is not None:
            pass
    finally:
        locate_span.reset(token)
    return obj
