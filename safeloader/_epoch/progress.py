"""What an epoch has handed out so far. It outlives the iterator, and `state_dict` reads it."""

from __future__ import annotations

import copy
import pickle
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any

from safeloader._epoch.cursor import SamplerCursor
from safeloader._epoch.schedule import Task
from safeloader._workers.messages import Done


@dataclass
class ReplayLog:
    """The way to bring a new worker to where one stands: a snapshot, then batches to replay."""

    snapshot: bytes | None = None  # None: as the worker was seeded
    since: dict[int, bytes] = field(default_factory=dict)  # a map dataset's indices, by number
    streamed: int = 0  # an iterable dataset's batches
    ended: bool = False

    def replays(self, stream_message: bytes) -> Iterable[bytes]:
        return repeat(stream_message, self.streamed) if self.streamed else self.since.values()

    def state(self) -> dict[str, Any]:
        snapshot = pickle.loads(self.snapshot) if self.snapshot else None
        return lane_state(snapshot, [*self.since], self.streamed, self.ended)


def lane_state(
    snapshot: dict[str, Any] | None, since: list[int], streamed: int, ended: bool
) -> dict[str, Any]:
    if snapshot and "error" in snapshot:
        raise RuntimeError(f"The dataset's state could not be saved: {snapshot['error']}")
    return {"snapshot": snapshot, "since": since, "streamed": streamed, "ended": ended}


@dataclass
class Progress:
    order: SamplerCursor
    streaming: bool
    base_seed: int
    shared_seed: int | None
    lanes: list[ReplayLog]
    local_lane: Callable[[], dict[str, Any]] | None = None  # stands in for them with no workers
    position: int = 0  # every batch below this number is handed out, but for those in `missing`
    missing: set[int] = field(default_factory=set)
    next_worker: int = 0
    batches: int = 0
    skipped: int = 0
    ended: bool = False

    def carry_on(self, saved: dict[str, Any]) -> None:
        self.position, self.missing = saved["position"], set(saved["missing"])
        self.next_worker = saved["next_worker"]
        self.batches, self.skipped = saved["batches"], saved["skipped"]

    def hand_out(self, task: Task, done: Done | None) -> None:
        if task.number == self.position or self.streaming:
            self.position += 1
        else:
            self.missing.update(range(self.position, task.number))
            self.missing.discard(task.number)
            self.position = max(self.position, task.number + 1)
        self.next_worker = (task.worker + 1) % len(self.lanes)
        lane = self.lanes[task.worker]
        if done is None or task.message is None:
            return
        if done.snapshot is not None:
            lane.snapshot, lane.since, lane.streamed = done.snapshot, {}, 0
            self.order.marks.forget_before(self._oldest())
        elif self.streaming:
            lane.streamed += 1
        else:
            lane.since[task.number] = task.message
        lane.ended = done.exhausted

    def _oldest(self) -> int:
        firsts = [min(lane.since) for lane in self.lanes if lane.since]
        return min([self.position, *self.missing, *firsts])

    def state(self, length: int | None) -> dict[str, Any]:
        """Frameworks stop after `length` batches, without asking for one more."""
        count = self.batches if self.streaming else self.position - len(self.missing)
        lanes = [self.local_lane()] if self.local_lane else [lane.state() for lane in self.lanes]
        state = {
            "finished": self.ended or count == length,
            "position": self.position,
            "missing": sorted(self.missing),
            "next_worker": self.next_worker,
            "batches": self.batches,
            "skipped": self.skipped,
            "base_seed": self.base_seed,
            "shared_seed": self.shared_seed,
            "num_workers": len(self.lanes),
            "order": self.order.state(self._oldest()),
            "lanes": lanes,
        }
        return copy.deepcopy(state)
