"""The epoch of a loader with workers.

Each `next()` waits for one result, submits as many tasks as there is room for, and hands the result
out. There is no thread: messages are read only inside `next()`, and workers run ahead meanwhile on
the tasks that they hold.

Signals are held except while `next()` waits, warns or draws from a sampler of the user's. So Ctrl-C
never leaves a message half handled, and the epoch can go on unless it comes in such a sampler.
"""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from safeloader._batches.batches import NO_BATCH
from safeloader._batches.messages import Done, ReplayLog
from safeloader._engine.epoch import Epoch, EpochParts, Taken
from safeloader._engine.group import WorkerGroup
from safeloader._engine.loader_state import LoaderState
from safeloader._engine.resume import END, Refused
from safeloader._engine.running_ahead import RunningAhead
from safeloader._engine.scheduling import Balancing, Lost, Phase, Task
from safeloader._engine.scheduling.tuner import Tuner, Tuning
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

    The group has begun the epoch already. With `is_persistent`, it keeps its workers for the next.
    """

    def __init__(
        self,
        parts: EpochParts,
        state: LoaderState,
        group: WorkerGroup,
        is_persistent: bool,
        tuner: Tuner | None,
        verifier: Verifier | None,
        ahead: RunningAhead | None,
    ) -> None:
        super().__init__(parts)
        self._state, self._group, self._scheduler = state, group, group.scheduler
        self._is_persistent, self._verifier, self._ahead = is_persistent, verifier, ahead
        position = self.progress.delivered.position
        # The batches that a saved epoch had left out come first.
        found = state.resumption.found if state.resumption else {}
        self._late = deque((n, found[n]) for n in sorted(position.missing) if n in found)
        self._next_number = position.number
        self._has_filled = self._has_new_checksum = False
        self._tuning: Tuning | None = None
        if tuner and isinstance(group.scheduler, Balancing):
            self._tuning = Tuning(tuner, group.scheduler, self.figures)
        self._close_cursor = weakref.finalize(self, self.progress.cursor.close)
        self._close_cursor.atexit = False
        if verifier:
            weakref.finalize(self, verifier.close)

    def prefetch(self) -> None:
        """Submit the first tasks now. Otherwise the first `next()` does."""
        uninterrupted(self._guarded, self._fill)

    def _advance(self, began: float) -> None:
        if self._group.is_inherited:
            raise RuntimeError(_FORKED)
        if self._has_new_checksum and _are_alike(self._scheduler.position.logs):
            self._state.warn_once(_REPEATED.format(count=self._scheduler.count))
        uninterrupted(self._guarded, self._step, began)
        if self.progress.ended:
            self._state.warn_of_slow_sending()

    def _guarded(self, step: Callable[..., None], *arguments: Any) -> None:
        """Call `step`, and end the epoch if it raises at a point where a batch may have been lost.

        An error that comes while the group is waiting loses nothing, so the epoch can go on.
        """
        try:
            step(*arguments)
        except BaseException as error:
            is_harmless = self._group.was_waiting()
            if isinstance(error, Exception):  # it may only be the effect of one of these
                self._group.raise_if_exiting()
                self._raise_if_failed()
            if not is_harmless or self._group.closed:
                self._fail(error)
                self._release(keep_warm=False)
            raise

    def _step(self, began: float) -> None:
        super()._advance(began)
        if self._tuning and self.outcome:
            self._tuning.note_batch(began)
            self._group.run_commands()
        # Release the workers with the last batch, since frameworks may start the next epoch without
        # calling `next()` again.
        if not (self._scheduler.queue.open or self._is_persistent):
            self._release()

    def _take(self) -> Taken | None:
        """Wait for the next result, and submit a task in its place."""
        scheduler = self._scheduler
        if not self._has_filled:
            self._fill()
        if not scheduler.queue.open:
            self._raise_if_failed()  # closing empties the queue too
            return None
        task = self._group.wait_until(scheduler.take, self._run_ahead if self._ahead else None)
        done, task.result = task.result, None
        if type(done) is Lost:
            raise done.error
        self._fill()
        if self._verifier:
            self._verifier.check(done, is_last=not scheduler.queue.open)
        self._has_new_checksum = bool(done.checksum or done.exhausted)
        return Taken(scheduler.position, done, task.indices)

    def _run_ahead(self) -> None:
        """Give idle workers more tasks, since the awaited batch is late."""
        if self._ahead:
            self._ahead.widen()
            self._fill()

    def _fill(self) -> None:
        """Draw indices and submit them, for as long as there is room."""
        scheduler, group, self._has_filled = self._scheduler, self._group, True
        cursor, ahead = self.progress.cursor, self._ahead
        while scheduler.has_room() or (ahead and ahead.has_room(self._next_number)):
            if self._late:
                task = Task(*self._late.popleft())
            elif (
                indices := cursor.draw() if cursor.is_torchs else interruptible(cursor.draw)
            ) is END:
                return
            else:
                task, self._next_number = Task(self._next_number, indices), self._next_number + 1
            if type(task.indices) is Refused:
                task.result = Done(task.number, NO_BATCH, task.indices.failure)
            else:
                group.pickle_indices(task)
            scheduler.submit(task)
            if self._verifier:
                interruptible(self._verifier.before_sending, task)
            group.run_commands()

    def _upcoming(self) -> Iterable[tuple[int, Any]]:
        self._group.listen(0)
        results = (task.result for task in self._scheduler.queue.finished())
        return (
            (done.number, done.batch)
            for done in results
            if type(done) is Done and done.batch is not NO_BATCH
        )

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
