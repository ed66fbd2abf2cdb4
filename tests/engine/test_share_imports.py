"""`share_imports` is one more way to start a worker: nothing after that differs."""

import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import time

import psutil
import pytest
import toys
from processes import gone, is_alive, linux, pid, pids
from programs import assert_ok, python, run_script, write

import safeloader
from safeloader._engine import limits
from safeloader._importer import shared_imports
from safeloader._importer.protocol import current_step

pytestmark = pytest.mark.slow

PRELUDE = """
import os, sys, time, signal, warnings
sys.path.insert(0, os.path.abspath("site-packages"))
warnings.filterwarnings("ignore", "This DataLoader will create")

class Calls:
    def __init__(self, function):
        self.function = function
    def __len__(self):
        return 2
    def __getitem__(self, index):
        return self.function()
"""
# A library which records the process that imported it, and what it saw there.
RECORDING = """
import os
def is_shared(imported_in=os.getpid()):  # a global would get the trainer's value
    return imported_in == os.getppid()
def setting(value=os.environ.get("SETTING")):
    return value
"""


def program(source):
    return PRELUDE + "\n".join(line.removeprefix("        ") for line in source.splitlines())


def library(folder, name, source=""):
    write(folder / "site-packages" / f"{name}.py", RECORDING + source)


def shared(dataset, **arguments):
    arguments = {"num_workers": 2, "pickling": "quiet", "share_imports": True, **arguments}
    return safeloader.DataLoader(dataset, **arguments)


def parent(_):
    return os.getppid()


def noisy_epoch(box, kill=lambda loader: None):
    generator = toys.torch.Generator().manual_seed(0)
    loader = shared(
        box.fill(toys.noisy, 40), batch_size=2, shuffle=True, generator=generator, max_restarts=3
    )
    batches = []
    for batch in loader:
        batches.append([batch[key].tolist() for key in ("index", "torch", "numpy", "python")])
        if len(batches) == 3:
            kill(loader)
    return batches


def test_it_must_be_true_or_false():
    with pytest.raises(TypeError, match=r"share_imports='yes'.*Fix"):
        safeloader.DataLoader([1], share_imports="yes")


def test_a_loader_pickled_before_the_argument_existed_has_its_default():
    loader = safeloader.DataLoader([1, 2], seeding="batch")
    del loader.share_imports
    copy = pickle.loads(pickle.dumps(loader))
    assert (copy.share_imports, copy.seeding, len(list(copy))) == (False, "batch", 2)


@linux
def test_the_log_says_why_an_importer_starts_and_ends(caplog):
    caplog.set_level("DEBUG", logger="safeloader")
    shared_imports.reset()
    shared_imports.shared_imports().add(current_step([]))
    shared_imports.reset()
    assert "Started importer" in caplog.text and "the next start is to be cold" in caplog.text


def test_where_it_cannot_work_workers_are_spawned_and_stats_say_why(box, cold, monkeypatch):
    monkeypatch.setattr(shared_imports.shared_imports(), "_obstacle", "only Linux can")
    with shared(box.fill(parent), num_workers=1) as loader:
        assert pids(loader) == {os.getpid()} or sys.platform == "win32"
        assert "no effect, and workers are spawned: only Linux can" in str(loader.stats())


@linux
def test_a_loader_without_it_never_gets_a_forked_worker(box, cold, monkeypatch):
    monkeypatch.delenv("SAFELOADER_SHARE_IMPORTS", raising=False)
    (importer,) = pids(shared(box.fill(parent)))
    assert psutil.Process(importer).ppid() == os.getpid()
    assert psutil.Process(importer).num_threads() == 1
    assert pids(shared(box, share_imports=False, num_workers=1)) == {os.getpid()}


@linux
@pytest.mark.filterwarnings("ignore::safeloader.SafeLoaderWarning")
@pytest.mark.parametrize("victims", [["worker"], ["importer"], ["importer", "worker"]], ids=str)
def test_a_kill_changes_no_batch(box, cold, victims):
    expected = noisy_epoch(box)
    (importer,) = pids(shared(box.fill(parent)))
    targets = {"importer": importer, "worker": min(pids(shared(box.fill(pid))))}

    def kill(_):
        for victim in victims:
            os.kill(targets[victim], signal.SIGKILL)
            assert gone([targets[victim]])

    assert noisy_epoch(box, kill) == expected
    assert noisy_epoch(box) == expected


