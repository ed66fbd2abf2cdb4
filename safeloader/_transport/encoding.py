"""Turns a batch into a small message in a worker, and back into a batch in the trainer.

A batch may be any picklable object. `Encoder` takes its tensors and arrays out, and pickles the
rest. The *encoded batch* is a pickle of four things:

    body      the pickled batch, with a *gap* in place of each tensor or array
    parts     an `EncodedPart` for each stretch of memory: where it is, its dtype and its shape
    gaps      for each gap in order, the index of the part that fills it, or else a `View`
    retired   the numbers of the segments that the worker has retired since its last batch

For example, `{"image": images, "first": images[0], "label": labels}` becomes:

    body      {"image": gap, "first": gap, "label": gap}
    parts     [the bytes of `images`, in a slot;  `labels`, small enough to be in the message]
    gaps      [a View of part 0,  another View of part 0,  1]

A part's bytes reach the trainer in one of three ways:

- If they are fewer than `SMALL`, they travel in the message.
- If `collate.py` stacked them into a slot, that slot is lent as it is, and nothing is copied.
- Otherwise they are copied into a slot.

`decode` makes an array over each part, and unpickles the body with those arrays in its gaps. A gap
is one of pickle's out-of-band buffers: pickle puts whatever object it is given in that place.

**The trainer never gets memory that the worker can still write to.** A `collate_fn` may keep a
tensor and change it later, which would change a batch that has been handed out. So encoding has two
steps. After `begin`, the caller drops the batch. Then `finish` looks for slots that something in
the worker still refers to, and sends a copy of each.

**Tensors that overlap stay views of one another**, and a view of a larger tensor carries only its
own elements.
"""

from __future__ import annotations

import ctypes
import io
import itertools
import pickle
import types
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import cloudpickle
import numpy as np
import torch

from safeloader._compat.cuda import SPARSE_LAYOUTS, sparse_arguments, sparse_tensor
from safeloader._compat.loading import reduce_tensor_subclass
from safeloader._transport.backends import bytes_at
from safeloader._transport.memory import merge_overlaps
from safeloader._transport.slots import SMALL, Arena, Array, Inbox, Slot, SlotRef, tensor_over

MOST_DIMENSIONS = 32  # the most that an array can have in NumPy 1
# NumPy's code for each torch dtype that is sent as a NumPy array, such as "<f4" for float32.
NUMPY_DTYPES = {
    getattr(torch, name): np.dtype(name).str
    for name in (
        *("bool", "uint8", "int8", "int16", "int32", "int64"),
        *("float16", "float32", "float64", "complex64", "complex128"),
    )
}

_NOT_ORDINARY = type, types.FunctionType, io.TextIOWrapper, np.ndarray  # see `BatchPickler`
_GAP = pickle.PickleBuffer(bytearray())
_LARGEST_MESSAGE = 1 << 16  # an encoded batch of more bytes is itself sent in a slot

# A part is (its bytes or a SlotRef, whether it is a tensor, NumPy dtype, shape, strides or None).
# The strides are in bytes. Parts are plain tuples because a batch may hold thousands.
EncodedPart = tuple[Any, bool, Any, tuple[int, ...], Any]


class View(NamedTuple):
    """Describes a tensor within a part that holds raw bytes. Offset and strides are in elements.

    It is used for tensors that share a part, and for those that NumPy cannot describe, such as a
    tensor of bfloat16.
    """

    part: int
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


# ---- Pickling ----


class TokenPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A pickler that refers to the classes and functions that the other process has already.

    cloudpickle would send a class of the user's script by value, and unpickling it would overwrite
    the receiver's own class. So each class and function is first given to `refer`, which returns a
    reduction that finds the receiver's own, or None to leave it to cloudpickle.

    It pickles indices, errors and saved states too, and not only batches.
    """

    def __init__(self, refer: Callable[[Any], Any]) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, protocol=5, buffer_callback=_is_in_band)
        self._refer = refer

    def dumps(self, obj: object) -> bytes:
        """Return the pickle of an object. Afterwards, the pickler refers to no part of it."""
        try:
            pickle.Pickler.dump(self, obj)
            return self._file.getvalue()
        finally:
            self.clear_memo()
            self.globals_ref.clear()
            self._file.seek(0)
            self._file.truncate()

    def reducer_override(self, obj: Any) -> Any:
        if obj is filled:  # nearly every batch names it, so skip the look-ups below
            return NotImplemented
        if issubclass(type(obj), (type, types.FunctionType)):
            return self._refer(obj) or super().reducer_override(obj)
        if type(obj) is io.TextIOWrapper:  # cloudpickle would send its text instead
            raise pickle.PicklingError("an open file cannot be sent to another process")
        dense = type(obj) is torch.Tensor and obj.layout is torch.strided and not obj.is_nested
        if dense and obj.untyped_storage().nbytes() > obj.nbytes:
            return filled, (obj.detach().clone(),)  # torch would send a view's whole storage
        return NotImplemented


class BatchPickler(TokenPickler):
    """A pickler that leaves a gap for each dense tensor or array, and lists those in `arrays`.

    Anything that bytes and strides cannot describe, such as a quantized tensor or an array of
    objects, is pickled in its usual way.
    """

    def __init__(self, refer: Callable[[Any], Any]) -> None:
        super().__init__(refer)
        self.arrays: list[Any] = []
        # The classes in this batch whose instances reduce themselves. A batch may hold thousands
        # of dataclasses, and searching for another reducer costs as much as pickling one.
        self._ordinary: set[type] = set()

    def dumps(self, obj: object) -> bytes:
        try:
            return super().dumps(obj)
        finally:
            self._ordinary.clear()

    def reducer_override(self, obj: Any) -> Any:
        cls = type(obj)
        if cls in self._ordinary:
            return obj.__reduce_ex__(5)
        if cls is torch.Tensor:
            return self._tensor(obj)
        if cls is np.ndarray and obj.size and obj.itemsize and not obj.dtype.hasobject:
            return self._gap(obj)
        if issubclass(cls, torch.Tensor):
            return reduce_tensor_subclass(obj) or NotImplemented
        if not (issubclass(cls, _NOT_ORDINARY) or cls in self.dispatch_table):
            self._ordinary.add(cls)
        return super().reducer_override(obj)

    def _tensor(self, tensor: torch.Tensor) -> Any:
        """Reduce a tensor to a gap, or to a call on simpler tensors that come back here in turn."""
        if is_plain(tensor):
            return self._gap(tensor)
        if tensor.requires_grad:  # its graph cannot be sent, so only a leaf still requires one
            return needing_grad if tensor.is_leaf else filled, (tensor.detach(),)
        if tensor.layout is not torch.strided:
            # torch's own way of rebuilding a sparse tensor keeps it in a list, and so its slots.
            known = tensor.is_cpu and tensor.layout in SPARSE_LAYOUTS
            return (sparse_tensor, sparse_arguments(tensor)) if known else NotImplemented
        if tensor.is_nested or tensor.is_quantized or not tensor.is_cpu:
            return NotImplemented
        if not tensor.numel():
            return empty_tensor, (tuple(tensor.shape), tensor.dtype)
        return self._gap(tensor.resolve_conj().resolve_neg())

    def _gap(self, array: Any) -> Any:
        """List a tensor or array in `arrays`, and return the reduction that leaves a gap for it."""
        self.arrays.append(array)
        return filled, (_GAP,)  # a new tuple each time, or pickle would refer to the first


def _is_in_band(buffer: pickle.PickleBuffer) -> bool:
    """Tell pickle to write every buffer into the pickle, except the one that marks a gap."""
    return buffer is not _GAP


def is_plain(value: Any) -> bool:
    """Return whether this is a host tensor that its dtype, shape, strides and bytes describe."""
    return (
        type(value) is torch.Tensor
        and value.layout is torch.strided
        and value.is_cpu
        and not (value.requires_grad or value.is_nested or value.is_quantized)
        and not (value.is_conj() or value.is_neg())
        and value.numel() > 0
    )


# ---- Encoding, in a worker ----


class Encoder:
    """Encodes a worker's batches, one at a time. `refer` is as for `TokenPickler`.

    Call `begin(batch)`, drop every reference to the batch, and then call `finish()`. If either call
    raises, the slots that it had lent are taken back.
    """

    def __init__(self, arena: Arena, refer: Callable[[Any], Any]) -> None:
        self._arena = arena
        self._pickler = BatchPickler(refer)
        self._body = b""
        self._parts: list[EncodedPart] = []
        self._gaps: list[Any] = []
        self._in_place: dict[Slot, int] = {}  # the slots lent without a copy, and each one's part

    def begin(self, batch: Any) -> None:
        """Pickle the batch, and put each of its tensors and arrays into a part."""
        self._parts, self._in_place = [], {}
        arrays = self._pickler.arrays
        try:
            # The usual batch is a list of different tensors. It needs no body: it is its gaps.
            flat = type(batch) is list and all(map(is_plain, batch))
            if flat and len({*map(id, batch)}) == len(batch):
                self._body = b""
                arrays += batch
            else:
                self._body = self._pickler.dumps(batch)
            self._gaps = [0] * len(arrays)
            for _, _, group in merge_overlaps(map(_span, arrays, itertools.count())):
                self._add_group(group, arrays)
        except BaseException:
            self._abort()
            raise
        finally:
            arrays.clear()  # or `finish` would take this list for the user's own references

    def finish(self) -> bytes | SlotRef:
        """Return the encoded batch, or a reference to the slot that holds it if it is large."""
        try:
            for slot, at in self._in_place.items():
                if slot.lease is not None:  # the worker has kept it, so the trainer gets a copy
                    ref, *layout = self._parts[at]
                    start = slot.address + ref.offset - slot.offset
                    self._parts[at] = (self._copy(start, ref.size), *layout)  # type: ignore[assignment]
                    self._arena.recall(slot.number)
            data: Any = pickle.dumps((self._body, self._parts, self._gaps, self._arena.retired), 5)
            if len(data) > _LARGEST_MESSAGE:
                data = self._copy_array(np.frombuffer(data, np.uint8), "C")
            self._arena.retired.clear()  # only now, so that after a failure the next batch tells
            return cast("bytes | SlotRef", data)
        except BaseException:
            self._abort()
            raise
        finally:
            self._body, self._parts = b"", []
            # This comes last because it may retire a segment that this batch lies in. The trainer
            # must hear of that with the next batch, when it has borrowed this one's slots.
            self._arena.end_batch()

    def _abort(self) -> None:
        """Take back the slots that were lent for a batch which will not be sent."""
        for memory, *_ in self._parts:
            if type(memory) is SlotRef:
                self._arena.recall(memory.slot)

    def _add_group(self, group: list[tuple[int, int, int]], arrays: list[Any]) -> None:
        """Add the parts for one array, or for several tensors that overlap, and fill in their gaps.

        Each member of the group is a `_span`. Tensors that overlap share one part, unless that
        part would be larger than separate copies, or one of them would be misaligned in it.
        """
        start, end, at = group[0]
        if len(group) == 1:
            array = arrays[at]
            if type(array) is np.ndarray:
                self._gaps[at] = self._add_ndarray(array)
                return
            if end - start > array.nbytes:  # the view skips elements, which need not travel
                array = array.clone()
                start, end, _ = _span(array, at)
            if array.dtype in NUMPY_DTYPES and array.ndim <= MOST_DIMENSIONS:
                self._gaps[at] = self._add_tensor(array, start, end)
            else:
                self._add_views([(start, at, array)], start, end)
            return
        members = [(begin, at, arrays[at]) for begin, _, at in group]
        start -= start % max(tensor.itemsize for _, _, tensor in members)
        end = max(end for _, end, _ in group)
        aligned = all((begin - start) % tensor.itemsize == 0 for begin, _, tensor in members)
        if aligned and end - start <= sum(tensor.nbytes for _, _, tensor in members):
            self._add_views(members, start, end)
        else:
            for member in group:
                self._add_group([member], arrays)

    def _add_ndarray(self, array: Array) -> int:
        """Add a part that holds a copy of a NumPy array, and return the part's index."""
        fortran = array.flags.fnc
        shape, dtype = array.shape, array.dtype
        if array.nbytes < SMALL:
            memory: Any = bytearray(array.tobytes("A"))  # not bytes: the array must be writable
        else:
            memory = self._copy_array(array, "F" if fortran else "C")
        strides = array.strides if fortran else None
        self._parts.append(
            (memory, False, dtype.str if dtype.isbuiltin == 1 else dtype, shape, strides)
        )
        return len(self._parts) - 1

    def _add_tensor(self, tensor: torch.Tensor, start: int, end: int) -> int:
        """Add a part for the tensor that lies between two addresses, and return its index."""
        strides = None
        if not tensor.is_contiguous():
            strides = tuple(stride * tensor.itemsize for stride in tensor.stride())
        memory = self._memory(tensor, start, end - start)
        self._parts.append((memory, True, NUMPY_DTYPES[tensor.dtype], tuple(tensor.shape), strides))
        return len(self._parts) - 1

    def _add_views(self, members: list[tuple[int, int, Any]], start: int, end: int) -> None:
        """Add a part for the raw bytes between two addresses, and a `View` for each tensor in it.

        Each member is a tensor's address, the index of its gap, and the tensor.
        """
        memory = self._memory(members[0][2], start, end - start)
        for begin, at, tensor in members:
            offset = (begin - start) // tensor.itemsize
            shape = tuple(tensor.shape)
            self._gaps[at] = View(len(self._parts), tensor.dtype, offset, shape, tensor.stride())
        self._parts.append((memory, True, "u1", (end - start,), None))

    def _memory(self, tensor: torch.Tensor, start: int, size: int) -> bytearray | SlotRef:
        """Return the bytes or the slot for the next part, which lies in this tensor's storage."""
        if size < SMALL:
            return bytearray(bytes_at(start, size))
        slot = self._arena.leased.get(tensor.untyped_storage().data_ptr())
        # A slot can be lent only once. Nor is it lent for half of its bytes or fewer, because the
        # trainer would keep all of them for as long as it kept the part.
        if slot is None or slot in self._in_place or 2 * size <= slot.size:
            return self._copy(start, size)
        self._in_place[slot] = len(self._parts)
        return self._arena.lend(slot, start - slot.address, size)

    def _copy(self, start: int, size: int) -> SlotRef:
        """Copy the bytes at an address into a slot, and lend the slot."""
        slot = self._arena.take(size)
        ctypes.memmove(slot.address, start, size)
        return self._arena.lend(slot)

    def _copy_array(self, array: Array, order: str) -> SlotRef:
        """Copy a NumPy array into a slot, in "C" or "F" order, and lend the slot."""
        slot = self._arena.take(array.nbytes)
        np.copyto(slot.view(array.shape, array.dtype, order), array)
        return self._arena.lend(slot)


