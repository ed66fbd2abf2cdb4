"""What an epoch has handed out so far. It outlives the iterator, and `state_dict` reads it.

A signal handler may read it between any two lines. So its parts never change: `next()` works out
new ones, and assigns them in one step, which is its last.
"""

from __future__ import annotations

import copy
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from safeloader._epoch.cursor import SamplerCursor


class ReplayLog(NamedTuple):
    """The way to bring a new worker to where one stands: a snapshot, then batches to replay."""

    snapshot: bytes | None = None  # None: as the worker was seeded
    since: tuple[tuple[int, bytes], ...] = ()  # a map dataset's batches: number, pickled indices
    streamed: int = 0  # an iterable dataset's batches
    ended: bool = False

    def state(self) -> dict[str, Any]:
        snapshot = pickle.loads(self.snapshot) if self.snapshot else None
        return log_state(snapshot, [number for number, _ in self.since], self.streamed, self.ended)


def log_state(
    snapshot: dict[str, Any] | None, since: list[int], streamed: int, ended: bool
) -> dict[str, Any]:
    """A replay log as it is saved."""
    if snapshot and "error" in snapshot:
        raise RuntimeError(f"The dataset's state could not be saved: {snapshot['error']}")
    return {"snapshot": snapshot, "since": since, "streamed": streamed, "ended": ended}


class Position(NamedTuple):
    """Every batch below `number` has been dealt with, but for those in `missing`."""

    number: int = 0
    missing: frozenset[int] = frozenset()
    next_worker: int = 0
    logs: tuple[ReplayLog, ...] = ()  # one for each worker, where draws depend on the worker

    @classmethod
    def saved_in(cls, state: dict[str, Any]) -> Position:
        return cls(state["position"], frozenset(state["missing"]), state["next_worker"])

    def after(self, number: int) -> tuple[int, frozenset[int]]:
        """`number` and `missing` once this batch has been dealt with too."""
        if number == self.number:
            return number + 1, self.missing
        missing = self.missing.union(range(self.number, number)) - {number}
        return max(self.number, number + 1), missing

    def oldest(self) -> int:
        """The first batch whose indices resuming would need."""
        firsts = [min(log.since)[0] for log in self.logs if log.since]
        return min([self.number, *self.missing, *firsts])


Handed = tuple[Position, int, int]  # with the counts of batches handed out and of samples skipped


@dataclass
class Progress:
    cursor: SamplerCursor
    streaming: bool
    workers: int
    base_seed: int
    shared_seed: int | None
    seeded: bool  # by batch
    handed: Handed
    local_log: Callable[[int], dict[str, Any]] | None = None  # the log, if there are no workers
    ended: bool = False

    def state(self, length: int | None) -> dict[str, Any]:
        """The saved form. Frameworks stop after `length` batches, without asking for one more."""
        position, batches, skipped = self.handed
        count = batches if self.streaming else position.number - len(position.missing)
        logs = [log.state() for log in position.logs]
        state = {
            "finished": self.ended or count == length,
            "position": position.number,
            "missing": sorted(position.missing),
            "next_worker": position.next_worker,
            "batches": batches,
            "skipped": skipped,
            "base_seed": self.base_seed,
            "shared_seed": self.shared_seed,
            "num_workers": self.workers,
            "order": self.cursor.state(position.oldest()),
            "lanes": [self.local_log(position.number)] if self.local_log else logs,
            **({"seeding": "batch"} if self.seeded else {}),
        }
        return copy.deepcopy(state)
