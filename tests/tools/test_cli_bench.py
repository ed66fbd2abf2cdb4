"""`safeloader bench`."""

import json
import sys

import pytest
from programs import write

from safeloader._cli.cli import main

pytestmark = pytest.mark.slow

QUICK = "--workers", "0", "--seconds", "0.05"
PROJECT = """
import os, threading

print("importing")

class Chatty:
    def __len__(self):
        return 12

    def __getitem__(self, index):
        os.write(1, b"." if index == 0 else b"")
        return index

class Broken(Chatty):
    def __getitem__(self, index):
        return 1 / 0

class Locked(Chatty):
    def __init__(self):
        self.lock = threading.Barrier(1)

    def __getitem__(self, index):
        return self.lock.parties

empty = []
"""


@pytest.fixture
def bench(tmp_path, monkeypatch, capfd):
    write(tmp_path / "bench_target.py", PROJECT)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.setattr(sys, "argv", sys.argv[:])

    def run(name, *arguments):
        status = main(["bench", f"bench_target.py:{name}", *QUICK, *arguments])
        return status, *capfd.readouterr()

    yield run
    sys.modules.pop("bench_target", None)


def test_table_and_plot(bench, tmp_path):
    status, out, _ = bench("Chatty", "--step-ms", "2", "--device", "cpu", "--plot", "plot.svg")
    assert status == 0 and "step of 2 ms" in out and "Recommended: num_workers=0" in out
    assert "<svg" in (tmp_path / "plot.svg").read_text(encoding="utf-8")


def test_json_is_alone_on_standard_output_beside_a_progress_bar(bench, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    arguments = "--workers", "1,0", "--batch-size", "4", "--fetch-threads", "2", "--profile"
    status, out, err = bench("Chatty", *arguments, "--json")
    result = json.loads(out)
    assert [(x["workers"], x["samples"] / x["batches"]) for x in result["rows"]] == [(0, 4), (1, 4)]
    assert status == 0 and result["recommended"] in (0, 1) and "safeloader, 1 worker" in err
    assert {line["source"][:8] for line in result["profile"]["lines"]} >= {"os.write", "return i"}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["Chatty", "--workers", "1,-2"], "0 or more, or auto"),
        (["Chatty", "--seconds", "nan"], "expected a number"),
        (["Chatty", "--seconds", "0"], "above 0"),
        (["Chatty", "--step-ms", "-1"], "0 or more"),
        (["Chatty", "--batch-size", "0"], "1 or more"),
        (["Chatty", "--device", "gpu"], "does not name a device"),
        (["Chatty", "--plot", "missing/plot.png"], "no folder"),
        (["Chatty", "--plot", "plot"], "no image format"),
        (["empty"], "gives no batch"),
        (["Broken"], "bench_target.py:15: division by zero"),
    ],
)
def test_bad_calls_are_one_line(bench, arguments, words):
    status, out, err = bench(*arguments)
    [line] = err.replace("importing\n", "").splitlines()
    assert (status, out) == (2, "") and words in line


def test_a_dataset_that_cannot_travel_gets_its_report(bench):
    status, out, err = bench("Locked", "--workers", "1")
    assert (status, out) == (1, "") and "dataset.lock" in err


@pytest.mark.parametrize("library", ["rich", "psutil", "matplotlib"])
def test_a_missing_extra_is_one_line(bench, monkeypatch, library):
    monkeypatch.setitem(sys.modules, library, None)  # Python's way to forbid an import
    status, out, err = bench("Chatty", "--plot", "plot.png")
    [line] = err.removeprefix("importing\n").splitlines()
    assert (status, out) == (2, "") and line.endswith(f"Fix: pip install {library}")
