"""Pulls batches without end from safeloader's loader or from torch's, and counts their samples.

A batch can have any shape, so the count is never read from the batch itself.

A batch counts as delivered only when training could use it: each page of its arrays has been read,
and its copy to the device has finished. Otherwise a loader that hands out memory lazily would look
faster than it is.
"""

from __future__ import annotations

import gc
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any

import numpy as np
import torch
from torch.utils import data

from safeloader._device import resolve_device
from safeloader._device.choice import backend
from safeloader._device.walk import UNHANDLED, Rebuilder, objects_in
from safeloader._engine.arguments import ARGUMENTS
from safeloader._loader.dataloader import DataLoader

_END = object()
_PAGE = 4096


class Stream:
    """Pulls a loader's batches, epoch after epoch. The subclasses count their samples."""

    samples = 0  # that have been pulled, over all epochs
    busy_seconds = 0.0  # that have gone into making batches, summed over workers. 0 if unknown.

    def __init__(self, loader: Any, device: torch.device | None) -> None:
        self.loader = loader
        self.first_batch_seconds: list[float] = []  # of each epoch
        self._device = None if device is None or device.type == "cpu" else device
        self._batches: Iterator[Any] = iter(())

    @property
    def epochs(self) -> int:
        """The number of epochs that have given a batch."""
        return len(self.first_batch_seconds)

    def pull(self) -> None:
        """Wait until one more batch can be used."""
        if (batch := next(self._batches, _END)) is _END:
            self.new_epoch()
        else:
            self._use(batch)

    def new_epoch(self) -> None:
        """Leave the running epoch, and pull the first batch of another."""
        self.end_epoch()
        began = time.perf_counter()
        self._batches = iter(self.loader)
        if (batch := next(self._batches, _END)) is _END:
            raise ValueError(
                f"The loader gives no batch in epoch {self.epochs + 1}. Fix: pass a dataset that "
                "has samples in every epoch, and with drop_last a whole batch of them."
            )
        self._use(batch)
        self.first_batch_seconds.append(time.perf_counter() - began)

    def end_epoch(self) -> None:
        """Leave the running epoch, which frees its workers."""
        self._batches = iter(())

    def close(self) -> None:
        """Let go of the loader, so that its workers do not disturb the next measurement."""
        self._batches, self.loader = iter(()), None
        gc.collect()  # torch ends its workers as their iterator is freed

    def _use(self, batch: Any) -> None:
        """Read the batch's memory, and wait until it is on the device."""
        touch(batch)
        if self._device and (module := backend(self._device)):
            # Wait for this stream alone where possible. Others may be copying later batches.
            if hasattr(module, "current_stream"):
                module.current_stream(self._device).synchronize()
            else:
                module.synchronize()


class OurStream(Stream):
    """A stream over safeloader's loader, which counts samples in its own `stats()`."""

    def __init__(self, dataset: Any, **arguments: Any) -> None:
        loader: DataLoader[Any] = DataLoader(dataset, **arguments)
        super().__init__(loader, resolve_device(loader.device))
        self._earlier_samples, self._earlier_busy = 0, 0.0  # `stats()` covers only one epoch

    @property
    def samples(self) -> int:  # type: ignore[override]
        return self._earlier_samples + int(self.loader.stats().samples)

    @property
    def busy_seconds(self) -> float:  # type: ignore[override]
        stats = self.loader.stats()
        by_workers = stats.worker_busy * stats.workers * stats._seconds
        return self._earlier_busy + float(by_workers if stats.workers else stats.wait_seconds)

    def new_epoch(self) -> None:
        self._earlier_samples, self._earlier_busy = self.samples, self.busy_seconds
        super().new_epoch()

    def close(self) -> None:
        self.loader.close()
        super().close()


class TorchStream(Stream):
    """A stream over torch's loader, built from the same arguments as an `OurStream`.

    Arguments that only safeloader has are dropped. For `device` it does what a user of torch would:
    it pins memory and calls `.to(device, non_blocking=True)`.

    Samples are counted as the batch sampler gives out indices. An iterable dataset has no indices,
    so there the collate function counts them.
    """

    def __init__(self, dataset: Any, **arguments: Any) -> None:
        device = resolve_device(arguments.get("device"))
        arguments = {name: x for name, x in arguments.items() if name not in ARGUMENTS}
        # Make this a plain string. safeloader's loader keeps its options here, in a subclass of
        # str, so that a loader which is rebuilt from its attributes gets them too.
        arguments["pin_memory_device"] = "" + arguments.get("pin_memory_device", "")
        if device is not None and device.type == "cuda":
            arguments["pin_memory"] = True
        loader = data.DataLoader(dataset, **arguments)
        self._sizes: deque[int] = deque()  # of the batches that are drawn and not yet delivered
        if loader.batch_sampler is not None and isinstance(dataset, data.IterableDataset):
            loader.collate_fn = Counting(loader.collate_fn)
        elif loader.batch_sampler is not None:  # which torch's `__setattr__` would refuse
            vars(loader)["batch_sampler"] = _SizeRecorder(loader.batch_sampler, self._sizes)
        super().__init__(loader, device)

    def new_epoch(self) -> None:
        self._sizes.clear()
        super().new_epoch()

    def _use(self, batch: Any) -> None:
        size = self._sizes.popleft() if self._sizes else 1
        if isinstance(self.loader.collate_fn, Counting):
            size, batch = batch
        self.samples += size
        super()._use(_ToDevice(self._device).rebuild(batch) if self._device else batch)


class Counting:
    """Wraps a collate function, so that it returns (number of samples, batch)."""

    def __init__(self, collate_fn: Callable[[Any], Any]) -> None:
        self.collate_fn = collate_fn

    def __call__(self, samples: list[Any]) -> tuple[int, Any]:
        return len(samples), self.collate_fn(samples)


class _SizeRecorder:
    """Wraps a batch sampler, and appends the size of each batch to `sizes`."""

    def __init__(self, batch_sampler: Iterable[Any], sizes: deque[int]) -> None:
        self._batch_sampler, self._sizes = batch_sampler, sizes

    def __iter__(self) -> Iterator[Any]:
        for indices in self._batch_sampler:
            self._sizes.append(len(indices) if isinstance(indices, Sized) else 1)
            yield indices


class _ToDevice(Rebuilder):
    """Rebuilds a batch with each of its tensors on the device."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def replace(self, value: Any) -> Any:
        is_tensor = isinstance(value, torch.Tensor)
        return value.to(self._device, non_blocking=True) if is_tensor else UNHANDLED


def touch(batch: object) -> None:
    """Read one element from each page of the batch's arrays, so that page faults are timed too."""
    for array in large_arrays(batch):
        array.ravel("K")[:: max(1, _PAGE // array.itemsize)].copy()


def large_arrays(batch: object) -> Iterator[np.ndarray[Any, Any]]:
    """Yield a view of each array or host tensor in the batch that is larger than a page."""
    for item in objects_in(batch):
        if isinstance(item, torch.Tensor):
            if item.layout is torch.strided and item.nbytes > _PAGE and item.is_cpu:
                yield _as_array(item)
        elif isinstance(item, np.ndarray) and item.nbytes > _PAGE:
            yield np.asarray(item)


def _as_array(tensor: torch.Tensor) -> np.ndarray[Any, Any]:
    """View the tensor as an array, or else view its whole storage as bytes."""
    try:
        return tensor.numpy()
    except (TypeError, RuntimeError):  # bfloat16, or it requires grad
        return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).numpy()
