"""The process's one pool of workers. An idle worker serves any dataset whose needs it meets.

A worker is idle or lent to one iterator. It becomes idle only once it has let go of its dataset
and found itself clean; otherwise a new one takes its place. A finalizer may call in here from any
thread and between any two lines, so the lock is reentrant, and is never held while waiting.
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass

from safeloader._state.reloads import Reloads
from safeloader._transport import backends
from safeloader._workers.messages import Prepare
from safeloader._workers.needs import History, Needs
from safeloader._workers.worker import DESCRIPTORS, Worker, close_all

IDLE_SECONDS = 300.0
KEEP_SECONDS = 30.0  # for which the last dataset's shared copy outlives its loader
_SETTLE_SECONDS = 3.0  # to let go of a dataset: about what a new worker would take
_MOST_KINDS = 2  # the pool holds at most this many times the most workers in use at once


@dataclass
class _Record:
    backends: tuple[bool, ...]
    history: History | None = None
    idle_since: float | None = None  # None while it is lent


class Pool:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._records: dict[Worker, _Record] = {}
        self._expected: weakref.WeakKeyDictionary[object, tuple[Hashable, int]] = (
            weakref.WeakKeyDictionary()
        )
        self._reloads = Reloads()
        self._peak = 0
        self._kept: tuple[object, float] | None = None
        self._timer: threading.Timer | None = None
        self._wakes_at = 0.0

    def expect(
        self,
        owner: object,
        kind: Hashable,
        count: int,
        needs: Needs,
        prepare: Callable[[], Prepare],
    ) -> list[Worker]:
        """Start workers now for a loader that has been built, and return those that were started.

        Loaders of one `kind` can take turns with the same workers.
        """
        with self._lock:
            self._expected[owner] = kind, count
            most: dict[Hashable, int] = {}
            for each, wanted in list(self._expected.values()):
                most[each] = max(wanted, most.get(each, 0))
            total = min(sum(most.values()), _MOST_KINDS * max(most.values()))
            records = self._current()
        present = [
            worker
            for worker, record in records.items()
            if record.history is None or record.history.init in (None, *most)
        ]
        equipped = [worker for worker in present if _has(worker, needs.at_start)]
        missing = max(total - len(present), count - len(equipped))
        started: list[Worker] = []
        with contextlib.suppress(OSError):  # `acquire` will say what is short
            while len(started) < missing:
                started.append(self._start(needs.at_start, missing - len(started)))
        message = prepare() if started else None
        for worker in started:
            worker.send(message)
            self._records[worker].history = History(needs.script, None, needs.reloads, False)
        self._rest(started)
        self._trim()
        return started

    def stop_expecting(self, owner: object) -> None:
        """Start no more workers ahead of time for this loader's sake."""
        with self._lock:
            self._expected.pop(owner, None)

    def count_reloads(self) -> int:
        with self._lock:
            return self._reloads.count()

    def acquire(self, needs: Needs, to_come: int = 0) -> Worker:
        """Lend an idle worker that meets these needs, or else a new one.

        `to_come` more will be asked for at once, which an error for lack of descriptors counts.
        """
        self._end_outdated(needs.reloads)
        while worker := self._take_idle(needs):
            usable = False
            try:
                if usable := worker.settle(time.monotonic() + _SETTLE_SECONDS, last_chance=True):
                    break
            finally:
                self.end([] if usable else [worker], patient=False)
        worker = worker or self._start(needs.at_start, to_come + 1)
        with self._lock:
            self._records[worker].history = History(needs.script, needs.init, needs.reloads)
            lent = sum(record.idle_since is None for record in self._current().values())
            self._peak = max(self._peak, lent)
        if not to_come:
            self._trim()
        return worker

    def release(self, workers: list[Worker], in_use: object) -> list[Worker]:
        """Take workers back once they have let go of their dataset. Returns those now idle.

        `in_use` is kept alive for any that is still to read its last messages.
        """
        living = [worker for worker in workers if not worker.closed]
        try:
            for worker in living:
                worker.drop(in_use)
            deadline = time.monotonic() + _SETTLE_SECONDS
            clean = [worker for worker in living if worker.settle(deadline)]
        except BaseException:
            self.end(living, patient=False)
            raise
        for worker in living:
            if worker not in clean:
                at_start = worker.at_start
                self.end([worker], patient=False)
                with contextlib.suppress(OSError):
                    clean += [] if sys.is_finalizing() else [self._start(at_start, 1)]
        self._rest(clean)
        return clean

    def end(self, workers: Iterable[Worker], patient: bool = True) -> None:
        """End workers that the caller has on loan."""
        ending = list(workers)
        with self._lock:
            for worker in ending:
                self._records.pop(worker, None)
        close_all(ending, patient)

    def end_idle(self, workers: Iterable[Worker] | None = None) -> None:
        """End those of these workers that are idle, or every idle one."""
        with self._lock:
            idle = self._idle()
            ending = idle if workers is None else [one for one in workers if one in idle]
            for worker in ending:
                self._records.pop(worker, None)
            if len(ending) == len(idle) and self._timer:
                self._timer.cancel()
                self._timer = self._kept = None
        close_all(ending)

    def keep(self, shared: object) -> None:
        """Keep a dataset's shared copy for a while: the next loader may be over the same arrays."""
        with self._lock:
            self._kept = None if shared is None else (shared, time.monotonic() + KEEP_SECONDS)

    def _current(self) -> dict[Worker, _Record]:
        return {worker: x for worker, x in self._records.copy().items() if not worker.closed}

    def _idle(self) -> list[Worker]:
        return [worker for worker, x in self._current().items() if x.idle_since is not None]

    def _start(self, at_start: Iterable[object], still_wanted: int) -> Worker:
        worker = Worker(list(at_start), DESCRIPTORS * (still_wanted + 2))
        self._records[worker] = _Record(backends.in_use())
        return worker

    def _take_idle(self, needs: Needs) -> Worker | None:
        """The best idle worker: one of this kind, else an unused one, else one of no kind yet."""

        def rank(worker: Worker) -> int:
            history = self._records[worker].history
            if history is None or not history.has_served:
                return 1
            return 0 if history.init == needs.init else 2

        with self._lock:
            fit = [
                worker
                for worker in self._idle()
                if _has(worker, needs.at_start)
                and ((history := self._records[worker].history) is None or history.allows(needs))
            ]
            best = min(fit, key=rank, default=None)
            if best is not None:
                self._records[best].idle_since = None
            return best

    def _end_outdated(self, reloads: int) -> None:
        in_use = backends.in_use()
        outdated = [
            worker
            for worker, record in self._current().items()
            if record.backends != in_use or (record.history and record.history.reloads < reloads)
        ]
        if outdated:
            self.end_idle(outdated)

    def _trim(self) -> None:
        """End the workers that have been idle longest, if there are too many of other kinds."""
        with self._lock:
            records = self._current()
            most = max([self._peak, *(count for _, count in list(self._expected.values()))])
            surplus = len(records) - _MOST_KINDS * most
            idle = sorted(self._idle(), key=lambda worker: records[worker].idle_since or 0.0)
        if surplus > 0:
            self.end_idle(idle[:surplus])

    def _rest(self, workers: list[Worker]) -> None:
        with self._lock:
            for worker in workers:
                if record := self._records.get(worker):
                    record.idle_since = time.monotonic()
            self._set_timer()

    def _set_timer(self) -> None:
        starts = [x.idle_since for x in self._current().values() if x.idle_since is not None]
        times = [start + IDLE_SECONDS for start in starts] + ([self._kept[1]] if self._kept else [])
        if not times or (self._timer and self._wakes_at <= min(times)):
            return
        if self._timer:
            self._timer.cancel()
        self._wakes_at = min(times)
        self._timer = threading.Timer(self._wakes_at - time.monotonic(), self._expire)
        self._timer.name, self._timer.daemon = "safeloader-idle", True
        with contextlib.suppress(RuntimeError):  # no new threads at interpreter exit
            self._timer.start()

    def _expire(self) -> None:
        with self._lock:
            now = time.monotonic()
            if self._timer is threading.current_thread():
                self._timer = None
            if self._kept and self._kept[1] <= now:
                self._kept = None
            expired = [
                worker
                for worker, record in self._current().items()
                if record.idle_since is not None and record.idle_since + IDLE_SECONDS <= now
            ]
            for worker in expired:
                del self._records[worker]
            self._set_timer()
        close_all(expired)


def _has(worker: Worker, objects: Iterable[object]) -> bool:
    return {*map(id, objects)} <= {*map(id, worker.at_start)}


_pool = Pool()


def shared_pool() -> Pool:
    """This process's pool. A forked child has one of its own."""
    return _pool


def _renew() -> None:
    global _pool
    _pool = Pool()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew)
