"""`safeloader.load`: finds a file's format, and reads its pickles and tensor data.

1. `_identify` tells the format from the content, never from the file's name. Compressed data is
   decompressed and then identified again.
2. `_Reader` reads one of the three formats below. Each keeps a tensor's data apart from its
   pickle, which holds only a reference with a key, a dtype and a length.
3. Each reference gets a `_Block`: a storage on the caller's device, filled from the file.
4. The checks that need all of the data run last. Only then is the object returned.

The formats:

- **torch's zip archive.** The record "data.pkl" is the pickle, and "data/KEY" is a storage. A
  storage is filled as soon as the pickle refers to it.
- **torch's legacy stream**, the default before torch 1.6. It is five pickles (a magic number, a
  version, facts about the system, the object, and the storages' keys) and then each storage's
  length and bytes. The data comes *after* the object, so tensors are built on unfilled storages.
- **A plain pickle.** Each storage in it is a whole legacy stream, held as `bytes`.

Every size that the file declares is checked before it is used. torch would grow a storage to fit a
tensor that claims more, and the tensor would then show whatever that memory held before.
"""

from __future__ import annotations

import contextlib
import ctypes
import io
import os
import pickle
import sys
import traceback
import zipfile
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import IO, Any, BinaryIO, Literal, NoReturn

import torch

from safeloader._checkpoint.byte_streams import Archive, decompressed, opened, read_exactly, size_of
from safeloader._checkpoint.load_errors import Damaged, Foreign, Problem, SeveralObjects, this_call
from safeloader._checkpoint.opcodes import starts_old_pickle
from safeloader._checkpoint.unpicklers import ReadOptions, unpickle
from safeloader._compat import serialization as internals
from safeloader._compat.loading import typed_storage
from safeloader._device.choice import resolve_device
from safeloader._interrupts import new_lock

_MAX_LAYERS = 4  # of compression. A file can be crafted to decompress to itself, without end.


def load(
    file: str | os.PathLike[str] | IO[bytes],
    *,
    device: str | int | torch.device = "cpu",
    trusted: bool = False,
    unknown: Literal["error", "placeholder"] = "error",
    **unexpected: NoReturn,
) -> Any:
    """Load what `pickle.dump` or `torch.save` wrote, verifying the checksums that it has.

    Args:
        file: A path, or a binary file object, which is read from its position to its end.
            It may be compressed with gzip, bz2, xz, lzma or zlib.
        device: Where the tensors go, whichever device they were saved from. "auto" is the
            current accelerator, else the CPU.
        trusted: Build any object, which lets the file run code. Otherwise only tensors, NumPy
            arrays, plain containers, paths, dates, `argparse.Namespace` and what is registered
            with `torch.serialization.safe_globals` are built, nested at most 2,000 deep.
        unknown: What to do about any other object. With "placeholder", an inert object that names
            its class takes its place. Nothing is imported or run for it.

    Raises:
        CorruptFileError: The file is damaged, truncated or empty.
        pickle.UnpicklingError: It holds an object that needs `trusted=True`.
        ValueError: It is another kind of file, or holds several pickles. Or an argument is wrong.
        TypeError: It was given an argument that only `torch.load` has, such as `map_location`.

    Example:
        >>> state = safeloader.load("run.pt")
        >>> model.load_state_dict(state["model"])
    """
    if unexpected:
        raise TypeError(
            f"{this_call()}load has no argument {', '.join(unexpected)}. Fix: pass device= for "
            "torch.load's map_location, and trusted=True for its weights_only=False. Leave out any "
            "other. By default, tensors go to the CPU and the file runs no code."
        )
    if trusted not in (False, True):  # the string "false" must not turn the restrictions off
        raise TypeError(f"{this_call()}trusted={trusted!r} is not a bool. Fix: pass True or False.")
    if unknown not in ("error", "placeholder"):
        raise ValueError(
            f'unknown={unknown!r} is not a choice. Fix: pass "error" or "placeholder".'
        )
    if trusted and unknown == "placeholder":
        raise ValueError(
            'trusted=True runs the code that a file names, and unknown="placeholder" runs none. '
            "Fix: pass only one of them."
        )
    target = resolve_device(device) or torch.device("cpu")
    try:
        return _load(file, target, ReadOptions(trusted, placeholders=unknown == "placeholder"))
    except Problem as problem:
        traceback.clear_frames(problem.__traceback__)  # or the error would keep the tensors alive
        text = f"{this_call()}{_name_for_messages(file)} {problem}"
        raise problem.public(text) from problem.__cause__


