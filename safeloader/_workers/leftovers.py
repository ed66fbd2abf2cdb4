"""Tells whether a worker is as clean after an epoch as a new process would be."""

from __future__ import annotations

import contextlib
import os
import threading
import time
import traceback
from types import FrameType

from torch.utils.data import Dataset

from safeloader._inspect.places import is_user_file
from safeloader._torch.processes import running_frames

_THREAD_GRACE = 0.1  # seconds, for a thread that has just been told to end
_MOST_NEW_DESCRIPTORS = 32
_MOST_RISES = 2  # in a row: a library may keep what it opened on first use


class Leftovers:
    """Call `note_loaded` once a dataset is unpickled, and `is_clean` once it is dropped."""

    def __init__(self) -> None:
        self._residents: set[int] = set()  # threads that imports have started
        self._at_first: int | None = None
        self._last = self._rises = 0

    def note_loaded(self) -> None:
        self._residents = set(running_frames())
        if self._at_first is None:
            self._at_first = self._last = _count_descriptors()

    def is_clean(self) -> bool:
        if self._at_first is None:
            return True
        deadline = time.monotonic() + _THREAD_GRACE
        while self._has_stray_thread():
            if time.monotonic() > deadline:
                return False
            time.sleep(0.002)
        count = _count_descriptors()
        self._rises = self._rises + 1 if count > self._last else 0
        self._last = count
        return self._rises <= _MOST_RISES and count <= self._at_first + _MOST_NEW_DESCRIPTORS

    def _has_stray_thread(self) -> bool:
        frames = running_frames()
        del frames[threading.get_ident()]
        return any(
            _works_for_a_dataset(frame)
            or (thread not in self._residents and is_user_file(frame.f_code.co_filename))
            for thread, innermost in frames.items()
            for frame, _ in traceback.walk_stack(innermost)
        )


def _works_for_a_dataset(frame: FrameType) -> bool:
    """Whether this is a method of a dataset, a library's included, or of a timer that is set."""
    return issubclass(type(frame.f_locals.get("self")), (Dataset, threading.Timer))


def _count_descriptors() -> int:
    for folder in ("/proc/self/fd", "/dev/fd"):
        with contextlib.suppress(OSError):
            return len(os.listdir(folder))
    return sum(map(_is_open, range(256)))


def _is_open(descriptor: int) -> bool:
    try:
        os.fstat(descriptor)
    except OSError:
        return False
    return True
