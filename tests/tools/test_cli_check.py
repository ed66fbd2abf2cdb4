"""`safeloader check`. Most tests call `main` in this process, which spares an import of torch."""

import json
import os
import sys

import pytest
from programs import python, write

import safeloader
from safeloader._cli.cli import main

PROJECT = """
import argparse

argparse.ArgumentParser().parse_args()
print("loading")

class Rows:
    def __init__(self, step=abs):
        self.step = step

    def __len__(self):
        return 3

    def __getitem__(self, index):
        return self.step(index)

clean = Rows()
number = 3

def with_lambda():
    return Rows(lambda x: -x)

def strict_loader():
    from safeloader import DataLoader

    return DataLoader(with_lambda(), pickling="strict")

def needs_arguments(root):
    return Rows()

def fails():
    raise OSError("no such\\nfolder")

def forgets_to_return():
    Rows()

if __name__ == "__main__":
    guarded = open("ran", "w")
"""


@pytest.fixture
def check(tmp_path, monkeypatch, capfd):
    write(tmp_path / "project.py", PROJECT)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(sys, "argv", ["safeloader", "check", "--json"])

    def run(*arguments):
        return main(["check", *arguments]), *capfd.readouterr()

    yield run
    for name, module in [*sys.modules.items()]:
        if str(vars(module).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.mark.parametrize("target", ["project.py:clean", "project:clean", "project.py:Rows"])
def test_clean(check, target, tmp_path):
    assert check(target) == (0, "Checked and fine: dataset\n", "loading\n")
    assert not (tmp_path / "ran").exists()


def test_findings(check):
    status, out, _ = check("project.py:with_lambda")
    assert status == 1 and "dataset.step: a lambda\n  project.py:20\n" in out
    assert check("project.py:with_lambda", "--pickler", "safeloader")[0] == 0


def test_a_loader_that_refuses_its_dataset_gives_findings(check):
    status, out, _ = check("project.py:strict_loader")
    assert status == 1 and "dataset.step: a lambda" in out


def test_json(check, tmp_path):
    status, out, _ = check("project.py:with_lambda", "--json")
    report = json.loads(out)
    (finding,) = report.pop("findings")
    assert (status, report) == (1, {"version": 1, "ok": False, "notes": []})
    assert finding.pop("reason") and finding.pop("fix")
    assert finding == {
        "path": "dataset.step",
        "kind": "lambda",
        "count": 1,
        "filename": str(tmp_path.resolve() / "project.py"),
        "lineno": 20,
        "source": "return Rows(lambda x: -x)",
    }


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "required: TARGET"),
        (["project.py"], "must be file.py:name"),
        (["missing.py:x"], "no file missing.py"),
        (["missing:x"], "No module named 'missing'"),
        (["project.py:guarded"], "does not define 'guarded'"),
        (["project.py:number"], "not a dataset"),
        (["project.py:forgets_to_return"], "not a dataset"),
        (["project.py:needs_arguments"], "required positional argument"),
        (["project.py:fails"], "project.py:31: no such folder"),
        (["broken.py:x"], "SyntaxError"),
        (["exits.py:x"], "exits.py:1"),
        (["project.py:clean", "--probe", "-1"], "0 or more"),
        (["project.py:clean", "--pickler", "dill"], "invalid choice"),
        (["project.py:clean", "--format", "concise", "--json"], "not allowed with"),
        (["project.py:clean", "missing.py:x"], "no file missing.py"),
        (["project.py:clean", "--", "project.py"], "not both"),
    ],
)
def test_a_bad_call_is_one_line(check, tmp_path, arguments, words):
    write(tmp_path / "broken.py", "def")
    write(tmp_path / "exits.py", "raise SystemExit(0)")
    status, out, err = check(*arguments)
    (line,) = err.removeprefix("loading\n").splitlines()
    assert (status, out) == (2, "") and line.startswith("safeloader: error: ") and words in line


