"""Makes a debugger and coverage.py behave sensibly in a worker.

This module imports neither of them, nor torch.
"""

from __future__ import annotations

import contextlib
import os
import sys
import traceback
from typing import Any

_NO_TERMINAL = (
    "A DataLoader worker has no terminal to read from, so a debugger cannot stop there. "
    "Fix: set num_workers=0, or start the script with `safeloader run --num-workers 0`. "
    "The same line then runs in the main process."
)


def explain_breakpoints() -> None:
    """Make `breakpoint()` raise an error that says what to do, where it would have started pdb.

    A debugger that needs no terminal is left alone. It has either set a hook of its own, or been
    named in PYTHONBREAKPOINT.
    """
    if sys.breakpointhook is sys.__breakpointhook__:
        sys.breakpointhook = _breakpoint


def _breakpoint(*args: Any, **kwargs: Any) -> Any:
    if os.environ.get("PYTHONBREAKPOINT", "") in ("", "pdb.set_trace"):
        raise RuntimeError(f"breakpoint() was called in a worker\n{_NO_TERMINAL}")
    return sys.__breakpointhook__(*args, **kwargs)


def debugger_advice(error: BaseException) -> str:
    """Return advice to append to the error if it is pdb's `BdbQuit`, and otherwise "".

    `pdb.set_trace()` raises that error in a worker, because it has no terminal to read from.
    """
    bdb = sys.modules.get("bdb")
    return f"\n{_NO_TERMINAL}" if isinstance(error, getattr(bdb, "BdbQuit", ())) else ""


def is_from_debugger(error: BaseException) -> bool:
    """Whether the error comes from `breakpoint()` or pdb, and so says nothing about a sample."""
    codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    return _breakpoint.__code__ in codes or bool(debugger_advice(error))


def save_coverage() -> None:
    """If coverage.py is measuring this process, have it write what it has measured so far.

    By itself it writes only as the process ends. That is too late for a warm worker, which is still
    alive when pytest-cov makes its report, and may be killed afterwards.
    """
    with contextlib.suppress(Exception):  # also if the module of that name is the user's own
        if measuring := sys.modules["coverage"].Coverage.current():
            measuring.save()
