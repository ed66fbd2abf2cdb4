"""What a worker does with each message."""

from __future__ import annotations

import pickle
import selectors
import socket
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import IterDataPipe, graph_settings

from safeloader._state.settings import rank_and_world_size
from safeloader._torch import loading
from safeloader._transport.arena import Arena
from safeloader._transport.channel import Channel
from safeloader._transport.collate import Collator
from safeloader._transport.encoding import Encoder, TokenPickler
from safeloader._transport.waiting import Waiter
from safeloader._workers import cuda_guard, failures, messages, randomness, relay
from safeloader._workers.entry import flush_output
from safeloader._workers.failures import Failure
from safeloader._workers.fetching import NO_BATCH, Fetcher, describe
from safeloader._workers.pacing import Pace
from safeloader._workers.status import (
    BATCH,
    CANCELLED,
    DROPPING,
    FETCHING,
    IDLE,
    IMPORTING,
    INITIALISING,
    LOADING,
    POSITION,
    SENDING,
    STAGE,
    Status,
)
from safeloader._workers.unloading import PayloadLoader, refer_to_trainers

_SCRIPT_ADVICE = (
    "\nWorkers import the script's top level, as spawn does. Fix: move that line under "
    '`if __name__ == "__main__":`, or pass import_script=False.'
)


def serve(end: socket.socket, status: Status, given: bytes) -> None:
    channel = Channel(end)
    server = _Server(channel.send, status.words, given)
    waiter = Waiter()
    waiter.selector.register(end, selectors.EVENT_READ)
    while True:
        status.words[STAGE] = IDLE
        waiter.wait(None)
        try:
            received = channel.receive()
        except EOFError:
            return server.drop(None)
        for message in received:
            if type(message) is messages.Drop or not status.words[CANCELLED]:
                _HANDLERS[type(message)](server, message)
            elif type(message) is messages.Task:
                server.recall(message.returned)


