"""What the iterators with and without workers have in common."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch.utils.data import IterableDataset

from safeloader._device import Stager, resolve_device
from safeloader._epoch.progress import Progress
from safeloader._epoch.stats import EpochCounters
from safeloader._errors import warn
from safeloader._torch import loading
from safeloader._workers.fetching import Batching, show

if TYPE_CHECKING:
    from safeloader._loader import DataLoader


class Iterator(loading.BaseIterator):
    """torch's base class makes the random draws that start an epoch."""

    progress: Progress
    counters: EpochCounters
    _num_yielded: int
    _failure: BaseException | None = None  # why no more batches can come
    _stager: Stager | None = None

    def __next__(self) -> Any:
        if self._IterableDataset_len_called is not None or loading.is_profiling():
            return super().__next__()
        return self._next_data()

    def _next_data(self) -> Any:
        if self.progress.ended:
            raise StopIteration
        self._raise_if_failed()
        counters, began = self.counters, time.perf_counter()
        try:
            batch = self._next_batch()
        finally:
            counters.latest = time.perf_counter()
            counters.waited += counters.latest - max(began, counters.ready)
        counters.batches += 1
        self.progress.batches += 1
        return batch

    def _next_batch(self) -> Any:
        raise NotImplementedError

    def _release(self) -> None:
        raise NotImplementedError

    def close(self) -> None:
        """A loop that is still running gets an error, not a short epoch."""
        self._failure = self._failure or RuntimeError(
            "This iterator's DataLoader was closed. Fix: call iter(loader) to start a new epoch."
        )
        self._release()

    def _raise_if_failed(self) -> None:
        if self._failure is not None:
            raise self._failure.with_traceback(None) from self._failure.__cause__

    def _fail(self, error: BaseException) -> None:
        self._failure = error
        if not isinstance(error, Exception):
            self._failure = RuntimeError(
                f"This epoch was ended by {type(error).__name__}. Fix: call iter(loader) again."
            )

    def _make_stager(self, loader: DataLoader[Any]) -> Stager | None:
        device = resolve_device(loader.device)
        stays = device is None or device.type == "cpu"
        return None if stays and not self._pin_memory else Stager(device, self._pin_memory)

    def _skip(self, index: Any, cause: str, error: Callable[[str], Exception]) -> None:
        """Count a sample that failed, or raise `error(advice)` if that is one too many."""
        limit = self._batching.max_skipped
        if self.progress.skipped >= limit:
            raise error(self._over_limit())
        self.progress.skipped += 1
        self.counters.skipped.append(index)
        what = "item at position" if self._batching.iterable else "sample at index"
        warn(
            f"Skipped the {what} {show(index)} ({self.progress.skipped} of max_skipped={limit}): "
            + cause
        )

    def _over_limit(self) -> str:
        limit = self._batching.max_skipped
        if not limit or self.progress.skipped < limit:
            return ""
        return (
            f"\nmax_skipped={limit} is used up for this epoch, by {show(self.counters.skipped)}. "
            "Fix: repair these samples, or raise max_skipped."
        )

    def _read_batching(self, loader: DataLoader[Any]) -> None:
        self._batching = Batching(
            iterable=isinstance(loader.dataset, IterableDataset),
            auto_collation=loader.batch_sampler is not None,
            drop_last=loader.drop_last,
            max_skipped=loader.max_skipped,
        )
