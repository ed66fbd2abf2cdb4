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
from safeloader._engine.resume import Delivered, Position, Progress
from safeloader._engine.stats import Figures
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


class EpochParts(NamedTuple):
    """What any epoch has, with workers or without."""

    progress: Progress
    figures: Figures
    transfer: Transfer | None  # None if batches stay as they are
    loader_class: type


def outside_inference_mode(work: Callable[..., _T], *arguments: Any) -> _T:
    """Call `work`, which makes the tensors of batches that a later `next()` may hand out.

    Under the `inference_mode` of this call, they would become tensors that cannot be trained on.
    """
    if not torch.is_inference_mode_enabled():
        return work(*arguments)
    with torch.inference_mode(False):
        return work(*arguments)


class Epoch(abc.ABC):
    """One pass over a loader. It does not refer to the loader, only to the loader's class.

    A batch is handed out in two steps. `next_batch` makes it the `outcome`. As `next()` returns,
    the iterator clears the outcome, and moves `progress` on to `after_outcome`. If Ctrl-C comes
    between the two steps, the outcome is still there for the next call.
    """

    def __init__(self, parts: EpochParts) -> None:
        self.progress, self.figures, self._transfer, self._loader_class = parts
        self.outcome: tuple[Any, Exception | None] | None = None  # see `_open`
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
                self._raise_if_failed()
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
        outcome = self._open(taken.done, taken.indices)
        for _, failure in taken.done.skipped:
            failure.discard()
        if taken.done.caches:
            self._counts.note_caches(taken.done.caches)
        batches += outcome[0] is not NO_BATCH
        self.after_outcome = Delivered(taken.position, batches, self._skipped)
        self.outcome = outcome
        del outcome  # its error may refer to this frame, and the cycle would keep the caller's too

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

    def _upcoming(self) -> Iterable[tuple[int, Any]]:
        """The batches that have already come and will be handed out later, each with its number."""
        return ()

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
            receiving = isinstance(done.failure, ReceivingFailure)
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
            self._counts.transfer = self._transfer.route, self._transfer.reason
        self._counts.batches += batch is not NO_BATCH
        self._counts.samples += done.samples
        return batch, None

    def _skip(self, index: Any, cause: str) -> Warning | None:
        """Count a sample that has failed, and warn.

        Returns the warning if a filter makes it an error.
        """
        self._skipped += 1
        self._counts.skipped.append(index)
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
            f"\nmax_skipped={limit} is used up for this epoch, by {show(self._counts.skipped)}. "
            "Fix: repair these samples, or raise max_skipped."
        )

    def close(self, keep_warm: bool) -> None:
        """End the epoch. A loop that is still running over it gets an error."""
        owner = next(cls for cls in self._loader_class.__mro__ if "__iter__" in vars(cls))
        own = not owner.__module__.startswith(("torch.", "safeloader."))
        advice = _KEPT.format(name=self._loader_class.__name__) if own else ""
        self._failure = self._failure or RuntimeError(_CLOSED + advice)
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
