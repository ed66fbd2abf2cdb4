"""Keeps the bytes of arrays and tensors out of the pickle.

An array in private memory is listed as a *span*, which is an address and a size. The pickle holds
only the span's number, and `store` copies the bytes into shared memory.

Memory that is already shared, or maps a file, is not copied. The pickle names its *source*, such as
the file, and the worker maps that again.
"""

from __future__ import annotations

import contextvars
import copy
import mmap
import pickle
from collections.abc import Callable
from multiprocessing.shared_memory import SharedMemory
from typing import Any

import numpy as np
import torch

from safeloader._compat.loading import typed_storage, untyped_storage
from safeloader._inspection.graph import Reduction
from safeloader._inspection.parts import set_attributes
from safeloader._inspection.values import is_dense
from safeloader._snapshot.arrays.origins import MappedFile, Origins
from safeloader._snapshot.handles.spawning import AtStart
from safeloader._transport.backends import bytes_at, uses_proc
from safeloader._transport.memory import format_bytes

_COPIED_BY_WORKERS = 1024  # bytes: so small a tensor gains nothing from sharing, and can be resized
_PRIVATE_BASES = type(None), bytes, bytearray

Span = tuple[int, int]  # address, size

# While a worker unpickles: span number -> (buffer, offset in it).
locate_span: contextvars.ContextVar[Callable[[int], tuple[Any, int]]] = contextvars.ContextVar(
    "locate_span"
)


