"""The private parts of torch's launcher and of a process's exit. It imports no torch."""

from __future__ import annotations

import sys
import traceback
import weakref
from collections.abc import Callable
from multiprocessing import util


def spawn_index() -> int | None:
    """This process's number, if `torch.multiprocessing.spawn` is running the current code."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        name = frame.f_globals.get("__name__"), frame.f_code.co_name
        if name == ("torch.multiprocessing.spawn", "_wrap"):
            return int(frame.f_locals["i"])
    return None


def at_exit(function: Callable[[], None]) -> None:
    """Call it as this process ends. Unlike `atexit`, that holds in a forked child too."""
    util.Finalize(None, function, exitpriority=100)


def run_finalizers() -> None:
    """Remove temporary folders, semaphores and the like, ahead of `os._exit`."""
    util._run_finalizers(0)  # type: ignore[attr-defined]
    weakref.finalize._exitfunc()  # type: ignore[attr-defined]
