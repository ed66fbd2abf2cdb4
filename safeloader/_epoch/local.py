"""The iterator of a loader with no workers."""

from __future__ import annotations

import copy
import functools
import time
import weakref
from typing import TYPE_CHECKING, Any

from torch.utils.data import IterDataPipe, MapDataPipe, graph_settings

from safeloader._epoch.cursor import END, Refused, SamplerCursor
from safeloader._epoch.iterator import Iterator
from safeloader._epoch.progress import Progress, lane_state
from safeloader._epoch.stats import EpochCounters
from safeloader._errors import warn
from safeloader._workers.failures import noted, summarise
from safeloader._workers.fetching import NO_BATCH, Fetcher, describe, index_at
from safeloader._workers.status import POSITION, STAGE, private_words

if TYPE_CHECKING:
    from safeloader._loader import DataLoader


class LocalIterator(Iterator):
    def __init__(
        self, loader: DataLoader[Any], saved: dict[str, Any] | None, just_loaded: bool
    ) -> None:
        self.counters = EpochCounters(workers=0)
        order = SamplerCursor(loader, saved["order"] if saved else None)
        super().__init__(loader)
        if self._timeout != 0:
            raise AssertionError("A timeout needs workers. Fix: set num_workers, or timeout=0.")
        order.attach(self._sampler_iter)
        self._read_batching(loader)
        if isinstance(self._dataset, (IterDataPipe, MapDataPipe)):
            graph_settings.apply_sharding(self._dataset, self._world_size, self._rank)
        self._words = private_words()
        self._fetcher = Fetcher(self._dataset, self._collate_fn, self._batching, self._words)
        self._fetcher.just_loaded = just_loaded
        self._lane = _LocalLane(self._fetcher)
        seeds = int(self._base_seed), self._shared_seed
        self.progress = Progress(order, self._batching.iterable, *seeds, [], self._lane.state)
        self._finalizer = weakref.finalize(self, self._lane.freeze, order)
        self._finalizer.atexit = False
        self._stager = self._make_stager(loader)
        self._owed: dict[int, Any] = {}  # the indices of the batches in `progress.missing`
        if saved:
            self._carry_on(saved)
        else:
            self._fetcher.start()
        self.counters.ready = time.perf_counter()

    def _carry_on(self, saved: dict[str, Any]) -> None:
        lane = saved["lanes"][0] if saved["lanes"] else lane_state(None, [], 0, False)
        self._fetcher.start(lane["snapshot"])
        self.progress.carry_on(saved)
        self._num_yielded, self._lane.streamed = saved["batches"], lane["streamed"]
        order = self.progress.order
        with order.catching_up(saved["position"], saved["missing"]) as found:
            self._owed = found
            for _ in range(lane["streamed"]):
                try:
                    self._fetcher.fetch(order.draw())
                except Exception:  # the first run has raised it already
                    continue

    def _next_batch(self) -> Any:
        """A batch is owed until it is made, so an interrupt, or its handler's state, keeps it."""
        batch = NO_BATCH
        while batch is NO_BATCH:
            if not (self._owed or self._draw()):
                self.progress.ended = True
                self._release()
                raise StopIteration
            number = min(self._owed)
            try:
                batch = self._fetch(self._owed[number])
                if self._stager and batch is not NO_BATCH:
                    batch = self._stager.move(batch)
            except Exception:
                self._settle(number)
                raise
            except BaseException as error:
                if self._batching.iterable:  # what it had read of the stream is gone
                    self._fail(error)
                raise
            self._settle(number)
        self.counters.samples += self._fetcher.count
        return batch

    def _draw(self) -> bool:
        progress = self.progress
        try:
            indices = END if self._fetcher.ended else progress.order.draw()
        except BaseException as error:  # an interrupted generator would seem to have ended
            self._fail(error)
            raise
        if indices is END:
            return False
        progress.order.marks.forget_before(progress.position)
        self._owed[progress.position] = indices
        if self._batching.iterable:
            self._lane.reading = True
        else:
            progress.missing.add(progress.position)
        progress.position += 1
        return True

    def _settle(self, number: int) -> None:
        del self._owed[number]
        self.progress.missing.discard(number)
        self._lane.streamed += self._lane.reading
        self._lane.reading = False

    def _fetch(self, indices: Any) -> Any:
        if type(indices) is Refused:
            raise indices.error
        fetcher, batching = self._fetcher, self._batching
        try:
            batch = fetcher.fetch(indices)
        except Exception as error:
            self._count_skipped(indices)
            doing = describe(batching, self._words[STAGE], self._words[POSITION], indices)
            noted(error, f"The DataLoader was {doing}.", self._over_limit())
            raise
        finally:
            fetcher.samples = None
        self._count_skipped(indices)
        return batch

    def _count_skipped(self, indices: Any) -> None:
        for position, error in self._fetcher.skipped:
            index = index_at(self._batching, position, indices)
            note = f"The DataLoader was fetching the sample at index {index!r}."
            self._skip(index, summarise(error), functools.partial(noted, error, note))

    def _release(self) -> None:
        self._finalizer()


class _LocalLane:
    """The dataset is at hand, so its state is read only when it is asked for."""

    def __init__(self, fetcher: Fetcher) -> None:
        self.streamed = 0
        self.reading = False  # whether the stream is in the middle of a batch
        self._fetcher = fetcher
        self._frozen: tuple[dict[str, Any] | None] | None = None

    def state(self) -> dict[str, Any]:
        snapshot = self._frozen[0] if self._frozen else self._snapshot()
        if snapshot and self.reading:
            warn(
                "state_dict() was called in the middle of a batch, so resuming will leave out the "
                "samples that the dataset had read for it. Fix: save between batches; a signal "
                "handler can set a flag for the loop."
            )
        return lane_state(snapshot, [], 0 if snapshot else self.streamed, False)

    def _snapshot(self) -> dict[str, Any] | None:
        if not self._fetcher.stateful:
            return None
        try:
            snapshot = self._fetcher.snapshot()
            del snapshot["random"]  # the order saves this process's generators
            return copy.deepcopy(snapshot)
        except Exception as error:
            return {"error": summarise(error)}

    def freeze(self, order: SamplerCursor) -> None:
        """Let go of the dataset's iterator, which may reset the dataset as it ends."""
        if self._fetcher.batching.iterable:
            self._frozen = (self._snapshot(),)
        self._fetcher.stop()
        order.close()
