"""The usable CPUs, which bound the default worker counts."""

import os

import psutil
import pytest

from safeloader._engine import limits
from safeloader._machine import cgroups, resources


@pytest.mark.parametrize(
    ("count", "sweep"),
    [(1, [0, 1]), (2, [0, 1, 2]), (6, [0, 1, 2, 4, 6]), (192, [0, 1, 2, 4, 8, 16, 32])],
)
def test_default_sweep(count, sweep):
    assert limits.default_workers(count) == sweep


V1 = "4:memory:/other\n3:cpu,cpuacct:/pod/box", "cgroup cgroup rw,cpu,cpuacct"
V2 = "0::/pod/box", "cgroup2 cgroup2 rw"
PERIOD = {"cpu.cfs_period_us": "100000\n", "pod/box/cpu.cfs_period_us": "100000\n"}


@pytest.mark.skipif(os.name == "nt", reason="control groups have POSIX paths")
@pytest.mark.parametrize(
    ("version", "root", "files", "expected"),
    [
        (V2, "/", {"pod/box/cpu.max": "50000 100000\n"}, [0.5]),
        (V2, "/", {"pod/box/cpu.max": "max 100000\n", "pod/cpu.max": "100000 100000\n"}, [1]),
        (V2, "/", {"pod/other/cpu.max": "50000 100000\n"}, []),
        (V2, "/elsewhere", {"cpu.max": "25000 100000\n"}, [0.25]),
        (V2, "/", {"cpu.max": "nonsense"}, []),
        (V1, "/", {**PERIOD, "pod/box/cpu.cfs_quota_us": "80000\n"}, [0.8]),
        (V1, "/pod/box", {**PERIOD, "cpu.cfs_quota_us": "100000\n"}, [1]),
        (V1, "/", {**PERIOD, "cpu.cfs_quota_us": "-1\n"}, []),
    ],
)
def test_container_quotas(tmp_path, version, root, files, expected):
    for name, text in files.items():
        (tmp_path / "fs" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "fs" / name).write_text(text)
    (tmp_path / "cgroup").write_text(version[0] + "\n")
    mounts = f"1 0 8:1 / / rw - ext4 disk rw\n2 1 0:2 {root} {tmp_path}/fs rw shared:4 - "
    (tmp_path / "mountinfo").write_text(mounts + version[1] + "\n")
    assert list(cgroups.cpu_quotas(tmp_path)) == expected
    assert resources.usable_cpus(tmp_path) == (
        1 if expected else resources.usable_cpus(tmp_path / "none")
    )


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="no affinity here")
def test_affinity():
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(before)})
    try:
        assert resources.usable_cpus() == 1
    finally:
        os.sched_setaffinity(0, before)


def test_the_machines_memory():
    installed, free = resources.total_memory(), resources.free_memory()
    assert 0 < free < installed == pytest.approx(psutil.virtual_memory().total, rel=0.01)
