"""Under one seed, the batches are torch's, and so is the random state that is left."""

import collections
import copy
import inspect
import itertools
import pickle
import random
import time
import warnings

import numpy as np
import pytest
import torch
import toys
from torch.utils import data
from toys import noisy, plain

import safeloader


class Eager:
    """Draws as `__iter__` is called, which torch does twice for the first epoch of its workers."""

    def __iter__(self):
        return iter(torch.randperm(11).tolist())


class Lazy:
    """Draws for each index, from the generator that the training loop also uses."""

    def __iter__(self):
        return (random.randrange(11) for _ in range(14))


def reseed(worker):
    np.random.seed(torch.initial_seed() % 2**32 + worker)
    torch.rand(worker + 1)


def wrap(samples):
    return data.default_collate(samples), torch.rand(1)


def generator():
    return torch.Generator().manual_seed(5)


MAP_ARGUMENTS = {
    "plain": dict,
    "shuffle": lambda: {"batch_size": 4, "shuffle": True},
    "generator": lambda: {"batch_size": 3, "shuffle": True, "generator": generator()},
    "drop_last": lambda: {"batch_size": 4, "shuffle": True, "drop_last": True},
    "unbatched": lambda: {"batch_size": None, "shuffle": True},
    "eager sampler": lambda: {"batch_size": None, "sampler": Eager()},
    "lazy sampler": lambda: {"batch_size": 2, "sampler": Lazy()},
    "weighted": lambda: {"batch_size": 5, "sampler": data.WeightedRandomSampler([1, 2, 3], 17)},
    "distributed": lambda: {"batch_size": 2, "sampler": data.DistributedSampler(range(11), 2, 1)},
    "batch_sampler": lambda: {"batch_sampler": [[3, 1], [2], [9, 8, 7]]},
    "array indices": lambda: {"batch_sampler": [np.arange(3), np.arange(4, 9)]},
    "tensor indices": lambda: {"batch_size": 2, "sampler": torch.arange(7)},
    "empty": lambda: {"sampler": []},
    "functions": lambda: {"batch_size": 3, "collate_fn": wrap, "worker_init_fn": reseed},
}
WORKERS = [
    {"num_workers": 0},
    {"num_workers": 1, "prefetch_factor": 1},
    {"num_workers": 2},
    {"num_workers": 3, "prefetch_factor": 4, "timeout": 200},
    {"num_workers": 2, "persistent_workers": True},
]


def three_epochs(make, dataset, arguments, stop=None):
    toys.seed(3)
    loader = make(dataset, **arguments)
    epochs = [
        [(batch, random.random()) for batch in itertools.islice(loader, stop)] for _ in range(3)
    ]
    left = torch.rand(1, generator=loader.generator), torch.rand(1), np.random.rand()
    return plain([epochs, left])


@pytest.mark.parametrize("workers", WORKERS, ids=str)
@pytest.mark.parametrize("name", MAP_ARGUMENTS)
def test_map_dataset(box, name, workers):
    box.fill(noisy, 11)
    ours = three_epochs(toys.loader, box, {**MAP_ARGUMENTS[name](), **workers})
    assert ours == three_epochs(toys.torch_loader, box, {**MAP_ARGUMENTS[name](), **workers})


@pytest.mark.parametrize("workers", WORKERS, ids=str)
def test_epochs_that_are_cut_short(box, workers):
    box.fill(noisy, 21)
    ours, torchs = (
        three_epochs(make, box, {**MAP_ARGUMENTS["generator"](), **workers}, stop=3)
        for make in (toys.loader, toys.torch_loader)
    )
    assert ours == torchs


