"""The iterator of a loader with workers."""

from __future__ import annotations

import pickle
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from safeloader._device import resolve_device
from safeloader._epoch.crew import Crew, Lost
from safeloader._epoch.cursor import END, Refused, SamplerCursor, generators_of
from safeloader._epoch.iterator import Iterator
from safeloader._epoch.listener import Listener, StagingListener
from safeloader._epoch.progress import Progress, ReplayLog
from safeloader._epoch.resume import Resumption, wanted_batches
from safeloader._epoch.schedule import Schedule, Task
from safeloader._epoch.stats import EpochCounters
from safeloader._errors import warn
from safeloader._workers import messages, randomness
from safeloader._workers.failures import noted
from safeloader._workers.fetching import NO_BATCH, index_at, show
from safeloader._workers.sender import PayloadSender
from safeloader._workers.worker import Arrival, close_all

if TYPE_CHECKING:
    from safeloader._epoch.engine import Engine
    from safeloader._loader import DataLoader

STALL_SECONDS = 300.0
_TICK = 1.0
_LAST_BATCHES_SECONDS = 5.0  # for which batches before a lost one are still waited for


class ParallelIterator(Iterator):
    _crew: Crew

    def __init__(
        self, loader: DataLoader[Any], engine: Engine, resumption: Resumption | None
    ) -> None:
        if not loader.prefetch_factor:
            raise AssertionError("prefetch_factor must be at least 1 when there are workers.")
        self._prefetch, self._in_order = loader.prefetch_factor, loader.in_order
        self._engine = weakref.ref(engine)
        self._announcer = engine.announcer
        self._read_batching(loader)
        self.counters = EpochCounters(loader.num_workers)
        # After a load, Lightning calls `iter` first and `set_epoch` second.
        self._held_back = resumption is not None and resumption.given["finished"]
        if resumption is None or resumption.state is None:
            super().__init__(loader)
            self._start(loader, None)
            return
        with randomness.undisturbed(), randomness.undisturbed([*generators_of(loader).values()]):
            super().__init__(loader)
        self._base_seed = resumption.state["base_seed"]
        if resumption.state["finished"]:
            self._launch(loader)
            self._begin(loader, SamplerCursor(loader), resumption.state, resumption.found)
            self._reset(loader)
        else:
            self._start(loader, resumption.state)

    def _start(self, loader: DataLoader[Any], saved: dict[str, Any] | None) -> None:
        self._launch(loader)
        callers, found = randomness.get_states() if saved else [], {}
        shared_seed = self._shared_seed
        order = self._new_order(loader, saved)
        self._shared_seed = shared_seed  # torch draws another here, but its workers get the first
        if saved:
            with order.catching_up(saved["position"], wanted_batches(saved)) as found:
                pass
            if not order.uses_global_generators:
                randomness.set_states(callers)
        self._begin(loader, order, saved, found)
        self._guarded(self._fill)

    def _new_order(
        self, loader: DataLoader[Any], saved: dict[str, Any] | None = None
    ) -> SamplerCursor:
        order = SamplerCursor(loader, saved["order"] if saved else None)
        super()._reset(loader)
        order.attach(self._sampler_iter)
        return order

    def _launch(self, loader: DataLoader[Any]) -> None:
        engine = self._engine()
        assert engine is not None
        payload = engine.pack(loader)
        self.counters.pickling = time.perf_counter() - self.counters.began
        claim = engine.claim(loader)
        workers = claim.pool.acquire(self._num_workers, payload, warm=loader.reuse_workers)
        try:
            sender = PayloadSender(payload, claim.pool.cache, resolve_device(loader.device))
        except BaseException:
            close_all(workers)
            raise
        blank = (
            [None] * loader.batch_size if loader.batch_size and self._batching.iterable else None
        )
        self._crew = Crew(claim, workers, sender, pickle.dumps(blank))
        self._failure, self._loaded = None, False
        self._finalizer = weakref.finalize(self, self._crew.close, loader.reuse_workers)
        self._finalizer.atexit = False

    def _begin(
        self,
        loader: DataLoader[Any],
        order: SamplerCursor,
        saved: dict[str, Any] | None = None,
        found: dict[int, Any] | None = None,
    ) -> None:
        """Lay out an epoch, for new workers or for persistent ones that have been rewound."""
        crew, batching, base_seed = self._crew, self._batching, int(self._base_seed)
        lanes = crew.lanes if self._loaded else [ReplayLog() for _ in range(self._num_workers)]
        shared_seed = saved["shared_seed"] if saved else self._shared_seed
        progress = self.progress = Progress(order, batching.iterable, base_seed, shared_seed, lanes)
        self._late: deque[tuple[int, Any]] = deque()
        if saved:
            self._carry_on(saved, found or {})
        self._next_number = progress.position
        schedule = Schedule(len(lanes), self._prefetch, self._in_order, progress.next_worker)
        for at, lane in enumerate(lanes):
            if lane.ended:
                schedule.retire(at)
        self._stager = self._make_stager(loader)
        listener = StagingListener(self._stager) if self._stager else Listener()
        role = messages.WorkerConfig(
            0, len(lanes), base_seed, shared_seed, batching, order.is_stateful
        )
        crew.begin(role, schedule, progress, listener, self.counters, loader.max_restarts)
        if not self._loaded:
            self._loaded = True
            self._guarded(crew.load)

    def _carry_on(self, saved: dict[str, Any], found: dict[int, Any]) -> None:
        self.progress.carry_on(saved)
        self._num_yielded = saved["batches"]
        self._late.extend((number, found[number]) for number in saved["missing"] if number in found)
        dumps = self._crew.sender.dumps
        for lane, state in zip(self.progress.lanes, saved["lanes"], strict=False):
            lane.snapshot = state["snapshot"] and dumps(state["snapshot"])
            lane.since = {n: dumps(found[n]) for n in state["since"] if n in found}
            lane.streamed, lane.ended = state["streamed"], state["ended"]

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        """Start the next epoch of persistent workers."""
        self.counters = EpochCounters(self._num_workers)
        crew = self._crew
        if crew.closed or crew.lost or crew.is_inherited:
            self._release()
            super().__init__(loader)
            self._start(loader, None)
        else:
            self._rewind(loader)
        if engine := self._engine():
            engine.follow(self)

    def _rewind(self, loader: DataLoader[Any]) -> None:
        self.progress.order.close()
        crew, order = self._crew, self._new_order(loader)
        crew.count_in(self.counters, loader.max_restarts)
        try:
            crew.rewind(self._shared_seed)
            self._wait_until(lambda: not crew.rewinding or crew.lost)
            if crew.lost:
                raise crew.lost.error
            self._begin(loader, order)
        except BaseException as error:
            self._abort(error)
            raise
        self.counters.ready = time.perf_counter()
        self._guarded(self._fill)

    def _fill(self) -> None:
        crew = self._crew
        while not self._held_back and (worker := crew.schedule.free_worker()) is not None:
            if self._late:
                number, indices = self._late.popleft()
            elif (indices := self.progress.order.draw()) is END:
                return
            else:
                number, self._next_number = self._next_number, self._next_number + 1
            task = Task(number, worker, indices)
            crew.schedule.add(task)
            message = indices if type(indices) is Refused else self._pickle(indices)
            if type(message) is bytes:
                crew.send(task, message)
            else:
                crew.schedule.finish(number, message)

    def _pickle(self, indices: Any) -> bytes | Refused:
        try:
            return self._crew.sender.dumps(indices)
        except Exception as error:
            refusal = pickle.PicklingError(
                f"The sampler gave {show(indices)}, which cannot be sent to a worker: {error}. "
                "Fix: make it yield plain values, such as integers, strings or tuples of them."
            )
            refusal.__cause__ = error
            return Refused(refusal)

    def _next_batch(self) -> Any:
        crew, batch = self._crew, NO_BATCH
        if crew.is_inherited:
            raise RuntimeError(
                "This iterator belongs to the process that this one was forked from. "
                "Fix: call iter(loader) here."
            )
        if self._held_back:
            self._held_back = False
            self._guarded(self._fill)
        while batch is NO_BATCH:
            if not crew.schedule.open:
                self._raise_if_failed()  # closing empties the schedule too
                self.progress.ended = True
                self._release_if_spent()
                raise StopIteration
            task = self._wait_until(crew.schedule.take)
            if type(task.result) is Lost:
                self._abort(task.result.error)
                raise task.result.error
            self._guarded(self._advance, task)
            try:
                batch = self._open(task)
            finally:
                self._release_if_spent()
        return batch

    def _advance(self, task: Task) -> None:
        done = task.result.done if type(task.result) is Arrival else None
        self.progress.hand_out(task, done)
        if done and done.exhausted:
            self._crew.schedule.retire(task.worker)
        self._fill()

    def _open(self, task: Task) -> Any:
        result, task.result = task.result, None
        if type(result) is Refused:
            raise result.error
        done, batch, error = result
        if done.payload is None:
            batch = NO_BATCH
        elif self._stager and error is None:
            batch = self._stager.claim(batch)
        for position, failure in done.skipped:
            index = index_at(self._batching, position, task.indices)
            self._skip(index, failure.summary, failure.exception)
        if done.failure:
            raise done.failure.exception(self._over_limit())
        if error:
            raise noted(error, f"The DataLoader was receiving indices {show(task.indices)}.")
        self.counters.samples += done.samples
        return batch

    def _wait_until(self, condition: Callable[[], Any]) -> Any:
        crew = self._crew
        heard = counted = time.monotonic()
        warned = False
        while True:
            while crew.notices:
                self._announce(crew.notices.popleft())
            if outcome := condition():
                return outcome
            if self._guarded(crew.listen, min(_TICK, self._timeout / 4 or _TICK)):
                heard = counted = time.monotonic()
                continue
            self._raise_if_failed()
            now = time.monotonic()
            if crew.lost and now - heard > _LAST_BATCHES_SECONDS:
                self._abort(crew.lost.error)
                raise crew.lost.error
            if self._timeout and now - heard < STALL_SECONDS and crew.is_starting():
                counted = now
            if self._timeout and now - counted > self._timeout:
                raise RuntimeError(
                    f"DataLoader timed out after {self._timeout} seconds.\n{crew.stacks()}\n"
                    "Fix: find what holds that line up, or raise timeout."
                )
            if now - heard > STALL_SECONDS and not (warned or self._timeout):
                warned = True
                warn(
                    f"The DataLoader has had no batch for {now - heard:.0f} seconds.\n"
                    f"{crew.stacks()}\nIt goes on waiting. Pass timeout= to make this an error."
                )

    def _announce(self, notice: Any) -> None:
        if isinstance(notice, str):
            warn(notice)
        else:
            self._announcer.announce(notice)

    def _guarded(self, step: Callable[..., Any], *arguments: Any) -> Any:
        """An interrupt in the middle of a step could lose a message, so it ends the epoch."""
        try:
            return step(*arguments)
        except BaseException as error:
            if isinstance(error, Exception):
                self._raise_if_ended_from_outside()
            if not self._crew.listener.waiting:
                self._abort(error)
            self._crew.listener.waiting = False
            raise

    def _raise_if_ended_from_outside(self) -> None:
        """A step breaks in any way when another thread, or a signal handler, ends the workers."""
        if self._crew.was_ended_at_exit:
            if threading.current_thread().daemon:
                raise SystemExit  # a thread that prefetches ends without a traceback
            self._fail(
                RuntimeError(
                    "This iterator's workers have ended, because the program is exiting. "
                    "Fix: call iter(loader) to start a new epoch."
                )
            )
        self._raise_if_failed()

    def _abort(self, error: BaseException) -> None:
        self._fail(error)
        self._crew.close(keep_warm=False)
        self._release()

    def _release_if_spent(self) -> None:
        """Frameworks start the next epoch without asking this one for its end."""
        crew = self._crew
        if not (self._persistent_workers or crew.schedule.open):
            self._release()

    def _release(self) -> None:
        self._finalizer()
        if self._stager:
            self._stager.close()
