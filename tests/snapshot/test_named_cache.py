"""A SharedCache with a name: which processes share it, and what `stats()` says when they do not.

Most ranks here are forks that are given a launcher's variables. tests/ecosystem has real launchers.
"""

import copy
import multiprocessing
import os
import pickle

import psutil
import pytest
from processes import linux
from programs import run_script

from safeloader import DataLoader, SharedCache

ADDRESS = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
TORCHRUN = {**ADDRESS, "TORCHELASTIC_RUN_ID": "none", "LOCAL_WORLD_SIZE": "2"}
LIGHTNING = {**ADDRESS, "LOCAL_RANK": "0", "WORLD_SIZE": "2"}
SRUN = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_NTASKS": "2"}


class Numbers:
    def __init__(self, cache):
        self.cache, self.first = cache, 0

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.cache.setdefault(self.first + index, index)


def serve(connection, variables):
    os.environ.update(variables)
    names = {"SharedCache": SharedCache, "os": os}
    while True:
        connection.send(eval(connection.recv(), names))


class Rank:
    """A process that evaluates the expressions that it is called with."""

    def __init__(self, variables):
        context = multiprocessing.get_context("fork")
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(theirs, variables))
        self.process.start()
        theirs.close()

    def __call__(self, expression):
        self.connection.send(expression)
        return self.connection.recv()

    def kill(self):
        self.process.kill()
        self.process.join()


@pytest.fixture
def start():
    ranks = []
    yield lambda variables: ranks.append(Rank(variables)) or ranks[-1]
    for rank in ranks:
        rank.kill()


@pytest.fixture
def name():
    """A name that no test in another process uses, as their made-up jobs are the same."""
    return f"photos of {os.getpid()}"


@pytest.fixture
def make(name):
    return f"dict(cache := SharedCache(name={name!r}))"


def error_file(folder, rank):
    return {**TORCHRUN, "TORCHELASTIC_ERROR_FILE": f"/{folder}/attempt_0/{rank}/error.json"}


@linux
@pytest.mark.parametrize(
    ("first", "second", "is_shared"),
    [
        (error_file("a", 0), error_file("a", 1), True),
        (error_file("a", 0), error_file("b", 0), False),  # a rank outlives its torchrun
        (TORCHRUN, TORCHRUN | {"MASTER_PORT": "1"}, False),
        (TORCHRUN | SRUN, TORCHRUN | SRUN | {"MASTER_PORT": "1"}, False),
        (LIGHTNING, LIGHTNING | {"LOCAL_RANK": "1"}, True),
        (LIGHTNING, LIGHTNING | {"MASTER_PORT": "1"}, False),
        (SRUN, SRUN | LIGHTNING, True),  # one rank has come further in its set-up
        (SRUN, SRUN | {"SLURM_STEP_ID": "1"}, False),
        (SRUN, SRUN | {"SLURM_JOB_ID": "8"}, False),
        # Two programs that one shell has started are two jobs, whatever that shell exports.
        *[
            (shell, shell, False)
            for shell in (
                {},
                ADDRESS | {"RANK": "0", "WORLD_SIZE": "2"},
                LIGHTNING | {"WORLD_SIZE": "1"},
                {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "2", "SLURM_PROCID": "0"},
                SRUN | {"SLURM_STEP_NUM_TASKS": "1"},
                SRUN | {"SLURM_PTY_PORT": "1"},
            )
        ],
    ],
)
def test_what_counts_as_one_job(start, make, first, second, is_shared):
    one, other = start(first), start(second)
    one(make)
    one("cache.update(a=1)")
    assert other(make) == ({"a": 1} if is_shared else {})
    assert other("dict(SharedCache(name='another'))") == {}


@linux
def test_ranks_that_come_at_once_get_one_cache(start, name):
    ranks = [start(SRUN) for _ in range(6)]
    for turn in range(5):
        for number, rank in enumerate(ranks):
            made = f"SharedCache(name='{name} {turn}')"
            rank.connection.send(f"(cache := {made}).update({{{number}: 0}})")
        for rank in ranks:
            rank.connection.recv()
        assert [rank("len(cache)") for rank in ranks] == [6] * 6


@linux
def test_the_cache_outlives_any_rank_and_goes_with_the_last(start, make):
    first, second, third, late = (start(SRUN) for _ in range(4))
    first(make)
    second(make)
    first("cache.update(a=1)")
    first.kill()
    second("cache.update(b=2)")
    assert third(make) == {"a": 1, "b": 2}
    second.kill()
    third("(cache := None)")
    assert late(make) == {}


@linux
def test_a_cache_that_is_older_than_its_job_brings_its_entries(start, make):
    early, other = start({}), start(LIGHTNING)
    for rank, key in (early, "a"), (other, "b"):
        rank(make)
        rank(f"cache.update({key}=1)")
    early(f"os.environ.update({LIGHTNING})")
    assert early("dict(cache)") == other("dict(cache)") == early(make) == {"a": 1, "b": 1}


