"""Counts what happens in an epoch, and says in words where the time went.

Each part of an epoch keeps its own figures, in one of the small classes here. `Figures` holds them
all, outlives the epoch, and gathers them into the user's `Stats`.
"""

from __future__ import annotations

import enum
import time
from dataclasses import dataclass, field
from typing import Any

from safeloader._batches.batches import show
from safeloader._batches.messages import Done
from safeloader._containers.shared_cache import CacheUsage, SharingAdvice, sharing_advice
from safeloader._engine import limits
from safeloader._importer.shared_imports import obstacle, shared_imports
from safeloader._transport.memory import format_bytes

_BOTTLENECK = 0.1  # of the epoch's time, spent waiting
_SLOW_BATCH = 4  # times the average of the batches before it
_SATURATED = 0.85  # of the workers' time, spent on batches
_SLOW_START = 0.1  # of the epoch's time, spent waiting for new workers
_MANY_MISSES = 0.1  # of the look-ups in caches
_SLOW_PICKLE = 0.15  # seconds
_LARGE_PICKLE = 1 << 20


_SEND_LESS = (
    "Workers keep only plain data that does not change, and the rest is pickled again for each "
    "epoch. Fix: keep it in a safeloader.SharedList or in arrays"
)


class Resending(enum.Enum):
    """How often a loader sends its dataset. Each value is the advice for when that is slow."""

    EACH_EPOCH = f"{_SEND_LESS}, or set persistent_workers=True."
    TUNED = f"{_SEND_LESS}."  # also for each epoch, since "auto" has no persistent workers
    NEVER = "The workers persist, so later epochs do not send it again."


@dataclass(frozen=True, repr=False)
class Stats:
    """The figures of a loader's current or last epoch. Its text and repr name the bottleneck.

    Attributes:
        batches: Batches handed out so far.
        samples: Samples in those batches. With `batch_size=None` the loader cannot know that, so
            this counts the dataset's items, and the text leaves it out.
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
    _seconds: float = 0.0  # since start-up ended
    _knows_samples: bool = True
    _on_slow_samples: str = ""
    _notes: tuple[str, ...] = ()  # further lines of the text
    _on_starting: str = field(default="", compare=False)  # on `share_imports`

    def __repr__(self) -> str:
        """The same as its text, since a notebook shows the repr."""
        return str(self)

    def __str__(self) -> str:
        if not self.batches:
            return "No batch has been loaded yet."
        samples = f", {self.samples} sample{'s' * (self.samples != 1)}" * self._knows_samples
        lines = [
            f"{self.batches} batch{'es' * (self.batches != 1)}{samples} in {self._seconds:.2f} s, "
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
        lines += filter(None, [self._verdict(), *self._notes, self._on_starting])
        return "\n".join(lines)

    @property
    def _waiting(self) -> float:
        return min(1.0, self.wait_seconds / self._seconds) if self._seconds > 0 else 0.0

    def _verdict(self) -> str:
        """Say whether loading is the bottleneck, and if so, what to change."""
        if self._waiting < _BOTTLENECK:
            return "Loading is not the bottleneck."
        if self._on_slow_samples and self.worker_busy < _SATURATED:
            return self._on_slow_samples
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


class Timeline:
    """When an epoch began, was ready and was last asked for a batch, by `perf_counter`."""

    def __init__(self) -> None:
        self.began = self.ready = self.latest = time.perf_counter()
        self.waited = 0.0  # in `next()`, after start-up
        self._is_starting = True

    @property
    def startup(self) -> float:
        return self.ready - self.began

    @property
    def seconds(self) -> float:
        """The seconds from the end of start-up to the latest moment that was recorded."""
        return max(0.0, self.latest - self.ready)

    def note_ready(self, clock_time: float) -> None:
        """Extend start-up to `clock_time`, which is by `time.time()` and may be a worker's."""
        if self._is_starting:
            now = time.perf_counter()
            self.ready = max(self.ready, min(now, now + clock_time - time.time()))
            self.waited = min(self.waited, self.seconds)  # the rest was start-up

    def end_startup(self) -> None:
        """From now on, a worker that starts does not count as start-up."""
        self._is_starting = False

    def note_wait(self, began: float) -> None:
        """Count a call of `next()` that was made at `began`, and is now over."""
        self.latest = time.perf_counter()
        self.waited += self.latest - max(began, self.ready)


@dataclass
class BatchFigures:
    """What an `Epoch` has handed out."""

    batches: int = 0
    samples: int = 0
    skipped: list[Any] = field(default_factory=list)
    transfer: tuple[str, str] = "", ""  # the route, and its reason
    cache_hits: int = 0
    cache_misses: int = 0
    caches: dict[bytes, tuple[int, bool]] = field(default_factory=dict)  # bytes, and whether full
    sharing: list[SharingAdvice] = field(default_factory=list)  # for each of those caches

    def note_caches(self, usage: CacheUsage) -> None:
        """Add up how one batch used each `SharedCache`."""
        for token, hits, misses, size, is_full in usage:
            if token not in self.caches:
                self.sharing.append(sharing_advice(token))
            self.cache_hits += hits
            self.cache_misses += misses
            # Batches are made in any order, so the largest size is taken to be the latest.
            self.caches[token] = max((size, is_full), self.caches.get(token, (0, False)))

    def advice_on_sharing(self) -> str:
        """Say why the ranks do not share a cache, if that was asked for or would help."""
        is_missing = self.cache_misses > _MANY_MISSES * (self.cache_hits + self.cache_misses)
        texts = (each.text for each in self.sharing if is_missing or not each.only_if_missing)
        return next(filter(None, texts), "")


