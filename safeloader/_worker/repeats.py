"""Notices two silent faults: workers that draw alike, or that read the same stream.

Each worker gets a copy of the dataset. So a random generator on the dataset gives the same draws in
every worker, and an iterable dataset that does not shard itself gives every sample several times.

During a loader's first epochs, `GeneratorWatch` and `StreamWatch` run in each worker, and send
hashes of its random state and its samples. In the trainer, `Repeats` warns when two hashes are
equal.
"""

from __future__ import annotations

import copy
import hashlib
import io
import pickle
import random
from collections.abc import Callable
from typing import Any

import torch

from safeloader._snapshot.program.generators import near_generators
from safeloader._worker.batches import BatchMaker
from safeloader._worker.messages import Sighting, WorkerConfig
from safeloader._worker.seeding import get_states
from safeloader._worker.timing import thread_seconds

_MOST_GENERATORS = 32
_LAST_LOOK = 64  # the batch after which generators are no longer looked at
# How much of a generator's output, from its starting state, is searched for its present position.
_SEARCHED_BYTES = 1 << 18
_FIRST_SAMPLES = 32
_HASHING_SECONDS = 0.05  # after which only the first samples are hashed

Send = Callable[[object], None]


def _digest(value: object) -> bytes:
    file = io.BytesIO()
    _ContentPickler(file).dump(value)
    return hashlib.blake2b(file.getbuffer(), digest_size=16).digest()


class _ContentPickler(pickle.Pickler):
    """Pickles a value for hashing, and leaves out addresses, which differ by process."""

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, torch.Tensor):
            flat = obj.detach().as_subclass(torch.Tensor).contiguous().reshape(-1)
            return tuple, ((tuple(obj.shape), flat.view(torch.uint8).numpy().tobytes()),)
        if isinstance(obj, type) and "<locals>" in obj.__qualname__:
            return str, (obj.__qualname__,)
        return NotImplemented


class GeneratorWatch:
    """Reports a hash of each random generator that the dataset holds, once it has been drawn from.

    Draws are repeated if two workers arrive at the same state, or start from the same state and
    draw on from it. A generator that the dataset seeds for each sample or each worker does neither.
    """

    def __init__(self, maker: BatchMaker, send: Send) -> None:
        self._send = send
        self._batches = 0
        # A stream may well shuffle its shards alike in each worker, before its first sample.
        self._first_batch = 1 if maker.batching.iterable else 0
        roots = {"dataset": maker.dataset, "collate_fn": maker.collate_fn}
        found = near_generators(roots)
        self._live = {path: node.obj for path, node in [*found.items()][:_MOST_GENERATORS]}
        self._at_start = copy.deepcopy(self._live)
        self._marks = self._current_marks()

    def after_batch(self) -> None:
        """Look at the generators, after batch 1, 2, 4, 8 and so on."""
        self._batches += 1
        if not self._live or self._batches > _LAST_LOOK or self._batches.bit_count() > 1:
            return
        before, self._marks = self._marks, self._current_marks()
        for path, mark in self._marks.items():
            if mark != before[path] and self._batches > self._first_batch:
                live, at_start = self._live.pop(path), self._at_start.pop(path)
                self._send(Sighting(path, mark))
                origin = _digest(get_states([at_start]))
                # If the generator's next output lies in the stream from its starting state, it has
                # not been seeded again. Equal starting states then mean equal draws.
                if _output(copy.deepcopy(live), 128)[8:] in _output(at_start, _SEARCHED_BYTES):
                    self._send(Sighting(path, origin, across_epochs=True))

    def _current_marks(self) -> dict[str, bytes]:
        return {path: _digest(get_states([one])) for path, one in self._live.items()}


def _output(generator: Any, size: int) -> bytes:
    """The next `size` bytes of a generator's output, or a quarter as many for torch's."""
    if isinstance(generator, torch.Generator):
        blank = torch.empty(size // 4, dtype=torch.uint8, device="cpu")
        return blank.random_(generator=generator).numpy().tobytes()
    if isinstance(generator, random.Random):
        return generator.randbytes(size)
    return bytes(generator.bytes(size))


class StreamWatch:
    """Reports hashes of a worker's stream, so that the trainer can see if all workers read alike.

    One report covers the first samples. Another, at the stream's end, covers all the samples in any
    order. Hashing stops early if it takes too long.
    """

    def __init__(self, maker: BatchMaker, send: Send) -> None:
        self._maker, self._send = maker, send
        self._digests: list[bytes] = []
        self._spent = 0.0
        self._ended = False
        maker.on_sample = self._see

    def _see(self, sample: object) -> None:
        began = thread_seconds()
        try:
            self._digests.append(_digest(sample))
        except Exception:
            self._maker.on_sample = None
            return
        self._spent += thread_seconds() - began
        # Samples that are mostly equal to each other would prove nothing about sharding.
        if len(self._digests) == _FIRST_SAMPLES and 2 * len(set(self._digests)) > _FIRST_SAMPLES:
            self._send(Sighting(None, b"".join(self._digests)))
        if self._spent > _HASHING_SECONDS * (1 if len(self._digests) >= _FIRST_SAMPLES else 20):
            self._maker.on_sample = None

    def after_batch(self) -> None:
        maker = self._maker
        if not maker.ended or self._ended:
            return
        self._ended, count = True, maker.drawn - 1
        if count == len(self._digests) and len(set(self._digests)) > 1:
            self._send(Sighting(None, _digest(b"".join(sorted(self._digests)))))


WATCHED_EPOCHS = 3  # two real epochs, and perhaps a peek at one batch before them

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
    """Compares the hashes that one loader's workers report. It gives each kind of warning once."""

    def __init__(self) -> None:
        self._witnesses: dict[Sighting, set[tuple[int, int]]] = {}  # epoch and worker
        self._warned: set[bool] = set()
        self._epoch = 0

    def begin_epoch(self) -> bool:
        """Count an epoch with new copies of the dataset, and say whether workers should report."""
        self._epoch += 1
        return self._epoch <= WATCHED_EPOCHS

    def note(self, sighting: Sighting, worker: int, config: WorkerConfig) -> list[str]:
        """Record a worker's hash, and return a list with the warning that it calls for, if any."""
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
