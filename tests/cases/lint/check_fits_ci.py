"""`safeloader check` takes several targets, has formats for editors and for GitHub, and honours an ignore comment."""

import re
import subprocess
import sys
from pathlib import Path

DATA = """\
def train():
    return {"flip": lambda x: -x}
def validation():
    return {"crop": lambda x: x}  # safeloader: ignore
def test():
    return {"rows": (x for x in "ab")}
"""


def command(*arguments):
    done = subprocess.run(
        [sys.executable, "-m", "safeloader", *arguments], capture_output=True, text=True
    )
    return done.returncode, done.stdout.splitlines()


if __name__ == "__main__":
    Path("data.py").write_text(DATA)
    targets = "data.py:train", "data.py:validation", "data.py:test"
    status, lines = command("check", "--format", "concise", *targets)
    places = [
        found.groups()
        for line in lines
        if (found := re.match(r"data\.py:(\d+):\d+: ([\w-]+) ", line))
    ]
    assert (status, places) == (1, [("2", "lambda"), ("6", "generator")]), (status, lines)
    status, lines = command("check", "--format", "github", targets[0])
    assert status == 1 and re.match(r"::error .*file=data\.py,line=2\b.*::.*flip", lines[0]), lines
    assert command("check", targets[1])[0] == 0
    status, lines = command("--version")
    assert status == 0 and re.fullmatch(r"safeloader \d+\.\d+\.\d+\S*", lines[0]), lines

    from safeloader import DataLoader, TensorDataset, random_split  # noqa: F401

    print("OK")
