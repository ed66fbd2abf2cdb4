"""A resumed loader gives exactly what the first run went on to give."""

import io
import itertools
import json
import random
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
import toys
from samplers import (
    Counting,
    CountsAfterYielding,
    Cursors,
    Eager,
    Epochs,
    EpochsCountedFirst,
    Lazy,
    OwnGenerator,
    Place,
    SavesItsGenerator,
    StartsOverEarly,
)
from torch.utils import data
from toys import noisy, plain

import safeloader

pytestmark = pytest.mark.filterwarnings("error::safeloader.SafeLoaderWarning")
WORKERS = [{"num_workers": 0}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]
each_kind = pytest.mark.parametrize("workers", WORKERS, ids=str)


def stored(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def check_every_position(make, epochs=3):
    """Save before the first epoch, after each batch and between epochs; resume from each."""
    toys.seed(1)
    loader, batches, points = make(), [], []
    for epoch in range(epochs):
        points.append((epoch, len(batches), stored(loader.state_dict())))
        for batch in loader:
            batches.append((epoch, plain(batch)))
            points.append((epoch, len(batches), stored(loader.state_dict())))
    del loader
    for epoch, count, state in points:
        if state["finished"] and count and batches[count - 1][0] == epoch:
            epoch += 1
        if epoch < epochs:
            toys.seed(2)
            loader = make()
            loader.load_state_dict(state)
            rest = [(e, plain(batch)) for e in range(epoch, epochs) for batch in loader]
            assert rest == batches[count:], (epoch, count)
            del loader


def generator():
    return torch.Generator().manual_seed(9)


@each_kind
@pytest.mark.parametrize("length", [9, 10])
def test_with_a_generator_later_epochs_match_too(box, workers, length):
    box.fill(noisy, length)
    check_every_position(
        lambda: toys.loader(box, batch_size=2, shuffle=True, generator=generator(), **workers)
    )


@pytest.mark.parametrize("workers", WORKERS[:2], ids=str)
@pytest.mark.parametrize(
    "sampler", [lambda: data.RandomSampler(range(9)), Eager, Lazy, OwnGenerator]
)
def test_the_rest_of_the_epoch_matches_for_any_source_of_randomness(box, workers, sampler):
    box.fill(noisy)

    def make():
        return toys.loader(box, batch_size=None, sampler=sampler(), **workers)

    with warnings.catch_warnings():
        if sampler is Lazy and not workers["num_workers"]:  # its draws and the dataset's alternate
            warnings.filterwarnings("ignore", "The sampler does not give the order")
        check_every_position(make, epochs=1)


@each_kind
def test_a_samplers_own_state_is_the_one_at_the_last_batch_handed_out(box, workers):
    def make():
        return toys.loader(box.fill(noisy), batch_size=2, sampler=Counting(), **workers)

    first, second = make(), make()
    iterator = iter(first)
    next(iterator), next(iterator)
    state, rest = stored(first.state_dict()), plain(list(iterator))
    del first, iterator
    second.load_state_dict(state)
    assert plain(list(second)) == rest and second.sampler.yielded == 5
    assert sorted(torch.cat([batch["index"] for batch in second]).tolist()) == list(range(9))


@pytest.mark.parametrize("workers", WORKERS[:2], ids=str)
@pytest.mark.parametrize(
    "sampler",
    [Epochs, Cursors, EpochsCountedFirst, CountsAfterYielding, StartsOverEarly, SavesItsGenerator],
)
def test_other_kinds_of_sampler_state(box, workers, sampler):
    box.fill(noisy)
    check_every_position(
        lambda: toys.loader(box, batch_size=2, sampler=sampler(), generator=generator(), **workers)
    )


@each_kind
@pytest.mark.parametrize(("earlier", "taken"), [(9, 0), (9, 1), (1, 1), (1, 2)])
def test_where_the_epoch_before_stopped_makes_no_difference(box, workers, earlier, taken):
    first, second = (
        toys.loader(box.fill(), batch_size=2, sampler=Place(), **workers) for _ in range(2)
    )
    list(itertools.islice(first, earlier))
    list(itertools.islice(first, taken))
    second.load_state_dict(first.state_dict())
    del first
    assert toys.outcomes(second) == [[0, 1], [2, 3], [4, 5], [6, 7]][taken:]


@pytest.mark.parametrize("kind", [toys.Map, toys.Stream, toys.StatefulStream])
def test_an_interrupted_batch_is_not_lost_in_silence(kind):
    interrupts = [KeyboardInterrupt()]

    def read(index):
        if index == 3 and interrupts:
            raise interrupts.pop()
        return index

    first, second = (safeloader.DataLoader(kind().fill(read, 6), batch_size=2) for _ in range(2))
    iterator, rest = iter(first), [[2, 3], [4, 5]]
    with pytest.raises(KeyboardInterrupt):
        list(iterator)
    if kind is toys.Map:
        second.load_state_dict(first.state_dict())
        assert toys.outcomes(second) == toys.outcomes(iterator) == rest
        return
    with pytest.raises(RuntimeError, match="ended by KeyboardInterrupt"):
        next(iterator)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Stream has no state_dict")
        second.load_state_dict(first.state_dict())
    assert toys.outcomes(second) == rest


def test_an_interrupted_sampler_does_not_end_the_epoch_in_silence():
    class Interrupted:
        def __iter__(self):
            raise KeyboardInterrupt
            yield

    iterator = iter(safeloader.DataLoader(range(3), sampler=Interrupted()))
    with pytest.raises(KeyboardInterrupt):
        next(iterator)
    with pytest.raises(RuntimeError, match="ended by KeyboardInterrupt"):
        next(iterator)


def test_a_subclass_wraps_the_iterator_that_state_dict_started_once():
    class Doubling(safeloader.DataLoader):
        def __iter__(self):
            yield from (2 * batch for batch in super().__iter__())

    loader = Doubling(range(3))
    assert loader.state_dict()["batches"] == 0
    assert toys.outcomes(loader) == [[0], [2], [4]]


def test_a_finished_state_begins_a_new_epoch_if_persistent_workers_are_switched_off():
    with safeloader.install(num_workers=0):
        first, second = (
            safeloader.DataLoader(range(3), num_workers=1, persistent_workers=True) for _ in "12"
        )
        list(first)
        second.load_state_dict(first.state_dict())
        assert toys.outcomes(second) == [[0], [1], [2]]


def test_set_epoch_after_loading_a_finished_state_wins():
    first, second = (toys.loader(range(7), sampler=Epochs(), num_workers=0) for _ in range(2))
    list(first)
    second.load_state_dict(first.state_dict())
    first.sampler.epoch = second.sampler.epoch = 5
    assert toys.outcomes(second) == toys.outcomes(first)


@each_kind
def test_a_stateful_stream(stateful_stream, workers):
    def make():
        stateful_stream.fill(noisy, 9)
        return toys.loader(stateful_stream, batch_size=2, generator=generator(), **workers)

    check_every_position(make, epochs=2)


class Letters(data.IterableDataset):
    """It is its own iterator, and can take a state only once its reader is open."""

    def __iter__(self):
        self.reader = io.StringIO("abcde")
        return self

    def __next__(self):
        if letter := self.reader.read(1):
            return letter
        raise StopIteration

    def state_dict(self):
        return {"offset": self.reader.tell()}

    def load_state_dict(self, state):
        self.reader.seek(state["offset"])


@pytest.mark.parametrize("workers", WORKERS, ids=str)
def test_a_stream_that_is_its_own_iterator(workers):
    workers = {**workers, "num_workers": min(1, workers["num_workers"])}
    check_every_position(lambda: toys.loader(Letters(), batch_size=2, **workers), epochs=2)


@pytest.mark.parametrize(
    "dataset", [range(6), toys.StatefulStream().fill(length=6)], ids=["map", "stream"]
)
def test_a_loop_that_counts_epochs_adds_finished_and_repeats_nothing(dataset):
    def train(loader, first):
        return [(e, x.tolist(), loader.state_dict()) for e in range(first, 2) for x in loader]

    steps = train(safeloader.DataLoader(dataset, 2), 0)
    for done, (epoch, _, state) in enumerate(steps, 1):
        loader = safeloader.DataLoader(dataset, 2)
        loader.load_state_dict(state)
        rest = train(loader, epoch + state["finished"])
        assert [step[:2] for step in rest] == [step[:2] for step in steps[done:]]


def test_a_stream_whose_iterator_has_the_state():
    check_every_position(lambda: toys.loader(Cursors(), batch_size=3, num_workers=0))


@pytest.mark.parametrize("workers", WORKERS[:2], ids=str)
def test_any_other_stream_is_replayed_with_a_warning(stream, workers):
    stream.fill(noisy, 9)
    with pytest.warns(safeloader.SafeLoaderWarning, match="Stream has no state_dict"):
        check_every_position(
            lambda: toys.loader(stream, batch_size=2, generator=generator(), **workers), epochs=2
        )


@each_kind
def test_far_into_an_epoch_few_samples_are_read_again(box, workers, tmp_path):
    def read(index):
        if (tmp_path / "resumed").exists():
            (tmp_path / str(index)).touch()
        return noisy(index)

    first = toys.loader(box.fill(read, 1010), shuffle=True, **workers)
    iterator = iter(first)
    assert sum(1 for _ in itertools.islice(iterator, 1000)) == 1000
    state, rest = first.state_dict(), plain(list(iterator))
    del first, iterator
    (tmp_path / "resumed").touch()
    second = toys.loader(box, shuffle=True, **workers)
    second.load_state_dict(state)
    assert plain(list(second)) == rest
    assert len(list(tmp_path.iterdir())) <= 1 + 10 + 2 * 64


@each_kind
def test_resuming_again_and_again_after_a_break(box, workers):
    def make():
        return toys.loader(box.fill(noisy, 11), shuffle=True, generator=generator(), **workers)

    toys.seed(1)
    expected, got, state = plain(list(make())), [], {}
    toys.seed(1)
    while len(got) < 11:
        loader = make()
        loader.load_state_dict(state)
        got += itertools.islice(loader, 3)
        state = loader.state_dict()
        del loader
    assert plain(got) == expected


@pytest.mark.parametrize(("before", "after"), [(2, 0), (0, 2), (2, 1)])
def test_another_worker_count_resumes_at_the_right_sample(box, before, after):
    first, second = (toys.loader(box.fill(), shuffle=True, num_workers=n) for n in (before, after))
    iterator = iter(first)
    assert len([next(iterator) for _ in range(5)]) == 5
    with pytest.warns(safeloader.SafeLoaderWarning, match="random draws differ"):
        second.load_state_dict(first.state_dict())
    rest = toys.outcomes(iterator)
    assert toys.outcomes(second) == rest


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
def test_out_of_order_no_sample_is_lost_or_repeated(box, workers, tmp_path):
    def read(index):
        while index == 0 and not (tmp_path / "go").exists():
            pass
        return index

    first = toys.loader(box.fill(read), batch_size=None, in_order=False)
    seen = list(itertools.islice(first, 4))
    (tmp_path / "go").touch()
    second = toys.loader(box, batch_size=None, in_order=False, num_workers=workers)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This state was saved with")
        second.load_state_dict(first.state_dict())
    assert 0 not in seen and sorted([*seen, *second]) == list(range(12))


def halfway(loader):
    next(iter(loader))
    return loader.state_dict()


def test_resuming_workers_leaves_the_callers_generators_alone(box):
    state = halfway(toys.loader(box.fill(), shuffle=True))
    loader = toys.loader(box, shuffle=True)
    loader.load_state_dict(state)
    assert loader.state_dict() == state
    before = torch.get_rng_state()
    assert len(list(loader)) == 11 and torch.get_rng_state().equal(before)


@pytest.mark.parametrize(
    ("dataset", "arguments", "named"),
    [
        (range(13), {}, r"len\(dataset\) was 12 and is now 13"),
        (range(12), {"batch_size": 2}, "batch_size was 1 and is now 2"),
        (range(12), {"shuffle": True}, "sampler was SequentialSampler"),
        (range(12), {"generator": generator()}, "generator was none"),
        (toys.Stream(), {}, "kind of dataset was map"),
    ],
)
def test_a_loader_that_it_does_not_fit_refuses_it(dataset, arguments, named):
    loader, first = safeloader.DataLoader(dataset, **arguments), safeloader.DataLoader(range(12))
    with pytest.raises(ValueError, match=f"{named}.*Fix"):
        loader.load_state_dict(halfway(first))
    list(first)
    with pytest.warns(safeloader.SafeLoaderWarning, match="a new one begins"):
        loader.load_state_dict(first.state_dict())


def test_a_stream_needs_the_same_worker_count():
    state = halfway(safeloader.DataLoader(toys.StatefulStream()))
    with pytest.raises(ValueError, match="num_workers was 0 and is now 2"):
        toys.loader(toys.StatefulStream()).load_state_dict(state)


def test_what_is_not_a_state_is_refused():
    loader = safeloader.DataLoader(range(3))
    with pytest.raises(ValueError, match="format version 2"):
        loader.load_state_dict({**halfway(loader), "version": 2})
    with pytest.raises(ValueError, match="not a whole state"):
        loader.load_state_dict({"_num_yielded": 1})
    with pytest.raises(TypeError, match="got a NoneType"):
        loader.load_state_dict(None)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("wrap", [int, np.int64, torch.tensor])
def test_a_sampler_that_gives_another_order_is_refused_unless_trusted(workers, wrap):
    def make(seed):
        order = [*map(wrap, random.Random(seed).sample(range(40), 40))]
        return toys.loader(range(40), batch_size=4, sampler=order, num_workers=workers)

    loader = make(0)
    loader.load_state_dict(halfway(make(3)))
    with pytest.raises(ValueError, match=r'set_epoch.*resume="trust"'):
        iter(loader)
    loader.resume = "trust"
    with pytest.warns(safeloader.SafeLoaderWarning, match="set_epoch"):
        assert len(list(loader)) == 9


def test_a_failing_state_dict_stops_only_saving():
    class Broken(toys.StatefulStream):
        def state_dict(self):
            raise NotImplementedError("later")

    loader = safeloader.DataLoader(Broken())
    assert len(list(loader)) == 12
    with pytest.raises(RuntimeError, match="could not be saved: NotImplementedError: later"):
        loader.state_dict()


@pytest.mark.parametrize("workers", [0, 2])
def test_states_of_format_1_still_load(box, workers):
    folder = Path(__file__).parents[1] / "released"
    loader = toys.loader(box.fill(noisy, 9), batch_size=2, shuffle=True, num_workers=workers)
    loader.load_state_dict(safeloader.load(folder / f"v1-{workers}-workers.pt.xz"))
    expected = json.loads((folder / f"v1-{workers}-workers.json").read_text())
    assert [[batch["index"].tolist(), batch["python"].tolist()] for batch in loader] == expected


@pytest.mark.parametrize("seeding", ["worker", "batch"])
def test_a_state_shares_no_part_with_the_loader(box, seeding):
    def empty(part):
        if isinstance(part, (dict, list, tuple)):
            for each in part.values() if isinstance(part, dict) else part:
                empty(each)
            getattr(part, "clear", tuple)()

    loader = toys.loader(box, shuffle=True, generator=torch.Generator(), seeding=seeding)
    batches = iter(loader)
    next(batches)
    expected = repr(loader.state_dict()["order"])
    empty(loader.state_dict())
    assert repr(loader.state_dict()["order"]) == expected
