"""Reads the limits that a container, or the machine, sets for this process on Linux.

A container's limits are those of its control groups. Each group is a folder of small files, and a
process is bound by its own group and by every group above it. /proc/self/cgroup names the process's
groups, and /proc/self/mountinfo says where their folders are. There are two versions of control
groups, whose files have different names, and one machine may use both.

A file that is missing or cannot be read counts as no limit, so on other systems nothing is found.
Tests pass a made-up folder as `proc`, in place of /proc/self.

A worker imports this module before torch, so it must import neither torch nor NumPy.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

SELF = Path("/proc/self")

# Each pair names the files that hold a limit and the amount in use. The first pair is for memory.
# The second is for swap in version 2, and for memory and swap together in version 1.
_VERSION_2 = ("memory.max", "memory.current"), ("memory.swap.max", "memory.swap.current")
_VERSION_1 = (
    ("memory.limit_in_bytes", "memory.usage_in_bytes"),
    ("memory.memsw.limit_in_bytes", "memory.memsw.usage_in_bytes"),
)
# These lines of memory.stat count caches, which Linux frees before it kills a process.
_CACHE_2 = "active_file", "inactive_file", "slab_reclaimable"
_CACHE_1 = "total_active_file", "total_inactive_file"


def cpu_quotas(proc: Path = SELF) -> Iterator[float]:
    """The CPU limits of the process's control groups, and of the groups above them."""
    for folder in _folders("cpu", proc):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                words = " ".join((folder / name).read_text() for name in names).split()
                quota, period = map(int, words)
                if quota > 0 and period > 0:
                    yield quota / period


def spare_memory(proc: Path = SELF, with_swap: bool = True) -> int | None:
    """Return how many more bytes this process could take before it is killed, or None if unknown.

    That is the least of what the machine has left and what each control group has left. A group's
    figure errs on the high side, because all of its caches count as free.

    The machine's figure is MemAvailable, and is not worked out from other lines of /proc/meminfo.
    Sandboxes such as gVisor and lxcfs make that file up, and its lines need not add up there.
    """
    machine = {name: kib << 10 for name, kib in _table(proc.parent / "meminfo").items()}
    swap = machine.get("SwapFree:", 0) if with_swap else 0
    spare = [machine["MemAvailable:"] + swap] if "MemAvailable:" in machine else []
    for folder in _folders("memory", proc):
        for (memory, second), cache in ((_VERSION_2, _CACHE_2), (_VERSION_1, _CACHE_1)):
            if (room := _room(folder, *memory)) is not None:
                more = _room(folder, *second)
                if more is not None and cache is _CACHE_1:
                    more -= room  # this leaves the room in swap alone
                counts = _table(folder / "memory.stat")
                room += sum(counts.get(name, 0) for name in cache)
                spare.append(room + (swap if more is None else min(swap, more)))
    return max(0, min(spare)) if spare else None


def _folders(controller: str, proc: Path) -> Iterator[Path]:
    """Yield the folders of this process's control groups, and of every group above them.

    `controller` is the resource whose limits are wanted: "cpu" or "memory".
    """
    with contextlib.suppress(OSError, ValueError):
        groups = {}  # the process's group in each version, by that version's type of file system
        for line in (proc / "cgroup").read_text(errors="replace").splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
        for line in (proc / "mountinfo").read_text(errors="replace").splitlines():
            mount, _, source = line.partition(" - ")
            kind, options = source.partition(" ")[0], source.rpartition(" ")[2].split(",")
            if kind in groups and (kind == "cgroup2" or controller in options):
                group = groups[kind]
                root, folder = (word.replace(r"\040", " ") for word in mount.split()[3:5])
                # A container may be shown only its own group, as the top of the mount.
                inner = group.relative_to(root) if group.is_relative_to(root) else PurePosixPath()
                yield from (Path(folder, part) for part in (inner, *inner.parents))


def _room(folder: Path, limit: str, usage: str) -> int | None:
    """Return a group's limit less the amount in use, or None if the group sets no such limit."""
    try:
        return int((folder / limit).read_text()) - int((folder / usage).read_text())
    except (OSError, ValueError):  # there is no such file, or the limit is "max"
        return None


def _table(path: Path) -> dict[str, int]:
    """Read a file whose lines each start with a name and a number, and return the numbers."""
    with contextlib.suppress(OSError, ValueError):
        lines = map(str.split, path.read_text().splitlines())
        return {name: int(number) for name, number, *_ in lines}
    return {}
