"""Reads the three formats: torch's zip archive, its legacy stream, and a plain pickle.

The legacy stream is five pickles (magic number, version, system, the object, the storage keys) and
then each storage's length and bytes. A tensor in a plain pickle holds one such stream as `bytes`.
"""

from __future__ import annotations

import io
import pickle
import threading
from collections import Counter
from dataclasses import replace
from functools import partial
from typing import Any, BinaryIO

import torch

from safeloader._files.archive import Archive
from safeloader._files.opcodes import starts_old_pickle
from safeloader._files.problems import Damaged, Several
from safeloader._files.storages import Block, check_extent
from safeloader._files.streams import read_exactly, size_of
from safeloader._files.unpickling import Rules, unpickle
from safeloader._torch import serialization as internals

# torch passes `check_invariants` through a setting of the whole process.
_SPARSE_SETTING = threading.Lock()


class Reader:
    """The state of one call of `load`."""

    def __init__(self, device: torch.device, trusted: bool, checksummed: bool) -> None:
        self._device = device
        self._sparse: list[tuple[torch.layout, tuple[Any, ...]]] = []
        self._blocks: list[Block] = []
        self._data_is_late = self._build_again = False
        replacements = {
            **internals.rebuilders_for(device),
            **internals.dense_rebuilders(check_extent),
            internals.STORAGE_FROM_BYTES: self._nested_storage,
            internals.REBUILD_NESTED: self._nested_tensor,
            internals.REBUILD_SPARSE: self._sparse_tensor,
        }
        self._rules = Rules(trusted, checksummed, replacements)

    def read(self, stream: BinaryIO, is_zip: bool) -> Any:
        try:
            result = self._archive(Archive(stream)) if is_zip else self._pickles(stream)
            for block in self._blocks:
                block.check_size()
            for layout, data in () if self._rules.trusted else self._sparse:
                _check_sparse(layout, data)
            return result
        finally:
            # The rules point back here, and the tensors should not wait for a collection.
            self._blocks.clear()
            self._sparse.clear()

    def _archive(self, archive: Archive) -> Any:
        blocks: dict[str, Block] = {}
        order = archive.read("byteorder") if "byteorder" in archive else b"little"
        if order not in (b"little", b"big"):
            raise Damaged(f"its byte order is given as {order!r}")

        def storage(identity: tuple[Any, ...]) -> torch.TypedStorage:
            _, kind, key, _, count = identity
            if key not in blocks:
                blocks[key] = self._allocate(kind, count, archive.size(f"data/{key}"))
                blocks[key].fill(partial(archive.read_into, f"data/{key}"), order.decode())
            return internals.typed(blocks[key].storage, kind.dtype)

        rules = replace(self._rules, checksummed=self._rules.checksummed or archive.checksummed)
        result = unpickle(io.BytesIO(archive.read("data.pkl")), rules, storage)
        archive.check_the_rest()
        return result

    def _pickles(self, stream: BinaryIO) -> Any:
        # Python 2 wrote the bytes of NumPy arrays as strings, which only Latin-1 keeps intact.
        result = unpickle(stream, replace(self._rules, encoding="latin1"))
        if _is_number(result, internals.LEGACY_MAGIC):
            result = self._legacy(stream)
        end = stream.tell()
        if more := stream.read(6):
            if more == pickle.dumps(internals.LEGACY_VERSION, 2):
                raise Damaged("its magic number is wrong")
            stream.seek(end)
            has_signature = more.startswith(b"PK") or b"\x80\x02" <= more[:2] <= b"\x80\x05"
            if has_signature or starts_old_pickle(stream):
                raise Several()
            raise Damaged("other data follows the end of the pickle")
        return result

    def _legacy(self, stream: BinaryIO) -> Any:
        """The part after the magic number."""
        blocks: dict[str, Block] = {}
        size = size_of(stream)

        def storage(identity: tuple[Any, ...]) -> Any:
            if identity[0] == "module":  # a class, with its source code
                return identity[1]
            _, kind, key, _, count, view = identity
            if key not in blocks:
                blocks[key] = self._allocate(kind, count, size)
            return internals.typed(_part(blocks[key], view), kind.dtype)

        if not _is_number(unpickle(stream, self._rules), internals.LEGACY_VERSION):
            raise Damaged("its format version is wrong")
        unpickle(stream, self._rules)
        start, self._data_is_late = stream.tell(), True
        result = unpickle(stream, self._rules, storage)
        self._fill_legacy(stream, blocks)
        end, self._data_is_late = stream.tell(), False
        if self._build_again:
            stream.seek(start)
            result = unpickle(stream, self._rules, storage)
            stream.seek(end)
        return result

    def _fill_legacy(self, stream: BinaryIO, blocks: dict[str, Block]) -> None:
        keys = unpickle(stream, self._rules)
        is_list = isinstance(keys, list) and all(isinstance(key, str | int) for key in keys)
        if not is_list or Counter(keys) != Counter(list(blocks)):
            raise Damaged("its list of tensor data does not match its tensors")
        for key in keys:
            if stream.read(8) != blocks[key].count.to_bytes(8, "little"):
                raise Damaged("the data of a tensor is missing or has the wrong length")
            blocks[key].fill(partial(read_exactly, stream), "little")

    def _nested_storage(self, data: bytes) -> Any:
        stream = io.BytesIO(data)
        if not _is_number(unpickle(stream, self._rules), internals.LEGACY_MAGIC):
            raise Damaged("the magic number of a tensor's data is wrong")
        return self._legacy(stream)

    def _nested_tensor(self, values: torch.Tensor, *shapes: torch.Tensor) -> torch.Tensor:
        """Build a nested tensor, or put that off until the legacy stream has filled its shapes."""
        if self._data_is_late:
            self._build_again = True
            return values
        return internals.rebuild_nested(values, *(shape.cpu() for shape in shapes))

    def _allocate(self, kind: Any, count: int, limit: int) -> Block:
        block = Block.allocate(kind.dtype, count, self._device, limit)
        self._blocks.append(block)
        return block

    def _sparse_tensor(self, layout: torch.layout, data: tuple[Any, ...]) -> torch.Tensor:
        """Build a sparse tensor, to be checked at the end. torch's list is shared by threads."""
        self._sparse.append((layout, data))
        return _make_sparse(layout, data, check=False)


def _is_number(value: object, number: int) -> bool:
    return type(value) is int and value == number


def _part(block: Block, view: tuple[str, int, int] | None) -> torch.UntypedStorage:
    """The block's storage, or the part of it that a file from before torch 0.4 names."""
    if view is None:
        return block.storage
    _, start, count = view
    width = block.dtype.itemsize
    part: torch.UntypedStorage = block.storage[start * width : (start + count) * width]
    return part


def _make_sparse(layout: torch.layout, data: tuple[Any, ...], check: bool) -> torch.Tensor:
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
    if data[1].is_meta:
        return
    on_host = tuple(part.cpu() if isinstance(part, torch.Tensor) else part for part in data)
    try:
        _make_sparse(layout, on_host, check=True)
    except RuntimeError as error:
        raise Damaged(f"a sparse tensor is not valid ({error})") from error
