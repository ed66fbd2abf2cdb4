"""Tells an exception from a signal's handler apart from one of the code that it interrupted."""

from __future__ import annotations

import signal
import traceback
from collections.abc import Iterable


def came_from_handler(error: BaseException, signals: Iterable[int]) -> bool:
    """Whether the present handler of one of these signals raised `error`."""
    handlers = [signal.getsignal(number) for number in signals]
    codes = [getattr(getattr(each, "func", each), "__code__", None) for each in handlers]
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_code is code for frame, _ in frames for code in codes)
