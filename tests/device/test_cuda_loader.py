"""`device=` and `pin_memory=` from end to end, with real workers."""

import gc
import os
import signal
import time
import warnings

import pytest
import torch
import toys
from cudasim import SIMULATED, calls, events, logged, needs_gpu, needs_simulator
from test_cuda_direct import changing_sizes, total
from test_cuda_transfer import COUNT, WIDTH, assert_in_order, assert_overlapped, consume

import safeloader
from safeloader._device import release_unused

pytestmark = [pytest.mark.cuda, needs_gpu]
WORKERS = [{"num_workers": 0}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]


def row(index):
    return {"x": torch.full((WIDTH,), index), "image": torch.zeros(20_000), "name": "a"}


def x(batch):
    assert batch["image"].is_cuda and batch["name"] == ["a"]
    return batch["x"]


@pytest.mark.parametrize("workers", WORKERS, ids=str)
def test_batches_arrive_on_the_device(box, workers):
    loader = toys.loader(box.fill(row, COUNT), device="cuda", **workers)
    next(iter(loader))  # an abandoned epoch leaves nothing behind
    for _ in range(2):
        with logged() as lines:
            seen = consume(loader, x)
        assert_in_order(seen)
        assert_overlapped(lines)
        stats = loader.stats()
        assert stats.transfer == ("direct" if workers["num_workers"] else "pinned")
        assert workers["num_workers"] or "num_workers=0" in stats.transfer_reason


@needs_simulator
@pytest.mark.parametrize("size", [(1 << 20) + 4, (2 << 20) + 4, (4 << 20) + 4])
def test_running_ahead_keeps_to_the_bound_on_pinned_memory(box, size):
    def read(index):
        time.sleep(0.4 * (index % 20 == 6))
        return torch.full((size // 4,), index, dtype=torch.int32)

    loader = toys.loader(box.fill(read, 60), batch_size=None, device="cuda")
    loader.close()  # so that nothing is pinned yet
    with logged() as lines:
        firsts = [time.sleep(0.02) or int(batch[:1].cpu()) for batch in loader]
    assert firsts == list(range(60)) and loader.stats().transfer == "direct"
    assert 0 < total(lines, "register") <= 2 * (32 << 20)


def changing(box, offset=0, crash=None):
    def read(index):
        if crash and index == 300 and not crash.exists():
            crash.touch()
            signal.raise_signal(signal.SIGTERM)
        return torch.full((sizes[index],), offset + index, dtype=torch.int32)

    sizes = changing_sizes()
    return toys.loader(box.fill(read, len(sizes)), batch_size=None, device="cuda", max_restarts=1)


def last_elements(loader):
    seen = torch.empty(len(loader), dtype=torch.int32, device="cuda")
    for index, batch in enumerate(loader):
        seen[index].copy_(batch[-1])
    return seen.tolist()


@needs_simulator
def test_changing_sizes_arrive_when_registering_is_refused(box, monkeypatch):
    monkeypatch.setenv("CUDASIM_REFUSE_REGISTER", "1")
    release_unused()
    with logged() as lines:
        loader = changing(box)
        assert last_elements(loader) == list(range(600))
        release_unused()
    assert_overlapped(lines)
    assert len(events(lines, "refused")) == 1
    assert loader.stats().transfer == "pinned" and "refused" in loader.stats().transfer_reason


@needs_simulator
@pytest.mark.parametrize("option", [{"device": "cuda"}, {"pin_memory": True}], ids=str)
def test_no_cuda_call_is_made_between_steps_or_after_a_break(box, option):
    gc.collect()
    iterator, kept = iter(toys.loader(box.fill(row, COUNT), **option)), []
    for _ in range(6):
        kept.append(next(iterator))
        before = calls()
        time.sleep(0.05)  # later batches come meanwhile
        assert calls() == before
    del iterator
    gc.collect()
    assert calls() == before


def test_no_worker_uses_cuda_though_the_dataset_asks_it_to():
    def read(index):
        assert not torch.cuda.is_available() and table.is_cpu
        return table[index].to("cuda")

    table = torch.arange(COUNT)[:, None].repeat(1, WIDTH).cuda()
    with logged() as lines, pytest.warns(safeloader.SafeLoaderWarning) as caught:
        loader = safeloader.DataLoader(toys.Map().fill(read, COUNT), num_workers=1, device="auto")
        assert_in_order(consume(loader))
    said = "\n".join(str(warning.message) for warning in caught)
    assert said.count("moves a tensor to CUDA in a worker") == 1 and "table" in said
    others = [line for line in lines if int(line[0]) != os.getpid() and line[1:] != ["probe", "0"]]
    assert others == [] and bool(events(lines, "h2d")) == SIMULATED


@pytest.mark.parametrize("workers", WORKERS, ids=str)
def test_pin_memory_alone_is_torchs(box, workers):
    batches = list(toys.loader(box.fill(row, 9), pin_memory=True, **workers))
    assert all(batch["x"].is_pinned() and batch["image"].is_pinned() for batch in batches)
    assert [int(batch["x"][0, 0]) for batch in batches] == list(range(9))


class Unmovable:
    def to(self, device):
        raise ValueError("stays here")


def test_errors_and_deaths_keep_their_place(box, tmp_path):
    def read(index):
        if index == 4 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            signal.raise_signal(signal.SIGTERM)
        return Unmovable() if index == 2 else torch.tensor(1 // (index - 1) * 0 + index)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", safeloader.SafeLoaderWarning)
        loader = toys.loader(box.fill(read, 7), batch_size=None, device="cuda", max_restarts=1)
        first, failed, unmoved, *rest = toys.outcomes(loader)
    assert (type(failed), type(unmoved)) == (ZeroDivisionError, ValueError)
    assert [first, *rest] == [0, 3, 4, 5, 6] and loader.stats().restarts == 1


@pytest.mark.filterwarnings("ignore::safeloader.SafeLoaderWarning")
def test_changing_sizes_go_directly_across_datasets_and_a_restart(box, tmp_path):
    release_unused()
    with logged() as lines:
        assert last_elements(changing(toys.Map())) == list(range(600))
        on_host = list(toys.loader(box.fill(row, COUNT)))
        with changing(toys.Map(), 1000, tmp_path / "died") as loader:
            assert last_elements(loader) == list(range(1000, 1600))
            assert (loader.stats().transfer, loader.stats().restarts) == ("direct", 1)
    assert_overlapped(lines)
    assert not any(batch["image"].is_pinned() or batch["image"].any() for batch in on_host)
    assert SIMULATED <= len(events(lines, "register")) <= 36
    assert total(lines, "unregister") == total(lines, "register")
