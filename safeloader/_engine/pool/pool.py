"""The process's one pool of workers. An idle worker serves any dataset whose needs it meets.

A worker takes seconds to start, so it outlives its epoch and its loader:

    started ----> lent ---- has dropped its dataset, and is clean ----> idle ----> lent ...
                    |                                                    |
                    +---- anything else ----> ended <---- after five minutes, or close()

Two rules keep a worker from ever being lost, wherever an interrupt lands:

- The pool's table is the only record of who has a worker. A process is entered in the same
  uninterrupted step that starts it, and stays until it has ended.
- A worker is idle, or else on one `Loan`. Only a worker that has been seen to be clean becomes idle
  again. Whatever is still on a loan when that loan is ended or dropped may be in any state, and is
  ended.

A finalizer may call in here from any thread and between any two lines. So the lock is reentrant,
and is never held while waiting.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import pickle
import sys
import threading
import time
import types
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from safeloader._batches.messages import Prepare
from safeloader._engine.pool.process import DESCRIPTORS, Worker, close_all
from safeloader._importer.shared_imports import shared_imports
from safeloader._inspection.graph import captured
from safeloader._interrupts import new_lock, uninterrupted, with_cleanup
from safeloader._snapshot.program.reloads import Reloads
from safeloader._transport import backends, forks
from safeloader._transport.memory import explaining_shortage

IDLE_SECONDS = 300.0
KEEP_SECONDS = 30.0  # for which the last dataset's shared copy outlives its loader
_SETTLE_SECONDS = 3.0  # for a worker to drop its dataset; starting a new one takes as long
_MOST_KINDS = 2  # the pool holds at most this many times the most workers in use at once

_MOST_BYTES = 1 << 16  # of a worker_init_fn's arguments, beyond which they are not compared


class Needs(NamedTuple):
    """The conditions that a worker must meet to serve a loader.

    Not every idle worker will do, because some things cannot be undone in a process, such as
    importing the main script or running a `worker_init_fn`.
    """

    script: object  # the main script that the worker must have imported, or None
    at_start: Sequence[object]  # objects that reach a process only as it starts
    inits: frozenset[Hashable]  # see `InitFunction`
    fresh: bool  # whether the worker must never have served
    reloads: int  # the trainer's count of reloaded modules
    shared: bool = False  # whether the worker is to come from the importer, or be spawned


class History(NamedTuple):
    """What a worker has done that cannot be undone."""

    script: object
    inits: frozenset[Hashable]
    reloads: int
    has_served: bool = True  # or else it has only imported

    def allows(self, needs: Needs) -> bool:
        """Whether a worker with this history may serve a loader with these needs."""
        if needs.fresh and self.has_served:
            return False
        return self.script == needs.script and self.inits <= needs.inits


class InitFunction:
    """Identifies one loader's `worker_init_fn`, so that the pool knows which workers have run it.

    The function's effects cannot be undone. A "mark" is a hash of its code and its arguments, and a
    worker may serve a loader only if that loader has every mark that the worker has run. A loader
    keeps its earlier marks for as long as it keeps the function, so `lambda worker: seed(epoch +
    worker)` does not cost new workers in each epoch.
    """

    def __init__(self) -> None:
        self._function: object = None
        self._marks: frozenset[Hashable] = frozenset()
        self._unique = object()  # the mark of a function that cannot be compared with another

    def marks(self, function: object) -> frozenset[Hashable]:
        """Record `function` as the loader's current `worker_init_fn`, and return all its marks."""
        if function is not self._function:
            self._function, self._marks, self._unique = function, frozenset(), object()
        if function is not None:
            self._marks |= {_digest(function) or self._unique}
        return self._marks


def _digest(function: object) -> bytes | None:
    """A hash of a callable's code and arguments. None if they are large or cannot be pickled."""
    hasher = _Hasher()
    try:
        _CallablePickler(hasher, 5).dump(function)
    except Exception:
        return None
    return hasher.hash.digest()


class _Hasher:
    """A file-like object that hashes what is written to it, and raises beyond `_MOST_BYTES`."""

    def __init__(self) -> None:
        self.hash, self._size = hashlib.blake2b(), 0

    def write(self, data: Any) -> None:
        self._size += memoryview(data).nbytes
        if self._size > _MOST_BYTES:
            raise OverflowError
        self.hash.update(data)


