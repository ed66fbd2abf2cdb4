"""Hands batches out to the training loop.

`Iterator` has what every epoch does with a result: it raises the batch's error or warns of skipped
samples, copies the batch to the device, and records that it was handed out. Where results come from
is left to a subclass: `LocalIterator` here, or `WorkerIterator`.

An error in one batch is raised in that batch's place, and the epoch can go on. An error that may
have lost a batch ends the epoch, and every later `next()` raises too. A short epoch is never passed
off as a whole one.
"""

from __future__ import annotations

import copy
import functools
import time
import weakref
from collections.abc import Iterable
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, IterDataPipe, MapDataPipe, graph_settings

from safeloader._compat import loading
from safeloader._device import Transfer, resolve_device
from safeloader._engine import samplers
from safeloader._engine.cursor import END, Refused, SamplerCursor
from safeloader._engine.loader_state import LoaderState
from safeloader._engine.saved_state import Handed, Position, Progress, log_state
from safeloader._engine.stats import EpochCounters
from safeloader._errors import warn
from safeloader._snapshot.shared_cache import take_usage
from safeloader._worker import seeding
from safeloader._worker.batches import NO_BATCH, Batching, BatchMaker, index_at, show
from safeloader._worker.failures import RECEIVING, clear_own_frames, detached, summarise
from safeloader._worker.messages import Done
from safeloader._worker.seeding import next_epoch_seed
from safeloader._worker.signals import raised_by_handler
from safeloader._worker.status import private_words
from safeloader._worker.timing import Pace

# Where the epoch stands after a batch, that batch's result, and its indices.
Taken = tuple[Position, Done, Any]

_CLOSED = "This iterator's DataLoader was closed. Fix: call iter(loader) to start a new epoch."
_KEPT = (
    " {name} has an __iter__ of its own: if that keeps one iterator for all epochs, it cannot "
    "start another. Then build a new {name}, or call close() only after the last epoch."
)
_ENDED_THE_STREAM = (
    " The stream ended right after it: if the error put an end to the iterator, the rest is lost."
)


