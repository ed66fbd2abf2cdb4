"""torch's own loader, given nothing of safeloader's but its context."""

import copy
import multiprocessing
import pickle
import socket
import sys
import textwrap
import threading
import warnings

import pytest
import torch
from programs import assert_ok, python, run_script
from torch.utils.data import DataLoader

import safeloader
from safeloader._compat.loading import read_worker_call


class Holder(torch.utils.data.Dataset):
    def __init__(self, held):
        self.held = held

    def __len__(self):
        return 4

    def __getitem__(self, index):
        assert self.held is not self
        return index


def test_it_is_one_picklable_spawn_context():
    context = safeloader.get_context()
    assert isinstance(context, multiprocessing.context.SpawnContext)
    assert context.get_start_method() == "spawn"
    assert pickle.loads(pickle.dumps(context)) is copy.deepcopy(context) is context
    assert safeloader.get_context() is context
    assert safeloader.DataLoader([1], num_workers=1).multiprocessing_context is context
    assert safeloader.DataLoader([1]).multiprocessing_context is None


def test_getting_it_does_not_import_torch(tmp_path):
    source = """
        import sys, safeloader
        safeloader.get_context().Value("i")
        print("torch" not in sys.modules and "OK")
    """
    assert run_script(tmp_path, source).stderr == ""


def test_torchs_worker_arguments_are_recognised():
    class Stop(Exception):
        pass

    class Reading(multiprocessing.context.SpawnContext):
        def Process(self, target, args):
            raise Stop(read_worker_call(target, args, {}))

    dataset = Holder(None)
    options = {"collate_fn": list, "worker_init_fn": print, "multiprocessing_context": Reading()}
    with pytest.raises(Stop) as caught:
        iter(DataLoader(dataset, num_workers=1, **options))
    assert caught.value.args[0][:3] == (dataset, list, print)


@pytest.mark.filterwarnings("ignore:Got pickle error")
def test_the_report_has_the_usual_paths():
    with socket.socket() as feed:
        loader = DataLoader(
            Holder({"feed": feed}),
            num_workers=2,
            collate_fn=Holder(threading.Barrier(1)).__getitem__,
            worker_init_fn=Holder(iter(x for x in "a")).__getitem__,
            multiprocessing_context=safeloader.get_context(),
        )
        with pytest.raises(safeloader.PicklabilityError) as caught:
            iter(loader)
    assert [finding.path for finding in caught.value.report.findings] == [
        "dataset.held['feed']",
        "collate_fn.__self__.held",
        "worker_init_fn.__self__.held",
    ]


@pytest.mark.filterwarnings("ignore:Got pickle error")
def test_a_strict_loader_passes_strictness_on():
    ours = safeloader.DataLoader(Holder(None), num_workers=1, pickling="strict")
    context = ours.multiprocessing_context
    rebuilt = DataLoader(
        ours.dataset, num_workers=1, collate_fn=lambda x: x, multiprocessing_context=context
    )
    with pytest.raises(safeloader.PicklabilityError, match="collate_fn: a lambda"):
        iter(rebuilt)


def test_a_quiet_loader_passes_that_on():
    ours = safeloader.DataLoader(Holder(lambda: 0), num_workers=1, pickling="quiet")
    context = pickle.loads(pickle.dumps(ours.multiprocessing_context))
    wrapped = torch.utils.data.Subset(ours.dataset, [3, 1])
    with warnings.catch_warnings():
        warnings.simplefilter("error", safeloader.SafeLoaderWarning)
        rebuilt = DataLoader(wrapped, None, num_workers=1, multiprocessing_context=context)
        assert list(rebuilt) == [3, 1]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="it has no such signals")