class _Server:
    role: messages.WorkerConfig

    def __init__(self, send: Callable[[object], None], words: memoryview, given: bytes) -> None:
        self._send = send
        self._words = words
        self._loader = PayloadLoader(given, words)
        self._arena = Arena(send)
        self._encoder = Encoder(self._arena, refer_to_trainers)
        self._dumps = TokenPickler(refer_to_trainers).dumps
        self._collate_fn_map = {**loading.collate_fn_map, **Collator(self._arena).functions()}
        loading.collate_fn_map.update(self._collate_fn_map)
        self._fetcher: Fetcher | None = None
        self._broken: Failure | None = None  # why there can be no batches
        self._pace = Pace(eager=False)
        self._replayable = True

    def load(self, message: messages.Load) -> None:
        self.role, self._broken = message.role, None
        try:
            contents = self._loader.load(message.delivery)
            relay.forward_to(self._send)
            self._initialise(contents)
            self._start(message.snapshot)
        except Exception as error:
            self._break(error)
        self._send(messages.Ready(time.time(), self._loader.sound, self._replayable))

    def _initialise(self, contents: dict[str, Any]) -> None:
        role, init = self.role, contents["worker_init_fn"]
        dataset = loading.wrapped(contents["dataset"])
        self._words[STAGE] = INITIALISING
        randomness.seed_worker(role.base_seed, role.worker_id)
        _seed_datapipe(dataset, role.shared_seed)
        seed = role.base_seed + role.worker_id
        loading.set_worker_info(
            id=role.worker_id, num_workers=role.num_workers, seed=seed, dataset=dataset
        )
        if dataset is not contents["dataset"]:  # a DataPipe
            rank, world_size = rank_and_world_size()
            loading.sharding_init_fn(init, world_size, rank, role.worker_id)
        elif init is not None:
            init(role.worker_id)
        self._fetcher = Fetcher(dataset, contents["collate_fn"], role.batching, self._words)

    def _start(self, snapshot: bytes | None) -> None:
        assert self._fetcher is not None
        saved = pickle.loads(snapshot) if snapshot else None
        if saved and "error" in saved:
            raise RuntimeError(f"the dataset's state could not be saved: {saved['error']}")
        self._fetcher.start(saved)
        stateful = self._fetcher.stateful
        self._pace = Pace(eager=stateful or self.role.snapshot_always)
        self._replayable = stateful or not self.role.batching.iterable

    def _break(self, error: Exception) -> None:
        advice = _SCRIPT_ADVICE if self._words[STAGE] == IMPORTING else ""
        failure = self._capture(error, None)
        self._broken = failure._replace(text=failure.text + advice)

    def _capture(self, error: Exception, indices: Any, position: int | None = None) -> Failure:
        stage, at = self._words[STAGE], self._words[POSITION]
        if position is not None:
            stage, at = FETCHING, position
        doing = describe(self.role.batching, stage, at, indices)
        return failures.capture(
            cuda_guard.explained(error), self.role.worker_id, doing, self._dumps
        )

    def recall(self, slots: list[int]) -> None:
        for slot in slots:
            self._arena.recall(slot)

    def task(self, task: messages.Task) -> None:
        began = time.perf_counter()
        self.recall(task.returned)
        self._words[BATCH] = task.number
        fetcher, failure = self._fetcher, self._broken
        payload, count, skipped, snapshot = None, 0, [], None
        if fetcher is None or failure is not None:
            exhausted = self.role.batching.iterable
        else:
            indices = None
            try:
                self._words[STAGE] = LOADING
                indices = pickle.loads(task.indices)
                payload = self._make_batch(fetcher, indices, task.number != messages.REPLAY)
            except Exception as error:
                failure = self._capture(error, indices)
            count, exhausted = fetcher.count, fetcher.ended
            skipped = [(at, self._capture(error, indices, at)) for at, error in fetcher.skipped]
            fetcher.samples, fetcher.skipped = None, []
            if task.number != messages.REPLAY and (
                exhausted or (self._replayable and self._pace.due())
            ):
                snapshot = self._snapshot(fetcher)
        if task.number != messages.REPLAY:
            outcome = payload, failure, exhausted, count, skipped, snapshot
            busy = time.perf_counter() - began
            self._send(messages.Done(task.number, *outcome, busy, self._arena.filled))

    def _make_batch(self, fetcher: Fetcher, indices: Any, wanted: bool) -> Any:
        batch = fetcher.fetch(indices)
        if batch is NO_BATCH or not wanted:
            return None
        self._words[STAGE] = SENDING
        try:
            self._encoder.begin(batch)
        except (OSError, MemoryError):
            raise
        except Exception as error:
            raise _explain(batch, fetcher, indices, error) from None
        batch = fetcher.samples = None
        return self._encoder.finish()

    def _snapshot(self, fetcher: Fetcher) -> bytes:
        """A dataset whose `state_dict` fails can still be iterated, only not resumed."""
        with self._pace.taking():
            try:
                return self._dumps(fetcher.snapshot())
            except Exception as error:
                return pickle.dumps({"error": failures.summarise(error)})

    def rewind(self, message: messages.Rewind) -> None:
        if message.new_memory:
            self._arena.abandon()
        snapshot = None
        if self._fetcher is not None:
            self._words[STAGE], self._broken = INITIALISING, None
            try:
                self._fetcher.stop()
                snapshot = self._snapshot(self._fetcher)
                _seed_datapipe(self._fetcher.dataset, message.shared_seed)
                self._start(None)
            except Exception as error:
                self._break(error)
        flush_output()
        self._send(messages.Rewound(snapshot))

    def drop(self, message: messages.Drop | None) -> None:
        self._words[STAGE], self._words[CANCELLED] = DROPPING, 0
        flush_output()
        self._fetcher = self._broken = None
        loading.set_worker_info()
        loading.collate_fn_map.clear()
        loading.collate_fn_map.update(self._collate_fn_map)
        self._loader.clear()
        if message is not None:
            self.recall(message.returned)
            if message.new_memory:
                self._arena.abandon()
            self._send(messages.Dropped())


_HANDLERS: dict[type, Callable[[_Server, Any], None]] = {
    messages.Load: _Server.load,
    messages.Task: _Server.task,
    messages.Rewind: _Server.rewind,
    messages.Drop: _Server.drop,
}


def _seed_datapipe(dataset: object, seed: int | None) -> None:
    if isinstance(dataset, IterDataPipe) and seed is not None:
        graph_settings.apply_random_seed(dataset, torch.Generator().manual_seed(seed))


def _explain(batch: object, fetcher: Fetcher, indices: Any, error: Exception) -> Exception:
    from safeloader._check.batches import explain_batch

    kept = None
    if not fetcher.batching.iterable:
        dropped = {at for at, _ in fetcher.skipped}
        every = indices if fetcher.batching.auto_collation else [indices]
        kept = [index for at, index in enumerate(every) if at not in dropped]
    samples = fetcher.samples if isinstance(fetcher.samples, list) else None
    return explain_batch(batch, samples, kept, error, fetcher.collate_fn)