@pytest.mark.parametrize("workers", WORKERS, ids=str)
@pytest.mark.parametrize(
    "arguments",
    [{"batch_size": 3}, {"batch_size": 2, "drop_last": True}, {"batch_size": None}],
    ids=str,
)
def test_iterable_dataset(stream, arguments, workers):
    stream.fill(noisy, 19)
    arguments = {**arguments, **workers, "worker_init_fn": reseed}
    ours = three_epochs(toys.loader, stream, arguments)
    assert ours == three_epochs(toys.torch_loader, stream, arguments)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("batch_size", [None, 5])
def test_getitems_gets_the_whole_list(box, workers, batch_size):
    box.fill(__getitems__=sum)
    arguments = {"batch_size": batch_size, "num_workers": workers, "collate_fn": toys.same}
    assert list(toys.loader(box, **arguments)) == list(toys.torch_loader(box, **arguments))


@pytest.mark.parametrize("workers", [{"num_workers": 0}, WORKERS[-1]], ids=str)
def test_datapipe_is_shuffled_and_sharded(workers):
    def epochs(make):
        pipe = data.datapipes.iter.IterableWrapper(range(20)).shuffle().sharding_filter()
        return three_epochs(make, pipe, {"batch_size": 3, "shuffle": True, **workers})

    assert epochs(toys.loader) == epochs(toys.torch_loader)


def count_reads(index):
    dataset = data.get_worker_info().dataset
    dataset.reads += 1
    return dataset.reads


@pytest.mark.parametrize("persistent", [False, True])
def test_a_worker_keeps_its_dataset_only_if_persistent(box, persistent):
    box.fill(count_reads, 4, reads=0)
    loader = toys.loader(box, batch_size=None, persistent_workers=persistent)
    assert [*loader, *loader] == [1, 1, 2, 2, *([3, 3, 4, 4] if persistent else [1, 1, 2, 2])]
    assert (iter(loader) is iter(loader)) == persistent
    assert box.reads == 0


class Rewinding:
    """It resets itself as its iterator ends or is dropped."""

    at = 0

    def __iter__(self):
        try:
            while self.at < 12:
                self.at += 1
                yield self.at - 1
        finally:
            self.at = 0


@pytest.mark.parametrize("workers", WORKERS, ids=str)
def test_an_abandoned_epoch_lets_go_of_its_sampler(box, workers):
    loader = toys.loader(box.fill(), batch_size=None, sampler=Rewinding(), **workers)
    next(iter(loader))
    assert list(loader) == list(range(12))


def test_live_iterators_are_independent(box):
    loader = toys.loader(box.fill(length=5), batch_size=None, num_workers=1)
    assert list(zip(loader, loader, strict=True)) == [(n, n) for n in range(5)]


def test_out_of_order_does_not_wait_for_a_slow_batch(box, tmp_path):
    def read(index):
        while index == 0 and not (tmp_path / "go").exists():
            time.sleep(0.01)
        return index

    iterator = iter(toys.loader(box.fill(read, 8), batch_size=None, in_order=False))
    assert [next(iterator) for _ in range(6)] == [1, 3, 4, 5, 6, 7]
    (tmp_path / "go").touch()
    assert list(iterator) == [0, 2]


def test_indices_may_be_large_or_of_a_local_class(box):
    Key = collections.namedtuple("Key", "text")
    keys = [Key("x" * n) for n in (1, 3_000_000, 5_000_000, 2, 4_000_000)]
    batches = list(toys.loader(box.fill(), batch_size=None, sampler=keys, collate_fn=toys.same))
    assert batches == keys and {type(batch) for batch in batches} == {Key}


@pytest.mark.parametrize("workers", [0, 2])
def test_iterator_protocol(box, workers):
    loader = toys.loader(box.fill(), batch_size=5, num_workers=workers)
    iterator = iter(loader)
    assert len(iterator) == len(loader) == len(list(iterator)) == 3
    assert list(iterator) == list(iterator) == []
    with pytest.raises(NotImplementedError):
        pickle.dumps(iterator)


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_copy_of_a_running_loader_has_no_workers_yet(box, clone):
    loader = toys.loader(box.fill(), batch_size=6, persistent_workers=True, max_skipped=2)
    assert len(list(loader)) == 2
    twin = clone(loader)
    assert (twin.max_skipped, twin.stats().batches, twin._iterator) == (2, 0, None)
    twin.num_workers = 0
    assert toys.outcomes(twin) == toys.outcomes(loader)


