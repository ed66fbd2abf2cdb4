"""`benchmark()`, from start to end."""

import itertools
import math
import multiprocessing
import random
import sys
import time
import types

import numpy as np
import pytest
import torch
from programs import run_script, write
from torch.utils import data

import safeloader
from safeloader._bench import benchmark, measuring, obstacles

pytestmark = pytest.mark.slow


def quick(subject, **options):
    return safeloader.benchmark(subject, **{"workers": [0], "seconds": 0.05, **options})


class Noisy:
    """Draws from every generator, and opens a handle on first use."""

    def __init__(self):
        self.rng, self.handle = np.random.default_rng(0), None

    def __len__(self):
        return 50

    def __getitem__(self, index):
        self.handle = self.handle or (x for x in ())
        return random.random() + np.random.rand() + torch.rand(1) + self.rng.random()


class Turning:
    epoch = 0

    def __iter__(self):
        self.epoch += 1
        return iter(np.roll(range(50), self.epoch).tolist())


@pytest.mark.parametrize("kind", [data.DataLoader, safeloader.DataLoader])
@pytest.mark.parametrize(
    "ordering",
    [
        lambda: {"shuffle": True},
        lambda: {"shuffle": True, "generator": torch.Generator().manual_seed(1)},
        lambda: {"sampler": data.RandomSampler(range(50), generator=torch.Generator())},
        lambda: {"batch_sampler": data.BatchSampler(Turning(), 5, False)},
    ],
)
def test_training_goes_on_as_if_nothing_had_been_measured(kind, ordering):
    def epoch(measured):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        loader = kind(Noisy(), **ordering())
        if measured:
            quick(loader)
        assert loader.dataset.handle is None
        return torch.cat(list(loader)).tolist(), list(loader.batch_sampler)

    assert epoch(measured=True) == epoch(measured=False)


class Endless(data.IterableDataset):
    def __iter__(self):
        return itertools.count()


class Slow:
    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        time.sleep(0.06)
        return index


@pytest.mark.parametrize(
    ("dataset", "arguments", "size"),
    [
        ([1, 2, 3], {"batch_size": 8}, 3),
        (Endless(), {"batch_size": 8}, 8),
        (data.DataLoader(Endless(), batch_size=None), {}, 1),
        (range(100), {"prefetch_factor": 4, "persistent_workers": True, "timeout": 5}, 1),
        (data.DataLoader(range(100), batch_size=2), {"batch_size": 10, "device": "cpu"}, 10),
    ],
)
def test_datasets_of_every_kind(dataset, arguments, size):
    [row] = quick(dataset, **arguments).rows
    assert row.samples == size * row.batches > 0
    assert 0 < row.median_wait_seconds <= row.p99_wait_seconds
    assert min(row.cold_start_seconds, row.later_start_seconds, row.memory_bytes) > 0


def test_slow_samples_take_the_fewest_batches():
    assert quick(Slow()).rows[0].batches == 2


def test_a_huge_dataset_is_not_shuffled_whole():
    result = quick(data.DataLoader(range(10**12), batch_size=4, shuffle=True))
    assert result.batch_size == 4 and "drawn with replacement" in result.notes[0]


class Once(data.IterableDataset):
    def __init__(self, count):
        self.items = iter(range(count))

    def __iter__(self):
        return self.items


@pytest.mark.parametrize(
    ("subject", "options", "kind", "words"),
    [
        ([], {}, ValueError, "gives no batch"),
        ([1], {"batch_size": 2, "drop_last": True}, ValueError, "gives no batch"),
        (Once(0), {}, ValueError, "gives no batch"),
        (Once(2), {}, ValueError, "no batch in epoch 2"),
        ("data.py:train", {}, TypeError, "not a str"),
        (iter([1]), {}, TypeError, "not a list_iterator"),
        ([1], {"sampler": iter([0])}, TypeError, "would use up"),
        ([1], {"workers": []}, ValueError, "workers="),
        ([1], {"workers": [2, -1]}, ValueError, "workers="),
        ([1], {"workers": [0, "all"]}, TypeError, "workers="),
        ([1], {"workers": "0,2"}, TypeError, "workers="),
        ([1], {"seconds": 0}, ValueError, "seconds=0"),
        ([1], {"seconds": math.inf}, ValueError, "seconds=inf"),
        ([1], {"step_ms": "5"}, TypeError, "step_ms='5'"),
        ([1], {"num_workers": 2}, TypeError, "chooses num_workers"),
        (data.DataLoader([1], batch_sampler=[[0]]), {"batch_size": 2}, ValueError, "of its own"),
    ],
)
def test_bad_calls(subject, options, kind, words):
    with pytest.raises(kind, match=f"{words}.* Fix: "):
        quick(subject, **options)