@dataclass
class WorkerFigures:
    """What a `WorkerGroup` has seen of its workers in one epoch."""

    count: int = 0  # of workers. With "auto", `Tuning` changes it, and gives the reason.
    reason: str = ""
    made: int = 0  # batches
    busy: float = 0.0  # seconds
    cpu: float = 0.0
    slow: float = 0.0  # the seconds of those batches that took far longer than the others
    slowest: tuple[float, int] = 0.0, 0  # the seconds and the number of the slowest of them
    restarts: int = 0
    has_new_workers: bool = False  # whether this epoch's dataset is the first for any of them
    private_bytes: int = 0  # the memory that the largest worker has to itself
    shared_bytes: dict[int, int] = field(default_factory=dict)  # for each worker's batches

    def note_batch(self, worker: int, done: Done) -> None:
        if done.busy_seconds * self.made > _SLOW_BATCH * self.busy:
            self.slow += done.busy_seconds
            self.slowest = max(self.slowest, (done.busy_seconds, done.number))
        self.made += 1
        self.busy += done.busy_seconds
        self.cpu += done.cpu_seconds
        self.shared_bytes[worker] = done.shared_bytes


@dataclass
class SendingFigures:
    """What it has cost a `Shipper` to send the dataset."""

    seconds: float = 0.0  # of pickling
    pickled_bytes: int = 0
    shared_bytes: int = 0
    shares_imports: bool = False
    largest: tuple[tuple[str, int], ...] = ()  # the parts that were sent, with their bytes
    kept_bytes: int = 0  # of the pickle of the data that warm workers keep, which is made once
    resending: Resending = Resending.EACH_EPOCH

    @property
    def both_ways(self) -> float:
        """The seconds of pickling and unpickling, which takes about as long again."""
        return 2 * self.seconds

    @property
    def is_slow(self) -> bool:
        """Whether pickling the dataset was slow because of its size."""
        return self.seconds >= _SLOW_PICKLE and self.pickled_bytes >= _LARGE_PICKLE


@dataclass
class Figures:
    """The figures of one epoch's parts, which go on changing while the epoch runs."""

    verification: Verification
    knows_samples: bool = True  # false if the dataset's items may be whole batches
    timeline: Timeline = field(default_factory=Timeline)
    handed_out: BatchFigures = field(default_factory=BatchFigures)
    workers: WorkerFigures = field(default_factory=WorkerFigures)
    sending: SendingFigures = field(default_factory=SendingFigures)

    @property
    def is_sending_costly(self) -> bool:
        """Whether sending the dataset takes over a quarter of each epoch."""
        is_repeated = self.sending.is_slow and self.sending.resending is not Resending.NEVER
        return is_repeated and self.timeline.seconds <= 3 * self.sending.both_ways

    def advice_on_sending(self) -> str:
        """If the dataset is slow to send, say how slow, what its largest parts are, and the fix."""
        sent, seconds = self.sending, self.sending.both_ways
        if not sent.is_slow:
            return ""
        parts = ", ".join(f"{path} ({format_bytes(size)})" for path, size in sent.largest)
        largest = f" The largest things sent: {parts}." if parts else ""
        return (
            f"Sending the dataset to the workers takes about {seconds:.1f} s, of an epoch of "
            f"{seconds + self.timeline.seconds:.1f} s.{largest}\n{sent.resending.value}"
        )

    def advice_on_starting(self) -> str:
        """Advise `share_imports` if start-up or memory is high, or say what it could not share."""
        if self.sending.shares_imports:
            return shared_imports().explanation()
        if obstacle():
            return ""
        findings = [limits.memory_finding(self.workers.count * self.workers.private_bytes)]
        starting = self.timeline.startup - self.sending.seconds
        whole = self.timeline.startup + self.timeline.seconds
        if self.workers.has_new_workers and starting > max(1.0, _SLOW_START * whole):
            findings.append(f"Starting new workers has taken {starting:.1f} s of {whole:.1f} s.")
        return limits.with_fix(findings)

    def advice_on_slow_samples(self) -> str:
        """Name slow samples as the bottleneck, if they can account for half of the waiting."""
        workers, (seconds, number) = self.workers, self.workers.slowest
        if not workers.slow or 2 * workers.slow < self.timeline.waited:
            return ""
        return (
            f"A few slow samples are the bottleneck: batch {number} took {seconds:.2g} s, and the "
            f"average batch {workers.busy / workers.made:.2g} s. Make those samples cheaper, or "
            "raise prefetch_factor until the prefetched batches outlast one of them."
        )

    def stats(self) -> Stats:
        timeline, handed_out, workers = self.timeline, self.handed_out, self.workers
        available = workers.count * timeline.seconds
        notes = self.verification.text, handed_out.advice_on_sharing(), self.advice_on_sending()
        return Stats(
            batches=handed_out.batches,
            samples=handed_out.samples,
            wait_seconds=max(0.0, timeline.waited),
            startup_seconds=timeline.startup,
            worker_busy=min(1.0, workers.busy / available) if available else 0.0,
            shared_bytes=self.sending.shared_bytes + sum(workers.shared_bytes.values()),
            restarts=workers.restarts,
            skipped=tuple(handed_out.skipped),
            workers=workers.count,
            workers_reason=workers.reason,
            transfer=handed_out.transfer[0],
            transfer_reason=handed_out.transfer[1],
            cache_hits=handed_out.cache_hits,
            cache_misses=handed_out.cache_misses,
            cache_bytes=sum(size for size, _ in handed_out.caches.values()),
            cache_full=any(is_full for _, is_full in handed_out.caches.values()),
            _seconds=timeline.seconds,
            _on_slow_samples=self.advice_on_slow_samples(),
            _knows_samples=self.knows_samples,
            _notes=notes,
            _on_starting=self.advice_on_starting(),
        )
