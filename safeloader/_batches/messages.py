"""What the trainer and a worker say to each other.

    trainer                      worker
    Prepare -------------------> imports what a loader that has just been built will need
    Load ----------------------> rebuilds the dataset, seeds, runs worker_init_fn
         <---------------------- CatchingUp, each second while it replays the Load's log
         <---------------------- Ready
    Task ----------------------> fetches and collates; every Task gets one answer, in order
         <---------------------- Done, or Returned if the trainer revoked it in time
    Rewind --------------------> a persistent worker starts its next epoch
         <---------------------- Rewound
    Drop ----------------------> forgets the dataset, and is warm for the next Load
         <---------------------- Dropped

A worker may send NewSegment, Logged, Warned and Question at any time. It ends when the socket
closes. Task and Done, one of each for every batch, travel as plain tuples, which pickle faster.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict

if TYPE_CHECKING:
    from safeloader._batches.failures import Failure, LocalFailure
    from safeloader._containers.shared_cache import CacheUsage
    from safeloader._process.output import Stream
    from safeloader._snapshot.pickling.unpacking import PayloadRef
    from safeloader._snapshot.program.settings import Settings


class ScriptCode(NamedTuple):
    """The main script, for a worker to import."""

    code: bytes  # marshalled: the very code that the trainer runs, whatever is on disk by now
    path: str
    package: str | None


class Delivery(NamedTuple):
    """A dataset, with all that a worker needs to load it."""

    settings: Settings
    script: ScriptCode | None
    label: PayloadRef
    device: str | None


class Prepare(NamedTuple):
    """Tells a new worker what to import while the trainer is still busy with other things."""

    settings: Settings
    script: ScriptCode | None
    libraries: list[str]  # the modules that the dataset's pickle names


class Batching(NamedTuple):
    """The settings of a loader that decide how samples become batches."""

    iterable: bool
    auto_collation: bool  # false with batch_size=None, where a batch is one sample
    size: int  # the number of samples in a stream's batch
    drop_last: bool
    max_skipped: int
    seeded: bool  # whether each batch is seeded by its number
    threads: int


class Snapshot(TypedDict, total=False):
    """Where a dataset stands between two batches. Saved states hold it, so keys only get added."""

    ended: bool  # whether the stream has ended
    drawn: int  # the number of items that the stream has been asked for
    dataset: Any  # its `state_dict`
    iterator: Any  # the `state_dict` of the stream's iterator
    is_partial: bool  # whether those two leave out the samples in a shuffle buffer
    generators: dict[str, Any]  # the states of those that a map-style dataset holds, by path
    random: list[Any]  # the states of a worker's global generators
    error: str  # in place of all the rest, if `state_dict` has raised


class ReplayLog(NamedTuple):
    """A dataset's last snapshot, and the batches that it has made since. `replay.py` reads it.

    Between the trainer and a worker, the snapshots and the indices are each pickled.
    """

    snapshot: Any = None  # None means the worker's state just after it was seeded
    since: tuple[tuple[int, Any], ...] = ()  # of a map-style dataset: numbers and indices
    streamed: int = 0  # of a stream: only the number of batches
    ended: bool = False
    # The rest serves to read a stream again from the epoch's start.
    batches: int | None = 0  # the number in the whole epoch; None if it is not to be read again
    checksums: dict[int, int] = {}  # of a few batches, by their count from 1
    origin: Any = None  # a persistent worker's snapshot at the epoch's start
    # With no workers, the training loop also draws from the global generators. So these are their
    # states before each batch that has a checksum.
    random_before: dict[int, list[Any]] = {}

    def after(self, done: Done, indices: bytes | None) -> ReplayLog:
        """The log once a worker has also made this batch. A stream's batch has no indices."""
        snapshot, since, streamed, _, batches, checksums, origin, before = self
        if indices is None and batches is not None:
            batches += 1
            if done.checksum is not None:
                checksums = {**checksums, batches: done.checksum}
        if done.snapshot is not None:
            snapshot, since, streamed = done.snapshot, (), 0
        elif indices is None:
            streamed += 1
        else:
            since += ((done.number, indices),)
        ended = done.exhausted
        return ReplayLog(snapshot, since, streamed, ended, batches, checksums, origin, before)

    def converted(self, convert: Callable[[Any], Any]) -> ReplayLog:
        """The log with its snapshots and indices pickled, or unpickled, by `convert`."""
        return self._replace(
            snapshot=self.snapshot and convert(self.snapshot),
            origin=self.origin and convert(self.origin),
            since=tuple((number, convert(indices)) for number, indices in self.since),
        )


