"""An epoch's batches as tasks: those that are open, and how far the epoch has come.

The cursor makes a `Task` for each batch of indices. With workers, it waits in a `TaskQueue` for its
result and its turn. Handing it out moves the epoch's `Position` on.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from safeloader._batches.messages import ReplayLog

NOBODY = -1  # as a task's worker


@dataclass(eq=False, slots=True)
class Task:
    """A batch to be made."""

    number: int  # its place in the epoch
    indices: Any
    worker: int = NOBODY
    message: bytes | None = None  # the pickled indices; None if no worker is to make it
    result: Any = None  # a `Done` message or `Lost`, once there is a result


class Position(NamedTuple):
    """How far an epoch has come: every batch below `number` is done, except those in `missing`.

    A batch is done once it has been handed out, or its error has been raised.
    """

    number: int = 0
    missing: frozenset[int] = frozenset()  # only with in_order=False
    next_worker: int = 0  # whose turn it is in the rotation
    logs: tuple[ReplayLog, ...] = ()  # one for each worker, where draws depend on the worker

    def after(self, number: int) -> tuple[int, frozenset[int]]:
        """The new `number` and `missing`, once the batch with this number is done too."""
        if number == self.number:
            return number + 1, self.missing
        missing = self.missing.union(range(self.number, number)) - {number}
        return max(self.number, number + 1), missing

    def is_done(self, number: int) -> bool:
        return number < self.number and number not in self.missing

    def oldest(self) -> int:
        """The number of the first batch whose indices would be needed to resume from here."""
        firsts = [min(log.since)[0] for log in self.logs if log.since]
        return min([self.number, *self.missing, *firsts])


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