def test_in_a_daemon_a_worker_starts_and_survives_what_its_trainer_handles(tmp_path):
    source = """
        import multiprocessing, os, signal
        import pytest, torch, safeloader

        def notify(index):
            os.kill(os.getpid(), signal.SIGUSR2 if index == [2] else signal.SIGUSR1)
            return index

        def train():
            signal.signal(signal.SIGUSR1, lambda *_: None)
            options = dict(num_workers=1, multiprocessing_context=safeloader.get_context())
            assert list(torch.utils.data.DataLoader([0, 1], collate_fn=notify, **options))
            with pytest.raises(RuntimeError, match="exited unexpectedly|killed by signal"):
                list(torch.utils.data.DataLoader([2], collate_fn=notify, **options))
            return "OK"

        if __name__ == "__main__":
            with multiprocessing.get_context("fork").Pool(1) as pool:
                print(pool.apply(train))
    """
    run_script(tmp_path, source)


@pytest.mark.slow
def test_an_unguarded_script(tmp_path):
    source = """
        import collections, gc, multiprocessing, os, threading, warnings
        import psutil, pytest, torch, safeloader
        from torch.utils.data import DataLoader

        with open("runs", "a") as file:
            file.write("x")
        context = safeloader.get_context()
        Key = collections.namedtuple("Key", "index")
        Sample = collections.namedtuple("Sample", "value noise")
        SCALE, pickled = 1, []
        count_descriptors = getattr(psutil.Process(), "num_fds", int)  # Windows has none

        class Broken(Exception):
            pass

        class Numbers(torch.utils.data.Dataset):
            def __init__(self):
                self.transform = lambda x: x * SCALE
                self.fetched, self.lock = context.Value("i", 0), context.Lock()
                self.seen = context.Queue()

            def __getstate__(self):
                pickled.append(1)
                return vars(self)

            def __getitem__(self, key):
                if key.index == -1:
                    return torch.zeros(1).cuda()
                if key.index == -2:
                    return {"lock": threading.Lock()}
                if key.index == -3:
                    raise Broken("no such sample")
                with self.lock:
                    self.fetched.value += 1
                if key.index == 0:
                    self.seen.put(Sample(os.environ["VECLIB_MAXIMUM_THREADS"], 0))
                return Sample(self.transform(key.index), torch.rand(()))

        def epoch(loader):
            torch.manual_seed(0)
            return list(loader)

        dataset, keys = Numbers(), [Key(n) for n in range(4)]
        options = dict(batch_size=None, sampler=keys, num_workers=2)
        loader = DataLoader(dataset, **options, multiprocessing_context=context)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", safeloader.SafeLoaderWarning)
            first = epoch(loader)
            gc.collect()
            descriptors = count_descriptors()
            SCALE = 10
            torch.set_default_dtype(torch.float64)
            keys[2:2] = [Key(-1), Key(-2), Key(-3)]
            batches = iter(loader)
        ours = [str(w.message) for w in caught if w.category is safeloader.SafeLoaderWarning]
        assert len(ours) == 1 and "dataset.transform: a lambda" in ours[0], ours
        assert [type(batch) for batch in first] == [Sample] * 4
        assert [batch.value for batch in first] == [0, 1, 2, 3]

        second = [next(batches), next(batches)]
        with pytest.raises(safeloader.WorkerCudaError, match="train.py:28 "):
            next(batches)
        with pytest.raises(safeloader.PicklabilityError, match=r"\\['lock'\\]"):
            next(batches)
        with pytest.raises(Broken, match="no such sample"):
            next(batches)
        second += batches
        assert [batch.value for batch in second] == [0, 10, 20, 30]
        assert second[0].noise.dtype == torch.float64
        del batches, second
        gc.collect()
        assert multiprocessing.active_children() == []
        assert count_descriptors() <= descriptors

        pickled.clear()
        list(DataLoader(dataset, sampler=[], num_workers=2, multiprocessing_context=context))
        assert pickled == [1]  # once, for both workers

        torch.set_default_dtype(torch.float32)
        SCALE, keys[2:5] = 1, []
        with safeloader.DataLoader(dataset, **options, pickling="quiet") as own:
            assert epoch(own) == first
        assert dataset.fetched.value == 12
        got = [dataset.seen.get(timeout=60) for _ in range(3)]
        assert got == [("1", 0)] * 3 and {type(item) for item in got} == {Sample}
        assert open("runs").read() == "x"
        assert multiprocessing.get_start_method(allow_none=True) is None
        print("OK")
    """
    assert "Traceback" not in run_script(tmp_path, source).stderr