@linux
def test_the_importers_death_leaves_workers_that_can_be_closed(box, cold):
    loader = shared(box.fill(lambda _: (os.getpid(), os.getppid())), batch_size=None)
    workers, (importer,) = map(set, zip(*loader, strict=True))
    os.kill(importer, signal.SIGKILL)
    assert gone([importer]) and {worker for worker, _ in loader} == workers
    loader.close()
    assert not any(map(is_alive, workers))
    assert importer not in {each for _, each in loader}


@linux
@pytest.mark.parametrize(
    ("die", "words"),
    [(lambda _: os._exit(7), "exit code 7"), (lambda _: os.abort(), "signal SIGABRT")],
)
def test_a_workers_exit_code_is_reported(box, cold, die, words):
    with pytest.raises(RuntimeError, match=words):
        list(shared(box.fill(die), num_workers=1, max_restarts=0))


@linux
def test_a_new_worker_inherits_from_the_trainer_as_it_is_now(box, capfd):
    import resource

    def inherited(_):
        print("from a worker", flush=True)
        return resource.getrlimit(resource.RLIMIT_NOFILE)[0], os.sched_getaffinity(0), os.umask(0)

    arguments = {"reuse_workers": False, "num_workers": 1, "collate_fn": lambda rows: rows[0]}
    with capfd.disabled():
        list(shared(box.fill(length=1), **arguments))
    limit, cpus = resource.getrlimit(resource.RLIMIT_NOFILE), os.sched_getaffinity(0)
    mask = os.umask(0o027)
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (999, limit[1]))
        os.sched_setaffinity(0, {min(cpus)})
        assert list(shared(box.fill(inherited, 1), **arguments)) == [(999, {min(cpus)}, 0o027)]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limit)
        os.sched_setaffinity(0, cpus)
        os.umask(mask)
    assert "from a worker" in capfd.readouterr().out


@linux
def test_more_queues_than_one_message_carries_reach_a_worker(box):
    context = safeloader.get_context()
    pipes = [context.Pipe(duplex=False) for _ in range(210)]
    ends = [writer for _, writer in pipes]
    with shared(box.fill(lambda _: ends[-1].send("hello") or 0, 1), num_workers=1) as loader:
        list(loader)
    assert pipes[-1][0].recv() == "hello"


@linux
@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("threading.Thread(target=time.sleep, args=[999], daemon=True).start()", "starts a thread"),
        ("if in_importer: raise OSError('no')", "raises OSError('no')"),
        ("if in_importer: os._exit(3)", "ends the importing process"),
        ("if in_importer: time.sleep(999)", "makes no progress"),
        ("try:\n    import mine\nexcept ImportError:\n    pass", "imports your module mine"),
    ],
)
def test_a_library_that_breaks_the_rule_is_left_to_workers(tmp_path, source, reason):
    head = "import multiprocessing, threading, time\n"
    head += "in_importer = os.environ.get('TRAINER') != str(os.getpid())"
    head += " and not multiprocessing.parent_process()\n"
    library(tmp_path, "unruly", head + source)
    library(tmp_path, "before")
    library(tmp_path, "after")
    write(tmp_path / "mine.py", "import os\nopen(f'mine-{os.getpid()}', 'w').close()")
    script = f"""
        os.environ.setdefault("TRAINER", str(os.getpid()))
        import before, unruly, after
        import safeloader

        def look():
            return [x.is_shared() for x in (before, unruly, after)], os.getppid()

        if __name__ == "__main__":
            if "progress" in {reason!r}:
                from safeloader._importer import shared_imports
                shared_imports.STALL_SECONDS = 5
            loader = safeloader.DataLoader(Calls(look), None, num_workers=2, share_imports=True)
            for are_shared, importer in loader:
                assert are_shared == [True, False, True], are_shared
                assert not os.path.exists(f"mine-{{importer}}")
            assert "unruly, which " + {reason!r} in str(loader.stats()), loader.stats()
            assert loader.stats().restarts == 0
            print("OK")
        """
    run_script(tmp_path, program(script))


@linux
def test_after_three_unruly_libraries_the_rest_is_left_too(tmp_path):
    thread = "import threading as t\nt.Thread(target=t.Event().wait, daemon=True).start()"
    for name, source in {"a": thread, "b": "", "c": thread, "d": thread, "e": ""}.items():
        library(tmp_path, name, source)
    script = """
        import a, b, c, d, e, safeloader

        def look():
            return [x.is_shared() for x in (a, b, c, d, e)]

        if __name__ == "__main__":
            loader = safeloader.DataLoader(Calls(look), None, num_workers=1, share_imports=True)
            assert next(iter(loader)) == [False, True, False, False, False]
            assert "imported after that" in str(loader.stats())
            print("OK")
        """
    run_script(tmp_path, program(script))


