"""What an epoch has handed out, how that is saved, and how a later run carries on from it.

Workers and the sampler run ahead of the training loop, so their present state is of no use. A saved
state instead says how to get back to the last batch that was handed out:

- The sampler is put back to an earlier checkpoint, and drawn from again. `cursor.py` does that.
- Each worker is put back to an earlier snapshot, and makes the batches since then again. Its
  `ReplayLog` records both. The saved format calls these logs "lanes".

`Progress` holds all this while the epoch runs. It outlives the iterator. A signal handler may call
`state_dict` between any two lines, so the parts of `Progress` never change in place: `next()` works
out new parts, and assigns them in one step, which is its last.

`save` adds a description of the loader, and `Resumption` checks that against the loader that is
given the state. Users keep these states, so the format can only be added to.
"""

from __future__ import annotations

import contextlib
import copy
import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypedDict, cast

import numpy as np
from torch.utils.data import DataLoader, IterableDataset

from safeloader._batches import seeding
from safeloader._batches.batches import BatchMaker
from safeloader._batches.messages import ReplayLog, Snapshot
from safeloader._batches.replay import has_state, raise_if_unsaved
from safeloader._compat import loading
from safeloader._engine.options import Options
from safeloader._engine.resume.cursor import SamplerCursor
from safeloader._engine.resume.samplers import epochs_of, set_epochs
from safeloader._errors import warn
from safeloader._machine.ranks import rank_and_world_size
from safeloader._process.status import private_words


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


def log_of(lane: Lane, found: Mapping[int, Any]) -> ReplayLog:
    """Rebuild a log from its saved form. `found` has the indices of the `wanted_batches`."""
    fields: dict[str, Any] = {"batches": None, **lane}
    fields["since"] = tuple((number, found[number]) for number in lane["since"] if number in found)
    return ReplayLog(**{name: fields[name] for name in fields.keys() & ReplayLog._fields})


class Position(NamedTuple):
    """How far an epoch has come: every batch below `number` is done, except those in `missing`.

    A batch is done once it has been handed out, or its error has been raised.
    """

    number: int = 0
    missing: frozenset[int] = frozenset()  # only with in_order=False
    next_worker: int = 0  # whose turn it is in the rotation
    logs: tuple[ReplayLog, ...] = ()  # one for each worker, where draws depend on the worker

    @classmethod
    def saved_in(cls, state: dict[str, Any]) -> Position:
        """The position in a saved state, without its replay logs."""
        return cls(state["position"], frozenset(state["missing"]), state["next_worker"])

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


class Handed(NamedTuple):
    """What the training loop has been given."""

    position: Position
    batches: int = 0
    skipped: int = 0  # samples


@dataclass
class Progress:
    """All that is needed to save the state of one epoch."""

    cursor: SamplerCursor
    streaming: bool
    workers: int
    base_seed: int
    shared_seed: int | None
    seeded: bool  # whether it has seeding="batch"
    handed: Handed
    before_last: Handed  # what `handed` was before the last batch
    # With no workers, this gives the log, for a number of batches that have been handed out.
    local_log: Callable[[int], ReplayLog] | None = None
    is_read_ahead: bool = False  # whether a framework holds the last batch, and has not used it
    ended: bool = False

    def used(self) -> Handed:
        """What has been trained on, which is where a saved state resumes."""
        return self.before_last if self.is_read_ahead and not self.ended else self.handed

    def state(self, length: int | None) -> dict[str, Any]:
        """The saved form of this progress.

        The epoch counts as finished after `length` batches, since frameworks stop there without
        asking for one more.
        """
        position, batches, skipped = self.used()
        count = batches if self.streaming else position.number - len(position.missing)
        if self.local_log:
            logs = [self.local_log(position.number)]
        else:
            logs = [_with_snapshots_unpickled(log) for log in position.logs]
        return {
            "finished": self.ended or count == length,
            "position": position.number,
            "missing": sorted(position.missing),
            "next_worker": position.next_worker,
            "batches": batches,
            "skipped": skipped,
            "base_seed": self.base_seed,
            "shared_seed": self.shared_seed,
            "num_workers": self.workers,
            "order": copy.deepcopy(self.cursor.state(position.oldest())),
            "lanes": [*map(_lane_of, logs)],
            **({"seeding": "batch"} if self.seeded else {}),
        }


