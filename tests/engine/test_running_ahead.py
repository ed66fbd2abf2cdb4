"""Workers run ahead behind a slow sample, within a budget, and only where nothing can tell."""

import multiprocessing
import time
from multiprocessing.shared_memory import SharedMemory

import numpy as np
import pytest
import torch
import toys
from torch.utils import data

from safeloader import SharedList
from safeloader._engine import running_ahead

LENGTH = 100


class Uneven:
    """Leaves a file for each sample. The second sample of worker 0 waits for `wanted` files."""

    def __init__(self, folder, wanted=LENGTH, seconds=0.4, size=1, shared=None):
        self.folder, self.wanted, self.seconds = folder, wanted, seconds
        self.size, self.shared, self.calls = size, shared, 0

    def __len__(self):
        return LENGTH

    def __getitem__(self, index):
        self.calls += 1
        (self.folder / f"{data.get_worker_info().id}-{self.calls}").touch()
        if (data.get_worker_info().id, self.calls) == (0, 2):
            deadline = time.monotonic() + self.seconds
            while self.made() < self.wanted and time.monotonic() < deadline:
                time.sleep(0.005)
            return torch.full((self.size,), float(self.made(worker=1)))
        return torch.full((self.size,), index + torch.rand(()).item())

    def made(self, worker="*"):
        return len([*self.folder.glob(f"{worker}-*")])


class UnevenStream(Uneven, data.IterableDataset):
    def __iter__(self):
        return (self[index] for index in range(LENGTH))


def made_meanwhile(dataset, **arguments):
    """How many samples worker 1 had made when the slow sample ended. Under torch it is 3."""
    batches = iter(toys.loader(dataset, **arguments))
    return int([next(batches) for _ in range(3)][-1].flatten()[0])


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"shuffle": True},
        {"shuffle": True, "generator": torch.Generator()},
        {"sampler": data.WeightedRandomSampler([1] * LENGTH, LENGTH)},
        {"sampler": data.DistributedSampler(range(LENGTH), 2, 0)},
        {"sampler": range(LENGTH), "batch_size": None},
    ],
    ids=lambda arguments: " ".join(arguments),
)
def test_the_other_worker_goes_on(tmp_path, arguments):
    assert made_meanwhile(Uneven(tmp_path, wanted=12, seconds=30), **arguments) >= 10


def test_it_goes_on_with_shared_memory_that_cannot_change(tmp_path):
    np.save(tmp_path / "scans.npy", np.zeros(5000))
    shared = np.load(tmp_path / "scans.npy", mmap_mode="r"), SharedList(["path"] * 100_000)
    assert made_meanwhile(Uneven(tmp_path, wanted=12, seconds=30, shared=shared)) >= 10


@pytest.mark.parametrize(
    "arguments",
    [
        {"prefetch_factor": 1},
        {"persistent_workers": True},
        {"timeout": 60},
        {"sampler": [*range(LENGTH)]},
        {"sampler": iter(range(LENGTH))},
        {"sampler": data.SubsetRandomSampler([*range(LENGTH)])},
        {"sampler": data.RandomSampler(range(LENGTH), True, generator=torch.Generator())},
        {"sampler": data.RandomSampler(range(5), num_samples=50, generator=torch.Generator())},
    ],
    ids=lambda arguments: " ".join(arguments),
)
def test_it_waits_where_the_program_could_tell(tmp_path, arguments):
    assert made_meanwhile(Uneven(tmp_path), **arguments) <= 3


def test_it_waits_for_a_stream(tmp_path):
    assert made_meanwhile(UnevenStream(tmp_path)) <= 3


@pytest.mark.slow
def test_it_waits_if_the_loop_can_change_what_workers_read(tmp_path_factory):
    def made_with(shared):
        return made_meanwhile(Uneven(tmp_path_factory.mktemp("made"), shared=shared))

    assert made_with(torch.zeros(1).share_memory_()) <= 3
    context = multiprocessing.get_context("spawn")
    assert made_with(context.Value("i")) <= 3
    with context.Manager() as manager:
        assert made_with(manager.dict()) <= 3
        assert made_with(manager.Queue()) <= 3
    memory = SharedMemory(create=True, size=8)
    try:
        assert made_with(memory) <= 3
    finally:
        memory.unlink()


def test_the_batches_stay_within_the_budget(tmp_path, monkeypatch):
    monkeypatch.setattr(running_ahead, "_MOST_BYTES", 5 << 19)
    assert made_meanwhile(Uneven(tmp_path, seconds=1, size=1 << 18)) <= 3 + 2  # of 1 MiB each


def slow_at_times(index):
    time.sleep(0.2 * (index % 10 == 3))
    return index + torch.rand(())


def test_a_break_leaves_the_generator_where_torch_does(box):
    box.fill(slow_at_times, 20)
    states = []
    for make in (toys.torch_loader, toys.loader):
        generator = torch.Generator().manual_seed(0)
        batches = iter(make(box, shuffle=True, generator=generator))
        states.append([(next(batches).item(), generator.get_state().tolist()) for _ in range(20)])
    assert states[0] == states[1]


@pytest.mark.parametrize("seeding", ["worker", "batch"])
def test_a_state_that_is_saved_while_workers_are_ahead_is_exact(box, seeding):
    def new_loader():
        generator = torch.Generator().manual_seed(0)
        return toys.loader(box, shuffle=True, generator=generator, seeding=seeding)

    box.fill(slow_at_times, 30)
    loader = new_loader()
    steps = [(batch.item(), loader.state_dict()) for batch in loader]
    leads = [state["order"]["drawn"] - state["position"] for _, state in steps]
    assert max(leads) > 4
    step, resumed = leads.index(max(leads)), new_loader()
    resumed.load_state_dict(steps[step][1])
    assert [batch.item() for batch in resumed] == [batch for batch, _ in steps[step + 1 :]]
    assert toys.outcomes(resumed) == toys.outcomes(loader)


@pytest.mark.parametrize("persistent_workers", [False, True])
def test_stats_name_slow_samples(box, persistent_workers):
    box.fill(lambda index: time.sleep(0.5 * (index == 17)) or index, 30)
    loader = toys.loader(box, persistent_workers=persistent_workers)
    list(loader)
    assert "A few slow samples are the bottleneck: batch 17 took" in str(loader.stats())


def test_stats_do_not_blame_even_samples(box):
    loader = toys.loader(box.fill(lambda index: time.sleep(0.05) or index, 20))
    list(loader)
    assert "Loading is the bottleneck" in str(loader.stats())
