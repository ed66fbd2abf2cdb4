"""A loader's batches, epoch after epoch, with the samples in them counted.

No count is read off a batch, which can have any shape.
"""

from __future__ import annotations

import gc
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils import data

from safeloader._bench.touching import touch
from safeloader._device import resolve_device
from safeloader._device.choice import backend
from safeloader._device.walk import UNHANDLED, Rebuilder
from safeloader._epoch.options import ARGUMENTS
from safeloader._loader import DataLoader

_END: Any = object()


class Stream:
    """Pulls batches without end from an iterable of (number of samples, batch)."""

    def __init__(self, loader: Iterable[Any], device: torch.device | None = None) -> None:
        self.loader = loader
        self.first_batch_seconds: list[float] = []  # of each epoch
        self._device = None if device is None or device.type == "cpu" else device
        self._batches: Iterator[Any] = iter(())
        self._samples = 0

    @property
    def epochs(self) -> int:
        return len(self.first_batch_seconds)

    @property
    def samples(self) -> int:
        return self._samples

    @property
    def busy_seconds(self) -> float:
        """The time that has gone into making batches, summed over workers. 0 if unknown."""
        return 0.0

    def pull(self) -> None:
        """Wait until one more batch can be used."""
        item = next(self._batches, _END)
        if item is _END:
            self.new_epoch()
        else:
            self._use(item)

    def new_epoch(self) -> None:
        """Leave the running epoch, and pull the first batch of another."""
        self.end_epoch()
        began = time.perf_counter()
        self._batches = iter(self.loader)
        item = next(self._batches, _END)
        if item is _END:
            raise ValueError(
                "The loader gave no batch in a later epoch, so it cannot be measured. "
                "Fix: make the dataset and the sampler start afresh in __iter__."
                if self.epochs
                else "The loader gives no batch. "
                "Fix: pass a dataset that has samples, and with drop_last a whole batch of them."
            )
        self._use(item)
        self.first_batch_seconds.append(time.perf_counter() - began)

    def close(self) -> None:
        self._batches, self.loader = iter(()), ()
        gc.collect()  # torch ends its workers as their iterator is freed

    def end_epoch(self) -> None:
        """Leave the running epoch, which frees its workers."""
        self._batches = iter(())

    def _use(self, item: Any) -> None:
        touch(self._open(item))
        if self._device and (module := backend(self._device)):
            if hasattr(module, "current_stream"):  # not the copies of later batches
                module.current_stream(self._device).synchronize()
            else:
                module.synchronize()

    def _open(self, item: Any) -> Any:
        count, batch = item
        self._samples += count
        return batch


class OurStream(Stream):
    """safeloader's loader, counted by its own `stats()`."""

    loader: DataLoader[Any]

    def __init__(self, dataset: Any, **arguments: Any) -> None:
        loader: DataLoader[Any] = DataLoader(dataset, **arguments)
        super().__init__(loader, resolve_device(loader.device))
        self._busy = 0.0  # in earlier epochs
        self._in_epoch = False

    @property
    def samples(self) -> int:
        return self._samples + (self.loader.stats().samples if self._in_epoch else 0)

    @property
    def busy_seconds(self) -> float:
        if not self._in_epoch:
            return self._busy
        stats = self.loader.stats()
        by_workers = stats.worker_busy * stats.workers * stats._seconds
        return self._busy + (by_workers if stats.workers else stats.wait_seconds)

    def new_epoch(self) -> None:
        super().new_epoch()
        self._in_epoch = True

    def end_epoch(self) -> None:
        self._samples, self._busy, self._in_epoch = self.samples, self.busy_seconds, False
        super().end_epoch()

    def close(self) -> None:
        self.end_epoch()
        self.loader.close()

    def _open(self, item: Any) -> Any:
        return item


class TorchStream(Stream):
    """torch's loader. It takes our arguments too, and does for `device` what a user would."""

    def __init__(self, dataset: Any, **arguments: Any) -> None:
        device = resolve_device(arguments.get("device"))
        arguments = {name: x for name, x in arguments.items() if name not in ARGUMENTS}
        # safeloader's loader keeps its options in a subclass of str here, for rebuilt loaders.
        arguments["pin_memory_device"] = "" + arguments.get("pin_memory_device", "")
        if device is not None and device.type == "cuda":
            arguments["pin_memory"] = True
        loader = data.DataLoader(dataset, **arguments)
        self._sizes: deque[int] = deque()
        self._pairs = False
        if loader.batch_sampler is not None and isinstance(dataset, data.IterableDataset):
            loader.collate_fn, self._pairs = Counting(loader.collate_fn), True
        elif loader.batch_sampler is not None:
            for name in ("batch_size", "shuffle", "sampler", "drop_last"):
                arguments.pop(name, None)
            arguments["batch_sampler"] = _SizeRecorder(loader.batch_sampler, self._sizes)
            loader = data.DataLoader(dataset, **arguments)
        super().__init__(loader, device)

    def end_epoch(self) -> None:
        super().end_epoch()
        self._sizes.clear()

    def _open(self, item: Any) -> Any:
        if not self._pairs:
            item = self._sizes.popleft() if self._sizes else 1, item
        batch = super()._open(item)
        return _ToDevice(self._device).rebuild(batch) if self._device else batch


class Counting:
    """A collate function that gives (number of samples, batch)."""

    def __init__(self, collate_fn: Callable[[Any], Any]) -> None:
        self.collate_fn = collate_fn

    def __call__(self, samples: list[Any]) -> tuple[int, Any]:
        return len(samples), self.collate_fn(samples)


class _SizeRecorder:
    """A batch sampler that notes the size of each batch."""

    def __init__(self, batch_sampler: Iterable[Any], sizes: deque[int]) -> None:
        self._batch_sampler, self._sizes = batch_sampler, sizes

    def __iter__(self) -> Iterator[Any]:
        for indices in self._batch_sampler:
            self._sizes.append(len(indices) if hasattr(indices, "__len__") else 1)
            yield indices


class _ToDevice(Rebuilder):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def replace(self, value: Any) -> Any:
        is_tensor = isinstance(value, torch.Tensor)
        return value.to(self._device, non_blocking=True) if is_tensor else UNHANDLED
