"""Times one loader: its rate, its waits, its start-up, its CPU time and its memory.

A `Stream` hides the differences between safeloader's loader and torch's. It pulls batches without
end, through as many epochs as it takes, and counts their samples. `measure` then takes these steps:

1. It times the first batch, which is the cold start.
2. It warms up. Workers that started early have filled their queues, and those batches would arrive
   faster than the loader can keep up.
3. It times several *rounds*. The variation between their rates is the row's spread.
4. It times the first batch of a later epoch.

A batch counts as delivered only when training could use it: each page of its arrays has been read,
and its copy to the device has finished. Otherwise a loader that hands out memory lazily would look
faster than it is.
"""

from __future__ import annotations

import contextlib
import gc
import glob
import os
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import data

from safeloader._device import resolve_device
from safeloader._device.choice import backend
from safeloader._device.walk import UNHANDLED, Rebuilder, objects_in
from safeloader._engine.arguments import ARGUMENTS
from safeloader._engine.options import AutoWorkers
from safeloader._engine.scheduling.tuner import UNDECIDED
from safeloader._loader.dataloader import DataLoader
from safeloader._machine.resources import queued_seconds, usable_cpus

_ROUNDS = 5
_STEADY_SECONDS = 1.0  # "auto" has settled once its count has not changed for this long
_MOST_TUNING_SECONDS = 30.0
_CLOCK_ERROR = 0.02  # seconds. The system counts each CPU's time in ticks of about half of this.


@dataclass(frozen=True)
class Round:
    """A stretch of timed batches."""

    samples: int
    seconds: float
    waits: list[float]  # the seconds that each batch was waited for

    @property
    def rate(self) -> float:
        return self.samples / self.seconds


class Measurement(NamedTuple):
    """What `measure` has found."""

    fields: dict[str, Any]  # of a `Row`
    free_cpus: float  # how many CPUs other programs left free in the meantime


def run_round(stream: Stream, seconds: float, burst: int, step: float = 0.0) -> Round:
    """Pull batches for about `seconds`, sleeping for `step` seconds after each, and time them.

    Workers tend to finish together, so batches arrive in bursts of one for each worker. A round
    that ended inside a burst would get too high or too low a rate, so it runs on to a multiple of
    `burst` batches. A round in which an epoch begins has no such rhythm, and just ends on time.
    """
    waits: list[float] = []
    late = 0.0  # a sleep overshoots, which would look like slow loading, so the next is shorter
    samples, epochs = stream.samples, stream.epochs
    began = now = time.perf_counter()
    while not waits or now - began < seconds or (len(waits) % burst and stream.epochs == epochs):
        stream.pull()
        asked, now = now, time.perf_counter()
        waits.append(now - asked)
        if step:
            time.sleep(step - late)
            due, now = now + step - late, time.perf_counter()
            late = min(now - due, step)
    return Round(stream.samples - samples, now - began, waits)


