"""`install`, with loaders of torch's own class."""

import copy
import gc
import os
import pickle
import sys
import threading
import warnings
import weakref
from multiprocessing.context import SpawnContext
from multiprocessing.dummy import Process as ThreadProcess

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, dataloader, get_worker_info

import safeloader
from safeloader._loader import interception

pytestmark = pytest.mark.filterwarnings("error::safeloader.SafeLoaderWarning")
needs_fork = pytest.mark.skipif(sys.platform == "win32", reason="it has no fork")


class Rows:
    def __init__(self, bad=None, held=None):
        self.bad, self.held = bad, held

    def __len__(self):
        return 4

    def __getitem__(self, index):
        if index == self.bad or self.held is self:
            raise OSError("unreadable")
        return index, torch.rand(()), os.getpid(), "VECLIB_MAXIMUM_THREADS" in os.environ


class Unsharded(IterableDataset):
    def __iter__(self):
        return iter([0, 1, 2 + (get_worker_info() is not None)])


class OwnEngine(DataLoader):
    def _get_iterator(self):
        if self.num_workers:
            return dataloader._MultiProcessingDataLoaderIter(self)
        return dataloader._SingleProcessDataLoaderIter(self)


class Wrapper:
    def __init__(self, loader):
        self.stages = [loader]


def columns(loader):
    return [torch.cat(part).tolist() for part in zip(*loader, strict=True)]


def ours(loader):
    return type(iter(loader)).__module__.startswith("safeloader")


def rebuild(loader, cls=DataLoader):
    """What accelerate does."""
    names = ["num_workers", "collate_fn", "multiprocessing_context", "pin_memory_device"]
    return cls(loader.dataset, **{name: getattr(loader, name) for name in names})


@needs_fork
@pytest.mark.parametrize("persistent", [False, True])
def test_an_earlier_loader_gives_forks_batches_from_warm_workers(persistent):
    def epochs(loader):
        torch.manual_seed(0)
        return [columns(loader), columns(loader)]

    options = {"shuffle": True, "num_workers": 1, "persistent_workers": persistent}
    expected = epochs(DataLoader(Rows(), **options))
    loader = DataLoader(Rows(), **options)
    public = {name: value for name, value in vars(loader).items() if name[0] != "_"}
    with safeloader.install() as installation:
        first, second = epochs(loader)
    assert [first[:2], second[:2]] == [epoch[:2] for epoch in expected]
    assert len({*first[2], *second[2]}) == 1 and all(first[3])
    assert installation.stats(loader).batches == installation.stats(Wrapper(loader)).batches == 4
    assert type(loader) is DataLoader and not hasattr(loader, "state_dict")
    assert public == {name: value for name, value in vars(loader).items() if name[0] != "_"}


def test_installations_nest_and_end_in_any_order():
    loader = DataLoader(Rows())
    first, second = safeloader.install(device="cpu"), safeloader.install()
    assert not ours(loader)
    second.uninstall()
    second.uninstall()
    assert ours(loader)
    third = safeloader.install(max_skipped=1)
    first.uninstall()
    assert ours(loader)
    third.uninstall()
    assert not ours(loader)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"batch_size": 2}, TypeError),
        ({"max_skipped": -1}, ValueError),
        ({"num_workers": "many"}, ValueError),
        ({"seeding": "sample"}, ValueError),
    ],
)
def test_a_bad_option_is_an_error_at_once(options, error):
    with pytest.raises(error, match=rf"{next(iter(options))}.*Fix: "):
        safeloader.install(**options)
    assert not ours(DataLoader(Rows(), num_workers=1))


@pytest.mark.parametrize("cls", [DataLoader, safeloader.DataLoader])
@pytest.mark.parametrize("workers", [0, 1])
def test_options_reach_every_loader(cls, workers):
    with safeloader.install(max_skipped=1), pytest.warns(match="Skipped the sample at index 2"):
        assert columns(cls(Rows(bad=2), num_workers=workers))[0] == [0, 1, 3]


