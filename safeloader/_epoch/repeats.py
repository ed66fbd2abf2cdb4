"""Notices two classic silent faults from what workers report: repeated draws, repeated streams."""

from __future__ import annotations

from safeloader._workers.messages import Sighting, WorkerConfig

WATCHED_EPOCHS = 3  # a peek at one batch may come before the first two real ones

_DRAWS = (
    "{path} is a random generator of the dataset's own, and gives the same draws in every {where}, "
    "since each worker gets a copy of it. torch's loader does the same. Fix: {fix}"
)
_FIX_FOR_MAP = (
    'pass seeding="batch", or seed it in worker_init_fn from get_worker_info().seed, or draw from '
    "the global generators."
)
_FIX_FOR_STREAM = (
    "seed it in __iter__ from info = get_worker_info(). Use info.seed for draws of each worker's "
    "own, and info.seed - info.id where all must draw alike, as for a shuffle that they share out."
)
_STREAM = (
    "Each of the {count} workers gives the same samples of this iterable dataset, so every sample "
    "comes {count} times. torch's loader does the same. Fix: in __iter__, take a share by "
    "torch.utils.data.get_worker_info().id, or set num_workers=1."
)


class Repeats:
    """One loader's record of sightings. It gives each kind of warning once."""

    def __init__(self) -> None:
        self._witnesses: dict[Sighting, set[tuple[int, int]]] = {}  # epoch and worker
        self._warned: set[bool] = set()
        self._epoch = 0

    def begin_epoch(self) -> bool:
        """Count an epoch with new copies of the dataset. Returns whether workers should report."""
        self._epoch += 1
        return self._epoch <= WATCHED_EPOCHS

    def note(self, sighting: Sighting, worker: int, config: WorkerConfig) -> list[str]:
        """The warning, if this sighting proves a fault."""
        witnesses = self._witnesses.setdefault(sighting, set())
        witnesses.add((self._epoch, worker))
        now = sum(epoch == self._epoch for epoch, _ in witnesses)
        is_stream = sighting.generator is None
        if is_stream in self._warned:
            return []
        if is_stream and now == config.num_workers:
            text = _STREAM.format(count=now)
        elif not is_stream and (now > 1 or (sighting.across_epochs and len(witnesses) > 1)):
            text = _DRAWS.format(
                path=sighting.generator,
                where="worker" if now > 1 else "epoch",
                fix=_FIX_FOR_STREAM if config.batching.iterable else _FIX_FOR_MAP,
            )
        else:
            return []
        self._warned.add(is_stream)
        return [text]
