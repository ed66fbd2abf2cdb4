"""Starts a user's script so that it, and each Python process that it starts, uses safeloader.

The script runs in an ordinary interpreter, exactly as it would by itself. Only its environment
differs, and any process that it starts inherits that, such as the ranks under `torchrun`:

- PYTHONPATH starts with `boot/`, so Python runs `boot/sitecustomize.py` before the script.
- SAFELOADER_RUN holds JSON that tells `in_script.start` what to do at the first loader.
- PYTHONHASHSEED is set, unless the user has set it, so that `hash("word")` is the same in workers.

That is all that `safeloader run` needs. `check --` and `bench --` also need an answer, from
whichever process first iterates a loader. It comes through a temporary folder:

    options    the parsed command line, pickled
    running    every process of the script ends itself when this file is removed
    iterated   the command's exit status and output, as JSON. The file is empty while the command
               runs, in the process that has created it.
    unused     the same, from a process that built loaders and exited without iterating any
    refused    in place of `unused`, if a `PicklabilityError` ended that process

The script's own exit status cannot carry the answer, since a launcher in between may change it.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from safeloader._cli.reports import FIRST_VARIABLE
from safeloader._cli.target import BadCall, print_result
from safeloader._process.startup import hash_seed

# `boot/sitecustomize.py` repeats these three, because it may not import safeloader.
SETTINGS_VARIABLE = "SAFELOADER_RUN"
FOLDER_VARIABLE = "SAFELOADER_CAPTURE"
RUNNING = "running"

_BOOT = Path(__file__).parent / "boot"
_PACKAGE = Path(__file__).parent.parent
_PYTHON_SUFFIXES = (".py", ".pyw", ".pyc", ".pyz", ".zip")
_SECONDS_TO_END = 5  # after RUNNING is removed, before the script is killed


def command_for(words: Sequence[str]) -> list[str]:
    """Return the command line that runs the program that the user named.

    `words` starts with a script, with -m and a module, or with a program such as `torchrun`.
    """
    if not words or [*words] == ["-m"]:
        raise BadCall("name a script, or -m and a module")
    name = words[0]
    if name.startswith("-m") or _is_python(Path(name)):
        return [sys.executable, *_interpreter_flags(), *words]
    folders = [os.environ.get("PATH", os.defpath), os.path.dirname(sys.executable)]
    here = shutil.which(os.path.join(os.curdir, name))
    program = here or shutil.which(name, path=os.pathsep.join(folders))
    if program and _is_executable(Path(program)):
        return [program, *words[1:]]
    if os.path.isfile(name):
        raise not_a_program(name)
    if os.path.isdir(name):
        raise BadCall(f"{name} is a folder without __main__.py. Fix: name the script to run")
    raise BadCall(f"there is no file {name}")


def not_a_program(name: str) -> BadCall:
    """The error for a file that neither Python nor the system can run, such as a data file."""
    return BadCall(
        f"{name} is not a Python script. Fix: name the script, or put python before it. A shell "
        "script needs chmod +x and a #! line"
    )


def _is_python(path: Path) -> bool:
    """Whether Python is to run this file or folder, which is judged without reading it."""
    if os.path.isdir(path):
        return any(os.path.exists(path / name) for name in ("__main__.py", "__main__.pyc"))
    is_bare = not path.suffix and not _is_executable(path)
    return os.path.exists(path) and (is_bare or path.suffix.lower() in _PYTHON_SUFFIXES)


def _is_executable(path: Path) -> bool:
    """Whether the operating system can start this file by itself, without Python.

    Windows has no executable bit, and starts only files with these suffixes. Before Python 3.12,
    `shutil.which` accepts any existing file there if the name includes a folder.
    """
    if sys.platform == "win32":
        return path.suffix.lower() in (".exe", ".com", ".bat", ".cmd")
    return os.access(path, os.X_OK)


def _interpreter_flags() -> list[str]:
    """Return the flags for Python itself, such as the -u in `python -u -m safeloader run ...`.

    No flag is passed on under -E, -I or -S, with which Python would skip `boot/sitecustomize.py`.
    """
    is_ours = getattr(sys.modules["__main__"], "__package__", None) == "safeloader"
    if not is_ours or sys.flags.ignore_environment or sys.flags.no_site:
        return []
    flags = sys.orig_argv[1 : -len(sys.argv)]
    if flags and flags[-1].startswith("-") and flags[-1].endswith("m"):  # -m, or as in -um
        last = flags.pop()[:-1]
        flags += [last] if last != "-" else []
    return flags


def environment_for(settings: dict[str, Any]) -> dict[str, str]:
    """Return the environment in which each process passes `settings` to `in_script.start`."""
    path = [str(_BOOT), os.environ.get("PYTHONPATH", "")]
    if _PACKAGE.parent not in map(Path, sys.path[1:]):
        # safeloader was found only through the working directory, which the script may not search.
        path.append(str(_PACKAGE.parent))
    search_path = os.pathsep.join(filter(None, path))
    return {
        **os.environ,
        "PYTHONPATH": search_path,
        "PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED") or hash_seed(),
        SETTINGS_VARIABLE: json.dumps(settings),
    }


def environment_to_run(options: dict[str, Any], quiet: bool) -> dict[str, str]:
    """Return the environment for `safeloader run`. `reports.py` explains its settings."""
    settings: dict[str, Any] = {"options": options}
    if not quiet:
        with contextlib.suppress(OSError):  # no folder is writable
            tempfile.gettempdir()
        prefix = os.path.join(tempfile.tempdir or "", f"safeloader-run-{os.urandom(8).hex()}-")
        settings |= {"reports": prefix, "pid": os.getpid()}
    environment = environment_for(settings)
    environment.pop(FIRST_VARIABLE, None)  # that of an outer `safeloader run`
    return environment


def run_in_script(options: argparse.Namespace, words: Sequence[str]) -> int:
    """Run `check` or `bench` inside a script, print its output, and return its exit status."""
    command = command_for(words)
    name = " ".join(words[: 1 + (words[0] == "-m")])
    with tempfile.TemporaryDirectory(prefix="safeloader-capture-") as temporary:
        folder = Path(temporary)
        (folder / "options").write_bytes(pickle.dumps(options))
        code = _run_script(command, folder)
        # In order of preference. If the script failed for its own reasons, that is the news, and a
        # report on its unused loaders would hide it.
        for report in ["iterated", "refused", *(["unused"] if code == 0 else [])]:
            with contextlib.suppress(FileNotFoundError, json.JSONDecodeError):  # absent, or cut off
                status, text = json.loads((folder / report).read_bytes())
                if text:
                    print_result(text.removesuffix("\n"))
                return int(status)
    number = getattr(options, "loader", None)
    wanted = f"loader number {number}" if number else "a DataLoader"
    if code:
        raise BadCall(f"{name} ended with exit status {code} before it iterated {wanted}")
    raise BadCall(f"{name} built no DataLoader. Fix: give it the arguments with which it trains")


def _run_script(command: list[str], folder: Path) -> int:
    """Run the script to its end, and return its exit status.

    Its standard output goes to our standard error, so that our standard output holds only the
    result.
    """
    (folder / RUNNING).touch()
    environment = {**environment_for({"folder": str(folder)}), FOLDER_VARIABLE: str(folder)}
    try:
        process = subprocess.Popen(command, env=environment, stdout=2)
    except OSError as error:
        raise not_a_program(command[0]) from error
    try:
        return process.wait()
    finally:
        # Also after Ctrl-C. This reaches processes that the script has left behind.
        (folder / RUNNING).unlink(missing_ok=True)
        try:
            process.wait(_SECONDS_TO_END)
        except subprocess.TimeoutExpired:
            process.kill()
