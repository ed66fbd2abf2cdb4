"""Notices an iterable dataset that does not shard itself, so that every worker gives all of it.

It looks at no sample. The workers' replay logs already have the checksums of a few batches.
"""

from __future__ import annotations

from safeloader._batches.messages import ReplayLog

_ENOUGH_CHECKSUMS = 4  # of streams that have not ended

WARNING = (
    "Each of the {count} workers gives the same samples of this iterable dataset, so every sample "
    "comes {count} times. torch's loader does the same. Fix: in __iter__, take a share by "
    "torch.utils.data.get_worker_info().id, or set num_workers=1."
)


def are_alike(logs: tuple[ReplayLog, ...]) -> bool:
    """Whether these workers have all given the same batches.

    Batches that are equal to each other as well prove nothing, since all samples may be equal.
    """
    first = logs[0].checksums
    is_enough = len(first) >= _ENOUGH_CHECKSUMS or all(log.ended for log in logs)
    vary = len(set(first.values())) > 1
    return len(logs) > 1 and is_enough and vary and all(log.checksums == first for log in logs)
