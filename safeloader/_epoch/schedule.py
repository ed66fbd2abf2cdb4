"""Which batch is handed out next, and by torch's rules which worker makes it. It does no I/O.

- In order, the oldest open task is handed out next. Otherwise it is the first to have finished.
- Tasks go to the workers in rotation, and at most `prefetch` for each worker are open in all.
  Out of order, the rotation passes over a worker that already holds its share.
- A worker whose stream has ended is retired, with its open tasks.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

NOBODY = -1


@dataclass(eq=False, slots=True)
class Task:
    number: int
    indices: Any
    worker: int = NOBODY
    message: bytes | None = None  # the pickled indices; None if no worker was asked
    result: Any = None


class TaskQueue:
    """The tasks that have been drawn and not yet handed out."""

    def __init__(self, in_order: bool) -> None:
        self.open: dict[int, Task] = {}  # oldest first
        self._in_order = in_order
        self._finished: deque[Task] = deque()

    def add(self, task: Task) -> None:
        self.open[task.number] = task

    def finish(self, number: int, result: Any) -> None:
        task = self.open.get(number)
        if task is not None and task.result is None:
            task.result = result
            if not self._in_order:
                self._finished.append(task)

    def take(self) -> Task | None:
        """The task to hand out now, or None if that one is not finished."""
        if self._in_order:
            task = next(iter(self.open.values()), None)
        else:
            task = self._finished.popleft() if self._finished else None
        if task is None or task.result is None:
            return None
        del self.open[task.number]
        return task

    def finished(self) -> Iterator[Task]:
        """The finished tasks, in the order in which they will be handed out."""
        tasks = list(self.open.values() if self._in_order else self._finished)
        return (task for task in tasks if task.result is not None)

    def tasks_of(self, worker: int) -> list[Task]:
        return [task for task in self.open.values() if task.worker == worker]

    def unfinished(self, worker: int) -> list[Task]:
        return [task for task in self.tasks_of(worker) if task.result is None]


class Schedule(TaskQueue):
    """Gives tasks to workers as torch does, since a worker's draws depend on which it gets."""

    def __init__(self, workers: int, prefetch: int, in_order: bool, first_worker: int = 0) -> None:
        super().__init__(in_order)
        self._capacity = workers * prefetch
        self._held = dict.fromkeys(range(workers), 0)  # for each worker that is not retired
        self._workers = workers
        self._turn = first_worker

    def free_worker(self) -> int | None:
        """The worker to which the next task would go, if there is room for one."""
        if len(self.open) < self._capacity:
            for step in range(self._turn, self._turn + self._workers):
                held = self._held.get(step % self._workers)
                if held is not None and (
                    self._in_order or held < self._capacity // len(self._held)
                ):
                    return step % self._workers
        return None

    def add(self, task: Task) -> None:
        self.open[task.number] = task
        self._held[task.worker] += 1
        self._turn = task.worker + 1

    def take(self) -> Task | None:
        if task := TaskQueue.take(self):
            self._held[task.worker] -= 1
        return task

    def retire(self, worker: int) -> None:
        del self._held[worker]
        for task in self.tasks_of(worker):
            del self.open[task.number]
        self._finished = deque(task for task in self._finished if task.worker != worker)