class _CallablePickler(pickle.Pickler):
    """Writes each function as its code, its defaults and its captured variables."""

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is types.FunctionType:
            parts = obj.__defaults__, obj.__kwdefaults__, captured(obj), vars(obj)
            return int, (hash(obj.__code__), obj.__code__.co_filename), parts
        if type(obj) is types.MethodType:
            return int, (obj.__func__, obj.__self__)
        if isinstance(obj, types.ModuleType):
            return str, (obj.__name__,)
        if isinstance(obj, type) and "<locals>" in obj.__qualname__:
            return str, (obj.__module__, obj.__qualname__)
        if isinstance(obj, (torch.Tensor, np.ndarray)) and obj.nbytes > _MOST_BYTES:
            raise OverflowError
        return (int, (type(obj), obj.tolist())) if isinstance(obj, torch.Tensor) else NotImplemented


class Loan:
    """The claim of one iterator, or of one step of the pool's own, on some workers.

    `user` stands for the loader on whose behalf the workers are taken, if there is such a loader.
    """

    def __init__(self, user: object = None) -> None:
        self.user = user


@dataclass
class _Record:
    """What the pool knows about one worker."""

    backends: tuple[bool, ...]
    loan: weakref.ref[Loan] | None  # None while the worker is idle
    shared: bool  # see `Needs`
    history: History | None = None
    idle_since: float = 0.0
    # The loaders that used this worker in their last epoch. Closing such a loader ends the worker.
    users: weakref.WeakSet[object] = field(default_factory=weakref.WeakSet)