class Arrays:
    """Reduces the arrays and tensors of one pickle, and lists the memory that they need."""

    def __init__(self, copy_devices: bool) -> None:
        self.copies_devices = copy_devices  # not worth it for a pickle that nobody will load
        # Whether every tensor is pickled as a view of its storage, which other pickles may share.
        self.by_storage = False
        self._origins = Origins(uses_proc())
        self._start_anew()

    def _start_anew(self) -> None:
        self.spans: list[Span] = []
        self.buffer_spans: list[int] = []  # the numbers of the spans of out-of-band buffers
        self.owners: list[object] = []  # keep the spans alive
        self.plain: list[object] = []  # arrays and tensors that any pickler can send
        self.shared_owners: list[object] = []  # keep alive the descriptors that workers open
        self.lost_sharing: list[int] = []  # the sizes of shared arrays that had to be copied
        self.met_device = False  # whether any tensor was on a device, such as a GPU
        self._forms: dict[object, object] = {}  # equal layouts are one object, and pickled once
        # By a storage's id: the tensor that is pickled with the storage's bytes, or None if the
        # storage was met first, and is pickled by itself.
        self._carriers: dict[int, Any] = {}

    def take(self) -> Arrays:
        """Return what has been listed so far, and start again for another pickle."""
        taken = copy.copy(self)
        self._start_anew()
        return taken

    def extend(self, other: Arrays) -> None:
        """Add the memory of another pickle, whose spans then follow these."""
        self.spans += other.spans
        self.owners += other.owners
        self.shared_owners += other.shared_owners
        self.lost_sharing += other.lost_sharing
        self.met_device |= other.met_device

    def ndarray(self, array: np.ndarray[Any, Any]) -> Reduction | None:
        """Reduce an array to its memory and layout, or return None to leave it to NumPy."""
        cls, dtype, flags = type(array), array.dtype, array.flags
        size, before = array.nbytes, 0
        if dtype.hasobject or not size or not (cls is np.ndarray or _is_plain(cls)):
            return None
        # A strided view needs all the bytes from its lowest element to its highest. With negative
        # strides, `before` of those bytes lie before its first element.
        if not flags.forc:
            steps = [(n - 1) * step for n, step in zip(array.shape, array.strides, strict=True)]
            before = -sum(step for step in steps if step < 0)
            size = sum(map(abs, steps)) + array.itemsize
        root: Any = array
        while isinstance(root.base, np.ndarray):
            root = root.base
        private = type(root.base) in _PRIVATE_BASES
        address = array.ctypes.data - before
        source, offset = self._memory(array, address, size, None if private else root)
        if source is None and not private and _is_writable_mapping(root) and not uses_proc():
            self.lost_sharing.append(size)
        layout = before, array.shape, dtype, array.strides, flags.writeable
        if cls is np.ndarray:
            self.plain.append(array)
            return _array, (cls, source, offset, layout)
        state = {k: v for k, v in getattr(array, "__dict__", {}).items() if k != "_mmap"} or None
        return _array, (cls, source, offset, layout), state, None, None, set_attributes

    def tensor(self, tensor: torch.Tensor) -> Reduction | None:
        """Reduce a dense host tensor to a single call, where torch's own pickle takes four.

        The first tensor that uses a private storage is pickled with that storage's span. Later
        tensors on the same storage become views, so they share memory in a worker too. Return None
        for a tensor that is not `is_dense`.
        """
        if not is_dense(tensor):
            return None
        self.plain.append(tensor)
        storage = tensor.untyped_storage()
        layout = tensor.dtype, tuple(tensor.shape), tensor.stride(), tensor.storage_offset()
        size = storage.nbytes()
        count, rest = divmod(size, tensor.itemsize)
        if self.by_storage or id(storage) in self._carriers or rest or not count:
            return _view, (storage, *layout)
        is_own = storage.resizable() and not storage.is_shared()
        if not is_own and self._origins.find(storage, storage.data_ptr()):
            return _view, (storage, *layout)
        self._carriers[id(storage)] = tensor
        span = self._copy(storage, storage.data_ptr(), size)
        form = count, is_own and size <= _COPIED_BY_WORKERS, *layout
        return _tensor, (span, self._forms.setdefault(form, form))

    def carried_storages(self) -> list[torch.UntypedStorage]:
        """The storages whose bytes went with a tensor, so that pickle itself has not seen them."""
        return [x.untyped_storage() for x in self._carriers.values() if x is not None]

    def typed_storage(self, storage: Any) -> Reduction:
        return typed_storage, (untyped_storage(storage), storage.dtype)

    def storage(self, storage: torch.UntypedStorage) -> Reduction:
        """Reduce a storage to its memory. A storage on a device is sent as a copy on the host."""
        if storage.device.type != "cpu":
            self.met_device = True
            return _same, (storage.cpu() if self.copies_devices else None,)
        if not storage.nbytes():
            return torch.UntypedStorage, ()
        if (carrier := self._carriers.setdefault(id(storage), None)) is not None:
            return _storage_of, (carrier,)
        size = storage.nbytes()
        holder = None if storage.resizable() and not storage.is_shared() else storage
        is_copied = holder is None and size <= _COPIED_BY_WORKERS
        return _storage, (*self._memory(storage, storage.data_ptr(), size, holder), size, is_copied)

    def out_of_band(self, buffer: pickle.PickleBuffer) -> bool:
        """List a buffer of a library such as Arrow as a span. This is pickle's `buffer_callback`.

        It returns True only for an empty buffer, which then stays in the pickle.
        """
        view = np.frombuffer(buffer.raw(), np.uint8)
        if view.size:
            self.buffer_spans.append(self._copy(view, view.ctypes.data, view.size))
        return not view.size

    def _memory(self, owner: object, address: int, size: int, holder: Any) -> tuple[Any, int]:
        """Decide how a worker gets `size` bytes at `address`, which belong to `owner`.

        If the worker can map the same memory, return its source and the offset in that source.
        Otherwise list the bytes to be copied, and return None and the number of their span.

        `holder` is the array or storage of which `owner` is a view, or `owner` itself. It is None
        if the memory is known to be private.
        """
        is_array = isinstance(holder, np.ndarray)
        start = holder.ctypes.data if is_array else address
        origin = None if holder is None else self._origins.find(holder, start)
        if origin is not None:
            source, offset = origin
            if source is not None:
                self.shared_owners.append(owner)
                by_name = isinstance(source, (MappedFile, SharedMemory))
                return source if by_name else AtStart(source), offset + address - start
            self.lost_sharing.append(size)
        return None, self._copy(owner, address, size)

    def _copy(self, owner: object, address: int, size: int) -> int:
        """List memory that `store` is to copy, and return the number of its span."""
        self.owners.append(owner)
        self.spans.append((address, size))
        return len(self.spans) - 1

    def differences(self) -> list[str]:
        return [
            f"An array of {format_bytes(size)} is in shared memory that workers cannot open, such "
            "as mmap.mmap(-1, ...), so they and the main process would not see each other's "
            "writes. Fix: use tensor.share_memory_(), multiprocessing.shared_memory or a "
            'np.memmap, or pass pickling="quiet" to give workers a copy.'
            for size in self.lost_sharing[:1]
        ]


