"""The iterator of a loader with no workers, and the replay log from which its state is saved."""

from __future__ import annotations

import copy
import time
import weakref
from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader, IterDataPipe, MapDataPipe, graph_settings

from safeloader._batches import replay, seeding
from safeloader._batches.batches import NO_BATCH, BatchMaker
from safeloader._batches.checksums import is_checked
from safeloader._batches.failures import summarise
from safeloader._batches.messages import Done, ReplayLog, Snapshot
from safeloader._batches.timing import Pace
from safeloader._compat import loading
from safeloader._containers.shared_cache import take_usage
from safeloader._engine.iterator import Iterator, Taken
from safeloader._engine.loader_state import LoaderState
from safeloader._engine.resume.cursor import END, Refused, SamplerCursor
from safeloader._engine.resume.saved_state import Position, Progress, log_of
from safeloader._engine.stats import EpochCounters
from safeloader._interrupts import raise_if_from_handler
from safeloader._process.status import private_words


class LocalIterator(Iterator):
    """The iterator of a loader with no workers, which makes each batch inside `next()`."""

    _maker: BatchMaker

    def __init__(self, loader: DataLoader[Any], state: LoaderState) -> None:
        super().__init__(loader, state)
        self.counters = EpochCounters(workers=0)
        resumption = state.resumption
        saved = resumption.state if resumption else None
        cursor = self._start_sampler(loader, saved)
        if self._timeout and not loader.num_workers:
            raise AssertionError("A timeout needs workers. Fix: set num_workers, or timeout=0.")
        if isinstance(self._dataset, (IterDataPipe, MapDataPipe)):
            graph_settings.apply_sharding(self._dataset, self._world_size, self._rank)
        for earlier in state.iterators:  # one that was abandoned may not have been freed yet
            if isinstance(earlier, LocalIterator):
                earlier._maker.forget_loaded_state()
        self._maker = BatchMaker(self._dataset, self._collate_fn, self._batching, private_words())
        self._maker.just_loaded = state.dataset_at_end
        self._log = _LocalLog(self._maker)
        self._finalizer = weakref.finalize(self, self._log.freeze, cursor)
        self._finalizer.atexit = False
        self._missing: dict[int, Any] = {}  # the indices of batches that a saved epoch left out
        self._drawn: tuple[int, Any] = -1, None  # kept, so that an interrupted batch is made again
        if saved:
            position = self._resume(cursor, saved)
        else:
            position = Position()
            self._maker.start(int(self._base_seed))
            if self._batching.seeded and resumption is None:
                # Draw at `iter()`, as a loader with workers does. The moment matters, since other
                # loaders may share the sampler's generator.
                cursor.draw_ahead()
        self._record(cursor, position, saved, workers=0)
        self._log.progress = weakref.ref(self.progress)
        self.progress.local_log = self._log.after
        self._publish()
        self.counters.ready = time.perf_counter()

    def _start_sampler(
        self, loader: DataLoader[Any], saved: dict[str, Any] | None
    ) -> SamplerCursor:
        """Draw the epoch's seeds, start the sampler, and return its cursor."""
        if self._batching.seeded:
            self._draw_seeds(loader, saved)
            return self._seeded_cursor(loader, saved)
        cursor = SamplerCursor(loader, saved and saved["order"])
        loading.set_up_iterator(self, loader)
        cursor.attach(self._sampler_iter)
        return cursor

    def _resume(self, cursor: SamplerCursor, saved: dict[str, Any]) -> Position:
        """Bring the sampler and the dataset to where a saved epoch stood."""
        number, exact = saved["position"], self._state.options.resume == "exact"
        log = log_of(saved["lanes"][0], {}) if saved["lanes"] else ReplayLog()
        self._log.resume(number, log)
        rest = replay.start(self._maker, int(self._base_seed), log, exact)
        with cursor.catching_up(number, saved["missing"], exact) as self._missing:
            replay.run_with_notices(replay.catch_up(self._maker, rest))
        self._maker.batches = number
        return Position(saved["position"], frozenset(self._missing))

    def _take(self) -> Taken | None:
        position = self.progress.handed.position
        number = min(position.missing) if position.missing else position.number
        # An interrupt came after the stream was read for this batch, so its samples are lost.
        if self._log.begun > number:
            self._fail(None)
            self._raise_if_failed()
        try:
            if self._drawn[0] != number:
                self._drawn = number, self._draw(number)
        except BaseException as error:  # an interrupted generator would seem to have ended
            self._fail(error)
            raise
        indices = self._drawn[1]
        if indices is END:
            return None
        # Discard the `SharedCache` look-ups of the training loop, which are not this batch's.
        take_usage()
        if type(indices) is Refused:
            done = Done(number, NO_BATCH, indices.failure)
        elif self._batching.iterable:
            done = self._read_stream(number, indices)
        else:
            done = self._maker.make(number, indices)
        if usage := take_usage():
            self.counters.note_caches(usage)
        return Taken(Position(*position.after(number)), done, indices)

    def _draw(self, number: int) -> Any:
        if number in self._missing:
            return self._missing[number]
        return END if self._maker.ended else self.progress.cursor.draw()

    def _read_stream(self, number: int, indices: Any) -> Done:
        self._log.begin(number)
        try:
            done = self._maker.make(number, indices)
            self._log.note(done)
            return done
        except BaseException as error:
            self._fail(error)
            raise

    def _release(self, keep_warm: bool = True) -> None:
        super()._release()
        self._finalizer()


