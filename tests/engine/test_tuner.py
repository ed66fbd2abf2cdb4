"""On simulated machines, the tuner finds a good count of workers, and then stays there."""

import itertools
import math
import random

import pytest

from safeloader._engine import limits
from safeloader._engine.scheduling.tuner import Tuner, Window

RECEIVING = 0.0001  # seconds of the trainer's time, for each batch from a worker
MACHINES = [(2, 1), (4, 1), (8, 2), (16, 1), (16, 8), (64, 4), (128, 1), (128, 8)]  # cores, ranks


def period(count, cores, step, cost, on_cpu):
    return max(step + RECEIVING, cost / count, (cost * on_cpu + RECEIVING) / cores)


def run(tuner, cores, step, cost, on_cpu=1.0, windows=150, noise=0.05, room=1000, seed=0):
    """The count in each window."""
    rng, counts = random.Random(seed), []
    for _ in range(windows):
        count = tuner.count
        step_now, cost_now = (value * rng.lognormvariate(0, noise) for value in (step, cost))
        seconds = period(count, cores, step_now, cost_now, on_cpu)
        busy = cost_now * max(1, min(count, cost_now / seconds) * on_cpu / cores)
        tuner.window = Window(1, seconds, seconds - step_now, 1, busy, cost_now * on_cpu)
        tuner.decide(room - count)
        counts.append(count)
    return counts


def moves(counts):
    return sum(one != other for one, other in itertools.pairwise(counts))


def share(cores, ranks):
    return min(limits.MOST_WORKERS, cores // ranks)


@pytest.mark.parametrize(("cores", "ranks"), MACHINES)
@pytest.mark.parametrize(
    ("step", "cost"),
    [
        (0.0, 0.00005),
        (0.0, 0.05),
        (0.01, 0.005),
        (0.02, 0.1),
        (0.05, 1.0),
        (0.5, 0.001),
        (0.2, 0.3),
    ],
)
def test_it_settles_near_the_best_count(cores, ranks, step, cost):
    cpus = share(cores, ranks)
    best = min(period(count, cpus, step, cost, 1) for count in range(1, cpus + 1))
    for seed in range(10):
        counts = run(Tuner(cpus), cpus, step, cost, seed=seed)
        mean = sum(period(count, cpus, step, cost, 1) for count in counts[50:]) / 100
        assert best / mean > 0.9 and max(counts) <= cpus and moves(counts[20:]) <= 4, counts
        needed = math.ceil(1.03 * cost / step) if step else cpus  # as far as the noise lets on
        assert counts[-1] <= needed + 1, counts


@pytest.mark.parametrize(("cores", "ranks"), MACHINES)
def test_it_follows_a_step_that_changes(cores, ranks):
    cpus = share(cores, ranks)
    tuner = Tuner(cpus)
    for step in (0.1, 0.01, 0.5, 30.0, 0.03):
        counts = run(tuner, cpus, step, 0.2, windows=35)
        best = period(cpus, cpus, step, 0.2, 1)
        assert best / period(counts[-1], cpus, step, 0.2, 1) > 0.9 and moves(counts[15:]) <= 2
        assert counts[-1] <= math.ceil(0.2 / step) + 1


def test_heavy_noise_does_not_make_it_swing():
    for seed in range(20):
        counts = run(Tuner(16), 16, 0.02, 0.1, noise=0.2, windows=300, seed=seed)
        assert moves(counts[100:]) <= 12 and 5 <= sorted(counts)[150] <= 12, counts


def test_workers_that_sleep_count_as_part_of_a_cpu():
    tuner = Tuner(2)
    assert run(tuner, 2, 0.0, 0.03, on_cpu=0.05, windows=20)[-1] == 8 and "CPUs" in tuner.reason


def test_it_keeps_within_memory():
    tuner = Tuner(32)
    assert max(run(tuner, 32, 0.01, 1.0, room=5)) == 5 and "memory" in tuner.reason


def test_it_gives_back_all_workers_but_one():
    assert min(run(Tuner(8), 8, 1.0, 0.0001)) == 1


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, 32),
        ({"LOCAL_WORLD_SIZE": "4", "WORLD_SIZE": "64"}, 16),
        ({"WORLD_SIZE": "64"}, 8),
        ({"SLURM_NTASKS_PER_NODE": "8(x2)"}, 8),
        ({"SLURM_NTASKS_PER_NODE": "8", "SLURM_CPUS_PER_TASK": "64"}, 32),
        ({"LOCAL_WORLD_SIZE": "128"}, 1),
    ],
)
def test_a_ranks_share_of_64_cpus(monkeypatch, environment, expected):
    monkeypatch.setattr(limits, "usable_cpus", lambda: 64)
    monkeypatch.setattr(limits, "total_memory", lambda: 1 << 40)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert limits.share_of_cpus() == expected