class WorkerConfig(NamedTuple):
    """One worker's part in an epoch."""

    worker_id: int
    num_workers: int
    base_seed: int
    shared_seed: int | None  # for DataPipes
    batching: Batching
    # Whether to take a snapshot after every batch, as long as that is cheap. It is true if the
    # sampler has a `state_dict`.
    snapshot_always: bool
    is_exact: bool  # whether the loader has resume="exact"
    survived_signals: frozenset[int]
    unthreaded: int | None = None  # a batch that killed a worker, to be fetched sample by sample


class Load(NamedTuple):
    """Gives a worker a dataset, and begins its epoch."""

    delivery: Delivery
    config: WorkerConfig
    log: ReplayLog | None  # to carry on from
    output: tuple[Stream, ...] = ()


Task = tuple[int, bytes, list[int]]  # the batch's number, its pickled indices, slots given back
REPLAY = -1  # in place of a batch's number: the batch is made again, and not sent


class Rewind(NamedTuple):
    """Begins the next epoch of a persistent worker, which keeps its dataset."""

    config: WorkerConfig
    output: tuple[Stream, ...] = ()


class Drop(NamedTuple):
    """Ends a worker's epoch. `returned` lists the slots of shared memory that it gets back."""

    returned: list[int]


class CatchingUp(NamedTuple):
    """Says how many of its log's batches a worker has made again."""

    done: int
    total: int


class Ready(NamedTuple):
    """Answers `Load`. If loading failed, the error comes as the result of each batch."""

    time: float
    refusal: str | None  # why it could not get to where its log says, if it could not


class Done(NamedTuple):
    """Answers a task, with the batch or with the failure that takes its place."""

    number: int
    batch: Any  # as sent, it is encoded, or None if there is none
    failure: Failure | LocalFailure | None = None
    exhausted: bool = False  # whether the worker's stream has ended
    samples: int = 0
    # The samples that were dropped, each with its position in the batch or in the stream.
    skipped: tuple[tuple[int, Failure | LocalFailure], ...] = ()
    checksum: int | None = None  # only a few batches of a stream have one
    snapshot: bytes | None = None  # the worker's state after this batch
    busy_seconds: float = 0.0
    cpu_seconds: float = 0.0
    shared_bytes: int = 0
    caches: CacheUsage = ()  # how the batch used each `SharedCache`


class Returned(NamedTuple):
    """Answers a task that the trainer took back before the worker began it."""

    number: int
    serial: int  # its place among all the tasks that this worker has been sent, from 1


class Rewound(NamedTuple):
    """Answers `Rewind`, with the snapshot from which a new worker could begin the same epoch."""

    snapshot: bytes | None


class Dropped(NamedTuple):
    """Answers `Drop`. A worker that is not `clean` must not be used again."""

    clean: bool


class Question(NamedTuple):
    """Asks whether a large object that was not sent equals the worker's own.

    The worker is in the middle of a sample, so the answer comes through its status page.
    """

    key: int
    fingerprint: bytes


class Logged(NamedTuple):
    """A log record, as its attributes."""

    record: dict[str, Any]


class Warned(NamedTuple):
    """A warning that was issued in a worker, for the trainer to issue again."""

    text: str
    category: list[tuple[str, str]]  # module and name of the class, then of its bases
    filename: str
    lineno: int
    module: str | None


# What a process of `get_context` is told as it starts.


class Call(NamedTuple):
    """A function and its arguments."""

    target: Callable[..., object] | None
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Job(NamedTuple):
    """What a process is to do. A subclass of `Process` may have its own `run` and attributes."""

    cls: type[Any]
    attributes: dict[str, Any]
    call: Call


class SendOptions(NamedTuple):
    """The options of a loader that decide how its dataset is checked and sent."""

    pickling: str = "warn"
    import_script: bool | None = None
