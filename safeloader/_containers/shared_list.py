"""`SharedList` keeps many records in one buffer, which all workers map.

Each item is pickled by itself, once. The buffer holds those pickles, and after them a table of
64-bit offsets that says where each begins and where the last one ends:

    | item 0 | item 1 | ... | padding | offset 0 | offset 1 | ... | end |

Reading an item unpickles its slice. A large buffer is a shared file, which workers map as it is.
A small one is an ordinary array, and travels as the dataset's other arrays do.
"""

from __future__ import annotations

import array
import io
import math
import mmap
import operator
import os
import pickle
import types
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, SupportsIndex, TypeVar, overload

import numpy as np
import torch

from safeloader._inspection.values import RANDOM_GENERATORS, is_dense
from safeloader._transport.backends import bytes_at
from safeloader._transport.memory import MemoryMap, SharedFile

_T = TypeVar("_T", covariant=True)
_State = tuple[Any, int, list[Any], dict[str, Any]]
_ATOMS = frozenset({str, bytes, int, bool, type(None)})
_KEPT_APART = (type, types.FunctionType, *RANDOM_GENERATORS, np.random.BitGenerator)
_OWN_FILE = 1 << 20  # bytes: a smaller list is not worth a descriptor, and travels as an array


class SharedList(Sequence[_T]):
    """A read-only sequence of which all workers share one copy.

    Use it for millions of paths or records, which a list would copy to each worker in each epoch.
    Items are pickled once, so each access gives a new copy, and a slice gives a list.
    A random generator that an item refers to is not copied, so it advances as it does in a list.

    Args:
        items: Any iterable of picklable items. It is read once.

    Raises:
        pickle.PicklingError: An item cannot be pickled. The message gives its position.

    Example:
        self.samples = safeloader.SharedList((path, label) for path, label in scan(root))
        path, label = self.samples[index]
    """

    __module__ = "safeloader"
    __slots__ = (
        "__dict__",
        "__weakref__",
        "_bytes",
        "_definitions",
        "_file",
        "_memory",
        "_offsets",
    )
    _file: tuple[SharedFile, int] | None  # with the id of the process that owns it

    def __init__(self, items: Iterable[_T] = ()) -> None:
        encoded, count, definitions = _encode(items)
        memory: Any
        if len(encoded) >= _OWN_FILE:
            memory = SharedFile(len(encoded))
            memory.write(0, encoded)
        else:
            memory = np.array(encoded)
        self.__setstate__((memory, count, definitions, {}))
        self._memory[:: mmap.PAGESIZE].sum()  # or a page would count as private to its only reader
        if isinstance(memory, SharedFile):
            self._file = memory, os.getpid()

    def __getstate__(self) -> _State:
        return self._memory, len(self), self._definitions, vars(self)

    def __setstate__(self, state: _State) -> None:
        memory, count, self._definitions, attributes = state
        if isinstance(memory, SharedFile):
            memory = np.frombuffer(MemoryMap(memory, private=True).buffer, np.uint8)
        self._memory = memory
        vars(self).update(attributes)  # those of a subclass
        self._bytes = memoryview(self._memory)
        self._offsets = self._bytes[-8 * (count + 1) :].cast("B").cast("q")
        self._file = None

    def __len__(self) -> int:
        return len(self._offsets) - 1

    @overload
    def __getitem__(self, index: SupportsIndex) -> _T: ...

    @overload
    def __getitem__(self, index: slice) -> list[_T]: ...

    def __getitem__(self, index: SupportsIndex | slice) -> Any:
        if isinstance(index, slice):
            return [self._load(at) for at in range(len(self))[index]]
        at, count = operator.index(index), len(self)
        if not -count <= at < count:
            raise IndexError(f"index {at} is out of range for a SharedList of {count} items")
        return self._load(at % count)

    def __iter__(self) -> Iterator[_T]:
        return map(self._load, range(len(self)))

    def __repr__(self) -> str:
        return f"<SharedList of {len(self)} items>"

    @staticmethod
    def _tensor(data: bytearray, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
        """Rebuild a tensor of an item. Stored lists name this method, so it must stay."""
        return torch.frombuffer(data, dtype=dtype).view(shape).clone()

    _tensor.__func__.__module__ = "safeloader"  # type: ignore[attr-defined]

    def _load(self, at: int) -> Any:
        record = self._bytes[self._offsets[at] : self._offsets[at + 1]]
        if not self._definitions:
            return pickle.loads(record)
        return _ItemUnpickler(record, self._definitions).load()


def reduce_shared_list(items: SharedList[Any]) -> tuple[Any, ...] | None:
    """Reduce a list so that a worker maps its file.

    This returns None if the list has no file, or if another process owns the file, as after a fork.
    The list is then pickled with its buffer as an array.
    """
    if items._file is None or items._file[1] != os.getpid():
        return None
    return object.__new__, (type(items),), (items._file[0], *items.__getstate__()[1:])


class _ItemPickler(pickle.Pickler):
    """Pickles items, but lists in `definitions` the objects that a copy could not stand in for.

    An item refers to such an object by its position in the list, and the list reaches workers as
    the rest of the dataset does. So a local class travels by value, `np.nan` keeps its identity,
    and a global random generator becomes the worker's own. A generator inside an item's pickle
    would start from the same state at each access, and give the same draw every time.
    """

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, 5)
        self.definitions: list[Any] = []
        self._positions: dict[int, int] = {}

    def persistent_id(self, obj: object) -> int | None:
        if obj is np.nan or obj is math.nan or issubclass(type(obj), _KEPT_APART):
            if id(obj) not in self._positions:
                self._positions[id(obj)] = len(self.definitions)
                self.definitions.append(obj)
            return self._positions[id(obj)]
        return None

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is not torch.Tensor or not is_dense(obj) or not obj.numel():
            return NotImplemented
        packed = obj.contiguous()  # torch would save all of a view's storage, and slowly
        data = bytearray(bytes_at(packed.data_ptr(), packed.nbytes))
        return SharedList._tensor, (data, obj.dtype, tuple(obj.shape))


class _ItemUnpickler(pickle.Unpickler):
    """Loads one item, and looks up the objects that `_ItemPickler` kept out of its pickle."""

    def __init__(self, record: memoryview, definitions: list[Any]) -> None:
        super().__init__(io.BytesIO(record))
        self._definitions = definitions

    def persistent_load(self, position: int) -> Any:
        return self._definitions[position]


def _encode(items: Iterable[object]) -> tuple[memoryview, int, list[Any]]:
    """Pickle the items. Return the buffer, the number of items, and the objects kept apart."""
    file, offsets = io.BytesIO(), array.array("q", [0])
    pickler = _ItemPickler(file)
    for item in items:
        try:
            if type(item) in _ATOMS:
                file.write(pickle.dumps(item, 5))
            else:
                pickler.memo = {}  # `clear_memo` would take as long as the largest item did
                pickler.dump(item)
        except (pickle.PicklingError, TypeError, AttributeError, ValueError, RuntimeError) as error:
            raise pickle.PicklingError(
                f"Item {len(offsets) - 1} of the SharedList cannot be pickled: {error}. "
                "Fix: keep plain values in it, such as a path in place of an open file."
            ) from error
        offsets.append(file.tell())
    file.write(bytes(-file.tell() % 8))
    file.write(offsets)
    return file.getbuffer(), len(offsets) - 1, pickler.definitions
