"""`verify=N` names a difference between a worker and a fork, and changes nothing else."""

import multiprocessing
import os
import pickle
import random
import sqlite3
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
import toys
from torch.utils import data

import safeloader
from safeloader import PicklabilityError, SafeLoaderWarning

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="verify= forks only on Linux")
NOISE = np.random.default_rng(0)
CALLS = 0


class Restless:
    """Reading it changes all that can be changed."""

    reads = 0

    def __init__(self):
        self.array, self.tensor, self.cache = np.zeros(4), torch.zeros(4), {}

    def __len__(self):
        return 4

    def __getitem__(self, index):
        global CALLS
        CALLS += 1
        Restless.reads += 1
        self.array[index] += 1
        self.tensor[index] += 1
        cached = self.cache.setdefault(index, torch.rand(()).item())
        return cached, self.array[index], self.tensor[index].item()


def origin():
    """The same in the trainer and its forks, and another in a worker."""
    return Path("/proc/self/cmdline").read_text()


def is_in_fork():
    return not multiprocessing.parent_process()


def drawing(index):
    return NOISE.random()


def test_the_batches_and_the_trainer_are_as_without_it():
    def run(verify):
        toys.seed(0)
        dataset = Restless()
        loader = toys.loader(dataset, num_workers=1, batch_size=2, shuffle=True, verify=verify)
        batches = [toys.plain(batch) for _ in range(2) for batch in loader]
        assert ("Verified: the first 3 samples" in str(loader.stats())) == bool(verify)
        return batches, torch.rand(()), np.random.rand(), dataset.cache, CALLS, Restless.reads

    assert run(0) == run(3)


@pytest.mark.filterwarnings("ignore::safeloader.SafeLoaderWarning")
def test_a_global_generator_is_put_back(box):
    before = NOISE.bit_generator.state
    list(toys.loader(box.fill(drawing, 2), num_workers=1, verify=2))
    assert NOISE.bit_generator.state == before


@pytest.mark.slow
def test_a_difference_is_raised_in_each_epoch(box):
    box.fill(lambda index: {"x": 0, "origin": origin() if index == 1 else ""})
    loader = toys.loader(box, num_workers="auto", verify=2)
    for _ in range(2):
        with pytest.raises(PicklabilityError, match=r"batches\[1\]\['origin'\]") as caught:
            list(loader)
        assert [each.kind for each in caught.value.report.findings] == ["different-sample"]


def test_a_peek_at_one_batch_leaves_the_rest_to_the_next_epoch(box):
    loader = toys.loader(box.fill(lambda index: origin() * (index == 9)), num_workers=1, verify=10)
    next(iter(loader))
    with pytest.raises(PicklabilityError, match=r"batches\[9\]"):
        list(loader)


class Cached:
    def __init__(self):
        self.cache = safeloader.SharedCache()

    def __len__(self):
        return 2

    def __getitem__(self, index):
        if index not in self.cache:
            self.cache[index] = origin()
        return self.cache[index]


def test_a_shared_cache_hides_no_difference_and_gets_nothing_from_a_fork():
    dataset = Cached()
    with pytest.raises(PicklabilityError, match=r"batches\[0\]"):
        list(toys.loader(dataset, num_workers=1, verify=2))
    assert origin() not in dataset.cache.values()


def test_a_batch_of_local_classes_is_compared_by_its_fields(box):
    class Batch:
        def __init__(self, rows):
            self.rows, self.itself = rows, self

    loader = toys.loader(box.fill(), collate_fn=Batch, verify=2)
    assert {type(batch) for batch in loader} == {Batch} and "Verified" in str(loader.stats())
    with pytest.raises(PicklabilityError, match=r"batches\[0\]\.rows\[0\]"):
        list(toys.loader(box.fill(lambda _: origin()), collate_fn=Batch, verify=2))


def test_the_forks_change_no_file_and_leave_nothing_behind(box, tmp_path, monkeypatch):
    def read(index):
        with open(tmp_path / "log", "a") as log:
            log.write(str(index))
        torch.save(index, tmp_path / f"{os.getpid()}.pt")
        return index

    (tmp_path / "temporary").mkdir()
    loader = toys.loader(box.fill(read, 3), num_workers=1, verify=99)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    assert len(list(loader)) == 3 and "Verified: the first 3" in str(loader.stats())
    assert (tmp_path / "log").read_text() == "012" and len([*tmp_path.glob("*.pt")]) == 1
    assert not [*tmp_path.glob("temporary/safeloader-verify-*")]
    own = psutil.Process()
    assert not [x for x in own.children() if x.is_running() and is_fork_of(x, own)]


