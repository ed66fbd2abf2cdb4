"""What the trainer and a worker say to each other.

    trainer                      worker
    Load ----------------------> rebuilds the dataset, seeds, runs worker_init_fn
         <---------------------- Ready
    Task ----------------------> fetches and collates; every Task gets one Done, in order
         <---------------------- Done
    Rewind --------------------> a persistent worker starts its next epoch
         <---------------------- Rewound
    Drop ----------------------> forgets the dataset, and is warm for the next Load
         <---------------------- Dropped

A worker may send NewSegment, Logged and Warned at any time. It ends when the socket closes.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from safeloader._payload.unpacking import PayloadRef
    from safeloader._state.settings import Settings
    from safeloader._transport.arena import SlotRef
    from safeloader._workers.failures import Failure
    from safeloader._workers.fetching import Batching


class ScriptCode(NamedTuple):
    code: bytes  # marshalled: the very code that the trainer runs, whatever is on disk by now
    path: str
    package: str | None


class Delivery(NamedTuple):
    """A dataset, with all that a worker needs to load it."""

    settings: Settings
    script: ScriptCode | None
    label: PayloadRef
    device: str | None


class WorkerConfig(NamedTuple):
    """One worker's part in an epoch."""

    worker_id: int
    num_workers: int
    base_seed: int
    shared_seed: int | None  # for DataPipes
    batching: Batching
    snapshot_always: bool


class Load(NamedTuple):
    delivery: Delivery
    role: WorkerConfig
    snapshot: bytes | None  # to carry on from


class Task(NamedTuple):
    number: int  # REPLAY if only its effect on the worker's state is wanted
    indices: bytes
    returned: list[int]  # slots


REPLAY = -1


class Rewind(NamedTuple):
    shared_seed: int | None
    new_memory: bool


class Drop(NamedTuple):
    returned: list[int]
    new_memory: bool


class Ready(NamedTuple):
    time: float
    reusable: bool
    replayable: bool


class Done(NamedTuple):
    number: int
    payload: bytes | SlotRef | None  # None if there is no batch
    failure: Failure | None
    exhausted: bool
    samples: int
    skipped: list[tuple[int, Failure]]  # positions in the batch, or in the stream
    snapshot: bytes | None  # the worker's state after this batch
    busy_seconds: float
    shared_bytes: int


class Rewound(NamedTuple):
    snapshot: bytes | None


class Dropped(NamedTuple):
    pass


class Logged(NamedTuple):
    record: dict[str, Any]


class Warned(NamedTuple):
    text: str
    category: list[tuple[str, str]]  # module and name of the class, then of its bases
    filename: str
    lineno: int
    module: str | None
