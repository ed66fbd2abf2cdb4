"""A file to which a child appends, and which its parent can read after the child has crashed."""

from __future__ import annotations

import os
import sys
import weakref
from multiprocessing import context, reduction
from typing import Any

from safeloader._transport.memory import system
from safeloader._transport.shortage import explaining_shortage

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl


class SharedLog:
    """Pass it to a process as that starts. It arrives as a descriptor to write to."""

    def __init__(self) -> None:
        with explaining_shortage():
            self._descriptor = system.new_file()
        self.close = weakref.finalize(self, os.close, self._descriptor)
        self.close.atexit = False
        self._read = 0
        if sys.platform != "win32":
            fcntl.fcntl(self._descriptor, fcntl.F_SETFL, os.O_APPEND)

    def read_new(self) -> bytes:
        """What has been written since the last call."""
        if not self.close.alive:
            return b""
        count = os.fstat(self._descriptor).st_size - self._read
        if sys.platform == "win32":
            os.lseek(self._descriptor, self._read, os.SEEK_SET)
            data = os.read(self._descriptor, count)
        else:
            data = os.pread(self._descriptor, count, self._read)
        self._read += len(data)
        return data

    def __reduce__(self) -> tuple[Any, ...]:
        context.assert_spawning(self)
        if sys.platform == "win32":
            child: Any = context.get_spawning_popen()
            return _arrive, (child.duplicate_for_child(msvcrt.get_osfhandle(self._descriptor)),)
        return _arrive, (reduction.DupFd(self._descriptor),)


def _arrive(duplicate: Any) -> int:
    if sys.platform == "win32":
        descriptor = msvcrt.open_osfhandle(duplicate, os.O_APPEND)
    else:
        descriptor: int = duplicate.detach()
        os.set_inheritable(descriptor, False)
    return descriptor
