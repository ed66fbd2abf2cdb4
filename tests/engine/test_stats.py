import dataclasses
import os
import re
import subprocess
import sys
import time

import numpy as np
import pytest
import toys
from processes import linux

import safeloader
from safeloader._batches.timing import CpuShare
from safeloader._check.sizes import largest_parts
from safeloader._engine.stats import Timeline


def test_before_the_first_epoch():
    stats = safeloader.DataLoader([1]).stats()
    assert stats == safeloader.Stats() and "No batch" in str(stats)
    with pytest.raises(dataclasses.FrozenInstanceError):
        stats.batches = 1


@pytest.mark.parametrize(
    "workers", [{"num_workers": 0}, {"num_workers": 2}, {"persistent_workers": True}], ids=str
)
def test_it_counts_the_current_epoch(box, workers):
    box.fill(lambda index: time.sleep(0.02) or index, 11)
    loader = toys.loader(box, batch_size=4, **workers)
    for _ in range(2):
        assert [loader.stats().samples for _ in loader] == [4, 8, 11]
        stats = loader.stats()
        assert (stats.batches, stats.restarts, stats.skipped) == (3, 0, ())
        assert stats.wait_seconds > 0 and stats.startup_seconds > 0
        assert (0 < stats.worker_busy <= 1) == (stats.shared_bytes > 0) == (loader.num_workers > 0)


@pytest.mark.parametrize(
    ("figures", "verdict"),
    [
        ({"wait_seconds": 0.1}, "Loading is not the bottleneck"),
        ({"wait_seconds": 6}, "bottleneck: set num_workers"),
        ({"wait_seconds": 6, "workers": 2, "worker_busy": 0.9}, "bottleneck: add workers"),
        ({"wait_seconds": 6, "workers": 2, "worker_busy": 0.2}, "raise prefetch_factor"),
        ({"skipped": (4, 9)}, "Skipped indices: [4, 9]"),
    ],
)
def test_its_text(figures, verdict):
    assert verdict in str(safeloader.Stats(batches=5, _seconds=10.0, **figures))


def test_a_notebook_shows_its_text():
    stats = safeloader.Stats(batches=5, _seconds=10.0)
    assert repr(stats) == str(stats)


@pytest.mark.filterwarnings("ignore:Sending the dataset")
def test_slow_sending_names_the_largest_things(box, monkeypatch):
    monkeypatch.setattr("safeloader._engine.stats._SLOW_PICKLE", -1)
    sizes = {"d": 5, "b": 40, "a": 80, "c": 20, "kept": 90}
    texts = {name: [f"{n:020}" for n in range(size * 1000)] for name, size in sizes.items()}
    for name in "abcd":
        texts[name].append(len)  # a list that holds a function is pickled for each epoch
    shared = safeloader.SharedList(["x" * 1000] * 5000)
    loader = toys.loader(box.fill(**texts, array=np.zeros(1 << 20), shared=shared), num_workers=1)
    for _ in range(2):
        list(loader)
        assert re.findall(r"dataset\.(\w+) \(", str(loader.stats())) == ["a", "b", "c"]


def test_other_things_can_join_the_largest():
    parts = largest_parts({"dataset": ["x" * 1000]}, extra=[("settings.TABLE", 5000)])
    assert [path for path, _ in parts] == ["settings.TABLE", "dataset"]


def test_waits_before_the_last_worker_was_ready_count_as_start_up():
    timeline = Timeline()
    timeline.began = timeline.ready = timeline.began - 9
    timeline.waited = 5.0
    timeline.note_ready(time.time())
    assert timeline.waited == 0 and timeline.startup >= 9


@linux
@pytest.mark.skipif(not os.path.exists("/proc/self/schedstat"), reason="this kernel does not tell")
def test_time_in_the_queue_for_a_cpu_is_wanted_and_sleep_is_not():
    def wanted_over_used(work):
        """Return the seconds of CPU that `work` wanted, less those that it got."""
        share, began, used = CpuShare(), time.perf_counter(), time.process_time()
        share.begin(began)
        work()
        return share.end(began, 1000.0) - (time.process_time() - used)

    def compute():
        until = time.thread_time() + 0.3
        while time.thread_time() < until:
            pass

    assert wanted_over_used(lambda: time.sleep(1)) < 0.5
    cpus = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cpus)})  # the rival inherits this, and so takes half of the CPU
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as rival:
        try:
            assert wanted_over_used(compute) > 0.1
        finally:
            rival.kill()
            os.sched_setaffinity(0, cpus)
