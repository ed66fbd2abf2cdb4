"""Messages over a socket. Sending never blocks, so two busy ends cannot deadlock."""

from __future__ import annotations

import contextlib
import pickle
import socket
import sys
import threading
from collections import deque
from typing import Any

_HEADER = 8
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)


class Channel:
    """One end. What is sent to an end that has gone is dropped: the reader reports the end."""

    def __init__(self, end: socket.socket) -> None:
        end.setblocking(True)
        self.socket = end
        self._scratch = memoryview(bytearray(1 << 18))
        self._received = bytearray()
        self._backlog: deque[memoryview] = deque()
        self._lock = threading.RLock()

    def send(self, message: object) -> None:
        data = pickle.dumps(message, 5)
        data = len(data).to_bytes(_HEADER, "little") + data
        with self._lock:
            sent = 0 if self._backlog else self._send_now(data)
            if sent < len(data):
                self._backlog.append(memoryview(data)[sent:])
                if len(self._backlog) == 1:
                    threading.Thread(
                        target=self._flush, name="safeloader-send", daemon=True
                    ).start()

    def _send_now(self, data: bytes) -> int:
        if sys.platform == "linux":  # elsewhere, MSG_DONTWAIT is missing or ignored
            try:
                return self.socket.send(data, _NO_SIGPIPE | socket.MSG_DONTWAIT)
            except BlockingIOError:
                pass
            except OSError:
                return len(data)
        return 0

    def _flush(self) -> None:
        while True:
            with contextlib.suppress(OSError):
                self.socket.sendall(self._backlog[0], _NO_SIGPIPE)
            with self._lock:
                self._backlog.popleft()
                if not self._backlog:
                    return

    def receive(self) -> list[Any]:
        """Wait for bytes, and return the messages that they complete, or raise EOFError."""
        try:
            count = self.socket.recv_into(self._scratch)
        except ConnectionError:
            count = 0
        if not count:
            raise EOFError
        received = self._received
        received += self._scratch[:count]
        messages = []
        while len(received) >= _HEADER:
            end = _HEADER + int.from_bytes(received[:_HEADER], "little")
            if len(received) < end:
                break
            messages.append(pickle.loads(received[_HEADER:end]))
            del received[:end]
        return messages

    def hang_up(self) -> None:
        """End the conversation, even if a forked process holds a copy of this socket."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
