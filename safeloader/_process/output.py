"""Points a worker's standard output and error at the trainer's, for one epoch at a time.

A process inherits these two streams as it starts, but a worker outlives that moment. By its next
epoch the trainer may have redirected them, as pytest does for each test. So the trainer sends its
`current_streams` with each `Load` and `Rewind`, and the worker's `Redirection` writes to those.

When the worker drops its dataset, it goes back to the streams that it started with. Otherwise an
idle worker would hold a pipe open, and whoever reads that pipe would wait for its end for ever.
"""

from __future__ import annotations

import contextlib
import io
import os
import sys
from typing import Any, NamedTuple

from safeloader._process.startup import flush_output
from safeloader._transport.memory import SharedFile

if sys.platform == "win32":
    import _winapi
    import msvcrt

_NAMES = {1: "stdout", 2: "stderr"}


class Stream(NamedTuple):
    """One of the trainer's two streams, on its way to a worker."""

    number: int  # 1 for standard output, 2 for standard error
    file: Any  # a `SharedFile`, or on Windows a handle that the worker already owns
    encoding: str | None


def current_streams(process_handle: int) -> tuple[Stream, ...]:
    """The trainer's streams as they are now, to be sent to one worker.

    `process_handle` is that worker's, and only Windows needs it. A closed stream is left out.
    """
    streams = []
    for number, name in _NAMES.items():
        # `sys.stdout` wins if it is a plain file, as under `redirect_stdout(open("log", "w"))`.
        # Any other object's `fileno()` may mislead: Jupyter's leads away from the notebook.
        candidates = getattr(sys, name), getattr(sys, f"__{name}__")
        if (text := next(filter(_is_plain_file, candidates), candidates[1])) is not None:
            with contextlib.suppress(OSError, ValueError):
                file = _duplicate(text.fileno(), process_handle)
                streams.append(Stream(number, file, text.encoding))
    return tuple(streams)


def _is_plain_file(text: object) -> bool:
    """Whether this is an open text file that writes straight to its descriptor, unlike gzip's."""
    with contextlib.suppress(ValueError):  # it was detached from its buffer
        if isinstance(text, io.TextIOWrapper) and not text.closed:
            return isinstance(getattr(text.buffer, "raw", text.buffer), io.FileIO)
    return False


def _duplicate(descriptor: int, process_handle: int) -> Any:
    if sys.platform == "win32":
        ours, access = _winapi.GetCurrentProcess(), _winapi.DUPLICATE_SAME_ACCESS
        handle = msvcrt.get_osfhandle(descriptor)
        return _winapi.DuplicateHandle(ours, handle, process_handle, 0, False, access)
    else:
        return SharedFile.duplicate(descriptor)


class Redirection:
    """The worker's side: it writes to the streams that the trainer has sent, until `undo`."""

    def __init__(self) -> None:
        # If this process started without a stream, its number may be that of any file by now.
        present = [n for n, name in _NAMES.items() if getattr(sys, f"__{name}__") is not None]
        self._at_start = {number: os.dup(number) for number in present}

    def follow(self, streams: tuple[Stream, ...]) -> None:
        """Write to these streams from now on. A stream that was not sent is left as it is."""
        flush_output()
        for number, file, encoding in streams:
            with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
                if sys.platform == "win32":
                    descriptor = msvcrt.open_osfhandle(file, os.O_WRONLY)
                    stack.callback(os.close, descriptor)
                else:
                    descriptor = file.handle  # which is closed when the message is freed
                if number in self._at_start:
                    _point(number, descriptor, encoding)

    def undo(self) -> None:
        """Go back to the streams that this process started with."""
        flush_output()
        for number, descriptor in self._at_start.items():
            with contextlib.suppress(OSError):
                _point(number, descriptor, None)


def _point(number: int, descriptor: int, encoding: str | None) -> None:
    """Make a stream write to this descriptor, a line at a time.

    A line that a sample prints has then been written by the time that its batch arrives.
    """
    os.dup2(descriptor, number)
    name = _NAMES[number]
    text = getattr(sys, f"__{name}__")
    if sys.platform == "win32" and getattr(sys, name) is text:
        # Python writes to a console and to a file with different classes, so the object must go.
        text = open(number, "w", 1, encoding, "backslashreplace", closefd=False)  # noqa: SIM115
        setattr(sys, name, text)
        setattr(sys, f"__{name}__", text)
    with contextlib.suppress(AttributeError, LookupError, ValueError):  # the script may close it
        text.reconfigure(encoding=encoding, errors=text.errors, line_buffering=True)
