"""How many CPUs this process may use, and the worker counts worth trying on them."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_MOST_WORKERS = 32  # each is an interpreter with torch in it


def default_workers(cpus: int) -> list[int]:
    most = min(cpus, _MOST_WORKERS)
    return sorted({0, most, *(1 << power for power in range(most.bit_length()))})


def usable_cpus(proc: Path = Path("/proc/self")) -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    allowed = len(affinity(0)) if affinity else os.cpu_count() or 1
    return min([allowed, *map(math.ceil, quotas(proc))])


def quotas(proc: Path) -> Iterator[float]:
    """The limits, in CPUs, of the process's control groups and of those above them."""
    with contextlib.suppress(OSError, ValueError):
        for folder in _cgroup_folders(proc):
            for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
                with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                    words = " ".join((folder / name).read_text() for name in names).split()
                    quota, period = map(int, words)
                    if quota > 0 and period > 0:
                        yield quota / period


def _cgroup_folders(proc: Path) -> Iterator[Path]:
    groups = {}  # by the type of file system that shows them
    for line in (proc / "cgroup").read_text(errors="replace").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in (proc / "mountinfo").read_text(errors="replace").splitlines():
        mount, _, source = line.partition(" - ")
        if (group := groups.get(source.partition(" ")[0])) is not None:
            root, folder = (word.replace(r"\040", " ") for word in mount.split()[3:5])
            # A container may be shown only its own group, as the top of the mount.
            inner = group.relative_to(root) if group.is_relative_to(root) else PurePosixPath()
            yield from (Path(folder, part) for part in (inner, *inner.parents))
