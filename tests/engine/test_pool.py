"""One pool serves every dataset, and reuses only the workers that are clean."""

import atexit
import functools
import multiprocessing
import os
import queue
import random
import re
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import toys
from processes import gone, is_alive, linux, pid, pids, posix
from programs import run_script

import safeloader
from safeloader._engine import limits
from safeloader._engine.pool import InitFunction, pool


def children():
    return {child.pid for child in multiprocessing.active_children()}


def one(dataset, **arguments):
    return toys.loader(dataset, **{"num_workers": 1, "batch_size": None, **arguments})


@pytest.mark.slow
def test_workers_start_with_the_first_loader_and_serve_every_fold(cold):
    before = children()
    parts = [part for _ in range(3) for part in torch.utils.data.random_split(toys.Map(), [8, 4])]
    for part in parts:
        part.dataset.read = lambda index: (index, os.getpid())
    loaders = [toys.loader(part, batch_size=None) for part in parts]
    started = children() - before
    assert len(started) == 2
    for part, loader in zip(parts, loaders, strict=True):
        rows, makers = zip(*loader, strict=True)
        assert list(rows) == part.indices and set(makers) == started
    assert children() - before == started


def test_close_ends_only_the_workers_that_no_other_loader_is_using(box):
    first, second = one(box.fill(pid)), one(box)
    (worker,) = pids(first)
    running = iter(second)
    first.close()
    assert set(running) == {worker} and second.stats().restarts == 0
    second.close()
    assert gone([worker], seconds=0)


def test_idle_workers_end(box, monkeypatch):
    monkeypatch.setattr(pool, "IDLE_SECONDS", 0.2)
    assert gone(pids(one(box.fill(pid))))


def mark(worker, value=None):
    os.environ["MARK"] = "set"


@pytest.mark.slow
def test_a_worker_that_ran_an_init_function_serves_only_an_equal_one(box):
    marked = pids(one(box.fill(pid), worker_init_fn=functools.partial(mark, value=1)))
    assert marked == pids(one(box, worker_init_fn=functools.partial(mark, value=1)))
    assert marked.isdisjoint(pids(one(box)))
    assert marked.isdisjoint(pids(one(box, worker_init_fn=functools.partial(mark, value=2))))


def wrapping(inner):
    return lambda worker: inner(worker)


class Init:
    def __init__(self, value):
        self.value = value

    def __call__(self, worker):
        pass

    def method(self, worker):
        pass


@pytest.mark.parametrize(
    "make",
    [
        lambda value: functools.partial(mark, value=value),
        lambda value: lambda worker: mark(worker, value),
        lambda value: lambda worker, given=value: None,
        lambda value: wrapping(functools.partial(mark, value={"nested": [value]})),
        lambda value: functools.partial(mark, value=torch.tensor([value])),
        lambda value: wrapping([mark, pid][value]),
        lambda value: [print, abs][value],
        lambda value: Init(value).method,
        Init,
    ],
)
def test_init_functions_are_equal_only_with_equal_code_and_arguments(make):
    first, equal, other = (InitFunction().marks(make(value)) for value in (0, 0, 1))
    assert first == equal and first.isdisjoint(other)


@pytest.mark.parametrize("value", [threading.Lock(), list(range(100_000)), torch.zeros(1 << 20)])
def test_an_init_function_that_cannot_be_compared_serves_only_its_own_loader(value):
    function, loaders = Init(value), InitFunction()
    assert loaders.marks(function) == loaders.marks(function) != InitFunction().marks(function)


def test_a_loader_keeps_its_workers_when_its_init_function_changes_in_place():
    function, loaders = Init(0), InitFunction()
    first = loaders.marks(function)
    function.value = 1
    assert first < loaders.marks(function) and first.isdisjoint(loaders.marks(Init(1)))


class Labels(toys.Map):
    file = None

    def __getitem__(self, index):
        self.file = self.file or pytest.importorskip("h5py").File(self.path, "r")
        return self.file["y"][index]