def test_the_loader_checks_its_own_arguments():
    with pytest.raises(TypeError, match="batchsize"):
        quick([1], batchsize=2)
    with pytest.raises(ValueError, match="num_samples=0"):
        quick([], shuffle=True)


def test_an_error_in_the_dataset_is_raised_and_leaves_no_worker():
    before = set(multiprocessing.active_children())
    with pytest.raises(KeyError):
        quick({"no index": 0}, workers=1)
    assert set(multiprocessing.active_children()) <= before


def test_threads_are_recommended_for_a_dataset_that_waits():
    result = quick(Slow(), batch_size=2)
    assert result.recommended_threads == result.to_dict()["recommended_threads"] == 2
    assert "Try fetch_threads=2" in str(result).splitlines()[-1]


def test_a_loader_with_auto_gets_a_row_of_its_own(monkeypatch):
    monkeypatch.setattr(benchmark, "default_workers", lambda cpus: [0])
    monkeypatch.setattr(measuring, "_MOST_TUNING_SECONDS", 0.3)
    loader = safeloader.DataLoader(range(1000), 10, num_workers="auto")
    fixed, tuned = quick(loader, workers=None).rows
    assert (fixed.loader, tuned.loader) == ("safeloader", "safeloader auto")
    assert type(tuned.workers) is int and tuned.samples == 10 * tuned.batches > 0


def test_a_script_that_spawn_must_not_run_again(monkeypatch, tmp_path):
    script = write(tmp_path / "train.py", "import safeloader\nsafeloader.benchmark([1])\n")
    main = types.ModuleType("__main__")
    main.__file__ = str(script)
    monkeypatch.setitem(sys.modules, "__main__", main)
    assert "under a `__main__` guard" in obstacles.obstacle("spawn", [1], {}, 60)


COMPARISON = """
import multiprocessing, os, psutil, sys, torch, safeloader
from safeloader._bench.obstacles import obstacle

class Pids(torch.utils.data.Dataset):
    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        return os.getpid()

def note_pid(worker):
    with open("pids", "a") as file:
        ours = "VECLIB_MAXIMUM_THREADS" in os.environ
        print(os.getpid(), len(psutil.Process(os.getppid()).children()), int(ours), file=file)

if __name__ == "__main__":
    loader = safeloader.DataLoader(Pids(), 4, num_workers=1, worker_init_fn=note_pid)
    warm = next(iter(loader))[0].item()
    wider = safeloader.DataLoader(Pids(), num_workers=3)  # the pool keeps workers ready for it
    os.remove("pids")
    can_share = sys.platform == "linux"
    with safeloader.install(num_workers=2):
        result = safeloader.benchmark(loader, workers=[0, 1], seconds=0.1, compare=True)
    rows = {(row.loader, row.workers): row for row in result.rows}
    assert [row.workers for row in result.rows] == [0, 1, 1, 1, *[1] * can_share]
    assert (("safeloader shared", 1) in rows) == can_share
    assert not multiprocessing.active_children()
    assert multiprocessing.get_start_method(allow_none=True) is None
    seen = [[*map(int, line.split())] for line in open("pids")]
    assert all(pid != warm and children <= 2 for pid, children, _ in seen), seen  # and the tracker
    # torch's rows are torch's
    assert len({pid for pid, _, ours in seen if ours}) == 1 + can_share, seen
    for (name, _), row in rows.items():
        if name != "torch fork" or hasattr(os, "fork"):
            assert row.error is None and row.samples == 4 * row.batches > 0, row
    assert rows["safeloader", 1].memory_bytes > rows["safeloader", 0].memory_bytes
    assert loader.num_workers == 1 and loader.stats().batches == 1

    class Guarded(Pids):
        pass

    dataset = Guarded()
    dataset.ballast = bytes(2**22)  # more than a pipe holds
    assert "Guarded" in obstacle("spawn", dataset, {}, 60)
    print("OK")
"""


def test_rows_are_cold_and_alone_beside_torchs_loaders(tmp_path):
    assert run_script(tmp_path, COMPARISON).stdout == "OK\n"
