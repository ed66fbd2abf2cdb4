"""Everything that a loader keeps between epochs. A copy of the loader gets a new one."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch.utils import data

from safeloader._check.startup import Inspector, sampler_parts
from safeloader._epoch import resume
from safeloader._epoch.iterator import Iterator
from safeloader._epoch.local import LocalIterator
from safeloader._epoch.parallel import ParallelIterator
from safeloader._epoch.progress import Progress
from safeloader._epoch.stats import EpochCounters, Stats
from safeloader._errors import warn
from safeloader._payload.pickler import Payload
from safeloader._state.script import note_loader_use
from safeloader._torch import loading
from safeloader._workers.pool import Claim
from safeloader._workers.relay import Announcer

if TYPE_CHECKING:
    from safeloader._loader import DataLoader


class Engine:
    def __init__(self) -> None:
        self.announcer = Announcer()
        self.started: Any = None  # by `state_dict`, for the next `iter()` to return
        self.progress: Progress | None = None
        self.counters: EpochCounters | None = None
        self._inspector = Inspector()
        self._claim: Claim | None = None
        self._resumption: resume.Resumption | None = None
        self._dataset_at_end = False  # by a loaded state; the next fresh epoch must not be empty
        self._iterators: weakref.WeakSet[Iterator] = weakref.WeakSet()

    def __reduce__(self) -> tuple[Any, ...]:
        return Engine, ()

    def pack(self, loader: DataLoader[Any], sending: bool = True) -> Payload:
        """Check and pickle what workers need."""
        if loader.num_workers:
            note_loader_use(running=sending)
        payload = self._inspector.pack(
            loading.roots(loader.dataset, loader.collate_fn, loader.worker_init_fn),
            sampler_parts(loader),
            pickling=loader.pickling,
            import_script=loader.import_script,
            copy_devices=sending,
        )
        for text in payload.warnings if sending else ():
            if self.announcer.is_new(text):
                warn(text)
        return payload

    def claim(self, loader: DataLoader[Any]) -> Claim:
        if self._claim is None or not self._claim.is_current:
            self._claim = Claim(loader.dataset)
        return self._claim

    def new_iterator(self, loader: DataLoader[Any]) -> Iterator:
        iterator: Iterator
        if loader.num_workers:
            iterator = ParallelIterator(loader, self, self._resumption)
        else:
            saved = self._resumption.state if self._resumption else None
            iterator = LocalIterator(loader, saved, self._dataset_at_end)
            self._dataset_at_end &= saved is not None
        self._resumption = None
        self._iterators.add(iterator)
        self.follow(iterator)
        return iterator

    def follow(self, iterator: Iterator) -> None:
        self.progress, self.counters = iterator.progress, iterator.counters

    def stats(self) -> Stats:
        return self.counters.stats() if self.counters else Stats()

    def state(self, loader: DataLoader[Any]) -> dict[str, Any]:
        if self._resumption:
            return copy.deepcopy(self._resumption.given)
        if self.progress is None:
            self.started = data.DataLoader.__iter__(loader)  # not a subclass's, which wraps it
        assert self.progress is not None
        return resume.save(loader, self.progress)

    def load_state(self, loader: DataLoader[Any], state: Mapping[str, Any]) -> None:
        self._resumption = None if state == {} else resume.Resumption(state, loader)
        self._dataset_at_end = bool(self._resumption and self._resumption.ends_dataset)
        self.started = self.progress = None

    def close(self) -> None:
        self.started = None
        for iterator in list(self._iterators):
            iterator.close()
        if self._claim and self._claim.is_current:
            self._claim.pool.close()
