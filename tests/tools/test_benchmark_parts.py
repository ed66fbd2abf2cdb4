"""The parts of the benchmark that need no worker."""

import dataclasses
import itertools
import json
import mmap
import time

import numpy as np
import psutil
import pytest
import torch
from cudasim import needs_gpu
from torch.utils import data

import safeloader
from safeloader._bench.benchmark import Settings
from safeloader._bench.measuring import run_round
from safeloader._bench.obstacles import obstacle
from safeloader._bench.results import Row, advice_on_starting, recommend_threads, recommend_workers
from safeloader._bench.streams import OurStream, TorchStream, large_arrays, touch


@pytest.mark.parametrize(
    ("figures", "words"),
    [
        ({"cold_start_seconds": 4.0}, "Starting 2 workers takes 4.0 s"),
        ({"memory_bytes": 1 << 50}, "Workers hold"),
        ({"cold_start_seconds": 4.0, "later_start_seconds": 3.5}, None),  # a slow first batch
    ],
)
def test_costly_workers_are_told_to_share_imports(figures, words):
    advice = advice_on_starting([Row("safeloader", 2, **figures)], recommended=2)
    assert (words in advice and "share_imports=True" in advice) if words else not advice


def rows(rates, spread=0.0):
    return [Row("safeloader", n, rate, spread, 10, 10) for n, rate in rates.items()]


@pytest.mark.parametrize(
    ("measured", "step_ms", "count", "words"),
    [
        (rows({0: 50, 2: 97, 4: 100}), 0, 2, "best rate, 100 samples/s with 4 workers"),
        (rows({0: 50, 2: 90, 4: 100, 8: 70}), 0, 4, "within noise (5%)"),
        (rows({0: 50, 2: 90, 4: 100}, spread=8), 0, 2, "within noise (11%)"),
        (rows({0: 50, 2: 100}, spread=60), 0, 2, "unsteady"),
        (rows({0: 50, 2: 100}), 0, 2, "No larger count"),
        (rows({0: 50, 2: 98}), 10, 2, "keeps up"),
        (rows({0: 25, 2: 40}), 10, 2, "training would still wait 15.0 ms for each batch, or 60%"),
        (rows({0: 25, 2: 40}), 10, 2, "It needs 100 samples/s. No larger count"),
        (rows({2: 88, 4: 91}), 10, 2, "With 4 workers, loading keeps up"),
        ([Row("safeloader auto", 3, 100, 0, 40, 10)], 10, 3, "would still wait 30.0 ms"),
        (rows({0: 100, 2: 50}), 0, 0, "smallest count"),
        ([*rows({2: 1}), Row("torch fork", 1, 100)], 0, 2, "1 samples/s with 2 workers"),
        ([Row("safeloader auto", 3, 100)], 0, 3, '"auto" chose'),
    ],
)
def test_recommendation(measured, step_ms, count, words):
    recommended, reason = recommend_workers(measured, step_ms)
    assert recommended == count and words in reason, reason


@pytest.mark.parametrize(
    ("waiting", "threads", "batch_size", "wanted", "words"),
    [
        (0.3, 1, 64, 1, ""),
        (0.3, 8, 64, 8, ""),
        (None, 1, 64, 1, ""),
        (0.7, 1, 64, 4, "70% waiting"),
        (0.93, 1, 64, 16, "Try fetch_threads=16, if several threads"),
        (1.0, 1, 64, 32, "fetch_threads=32"),
        (0.93, 1, 12, 12, "fetch_threads=12"),
        (0.7, 4, 64, 16, "fetch_threads=16"),
        (0.93, 1, 1, 16, "batches of at least as many samples"),
        (0.93, 16, 16, 16, "More workers than CPUs"),
        (0.93, None, 64, 1, "More workers than CPUs"),
    ],
)
def test_threads_are_recommended_where_batches_wait(waiting, threads, batch_size, wanted, words):
    crowded = Row("safeloader", 64, waiting_share=waiting and 0.99)
    measured = [crowded, Row("safeloader", 1, waiting_share=waiting), Row("torch fork", 1)]
    recommended, reason = recommend_threads(measured, threads, batch_size)
    assert recommended == wanted and words in reason and bool(words) == bool(reason), reason


@pytest.fixture
def result():
    failed = Row("torch spawn", 2, error="it cannot pickle dataset.steps[b]")
    measured = (*rows({0: 1500, 2: 30000}), failed)
    return safeloader.BenchmarkResult(measured, 2, "Because.", 4, 32, 3.0, 5.0, ("A note.",))


def test_result_as_text_and_json(result):
    lines = str(result).splitlines()
    assert lines[0] == "4 usable CPUs, batches of 32, a training step of 5 ms"
    assert [x.split()[:3] for x in lines if x.endswith("<")] == [["safeloader", "2", "30,000"]]
    assert "(< marks the recommended row)" in lines
    assert lines[-3:] == [
        "torch spawn failed: it cannot pickle dataset.steps[b]",
        "A note.",
        "Recommended: num_workers=2. Because.",
    ]
    plain = result.to_dict()
    assert json.loads(json.dumps(plain)) == plain and plain["version"] == 1
    assert " ".join(plain).startswith(
        "version rows recommended reason cpus batch_size seconds step_ms notes "
    )
    assert " ".join(plain["rows"][0]).startswith(
        "loader workers samples_per_second spread samples batches cold_start_seconds "
        "later_start_seconds median_wait_seconds p99_wait_seconds cpu_cores memory_bytes error "
    )
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.recommended = 0


