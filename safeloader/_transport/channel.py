"""The socket between the trainer and a worker: making it, sending messages, and waiting for them.

`socket_pair` makes the two ends, each process wraps its end in a `Channel`, and a `Waiter` waits
for any number of sockets at once. On the socket, a message is its length in 8 bytes and then its
pickle. If it holds shared files, their descriptors go with its first bytes; see `memory.py`.

**Sending never blocks.** If it did, a trainer and a worker that were both sending would wait for
each other for ever. So `send` writes what the socket takes at once, and leaves the rest in a
backlog for a thread to write:

    send --> is the backlog empty? -- yes --> write to the socket --> done, if it all fitted
                     | no                             | what did not fit
                     v                                v
              the backlog: a thread writes it in order, and ends when it is empty

Nearly every message fits, so there is usually no thread. The thread runs exactly while the backlog
is not empty, and during that time nothing else writes to the socket. If anything did, its bytes
would land in the middle of another message.

**Only the reader notices the end.** What is sent to a process that has gone is dropped without an
error. `receive` first returns every message that did arrive, and then raises EOFError. So a
worker's death is noticed in one place, after its last batch.
"""

from __future__ import annotations

import array
import contextlib
import errno
import functools
import os
import pickle
import selectors
import socket
import struct
import sys
import threading
import time
from collections import deque
from multiprocessing import context
from typing import Any

from safeloader._interrupts import new_lock
from safeloader._transport import memory
from safeloader._transport.backends import uses_tcp
from safeloader._transport.memory import SharedFile, collect_files

# ---- Making the connection ----

_BUFFER = 1 << 20  # bytes in each direction. macOS starts with 8 KiB, less than many a message.
_SO_NOSIGPIPE = 0x1022


def socket_pair() -> tuple[socket.socket, socket.socket]:
    """Return two connected sockets: one for this process, and one to give a child as it starts."""
    if sys.platform == "win32":
        ours, theirs = socket.socketpair()
        theirs = _ChildsEnd(fileno=theirs.detach())
    else:
        ours, theirs = _tcp_pair() if uses_tcp() else socket.socketpair()
    options = [(socket.SOL_SOCKET, size, _BUFFER) for size in (socket.SO_SNDBUF, socket.SO_RCVBUF)]
    if uses_tcp():  # TCP would hold a small message back until the last one was acknowledged
        options.append((socket.IPPROTO_TCP, socket.TCP_NODELAY, 1))
    if sys.platform == "darwin":
        options.append((socket.SOL_SOCKET, _SO_NOSIGPIPE, 1))
    for end in (ours, theirs):
        for option in options:
            with contextlib.suppress(OSError):
                end.setsockopt(*option)
    return ours, theirs


def _tcp_pair() -> tuple[socket.socket, socket.socket]:
    """Connect two TCP sockets on this machine, as `socket.socketpair` does on Windows."""
    with socket.create_server(("127.0.0.1", 0)) as server, contextlib.ExitStack() as on_failure:
        theirs = on_failure.enter_context(socket.create_connection(server.getsockname()))
        while True:
            ours, address = server.accept()
            if address == theirs.getsockname():
                on_failure.pop_all()
                return ours, theirs
            ours.close()  # some other program connected to the port first


if sys.platform == "win32":

    class _ChildsEnd(socket.socket):
        """A socket that, when pickled, is duplicated straight into the process that is starting.

        multiprocessing would keep a copy here until the child asked for it. If the child died
        before asking, that copy would keep the connection open and so hide the death.
        """

        def __reduce__(self) -> tuple[Any, ...]:
            context.assert_spawning(self)
            child: Any = context.get_spawning_popen()
            return socket.fromshare, (self.share(child.pid),)


# ---- Sending and receiving ----