def _with_snapshots_unpickled(log: ReplayLog) -> ReplayLog:
    return log._replace(since=()).converted(pickle.loads)._replace(since=log.since)


VERSION = 1
_KEYS = {
    *("version", "loader", "rank", "finished", "position", "missing", "next_worker", "batches"),
    *("skipped", "base_seed", "shared_seed", "num_workers", "order", "lanes"),
}
_START_OVER = "or call load_state_dict({}) to start the epoch over."


def save(loader: DataLoader[Any], progress: Progress) -> dict[str, Any]:
    """Make the dict that `state_dict` returns."""
    heading = {"version": VERSION, "loader": _outline(loader), "rank": rank_and_world_size()[0]}
    return {**heading, **progress.state(_length(loader))}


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


def _outline(loader: DataLoader[Any]) -> dict[str, Any]:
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


class Resumption:
    """A saved state that has been checked against a loader, and adapted to it.

    `state` is what the next iterator carries on from, or None if it starts a new epoch. The state
    of a finished epoch is applied at once. Whatever the caller does between epochs, such as
    `set_epoch` or seeding, then comes after it, as it did in the first run.
    """

    def __init__(self, given: Mapping[str, Any], loader: DataLoader[Any], options: Options) -> None:
        _check_format(given)
        self.given = copy.deepcopy(dict(given))
        self.state: dict[str, Any] | None = None
        self.found: dict[int, Any] = {}  # indices to replay, if the epoch was finished
        self.ends_dataset = False  # the trainer's own dataset is given the state of an epoch's end
        state = copy.deepcopy(self.given)
        self.epoch_seed: int | None = None
        self.batches_to_drop = 0  # from the start of the epoch, if the state is another rank's
        self._workers, self._batching = options.workers_for(loader), options.batching_of(loader)
        if not _fits(state, loader, self._workers):
            return
        streaming = isinstance(loader.dataset, IterableDataset)
        is_foreign = state["rank"] != rank_and_world_size()[0]
        if is_foreign or state["finished"]:  # there is nothing to check against, or nothing to lose
            state["order"]["checksums"] = None
            for lane in state["lanes"]:
                lane["batches"] = None
        if streaming and is_foreign and options.resume == "exact" and not state["finished"]:
            # Another rank's state says only how many batches this rank has had. The seed is kept,
            # since ranks may share out a shuffle that is drawn from it.
            self.batches_to_drop = state["batches"]
            state.update(position=0, next_worker=0, batches=0, skipped=0, lanes=[])
            _remove_random_states(state)
        else:
            _adapt(state, loader, self._workers, options.is_seeded_by_batch(loader))
        self.epoch_seed = state["base_seed"]
        local = [] if self._workers else [lane["snapshot"] or {} for lane in state["lanes"]]
        self.ends_dataset = any(
            "dataset" in snapshot and (snapshot["ended"] or state["finished"]) for snapshot in local
        )
        if state["finished"]:
            self._wind_up(state, loader)
        else:
            self.state = state

    def _wind_up(self, state: dict[str, Any], loader: DataLoader[Any]) -> None:
        """Bring the sampler, the generators and the dataset to the end of the saved epoch."""
        callers = seeding.get_states()
        sampler = loading.index_sampler(loader)
        chosen = {path: epoch for path, epoch in epochs_of(sampler).items() if epoch}
        cursor = SamplerCursor(loader, state["order"])
        cursor.attach(iter(sampler) if cursor.seed is None else None)
        with cursor.catching_up(state["position"], wanted_batches(state)) as self.found:
            pass
        cursor.wind_up()
        cursor.close()
        set_epochs(sampler, chosen)
        if self._workers:
            seeding.set_states(callers)
        lanes = state["lanes"]
        if loader.persistent_workers and lanes and not any(map(_is_replayed, lanes)):
            self.state = state
        elif lanes and not self._workers:
            self._end_dataset(lanes[0]["snapshot"] or Snapshot(), loader)

    def _end_dataset(self, snapshot: Snapshot, loader: DataLoader[Any]) -> None:
        """Put the trainer's own dataset where the end of the saved epoch has left it."""
        maker = BatchMaker(loader.dataset, loader.collate_fn, self._batching, private_words())
        maker.restore(snapshot)
        maker.stop()


