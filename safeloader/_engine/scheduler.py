"""Decides what an iterator's workers do. It takes events and gives commands, and does no I/O.

A `Task` is one batch to be made. The iterator submits tasks while the scheduler has room, and takes
them out again once they have results. The group of workers carries out `commands`, and reports what
happens by calling the `on_...` methods. Which worker gets which task is left to a `Policy`.

The epoch is in one `Phase`:

    RUNNING ---- rewind ----> REWINDING ---- every worker has rewound ----> RUNNING
    RUNNING or REWINDING ---- a dead worker cannot be replaced ----> FAILING
    any ---- an interrupt that may have lost a message, or close ----> ENDED

While it is FAILING, the batches before the first lost batch are still handed out. Each worker is in
one `WorkerState`:

    STARTING or LOADING ---- ready ----> READY
    any ---- died ----> DEAD ---- there is work for it, and a restart is allowed ----> STARTING

No batch is lost or given twice when a worker dies, because of one rule: a task stays in the queue,
with its indices, until it is handed out, and only its first result counts. `replace` decides
whether a new process may take the dead worker's place. The policy then has the open tasks made
again.
"""

from __future__ import annotations

import enum
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from safeloader._batches.messages import ReplayLog
from safeloader._engine.resume.saved_state import Position

NOBODY = -1  # as a task's worker
STALL_SECONDS = 300.0
_TICK = 1.0
_REBALANCE_SECONDS = 0.005  # of waiting, after which tasks are moved to an idle worker
_LAST_BATCHES_SECONDS = 5.0  # for which the batches before a lost batch are still waited for
_TWICE = "That has now killed a worker twice. Fix: run it with num_workers=0 to see why."
_NO_RESTARTS = (
    "With max_restarts=0 it is not replaced. Fix: remove the cause, or pass max_restarts=3 to have "
    "a new worker take over. That worker lacks what the dataset has changed in itself, unless the "
    "dataset has a state_dict."
)


@dataclass(eq=False, slots=True)
class Task:
    """A batch to be made. Among the commands, it means: send this task to its worker."""

    number: int  # its place in the epoch
    indices: Any
    worker: int = NOBODY
    message: bytes | None = None  # the pickled indices; None if no worker is to make it
    result: Any = None  # a `Done` message or `Lost`, once there is a result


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


Command = Task | Start | Rewind | Revoke | Release | Warn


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

    @property
    def error(self) -> Exception:
        """A new error each time, since an error that has been raised keeps frames alive."""
        return RuntimeError(self.text)


class Rules(NamedTuple):
    """The loader's settings that the scheduler follows."""

    prefetch: int  # open tasks for each worker
    in_order: bool
    streaming: bool  # whether the dataset is iterable
    timeout: float
    max_restarts: int


@dataclass
class WorkerRecord:
    """What the scheduler knows about one worker."""

    state: WorkerState = WorkerState.STARTING
    death: Death | None = None


class TaskQueue:
    """The open tasks: those that have been submitted and not yet handed out.

    In order, the oldest task is handed out next. Otherwise it is the first to have finished.
    """

    def __init__(self, in_order: bool) -> None:
        self.open: dict[int, Task] = {}  # by number, oldest first
        self._in_order = in_order
        self._finished: deque[Task] = deque()

    def add(self, task: Task) -> None:
        self.open[task.number] = task
        if task.result is not None and not self._in_order:
            self._finished.append(task)

    def finish(self, number: int, result: Any) -> None:
        """Give a task its result, unless it has a result already or is no longer open."""
        task = self.open.get(number)
        if task is not None and task.result is None:
            task.result = result
            if not self._in_order:
                self._finished.append(task)

    def take(self) -> Task | None:
        """Remove and return the task that is to be handed out next, or None if it is unfinished."""
        if self._in_order:
            task = next(iter(self.open.values()), None)
        else:
            task = self._finished.popleft() if self._finished else None
        if task is None or task.result is None:
            return None
        del self.open[task.number]
        return task

    def cancel(self, worker: int) -> None:
        """Remove this worker's tasks, so that they are never handed out."""
        for task in self.tasks_of(worker):
            del self.open[task.number]
        self._finished = deque(task for task in self._finished if task.worker != worker)

    def finished(self) -> Iterator[Task]:
        """The finished tasks, in the order in which they will be handed out."""
        tasks = list(self.open.values() if self._in_order else self._finished)
        return (task for task in tasks if task.result is not None)

    def tasks_of(self, worker: int) -> list[Task]:
        return [task for task in self.open.values() if task.worker == worker]

    def unfinished(self, worker: int) -> list[Task]:
        return [task for task in self.tasks_of(worker) if task.result is None]