@linux
def test_ctrl_c_can_end_the_wait_for_the_importer(tmp_path):
    slow = "import time\nwhile os.path.exists('hold'): time.sleep(0.05)"
    library(tmp_path, "slow", slow)
    script = """
        import slow, safeloader, threading
        if __name__ == "__main__":
            open("hold", "w").close()
            look = Calls(slow.is_shared)
            loader = safeloader.DataLoader(look, None, num_workers=1, share_imports=True)
            try:
                threading.Timer(1, os.kill, [os.getpid(), signal.SIGINT]).start()
                iter(loader)
            except KeyboardInterrupt:
                os.remove("hold")
            assert list(loader) == [True, True] and "share_imports" not in str(loader.stats())
            print("OK")
        """
    run_script(tmp_path, program(script))


@linux
def test_a_worker_can_be_closed_while_the_importer_is_stuck(box, cold):
    loader = shared(box.fill(lambda _: (os.getpid(), os.getppid())), num_workers=1)
    batches = list(loader)
    worker, importer = map(int, batches[0])
    os.kill(importer, signal.SIGSTOP)
    try:
        loader.close()
        assert worker not in [child.pid for child in multiprocessing.active_children()]
    finally:
        os.kill(importer, signal.SIGCONT)


@linux
def test_a_death_is_noticed_without_the_importer_while_the_workers_fork_lives(box, cold, tmp_path):
    def die(_):
        if not os.fork():
            while not (tmp_path / "over").exists():
                time.sleep(0.05)
            os._exit(0)
        os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(0.2)
        os._exit(7)

    try:
        with pytest.raises(RuntimeError, match="exit code that was lost"):
            list(shared(box.fill(die), num_workers=1, timeout=60))
    finally:
        (tmp_path / "over").touch()


@linux
def test_if_every_fork_dies_at_once_workers_are_spawned(tmp_path):
    library(tmp_path, "fatal", "os.register_at_fork(after_in_child=lambda: os._exit(1))")
    script = """
        import fatal, safeloader
        if __name__ == "__main__":
            parents = Calls(os.getppid)
            loader = safeloader.DataLoader(parents, None, num_workers=1, share_imports=True)
            assert set(loader) == {os.getpid()}
            assert "workers are spawned" in str(loader.stats())
            print("OK")
        """
    run_script(tmp_path, program(script))


@linux
def test_thread_pools_that_stop_for_a_fork_are_shared(tmp_path):
    script = """
        import numpy, pandas, safeloader
        if __name__ == "__main__":
            loader = safeloader.DataLoader(Calls(os.getppid), num_workers=1, share_imports=True)
            assert os.getpid() not in loader and "share_imports" not in str(loader.stats())
            print("OK")
        """
    pytest.importorskip("pandas")
    run_script(tmp_path, program(script), env={"OMP_NUM_THREADS": "2"})


@linux
@pytest.mark.parametrize("way", ["run", "install"])
def test_each_library_is_imported_with_the_environment_of_its_moment(tmp_path, way):
    for name in ("first", "second", "probed"):
        library(tmp_path, name)
    script = f"""
        if {way == "install"}:
            import safeloader
            safeloader.install(share_imports=True)
        os.environ["SETTING"] = "one"
        import first
        os.environ["SETTING"] = "two"
        import importlib.util, torch
        os.environ["SETTING"] = "three"
        import second
        importlib.util.find_spec("probed")
        del os.environ["SETTING"]

        def look():
            seen = [[x.setting(), x.is_shared()] for x in (first, second)]
            return seen, "probed" in sys.modules, "SETTING" in os.environ

        if __name__ == "__main__":
            import psutil
            commands = [" ".join(x.cmdline()) for x in psutil.Process().children()]
            assert any("importer" in command for command in commands), "it has not started early"
            for seen in torch.utils.data.DataLoader(Calls(look), None, num_workers=1):
                assert seen == [[["one", True], ["three", True]], False, False], seen
            print("OK")
        """
    command = ["-m", "safeloader", "run", "--share-imports"] if way == "run" else []
    assert_ok(python(*command, write(tmp_path / "train.py", program(script)), cwd=tmp_path))


