"""Reads how many CPUs and how much memory there are, and what a process is using."""

from __future__ import annotations

import contextlib
import ctypes
import math
import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path

from safeloader._machine import cgroups


def usable_cpus(proc: Path = cgroups.SELF) -> int:
    """The CPUs that this process may use, given its affinity and its container's quota."""
    affinity = getattr(os, "sched_getaffinity", None)
    allowed = len(affinity(0)) if affinity else os.cpu_count() or 1
    return min([allowed, *map(math.ceil, cgroups.cpu_quotas(proc))])


if sys.platform == "win32":

    def total_memory() -> int:
        """The bytes of memory that this machine has."""
        return _memory_status()[1]

    def free_memory() -> int:
        """The bytes that are free, and that also fit under the commit limit."""
        _, _, free, _, uncommitted = _memory_status()
        return min(free, uncommitted)

    def _memory_status() -> list[int]:
        status = (ctypes.c_uint64 * 8)(64)  # a MEMORYSTATUSEX, whose first word gives its size
        ctypes.WinDLL("kernel32").GlobalMemoryStatusEx(status)
        return list(status[:5])

else:

    def total_memory() -> int:
        """The bytes of memory that this machine has."""
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

    def free_memory() -> int:
        """The bytes that are free on this machine, or inside its container's limit.

        Where that cannot be read, as on macOS, half of the machine's memory counts as free.
        """
        spare = cgroups.spare_memory(with_swap=False)
        return total_memory() // 2 if spare is None else min(spare, total_memory())


def private_bytes(pid: int) -> int | None:
    """The memory that a process has to itself, not counting files. None except on Linux."""
    with contextlib.suppress(OSError):
        text = Path(f"/proc/{pid}/smaps_rollup").read_text()
        if sizes := re.findall(r"^(?:Pss_Anon|Private_Dirty):\s*(\d+)", text, re.MULTILINE):
            return min(map(int, sizes)) << 10
    return None


def queued_seconds(thread: str = "/proc/thread-self") -> float:
    """Return how long a thread has been ready to run but had no CPU, or 0 except on Linux.

    `thread` is the thread's folder in /proc.
    """
    if sys.platform == "linux":
        with (
            contextlib.suppress(OSError, ValueError, IndexError),
            open(f"{thread}/schedstat", "rb", buffering=0) as file,
        ):
            return int(file.read(128).split()[1]) / 1e9
    return 0.0


def birth_of(pid: int) -> int | None:
    """When a process started, in clock ticks since boot, or None if it has ended. It needs Linux.

    A pid may be used again, but not with the same time of birth.
    """
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            fields = file.read().rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return None
    return int(fields[19]) if fields and fields[0] not in (b"Z", b"X") else None


def open_descriptors() -> dict[int, os.stat_result]:
    """Return the `stat` of each file descriptor that this process has open, by its number."""
    numbers: Iterable[int] = range(256)
    with contextlib.suppress(OSError):
        numbers = [*map(int, os.listdir("/dev/fd"))]
    found = {}
    for number in numbers:
        with contextlib.suppress(OSError):
            found[number] = os.fstat(number)
    return found