def _load(file: object, device: torch.device, options: ReadOptions) -> Any:
    """Take off each layer of compression, and read the archive or the pickle inside."""
    with contextlib.ExitStack() as stack:
        stream = stack.enter_context(opened(file))
        for _ in range(_MAX_LAYERS):
            kind = _identify(stream)
            if kind in ("zip", "pickle"):
                return _Reader(device, options).read(stream, kind == "zip")
            stream = stack.enter_context(decompressed(stream, kind))
            options.checksummed |= kind != "lzma"  # the only one without a checksum
    raise Foreign("compressed many times over", "decompress it first")


def _name_for_messages(file: object) -> str:
    """Return the file's path if it has one, or else words such as "the BytesIO object"."""
    name = file if isinstance(file, str | os.PathLike) else getattr(file, "name", None)
    if isinstance(name, str | bytes | os.PathLike) and name:
        return os.fsdecode(name)
    return f"the {type(file).__name__} object"


# ---- Telling the format ----


_Kind = Literal["zip", "pickle", "gzip", "bz2", "xz", "lzma", "zlib"]

_SIGNATURES: list[tuple[bytes, _Kind]] = [
    (b"PK\x03\x04", "zip"),
    (b"\x1f\x8b\x08", "gzip"),
    (b"\xfd7zXZ\x00", "xz"),
    *((b"BZh%d1AY&SY" % level, "bz2") for level in range(1, 10)),
    *((bytes([0x80, protocol]), "pickle") for protocol in range(2, 6)),
    *((bytes([0x78, level]), "zlib") for level in (0x01, 0x5E, 0x9C, 0xDA)),
    (b"]\x00\x00", "lzma"),
    (pickle.dumps(internals.LEGACY_MAGIC, 1), "pickle"),
]
_DOWNLOAD = "download the real file"
_JOBLIB = "if joblib wrote it and you trust it, open it with joblib.load"
_TAR = (
    "unpack it first. If it is a checkpoint from torch's first releases, and you trust it, open it "
    'with torch.load(path, map_location="cpu", weights_only=False)'
)
# Files that are often mistaken for checkpoints: offset, signature, what it is, and what to do.
_FOREIGN_SIGNATURES = [
    (257, b"ustar\x0000", "a tar archive", _TAR),
    (257, b"ustar  \0", "a tar archive", _TAR),
    (0, b"\x93NUMPY", "a NumPy .npy file", "open it with numpy.load"),
    (0, b"\x89HDF", "an HDF5 file", "open it with h5py"),
    (0, b"version https://git-lfs", "a Git LFS pointer", "run `git lfs pull`"),
    (0, b"<!doctype html", "a web page", _DOWNLOAD),
    (0, b"<html", "a web page", _DOWNLOAD),
    (0, b"\x28\xb5\x2f\xfd", "compressed with Zstandard", "decompress it first"),
    (0, b"PK\x05\x06", "an empty zip archive", "check the path"),
    (0, b"\x04\x22\x4d\x18", "compressed with LZ4", f"decompress it first, or {_JOBLIB}"),
    (0, b"ZF0x", "a file from joblib.dump", _JOBLIB),
    (4, b'\0\0\0\0{"', "a safetensors file", "open it with safetensors.torch.load_file"),
]


