"""A worker's main loop, which answers each of the trainer's messages in turn.

`_Loop` holds what lasts as long as the process. `_Epochs` holds one dataset, from the `Load` that
brings it to the `Drop` that ends it. That is one epoch, or many for a persistent worker.

The trainer may abandon an epoch while tasks are still queued here. It then counts up a word in the
status page before it sends `Drop`. Until that `Drop` arrives, the loop skips every other message.
"""

from __future__ import annotations

import contextlib
import functools
import pickle
import selectors
import socket
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import IterDataPipe, graph_settings

from safeloader._batches import failures, messages, relay, replay, seeding
from safeloader._batches.batches import NO_BATCH, BatchMaker
from safeloader._batches.failures import Failure
from safeloader._batches.timing import CpuShare, Pace
from safeloader._compat import loading, processes
from safeloader._containers.shared_cache import take_usage
from safeloader._machine.ranks import rank_and_world_size
from safeloader._process import signals, status
from safeloader._process.debugging import save_coverage
from safeloader._process.output import Redirection
from safeloader._process.startup import flush_output
from safeloader._process.status import BATCH, DROPS_DONE, DROPS_SENT, STAGE, TASKS_BEGUN
from safeloader._snapshot.keeping.shelf import shelf
from safeloader._snapshot.pickling import unpacking
from safeloader._transport.channel import Channel, Waiter
from safeloader._transport.collate import Collator
from safeloader._transport.encoding import Encoder, TokenPickler
from safeloader._transport.slots import Arena
from safeloader._transport.tokens import reduce_copy
from safeloader._worker import cuda_guard
from safeloader._worker.loading import CleanlinessCheck, DatasetLoader, free_unused_data

_REPORTING_SECONDS = 1.0  # between two `CatchingUp` messages
_TIDYING_SECONDS = 1.0  # between two looks at whether kept data is still of use


def serve(end: socket.socket, words: memoryview, given: bytes) -> None:
    """Answer the trainer's messages until its end of the socket closes."""
    channel, waiter = Channel(end), Waiter()
    waiter.selector.register(end, selectors.EVENT_READ)
    loop = _Loop(channel, words, given)
    handlers: dict[type, Any] = {
        tuple: loop.task,
        messages.Prepare: loop.prepare,
        messages.Load: loop.load,
        messages.Rewind: loop.rewind,
        messages.Drop: loop.drop,
    }
    while True:
        words[STAGE] = status.IDLE
        while not waiter.wait(_TIDYING_SECONDS if loop.is_keeping_data() else None):
            free_unused_data()
        try:
            received = channel.receive()
        except EOFError:
            loop.let_go()
            return
        received.reverse()
        while received:  # a message must not outlive its handling: it may hold shared memory
            handlers[type(received[-1])](received.pop())


