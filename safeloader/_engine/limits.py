"""Finds out how many CPUs and how much memory this rank may use, and so how many workers fit."""

from __future__ import annotations

import contextlib
import errno
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

from safeloader._importer.shared_imports import obstacle, shared_imports
from safeloader._machine import cgroups
from safeloader._machine.ranks import local_ranks
from safeloader._transport.memory import format_bytes, free_memory, memory_status

MOST_WORKERS = 32  # each is an interpreter with torch in it
WORKER_BYTES = 400 << 20  # the memory of a spawned worker that holds a small dataset
FORKED_WORKER_BYTES = 32 << 20  # of such a worker with `share_imports`
LEAST_WORKER_BYTES = 128 << 20  # assumed if the system cannot measure a worker's memory


def default_workers(cpus: int) -> list[int]:
    """The numbers of workers that are worth measuring on this many CPUs."""
    most = min(cpus, MOST_WORKERS)
    return sorted({0, most, *(1 << power for power in range(most.bit_length()))})


def usable_cpus(proc: Path = cgroups.SELF) -> int:
    """The CPUs that this process may use, given its affinity and its container's quota."""
    affinity = getattr(os, "sched_getaffinity", None)
    allowed = len(affinity(0)) if affinity else os.cpu_count() or 1
    return min([allowed, *map(math.ceil, quotas(proc))])


def share_of_cpus() -> int:
    """The number of workers that this rank's share of the CPUs allows.

    It is the same on each rank of a machine. That matters, because a stream is sharded by it.
    """
    cpus = usable_cpus()
    if str(cpus) != os.environ.get("SLURM_CPUS_PER_TASK") or "LOCAL_WORLD_SIZE" in os.environ:
        # Divide the CPUs among the ranks, unless Slurm has given each rank its own already.
        cpus //= local_ranks()
    by_memory = memory_status()[0] // (2 * local_ranks() * WORKER_BYTES)
    return max(1, min(cpus, MOST_WORKERS, by_memory))


def usual_worker_bytes(shared: bool) -> int:
    """The memory that a worker is taken to need until one has been measured."""
    return FORKED_WORKER_BYTES if shared and shared_imports().is_possible else WORKER_BYTES


def total_memory() -> int:
    """The bytes of memory that this machine has."""
    return memory_status()[0]


def room_for_workers(each: int) -> int:
    """How many more workers of this many bytes fit into half of this rank's free memory."""
    return free_memory() // (2 * local_ranks() * each)


def private_bytes(pid: int) -> int | None:
    """The memory that a process has to itself, not counting files. None except on Linux."""
    with contextlib.suppress(OSError):
        text = Path(f"/proc/{pid}/smaps_rollup").read_text()
        if sizes := re.findall(r"^(?:Pss_Anon|Private_Dirty):\s*(\d+)", text, re.MULTILINE):
            return min(map(int, sizes)) << 10
    return None


def surely_fit(count: int) -> bool:
    """Whether this many new workers would fit, even if each were as large as the trainer."""
    return count * max(WORKER_BYTES, private_bytes(os.getpid()) or 0) <= free_memory()


def require_room(missing: int, wanted: int, each: int, shared: bool = False) -> None:
    """Raise OSError unless `missing` more workers of `each` bytes fit.

    The other arguments are for the message: `wanted` is the total number of workers, and `shared`
    says whether `share_imports` is on already.
    """
    free = free_memory()
    if missing * each > free:
        fitting = max(1, (wanted - missing) + int(0.8 * free) // (each * local_ranks()))
        sharing = "" if shared or obstacle() else ", or pass share_imports=True to import only once"
        raise OSError(
            errno.ENOMEM,
            f"num_workers={wanted} does not fit into memory. One worker takes "
            f"{format_bytes(each)}, and {format_bytes(free)} is free for the {missing} that have "
            f"yet to start. Fix: set num_workers={fitting} or fewer{sharing}",
        )


def quotas(proc: Path) -> Iterator[float]:
    """The CPU limits of the process's control groups, and of the groups above them."""
    for folder in cgroups.folders("cpu", proc):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                words = " ".join((folder / name).read_text() for name in names).split()
                quota, period = map(int, words)
                if quota > 0 and period > 0:
                    yield quota / period
