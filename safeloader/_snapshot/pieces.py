"""Pickles the objects of the state that cannot be taken apart, each in a pickle of its own.

An array, a compiled pattern or a library's object with pickle hooks is such a *piece*. Since no two
pieces share a pickle, a piece that fails to pickle or to load harms no other. A piece refers to the
user's classes, functions and instances by their nodes, so these keep their identity.
"""

from __future__ import annotations

import io
import math
import pickle
import types
from collections.abc import Container
from typing import Any, NamedTuple

import torch

from safeloader._inspection.graph import Reduction, class_attribute, per_class
from safeloader._inspection.ownership import is_user_class, is_users
from safeloader._inspection.parts import CACHED_FUNCTION, base_of
from safeloader._snapshot.arrays.buffers import Arrays
from safeloader._snapshot.pickling.definitions import reduce_cache, reduce_native_class
from safeloader._snapshot.pickling.instances import reduce_sentinel
from safeloader._snapshot.pickling.packer import Packer, has_pickled_nan
from safeloader._snapshot.pickling.training import training_kind
from safeloader._snapshot.program.modules import ModuleIndex

SMALL_BYTES = 1 << 20  # a piece up to this size is always sent


class TooLarge(Exception):
    """The object is over the size limit, or is of a kind that is sent only if workers read it."""


class Pickled(NamedTuple):
    """A piece in the trainer: its pickle, and everything that the pickle refers to."""

    data: bytes
    references: list[object]
    modules: list[str]
    arrays: Arrays
    at_start: list[object]
    opens: bool  # whether loading it opens a file
    size: int  # in bytes, including its arrays


class _LimitedFile(io.BytesIO):
    """A file in memory that raises `TooLarge` rather than grow beyond `limit` bytes."""

    limit = math.inf

    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > self.limit:
            raise TooLarge
        return super().write(data)


class PiecePacker(Packer):
    """Pickles any number of objects, each as a piece of its own.

    `held` has the ids of the objects in the dataset's pickle.
    """

    sends_captured = False  # a function's node already describes its captured variables

    def __init__(
        self, modules: ModuleIndex, held: Container[int] = (), copy_devices: bool = False
    ) -> None:
        self._file = _LimitedFile()
        super().__init__(self._file, modules, copy_devices=copy_devices)
        self._held = held
        self._root: Any = None
        self._small: dict[int, tuple[object, Pickled | Exception]] = {}

    def small_piece(self, obj: object) -> Pickled:
        """Pickle an object of at most `SMALL_BYTES`, or raise `TooLarge` or `PicklingError`.

        The outcome is remembered, so each object is pickled only once.
        """
        if id(obj) not in self._small:
            try:
                self._small[id(obj)] = obj, self.piece(obj, SMALL_BYTES)
            except Exception as error:  # its traceback would keep this packer in a cycle
                failure = (
                    TooLarge() if type(error) is TooLarge else pickle.PicklingError(str(error))
                )
                self._small[id(obj)] = obj, failure
        if isinstance(result := self._small[id(obj)][1], Exception):
            raise type(result)(*result.args)
        return result

    def small_piece_anew(self, obj: object) -> tuple[bytes, list[object]]:
        """Pickle a small object without remembering it, and return its bytes and its references.

        A worker uses this to compare its own object with the trainer's piece.
        """
        pickled = self.piece(obj, SMALL_BYTES)
        return pickled.data, pickled.references

    def piece(self, obj: object, limit: float = math.inf) -> Pickled:
        """Pickle an object. Raise `TooLarge` if it takes more than `limit` bytes, with its arrays.

        Any finite limit also rules out objects that are costly to send: see `is_costly`.
        """
        pickled = self._dump(obj, limit)
        if has_pickled_nan(pickled.data):
            return _NanPiecePacker(self.modules, self._held, self.arrays.copies_devices)._dump(
                obj, limit
            )
        return pickled

    def _dump(self, obj: Any, limit: float) -> Pickled:
        file = self._file
        file.seek(0)
        file.truncate()
        file.limit, self._root = limit, obj
        self.references, self.libraries, self.at_start, self.opens = [], {}, [], False
        self.library_definitions = []
        # Wait for a held lock only if there is no limit, which means that workers read this object.
        self.handles.met_held_lock = limit < math.inf
        try:
            pickle.Pickler.dump(self, obj)
        finally:
            self.clear_memo()
            self._root, arrays = None, self.arrays.take()
        size = file.tell() + sum(size for _, size in arrays.spans)
        if size > limit or (self.at_start and limit < math.inf):
            raise TooLarge  # sending an `at_start` object would mean starting new workers
        found = self.references, [*self.libraries], arrays, self.at_start, self.opens
        return Pickled(file.getvalue(), *found, size)

    def reducer_override(self, obj: Any) -> Any:
        """Refer to the inner objects that must keep their identity, in place of copying them.

        These are a bare `object()`, the user's instances inside a small piece, and the dataset's
        objects inside a large piece.
        """
        cls, limit = type(obj), self._file.limit
        if limit < math.inf and is_costly(obj):
            raise TooLarge
        if obj is not self._root:
            is_held = id(obj) in self._held and not issubclass(cls, (type, types.FunctionType))
            is_node = limit <= SMALL_BYTES and is_user_class(cls) and base_of(cls) is not None
            if (
                (cls is object and not reduce_sentinel(obj))
                or is_node
                or (is_held and limit > SMALL_BYTES)
            ):
                return self.refer(obj)
        return super().reducer_override(obj)

    def reduce_definition(self, definition: Any) -> Reduction | None:
        if definition is self._root:  # a class that pickles in a way of its own, or a large cache
            is_cache = type(definition) is CACHED_FUNCTION
            return reduce_cache(definition) if is_cache else reduce_native_class(definition)
        return super().reduce_definition(definition)


class _NanPiecePacker(PiecePacker):
    persistent_id = Packer.position_of_nan


def is_costly(obj: Any) -> bool:
    """Whether copying this object to workers does harm, however small it is.

    That holds for what belongs to training, for a tensor whose copy would wait for its device, and
    for an object whose copy would run a library's finalizer, which may delete the trainer's files.
    """
    cls = type(obj)
    if issubclass(cls, torch.Tensor):
        return not obj.is_cpu or obj.requires_grad
    return _is_costly_class(cls) or training_kind(obj) is not None


@per_class
def _is_costly_class(cls: type) -> bool:
    is_engine = str(cls.__module__).startswith(("safeloader._engine", "safeloader._loader"))
    finalizer = class_attribute(cls, "__del__")  # the user's own are switched off in workers
    is_unsafe = type(finalizer) is types.FunctionType and not is_users(finalizer)
    return is_engine or is_unsafe or issubclass(cls, torch.utils.data.DataLoader)
