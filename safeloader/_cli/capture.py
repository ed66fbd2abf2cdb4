"""`check -- script.py` and `bench -- script.py`: runs the script, and prints what it reports.

The command itself runs in whichever process first iterates a loader (see `inside`). They talk
through a temporary folder, and each process of the script ends when RUNNING leaves that folder.
"""

from __future__ import annotations

import argparse
import pickle
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from safeloader._cli import launch
from safeloader._cli.target import BadCall, print_result

# `boot/sitecustomize.py` has these too.
FOLDER = "SAFELOADER_CAPTURE"
RUNNING = "running"
_SECONDS_TO_END = 5


def run_in_script(options: argparse.Namespace, words: Sequence[str]) -> int:
    """Run the subcommand on the loaders that a script builds, and return its exit status."""
    command = launch.command_for(words)
    name = " ".join(words[: 1 + (words[0] == "-m")])
    with tempfile.TemporaryDirectory(prefix="safeloader-capture-") as temporary:
        folder = Path(temporary)
        (folder / "options").write_bytes(pickle.dumps(options))
        code = _run(command, folder)
        reports = ["iterated", "unused-refused", *(["unused"] if code == 0 else [])]
        for report in reports:
            if (status := folder / f"{report}-status").exists():
                if text := (folder / report.partition("-")[0]).read_text(encoding="utf-8"):
                    print_result(text.removesuffix("\n"))
                return int(status.read_text())
    if code:
        raise BadCall(f"{name} ended with exit status {code} before it iterated a DataLoader")
    raise BadCall(f"{name} built no DataLoader. Fix: give it the arguments with which it trains")


def _run(command: list[str], folder: Path) -> int:
    """Run the script with its output on standard error, which keeps ours for results."""
    (folder / RUNNING).touch()
    environment = {**launch.environment_for({"folder": str(folder)}), FOLDER: str(folder)}
    process = subprocess.Popen(command, env=environment, stdout=2)
    try:
        return process.wait()
    finally:
        (folder / RUNNING).unlink(missing_ok=True)
        try:
            process.wait(_SECONDS_TO_END)
        except subprocess.TimeoutExpired:
            process.kill()
