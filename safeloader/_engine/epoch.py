"""Hands batches out to the training loop.

`Epoch` has what every epoch does with a result: it raises the batch's error or warns of skipped
samples, copies the batch to the device, and records that it was handed out. Where results come from
is left to a subclass: `LocalEpoch` or `WorkerEpoch`. `start.py` builds them.

An error in one batch is raised in that batch's place, and the epoch can go on. An error that may
have lost a batch ends the epoch, and every later `next()` raises too. A short epoch is never passed
off as a whole one.
"""

from __future__ import annotations

import abc
import contextlib
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch

from safeloader._batches import replay
from safeloader._batches.batches import NO_BATCH, index_at, show
from safeloader._batches.failures import ReceivingFailure, detached
from safeloader._batches.messages import Done
from safeloader._device import Transfer
from safeloader._engine.resume import Delivered, Progress
from safeloader._engine.stats import Figures
from safeloader._engine.tasks import Position
from safeloader._errors import warn
from safeloader._process.signals import raised_by_handler

_T = TypeVar("_T")

CLOSED = (
    "This iterator's DataLoader was closed. Fix: call iter(loader) to start a new epoch. If the "
    "loader's class keeps one iterator for all epochs, build a new loader."
)
_ENDED_THE_STREAM = (
    " The stream ended right after it: if the error put an end to the iterator, the rest is lost."
)


class Taken(NamedTuple):
    """A result that is about to be handed out."""

    position: Position  # where the epoch stands after it
    done: Done
    indices: Any
    # The batches that have already come and will be handed out later, each with its number.
    upcoming: Iterable[tuple[int, Any]] = ()


def outside_inference_mode(work: Callable[..., _T], *arguments: Any) -> _T:
    """Call `work`, which makes the tensors of batches that a later `next()` may hand out.

    Under the `inference_mode` of this call, they would become tensors that cannot be trained on.
    """
    if not torch.is_inference_mode_enabled():
        return work(*arguments)
    with torch.inference_mode(False):
        return work(*arguments)


