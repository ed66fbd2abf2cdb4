"""Gives each dense tensor a host storage that holds no more than it, and its ties, need.

Views of one storage whose address ranges overlap form a *run*. A run is saved as one storage, so
that its views stay views. But if it is mostly gaps, as two columns of a matrix are, and no element
belongs to two of its views, each is packed by itself.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

from safeloader._inspect.overlaps import merge_overlaps


class _Footprint(NamedTuple):
    """The elements that a view covers: the same for its transposes and expansions."""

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
        steps = zip(self.strides, self.sizes, strict=True)
        return self.start + 1 + sum(stride * (size - 1) for stride, size in steps)

    @property
    def is_plainly_distinct(self) -> bool:
        """Whether each axis steps over all of the smaller ones, so that no element recurs."""
        return all(
            stride >= _Footprint(0, self.strides[i:], self.sizes[i:]).end
            for i, stride in enumerate(self.strides, 1)
        )

    def within(self, flat: torch.Tensor, origin: int) -> torch.Tensor:
        return flat.as_strided(self.sizes, self.strides, self.start - origin)


class _Placement(NamedTuple):
    memory: torch.Tensor
    origin: int | None  # where its run started in the old storage; None if it was packed


_Key = tuple[torch.device, int, int, torch.dtype]


class Trimmer:
    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        """Plan for these tensors, which must be plain, dense and detached."""
        self._placements: dict[tuple[_Key, _Footprint], _Placement] = {}
        self._storages: list[torch.UntypedStorage] = []  # kept, so that no address is used again
        self._dtypes: dict[int, torch.dtype] = {}
        groups: defaultdict[_Key, list[torch.Tensor]] = defaultdict(list)
        for tensor in tensors:
            if tensor.numel():
                groups[_key(tensor)].append(tensor)
        for views in groups.values():
            self._plan(views)

    def trimmed(self, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.numel():
            return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        footprint = _Footprint.of(tensor)
        if (
            _key(tensor),
            footprint,
        ) not in self._placements:  # made while its owner was being pickled
            self._plan([tensor])
        memory, origin = self._placements[_key(tensor), footprint]
        if origin is not None:
            view = memory.as_strided(tensor.shape, tensor.stride(), footprint.start - origin)
        else:
            packed = dict(zip(_moving_axes(tensor), memory.stride(), strict=True))
            view = memory.as_strided(tensor.shape, [packed.get(i, 0) for i in range(tensor.dim())])
        view = view.conj() if tensor.is_conj() else view
        return view.neg() if tensor.is_neg() else view

    def clear(self) -> None:
        self._placements.clear()
        self._storages.clear()

    def _plan(self, views: list[torch.Tensor]) -> None:
        first = views[0]
        self._storages.append(first.untyped_storage())
        for run, start, end in _runs({_Footprint.of(view) for view in views}):
            flat = self._on_host(first, start, end)
            pack = _is_worth_packing(run, start, end)
            for footprint in run:
                placement = _Placement(flat, start)
                if pack:
                    view = footprint.within(flat, start)
                    placement = _Placement(view.clone(memory_format=torch.contiguous_format), None)
                self._placements[_key(first), footprint] = placement

    def _on_host(self, tensor: torch.Tensor, start: int, end: int) -> torch.Tensor:
        """These elements of the tensor's storage as a storage of their own, copied if need be."""
        width = tensor.element_size()
        storage = tensor.untyped_storage()[start * width : end * width]
        if not tensor.is_cpu:
            storage = storage.cpu()
        elif self._dtypes.setdefault(storage.data_ptr(), tensor.dtype) != tensor.dtype:
            storage = storage.clone()  # torch.save refuses one address under two dtypes
        return torch.empty(0, dtype=tensor.dtype, device="cpu").set_(storage)


def _key(tensor: torch.Tensor) -> _Key:
    storage = tensor.untyped_storage()
    return tensor.device, storage.data_ptr(), storage.nbytes(), tensor.dtype


def _moving_axes(tensor: torch.Tensor) -> list[int]:
    axes = (axis for axis in range(tensor.dim()) if tensor.size(axis) > 1 and tensor.stride(axis))
    return sorted(axes, key=tensor.stride, reverse=True)


def _runs(footprints: set[_Footprint]) -> Iterator[tuple[list[_Footprint], int, int]]:
    for start, end, members in merge_overlaps((each.start, each.end, each) for each in footprints):
        yield [footprint for _, _, footprint in members], start, end


def _is_worth_packing(run: list[_Footprint], start: int, end: int) -> bool:
    count = sum(math.prod(footprint.sizes) for footprint in run)
    if count >= end - start:
        return False
    if len(run) == 1 and run[0].is_plainly_distinct:
        return True
    covered = torch.zeros(end - start, dtype=torch.bool, device="cpu")
    for footprint in run:
        footprint.within(covered, start).fill_(True)
    return int(covered.count_nonzero()) == count