def _identify(stream: BinaryIO) -> _Kind:
    """Return the stream's format, and leave the stream at its start.

    Raises `Foreign` for a file of another kind, and `Damaged` for what looks like the remains of a
    checkpoint.
    """
    head = stream.read(512)
    stream.seek(0)
    if not head:
        raise Damaged("it is empty, or was opened and left at its end, which seek(0) undoes")
    for offset, signature, kind, fix in _FOREIGN_SIGNATURES:
        if head[offset:].lower().startswith(signature.lower()):
            raise Foreign(kind, fix)
    for signature, known in _SIGNATURES:
        if head.startswith(signature):
            return known
    if starts_old_pickle(stream):
        stream.seek(0)
        return "pickle"
    if not any(head[:16]) or _nearly_known(head) or zipfile.is_zipfile(stream):
        raise Damaged(f"it starts with {head[:8]!r}")
    raise Foreign(f"of an unknown kind (it starts with {head[:16]!r})", "check the path")


def _nearly_known(head: bytes) -> bool:
    """Whether the file ends inside a known signature, or has one wrong byte in a long signature."""
    return any(
        signature.startswith(head)
        or 2 <= len(signature) - 1 == sum(a == b for a, b in zip(signature, head, strict=False))
        for signature, _ in _SIGNATURES
    )


# ---- Reading the three formats ----


# torch implements `check_invariants` by switching a setting of the whole process and back again.
# Two threads that did so at once could leave it wrong.
_SPARSE_SETTING = new_lock()


