"""Makes a batch from its indices. This is the only code that reads samples from a dataset.

It runs in a worker, and with `num_workers=0` in the trainer. A batch takes four steps: seed the
random generators if `seeding="batch"` asks for that, fetch the samples, collate them, and in a
worker encode the result. There are five ways to fetch:

- one index after another, from a map-style dataset;
- all indices at once, if the dataset has `__getitems__`;
- all rows at once, already collated, from a `TensorDataset`;
- on several threads, with `fetch_threads`;
- item by item from the iterator of an iterable dataset, which this package calls a stream.

Before each sample the maker writes its position to the status page. So an error, a crash or a stall
can be traced to the very sample. It also looks there whether the epoch has been abandoned.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import reprlib
import traceback
from collections.abc import Callable
from typing import Any

from torch.utils.data import Subset, TensorDataset

from safeloader._batches import seeding
from safeloader._batches.checksums import checksum, is_checked
from safeloader._batches.dataset_state import HuggingFaceStreams, is_stateful, load_dataset_state
from safeloader._batches.failures import Failure, LocalFailure
from safeloader._batches.fetch_threads import FetchThreads
from safeloader._batches.messages import Batching, Done, Snapshot
from safeloader._batches.tensor_rows import select_rows
from safeloader._interrupts import raise_if_from_handler
from safeloader._process import status
from safeloader._process.debugging import is_from_debugger
from safeloader._process.signals import raised_by_handler
from safeloader._process.status import DOING, DROPS_SENT, FETCHING, POSITION, STAGE, WHOLE_BATCH
from safeloader._snapshot.program.generators import all_generators

# Stands for a batch that is empty, has failed, or lies past a stream's end.
NO_BATCH: Any = object()

# Turns an error, and the words for what was being done, into the failure that is handed on.
Capture = Callable[[Exception, str], Failure | LocalFailure]


def describe(batching: Batching, stage: int, places: list[int], indices: Any) -> str:
    """Say what a worker is doing, as in "fetching the sample at index 7"."""
    if stage < FETCHING:
        return DOING[stage]
    if batching.iterable:
        what = "the item" if stage == FETCHING else "the batch that ends"
        return f"{DOING[stage]} {what} at position {places[0]} of its stream"
    if batching.auto_collation and (stage != FETCHING or places == [WHOLE_BATCH]):
        return f"{DOING[stage]} the batch of indices {show(indices)}"
    chosen = [index_at(batching, position, indices) for position in places]
    if len(chosen) > 1:
        return f"{DOING[stage]} the samples at indices {show(chosen)}"
    return f"{DOING[stage]} the sample at index {show(chosen[0])}"


def index_at(batching: Batching, position: int, indices: Any) -> Any:
    """The dataset's index for a position in a batch. For a stream, it is the position itself."""
    if batching.iterable:
        return position
    return list(indices)[position] if batching.auto_collation else indices


def show(index: Any) -> str:
    """The repr of an index or a list of indices, shortened for a message."""
    shown = reprlib.Repr()
    shown.maxlist = shown.maxtuple = 64
    shown.maxstring = shown.maxother = 200
    return shown.repr(index.tolist() if hasattr(index, "tolist") else index)


def length_of(obj: Any) -> int | None:
    """The length of a loader or a dataset, or None if it has none."""
    with contextlib.suppress(TypeError, NotImplementedError):
        return len(obj)
    return None


def reads_whole_batches(dataset: Any) -> bool:
    """Whether batches are fetched with the dataset's `__getitems__`.

    A `Subset` always has that method. It counts only if the dataset inside has it too, since
    fetching sample by sample lets an error name its sample.
    """
    return bool(getattr(_inside_subsets(dataset), "__getitems__", None))


def _inside_subsets(dataset: Any) -> Any:
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return dataset


