"""`safeloader.save`: writes a `torch.save` file that opens anywhere, and never spoils the old file.

1. `_Survey` pickles the object to nowhere, to list its tensors.
2. `_Trimmer` plans a host storage for each of them. `torch.save` alone writes a view's whole
   storage, so that one row of a large matrix costs the whole matrix. All of the tensors must be
   known first, because those that share memory, such as tied weights, must go on sharing it.
3. `torch.save` runs with a pickler that swaps each tensor for its trimmed twin. The
   caller's object is never changed.
4. For a path, the bytes go to a draft, which then replaces the old file (`drafts.py`).
"""

from __future__ import annotations

import errno
import io
import math
import os
import pickle
import types
from collections import defaultdict
from collections.abc import Iterable
from typing import IO, Any, NamedTuple, cast

import numpy as np
import torch

from safeloader._checkpoint.drafts import replacing
from safeloader._checkpoint.load_errors import this_call
from safeloader._compat.cuda import is_wrapper
from safeloader._device.walk import attributes
from safeloader._inspection import graph, parts
from safeloader._interrupts import raise_if_from_handler
from safeloader._transport.memory import merge_overlaps

_PROTOCOL = 2  # the only one that torch.load reads by default


def save(obj: object, file: str | os.PathLike[str] | IO[bytes]) -> None:
    """Write an ordinary `torch.save` file that opens on any machine.

    Tensors are saved on the host, and views without the rest of their storage. A leaf tensor keeps
    `requires_grad`, and any other is detached. Tied weights stay tied. `obj` is not changed.

    Args:
        obj: Anything that pickle can write.
        file: A path, which is replaced in one step once the data is on the disk, or a binary
            file object, which is written to and flushed.

    Raises:
        OSError: It could not be written, and any old file is unchanged. On Windows this is a
            `PermissionError` if another program keeps the old file open.
        pickle.PicklingError: A part of `obj` cannot be pickled. The message gives its path.

    Example:
        >>> safeloader.save({"model": model.state_dict(), "step": step}, "run.pt")
    """
    if isinstance(file, str | os.PathLike):
        path = os.fsdecode(file)
        try:
            with replacing(path) as stream:
                _write(obj, stream)
        except OSError as error:
            if error.errno is None:
                raise
            # Name the user's path and not the draft. A fix comes on a second line.
            cause, _, fix = str(error.strerror).partition("\n")
            reason = f"{cause}; nothing was saved, and any old file is unchanged"
            reason += fix and f". {fix}"
            raise OSError(error.errno, reason, path) from error
    elif hasattr(file, "write") and not isinstance(file, io.TextIOBase):
        _write(obj, file)
    else:
        raise TypeError(
            f"save takes a path or a binary file object second, not {type(file).__name__}. "
            'Fix: call save(obj, file), and open files with "wb".'
        )


def _write(obj: object, stream: IO[bytes]) -> None:
    """Write the object to a stream with `torch.save`, with every tensor made portable."""
    trimmer = _Trimmer(_Survey().tensors_in(obj))

    class Pickler(pickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            # A `Parameter` pickles itself as its plain `data`, which is swapped in its turn.
            if not isinstance(value, torch.Tensor) or torch.nn.Parameter in type(value).__mro__:
                return NotImplemented
            return _portable(value, trimmer).__reduce_ex__(_PROTOCOL)

    module = types.SimpleNamespace(__name__="pickle", Pickler=Pickler)
    sink = _Sink(stream)
    try:
        torch.save(obj, cast(IO[bytes], sink), pickle_module=module, pickle_protocol=_PROTOCOL)
    finally:
        # `Pickler` refers to the trimmer, and a class lives until the next garbage collection.
        trimmer.clear()
        if sink.failure is not None:
            raise sink.failure from None


def _portable(tensor: torch.Tensor, trimmer: _Trimmer) -> torch.Tensor:
    """Return the tensor to save in place of this one: detached, on the host, and trimmed.

    It keeps the tensor's class and its Python attributes, and `requires_grad` if it is a leaf.
    """
    is_learned = tensor.requires_grad and tensor.is_leaf
    if _is_dense(tensor):
        result = trimmer.trimmed(_plain(tensor))
        if type(tensor) is not torch.Tensor:
            result = result.as_subclass(type(tensor))
    elif is_wrapper(tensor):
        # A subclass that wraps other tensors, and has no memory of its own to trim.
        if tensor.is_cpu and tensor.is_leaf:
            return tensor
        return tensor.detach().cpu().requires_grad_(is_learned)
    else:
        # The parts of a sparse or nested tensor are dense, and are trimmed in their turn.
        result = tensor.detach() if tensor.is_meta else tensor.detach().cpu()
        if result.is_quantized and result.untyped_storage().nbytes() > result.nbytes:
            result = result.clone()
    for name, value in attributes(tensor).items():
        object.__setattr__(result, name, value)
    return result.requires_grad_() if is_learned else result


def _is_dense(tensor: torch.Tensor) -> bool:
    """Whether the tensor is an ordinary strided view of a storage, and so can be trimmed."""
    return (
        not is_wrapper(tensor)
        and not torch.nn.parameter.is_lazy(tensor)
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)
        and tensor.device.type not in ("xla", "lazy")  # these have no storage
    )


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    """Return a view of the tensor without its subclass or its autograd history."""
    return tensor.as_subclass(torch.Tensor).detach()


