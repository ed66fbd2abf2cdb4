"""The supervisor of workers whose random draws depend on every batch that they have made."""

from __future__ import annotations

from safeloader._epoch.commands import Replay
from safeloader._epoch.progress import Position, ReplayLog
from safeloader._epoch.schedule import Schedule, Task
from safeloader._epoch.supervisor import Death, Rules, Supervisor, WorkerState
from safeloader._workers.messages import Done

_NO_REPLAY = (
    "It is not replaced: an iterable dataset without state_dict cannot be put back where it was, "
    "so samples would be lost or repeated. Fix: give it state_dict and load_state_dict."
)
_FROM_STATE = (
    " It goes on from the dataset's state_dict. Samples that this leaves out, as in a shuffle "
    "buffer, are lost for this epoch; max_restarts=0 raises instead."
)


class Rotation(Supervisor):
    """Each worker has a replay log, by which a new process reaches the same state."""

    queue: Schedule

    def __init__(self, rules: Rules, count: int) -> None:
        super().__init__(rules)
        self.queue = Schedule(0, 0, rules.in_order)
        self.position = Position(logs=(ReplayLog(),) * count)
        self._free: int | None = None

    def begin(self, position: Position) -> None:
        logs = position.logs or self.position.logs
        self.position = position._replace(logs=logs)
        rules = self.rules
        self.queue = Schedule(len(logs), rules.prefetch, rules.in_order, position.next_worker)
        for worker, log in enumerate(logs):
            if log.ended:
                self.queue.retire(worker)
            if worker not in self.workers:
                self._start(worker, log.snapshot)
                self._replay(worker)

    def has_room(self) -> bool:
        self._free = self.queue.free_worker()
        return self._free is not None

    def submit(self, task: Task) -> None:
        assert self._free is not None
        task.worker, refusal, task.result = self._free, task.result, None
        self.queue.add(task)
        if refusal is not None:
            self.queue.finish(task.number, refusal)
        elif self.workers[task.worker].state is WorkerState.DEAD:
            self._replace(task.worker)
        else:
            self.commands.append(task)

    def take(self) -> Task | None:
        task = self.queue.take()
        if task is None:
            return None
        position, worker, done = self.position, task.worker, task.result
        logs, streaming = position.logs, self.rules.streaming
        if type(done) is Done and task.message is not None:
            snapshot, since, streamed, _ = logs[worker]
            if done.snapshot is not None:
                snapshot, since, streamed = done.snapshot, (), 0
            elif streaming:
                streamed += 1
            else:
                since += ((task.number, task.message),)
            logs = self._logs_with(worker, ReplayLog(snapshot, since, streamed, done.exhausted))
            if done.exhausted:
                self.queue.retire(worker)
        number, missing = position.after(position.number if streaming else task.number)
        self.position = Position(number, missing, (worker + 1) % len(logs), logs)
        return task

    def on_rewound(self, worker: int, snapshot: bytes | None) -> None:
        self.position = self.position._replace(logs=self._logs_with(worker, ReplayLog(snapshot)))
        for task in self.queue.tasks_of(worker):
            task.message = None  # the snapshot has its effect, so it is never to be replayed
        super().on_rewound(worker, snapshot)

    def _logs_with(self, worker: int, log: ReplayLog) -> tuple[ReplayLog, ...]:
        logs = list(self.position.logs)
        logs[worker] = log
        return tuple(logs)

    def _restart(self, worker: int, death: Death) -> None:
        replayable = self.workers[worker].replayable
        self._start(worker, self.position.logs[worker].snapshot, death.batch)
        if replayable:
            self._replay(worker)

    def _replay(self, worker: int) -> None:
        log = self.position.logs[worker]
        self.commands += [Replay(worker, None)] * log.streamed
        self.commands += [Replay(worker, message) for _, message in log.since]
        for task in self.queue.tasks_of(worker):
            if task.message is not None:
                wanted = task.result is None and worker not in self._rewinding
                self.commands.append(task if wanted else Replay(worker, task.message))

    def _restart_warning(self, worker: int, death: Death) -> str:
        from_state = self.rules.streaming and self.position.logs[worker].snapshot
        return super()._restart_warning(worker, death) + (_FROM_STATE if from_state else "")

    def _refusal(self, worker: int, death: Death) -> str | None:
        if not (self.lost or self.workers[worker].replayable or worker in self._rewinding):
            return _NO_REPLAY
        return super()._refusal(worker, death)