def test_reassigned_attributes_are_read_at_each_epoch(box):
    loader = toys.loader(box.fill(length=4), batch_size=2)
    loader.collate_fn = sum
    assert list(loader) == [1, 5]
    with pytest.raises(ValueError, match="should not be set"):
        loader.batch_size = 3


def test_the_signature_extends_torchs():
    ours, torchs = (
        [(p.name, p.kind, p.default) for p in inspect.signature(cls.__init__).parameters.values()]
        for cls in (safeloader.DataLoader, data.DataLoader)
    )
    assert ours[: len(torchs)] == torchs
    assert {kind for _, kind, _ in ours[len(torchs) :]} == {inspect.Parameter.KEYWORD_ONLY}
    public = {name for name in vars(safeloader.DataLoader[int]([1])) if name[0] != "_"}
    assert public <= {name for name, _, _ in ours}


@pytest.mark.parametrize(
    "arguments",
    [
        {"num_workers": -1},
        {"prefetch_factor": 2},
        {"persistent_workers": True},
        {"multiprocessing_context": "spawn"},
        {"num_workers": 1, "multiprocessing_context": "clone"},
        {"num_workers": 1, "multiprocessing_context": 3},
        {"num_workers": 1, "prefetch_factor": 0},
        {"timeout": 1},
        {"shuffle": True, "sampler": [0]},
    ],
    ids=str,
)
def test_torchs_refusals(arguments):
    with pytest.raises(Exception) as torchs:
        iter(data.DataLoader([1], **arguments))
    with pytest.raises(torchs.type):
        iter(safeloader.DataLoader([1], **arguments))


@pytest.mark.parametrize(
    ("name", "value", "kind"),
    [
        ("pickling", "loud", ValueError),
        ("max_restarts", -1, ValueError),
        ("resume", "maybe", ValueError),
        ("max_skipped", 0.5, TypeError),
        ("import_script", "no", TypeError),
        ("reuse_workers", None, TypeError),
        ("device", "gpu", ValueError),
    ],
)
def test_our_refusals(name, value, kind):
    with pytest.raises(kind, match=f"{name}={value!r}.*Fix"):
        safeloader.DataLoader([1], **{name: value})


@pytest.mark.skipif(not toys.HAS_FORK, reason="there is no fork here")
def test_asking_for_fork_warns_once_and_spawns(box):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", safeloader.SafeLoaderWarning)
        loader = toys.loader(box.fill(length=2), multiprocessing_context="fork")
        assert len([*loader, *loader]) == 4
    (warning,) = [w for w in caught if w.category is safeloader.SafeLoaderWarning]
    assert "always spawns" in str(warning.message) and warning.filename == toys.__file__
    assert loader.multiprocessing_context.get_start_method() == "spawn"
    assert safeloader.DataLoader([1]).multiprocessing_context is None


def test_a_stream_longer_than_its_length_warns():
    class Short(toys.Stream):
        def __len__(self):
            return 2

    loader = toys.loader(Short(), num_workers=0)
    assert len(loader) == 2
    with pytest.warns(UserWarning, match="was reported to be 2"):
        assert len(toys.outcomes(loader)) == 12


def test_the_profiler_sees_next():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        list(safeloader.DataLoader([1, 2]))
    assert any(event.name.startswith("enumerate(DataLoader)") for event in profile.events())


def test_a_subclass_keeps_a_device_of_its_own():
    class Moving(safeloader.DataLoader):
        def __init__(self, dataset, device):
            self.device = device
            super().__init__(dataset)

    assert Moving(range(3), "cpu").device == "cpu"
