"""An error arrives at its batch and says which sample caused it, and the epoch goes on."""

import contextlib
import functools
import gc
import operator
import os
import pickle
import re
import sys
import threading
import time
import weakref

import pytest
import torch
import toys
from torch.utils.data import IterableDataset, Subset
from toys import outcomes

import safeloader
from safeloader._engine.scheduling import scheduler

both = pytest.mark.parametrize("workers", [0, 2])


def text(error):
    return "\n".join([str(error), *getattr(error, "__notes__", ())])


def failing(error, *bad):
    def read(index):
        if index in bad:
            raise error
        return index

    return read


RAISE = f"{__file__}:{failing.__code__.co_firstlineno + 3}"


class TwoArguments(Exception):
    def __init__(self, one, other):
        super().__init__(one, other)


@both
@pytest.mark.parametrize("kind", [ValueError, KeyError, FileNotFoundError])
def test_the_error_takes_the_place_of_its_batch(box, workers, kind):
    loader = toys.loader(box.fill(failing(kind("bad"), 5), 9), batch_size=3, num_workers=workers)
    first, error, last = outcomes(loader)
    assert (first, type(error), last) == ([0, 1, 2], kind, [6, 7, 8])
    assert "sample at index 5" in text(error)
    if workers:
        assert all(part in str(error) for part in ("worker process 1", "Traceback", RAISE, "\n"))


def test_a_local_class_of_error_comes_back_as_itself(box):
    class Local(Exception):
        pass

    with pytest.raises(Local, match="index 0"):
        list(toys.loader(box.fill(failing(Local, 0))))


def test_an_error_that_one_string_cannot_make_is_a_runtime_error(box):
    with pytest.raises(RuntimeError, match="Caught TwoArguments"):
        list(toys.loader(box.fill(failing(TwoArguments(1, 2), 0))))


@both
def test_stop_iteration_does_not_end_the_epoch(box, workers):
    box.fill(failing(StopIteration, 1), 3)
    first, error, last = outcomes(toys.loader(box, num_workers=workers))
    assert (first, type(error), last) == ([0], RuntimeError, [2])
    assert "StopIteration" in str(error) and "index 1" in text(error)


def test_an_error_in_a_subset_names_the_sample():
    subset = Subset(toys.Map().fill(failing(ValueError, 7)), [9, 8, 7])
    (error,) = outcomes(toys.loader(subset, batch_size=3, num_workers=0))
    assert "sample at index 2" in text(error)


@both
def test_an_error_in_collate_fn_names_the_batch(box, workers):
    loader = toys.loader(box.fill(length=4), batch_size=2, num_workers=workers)
    loader.collate_fn = lambda samples: 1 / samples[0]
    error, last = outcomes(loader)
    assert "collating the batch of indices [0, 1]" in text(error) and last == 0.5


def test_a_failed_init_is_the_error_of_each_of_that_workers_batches(box):
    loader = toys.loader(box.fill(length=4), worker_init_fn=failing(OSError("no"), 1))
    results = outcomes(loader)
    assert results[::2] == [[0], [2]] and [type(error) for error in results[1::2]] == [OSError] * 2
    assert "worker_init_fn" in str(results[3])


def test_a_stream_that_raises_ends_for_that_worker_only(stream):
    results = outcomes(toys.loader(stream.fill(failing(ValueError, 1), 8)))
    assert results[:2] + results[3:] == [[0], [2], [3], [4], [5], [6], [7]]
    assert "position 1 of its stream" in str(results[2])


def test_a_batch_that_cannot_be_pickled_is_an_error(box):
    box.fill(lambda index: {"lock": threading.Lock()} if index == 1 else index, 3)
    first, error, last = outcomes(toys.loader(box, batch_size=None))
    assert (first, type(error), last) == (0, safeloader.PicklabilityError, 2)
    assert [finding.path for finding in error.report.findings] == ["dataset[1]['lock']"]


