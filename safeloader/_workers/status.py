"""A page that says what a worker is doing. The trainer can read it when the worker cannot speak.

Stack dumps are appended to the same file.
"""

from __future__ import annotations

import faulthandler
import os
import signal
import sys
import traceback

from safeloader._transport.memory import Mapping, open_shared

SIZE = 4096
# The words that the worker writes: where it is, and how many Tasks and Drops it has come to.
STAGE, BATCH, POSITION, TASKS_BEGUN, DROPS_DONE = range(5)
# The trainer's: the Drops that it has sent, and how many of its Tasks are to be left if not begun.
DROPS_SENT, TASKS_REVOKED = range(8, 10)
# With fetch threads, one word for each from here on: its sample's position plus one, or zero.
THREADS = 16
MOST_THREADS = SIZE // 8 - THREADS
WHOLE_BATCH, SEVERAL = -1, -2  # as a POSITION

STARTING, IMPORTING, LOADING, IDLE, DROPPING, INITIALISING, FETCHING, COLLATING, SENDING = range(9)
DOING = {
    STARTING: "starting",
    IMPORTING: "importing the main script",
    LOADING: "loading the dataset",
    IDLE: "idle",
    DROPPING: "letting go of the last epoch's dataset",
    INITIALISING: "running worker_init_fn or the dataset's __iter__",
    FETCHING: "fetching",
    COLLATING: "collating",
    SENDING: "sending",
}

if sys.platform == "win32":
    DUMP_SIGNAL = None
else:
    DUMP_SIGNAL = signal.SIGURG  # ignored by default, so it is harmless before it is registered


def private_words() -> memoryview:
    """A page for code that runs in the trainer itself."""
    return memoryview(bytearray(SIZE)).cast("q")


def positions(words: memoryview) -> list[int]:
    """The places in its batch, or in its stream, of the samples that a worker is on."""
    if words[POSITION] != SEVERAL:
        return [words[POSITION]]
    return sorted(word - 1 for word in words[THREADS:] if word) or [WHOLE_BATCH]


class Status:
    """One process's view of the page."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._read = SIZE
        self.words = memoryview(Mapping(path, SIZE).buffer).cast("B").cast("q")

    def record_crashes(self) -> int:
        """In the worker: send stack dumps here. Returns the descriptor that they go to."""
        descriptor = open_shared(self._path, os.O_APPEND)
        faulthandler.enable(descriptor, all_threads=False)
        if sys.platform != "win32":
            faulthandler.register(DUMP_SIGNAL, descriptor, all_threads=True)
        return descriptor

    def record_exit(self, descriptor: int, error: BaseException) -> None:
        """In the worker: write the stack of an exception that ends it, as faulthandler would."""
        frames = reversed(traceback.extract_tb(error.__traceback__))
        lines = [f'  File "{f.filename}", line {f.lineno} in {f.name}\n' for f in frames]
        os.write(descriptor, "".join([f"Raised {error!r}\n", *lines]).encode(errors="replace"))

    def new_text(self) -> str:
        """In the trainer: what has been dumped since the last call."""
        try:
            descriptor = open_shared(self._path)
        except OSError:
            return ""
        with open(descriptor, "rb") as file:
            file.seek(self._read)
            text = file.read()
        self._read += len(text)
        return text.decode(errors="replace")