_LENGTH = struct.Struct("<Q")
_HEADER = _LENGTH.size
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)
_MOST_FILES = 200  # descriptors in one call. Linux takes at most 253.
_RECHECK = 0.5  # seconds after which a wait looks whether the socket was closed
# These errors pass once the other end reads. They mean that too many descriptors are on their way
# (Linux), or that the buffer has no room for them (macOS).
_CONGESTED = frozenset({errno.ETOOMANYREFS, errno.EMSGSIZE, errno.ENOBUFS, errno.ENOMEM})
_CONGESTION_SECONDS = 60.0  # after this long, a message is sent without its descriptors


class Channel:
    """One end of a connection, over which any picklable object can be sent as a message.

    Any thread may send, but only one at a time may receive.
    """

    def __init__(self, end: socket.socket) -> None:
        end.setblocking(False)
        self.socket = end
        self._carries_files = end.family == getattr(socket, "AF_UNIX", None)
        self._scratch = memoryview(bytearray(1 << 18))  # each read goes here first
        self._partial = bytearray()  # the start of a message whose end has yet to come
        self._arrived: list[SharedFile] = []  # held open until their messages are unpickled
        self._backlog: deque[tuple[memoryview, list[SharedFile]]] = deque()
        self._lock = new_lock()

    def send(self, message: object) -> None:
        """Send a message and the shared files in it, without waiting for the other end."""
        data, files = collect_files(pickle.dumps, message, 5)
        data = _LENGTH.pack(len(data)) + data
        with self._lock:
            if files and self._carries_files:
                self._send_with_files(memoryview(data), files)
            elif (sent := 0 if self._backlog else self._send_now(data)) < len(data):
                self._defer(memoryview(data)[sent:], [])

    def _send_with_files(self, data: memoryview, files: list[SharedFile]) -> None:
        """Send a message with the descriptors of its files.

        One call takes only `_MOST_FILES` descriptors, and must send at least one byte with them.
        So each group of files but the last goes with a single byte of the message.
        """
        while data:
            cut = 1 if len(files) > _MOST_FILES else len(data)
            part, some = data[:cut], files[:_MOST_FILES]
            sent = 0 if self._backlog else self._send_now(part, some)
            if sent < cut:
                self._defer(part[sent:], [] if sent else some)
            data, files = data[cut:], files[_MOST_FILES:]

    def _send_now(self, data: Any, files: list[SharedFile] | None = None) -> int:
        """Write as much as the socket takes at once, and return how many bytes are dealt with.

        If any byte is, then so are all the files. If the other end has gone, every byte counts as
        dealt with.
        """
        try:
            if sys.platform != "win32" and files:
                rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, _descriptors(files)
                return self.socket.sendmsg([data], [rights], _NO_SIGPIPE)
            return self.socket.send(data, _NO_SIGPIPE)
        except BlockingIOError:
            return 0
        except OSError as error:
            return 0 if error.errno in _CONGESTED else len(data)

    def _defer(self, data: memoryview, files: list[SharedFile]) -> None:
        """Add to the backlog, and start its thread if it was empty. The caller holds the lock."""
        self._backlog.append((data, files))
        if len(self._backlog) == 1:
            threading.Thread(target=self._flush, name="safeloader-send", daemon=True).start()

    def _flush(self) -> None:
        """Write the backlog to the socket until the backlog is empty. This runs on the thread."""
        while True:
            # The entry stays in the backlog until it is all written, so that `send` keeps off.
            data, files = self._backlog[0]
            give_up = time.monotonic() + _CONGESTION_SECONDS
            while data:
                has_room = self._wait(selectors.EVENT_WRITE)
                # Windows takes any amount at once if it has room at all, and copies all of it.
                if sent := self._send_now(data[: 1 << 22], files):
                    data, files = data[sent:], []
                elif has_room:
                    # There is room for bytes but not for descriptors, which cannot be waited for.
                    # If they are left out, the receiver opens the files by name or reports them.
                    time.sleep(0.01)
                    files = files if time.monotonic() < give_up else []
            with self._lock:  # so that `send` cannot add to a backlog that this thread is leaving
                self._backlog.popleft()
                if not self._backlog:
                    return

    def _wait(self, event: int) -> bool:
        """Wait up to `_RECHECK` seconds, and return whether the socket is ready or was closed."""
        with contextlib.suppress(OSError, ValueError), Selector() as selector:
            selector.register(self.socket, event)
            return bool(selector.select(_RECHECK))
        return True

    def receive(self) -> list[Any]:
        """Wait for some bytes, and return the messages that they complete, which may be none.

        Raises EOFError once either end has hung up, or the other process has gone.
        """
        while True:
            try:
                count = self._read()
                break
            except BlockingIOError:
                self._wait(selectors.EVENT_READ)
            except ConnectionError:
                raise EOFError from None
        if not count:
            raise EOFError
        scratch, partial = self._scratch, self._partial
        # A read is usually exactly one message, which can be unpickled without a copy.
        if not partial and count >= _HEADER and _LENGTH.unpack_from(scratch)[0] == count - _HEADER:
            messages = [pickle.loads(scratch[_HEADER:count])]
        else:
            partial += scratch[:count]
            messages = []
            while len(partial) >= _HEADER:
                end = _HEADER + _LENGTH.unpack_from(partial)[0]
                if len(partial) < end:
                    break
                messages.append(pickle.loads(partial[_HEADER:end]))
                del partial[:end]
        # While a message is incomplete, some of the files that have arrived may belong to it.
        if self._arrived and not partial:
            self._arrived = []
        return messages

    def _read(self) -> int:
        """Read into `_scratch`, keep any files that came too, and return the number of bytes."""
        if sys.platform != "win32" and self._carries_files:
            try:
                count, control, _, _ = self.socket.recvmsg_into([self._scratch], 8 * _MOST_FILES)
            except OSError as error:
                if error.errno not in (errno.EMFILE, errno.EMSGSIZE):
                    raise
                # macOS has dropped the descriptors but kept the bytes, so read again.
                raise BlockingIOError from None
            for level, kind, data in control:
                if (level, kind) == (socket.SOL_SOCKET, socket.SCM_RIGHTS):
                    self._arrived += map(memory.received, array.array("i", data))
            return count
        return self.socket.recv_into(self._scratch)

    def hang_up(self) -> None:
        """End the connection for both ends.

        Closing the socket would not be enough, because a forked process may hold a copy of it.
        """
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)


