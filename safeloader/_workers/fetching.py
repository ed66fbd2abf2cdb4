"""Turns indices into a batch, in a worker or in the trainer, and knows which sample it is on."""

from __future__ import annotations

import contextlib
import inspect
import reprlib
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

from torch.utils.data import Subset

from safeloader._workers import randomness
from safeloader._workers.signals import raised_by_handler
from safeloader._workers.status import (
    COLLATING,
    DOING,
    DROPS_DONE,
    DROPS_SENT,
    FETCHING,
    POSITION,
    STAGE,
    WHOLE_BATCH,
)
from safeloader._workers.threads import FetchThreads

NO_BATCH: Any = object()


class Batching(NamedTuple):
    """How samples become batches."""

    iterable: bool
    auto_collation: bool
    drop_last: bool
    max_skipped: int
    seeded: bool  # whether each batch is seeded by its number
    threads: int


def is_stateful(obj: object) -> bool:
    """Whether it follows the checkpoint protocol. A wrapper's `__getattr__` may raise anything."""
    try:
        return callable(obj.state_dict) and callable(obj.load_state_dict)  # type: ignore[attr-defined]
    except Exception:
        return False


def load_dataset_state(dataset: Any, state: Any) -> None:
    """Give a dataset its state. One that is its own iterator may need `__iter__` called first."""
    try:
        dataset.load_state_dict(state)
    except Exception:
        if not hasattr(type(dataset), "__next__"):
            raise
        iter(dataset)
        dataset.load_state_dict(state)


def describe(batching: Batching, stage: int, positions: list[int], indices: Any) -> str:
    """What a worker is doing, as in "fetching the sample at index 7"."""
    if stage < FETCHING:
        return DOING[stage]
    if batching.iterable:
        what = "the item" if stage == FETCHING else "the batch that ends"
        return f"{DOING[stage]} {what} at position {positions[0]} of its stream"
    if batching.auto_collation and (stage != FETCHING or positions == [WHOLE_BATCH]):
        return f"{DOING[stage]} the batch of indices {show(indices)}"
    chosen = [index_at(batching, position, indices) for position in positions]
    if len(chosen) > 1:
        return f"{DOING[stage]} the samples at indices {show(chosen)}"
    return f"{DOING[stage]} the sample at index {show(chosen[0])}"


def index_at(batching: Batching, position: int, indices: Any) -> Any:
    if batching.iterable:
        return position
    return list(indices)[position] if batching.auto_collation else indices


def show(index: Any) -> str:
    shown = reprlib.Repr()
    shown.maxlist = shown.maxtuple = 64
    shown.maxstring = shown.maxother = 200
    return shown.repr(index.tolist() if hasattr(index, "tolist") else index)


def reads_whole_batches(dataset: Any) -> bool:
    """Whether `__getitems__` is used. Not `Subset`'s: sample by sample, an error can name one."""
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return bool(getattr(dataset, "__getitems__", None))