class _Survey(pickle.Pickler):
    """A pickler that writes nothing, and collects each dense tensor that it meets.

    Pickling finds exactly what `torch.save` will, including tensors that a `__reduce__` hands out.
    """

    def __init__(self) -> None:
        super().__init__(types.SimpleNamespace(write=len), protocol=pickle.HIGHEST_PROTOCOL)
        self._tensors: list[torch.Tensor] = []
        self._last: object = None  # the last object that was met, at which a failure happened

    def tensors_in(self, obj: object) -> list[torch.Tensor]:
        """Return the object's dense tensors, or raise an error that names what cannot be saved."""
        try:
            self.dump(obj)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise_if_from_handler(error)
            last, nodes = self._last, graph.walk({"obj": obj}, lambda x: parts.edges_of(x.obj))
            paths = (node.path() for node in nodes if node.obj is last or type(node.obj) is last)
            raise pickle.PicklingError(
                f"{this_call()}save cannot pickle {next(paths, 'a part of obj')}, so nothing was "
                f"saved: {error}\nFix: leave it out, as by saving a state_dict() in place of its "
                "object. Or, for a lambda or a local function or class, define it by name at the "
                "top level of a module."
            ) from error
        return self._tensors

    def reducer_override(self, value: Any) -> Any:
        self._last = value
        if isinstance(value, torch.Tensor):
            if _is_dense(value):
                self._tensors.append(_plain(value))
            return tuple, ()  # an empty tuple is pickled instead, so no data is copied
        is_bulk = isinstance(value, np.ndarray) and not value.dtype.hasobject
        return (tuple, ()) if is_bulk or torch.is_storage(value) else NotImplemented


class _Sink:
    """The file object that `torch.save` writes to, in front of the real stream.

    It repeats a write that the stream took only part of. It also keeps a write's error in `failure`
    for `_write` to raise, because torch would hide an error such as a full disk behind one of its
    own.
    """

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self.failure: BaseException | None = None

    def write(self, data: Any) -> None:
        rest = memoryview(data).cast("B")
        try:
            while rest and self.failure is None:
                written: int | None = self._stream.write(rest)
                if written is None and not isinstance(self._stream, io.RawIOBase):
                    break  # a writer that reports no count takes everything
                if not written:
                    raise BlockingIOError(errno.EAGAIN, "the file object accepts no more data")
                rest = rest[written:]
        except BaseException as error:
            self.failure = error

    def flush(self) -> None:
        if self.failure is None and hasattr(self._stream, "flush"):
            self._stream.flush()


# ---- Trimming views ----


class _Footprint(NamedTuple):
    """The elements of a storage that a view covers.

    The order of the axes, and axes that repeat one element, make no difference. So `x`, `x.T` and
    `x.expand(3, -1, -1)` have equal footprints.
    """

    start: int
    strides: tuple[int, ...]  # descending
    sizes: tuple[int, ...]

    @classmethod
    def of(cls, tensor: torch.Tensor) -> _Footprint:
        axes = _moving_axes(tensor)
        strides, sizes = tuple(map(tensor.stride, axes)), tuple(map(tensor.size, axes))
        return cls(int(tensor.storage_offset()), strides, sizes)

    @property
    def end(self) -> int:
        """The position in the storage just after the last element."""
        steps = zip(self.strides, self.sizes, strict=True)
        return self.start + 1 + sum(stride * (size - 1) for stride, size in steps)

    def within(self, flat: torch.Tensor, origin: int) -> torch.Tensor:
        """Return these elements as a view of `flat`, which holds the storage from `origin` on."""
        return flat.as_strided(self.sizes, self.strides, self.start - origin)