class Policy:
    """Decides which worker makes which task, and how a dead worker's tasks are made again.

    A policy must define the first six methods. The others are events that it may ignore. Each
    method is given the scheduler, and acts by appending to its `commands`. A policy does not keep
    the scheduler, because the cycle would keep batches alive until the garbage collector runs.
    """

    def begin(self, scheduler: Scheduler, position: Position) -> Position:
        """Start the workers that an epoch lacks, and return the position to record for it."""
        raise NotImplementedError

    def has_room(self, scheduler: Scheduler) -> bool:
        """Whether another task may be submitted."""
        raise NotImplementedError

    def assign(self, scheduler: Scheduler, task: Task) -> None:
        """Find a worker for a new task. A task that has a result already must not be sent."""
        raise NotImplementedError

    def hand_out(self, scheduler: Scheduler, task: Task) -> Position:
        """Note that a task has left the queue, and return where the epoch stands after it."""
        raise NotImplementedError

    def on_death(self, scheduler: Scheduler, worker: int) -> None:
        """See to a dead worker's tasks. `scheduler.replace` asks for a new process."""
        raise NotImplementedError

    def restart(self, scheduler: Scheduler, worker: int, death: Death) -> None:
        """Put a new process where a dead worker stood."""
        raise NotImplementedError

    def overloaded(self, scheduler: Scheduler) -> int | None:
        """A worker whose queued tasks should be taken back, if the trainer has to wait."""
        return None

    def on_resized(self, scheduler: Scheduler) -> None:
        """`scheduler.count` has been changed."""

    def on_state_changed(self, scheduler: Scheduler) -> None:
        """A worker has got its process, or has become ready."""

    def on_result(self, scheduler: Scheduler, worker: int, number: int) -> None:
        """A worker has answered a task."""

    def on_rewound(self, scheduler: Scheduler, worker: int, snapshot: bytes | None) -> None:
        """A persistent worker has begun its next epoch, from this state."""

    def on_revoked(self, scheduler: Scheduler, worker: int, count: int) -> None:
        """The last `count` tasks that were sent to this worker will not be made by it."""

    def on_returned(self, scheduler: Scheduler, worker: int, number: int) -> None:
        """This worker has given back a task that it was just coming to when it was revoked."""


