"""The epoch of a loader with no workers."""

from __future__ import annotations

import weakref

from safeloader._batches import seeding
from safeloader._batches.batches import BatchMaker
from safeloader._batches.checksums import is_checked
from safeloader._batches.messages import Done, ReplayLog
from safeloader._batches.timing import Pace
from safeloader._containers.shared_cache import take_usage
from safeloader._device import Transfer
from safeloader._engine.epoch import Epoch, Taken
from safeloader._engine.resume import Progress
from safeloader._engine.stats import Figures
from safeloader._engine.tasks import Position, Task


class LocalEpoch(Epoch):
    """An epoch that makes each batch inside `next()`, with a `maker` that stands where it begins.

    That is nearly all the user's code, so signals are not held. An interrupted batch is made again,
    unless the interrupt has cost a stream some samples or has ended the sampler.

    The trainer has one replay log, as a worker has. A map-style dataset's state is simply read when
    it is asked for. A stream's is also read from time to time, for a signal handler that asks in
    the middle of a batch.
    """

    def __init__(
        self, progress: Progress, figures: Figures, transfer: Transfer | None, maker: BatchMaker
    ) -> None:
        super().__init__(progress, figures, transfer)
        self.maker = progress.maker = maker
        self._task: Task | None = None  # kept, so that an interrupted batch is made again
        self._pace: Pace | None = None
        self._finalizer = weakref.finalize(self, _leave, progress, maker)
        self._finalizer.atexit = False

    def _take(self) -> Taken | None:
        position, maker = self.progress.delivered.position, self.maker
        if self._batching.iterable and maker.batches > position.number:
            self._fail(None)  # the stream was read for this batch, so its samples are lost
            self._raise_if_failed()
        try:
            if self._task is None or position.is_done(self._task.number):
                self._task = None if maker.ended else self.progress.cursor.draw()
        except BaseException as error:  # an interrupted generator would seem to have ended
            self._fail(error)
            raise
        if (task := self._task) is None:
            return None
        take_usage()  # the training loop's look-ups in a `SharedCache` are not this batch's
        if self._batching.iterable:
            done, log = self._read_stream(task.number)
        else:
            done, log = task.result or maker.make(task.number, task.indices), position.logs[0]
        if usage := take_usage():
            done = done._replace(caches=usage)
        return Taken(Position(*position.after(task.number), logs=(log,)), done, task.indices)

    def _read_stream(self, number: int) -> tuple[Done, ReplayLog]:
        """Read the stream's next batch. Returns it, and the log as it is after that batch."""
        progress = self.progress
        if self._pace is None or self._pace.due():
            self._pace = self._pace or Pace(eager=progress.is_read_ahead)
            with self._pace.taking():
                progress.delivered = progress.with_present_state(progress.delivered)
        (log,) = progress.delivered.position.logs
        if is_checked(number + 1):
            states = {**log.random_before, number + 1: seeding.get_states()}
            log = log._replace(random_before=states)
        try:
            done = self.maker.make(number, None)
        except BaseException as error:
            self._fail(error)
            raise
        return done, log.after(done, None)

    def _finish(self) -> None:
        super()._finish()
        self._finalizer()


def _leave(progress: Progress, maker: BatchMaker) -> None:
    """Let go of the iterators. That may reset a stream, so its state is read once more first."""
    if maker.batching.iterable:
        progress.delivered, progress.maker = progress.with_present_state(progress.delivered), None
    maker.stop()
    progress.cursor.close()