def wanted_batches(state: dict[str, Any]) -> set[int]:
    """The numbers of the earlier batches whose indices are needed again."""
    return {*state["missing"], *(number for lane in state["lanes"] for number in lane["since"])}


def _check_format(state: object) -> None:
    if not isinstance(state, Mapping):
        raise TypeError(
            f"load_state_dict() got a {type(state).__name__}. Fix: pass what state_dict() returned."
        )
    version = state.get("version")
    if isinstance(version, int) and version > VERSION and "loader" in state:
        raise ValueError(
            f"This state has format version {version}, and this release of safeloader reads up to "
            f"{VERSION}. Fix: upgrade safeloader, {_START_OVER}"
        )
    if version != VERSION or not state.keys() >= _KEYS:
        raise ValueError(
            f"This is not a whole state of a safeloader.DataLoader: its version is {version!r}, "
            f"and it lacks {sorted(_KEYS - state.keys())}. Fix: pass what state_dict() returned, "
            + _START_OVER
        )


def _fits(state: dict[str, Any], loader: DataLoader[Any], workers: int) -> bool:
    """Return whether the state was saved by a loader with the same settings as this loader.

    A mismatch raises ValueError if the state is from mid-epoch. If its epoch was finished, a
    mismatch gives only a warning, and the result is False.
    """
    theirs, ours = dict(state["loader"]), _outline(loader)
    if isinstance(loader.dataset, IterableDataset):  # each worker has a stream of its own
        theirs["num_workers"], ours["num_workers"] = state["num_workers"], workers
    differences = "; ".join(
        f"{name} was {theirs.get(name)} and is now {value}"
        for name, value in ours.items()
        if theirs.get(name) != value
    )
    if differences and not state["finished"]:
        raise ValueError(
            f"This state does not fit the loader: {differences}. Fix: build the loader as it was "
            f"when the state was saved, {_START_OVER}"
        )
    if differences:
        warn(
            f"This state does not fit the loader: {differences}. Its epoch was finished, so a new "
            "one begins, with other random draws than the first run would have had."
        )
    return not differences


def _adapt(state: dict[str, Any], loader: DataLoader[Any], workers: int, seeded: bool) -> None:
    """Adapt a state in place if it was saved with another rank, number of workers or seeding.

    The parts that no longer apply are removed, such as another rank's random states. It warns if
    the number of workers or the seeding changes the random draws, and if a stream must be read
    again from its start.
    """
    rank, was_seeded = rank_and_world_size()[0], state.get("seeding") == "batch"
    if state["rank"] != rank:  # or every rank would make the same random draws
        _remove_random_states(state)
    change = None
    if seeded != was_seeded:
        change = f'{"with" if was_seeded else "without"} seeding="batch", unlike this loader'
    elif not seeded and state["num_workers"] != workers:
        change = f"with num_workers={state['num_workers']}, and the loader has {workers}"
    if change:
        warn(
            f"This state was saved {change}. It resumes at the right sample, but random draws "
            "differ."
        )
    if change or (seeded and (workers or state["num_workers"])):
        state.update(lanes=[], next_worker=0)
    if not seeded and (change or state["rank"] != rank):
        _reseed(state, rank)
    if not state["finished"] and any(map(_is_replayed, state["lanes"])):
        warn(
            f"{type(loader.dataset).__name__} has no state_dict, so resuming will replay and "
            f"discard its first {state['batches']} batches. That is right only if it gives the "
            "same samples again. Fix: give it, or its iterator, state_dict and load_state_dict."
        )


def _remove_random_states(state: dict[str, Any]) -> None:
    state["order"].update(at_start=None, at_first=None, now=None)
    for lane in state["lanes"]:
        lane["random_before"] = {}
        for key in ("random", "generators"):
            (lane["snapshot"] or {}).pop(key, None)


def _is_replayed(lane: Lane) -> bool:
    """Whether this log's stream has no state, and so must be read again from its start."""
    return bool(lane["streamed"]) and not has_state(lane["snapshot"])


def _reseed(state: dict[str, Any], rank: int) -> None:
    """Give the state a new base seed, derived from its old seed, its position and the rank.

    Workers that start afresh from the old seed would repeat the draws of the epoch's first batches.
    """
    words = np.random.SeedSequence([state["base_seed"], state["position"], rank])
    state["base_seed"] = int(words.generate_state(1, np.uint64)[0]) >> 2