@linux
def test_a_reloaded_library_is_imported_again_and_a_reloaded_user_module_is_not(tmp_path):
    library(tmp_path, "changing", "VERSION = 1")
    write(tmp_path / "mine.py", "")
    script = """
        import importlib, changing, mine, safeloader

        def look():
            return changing.VERSION, os.getppid()

        if __name__ == "__main__":
            loader = safeloader.DataLoader(Calls(look), None, num_workers=1, share_imports=True)
            first = list(loader)
            importlib.reload(mine)
            assert list(loader) == first
            with open(changing.__file__, "a") as file:
                file.write("0")
            importlib.reload(changing)
            version, importer = list(loader)[0]
            assert version == 10 and importer != first[0][1]
            print("OK")
        """
    run_script(tmp_path, program(script))


@linux
def test_a_librarys_exit_handler_runs_in_the_importer_and_a_datasets_in_its_worker(tmp_path):
    library(tmp_path, "tidy", "import tempfile\nFOLDER = tempfile.TemporaryDirectory(dir='.')")
    script = """
        import atexit, tempfile, tidy, safeloader

        def look():
            atexit.register(os.rmdir, own := tempfile.mkdtemp(dir="."))
            return os.path.isdir(tidy.FOLDER.name), own

        if __name__ == "__main__":
            options = dict(num_workers=1, share_imports=True, reuse_workers=False)
            loader = safeloader.DataLoader(Calls(look), None, **options)
            for is_there, own in [*loader, *loader]:
                assert is_there and not os.path.exists(own)
            print("OK")
        """
    run_script(tmp_path, program(script))


@linux
@pytest.mark.parametrize("ending", ["pass", "os.kill(os.getpid(), signal.SIGKILL)"])
@pytest.mark.parametrize("with_child", [False, True])
def test_nothing_outlives_the_trainer(tmp_path, ending, with_child):
    script = f"""
        import safeloader
        if __name__ == "__main__":
            family = Calls(lambda: (os.getpid(), os.getppid()))
            loader = safeloader.DataLoader(family, None, num_workers=2, share_imports=True)
            print(*[each for pair in loader for each in pair], flush=True)
            if {with_child} and not os.fork():  # it holds copies of the trainer's descriptors
                while os.path.exists("train.py"):
                    time.sleep(0.05)
                os._exit(0)
            {ending}
        """
    path = write(tmp_path / "train.py", program(script))
    try:
        with open(tmp_path / "out", "w") as out:  # not a pipe, which that child would keep open
            subprocess.run([sys.executable, path], cwd=tmp_path, stdout=out, timeout=120)
        family = set(map(int, (tmp_path / "out").read_text().split()))
        assert len(family) == 3 and gone(family)
    finally:
        path.unlink()


@linux
def test_the_programs_own_fork_server_is_left_alone(tmp_path):
    script = """
        import multiprocessing, safeloader
        if __name__ == "__main__":
            multiprocessing.set_start_method("forkserver")
            parents = Calls(os.getppid)
            loader = safeloader.DataLoader(parents, None, num_workers=1, share_imports=True)
            importers = set(loader)
            with multiprocessing.Pool(1) as pool:
                assert pool.apply(os.getppid) not in {*importers, os.getpid()}
                assert pool.apply(os.getenv, ["CUDA_VISIBLE_DEVICES"]) == "0"
                assert set(loader) == importers
            print("OK")
        """
    run_script(tmp_path, program(script), env={"CUDA_VISIBLE_DEVICES": "0"})


@linux
def test_stats_name_the_option_when_spawning_costs_much(box, cold, monkeypatch):
    monkeypatch.delenv("SAFELOADER_SHARE_IMPORTS", raising=False)
    loader = shared(box.fill(lambda index: index), share_imports=False, num_workers=1)
    loader.worker_init_fn = lambda _: time.sleep(1.1)
    list(loader)
    assert "Starting new workers has taken" in str(loader.stats())
    list(loader)
    assert "share_imports" not in str(loader.stats())
    with monkeypatch.context() as patch:
        patch.setattr(limits, "total_memory", lambda: 100 << 20)
        assert "of the machine's 100 MiB" in str(loader.stats())
        assert "share_imports=True" in str(loader.stats())
    loader.share_imports = True
    list(loader)
    assert "share_imports" not in str(loader.stats())


@linux
def test_the_error_for_workers_that_cannot_fit_names_the_option():
    with pytest.raises(OSError, match="or pass share_imports=True"):
        limits.require_room(2, 3, 1 << 50)
    with pytest.raises(OSError, match=r"or fewer$"):
        limits.require_room(2, 3, 1 << 50, shared=True)