def _span(array: Any, at: int) -> tuple[int, int, int]:
    """Return the addresses at which a tensor starts and ends, and `at`, the index of its gap.

    A NumPy array gets an empty span, which overlaps nothing. So each array is copied by itself.
    """
    if type(array) is np.ndarray:
        return 0, 0, at
    start = array.data_ptr()
    if array.is_contiguous():
        return start, start + array.nbytes, at
    last = sum((n - 1) * stride for n, stride in zip(array.shape, array.stride(), strict=True))
    return start, start + (last + 1) * array.itemsize, at


# ---- Decoding, in the trainer ----


def decode(encoded: bytes | SlotRef, inbox: Inbox) -> Any:
    """Make a batch from what `Encoder.finish` returned. Its large arrays stay in their slots.

    Decode each of a worker's batches exactly once, even if it is not wanted, or its slots never go
    back. Decode them in the order of sending, because a batch may bring word that the segment of
    an earlier batch has been retired.
    """
    data: Any = encoded if type(encoded) is bytes else _borrow_bytes(encoded, inbox)
    body, parts, gaps, retired = pickle.loads(data)
    for number in retired:
        inbox.remove(number)
    # Every slot is borrowed before the body is unpickled. If that fails, they still go back.
    made, borrowed = [], len(data)
    for memory, is_tensor, dtype, shape, strides in parts:
        if type(memory) is SlotRef:
            array = inbox.borrow(memory, shape, dtype, strides)
            borrowed += memory.size
        else:
            array = np.ndarray(shape, dtype, memory, 0, strides)
            if inbox.metal:
                inbox.metal.watch(array, memory)
        made.append(tensor_over(array) if is_tensor else array)
    inbox.note_batch(borrowed)
    arrays = [made[gap] if type(gap) is int else _view(gap, made) for gap in gaps]
    return pickle.loads(body, buffers=arrays) if body else arrays


def _borrow_bytes(ref: Any, inbox: Inbox) -> Array:
    """Return the bytes of an encoded batch that was too large for a message."""
    inbox.note_batch(ref.size)
    return inbox.borrow(ref, (ref.size,), np.uint8)


def _view(view: View, made: list[Any]) -> torch.Tensor:
    """Make the tensor that a `View` describes. `made` has the tensor or array of each part."""
    storage = made[view.part].untyped_storage()
    tensor = torch.empty(0, dtype=view.dtype, device="cpu")
    return tensor.set_(storage, view.offset, view.shape, view.strides)


# The picklers above name the next three functions, and unpickling calls them.


def filled(array: Any) -> Any:
    """Return the argument, which is usually the array that fills a gap.

    A reduction has to be a call, even when its argument is already the object that is wanted.
    """
    return array


def empty_tensor(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """Make a host tensor that has no elements."""
    return torch.empty(shape, dtype=dtype, device="cpu")


def needing_grad(tensor: torch.Tensor) -> torch.Tensor:
    """Make the tensor a leaf that requires a gradient, and return it."""
    return tensor.requires_grad_()