class _Reader:
    """Reads one file, for one call of `load`."""

    def __init__(self, device: torch.device, options: ReadOptions) -> None:
        self._device, self._options = device, options
        self._sparse: list[tuple[torch.layout, tuple[Any, ...]]] = []
        self._blocks: list[_Block] = []
        self._data_is_late = False  # true while tensors are being built on unfilled storages
        self._build_again = False  # set by a tensor that cannot be built that way
        options.replacements = {
            **internals.rebuilders_for(device),
            **internals.dense_rebuilders(_check_extent),
            internals.STORAGE_FROM_BYTES: self._nested_storage,
            internals.REBUILD_NESTED: self._nested_tensor,
            internals.REBUILD_SPARSE: self._sparse_tensor,
        }

    def read(self, stream: BinaryIO, is_zip: bool) -> Any:
        """Return the object in the stream, once every check has passed."""
        try:
            result = self._archive(Archive(stream)) if is_zip else self._pickles(stream)
            for block in self._blocks:
                block.check_size()
            for layout, data in () if self._options.trusted else self._sparse:
                _check_sparse(layout, data)
            return result
        finally:
            # The options hold this reader's methods, which makes a reference cycle. Without this,
            # the tensors' memory would stay in use until the next garbage collection.
            self._blocks.clear()
            self._sparse.clear()

    def _archive(self, archive: Archive) -> Any:
        """Read torch's zip archive."""
        blocks: dict[str, _Block] = {}
        order = archive.read("byteorder") if "byteorder" in archive else b"little"
        if order not in (b"little", b"big"):
            raise Damaged(f"its byte order is given as {order!r}")

        def storage(identity: tuple[Any, ...]) -> torch.TypedStorage:
            _, kind, key, _, count = identity
            if key not in blocks:
                blocks[key] = self._allocate(kind, count, archive.size(f"data/{key}"))
                blocks[key].fill(partial(archive.read_into, f"data/{key}"), order.decode())
            return typed_storage(blocks[key].storage, kind.dtype)

        self._options.checksummed |= archive.checksummed
        result = unpickle(io.BytesIO(archive.read("data.pkl")), self._options, storage)
        archive.check_the_rest()
        return result

    def _pickles(self, stream: BinaryIO) -> Any:
        """Read a plain pickle or a legacy stream. The first pickle's value tells which it is."""
        # Python 2 wrote the bytes of NumPy arrays as strings, which only Latin-1 keeps intact.
        result = unpickle(stream, self._options, _no_tensor_data, encoding="latin1")
        if _is_number(result, internals.LEGACY_MAGIC):
            result = self._legacy(stream)
        end = stream.tell()
        if more := stream.read(6):
            # A legacy stream with a damaged magic number reads as a plain number, then its version.
            if more == pickle.dumps(internals.LEGACY_VERSION, 2):
                raise Damaged("its magic number is wrong")
            stream.seek(end)
            has_signature = more.startswith(b"PK") or b"\x80\x02" <= more[:2] <= b"\x80\x05"
            if has_signature or starts_old_pickle(stream):
                raise SeveralObjects()
            raise Damaged("other data follows the end of the pickle")
        return result

    def _legacy(self, stream: BinaryIO) -> Any:
        """Read a legacy stream whose magic number has been read already."""
        blocks: dict[str, _Block] = {}
        size = size_of(stream)

        def storage(identity: tuple[Any, ...]) -> Any:
            if identity[0] == "module":  # a class, with its source code
                return identity[1]
            _, kind, key, _, count, view = identity
            if key not in blocks:
                blocks[key] = self._allocate(kind, count, size)
            return typed_storage(_part(blocks[key], view), kind.dtype)

        if not _is_number(unpickle(stream, self._options), internals.LEGACY_VERSION):
            raise Damaged("its format version is wrong")
        unpickle(stream, self._options)  # facts about the system, which torch ignores too
        start, self._data_is_late = stream.tell(), True
        result = unpickle(stream, self._options, storage, is_legacy=True)
        self._fill_legacy(stream, blocks)
        end, self._data_is_late = stream.tell(), False
        if self._build_again:  # the second pass finds the same blocks, now filled
            stream.seek(start)
            result = unpickle(stream, self._options, storage, is_legacy=True)
            stream.seek(end)
        return result

    def _fill_legacy(self, stream: BinaryIO, blocks: dict[str, _Block]) -> None:
        """Read the end of a legacy stream: the list of keys, and then each storage's data."""
        keys = unpickle(stream, self._options)
        is_list = isinstance(keys, list) and all(isinstance(key, str | int) for key in keys)
        if not is_list or Counter(keys) != Counter(list(blocks)):
            raise Damaged("its list of tensor data does not match its tensors")
        for key in keys:
            if stream.read(8) != blocks[key].count.to_bytes(8, "little"):
                raise Damaged("the data of a tensor is missing or has the wrong length")
            blocks[key].fill(partial(read_exactly, stream), "little")

    def _nested_storage(self, data: bytes) -> Any:
        """Read a storage that a plain pickle holds as a legacy stream in `bytes`.

        torch's own function for this calls `torch.load` with no restrictions.
        """
        stream = io.BytesIO(data)
        if not _is_number(unpickle(stream, self._options), internals.LEGACY_MAGIC):
            raise Damaged("the magic number of a tensor's data is wrong")
        return self._legacy(stream)

    def _nested_tensor(self, values: torch.Tensor, *shapes: torch.Tensor) -> torch.Tensor:
        """Build a nested tensor, whose sizes and offsets are themselves tensors.

        In a legacy stream those tensors are not filled yet. Then this returns `values` for the time
        being, and `_legacy` builds the whole object again once the data has been read.
        """
        if self._data_is_late:
            self._build_again = True
            return values
        return internals.rebuild_nested(values, *(shape.cpu() for shape in shapes))

    def _allocate(self, kind: Any, count: int, limit: int) -> _Block:
        """Make a block of `count` elements. `limit` is the most bytes that the file can supply."""
        if not 0 <= (size := count * kind.dtype.itemsize) <= limit:
            raise Damaged(f"a tensor of {count} elements is larger than the data that is there")
        storage = torch.UntypedStorage(size, device=self._device)
        self._blocks.append(_Block(storage, kind.dtype, count))
        return self._blocks[-1]

    def _sparse_tensor(self, layout: torch.layout, data: tuple[Any, ...]) -> torch.Tensor:
        """Build a sparse tensor, and note it so that `read` can check its indices at the end.

        The indices may not be filled yet. torch's own function also puts the check off, but through
        a global list, which loads on other threads would share.
        """
        self._sparse.append((layout, data))
        return _make_sparse(layout, data, check=False)


