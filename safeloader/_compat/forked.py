"""A child of `multiprocessing` that another process forks on our behalf. It needs Linux.

To the code that started it, such a child is like one from `processes.start`: it is among
`active_children()`, may be given locks and queues, and has an exit code. But its parent is the
process that forked it, here called the server. Three processes share one socket for each child:

    this process                   the server                   the child
    sends the socket's far end --> forks ---------------------> `become_child`
    `_Forked`  <----------------------------------------------- its pid
               ------------------------------------------------> descriptors, and what to run
               <------------------ its exit code, at its end

The child runs nothing until it has been answered. So if the server dies half-way, and the request
is made again, there cannot be two children that do one job.

Everything that a spawned child would inherit as it starts comes from this process, as it is at that
moment, and not from the server: the environment, the standard streams, the CPUs, the limits.

This module imports no torch.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import pickle
import signal
import socket
import struct
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from multiprocessing import spawn, util
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

from safeloader._compat import processes
from safeloader._machine.resources import birth_of

NUMBER = struct.Struct("<q")  # a pid or a count, as it travels on the socket
# An exit code differs in size from a pid, so that if a child dies before it has sent its pid, its
# exit code cannot be taken for one.
EXIT_CODE = struct.Struct("<h")
LOST_EXIT_CODE = 256  # given to a child that outlived its server. No real exit code is so high.
_REPORT_SECONDS = 0.5  # how long to wait for the server to report an ended child's exit code

# A function that asks the server to fork. It returns the child's socket and pid, or else None.
Fork = Callable[[], tuple[socket.socket, int] | None]

_received: list[int] = []  # in a child: the descriptors that it was given as it started


def set_environment(environment: Mapping[str, str]) -> None:
    """Make this process's environment equal to the given one."""
    for name in os.environ.keys() - environment.keys():
        del os.environ[name]
    # `os.environ.update` would check its argument against an abstract class. That walks through
    # many classes, and a forked worker copies every page that it touches.
    for name, value in environment.items() - os.environ.items():
        os.environ[name] = value


