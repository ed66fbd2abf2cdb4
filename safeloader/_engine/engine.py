"""The way into this package: prepares a loader, and makes the iterator for each of its epochs.

These functions take any torch loader. They read only torch's attributes, and find safeloader's own
options in the loader's state, where the caller must have put them.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Mapping
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from safeloader._batches import seeding
from safeloader._batches.batches import reads_whole_batches
from safeloader._device import release_unused
from safeloader._engine import limits
from safeloader._engine.delivery import preparation, share_libraries
from safeloader._engine.iterator import Iterator
from safeloader._engine.loader_state import LoaderState, state_of
from safeloader._engine.local_iterator import LocalIterator
from safeloader._engine.pool.pool import shared_pool
from safeloader._engine.resume import saved_state
from safeloader._engine.resume.samplers import generators_of
from safeloader._engine.stats import Stats
from safeloader._engine.tuner import first_count
from safeloader._engine.worker_iterator import WorkerIterator
from safeloader._errors import PicklabilityError
from safeloader._process.startup import is_worker

_UNSENT = "the dataset cannot be sent to workers"


def prepare(loader: DataLoader[Any]) -> None:
    """Check a loader that has just been built, and start workers so that they are ready in time."""
    state = state_of(loader)
    options, count = state.options, state.options.workers_for(loader)
    _check_options(loader, state)
    if not count and options.pickling != "strict":
        return
    try:
        payload, needs = state.pack(loader, sending=False)
    except PicklabilityError:
        if _may_do_without_workers(loader, state):
            return  # the first epoch will say so
        raise
    if count and not is_worker():
        tuned = options.is_tuned(loader)
        # Loaders of one kind can share workers. A loader with persistent workers shares with none.
        kind = id(state) if loader.persistent_workers and not tuned else needs.inits
        share_libraries(payload, needs)
        room = limits.room_for_workers(limits.usual_worker_bytes(needs.shared))
        allowed = min(limits.share_of_cpus(), room)
        message = functools.partial(preparation, payload)
        count = first_count(count) if tuned else count
        shared_pool().expect(state, kind, count, allowed, needs, message)


def new_iterator(loader: DataLoader[Any]) -> Iterator:
    """Begin an epoch, and return its iterator. This takes the place of torch's `_get_iterator`."""
    state = state_of(loader)
    _check_options(loader, state)
    state.warn_of_slow_sending()
    iterator: Iterator | None
    if _may_do_without_workers(loader, state):
        iterator = None if state.cannot_send else _try_workers(loader, state)
        if iterator is None:
            iterator = LocalIterator(loader, state)
            iterator.counters.workers_reason = _UNSENT
    elif state.options.workers_for(loader):
        iterator = WorkerIterator(loader, state)
    else:
        iterator = LocalIterator(loader, state)
        state.dataset_at_end &= bool(state.resumption and state.resumption.state)
    if state.resumption and state.resumption.batches_to_drop:
        iterator.drop(state.resumption.batches_to_drop)
    state.resumption = None
    state.iterators.add(iterator)
    state.measure_parts(loader)  # while the workers are loading
    iterator.counters.largest, iterator.counters.verification = state.largest, state.verification
    return iterator


def _may_do_without_workers(loader: DataLoader[Any], state: LoaderState) -> bool:
    """Whether the loader may fall back to no workers if its dataset cannot be sent.

    It may with `num_workers="auto"`, unless the user has asked for something that needs a worker.
    """
    needs_worker = loader.worker_init_fn or loader.timeout or state.options.pickling == "strict"
    return state.options.is_tuned(loader) and not needs_worker


def _try_workers(loader: DataLoader[Any], state: LoaderState) -> Iterator | None:
    """Begin an epoch with workers, and return its iterator.

    If the dataset cannot be sent, undo the attempt's random draws, warn, and return None.
    """
    generators = [*seeding.global_generators(), *generators_of(loader).values()]
    before, seed = seeding.get_states(generators), state.epoch_seed
    try:
        return WorkerIterator(loader, state)
    except PicklabilityError as error:
        # The epoch's seed was drawn before the dataset was pickled, and will be drawn again.
        seeding.set_states(before, generators)
        state.epoch_seed, state.cannot_send = seed, True
        state.warn_once(f'num_workers="auto" goes on without workers, since {_UNSENT}.\n{error}')
        return None


def _check_options(loader: DataLoader[Any], state: LoaderState) -> None:
    """Raise or warn if an option does not suit this loader's dataset."""
    options, name = state.options, type(loader.dataset).__name__
    streaming = isinstance(loader.dataset, IterableDataset)
    if streaming and options.seeding == "batch":
        raise ValueError(
            f'seeding="batch" needs a map-style dataset, and {name} is iterable: its batches '
            "depend on the worker that reads them. Fix: leave seeding out."
        )
    if options.fetch_threads == 1:
        return
    obstacles = {
        f"{name} is iterable, and gives one sample after another": streaming,
        "with batch_size=None, a batch is one sample": loader.batch_sampler is None,
        f"{name} has __getitems__, and reads a whole batch itself": (
            reads_whole_batches(loader.dataset)
        ),
    }
    threads = f"fetch_threads={options.fetch_threads}"
    if obstacle := next((text for text, holds in obstacles.items() if holds), None):
        state.warn_once(f"{threads} does not apply: {obstacle}. Fix: leave it out.")
    elif options.is_seeded_by_batch(loader):
        state.warn_once(
            f"With {threads}, a batch's samples share the random generators in no fixed "
            'order, so seeding="batch" cannot make their draws repeatable. Fix: leave '
            "fetch_threads out, if samples draw random numbers that must be the same each run."
        )


def stats(loader: DataLoader[Any]) -> Stats:
    """The figures of the loader's current or last epoch."""
    counters = state_of(loader).counters
    return counters.stats() if counters else Stats()


def state_dict(loader: DataLoader[Any]) -> dict[str, Any] | None:
    """Return the loader's state, or None if it has neither begun an epoch nor loaded a state."""
    state = state_of(loader)
    if state.resumption:
        return copy.deepcopy(state.resumption.given)
    return saved_state.save(loader, state.progress) if state.progress else None


def load_state_dict(loader: DataLoader[Any], saved: Mapping[str, Any]) -> None:
    """Make the loader's next epoch carry on from `saved`, or with an empty dict, start over."""
    state = state_of(loader)
    resumption = None if saved == {} else saved_state.Resumption(saved, loader, state.options)
    state.resumption, state.progress = resumption, None
    state.dataset_at_end = bool(resumption and resumption.ends_dataset)
    if resumption and resumption.epoch_seed is not None:
        state.epoch_seed = resumption.epoch_seed


def close(loader: DataLoader[Any]) -> None:
    """End the loader's iterators and workers, and free its shared and pinned memory."""
    state_of(loader).close()
    release_unused()