def test_a_loaders_own_option_wins():
    with safeloader.install(device="meta"):
        assert next(iter(DataLoader([1]))).is_meta
        assert next(iter(safeloader.DataLoader([1], device="cpu"))).is_cpu


def test_the_count_of_workers_can_be_replaced():
    with safeloader.install(num_workers=1):
        assert all(columns(DataLoader(Rows()))[3])
    with safeloader.install(num_workers=0):
        loader = DataLoader(Rows(), num_workers=2, persistent_workers=True, timeout=9)
        assert columns(loader)[2] == columns(loader)[2] == [os.getpid()] * 4


def test_auto_draws_as_seeding_by_batch_does():
    def draws(**options):
        with safeloader.install(**options):
            torch.manual_seed(0)
            return columns(DataLoader(Rows(), shuffle=True))[:2]

    assert draws(num_workers="auto") == draws(seeding="batch") != draws()


@pytest.mark.parametrize(
    ("options", "words"),
    [({"seeding": "batch"}, "does not apply"), ({"num_workers": 2}, "keeps num_workers=0")],
)
def test_a_stream_goes_without_what_would_change_it(options, words):
    with safeloader.install(**options), pytest.warns(match=words) as caught:
        loader = DataLoader(Unsharded(), None)
        assert list(loader) == list(loader) == [0, 1, 2]
    assert len(caught) == 1


def test_what_cannot_be_sent_is_an_error_only_when_iterated():
    with safeloader.install():
        loader = DataLoader(Rows(held=threading.Barrier(1)), num_workers=1)
        with pytest.raises(safeloader.PicklabilityError, match=r"dataset\.held"):
            iter(loader)
    with safeloader.install(pickling="strict"), pytest.raises(safeloader.PicklabilityError):
        DataLoader(Rows(held=lambda: 0), num_workers=1)


@needs_fork
def test_asking_for_fork_is_a_warning():
    with safeloader.install(), pytest.warns(match="always spawns"):
        assert ours(DataLoader(Rows(), num_workers=1, multiprocessing_context="fork"))


def test_workers_that_are_threads_are_left_alone():
    class Threads(SpawnContext):
        Process = ThreadProcess

    with safeloader.install() as installation:
        loader = DataLoader(Rows(), num_workers=1, multiprocessing_context=Threads())
        assert interception._tell("new_iterator", loader) is None
        assert installation.stats(loader).batches == 0


def test_copies_have_engines_of_their_own_and_a_loader_is_freed():
    with safeloader.install() as installation:
        loader = DataLoader(Rows(), num_workers=1)
        list(loader)
        for other in (copy.copy(loader), copy.deepcopy(loader), pickle.loads(pickle.dumps(loader))):
            assert installation.stats(other).batches == 0 and ours(other)
        assert installation.stats(loader).batches == 4
        dataset = weakref.ref(loader.dataset)
        del loader, other
        gc.collect()
        assert dataset() is None


def test_stats_of_what_was_not_measured():
    with safeloader.install() as installation:
        with pytest.raises(ValueError, match="no workers"):
            installation.stats(DataLoader(Rows()))
        with pytest.raises(TypeError, match="not a DataLoader"):
            installation.stats(Rows())


def test_another_engine_gets_the_context_and_one_warning():
    stateful = pytest.importorskip("torchdata.stateful_dataloader")
    with safeloader.install(max_skipped=1) as installation:
        with pytest.warns(match="torchdata's .* lacks warm workers.*: max_skipped") as caught:
            loader = stateful.StatefulDataLoader(Rows(), num_workers=1)
            assert loader.multiprocessing_context is safeloader.get_context()
            assert all(columns(loader)[3])
        assert [w.category for w in caught].count(safeloader.SafeLoaderWarning) == 1
        with pytest.raises(ValueError, match="engine of its own"):
            installation.stats(loader)
    assert loader.multiprocessing_context is None


