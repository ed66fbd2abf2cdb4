"""The workers of one iterator. It gives them work, and replaces those that die."""

from __future__ import annotations

import os
import time
from collections import deque
from dataclasses import dataclass
from typing import Any, NamedTuple

from safeloader._epoch import reports
from safeloader._epoch.cursor import SamplerCursor
from safeloader._epoch.listener import Listener
from safeloader._epoch.progress import Progress, ReplayLog
from safeloader._epoch.schedule import Schedule, Task
from safeloader._epoch.stats import EpochCounters
from safeloader._workers import messages
from safeloader._workers.pool import Claim
from safeloader._workers.sender import PayloadSender
from safeloader._workers.status import BATCH, INITIALISING, STAGE
from safeloader._workers.worker import Arrival, Died, Worker, close_all

_NO_REPLAY = (
    "It is not replaced: an iterable dataset without state_dict cannot be put back where it was, "
    "so samples would be lost or repeated. Fix: give it state_dict and load_state_dict."
)
_FROM_STATE = (
    " It goes on from the dataset's state_dict. Samples that this leaves out, as in a shuffle "
    "buffer, are lost for this epoch; max_restarts=0 raises instead."
)
_TWICE = "That has now killed a worker twice. Fix: run it with num_workers=0 to see why."


class Lost(NamedTuple):
    """The result of a task whose worker died and cannot be replaced."""

    error: Exception


@dataclass
class _Seat:
    worker: Worker
    ready: bool = False
    replayable: bool = True
    rewinding: bool = False
    death: reports.Death | None = None  # it is replaced once there is work for it


