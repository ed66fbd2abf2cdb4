"""The suite under benchmarks/ runs, and takes turns and judges as it says."""

import importlib
import json
import sys
from pathlib import Path

import pytest
from programs import python, write

ROOT = Path(__file__).parents[1]


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    yield lambda name: importlib.import_module(f"benchmarks.{name}")
    for name in [name for name in sys.modules if name.partition(".")[0] == "benchmarks"]:
        del sys.modules[name]  # or the workers of later tests would get these modules' state


def test_every_part_imports_and_runs_all_of_its_cases_by_default(load):
    command = load("__main__")
    for part in map(load, command.PARTS):
        assert command.parse(part, [])["cases"] == list(part.CASES)


def test_turns_alternate_and_the_median_of_the_timed_rounds_counts(load):
    clock = iter([100, 100, 1, 2, 9, 3])
    runs = {"often": lambda: {"seconds": next(clock)}, "slow": lambda: next(clock)}
    medians = load("common").take_turns(runs, 3, untimed=1, once=["slow"])
    assert medians == {"often": {"seconds": 3}, "slow": 2}


@pytest.mark.parametrize(("seconds", "status", "word"), [(1.5, 0, "met"), (1.6, 1, "MISSED")])
def test_a_missed_target_sets_the_status(load, monkeypatch, capsys, seconds, status, word):
    common = load("common")
    row = common.compared(common.Seconds(seconds), 1, limit=1.5)
    monkeypatch.setattr(load("state"), "run", lambda cases: [("A title", row)])
    monkeypatch.setattr(sys, "argv", ["benchmarks", "state"])
    assert load("__main__").main() == status
    assert f"| at most 1.50x: {word} |" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="its ratios are to fork")
def test_throughput(tmp_path):
    write(tmp_path / "sitecustomize.py", "import sys; sys.modules['grain'] = None")
    picks = "throughput padded --workers 1 --loaders grain torch-no-workers --rounds 1"
    output = "--seconds", 0.05, "--json", tmp_path / "out.json", "--plot", tmp_path / "out.png"
    env = {"PYTHONPATH": str(tmp_path)}
    done = python("-m", "benchmarks", *picks.split(), *output, cwd=ROOT, env=env)
    assert done.returncode == 0, done.stderr
    assert "Skipping grain: it needs grain." in done.stderr
    [[row]] = json.loads((tmp_path / "out.json").read_text())["tables"].values()
    assert f"| {row['torch-fork']:,.0f}/s | {row['safeloader']:.2f}x |" in done.stdout
    assert row["torch-no-workers"] > 0 and (tmp_path / "out.png").exists()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads memory as Linux reports it")
def test_a_cold_start_is_measured(tmp_path):
    picks = "startup cold-fork --rounds 1"
    done = python("-m", "benchmarks", *picks.split(), "--json", tmp_path / "out.json", cwd=ROOT)
    assert done.returncode == 0, done.stderr
    [[row]] = json.loads((tmp_path / "out.json").read_text())["tables"].values()
    assert row["case"] == "Cold start" and row["safeloader"] > 0