if sys.platform == "linux":
    from multiprocessing import connection, popen_fork, resource_tracker

    class _Received(NamedTuple):
        """Stands in a pickle for a descriptor, by its position among those sent to the child."""

        position: int

        def detach(self) -> int:
            return _received[self.position]

    class _Forked(popen_fork.Popen):
        """A running child, which has sent its pid on `link` and waits to be told what to run."""

        DupFd = _Received

        def __init__(self, link: socket.socket, pid: int) -> None:
            self.pid, self.returncode, self.sentinel = pid, None, link.fileno()
            self._link, self._born = link, birth_of(pid)
            self._gone_since: float | None = None
            self._descriptors: list[int] = []
            self._ours: list[int] = []
            self.finalizer = util.Finalize(self, _close, (link, self._ours))

        def duplicate_for_child(self, fd: int) -> int:
            """Add a descriptor to those that `instruct` sends, and return its position."""
            self._descriptors.append(fd)
            return len(self._descriptors) - 1

        def instruct(self, process: BaseProcess, environment: Mapping[str, str]) -> None:
            """Send the child its descriptors, its environment and the process to run.

            The child reads them in `become_child`.
            """
            message = processes.as_if_starting(self, processes.first_message, process)
            streams = {n: self.duplicate_for_child(n) for n in range(3) if _is_inherited(n)}
            self.duplicate_for_child(resource_tracker.getfd() or 0)
            inheritance = pickle.dumps((dict(environment), streams))
            # The child reads from this pipe, and later learns from its closing that we have gone.
            reader, writer = os.pipe()
            self._ours.append(writer)
            descriptors = [*self._descriptors, reader]
            # A child that has died already is noticed like any other death.
            with contextlib.suppress(ConnectionError):
                try:
                    for sent, each in enumerate(descriptors, 1):  # each with how many are to come
                        socket.send_fds(self._link, [NUMBER.pack(len(descriptors) - sent)], [each])
                finally:
                    os.close(reader)
                with open(writer, "wb", closefd=False) as pipe:
                    pipe.write(NUMBER.pack(len(inheritance)) + inheritance + message)

        def _is_running(self) -> bool:
            try:
                return self._born is not None and birth_of(self.pid) == self._born
            except OSError:  # no descriptor is free, so only the server's report can tell
                return not connection.wait([self._link], 0)

        def poll(self, flag: int = os.WNOHANG) -> int | None:
            """Return the child's exit code, or None while it runs or the code has yet to come.

            Only the server can reap the child, so the code is read from the socket. If the server
            does not report it within `_REPORT_SECONDS`, the result is `LOST_EXIT_CODE`.
            """
            if self.returncode is None and not self._is_running():
                self._gone_since = self._gone_since or time.monotonic()
                try:
                    report = self._link.recv(EXIT_CODE.size, socket.MSG_DONTWAIT | socket.MSG_PEEK)
                except BlockingIOError:
                    if time.monotonic() - self._gone_since < _REPORT_SECONDS:
                        return None
                    report = b""
                except OSError:
                    report = b""
                self.returncode = EXIT_CODE.unpack(report)[0] if report else LOST_EXIT_CODE
            return self.returncode

        def wait(self, timeout: float | None = None) -> int | None:
            began = time.monotonic()
            while self.poll() is None and (timeout is None or time.monotonic() - began < timeout):
                time.sleep(0.001)
            return self.returncode

        def kill(self) -> None:
            if self._is_running():  # or the pid may be another process's by now
                with contextlib.suppress(ProcessLookupError):
                    os.kill(self.pid, signal.SIGKILL)

        terminate = kill

    def start(process: Any, environment: Mapping[str, str], fork: Fork) -> bool:
        """Start `process` as `process.start()` would, but in a child that the server forks.

        Returns False, and leaves the process unstarted, if `fork` could not make a child.
        """
        if (forked := fork()) is None:
            return False
        child = _Forked(*forked)
        try:
            child.instruct(process, environment)
        except BaseException:
            child.kill()
            child.close()
            raise
        processes.register(process, child)
        return True

    def become_child(link: socket.socket) -> int:
        """Run the process object that the requester sends on `link`, and return its exit code.

        Call this in the child, just after the server has forked it.
        """
        # The server's exit handlers stay its own: one may remove a folder that other children use.
        atexit._clear()
        to_come = 1
        with contextlib.suppress(ConnectionError):
            link.send(NUMBER.pack(os.getpid()))
            while to_come:
                count, descriptors, flags, _ = socket.recv_fds(link, NUMBER.size, 1)
                if not count or flags & socket.MSG_CTRUNC:
                    break
                _received.extend(descriptors)
                (to_come,) = NUMBER.unpack(count)
        if to_come:  # the request was given up
            os._exit(1)
        link.close()
        *_, tracker, reader = _received
        (size,) = NUMBER.unpack(_read(reader, NUMBER.size))
        environment, streams = pickle.loads(_read(reader, size))
        set_environment(environment)
        tempfile.tempdir = None  # it was worked out from the server's environment
        for number, position in streams.items():
            os.dup2(_received[position], number)
            os.close(_received[position])
        private: Any = resource_tracker, spawn
        private[0]._resource_tracker._fd, private[0]._resource_tracker._pid = tracker, None
        return int(private[1]._main(reader, os.dup(reader)))


def _read(descriptor: int, size: int) -> bytes:
    """Read exactly this much from a pipe, or end the process if the writer has gone."""
    data = b""
    while len(data) < size:
        data += os.read(descriptor, size - len(data)) or os._exit(1)
    return data


def _close(link: socket.socket, descriptors: list[int]) -> None:
    link.close()
    for descriptor in descriptors:
        os.close(descriptor)


def _is_inherited(descriptor: int) -> bool:
    """Whether the descriptor is open, and a spawned child would inherit it."""
    try:
        return os.get_inheritable(descriptor)
    except OSError:
        return False