class Iterator(loading.BaseIterator):
    """The base of safeloader's iterators.

    A subclass must call `_record` as each epoch begins, and implement `_take` to supply the
    results.
    """

    progress: Progress
    counters: EpochCounters
    _num_yielded: int
    _taken: Handed  # what `progress.handed` becomes as `next()` returns

    def __init__(self, loader: DataLoader[Any], state: LoaderState) -> None:
        self._state = state
        self._failure: Exception | None = None  # why no more batches can come
        self._transfer: Transfer | None = None
        self._skipped = 0
        self._loader_class = type(loader)
        options = state.options
        self._batching = Batching(
            iterable=isinstance(loader.dataset, IterableDataset),
            auto_collation=loader.batch_sampler is not None,
            drop_last=loader.drop_last,
            max_skipped=options.max_skipped,
            seeded=options.is_seeded_by_batch(loader),
            threads=options.fetch_threads,
        )

    def __next__(self) -> Any:
        try:
            # torch's own `__next__` labels the profile and checks a stream's length. It is slow.
            if self._IterableDataset_len_called is not None or loading.is_profiling():
                batch = super().__next__()
            else:
                batch = self._next_data()
                self._num_yielded += 1
        except BaseException as error:
            clear_own_frames(error)
            raise
        # This must be the last step. No signal handler runs between it and the return, so a state
        # that a handler saves counts exactly the batches that the caller has been given.
        self.progress.handed = self._taken
        return batch

    def _next_data(self) -> Any:
        """Return the next batch.

        Results without a batch, whose samples were all skipped, are passed over.
        """
        progress, counters, began = self.progress, self.counters, time.perf_counter()
        if progress.ended:
            raise StopIteration
        self._raise_if_failed()
        batch = NO_BATCH
        try:
            while batch is NO_BATCH:
                position, batches, self._skipped = progress.handed
                if progress.cursor.checkpoints.active:
                    progress.cursor.checkpoints.forget_before(position.oldest())
                if (taken := self._take()) is None:
                    progress.ended = True
                    self._finish()
                    raise StopIteration
                batch, error = self._open(taken[1], taken[2])
                for _, failure in taken[1].skipped:
                    failure.discard()
                self._after_batch(began)
                self._taken = taken[0], batches + (batch is not NO_BATCH), self._skipped
                if batch is NO_BATCH:
                    progress.handed = self._taken
                    if error is not None:
                        raise error
        finally:
            counters.latest = time.perf_counter()
            counters.waited += counters.latest - max(began, counters.ready)
        counters.batches += 1
        return batch

    def _take(self) -> Taken | None:
        """Wait for the next result, and return it. Returns None if the epoch is over."""
        raise NotImplementedError

    def _upcoming(self) -> Iterable[tuple[int, Any]]:
        """The batches that have already come and will be handed out later, each with its number."""
        return ()

    def _after_batch(self, began: float) -> None:
        """Called just before a result is handed out. `began` is when this `next()` was called."""

    def _finish(self) -> None:
        """Called when `next()` finds that the epoch is over."""
        self._release()

    def _release(self, keep_warm: bool = True) -> None:
        """Let go of all that the epoch holds. Unless `keep_warm`, its workers are ended too."""
        self._close_transfer()

    def _open(self, done: Done, indices: Any) -> tuple[Any, Exception | None]:
        """Unpack a result: warn of its skipped samples, and copy its batch to the device.

        Returns `(batch, None)`, or `(NO_BATCH, error)` if the batch has failed. An empty result,
        such as one whose samples were all skipped, gives `(NO_BATCH, None)`.
        """
        for position, failure in done.skipped:
            if self._skipped >= self._batching.max_skipped:
                return NO_BATCH, failure.exception(self._over_limit())
            last = done.exhausted and position == done.skipped[-1][0]
            cause = failure.summary + (_ENDED_THE_STREAM if last else "")
            if error := self._skip(index_at(self._batching, position, indices), cause):
                return NO_BATCH, error
        if done.failure:
            receiving = getattr(done.failure, "note", None) == RECEIVING
            advice = f" indices {show(indices)}." if receiving else self._over_limit()
            return NO_BATCH, done.failure.exception(advice)
        batch = done.batch
        if self._transfer and batch is not NO_BATCH:
            upcoming = self._upcoming()
            try:
                batch = self._transfer.deliver(done.number, batch, upcoming)
            except Exception as refusal:
                if raised_by_handler(refusal):
                    raise
                return NO_BATCH, refusal
            self.counters.transfer = self._transfer.route, self._transfer.reason
        self.counters.samples += done.samples
        return batch, None

    def _skip(self, index: Any, cause: str) -> Warning | None:
        """Count a sample that has failed, and warn.

        Returns the warning if a filter makes it an error.
        """
        self._skipped += 1
        self.counters.skipped.append(index)
        what = "item at position" if self._batching.iterable else "sample at index"
        count = f"{self._skipped} of max_skipped={self._batching.max_skipped}"
        try:
            warn(f"Skipped the {what} {show(index)} ({count}): {cause}")
        except Warning as warning:
            return warning
        return None

    def _over_limit(self) -> str:
        """The words to add to a sample's error if `max_skipped` is used up, and otherwise ""."""
        limit = self._batching.max_skipped
        if not limit or self._skipped < limit:
            return ""
        return (
            f"\nmax_skipped={limit} is used up for this epoch, by {show(self.counters.skipped)}. "
            "Fix: repair these samples, or raise max_skipped."
        )

    def close(self, keep_warm: bool = False) -> None:
        """End the epoch. A loop that is still running over it gets an error."""
        owner = next(cls for cls in self._loader_class.__mro__ if "__iter__" in vars(cls))
        own = not owner.__module__.startswith(("torch.", "safeloader."))
        advice = _KEPT.format(name=self._loader_class.__name__) if own else ""
        self._failure = self._failure or RuntimeError(_CLOSED + advice)
        self._release(keep_warm)

    def _shutdown_workers(self) -> None:
        """End the epoch. Libraries call this private method of torch's iterator."""
        self._transfer = None  # this may be a finalizer, where no CUDA call is allowed
        self.close(keep_warm=True)

    def _raise_if_failed(self) -> None:
        if self._failure is not None:
            raise detached(self._failure)

    def _fail(self, error: BaseException | None) -> None:
        """Make every later `next()` raise because of `error`.

        None means that an interrupt is known only by its effect, such as a batch that was taken and
        never handed out.
        """
        if isinstance(error, Exception) and not raised_by_handler(error):
            self._failure = self._failure or detached(error)
        else:
            cause = "an interrupt" if error is None else type(error).__name__
            text = f"This epoch was ended by {cause}. Fix: call iter(loader) again."
            self._failure = self._failure or RuntimeError(text)

    def _draw_seeds(self, loader: DataLoader[Any], saved: dict[str, Any] | None) -> None:
        """Make the random draws with which torch starts an epoch, or take a saved seed."""
        state, seeded = self._state, self._batching.seeded
        set_up = functools.partial(loading.set_up_iterator, self, loader, start_sampler=not seeded)
        if saved:
            seeding.undisturbed(set_up, [*samplers.generators_of(loader).values()])
        else:
            set_up()
        if saved:
            self._base_seed = saved["base_seed"]
        elif seeded and loader.generator is None and state.epoch_seed is not None:
            self._base_seed = next_epoch_seed(state.epoch_seed)
        state.epoch_seed = int(self._base_seed) if seeded else None

    def _seeded_cursor(
        self, loader: DataLoader[Any], saved: dict[str, Any] | None
    ) -> SamplerCursor:
        """Make the cursor for an epoch with `seeding="batch"`. Call `_draw_seeds` first."""
        cursor = SamplerCursor(loader, saved and saved["order"], int(self._base_seed))
        cursor.attach()
        return cursor

    def _record(
        self, cursor: SamplerCursor, position: Position, saved: dict[str, Any] | None, workers: int
    ) -> None:
        """Begin to record the epoch's progress, and prepare its copies to the device."""
        handed = (position, saved["batches"], saved["skipped"]) if saved else (position, 0, 0)
        shared_seed = saved["shared_seed"] if saved else self._shared_seed
        batching, self._num_yielded = self._batching, handed[1]
        self.progress = Progress(
            cursor,
            batching.iterable,
            workers,
            int(self._base_seed),
            shared_seed,
            batching.seeded,
            handed,
        )
        self._close_transfer()
        device = resolve_device(self._state.options.device)
        if self._pin_memory or not (device is None or device.type == "cpu"):
            self._transfer = Transfer(device, self._pin_memory)

    def _publish(self) -> None:
        """Make this the epoch that the loader's `stats` and `state_dict` describe."""
        self._state.progress, self._state.counters = self.progress, self.counters

    def _close_transfer(self) -> None:
        transfer, self._transfer = self._transfer, None
        if transfer:
            transfer.close()


