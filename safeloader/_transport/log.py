"""A log that outlives its writer, from which the trainer learns why a worker has crashed."""

from __future__ import annotations

import os
import sys
import weakref
from multiprocessing import reduction
from multiprocessing.context import assert_spawning, get_spawning_popen
from typing import Any

from safeloader._transport.backends import new_file
from safeloader._transport.memory import explaining_shortage

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl


class SharedLog:
    """A file to which a child appends, and which its parent can read even after the child crashes.

    Pass it among the arguments of a process as that starts. The child gets a plain descriptor in
    its place, which is what `faulthandler` needs. The parent calls `close()` when it has finished.
    """

    def __init__(self) -> None:
        with explaining_shortage():
            self._descriptor = new_file()
        self.close = weakref.finalize(self, os.close, self._descriptor)
        self.close.atexit = False
        self._read = 0
        if sys.platform != "win32":
            fcntl.fcntl(self._descriptor, fcntl.F_SETFL, os.O_APPEND)

    def read_new(self) -> bytes:
        """Return what the child has written since the last call, or nothing once this is closed."""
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
        assert_spawning(self)
        if sys.platform == "win32":
            child: Any = get_spawning_popen()
            return _open_log, (child.duplicate_for_child(msvcrt.get_osfhandle(self._descriptor)),)
        return _open_log, (reduction.DupFd(self._descriptor),)


def _open_log(duplicate: Any) -> int:
    """Unpickle a `SharedLog` in the child, as a descriptor that appends."""
    if sys.platform == "win32":
        descriptor = msvcrt.open_osfhandle(duplicate, os.O_APPEND)
    else:
        descriptor: int = duplicate.detach()
        os.set_inheritable(descriptor, False)
    return descriptor
