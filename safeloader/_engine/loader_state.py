"""All that safeloader keeps about one loader, from one epoch to the next.

The state is in a private attribute of the loader, whether that is safeloader's class or torch's.
Epochs refer to the state, and never to the loader. So, as in torch, dropping a loader frees it
even while one of its iterators is alive.
"""

from __future__ import annotations

import copy
import weakref
from collections.abc import Mapping
from typing import Any

from torch.utils.data import DataLoader

from safeloader._batches.relay import Announcer
from safeloader._device import release_unused
from safeloader._engine.delivery import Shipper
from safeloader._engine.epoch import Epoch
from safeloader._engine.options import Options
from safeloader._engine.pool import shared_pool
from safeloader._engine.resume import Progress, Resumption, SavedState
from safeloader._engine.scheduling.tuner import Tuner
from safeloader._engine.stats import Figures, Stats, Verification
from safeloader._errors import warn
from safeloader._interrupts import without_interrupts
from safeloader._user_code import namespace_of

ATTRIBUTE = "_safeloader"

# All loaders share this, since a script or a framework may build several for one dataset.
_has_warned_of_sending = False


class LoaderState:
    """One loader's options, its current epoch, and what its earlier epochs have found out.

    `_loader` sets `options` and `place`, and `start.py` moves the state on to each new epoch.
    A copy or a pickle of the loader gets a new state, which keeps only `place`.
    """

    def __init__(self, loader: Any, place: str | None) -> None:
        self.owner = weakref.ref(loader)
        self.options = Options()  # set again before each epoch, since they may have changed
        self.place = place  # the lines that built the loader, which only the summary records

        # The current epoch, or the last.
        self.epochs: weakref.WeakSet[Epoch] = weakref.WeakSet()  # all whose iterators are alive
        self.progress: Progress | None = None
        self.figures: Figures | None = None

        # The next epoch.
        self.resumption: Resumption | None = None  # a loaded state, which it will carry on from
        self.dataset_at_end = False  # a loaded state has left the dataset at the end of an epoch
        self.epoch_seed: int | None = None  # with seeding="batch", its seed follows from this one

        # What earlier epochs have found out.
        self.announcer = Announcer()
        self.shipper = Shipper()
        self.verification = Verification()
        self.tuner: Tuner | None = None
        self.cannot_send = False  # with "auto": the dataset cannot be pickled, so no workers run
        self.worker_bytes: int | None = None  # the memory of one worker, if a group has measured it

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (self.place or "",)

    @property
    def saved(self) -> SavedState | None:
        """The loaded state that the next epoch carries on from, if there is one."""
        return self.resumption.state if self.resumption else None

    def follow(self, epoch: Epoch) -> None:
        """Make this the epoch that `stats` and `save` describe."""
        self.progress, self.figures = epoch.progress, epoch.figures
        self.epochs.add(epoch)

    def warn_once(self, text: str) -> None:
        """Give a warning, unless this loader has already given it."""
        if self.announcer.is_new(text):
            warn(text)

    def warn_of_slow_sending(self) -> None:
        """Warn, once in a process, if sending the dataset took much of the last whole epoch."""
        global _has_warned_of_sending
        whole = self.progress and (self.progress.ended or self.progress.cursor.exhausted)
        if whole and self.figures and self.figures.is_sending_costly and not _has_warned_of_sending:
            _has_warned_of_sending = True
            warn(self.figures.advice_on_sending())

    def stats(self) -> Stats:
        """The figures of the loader's current or last epoch."""
        return self.figures.stats() if self.figures else Stats()

    def save(self, loader: DataLoader[Any]) -> dict[str, Any] | None:
        """The loader's `state_dict`, or None if it has neither begun an epoch nor loaded one."""
        if self.resumption:
            return copy.deepcopy(self.resumption.given)
        return dict(self.progress.save(loader)) if self.progress else None

    def load(self, loader: DataLoader[Any], saved: Mapping[str, Any]) -> None:
        """Make the next epoch carry on from `saved`, or with an empty dict, start over."""
        resumption = None if saved == {} else Resumption(saved, loader, self.options)
        self.resumption, self.progress = resumption, None
        self.dataset_at_end = bool(resumption and resumption.ends_dataset)
        if resumption and resumption.epoch_seed is not None:
            self.epoch_seed = resumption.epoch_seed

    @without_interrupts
    def close(self) -> None:
        """End the loader's epochs and its last workers, and free its shared and pinned memory."""
        for epoch in list(self.epochs):
            epoch.close(keep_warm=False)
        shared_pool().close(self)
        self.shipper.release()
        release_unused()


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