@pytest.mark.slow
@pytest.mark.parametrize("stop", [None, 1])
def test_once_a_loop_has_ended_no_worker_holds_its_files(tmp_path, stop):
    h5py, path = pytest.importorskip("h5py"), tmp_path / "y.h5"
    loader = toys.loader(Labels().fill(path=path), batch_size=3)
    for epoch in range(10):
        with h5py.File(path, "w") as file:
            file["y"] = [epoch] * 12
        for count, batch in enumerate(loader, 1):
            assert batch.tolist() == [epoch] * 3
            if count == stop:
                break


class BlocksAsItEnds(torch.utils.data.IterableDataset):
    def __iter__(self):
        ready = queue.Queue(4)
        with ThreadPoolExecutor(1) as threads:  # waits for a reader that is blocked in put()
            threads.submit(lambda: [ready.put(x) for x in [*range(100), None]])
            yield from iter(ready.get, None)


@pytest.mark.slow
def test_a_worker_that_cannot_let_go_is_replaced_and_the_next_epoch_runs():
    loader = one(BlocksAsItEnds(), timeout=2)
    for _ in loader:
        break
    assert list(loader) == list(range(100)) and loader.stats().restarts == 0


class ReadsAhead(torch.utils.data.IterableDataset):
    def __iter__(self):
        ready = queue.Queue()

        def read():
            for _ in range(40):
                time.sleep(0.02)
                ready.put(random.random())
            ready.put(None)

        threading.Thread(target=read, daemon=True).start()
        yield from iter(ready.get, None)


@pytest.mark.slow
def test_a_thread_of_an_abandoned_epoch_takes_no_draws_from_the_next():
    def second_epoch(make):
        torch.manual_seed(0)
        loader = make(ReadsAhead(), batch_size=None, num_workers=1)
        next(iter(loader))
        return list(loader)

    context = "fork" if toys.HAS_FORK else "spawn"  # a warm process would keep the thread
    torchs = functools.partial(toys.torch_loader, multiprocessing_context=context)
    assert second_epoch(toys.loader) == second_epoch(torchs)


def test_a_librarys_own_thread_is_no_reason_to_replace_a_worker(box):
    def read(index):
        threading.Thread(target=time.sleep, args=[5], daemon=True).start()
        return os.getpid()

    loader = one(box.fill(read, 1))
    assert pids(loader) == pids(loader)


@linux
def test_a_worker_whose_descriptors_keep_growing_is_replaced(box):
    def read(index):
        for _ in range(10):
            os.open(os.devnull, os.O_RDONLY)
        return os.getpid()

    loader = one(box.fill(read, 1))
    seen = [*(pids(loader) for _ in range(5))]
    assert seen[-1] != seen[0] and not is_alive(*seen[0])


def test_an_abandoned_batch_is_not_finished(box, tmp_path):
    def read(index):
        (tmp_path / str(index)).touch()
        time.sleep(0.05 * (index >= 200))
        return os.getpid()

    loader = one(box.fill(read, 400), batch_size=200)
    worker = int(next(iter(loader))[0])
    assert is_alive(worker) and not (tmp_path / "399").exists()


@posix
@pytest.mark.parametrize("name", ["SIGUSR1", "SIGTERM", "SIGHUP"])
@pytest.mark.parametrize("handler", [lambda *_: None, signal.SIG_IGN], ids=["handled", "ignored"])
def test_a_worker_survives_the_signals_that_the_trainer_does(stream, name, handler):
    number = getattr(signal, name)
    before = signal.signal(number, handler)
    try:
        for worker in one(stream.fill(pid), max_restarts=0):
            os.kill(worker, number)
    finally:
        time.sleep(0.1)
        signal.signal(number, before)
    assert is_alive(worker)


@pytest.mark.slow
@posix
def test_workers_start_in_a_deleted_directory(tmp_path):
    source = """
        import os, tempfile
        from safeloader import DataLoader

        os.chdir(folder := tempfile.mkdtemp())
        os.rmdir(folder)
        assert list(DataLoader(range(3), batch_size=None, num_workers=1)) == [0, 1, 2]
        print("OK")
    """
    run_script(tmp_path, source)


class KeepsItsIterator(safeloader.DataLoader):
    def __init__(self, *arguments, **named):
        super().__init__(*arguments, **named)
        self.iterator = super().__iter__()

    def __iter__(self):
        for _ in range(2):
            yield next(self.iterator)


def test_a_subclass_that_keeps_its_iterator_is_told_what_helps():
    loader = KeepsItsIterator(range(9))
    loader.close()
    with pytest.raises(RuntimeError, match="build a new loader"):
        list(loader)


