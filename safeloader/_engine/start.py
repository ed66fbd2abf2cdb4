"""What happens as a loader is built, and at `iter()`. `begin_epoch` builds a whole `Epoch`.

With workers it draws the seeds, pickles the dataset, starts the sampler, gives the dataset to the
workers, and submits the first tasks. Persistent workers keep their seeds and their dataset. Without
workers it starts the sampler and the dataset. A loaded state takes either kind to its position.

An epoch must start with torch's own random draws, in torch's order. torch makes them as it sets an
iterator up. So the iterator is passed in here, and the seeds are read from it.

These functions take any torch loader. They read only torch's attributes, and find safeloader's own
options in the loader's state, where the caller must have put them.
"""

from __future__ import annotations

import copy
import functools
import time
from collections.abc import Callable
from typing import Any

from torch.utils import data
from torch.utils.data import DataLoader, graph_settings

from safeloader._batches import replay, seeding
from safeloader._batches.batches import BatchMaker, reads_whole_batches
from safeloader._batches.messages import Batching, ReplayLog, WorkerConfig
from safeloader._compat import loading
from safeloader._device import Transfer, resolve_device
from safeloader._engine import limits
from safeloader._engine.delivery import preparation, share_libraries
from safeloader._engine.epoch import Epoch
from safeloader._engine.group import WorkerGroup
from safeloader._engine.loader_state import LoaderState, state_of
from safeloader._engine.local_epoch import LocalEpoch
from safeloader._engine.pool import shared_pool
from safeloader._engine.resume import Delivered, Progress, SamplerCursor, SavedState, samplers
from safeloader._engine.scheduling import Balancing, Limits, Rotation
from safeloader._engine.scheduling.scheduler import DEFAULT_PREFETCH
from safeloader._engine.scheduling.tuner import Tuner, first_count
from safeloader._engine.stats import Figures, Verdict
from safeloader._engine.tasks import Position
from safeloader._engine.worker_epoch import WorkerEpoch
from safeloader._errors import PicklabilityError
from safeloader._interrupts import uninterrupted
from safeloader._process import signals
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
        payload, needs = state.shipper.pack(loader, options, sending=False)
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


def begin_epoch(iterator: Any, loader: DataLoader[Any], group: WorkerGroup | None) -> Epoch:
    """Build the loader's next epoch. `group` has the last epoch's workers, if they persist."""
    state = state_of(loader)
    _check_options(loader, state)
    state.warn_of_slow_sending()
    batching = group.config.batching if group else state.options.batching_of(loader)
    figures = Figures(state.verification, knows_samples=batching.auto_collation)
    needs_group = not group and state.options.workers_for(loader)
    if needs_group or batching.seeded:  # before the pickling: the dataset may hold the generator
        _draw_seeds(iterator, loader, batching.seeded)
    if needs_group:
        group = _new_group(iterator, loader, batching)
    if group:
        epoch = _with_workers(iterator, loader, batching, figures, group)
    else:
        figures.workers.reason = _UNSENT if needs_group else ""
        epoch = _without_workers(iterator, loader, batching, figures)
    if state.resumption and state.resumption.batches_to_drop:
        epoch.drop(state.resumption.batches_to_drop)
    state.resumption, iterator._num_yielded = None, epoch.progress.delivered.batches
    return epoch


def _draw_seeds(iterator: Any, loader: DataLoader[Any], seeded: bool) -> None:
    """Make the random draws with which torch starts an epoch, or take the saved seeds."""
    state = state_of(loader)
    set_up = functools.partial(loading.set_up_iterator, iterator, loader, not seeded)
    if saved := state.saved:
        seeding.undisturbed(set_up, [*samplers.generators_of(loader).values()])
        iterator._base_seed, iterator._shared_seed = saved["base_seed"], saved["shared_seed"]
    else:
        set_up()
        if seeded and loader.generator is None and state.epoch_seed is not None:
            iterator._base_seed = seeding.next_epoch_seed(state.epoch_seed)
    state.epoch_seed = int(iterator._base_seed) if seeded else None


