"""`safeloader check -- script.py`, and `bench` likewise."""

import json

import psutil
import pytest
from programs import write

from safeloader._cli.cli import main

SCRIPT = """
import os, subprocess, sys, tempfile, threading
import torch
from torch.utils.data import DataLoader

class Rows:
    def __init__(self, step):
        self.step = step

    def __len__(self):
        return int(sys.argv[1])

    def __getitem__(self, index):
        return self.step(index)

def train(rank=0):
    print("starting")
    first = DataLoader(Rows(abs), 2, num_workers=1)
    second = DataLoader(Rows(lambda x: -x))
    if "--refused" in sys.argv:
        import safeloader
        safeloader.DataLoader(Rows(threading.Barrier(1)), num_workers=1)
    if "--unused" in sys.argv:
        return [DataLoader(Rows(abs)) for _ in range(2)]
    scratch = tempfile.TemporaryDirectory(prefix="scratch", dir=".")
    helper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(200)"])
    with open("helper", "w") as file:
        print(helper.pid, file=file)
    try:
        for batch in first:
            open("trained", "w")
    finally:
        open("saved", "w")

if __name__ == "__main__":
    if "--spawn" in sys.argv:
        torch.multiprocessing.spawn(train, nprocs=1)
    else:
        train()
"""


@pytest.fixture
def command(tmp_path, monkeypatch, capfd):
    write(tmp_path / "train.py", SCRIPT)
    monkeypatch.chdir(tmp_path)
    return lambda line: (main(line.split()), *capfd.readouterr())


@pytest.mark.slow
def test_it_checks_every_loader_and_stops_the_script(command, tmp_path):
    status, out, err = command("check -- train.py 8 --json")
    first, second = out.split("The loader of ")[1:]
    assert (status, err.splitlines()) == (1, ["starting"])
    assert first.startswith("train.py:17:\nChecked and fine")
    assert second.startswith("train.py:18:") and "dataset.step: a lambda" in second
    assert {path.name for path in tmp_path.iterdir()} == {"train.py", "helper"}
    pid = int((tmp_path / "helper").read_text())
    helpers = [process for process in psutil.process_iter() if process.pid == pid]
    _, alive = psutil.wait_procs(helpers, timeout=3)
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []


@pytest.mark.slow
def test_json_from_a_spawned_rank_of_a_module(command):
    status, out, err = command("check --json --pickler safeloader -- -m train 8 --spawn")
    report = json.loads(out)
    assert (status, report["version"], report["ok"], report["findings"]) == (0, 1, True, []), err
    assert [each["built_at"] for each in report["loaders"]] == ["train.py:17", "train.py:18"]


@pytest.mark.slow
def test_loaders_that_are_never_iterated_are_checked_at_exit(command):
    status, out, _ = command("check -- train.py 8 --unused")
    assert status == 1 and "dataset.step: a lambda" in out
    assert "train.py:23:\n" in out and "train.py:23 (number 2 from that line):\n" in out


def test_a_loader_that_refuses_its_dataset_gives_findings(command):
    status, out, _ = command("check --pickler safeloader -- train.py 8 --refused")
    assert status == 1 and "The loader of train.py:21:\n1 object cannot be pickled" in out


def test_bench_measures_the_loader_that_is_iterated(command, tmp_path):
    status, out, err = command("bench --json --workers 0 --seconds 0.1 -- train.py 8")
    assert status == 0 and "measuring the loader of train.py:17" in err, err
    assert json.loads(out)["batch_size"] == 2 and not (tmp_path / "trained").exists()


FRAMEWORK = """
def rebuilt(dataloader):
    return type(dataloader)(dataloader.dataset, dataloader.batch_size)
"""
SEVERAL = """
from torch.utils.data import DataLoader
import sys; sys.path.append("site-packages"); from framework import rebuilt
train, unused, valid = DataLoader(range(90), 3), DataLoader([0]), DataLoader([0] * 9, 2)
list(rebuilt(valid)), list(rebuilt(valid))
list(DataLoader(range(50), 5))
list(valid), list(train)
"""


@pytest.fixture
def several(tmp_path):
    write(tmp_path / "site-packages/framework.py", FRAMEWORK)
    write(tmp_path / "several.py", SEVERAL)


def test_bench_counts_each_loader_once(command, several):
    status, out, err = command("bench --loader 3 --json --workers 0 --seconds 0.1 -- several.py")
    assert status == 0 and json.loads(out)["batch_size"] == 3, err
    assert "several.py:3 (range), number 3" in out and "--loader 4" in out


def test_bench_lists_the_loaders_if_there_are_too_few(command, several):
    status, out, err = command("bench --loader 4 -- several.py")
    (line,) = err.splitlines()
    assert (status, out) == (2, "") and "2 is the loader of several.py:5 (range)" in line


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("check -- empty.py", "empty.py built no DataLoader"),
        ("bench -- -m empty", "-m empty built no DataLoader"),
        ("check -- exits.py", "exit status 3"),
        ("check -- missing.py", "no file missing.py"),
        ("bench --loader 2 train.py:x", "names only one"),
        ("bench --loader 0 -- empty.py", "1 or more"),
        ("bench --loader 2 -- exits.py", "before it iterated loader number 2"),
        ("check --", "name a script"),
        ("check train.py:x -- empty.py", "not both"),
        ("check -- missing.py:x", "no file missing.py"),
    ],
)
def test_a_bad_call_is_one_line(command, tmp_path, line, words):
    write(tmp_path / "empty.py", "")
    write(tmp_path / "exits.py", "raise SystemExit(3)")
    status, out, err = command(line)
    (message,) = err.splitlines()
    assert (status, out) == (2, "") and words in message
