"""The iterator that the training loop holds. It gives an `Epoch` the form that torch expects."""

from __future__ import annotations

from typing import Any

from safeloader._batches.failures import clear_own_frames
from safeloader._compat import loading
from safeloader._engine.start import begin_epoch


class EpochIterator(loading.BaseIterator):
    """Iterates over one epoch, or with `persistent_workers`, over one epoch after another."""

    _num_yielded: int

    def __init__(self, loader: Any) -> None:
        self.epoch = begin_epoch(self, loader, None)

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        """Begin the next epoch. With `persistent_workers`, torch's `iter()` calls this."""
        self.epoch = begin_epoch(self, loader, self.epoch.hand_over())

    def __next__(self) -> Any:
        epoch, progress = self.epoch, self.epoch.progress
        try:
            # torch's own `__next__` labels the profile and checks a stream's length. It is slow.
            if self._IterableDataset_len_called is not None or loading.is_profiling():
                batch = super().__next__()
            else:
                batch = epoch.next_batch()
                self._num_yielded += 1
        except BaseException as error:
            clear_own_frames(error)
            raise
        moved_on = progress.delivered, epoch.after_outcome, None
        # This must be the last step. No signal handler runs between it and the return, so a state
        # that a handler saves counts exactly the batches that the caller has been given.
        progress.before_last, progress.delivered, epoch.outcome = moved_on
        return batch

    def _next_data(self) -> Any:
        return self.epoch.next_batch()

    def _shutdown_workers(self) -> None:
        """End the epoch. Libraries call this private method of torch's iterator."""
        self.epoch.abandon()