def test_what_collate_fn_made_is_shown_there(box):
    def collate(samples):
        return {"lock": threading.Lock()}

    (error,) = outcomes(toys.loader(box.fill(length=1), collate_fn=collate))
    (finding,) = error.report.findings
    assert (finding.path, finding.filename) == ("batch['lock']", __file__)


class Unloadable:
    def __reduce__(self):
        return int, ("not a number",)


def test_a_batch_that_cannot_be_unpickled_is_an_error(box):
    box.fill(lambda index: Unloadable() if index == 1 else index, 3)
    first, error, last = outcomes(toys.loader(box, batch_size=None))
    assert (first, type(error), last) == (0, ValueError, 2)
    assert "indices 1" in text(error)


def test_a_dataset_that_cannot_be_unpickled_is_an_error(box):
    with pytest.raises(safeloader.PicklabilityError, match=r"dataset\.part .* ValueError"):
        list(toys.loader(box.fill(part=Unloadable())))


@both
def test_a_samplers_error_comes_after_the_batches_before_it(box, workers):
    class Sampler:
        def __iter__(self):
            yield from (0, 1)
            raise KeyError("sampler")

    *batches, error = outcomes(toys.loader(box.fill(), sampler=Sampler(), num_workers=workers))
    assert batches == [[0], [1]] and type(error) is KeyError


def test_an_index_that_cannot_be_sent(box):
    first, error, last = outcomes(toys.loader(box.fill(), sampler=[0, threading.Lock(), 2]))
    assert (first, type(error), last) == ([0], pickle.PicklingError, [2])
    assert "The sampler gave" in str(error)


def stuck_until(path):
    def read(index):
        while index == 3 and not path.exists():
            time.sleep(0.01)
        return index

    return read


STUCK = r"fetching the sample at index 3\.\n"
if sys.platform != "win32":  # which has no signal to ask for a stack
    STUCK += rf".*{re.escape(__file__)}:\d+, in read"


def test_a_timeout_shows_the_stuck_sample_and_can_be_outlived(tmp_path):
    dataset = toys.Map().fill(stuck_until(tmp_path / "go"), 6)
    with toys.loader(dataset, batch_size=2, num_workers=1, timeout=1) as loader:
        iterator = iter(loader)
        assert next(iterator).tolist() == [0, 1]  # the cold start does not count
        with pytest.raises(
            RuntimeError, match=f"(?s)DataLoader timed out after 1 seconds.*{STUCK}"
        ):
            next(iterator)
        (tmp_path / "go").touch()
        assert outcomes(iterator) == [[2, 3], [4, 5]]


def test_a_long_stall_is_a_warning(box, tmp_path, monkeypatch):
    list(toys.loader(box))  # so that both workers are warm
    monkeypatch.setattr(scheduler, "STALL_SECONDS", 1.5)
    iterator = iter(toys.loader(box.fill(stuck_until(tmp_path / "go"), 4), batch_size=2))
    assert next(iterator).tolist() == [0, 1]
    threading.Timer(3.5, (tmp_path / "go").touch).start()
    with pytest.warns(safeloader.SafeLoaderWarning, match=f"(?s)no batch for.*{STUCK}"):
        assert next(iterator).tolist() == [2, 3]


@both
def test_skipped_samples_are_named_and_counted(box, workers):
    box.fill(failing(ValueError("torn"), 1, 4, 5), 8)
    loader = toys.loader(box, batch_size=2, num_workers=workers, max_skipped=3)
    for _ in range(2):
        with pytest.warns(safeloader.SafeLoaderWarning) as caught:
            assert outcomes(loader) == [[0], [2, 3], [6, 7]]
        messages = [str(w.message) for w in caught if w.category is safeloader.SafeLoaderWarning]
        assert len(messages) == 3 and "index 4" in messages[1] and f"torn at {RAISE}" in messages[1]
        assert (loader.stats().skipped, loader.stats().samples) == ((1, 4, 5), 5)


