"""Works out how many workers fit into this rank's share of the CPUs and the memory.

It also words the advice to use `share_imports`, for workers that are large or slow to start.
"""

from __future__ import annotations

import errno
import os

from safeloader._importer.shared_imports import obstacle, shared_imports
from safeloader._machine.ranks import local_ranks
from safeloader._machine.resources import free_memory, private_bytes, total_memory, usable_cpus
from safeloader._transport.memory import format_bytes

MOST_WORKERS = 32  # each is an interpreter with torch in it
WORKER_BYTES = 400 << 20  # the memory of a spawned worker that holds a small dataset
FORKED_WORKER_BYTES = 32 << 20  # of such a worker with `share_imports`
LEAST_WORKER_BYTES = 128 << 20  # assumed if the system cannot measure a worker's memory
_MUCH_MEMORY = 0.25  # of the machine's


def default_workers(cpus: int) -> list[int]:
    """The numbers of workers that are worth measuring on this many CPUs."""
    most = min(cpus, MOST_WORKERS)
    return sorted({0, most, *(1 << power for power in range(most.bit_length()))})


def share_of_cpus() -> int:
    """The number of workers that this rank's share of the CPUs allows.

    It is the same on each rank of a machine. That matters, because a stream is sharded by it.
    """
    cpus = usable_cpus()
    if str(cpus) != os.environ.get("SLURM_CPUS_PER_TASK") or "LOCAL_WORLD_SIZE" in os.environ:
        # Divide the CPUs among the ranks, unless Slurm has given each rank its own already.
        cpus //= local_ranks()
    by_memory = total_memory() // (2 * local_ranks() * WORKER_BYTES)
    return max(1, min(cpus, MOST_WORKERS, by_memory))


def usual_worker_bytes(shared: bool) -> int:
    """The memory that a worker is taken to need until one has been measured."""
    return FORKED_WORKER_BYTES if shared and shared_imports().is_possible else WORKER_BYTES


def room_for_workers(each: int) -> int:
    """How many more workers of this many bytes fit into half of this rank's free memory."""
    return free_memory() // (2 * local_ranks() * each)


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


def memory_finding(size: int) -> str:
    """Return a sentence if workers take much of the machine's memory, and otherwise "".

    `size` is the bytes that one rank's workers hold. Every rank on the machine is taken to hold as
    much.
    """
    total, installed = size * local_ranks(), total_memory()
    if total <= _MUCH_MEMORY * installed:
        return ""
    return f"Workers hold {format_bytes(total)} of the machine's {format_bytes(installed)}."


def with_fix(findings: list[str]) -> str:
    """Join the findings and add the advice to use `share_imports`. With no finding, return ""."""
    fix = (
        "Each worker imports every library for itself. Fix: pass share_imports=True, or use "
        "`safeloader run --share-imports`."
    )
    return " ".join([*filter(None, findings), fix]) if any(findings) else ""