class LocalIterator(Iterator):
    """The iterator of a loader with no workers, which makes each batch inside `next()`."""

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
        self._maker = BatchMaker(self._dataset, self._collate_fn, self._batching, private_words())
        self._maker.just_loaded = state.dataset_at_end
        self._log = _LocalLog(self._maker)
        self._finalizer = weakref.finalize(self, self._log.freeze, cursor)
        self._finalizer.atexit = False
        self._missing: dict[int, Any] = {}  # the indices of batches that a saved epoch left out
        self._drawn: tuple[int, Any] = -1, None  # kept, so that an interrupted batch is made again
        if saved:
            position = self._carry_on(cursor, saved)
        else:
            position = Position()
            self._maker.start(int(self._base_seed))
            if self._batching.seeded and resumption is None:
                # Draw at `iter()`, as a loader with workers does. The moment matters, since other
                # loaders may share the sampler's generator.
                cursor.draw_ahead()
        self._record(cursor, position, saved, workers=0)
        self._log.committed = weakref.ref(self.progress)
        self.progress.local_log = self._log.state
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

    def _carry_on(self, cursor: SamplerCursor, saved: dict[str, Any]) -> Position:
        """Bring the sampler and the dataset to where a saved epoch stood."""
        log = saved["lanes"][0] if saved["lanes"] else log_state(None, [], 0, False)
        self._log.earlier = saved["position"] - log["streamed"], copy.deepcopy(log["snapshot"])
        self._maker.start(int(self._base_seed), log["snapshot"])
        with cursor.catching_up(saved["position"], saved["missing"]) as self._missing:
            for _ in range(log["streamed"]):
                self._maker.make(0, cursor.draw())  # the first run has raised its errors already
        return Position(saved["position"], frozenset(self._missing))

    def _take(self) -> Taken | None:
        position = self.progress.handed[0]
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
            done = Done(number, *self._maker.make(number, indices))
        if usage := take_usage():
            self.counters.note_caches(usage)
        return Position(*position.after(number)), done, indices

    def _draw(self, number: int) -> Any:
        if number in self._missing:
            return self._missing[number]
        return END if self._maker.ended else self.progress.cursor.draw()

    def _read_stream(self, number: int, indices: Any) -> Done:
        self._log.begin(number)
        try:
            return Done(number, *self._maker.make(number, indices))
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
        # The number of batches that had been read at the last snapshot, and that snapshot.
        self.earlier: tuple[int, dict[str, Any] | None] = 0, None
        self.committed: Any = lambda: None  # a weak reference to the epoch's `Progress`
        self._maker = maker
        self._pace: Pace | None = None
        self._frozen = False

    def begin(self, number: int) -> None:
        """Note that the stream's batch with this number is about to be read."""
        if self._pace is None or self._pace.due():
            self._pace = self._pace or Pace(eager=False)
            with self._pace.taking():
                self._keep(number)
        self.begun = number + 1

    def state(self, number: int) -> dict[str, Any]:
        """The saved form of the log, given that `number` batches have been handed out."""
        if not (self._frozen or self.begun > number) and (snapshot := self._snapshot()):
            return log_state(snapshot, [], 0, False)
        at, snapshot = self.earlier
        return log_state(snapshot, [], number - at if self._maker.batching.iterable else 0, False)

    def _keep(self, number: int) -> None:
        if snapshot := self._snapshot():
            self.earlier = number, snapshot

    def _snapshot(self) -> dict[str, Any] | None:
        """Copy the dataset's state, or return None if it has none.

        If `state_dict` raises, the error is recorded in place of the state, so that only saving
        fails.
        """
        if not self._maker.stateful:
            return None
        try:
            return copy.deepcopy(self._maker.snapshot())
        except Exception as error:
            if raised_by_handler(error):
                raise
            return {"error": summarise(error)}

    def freeze(self, cursor: SamplerCursor) -> None:
        """Take a last snapshot, and let go of the dataset's iterator.

        The snapshot comes first, because ending the iterator may reset the dataset.
        """
        if self._maker.batching.iterable:
            progress = self.committed()
            if progress and self.begun <= progress.handed[0].number:
                self._keep(progress.handed[0].number)
            self._frozen = True
        self._maker.stop()
        cursor.close()
