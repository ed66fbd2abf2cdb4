"""Workers stay warm for as long as they are of use, and nothing outlives the trainer."""

import contextlib
import gc
import itertools
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import weakref

import psutil
import pytest
import torch
import toys
from processes import gone, linux, pid, pids, posix
from programs import run_script, write

from safeloader._engine.pool.process import Worker


@pytest.mark.slow
def test_without_reuse_each_epoch_has_new_processes():
    loader = toys.loader(toys.Map().fill(pid), num_workers=1, reuse_workers=False)
    first = pids(loader)
    assert gone(first, seconds=0) and pids(loader) != first


def test_an_epoch_that_is_never_asked_for_its_end_frees_its_workers(box):
    loader = toys.loader(box.fill(pid, 2))
    unfinished = iter(loader)
    assert {int(next(unfinished)), int(next(unfinished))} == pids(loader)


@pytest.mark.slow
def test_a_worker_stuck_in_an_abandoned_epoch_is_replaced(box, tmp_path):
    def read(index):
        (tmp_path / str(index)).touch()
        time.sleep(600 * index)
        return os.getpid()

    loader = toys.loader(box.fill(read), num_workers=1)
    iterator = iter(loader)
    first = int(next(iterator))
    while not (tmp_path / "1").exists():
        time.sleep(0.01)
    del iterator
    box.fill(pid)
    assert first not in pids(loader) and gone([first])


@pytest.mark.slow
@linux
def test_close_leaves_nothing_and_the_loader_starts_again(cold, memory, tmp_path, monkeypatch):
    def held():
        with open("/proc/self/maps") as maps:
            mapped = [line for line in maps if "safeloader-" in line]
        threads = {thread.name for thread in threading.enumerate()}
        return psutil.Process().num_fds(), len(mapped), threads, os.listdir(tmp_path)

    def read(index):
        return torch.full((50_000,), os.getpid())

    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", None)
    loader = toys.loader(toys.Map().fill(read, table=torch.ones(1 << 20)), num_workers=1)
    with loader:  # the first start makes multiprocessing's tracker, which stays
        kept = next(iter(loader))
    gc.collect()
    before = held()
    with loader:
        iterator = iter(loader)
        worker = int(next(iterator)[0, 0])
    assert gone([worker], seconds=0) and held() == before and before[-1] == []
    assert len(kept.unique()) == 1
    with pytest.raises(RuntimeError, match="was closed"):
        next(iterator)


STUCK = """
import ctypes, os, sys, time
import torch
from safeloader import DataLoader

class Stuck:
    def __len__(self):
        return 9

    def __getitem__(self, index):
        if index > 1:
            os.write(1, b"%d\\n" % os.getpid())  # in one piece
            HOLD
        return torch.ones(50_000)

if __name__ == "__main__":
    for batch in DataLoader(Stuck(), num_workers=2):
        pass
"""


def start_stuck(folder, hold):
    script = write(folder / "train.py", STUCK.replace("HOLD", hold))
    (folder / "temporary").mkdir()
    trainer = subprocess.Popen(
        [sys.executable, script],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        env={**os.environ, "TMPDIR": str(folder / "temporary")},
    )
    return trainer, [int(trainer.stdout.readline()) for _ in range(2)]


@pytest.mark.slow
@posix
def test_ctrl_c_gives_one_traceback_and_a_prompt_exit(tmp_path):
    trainer, workers = start_stuck(tmp_path, "time.sleep(600)")
    os.killpg(trainer.pid, signal.SIGINT)
    _, errors = trainer.communicate(timeout=20)
    assert errors.count("Traceback") == 1 and errors.endswith("KeyboardInterrupt\n")
    assert gone(workers, seconds=0)


@pytest.mark.slow
@posix
def test_workers_and_memory_go_when_the_trainer_is_killed(tmp_path, memory):
    holds_the_gil = sys.platform == "linux" and memory == "default"
    hold = "ctypes.PyDLL(None).sleep(600)" if holds_the_gil else "time.sleep(600)"
    trainer, workers = start_stuck(tmp_path, hold)
    with trainer:
        trainer.kill()
    assert gone(workers) and list((tmp_path / "temporary").glob("safeloader-*")) == []


@pytest.mark.slow
@posix
def test_a_fork_of_the_trainer_leaves_its_epoch_alone_and_runs_its_own(tmp_path):
    source = """
        import multiprocessing, os, sys
        from safeloader import DataLoader

        loader = DataLoader(list(range(8)), batch_size=None, num_workers=1, persistent_workers=True)
        iterator = iter(loader)
        first = next(iterator)
        if (child := os.fork()) == 0:
            try:
                next(iterator)
            except RuntimeError as error:
                sys.exit("forked" not in str(error) or list(loader) != list(range(8)))
            sys.exit(2)
        assert os.waitpid(child, 0)[1] == 0
        assert [first, *iterator] == list(range(8)) and loader.stats().restarts == 0
        assert multiprocessing.get_start_method(allow_none=True) is None
        running = iter(loader)
        print("OK")
    """
    assert run_script(tmp_path, source, env={"PYTHONWARNINGS": "ignore"}).stderr == ""


