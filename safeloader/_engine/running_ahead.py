"""Lets workers run further ahead than `prefetch_factor` says, so that a slow sample stalls nobody.

Batches are handed out in order, and torch opens a new task only as it hands a batch out. So while
the loop waits for one slow batch, the other workers finish their tasks and fall idle. Each time
that happens here, every worker may hold one more task for the rest of the epoch. The batches that
pile up then carry the loop over the next slow sample.

Each task still goes to the same worker with the same indices. Only the moment changes, and it is
changed only for an epoch in which nothing depends on that moment: see `for_epoch`.
"""

from __future__ import annotations

from collections.abc import Sized
from typing import Any

from torch.utils.data import DataLoader

from safeloader._compat.loading import index_sampler
from safeloader._device import resolve_device
from safeloader._engine.group import WorkerGroup
from safeloader._engine.loader_state import state_of
from safeloader._engine.resume.samplers import may_be_drawn_early
from safeloader._engine.scheduling.scheduler import DEFAULT_PREFETCH
from safeloader._machine.ranks import local_ranks
from safeloader._machine.resources import free_memory

_MOST_TASKS = 16  # further tasks for each worker
_MOST_BYTES = 256 << 20  # of each worker's further batches
# With `device=`, a slot stays pinned once it has been used. So the further batches must fit into
# the 32 MiB that a worker may always pin, beside its usual batches and the slots' unused room.
_MOST_PINNED_BYTES = 8 << 20
_SHARE_OF_FREE_MEMORY = 8  # all further batches take at most an eighth of this rank's


def for_epoch(loader: DataLoader[Any], group: WorkerGroup) -> RunningAhead | None:
    """Return the epoch's `RunningAhead`, or None if its batches must be made at torch's moments."""
    limits, sampler = group.scheduler.limits, index_sampler(loader)
    is_allowed = (
        limits.prefetch == DEFAULT_PREFETCH
        and limits.in_order  # or else no batch waits for another
        and not limits.timeout  # the other workers' batches would keep it from expiring
        and not limits.streaming  # after a `break`, more would be gone from a stream's source
        and not loader.persistent_workers  # after a `break`, they would have drawn more numbers
        # A worker would see the training loop's changes to shared values at another batch.
        and not group.shipment.shares_values
        and may_be_drawn_early(sampler)
    )
    device = resolve_device(state_of(loader).options.device)
    budget = _MOST_PINNED_BYTES if device and device.type == "cuda" else _MOST_BYTES
    return RunningAhead(group, sampler, budget) if is_allowed else None


class RunningAhead:
    """Decides how many more tasks an epoch may have open than its scheduler has room for."""

    def __init__(self, group: WorkerGroup, sampler: Sized, budget: int) -> None:
        self._group, self._sampler = group, sampler
        self._budget = budget  # bytes for each worker
        self._further = 0  # tasks for each worker
        self._last = 0  # the number of the epoch's last batch, once a worker has been idle

    def widen(self) -> None:
        """Give each worker one more task, if a worker is idle. Call it when a batch is late."""
        scheduler = self._group.scheduler
        if self._further == _MOST_TASKS or not scheduler.has_idle_worker():
            return
        if not self._further:
            sharers = _SHARE_OF_FREE_MEMORY * local_ranks() * scheduler.count
            self._budget = min(self._budget, free_memory() // sharers)
            self._last = len(self._sampler) - 1
        self._further += 1

    def has_room(self, number: int) -> bool:
        """Whether the task with this number may be submitted early.

        The last task never is, since a `RandomSampler` draws from its generator again as it ends.
        """
        if number >= self._last:
            return False
        scheduler = self._group.scheduler
        further = min(self._further, self._budget // max(1, self._group.largest_batch()))
        return len(scheduler.queue.open) < scheduler.count * (DEFAULT_PREFETCH + further)