def test_several_targets(check):
    targets = "project.py:with_lambda", "project.py:clean", "project:with_lambda"
    status, out, _ = check(*targets)
    assert status == 1 and "project.py:clean:\nChecked and fine" in out
    assert out.count("--pickler safeloader") == 1 and "--pickler" in out.splitlines()[-1]
    whole = json.loads(check("--json", "--", *targets)[1])
    assert not whole["ok"] and len(whole["findings"]) == 1
    assert [(x["target"], x["ok"]) for x in whole["targets"]] == [
        *zip(targets, [False, True, False], strict=True)
    ]


def test_each_target_gets_its_own_neighbours_and_the_first_directory(check, tmp_path):
    for folder, steps in [("a", "[abs]"), ("b", "[lambda: 0]")]:
        write(tmp_path / folder / "steps.py", f"STEPS = {steps}")
        write(tmp_path / folder / "data.py", "import os\nfrom steps import STEPS\nos.chdir('a')")
    status, out, _ = check("--format", "concise", "a/data.py:STEPS", "b/data.py:STEPS")
    assert status == 1 and out.startswith(f"{os.path.join('b', 'steps.py')}:1:10: lambda ")


def test_the_concise_format(check):
    assert check("--format", "concise", "project.py:clean")[:2] == (0, "")
    status, out, err = check("--format", "concise", "project.py:with_lambda", "project:with_lambda")
    (line,) = out.splitlines()
    assert status == 1 and line.startswith("project.py:20:17: lambda dataset.step: a lambda. ")
    assert "--pickler safeloader" in err


def test_the_github_format_escapes_the_users_text(check, tmp_path, monkeypatch):
    source = """
        class Refuses:
            def __reduce__(self):
                raise ValueError("100%\\r\\n::warning::injected")

        part = [Refuses()]
    """
    write(tmp_path / "a,b.py", source)
    monkeypatch.setenv("GITHUB_WORKSPACE", str(tmp_path.resolve().parent))
    status, out, err = check("--format", "github", "a,b.py:part")
    (line,) = out.splitlines()
    place = f"file={tmp_path.name}/a%2Cb.py,line=3,col=9"
    assert status == 1 and line.startswith(f"::error title=safeloader (other),{place}::obj[0]")
    assert "100%25%0D%0A::warning::injected" in line and "--pickler" not in err


def test_a_targets_loader_does_not_repeat_the_findings_in_a_warning(check, tmp_path, recwarn):
    source = "import safeloader\nloader = safeloader.DataLoader([lambda: 0], num_workers=1)"
    write(tmp_path / "built.py", source)
    assert check("built.py:loader")[0] == 1 and not recwarn


def test_a_file_in_a_package_keeps_its_relative_imports(check, tmp_path):
    write(tmp_path / "src/pack/__init__.py", "")
    write(tmp_path / "src/pack/rows.py", PROJECT)
    write(tmp_path / "src/pack/build.py", "from .rows import clean")
    assert check("src/pack/build.py:clean")[0] == 0
    assert sys.modules["pack.build"].clean.__module__ == "pack.rows"


@pytest.mark.parametrize("name", ["train.v2.py", "random.py", "my-data.py"])
def test_a_file_of_any_name(check, tmp_path, name):
    write(tmp_path / "scripts" / name, PROJECT)
    assert check(f"scripts/{name}:clean")[0] == 0


@pytest.mark.slow
def test_the_real_command_with_a_worker(tmp_path):
    write(tmp_path / "scripts/project.py", PROJECT)
    arguments = "check", "scripts/project.py:clean", "--probe", "2", "--json"
    done = python("-m", "safeloader", *arguments, cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert json.loads(done.stdout) == {"version": 1, "ok": True, "findings": [], "notes": []}
    assert not (tmp_path / "ran").exists()


def test_the_line_is_in_the_target_and_never_in_the_launcher(check, tmp_path):
    source = """
        import threading
        from torch.utils.data import Subset

        attribute, item = Subset([1], [0]), [threading.Lock()]
        attribute.guard = threading.Lock()
    """
    write(tmp_path / "locks.py", source)
    for name, lineno in [("attribute", 5), ("item", None)]:
        (finding,) = json.loads(check(f"locks.py:{name}", "--json")[1])["findings"]
        assert finding["lineno"] == lineno


def test_the_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"safeloader {safeloader.__version__}\n"
