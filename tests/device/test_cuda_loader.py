"""`device=` and `pin_memory=` from end to end, with real workers."""

import os
import signal
import warnings

import pytest
import torch
import toys
from cudasim import SIMULATED, events, logged, needs_gpu
from test_cuda_transfer import COUNT, WIDTH, assert_in_order, assert_overlapped, consume

import safeloader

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
        loader = toys.loader(box.fill(read, 7), batch_size=None, device="cuda")
        first, failed, unmoved, *rest = toys.outcomes(loader)
    assert (type(failed), type(unmoved)) == (ZeroDivisionError, ValueError)
    assert [first, *rest] == [0, 3, 4, 5, 6] and loader.stats().restarts == 1