@pytest.mark.parametrize("persistent", [False, True])
def test_shutdown_workers_ends_the_epoch_and_frees_its_workers(box, persistent):
    loader = one(box.fill(pid), persistent_workers=persistent)
    iterator = iter(loader)
    worker = next(iterator)
    iterator._shutdown_workers()
    with pytest.raises(RuntimeError, match="was closed"):
        next(iterator)
    assert pids(loader) == {worker}


@pytest.mark.slow
def test_workers_import_the_script_before_the_first_epoch(tmp_path):
    source = """
        import io, os, time
        from safeloader import DataLoader

        io.FileIO(f"imported-{os.getpid()}", "w").close()  # a worker's import skips `open`
        count = lambda: sum(name.startswith("imported") for name in os.listdir())

        if __name__ == "__main__":
            loader = DataLoader(range(2), batch_size=None, num_workers=1, import_script=True)
            while count() < 2:
                time.sleep(0.05)
            assert list(loader) == [0, 1] and count() == 2
            print("OK")
    """
    run_script(tmp_path, source)


class KeptByAnExitHandler(toys.Map):
    def __getitem__(self, index):
        self.file = open(__file__)
        atexit.register(self.__len__)
        return os.getpid()


def test_a_worker_in_which_the_dataset_and_its_file_live_on_is_replaced():
    assert gone(pids(one(KeptByAnExitHandler().fill(length=1))), seconds=0)


class NeverLoads:
    def __init__(self, path):
        self.path = path

    def __setstate__(self, state):
        state["path"].touch()
        time.sleep(600)


@pytest.mark.slow
def test_a_worker_that_is_stuck_in_unpickling_serves_no_other_loader(box, tmp_path, monkeypatch):
    monkeypatch.setattr(pool, "_SETTLE_SECONDS", 0.5)
    iterator = iter(one(box.fill(part=NeverLoads(tmp_path / "stuck"))))
    while not (tmp_path / "stuck").exists():
        time.sleep(0.02)
    del iterator
    assert list(toys.loader(box.fill(length=4), batch_size=None)) == [0, 1, 2, 3]


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_a_loader_that_is_only_built_starts_no_more_workers_than_there_are_cpus(cold):
    before = children()
    with toys.loader(range(8), num_workers=1000):
        assert 1 <= len(children() - before) <= limits.share_of_cpus()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_workers_that_cannot_fit_are_an_error_with_their_cost_and_a_count_that_fits(cold):
    before = children()
    with toys.loader(range(8), num_workers=20_000) as loader:
        with pytest.raises(OSError, match=r"One worker takes \d+ MiB.*num_workers=\d+ or") as info:
            iter(loader)
        assert len(children() - before) <= limits.share_of_cpus()
    each, count = map(int, re.search(r"takes (\d+).*=(\d+) or", str(info.value)).groups())
    assert limits.free_memory() // 4 < count * each << 20 < 2 * limits.free_memory()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:DataLoader worker")
def test_the_log_says_why_workers_start_and_end(box, cold, caplog, tmp_path):
    def read(index):
        if not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os._exit(3)
        return index

    caplog.set_level("DEBUG", logger="safeloader")
    with toys.loader(box.fill(read, 2), num_workers=1, max_restarts=1) as loader:
        list(loader)
    story = "Started worker.*exit code 3.*is being replaced.*no worker is idle.*loader was closed"
    assert re.search(story, caplog.text, re.DOTALL), caplog.text


@pytest.mark.slow
def test_a_worker_in_which_the_script_has_failed_is_replaced(tmp_path):
    source = """
        import multiprocessing, os, pytest
        from safeloader import DataLoader

        assert not os.path.exists("broken"), "half-way"

        if __name__ == "__main__":
            open("broken", "w").close()
            loader = DataLoader(range(2), batch_size=None, num_workers=1, import_script=True)
            batches = iter(loader)
            (first,) = multiprocessing.active_children()
            with pytest.raises(AssertionError, match="half-way"):
                next(batches)
            os.remove("broken")
            del batches
            assert list(loader) == [0, 1] and first not in multiprocessing.active_children()
            print("OK")
    """
    run_script(tmp_path, source)