@linux
def test_two_jobs_that_inherit_one_cache_keep_apart(start, name, make):
    parents = SharedCache(name=name)
    parents["before"] = 1
    one, same, other = start(SRUN), start(SRUN), start(SRUN | {"SLURM_STEP_ID": "1"})
    one(make)
    one("cache.update(a=1, before=2)")
    assert same(make) == {"a": 1, "before": 2}
    assert other(make) == parents == {"before": 1}


@linux
def test_two_programs_in_one_slurm_step_keep_apart(start, make):
    first, second = start(SRUN), start(SRUN)
    first(make)
    first("cache.update(a=1)")
    second("os.sys.argv.insert(0, 'finetune.py')")
    assert second(make) == {}


@linux
def test_the_first_rank_sets_the_size_which_is_by_default_the_machines_share(start, name):
    first, second = (start(TORCHRUN | {"LOCAL_WORLD_SIZE": "64"}) for _ in range(2))
    size = first(f"(cache := SharedCache(name={name!r})).max_bytes")
    assert 32 * first("SharedCache().max_bytes") < size <= psutil.virtual_memory().total // 4
    assert second(f"SharedCache(5000, name={name!r}).max_bytes") == size


def test_in_one_process_a_name_is_one_cache_and_a_copy_has_no_name(name):
    cache = SharedCache(5000, name=name)
    cache[0] = 1
    twin, stored = copy.deepcopy(cache), pickle.dumps(cache)
    SharedCache(name=name)[1] = 2
    assert cache == pickle.loads(stored) == {0: 1, 1: 2} and twin == {0: 1}
    del cache
    loaded = pickle.loads(stored)
    SharedCache(name=name)[2] = 3
    assert loaded == {2: 3} and loaded.max_bytes == 5000


@pytest.mark.parametrize(("bad", "error"), [("", ValueError), (3, TypeError), (b"a", TypeError)])
def test_a_bad_name(bad, error):
    with pytest.raises(error, match=r"name must be a string.*Fix: "):
        SharedCache(name=bad)


def stats_of_epochs(cache, firsts, workers=0):
    loader = DataLoader(Numbers(cache), 2, num_workers=workers)
    for loader.dataset.first in firsts:
        assert len(list(loader)) == 2
        yield str(loader.stats())


@pytest.mark.parametrize("workers", [0, 1])
def test_stats_suggest_a_name_only_to_a_rank_that_keeps_missing(monkeypatch, workers):
    def suggestions():
        return [
            "give the cache a name" in x for x in stats_of_epochs(SharedCache(), [0, 2, 2], workers)
        ]

    assert suggestions() == [False, False, False]
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert suggestions() == [False, True, False]


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        pytest.param(TORCHRUN, None, marks=linux),
        (TORCHRUN | {"SAFELOADER_MEMORY": "files"}, "needs Linux"),
        ({"LOCAL_WORLD_SIZE": "2"}, "no launcher"),
    ],
)
def test_stats_say_if_a_name_is_not_shared(monkeypatch, name, variables, words):
    for variable in variables.items():
        monkeypatch.setenv(*variable)
    _, text = stats_of_epochs(SharedCache(name=name), [0, 4])
    assert (
        f"cannot share the cache {name!r}" in text and words in text
        if words
        else "rank" not in text
    )


@linux
@pytest.mark.slow
def test_torchs_spawn_and_ranks_that_are_started_by_hand(tmp_path):
    source = """
        import multiprocessing, pathlib
        import torch
        from safeloader import DataLoader, SharedCache

        GLOBAL = SharedCache(name="global")

        class Marks(list):
            def __getitem__(self, index):
                GLOBAL[super().__getitem__(index)] = None
                return 0

        def rank(number, job, passed, barrier):
            made = SharedCache(name="made")
            made[job, number] = passed[job, number] = None
            list(DataLoader(Marks([(job, number)]), num_workers=1))
            barrier.wait()
            assert {*made} == {*passed} == {*GLOBAL} == {(job, 0), (job, 1)}
            barrier.wait()

        def by_hand(number, job, barrier):
            cache = SharedCache(name="made")
            store = pathlib.Path(job).absolute().as_uri()
            torch.distributed.init_process_group("gloo", store, rank=number, world_size=2)
            cache[job, number] = None
            barrier.wait()
            assert {*cache} == {(job, 0), (job, 1)}
            barrier.wait()

        if __name__ == "__main__":
            barrier = multiprocessing.get_context("spawn").Barrier(4, timeout=200)
            caches = {job: SharedCache(name=job) for job in "ab"}
            spawn = torch.multiprocessing.spawn
            jobs = [spawn(rank, (*x, barrier), 2, False) for x in caches.items()]
            while not all([job.join(1) for job in jobs]):
                pass
            assert not caches["a"]

            fork = multiprocessing.get_context("fork")
            calls = [(number, job, barrier) for number in (0, 1) for job in "ab"]
            ranks = [fork.Process(target=by_hand, args=call) for call in calls]
            for each in ranks:
                each.start()
            assert [each.join() or each.exitcode for each in ranks] == [0] * 4
            print("OK")
    """
    run_script(tmp_path, source, env={"GLOO_SOCKET_IFNAME": "lo"})
