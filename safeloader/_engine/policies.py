"""The two ways of sharing out an epoch's tasks among workers, and the choice between them.

`Rotation` is torch's way. Each worker is seeded once, so a batch's random draws depend on which
worker makes it, and on all that this worker has made before. Tasks therefore go round in a fixed
order, and a dead worker's successor must first be brought to the very same state.

`Balancing` is for `seeding="batch"`, where each batch has a seed of its own. Any worker can then
make any batch. Tasks go to whichever worker is free, and a dead worker's tasks are simply given out
again.

A new policy is a subclass of `scheduler.Policy` here, and a line in `policy_for`. If users are to
choose it, it also needs a loader argument. With torch's seeding, it must keep `Rotation`'s order
and replay logs.
"""

from __future__ import annotations

import itertools
from collections import deque

from safeloader._batches.messages import Batching, Done, ReplayLog
from safeloader._engine.resume.saved_state import Position
from safeloader._engine.scheduler import (
    NOBODY,
    Death,
    Phase,
    Policy,
    Release,
    Scheduler,
    Task,
    WorkerState,
)

_TAKING_TASKS = (WorkerState.READY, WorkerState.LOADING)


def policy_for(batching: Batching) -> Policy:
    """The policy for a loader that makes its batches in this way."""
    return Balancing() if batching.seeded else Rotation()


