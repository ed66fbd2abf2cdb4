"""However and whenever a worker dies, the epoch gives the right data or a clear error."""

import multiprocessing
import os
import re
import sys
import warnings

import faults
import pytest
import toys
from faults import Fault
from processes import posix
from programs import write
from toys import plain

import safeloader

HOWS = ["exit", *(pytest.param(how, marks=posix) for how in ("segfault", "sigkill")), "exception"]
SIGNS = {"exit": "exit code 3", "segfault": "SIGSEGV", "sigkill": "(?s)SIGKILL.*memory"}
DOING = {
    "loading": "loading the dataset",
    "init": "running worker_init_fn",
    "fetching": "fetching the sample at index 6",
    "collating": r"collating the batch of indices \[6, 7\]",
    "replying": r"sending the batch of indices \[6, 7\]",
}


def build(dataset, fault, length=12, **arguments):
    toys.seed(0)
    dataset.fill(fault.read, length)
    arguments = {"batch_size": 2, "worker_init_fn": fault.init, "max_restarts": 3, **arguments}
    return toys.loader(dataset, collate_fn=fault.collate, **arguments)


def epochs(loader, count=1, between=lambda: None):
    """What each epoch gives, and the text of each of safeloader's warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = []
        for epoch in range(count):
            if epoch:
                between()
            results += plain(list(loader))
    return results, [str(w.message) for w in caught if w.category is safeloader.SafeLoaderWarning]


@pytest.mark.parametrize("how", HOWS)
@pytest.mark.parametrize("stage", DOING)
@pytest.mark.slow
def test_a_fault_inside_an_epoch(box, tmp_path, stage, how):
    fault = Fault(tmp_path / "flag", stage, how)
    expected, _ = epochs(build(box, fault))
    loader = build(box, fault)
    fault.flag.touch()
    if how == "exception" and stage != "replying":
        with pytest.raises(ValueError, match=f"{DOING[stage]}.*planted"):
            list(loader)
        return
    results, (warning,) = epochs(loader)
    assert results == expected and loader.stats().restarts == 1
    assert re.search(SIGNS.get(how, "planted"), warning) and re.search(DOING[stage], warning)
    assert (faults.SEGFAULT_LINE in warning) == (how == "segfault")


@pytest.mark.parametrize("how", HOWS)
@pytest.mark.slow
def test_a_fault_while_starting(cold, tmp_path, monkeypatch, how):
    write(tmp_path / "sitecustomize.py", faults.SITE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("FAULT_FLAG", str(tmp_path / "flag"))
    monkeypatch.setenv("FAULT_HOW", how)
    with toys.loader(
        [b"x" * 1_000_000, 2], batch_size=None, num_workers=1, max_restarts=1
    ) as loader:
        loader.close()  # one that died before the epoch would be replaced without a word
        (tmp_path / "flag").touch()
        results, (warning,) = epochs(loader)
    assert results == ["list", b"x" * 1_000_000, 2]
    assert re.search(SIGNS.get(how, "import of torch"), warning) and "while starting" in warning


@posix
@pytest.mark.parametrize("how", HOWS)
@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.slow
def test_a_fault_between_epochs(box, tmp_path, persistent, how):
    def init(worker):
        (tmp_path / str(worker)).write_text(str(os.getpid()))

    def strike():
        faults.strike_idle(int((tmp_path / "1").read_text()), how)

    arguments = {"persistent_workers": persistent, "worker_init_fn": init, "shuffle": True}
    fault = Fault(tmp_path / "flag", None, None)
    expected, _ = epochs(build(box, fault, **arguments), 3)
    once = iter([lambda: None, strike])
    results, warned = epochs(build(box, fault, **arguments), 3, lambda: next(once)())
    assert results == expected
    assert len(warned) == (persistent and how != "exception")


@posix
def test_a_late_death_is_replayed_from_a_snapshot(box, tmp_path):
    fault = Fault(tmp_path / "flag", "fetching", "sigkill", index=900)
    arguments = {"length": 1000, "persistent_workers": True}
    expected, _ = epochs(build(box, fault, **arguments), 3)
    once = iter([fault.flag.touch, lambda: None])
    results, (_,) = epochs(build(box, fault, **arguments), 3, lambda: next(once)())
    assert results == expected


@posix
def test_a_sample_that_kills_twice_is_an_error_after_the_batches_before_it(box, tmp_path):
    fault = Fault(tmp_path / "flag", "fetching", "segfault", once=False, index=7)
    fault.flag.touch()
    iterator, seen = iter(build(box, fault)), []
    with pytest.warns(safeloader.SafeLoaderWarning), pytest.raises(RuntimeError) as raised:
        seen.extend(sample["index"] for batch in iterator for sample in batch)
    assert seen == list(range(6))
    for part in ("DataLoader worker (pid", "SIGSEGV", "index 7", faults.SEGFAULT_LINE, "twice"):
        assert part in str(raised.value)
    with pytest.raises(RuntimeError, match="twice"):
        next(iterator)


@posix
def test_with_no_restarts_the_first_death_is_an_error_and_the_next_epoch_is_whole(box, tmp_path):
    fault = Fault(tmp_path / "flag", "fetching", "sigkill")
    fault.flag.touch()
    loader = build(box, fault, max_restarts=0, num_workers=1, persistent_workers=True)
    assert safeloader.DataLoader([0]).max_restarts == 0
    with pytest.raises(RuntimeError, match=r"(?s)SIGKILL.*index 6.*memory.*pass max_restarts="):
        list(loader)
    assert len(list(loader)) == 6


@pytest.mark.parametrize("kind", [toys.Stream, toys.StatefulStream])
@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.slow
def test_a_stream_is_put_back(kind, persistent, tmp_path):
    fault, stream = Fault(tmp_path / "flag", "fetching", "exit", index=15), kind()
    expected, _ = epochs(build(stream, fault, 20, persistent_workers=persistent), 2)
    loader = build(stream, fault, 20, persistent_workers=persistent)
    results, (warning,) = epochs(loader, 2, fault.flag.touch)
    assert results == expected and "position 10 of its stream" in warning


def test_a_stream_that_does_not_repeat_itself_is_not(stream, tmp_path):
    fault = Fault(tmp_path / "flag", "fetching", "exit")
    fault.flag.touch()
    stream.fill(lambda index: (fault.read(index), os.getpid()))
    with (
        pytest.warns(match="takes its place"),
        pytest.raises(RuntimeError, match="Stream was read"),
    ):
        list(toys.loader(stream, num_workers=1, max_restarts=1))


@pytest.mark.parametrize("kind", ["Lock", "Queue", "manager's Lock", "manager's Queue"])
def test_a_worker_that_shared_a_lock_or_a_queue_is_not_replaced(box, kind):
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager:
        shared = getattr(manager if " " in kind else context, kind.split()[-1])()
        box.fill(lambda index: os._exit(3), shared=shared)
        with pytest.raises(RuntimeError, match=r"not replaced.*shared a lock or a queue"):
            list(toys.loader(box, num_workers=1, max_restarts=3))


def test_a_worker_that_shared_a_managers_dict_is_replaced(box, tmp_path):
    fault = Fault(tmp_path / "flag", "fetching", "exit")
    fault.flag.touch()
    with multiprocessing.get_context("spawn").Manager() as manager:
        box.fill(fault.read, cache=manager.dict())
        with pytest.warns(match="takes its place"):
            assert len(list(toys.loader(box, num_workers=1, max_restarts=1))) == 12


def test_sys_exit_in_a_sample_is_a_death_with_its_line(box):
    loader = toys.loader(box.fill(lambda index: sys.exit(5)), num_workers=1, max_restarts=0)
    with pytest.raises(RuntimeError, match=rf"(?s)exit code 5.*{re.escape(__file__)}:\d+"):
        list(loader)


@posix
def test_a_death_is_seen_though_the_workers_own_child_holds_its_socket(box, tmp_path):
    os.mkfifo(tmp_path / "hold")

    def read(index):
        if os.fork() == 0:
            (tmp_path / "hold").read_bytes()
        os._exit(3)

    with pytest.raises(RuntimeError, match="exit code 3"):
        list(toys.loader(box.fill(read), num_workers=1, max_restarts=0))
    (tmp_path / "hold").write_bytes(b"")
