"""Counts what happens in an epoch, and says in words where the time went."""

from __future__ import annotations

import enum
import time
from dataclasses import dataclass, field
from typing import Any

from safeloader._batches.batches import show
from safeloader._containers.shared_cache import CacheUsage
from safeloader._engine import start_costs
from safeloader._transport.memory import format_bytes

_BOTTLENECK = 0.1  # of the epoch's time, spent waiting
_SLOW_PICKLE = 0.15  # seconds
_LARGE_PICKLE = 1 << 20


def _send_less(largest: tuple[tuple[str, int], ...]) -> str:
    """The advice for a dataset that is slow to send, given its largest parts."""
    parts = ", ".join(f"{path} ({format_bytes(size)})" for path, size in largest)
    return (f"The largest things sent: {parts}.\n" if parts else "") + (
        "Small Python objects are pickled again for each epoch. Fix: keep them in a "
        "safeloader.SharedList or in arrays, or set persistent_workers=True."
    )


@dataclass(frozen=True, repr=False)
class Stats:
    """The figures of a loader's current or last epoch. Its text and repr name the bottleneck.

    Attributes:
        batches: Batches handed out so far.
        samples: Samples in those batches.
        wait_seconds: Time spent in `next()`, start-up aside.
        startup_seconds: From `iter()` until every worker had the dataset.
        worker_busy: The share of their time that workers spent on batches, from 0 to 1.
        shared_bytes: Shared memory held for the dataset and for batches.
        restarts: Workers that died and were replaced.
        skipped: The indices that were dropped; for an iterable dataset, positions in the stream.
        workers: The number of workers.
        workers_reason: With `num_workers="auto"`, why it is that number.
        transfer: How batches went to the device: "direct", "pinned", "plain", or "" if they stay.
        transfer_reason: Why that was not the direct way.
        cache_hits: Look-ups in a `SharedCache` that found their key.
        cache_misses: Look-ups that did not.
        cache_bytes: The memory that those caches take.
        cache_full: Whether one of those caches has had no room for a value.

    Example:
        >>> loader = DataLoader(range(10), batch_size=4)
        >>> batches = list(loader)
        >>> loader.stats().samples
        10
    """

    __module__ = "safeloader"

    batches: int = 0
    samples: int = 0
    wait_seconds: float = 0.0
    startup_seconds: float = 0.0
    worker_busy: float = 0.0
    shared_bytes: int = 0
    restarts: int = 0
    skipped: tuple[Any, ...] = ()
    workers: int = 0
    workers_reason: str = ""
    transfer: str = ""
    transfer_reason: str = ""
    cache_hits: int = 0
    cache_misses: int = 0
    cache_bytes: int = 0
    cache_full: bool = False
    _seconds: float = field(default=0.0, repr=False)  # since start-up ended
    _pickling_seconds: float = field(default=0.0, repr=False)
    _on_starting: str = field(default="", repr=False, compare=False)  # see `start_costs.advice`
    _largest: tuple[tuple[str, int], ...] = field(default=(), repr=False)  # paths, with bytes
    _verification: str = field(default="", repr=False)

    def __repr__(self) -> str:
        """The same as its text, since a notebook shows the repr."""
        return str(self)

    def __str__(self) -> str:
        if not self.batches:
            return "No batch has been loaded yet."
        lines = [
            f"{self.batches} batch{'es' * (self.batches != 1)}, "
            f"{self.samples} sample{'s' * (self.samples != 1)} in {self._seconds:.2f} s, "
            f"after {self.startup_seconds:.2f} s of start-up",
            f"The training loop waited {self.wait_seconds:.2f} s ({self._waiting:.0%}).",
        ]
        if self.workers:
            lines.append(
                f"Workers: {self.workers}, {self.worker_busy:.0%} busy, "
                f"{format_bytes(self.shared_bytes)} of shared memory, {self.restarts} restarted"
            )
        if self.workers_reason:
            lines.append(f'num_workers="auto" has chosen {self.workers}: {self.workers_reason}.')
        if self.transfer:
            why = f" ({self.transfer_reason})" if self.transfer_reason else ""
            lines.append(f"Copies to the device: {self.transfer}{why}")
        if look_ups := self.cache_hits + self.cache_misses:
            full = ". It is full: raise max_bytes, or cache less." if self.cache_full else ""
            lines.append(
                f"SharedCache: {self.cache_hits} hits in {look_ups} look-ups, "
                f"{format_bytes(self.cache_bytes)}{full}"
            )
        if self.skipped:
            lines.append(f"Skipped indices: {show(list(self.skipped))}")
        lines += filter(None, [self._verification, self._verdict()])
        if self._pickling_seconds > _SLOW_PICKLE:
            advice = _send_less(self._largest)
            lines.append(f"Sending the dataset took {self._pickling_seconds:.1f} s. {advice}")
        if self._on_starting:
            lines.append(self._on_starting)
        return "\n".join(lines)

    @property
    def _waiting(self) -> float:
        return min(1.0, self.wait_seconds / self._seconds) if self._seconds > 0 else 0.0

    def _verdict(self) -> str:
        """Say whether loading is the bottleneck, and if so, what to change."""
        if self._waiting < _BOTTLENECK:
            return "Loading is not the bottleneck."
        if self.workers_reason:
            tuned = self.worker_busy >= 0.5 or not self.workers
            return f"Loading is the bottleneck{': make each sample cheaper' if tuned else ''}."
        if not self.workers:
            return "Loading is the bottleneck: set num_workers, so that it overlaps with training."
        if self.worker_busy < 0.5 and self.batches <= 2 * self.workers:
            return "Loading is the bottleneck, but the epoch is too short to keep workers busy."
        if self.worker_busy < 0.5:
            return (
                "Loading is the bottleneck, though workers are often idle: raise prefetch_factor."
            )
        return "Loading is the bottleneck: add workers if CPUs are free, or make samples cheaper."


