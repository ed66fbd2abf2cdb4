"""The supervisor of workers that can each make any batch, since a batch has its own seed.

A task goes to the worker with the fewest. If the trainer has to wait while one worker is idle and
another has tasks that it has not begun, those are taken back and given out again. The number of
workers may change at any time, and where it is allowed, the trainer makes the tasks that no worker
is there to take.
"""

from __future__ import annotations

import itertools
from collections import deque
from typing import Any

from safeloader._epoch.commands import Release, Revoke
from safeloader._epoch.progress import Position
from safeloader._epoch.schedule import NOBODY, Task, TaskQueue
from safeloader._epoch.supervisor import Death, Phase, Rules, Silence, Supervisor, WorkerState

_REBALANCE_SECONDS = 0.005
_TAKING = (WorkerState.READY, WorkerState.LOADING)


class Balancer(Supervisor):
    def __init__(self, rules: Rules, count: int, trainer_helps: bool = False) -> None:
        super().__init__(rules)
        self.queue = TaskQueue(rules.in_order)
        self.count = count
        self.trainer_helps = trainer_helps
        self._backlog: deque[Task] = deque()
        self._held: dict[int, list[Task]] = {}  # each worker's unanswered tasks, as they were sent
        self._leaving: set[int] = set()
        self._takers: list[int] = []  # the workers that new tasks may go to

    def begin(self, position: Position) -> None:
        self.position, self.queue = position, TaskQueue(self.rules.in_order)
        self._backlog.clear()
        self._held = {worker: [] for worker in self.workers}
        self.resize(self.count)

    def resize(self, count: int) -> None:
        """Start workers, or let some go once they have answered the tasks that they hold."""
        self.count = count
        if self.phase is not Phase.RUNNING:
            return
        order = sorted(self.workers, key=lambda at: self.workers[at].state is not WorkerState.READY)
        self._leaving = set(order[count:])
        unused = (worker for worker in itertools.count() if worker not in self.workers)
        for worker in itertools.islice(unused, max(0, count - len(order))):
            self._held[worker] = []
            self._start(worker)
        self._review()

    def keep_trainer_out(self) -> None:
        """From now on only workers make batches."""
        self.trainer_helps = False
        self.resize(max(1, self.count))

    @property
    def is_settled(self) -> bool:
        """Whether there are just `count` workers, and all take tasks."""
        return len(self.workers) == len(self._takers) == self.count and (
            not self._takers or self.workers[self._takers[0]].state in _TAKING
        )

    def has_room(self) -> bool:
        return len(self.queue.open) < max(1, self.rules.prefetch * len(self._takers))

    def submit(self, task: Task) -> None:
        refusal, task.result = task.result, None
        self.queue.add(task)
        if refusal is None:
            self._backlog.append(task)
            self._assign()
        else:
            self.queue.finish(task.number, refusal)

    def for_trainer(self) -> Task | None:
        """The task that the trainer should make itself. It stays here until it has a result."""
        helps = self.trainer_helps and self.phase is Phase.RUNNING
        return self._backlog[0] if self._backlog and helps else None

    def take(self) -> Task | None:
        if task := self.queue.take():
            self.position = Position(*self.position.after(task.number))
        return task

    def on_started(self, worker: int, warm: bool) -> None:
        if worker in self.workers:  # or else it is to be released at once
            super().on_started(worker, warm)
            self._review()

    def on_ready(self, worker: int, replayable: bool) -> None:
        super().on_ready(worker, replayable)
        self._review()

    def on_result(self, worker: int, number: int, result: Any) -> None:
        self.queue.finish(number, result)
        tasks = self._backlog if worker == NOBODY else self._held.get(worker)
        if tasks and tasks[0].number == number:
            del tasks[0]
        if worker in self._leaving:
            self._review()

    def on_revoked(self, worker: int, count: int) -> None:
        """The last `count` tasks that were sent to this worker will not be made by it."""
        self._take_back(worker, self._held[worker][-count:] if count else [])

    def on_returned(self, worker: int, number: int) -> None:
        self._take_back(worker, [task for task in self._held[worker] if task.number == number])

    def on_death(self, worker: int, death: Death) -> None:
        record = self.workers[worker]
        record.state, record.death = WorkerState.DEAD, death
        self.trainer_helps = False  # the same batch would end the trainer
        self.count = max(1, self.count)
        self._replace(worker)
        self._take_back(worker, self._held[worker])
        if self.phase is Phase.RUNNING:
            self.resize(self.count)

    def on_silence(self, now: float, starting: bool) -> Silence:
        if overloaded := self._overloaded():  # one at a time, as its tasks may go to the others
            worker = max(overloaded, key=lambda worker: len(self._held[worker]))
            if self.workers[worker].state is WorkerState.LOADING:
                self.workers[worker].state = WorkerState.STARTING
            self.commands.append(Revoke(worker))
        return super().on_silence(now, starting)

    def patience(self) -> float:
        return _REBALANCE_SECONDS if self._overloaded() else super().patience()

    def _overloaded(self) -> list[int]:
        """The workers that hold tasks which an idle one could begin sooner."""
        held, ready = self._held, WorkerState.READY
        if self.phase is not Phase.RUNNING or not any(
            not held[worker] and self.workers[worker].state is ready for worker in self._takers
        ):
            return []
        return [at for at, x in self.workers.items() if len(held[at]) > (x.state is ready)]

    def _restart(self, worker: int, death: Death) -> None:
        self._start(worker, None, death.batch)

    def _take_back(self, worker: int, tasks: list[Task]) -> None:
        self._held[worker] = [task for task in self._held[worker] if task not in tasks]
        unfinished = [task for task in tasks if task.result is None]
        for task in unfinished:
            task.worker = NOBODY
        self._backlog = deque(sorted([*unfinished, *self._backlog], key=lambda task: task.number))
        self._review()

    def _review(self) -> None:
        """After a change among the workers: let go of those that are done, and give out tasks."""
        if self.phase is Phase.REWINDING:
            return
        for worker in [worker for worker in self._leaving if not self._held[worker]]:
            self._leaving.remove(worker)
            del self.workers[worker], self._held[worker]
            self.commands.append(Release(worker))
        staying = {at: x.state for at, x in self.workers.items() if at not in self._leaving}
        self._takers = [worker for worker, state in staying.items() if state in _TAKING]
        if not (self._takers or self.trainer_helps):
            self._takers = [at for at, state in staying.items() if state is WorkerState.STARTING]
        self._assign()

    def _assign(self) -> None:
        backlog, held = self._backlog, self._held
        while backlog and self.lost:
            self.queue.finish(backlog.popleft().number, self.lost)
        while backlog and self._takers:
            task = backlog.popleft()
            task.worker = min(self._takers, key=lambda worker: len(held[worker]))
            held[task.worker].append(task)
            self.commands.append(task)
