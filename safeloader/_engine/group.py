"""Connects a scheduler to real workers: it carries out the commands, and reports the events.

The group borrows its workers from the pool, and gives them back when it is closed. It learns of a
death when a worker's socket ends.

Its methods run with signals held, and let them through while they wait. `pool/reports.py` says what
a dead or stuck worker was doing.
"""

from __future__ import annotations

import dataclasses
import functools
import logging
import os
import pickle
import selectors
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

from safeloader._batches import messages
from safeloader._batches.batches import NO_BATCH, show
from safeloader._batches.failures import LocalFailure
from safeloader._batches.replay import SlowReplayNotice
from safeloader._engine import limits
from safeloader._engine.delivery import Shipment
from safeloader._engine.epoch import CLOSED, outside_inference_mode
from safeloader._engine.loader_state import LoaderState
from safeloader._engine.pool import Died, Worker, close_all, death_of, shared_pool, stacks_of
from safeloader._engine.scheduling import Balancing, Rotation, Silence, commands
from safeloader._engine.stats import Figures
from safeloader._engine.tasks import Position, Task
from safeloader._errors import warn
from safeloader._interrupts import interruptible, without_interrupts
from safeloader._machine.resources import private_bytes
from safeloader._process import status
from safeloader._snapshot.handles.spawning import is_spawn_only
from safeloader._transport.channel import Waiter

_T = TypeVar("_T")
_State = commands.WorkerState
_log = logging.getLogger("safeloader")

_MEASURING_SECONDS = 60.0  # the longest wait for the first worker, to see how much memory it takes
_LATE_SECONDS = 0.01  # with no message for this long, an awaited batch is late
_SHARED_LOCK = (
    "It is not replaced, whatever max_restarts says, since it shared a lock or a queue with other "
    "processes. It may have left the lock held, or taken samples from the queue."
)
_EXITING = (
    "This iterator's workers have ended, because the program is exiting. "
    "Fix: call iter(loader) to start a new epoch."
)