def _is_plain(cls: type) -> bool:
    """Whether an array of this class is its memory and its attributes, and nothing more."""
    hooks = "__reduce__", "__reduce_ex__", "__setstate__"
    return cls is np.ma.MaskedArray or all(
        getattr(cls, hook) is getattr(np.ndarray, hook) for hook in hooks
    )


def _is_writable_mapping(root: Any) -> bool:
    """Whether an array is a writable view of a bare `mmap`, as opposed to a `np.memmap`."""
    owner = root.base.obj if type(root.base) is memoryview else root.base
    return type(owner) is mmap.mmap and root.flags.writeable and not isinstance(root, np.memmap)


def _locate(source: Any, offset: int) -> tuple[Any, int]:
    """In a worker, turn what `Arrays._memory` returned into a buffer and an offset in it."""
    if source is None:
        return locate_span.get()(offset)
    if isinstance(source, SharedMemory):
        return np.asarray(_Held(source, np.frombuffer(source.buf or b"", np.uint8))), offset
    if isinstance(source, torch.UntypedStorage):
        view = np.frombuffer(bytes_at(source.data_ptr(), source.nbytes()), np.uint8)
        return np.asarray(_Held(source, view)), offset
    return source, offset


class _Held:
    """Exposes the memory of `view` as writable, and keeps `owner` alive while arrays use it."""

    def __init__(self, owner: object, view: np.ndarray[Any, Any]) -> None:
        self.owner = owner
        self.__array_interface__ = {**view.__array_interface__, "data": (view.ctypes.data, False)}


def _array(cls: Any, source: Any, offset: int, layout: tuple[Any, ...]) -> Any:
    """In a worker, rebuild the array that `Arrays.ndarray` reduced, without copying its bytes."""
    before, shape, dtype, strides, writeable = layout
    buffer, start = _locate(source, offset)
    array = np.ndarray.__new__(cls, shape, dtype, buffer, start + before, strides)
    if not writeable:
        array.flags.writeable = False
    if isinstance(array, np.memmap) and isinstance(buffer, mmap.mmap):
        vars(array)["_mmap"] = buffer
    return array


def _tensor(span: int, form: tuple[Any, ...]) -> torch.Tensor:
    """In a worker, rebuild a tensor on its span. `form` holds the storage's size and the layout."""
    count, is_copied, dtype, shape, strides, offset = form
    buffer, start = locate_span.get()(span)
    flat = torch.frombuffer(buffer, dtype=dtype, count=count, offset=start)
    flat = flat.clone() if is_copied else flat
    is_flat = strides == (1,) and shape[0] == count
    return flat if is_flat else flat.as_strided_(shape, strides, offset)


def _view(
    storage: Any, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...], offset: int
) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, offset, shape, strides)


def _same(value: Any) -> Any:
    return value


def _storage_of(tensor: torch.Tensor) -> torch.UntypedStorage:
    return tensor.untyped_storage()


def _storage(source: Any, offset: int, size: int, is_copied: bool) -> torch.UntypedStorage:
    """In a worker, rebuild a storage on shared or mapped memory, or as a resizable copy."""
    if isinstance(source, torch.UntypedStorage) and (offset, size) == (0, source.nbytes()):
        return source
    buffer, start = _locate(source, offset)
    view = np.frombuffer(buffer, np.uint8, size, start)
    flat = torch.from_numpy(np.asarray(_Held(view, view)))
    return (flat.clone() if is_copied else flat).untyped_storage()
