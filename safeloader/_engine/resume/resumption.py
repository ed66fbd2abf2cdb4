"""Checks a saved state against the loader that is given it, and adapts it to that loader."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any, cast

import numpy as np
from torch.utils.data import DataLoader, IterableDataset

from safeloader._batches import seeding
from safeloader._batches.batches import BatchMaker
from safeloader._batches.messages import ReplayLog, Snapshot
from safeloader._batches.replay import has_state
from safeloader._compat import loading
from safeloader._engine.options import Options
from safeloader._engine.resume.cursor import SamplerCursor
from safeloader._engine.resume.samplers import epochs_of, set_epochs
from safeloader._engine.resume.saved_state import VERSION, Lane, SavedState, settings_of
from safeloader._engine.tasks import Position
from safeloader._errors import warn
from safeloader._machine.ranks import rank_and_world_size

_KEYS = SavedState.__required_keys__
_START_OVER = "or call load_state_dict({}) to start the epoch over."


class Resumption:
    """A saved state that has been checked against a loader, and adapted to it.

    `state` is what the next epoch carries on from, or None if it starts a new epoch, and `position`
    is where that state stands. The state of a finished epoch is applied at once. Whatever the
    caller does between epochs, such as `set_epoch` or seeding, then comes after it, as it did in
    the first run.
    """

    def __init__(self, given: Mapping[str, Any], loader: DataLoader[Any], options: Options) -> None:
        _check_format(given)
        self.given = copy.deepcopy(dict(given))
        self.state: SavedState | None = None
        self.position = Position()
        self.epoch_seed: int | None = None
        self.ends_dataset = False  # the trainer's own dataset is given the state of an epoch's end
        self.batches_to_drop = 0  # from the start of the epoch, if the state is another rank's
        state = cast("SavedState", copy.deepcopy(self.given))
        workers, batching = options.workers_for(loader), options.batching_of(loader)
        if not _fits(state, loader, workers):
            return
        is_foreign = state["rank"] != rank_and_world_size()[0]
        if is_foreign:  # or every rank would make the same random draws
            _remove_random_states(state)
        if is_foreign or state["finished"]:  # there is nothing to check against, or nothing to lose
            state["order"]["checksums"] = None
            for lane in state["lanes"]:
                lane["batches"] = None
        if batching.iterable and is_foreign and options.resume == "exact" and not state["finished"]:
            # Another rank's state says only how many batches this rank has had. The seed is kept,
            # since ranks may share out a shuffle that is drawn from it.
            self.batches_to_drop = state["batches"]
            state.update({"position": 0, "next_worker": 0, "batches": 0, "skipped": 0, "lanes": []})
        else:
            _adapt(state, loader, workers, batching.seeded)
        lanes, self.epoch_seed = state["lanes"], state["base_seed"]
        missing, logs = frozenset(state["missing"]), tuple(map(_log_of, lanes))
        self.position = Position(state["position"], missing, state["next_worker"], logs)
        own = (lanes[0]["snapshot"] if lanes and not workers else None) or Snapshot()
        self.ends_dataset = "dataset" in own and (own["ended"] or state["finished"])
        if state["finished"]:
            self._end_sampler(state, loader, keeps_globals=workers > 0)
            maker = BatchMaker(loader.dataset, loader.collate_fn, batching)
            maker.restore(own)
            maker.stop()
        # Persistent workers go on from where the finished epoch has left them.
        persist = workers and loader.persistent_workers and lanes
        if not state["finished"] or (persist and not any(map(_is_replayed, lanes))):
            self.state = state

    def _end_sampler(self, state: SavedState, loader: DataLoader[Any], keeps_globals: bool) -> None:
        """Run the sampler to the saved epoch's end, so that the next epoch gets its right order."""
        callers = seeding.get_states()
        sampler = loading.index_sampler(loader)
        chosen = {path: epoch for path, epoch in epochs_of(sampler).items() if epoch}
        cursor = SamplerCursor(loader, state["order"])
        cursor.attach()
        self.position = cursor.catch_up(self.position, exact=False)
        cursor.restore_generators()
        cursor.run_out()
        cursor.close()
        set_epochs(sampler, chosen)
        if keeps_globals:
            seeding.set_states(callers)


def _log_of(lane: Lane) -> ReplayLog:
    """The log that was saved as this lane. The cursor has yet to find its indices."""
    since = tuple((number, None) for number in lane["since"])
    fields: dict[str, Any] = {"batches": None, **lane, "since": since}
    return ReplayLog(**{name: fields[name] for name in fields.keys() & ReplayLog._fields})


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


def _fits(state: SavedState, loader: DataLoader[Any], workers: int) -> bool:
    """Return whether the state was saved by a loader with the same settings as this loader.

    A mismatch raises ValueError if the state is from mid-epoch. If its epoch was finished, a
    mismatch gives only a warning, and the result is False.
    """
    theirs, ours = dict(state["loader"]), settings_of(loader)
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


def _adapt(state: SavedState, loader: DataLoader[Any], workers: int, seeded: bool) -> None:
    """Adapt a state in place if it was saved with another rank, number of workers or seeding.

    It warns if the number of workers or the seeding changes the random draws, and if a stream must
    be read again from its start.
    """
    rank, was_seeded = rank_and_world_size()[0], state.get("seeding") == "batch"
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
        state.update({"lanes": [], "next_worker": 0})
    if not seeded and (change or state["rank"] != rank):
        # Workers that start afresh from the old seed would repeat the epoch's first draws.
        words = np.random.SeedSequence([state["base_seed"], state["position"], rank])
        state["base_seed"] = int(words.generate_state(1, np.uint64)[0]) >> 2
    if not state["finished"] and any(map(_is_replayed, state["lanes"])):
        batches = "batch" if state["batches"] == 1 else f"{state['batches']} batches"
        warn(
            f"{type(loader.dataset).__name__} has no state_dict, so resuming will replay and "
            f"discard its first {batches}. That is right only if it gives the same samples again. "
            "Fix: give it, or its iterator, state_dict and load_state_dict."
        )


def _remove_random_states(state: SavedState) -> None:
    state["order"].update({"at_start": None, "at_first": None, "now": None})
    for lane in state["lanes"]:
        lane["random_before"] = {}
        if snapshot := lane["snapshot"]:
            snapshot.pop("random", None)
            snapshot.pop("generators", None)


def _is_replayed(lane: Lane) -> bool:
    """Whether this log's stream has no state, and so must be read again from its start."""
    return bool(lane["streamed"]) and not has_state(lane["snapshot"])