class Fetcher:
    """Reads and collates samples. After `fetch`, `samples`, `count` and `skipped` describe them."""

    def __init__(
        self, dataset: Any, collate_fn: Callable[[Any], Any], batching: Batching, words: memoryview
    ) -> None:
        self.dataset = dataset
        self.batching = batching
        self.samples: Any = None
        self.count = 0
        self.skipped: list[tuple[int, Exception]] = []
        self.ended = False
        self.drawn = 0  # from the stream
        self.just_loaded = False  # the dataset has been given a state, and not been read since
        self.collate_fn = collate_fn
        self.on_sample: Callable[[Any], None] | None = None  # sees a stream's items as they come
        self._words = words
        self._drops = words[DROPS_DONE]  # once the trainer has sent more, the epoch is abandoned
        self._iterator: Any = None
        self._whole_batches = False
        self._threads: FetchThreads | None = None

    @property
    def stateful(self) -> bool:
        return is_stateful(self.dataset) or is_stateful(self._iterator)

    def start(self, snapshot: dict[str, Any] | None = None) -> None:
        """Begin an epoch, or carry on from a snapshot."""
        saved = snapshot or {}
        if "dataset" in saved:
            load_dataset_state(self.dataset, saved["dataset"])
            self.just_loaded = True
        if "random" in saved:
            randomness.set_states(saved["random"])
        self.ended, self.drawn = saved.get("ended", False), saved.get("drawn", 0)
        self._iterator = iter(self.dataset) if self.batching.iterable and not self.ended else None
        self._whole_batches = not self.batching.iterable and reads_whole_batches(self.dataset)
        if "iterator" in saved and self._iterator is not None:
            self._iterator.load_state_dict(saved["iterator"])
        if "random" in saved and self.drawn:
            randomness.set_states(saved["random"])

    def stop(self) -> None:
        """Leave the epoch. A snapshot taken now starts the next one."""
        self._iterator, self.ended, self.drawn = None, False, 0
        if self._threads:
            self._threads.close()
            self._threads = None

    def snapshot(self) -> dict[str, Any]:
        saved: dict[str, Any] = {"ended": self.ended, "drawn": self.drawn}
        for name, holder in (("dataset", self.dataset), ("iterator", self._iterator)):
            if is_stateful(holder):
                saved[name] = holder.state_dict()
        return saved

    def fetch(self, indices: Any, threaded: bool = True) -> Any:
        """The batch, or NO_BATCH if the stream has ended or every sample was skipped."""
        self._words[STAGE] = FETCHING
        self.samples, self.count, self.skipped = None, 0, []
        auto = self.batching.auto_collation
        try:
            if self.batching.iterable:
                samples = self._draw(len(indices) if auto else 1) or NO_BATCH
            elif not auto:
                samples = self._get_each([indices])
            elif self._whole_batches:
                samples = self._get_together(indices)
            elif threaded and self.batching.threads > 1:
                samples = self._get_on_threads(indices)
            else:
                samples = self._get_each(indices)
            if samples is NO_BATCH:
                return NO_BATCH
            self._words[STAGE] = COLLATING
            self.samples = samples
            return self.collate_fn(samples if auto else samples[0])
        except StopIteration as error:
            raise RuntimeError(
                "StopIteration was raised by the dataset or collate_fn, and would have ended the "
                "epoch early without a word. Fix: give that next() call a default, or raise "
                "another exception."
            ) from error

    def _skip(self, position: int, error: Exception) -> None:
        if len(self.skipped) >= self.batching.max_skipped or raised_by_handler(error):
            raise error
        self.skipped.append((position, error))

    def _get_each(self, indices: Any) -> Any:
        dataset, words, drops, samples = self.dataset, self._words, self._drops, []
        for words[POSITION], index in enumerate(indices):
            if words[DROPS_SENT] > drops:
                return NO_BATCH
            try:
                samples.append(dataset[index])
            except Exception as error:
                self._skip(words[POSITION], error)
        return self._counted(samples)

    def _get_on_threads(self, indices: Any) -> Any:
        words, samples = self._words, []
        self._threads = self._threads or FetchThreads(self.batching.threads, words)
        results = self._threads.fetch(self.dataset, list(indices))
        if words[DROPS_SENT] > self._drops:
            return NO_BATCH
        for words[POSITION], (sample, error) in enumerate(results):
            if error is None:
                samples.append(sample)
            elif isinstance(error, Exception):
                self._skip(words[POSITION], error)
            else:
                raise error
        return self._counted(samples)

    def _counted(self, samples: list[Any]) -> Any:
        """The samples, or NO_BATCH if all were skipped."""
        self.count = len(samples)
        return samples if samples or not self.skipped else NO_BATCH

    def _get_together(self, indices: Any) -> Any:
        self._words[POSITION] = WHOLE_BATCH
        try:
            samples = self.dataset.__getitems__(indices)
        except Exception as error:
            if not self.batching.max_skipped or raised_by_handler(error):
                raise
            indices = [index for at, index in enumerate(indices) if self._is_sound(at, index)]
            self._words[POSITION] = WHOLE_BATCH
            samples = self.dataset.__getitems__(indices) if indices else NO_BATCH
        self.count = len(indices) if hasattr(indices, "__len__") else 1
        return samples

    def _is_sound(self, position: int, index: Any) -> bool:
        self._words[POSITION] = position
        try:
            self.dataset.__getitems__([index])
        except Exception as error:
            self._skip(position, error)
            return False
        return True

    def _draw(self, wanted: int) -> list[Any]:
        iterator, words = self._iterator, self._words
        samples: list[Any] = []
        while iterator is not None and not self.ended and len(samples) < wanted:
            if words[DROPS_SENT] > self._drops:
                return []
            words[POSITION] = self.drawn
            self.drawn += 1
            try:
                samples.append(next(iterator))
            except StopIteration:
                if self.just_loaded and self.drawn == 1:  # that was the end of the saved epoch
                    iterator = self._iterator = iter(self.dataset)
                    self.drawn = 0
                else:
                    self.ended = True
            except Exception as error:
                self._skip(self.drawn - 1, error)
            else:
                if self.on_sample:
                    self.on_sample(samples[-1])
            self.just_loaded = False
        if self.ended and self.skipped and self._ended_early(*self.skipped[-1]):
            words[POSITION], error_that_ended_it = self.skipped.pop()
            raise error_that_ended_it
        if self.batching.drop_last and len(samples) < wanted:
            return []
        self.count = len(samples)
        return samples

    def _ended_early(self, position: int, error: Exception) -> bool:
        """Whether this error finished a generator, so that to skip it would drop the rest."""
        if position != self.drawn - 2 or position + 1 == _stream_length(self.dataset):
            return False
        frames = traceback.walk_tb(error.__traceback__)
        return any(frame.f_code.co_flags & inspect.CO_GENERATOR for frame, _ in frames)


def _stream_length(dataset: Any) -> int | None:
    """The length that an iterable dataset states, if it states one."""
    with contextlib.suppress(Exception):
        return len(dataset)
    return None
