"""Says what to do when memory, disk space or descriptors run out."""

from __future__ import annotations

import contextlib
import errno
import os
import sys
import tempfile
from collections.abc import Iterator

from safeloader._transport.backends import uses_memfd

EXHAUSTED = frozenset({errno.ENOMEM, errno.ENOSPC, errno.EFBIG, errno.EDQUOT})
# NOT_ENOUGH_MEMORY, OUTOFMEMORY, NO_SYSTEM_RESOURCES and COMMITMENT_LIMIT
_EXHAUSTED_ON_WINDOWS = frozenset({8, 14, 1450, 1455})
_USE_LESS = "keep fewer batches, or lower batch_size, prefetch_factor or num_workers"
_PAGING_ADVICE = (
    "Windows charges each worker in full for torch and for the dataset's arrays, even for memory "
    "that workers share. Fix: enlarge the paging file, close other programs, keep large arrays in "
    f'files opened with numpy.load(mmap_mode="r"), {_USE_LESS}'
)


def format_bytes(size: float) -> str:
    for unit in ("bytes", "KiB", "MiB"):
        if size < 1024:
            return f"{size:.0f} {unit}"
        size /= 1024
    return f"{size:.1f} GiB"


@contextlib.contextmanager
def explaining_shortage(size: int = 0, descriptors: int = 1) -> Iterator[None]:
    """Turn running out of memory or descriptors into an error that gives the amount needed."""
    try:
        yield
    except OSError as error:
        if "Fix: " in str(error.strerror) and error.errno not in (errno.EMFILE, errno.ENFILE):
            raise
        cause = str(error.strerror).rstrip(".")
        if size:
            amount = f"{format_bytes(size)} ({size} bytes)"
            cause = f"safeloader needs {amount} more of shared memory and cannot get it: {cause}"
        if (code := getattr(error, "winerror", None)) in _EXHAUSTED_ON_WINDOWS:
            explained = OSError(errno.ENOMEM, f"{cause} (WinError {code}). {_PAGING_ADVICE}")
            raise explained from None
        if error.errno in EXHAUSTED and size:
            raise OSError(error.errno, f"{cause}. {_memory_advice()}") from None
        if error.errno in (errno.EMFILE, errno.ENFILE):
            raise OSError(error.errno, _descriptor_advice(descriptors)) from None
        raise


def _memory_advice() -> str:
    where = "memory" if uses_memfd() else f"space in {tempfile.gettempdir()}"
    return (
        f"Fix: free some {where} or raise its limit, {_USE_LESS}. The dataset's arrays are held "
        'twice, unless they are in files opened with numpy.load(mmap_mode="r")'
    )


def _descriptor_advice(needed: int) -> str:
    limit = ""
    if sys.platform != "win32":
        limit = f", and all {os.sysconf('SC_OPEN_MAX')} that it may have are in use"
    return (
        f"Too many open files: safeloader needs {needed} more file descriptors in this "
        f"process{limit}. Fix: raise the limit with `ulimit -n`, or lower num_workers"
    )
