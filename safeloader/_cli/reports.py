"""Lets `safeloader run` speak, at exit, for the processes that have printed no summary.

The command replaces itself with the user's program, so no process of ours is left to watch. The
*first* Python process does that job: the script, a launcher, or whatever a shell script starts.

A process below the first that runs a loader leaves a file in a temporary folder. The file holds
what is still to be said about that process, since it may be killed before it can print anything, as
the workers of a `multiprocessing.Pool` are. At exit, the first process prints those files and
removes the folder. If there is no folder, and it has run no loader itself, nothing was switched,
and it says so. A program of one process never makes the folder.

This module imports no torch.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
from pathlib import Path

FIRST_VARIABLE = "SAFELOADER_FIRST_PROCESS"  # its pid, which `boot/sitecustomize.py` sets
OTHER_RANK = "another rank"  # the report of a rank that leaves the summary to rank 0

_has_run_loaders = False  # in the first process


def show(text: str) -> None:
    """Write to standard error, unless the program has closed it."""
    with contextlib.suppress(OSError, ValueError, AttributeError):
        sys.stderr.write(text)
        sys.stderr.flush()


def is_first() -> bool:
    return os.environ.get(FIRST_VARIABLE) == str(os.getpid())


def _folder(prefix: str) -> Path:
    return Path(f"{prefix}{os.environ.get(FIRST_VARIABLE)}")


def begin(prefix: str, text: str) -> None:
    """Note that this process runs loaders. `text` is printed unless `update` replaces it."""
    global _has_run_loaders
    _has_run_loaders = True
    if not is_first():
        with contextlib.suppress(OSError):
            _folder(prefix).mkdir(0o700)
        update(prefix, text)


def update(prefix: str, text: str) -> None:
    """Replace this process's report, unless the first process has already ended."""
    draft = _folder(prefix) / f"{os.getpid()}.draft"  # so that a kill leaves the last report whole
    with contextlib.suppress(OSError):
        draft.write_text(text, encoding="utf-8", errors="replace")
        draft.replace(draft.with_suffix(".txt"))


def finish(prefix: str, command_pid: int) -> None:
    """In the first process, at exit: print the others' reports, or say that no loader has run."""
    texts = []
    with contextlib.suppress(OSError):
        for file in sorted(_folder(prefix).glob("*.txt")):
            texts.append(file.read_text(encoding="utf-8", errors="replace"))
    shutil.rmtree(_folder(prefix), ignore_errors=True)
    show("".join(text for text in texts if text != OTHER_RANK))
    if ranks := texts.count(OTHER_RANK):
        others = "1 rank" if ranks == 1 else f"{ranks} ranks"
        show(f"safeloader run: Loaders ran on safeloader in {others} besides rank 0.\n")
    # A shell script also runs tools such as conda and pip, which are not expected to load data.
    is_script = sys.argv[0].endswith(".py") and not sys.argv[0].endswith("__main__.py")
    is_program = os.getpid() == command_pid or is_script
    has_failed = hasattr(sys, "last_value")
    if is_program and not (texts or _has_run_loaders or has_failed):
        program = os.path.basename(sys.argv[0]) if is_script else "the program"
        show(f"safeloader run: No loader ran on safeloader in {program}. {_likely_reason()}\n")


def _likely_reason() -> str:
    if "ray" in sys.modules:
        return (
            "A Ray cluster that was already up is out of this command's reach. Fix: pass "
            'runtime_env={"worker_process_setup_hook": "safeloader.install"} to ray.init.'
        )
    return (
        "If it iterated a DataLoader, it did so out of this command's reach: on a cluster, or in a "
        "Python that was started with -E, -I or another PYTHONPATH. Fix: in that case, call "
        "safeloader.install() in the process that trains."
    )