class Verdict(enum.Enum):
    OPEN = enum.auto()  # the comparison is unfinished, or has raised, so the next epoch repeats it
    VERIFIED = enum.auto()
    NOT_VERIFIED = enum.auto()


@dataclass
class Verification:
    """What `verify=` has shown for one loader. It is filled in as the first batches come."""

    verdict: Verdict = Verdict.OPEN
    text: str = ""
    seconds: float = 0.0


class EpochCounters:
    """The running counts of one epoch, from which `Stats` is made. Times are by `perf_counter`."""

    def __init__(self, workers: int, dataset_bytes: int = 0) -> None:
        self.workers, self.workers_reason = workers, ""
        self.began = self.ready = self.latest = time.perf_counter()
        self.is_ready = False  # once true, a worker that starts later does not count as start-up
        self.batches = self.samples = self.restarts = self.made = self.pickled_bytes = 0
        self.waited = self.busy = self.cpu = self.pickling = 0.0
        self.dataset_bytes = dataset_bytes
        self.worker_bytes: dict[int, int] = {}
        self.shares_imports = False
        self.private_bytes = 0  # the memory that the largest worker has to itself
        self.spawned_bytes = 0  # the private memory of all the pool's spawned workers together
        self.skipped: list[Any] = []
        self.transfer = "", ""  # the route, and its reason
        self.largest: tuple[tuple[str, int], ...] = ()  # the parts that were sent, with their bytes
        self.verification = Verification()
        self.cache_hits = self.cache_misses = 0
        self.caches: dict[bytes, tuple[int, bool]] = {}  # by name: the bytes, and whether full

    def note_caches(self, usage: CacheUsage) -> None:
        """Add up how one batch used each `SharedCache`."""
        for name, hits, misses, size, is_full in usage:
            self.cache_hits += hits
            self.cache_misses += misses
            # Workers' reports come in any order, so the largest size is taken to be the latest.
            self.caches[name] = max((size, is_full), self.caches.get(name, (0, False)))

    @property
    def is_slow_to_send(self) -> bool:
        """Whether pickling the dataset was slow because of its size."""
        return self.pickling >= _SLOW_PICKLE and self.pickled_bytes >= _LARGE_PICKLE

    def for_next_epoch(self, workers: int) -> EpochCounters:
        """New counts for persistent workers, which keep their dataset and their memory."""
        counters = EpochCounters(workers, self.dataset_bytes)
        counters.shares_imports = self.shares_imports
        counters.private_bytes, counters.spawned_bytes = self.private_bytes, self.spawned_bytes
        return counters

    def note_ready(self, clock_time: float) -> None:
        """Extend the epoch's start-up to `clock_time`, when a worker had loaded the dataset.

        `clock_time` is by the worker's `time.time()`. Nothing changes after a restart, or once
        `is_ready` is set.
        """
        if not (self.restarts or self.is_ready):
            now = time.perf_counter()
            self.ready = max(self.ready, min(now, now + clock_time - time.time()))
            self.waited = min(self.waited, max(0.0, self.latest - self.ready))  # it was start-up

    def advice_on_sending(self) -> str | None:
        """A warning if sending the dataset took over a quarter of this epoch, and otherwise None.

        Sending is taken to be twice the time of pickling, since unpickling takes about as long
        again.
        """
        sending, rest = 2 * self.pickling, max(0.0, self.latest - self.ready)
        if not self.is_slow_to_send or rest > 3 * sending:
            return None
        return (
            f"Sending the dataset to the workers takes about {sending:.1f} s, of an epoch of "
            f"{sending + rest:.1f} s. {_send_less(self.largest)}"
        )

    def stats(self) -> Stats:
        workers, seconds = self.workers, max(0.0, self.latest - self.ready)
        on_starting = start_costs.advice(self.shares_imports, self.spawned_bytes) if workers else ""
        return Stats(
            batches=self.batches,
            samples=self.samples,
            wait_seconds=max(0.0, self.waited),
            startup_seconds=self.ready - self.began,
            worker_busy=min(1.0, self.busy / (workers * seconds)) if workers and seconds else 0.0,
            shared_bytes=self.dataset_bytes + sum(self.worker_bytes.values()),
            restarts=self.restarts,
            skipped=tuple(self.skipped),
            workers=workers,
            workers_reason=self.workers_reason,
            transfer=self.transfer[0],
            transfer_reason=self.transfer[1],
            cache_hits=self.cache_hits,
            cache_misses=self.cache_misses,
            cache_bytes=sum(size for size, _ in self.caches.values()),
            cache_full=any(is_full for _, is_full in self.caches.values()),
            _seconds=seconds,
            _pickling_seconds=self.pickling if self.pickled_bytes >= _LARGE_PICKLE else 0.0,
            _largest=self.largest,
            _verification=self.verification.text,
            _on_starting=on_starting,
        )
