"""What a supervisor tells its group of workers to do."""

from __future__ import annotations

from typing import NamedTuple

from safeloader._epoch.schedule import Task


class Start(NamedTuple):
    """Get a process for this worker, ending the one that it had, and send it the dataset."""

    worker: int
    snapshot: bytes | None = None
    fatal_batch: int | None = None  # the one on which the last process died


class Replay(NamedTuple):
    """Have a batch made only for its effect on the worker. A stream's has no indices."""

    worker: int
    message: bytes | None


class Rewind(NamedTuple):
    worker: int


class Revoke(NamedTuple):
    """Take back the tasks that this worker has not begun, and report them to `on_revoked`."""

    worker: int


class Release(NamedTuple):
    """Give this worker back to the pool."""

    worker: int


class Warn(NamedTuple):
    text: str


# A task is the command to send it to its worker.
Command = Task | Start | Replay | Rewind | Revoke | Release | Warn