@pytest.mark.slow
def test_a_guarded_script_and_workers_that_fail_to_start(tmp_path):
    source = """
        import os, sqlite3
        import pytest, torch, safeloader
        from torch.utils.data import DataLoader

        if os.environ.get("BREAK") == "import":
            raise OSError("the disk is gone")
        DATABASE = sqlite3.connect(":memory:")
        OFFSET = 0

        class Rows(torch.utils.data.Dataset):
            def __init__(self):
                self.ballast = list(range(300_000))  # far more than a pipe holds

            def __len__(self):
                return 2

            def __getitem__(self, index):
                group = torch.distributed
                row = DATABASE.execute("select ?", (index + OFFSET,)).fetchone()[0]
                return row, group.is_initialized(), group.get_rank(), group.get_world_size()

        if __name__ == "__main__":
            OFFSET = 5
            store = torch.distributed.FileStore("store", 1)
            torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
            context = safeloader.get_context()
            loader = DataLoader(Rows(), None, num_workers=1, multiprocessing_context=context)
            assert list(loader) == [[5, True, 0, 1], [6, True, 0, 1]]

            os.environ["BREAK"] = "import"
            with pytest.raises(RuntimeError, match="(?s)the disk is gone.*import the main script"):
                list(loader)

            os.environ["PYTHONHOME"] = os.getcwd()  # the interpreter dies before it reads anything
            with pytest.raises(RuntimeError, match="exited unexpectedly"):
                list(loader)
            print("OK")
    """
    run_script(tmp_path, source, env={"GLOO_SOCKET_IFNAME": "lo"})


@pytest.mark.slow
def test_ordinary_processes_without_a_script(tmp_path):
    source = textwrap.dedent(
        """
        import dataclasses, pickle, threading
        import pytest, safeloader

        context = safeloader.get_context()
        model = None

        @dataclasses.dataclass
        class Point:
            x: int

        class Doubler(context.Process):
            def __init__(self, tasks, results, table):
                super().__init__(name="doubler", args=[2])
                self.tasks, self.results, self.table = tasks, results, table

            def run(self):
                point = self.tasks.get()
                self.table[self.name] = point.x
                self.results.put(type(point)(self._args[0] * point.x))
                self.tasks.task_done()
                raise SystemExit(3)

        def load(value):
            global model
            model = value

        with context.Pool(1, load, (100,)) as pool, context.Manager() as manager:
            tasks, results, table = context.JoinableQueue(), context.SimpleQueue(), manager.dict()
            doubler = Doubler(tasks, results, table)
            doubler.start()
            tasks.put(Point(4))
            assert results.get() == Point(8)
            doubler.join()
            assert (doubler.exitcode, dict(table)) == (3, {"doubler": 4})
            doubler.close()

            assert pool.map(lambda x: Point(x + model), [1, 2]) == [Point(101), Point(102)]
            count = context.Value("i")
            with pytest.raises(pickle.PicklingError, match="initargs"):
                pool.apply(lambda: count.value)

        with pytest.raises(TypeError, match="lock"):
            tasks.put(threading.Lock())
        with pytest.raises(safeloader.PicklabilityError, match=r"args\\[1\\]"):
            context.Process(target=print, args=(1, threading.Barrier(1))).start()
        context.Process(target=lambda word: print(word), kwargs={"word": "OK"}).start()
        """
    )
    env = {"SAFELOADER_MEMORY": "files", "TMPDIR": str(tmp_path)}
    assert assert_ok(python("-c", source, cwd=tmp_path, env=env)).stderr == ""
    assert list(tmp_path.glob("safeloader-*")) == []
