"""A worker's process is like the trainer's, and a warm one forgets what a forked one would."""

import calendar
import contextlib
import decimal
import functools
import importlib
import logging
import os
import random
import signal
import string
import subprocess
import sys
import textwrap
import time

import numpy as np
import pytest
import torch
from programs import write

from safeloader import DataLoader

posix = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such setting")


class Calls:
    def __init__(self, function):
        self.function = function

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return self.function()


def as_it_is(sample):
    return sample


def in_worker(function, **options):
    options |= {"collate_fn": as_it_is, "pickling": "quiet"}
    (result,) = DataLoader(Calls(function), batch_size=None, num_workers=1, **options)
    return result


def umask():
    os.umask(mask := os.umask(0))
    return mask


def file_limit(*limit):
    import resource

    return (resource.setrlimit if limit else resource.getrlimit)(resource.RLIMIT_NOFILE, *limit)


def set_traps(on):
    decimal.getcontext().traps[decimal.DivisionByZero] = on


SETTINGS = {
    "umask": (umask, os.umask, lambda _: 0o057),
    "limits": (file_limit, file_limit, lambda old: (old[0] - 1, old[1])),
    "affinity": (
        lambda: os.sched_getaffinity(0),
        lambda cpus: os.sched_setaffinity(0, cpus),
        lambda old: {min(old)},
    ),
    "matmul": (
        lambda: torch.get_float32_matmul_precision(),
        torch.set_float32_matmul_precision,
        lambda _: "medium",
    ),
    "digits": (lambda: sys.get_int_max_str_digits(), sys.set_int_max_str_digits, lambda _: 5000),
    "weekday": (lambda: calendar.firstweekday(), calendar.setfirstweekday, lambda _: 6),
    "traps": (lambda: decimal.getcontext().traps[decimal.DivisionByZero], set_traps, lambda _: 0),
    "disabled": (
        lambda: logging.getLogger("noisy").disabled,
        lambda on: setattr(logging.getLogger("noisy"), "disabled", on),
        lambda _: True,
    ),
    "level": (
        lambda: logging.getLevelName(10),
        lambda name: logging.addLevelName(10, name),
        lambda _: "DETAIL",
    ),
}


@pytest.mark.parametrize("name", SETTINGS)
def test_a_warm_worker_follows_a_setting(name):
    if sys.platform != "linux" and name in ("umask", "limits", "affinity"):
        pytest.skip("this system lacks the setting")
    read, change, other = SETTINGS[name]
    before = read()
    assert in_worker(read) == before
    change(other(before))
    try:
        assert in_worker(read) == other(before)
    finally:
        change(before)
    assert in_worker(read) == before


def visible_devices():
    command = [sys.executable, "-ISc", "import os; print(os.getenv('CUDA_VISIBLE_DEVICES'))"]
    seen = os.environ.get("CUDA_VISIBLE_DEVICES")
    os.environ["CUDA_VISIBLE_DEVICES"] = "0"
    chosen = {**os.environ, "CUDA_VISIBLE_DEVICES": "3"}
    children = [subprocess.check_output(command, env=x) for x in (None, {**os.environ}, chosen)]
    return seen, torch.cuda.device_count(), [*map(int, children)]


def test_python_reads_the_trainers_devices_while_cuda_stays_hidden(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    assert in_worker(visible_devices) == ("0,1", 0, [-1, -1, 3])
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert in_worker(visible_devices) == (None, 0, [-1, -1, 3])


def give_up(number, frame):
    raise TimeoutError


def stall():
    with contextlib.suppress(TimeoutError):
        signal.setitimer(signal.ITIMER_REAL, 0.01)
        time.sleep(5)
        return "waited"
    return "gave up"


@posix
def test_the_alarm_handler_travels_and_an_alarm_ends_with_the_epoch():
    before = signal.signal(signal.SIGALRM, give_up)
    try:
        assert in_worker(stall) == "gave up"
        assert [in_worker(lambda: signal.alarm(100)) for _ in range(2)] == [0, 0]
    finally:
        signal.signal(signal.SIGALRM, before)


def wrap_function(worker):
    capwords = string.capwords
    string.capwords = lambda text: capwords(text) + "!"


def wrap_method_once(worker):
    if not hasattr(textwrap, "is_patched"):
        textwrap.is_patched, fill = True, textwrap.TextWrapper.fill
        textwrap.TextWrapper.fill = lambda self, text: fill(self, text) + "!"


def patch_and_read():
    wrap_function(0)
    return os.getpid(), string.capwords("a")


@pytest.mark.parametrize(
    ("init", "read"),
    [
        (wrap_function, lambda: (os.getpid(), string.capwords("a"))),
        (wrap_method_once, lambda: (os.getpid(), textwrap.fill("A"))),
        (None, patch_and_read),
    ],
)
def test_a_patch_lasts_one_epoch_and_costs_no_new_worker(init, read):
    ((_, text),) = {in_worker(read, worker_init_fn=init) for _ in range(3)}
    assert text == "A!"


def seed(worker):
    np.random.seed(torch.initial_seed() % 2**32)
    random.seed(worker)


def test_seeding_keeps_its_worker():
    assert len({in_worker(os.getpid, worker_init_fn=seed) for _ in range(3)}) == 1


@pytest.fixture
def library(tmp_path, monkeypatch):
    source = """
        import functools, pathlib
        _texts, _hooks = {}, []

        def by_dict(path):
            return _texts.setdefault(path, pathlib.Path(path).read_text())

        @functools.lru_cache
        def by_functools(path, encoding="ascii"):
            return pathlib.Path(path).read_text(encoding)

        def add_hook(hook):
            _hooks.append(hook)
            return len(_hooks)
    """
    name = f"library_{tmp_path.name}"
    monkeypatch.syspath_prepend(write(tmp_path / "site-packages" / f"{name}.py", source).parent)
    return importlib.import_module(name)


@pytest.mark.parametrize("name", ["by_dict", "by_functools"])
def test_a_librarys_cache_forgets_files(library, tmp_path, name):
    read = functools.partial(getattr(library, name), str(tmp_path / "fold"))
    for fold in "ab":
        (tmp_path / "fold").write_text(fold)
        assert in_worker(read) == fold


def test_hooks_do_not_pile_up(library):
    assert [in_worker(functools.partial(library.add_hook, as_it_is)) for _ in range(2)] == [1, 1]
