"""The iterator of a loader with workers.

`iter()` draws the epoch's seed, pickles the dataset, gets the workers, and submits the first tasks.
Each `next()` then waits for one result, submits as many tasks as there is room for, and hands the
result out. There is no thread: messages are read only inside `next()`, and workers run ahead
meanwhile on the tasks that they hold.

Ctrl-C usually lands while `next()` is waiting. Nothing is lost then, and the epoch can go on.
Anywhere else a message may be half handled, so `_guarded` ends the epoch and its workers.
"""

from __future__ import annotations

import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from torch.utils.data import DataLoader

from safeloader._batches import seeding
from safeloader._batches.batches import NO_BATCH
from safeloader._batches.messages import Done, WorkerConfig
from safeloader._compat import loading
from safeloader._engine import repeats
from safeloader._engine.group import WorkerGroup
from safeloader._engine.iterator import Iterator, Taken
from safeloader._engine.loader_state import LoaderState
from safeloader._engine.policies import policy_for
from safeloader._engine.resume.cursor import END, Refused, SamplerCursor
from safeloader._engine.resume.saved_state import Position, log_of, wanted_batches
from safeloader._engine.scheduler import Lost, Phase, Rules, Scheduler, Task
from safeloader._engine.stats import EpochCounters, Verdict
from safeloader._engine.tuner import Tuner, Tuning
from safeloader._process import signals

if TYPE_CHECKING:
    from safeloader._engine.verification import Verifier

_FORKED = (
    "This iterator belongs to the process that this one was forked from. "
    "Fix: call iter(loader) here."
)
_EXITING = (
    "This iterator's workers have ended, because the program is exiting. "
    "Fix: call iter(loader) to start a new epoch."
)


