"""What an epoch has handed out, how that is saved, and how a later run carries on from it.

Workers and the sampler run ahead of the training loop, so their present state is of no use. A saved
state instead says how to get back to the last batch that was handed out:

- The sampler is put back to an earlier checkpoint, and drawn from again. `cursor.py` does that.
- Each worker is put back to an earlier snapshot, and makes the batches since then again. Its
  `ReplayLog` records both. The saved format calls these logs "lanes".

`Progress` holds all this while the epoch runs. It outlives the iterator. A signal handler may call
`state_dict` between any two lines, so the parts of `Progress` never change in place: `next()` works
out new parts, and assigns them in one step, which is its last.

Users keep saved states, so the format can only be added to.
"""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypedDict, cast

import numpy as np
from torch.utils.data import DataLoader, IterableDataset

from safeloader._batches.messages import Batching, ReplayLog, Snapshot
from safeloader._batches.replay import raise_if_unsaved
from safeloader._compat import loading
from safeloader._engine.resume.cursor import SamplerCursor, SavedOrder
from safeloader._machine.ranks import rank_and_world_size

VERSION = 1


class Lane(TypedDict):
    """A `ReplayLog` in its saved form. The states of earlier releases lack the last four keys."""

    snapshot: Snapshot | None
    since: list[int]  # only the batches' numbers, since the sampler gives their indices again
    streamed: int
    ended: bool
    batches: int | None
    checksums: dict[int, int]
    origin: Snapshot | None
    random_before: dict[int, list[Any]]


def _lane_of(log: ReplayLog) -> Lane:
    """The saved form of a log whose snapshots are not pickled."""
    raise_if_unsaved(log)
    numbers = [number for number, _ in log.since]
    return cast("Lane", {**log._asdict(), "since": numbers, "checksums": {**log.checksums}})


class SavedState(TypedDict):
    """What `state_dict` returns. With `seeding="batch"`, it also has the key "seeding"."""

    version: int
    loader: dict[str, Any]  # see `settings_of`
    rank: int
    finished: bool
    position: int  # this and the next two are the `Position`
    missing: list[int]
    next_worker: int
    batches: int
    skipped: int
    base_seed: int
    shared_seed: int | None
    num_workers: int
    order: SavedOrder
    lanes: list[Lane]


class Position(NamedTuple):
    """How far an epoch has come: every batch below `number` is done, except those in `missing`.

    A batch is done once it has been handed out, or its error has been raised.
    """

    number: int = 0
    missing: frozenset[int] = frozenset()  # only with in_order=False
    next_worker: int = 0  # whose turn it is in the rotation
    logs: tuple[ReplayLog, ...] = ()  # one for each worker, where draws depend on the worker

    def after(self, number: int) -> tuple[int, frozenset[int]]:
        """The new `number` and `missing`, once the batch with this number is done too."""
        if number == self.number:
            return number + 1, self.missing
        missing = self.missing.union(range(self.number, number)) - {number}
        return max(self.number, number + 1), missing

    def oldest(self) -> int:
        """The number of the first batch whose indices would be needed to resume from here."""
        firsts = [min(log.since)[0] for log in self.logs if log.since]
        return min([self.number, *self.missing, *firsts])


class Delivered(NamedTuple):
    """What the training loop has been given."""

    position: Position
    batches: int = 0
    skipped: int = 0  # samples


@dataclass
class Progress:
    """All that is needed to save the state of one epoch."""

    cursor: SamplerCursor
    batching: Batching
    workers: int
    base_seed: int
    shared_seed: int | None
    delivered: Delivered
    before_last: Delivered  # what `delivered` was before the last batch
    # With no workers, this gives the log, for a number of batches that have been handed out.
    local_log: Callable[[int], ReplayLog] | None = None
    is_read_ahead: bool = False  # whether a framework holds the last batch, and has not used it
    ended: bool = False

    def used(self) -> Delivered:
        """What has been trained on, which is where a saved state resumes."""
        return self.before_last if self.is_read_ahead and not self.ended else self.delivered

    def save(self, loader: DataLoader[Any]) -> SavedState:
        """The saved form of this progress.

        The epoch counts as finished after `len(loader)` batches, since frameworks stop there
        without asking for one more.
        """
        position, batches, skipped = self.used()
        count = batches if self.batching.iterable else position.number - len(position.missing)
        if self.local_log:
            logs = [self.local_log(position.number)]
        else:
            logs = [_with_snapshots_unpickled(log) for log in position.logs]
        state: SavedState = {
            "version": VERSION,
            "loader": settings_of(loader),
            "rank": rank_and_world_size()[0],
            "finished": self.ended or count == _length(loader),
            "position": position.number,
            "missing": sorted(position.missing),
            "next_worker": position.next_worker,
            "batches": batches,
            "skipped": skipped,
            "base_seed": self.base_seed,
            "shared_seed": self.shared_seed,
            "num_workers": self.workers,
            "order": self.cursor.state(position.oldest()),
            "lanes": [*map(_lane_of, logs)],
        }
        return cast("SavedState", {**state, "seeding": "batch"}) if self.batching.seeded else state


def _with_snapshots_unpickled(log: ReplayLog) -> ReplayLog:
    return log._replace(since=()).converted(pickle.loads)._replace(since=log.since)


def _length(loader: DataLoader[Any]) -> int | None:
    """The loader's length, or None if it has none.

    An iterable dataset's length is used only if the user has called `len(loader)`.
    """
    if isinstance(loader.dataset, IterableDataset) and not loading.was_measured(loader):
        return None
    return length_of(loader)


def length_of(obj: Any) -> int | None:
    """The length of a loader or a dataset, or None if it has none."""
    with contextlib.suppress(TypeError, NotImplementedError):
        return len(obj)
    return None


def settings_of(loader: DataLoader[Any]) -> dict[str, Any]:
    """Describe the settings that must not change between saving a state and loading it.

    With another `batch_size`, for example, "batch 10" would stand for other samples.
    """
    streaming = isinstance(loader.dataset, IterableDataset)
    own_batches = loader.batch_size is None and loader.batch_sampler is not None
    batcher: Any = loader.batch_sampler if own_batches else loader
    batch_size = getattr(batcher, "batch_size", None)
    return {
        "kind of dataset": "iterable" if streaming else "map",
        "len(dataset)": None if streaming else length_of(loader.dataset),
        "batch_size": int(batch_size) if isinstance(batch_size, (int, np.integer)) else None,
        "drop_last": bool(getattr(batcher, "drop_last", False)),
        "sampler": type(batcher if own_batches else loader.sampler).__name__,
        "generator": "none" if loader.generator is None else "given",
        "world size": rank_and_world_size()[1],
    }
