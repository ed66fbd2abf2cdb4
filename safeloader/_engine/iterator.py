"""Hands batches out to the training loop.

`Iterator` has what every epoch does with a result: it raises the batch's error or warns of skipped
samples, copies the batch to the device, and records that it was handed out. Where results come from
is left to a subclass: `LocalIterator` or `WorkerIterator`.

An error in one batch is raised in that batch's place, and the epoch can go on. An error that may
have lost a batch ends the epoch, and every later `next()` raises too. A short epoch is never passed
off as a whole one.
"""

from __future__ import annotations

import functools
import itertools
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import torch
from torch.utils.data import DataLoader

from safeloader._batches import replay, seeding
from safeloader._batches.batches import NO_BATCH, index_at, show
from safeloader._batches.failures import RECEIVING, clear_own_frames, detached
from safeloader._batches.messages import Done
from safeloader._batches.seeding import next_epoch_seed
from safeloader._compat import loading
from safeloader._device import Transfer, resolve_device
from safeloader._engine.loader_state import LoaderState
from safeloader._engine.resume import samplers
from safeloader._engine.resume.cursor import SamplerCursor
from safeloader._engine.resume.saved_state import Handed, Position, Progress
from safeloader._engine.stats import EpochCounters
from safeloader._errors import warn
from safeloader._process.signals import raised_by_handler

_T = TypeVar("_T")

_CLOSED = "This iterator's DataLoader was closed. Fix: call iter(loader) to start a new epoch."
_KEPT = (
    " {name} has an __iter__ of its own: if that keeps one iterator for all epochs, it cannot "
    "start another. Then build a new {name}, or call close() only after the last epoch."
)
_ENDED_THE_STREAM = (
    " The stream ended right after it: if the error put an end to the iterator, the rest is lost."
)


class Taken(NamedTuple):
    """A result that is about to be handed out."""

    position: Position  # where the epoch stands after it
    done: Done
    indices: Any


def outside_inference_mode(work: Callable[..., _T], *arguments: Any) -> _T:
    """Call `work`, which makes the tensors of batches that a later `next()` may hand out.

    Under the `inference_mode` of this call, they would become tensors that cannot be trained on.
    """
    if not torch.is_inference_mode_enabled():
        return work(*arguments)
    with torch.inference_mode(False):
        return work(*arguments)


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
        self._batching = state.options.batching_of(loader)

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
                position, batches, self._skipped = handed = progress.handed
                if progress.cursor.checkpoints.active:
                    progress.cursor.checkpoints.forget_before(position.oldest())
                if (taken := self._take()) is None:
                    progress.ended = True
                    self._finish()
                    raise StopIteration
                batch, error = self._open(taken.done, taken.indices)
                for _, failure in taken.done.skipped:
                    failure.discard()
                self._after_batch(began)
                batches += batch is not NO_BATCH
                self._taken = Handed(taken.position, batches, self._skipped)
                progress.before_last = handed
                if batch is NO_BATCH:
                    progress.handed = self._taken
                    if error is not None:
                        raise error
        finally:
            counters.latest = time.perf_counter()
            counters.waited += counters.latest - max(began, counters.ready)
        counters.batches += 1
        return batch

    def drop(self, count: int) -> None:
        """Take the epoch's first batches and drop them, since an earlier run has used them."""
        batches = enumerate(itertools.islice(self, count), 1)
        replay.run_with_notices((done, count) for done, _ in batches)
        self.progress.before_last = self.progress.handed
        self.counters.batches = self.counters.samples = 0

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
                batch = outside_inference_mode(self._transfer.deliver, done.number, batch, upcoming)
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
        handed = Handed(position, saved["batches"], saved["skipped"]) if saved else Handed(position)
        shared_seed = saved["shared_seed"] if saved else self._shared_seed
        batching, self._num_yielded = self._batching, handed.batches
        self.progress = Progress(
            cursor,
            batching.iterable,
            workers,
            int(self._base_seed),
            shared_seed,
            batching.seeded,
            handed=handed,
            before_last=handed,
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
