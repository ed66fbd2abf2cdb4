"""A stream that must be read again gives the rest of its epoch, or an error."""

import itertools
import random
import time
import warnings

import numpy as np
import pytest
import torch
import toys
from torch.utils import data

import safeloader
from safeloader._batches.checksums import checksum

pytestmark = pytest.mark.filterwarnings("ignore:.*has no state_dict")
each_count = pytest.mark.parametrize("workers", [0, 2])


def state_after(loader, count):
    seen = [*itertools.islice(loader, count)]
    return seen, loader.state_dict()


@each_count
@pytest.mark.parametrize("first_changed", [0, 22])
def test_a_stream_that_has_changed_is_refused_unless_trusted(stream, workers, first_changed):
    def make(read):
        return toys.loader(stream.fill(read, 80), batch_size=None, num_workers=workers)

    _, state = state_after(make(toys.same), 34)
    loader = make(lambda index: index + 100 * (index >= first_changed))
    loader.load_state_dict(state)
    with pytest.raises(RuntimeError, match=r'Stream was read again.*resume="trust"'):
        list(loader)
    assert loader.state_dict()["batches"] <= 35
    assert not any(lane["ended"] for lane in loader.state_dict()["lanes"])
    loader.resume = "trust"
    loader.load_state_dict(state)
    assert len(list(loader)) == 46


def test_a_stream_that_has_become_shorter_is_refused(stream):
    _, state = state_after(safeloader.DataLoader(stream.fill(length=20)), 14)
    loader = safeloader.DataLoader(stream.fill(length=10))
    loader.load_state_dict(state)
    with pytest.raises(RuntimeError, match="Stream was read again"):
        iter(loader)


def test_with_no_workers_the_training_loops_draws_are_no_difference(stream):
    first, second = (safeloader.DataLoader(stream.fill(toys.noisy, 20)) for _ in range(2))
    for _ in itertools.islice(first, 9):
        torch.rand(3), random.random()
    second.load_state_dict(first.state_dict())
    assert [int(batch["index"]) for batch in second] == list(range(9, 20))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_slow_replay_says_how_far_it_is_and_is_not_timed_out(stream, workers, monkeypatch):
    monkeypatch.setattr("safeloader._batches.replay._FIRST_NOTICE", 0)
    options = {"batch_size": None, "num_workers": workers}
    _, state = state_after(toys.loader(stream.fill(length=10), **options), 8)
    stream.fill(lambda index: time.sleep(0.4 * workers * (index < 8)) or index, 10)
    loader = toys.loader(stream, timeout=2 * workers, **options)
    loader.load_state_dict(state)
    with pytest.warns(safeloader.SafeLoaderWarning, match=r"\d of 8 batches so far. To skip"):
        assert list(loader) == [8, 9]


class Shards(data.IterableDataset):
    """Its state is of no use to another rank, and ranks share it out unequally among workers."""

    def __init__(self, rank):
        self.rank, self.left = rank, None

    def state_dict(self):
        return {"left": list(self.left or ())}

    def load_state_dict(self, state):
        self.left = state["left"]

    def __iter__(self):
        info = data.get_worker_info()
        worker = info.id if info else 0
        if self.left is None:
            self.left = [(self.rank, worker, n) for n in range(2 if worker != self.rank else 9)]
        while self.left:
            yield self.left.pop(0)


def test_another_ranks_state_gives_only_the_number_of_batches():
    def make(rank):
        return toys.loader(Shards(rank), batch_size=None)

    _, state = state_after(make(1), 7)
    loader = make(0)
    loader.load_state_dict({**state, "rank": 1})
    seen, state = state_after(loader, 1)
    loader.load_state_dict(state)
    assert [*seen, *loader] == list(make(0))[7:]


class Noise:
    def __init__(self, lazy):
        self.rng = None if lazy else np.random.default_rng(0)

    def __len__(self):
        return 400

    def __getitem__(self, index):
        self.rng = self.rng or np.random.default_rng(0)
        return self.rng.random()


@each_count
@pytest.mark.parametrize("lazy", [False, True])
def test_a_datasets_own_generator_goes_on(workers, lazy):
    def make():
        return toys.loader(Noise(lazy), batch_size=None, num_workers=workers)

    (seen, state), loader = state_after(make(), 300), make()
    loader.load_state_dict(state)
    assert [*seen, *loader] == list(make())


def test_with_no_workers_that_generator_goes_on_into_the_next_epoch():
    first, second = (safeloader.DataLoader(Noise(False), batch_size=None) for _ in range(2))
    list(first)
    second.load_state_dict(first.state_dict())
    assert list(second) == list(first)


@each_count
def test_an_earlier_releases_state_is_not_checked(stream, workers):
    _, state = state_after(toys.loader(stream.fill(length=16), num_workers=workers), 4)
    old_keys = "snapshot", "since", "streamed", "ended"
    state["lanes"] = [{key: lane[key] for key in old_keys} for lane in state["lanes"]]
    loader = toys.loader(stream.fill(lambda index: -index, 16), num_workers=workers)
    loader.load_state_dict(state)
    assert len(list(loader)) == 12


class Record:
    def __init__(self, value):
        self.value, self._id, self.itself = value, id(self), self


@pytest.mark.parametrize(
    "make",
    [
        lambda n: torch.full((300, 300), n, dtype=torch.bfloat16).t(),
        lambda n: torch.nn.Parameter(torch.tensor(float(n))),
        lambda n: np.array([str(n), None], object),
        lambda n: {"text": [b"x", str(n)]},
        lambda n: [Record(np.float32(n))],
    ],
)
def test_a_checksum_depends_on_values_alone(make):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert checksum(make(1)) == checksum(make(1)) != checksum(make(2))
