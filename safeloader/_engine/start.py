"""What happens as a loader is built, and at `iter()`. `begin_epoch` builds a whole `Epoch`.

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
from torch.utils.data import DataLoader, IterableDataset, graph_settings

from safeloader._batches import replay, seeding
from safeloader._batches.batches import BatchMaker, reads_whole_batches
from safeloader._batches.messages import Batching, ReplayLog, WorkerConfig
from safeloader._compat import loading
from safeloader._device import Transfer, resolve_device
from safeloader._engine import limits, running_ahead, stats
from safeloader._engine.delivery import preparation, share_libraries
from safeloader._engine.epoch import Epoch, EpochParts
from safeloader._engine.group import WorkerGroup
from safeloader._engine.loader_state import LoaderState, state_of
from safeloader._engine.local_epoch import LocalEpoch
from safeloader._engine.pool import shared_pool
from safeloader._engine.resume import Delivered, Position, Progress, SamplerCursor
from safeloader._engine.resume.samplers import generators_of
from safeloader._engine.scheduling import Balancing, Limits, Rotation
from safeloader._engine.scheduling.scheduler import DEFAULT_PREFETCH
from safeloader._engine.scheduling.tuner import Tuner, first_count
from safeloader._engine.worker_epoch import WorkerEpoch
from safeloader._errors import PicklabilityError
from safeloader._process import signals
from safeloader._process.startup import is_worker
from safeloader._process.status import private_words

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
    start = _Start(iterator, loader, state, batching)
    if not group and state.options.workers_for(loader):
        group = _new_group(start)
    epoch = _with_workers(start, group) if group else _without_workers(start)
    if state.resumption and state.resumption.batches_to_drop:
        epoch.drop(state.resumption.batches_to_drop)
    state.resumption, iterator._num_yielded = None, epoch.progress.delivered.batches
    return epoch


class _Start:
    """What an epoch is built from, and the steps that are the same with workers and without."""

    def __init__(
        self, iterator: Any, loader: DataLoader[Any], state: LoaderState, batching: Batching
    ) -> None:
        self.iterator, self.loader, self.state, self.batching = iterator, loader, state, batching
        self.saved = state.resumption.state if state.resumption else None  # to carry on from
        self.is_exact = state.options.resume == "exact"
        self.timeline = stats.Timeline()

    def draw_seeds(self) -> None:
        """Make the random draws with which torch starts an epoch, or take a saved seed."""
        iterator, loader, state = self.iterator, self.loader, self.state
        seeded = self.batching.seeded
        set_up = functools.partial(loading.set_up_iterator, iterator, loader, not seeded)
        if self.saved:
            seeding.undisturbed(set_up, [*generators_of(loader).values()])
            iterator._base_seed = self.saved["base_seed"]
        else:
            set_up()
            if seeded and loader.generator is None and state.epoch_seed is not None:
                iterator._base_seed = seeding.next_epoch_seed(state.epoch_seed)
        state.epoch_seed = int(iterator._base_seed) if seeded else None

    def new_cursor(self, start_sampler: Callable[[Any, Any], None]) -> SamplerCursor:
        """Start the sampler as torch does, or for `seeding="batch"`, from the seed just drawn."""
        seed = int(self.iterator._base_seed) if self.batching.seeded else None
        cursor = SamplerCursor(self.loader, self.saved["order"] if self.saved else None, seed)
        if seed is None:
            start_sampler(self.iterator, self.loader)
        cursor.attach(self.iterator._sampler_iter if seed is None else None)
        return cursor

    def limits(self) -> Limits:
        loader, restarts = self.loader, self.state.options.max_restarts
        prefetch = loader.prefetch_factor or DEFAULT_PREFETCH
        return Limits(prefetch, loader.in_order, self.batching.iterable, loader.timeout, restarts)

    def parts(
        self, cursor: SamplerCursor, position: Position, group: WorkerGroup | None
    ) -> EpochParts:
        """Make the parts that any epoch has, for one that begins at `position`."""
        iterator, state, saved = self.iterator, self.state, self.saved
        first = Delivered(position, *((saved["batches"], saved["skipped"]) if saved else ()))
        seeds = int(iterator._base_seed), saved["shared_seed"] if saved else iterator._shared_seed
        workers = group.config.num_workers if group else 0
        progress = Progress(cursor, self.batching, workers, *seeds, first, first)
        figures = stats.Figures(
            self.timeline,
            stats.BatchFigures(knows_samples=self.batching.auto_collation),
            stats.WorkerCount(workers, _UNSENT if state.cannot_send and not group else ""),
            group.figures if group else stats.WorkerFigures(),
            group.sending if group else stats.SendingFigures(),
            state.verification,
        )
        device, pins = resolve_device(state.options.device), iterator._pin_memory
        transfer = Transfer(device, pins) if pins or (device and device.type != "cpu") else None
        return EpochParts(progress, figures, transfer, type(self.loader))


def _new_group(start: _Start) -> WorkerGroup | None:
    """Draw the seeds and pickle the dataset, for a group that has yet to get its workers.

    Returns None if the dataset cannot be sent, and the loader may do without workers.
    """
    loader, state, options = start.loader, start.state, start.state.options
    if loader.prefetch_factor == 0:
        raise AssertionError("prefetch_factor must be at least 1 when there are workers.")
    may_fail = _may_do_without_workers(loader, state)
    if may_fail and state.cannot_send:
        return None
    generators = [*seeding.global_generators(), *generators_of(loader).values()] if may_fail else []
    before, seed = seeding.get_states(generators), state.epoch_seed
    start.draw_seeds()  # before the pickling, as in torch: the dataset may hold their generator
    try:
        shipment = state.shipper.ship(loader, options, state.warn_once)
    except PicklabilityError as error:
        if not may_fail:
            raise
        seeding.set_states(before, generators)  # the seeds will be drawn again
        state.epoch_seed, state.cannot_send = seed, True
        state.warn_once(f'num_workers="auto" goes on without workers, since {_UNSENT}.\n{error}')
        return None
    shared_pool().begin_epoch(state, keeps_workers=loader.persistent_workers)
    count = options.workers_for(loader)
    if options.is_tuned(loader):
        state.tuner = state.tuner or Tuner(count)
        count = state.tuner.count
    scheduler = (Balancing if start.batching.seeded else Rotation)(start.limits(), count)
    return WorkerGroup(start.iterator, state, scheduler, shipment)


def _with_workers(start: _Start, group: WorkerGroup) -> Epoch:
    """Start the sampler, have the group begin, and submit the first tasks."""
    iterator, loader, state = start.iterator, start.loader, start.state
    resumption, is_new = state.resumption, not group.scheduler.workers
    tuner = state.tuner if is_new and state.options.is_tuned(loader) else None
    count = tuner.most if tuner else group.scheduler.count

    def begin(cursor: SamplerCursor, shared_seed: int | None) -> None:
        position = resumption.position() if resumption and start.saved else Position()
        config = WorkerConfig(
            worker_id=0,
            num_workers=count,
            base_seed=int(iterator._base_seed),
            shared_seed=shared_seed,
            batching=start.batching,
            snapshot_always=cursor.is_stateful,
            is_exact=start.is_exact,
            survived_signals=signals.survived(),
        )
        group.begin(config, start.limits(), position, start.timeline)

    try:
        if start.saved and start.saved["finished"]:
            # Persistent workers go to the end of the saved epoch, and are rewound from there.
            begin(SamplerCursor(loader), start.saved["shared_seed"])
            start.saved, is_new = None, False
        elif start.batching.seeded and not is_new:
            start.draw_seeds()
        saved, shared_seed, iterator._num_workers = start.saved, iterator._shared_seed, count
        callers = seeding.get_states() if saved else []
        cursor = start.new_cursor(loading.restart_sampler)
        if is_new:  # torch has drawn another, but new workers get the first
            iterator._shared_seed = saved["shared_seed"] if saved else shared_seed
        if resumption and saved:
            resumption.catch_up(cursor, start.is_exact)
            if not cursor.uses_global_generators:
                seeding.set_states(callers)
        begin(cursor, iterator._shared_seed)

        verifier = None
        if is_new and state.options.verify and state.verification.verdict is stats.Verdict.OPEN:
            from safeloader._engine.verify import Verifier

            verifier = Verifier(loader, state, group, is_resumed=bool(saved))
        parts = start.parts(cursor, group.scheduler.position, group)
        is_persistent = loader.persistent_workers and not tuner
        ahead = running_ahead.for_epoch(loader, group, resolve_device(state.options.device))
        epoch = WorkerEpoch(parts, state, group, is_persistent, tuner, verifier, ahead)
        state.follow(epoch)
        # After loading a finished epoch, Lightning calls `iter` first and `set_epoch` second. So
        # the sampler is then not drawn from until the first `next()`.
        if not (resumption and resumption.given["finished"]):
            epoch.prefetch()
    except BaseException as error:
        if isinstance(error, Exception):
            group.raise_if_exiting()
        group.close(keep_warm=False)
        raise
    state.shipper.measure(loader, group.sending)  # while the workers are loading
    return epoch


def _without_workers(start: _Start) -> Epoch:
    """Start the sampler and the dataset in the trainer, and bring both to a saved position."""
    iterator, loader, state = start.iterator, start.loader, start.state
    if loader.timeout and not loader.num_workers:
        raise AssertionError("A timeout needs workers. Fix: set num_workers, or timeout=0.")
    if start.batching.seeded:
        start.draw_seeds()
    cursor = start.new_cursor(loading.set_up_iterator)
    if isinstance(loader.dataset, (data.IterDataPipe, data.MapDataPipe)):
        graph_settings.apply_sharding(loader.dataset, iterator._world_size, iterator._rank)
    for earlier in state.epochs:  # one that was abandoned may not have been freed yet
        if isinstance(earlier, LocalEpoch):
            earlier.maker.forget_loaded_state()
    maker = BatchMaker(loader.dataset, loader.collate_fn, start.batching, private_words())
    maker.just_loaded = state.dataset_at_end

    log, position = ReplayLog(), Position()
    missing: dict[int, Any] = {}
    if state.resumption and start.saved:
        number, left_out, _, logs = state.resumption.position()
        log = logs[0] if logs else log
        rest = replay.start(maker, int(iterator._base_seed), copy.deepcopy(log), start.is_exact)
        with cursor.catching_up(number, left_out, start.is_exact) as missing:
            replay.run_with_notices(replay.catch_up(maker, rest))
        maker.batches, position = number, Position(number, frozenset(missing))
    else:
        maker.start(int(iterator._base_seed))
        state.dataset_at_end = False
        if start.batching.seeded and not state.resumption:
            # Draw at `iter()`, as a loader with workers does. The moment matters, since other
            # loaders may share the sampler's generator.
            cursor.draw_ahead()
    epoch = LocalEpoch(start.parts(cursor, position, None), maker, log, missing)
    state.follow(epoch)
    start.timeline.note_ready(time.time())
    return epoch


def _may_do_without_workers(loader: DataLoader[Any], state: LoaderState) -> bool:
    """Whether the loader may fall back to no workers if its dataset cannot be sent.

    It may with `num_workers="auto"`, unless the user has asked for something that needs a worker.
    """
    needs_worker = loader.worker_init_fn or loader.timeout or state.options.pickling == "strict"
    return state.options.is_tuned(loader) and not needs_worker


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