@pytest.mark.slow
@linux
def test_running_out_of_descriptors_or_memory_gives_the_amount_needed(tmp_path):
    source = """
        import os, resource, signal
        import torch
        from safeloader import DataLoader

        def limit(kind, value):
            before = resource.getrlimit(kind)
            resource.setrlimit(kind, (value, before[1]))
            return before[0]

        def refusal(loader):
            try:
                list(loader)
            except OSError as error:
                return str(error)

        def init(worker):
            limit(resource.RLIMIT_FSIZE, 1 << 20)

        loader = DataLoader([torch.ones(1 << 20)], num_workers=2)
        loader.close()
        for spare in range(8):
            usual = limit(resource.RLIMIT_NOFILE, len(os.listdir("/proc/self/fd")) + spare)
            text = refusal(loader)
            limit(resource.RLIMIT_NOFILE, usual)
            assert "more file descriptors" in text and "ulimit -n" in text, (spare, text)

        loader.num_workers, loader.worker_init_fn, loader.pickling = 1, init, "quiet"
        assert "needs 4 MiB" in refusal(loader)
        loader.close()
        limit(resource.RLIMIT_FSIZE, 1 << 20)
        assert "needs 4 MiB" in refusal(loader)
        print("OK")
    """
    run_script(tmp_path, source)


@pytest.mark.slow
def test_an_interrupt_while_waiting_loses_nothing(box, tmp_path):
    def read(index):
        while index == 1 and not (tmp_path / "go").exists():
            time.sleep(0.01)
        return index

    iterator = iter(toys.loader(box.fill(read, 4), batch_size=None))
    assert next(iterator) == 0
    # The loader wakes once a second to look at its workers, and is not waiting just then.
    threading.Timer(0.5, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        next(iterator)
    (tmp_path / "go").touch()
    assert list(iterator) == [1, 2, 3]


@posix
def test_an_interrupt_while_a_worker_starts_leaves_no_process():
    class Interrupting:
        def __reduce__(self):
            signal.raise_signal(signal.SIGINT)
            return int, ()

    before = set(multiprocessing.active_children())
    with pytest.raises(KeyboardInterrupt):
        Worker([Interrupting()], 0)
    assert set(multiprocessing.active_children()) <= before


@pytest.mark.slow
def test_a_thread_that_waits_for_a_batch_is_told_of_close_and_ends_quietly_at_exit(tmp_path):
    source = """
    import threading, time
    from safeloader import DataLoader

    class Stuck:
        def __len__(self):
            return 9

        def __getitem__(self, index):
            time.sleep(600 * index)
            return index

    def prefetch(batches):
        try:
            list(batches)
        except Exception as error:
            print(error, flush=True)

    loaders = [DataLoader(Stuck(), num_workers=1, pickling="quiet") for _ in range(2)]
    threads = []
    for batches in [*map(iter, loaders)]:
        next(batches)
        threads.append(threading.Thread(target=prefetch, args=[batches], daemon=True))
        threads[-1].start()
    loaders[0].close()
    threads[0].join()
    print("OK")
    """
    done = run_script(tmp_path, source)
    assert "DataLoader was closed" in done.stdout and not done.stderr


def test_a_loader_runs_from_a_thread_that_then_ends(box):
    found = []
    loader = toys.loader(box.fill(pid), persistent_workers=True)
    thread = threading.Thread(target=lambda: found.append(pids(loader)))
    thread.start()
    thread.join()
    assert found == [pids(loader)]


@pytest.mark.filterwarnings("ignore::safeloader.SafeLoaderWarning")
@pytest.mark.parametrize(
    ("workers", "ending"), [*itertools.product([0, 1, "auto"], ["end", "break"]), (1, "error")]
)
def test_a_dataset_and_its_callers_locals_go_without_the_collector(workers, ending):
    def train():
        dataset, model = toys.Map().fill(lambda index: 1 / (index - 5)), torch.nn.Linear(1, 1)
        dataset.fill(dataset.read, 12 if ending == "error" else 4, file=open(__file__))
        with contextlib.suppress(ZeroDivisionError):
            for _ in toys.loader(dataset, num_workers=workers, pickling="warn"):
                if ending == "break":
                    break
        return weakref.ref(dataset), weakref.ref(model)

    gc.disable()
    try:
        assert [reference() for reference in train()] == [None, None]
    finally:
        gc.enable()
