"""A lack of memory or disk space is an error with advice, and never a crash."""

import errno
import os
import sys

import numpy as np
import pytest
from loopback import Loopback

from safeloader._machine import cgroups
from safeloader._transport import backends, slots
from safeloader._transport.memory import MemoryMap, SharedFile, explaining_shortage

MIB = 1 << 20
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="control groups are Linux's")
# As under gVisor or lxcfs, the memory in use seems to be more than there is.
MEMINFO = "MemTotal: 10 kB\nMemAvailable: 7 kB\nAnonPages: 90 kB\nShmem: 1 kB"
V1 = "4:memory:/pod/box\n3:cpu:/other", "cgroup cgroup rw,memory"
V2 = "0::/pod/box", "cgroup2 cgroup2 rw"
LIMITED_2 = {"pod/box/memory.max": 900, "pod/box/memory.current": 800}
LIMITED_1 = {"pod/box/memory.limit_in_bytes": 900, "pod/box/memory.usage_in_bytes": 800}
BOTH_1 = {"pod/box/memory.memsw.limit_in_bytes": 950, "pod/box/memory.memsw.usage_in_bytes": 800}


@linux_only
@pytest.mark.parametrize(
    ("version", "files", "swap", "expected"),
    [
        (V2, {}, 0, 7 << 10),
        (V2, {**LIMITED_2, "pod/box/memory.max": "max"}, 1, 8 << 10),
        (V2, LIMITED_2, 0, 100),
        (
            V2,
            {**LIMITED_2, "pod/box/memory.stat": "shmem 9\nactive_file 30\ninactive_file 4"},
            0,
            134,
        ),
        (V2, {**LIMITED_2, "pod/memory.max": 1000, "pod/memory.current": 990}, 0, 10),
        (V2, LIMITED_2, 1, 1124),
        (V2, {**LIMITED_2, "pod/box/memory.swap.max": 0, "pod/box/memory.swap.current": 0}, 1, 100),
        (V1, {**LIMITED_1, "pod/box/memory.stat": "total_inactive_file 20"}, 0, 120),
        (V1, {**LIMITED_1, **BOTH_1}, 1, 150),
    ],
)
def test_spare_memory(version, files, swap, expected, tmp_path):
    proc = tmp_path / "proc" / "self"
    for path, text in {
        **{tmp_path / "fs" / name: text for name, text in files.items()},
        proc / "cgroup": version[0],
        proc / "mountinfo": f"2 1 0:2 / {tmp_path}/fs rw shared:4 - {version[1]}",
        proc.parent / "meminfo": f"{MEMINFO}\nSwapFree: {swap} kB",
    }.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")
    assert cgroups.spare_memory(proc) == expected
    assert cgroups.spare_memory(tmp_path / "none" / "self") is None


@pytest.mark.skipif(not backends.uses_memfd(), reason="only a memfd counts against the limit")
def test_more_than_the_limit_is_refused_before_any_page_is_taken():
    file = SharedFile(2 * cgroups.spare_memory() + (1 << 30))
    with pytest.raises(OSError, match=r"is left under .* limit\. Fix: .*held twice") as caught:
        file.write(0, memoryview(b"first piece"))
    assert caught.value.errno == errno.ENOMEM and os.fstat(file.handle).st_blocks == 0


@pytest.mark.skipif(sys.platform == "win32", reason="a section is claimed whole")
def test_pages_are_claimed_where_the_system_has_no_call_for_it(monkeypatch):
    def unsupported(*arguments):
        raise OSError(errno.EOPNOTSUPP, "not supported")

    monkeypatch.setenv("SAFELOADER_MEMORY", "files")
    monkeypatch.setattr(os, "posix_fallocate", unsupported, raising=False)
    file = SharedFile(8 * MIB)
    file.write(3 * MIB + 5, memoryview(b"kept"))
    file.reserve(MIB, 2 * MIB + 5)
    assert os.fstat(file.handle).st_blocks * 512 >= 2 * MIB
    assert MemoryMap(file).buffer[3 * MIB + 5 : 3 * MIB + 9] == b"kept"


@pytest.mark.parametrize("size", [0, 5 * MIB])
def test_the_commit_limit_of_windows(size):
    error = OSError(errno.EINVAL, "The paging file is too small for this operation to complete.")
    error.winerror = 1455
    words = r"too small .*1455.*each worker in full.*Fix: enlarge the paging file.*num_workers"
    with pytest.raises(OSError, match=words) as caught, explaining_shortage(size):
        raise error
    assert caught.value.errno == errno.ENOMEM and ("5 MiB" in str(caught.value)) == bool(size)


@pytest.mark.parametrize("size", [40_000, 3 * MIB, 37 * MIB])
def test_segments_that_are_charged_in_full_are_sized_to_need(size, monkeypatch):
    monkeypatch.setattr(slots, "_IS_SPARSE", False)
    link = Loopback()
    kept = [link.send(np.zeros(size, np.uint8)) for _ in range(4)]
    charged = sum(segment.file.size for segment in link.arena._segments)
    assert len(kept) * size <= charged <= max(MIB, 1.35 * len(kept) * size)
