"""Runs user programs in a fresh interpreter, and judges the ones under `cases/`.

A case passes by exiting with 0 and printing OK last. One that starts with `# expect-error: A | B`
passes by ending in an exception whose message holds every word given, and `file.py:LINE` for each
line that ends in `# culprit`.
"""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

CASES = Path(__file__).parents[1] / "cases"
RECORD_UNCAUGHT = """
import os, sys

def record(kind, error, traceback):
    with open(os.environ["CASE_ERROR"], "w", encoding="utf-8") as file:
        print(kind.__name__, error, *getattr(error, "__notes__", ()), file=file)
    sys.__excepthook__(kind, error, traceback)

sys.excepthook = record
"""


def write(path, source):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(source).lstrip("\n"), encoding="utf-8")
    return path


def python(*arguments, cwd, env=None, prefix=()):
    return subprocess.run(
        [*prefix, sys.executable, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, **(env or {})},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=240,
    )


def assert_ok(done):
    output = done.stdout + done.stderr
    assert done.returncode == 0, output
    assert done.stdout.split()[-1:] == ["OK"], output
    return done


def run_script(folder, source, **options):
    """Run `source` as train.py. It must end by printing OK."""
    return assert_ok(python(write(folder / "train.py", source), cwd=folder, **options))


def run_case(program, folder, prefix=()):
    write(folder / "sitecustomize.py", RECORD_UNCAUGHT)
    record = folder / "error"
    search_path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    env = {"CASE_ERROR": str(record), "PYTHONPATH": search_path}
    done = python(program, cwd=folder, env=env, prefix=prefix)
    lines = program.read_text(encoding="utf-8").splitlines()
    header = re.match(r"# expect-error: (.*)", lines[0])
    if not header:
        assert_ok(done)
        return
    assert record.exists(), f"nothing was raised\n{done.stdout}{done.stderr}"
    error = record.read_text(encoding="utf-8")
    places = [f"{program.name}:{n}" for n, x in enumerate(lines, 1) if x.endswith("# culprit")]
    assert [word for word in header[1].split(" | ") + places if word not in error] == [], error
