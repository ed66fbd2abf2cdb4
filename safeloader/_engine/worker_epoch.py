"""The epoch of a loader with workers.

Each `next()` waits for one result, submits as many tasks as there is room for, and hands the result
out. There is no thread: messages are read only inside `next()`, and workers run ahead meanwhile on
the tasks that they hold.

Signals are held except while `next()` waits, warns or draws from a sampler of the user's. So Ctrl-C
never leaves a message half handled, and the epoch can go on unless it comes in such a sampler.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from torch.utils.data import DataLoader

from safeloader._batches.batches import NO_BATCH
from safeloader._batches.messages import Done, ReplayLog
from safeloader._device import Transfer
from safeloader._engine import running_ahead
from safeloader._engine.epoch import Epoch, Taken
from safeloader._engine.group import WorkerGroup
from safeloader._engine.loader_state import state_of
from safeloader._engine.resume import Progress
from safeloader._engine.scheduling import Balancing, Lost, Phase
from safeloader._engine.scheduling.tuner import Tuning
from safeloader._interrupts import interruptible, uninterrupted

if TYPE_CHECKING:
    from safeloader._engine.verify import Verifier

_ENOUGH_CHECKSUMS = 4  # of streams that have not ended, to call them alike
_FORKED = (
    "This iterator belongs to the process that this one was forked from. "
    "Fix: call iter(loader) here."
)
_REPEATED = (
    "Each of the {count} workers gives the same samples of this iterable dataset, so every sample "
    "comes {count} times. torch's loader does the same. Fix: in __iter__, take a share by "
    "torch.utils.data.get_worker_info().id, or set num_workers=1."
)


class WorkerEpoch(Epoch):
    """Draws indices for a group's scheduler, and waits on the group for the results.

    The group has begun the epoch already. Persistent workers stay in it for the next epoch.
    """

    def __init__(
        self,
        progress: Progress,
        transfer: Transfer | None,
        loader: DataLoader[Any],
        group: WorkerGroup,
        verifier: Verifier | None,
    ) -> None:
        super().__init__(progress, group.figures, transfer)
        state = self._state = state_of(loader)
        self._group, self._scheduler, self._verifier = group, group.scheduler, verifier
        self._is_persistent = loader.persistent_workers and not state.tuner
        self._ahead = running_ahead.for_epoch(loader, group)
        self._has_filled = False
        self._tuning: Tuning | None = None
        if state.tuner and isinstance(group.scheduler, Balancing):
            self._tuning = Tuning(state.tuner, group.scheduler, self.figures)
        self._close_cursor = weakref.finalize(self, progress.cursor.close)
        self._close_cursor.atexit = False
        if verifier:
            weakref.finalize(self, verifier.close)

    def _advance(self, began: float) -> None:
        if self._group.is_inherited:
            raise RuntimeError(_FORKED)
        uninterrupted(self._step, began)
        if self._group.notices:  # a filter may make these errors, but the outcome is safe by now
            self._group.announce()
        if self.progress.ended:
            self._state.warn_of_slow_sending()

    def _step(self, began: float) -> None:
        """Make the next result the `outcome`. If an error may have lost a batch, end the epoch.

        An error that comes while the group is waiting loses nothing, so the epoch can go on.
        """
        group = self._group
        try:
            super()._advance(began)  # the steps that every epoch takes, which call `_take`
            if self._tuning and self.outcome:
                self._tuning.note_batch(began)
                group.run_commands()
            # Release the workers with the last batch, since frameworks may start the next epoch
            # without calling `next()` again.
            if not (self._scheduler.queue.open or self._is_persistent):
                self._release()
        except BaseException as error:
            is_harmless, group.is_waiting = group.is_waiting, False
            if isinstance(error, Exception):  # it may only be the effect of one of these
                group.raise_if_exiting()
                self._raise_if_failed()
            if not is_harmless or group.closed:
                self._fail(error)
                self._release(keep_warm=False)
            raise

    def _take(self) -> Taken | None:
        """Wait for the next result, and submit a task in its place."""
        scheduler, group = self._scheduler, self._group
        if not self._has_filled:
            self.fill()
        if not scheduler.queue.open:
            self._raise_if_failed()  # closing empties the queue too
            return None
        task = group.wait_until(scheduler.take, self._run_ahead if self._ahead else None)
        done, task.result = task.result, None
        if type(done) is Lost:
            raise RuntimeError(done.text)
        self.fill()
        if self._verifier:
            self._verifier.check(done, is_last=not scheduler.queue.open)
        if (done.checksum or done.exhausted) and _are_alike(scheduler.position.logs):
            text = _REPEATED.format(count=scheduler.count)
            group.notices += filter(self._state.announcer.is_new, [text])
        if not self._transfer:
            return Taken(scheduler.position, done, task.indices)
        group.listen(0)
        return Taken(scheduler.position, done, task.indices, self._upcoming())

    def _run_ahead(self) -> None:
        """Give idle workers more tasks, since the awaited batch is late."""
        if self._ahead:
            self._ahead.widen()
            self.fill()

    def fill(self) -> None:
        """Draw tasks and submit them, for as long as there is room. Signals must be held."""
        scheduler, group, self._has_filled = self._scheduler, self._group, True
        cursor, ahead = self.progress.cursor, self._ahead
        while scheduler.has_room() or (ahead and ahead.has_room(cursor.drawn)):
            if not (task := cursor.draw() if cursor.is_torchs else interruptible(cursor.draw)):
                return
            group.submit(task)
            if self._verifier:
                interruptible(self._verifier.before_sending, task)
            group.run_commands()

    def _upcoming(self) -> Iterator[tuple[int, Any]]:
        for task in self._scheduler.queue.finished():
            if type(task.result) is Done and task.result.batch is not NO_BATCH:
                yield task.number, task.result.batch

    def drop(self, count: int) -> None:
        limits = self._scheduler.limits
        self._scheduler.limits = limits._replace(timeout=0)  # no training step hides these waits
        super().drop(count)
        self._scheduler.limits = limits

    def _finish(self) -> None:
        super()._finish()
        self._close_cursor()
        if self._verifier:
            self._verifier.close()
        self._verifier = self._tuning = self._ahead = None

    def _release(self, keep_warm: bool = True) -> None:
        try:
            self._finish()
        finally:
            self._group.close(keep_warm)

    def hand_over(self) -> WorkerGroup | None:
        super().hand_over()
        is_running = self._scheduler.phase is Phase.RUNNING and not self._group.is_inherited
        if is_running and self._is_persistent:
            return self._group
        self._group.close()
        return None


def _are_alike(logs: tuple[ReplayLog, ...]) -> bool:
    """Whether these workers have all given the same batches, as from a stream that is not sharded.

    It looks at no sample, since the replay logs have the checksums of a few batches. Batches that
    are equal to each other as well prove nothing, since all samples may be equal.
    """
    first = logs[0].checksums
    is_enough = len(first) >= _ENOUGH_CHECKSUMS or all(log.ended for log in logs)
    vary = len(set(first.values())) > 1
    return len(logs) > 1 and is_enough and vary and all(log.checksums == first for log in logs)