class Epoch(abc.ABC):
    """One pass over a loader. It does not refer to the loader.

    A batch is handed out in two steps. `next_batch` makes it the `outcome`. As `next()` returns,
    the iterator clears the outcome, and moves `progress` on to `after_outcome`. If Ctrl-C comes
    between the two steps, the outcome is still there for the next call.
    """

    def __init__(self, progress: Progress, figures: Figures, transfer: Transfer | None) -> None:
        self.progress, self.figures = progress, figures
        self._transfer = transfer  # None if batches stay as they are
        # A batch, or else NO_BATCH and perhaps an error.
        self.outcome: tuple[Any, Exception | None] | None = None
        self.after_outcome = self.progress.delivered
        self._batching, self._counts = self.progress.batching, self.figures.handed_out
        self._failure: Exception | None = None  # why no more batches can come
        self._skipped = 0

    def next_batch(self) -> Any:
        """Return the next batch, or raise its error.

        Results without a batch, whose samples were all skipped, are passed over.
        """
        progress, began = self.progress, time.perf_counter()
        try:
            while not progress.ended:
                if self._failure is not None:
                    raise detached(self._failure)
                if self.outcome is None:
                    self._advance(began)
                if self.outcome is not None:
                    batch, error = self.outcome
                    if batch is not NO_BATCH:
                        return batch
                    progress.delivered, self.outcome = self.after_outcome, None
                    if error is not None:
                        raise error
        finally:
            self.figures.timeline.note_wait(began)
        raise StopIteration

    def _advance(self, began: float) -> None:
        """Make the next result the `outcome`, or else end the epoch. `next()` came at `began`."""
        progress = self.progress
        position, batches, self._skipped = progress.delivered
        if progress.cursor.checkpoints.active:
            progress.cursor.checkpoints.forget_before(position.oldest())
        if (taken := self._take()) is None:
            progress.ended = True
            self._finish()
            return
        batch, failure = NO_BATCH, None
        try:
            batch = self._open(taken)
        except Exception as error:
            if raised_by_handler(error):
                raise
            failure = error
        for _, skipped in taken.done.skipped:
            skipped.discard()
        batches += batch is not NO_BATCH
        self.after_outcome = Delivered(taken.position, batches, self._skipped)
        self.outcome = batch, failure

    def drop(self, count: int) -> None:
        """Take the epoch's first batches and drop them, since an earlier run has used them."""

        def dropping() -> Iterator[tuple[int, int]]:
            with contextlib.suppress(StopIteration):
                for done in range(1, count + 1):
                    self.next_batch()
                    self.progress.delivered, self.outcome = self.after_outcome, None
                    yield done, count

        replay.run_with_notices(dropping())
        self.progress.before_last = self.progress.delivered
        self._counts.batches = self._counts.samples = 0

    @abc.abstractmethod
    def _take(self) -> Taken | None:
        """Wait for the next result, and return it. Returns None if the epoch is over."""

    def _finish(self) -> None:
        """Let go of what only this epoch needs, which is all but its workers."""
        transfer, self._transfer = self._transfer, None
        if transfer:
            transfer.close()

    def _release(self, keep_warm: bool = True) -> None:
        """Let go of all that the epoch holds. Unless `keep_warm`, its workers are ended too."""
        self._finish()

    def hand_over(self) -> Any:
        """End the epoch as its iterator begins the next. Returns the `WorkerGroup` to keep."""
        self._fail(None)
        self._finish()

    def _open(self, taken: Taken) -> Any:
        """Return a result's batch, on the device, or raise its error. Warn of its skipped samples.

        A result that is empty, as when all its samples were skipped, gives NO_BATCH.
        """
        (_, done, indices, upcoming), counts = taken, self._counts
        if done.caches:
            counts.note_caches(done.caches)
        for position, failure in done.skipped:
            if self._skipped >= self._batching.max_skipped:
                raise failure.exception(self._over_limit())
            last = done.exhausted and position == done.skipped[-1][0]
            cause = failure.summary + (_ENDED_THE_STREAM if last else "")
            self._skip(index_at(self._batching, position, indices), cause)
        if isinstance(done.failure, ReceivingFailure):
            raise done.failure.exception(f" indices {show(indices)}.")
        if done.failure:
            raise done.failure.exception(self._over_limit())
        batch, transfer = done.batch, self._transfer
        if transfer and batch is not NO_BATCH:
            batch = outside_inference_mode(transfer.deliver, done.number, batch, upcoming)
            counts.transfer = transfer.route, transfer.reason
        counts.batches += batch is not NO_BATCH
        counts.samples += done.samples
        return batch

    def _skip(self, index: Any, cause: str) -> None:
        """Count a sample that has failed, and warn."""
        self._skipped += 1
        self._counts.skipped.append(index)
        what = "item at position" if self._batching.iterable else "sample at index"
        count = f"{self._skipped} of max_skipped={self._batching.max_skipped}"
        warn(f"Skipped the {what} {show(index)} ({count}): {cause}")

    def _over_limit(self) -> str:
        """The words to add to a sample's error if `max_skipped` is used up, and otherwise ""."""
        limit = self._batching.max_skipped
        if not limit or self._skipped < limit:
            return ""
        return (
            f"\nmax_skipped={limit} is used up for this epoch, by {show(self._counts.skipped)}. "
            "Fix: repair these samples, or raise max_skipped."
        )

    def close(self, keep_warm: bool) -> None:
        """End the epoch. A loop that is still running over it gets an error."""
        self._failure = self._failure or RuntimeError(CLOSED)
        self._release(keep_warm)

    def abandon(self) -> None:
        """End the epoch, and keep its workers warm."""
        self._transfer = None  # this may be a finalizer, where no CUDA call is allowed
        self.close(keep_warm=True)

    def _raise_if_failed(self) -> None:
        if self._failure is not None:
            raise detached(self._failure)

    def _fail(self, error: BaseException | None) -> None:
        """Make every later `next()` raise because of `error`.

        None means that an interrupt is known only by its effect, such as a stream that has gone on
        without its batch.
        """
        if isinstance(error, Exception) and not raised_by_handler(error):
            self._failure = self._failure or detached(error)
        else:
            cause = "an interrupt" if error is None else type(error).__name__
            text = f"This epoch was ended by {cause}. Fix: call iter(loader) again."
            self._failure = self._failure or RuntimeError(text)
