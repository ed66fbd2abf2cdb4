"""Repeated streams and slow sending get one warning each, when they happen."""

import itertools
import random
import warnings

import pytest
import torch
import toys
from torch.utils.data import IterableDataset, get_worker_info

import safeloader
from safeloader._engine.stats import Figures, SendingFigures, Verification


def warned(loader, epochs=2):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(epochs):
            list(itertools.islice(loader, 200))
    return [str(w.message) for w in caught if w.category is safeloader.SafeLoaderWarning]


class Flow(IterableDataset):
    def __init__(self, make):
        self.make, self.rng = make, random.Random(0)

    def __iter__(self):
        return iter(self.make(self))


class Sized(Flow):
    def __len__(self):
        return 8


def shuffled_then_shared(dataset):
    info = get_worker_info()
    return dataset.rng.sample(range(50), 50)[info.id :: info.num_workers]


@pytest.mark.parametrize(
    "dataset",
    [
        Flow(lambda _: range(8)),
        Flow(lambda _: ({"x": torch.full((3,), n)} for n in itertools.count())),
    ],
    ids=["short", "endless"],
)
def test_a_stream_that_every_worker_gives_in_full(dataset):
    (text,) = warned(toys.loader(dataset, batch_size=4))
    assert "every sample comes 2 times" in text and "get_worker_info" in text


@pytest.mark.parametrize(
    "dataset",
    [
        toys.Stream().fill(length=80),
        Sized(lambda _: (random.random() for _ in range(8))),
        Flow(lambda _: itertools.repeat(torch.zeros(2))),
        Flow(lambda _: [0, 1, 2, get_worker_info().id]),
        Flow(shuffled_then_shared),
    ],
    ids=["sharded", "random", "constant", "same start", "shuffled alike"],
)
def test_no_warning_for_any_other_stream(dataset):
    assert not warned(toys.loader(dataset, batch_size=4))


def never_kept():
    """A list that is slow to pickle for each epoch, since it holds a function."""
    return [len, *map(str, range(300_000))]


@pytest.fixture
def slow(monkeypatch):
    monkeypatch.setattr("safeloader._engine.stats._SLOW_PICKLE", 0.001)
    monkeypatch.setattr("safeloader._engine.loader_state._has_warned_of_sending", False)


def test_slow_sending_is_told_once(box, slow):
    (text,) = warned(toys.loader(box.fill(length=2, paths=never_kept())), epochs=3)
    assert "SharedList" in text and "persistent_workers=True" in text
    assert not warned(toys.loader(box)), "another loader of the same dataset"


@pytest.mark.parametrize(("num_workers", "count"), [(1, 0), ("auto", 1)])
def test_a_persistent_loader_is_not_told_to_persist(box, slow, num_workers, count):
    box.fill(length=2, names=never_kept())
    with toys.loader(box, num_workers=num_workers, persistent_workers=True) as loader:
        texts = warned(loader, epochs=1)
        assert len(texts) == count and "Sending the dataset" in str(loader.stats())
        assert "persistent_workers" not in str([texts, loader.stats()])


@pytest.mark.parametrize(("seconds", "told"), [(1, True), (60, False)])
def test_sending_is_slow_only_beside_a_short_epoch(seconds, told):
    figures = Figures(Verification(), sending=SendingFigures(0.5, 1 << 24))
    figures.timeline.latest = figures.timeline.ready + seconds
    assert figures.is_sending_costly == told