class WorkerGroup:
    """The workers of one epoch, or with `persistent_workers`, of one epoch after another.

    The group is closed when `owner` is freed, at the latest. Call `begin` for each epoch. `notices`
    holds the warnings and log records that `announce` has yet to issue.
    """

    config: messages.WorkerConfig
    figures: Figures

    def __init__(
        self, owner: object, state: LoaderState, scheduler: Rotation | Balancing, shipment: Shipment
    ) -> None:
        self.scheduler = scheduler
        self.notices: deque[Any] = deque()
        self.closed = False
        # True while the group waits or warns. An exception at such a time leaves no message half
        # handled, so whoever catches it may reset this flag and go on.
        self.is_waiting = False
        self._shipment: Shipment | None = shipment
        self._state = state
        self._workers: dict[int, Worker] = {}
        self._replay_notice: SlowReplayNotice | None = None
        self._has_room = False  # whether the memory for its workers has been checked
        self._waiter = Waiter()
        self._pid = os.getpid()
        self._finalizer = weakref.finalize(owner, self.close)
        self._finalizer.atexit = False

    @property
    def shipment(self) -> Shipment:
        """The dataset that the workers are given. The group lets go of it when it is closed."""
        if self._shipment is None:
            raise RuntimeError(CLOSED)
        return self._shipment

    @property
    def shares_lock(self) -> bool:
        """Whether workers are given a lock, queue or value of `multiprocessing`."""
        return any(is_spawn_only(type(obj)) for obj in self.shipment.needs.at_start)

    @property
    def is_inherited(self) -> bool:
        """Whether this process is a forked child of the process that made the group."""
        return self._pid != os.getpid()

    @without_interrupts
    def begin(self, config: messages.WorkerConfig, position: Position, figures: Figures) -> None:
        """Begin an epoch: rewind the workers that the group has, and start those that it lacks."""
        scheduler, is_rewinding = self.scheduler, bool(self._workers)
        self.config, self.figures = config, figures
        figures.workers.count, figures.sending = scheduler.count, self.shipment.figures
        scheduler.rewind()
        self.run_commands()
        self.wait_until(lambda: scheduler.phase is not commands.Phase.REWINDING)
        if scheduler.lost:
            raise RuntimeError(scheduler.lost.text)
        logs = tuple(log.converted(self.shipment.sender.dumps) for log in position.logs)
        scheduler.begin(position._replace(logs=logs))
        self.run_commands()
        if is_rewinding:
            figures.sending = dataclasses.replace(figures.sending, seconds=0.0)
            figures.workers.private_bytes = max(x.private_bytes for x in self._workers.values())
            figures.timeline.note_ready(time.time())

    def wait_until(
        self, condition: Callable[[], _T | None], when_late: Callable[[], None] | None = None
    ) -> _T:
        """Listen to the workers until `condition` returns something true, and return that.

        `when_late` is called each time that the workers fall silent for a moment.
        """
        scheduler, active = self.scheduler, True
        while True:
            if self.notices:
                self._wait(self.announce)
            if outcome := condition():
                return outcome
            seconds = scheduler.seconds_to_wait()
            if active:
                scheduler.on_activity(time.monotonic())
                seconds = min(seconds, _LATE_SECONDS) if when_late else seconds
            if not (active := self.listen(seconds)):
                self._note_silence()
                if when_late:
                    when_late()

    def largest_batch(self) -> int:
        """The bytes of the largest batch that has come from any of the present workers."""
        return max((worker.inbox.largest_of_epoch for worker in self._workers.values()), default=0)

    def _wait(self, work: Callable[..., _T], *arguments: Any) -> _T:
        """Call `work`, which waits or warns, with signals let through."""
        self.is_waiting = True
        result = interruptible(work, *arguments)
        self.is_waiting = False  # not after an error, which the epoch then knows to be harmless
        if self.closed:  # by a signal handler or another thread
            raise RuntimeError(CLOSED)
        return result

    def raise_if_exiting(self) -> None:
        """Raise if the workers were ended because the program is exiting."""
        if not self.closed and any(worker.ended_at_exit for worker in self._workers.values()):
            # A thread that prefetches ends without a traceback.
            raise SystemExit if threading.current_thread().daemon else RuntimeError(_EXITING)

    def submit(self, task: Task) -> None:
        """Give the scheduler a task. If its indices cannot be pickled, the error is its result."""
        dumps = self.shipment.sender.dumps
        try:
            task.message = None if task.result else dumps(task.indices)
        except Exception as error:
            refusal = pickle.PicklingError(
                f"The sampler gave {show(task.indices)}, which cannot be sent to a worker: {error}."
                " Fix: make it yield plain values, such as integers, strings or tuples of them."
            )
            refusal.__cause__ = error
            task.result = messages.Done(task.number, NO_BATCH, LocalFailure(refusal))
        self.scheduler.submit(task)

    def run_commands(self) -> None:
        """Carry out the scheduler's commands."""
        scheduler, workers = self.scheduler, self._workers
        while scheduler.commands:
            match command := scheduler.commands.popleft():
                case Task() if command.message is not None:
                    workers[command.worker].send_task(command.number, command.message)
                case commands.Start():
                    self._start(command)
                case commands.Rewind(at):
                    workers[at].begin_epoch(messages.Rewind(self.config._replace(worker_id=at)))
                case commands.Revoke(at) if isinstance(scheduler, Balancing):
                    scheduler.on_revoked(at, workers[at].revoke())
                case commands.Release(at):
                    self.figures.workers.shared_bytes.pop(at, None)
                    self._give_back([self._forget(at)])
                case commands.Warn(text):
                    self.figures.workers.restarts = scheduler.restarts
                    self.figures.timeline.end_startup()
                    self.notices.append(text)

    def _start(self, command: commands.Start) -> None:
        """Borrow a process for a worker, and send it the dataset."""
        at, pool, shipment = command.worker, shared_pool(), self.shipment
        if at in self._workers:
            close_all([self._forget(at)], "it has died, and is being replaced")
        to_come = sum(type(other) is commands.Start for other in self.scheduler.commands)
        check_room = functools.partial(self._check_room, to_come + 1)
        worker = self._workers[at] = pool.acquire(self._state, shipment.needs, to_come, check_room)
        _log.debug("Worker %d is number %d of its epoch.", worker.pid, at)
        self._waiter.selector.register(worker.channel.socket, selectors.EVENT_READ, (at, worker))
        worker.inbox.largest_of_epoch = 0
        state = _State.LOADING if worker.has_served else _State.STARTING
        config = self.config._replace(worker_id=at, unthreaded=command.fatal_batch)
        worker.begin_epoch(messages.Load(shipment.sender.delivery, config, command.log))
        self.scheduler.on_state(at, state)
        if not to_come:
            pool.trim()

    def _check_room(self, missing: int) -> None:
        """Raise OSError if `missing` more workers plainly cannot fit into memory.

        The check is made once, after the group's first worker has started. If the answer is in
        doubt, it waits until that worker has loaded the dataset, and measures the worker's memory.
        """
        state = self._state
        if self._has_room or not self._workers:
            return
        self._has_room = True
        if state.worker_bytes is None:
            if limits.surely_fit(missing):
                return
            first = next(iter(self._workers.values()))
            first.await_message(_MEASURING_SECONDS)
            state.worker_bytes = private_bytes(first.pid) or limits.LEAST_WORKER_BYTES
        wanted, shared = len(self._workers) + missing, state.options.shares_imports()
        limits.require_room(missing, wanted, state.worker_bytes, shared)

    def _forget(self, at: int) -> Worker:
        worker = self._workers.pop(at)
        if worker.channel.socket in self._waiter.selector.get_map():
            self._waiter.selector.unregister(worker.channel.socket)
        return worker

    def listen(self, timeout: float) -> bool:
        """Wait up to `timeout` seconds for messages, and pass them to the scheduler.

        Returns whether any message showed progress. A batch does, for example, and a log record
        does not.
        """
        waiter, advanced, scheduler = self._waiter, False, self.scheduler
        ready = self._wait(waiter.wait, timeout) if timeout else waiter.selector.select(0)
        for key, _ in ready:
            at, worker = key.data
            if worker not in self._workers.values():  # an earlier message has let it go
                continue
            for message in outside_inference_mode(worker.receive):
                if type(message) is messages.Done:
                    self.figures.workers.note_batch(at, message)
                    scheduler.on_result(at, message.number, message)
                    advanced = True
                else:
                    advanced |= self._hear(at, message)
            if scheduler.commands:
                self.run_commands()
        if timeout and not ready:  # a death need not close the socket, if the worker had forked
            for worker in self._workers.values():
                worker.notice_death()
        return advanced

    def _hear(self, at: int, message: Any) -> bool:
        """Handle any message but a batch, and return whether it was progress."""
        scheduler = self.scheduler
        self.run_commands()  # what an earlier message has led to
        if at not in scheduler.workers:
            return False
        match message:
            case messages.Ready():
                self._note_ready(self._workers[at], message.time)
                self._replay_notice = None
                if message.refusal:
                    text = f"DataLoader worker {at} cannot carry on."
                    scheduler.on_death(at, commands.Death(text, obstacle=message.refusal))
                else:
                    scheduler.on_state(at, _State.READY)
            case messages.CatchingUp(done, total):
                self._replay_notice = self._replay_notice or SlowReplayNotice()
                self.notices += filter(None, [self._replay_notice.text(done, total)])
            case messages.Rewound(snapshot):
                scheduler.on_rewound(at, snapshot)
            case messages.Returned(number) if isinstance(scheduler, Balancing):
                scheduler.on_returned(at, number)
            case Died():
                worker, tasks = self._workers[at], scheduler.queue.unfinished(at)
                self._waiter.selector.unregister(worker.channel.socket)
                death = death_of(worker, at, self.config.batching, tasks)
                if self.shares_lock or worker.words[status.HAS_MANAGERS_LOCK]:
                    death = death._replace(obstacle=_SHARED_LOCK)
                _log.debug("%s", death.text)
                scheduler.on_death(at, death)
            case messages.Question(key, fingerprint):
                is_equal = self.shipment.sender.withheld.matches(key, fingerprint)
                self._workers[at].words[status.ANSWER] = 1 if is_equal else -1
            case _:
                self.notices.append(message)
                return False
        return True

    def _note_ready(self, worker: Worker, clock_time: float) -> None:
        """Count a worker's start-up time. For its first dataset, also measure its memory."""
        figures = self.figures.workers
        self.figures.timeline.note_ready(clock_time)
        if not worker.private_bytes:
            worker.private_bytes = private_bytes(worker.pid) or limits.WORKER_BYTES
            figures.has_new_workers = True
        figures.private_bytes = max(figures.private_bytes, worker.private_bytes)

    def announce(self) -> None:
        """Issue the warnings and log records that are waiting in `notices`."""
        while self.notices:
            if isinstance(notice := self.notices.popleft(), str):
                warn(notice)
            else:
                self._state.announcer.announce(notice)

    def _note_silence(self) -> None:
        """Tell the scheduler that a wait has brought nothing, and raise or warn as it decides."""
        scheduler = self.scheduler
        starting = any(self._is_starting(at) for at in scheduler.awaited())
        verdict = scheduler.on_silence(time.monotonic(), starting)
        self.run_commands()
        if verdict is Silence.GIVE_UP and scheduler.lost:
            raise RuntimeError(scheduler.lost.text)
        if verdict is not Silence.GO_ON:
            self._wait(self._report_stall, verdict)

    def _report_stall(self, verdict: Silence) -> None:
        """Raise or warn, with what each awaited worker is doing and its stack."""
        stuck = [(at, self._workers[at], tasks) for at, tasks in self.scheduler.awaited().items()]
        stacks = stacks_of(stuck, self.config.batching)
        if verdict is Silence.TIMED_OUT:
            raise RuntimeError(
                f"DataLoader timed out after {self.scheduler.limits.timeout} seconds.\n{stacks}"
                "\nFix: find what holds that line up, or raise timeout."
            )
        warn(
            f"The DataLoader has had no batch for {commands.STALL_SECONDS:.0f} seconds.\n"
            f"{stacks}\nIt goes on waiting. Pass timeout= to make this an error."
        )

    def _is_starting(self, at: int) -> bool:
        """Whether this worker is still importing, loading or replaying."""
        worker = self._workers[at]
        if worker.stage >= status.FETCHING:
            return worker.words[status.BATCH] == messages.REPLAY
        is_ready = self.scheduler.workers[at] is _State.READY
        return (
            not is_ready and worker.stage < status.INITIALISING and worker.stage != status.DROPPING
        )

    @without_interrupts
    def close(self, keep_warm: bool = True) -> None:
        """Give the workers back to the pool, or unless `keep_warm`, end them."""
        if self.closed:
            return
        self.closed = True
        self._finalizer.detach()
        self.scheduler.end()
        if self.is_inherited:
            return
        workers = self._workers
        # If another thread is waiting on these workers' sockets, it might read messages that are
        # meant for their next user. So they are not reused.
        if keep_warm and not self.is_waiting:
            dead = [at for at in workers if self.scheduler.workers.get(at) is _State.DEAD]
            close_all([workers[at] for at in dead], "it has died", patient=False)
            self._give_back([*workers.values()])
        else:
            close_all(workers.values(), "its epoch was closed, or has failed")
        self._shipment = None

    def _give_back(self, workers: list[Worker]) -> None:
        """Return workers to the pool, or end them if the loader has `reuse_workers=False`."""
        if self.shipment.needs.fresh:
            close_all(workers, "its loader has reuse_workers=False")
        else:
            shared_pool().release(self._state, workers, self.shipment.sender.shared)
