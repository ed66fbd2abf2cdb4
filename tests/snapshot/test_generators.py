"""The search for the random generators that a dataset holds."""

import functools
import random
import threading
from types import SimpleNamespace

import numpy as np
import torch

from safeloader._snapshot.program import generators


def random_generators(roots, search=generators.all_generators):
    return {name: node.obj for name, node in search(roots).items()}


NOISE = random.Random()


def noise():
    return NOISE.random()


class Noisy:
    def __getitem__(self, index):
        return noise()


class Jitter:
    __slots__ = ("rng",)

    def __init__(self):
        self.rng = np.random.default_rng()

    def __call__(self, x):
        return x


class Shared:
    R = np.random.RandomState()

    def __getattr__(self, name):
        raise AssertionError("the search ran the object's code")


def test_each_path_gives_its_generator():
    inner = random.Random()
    dataset = SimpleNamespace(
        transform=SimpleNamespace(transforms=[abs, *(Jitter() for _ in range(300))]),
        options={"noise": functools.partial(torch.rand, generator=torch.Generator())},
        draw=random.Random().random,
        closure=lambda: inner,
        shared=Shared(),
    )
    dataset.cycle = dataset
    found = random_generators({"dataset": dataset})
    assert len(found) == 304
    assert {"dataset.transform.transforms[300].rng", "dataset.shared.R"} <= found.keys()
    assert all(eval(path, {"dataset": dataset}) is each for path, each in found.items())


def test_generators_that_workers_seed_or_that_have_no_state_are_left_out():
    held = [random.random, np.random.rand, torch.default_generator, random.SystemRandom(), random]
    assert random_generators({"dataset": held}) == {}


def test_a_global_that_a_helper_draws_from():
    assert random_generators({"dataset": Noisy()}) == {f"{__name__}.NOISE": NOISE}


def test_a_generator_in_a_threading_local():
    local = threading.local()
    local.rng = random.Random()
    assert random_generators({"dataset": [local]}) == {"dataset[0].rng": local.rng}


def test_records_are_not_all_visited(monkeypatch):
    visited, edges = [], generators._near_edges
    monkeypatch.setattr(
        generators, "_near_edges", lambda *given: visited.append(given) or edges(*given)
    )
    rows = [{"ids": [n]} for n in range(20_000)]
    dataset = SimpleNamespace(rows=rows, by_key=dict(enumerate(rows)), steps=[[[Jitter()]]])
    assert [*random_generators({"dataset": dataset})] == ["dataset.steps[0][0][0].rng"]
    assert len(visited) < 100


def test_what_the_near_search_misses_gets_a_name_too():
    rows = [SimpleNamespace(rng=random.Random()) for _ in range(20)]
    roots = {"dataset": SimpleNamespace(rows=rows, bits=np.random.PCG64())}
    near, found = random_generators(roots, generators.near_generators), random_generators(roots)
    assert len(near) == 16 and len(found) == 21 and near.items() <= found.items()
    assert found["dataset.rows[19].rng"] is rows[19].rng
