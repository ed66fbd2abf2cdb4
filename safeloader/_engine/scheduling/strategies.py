"""The two ways of sharing out an epoch's tasks among workers.

`Rotation` is torch's way. Each worker is seeded once, so a batch's random draws depend on which
worker makes it, and on all that this worker has made before. Tasks therefore go round in a fixed
order, and a dead worker's successor must first be brought to the very same state.

`Balancing` is for `seeding="batch"`, where each batch has a seed of its own. Any worker can then
make any batch. Tasks go to whichever worker is free, and a dead worker's tasks are simply given out
again.

`start.py` chooses between them. A third way that keeps torch's seeding must keep `Rotation`'s order
and replay logs too.
"""

from __future__ import annotations

import itertools
from collections import deque
from typing import Any

from safeloader._batches.messages import Done, ReplayLog
from safeloader._engine.scheduling import scheduler as base
from safeloader._engine.scheduling.scheduler import Death, Limits, Phase, Silence, WorkerState
from safeloader._engine.tasks import NOBODY, Position, Task, TaskQueue

_TAKING_TASKS = (WorkerState.READY, WorkerState.LOADING)
_REBALANCE_SECONDS = 0.005  # of waiting, after which tasks are moved to an idle worker


class Rotation(base.Scheduler):
    """Gives tasks to the workers in turn, by torch's rules.

    At most `prefetch` tasks for each worker are open in all. With `in_order=False`, the turn passes
    over a worker that already holds its share. A worker whose stream has ended is retired.

    Each worker has a `ReplayLog`: a snapshot of its state, and the batches that have been handed
    out since. A new process loads the snapshot, makes those batches again without sending them, and
    then stands where the dead worker stood. The logs are part of the epoch's `Position`, so
    resuming from a saved state works in the same way.
    """

    def __init__(self, limits: Limits, count: int) -> None:
        super().__init__(limits, count)
        # The number of open tasks of each worker that is not retired.
        self._held: dict[int, int] = {}
        self._turn = 0

    def begin(self, position: Position) -> None:
        self.queue = TaskQueue(self.limits.in_order)
        # The logs come from a saved state, or from rewinding persistent workers, or are new.
        logs = position.logs or self.position.logs or (ReplayLog(),) * self.count
        self._held = {worker: 0 for worker, log in enumerate(logs) if not log.ended}
        self._turn = position.next_worker
        for worker, log in enumerate(logs):
            if worker not in self.workers:
                self._start(worker, log)
        self.position = position._replace(logs=logs)

    def has_room(self) -> bool:
        is_full = len(self.queue.open) >= self.count * self.limits.prefetch
        return not is_full and self._next_worker() != NOBODY

    def _next_worker(self) -> int:
        """The worker whose turn it is, or NOBODY if each is retired or holds its share."""
        count, limits = self.count, self.limits
        for step in range(self._turn, self._turn + count):
            held = self._held.get(step % count)
            if held is not None and (
                limits.in_order or held < count * limits.prefetch // len(self._held)
            ):
                return step % count
        return NOBODY

    def submit(self, task: Task) -> None:
        self.queue.add(task)
        worker = task.worker = self._next_worker()
        self._held[worker] += 1
        self._turn = worker + 1
        if task.result is not None:
            return
        if self.workers[worker] is WorkerState.DEAD:
            self._replace(worker)  # which sends this task too
        else:
            self.commands.append(task)

    def take(self) -> Task | None:
        if not (task := self.queue.take()):
            return None
        position, worker, done = self.position, task.worker, task.result
        logs, streaming = position.logs, self.limits.streaming
        self._held[worker] -= 1
        if type(done) is Done and task.message is not None:
            log = logs[worker].after(done, None if streaming else task.message)
            logs = _replaced(logs, worker, log)
            if done.exhausted:
                del self._held[worker]
                self.queue.cancel(worker)
        # A stream's tasks have no indices, so its position only counts them.
        number, missing = position.after(position.number if streaming else task.number)
        self.position = Position(number, missing, (worker + 1) % len(logs), logs)
        return task

    def on_rewound(self, worker: int, snapshot: bytes | None) -> None:
        super().on_rewound(worker, snapshot)
        log = ReplayLog(snapshot, origin=snapshot if self.limits.streaming else None)
        logs = _replaced(self.position.logs, worker, log)
        self.position = self.position._replace(logs=logs)
        for task in self.queue.tasks_of(worker):
            task.message = None  # the snapshot includes its effect, so it must not be replayed

    def on_death(self, worker: int, death: Death) -> None:
        super().on_death(worker, death)
        # A worker that owes nothing stays dead until its next task, which may never come.
        if self.queue.unfinished(worker) or worker in self.rewinding:
            self._replace(worker)

    def _restart(self, worker: int, death: Death) -> None:
        """Have a new process replay all that the dead worker had made, and send it the rest.

        A worker that was being rewound had the rest of its tasks to make too, though nobody wants
        their batches. Nor does it matter then whether its stream repeats itself.
        """
        log, is_rewinding = self.position.logs[worker], worker in self.rewinding
        wanted = []
        for task in self.queue.tasks_of(worker):
            if task.message is None:
                continue
            if task.result is None and not is_rewinding:
                wanted.append(task)
            else:
                done = task.result or Done(task.number, None)
                log = log.after(done, None if self.limits.streaming else task.message)
        self._start(worker, log._replace(batches=None) if is_rewinding else log, death.batch)
        self.commands += wanted


def _replaced(logs: tuple[ReplayLog, ...], worker: int, log: ReplayLog) -> tuple[ReplayLog, ...]:
    return (*logs[:worker], log, *logs[worker + 1 :])