class Rotation(Policy):
    """Gives tasks to the workers in turn, by torch's rules.

    At most `prefetch` tasks for each worker are open in all. With `in_order=False`, the turn passes
    over a worker that already holds its share. A worker whose stream has ended is retired.

    Each worker has a `ReplayLog`: a snapshot of its state, and the batches that have been handed
    out since. A new process loads the snapshot, makes those batches again without sending them, and
    then stands where the dead worker stood. The logs are part of the epoch's `Position`, so
    resuming from a saved state works in the same way.
    """

    def __init__(self) -> None:
        # The number of open tasks of each worker that is not retired.
        self._held: dict[int, int] = {}
        self._turn = 0
        self._free: int | None = None  # the worker that `has_room` has found

    def begin(self, scheduler: Scheduler, position: Position) -> Position:
        # The logs come from a saved state, or from rewinding persistent workers, or are new.
        logs = position.logs or scheduler.position.logs or (ReplayLog(),) * scheduler.count
        self._held = {worker: 0 for worker, log in enumerate(logs) if not log.ended}
        self._turn = position.next_worker
        for worker, log in enumerate(logs):
            if worker not in scheduler.workers:
                scheduler.start(worker, log)
        return position._replace(logs=logs)

    def has_room(self, scheduler: Scheduler) -> bool:
        count, rules = scheduler.count, scheduler.rules
        capacity = count * rules.prefetch
        if len(scheduler.queue.open) < capacity:
            for step in range(self._turn, self._turn + count):
                held = self._held.get(step % count)
                if held is not None and (rules.in_order or held < capacity // len(self._held)):
                    self._free = step % count
                    return True
        return False

    def assign(self, scheduler: Scheduler, task: Task) -> None:
        assert self._free is not None
        worker = task.worker = self._free
        self._held[worker] += 1
        self._turn = worker + 1
        if task.result is not None:
            return
        if scheduler.workers[worker].state is WorkerState.DEAD:
            scheduler.replace(worker)  # which sends this task too
        else:
            scheduler.commands.append(task)

    def hand_out(self, scheduler: Scheduler, task: Task) -> Position:
        position, worker, done = scheduler.position, task.worker, task.result
        logs, streaming = position.logs, scheduler.rules.streaming
        self._held[worker] -= 1
        if type(done) is Done and task.message is not None:
            log = logs[worker].after(done, None if streaming else task.message)
            logs = _replaced(logs, worker, log)
            if done.exhausted:
                del self._held[worker]
                scheduler.queue.cancel(worker)
        # A stream's tasks have no indices, so its position only counts them.
        number, missing = position.after(position.number if streaming else task.number)
        return Position(number, missing, (worker + 1) % len(logs), logs)

    def on_rewound(self, scheduler: Scheduler, worker: int, snapshot: bytes | None) -> None:
        log = ReplayLog(snapshot, origin=snapshot if scheduler.rules.streaming else None)
        logs = _replaced(scheduler.position.logs, worker, log)
        scheduler.position = scheduler.position._replace(logs=logs)
        for task in scheduler.queue.tasks_of(worker):
            task.message = None  # the snapshot includes its effect, so it must not be replayed

    def on_death(self, scheduler: Scheduler, worker: int) -> None:
        # A worker that owes nothing stays dead until its next task, which may never come.
        if scheduler.queue.unfinished(worker) or worker in scheduler.rewinding:
            scheduler.replace(worker)

    def restart(self, scheduler: Scheduler, worker: int, death: Death) -> None:
        """Have a new process replay all that the dead worker had made, and send it the rest.

        A worker that was being rewound had the rest of its tasks to make too, though nobody wants
        their batches. Nor does it matter then whether its stream repeats itself.
        """
        log, is_rewinding = scheduler.position.logs[worker], worker in scheduler.rewinding
        wanted = []
        for task in scheduler.queue.tasks_of(worker):
            if task.message is None:
                continue
            if task.result is None and not is_rewinding:
                wanted.append(task)
            else:
                done = task.result or Done(task.number, None)
                log = log.after(done, None if scheduler.rules.streaming else task.message)
        scheduler.start(worker, log._replace(batches=None) if is_rewinding else log, death.batch)
        scheduler.commands += wanted


def _replaced(logs: tuple[ReplayLog, ...], worker: int, log: ReplayLog) -> tuple[ReplayLog, ...]:
    return (*logs[:worker], log, *logs[worker + 1 :])


class Balancing(Policy):
    """Gives each task to the worker that holds the fewest.

    If the trainer has to wait while one worker is idle and another has tasks that it has not begun,
    those tasks are taken back and given out again. The number of workers may change at any time.
    """

    def __init__(self) -> None:
        self._backlog: deque[Task] = deque()  # the tasks that no worker holds
        self._held: dict[int, list[Task]] = {}  # each worker's unanswered tasks, as they were sent
        self._leaving: set[int] = set()  # the workers to release once they have answered
        self._takers: list[int] = []  # the workers that new tasks may go to

    def begin(self, scheduler: Scheduler, position: Position) -> Position:
        self._backlog.clear()
        self._held = {worker: [] for worker in scheduler.workers}
        self.on_resized(scheduler)
        return position

    def on_resized(self, scheduler: Scheduler) -> None:
        if scheduler.phase is not Phase.RUNNING:
            return
        workers, count = scheduler.workers, scheduler.count
        ready_first = sorted(workers, key=lambda at: workers[at].state is not WorkerState.READY)
        self._leaving = set(ready_first[count:])
        unused = (worker for worker in itertools.count() if worker not in workers)
        for worker in itertools.islice(unused, max(0, count - len(ready_first))):
            self._held[worker] = []
            scheduler.start(worker)
        self.on_state_changed(scheduler)

    def has_room(self, scheduler: Scheduler) -> bool:
        return len(scheduler.queue.open) < max(1, scheduler.rules.prefetch * len(self._takers))

    def assign(self, scheduler: Scheduler, task: Task) -> None:
        if task.result is None:
            self._backlog.append(task)
            self._give_out(scheduler)

    def hand_out(self, scheduler: Scheduler, task: Task) -> Position:
        return Position(*scheduler.position.after(task.number))

    def on_state_changed(self, scheduler: Scheduler) -> None:
        if scheduler.phase is Phase.REWINDING:
            return
        for worker in [worker for worker in self._leaving if not self._held[worker]]:
            self._leaving.remove(worker)
            del scheduler.workers[worker], self._held[worker]
            scheduler.commands.append(Release(worker))
        staying = {at: x.state for at, x in scheduler.workers.items() if at not in self._leaving}
        # A worker that is still importing gets tasks only if no other worker could make them.
        self._takers = [at for at, state in staying.items() if state in _TAKING_TASKS] or [
            at for at, state in staying.items() if state is WorkerState.STARTING
        ]
        self._give_out(scheduler)

    def on_result(self, scheduler: Scheduler, worker: int, number: int) -> None:
        tasks = self._held.get(worker)
        if tasks and tasks[0].number == number:
            del tasks[0]
        if worker in self._leaving:
            self.on_state_changed(scheduler)

    def overloaded(self, scheduler: Scheduler) -> int | None:
        held, workers, ready = self._held, scheduler.workers, WorkerState.READY
        if scheduler.phase is not Phase.RUNNING or not any(
            not held[worker] and workers[worker].state is ready for worker in self._takers
        ):
            return None
        # A ready worker has begun its first task. Any other worker has begun none.
        queuing = [at for at, x in workers.items() if len(held[at]) > (x.state is ready)]
        return max(queuing, key=lambda worker: len(held[worker]), default=None)

    def on_revoked(self, scheduler: Scheduler, worker: int, count: int) -> None:
        self._take_back(scheduler, worker, self._held[worker][-count:] if count else [])

    def on_returned(self, scheduler: Scheduler, worker: int, number: int) -> None:
        self._take_back(scheduler, worker, [x for x in self._held[worker] if x.number == number])

    def on_death(self, scheduler: Scheduler, worker: int) -> None:
        scheduler.replace(worker)
        self._take_back(scheduler, worker, self._held[worker])
        self.on_resized(scheduler)

    def restart(self, scheduler: Scheduler, worker: int, death: Death) -> None:
        scheduler.start(worker, None, death.batch)

    def _take_back(self, scheduler: Scheduler, worker: int, tasks: list[Task]) -> None:
        """Move these tasks from a worker to the backlog, and give them out again."""
        self._held[worker] = [task for task in self._held[worker] if task not in tasks]
        unfinished = [task for task in tasks if task.result is None]
        for task in unfinished:
            task.worker = NOBODY
        self._backlog = deque(sorted([*unfinished, *self._backlog], key=lambda task: task.number))
        self.on_state_changed(scheduler)

    def _give_out(self, scheduler: Scheduler) -> None:
        """Send each task in the backlog to the worker that holds the fewest tasks.

        Once a worker has failed for good, the backlog's tasks get its error as their result
        instead.
        """
        backlog, held = self._backlog, self._held
        while backlog and scheduler.lost:
            scheduler.queue.finish(backlog.popleft().number, scheduler.lost)
        while backlog and self._takers:
            task = backlog.popleft()
            task.worker = min(self._takers, key=lambda worker: len(held[worker]))
            held[task.worker].append(task)
            scheduler.commands.append(task)