class Pool:
    """Starts, lends and ends the workers of all loaders in this process."""

    def __init__(self) -> None:
        self._lock = new_lock()
        self._records: dict[Worker, _Record] = {}
        # For each loader that is built and has not run yet: its kind, and the workers it will need.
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
        workers at most.
        """
        with self._lock:
            self._expected[user] = kind, count
            most: dict[Hashable, int] = {}
            for each, wanted in list(self._expected.values()):
                most[each] = max(wanted, most.get(each, 0))
            total = min(sum(most.values()), _MOST_KINDS * max(most.values()))
            records = self._current()
        present = [
            worker
            for worker, record in records.items()
            if record.shared == needs.shared
            and (record.history is None or record.history.inits in (frozenset(), *most))
        ]
        equipped = [worker for worker in present if _has(worker, needs.at_start)]
        missing = max(total - len(present), count - len(equipped))
        missing = min(missing, allowed - len(present))
        if needs.shared and shared_imports().is_possible and not shared_imports().is_ready():
            missing = 0  # the importer is at work in the meantime, and building must not wait
        loan = Loan(user)
        end_rest = functools.partial(self.end_loan, loan, patient=False)
        with_cleanup(end_rest, self._start_ahead, loan, missing, needs, prepare)
        self._trim()

    def _start_ahead(
        self, loan: Loan, count: int, needs: Needs, prepare: Callable[[], Prepare]
    ) -> None:
        """Start up to `count` workers, tell them what to import, and leave them idle."""
        started: list[Worker] = []
        with contextlib.suppress(OSError):  # `acquire` will say what is short
            while len(started) < count:
                started.append(
                    self._start(loan, needs.at_start, count - len(started), needs.shared)
                )
        message = prepare() if started else None
        for worker in started:
            worker.send(message)
            self._records[worker].history = History(needs.script, frozenset(), needs.reloads, False)
        self._make_idle(started)

    def begin_epoch(self, user: object, keeps_workers: bool) -> None:
        """Note that the loader `user` starts an epoch.

        The loader stops counting as a user of the workers that other loaders have used too, so its
        `close` will not end them unless it borrows them again. Unless it `keeps_workers` between
        epochs, it also stops counting when `expect` decides how many workers to start.
        """
        with self._lock:
            for record in self._current().values():
                if len(record.users) > 1:  # or no loader's `close` would end this worker
                    record.users.discard(user)
            if not keeps_workers:
                self._expected.pop(user, None)

    def count_reloads(self) -> int:
        """A number that grows whenever the trainer has reloaded a module."""
        with self._lock:
            return self._reloads.count()

    def acquire(
        self, loan: Loan, needs: Needs, to_come: int, before_start: Callable[[], None]
    ) -> Worker:
        """Lend an idle worker that meets these needs, or else a new one.

        `to_come` is the number of further workers that the caller is about to ask for.
        `before_start` is called before a process is started, and may refuse that by raising.
        """
        self._end_useless(needs.reloads)
        while worker := self._take_idle(loan, needs):
            if worker.settle(time.monotonic() + _SETTLE_SECONDS, last_chance=True):
                break
            close_all([worker], patient=False)
        else:
            before_start()
            if needs.shared:
                with explaining_shortage(descriptors=DESCRIPTORS * (to_come + 3)):
                    shared_imports().wait()
            worker = self._start(loan, needs.at_start, to_come + 1, needs.shared)
        with self._lock:
            self._records[worker].history = History(needs.script, needs.inits, needs.reloads)
            self._peak = max(self._peak, len(self._current()) - len(self._idle()))
        if not to_come:
            self._trim()
        return worker

    def release(self, loan: Loan, workers: list[Worker], in_use: object) -> None:
        """Have workers drop their dataset, and make them idle. Any that is not clean is replaced.

        `in_use` is the payload's shared memory. It is kept alive until each worker has dropped its
        dataset, since a worker may still have an unread message that refers to it.
        """
        living = [worker for worker in workers if not worker.closed]
        for worker in living:
            worker.drop(in_use)
        deadline = time.monotonic() + _SETTLE_SECONDS
        clean = [worker for worker in living if worker.settle(deadline)]
        for worker in living:
            if worker not in clean:
                at_start, record = worker.at_start, self._records.get(worker)
                close_all([worker], patient=False)
                # A spawned successor takes seconds, so it starts now. A forked one can wait.
                if record and not record.shared and not sys.is_finalizing():
                    with contextlib.suppress(OSError):
                        clean.append(self._start(loan, at_start, 1, shared=False))
        self._make_idle(clean)

    def end_loan(self, loan: Loan, patient: bool = True) -> None:
        """End the workers that are still on this loan."""
        close_all(self._on_loan(loan), patient)

    def close(self, user: object) -> None:
        """End the workers that a loader last used, unless another loader has them now."""
        with self._lock:
            self._expected.pop(user, None)
            records = self._current().items()
            used = [worker for worker, record in records if user in record.users]
            left_on_loan = [
                worker
                for worker, record in records
                if record.loan and ((loan := record.loan()) is None or loan.user is user)
            ]
        close_all(left_on_loan, patient=False)
        self.end_idle(used, user)

    def end_idle(self, workers: Iterable[Worker] | None = None, user: object = None) -> None:
        """End the idle workers among `workers`, or with None, every idle worker."""
        loan, timer = Loan(user), None
        with self._lock:
            idle = self._idle()
            ending = idle if workers is None else [worker for worker in workers if worker in idle]
            for worker in ending:
                self._records[worker].loan = weakref.ref(loan)  # so that no other thread takes it
            if len(ending) == len(idle) and self._timer:
                timer, self._timer, self._kept = self._timer, None, None
                timer.cancel()
        self.end_loan(loan)
        if timer and timer is not threading.current_thread():
            timer.join(_SETTLE_SECONDS)  # so that `close` leaves no thread behind

    def keep(self, shared: object) -> None:
        """Keep a dataset's shared copy for a while: the next loader may be over the same arrays."""
        with self._lock:
            self._kept = None if shared is None else (shared, time.monotonic() + KEEP_SECONDS)

    def spawned_bytes(self) -> int:
        """The total private memory of the spawned workers, as measured at their first datasets."""
        with self._lock:
            return sum(x.private_bytes for x in self._current() if not x.is_forked)

    def _current(self) -> dict[Worker, _Record]:
        """Remove the workers that have ended from the table, and return a copy of the table."""
        records = self._records.copy()
        for worker in [worker for worker in records if worker.closed]:
            del records[worker]
            self._records.pop(worker, None)
        return records

    def _idle(self) -> list[Worker]:
        return [worker for worker, record in self._current().items() if record.loan is None]

    def _on_loan(self, loan: Loan) -> list[Worker]:
        return [worker for worker, x in self._current().items() if x.loan and x.loan() is loan]

    def _start(
        self, loan: Loan, at_start: Iterable[object], still_wanted: int, shared: bool
    ) -> Worker:
        """Start a worker and put it on the loan, in one step that Ctrl-C cannot interrupt.

        `still_wanted` is the number of workers yet to start. It only serves the error message,
        should file descriptors run out.
        """

        def start() -> Worker:
            worker = Worker(list(at_start), DESCRIPTORS * (still_wanted + 2), shared)
            self._records[worker] = _Record(backends.in_use(), weakref.ref(loan), shared)
            self._records[worker].users.add(loan.user)
            return worker

        return uninterrupted(start)

    def _take_idle(self, loan: Loan, needs: Needs) -> Worker | None:
        """Put the most suitable idle worker on the loan.

        That is a worker which has run this `worker_init_fn` before, or else an unused worker. A
        worker that has served without any such function comes last, as it still suits every loader.
        """

        def rank(worker: Worker) -> int:
            history = self._records[worker].history
            if history is None or not history.has_served:
                return 1
            return 0 if bool(history.inits) == bool(needs.inits) else 2

        with self._lock:
            fit = [
                worker
                for worker in self._idle()
                if _has(worker, needs.at_start)
                and self._records[worker].shared == needs.shared
                and ((history := self._records[worker].history) is None or history.allows(needs))
            ]
            best = min(fit, key=rank, default=None)
            if best is not None:
                self._records[best].loan = weakref.ref(loan)
                self._records[best].users.add(loan.user)
            return best

    def _end_useless(self, reloads: int) -> None:
        """End the workers whose loan was dropped, and the idle ones that no loader can use."""
        in_use, records = backends.in_use(), self._current().items()
        close_all([worker for worker, x in records if x.loan and x.loan() is None], patient=False)
        outdated = [
            worker
            for worker, record in records
            if record.backends != in_use or (record.history and record.history.reloads < reloads)
        ]
        if outdated:
            self.end_idle(outdated)

    def _trim(self) -> None:
        """End the workers that have been idle longest, if the pool has grown too large.

        The limit is `_MOST_KINDS` times the most workers that were in use at once, or that one
        loader is expected to need.
        """
        with self._lock:
            records = self._current()
            most = max([self._peak, *(count for _, count in list(self._expected.values()))])
            surplus = len(records) - _MOST_KINDS * most
            idle = [worker for worker, record in records.items() if record.loan is None]
            idle.sort(key=lambda worker: records[worker].idle_since)
        if surplus > 0:
            self.end_idle(idle[:surplus])

    def _make_idle(self, workers: list[Worker]) -> None:
        with self._lock:
            for worker in workers:
                if record := self._records.get(worker):
                    record.idle_since, record.loan = time.monotonic(), None
            self._set_timer()

    def _set_timer(self) -> None:
        """Have `_expire` called when the next idle worker, or the kept dataset, is due to go."""
        times = [x.idle_since + IDLE_SECONDS for x in self._current().values() if x.loan is None]
        times += [self._kept[1]] if self._kept else []
        if not times or (self._timer and self._wakes_at <= min(times)):
            return
        earlier, self._timer = self._timer, None
        if earlier:
            earlier.cancel()
        timer = threading.Timer(min(times) - time.monotonic(), self._expire)
        timer.name, timer.daemon = "safeloader-idle", True
        with contextlib.suppress(RuntimeError):  # no new threads at interpreter exit
            timer.start()
            self._wakes_at, self._timer = min(times), timer

    def _expire(self) -> None:
        loan = Loan()
        with self._lock:
            now = time.monotonic()
            if self._timer is threading.current_thread():
                self._timer = None
            if self._kept and self._kept[1] <= now:
                self._kept = None
            for record in self._current().values():
                if record.loan is None and record.idle_since + IDLE_SECONDS <= now:
                    record.loan = weakref.ref(loan)
            self._set_timer()
        self.end_loan(loan)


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
