"""Tells the user's own files from those of installed libraries."""

from __future__ import annotations

import functools
import os
import sys
from types import FrameType

_LIBRARY_ROOTS = tuple(
    os.path.normcase(os.path.dirname(os.path.realpath(file))) + os.sep
    for file in (os.__file__, __file__)
)


@functools.cache
def is_user_file(filename: str) -> bool:
    """Whether this is a script, a cell or a module that is not part of an installed package."""
    if filename.startswith("<"):
        return not filename.startswith("<frozen")
    path = os.path.normcase(os.path.realpath(filename))
    folders = {*path.split(os.sep), *filename.split(os.sep)}
    return not path.startswith(_LIBRARY_ROOTS) and folders.isdisjoint(
        {"site-packages", "dist-packages"}
    )


def user_frame() -> FrameType | None:
    """The innermost running frame of the user's own code."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and not is_user_file(frame.f_code.co_filename):
        frame = frame.f_back
    return frame
