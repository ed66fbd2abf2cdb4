"""The epoch of a loader with no workers, and the replay log from which its state is saved."""

from __future__ import annotations

import copy
import weakref
from typing import Any

from safeloader._batches import seeding
from safeloader._batches.batches import NO_BATCH, BatchMaker
from safeloader._batches.checksums import is_checked
from safeloader._batches.failures import summarise
from safeloader._batches.messages import Done, ReplayLog, Snapshot
from safeloader._batches.timing import Pace
from safeloader._containers.shared_cache import take_usage
from safeloader._engine.epoch import Epoch, EpochParts, Taken
from safeloader._engine.resume import END, Position, Progress, Refused, SamplerCursor
from safeloader._interrupts import raise_if_from_handler


class LocalEpoch(Epoch):
    """An epoch that makes each batch inside `next()`.

    That is nearly all the user's code, so signals are not held. An interrupted batch is made again,
    unless the interrupt has cost a stream some samples or has ended the sampler.

    Args:
        parts: What any epoch has.
        maker: What makes the batches. It stands where the epoch begins, or resumes.
        saved: The log that the epoch resumes from, or an empty one.
        missing: The indices of the batches that a saved epoch left out, by number.
    """

    def __init__(
        self, parts: EpochParts, maker: BatchMaker, saved: ReplayLog, missing: dict[int, Any]
    ) -> None:
        super().__init__(parts)
        self.maker, self._missing = maker, missing
        self._drawn: tuple[int, Any] = -1, None  # kept, so that an interrupted batch is made again
        self._log = _LocalLog(maker, self.progress, saved)
        self.progress.local_log = self._log.after
        self._finalizer = weakref.finalize(self, self._log.freeze, self.progress.cursor)
        self._finalizer.atexit = False

    def _take(self) -> Taken | None:
        position = self.progress.delivered.position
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
            done = self.maker.make(number, indices)
        if usage := take_usage():
            done = done._replace(caches=usage)
        return Taken(Position(*position.after(number)), done, indices)

    def _draw(self, number: int) -> Any:
        if number in self._missing:
            return self._missing[number]
        return END if self.maker.ended else self.progress.cursor.draw()

    def _read_stream(self, number: int, indices: Any) -> Done:
        self._log.begin(number)
        try:
            done = self.maker.make(number, indices)
            self._log.note(done)
            return done
        except BaseException as error:
            self._fail(error)
            raise

    def _finish(self) -> None:
        super()._finish()
        self._finalizer()


class _LocalLog:
    """The replay log of an epoch with no workers, from which its state is saved.

    Between batches, the dataset's state is simply read when it is asked for. But a signal handler
    may ask in the middle of a batch, when a stream has already gone too far. For that case the log
    keeps an earlier snapshot, and counts the batches since.
    """

    def __init__(self, maker: BatchMaker, progress: Progress, saved: ReplayLog) -> None:
        self.begun = 0  # one more than the number of the stream's last batch that was begun
        self.progress = weakref.ref(progress)
        # The number of batches that had been read at the last snapshot, and that snapshot.
        at = progress.delivered.position.number - saved.streamed
        self._earlier: tuple[int, Snapshot | None] = at, saved.snapshot
        self._checks = saved  # only its `checksums` and `random_before` are used
        self._maker = maker
        self._pace: Pace | None = None
        self._frozen = False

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