def measure(
    stream: Stream,
    workers: int,
    prefetch: int,
    seconds: float,
    step: float,
    report: Callable[[float], None],
) -> Measurement:
    """Measure a stream that has not started.

    `report` is called after each round with the share of the work that is done, from 0 to 1.
    """
    tree = ProcessTree()  # before the workers start, since it leaves out processes that exist now
    stream.new_epoch()
    tuned = stream if isinstance(stream, OurStream) and isinstance(workers, AutoWorkers) else None
    if tuned:
        workers = settle(tuned, step)
    _warm_up(stream, workers, prefetch, seconds)

    rounds: list[Round] = []
    busy_before, queued_before = stream.busy_seconds, tree.queued_seconds()
    spent, cpu_before, began = 0.0, tree.cpu_seconds(), time.perf_counter()
    idle_before = idle_seconds()
    while len(rounds) < 2 or spent < seconds:
        rounds.append(run_round(stream, seconds / _ROUNDS, max(1, workers), step))
        spent += rounds[-1].seconds
        report(min(1.0, spent / seconds))
    cpu = max(0.0, tree.cpu_seconds() - cpu_before)
    idle, elapsed = idle_seconds() - idle_before, time.perf_counter() - began
    busy, queued = stream.busy_seconds - busy_before, tree.queued_seconds() - queued_before
    workers = tuned.loader.stats().workers if tuned else workers
    memory = tree.memory_bytes()

    waits = [wait for one in rounds for wait in one.waits]
    if stream.epochs == 1:
        # No later epoch has begun, so start one. First let the workers finish what they have
        # prefetched, as they would have at an epoch's real end. It would hold up the new epoch.
        time.sleep(step + workers * prefetch * statistics.fmean(waits))
        stream.new_epoch()
    cold, *later = stream.first_batch_seconds
    fields = {
        "workers": workers,
        "samples_per_second": sum(one.samples for one in rounds) / spent,
        "spread": statistics.stdev(one.rate for one in rounds),
        "samples": sum(one.samples for one in rounds),
        "batches": len(waits),
        "cold_start_seconds": cold,
        "later_start_seconds": statistics.median(later),
        "median_wait_seconds": statistics.median(waits),
        "p99_wait_seconds": float(np.percentile(waits, 99)),
        "cpu_cores": cpu / elapsed,
        "memory_bytes": memory,
        # The share of the time spent making batches that was neither on a CPU nor queued for one.
        "waiting_share": max(0.0, 1 - (cpu + max(0.0, queued)) / busy) if busy > 0 else None,
    }
    on_offer = cpu + idle + usable_cpus() * _CLOCK_ERROR  # what the loader used, or nobody did
    return Measurement(fields, on_offer / elapsed)


def settle(stream: OurStream, step: float = 0.0) -> int:
    """Pull until `num_workers="auto"` has stopped changing its count, and return that count."""
    count, began = -1, time.perf_counter()
    now = changed = began
    while now - changed < _STEADY_SECONDS and now - began < _MOST_TUNING_SECONDS:
        run_round(stream, _STEADY_SECONDS / 10, 1, step)
        now, stats = time.perf_counter(), stream.loader.stats()
        if stats.workers != count or stats.workers_reason in UNDECIDED:
            count, changed = stats.workers, now
    return count


def _warm_up(stream: Stream, workers: int, prefetch: int, seconds: float) -> None:
    """Take a batch from every worker, and then the batches that the workers have prefetched.

    Workers that started early filled their queues while the last worker was still starting, so
    those batches must not be timed. The warm-up stops early if the first epoch ends.
    """
    for _ in range(workers - 1):
        if stream.epochs == 1:
            stream.pull()
    deadline = time.perf_counter() + seconds
    for _ in range(workers * prefetch):
        if stream.epochs == 1 and time.perf_counter() < deadline:
            stream.pull()


# ---- Endless streams of batches ----


_END: Any = object()


class Stream:
    """Pulls a loader's batches, epoch after epoch, and counts their samples.

    A batch can have any shape, so the count is never read from the batch itself. This class expects
    the loader to yield (number of samples, batch). The subclasses count in other ways.
    """

    def __init__(self, loader: Iterable[Any], device: torch.device | None = None) -> None:
        self.loader = loader
        self.first_batch_seconds: list[float] = []  # of each epoch
        self._device = None if device is None or device.type == "cpu" else device
        self._batches: Iterator[Any] = iter(())
        self._samples = 0

    @property
    def epochs(self) -> int:
        """The number of epochs that have given a batch."""
        return len(self.first_batch_seconds)

    @property
    def samples(self) -> int:
        """The number of samples that have been pulled, over all epochs."""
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
        """Let go of the loader, so that its workers do not disturb the next measurement."""
        self._batches, self.loader = iter(()), ()
        gc.collect()  # torch ends its workers as their iterator is freed

    def end_epoch(self) -> None:
        """Leave the running epoch, which frees its workers."""
        self._batches = iter(())

    def _use(self, item: Any) -> None:
        """Count the batch, read its memory, and wait until it is on the device."""
        touch(self._unwrap(item))
        if self._device and (module := backend(self._device)):
            # Wait for this stream alone where possible. Others may be copying later batches.
            if hasattr(module, "current_stream"):
                module.current_stream(self._device).synchronize()
            else:
                module.synchronize()

    def _unwrap(self, item: Any) -> Any:
        """Count the samples in what the loader yielded, and return the batch."""
        count, batch = item
        self._samples += count
        return batch


