"""One epoch with `num_workers="auto"`: it times the loop for the tuner, and applies its choices."""

from __future__ import annotations

import threading
import time
from typing import Any

from torch.utils.data import DataLoader

from safeloader._epoch import limits
from safeloader._epoch.balancing import Balancer
from safeloader._epoch.context import LoaderContext, Source
from safeloader._epoch.group import WorkerGroup
from safeloader._epoch.in_trainer import TouchesCuda, TrainerFetcher, refusing_cuda
from safeloader._epoch.schedule import NOBODY, Task
from safeloader._epoch.stats import EpochCounters
from safeloader._epoch.tuner import Tuner
from safeloader._errors import PicklabilityError
from safeloader._workers.cpu_time import CpuShare
from safeloader._workers.messages import Done

_OBJECTS_FOR_A_PICKLE = 5  # bytes that a worker's objects take, for each byte of their pickle
_UNSENT = "the dataset cannot be sent to workers"


def tuner_for(loader: DataLoader[Any], context: LoaderContext) -> Tuner:
    """The loader's tuner. It lasts from epoch to epoch."""
    least = int(bool(loader.worker_init_fn or loader.timeout or context.needs_workers))
    if context.tuner is None or context.tuner.least != least:
        context.tuner = Tuner(context.options.workers_for(loader), least)
    return context.tuner


def send_if_needed(
    tuner: Tuner,
    context: LoaderContext,
    group: WorkerGroup,
    source: Source,
    counters: EpochCounters,
) -> None:
    """Send the dataset if the tuner wants workers. If that fails, try to do without them."""
    if tuner.count and group.sender is None and not context.cannot_send:
        try:
            group.send_dataset(source, counters)
        except PicklabilityError as error:
            if tuner.least:
                raise
            context.cannot_send = True
            group.notices.append(
                f'num_workers="auto" goes on without workers, since {_UNSENT}.\n{error}'
            )
    if context.cannot_send:
        tuner.count, tuner.reason = 0, _UNSENT


class Tuning:
    def __init__(
        self,
        loader: DataLoader[Any],
        context: LoaderContext,
        group: WorkerGroup,
        balancer: Balancer,
    ) -> None:
        self._context, self._group, self._balancer = context, group, balancer
        self._tuner = tuner_for(loader, context)
        self._source = context.source(loader)
        self._counters = group.counters
        self._fetcher: TrainerFetcher | None = None
        self._to_skip = 0  # batches that were made under the count before
        self._last = self._counters.began, 0, 0.0, 0.0
        self._first = True
        self._cpu = CpuShare()
        self._show()

    def help_out(self) -> bool:
        """Make a batch here, if no worker is there to take it. Returns whether anything changed."""
        group = self._group
        if self._balancer.for_trainer() is None:
            return False
        if self._balancer.workers:
            group.listen(0)  # one may have become ready
        if task := self._balancer.for_trainer():
            self._make_in_trainer(task)
            group.obey()
        return True

    def _make_in_trainer(self, task: Task) -> None:
        if threading.current_thread() is not threading.main_thread():
            return self._leave_to_workers()  # seeding it would disturb the main thread's draws
        began = time.perf_counter()
        self._cpu.begin(began)
        self._group.waiting = True  # the task stays in line
        try:
            done = self._make(task)
        except TouchesCuda:
            self._group.waiting = False
            return self._leave_to_workers()
        self._group.waiting = False
        self._balancer.on_result(NOBODY, task.number, done)
        if self._balancer.is_settled and not self._to_skip:
            window, busy = self._tuner.window, time.perf_counter() - began
            window.made += 1
            window.busy += busy
            window.cpu += self._cpu.end(began, busy)

    def _leave_to_workers(self) -> None:
        context, tuner = self._context, self._tuner
        context.needs_workers, context.cannot_send = True, False
        tuner.least, tuner.count = 1, max(1, tuner.count)
        send_if_needed(tuner, context, self._group, self._source, self._counters)
        self._balancer.keep_trainer_out()
        self._show()

    def _make(self, task: Task) -> Done:
        if self._fetcher is not None:
            return self._fetcher.make(task.number, task.indices)
        source, config = self._source, self._group.config
        fetcher = TrainerFetcher(source.dataset, source.collate_fn, config.batching)
        fetcher.start(config.base_seed)
        with self._context.opened.watching(source.dataset), refusing_cuda():
            done = fetcher.make(task.number, task.indices)
        self._fetcher = fetcher
        return done

    def note_batch(self, began: float) -> None:
        """Time the batch that is being handed out by a `next()` which was called at `began`."""
        counters, tuner = self._counters, self._tuner
        then, made, busy, cpu = self._last
        now = time.perf_counter()
        self._last = now, counters.made, counters.busy, counters.cpu
        first, self._first = self._first, False
        if not self._balancer.is_settled:
            return
        if self._to_skip:
            self._to_skip -= 1
            return
        window = tuner.window
        window.batches += 1
        window.seconds += now - then
        window.waited += now - (then if first else max(then, began))
        window.made += counters.made - made
        window.busy += counters.busy - busy
        window.cpu += counters.cpu - cpu
        if tuner.is_due():
            self._decide()

    def _decide(self) -> None:
        counters, tuner = self._counters, self._tuner
        each = limits.WORKER_BYTES + _OBJECTS_FOR_A_PICKLE * counters.pickled_bytes
        tuner.decide(limits.room_for_workers(each + max(counters.worker_bytes.values(), default=0)))
        send_if_needed(tuner, self._context, self._group, self._source, counters)
        count = max(tuner.count, int(not self._balancer.trainer_helps))
        if count != self._balancer.count:
            self._to_skip = self._balancer.rules.prefetch * max(count, self._balancer.count)
            self._balancer.resize(count)
        self._show()

    def _show(self) -> None:
        self._counters.workers = self._balancer.count
        self._counters.workers_reason = self._tuner.reason

    def close(self) -> None:
        if self._fetcher is not None:
            self._fetcher.fetcher.stop()
            self._context.opened.undo()  # for other loaders over this dataset
