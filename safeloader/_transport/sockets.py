"""Makes the connection between a process and the child that it is about to start."""

from __future__ import annotations

import contextlib
import socket
import sys
from multiprocessing import context
from typing import Any

from safeloader._transport.backends import uses_tcp

_BUFFER = 1 << 20  # bytes. macOS starts with 8 KiB, less than many a message.
_SO_NOSIGPIPE = 0x1022


def socket_pair() -> tuple[socket.socket, socket.socket]:
    """This process's end, and the end to pass to a process as it starts."""
    if sys.platform == "win32":
        ours, theirs = socket.socketpair()
        theirs = _ChildsEnd(fileno=theirs.detach())
    else:
        ours, theirs = _tcp_pair() if uses_tcp() else socket.socketpair()
    options = [(socket.SOL_SOCKET, size, _BUFFER) for size in (socket.SO_SNDBUF, socket.SO_RCVBUF)]
    if uses_tcp():  # or a small message waits until the one before it has been acknowledged
        options.append((socket.IPPROTO_TCP, socket.TCP_NODELAY, 1))
    if sys.platform == "darwin":
        options.append((socket.SOL_SOCKET, _SO_NOSIGPIPE, 1))
    for end in (ours, theirs):
        for option in options:
            with contextlib.suppress(OSError):
                end.setsockopt(*option)
    return ours, theirs


def _tcp_pair() -> tuple[socket.socket, socket.socket]:
    """What `socket.socketpair` gives on Windows."""
    with socket.create_server(("127.0.0.1", 0)) as server, contextlib.ExitStack() as on_failure:
        theirs = on_failure.enter_context(socket.create_connection(server.getsockname()))
        while True:
            ours, address = server.accept()
            if address == theirs.getsockname():
                on_failure.pop_all()
                return ours, theirs
            ours.close()


if sys.platform == "win32":

    class _ChildsEnd(socket.socket):
        """Goes straight to the process that is starting.

        multiprocessing would keep a copy until the child asked for it, and so hide an early death.
        """

        def __reduce__(self) -> tuple[Any, ...]:
            context.assert_spawning(self)
            child: Any = context.get_spawning_popen()
            return socket.fromshare, (self.share(child.pid),)