def _descriptors(files: list[SharedFile]) -> array.array[int]:
    """Return the files' descriptors, leaving out any file that was closed after it was pickled."""
    descriptors = array.array("i")
    for file in files:
        with contextlib.suppress(OSError):
            descriptors.append(file.handle)
    return descriptors


# ---- Waiting ----

# Unlike epoll and kqueue, poll and select need no descriptor of their own.
Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)

_BRIEF = 0.0003  # seconds for which a `Waiter` polls before it sleeps
# On Windows, a sleep of no time gives the rest of the time slice to any thread that is ready.
_give_way = getattr(os, "sched_yield", functools.partial(time.sleep, 0))


class Waiter:
    """Waits for the sockets that are registered with its `selector`, and wakes quickly.

    Waking a core that has gone to sleep costs as much as making a small batch. So if the last wait
    was brief, the next one polls for a moment before it sleeps. Between polls it gives the core to
    any process that has work. If the last wait was long, the next one sleeps at once.
    """

    def __init__(self) -> None:
        self.selector = Selector()
        self._was_brief = False

    def wait(self, timeout: float | None) -> list[tuple[selectors.SelectorKey, int]]:
        """Return the sockets that are ready, as `select` does, or none after `timeout` seconds."""
        if sys.platform == "win32" and not self.selector.get_map():  # its select needs a socket
            time.sleep(timeout or 0)
            return []
        select, until = self.selector.select, time.perf_counter() + _BRIEF
        while self._was_brief and time.perf_counter() < until:
            if ready := select(0):
                return ready
            _give_way()
        ready = select(timeout)
        self._was_brief = time.perf_counter() < until + _BRIEF
        return ready
