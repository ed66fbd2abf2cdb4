"""All that safeloader keeps about one loader, from one epoch to the next.

The state is in a private attribute of the loader, whether that is safeloader's class or torch's.
Iterators refer to the state, and never to the loader. So, as in torch, dropping a loader frees it
even while one of its iterators is alive.
"""

from __future__ import annotations

import time
import weakref
from typing import Any

from torch.utils.data import DataLoader

from safeloader._batches.relay import Announcer
from safeloader._check.packing import present
from safeloader._check.sizes import Part, largest_parts
from safeloader._check.startup import Inspector, sampler_parts
from safeloader._compat import loading
from safeloader._device import resolve_device
from safeloader._engine.delivery import PayloadSender, share_libraries
from safeloader._engine.options import Options
from safeloader._engine.pool.pool import InitFunction, Needs, shared_pool
from safeloader._engine.resume.saved_state import Progress, Resumption
from safeloader._engine.stats import EpochCounters, Verification
from safeloader._engine.tuner import Tuner
from safeloader._errors import warn
from safeloader._snapshot.handles.descriptors import needs_spawning
from safeloader._snapshot.pickling.pickler import Payload
from safeloader._snapshot.pickling.store import PayloadCache
from safeloader._snapshot.program.script import note_loader_use
from safeloader._user_code import namespace_of

ATTRIBUTE = "_safeloader"


class LoaderState:
    """One loader's options, its current epoch, and what its earlier epochs have found out.

    A copy or a pickle of the loader gets a new state, which keeps only `place`.
    """

    def __init__(self, loader: Any, place: str | None) -> None:
        self.owner = weakref.ref(loader)
        self.options = Options()  # set again before each epoch, since they may have changed

        # How safeloader has come by the loader. `_loader.adoption` keeps these up to date.
        self.place = place  # the line that built it, which is recorded only for the summary
        self.is_built = False  # whether its constructor has finished
        self.is_adopted = False  # whether it is of torch's class, and has run on our engine
        self.is_foreign = False  # whether it has an engine of its own, neither torch's nor ours
        self.is_rebuilt = False  # whether a framework has built it from another loader

        # The current epoch, or the last.
        self.iterators: weakref.WeakSet[Any] = weakref.WeakSet()
        self.progress: Progress | None = None
        self.counters: EpochCounters | None = None

        # The next epoch.
        self.resumption: Resumption | None = None  # a loaded state, which it will carry on from
        self.dataset_at_end = False  # a loaded state has left the dataset at the end of an epoch
        self.epoch_seed: int | None = None  # with seeding="batch", its seed follows from this one

        # What earlier epochs have found out.
        self.announcer = Announcer()
        self.tuner: Tuner | None = None
        self.cannot_send = False  # with "auto": the dataset cannot be pickled, so no workers run
        self.worker_bytes: int | None = None  # the memory of one worker, if it has been measured
        self.verification = Verification()
        self.largest: tuple[Part, ...] = ()  # the largest things sent, if sending has been slow
        self._largest_of = 0  # the size of the pickle when `largest` was last measured
        self._to_measure: list[object] | None = None  # see `measure_parts`
        self._large_globals: list[tuple[str, int]] = []
        self._inspector = Inspector()
        self._shared_copy = PayloadCache()
        self._init = InitFunction()

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (self.place or "",)

    def warn_once(self, text: str, key: str | None = None) -> None:
        """Give a warning, unless this loader has already given this text or this `key`."""
        if self.announcer.is_new(key or text):
            warn(text)

    def pack(self, loader: DataLoader[Any], sending: bool) -> tuple[Payload, Needs]:
        """Check and pickle what workers need. Returns the payload, and the `Needs` for the pool.

        Unless `sending`, this is only a quick check, and the payload cannot be loaded.
        """
        options = self.options
        if options.workers_for(loader):
            note_loader_use(running=sending)
        payload = self._inspector.pack(
            loading.roots(loader.dataset, loader.collate_fn, loader.worker_init_fn),
            sampler_parts(loader),
            pickling=options.pickling,
            import_script=options.import_script,
            copy_devices=sending,
        )
        inits, reloads = self._init.marks(loader.worker_init_fn), shared_pool().count_reloads()
        fresh, shared = not options.reuse_workers, options.shares_imports()
        shared = shared and not needs_spawning(payload.at_start)
        return payload, Needs(payload.script, payload.at_start, inits, fresh, reloads, shared)

    def share(
        self, loader: DataLoader[Any], counters: EpochCounters
    ) -> tuple[PayloadSender, Needs]:
        """Put the dataset, as it is now, into shared memory for workers to load."""
        began = time.thread_time()
        payload, needs = self.pack(loader, sending=True)
        size = len(payload.data) + sum(size for _, size in payload.large_globals)
        counters.pickling, counters.pickled_bytes = time.thread_time() - began, size
        self._large_globals = payload.large_globals
        if counters.is_slow_to_send and abs(size - self._largest_of) > size / 4:
            left = [each.value for each in payload.left_behind]
            self._largest_of, self._to_measure = size, [*left, *payload.arrays.shared_owners]
        counters.shares_imports = needs.shared
        share_libraries(payload, needs)
        for text in payload.warnings:
            self.warn_once(text)
        sender = PayloadSender(payload, self._shared_copy, resolve_device(self.options.device))
        counters.dataset_bytes = sender.shared[0].size
        shared_pool().keep(self._shared_copy)
        shared_pool().begin_epoch(self, keeps_workers=loader.persistent_workers)
        return sender, needs

    def measure_parts(self, loader: DataLoader[Any]) -> None:
        """Find the largest parts of the pickled dataset, if `share` has asked, and set `largest`.

        This costs another pickling. So `share` asks only if pickling was slow, and asks again only
        if the pickle's size has changed by a quarter. It asks by setting `_to_measure` to the
        objects that were not pickled, which must not be counted.
        """
        not_pickled, self._to_measure = self._to_measure, None
        if not_pickled is not None:
            roots = present(loading.roots(loader.dataset, loader.collate_fn, loader.worker_init_fn))
            self.largest = largest_parts(roots, not_pickled, self._large_globals)

    def warn_of_slow_sending(self) -> None:
        """Warn once if sending the dataset was a large share of the last whole epoch."""
        whole = self.progress and (self.progress.ended or self.progress.cursor.exhausted)
        if whole and self.counters and (advice := self.counters.advice_on_sending()):
            self.warn_once(advice, key="slow sending")

    def close(self) -> None:
        """End the loader's iterators and its last workers, and free its shared copy."""
        for iterator in list(self.iterators):
            iterator.close()
        shared_pool().close(self)
        self._shared_copy.clear()


def existing_state(loader: Any) -> LoaderState | None:
    """The loader's state, or None if it has none yet."""
    found = namespace_of(loader).get(ATTRIBUTE)
    return found if isinstance(found, LoaderState) and found.owner() is loader else None


def state_of(loader: Any) -> LoaderState:
    """The loader's state, which is made on first use."""
    if (found := existing_state(loader)) is None:
        copied = namespace_of(loader).get(ATTRIBUTE)  # another loader's state, or its `place`
        found = LoaderState(loader, getattr(copied, "place", copied) or None)
        namespace_of(loader)[ATTRIBUTE] = found
    return found