def _new_group(iterator: Any, loader: DataLoader[Any], batching: Batching) -> WorkerGroup | None:
    """Pickle the dataset, for a group that has yet to get its workers.

    Returns None if the dataset cannot be sent, and the loader may do without workers.
    """
    state = state_of(loader)
    options, may_fail = state.options, _may_do_without_workers(loader, state)
    if loader.prefetch_factor == 0:
        raise AssertionError("prefetch_factor must be at least 1 when there are workers.")
    if may_fail and state.cannot_send:
        return None
    try:
        shipment = state.shipper.ship(loader, options, state.warn_once)
    except PicklabilityError as error:
        if not may_fail:
            raise
        state.cannot_send = True
        state.warn_once(f'num_workers="auto" goes on without workers, since {_UNSENT}.\n{error}')
        return None
    shared_pool().begin_epoch(state, keeps_workers=loader.persistent_workers)
    count = options.workers_for(loader)
    state.tuner = (state.tuner or Tuner(count)) if options.is_tuned(loader) else None
    count = state.tuner.count if state.tuner else count
    scheduler = (Balancing if batching.seeded else Rotation)(_limits(loader, batching), count)
    return WorkerGroup(iterator, state, scheduler, shipment)


def _with_workers(
    iterator: Any, loader: DataLoader[Any], batching: Batching, figures: Figures, group: WorkerGroup
) -> Epoch:
    """Start the sampler, have the group begin, and submit the first tasks."""
    state, scheduler = state_of(loader), group.scheduler
    resumption, saved, position = state.resumption, state.saved, Position()
    scheduler.limits = _limits(loader, batching)  # they may have changed since the last epoch
    iterator._num_workers = state.tuner.most if state.tuner else scheduler.count
    config = WorkerConfig(
        worker_id=0,
        num_workers=iterator._num_workers,
        base_seed=int(iterator._base_seed),
        shared_seed=iterator._shared_seed,
        batching=batching,
        snapshot_always=samplers.has_state(loading.index_sampler(loader)),
        is_exact=state.options.resume == "exact",
        survived_signals=signals.survived(),
    )
    verifier = None
    try:
        if resumption and saved and saved["finished"]:
            # Persistent workers go to the end of the saved epoch, and are rewound from there.
            group.begin(config, resumption.position, figures)
            saved = None
        is_new, callers = not scheduler.workers, seeding.get_states() if saved else []
        cursor = _start_sampler(iterator, loader, batching, saved, loading.restart_sampler)
        if not is_new:  # torch has just drawn another seed, but new workers get the first
            config = config._replace(shared_seed=iterator._shared_seed)
        iterator._shared_seed = config.shared_seed
        if resumption and saved:
            position = cursor.catch_up(resumption.position, config.is_exact)
            cursor.restore_generators()
            if not cursor.uses_global_generators:
                seeding.set_states(callers)
        group.begin(config, position, figures)

        if is_new and state.options.verify and state.verification.verdict is Verdict.OPEN:
            from safeloader._engine.verify import Verifier

            verifier = Verifier(loader, state, group, is_resumed=bool(saved))
        first = _delivered(scheduler.position, saved)
        seeds = config.base_seed, config.shared_seed
        progress = Progress(cursor, batching, config.num_workers, *seeds, first, first)
        epoch = WorkerEpoch(progress, _transfer(iterator, state), loader, group, verifier)
        state.follow(epoch)
        # After loading a finished epoch, Lightning calls `iter` first and `set_epoch` second. So
        # the sampler is then not drawn from until the first `next()`.
        if not (resumption and resumption.given["finished"]):
            uninterrupted(epoch.fill)
    except BaseException as error:
        if verifier:
            verifier.close()
        if isinstance(error, Exception):
            group.raise_if_exiting()
        group.close(keep_warm=False)
        raise
    state.shipper.measure(loader, figures.sending)  # while the workers are loading
    return epoch