class _Loop:
    """Handles the trainer's messages, with one method for each kind."""

    def __init__(self, channel: Channel, words: memoryview, given: bytes) -> None:
        self._send = channel.send
        self._words = words
        self._loader = DatasetLoader(given, words)
        self._arena = Arena(self._send)
        self._encoder = Encoder(self._arena, reduce_copy)
        self._collate_fn_map = {**loading.collate_fn_map, **Collator(self._arena).functions()}
        loading.collate_fn_map.update(self._collate_fn_map)
        self._cleanliness = CleanlinessCheck()
        self._cpu = CpuShare()
        self._output = Redirection()
        self._epochs: _Epochs | None = None
        unpacking.compare = self._ask_trainer

    def _is_abandoned(self) -> bool:
        """Whether a `Drop` is on its way."""
        return self._words[DROPS_SENT] > self._words[DROPS_DONE]

    def is_keeping_data(self) -> bool:
        """Whether this worker has no dataset, but has kept some dataset's data."""
        return self._epochs is None and not shelf.is_empty()

    def prepare(self, message: messages.Prepare) -> None:
        relay.forward_to(self._send)
        self._loader.prepare(message)

    def load(self, message: messages.Load) -> None:
        self._words[STAGE] = status.LOADING
        self._output.follow(message.output)
        if self._is_abandoned():
            return
        signals.note_survived(message.config.survived_signals)
        epochs = self._epochs = _Epochs(message.config, self._encoder, self._words)
        refusal = None
        try:
            relay.forward_to(self._send)
            contents = self._loader.load(message.delivery)
            relay.forward_to(self._send)  # imports may have added handlers
            self._cleanliness.note_loaded(contents["dataset"])
            if not self._is_abandoned():
                self._catch_up(epochs.set_up(contents, message.log))
        except Exception as error:
            refusal = str(error) if isinstance(error, replay.StreamChangedError) else None
            epochs.fail(error)
        self._send(messages.Ready(time.time(), refusal))

    def _catch_up(self, replaying: Iterator[tuple[int, int]]) -> None:
        """Run a replay, and keep the trainer informed, unless it abandons the epoch."""
        self._words[BATCH], reported = messages.REPLAY, time.monotonic()
        for done, total in replaying:
            if self._is_abandoned():
                break
            if time.monotonic() > reported + _REPORTING_SECONDS:
                self._send(messages.CatchingUp(done, total))
                reported = time.monotonic()

    def task(self, task: messages.Task) -> None:
        """Make a batch and send it, unless the trainer has taken the task back."""
        number, indices, returned = task
        began, words = time.perf_counter(), self._words
        words[TASKS_BEGUN] = serial = words[TASKS_BEGUN] + 1
        self._recall(returned)
        if self._epochs is None or words[DROPS_SENT] > words[DROPS_DONE]:
            return
        if serial <= words[status.TASKS_REVOKED]:
            return self._send(messages.Returned(number, serial))
        words[BATCH] = number
        self._cpu.begin(began)
        done, snapshot = self._epochs.make(number, indices)
        busy = time.perf_counter() - began
        done = done._replace(
            batch=None if done.batch is NO_BATCH else done.batch,
            snapshot=snapshot,
            busy_seconds=busy,
            cpu_seconds=self._cpu.end(began, busy),
            shared_bytes=self._arena.filled,
            caches=take_usage(),
        )
        self._send(tuple(done))

    def rewind(self, message: messages.Rewind) -> None:
        self._output.follow(message.output)
        if self._epochs is not None and not self._is_abandoned():
            snapshot = self._epochs.rewind(message.config)
            flush_output()
            self._send(messages.Rewound(snapshot))

    def drop(self, message: messages.Drop) -> None:
        is_undone = self.let_go()
        self._recall(message.returned)
        self._words[DROPS_DONE] += 1
        # Check before undoing the redirection, which would change the files that are open.
        clean = is_undone and self._cleanliness.is_clean()
        self._output.undo()
        self._send(messages.Dropped(clean))

    def let_go(self) -> bool:
        """Forget the dataset, undo what loading it did, and return whether all was undone."""
        self._words[STAGE], is_undone = status.DROPPING, True
        if self._epochs is not None:
            self._epochs.stop()
            self._epochs = None
            loading.set_worker_info()
            loading.collate_fn_map.clear()
            loading.collate_fn_map.update(self._collate_fn_map)
            is_undone = self._loader.clear()
            save_coverage()
        flush_output()
        return is_undone

    def _ask_trainer(self, key: int, digest: bytes) -> bool:
        """Ask whether the trainer's large object has this fingerprint, and await the answer."""
        words = self._words
        words[status.ANSWER] = 0
        self._send(messages.Question(key, digest))
        while not (words[status.ANSWER] or self._is_abandoned()):
            time.sleep(0.002)
        return words[status.ANSWER] > 0

    def _recall(self, slots: list[int]) -> None:
        """Take back slots of shared memory that the trainer has finished with."""
        for slot in slots:
            self._arena.recall(slot)


_SCRIPT_ADVICE = (
    "\nWorkers import the script's top level, as spawn does. Fix: move that line under "
    '`if __name__ == "__main__":`, or pass import_script=False.'
)