class OurStream(Stream):
    """A stream over safeloader's loader, which counts samples in its own `stats()`."""

    loader: DataLoader[Any]

    def __init__(self, dataset: Any, **arguments: Any) -> None:
        loader: DataLoader[Any] = DataLoader(dataset, **arguments)
        super().__init__(loader, resolve_device(loader.device))
        # `stats()` covers only the current epoch. `_samples` and `_busy` sum the earlier ones.
        self._busy = 0.0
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

    def _unwrap(self, item: Any) -> Any:
        return item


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
        self._pairs = False  # whether the loader yields (number of samples, batch)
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

    def _unwrap(self, item: Any) -> Any:
        if not self._pairs:
            item = self._sizes.popleft() if self._sizes else 1, item
        batch = super()._unwrap(item)
        return _ToDevice(self._device).rebuild(batch) if self._device else batch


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
            self._sizes.append(len(indices) if hasattr(indices, "__len__") else 1)
            yield indices


class _ToDevice(Rebuilder):
    """Rebuilds a batch with each of its tensors on the device."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def replace(self, value: Any) -> Any:
        is_tensor = isinstance(value, torch.Tensor)
        return value.to(self._device, non_blocking=True) if is_tensor else UNHANDLED


# ---- Reading a batch as training would ----


_PAGE = 4096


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


# ---- CPU time and memory ----


def idle_seconds() -> float:
    """Return how long the CPUs that this process may run on have been idle so far, in sum."""
    import psutil

    # An affinity is no help where a container shows only its own CPUs, numbered from 0.
    times = psutil.cpu_times(percpu=True)
    allowed = getattr(os, "sched_getaffinity", lambda _: ())(0)
    own = [times[at] for at in allowed] if allowed and max(allowed) < len(times) else times
    return sum(each.idle + getattr(each, "iowait", 0.0) for each in own)


class ProcessTree:
    """Measures this process, together with the descendants that it starts from now on.

    Descendants that exist already, such as another loader's busy workers, are left out.
    """

    def __init__(self) -> None:
        import psutil

        self._own = psutil.Process()
        self._older = set(self._own.children(recursive=True))
        self._unreadable = psutil.Error

    def cpu_seconds(self) -> float:
        """Return the CPU time so far, with that of ended children where the system keeps it."""
        return self._total(lambda process: sum(process.cpu_times()[:4]))

    def queued_seconds(self) -> float:
        """Return how long threads have waited for a free CPU so far. It is 0 except on Linux."""
        return self._total(
            lambda process: sum(map(queued_seconds, glob.glob(f"/proc/{process.pid}/task/*")))
        )

    def memory_bytes(self) -> int:
        """Return the memory in use now, with each shared page counted once."""
        return int(self._total(self._memory))

    def _memory(self, process: Any) -> int:
        """Return one process's part of the memory.

        On Linux that is its proportional set size (PSS), which divides each shared page among its
        users. Elsewhere this process counts all of its pages, and the others count only their
        private pages.
        """
        try:
            info = process.memory_full_info()
        except (self._unreadable, OSError):
            return int(process.memory_info().rss)
        return int(getattr(info, "pss", info.rss if process is self._own else info.uss))

    def _total(self, measure: Callable[[Any], float]) -> float:
        """Add up `measure(process)` over this process and its new descendants."""
        total = 0.0
        for process in {self._own, *self._own.children(recursive=True)} - self._older:
            with contextlib.suppress(self._unreadable):  # it has just ended
                total += measure(process)
        return total
