"""With seeding="batch", the batches do not depend on the workers; "auto" chooses how many."""

import copy
import itertools
import os
import pickle
import random
import time
from pathlib import Path

import numpy as np
import pytest
import samplers
import torch
import toys
from faults import Fault
from toys import plain

import safeloader
from safeloader._batches import seeding
from safeloader._engine.options import AutoWorkers
from safeloader._engine.pool import Worker
from safeloader._engine.scheduling.tuner import Tuner

COUNTS = [{"num_workers": n} for n in (1, 2, "auto")] + [{"persistent_workers": True}]
each_count = pytest.mark.parametrize("workers", COUNTS, ids=str)


class Noisy:
    """It draws from the global generators, and from one of each kind that it holds."""

    def __init__(self):
        self.own = [random.Random(0), np.random.default_rng(0), np.random.RandomState(0)]
        self.torchs = torch.Generator()

    def __len__(self):
        return 12

    def __getitem__(self, index):
        shared = random.random(), np.random.randn(), torch.rand((), dtype=torch.float64)
        own = torch.rand((), generator=self.torchs, dtype=torch.float64)
        draws = [index, *shared, own, *(one.random() for one in self.own)]
        return torch.tensor([*map(float, draws)], dtype=torch.float64)


def make(workers, dataset=None, **arguments):
    arguments = {"batch_size": 2, "seeding": "batch", **arguments, **workers}
    return toys.loader(Noisy() if dataset is None else dataset, **arguments)


ORDERS = {
    "shuffle": lambda: {"shuffle": True},
    "generator": lambda: {"shuffle": True, "generator": torch.Generator().manual_seed(1)},
    "eager": lambda: {"sampler": samplers.Eager()},
    "lazy": lambda: {"sampler": samplers.Lazy()},
}


@each_count
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("stop", [None, 3])
def test_any_count_gives_the_same_batches_and_leaves_the_same_generators(workers, order, stop):
    def epochs(workers):
        toys.seed(0)
        loader = make(workers, **ORDERS[order]())
        return plain(
            [
                (batch, random.random(), np.random.randn(), torch.rand(1))
                for _ in range(3)
                for batch in itertools.islice(loader, stop)
            ]
        )

    assert epochs(workers) == epochs({"num_workers": 0})


def test_every_draw_is_new_and_the_trainers_generators_stay():
    loader = make({"num_workers": 0}, shuffle=True)
    drawn = torch.cat([*loader, *loader])
    assert len(drawn[:, 1:].unique()) == 24 * 7
    assert plain(loader.dataset.own[1].random(3)) == plain(np.random.default_rng(0).random(3))


def test_the_seeds_never_change():
    """Saved states rely on them."""
    loader = make({"num_workers": 0}, generator=torch.Generator().manual_seed(0))
    assert next(iter(loader))[0, 1].item() == 0.7320176803697872


