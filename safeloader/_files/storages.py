"""The memory behind the tensors of one saved object."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable
from dataclasses import dataclass

import torch

from safeloader._files.problems import Damaged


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
        """torch grows a storage, with arbitrary bytes, to fit a tensor that reaches past it."""
        if self.storage.nbytes() != self.nbytes:
            raise Damaged("a tensor reaches past the end of its data")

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
