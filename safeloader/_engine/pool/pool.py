"""The process's one pool of workers. An idle worker serves any dataset whose needs it meets.

A worker takes seconds to start, so it outlives its epoch and its loader:

    started ----> lent ---- has dropped its dataset, and is clean ----> idle ----> lent ...
                    |                                                    |
                    +---- anything else ----> ended <---- after five minutes, or close()

The pool's table is the only record of who has a worker. Only a worker that has been seen to be
clean becomes idle again, and any other is ended. Signals are held while the table changes, so no
worker is lost wherever Ctrl-C lands.

A finalizer may call in here from any thread and between any two lines. So the lock is reentrant,
and is never held while waiting.
"""

from __future__ import annotations

import contextlib
import logging
import sys
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field

from safeloader._batches.messages import Prepare
from safeloader._engine.pool.needs import Needs
from safeloader._engine.pool.process import DESCRIPTORS, Worker, close_all
from safeloader._importer.import_list import is_library
from safeloader._importer.shared_imports import shared_imports
from safeloader._interrupts import interruptible, new_lock, without_interrupts
from safeloader._snapshot.program.reloads import Reloads
from safeloader._transport import backends, forks

IDLE_SECONDS = 300.0
KEEP_SECONDS = 30.0  # for which the last dataset's shared copy outlives its loader
_SWEEP_SECONDS = 2.0  # between two looks at whether either of those times has passed
_SETTLE_SECONDS = 3.0  # for a worker to drop its dataset; starting a new one takes as long
_MOST_KINDS = 2  # the pool holds at most this many times the most workers in use at once

_log = logging.getLogger("safeloader")


@dataclass(eq=False)
class _Record:
    """What the pool knows about one worker."""

    backends: tuple[bool, ...]
    borrower: object  # the loader that has the worker, or None while it is idle
    shared: bool  # see `Needs`
    last: Needs | None = None  # of the last loader that it has imported for, or has served
    has_served: bool = False
    idle_since: float = 0.0
    # The loaders that have used this worker. Closing any of them ends it, unless another has it.
    users: weakref.WeakSet[object] = field(default_factory=weakref.WeakSet)

    def obstacle(self, worker: Worker, needs: Needs) -> str:
        """Why this worker may not serve a loader with these needs, or "" if it may."""
        if self.shared != needs.shared:
            return "was started with another share_imports"
        if not _has(worker, needs.at_start):
            return "lacks a lock or a queue that a process gets only as it starts"
        if needs.fresh and self.has_served:
            return "has served before, and reuse_workers is off"
        if self.last and self.last.script != needs.script:
            return "has not imported the same script"
        if self.last and not self.last.inits <= needs.inits:
            return "has run another worker_init_fn"
        return ""

    def is_outdated(self, needs: Needs) -> bool:
        """Whether the worker lacks a change to the trainer, and so is of no use to any loader."""
        has_old_code = self.last is not None and self.last.reloads < needs.reloads
        return has_old_code or self.backends != backends.in_use()

    def rank(self, needs: Needs) -> int:
        """How well the worker suits these needs. The lowest rank is the best.

        That is a worker which has run this `worker_init_fn` before, or else an unused worker. A
        worker that has served without any such function comes last, as it still suits every loader.
        """
        if not (self.last and self.has_served):
            return 1
        return 0 if bool(self.last.inits) == bool(needs.inits) else 2


