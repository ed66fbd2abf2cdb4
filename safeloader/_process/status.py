"""A page of shared memory in which a worker writes what it is doing.

The trainer can read the page when the worker cannot speak, because it is stuck or dead. That is how
a report names the very sample. The trainer also writes two words, by which a busy worker learns at
once that its epoch has been abandoned, or that tasks have been taken back.

The page is an array of 64-bit words. Each word has one writer, except `ANSWER`, which the two sides
write in turn. Stack dumps go to a log beside the page.
"""

from __future__ import annotations

import faulthandler
import os
import signal
import sys
import traceback

from safeloader._transport.memory import MemoryMap, SharedFile

SIZE = 4096
# The words that the worker writes: where it is, and how many Tasks and Drops it has come to.
STAGE, BATCH, POSITION, TASKS_BEGUN, DROPS_DONE = range(5)
HAS_MANAGERS_LOCK = 5  # the worker writes 1 if it shares a manager's lock or queue
# The trainer writes these: the number of Drops sent, and the serial of the last revoked Task.
DROPS_SENT, TASKS_REVOKED = range(8, 10)
ANSWER = 10  # to a Question: the worker clears it, and the trainer then writes 1 for yes or -1
# With fetch threads, one word for each from here on: its sample's position plus one, or zero.
THREADS = 16
MOST_THREADS = SIZE // 8 - THREADS
WHOLE_BATCH, SEVERAL = -1, -2  # as a POSITION

STARTING, IMPORTING, LOADING, IDLE, DROPPING, INITIALISING, FETCHING, COLLATING, SENDING = range(9)
DOING = {
    STARTING: "starting",
    IMPORTING: "importing the main script or a library",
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


def shared_words(page: SharedFile) -> memoryview:
    """This process's view of a worker's page."""
    return memoryview(MemoryMap(page).buffer).cast("B").cast("q")


def private_words() -> memoryview:
    """A page that nobody else reads, for when the trainer makes batches itself."""
    return memoryview(bytearray(SIZE)).cast("q")


def positions(words: memoryview) -> list[int]:
    """Which samples a worker is on, as their positions in its batch or in its stream."""
    if words[POSITION] != SEVERAL:
        return [words[POSITION]]
    return sorted(word - 1 for word in words[THREADS:] if word) or [WHOLE_BATCH]


def record_crashes(log: int) -> None:
    """Make this worker dump its stack to `log` if it crashes, or when the trainer asks."""
    faulthandler.enable(log, all_threads=False)
    if sys.platform != "win32":
        faulthandler.register(DUMP_SIGNAL, log, all_threads=True)


def record_exit(log: int, error: BaseException) -> None:
    """Write the stack of the exception that ends this worker to `log`, as faulthandler would."""
    frames = reversed(traceback.extract_tb(error.__traceback__))
    lines = [f'  File "{f.filename}", line {f.lineno} in {f.name}\n' for f in frames]
    os.write(log, "".join([f"Raised {error!r}\n", *lines]).encode(errors="replace"))