def _without_workers(
    iterator: Any, loader: DataLoader[Any], batching: Batching, figures: Figures
) -> Epoch:
    """Start the sampler and the dataset in the trainer, and bring both to a saved position."""
    state = state_of(loader)
    if loader.timeout and not loader.num_workers:
        raise AssertionError("A timeout needs workers. Fix: set num_workers, or timeout=0.")
    cursor = _start_sampler(iterator, loader, batching, state.saved, loading.set_up_iterator)
    if isinstance(loader.dataset, (data.IterDataPipe, data.MapDataPipe)):
        graph_settings.apply_sharding(loader.dataset, iterator._world_size, iterator._rank)
    for earlier in state.epochs:  # one that was abandoned may not have been freed yet
        if isinstance(earlier, LocalEpoch):
            earlier.maker.forget_loaded_state()
    maker = BatchMaker(loader.dataset, loader.collate_fn, batching)
    maker.just_loaded = state.dataset_at_end

    seed, position = int(iterator._base_seed), Position(logs=(ReplayLog(),))
    if state.resumption and state.saved:
        saved, is_exact = state.resumption.position, state.options.resume == "exact"
        position = saved._replace(logs=saved.logs or position.logs)
        rest = replay.start(maker, seed, copy.deepcopy(position.logs[0]), is_exact)
        cursor.catch_up(position, is_exact)
        replay.run_with_notices(replay.catch_up(maker, rest))
        cursor.restore_generators()
        maker.batches = position.number
    else:
        maker.start(seed)
        state.dataset_at_end = False
        if batching.seeded and not state.resumption:
            # Draw at `iter()`, as a loader with workers does. The moment matters, since other
            # loaders may share the sampler's generator.
            cursor.draw_ahead()
    first = _delivered(position, state.saved)
    progress = Progress(cursor, batching, 0, seed, iterator._shared_seed, first, first)
    epoch = LocalEpoch(progress, figures, _transfer(iterator, state), maker)
    state.follow(epoch)
    figures.timeline.note_ready(time.time())
    return epoch


def _start_sampler(
    iterator: Any,
    loader: DataLoader[Any],
    batching: Batching,
    saved: SavedState | None,
    as_torch: Callable[[Any, Any], None],
) -> SamplerCursor:
    """Start the sampler by calling `as_torch`, or for `seeding="batch"`, from the epoch's seed."""
    seed = int(iterator._base_seed) if batching.seeded else None
    cursor = SamplerCursor(loader, saved["order"] if saved else None, seed)
    if seed is None:
        as_torch(iterator, loader)
    cursor.attach(iterator._sampler_iter if seed is None else None)
    return cursor


def _limits(loader: DataLoader[Any], batching: Batching) -> Limits:
    prefetch = loader.prefetch_factor or DEFAULT_PREFETCH
    restarts = state_of(loader).options.max_restarts
    return Limits(prefetch, loader.in_order, batching.iterable, loader.timeout, restarts)


def _delivered(position: Position, saved: SavedState | None) -> Delivered:
    return Delivered(position, saved["batches"], saved["skipped"]) if saved else Delivered(position)


def _transfer(iterator: Any, state: LoaderState) -> Transfer | None:
    device, pins = resolve_device(state.options.device), iterator._pin_memory
    return Transfer(device, pins) if pins or (device and device.type != "cpu") else None


def _may_do_without_workers(loader: DataLoader[Any], state: LoaderState) -> bool:
    """Whether the loader may fall back to no workers if its dataset cannot be sent.

    It may with `num_workers="auto"`, unless the user has asked for something that needs a worker.
    """
    needs_worker = loader.worker_init_fn or loader.timeout or state.options.pickling == "strict"
    return state.options.is_tuned(loader) and not needs_worker


def _check_options(loader: DataLoader[Any], state: LoaderState) -> None:
    """Raise or warn if an option does not suit this loader's dataset."""
    batching, name = state.options.batching_of(loader), type(loader.dataset).__name__
    if batching.iterable and batching.seeded:
        raise ValueError(
            f'seeding="batch" needs a map-style dataset, and {name} is iterable: its batches '
            "depend on the worker that reads them. Fix: leave seeding out."
        )
    if batching.threads == 1:
        return
    threads = f"fetch_threads={batching.threads}"
    if batching.iterable or not batching.auto_collation or reads_whole_batches(loader.dataset):
        state.warn_once(
            f"{threads} does not apply to {name}. It needs a map-style dataset without "
            "__getitems__, and a batch_size. Fix: leave it out."
        )
    elif batching.seeded:
        state.warn_once(
            f"With {threads}, a batch's samples share the random generators in no fixed "
            'order, so seeding="batch" cannot make their draws repeatable. Fix: leave '
            "fetch_threads out, if samples draw random numbers that must be the same each run."
        )