@both
@pytest.mark.filterwarnings("ignore::safeloader.SafeLoaderWarning")
@pytest.mark.parametrize("bad", [(0, 3, 4), (3, 4, 5)])
def test_the_limit_on_skipping_is_for_all_workers_together(box, workers, bad):
    box.fill(failing(ValueError, *bad), 9)
    _, error, last = outcomes(toys.loader(box, batch_size=3, num_workers=workers, max_skipped=2))
    assert type(error) is ValueError and last == [6, 7, 8]
    assert f"index {bad[2]}" in text(error) and "max_skipped=2 is used up" in text(error)


@both
def test_a_sample_is_skipped_out_of_getitems(box, workers):
    read = failing(ValueError, 2)
    box.fill(length=4, __getitems__=lambda indices: [read(index) for index in indices])
    with pytest.warns(safeloader.SafeLoaderWarning, match="index 2"):
        assert outcomes(toys.loader(box, batch_size=4, num_workers=workers, max_skipped=1)) == [
            [0, 1, 3]
        ]


def test_a_generator_that_raises_is_not_skipped_because_its_rest_would_be_lost():
    stream = toys.Stream().fill(failing(ValueError, 2))
    *batches, error = outcomes(toys.loader(stream, num_workers=0, max_skipped=5))
    assert batches == [[0], [1]] and type(error) is ValueError


class Divisions(IterableDataset):
    def __iter__(self):
        return map(functools.partial(operator.floordiv, 60), [1, 2, 3, 0])


class CountedDivisions(IterableDataset):
    def __len__(self):
        return 4

    def __iter__(self):
        return (60 // n for n in [1, 2, 3, 0])


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", [Divisions, CountedDivisions])
def test_a_streams_last_item_is_skipped(kind, workers):
    loader = toys.loader(kind(), batch_size=8, num_workers=workers, max_skipped=1)
    with pytest.warns(safeloader.SafeLoaderWarning, match="position 3.*ended right after it"):
        assert outcomes(loader) == [[60, 30, 20]]


def damaged(index):
    if index == 0:
        raise ValueError("damaged")
    return index


class BrokenSampler:
    def __iter__(self):
        yield int("no index")


@pytest.mark.filterwarnings("ignore:Skipped")
@pytest.mark.parametrize(
    ("read", "arguments"),
    [
        (damaged, {"num_workers": 0}),
        (damaged, {"num_workers": 0, "max_skipped": 1}),
        (damaged, {"num_workers": 0, "fetch_threads": 2}),
        (damaged, {"num_workers": 1}),
        (lambda _: next(iter(())), {"num_workers": 0}),
        (toys.same, {"num_workers": 0, "sampler": BrokenSampler()}),
        (toys.same, {"num_workers": 1, "sampler": BrokenSampler()}),
        (toys.same, {"num_workers": 1, "sampler": [threading.Lock()]}),
        (lambda _: os._exit(3), {"num_workers": 1, "max_restarts": 0}),
    ],
)
def test_a_handled_error_keeps_none_of_the_callers_locals_alive(box, read, arguments):
    def step():
        activations = toys.Map()
        with contextlib.suppress(Exception):
            next(batches)
        return weakref.ref(activations)

    batches = iter(toys.loader(box.fill(read), batch_size=2, **arguments))
    gc.disable()
    try:
        kept = [step(), step()]
        assert [reference() for reference in kept] == [None, None]
    finally:
        gc.enable()


def test_a_streams_failing_length_does_not_hide_the_error_that_ended_it():
    class Rows(torch.utils.data.IterableDataset):
        def __len__(self):
            raise ValueError("not known")

        def __iter__(self):
            yield 1
            raise OSError("the cause")

    with pytest.raises(OSError, match="the cause"):
        next(iter(toys.loader(Rows(), batch_size=4, num_workers=0, max_skipped=1)))