class BatchMaker:
    """Makes the batches of one dataset. Call `start` for each epoch, and `make` for each batch."""

    def __init__(
        self,
        dataset: Any,
        collate_fn: Callable[[Any], Any],
        batching: Batching,
        words: memoryview | None = None,
        capture: Capture | None = None,
    ) -> None:
        """Set up the maker.

        A worker passes `words`, its status page, and `capture`, which turns an error into a
        `Failure` that can be sent. The trainer passes neither. Errors are then kept as they are,
        and with `seeding="batch"` the generators are restored after each batch.
        """
        self.dataset, self.collate_fn, self.batching = dataset, collate_fn, batching
        self.samples: Any = None  # of the batch that is being made
        self.skipped: list[tuple[int, Exception]] = []  # from that batch: positions and errors
        self.ended = False  # whether the stream has ended
        self.drawn = 0  # the number of items that the stream has been asked for
        self.just_loaded = False  # the dataset has been given a state, and not been read since
        self.batches = 0  # the number that the stream has been asked for
        self._was_loaded = False  # whether this epoch has begun from a state of the dataset
        self._found: dict[str, Any] | None = None  # see `generators`
        self._streams = HuggingFaceStreams()
        self._unfinished: Snapshot | None = None  # see `_finish_restoring`
        self._count = 0  # of the samples in the batch
        self._in_trainer = capture is None
        self._capture = capture or _as_itself
        self._words = words or status.private_words()
        # Once the trainer has sent more drops than these, the epoch is abandoned.
        self._drops = self._words[status.DROPS_DONE]
        self._iterator: Any = None
        self._whole_batches = self._has_tensor_rows = False
        self._threads: FetchThreads | None = None
        self._seeder: seeding.BatchSeeder | None = None

    @property
    def stateful(self) -> bool:
        """Whether the dataset, or its iterator, can save its state."""
        return is_stateful(self.dataset) or is_stateful(self._iterator)

    def generators(self) -> dict[str, Any]:
        """The random generators whose states belong in a snapshot, by path.

        The first call searches the dataset for them.
        """
        if self._found is None:
            roots = {"dataset": self.dataset, "collate_fn": self.collate_fn}
            nodes = {} if self.batching.iterable or self.batching.seeded else all_generators(roots)
            self._found = {path: node.obj for path, node in nodes.items()}
        return self._found

    def start(self, epoch_seed: int, snapshot: Snapshot | None = None) -> None:
        """Begin an epoch, or carry on from a `snapshot`."""
        saved = snapshot or {}
        self.restore(saved)
        self._was_loaded |= self.just_loaded
        self.ended, self.drawn, self.batches = saved.get("ended", False), saved.get("drawn", 0), 0
        self._iterator = iter(self.dataset) if self.batching.iterable and not self.ended else None
        self._whole_batches = not self.batching.iterable and reads_whole_batches(self.dataset)
        self._has_tensor_rows = type(_inside_subsets(self.dataset)) is TensorDataset
        if "iterator" in saved and self._iterator is not None:
            self._iterator.load_state_dict(saved["iterator"])
        if "random" in saved and self.drawn:  # again, since `__iter__` may have drawn from them
            seeding.set_states(saved["random"])
        if self.batching.seeded:
            self._seeder = seeding.BatchSeeder(self.dataset, self.collate_fn, epoch_seed)

    def restore(self, saved: Snapshot) -> None:
        """Give the dataset and the random generators their states from a snapshot."""
        if "dataset" in saved:
            load_dataset_state(self.dataset, saved["dataset"])
            self.just_loaded = self._was_loaded = True
            self._streams.search(self.dataset)
            if not saved.get("drawn"):  # the state is from the end of the epoch before
                self.forget_loaded_state()
        if "random" in saved:
            seeding.set_states(saved["random"])
        for path, state in saved.get("generators", {}).items():
            if path in self.generators():
                seeding.set_states([state], [self.generators()[path]])
            else:
                self._unfinished = saved

    def _finish_restoring(self, saved: Snapshot, indices: Any) -> None:
        """Restore a generator that the dataset makes on first use, by making a batch to drop."""
        self._unfinished = None
        seeding.undisturbed(functools.partial(self.make, 0, indices))
        self._found = None
        self.restore(saved)
        self._unfinished = None

    def forget_loaded_state(self) -> None:
        """Keep the state from which this epoch has begun from serving a later epoch too."""
        if self._was_loaded:
            self._streams.forget_loaded_states()

    def stop(self) -> None:
        """Leave the epoch. A snapshot that is taken after this is the start of the next epoch."""
        self._iterator, self.ended, self.drawn = None, False, 0
        self.forget_loaded_state()
        self._was_loaded = False
        if self._threads:
            self._threads.close()
            self._threads = None

    def snapshot(self) -> Snapshot:
        """Save how far the dataset has been read, so that `start` can go on from there."""
        saved = Snapshot(ended=self.ended, drawn=self.drawn)
        if is_stateful(self.dataset):
            saved["dataset"] = self.dataset.state_dict()
        if is_stateful(self._iterator):
            saved["iterator"] = self._iterator.state_dict()
        if self._streams.has_shuffle_buffer:
            saved["is_partial"] = True
        if generators := self.generators():
            states = seeding.get_states([*generators.values()])
            saved["generators"] = dict(zip(generators, states, strict=True))
        if self._unfinished:
            saved["generators"] = self._unfinished["generators"]
        return saved

    def make(
        self,
        number: int,
        indices: Any,
        threaded: bool = True,
        encode: Callable[[list[Any], Any], Any] | None = None,
    ) -> Done:
        """Make the batch with this number. A stream ignores `indices`.

        If `encode` is given, it is called with the batch and its indices, and its result is
        returned in place of the batch. It gets the batch in a list of one item, so that it can drop
        the last reference by emptying the list. The batch's memory may be reused once nothing holds
        it.
        """
        if self._unfinished:
            self._finish_restoring(self._unfinished, indices)
        batch, failure, checked = NO_BATCH, None, None
        self.batches += 1
        try:
            if self._seeder:
                seeded = self._seeder.call if self._in_trainer else self._seeder.call_in_worker
                held = [seeded(number, self._fetch, indices, threaded)]
            else:
                held = [self._fetch(indices, threaded)]
            if self.batching.iterable and is_checked(self.batches) and held[0] is not NO_BATCH:
                checked = checksum(held[0])
                self._streams.search(self.dataset, self._iterator)
            batch = encode(held, indices) if encode and held[0] is not NO_BATCH else held[0]
        except Exception as error:
            if self._in_trainer and raised_by_handler(error):
                raise
            stage, places = self._words[STAGE], status.positions(self._words)
            failure = self._capture(error, describe(self.batching, stage, places, indices))
        finally:
            self.samples = None
        skipped: Any = ()
        if self.skipped:
            skipped = [
                (at, self._capture(error, describe(self.batching, FETCHING, [at], indices)))
                for at, error in self.skipped
            ]
            self.skipped = []
        return Done(number, batch, failure, self.ended, self._count, skipped, checked)

    def _fetch(self, indices: Any, threaded: bool) -> Any:
        """Fetch and collate.

        Returns NO_BATCH if the stream has ended or every sample was skipped.
        """
        self._words[STAGE] = FETCHING
        self.samples, self._count, self.skipped = None, 0, []
        auto = self.batching.auto_collation
        try:
            if self.batching.iterable:
                samples = self._draw(self.batching.size) or NO_BATCH
            elif not auto:
                samples = self._get_each(self.dataset, [indices])
            elif self._has_tensor_rows and (batch := self._get_rows(indices)):
                return batch
            elif self._whole_batches:
                samples = self._get_together(indices)
            elif threaded and self.batching.threads > 1:
                self._threads = self._threads or FetchThreads(self.batching.threads, self._words)
                fetched = self._threads.fetch(self.dataset, list(indices))
                samples = self._get_each(fetched, range(len(fetched.indices)))
            else:
                samples = self._get_each(self.dataset, indices)
            if samples is NO_BATCH:
                return NO_BATCH
            self._words[STAGE] = status.COLLATING
            self.samples = samples
            return self.collate_fn(samples if auto else samples[0])
        except StopIteration as error:
            raise RuntimeError(
                "StopIteration was raised by the dataset or collate_fn, and would have ended the "
                "epoch early without a word. Fix: give that next() call a default, or raise "
                "another exception."
            ) from error

    def _skip(self, position: int, error: Exception) -> None:
        """Record that a sample has failed, or raise its error if no more may be skipped."""
        if len(self.skipped) >= self.batching.max_skipped or _is_never_skipped(error):
            raise error
        self.skipped.append((position, error))

    def _get_each(self, dataset: Any, indices: Any) -> Any:
        """Return the samples, or NO_BATCH if all were skipped or the epoch is abandoned."""
        words, drops, samples = self._words, self._drops, []
        for words[POSITION], index in enumerate(indices):
            if words[DROPS_SENT] > drops:
                return NO_BATCH
            try:
                samples.append(dataset[index])
            except Exception as error:
                self._skip(words[POSITION], error)
        self._count = len(samples)
        return samples if samples or not self.skipped else NO_BATCH

    def _get_rows(self, indices: Any) -> Any:
        """Return a `TensorDataset`'s collated batch, or None if it must be fetched by samples."""
        self._words[POSITION] = WHOLE_BATCH
        if batch := select_rows(self.dataset, self.collate_fn, indices):
            self._count = len(indices)
        return batch

    def _get_together(self, indices: Any) -> Any:
        """Fetch a whole batch with the dataset's `__getitems__`.

        If that fails and `max_skipped` allows, try each index alone, and fetch the batch again
        without the indices that fail.
        """
        self._words[POSITION] = WHOLE_BATCH
        try:
            samples = self.dataset.__getitems__(indices)
        except Exception as error:
            if not self.batching.max_skipped or _is_never_skipped(error):
                raise
            indices = [index for at, index in enumerate(indices) if self._is_sound(at, index)]
            self._words[POSITION] = WHOLE_BATCH
            samples = self.dataset.__getitems__(indices) if indices else NO_BATCH
        self._count = len(indices) if hasattr(indices, "__len__") else 1
        return samples

    def _is_sound(self, position: int, index: Any) -> bool:
        """Try to fetch one sample with `__getitems__`. If that fails, skip it and return False."""
        self._words[POSITION] = position
        try:
            self.dataset.__getitems__([index])
        except Exception as error:
            self._skip(position, error)
            return False
        return True

    def _draw(self, wanted: int) -> list[Any]:
        """Take up to `wanted` items from the stream."""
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
                # A restored dataset that gives nothing was saved at the end of an epoch, so start
                # it over.
                if self.just_loaded and self.drawn == 1:
                    self._streams.search(self.dataset)
                    self.forget_loaded_state()
                    iterator = self._iterator = iter(self.dataset)
                    self.drawn = 0
                else:
                    self.ended = True
            except Exception as error:
                self._skip(self.drawn - 1, error)
            self.just_loaded = False
        if self.ended and self.skipped and self._ended_early(*self.skipped[-1]):
            words[POSITION], error_that_ended_it = self.skipped.pop()
            raise error_that_ended_it
        if self.batching.drop_last and len(samples) < wanted:
            return []
        self._count = len(samples)
        return samples

    def _ended_early(self, position: int, error: Exception) -> bool:
        """Whether this skipped error has cut the stream short.

        A generator that raises is finished, so the rest of its samples would be lost without
        notice. That is assumed if the error passed through a generator, and the stream ended right
        after it but not at its stated length.
        """
        if position != self.drawn - 2:
            return False
        try:
            if position + 1 == len(self.dataset):
                return False
        except Exception as failure:  # it has no length, and the sample's error is what matters
            raise_if_from_handler(failure)
        frames = traceback.walk_tb(error.__traceback__)
        return any(frame.f_code.co_flags & inspect.CO_GENERATOR for frame, _ in frames)


def _as_itself(error: Exception, doing: str) -> LocalFailure:
    return LocalFailure(error, f"The DataLoader was {doing}.")


def _is_never_skipped(error: Exception) -> bool:
    """Whether the error comes from a signal handler or a debugger, and not from a bad sample."""
    return raised_by_handler(error) or is_from_debugger(error)