class _Epochs:
    """Runs the epochs of one dataset.

    If setting it up fails, that error is the result of each batch.
    """

    def __init__(self, config: messages.WorkerConfig, encoder: Encoder, words: memoryview) -> None:
        self._config, self._encoder, self._words = config, encoder, words
        self._dumps = TokenPickler(reduce_copy).dumps
        self._maker: BatchMaker | None = None
        self._broken: Failure | None = None  # why there can be no batches
        self._pace: Pace | None = None  # None if snapshots in mid-epoch would be of no use

    def set_up(
        self, contents: dict[str, Any], log: messages.ReplayLog | None
    ) -> Iterator[tuple[int, int]]:
        """Become this worker and begin the epoch. Returns the replay of `log`, yet to be run."""
        config, words = self._config, self._words
        words[STAGE] = status.INITIALISING
        words[status.HAS_MANAGERS_LOCK] = processes.has_managers_lock_or_queue()
        dataset = become_worker(contents["dataset"], contents["worker_init_fn"], config)
        words[status.HAS_MANAGERS_LOCK] |= processes.has_managers_lock_or_queue()
        # Not a method, since the maker would then keep this object alive in a cycle.
        capture = functools.partial(_capture, config.worker_id, self._dumps)
        self._maker = BatchMaker(dataset, contents["collate_fn"], config.batching, words, capture)
        return replay.catch_up(self._maker, self._begin(self._maker, log))

    def _begin(self, maker: BatchMaker, log: messages.ReplayLog | None) -> messages.ReplayLog:
        """Start the maker's epoch, from the pickled `log` if there is one. See `replay.start`."""
        config = self._config
        log = log.converted(pickle.loads) if log else messages.ReplayLog()
        rest = replay.start(maker, config.base_seed, log, config.is_exact)
        has_use = maker.stateful or not config.batching.iterable
        eager = maker.stateful or config.snapshot_always
        self._pace = Pace(eager) if has_use and not config.batching.seeded else None
        return rest

    def fail(self, error: Exception) -> None:
        """Make `error` the result of every batch."""
        advice = _SCRIPT_ADVICE if self._words[STAGE] == status.IMPORTING else ""
        failure = self._failure(error)
        self._broken = failure._replace(text=failure.text + advice)

    def rewind(self, config: messages.WorkerConfig) -> bytes | None:
        """Begin the next epoch. Returns the snapshot from which a new worker could begin it too."""
        self._config, maker, snapshot = config, self._maker, None
        if maker is not None:
            self._words[STAGE], self._broken = status.INITIALISING, None
            try:
                self.stop()
                snapshot = None if config.batching.seeded else self._snapshot(maker)
                _seed_datapipe(maker.dataset, config.shared_seed)
                self._begin(maker, None)
            except Exception as error:
                self.fail(error)
        return snapshot

    def stop(self) -> None:
        if self._maker is not None:
            self._maker.stop()

    def make(self, number: int, pickled: bytes) -> tuple[messages.Done, bytes | None]:
        """Make and encode a batch from its pickled indices. Add a snapshot, if one is due."""
        maker, pace = self._maker, self._pace
        if maker is None or self._broken is not None:
            return messages.Done(number, None, self._broken, self._config.batching.iterable), None
        self._words[STAGE] = status.LOADING
        try:
            indices = pickle.loads(pickled)
        except Exception as error:
            return messages.Done(number, None, self._failure(error), maker.ended), None
        done = maker.make(number, indices, number != self._config.unthreaded, self._encode)
        return done, self._snapshot(maker) if maker.ended or (pace and pace.due()) else None

    def _encode(self, held: list[Any], indices: Any) -> Any:
        """Put the batch in `held` into shared memory, and return the description to send."""
        assert self._maker is not None
        self._words[STAGE] = status.SENDING
        try:
            self._encoder.begin(held[0])
        except (OSError, MemoryError):
            raise
        except Exception as error:
            raise _explain(held[0], self._maker, indices, error) from None
        # Between the two steps we let go of the batch. The encoder then sees which of its slots
        # the user's code still refers to, and sends copies of those.
        held.clear()
        self._maker.samples = None
        return self._encoder.finish()

    def _snapshot(self, maker: BatchMaker) -> bytes:
        """Pickle the state of the dataset and of the global generators.

        If the dataset's `state_dict` fails, the error is pickled instead. The epoch can go on, and
        only resuming it fails.
        """
        try:
            maker.generators()  # the search is made once, so it must not count as a snapshot's cost
            with self._pace.taking() if self._pace else contextlib.nullcontext():
                return self._dumps({"random": seeding.get_states(), **maker.snapshot()})
        except Exception as error:
            return pickle.dumps({"error": failures.summarise(error)})

    def _failure(self, error: Exception) -> Failure:
        return _capture(
            self._config.worker_id, self._dumps, error, status.DOING[self._words[STAGE]]
        )


def become_worker(given: Any, init: Any, config: messages.WorkerConfig) -> Any:
    """Seed the generators and run `worker_init_fn`, in torch's order. Returns the dataset."""
    dataset = loading.wrapped(given)
    seeding.seed_worker(config.base_seed, config.worker_id)
    _seed_datapipe(dataset, config.shared_seed)
    seed = config.base_seed + config.worker_id
    loading.set_worker_info(
        id=config.worker_id, num_workers=config.num_workers, seed=seed, dataset=dataset
    )
    if dataset is not given:  # a DataPipe
        rank, world_size = rank_and_world_size()
        loading.sharding_init_fn(init, world_size, rank, config.worker_id)
    elif init is not None:
        init(config.worker_id)
    return dataset


def _capture(
    worker_id: int, dumps: Callable[[object], bytes], error: Exception, doing: str
) -> Failure:
    return failures.capture(cuda_guard.explained(error), worker_id, doing, dumps)


def _seed_datapipe(dataset: object, seed: int | None) -> None:
    if isinstance(dataset, IterDataPipe) and seed is not None:
        graph_settings.apply_random_seed(dataset, torch.Generator().manual_seed(seed))


def _explain(batch: object, maker: BatchMaker, indices: Any, error: Exception) -> Exception:
    """Turn an error from pickling a batch into an error that names the sample and field."""
    from safeloader._check.batches import explain_batch  # most workers never need it

    kept = None
    if not maker.batching.iterable:
        dropped = {at for at, _ in maker.skipped}
        every = indices if maker.batching.auto_collation else [indices]
        kept = [index for at, index in enumerate(every) if at not in dropped]
    samples = maker.samples if isinstance(maker.samples, list) else None
    return explain_batch(batch, samples, kept, error, maker.collate_fn)
