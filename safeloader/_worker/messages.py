"""What the trainer and a worker say to each other.

    trainer                      worker
    Prepare -------------------> imports what a loader that has just been built will need
    Load ----------------------> rebuilds the dataset, seeds, runs worker_init_fn
         <---------------------- Ready
    Task ----------------------> fetches and collates; every Task gets one answer, in order
         <---------------------- Done, or Returned if the trainer revoked it in time
    Rewind --------------------> a persistent worker starts its next epoch
         <---------------------- Rewound
    Drop ----------------------> forgets the dataset, and is warm for the next Load
         <---------------------- Dropped

A worker may send NewSegment, Logged, Warned, Question and Sighting at any time. It ends when the
socket closes. Task and Done, one of each for every batch, travel as plain tuples, which pickle
faster.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from safeloader._snapshot.pickling.unpacking import PayloadRef
    from safeloader._snapshot.program.settings import Settings
    from safeloader._snapshot.shared_cache import Usage
    from safeloader._worker.batches import Batching
    from safeloader._worker.failures import Failure, LocalFailure
    from safeloader._worker.output import Stream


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
    watch_repeats: bool  # whether to send `Sighting`s
    survived_signals: frozenset[int]
    unthreaded: int | None = None  # a batch that killed a worker, to be fetched sample by sample


class Load(NamedTuple):
    """Gives a worker a dataset, and begins its epoch."""

    delivery: Delivery
    config: WorkerConfig
    snapshot: bytes | None  # to carry on from
    output: tuple[Stream, ...] = ()


Task = tuple[int, bytes, list[int]]  # the batch's number, its pickled indices, slots given back
REPLAY = -1  # in place of a batch's number: make the batch, but do not send it


class Rewind(NamedTuple):
    """Begins the next epoch of a persistent worker, which keeps its dataset."""

    config: WorkerConfig
    output: tuple[Stream, ...] = ()


class Drop(NamedTuple):
    """Ends a worker's epoch. `returned` lists the slots of shared memory that it gets back."""

    returned: list[int]


class Ready(NamedTuple):
    """Answers `Load`. If loading failed, the error comes as the result of each batch."""

    time: float
    reusable: bool  # false if importing the script failed half-way
    replayable: bool  # whether a new worker could be brought to where this one stands


class Done(NamedTuple):
    """Answers a task, with the batch or with the failure that takes its place."""

    number: int
    batch: Any  # as sent, it is encoded, or None if there is none
    failure: Failure | LocalFailure | None = None
    exhausted: bool = False  # whether the worker's stream has ended
    samples: int = 0
    # The samples that were dropped, each with its position in the batch or in the stream.
    skipped: tuple[tuple[int, Failure | LocalFailure], ...] = ()
    snapshot: bytes | None = None  # the worker's state after this batch
    busy_seconds: float = 0.0
    cpu_seconds: float = 0.0
    shared_bytes: int = 0
    caches: Usage = ()  # how the batch used each `SharedCache`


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


class Sighting(NamedTuple):
    """Reports a hash of a worker's random state or of its samples.

    The trainer warns of repeated data if two workers report the same hash.
    """

    generator: str | None  # its path; None for the stream's samples
    digest: bytes
    across_epochs: bool = False  # whether an equal one from another epoch counts too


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