def _no_tensor_data(identity: object) -> NoReturn:
    """Refuse a plain pickle's reference to data that is not in the file."""
    if isinstance(identity, tuple) and identity[:1] == ("storage",):
        raise Foreign("only the data.pkl of an unpacked checkpoint", "load the whole zip archive")
    raise pickle.UnpicklingError("it refers to data outside itself")


def _is_number(value: object, number: int) -> bool:
    """Whether the value is exactly this integer. `==` alone could compare a whole tensor."""
    return type(value) is int and value == number


def _part(block: _Block, view: tuple[str, int, int] | None) -> torch.UntypedStorage:
    """Return the block's storage, or the part of it that `view` gives.

    Only files from before torch 0.4 have such views. A view is a key, a start and a count of
    elements.
    """
    if view is None:
        return block.storage
    _, start, count = view
    width = block.dtype.itemsize
    part: torch.UntypedStorage = block.storage[start * width : (start + count) * width]
    return part


def _make_sparse(layout: torch.layout, data: tuple[Any, ...], check: bool) -> torch.Tensor:
    """Make a sparse tensor from its pickled parts. With `check`, torch validates the indices."""
    with _SPARSE_SETTING:
        if layout is not torch.sparse_coo:
            return torch.sparse_compressed_tensor(
                *data, layout=layout, device=data[2].device, check_invariants=check
            )
        indices, values, size = data[:3]
        return torch.sparse_coo_tensor(
            indices,
            values,
            size,
            device=values.device,
            check_invariants=check,
            is_coalesced=data[3] if len(data) > 3 else None,
        )


def _check_sparse(layout: torch.layout, data: tuple[Any, ...]) -> None:
    """Raise `Damaged` for a sparse tensor with invalid indices, which could corrupt memory."""
    if data[1].is_meta:
        return
    on_host = tuple(part.cpu() if isinstance(part, torch.Tensor) else part for part in data)
    try:
        _make_sparse(layout, on_host, check=True)
    except RuntimeError as error:
        raise Damaged(f"a sparse tensor is not valid ({error})") from error


# ---- The memory behind tensors ----


_PAST_THE_END = "a tensor reaches past the end of its data"


@dataclass(frozen=True)
class _Block:
    """A storage that is made at the size that the file declares, and then filled from the file."""

    storage: torch.UntypedStorage
    dtype: torch.dtype
    count: int

    @property
    def nbytes(self) -> int:
        return self.count * self.dtype.itemsize

    def check_size(self) -> None:
        """Raise `Damaged` if torch has grown the storage to fit a tensor that claims too much."""
        if self.storage.nbytes() != self.nbytes:
            raise Damaged(_PAST_THE_END)

    def fill(self, read_into: Callable[[memoryview], None], byteorder: str) -> None:
        """Have `read_into` write the data, which has the given byte order, into the storage.

        For a storage on another device, the data is read on the host and then copied.
        """
        self.check_size()
        on_host = self.storage.device.type == "cpu"
        host = self.storage if on_host else torch.UntypedStorage(self.nbytes, device="cpu")
        if self.nbytes:
            # ctypes gives the view, because `.numpy()` would forbid resizing the storage for good.
            array = (ctypes.c_ubyte * self.nbytes).from_address(host.data_ptr())
            # The view keeps the memory alive: a thread or a traceback may hold it after this call.
            vars(array)["owner"] = host
            read_into(memoryview(array).cast("B"))
        if byteorder != sys.byteorder:
            host.byteswap(self.dtype)
        if not on_host:
            self.storage.copy_(host)


def _check_extent(capacity: int, offset: int, sizes: Sequence[int], strides: Sequence[int]) -> None:
    """Raise `Damaged` for a tensor that does not fit in a storage of `capacity` elements.

    This runs before torch builds the tensor, since torch would allocate whatever the tensor claims.
    """
    steps = zip(sizes, strides or (), strict=False)
    if all(sizes) and offset + sum((size - 1) * stride for size, stride in steps) >= capacity:
        raise Damaged(_PAST_THE_END)
