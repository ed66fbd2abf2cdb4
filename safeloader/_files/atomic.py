"""Replaces a file in one step, once the new content is on the disk."""

from __future__ import annotations

import contextlib
import errno
import os
import secrets
import shutil
import sys
import time
from collections.abc import Iterator
from typing import BinaryIO

_PAUSES = (0.01, 0.02, 0.05, 0.1, 0.2, 0.4, 0.4, 0.4, 0.4)  # seconds, two in all


@contextlib.contextmanager
def replacing(path: str) -> Iterator[BinaryIO]:
    """A file that becomes `path` if the block succeeds. A link keeps pointing where it did."""
    if os.path.exists(path) and not os.path.isfile(path):  # a device or a pipe must stay one
        with open(path, "wb") as file:
            yield file
        return
    target = os.path.realpath(path)
    if os.path.exists(target) and not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)
    folder, name = os.path.split(target)
    draft = os.path.join(folder, f".{name[:48]}.{secrets.token_hex(6)}.tmp")
    try:
        with open(draft, "xb") as file:
            with contextlib.suppress(OSError):  # there is no old file, or no modes on this disk
                shutil.copymode(target, draft)
            yield file
            file.flush()
            _sync(file.fileno())
        _replace(draft, target)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(draft)
        raise
    _sync_folder(folder)


def _replace(draft: str, target: str) -> None:
    """Rename, waiting briefly for a reader: Windows and its shares cannot replace an open file."""
    for pause in _PAUSES:
        with contextlib.suppress(PermissionError):
            return os.replace(draft, target)
        time.sleep(pause)
    try:
        os.replace(draft, target)
    except PermissionError as error:
        raise PermissionError(
            errno.EACCES,
            f"The old file is open in some program, or is protected ({error.strerror})\n"
            "Fix: close whatever reads it, such as tensors loaded with mmap=True, "
            "or save under another name",
        ) from error


def _sync(descriptor: int) -> None:
    """Wait until the data is on the disk. On macOS, fsync leaves it in the drive's cache."""
    if sys.platform == "darwin":
        import fcntl

        with contextlib.suppress(OSError):  # not every file system can
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


def _sync_folder(folder: str) -> None:
    """Make the new name last too, where the system has a way to."""
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            descriptor = os.open(folder, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
