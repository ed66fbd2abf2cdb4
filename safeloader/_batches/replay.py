"""Brings a dataset back to where a `ReplayLog` says that it stood.

Resuming does that, with workers or without, and so does the successor of a dead worker. It takes
two steps. `start` loads a snapshot, and `catch_up` makes the batches since then and drops them.

A stream's own state is believed. But a stream may have none, or one that leaves out a shuffle
buffer. It is then read again from the epoch's start, and must give the batches that it gave before,
which the log knows by a few checksums. `resume="trust"` believes any state and checks nothing.
"""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator

from safeloader._batches import seeding
from safeloader._batches.batches import BatchMaker
from safeloader._batches.messages import REPLAY, ReplayLog, Snapshot
from safeloader._errors import warn

_FIRST_NOTICE = 3.0  # seconds
_LATER_NOTICES = 60.0
_SLOW = (
    "The DataLoader is reading its dataset again, to get back to where it stood: {done} of {total} "
    "batches so far. To skip this, give the dataset state_dict and load_state_dict. If it has "
    'them, pass resume="trust", which loses the samples in a shuffle buffer, and believes the '
    "state of another rank."
)


class StreamChangedError(RuntimeError):
    """A stream that was read again has not given the same batches."""


def has_state(snapshot: Snapshot | None) -> bool:
    """Whether a snapshot holds the state of the dataset or of its iterator."""
    return snapshot is not None and ("dataset" in snapshot or "iterator" in snapshot)


def raise_if_unsaved(log: ReplayLog) -> None:
    """Raise RuntimeError if the dataset's `state_dict` failed when the log's snapshot was taken."""
    if log.snapshot and "error" in log.snapshot:
        raise RuntimeError(f"The dataset's state could not be saved: {log.snapshot['error']}")


def start(maker: BatchMaker, epoch_seed: int, log: ReplayLog, exact: bool) -> ReplayLog:
    """Begin the maker's epoch from the right snapshot, and return what is left for `catch_up`."""
    raise_if_unsaved(log)
    snapshot: Snapshot = log.snapshot or Snapshot()
    is_enough = snapshot.get("ended") or (has_state(snapshot) and not snapshot.get("is_partial"))
    if exact and maker.batching.iterable and log.batches is not None and not is_enough:
        origin = {"random": log.origin["random"]} if "random" in (log.origin or ()) else None
        log = log._replace(snapshot=origin, streamed=log.batches)
    else:
        log = log._replace(checksums={})
    maker.start(epoch_seed, log.snapshot)
    maker.batches = (log.batches or log.streamed) - log.streamed
    return log


def catch_up(maker: BatchMaker, log: ReplayLog) -> Iterator[tuple[int, int]]:
    """Make the log's batches again. After each, yield how many are done, and of how many.

    Their errors are dropped, since the first run has raised them. Raises `StreamChangedError`.
    """
    total = len(log.since) + log.streamed
    for count, (_, indices) in enumerate(log.since, 1):
        maker.make(REPLAY, indices)
        yield count, total
    for count in range(1, log.streamed + 1):
        if states := log.random_before.get(maker.batches + 1):
            seeding.set_states(states)
        is_short = maker.ended and bool(log.checksums)
        made = maker.make(REPLAY, None).checksum
        if is_short or log.checksums.get(count, made) != made:
            raise StreamChangedError(
                f"{type(maker.dataset).__name__} was read again from the epoch's start, to get "
                f"back to where it stood, but its batch number {count} is not what it was. Going "
                "on could lose or repeat samples. Fix: seed it and call set_epoch as the first run "
                'did, or give it a state_dict that holds its order. Pass resume="trust" if only '
                "its augmentations differ."
            )
        yield count, total


class SlowReplayNotice:
    """Tells the user how far a replay has come, once it has taken a few seconds."""

    def __init__(self) -> None:
        self._due = time.monotonic() + _FIRST_NOTICE

    def text(self, done: int, total: int) -> str | None:
        """The warning to give now, if one is due."""
        if time.monotonic() < self._due or done == total:
            return None
        self._due = time.monotonic() + _LATER_NOTICES
        return _SLOW.format(done=done, total=total)


def run_with_notices(replaying: Iterable[tuple[int, int]]) -> None:
    """Run a replay in the trainer, which yields as `catch_up` does, and warn if it is slow."""
    notice = SlowReplayNotice()
    try:
        for done, total in replaying:
            if text := notice.text(done, total):
                warn(text)
    except StreamChangedError as error:  # users get a public class
        raise RuntimeError(str(error)) from None
