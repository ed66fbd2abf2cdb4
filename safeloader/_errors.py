"""The public exceptions, and the way that a warning finds the user's line."""

from __future__ import annotations

import pickle
import sys
import warnings
from types import FrameType
from typing import TYPE_CHECKING

from safeloader._inspect.places import is_user_file

if TYPE_CHECKING:
    from safeloader._check import Report


class PicklabilityError(pickle.PicklingError):
    """Something cannot travel between processes. `report` lists each offender."""

    __module__ = "safeloader"
    report: Report

    def __init__(self, message: str, report: Report | None = None) -> None:
        super().__init__(message)
        if report is not None:  # when unpickled, it arrives later with the other attributes
            self.report = report


class WorkerCudaError(RuntimeError):
    """Code in a worker tried to use CUDA."""

    __module__ = "safeloader"


class CorruptFileError(OSError):
    """A file is damaged, truncated or empty."""

    __module__ = "safeloader"


class SafeLoaderWarning(UserWarning):
    """The category of every warning that safeloader gives."""

    __module__ = "safeloader"


def warn(message: str) -> None:
    """Warn at the innermost line of the user's own code."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and not is_user_file(frame.f_code.co_filename):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, SafeLoaderWarning, stacklevel=level if frame else 2)
