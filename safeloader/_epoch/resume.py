"""The format of a loader's saved state, and what of it applies to the loader that is given it."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, IterableDataset

from safeloader._epoch.cursor import SamplerCursor, epochs_of, set_epochs
from safeloader._epoch.progress import Progress
from safeloader._errors import warn
from safeloader._state.settings import rank_and_world_size
from safeloader._torch import loading
from safeloader._workers import randomness

VERSION = 1
_KEYS = {
    *("version", "loader", "rank", "finished", "position", "missing", "next_worker", "batches"),
    *("skipped", "base_seed", "shared_seed", "num_workers", "order", "lanes"),
}
_START_OVER = "or call load_state_dict({}) to start the epoch over."


def save(loader: DataLoader[Any], progress: Progress) -> dict[str, Any]:
    heading = {"version": VERSION, "loader": _outline(loader), "rank": rank_and_world_size()[0]}
    return {**heading, **progress.state(_length(loader))}


def _length(loader: DataLoader[Any]) -> int | None:
    if isinstance(loader.dataset, IterableDataset) and not loading.was_measured(loader):
        return None
    return _len(loader)


def _len(obj: Any) -> int | None:
    with contextlib.suppress(TypeError, NotImplementedError):
        return len(obj)
    return None


def _outline(loader: DataLoader[Any]) -> dict[str, Any]:
    """What must be the same for a position to mean the same."""
    streaming = isinstance(loader.dataset, IterableDataset)
    own_batches = loader.batch_size is None and loader.batch_sampler is not None
    batcher: Any = loader.batch_sampler if own_batches else loader
    batch_size = getattr(batcher, "batch_size", None)
    return {
        "kind of dataset": "iterable" if streaming else "map",
        "len(dataset)": None if streaming else _len(loader.dataset),
        "batch_size": int(batch_size) if isinstance(batch_size, (int, np.integer)) else None,
        "drop_last": bool(getattr(batcher, "drop_last", False)),
        "sampler": type(batcher if own_batches else loader.sampler).__name__,
        "generator": "none" if loader.generator is None else "given",
        "world size": rank_and_world_size()[1],
    }


class Resumption:
    """A saved state, checked against a loader. `state` is None if nothing is left to apply.

    The state of a finished epoch is applied at once, so that whatever the caller does between
    epochs, such as `set_epoch` or seeding, comes after it as it did in the first run.
    """

    def __init__(self, given: Mapping[str, Any], loader: DataLoader[Any]) -> None:
        _check_format(given)
        self.given = copy.deepcopy(dict(given))
        self.state: dict[str, Any] | None = None
        self.found: dict[int, Any] = {}  # indices to replay, if the epoch was finished
        self.ends_dataset = False  # the trainer's own dataset is given the state of an epoch's end
        state = copy.deepcopy(self.given)
        if not _fits(state, loader):
            return
        _adapt(state, loader)
        local = [] if loader.num_workers else [lane["snapshot"] or {} for lane in state["lanes"]]
        self.ends_dataset = any(
            "dataset" in snapshot and (snapshot["ended"] or state["finished"]) for snapshot in local
        )
        if state["finished"]:
            self._wind_up(state, loader)
        else:
            self.state = state

    def _wind_up(self, state: dict[str, Any], loader: DataLoader[Any]) -> None:
        callers = randomness.get_states()
        sampler = loading.index_sampler(loader)
        chosen = {path: epoch for path, epoch in epochs_of(sampler).items() if epoch}
        order = SamplerCursor(loader, state["order"])
        order.attach(iter(sampler))
        with order.catching_up(state["position"], wanted_batches(state)) as self.found:
            pass
        order.wind_up()
        order.close()
        set_epochs(sampler, chosen)
        if loader.num_workers:
            randomness.set_states(callers)
        lanes = state["lanes"]
        if loader.persistent_workers and lanes and not any(map(_is_replayed, lanes)):
            self.state = state
        elif self.ends_dataset:
            loader.dataset.load_state_dict(lanes[0]["snapshot"]["dataset"])  # type: ignore[attr-defined]


def wanted_batches(state: dict[str, Any]) -> set[int]:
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


def _fits(state: dict[str, Any], loader: DataLoader[Any]) -> bool:
    theirs, ours = dict(state["loader"]), _outline(loader)
    if isinstance(loader.dataset, IterableDataset):  # each worker has a stream of its own
        theirs["num_workers"], ours["num_workers"] = state["num_workers"], loader.num_workers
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


def _adapt(state: dict[str, Any], loader: DataLoader[Any]) -> None:
    rank = rank_and_world_size()[0]
    if state["rank"] != rank:  # or every rank would make the same random draws
        for key in ("at_start", "at_first", "now", "checksum"):
            state["order"][key] = None
        for lane in state["lanes"]:
            (lane["snapshot"] or {}).pop("random", None)
        _reseed(state, rank)
    if state["num_workers"] != loader.num_workers:
        warn(
            f"This state was saved with num_workers={state['num_workers']}, and the loader has "
            f"{loader.num_workers}. It resumes at the right sample, but random draws differ."
        )
        state.update(lanes=[], next_worker=0)
        _reseed(state, rank)
    if not state["finished"] and any(map(_is_replayed, state["lanes"])):
        warn(
            f"{type(loader.dataset).__name__} has no state_dict, so resuming will replay and "
            f"discard its first {state['batches']} batches. That is right only if it gives the "
            "same samples again. Fix: give it, or its iterator, state_dict and load_state_dict."
        )


def _is_replayed(lane: dict[str, Any]) -> bool:
    return bool(lane["streamed"]) and {"dataset", "iterator"}.isdisjoint(lane["snapshot"] or ())


def _reseed(state: dict[str, Any], rank: int) -> None:
    """The saved seed would repeat the draws with which the epoch began."""
    words = np.random.SeedSequence([state["base_seed"], state["position"], rank])
    state["base_seed"] = int(words.generate_state(1, np.uint64)[0]) >> 2