_Key = tuple[torch.device, int, int, torch.dtype]  # a storage's device, address, bytes and dtype


class _Trimmer:
    """Gives each dense tensor a host storage that holds no more than is needed.

    Views of one storage whose address ranges overlap form a *run*, as `x[0:6]` and `x[4:10]` do. A
    run is saved as one storage, from its first element to its last, so that its views still share
    memory when they are loaded.

    The exception is a run that has gaps and in which no element is used twice, such as the columns
    `x[:, 0]` and `x[:, 1]` of a wide matrix. Each of those views is *packed*: copied to a
    contiguous storage of its own.
    """

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        """Plan the storages for these tensors, which must be plain, dense and detached."""
        # The host memory in which each footprint is saved, with the footprint's axes.
        self._placements: dict[tuple[_Key, _Footprint], torch.Tensor] = {}
        self._storages: list[torch.UntypedStorage] = []  # kept, so that no address is used again
        self._dtypes: dict[int, torch.dtype] = {}  # the dtype under which each address is saved
        groups: defaultdict[_Key, list[torch.Tensor]] = defaultdict(list)
        for tensor in tensors:
            if tensor.numel():
                groups[_key(tensor)].append(tensor)
        for views in groups.values():
            self._plan(views)

    def trimmed(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return a tensor with the same shape and values, as a view of its planned storage."""
        if not tensor.numel():
            return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        place = _key(tensor), _Footprint.of(tensor)
        if place not in self._placements:
            # The survey never saw this tensor: a `__getstate__`, say, has only just made it.
            self._plan([tensor])
        memory = self._placements[place]
        strides = dict(enumerate(tensor.stride()))
        strides.update(zip(_moving_axes(tensor), memory.stride(), strict=True))
        view = memory.as_strided(tensor.shape, list(strides.values()))
        view = view.conj() if tensor.is_conj() else view
        return view.neg() if tensor.is_neg() else view

    def clear(self) -> None:
        """Let go of the storages and their copies."""
        self._placements.clear()
        self._storages.clear()

    def _plan(self, views: list[torch.Tensor]) -> None:
        """Choose a placement for each of these views, which all have one storage and one dtype."""
        first = views[0]
        self._storages.append(first.untyped_storage())
        footprints = {_Footprint.of(view) for view in views}
        for start, end, members in merge_overlaps((x.start, x.end, x) for x in footprints):
            run = [footprint for _, _, footprint in members]
            flat = self._on_host(first, start, end)
            pack = _is_worth_packing(run, start, end)
            for footprint in run:
                view = footprint.within(flat, start)
                self._placements[_key(first), footprint] = view.clone() if pack else view

    def _on_host(self, tensor: torch.Tensor, start: int, end: int) -> torch.Tensor:
        """Return elements `start` to `end` of the tensor's storage, as a flat tensor on the host.

        The result's storage is just that long. It shares the tensor's memory where it can, and is a
        copy otherwise.
        """
        width = tensor.element_size()
        storage = tensor.untyped_storage()[start * width : end * width]
        if not tensor.is_cpu:
            storage = storage.cpu()
        elif self._dtypes.setdefault(storage.data_ptr(), tensor.dtype) != tensor.dtype:
            storage = storage.clone()  # torch.save refuses one address under two dtypes
        return torch.empty(0, dtype=tensor.dtype, device="cpu").set_(storage)


def _key(tensor: torch.Tensor) -> _Key:
    """Return a key that is equal for views of the same storage with the same dtype."""
    storage = tensor.untyped_storage()
    return tensor.device, storage.data_ptr(), storage.nbytes(), tensor.dtype


def _moving_axes(tensor: torch.Tensor) -> list[int]:
    """Return the axes that reach more than one element, from the largest stride to the smallest."""
    axes = (axis for axis in range(tensor.dim()) if tensor.size(axis) > 1 and tensor.stride(axis))
    return sorted(axes, key=tensor.stride, reverse=True)


def _is_worth_packing(run: list[_Footprint], start: int, end: int) -> bool:
    """Whether packing the run's views would save space, and separate no shared element."""
    count = sum(math.prod(footprint.sizes) for footprint in run)
    if count >= end - start:
        return False
    covered = torch.from_numpy(np.zeros(end - start, bool))  # NumPy's zeros take no pages yet
    for footprint in run:
        footprint.within(covered, start).fill_(True)
    return int(covered.count_nonzero()) == count