def is_fork_of(child, parent):
    return child.status() != psutil.STATUS_ZOMBIE and child.cmdline() == parent.cmdline()


def test_a_managers_queue_is_not_used_up(box):
    with multiprocessing.get_context("spawn").Manager() as manager:
        queue = manager.Queue()
        for item in range(20):
            queue.put(item)
        loader = toys.loader(box.fill(lambda _: queue.get(), 2), num_workers=1, verify=2)
        with pytest.warns(SafeLoaderWarning, match="could use samples up"):
            assert toys.outcomes(loader) == [[0], [1]]


@pytest.mark.parametrize(
    ("read", "reason"),
    [
        (lambda _: os.getpid(), "differs between two forks"),
        (lambda _: random.Random().random() < 0.1, "without a seed"),
        (lambda _: np.random.default_rng().random() < 0.1, "without a seed"),
        (lambda _: time.sleep(99 * (is_in_fork())) or 0, "no batch in 2 s"),
        (lambda _: is_in_fork() and sqlite3.connect("a.db") and 0, r"py:\d+ would open a file"),
        (lambda _: os._exit(1) if is_in_fork() else 0, "died"),
    ],
)
def test_a_doubt_is_a_warning_with_its_reason(box, read, reason):
    loader = toys.loader(box.fill(read, 2), num_workers=1, verify=2, timeout=2)
    with pytest.warns(SafeLoaderWarning, match=f"Not verified.*{reason}"):
        assert len(list(loader)) == 2


def test_a_doubt_about_the_last_batch_is_a_warning_too(box):
    loader = toys.loader(box.fill(lambda _: 1 // is_in_fork(), 1), num_workers=1, verify=1)
    with pytest.warns(SafeLoaderWarning, match="Not verified.*failed in a worker"):
        assert [*map(type, toys.outcomes(loader))] == [ZeroDivisionError]


def test_a_generator_that_is_seeded_for_each_sample_is_no_doubt(box):
    box.fill(lambda n: (np.random.RandomState(n).rand(), random.Random(n).random()))
    loader = toys.loader(box, verify=2)
    assert len(list(loader)) == 12 and "Verified" in str(loader.stats())


def test_without_a_fork_it_points_to_the_probe(box, monkeypatch):
    monkeypatch.setattr(
        "safeloader._engine.verify.reference.sys", type("sys", (), {"platform": "win32"})
    )
    with pytest.warns(SafeLoaderWarning, match=r"Not verified.*safeloader check --probe"):
        assert len(list(toys.loader(box.fill(), verify=2))) == 12


def test_a_sample_that_fails_in_both_is_left_to_the_epoch(box):
    loader = toys.loader(box.fill(lambda index: 1 // index, 3), verify=2, max_skipped=1)
    with pytest.warns(SafeLoaderWarning) as caught:
        assert toys.outcomes(loader) == [[1], [0]]
    assert "Not verified" in str(caught[0].message) and "Not verified" in str(loader.stats())


def test_a_stream_under_install(stream):
    with safeloader.install(verify=20, pickling="quiet") as installation:
        loader = data.DataLoader(stream.fill(length=5), num_workers=1, persistent_workers=True)
        assert [toys.outcomes(loader) for _ in range(2)] == [[[0], [1], [2], [3], [4]]] * 2
    assert "the first 5 samples" in str(installation.stats(loader))


class Fed(data.IterableDataset):
    def __init__(self):
        self.queue = safeloader.get_context().Queue()
        for item in (1, 2, None):
            self.queue.put(item)

    def __iter__(self):
        return iter(self.queue.get, None)


def test_a_queue_is_not_used_up():
    with pytest.warns(SafeLoaderWarning, match="could use samples up"):
        assert toys.outcomes(toys.loader(Fed(), num_workers=1, verify=2)) == [[1], [2]]


def test_without_workers_there_is_nothing_to_compare(box):
    reads = []
    list(toys.loader(box.fill(lambda index: reads.append(index) or 0, 2), num_workers=0, verify=2))
    assert reads == [0, 1]


@pytest.mark.parametrize("wrong", [-1, True, "all"])
def test_it_must_be_a_count(wrong):
    with pytest.raises((TypeError, ValueError), match=r"verify=.*Fix"):
        safeloader.DataLoader([0], verify=wrong)


class OwnMethod(safeloader.DataLoader):
    def verify(self):
        return "own"


def test_a_subclass_keeps_its_own_verify():
    loader = pickle.loads(pickle.dumps(OwnMethod([0])))
    assert loader.verify() == "own" and len(list(loader)) == 1
