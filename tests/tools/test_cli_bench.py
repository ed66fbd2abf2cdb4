"""`safeloader bench`, and the suite under benchmarks/."""

import json
import runpy
import sys
from pathlib import Path

import pytest
from programs import python, write

from safeloader._cli.cli import main

SUITE = Path(__file__).parents[2] / "benchmarks" / "run.py"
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
        (["Chatty", "--workers", "1,-2"], "such as 0,2,4"),
        (["Chatty", "--seconds", "nan"], "above 0"),
        (["Chatty", "--step-ms", "-1"], "0 or more"),
        (["Chatty", "--batch-size", "0"], "above 0"),
        (["Chatty", "--device", "gpu"], "does not name a device"),
        (["Chatty", "--plot", "missing/plot.png"], "no folder"),
        (["Chatty", "--plot", "plot"], "no image format"),
        (["empty"], "is empty"),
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
    [line] = err.splitlines()
    assert (status, out) == (2, "") and line.endswith(f"Fix: pip install {library}")


@pytest.mark.skipif(sys.platform == "win32", reason="its ratios are to fork")
def test_the_suite(tmp_path):
    write(tmp_path / "sitecustomize.py", "import sys; sys.modules['grain'] = None")
    picks = "--parts throughput --workloads padded --workers 1 --loaders grain,torch-no-workers"
    output = "--rounds 1 --seconds 0.05 --json out.json --plot out.png"
    env = {"PYTHONPATH": str(tmp_path)}
    done = python(SUITE, *picks.split(), *output.split(), cwd=tmp_path, env=env)
    assert done.returncode == 0, done.stderr
    assert "Skipping grain: it needs `pip install grain`." in done.stderr
    results = json.loads((tmp_path / "out.json").read_text())
    fork, ours, alone = results["throughput"]
    assert ours["ratio"] == ours["samples_per_second"] / fork["samples_per_second"]
    assert alone["error"] is None and f"{ours['ratio']:.2f}x" in done.stdout
    assert (tmp_path / "out.png").exists()


def test_a_library_whose_distribution_has_another_name(tmp_path, monkeypatch):
    write(tmp_path / "peer" / "__init__.py", "")
    write(tmp_path / "peer_core-0.8.dist-info" / "METADATA", "Name: peer-core\nVersion: 0.8\n")
    write(tmp_path / "peer_core-0.8.dist-info" / "RECORD", "peer/__init__.py,,\n")
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    machine = runpy.run_path(SUITE.with_name("reporting.py"))["machine"]("peer", "absent_peer")
    assert machine["peer"] == "0.8" and "absent_peer" not in machine