class _LocalLog:
    """The replay log of an epoch with no workers, from which its state is saved.

    Between batches, the dataset's state is simply read when it is asked for. But a signal handler
    may ask in the middle of a batch, when a stream has already gone too far. For that case the log
    keeps an earlier snapshot, and counts the batches since.
    """

    def __init__(self, maker: BatchMaker) -> None:
        self.begun = 0  # one more than the number of the stream's last batch that was begun
        self.progress: Callable[[], Progress | None] = lambda: None  # a weak reference
        # The number of batches that had been read at the last snapshot, and that snapshot.
        self._earlier: tuple[int, Snapshot | None] = 0, None
        self._checks = ReplayLog()  # only its `checksums` and `random_before` are used
        self._maker = maker
        self._pace: Pace | None = None
        self._frozen = False

    def resume(self, number: int, log: ReplayLog) -> None:
        """Go on from the log that was saved after `number` batches."""
        self._earlier, self._checks = (number - log.streamed, copy.deepcopy(log.snapshot)), log

    def begin(self, number: int) -> None:
        """Note that the stream's batch with this number is about to be read."""
        if self._pace is None or self._pace.due():
            progress = self.progress()
            self._pace = self._pace or Pace(eager=bool(progress and progress.is_read_ahead))
            with self._pace.taking():
                self._keep(number)
        if is_checked(number + 1):
            states = {**self._checks.random_before, number + 1: seeding.get_states()}
            self._checks = self._checks._replace(random_before=states)
        self.begun = number + 1

    def note(self, done: Done) -> None:
        """Keep the checksum of a batch that has been read, if it has one."""
        if done.checksum is not None:
            checksums = {**self._checks.checksums, done.number + 1: done.checksum}
            self._checks = self._checks._replace(checksums=checksums)

    def after(self, number: int) -> ReplayLog:
        """The log, given that `number` batches have been used."""
        if not self._maker.batching.iterable:
            return ReplayLog(self._snapshot())
        is_current = not (self._frozen or self.begun > number)
        if is_current and (snapshot := self._snapshot()):
            at = number
        else:
            at, snapshot = copy.deepcopy(self._earlier)
        return self._checks._replace(snapshot=snapshot, streamed=number - at, batches=number)

    def _keep(self, number: int) -> None:
        if snapshot := self._snapshot():
            self._earlier = number, snapshot

    def _snapshot(self) -> Snapshot | None:
        """Copy the dataset's state, or return None if it is a stream that has none.

        If `state_dict` raises, the error is recorded in place of the state, so that only saving
        fails.
        """
        if self._maker.batching.iterable and not self._maker.stateful:
            return None
        try:
            return copy.deepcopy(self._maker.snapshot())
        except Exception as error:
            raise_if_from_handler(error)
            return {"error": summarise(error)}

    def freeze(self, cursor: SamplerCursor) -> None:
        """Take a last snapshot, and let go of the dataset's iterator.

        The snapshot comes first, because ending the iterator may reset the dataset.
        """
        if self._maker.batching.iterable:
            progress = self.progress()
            if progress and self.begun <= (number := progress.used().position.number):
                self._keep(number)
            self._frozen = True
        self._maker.stop()
        cursor.close()
