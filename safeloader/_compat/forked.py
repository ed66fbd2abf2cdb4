"""A child of `multiprocessing` that another process forks on our behalf. It needs Linux.

To the code that started it, such a child is like one from `processes.start`: it is among
`active_children()`, may be given locks and queues, and has an exit code. But its parent is the
process that forked it, here called the server. Three processes share one socket for each child,
called its link:

    this process                   the server                   the child
    sends the link's far end ----> forks ---------------------> `become_child`
    `read_pid` <----------------------------------------------- its pid
    `start`    ------------------------------------------------> descriptors, and what to run
               <------------------ `report_exit`, at its end

The child runs nothing until it has been answered. So if the server dies half-way, and the request
is made again, there cannot be two children that do one job.

Both the server and the child hold the far end. So the link becomes readable just when the child has
ended: it then has the exit code, or if the server has died too, it is closed. A server that is
stuck in an import reports nothing, so this process also looks whether the child has ended.

The child's environment and standard streams come from this process, as a spawned child's would.

This module imports no torch.
"""

from __future__ import annotations

import atexit
import contextlib
import math
import os
import socket
import struct
import sys
import tempfile
import time
from collections.abc import Mapping
from multiprocessing import connection, spawn, util
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

from safeloader._compat import processes
from safeloader._machine.resources import birth_of

LOST_EXIT_CODE = 256  # given to a child that outlived its server. No real exit code is so high.
_REPORT_SECONDS = 0.5  # how long the server may take to report a child that has ended
# These differ in size, so that if a child dies before it has sent its pid, its exit code cannot be
# taken for one.
_PID, _EXIT_CODE = struct.Struct("<q"), struct.Struct("<h")
_DESCRIPTOR, _END = b"+", b"."  # the packets that the child receives


class Child(NamedTuple):
    """A process that the server has forked, and that waits to be told what to run."""

    link: socket.socket
    pid: int


def read_pid(link: socket.socket) -> int | None:
    """Read a new child's pid from its link. None if the child or the server has died first."""
    with contextlib.suppress(ConnectionError, struct.error):
        return int(_PID.unpack(link.recv(_PID.size))[0])
    return None


if sys.platform == "linux":
    from multiprocessing import forkserver, popen_forkserver, resource_tracker

    class _Forked(popen_forkserver.Popen):
        """A running child. It gets its descriptors as a child of the standard fork server does."""

        _fds: list[int]

        def __init__(self, process: BaseProcess, environment: Mapping[str, str], child: Child):
            self._link, self.pid = child
            self._born = birth_of(child.pid)
            self._environment, self.sentinel = dict(environment), child.link.fileno()
            super().__init__(process)

        def _launch(self, process: BaseProcess) -> None:
            message = processes.as_if_starting(self, processes.first_message, process)
            streams = {n: self.duplicate_for_child(n) for n in range(3) if _is_inherited(n)}
            # The child reads from this pipe, and later learns from its closing that we have gone.
            reader, writer = connection.Pipe(duplex=False)
            self.finalizer = util.Finalize(self, _close, (self._link, writer))
            # A child that has died already is noticed like any other death.
            with contextlib.suppress(ConnectionError):
                with reader:
                    for each in (*self._fds, resource_tracker.getfd() or 0, reader.fileno()):
                        socket.send_fds(self._link, [_DESCRIPTOR], [each])
                self._link.send(_END)
                writer.send((self._environment, streams))
                with open(writer.fileno(), "wb", closefd=False) as pipe:
                    pipe.write(message)

        def poll(self, flag: int = os.WNOHANG) -> int | None:
            """Return the child's exit code, or None while it runs."""
            while self.returncode is None and (self._has_ended() or self._is_readable(0)):
                report = b""
                with contextlib.suppress(ConnectionError):  # this comes once, ahead of the report
                    if self._is_readable(_REPORT_SECONDS):
                        report = self._link.recv(_EXIT_CODE.size, socket.MSG_PEEK)
                    self.returncode = _EXIT_CODE.unpack(report)[0] if report else LOST_EXIT_CODE
            return self.returncode

        def wait(self, timeout: float | None = None) -> int | None:
            until = time.monotonic() + (math.inf if timeout is None else timeout)
            while self.poll() is None and time.monotonic() < until:
                self._is_readable(0.01)
            return self.returncode

        def _is_readable(self, seconds: float) -> bool:
            return bool(connection.wait([self._link], seconds))

        def _has_ended(self) -> bool:
            with contextlib.suppress(OSError):  # no descriptor is free, so only the link can tell
                return self._born is None or birth_of(self.pid) != self._born
            return False

        def kill(self) -> None:
            if self.poll() is None:  # or the pid may be another process's by now
                super().kill()

    def start(process: BaseProcess, environment: Mapping[str, str], child: Child) -> None:
        """Start `process` as `process.start()` would, but in a child that the server has forked.

        If this raises, close the child's link, at which the child ends.
        """
        processes.register(process, _Forked(process, environment, child))

    def report_exit(link: socket.socket, status: int) -> None:
        """In the server: pass on a child's status from `os.waitpid`, and close its link."""
        with link:
            link.send(_EXIT_CODE.pack(os.waitstatus_to_exitcode(status)), socket.MSG_NOSIGNAL)

    def become_child(link: socket.socket) -> int:
        """Run the process object that the requester sends, and return its exit code.

        Call this in the child, just after the server has forked it.
        """
        # The server's exit handlers stay its own: one may remove a folder that other children use.
        atexit._clear()
        os.register_at_fork(after_in_child=link.close)  # or a fork of ours would hide our end
        try:
            link.send(_PID.pack(os.getpid()))
            *inherited, tracker, reader = _receive_descriptors(link)
            with connection.Connection(os.dup(reader)) as pipe:
                environment, streams = pipe.recv()
        except (OSError, EOFError):  # the request was given up
            os._exit(1)
        processes.set_environment(environment)
        tempfile.tempdir = None  # it was worked out from the server's environment
        for number, position in streams.items():
            os.dup2(inherited[position], number)
            os.close(inherited[position])
        vars(forkserver)["_forkserver"]._inherited_fds = inherited
        vars(vars(resource_tracker)["_resource_tracker"]).update(_fd=tracker, _pid=None)
        return int(vars(spawn)["_main"](reader, os.dup(reader)))

    def _receive_descriptors(link: socket.socket) -> list[int]:
        received: list[int] = []
        while True:
            packet, descriptors, _, _ = socket.recv_fds(link, 1, 1)
            if packet == _END:
                return received
            if not descriptors:
                raise EOFError
            received += descriptors


def _close(*ends: Any) -> None:
    for end in ends:
        end.close()


def _is_inherited(descriptor: int) -> bool:
    """Whether the descriptor is open, and a spawned child would inherit it."""
    try:
        return os.get_inheritable(descriptor)
    except OSError:
        return False