class Crew:
    """Call `begin` for each epoch. `notices` collects what the caller is to be told."""

    lanes: list[ReplayLog]
    counters: EpochCounters
    _order: SamplerCursor | None = None

    def __init__(
        self, claim: Claim, workers: list[Worker], sender: PayloadSender, stream_message: bytes
    ) -> None:
        self.notices: deque[Any] = deque()
        self.sender = sender
        self.lost: Lost | None = None
        self.closed = False
        self._claim = claim
        self._seats = [_Seat(worker) for worker in workers]
        self._stream_message = stream_message
        self._pid = os.getpid()
        self.listener = Listener()
        self.schedule = Schedule(0, 0, in_order=True)

    def begin(
        self,
        role: messages.WorkerConfig,
        schedule: Schedule,
        progress: Progress,
        listener: Listener,
        counters: EpochCounters,
        max_restarts: int,
    ) -> None:
        self.listener.close()
        self._role, self.schedule, self.listener = role, schedule, listener
        self.lanes, self._order = progress.lanes, progress.order
        self.count_in(counters, max_restarts)
        for at, seat in enumerate(self._seats):
            if seat.death is None:
                listener.watch(at, seat.worker)

    def count_in(self, counters: EpochCounters, max_restarts: int) -> None:
        self.counters, self._max_restarts = counters, max_restarts
        self._causes: set[object] = set()
        counters.dataset_bytes = self.sender.shared[0].size

    def load(self) -> None:
        for at in range(len(self._seats)):
            self._bring_up(at)

    def send(self, task: Task, message: bytes) -> None:
        task.message, seat = message, self._seats[task.worker]
        if seat.death is None:
            seat.worker.send_task(task.number, message)
        else:
            self._replace(task.worker)

    def rewind(self, shared_seed: int | None) -> None:
        """Ask persistent workers to start a new epoch. `rewinding` is true until they have."""
        self._role = self._role._replace(shared_seed=shared_seed)
        for at, seat in enumerate(self._seats):
            seat.rewinding = True
            if seat.death is None:
                seat.worker.rewind(shared_seed)
            else:
                self._replace(at)

    @property
    def rewinding(self) -> bool:
        return any(seat.rewinding for seat in self._seats)

    @property
    def is_inherited(self) -> bool:
        return self._pid != os.getpid()

    @property
    def was_ended_at_exit(self) -> bool:
        return not self.closed and any(seat.worker.ended_at_exit for seat in self._seats)

    def listen(self, timeout: float) -> bool:
        """Wait for messages. Returns whether any of them was a step forward."""
        advanced = False
        for at, message in self.listener.poll(timeout):
            if type(message) is Arrival:
                self.counters.busy += message.done.busy_seconds
                self.counters.worker_bytes[at] = message.done.shared_bytes
                self.schedule.finish(message.done.number, message)
            elif isinstance(message, (messages.Logged, messages.Warned)):
                self.notices.append(message)
                continue
            else:
                self._hear(at, message)
            advanced = True
        return advanced

    def _hear(self, at: int, message: object) -> None:
        seat = self._seats[at]
        if isinstance(message, messages.Ready):
            seat.ready, seat.replayable = True, message.replayable
            if not self.counters.restarts:
                now = time.perf_counter()
                self.counters.ready = max(
                    self.counters.ready, min(now, now + message.time - time.time())
                )
        elif isinstance(message, messages.Rewound):
            seat.rewinding = False
            self.lanes[at] = ReplayLog(message.snapshot)
        elif isinstance(message, Died):
            if seat.worker.closed:
                raise EOFError("The worker was ended by this process.")
            tasks = self.schedule.unfinished(at)
            seat.death = reports.death_of(seat.worker, at, self._role.batching, tasks)
            if tasks or seat.rewinding:
                self._replace(at)

    def _replace(self, at: int) -> None:
        seat = self._seats[at]
        assert seat.death is not None
        if refusal := self._refusal(seat, seat.death):
            self.lost = self.lost or Lost(RuntimeError(f"{seat.death.text}\n{refusal}"))
            for task in self.schedule.unfinished(at):
                self.schedule.finish(task.number, self.lost)
            return
        self._causes.add(seat.death.cause)
        self.counters.restarts += 1
        self.notices.append(
            f"{seat.death.text}\nA new worker takes its place and makes its batches again "
            f"(restart {self.counters.restarts} of max_restarts={self._max_restarts})."
            + (_FROM_STATE if self._role.batching.iterable and self.lanes[at].snapshot else "")
        )
        worker = self._claim.pool.replace(seat.worker)
        self._seats[at] = _Seat(worker, rewinding=seat.rewinding)
        self.listener.watch(at, worker)
        self._bring_up(at, replay=seat.replayable)

    def _refusal(self, seat: _Seat, death: reports.Death) -> str | None:
        if self.lost:
            return "Another worker has failed for good."
        if death.cause is not None and death.cause in self._causes:
            return _TWICE
        if not (seat.replayable or seat.rewinding):
            return _NO_REPLAY
        if self.counters.restarts >= self._max_restarts:
            return (
                f"It is not replaced: max_restarts={self._max_restarts} allows no more in this "
                "epoch. Fix: remove the cause, or raise max_restarts."
            )
        return None

    def _bring_up(self, at: int, replay: bool = True) -> None:
        """Take a worker from nothing to where its lane and its open tasks stand."""
        seat, lane = self._seats[at], self.lanes[at]
        role = self._role._replace(worker_id=at)
        seat.worker.send(messages.Load(self.sender.delivery, role, lane.snapshot))
        if replay:
            for message in lane.replays(self._stream_message):
                seat.worker.send_task(messages.REPLAY, message)
            for task in self.schedule.tasks_of(at):
                if task.message is not None:
                    wanted = task.result is None and not seat.rewinding
                    seat.worker.send_task(task.number if wanted else messages.REPLAY, task.message)
        if seat.rewinding:
            seat.worker.rewind(role.shared_seed)

    def _awaited(self) -> list[tuple[int, Worker, list[Task]]]:
        return [
            (at, seat.worker, tasks)
            for at, seat in enumerate(self._seats)
            if ((tasks := self.schedule.unfinished(at)) or seat.rewinding) and seat.death is None
        ]

    def is_starting(self) -> bool:
        """Whether a worker that is waited for has yet to reach its first batch's work."""
        return any(
            worker.status.words[BATCH] == messages.REPLAY
            if self._seats[at].ready
            else worker.status.words[STAGE] < INITIALISING
            for at, worker, _ in self._awaited()
        )

    def stacks(self) -> str:
        return reports.stacks_of(self._awaited(), self._role.batching)

    def close(self, keep_warm: bool) -> None:
        if self.closed:
            return
        self.closed = True
        if self.is_inherited:
            return
        self.listener.close()
        workers = [seat.worker for seat in self._seats]
        if keep_warm:
            self._claim.pool.release(workers, self.sender.shared)
        else:
            close_all(workers)
        if self._order:
            self._order.close()
        self.schedule.open.clear()
        del self.sender, self._claim, self._seats