def test_plot(result, tmp_path):
    result.plot(tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(ValueError, match="names no image format"):
        result.plot(tmp_path / "plot.txt")


@pytest.mark.parametrize(("step_ms", "rates"), [(5.0, [200]), (0.0, [])])
def test_the_plot_shows_the_rate_that_training_needs(result, monkeypatch, step_ms, rates):
    saved = []
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda figure, _: saved.append(figure))
    dataclasses.replace(result, step_ms=step_ms).plot("plot.png")
    lines = [line for line in saved[0].axes[0].lines if "needs" in line.get_label()]
    assert [line.get_ydata()[0] for line in lines] == rates


@pytest.mark.parametrize("is_busy", [False, True])
def test_a_busy_machine_is_mentioned(monkeypatch, is_busy):
    clock = itertools.count(step=0 if is_busy else 1e9)
    monkeypatch.setattr("safeloader._bench.measuring.idle_seconds", clock.__next__)
    result = safeloader.benchmark(range(1000), workers=0, seconds=0.2, step_ms=20)
    assert ("too busy" in result.reason) == is_busy


@dataclasses.dataclass
class Box:
    inside: object


def test_large_arrays_are_found_in_any_batch():
    large = torch.ones(64, 64)
    found = [large.T, large.bfloat16(), large.clone().requires_grad_(), np.full(2000, "text")]
    batch = [{"a": Box((*found,))}, large.to_sparse(), large.to("meta"), torch.ones(3), "s", len]
    batch.append(batch)
    touch(batch)
    assert len(list(large_arrays(batch))) == len(found)


def test_touching_reads_a_lazy_mapping(tmp_path):
    size = 32 << 20
    (tmp_path / "file").write_bytes(bytes(size))
    with open(tmp_path / "file", "rb") as file:
        array = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
    before = psutil.Process().memory_info().rss
    touch({"x": array.reshape(1024, -1).T})
    assert psutil.Process().memory_info().rss - before > size / 2


class Ten(data.IterableDataset):
    def __iter__(self):
        return iter(range(10))


class Columns:
    def __len__(self):
        return 10

    def __getitems__(self, indices):
        return {"only": indices}


@pytest.mark.parametrize("kind", [OurStream, TorchStream])
@pytest.mark.parametrize(
    ("dataset", "arguments", "counts"),
    [
        (range(10), {"batch_size": 4}, [4, 8, 10, 14]),
        (range(10), {"batch_size": 4, "drop_last": True, "shuffle": True}, [4, 8, 12, 16]),
        (range(10), {"batch_sampler": [[1], [2, 3, 4]]}, [1, 4, 5, 8]),
        (range(3), {"batch_size": None}, [1, 2, 3, 4]),
        (Ten(), {"batch_size": 4}, [4, 8, 10, 14]),
        (Columns(), {"batch_size": 4}, [4, 8, 10, 14]),
    ],
)
def test_samples_are_counted_whatever_a_batch_is(kind, dataset, arguments, counts):
    stream, seen = kind(dataset, collate_fn=lambda samples: None, **arguments), []
    for _ in counts:
        stream.pull()
        seen.append(stream.samples)
    assert seen == counts


def test_a_round_ends_on_a_whole_burst_unless_an_epoch_begins():
    stream = OurStream(range(6))
    stream.pull()
    assert len(run_round(stream, 0, burst=4)) == 4
    assert len(run_round(stream, 0, burst=4)) == 2


def test_the_step_is_no_part_of_a_wait():
    stream, began = OurStream(range(6)), time.perf_counter()
    [wait] = run_round(stream, 0, burst=1, step=0.05)
    assert wait + 0.04 < time.perf_counter() - began


class Fixed(data.DataLoader):
    def __init__(self):
        options = {"prefetch_factor": 5, "persistent_workers": True, "timeout": 9}
        super().__init__(range(9), 3, True, num_workers=1, collate_fn=sum, **options)

    def __iter__(self):
        raise AssertionError("the given loader was iterated")


def test_a_loader_keeps_its_arguments():
    loader = Fixed()
    settings = Settings(loader, {"drop_last": True})
    kept = {"batch_size": 3, "sampler": loader.sampler, "collate_fn": sum, "drop_last": True}
    for_workers = {"prefetch_factor": 5, "persistent_workers": True, "timeout": 9}
    assert settings.arguments(4).items() >= {**kept, **for_workers, "num_workers": 4}.items()
    assert settings.arguments(0).keys().isdisjoint(for_workers)
    assert settings.notes == ["Fixed's own __iter__ is not measured."]
    assert Settings(safeloader.DataLoader([1], max_skipped=2), {}).arguments(1)["max_skipped"] == 2
    assert "sampler" not in Settings(loader, {"shuffle": False}).arguments(1)


@pytest.mark.parametrize(
    ("dataset", "arguments", "threads"),
    [
        (range(9), {"fetch_threads": 3}, 3),
        (range(9), {"batch_size": None}, None),
        (Ten(), {}, None),
        (type("Both", (Columns,), {"__getitem__": abs})(), {}, None),
    ],
)
def test_where_threads_apply(dataset, arguments, threads):
    assert Settings(dataset, arguments).fetch_threads == threads


def test_a_start_method_that_is_missing():
    assert obstacle("vfork", [1], {}, 1).endswith("has no vfork")


@pytest.mark.cuda
@needs_gpu
@pytest.mark.parametrize("kind", [OurStream, TorchStream])
def test_batches_reach_the_device(kind):
    before = torch.cuda.memory_stats().get("allocation.all.allocated", 0)
    stream = kind([{"x": torch.ones(5000)}] * 4, batch_size=2, device="cuda")
    stream.pull()
    assert stream.samples == 2
    assert torch.cuda.memory_stats()["allocation.all.allocated"] > before