def test_each_rank_has_draws_of_its_own(monkeypatch):
    def first(rank):
        monkeypatch.setattr("safeloader._batches.seeding.rank_and_world_size", lambda: (rank, 2))
        toys.seed(0)
        return next(iter(make({"num_workers": 0}, shuffle=True)))

    assert (first(0) == first(1)).all(0).tolist() == [True] + [False] * 7


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(("before", "after"), [(0, 2), (2, 0), (1, "auto"), ("auto", 1)])
@pytest.mark.filterwarnings("error::safeloader.SafeLoaderWarning")
def test_a_state_resumes_under_any_count_later_epochs_too(order, before, after):
    toys.seed(0)
    loader, batches, states = make({"num_workers": before}, **ORDERS[order]()), [], []
    for epoch in range(3):
        for batch in loader:
            batches.append(plain(batch))
            states.append((epoch, loader.state_dict()))
    for count in (1, 4, len(batches) // 3, len(batches) // 3 + 2):
        (epoch, state), _ = states[count - 1], toys.seed(5)
        loader = make({"num_workers": after}, **ORDERS[order]())
        loader.load_state_dict(state)
        rest = [plain(x) for _ in range(epoch + state["finished"], 3) for x in loader]
        assert rest == batches[count:]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_state_of_format_1_resumes_at_the_right_sample(box, workers):
    state = safeloader.load(Path(__file__).parents[1] / "released" / f"v1-{workers}-workers.pt.xz")
    loaders = [
        toys.loader(box.fill(length=9), batch_size=2, shuffle=True, num_workers=count)
        for count in (workers, "auto")
    ]
    loaders[0].load_state_dict(state)
    with pytest.warns(safeloader.SafeLoaderWarning, match="random draws differ"):
        loaders[1].load_state_dict(state)
    assert toys.outcomes(loaders[0]) == toys.outcomes(loaders[1]) != []


def test_a_seeded_state_resumes_at_the_right_sample_without_seeding(box):
    first = make({"num_workers": 0}, box, shuffle=True)
    second = toys.loader(box, batch_size=2, shuffle=True)
    iterator = iter(first)
    next(iterator)
    with pytest.warns(safeloader.SafeLoaderWarning, match="random draws differ"):
        second.load_state_dict(first.state_dict())
    assert toys.outcomes(second) == toys.outcomes(iterator)


def test_a_free_worker_takes_the_batch_behind_a_slow_one(box, tmp_path):
    def read(index):
        (tmp_path / str(index)).touch()
        while index == 0 and not all((tmp_path / name).exists() for name in "123"):
            time.sleep(0.01)
        with open(tmp_path / "log", "a") as log:
            print(index, file=log)
        return index

    assert list(make({"timeout": 60}, box.fill(read), batch_size=None)) == list(range(12))
    assert sorted(map(int, (tmp_path / "log").read_text().split())) == list(range(12))


def test_a_restart_replays_nothing_and_changes_nothing(box, tmp_path):
    fault = Fault(tmp_path / "flag", "fetching", "exit", index=9)

    def read(index):
        (tmp_path / f"{index}-{os.getpid()}").touch()
        return fault.read(index)["torch"]

    def epoch(workers):
        toys.seed(0)
        return plain(list(make({"num_workers": workers, "max_restarts": 1}, box.fill(read))))

    expected = epoch(0)
    fault.flag.touch()
    with pytest.warns(safeloader.SafeLoaderWarning, match="index 9"):
        assert epoch(1) == expected
    assert len(list(tmp_path.glob("0-*"))) == 2  # here, and in the first worker


def test_a_stream_is_refused(stream):
    with pytest.raises(ValueError, match=r"needs a map-style dataset.*Fix"):
        safeloader.DataLoader(stream, seeding="batch")


def test_auto_is_a_count_to_others_and_itself_when_rebuilt(box):
    loader = toys.loader(box, num_workers="auto")
    assert 0 < loader.num_workers <= os.cpu_count()
    for count in (loader.num_workers, copy.deepcopy(loader).num_workers):
        rebuilt = toys.loader(box, num_workers=pickle.loads(pickle.dumps(count)))
        assert len(list(rebuilt)) == 12 and rebuilt.stats().workers_reason
    with pytest.raises(ValueError, match=r"num_workers='many'.*Fix"):
        safeloader.DataLoader(box, num_workers="many")


class Caching(toys.Map):
    def __getitem__(self, index):
        return self.cache.setdefault(index, index * self.scale)


def test_auto_never_runs_the_dataset_in_the_trainer():
    dataset = Caching().fill(length=4, cache={}, scale=1)
    loader = toys.loader(dataset, batch_size=None, num_workers="auto", persistent_workers=True)
    assert list(loader) == [0, 1, 2, 3] and dataset.cache == {}
    dataset.scale = 10
    assert list(loader) == [0, 10, 20, 30]
    assert loader.stats().workers > 0 and "has chosen" in str(loader.stats())


def test_the_count_can_change_in_the_middle_of_an_epoch(box, monkeypatch):
    wanted = [1]
    monkeypatch.setattr(Tuner, "is_due", lambda tuner: True)
    monkeypatch.setattr(Tuner, "decide", lambda tuner, room: setattr(tuner, "count", wanted[0]))
    box.fill(lambda index: time.sleep(0.002) or (index, os.getpid()), 100_000)
    loader = toys.loader(box, batch_size=None, num_workers="auto")
    iterator, seen = iter(loader), []
    for wanted[0] in (1, 2, 1):
        seen += itertools.islice(iterator, 20)
        while {len({maker for _, maker in seen[-20:]}), loader.stats().workers} != {wanted[0]}:
            seen.append(next(iterator))
    assert [index for index, _ in seen] == list(range(len(seen)))


@pytest.mark.parametrize("generator", [False, True])
def test_auto_loads_a_dataset_that_cannot_be_sent_without_workers(box, generator):
    def epochs(workers):
        toys.seed(0)
        own = torch.Generator().manual_seed(1) if generator else None
        loader = make({"num_workers": workers}, box, shuffle=True, generator=own)
        return [plain(list(loader)) for _ in range(2)], torch.rand(1).item()

    unsendable = (number for number in ())
    box.fill(lambda index: (index, torch.rand(1), len([unsendable])))
    with pytest.warns(safeloader.SafeLoaderWarning, match="without workers") as warned:
        assert epochs("auto") == epochs(0)
    assert len(warned) == 1
    with pytest.raises(safeloader.PicklabilityError):
        toys.loader(box, num_workers="auto", worker_init_fn=toys.same)


def test_auto_leaves_a_dataset_that_uses_cuda_to_workers(box):
    loader = toys.loader(box.fill(lambda index: torch.ones(1).cuda(), 2), num_workers="auto")
    with pytest.raises(safeloader.WorkerCudaError):
        list(loader)


def test_auto_gives_a_stream_one_count_and_keeps_that_of_its_state(stateful_stream):
    first = toys.loader(stateful_stream, batch_size=None, num_workers=AutoWorkers(1))
    second = toys.loader(stateful_stream, batch_size=None, num_workers=AutoWorkers(2))
    seen = list(itertools.islice(first, 5))
    second.load_state_dict(first.state_dict())
    assert [*seen, *second] == list(range(12)) and second.stats().workers == 1


class Pipeline:
    """Like a library's `Compose`, it is callable and has a length."""

    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __len__(self):
        return 1

    def __call__(self):
        return self.rng.random()


PIPELINE, PIPELINES = Pipeline(), {"train": Pipeline()}


class UsesPipelines(toys.Map):
    pipeline = Pipeline()

    def __getitem__(self, index):
        return torch.tensor([PIPELINE(), PIPELINES["train"](), self.pipeline()])


def test_generators_in_globals_and_class_attributes_are_seeded():
    def epoch(count):
        toys.seed(0)
        return torch.cat(list(make({"num_workers": count}, UsesPipelines())))

    assert epoch(0).equal(epoch(2)) and len(epoch(0).unique()) == 36


def test_sums_are_the_same_to_the_last_bit(box):
    def epoch(count):
        toys.seed(0)
        box.fill(lambda index: torch.randn(3, 224, 224).mean(), 4)
        return torch.cat(list(make({"num_workers": count}, box)))

    threads = torch.get_num_threads()
    assert epoch(0).equal(epoch(1)) and torch.get_num_threads() == threads


def test_loaders_that_share_a_generator_shuffle_alike_with_any_count(box):
    def pairs(count):
        arguments = {"shuffle": True, "generator": torch.Generator().manual_seed(0)}
        one, other = (make({"num_workers": count}, box, **arguments) for _ in "12")
        return plain(list(zip(one, other, strict=True)))

    assert pairs(0) == pairs(1)


class Clip(torch.utils.data.Dataset):
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.rng.random()


def test_of_many_generators_a_batch_seeds_only_those_that_it_uses(monkeypatch):
    def epoch(**options):
        torch.manual_seed(0)
        return list(safeloader.DataLoader(clips, None, seeding="batch", **options))

    clips, seeded, seed_one = (
        torch.utils.data.ConcatDataset(map(Clip, range(40))),
        [],
        seeding._seed_one,
    )
    monkeypatch.setattr(seeding, "_seed_one", lambda *given: seeded.append(1) or seed_one(*given))
    draws = epoch()
    assert len(seeded) == len({*draws}) == 80 and "rng" not in vars(Clip)
    assert clips.datasets[3].rng.random() == np.random.default_rng(3).random()
    monkeypatch.setattr(seeding, "_MANY", 1000)
    assert epoch() == draws and len(seeded) == 80 + 80 * 40
    monkeypatch.undo()
    assert epoch(num_workers=2) == draws


class ClipWithAnAlias(Clip):
    draw = None

    def __getitem__(self, index):
        self.draw = self.draw or self.rng.random
        return self.draw()


def test_of_many_generators_one_that_gets_an_alias_is_still_seeded():
    def epoch(kind):
        torch.manual_seed(0)
        clips = torch.utils.data.ConcatDataset(map(kind, range(40)))
        return list(safeloader.DataLoader(clips, None, seeding="batch"))

    assert epoch(ClipWithAnAlias) == epoch(Clip)


def test_a_task_that_is_revoked_just_as_its_worker_begins_it_is_still_made(box, monkeypatch):
    """The trainer counts such a task as begun, but the worker sees that it is revoked."""
    revoke, races = Worker.revoke, []

    def revoke_as_the_first_begins(worker):
        if not (count := revoke(worker)):
            return 0
        races.append(worker._tasks_sent - count + 1)
        worker._taken_back.remove(races[-1])
        return count - 1

    def read(index):
        time.sleep(0.5 * (index == 0))
        return index

    monkeypatch.setattr(Worker, "revoke", revoke_as_the_first_begins)
    loader = toys.loader(box.fill(read, 8), batch_size=None, seeding="batch", timeout=30)
    for _ in range(60):  # until both workers have started, neither is idle
        assert list(loader) == list(range(8))
        if races:
            break
    assert races
