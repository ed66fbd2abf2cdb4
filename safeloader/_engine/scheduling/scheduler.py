"""Decides what an epoch's workers do. It takes events and gives commands, and does no I/O.

A `Task` is one batch to be made. The epoch submits tasks while the scheduler has room, and takes
them out again once they have results. The group of workers carries out `commands`, and reports what
happens by calling the `on_...` methods. Which worker gets which task is left to a subclass.

The epoch is in one `Phase`:

    RUNNING ---- rewind ----> REWINDING ---- every worker has rewound ----> RUNNING
    RUNNING or REWINDING ---- a dead worker cannot be replaced ----> FAILING
    any ---- an error that may have lost a message, or close ----> ENDED

While it is FAILING, the batches before the first lost batch are still handed out. Each worker is in
one `WorkerState`:

    STARTING or LOADING ---- ready ----> READY
    any ---- died ----> DEAD ---- there is work for it, and a restart is allowed ----> STARTING

No batch is lost or given twice when a worker dies, because of one rule: a task stays in the queue,
with its indices, until it is handed out, and only its first result counts. `_replace` decides
whether a new process may take the dead worker's place. The subclass then has the open tasks made
again.
"""

from __future__ import annotations

import abc
import enum
from collections import deque
from typing import Any, NamedTuple

from safeloader._batches.messages import ReplayLog
from safeloader._engine.tasks import Position, Task, TaskQueue

DEFAULT_PREFETCH = 2  # torch's `prefetch_factor`
STALL_SECONDS = 300.0
_TICK = 1.0
_LAST_BATCHES_SECONDS = 5.0  # for which the batches before a lost batch are still waited for
_TWICE = "That has now killed a worker twice. Fix: run it with num_workers=0 to see why."
_NO_MORE_RESTARTS = (
    "It is not replaced: max_restarts={most} allows no more in this epoch. Fix: remove the cause, "
    "or pass max_restarts={more} to have a new worker take over. That worker lacks what the "
    "dataset has changed in itself, unless the dataset has a state_dict."
)


class Start(NamedTuple):
    """Get a process for this worker, ending the process that it had, and send it the dataset."""

    worker: int
    log: ReplayLog | None = None  # to carry on from
    fatal_batch: int | None = None  # the batch on which the last process died


class Rewind(NamedTuple):
    """Have a persistent worker begin its next epoch."""

    worker: int


class Revoke(NamedTuple):
    """Take back the tasks that this worker has not begun, and report them to `on_revoked`."""

    worker: int


class Release(NamedTuple):
    """Give this worker back to the pool."""

    worker: int


class Warn(NamedTuple):
    """Tell the user of a restart."""

    text: str


Command = Task | Start | Rewind | Revoke | Release | Warn  # a task is to be sent to its worker


class Phase(enum.Enum):
    RUNNING = enum.auto()
    REWINDING = enum.auto()
    FAILING = enum.auto()
    ENDED = enum.auto()


class WorkerState(enum.Enum):
    STARTING = enum.auto()  # a new process is importing, which takes seconds
    LOADING = enum.auto()  # a warm process is unpickling the dataset
    READY = enum.auto()
    DEAD = enum.auto()


class Silence(enum.Enum):
    """What to do after a wait in which no worker has answered."""

    GO_ON = enum.auto()
    STALLED = enum.auto()  # warn, and go on
    TIMED_OUT = enum.auto()  # raise, because of the loader's `timeout`
    GIVE_UP = enum.auto()  # raise the error of the worker that was lost


class Death(NamedTuple):
    """How a worker has died."""

    text: str
    cause: object = None  # equal for two deaths that plainly have one cause, such as one sample
    batch: int | None = None  # the batch that it was making
    obstacle: str | None = None  # why no other process could take its place


class Lost(NamedTuple):
    """The result of a task whose worker has died and cannot be replaced."""

    text: str


class Limits(NamedTuple):
    """The loader's settings that the scheduler follows."""

    prefetch: int  # open tasks for each worker
    in_order: bool
    streaming: bool  # whether the dataset is iterable
    timeout: float
    max_restarts: int