class WorkerIterator(Iterator):
    """Draws indices for a scheduler, and waits on a group of workers for the results."""

    _scheduler: Scheduler
    _group: WorkerGroup

    def __init__(self, loader: DataLoader[Any], state: LoaderState) -> None:
        if loader.prefetch_factor == 0:
            raise AssertionError("prefetch_factor must be at least 1 when there are workers.")
        super().__init__(loader, state)
        self._tuning: Tuning | None = None
        self._verifier: Verifier | None = None
        self._has_new_checksum = False
        resumption = state.resumption
        # After loading a finished epoch, Lightning calls `iter` first and `set_epoch` second. So
        # the sampler is not drawn from until the first `next()`.
        self._held_back = resumption is not None and resumption.given["finished"]
        saved = resumption.state if resumption else None
        self._launch(loader, saved)
        if resumption and saved and saved["finished"]:  # persistent workers go on from its end
            self._guarded(self._begin, loader, SamplerCursor(loader), saved, resumption.found)
            self._reset(loader)
        else:
            self._guarded(self._start, loader, saved)

    def _launch(self, loader: DataLoader[Any], saved: dict[str, Any] | None) -> None:
        """Draw the epoch's seed and pickle the dataset, for a new group of workers.

        The seed comes first, as in torch: the dataset may hold the generator that it is drawn from.
        """
        state = self._state
        count = state.options.workers_for(loader)
        self.counters = EpochCounters(count)
        self._draw_seeds(loader, saved)
        self._num_workers, self._failure = count, None
        if state.options.is_tuned(loader):
            tuner = state.tuner = state.tuner or Tuner(count)
            self._persistent_workers, self._num_workers, count = False, tuner.most, tuner.count
        self._scheduler = Scheduler(policy_for(self._batching), self._rules(loader), count)
        self._group = WorkerGroup(self._scheduler, state)
        self._finalizer = weakref.finalize(self, self._group.close)
        self._finalizer.atexit = False
        self._group.send_dataset(loader, self.counters)

    def _rules(self, loader: DataLoader[Any]) -> Rules:
        prefetch, restarts = loader.prefetch_factor or 2, self._state.options.max_restarts
        return Rules(prefetch, loader.in_order, self._batching.iterable, self._timeout, restarts)

    def _start(self, loader: DataLoader[Any], saved: dict[str, Any] | None) -> None:
        """Begin the first epoch of a new group, or carry on from a saved one."""
        callers, found = seeding.get_states() if saved else [], {}
        shared_seed = self._shared_seed
        cursor = self._new_cursor(loader, saved)
        self._shared_seed = shared_seed  # torch draws another here, but its workers get the first
        if saved:
            exact = self._state.options.resume == "exact"
            with cursor.catching_up(saved["position"], wanted_batches(saved), exact) as found:
                pass
            if not cursor.uses_global_generators:
                seeding.set_states(callers)
        self._begin(loader, cursor, saved, found)
        if self._state.options.verify and self._state.verification.verdict is Verdict.OPEN:
            from safeloader._engine.verification import Verifier  # it brings in the whole check

            self._verifier = Verifier(loader, self._state, self._group, is_resumed=bool(saved))
            weakref.finalize(self, self._verifier.close)
        self._fill()

    def _new_cursor(self, loader: DataLoader[Any], saved: dict[str, Any] | None) -> SamplerCursor:
        """Start the sampler for an epoch, and return its cursor."""
        if self._batching.seeded:
            return self._seeded_cursor(loader, saved)
        cursor = SamplerCursor(loader, saved and saved["order"])
        loading.restart_sampler(self, loader)
        cursor.attach(self._sampler_iter)
        return cursor

    def _configure(self, cursor: SamplerCursor, shared_seed: int | None) -> None:
        """Tell the group what its workers need to know about this epoch."""
        self._group.counters, self._group.cursor = self.counters, cursor
        self._group.config = WorkerConfig(
            0,
            self._num_workers,
            int(self._base_seed),
            shared_seed,
            self._batching,
            cursor.is_stateful,
            self._state.options.resume == "exact",
            signals.survived(),
        )

    def _begin(
        self,
        loader: DataLoader[Any],
        cursor: SamplerCursor,
        saved: dict[str, Any] | None,
        found: dict[int, Any],
    ) -> None:
        """Begin an epoch in the scheduler, for new workers or for rewound workers.

        `found` has the indices of the earlier batches that a saved epoch needs again.
        """
        group, scheduler, position = self._group, self._scheduler, Position()
        self._configure(cursor, saved["shared_seed"] if saved else self._shared_seed)
        if saved and group.sender:
            dumps = group.sender.dumps
            logs = tuple(log_of(lane, found).converted(dumps) for lane in saved["lanes"])
            position = Position.saved_in(saved)._replace(logs=logs)
        # The batches that a saved epoch had left out come first.
        self._late = deque((n, found[n]) for n in sorted(position.missing) if n in found)
        self._next_number = position.number
        scheduler.begin(position)
        group.obey()
        self._record(cursor, scheduler.position, saved, self._num_workers)
        if self._state.tuner and self._state.options.is_tuned(loader):
            self._tuning = Tuning(self._state.tuner, scheduler, self.counters)
        self._publish()

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        """Begin the next epoch.

        torch calls this in place of making an iterator, with `persistent_workers`.
        """
        running = self._scheduler.phase is Phase.RUNNING and not self._group.is_inherited
        if running and self._persistent_workers:
            self._guarded(self._rewind, loader, ends_epoch=True)
        else:
            self._release()
            self._launch(loader, None)
            self._guarded(self._start, loader, None)

    def _rewind(self, loader: DataLoader[Any]) -> None:
        """Have persistent workers start over with their dataset, and begin the epoch."""
        scheduler, self._failure = self._scheduler, None
        self.counters = self.counters.for_next_epoch(self._num_workers)
        self.counters.verification = self._state.verification
        self._stop_verifying()
        self.progress.cursor.close()
        if self._batching.seeded:
            self._draw_seeds(loader, None)
            self._num_workers = self.counters.workers
        cursor = self._new_cursor(loader, None)
        self._configure(cursor, self._shared_seed)
        scheduler.rewind(self._rules(loader))
        self._group.obey()
        self._wait_until(lambda: scheduler.phase is not Phase.REWINDING)
        if scheduler.lost:
            raise scheduler.lost.error
        self._begin(loader, cursor, None, {})
        self.counters.ready = time.perf_counter()
        self._fill()

    def _fill(self) -> None:
        """Draw indices and submit them, for as long as the scheduler has room."""
        scheduler, group = self._scheduler, self._group
        while not self._held_back and scheduler.has_room():
            if self._late:
                task = Task(*self._late.popleft())
            elif (indices := self.progress.cursor.draw()) is END:
                return
            else:
                task, self._next_number = Task(self._next_number, indices), self._next_number + 1
            if type(task.indices) is Refused:
                task.result = Done(task.number, NO_BATCH, task.indices.failure)
            else:
                group.pickle_indices(task)
            scheduler.submit(task)
            if self._verifier:
                self._verifier.before_sending(task)
            group.obey()

    def drop(self, count: int) -> None:
        rules = self._scheduler.rules
        self._scheduler.rules = rules._replace(timeout=0)  # no training step hides these waits
        super().drop(count)
        self._scheduler.rules = rules

    def _take(self) -> Taken | None:
        if self._group.is_inherited:
            raise RuntimeError(_FORKED)
        if self._scheduler.position is not self.progress.handed.position:
            self._abort(None)  # a batch was taken, and never reached the caller
            self._raise_if_failed()
        if self._has_new_checksum and repeats.are_alike(self._scheduler.position.logs):
            self._state.warn_once(repeats.WARNING.format(count=self._num_workers))
        taken: Taken | None = self._guarded(self._advance)
        self._has_new_checksum = bool(taken and (taken.done.checksum or taken.done.exhausted))
        return taken

    def _advance(self) -> Taken | None:
        """Wait for the next result, and submit a task in its place.

        Returns None at the epoch's end.
        """
        scheduler = self._scheduler
        if self._held_back:
            self._held_back = False
            self._fill()
        if not scheduler.queue.open:
            self._raise_if_failed()  # closing empties the queue too
            return None
        task = self._wait_until(scheduler.take)
        done, task.result = task.result, None
        if type(done) is Lost:
            raise done.error
        self._fill()
        if self._verifier:
            self._verifier.check(done, is_last=not scheduler.queue.open)
        return Taken(scheduler.position, done, task.indices)

    def _upcoming(self) -> Iterable[tuple[int, Any]]:
        self._guarded(self._group.listen, 0)
        results = (task.result for task in self._scheduler.queue.finished())
        return (
            (done.number, done.batch)
            for done in results
            if type(done) is Done and done.batch is not NO_BATCH
        )

    def _after_batch(self, began: float) -> None:
        if self._tuning:
            self._guarded(self._tune, began)
        # Release the workers with the last batch, since frameworks may start the next epoch without
        # calling `next()` again.
        if not (self._scheduler.queue.open or self._persistent_workers):
            self._release()

    def _tune(self, began: float) -> None:
        assert self._tuning is not None
        self._tuning.note_batch(began)
        self._group.obey()

    def _finish(self) -> None:
        self._stop_verifying()
        if self._persistent_workers:
            self._close_transfer()
        else:
            self._release()
        self._state.warn_of_slow_sending()

    def _wait_until(self, condition: Callable[[], Any]) -> Any:
        """Listen to the workers until `condition` returns something true, and return that."""
        group, scheduler, active = self._group, self._scheduler, True
        while True:
            if group.notices:
                group.announce()
            if outcome := condition():
                return outcome
            if active:
                scheduler.on_activity(time.monotonic())
            active = group.listen(scheduler.patience())
            if not active:
                self._raise_if_failed()
                group.note_silence()

    def _guarded(self, step: Callable[..., Any], *arguments: Any, ends_epoch: bool = False) -> Any:
        """Call `step`, and end the epoch if it raises at a point where a batch may have been lost.

        An error that comes while the group is waiting loses nothing, so the epoch can go on. With
        `ends_epoch`, every error ends the epoch, because the step cannot be taken up again.
        """
        try:
            return step(*arguments)
        except BaseException as error:
            is_harmless = self._group.was_waiting() and not ends_epoch
            if isinstance(error, Exception):
                self._raise_if_ended_from_outside()
            if not is_harmless or self._scheduler.phase is Phase.ENDED:
                self._abort(error)
            raise

    def _raise_if_ended_from_outside(self) -> None:
        """If another thread or a signal handler has ended the workers, raise that cause."""
        if self._group.was_ended_at_exit:
            if threading.current_thread().daemon:
                raise SystemExit  # a thread that prefetches ends without a traceback
            self._fail(RuntimeError(_EXITING))
        self._raise_if_failed()

    def _abort(self, error: BaseException | None) -> None:
        """End the epoch because of `error`, and release its workers. `_fail` explains None."""
        self._fail(error)
        self._release(keep_warm=error is None)

    def _release(self, keep_warm: bool = True) -> None:
        super()._release()
        self._stop_verifying()
        self._tuning = None
        self._group.close(keep_warm)

    def _stop_verifying(self) -> None:
        verifier, self._verifier = self._verifier, None
        if verifier:
            verifier.close()
