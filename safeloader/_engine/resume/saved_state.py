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

import copy
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypedDict, cast

import numpy as np
from torch.utils.data import DataLoader, IterableDataset

from safeloader._batches.batches import BatchMaker, length_of
from safeloader._batches.failures import summarise
from safeloader._batches.messages import Batching, ReplayLog, Snapshot
from safeloader._batches.replay import raise_if_unsaved
from safeloader._compat import loading
from safeloader._engine.resume.cursor import SamplerCursor, SavedOrder
from safeloader._engine.tasks import Position
from safeloader._interrupts import raise_if_from_handler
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
    maker: BatchMaker | None = None  # with no workers, for as long as it has the epoch's state
    is_read_ahead: bool = False  # whether a framework holds the last batch, and has not used it
    ended: bool = False

    def used(self) -> Delivered:
        """What has been trained on, which is where a saved state resumes."""
        return self.before_last if self.is_read_ahead and not self.ended else self.delivered

    def with_present_state(self, delivered: Delivered) -> Delivered:
        """Put the state of the trainer's own dataset into the log, if it stands at `delivered`.

        A stream has gone too far if a signal handler asks in the middle of a batch. The log then
        keeps its earlier snapshot, and the count of the batches since.

        If `state_dict` raises, the error takes the state's place, so that only saving fails.
        """
        maker, position = self.maker, delivered.position
        if maker is None:
            return delivered
        if self.batching.iterable and (maker.batches > position.number or not maker.stateful):
            return delivered
        try:
            snapshot = copy.deepcopy(maker.snapshot())
        except Exception as error:
            raise_if_from_handler(error)
            snapshot = Snapshot(error=summarise(error))
        log = position.logs[0]._replace(snapshot=snapshot, streamed=0)
        return delivered._replace(position=position._replace(logs=(log,)))

    def save(self, loader: DataLoader[Any]) -> SavedState:
        """The saved form of this progress.

        The epoch counts as finished after `len(loader)` batches, since frameworks stop there
        without asking for one more. A stream's length counts only if the user has asked for it.
        """
        used = self.used()
        position, batches, skipped = present = self.with_present_state(used)
        count = batches if self.batching.iterable else position.number - len(position.missing)
        has_length = not self.batching.iterable or loading.was_measured(loader)
        unpack = pickle.loads if self.workers else copy.deepcopy
        is_new = present is not used  # whether the snapshot was copied just now
        state: SavedState = {
            "version": VERSION,
            "loader": settings_of(loader),
            "rank": rank_and_world_size()[0],
            "finished": self.ended or (has_length and count == length_of(loader)),
            "position": position.number,
            "missing": sorted(position.missing),
            "next_worker": position.next_worker,
            "batches": batches,
            "skipped": skipped,
            "base_seed": self.base_seed,
            "shared_seed": self.shared_seed,
            "num_workers": self.workers,
            "order": self.cursor.state(position.oldest()),
            "lanes": [_lane_of(log, None if is_new else unpack) for log in position.logs],
        }
        return cast("SavedState", {**state, "seeding": "batch"}) if self.batching.seeded else state


def _lane_of(log: ReplayLog, unpack: Callable[[Any], Any] | None) -> Lane:
    """The saved form of a log. `unpack` turns a snapshot into one that the caller may keep."""
    numbers = [number for number, _ in log.since]
    if unpack:
        log = log._replace(since=()).converted(unpack)
    raise_if_unsaved(log)
    return cast("Lane", {**log._asdict(), "since": numbers, "checksums": {**log.checksums}})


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