class Scheduler(abc.ABC):
    """The state of one group's workers and tasks.

    Call `begin` for each epoch. After each call or event, carry out `commands` in order.

    A subclass decides which worker makes which task, and how a dead worker's tasks are made again.
    It defines the five abstract methods, and extends the `on_...` methods of the events it needs.
    """

    def __init__(self, limits: Limits, count: int) -> None:
        self.limits = limits
        self.count = count  # the number of workers that there should be
        self.phase = Phase.RUNNING
        self.workers: dict[int, WorkerState] = {}  # by the worker's id
        self.queue = TaskQueue(limits.in_order)
        self.commands: deque[Command] = deque()
        self.position = Position()  # counting the tasks that have been taken
        self.rewinding: set[int] = set()  # the workers that have yet to answer `Rewind`
        self.restarts = 0
        self.lost: Lost | None = None
        self._deaths: dict[int, Death] = {}  # each worker's last
        self._causes: set[object] = set()  # of this epoch's deaths
        self._heard = self._timeout_from = 0.0
        self._has_warned = False

    # What the epoch calls.

    @abc.abstractmethod
    def begin(self, position: Position) -> None:
        """Begin an epoch at this position, and start the workers that it lacks."""

    @abc.abstractmethod
    def has_room(self) -> bool:
        """Whether another task may be submitted."""

    @abc.abstractmethod
    def submit(self, task: Task) -> None:
        """Add a task to the queue, and find it a worker.

        A task whose result is already an error is sent to no worker. It only holds the error's
        place in the epoch.
        """

    @abc.abstractmethod
    def take(self) -> Task | None:
        """Remove and return the task to hand out next, and move `position` past it.

        Returns None if its result has not come.
        """

    @abc.abstractmethod
    def _restart(self, worker: int, death: Death) -> None:
        """Put a new process where a dead worker stood."""

    def rewind(self) -> None:
        """Have persistent workers start over. Call `begin` once the phase is RUNNING again."""
        self.restarts, self._causes = 0, set()
        self.rewinding = set(self.workers)
        self.phase = Phase.REWINDING if self.workers else Phase.RUNNING
        for worker, state in list(self.workers.items()):
            if state is WorkerState.DEAD:
                self._replace(worker)
            else:
                self.commands.append(Rewind(worker))

    def end(self) -> None:
        """End the epoch for good, and drop its tasks."""
        self.phase = Phase.ENDED
        self.commands.clear()
        self.queue.open.clear()

    # What the group of workers reports.

    def on_state(self, worker: int, state: WorkerState) -> None:
        """A worker has got its process, or has loaded the dataset."""
        if worker in self.workers:  # or else it is about to be released
            self.workers[worker] = state

    def on_result(self, worker: int, number: int, result: Any) -> None:
        """A worker has answered a task."""
        self.queue.finish(number, result)

    def on_rewound(self, worker: int, snapshot: bytes | None) -> None:
        """A persistent worker has begun its next epoch, from this state."""
        self.rewinding.discard(worker)
        if self.phase is Phase.REWINDING and not self.rewinding:
            self.phase = Phase.RUNNING

    def on_death(self, worker: int, death: Death) -> None:
        """A worker has died. A subclass sees to its tasks, and calls `_replace`."""
        self.workers[worker], self._deaths[worker] = WorkerState.DEAD, death

    # Waiting.

    def on_activity(self, now: float) -> None:
        """Restart the clocks for `timeout` and for stalls, as a wait begins or a worker answers."""
        self._heard = self._timeout_from = now
        self._has_warned = False

    def seconds_to_wait(self) -> float:
        """Return the seconds to wait for a message before calling `on_silence`."""
        return min(_TICK, self.limits.timeout / 4 or _TICK)

    def on_silence(self, now: float, starting: bool) -> Silence:
        """Decide what to do, since nothing has come for `seconds_to_wait()` seconds.

        `starting` says that an awaited worker has yet to reach its first batch. That time does not
        count towards `timeout`, which users have chosen for workers that are forked at once.
        """
        silent, timeout = now - self._heard, self.limits.timeout
        if self.lost and silent > _LAST_BATCHES_SECONDS:
            return Silence.GIVE_UP
        if starting and silent < STALL_SECONDS:
            self._timeout_from = now
        if timeout and now - self._timeout_from > timeout:
            return Silence.TIMED_OUT
        if silent > STALL_SECONDS and not (self._has_warned or timeout):
            self._has_warned = True
            return Silence.STALLED
        return Silence.GO_ON

    def awaited(self) -> dict[int, list[Task]]:
        """The living workers that owe an answer, each with its unfinished tasks."""
        return {
            worker: tasks
            for worker, state in self.workers.items()
            if state is not WorkerState.DEAD
            and ((tasks := self.queue.unfinished(worker)) or worker in self.rewinding)
        }

    def has_idle_worker(self) -> bool:
        """Whether all workers have loaded the dataset, and one of them has nothing to do."""
        are_ready = all(state is WorkerState.READY for state in self.workers.values())
        return are_ready and len(self.awaited()) < len(self.workers)

    # What a subclass calls.

    def _start(self, worker: int, log: ReplayLog | None = None, batch: int | None = None) -> None:
        """Ask for a process for this worker. `Start` explains the arguments."""
        self.workers[worker] = WorkerState.STARTING
        self.commands.append(Start(worker, log, batch))

    def _replace(self, worker: int) -> None:
        """Restart a dead worker. If that is not allowed, its tasks are lost and the epoch fails."""
        death = self._deaths[worker]
        if self.lost or (refusal := self._refusal(death)):
            self.phase = Phase.FAILING
            self.lost = self.lost or Lost(f"{death.text}\n{refusal}")
            for task in self.queue.unfinished(worker):
                self.queue.finish(task.number, self.lost)
            return
        self._causes.add(death.cause)
        self.restarts += 1
        self._restart(worker, death)
        if worker in self.rewinding:
            self.commands.append(Rewind(worker))
        count = f"restart {self.restarts} of max_restarts={self.limits.max_restarts}"
        warning = f"A new worker takes its place and makes its batches again ({count})."
        self.commands.append(Warn(f"{death.text}\n{warning}"))

    def _refusal(self, death: Death) -> str | None:
        """Why this worker may not be replaced, or None if it may."""
        if death.obstacle:
            return death.obstacle
        if death.cause is not None and death.cause in self._causes:
            return _TWICE
        most = self.limits.max_restarts
        return _NO_MORE_RESTARTS.format(most=most, more=most + 3) if self.restarts >= most else None