class Scheduler:
    """The state of one iterator's workers and tasks.

    Call `begin` for each epoch. After each call or event, carry out `commands` in order.
    """

    def __init__(self, policy: Policy, rules: Rules, count: int) -> None:
        self.policy, self.rules = policy, rules
        self.count = count  # the number of workers that there should be
        self.phase = Phase.RUNNING
        self.workers: dict[int, WorkerRecord] = {}  # by the worker's id
        self.queue = TaskQueue(rules.in_order)
        self.commands: deque[Command] = deque()
        self.position = Position()  # counting the tasks that have been taken
        self.rewinding: set[int] = set()  # the workers that have yet to answer `Rewind`
        self.restarts = 0
        self.lost: Lost | None = None
        self.stall_seconds = STALL_SECONDS
        self._causes: set[object] = set()  # of this epoch's deaths
        self._heard = self._timeout_from = 0.0
        self._has_warned = False

    # What the iterator calls.

    def begin(self, position: Position) -> None:
        """Begin an epoch at this position, and start the workers that it lacks."""
        self.queue = TaskQueue(self.rules.in_order)
        self.position = self.policy.begin(self, position)

    def has_room(self) -> bool:
        """Whether another task may be submitted."""
        return self.policy.has_room(self)

    def submit(self, task: Task) -> None:
        """Add a task to the queue, and have the policy find it a worker.

        A task whose result is already an error is sent to no worker. It only holds the error's
        place in the epoch.
        """
        self.queue.add(task)
        self.policy.assign(self, task)

    def take(self) -> Task | None:
        """Remove and return the task to hand out next, or None if its result has not come."""
        if task := self.queue.take():
            self.position = self.policy.hand_out(self, task)
        return task

    def resize(self, count: int) -> None:
        """Change the number of workers in the middle of an epoch, if the policy allows that."""
        self.count = count
        self.policy.on_resized(self)

    @property
    def is_settled(self) -> bool:
        """Whether there are exactly `count` workers, and none of them is starting or dead."""
        working = WorkerState.READY, WorkerState.LOADING
        return len(self.workers) == self.count and all(
            record.state in working for record in self.workers.values()
        )

    def rewind(self, rules: Rules) -> None:
        """Have persistent workers start over. Call `begin` once the phase is RUNNING again."""
        self.rules, self.restarts, self._causes = rules, 0, set()
        self.rewinding = set(self.workers)
        self.phase = Phase.REWINDING if self.workers else Phase.RUNNING
        for worker, record in list(self.workers.items()):
            if record.state is WorkerState.DEAD:
                self.replace(worker)
            else:
                self.commands.append(Rewind(worker))

    def end(self) -> None:
        """End the epoch for good, and drop its tasks."""
        self.phase = Phase.ENDED
        self.commands.clear()
        self.queue.open.clear()

    # What the group of workers reports.

    def on_started(self, worker: int, warm: bool) -> None:
        """A `Start` has been carried out. A `warm` process has imported its libraries already."""
        if worker in self.workers:  # or else it is about to be released
            self.workers[worker].state = WorkerState.LOADING if warm else WorkerState.STARTING
            self.policy.on_state_changed(self)

    def on_ready(self, worker: int) -> None:
        self.workers[worker] = WorkerRecord(WorkerState.READY)
        self.policy.on_state_changed(self)

    def on_result(self, worker: int, number: int, result: Any) -> None:
        self.queue.finish(number, result)
        self.policy.on_result(self, worker, number)

    def on_rewound(self, worker: int, snapshot: bytes | None) -> None:
        self.policy.on_rewound(self, worker, snapshot)
        self.rewinding.discard(worker)
        if self.phase is Phase.REWINDING and not self.rewinding:
            self.phase = Phase.RUNNING

    def on_revoked(self, worker: int, count: int) -> None:
        self.policy.on_revoked(self, worker, count)

    def on_returned(self, worker: int, number: int) -> None:
        self.policy.on_returned(self, worker, number)

    def on_death(self, worker: int, death: Death) -> None:
        record = self.workers[worker]
        record.state, record.death = WorkerState.DEAD, death
        self.policy.on_death(self, worker)

    # Waiting.

    def on_activity(self, now: float) -> None:
        """Restart the clocks for `timeout` and for stalls, as a wait begins or a worker answers."""
        self._heard = self._timeout_from = now
        self._has_warned = False

    def patience(self) -> float:
        """Return the seconds to wait for a message before calling `on_silence`."""
        if self.policy.overloaded(self) is not None:
            return _REBALANCE_SECONDS
        return min(_TICK, self.rules.timeout / 4 or _TICK)

    def on_silence(self, now: float, starting: bool) -> Silence:
        """Decide what to do, since nothing has come for `patience()` seconds.

        `starting` says that an awaited worker has yet to reach its first batch. That time does not
        count towards `timeout`, which users have chosen for workers that are forked at once.
        """
        if (worker := self.policy.overloaded(self)) is not None:
            # A worker that is slow to load is treated as still starting, so it gets no more tasks.
            if self.workers[worker].state is WorkerState.LOADING:
                self.workers[worker].state = WorkerState.STARTING
            self.commands.append(Revoke(worker))
        silent, timeout = now - self._heard, self.rules.timeout
        if self.lost and silent > _LAST_BATCHES_SECONDS:
            return Silence.GIVE_UP
        if starting and silent < self.stall_seconds:
            self._timeout_from = now
        if timeout and now - self._timeout_from > timeout:
            return Silence.TIMED_OUT
        if silent > self.stall_seconds and not (self._has_warned or timeout):
            self._has_warned = True
            return Silence.STALLED
        return Silence.GO_ON

    def awaited(self) -> dict[int, list[Task]]:
        """The living workers that owe an answer, each with its unfinished tasks."""
        return {
            worker: tasks
            for worker, record in self.workers.items()
            if record.state is not WorkerState.DEAD
            and ((tasks := self.queue.unfinished(worker)) or worker in self.rewinding)
        }

    # What a policy calls.

    def start(self, worker: int, log: ReplayLog | None = None, batch: int | None = None) -> None:
        """Ask for a process for this worker. `Start` explains the arguments."""
        self.workers[worker] = WorkerRecord()
        self.commands.append(Start(worker, log, batch))

    def replace(self, worker: int) -> None:
        """Restart a dead worker. If that is not allowed, its tasks are lost and the epoch fails."""
        death = self.workers[worker].death
        assert death is not None
        if refusal := self._refusal(death):
            self.phase = Phase.FAILING
            self.lost = self.lost or Lost(f"{death.text}\n{refusal}")
            for task in self.queue.unfinished(worker):
                self.queue.finish(task.number, self.lost)
            return
        self._causes.add(death.cause)
        self.restarts += 1
        self.policy.restart(self, worker, death)
        if worker in self.rewinding:
            self.commands.append(Rewind(worker))
        count = f"restart {self.restarts} of max_restarts={self.rules.max_restarts}"
        warning = f"A new worker takes its place and makes its batches again ({count})."
        self.commands.append(Warn(f"{death.text}\n{warning}"))

    def _refusal(self, death: Death) -> str | None:
        """Why this worker may not be replaced, or None if it may."""
        if self.lost:
            return "Another worker has failed for good."
        if death.obstacle:
            return death.obstacle
        if death.cause is not None and death.cause in self._causes:
            return _TWICE
        if not self.rules.max_restarts:
            return _NO_RESTARTS
        if self.restarts >= self.rules.max_restarts:
            return (
                f"It is not replaced: max_restarts={self.rules.max_restarts} allows no more in "
                "this epoch. Fix: remove the cause, or raise max_restarts."
            )
        return None