class Pool:
    """Starts, lends and ends the workers of all loaders in this process.

    In its methods, `user` is any object that stands for a loader.
    """

    def __init__(self) -> None:
        self._lock = new_lock()
        self._records: dict[Worker, _Record] = {}
        # For each loader that is built and has not run yet: its kind, and the workers it will need.
        self._expected: weakref.WeakKeyDictionary[object, tuple[Hashable, int]] = (
            weakref.WeakKeyDictionary()
        )
        self._reloads = Reloads()
        self._peak = 0
        self._kept: object = None  # see `keep`
        self._kept_until = 0.0
        self._timer: threading.Timer | None = None

    @without_interrupts
    def expect(
        self,
        user: object,
        kind: Hashable,
        count: int,
        allowed: int,
        needs: Needs,
        prepare: Callable[[], Prepare],
    ) -> None:
        """Start workers for a loader that has just been built, so that they import in the meantime.

        Loaders of one `kind` can take turns with the same workers. `prepare` gives the message that
        tells a new worker what to import. The loader may never run, so the pool grows to `allowed`
        workers at most. Workers that the importer forks are quick to start, and wait for `acquire`.
        """
        with self._lock:
            self._expected[user] = kind, count
            most: dict[Hashable, int] = {}
            for each, wanted in list(self._expected.values()):
                most[each] = max(wanted, most.get(each, 0))
            total = min(sum(most.values()), _MOST_KINDS * max(most.values()))
            records = self._current()
        if needs.shared and shared_imports().is_possible:
            return
        present = [
            worker
            for worker, record in records.items()
            if record.shared == needs.shared
            and (record.last is None or record.last.inits in (frozenset(), *most))
        ]
        equipped = [worker for worker in present if _has(worker, needs.at_start)]
        missing = max(total - len(present), count - len(equipped))
        missing = min(missing, allowed - len(present))
        started: list[Worker] = []
        try:
            with contextlib.suppress(OSError):  # `acquire` will say what is short
                for left in range(missing, 0, -1):
                    reason = "a loader was built"
                    started.append(self._start(user, needs.at_start, left, needs.shared, reason))
            message = prepare() if started else None
            for worker in started:
                worker.send(message)
                self._records[worker].last = needs._replace(inits=frozenset())
        finally:
            self._make_idle(started)
        self.trim()

    def begin_epoch(self, user: object, keeps_workers: bool) -> None:
        """Note that the loader `user` starts an epoch.

        Unless it `keeps_workers` between epochs, it stops counting when `expect` decides how many
        workers to start.
        """
        if not keeps_workers:
            with self._lock:
                self._expected.pop(user, None)

    def count_reloads(self) -> int:
        """A number that grows whenever the trainer has reloaded a module.

        If that module is a library, the importer has its old code, and is replaced.
        """
        with self._lock:
            known, count = len(self._reloads.names), self._reloads.count()
            if any(map(is_library, self._reloads.names[known:])):
                shared_imports().retire("a library was reloaded")
            return count

    def acquire(
        self, user: object, needs: Needs, to_come: int, before_start: Callable[[], None]
    ) -> Worker:
        """Lend an idle worker that meets these needs, or else a new one. Signals must be held.

        `to_come` is the number of further workers that the caller is about to ask for.
        `before_start` is called before a process is started, and may refuse that by raising.
        """
        reason = "a module was reloaded, or the kind of shared memory has changed"
        if any(record.is_outdated(needs) for record in self._idle().values()):
            self._end(lambda record: not record.borrower and record.is_outdated(needs), reason)
        while worker := self._take_idle(user, needs):
            if _keep_clean([worker], last_chance=True):
                break
        else:
            interruptible(before_start)
            found = [f"worker {x.pid} {r.obstacle(x, needs)}" for x, r in self._idle().items()]
            reason = "; ".join(found) or "no worker is idle"
            worker = self._start(user, needs.at_start, to_come + 1, needs.shared, reason)
        with self._lock:
            self._records[worker].last, self._records[worker].has_served = needs, True
            self._peak = max(self._peak, len(self._current()) - len(self._idle()))
        return worker

    def release(self, user: object, workers: list[Worker], in_use: object) -> None:
        """Have workers drop their dataset, and make them idle. Any that is not clean is replaced.

        `in_use` is the payload's shared memory. It is kept alive until each worker has dropped its
        dataset, since a worker may still have an unread message that refers to it. Signals must be
        held.
        """
        records = self._current()
        living = {x: (x.at_start, records[x].shared) for x in workers if x in records}
        for worker in living:
            worker.drop(in_use)
        clean = _keep_clean([*living])
        for worker, (at_start, shared) in living.items():
            # A spawned successor takes seconds, so it starts now. A forked one can wait.
            if not (worker in clean or shared or sys.is_finalizing()):
                with contextlib.suppress(OSError):
                    reason = f"it replaces worker {worker.pid}"
                    clean.append(self._start(user, at_start, 1, False, reason))
        self._make_idle(clean)

    def close(self, user: object) -> None:
        """End the workers that a loader has used, unless another loader has them now."""
        with self._lock:
            self._expected.pop(user, None)
        self._end(lambda x: user in x.users and x.borrower in (None, user), "its loader was closed")

    def end_idle(self) -> None:
        """End every idle worker."""
        self._end(lambda record: record.borrower is None, "all idle workers are ended")

    def trim(self) -> None:
        """End the workers that have been idle longest, if the pool has grown too large.

        The limit is `_MOST_KINDS` times the most workers that were in use at once, or that one
        loader is expected to need.
        """
        with self._lock:
            most = max([self._peak, *(count for _, count in list(self._expected.values()))])
            surplus = len(self._current()) - _MOST_KINDS * most
            oldest = sorted(self._idle().values(), key=lambda record: record.idle_since)
        if surplus > 0:
            self._end(lambda x: x in oldest[:surplus] and not x.borrower, "the pool is too large")

    def keep(self, shared: object) -> None:
        """Keep a dataset's shared copy for a while: the next loader may be over the same arrays."""
        with self._lock:
            self._kept, self._kept_until = shared, time.monotonic() + KEEP_SECONDS

    def _current(self) -> dict[Worker, _Record]:
        """Remove the workers that have ended from the table, and return a copy of the table."""
        for worker in self._records.copy():
            if worker.closed:
                self._records.pop(worker, None)
        return self._records.copy()

    def _idle(self) -> dict[Worker, _Record]:
        return {worker: x for worker, x in self._current().items() if x.borrower is None}

    def _start(
        self, user: object, at_start: Iterable[object], still_wanted: int, shared: bool, reason: str
    ) -> Worker:
        """Start a worker, and lend it to `user`.

        `still_wanted` is the number of workers yet to start. It only serves the error message,
        should file descriptors run out.
        """
        worker = Worker(list(at_start), DESCRIPTORS * (still_wanted + 2), shared)
        self._records[worker] = _Record(backends.in_use(), user, shared)
        self._records[worker].users.add(user)
        _log.debug("Started worker %d: %s.", worker.pid, reason)
        return worker

    def _take_idle(self, user: object, needs: Needs) -> Worker | None:
        """Lend the most suitable idle worker to `user`."""
        with self._lock:
            fit = {worker: x for worker, x in self._idle().items() if not x.obstacle(worker, needs)}
            best = min(fit, key=lambda worker: fit[worker].rank(needs), default=None)
            if best is not None:
                fit[best].borrower = user
                fit[best].users.add(user)
            return best

    @without_interrupts
    def _end(self, is_chosen: Callable[[_Record], bool], reason: str) -> None:
        """End the chosen workers. The timer ends with the last idle worker."""
        timer = None
        with self._lock:
            ending = [worker for worker, record in self._current().items() if is_chosen(record)]
            for worker in ending:
                self._records.pop(worker, None)  # so that no other thread takes it
            if self._timer and not self._idle():
                timer, self._timer, self._kept = self._timer, None, None
                timer.cancel()
        close_all(ending, reason)
        if timer and timer is not threading.current_thread():
            timer.join(_SETTLE_SECONDS)  # so that `close` leaves no thread behind

    def _make_idle(self, workers: list[Worker]) -> None:
        with self._lock:
            for worker in workers:
                if record := self._records.get(worker):
                    record.idle_since, record.borrower = time.monotonic(), None
            self._set_timer()

    def _set_timer(self) -> None:
        """Have `_sweep` called soon, if there is an idle worker or a kept dataset."""
        if not self._timer and (self._idle() or self._kept is not None):
            timer = threading.Timer(_SWEEP_SECONDS, self._sweep)
            timer.name, timer.daemon = "safeloader-idle", True
            with contextlib.suppress(RuntimeError):  # no new threads at interpreter exit
                timer.start()
                self._timer = timer

    def _sweep(self) -> None:
        """Let go of the kept dataset and of the idle workers, if their time has come."""
        now = time.monotonic()
        with self._lock:
            if self._timer is threading.current_thread():
                self._timer = None
            if self._kept_until <= now:
                self._kept = None
        reason = f"it was idle for {IDLE_SECONDS:g} s"
        self._end(lambda x: not x.borrower and x.idle_since + IDLE_SECONDS <= now, reason)
        with self._lock:
            self._set_timer()


def _keep_clean(workers: list[Worker], last_chance: bool = False) -> list[Worker]:
    """Wait for workers to drop their datasets. Return those that are clean, and end the others."""
    deadline, clean = time.monotonic() + _SETTLE_SECONDS, []
    try:
        for worker in workers:
            if interruptible(worker.settle, deadline, last_chance):
                clean.append(worker)
    finally:
        reason = "it has died, or has not dropped its dataset cleanly and in time"
        close_all([worker for worker in workers if worker not in clean], reason, patient=False)
    return clean


def _has(worker: Worker, objects: Iterable[object]) -> bool:
    """Whether the worker was given all of these objects as it started."""
    return {*map(id, objects)} <= {*map(id, worker.at_start)}


_pool = Pool()


def shared_pool() -> Pool:
    """This process's pool. A forked child has a pool of its own."""
    return _pool


@forks.in_child
def _renew() -> None:
    global _pool
    _pool = Pool()
