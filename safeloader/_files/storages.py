"""The memory behind the tensors of one saved object."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from safeloader._files.problems import Damaged

_PAST_THE_END = "a tensor reaches past the end of its data"


@dataclass(frozen=True)
class Block:
    """A storage, made at the size that the file declares and filled from it."""

    storage: torch.UntypedStorage
    dtype: torch.dtype
    count: int

    @classmethod
    def allocate(cls, dtype: torch.dtype, count: int, device: torch.device, limit: int) -> Block:
        if not 0 <= count * dtype.itemsize <= limit:
            raise Damaged(f"a tensor of {count} elements is larger than the data that is there")
        return cls(torch.UntypedStorage(count * dtype.itemsize, device=device), dtype, count)

    @property
    def nbytes(self) -> int:
        return self.count * self.dtype.itemsize

    def check_size(self) -> None:
        """Refuse a storage that torch has grown, with arbitrary bytes, to fit a tensor."""
        if self.storage.nbytes() != self.nbytes:
            raise Damaged(_PAST_THE_END)

    def fill(self, read_into: Callable[[memoryview], None], byteorder: str) -> None:
        self.check_size()
        on_host = self.storage.device.type == "cpu"
        host = self.storage if on_host else torch.UntypedStorage(self.nbytes, device="cpu")
        if self.nbytes:
            # Not through NumPy, which would leave the storage unable to be resized.
            array = (ctypes.c_ubyte * self.nbytes).from_address(host.data_ptr())
            vars(array)["owner"] = host  # a view may outlive this call, in a thread or a traceback
            read_into(memoryview(array).cast("B"))
        if byteorder != sys.byteorder:
            host.byteswap(self.dtype)
        if not on_host:
            self.storage.copy_(host)


def check_extent(capacity: int, offset: int, sizes: Sequence[int], strides: Sequence[int]) -> None:
    """Refuse a view that does not fit in `capacity` elements, before torch makes room for it."""
    steps = zip(sizes, strides or (), strict=False)
    if all(sizes) and offset + sum((size - 1) * stride for size, stride in steps) >= capacity:
        raise Damaged(_PAST_THE_END)
