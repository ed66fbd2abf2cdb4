"""Turns indices into a batch, in a worker or in the trainer, and knows which sample it is on."""

from __future__ import annotations

import reprlib
from collections.abc import Callable
from typing import Any, NamedTuple

from torch.utils.data import Subset

from safeloader._workers import randomness
from safeloader._workers.status import COLLATING, DOING, FETCHING, POSITION, STAGE, WHOLE_BATCH

NO_BATCH: Any = object()


class Batching(NamedTuple):
    iterable: bool
    auto_collation: bool
    drop_last: bool
    max_skipped: int


def is_stateful(obj: object) -> bool:
    """Whether it follows the checkpoint protocol. A wrapper's `__getattr__` may raise anything."""
    try:
        return callable(obj.state_dict) and callable(obj.load_state_dict)  # type: ignore[attr-defined]
    except Exception:
        return False


def describe(batching: Batching, stage: int, position: int, indices: Any) -> str:
    """What a worker is doing, as in "fetching the sample at index 7"."""
    if stage < FETCHING:
        return DOING[stage]
    if batching.iterable:
        what = "the item" if stage == FETCHING else "the batch that ends"
        return f"{DOING[stage]} {what} at position {position} of its stream"
    if not batching.auto_collation or (stage == FETCHING and position != WHOLE_BATCH):
        return f"{DOING[stage]} the sample at index {show(index_at(batching, position, indices))}"
    return f"{DOING[stage]} the batch of indices {show(indices)}"


def index_at(batching: Batching, position: int, indices: Any) -> Any:
    if batching.iterable:
        return position
    return list(indices)[position] if batching.auto_collation else indices


def show(index: Any) -> str:
    shown = reprlib.Repr()
    shown.maxlist = shown.maxtuple = 64
    shown.maxstring = shown.maxother = 200
    return shown.repr(index.tolist() if hasattr(index, "tolist") else index)


class Fetcher:
    """After `fetch`, `samples`, `count` and `skipped` describe that batch."""

    def __init__(
        self, dataset: Any, collate_fn: Callable[[Any], Any], batching: Batching, words: memoryview
    ) -> None:
        self.dataset = dataset
        self.batching = batching
        self.samples: Any = None
        self.count = 0
        self.skipped: list[tuple[int, Exception]] = []
        self.ended = False
        self.just_loaded = False  # the dataset has been given a state, and not been read since
        self.collate_fn = collate_fn
        self._words = words
        self._iterator: Any = None
        self._drawn = 0
        self._whole_batches = False

    @property
    def stateful(self) -> bool:
        return is_stateful(self.dataset) or is_stateful(self._iterator)

    def start(self, snapshot: dict[str, Any] | None = None) -> None:
        """Begin an epoch, or carry on from a snapshot."""
        saved = snapshot or {}
        if "dataset" in saved:
            self.dataset.load_state_dict(saved["dataset"])
            self.just_loaded = True
        if "random" in saved:
            randomness.set_states(saved["random"])
        self.ended, self._drawn = saved.get("ended", False), saved.get("drawn", 0)
        self._iterator = iter(self.dataset) if self.batching.iterable and not self.ended else None
        self._whole_batches = not self.batching.iterable and _reads_whole_batches(self.dataset)
        if "iterator" in saved and self._iterator is not None:
            self._iterator.load_state_dict(saved["iterator"])
        if "random" in saved and self._drawn:
            randomness.set_states(saved["random"])

    def stop(self) -> None:
        """Leave the epoch. A snapshot taken now starts the next one."""
        self._iterator, self.ended, self._drawn = None, False, 0

    def snapshot(self) -> dict[str, Any]:
        saved = {"random": randomness.get_states(), "ended": self.ended, "drawn": self._drawn}
        for name, holder in (("dataset", self.dataset), ("iterator", self._iterator)):
            if is_stateful(holder):
                saved[name] = holder.state_dict()
        return saved

    def fetch(self, indices: Any) -> Any:
        """The batch, or NO_BATCH if the stream has ended or every sample was skipped."""
        self._words[STAGE] = FETCHING
        self.samples, self.count, self.skipped = None, 0, []
        auto = self.batching.auto_collation
        try:
            if self.batching.iterable:
                samples = self._draw(len(indices) if auto else 1)
                if not samples:
                    return NO_BATCH
            elif auto and self._whole_batches:
                samples = self._get_together(indices)
            else:
                samples = self._get_each(indices if auto else [indices])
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
        if len(self.skipped) >= self.batching.max_skipped:
            raise error
        self.skipped.append((position, error))

    def _get_each(self, indices: Any) -> Any:
        dataset, words, samples = self.dataset, self._words, []
        for words[POSITION], index in enumerate(indices):
            try:
                samples.append(dataset[index])
            except Exception as error:
                self._skip(words[POSITION], error)
        self.count = len(samples)
        return samples if samples or not self.skipped else NO_BATCH

    def _get_together(self, indices: Any) -> Any:
        self._words[POSITION] = WHOLE_BATCH
        try:
            samples = self.dataset.__getitems__(indices)
        except Exception:
            if not self.batching.max_skipped:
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
            words[POSITION] = self._drawn
            self._drawn += 1
            try:
                samples.append(next(iterator))
            except StopIteration:
                if self.just_loaded and self._drawn == 1:  # that was the end of the saved epoch
                    iterator = self._iterator = iter(self.dataset)
                    self._drawn = 0
                else:
                    self.ended = True
            except Exception as error:
                self._skip(self._drawn - 1, error)
            self.just_loaded = False
        if self.ended and self.skipped and self.skipped[-1][0] == self._drawn - 2:
            # A generator is finished once it has raised: to skip would drop the rest of it.
            words[POSITION], error_that_ended_it = self.skipped.pop()
            raise error_that_ended_it
        if self.batching.drop_last and len(samples) < wanted:
            return []
        self.count = len(samples)
        return samples


def _reads_whole_batches(dataset: Any) -> bool:
    """`Subset` always has `__getitems__`, but going sample by sample lets an error name one."""
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return bool(getattr(dataset, "__getitems__", None))
