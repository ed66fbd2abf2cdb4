"""Makes a worker survive exactly the signals that its trainer survives.

A scheduler such as Slurm warns a job by sending a signal to all its processes. If the trainer
handles that signal, say to save a checkpoint, its workers must live on. If the trainer dies of it,
they should die too. This module calls such signals notices.

A worker imports this module before torch.
"""

from __future__ import annotations

import functools
import multiprocessing
import re
import signal
import sys
from collections.abc import Callable, Iterable
from typing import TypeVar

from safeloader._interrupts import came_from_handler, with_setting

# The signals that end a process by default, and that a scheduler or a user sends from outside.
_NAMES = "SIGHUP SIGQUIT SIGUSR1 SIGUSR2 SIGALRM SIGTERM SIGXCPU SIGPWR SIGBREAK"
NOTICES = frozenset(int(getattr(signal, name)) for name in _NAMES.split() if hasattr(signal, name))
if sys.platform == "linux":
    NOTICES |= frozenset(range(signal.SIGRTMIN, signal.SIGRTMAX + 1))

_T = TypeVar("_T")
_last_told: set[int] = set()


def survived() -> frozenset[int]:
    """The notices that this process handles or ignores."""
    return frozenset(n for n in NOTICES if signal.getsignal(n) != signal.SIG_DFL)


def note_survived(by_trainer: Iterable[int]) -> None:
    """Record which notices the trainer survives, for systems where a worker cannot look that up."""
    _last_told.clear()
    _last_told.update(by_trainer)


def follow_trainer(survived_now: Iterable[int]) -> None:
    """Make each notice end this worker only if it would end the trainer."""
    note_survived(survived_now)
    for number in NOTICES:
        signal.signal(number, _on_notice)
    unblock(NOTICES)


def _on_notice(number: int, _frame: object) -> None:
    if not _trainer_survives(number):
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)


def _trainer_survives(number: int) -> bool:
    """Whether the trainer handles or ignores this signal now.

    On Linux this is read from /proc. Elsewhere the answer is what `note_survived` last recorded.
    """
    trainer = multiprocessing.parent_process()  # the system's parent may be the importer
    try:
        with open(f"/proc/{trainer and trainer.pid}/status", "rb") as file:
            masks = re.findall(rb"^Sig(?:Ign|Cgt):\s*(\w+)", file.read(), re.MULTILINE)
    except OSError:
        masks = []
    if not masks:
        return number in _last_told
    return any(int(mask, 16) >> (number - 1) & 1 for mask in masks)


def cancel_alarm() -> None:
    """Cancel an alarm that a dataset has left set, which would end with a forked worker."""
    if sys.platform != "win32":
        signal.alarm(0)


def with_blocked(numbers: Iterable[int], start_child: Callable[[], _T]) -> _T:
    """Call `start_child` with these signals blocked.

    The child inherits the mask, and so is safe from them until it has set up its handlers.
    """
    if sys.platform == "win32":
        return start_child()
    else:
        from multiprocessing import resource_tracker

        set_mask = functools.partial(signal.pthread_sigmask, signal.SIG_SETMASK)
        before = signal.pthread_sigmask(signal.SIG_BLOCK, ())
        resource_tracker.ensure_running()  # first, because starting it lifts part of the mask
        return with_setting(set_mask, before, {*before, *numbers}, start_child)


def unblock(numbers: Iterable[int]) -> None:
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)


def raised_by_handler(error: BaseException) -> bool:
    """Whether a signal handler raised this error, as opposed to the code that it interrupted.

    Such an error is not the fault of a sample, so it must not be skipped or reported as a failed
    batch. An alarm does not count, because that is how a dataset limits the time of one sample.
    """
    numbers = {*NOTICES, signal.SIGINT} - {getattr(signal, "SIGALRM", None)}
    return came_from_handler(error, numbers)
