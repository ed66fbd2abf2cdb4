"""The two functions that a probe gives to its loader. It calls them in the trainer too."""

from __future__ import annotations

from typing import Any

from torch.utils import data

from safeloader._batches.seeding import seed_globals
from safeloader._check.batches import BatchRun
from safeloader._containers.shared_cache import keep_writes_private


def begin(users_init: Any, seed: str | None, worker: int) -> None:
    """The probe's `worker_init_fn`. The seed comes last, since the user's function may set one."""
    keep_writes_private()
    if users_init is not None:
        users_init(worker)
    if seed:
        seed_globals(seed)


def tagged(users_collate: Any, sample: object) -> tuple[int | None, object]:
    """The probe's `collate_fn`. It pairs a sample with the id of the worker that read it.

    The user's `collate_fn` is called only for a sample that cannot be pickled, since it may turn
    that sample into something that can be.
    """
    info = data.get_worker_info()
    if users_collate is not None:
        run = BatchRun()
        run.try_out(sample)
        if run.refusals:
            sample = users_collate([sample])
    return info.id if info else None, sample