@pytest.mark.parametrize("order", [1, -1])
def test_mixing_in_another_engine_warns(order):
    mixed = type("Mixed", (OwnEngine, safeloader.DataLoader)[::order], {})
    with pytest.warns(match="engine of its own.*no effect on it: max_skipped") as caught:
        loader = mixed(Rows(), max_skipped=1)
        assert columns(loader)[0] == [0, 1, 2, 3] and not ours(loader)
    assert len(caught) == 1
    with pytest.raises(TypeError, match="no state_dict"):
        loader.state_dict()


@pytest.mark.parametrize("order", [1, -1])
def test_mixed_with_torchdata_it_keeps_torchdatas_state(order):
    stateful = pytest.importorskip("torchdata.stateful_dataloader")
    mixed = type("Mixed", (stateful.StatefulDataLoader, safeloader.DataLoader)[::order], {})
    with pytest.warns(match="lacks warm workers"):
        assert mixed(Rows(), num_workers=1).multiprocessing_context is safeloader.get_context()
    loader, resumed = mixed(Rows()), mixed(Rows())
    next(iter(loader))
    resumed.load_state_dict(loader.state_dict())
    assert columns(resumed)[0] == [1, 2, 3]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_rebuilt_loader_keeps_the_engine_without_install(workers):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        own = safeloader.DataLoader(Rows(2, lambda: 0), num_workers=workers, max_skipped=1)
    with pytest.warns(match="Skipped") as caught:
        assert columns(rebuild(rebuild(own)))[0] == [0, 1, 3]
    assert len(caught) == 1, "the lambda was named again"
    assert not ours(DataLoader(Rows()))


def test_a_subclass_keeps_its_own_attributes():
    own = {"_options": {"a": 1}, "seeding": "by hand", "fetch_threads": None, "device": "meta"}

    class Loader(safeloader.DataLoader):
        def __init__(self):
            vars(self).update(own)
            super().__init__(Rows(bad=2), max_skipped=1)

        def resume(self):
            return "own"

    loader = Loader()
    with pytest.warns(match="Skipped"):
        assert columns(loader)[0] == columns(rebuild(loader))[0] == [0, 1, 3]
    assert own.items() <= vars(loader).items() and loader.resume() == "own"


@pytest.mark.parametrize("when", ["before", "after", "later"])
@pytest.mark.parametrize(
    ("name", "value"), [("device", "meta"), ("resume", True), ("verify", True), ("seeding", None)]
)
def test_a_subclass_may_assign_an_arguments_name_for_its_own_purpose(name, value, when):
    class Loader(safeloader.DataLoader):
        def __init__(self, dataset):
            self.assign("before")
            super().__init__(dataset, batch_size=2)
            self.assign("after")

        def assign(self, moment):
            if moment == when:
                setattr(self, name, value)

    loader = Loader(range(4))
    loader.assign("later")
    for each in (loader, copy.copy(loader)):
        assert [batch.tolist() for batch in each] == [[0, 1], [2, 3]]
        assert getattr(each, name) == value


def test_a_subclass_may_choose_an_option_by_an_attribute():
    class Loader(safeloader.DataLoader):
        max_skipped = 1

    with pytest.warns(match="Skipped"):
        assert columns(Loader(Rows(bad=2)))[0] == [0, 1, 3]
    assert Loader(Rows(), max_skipped=2).max_skipped == 2


def test_a_wrong_option_is_still_an_error_in_a_subclass_and_when_assigned():
    with pytest.raises(ValueError, match="seeding"):
        type("Loader", (safeloader.DataLoader,), {})(Rows(), seeding="by hand")
    loader = safeloader.DataLoader(Rows())
    loader.seeding = "by hand"
    with pytest.raises(ValueError, match="seeding"):
        iter(loader)


def test_a_subclass_may_wrap_the_iterator_and_collate_with_its_own_method():
    class Loader(DataLoader):
        def __init__(self):
            super().__init__(range(2), num_workers=1, collate_fn=self.shift)
            self.offset = 10

        def shift(self, indices):
            return indices[0] + self.offset

        def _get_iterator(self):
            return map(str, super()._get_iterator())

    with safeloader.install(pickling="quiet") as installation:
        loader = Loader()
        assert list(loader) == list(loader) == ["10", "11"]
    assert installation.stats(loader).workers == 1