class Balancing(base.Scheduler):
    """Gives each task to the worker that holds the fewest.

    If the trainer has to wait while one worker is idle and another has tasks that it has not begun,
    those tasks are taken back and given out again. The number of workers may change at any time.
    """

    def __init__(self, limits: Limits, count: int) -> None:
        super().__init__(limits, count)
        self._backlog: deque[Task] = deque()  # the tasks that no worker holds
        self._held: dict[int, list[Task]] = {}  # each worker's unanswered tasks, as they were sent
        self._leaving: set[int] = set()  # the workers to release once they have answered
        self._takers: list[int] = []  # the workers that new tasks may go to

    def begin(self, position: Position) -> None:
        self.queue = TaskQueue(self.limits.in_order)
        self._backlog.clear()
        self._held = {worker: [] for worker in self.workers}
        self.position = position
        self.resize(self.count)

    @property
    def is_settled(self) -> bool:
        """Whether there are exactly `count` workers, and none of them is starting or dead."""
        states = self.workers.values()
        return len(states) == self.count and all(state in _TAKING_TASKS for state in states)

    def resize(self, count: int) -> None:
        """Start or release workers until there are this many."""
        self.count = count
        if self.phase is not Phase.RUNNING:
            return
        workers = self.workers
        ready_first = sorted(workers, key=lambda at: workers[at] is not WorkerState.READY)
        self._leaving = set(ready_first[count:])
        unused = (worker for worker in itertools.count() if worker not in workers)
        for worker in itertools.islice(unused, max(0, count - len(ready_first))):
            self._held[worker] = []
            self._start(worker)
        self._review_workers()

    def has_room(self) -> bool:
        return len(self.queue.open) < max(1, self.limits.prefetch * len(self._takers))

    def submit(self, task: Task) -> None:
        self.queue.add(task)
        if task.result is None:
            self._backlog.append(task)
            self._give_out()

    def take(self) -> Task | None:
        if task := self.queue.take():
            self.position = Position(*self.position.after(task.number))
        return task

    def on_state(self, worker: int, state: WorkerState) -> None:
        super().on_state(worker, state)
        self._review_workers()

    def _review_workers(self) -> None:
        """Release the leaving workers that have answered, and give tasks to those that stay."""
        if self.phase is Phase.REWINDING:
            return
        for worker in [worker for worker in self._leaving if not self._held[worker]]:
            self._leaving.remove(worker)
            del self.workers[worker], self._held[worker]
            self.commands.append(base.Release(worker))
        staying = {at: x for at, x in self.workers.items() if at not in self._leaving}
        # A worker that is still importing gets tasks only if no other worker could make them.
        self._takers = [at for at, state in staying.items() if state in _TAKING_TASKS] or [
            at for at, state in staying.items() if state is WorkerState.STARTING
        ]
        self._give_out()

    def on_result(self, worker: int, number: int, result: Any) -> None:
        super().on_result(worker, number, result)
        tasks = self._held.get(worker)
        if tasks and tasks[0].number == number:
            del tasks[0]
        if worker in self._leaving:
            self._review_workers()

    def seconds_to_wait(self) -> float:
        return super().seconds_to_wait() if self._overloaded() is None else _REBALANCE_SECONDS

    def on_silence(self, now: float, starting: bool) -> Silence:
        if (worker := self._overloaded()) is not None:
            # A worker that is slow to load is treated as still starting, so it gets no more tasks.
            if self.workers[worker] is WorkerState.LOADING:
                self.workers[worker] = WorkerState.STARTING
            self.commands.append(base.Revoke(worker))
        return super().on_silence(now, starting)

    def _overloaded(self) -> int | None:
        """A worker whose queued tasks should be taken back, if the trainer has to wait."""
        held, workers, ready = self._held, self.workers, WorkerState.READY
        if self.phase is not Phase.RUNNING or not any(
            not held[worker] and workers[worker] is ready for worker in self._takers
        ):
            return None
        # A ready worker has begun its first task. Any other worker has begun none.
        queuing = [at for at, x in workers.items() if len(held[at]) > (x is ready)]
        return max(queuing, key=lambda worker: len(held[worker]), default=None)

    def on_revoked(self, worker: int, count: int) -> None:
        """The last `count` tasks that were sent to this worker will not be made by it."""
        self._take_back(worker, self._held[worker][-count:] if count else [])

    def on_returned(self, worker: int, number: int) -> None:
        """This worker has given back a task that it was just coming to when it was revoked."""
        self._take_back(worker, [x for x in self._held[worker] if x.number == number])

    def on_death(self, worker: int, death: Death) -> None:
        super().on_death(worker, death)
        self._replace(worker)
        self._take_back(worker, self._held[worker])
        self.resize(self.count)

    def _restart(self, worker: int, death: Death) -> None:
        self._start(worker, None, death.batch)

    def _take_back(self, worker: int, tasks: list[Task]) -> None:
        """Move these tasks from a worker to the backlog, and give them out again."""
        self._held[worker] = [task for task in self._held[worker] if task not in tasks]
        unfinished = [task for task in tasks if task.result is None]
        for task in unfinished:
            task.worker = NOBODY
        self._backlog = deque(sorted([*unfinished, *self._backlog], key=lambda task: task.number))
        self._review_workers()

    def _give_out(self) -> None:
        """Send each task in the backlog to the worker that holds the fewest tasks.

        Once a worker has failed for good, the backlog's tasks get its error as their result
        instead.
        """
        backlog, held = self._backlog, self._held
        while backlog and self.lost:
            self.queue.finish(backlog.popleft().number, self.lost)
        while backlog and self._takers:
            task = backlog.popleft()
            task.worker = min(self._takers, key=lambda worker: len(held[worker]))
            held[task.worker].append(task)
            self.commands.append(task)
