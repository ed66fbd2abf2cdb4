"""Workers inherit the trainer's files by number, but only for code that may use a descriptor."""

import mmap
import os
import sys

import pytest
from sending import in_worker

from safeloader._snapshot.handles.descriptors import files_to_inherit

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="descriptors are not inherited")

READERS = {
    "pread": lambda number: os.pread(number, 3, 0),
    "read": lambda number: os.read(number, 3),
    "nested": lambda number: b"".join(os.read(number, 1) for _ in range(3)),
    "fstat": lambda number: b"one"[: os.fstat(number).st_size],
    "mmap": lambda number: mmap.mmap(number, 0, access=mmap.ACCESS_READ)[:3],
    "open": lambda number: open(number, "rb", closefd=False).read(3),
}


@pytest.fixture
def number(tmp_path):
    (tmp_path / "a").write_bytes(b"one")
    with open(tmp_path / "a", "rb") as file:
        yield file.fileno()


@pytest.mark.parametrize("name", READERS)
def test_code_that_reads_a_descriptor_gets_the_open_files(name, number):
    first, second = (files_to_inherit([READERS[name].__code__]) for _ in range(2))
    assert number in [each.descriptor for each in first]
    assert [*map(id, first)] == [*map(id, second)], "a second epoch would need new workers"


def test_ordinary_code_gets_none(number):
    read = lambda name: open(os.path.join("data", name)).read()
    map_file = lambda file: mmap.mmap(file.fileno(), 0)
    assert files_to_inherit([read.__code__, map_file.__code__]) == []


@pytest.mark.parametrize("name", ["pread", "mmap", "open"])
def test_a_worker_reads_the_trainers_file(box, name, number):
    assert in_worker(box, READERS[name], number) == b"one"
