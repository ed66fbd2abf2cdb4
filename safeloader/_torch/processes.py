"""The private parts of multiprocessing that starting a worker relies on. It imports no torch."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import sys
import threading
from collections.abc import Iterator
from multiprocessing import spawn
from multiprocessing.process import BaseProcess
from typing import Any


@contextlib.contextmanager
def plain_preparation() -> Iterator[None]:
    """Make the processes that this thread spawns depend on nothing but `sys.path` and `sys.argv`.

    multiprocessing would have them import the main script, adopt a start method that only this
    process may know, and enter a working directory that may be gone.
    """
    original, starter = spawn.get_preparation_data, threading.get_ident()

    def preparation_data(name: str) -> dict[str, Any]:
        if threading.get_ident() != starter:
            return original(name)
        try:
            directory = os.getcwd()
        except OSError:
            directory = os.path.abspath(os.sep)
        first = getattr(multiprocessing.process, "ORIGINAL_DIR", None) or directory
        return {
            "name": name,
            "authkey": multiprocessing.current_process().authkey,
            "sys_path": [entry or first for entry in sys.path],
            "sys_argv": sys.argv,
            "orig_dir": first,
            "dir": directory,
            "start_method": "spawn",
        }

    spawn.get_preparation_data = preparation_data
    try:
        yield
    finally:
        spawn.get_preparation_data = original


@contextlib.contextmanager
def children_allowed() -> Iterator[None]:
    """Let a daemon process start children. Ours end with their parent, so none is orphaned."""
    config = multiprocessing.current_process()._config  # type: ignore[attr-defined]
    daemon = config.pop("daemon", False)
    try:
        yield
    finally:
        config["daemon"] = daemon


def disown(process: BaseProcess) -> None:
    """Keep multiprocessing from ending this process at exit: a forked child does not own it."""
    multiprocessing.process._children.discard(process)  # type: ignore[attr-defined]


def is_importing_main() -> bool:
    """Whether this is a spawned process that is still importing its parent's main script."""
    return bool(getattr(multiprocessing.current_process(), "_inheriting", False))


def running_frames() -> dict[int, Any]:
    """The innermost frame of each thread, by the thread's identifier."""
    return sys._current_frames()
