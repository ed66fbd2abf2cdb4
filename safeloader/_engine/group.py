"""Connects a scheduler to real workers: it carries out the commands, and reports the events.

The group borrows its workers from the pool, and gives them back when it is closed. It learns of a
death when a worker's socket ends. The functions at the end of this file then read that worker's
status page and stack dump, to say what it was doing. They do the same for a worker that is stuck.
"""

from __future__ import annotations

import functools
import os
import pickle
import re
import selectors
import signal
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

from torch.utils.data import DataLoader

from safeloader._batches import messages
from safeloader._batches.batches import NO_BATCH, describe, show
from safeloader._batches.failures import LocalFailure
from safeloader._batches.messages import REPLAY, Batching
from safeloader._batches.replay import SlowReplayNotice
from safeloader._compat.forked import LOST_EXIT_CODE
from safeloader._engine import limits, start_costs
from safeloader._engine.delivery import PayloadSender
from safeloader._engine.iterator import outside_inference_mode
from safeloader._engine.loader_state import LoaderState
from safeloader._engine.pool.pool import Loan, Needs, shared_pool
from safeloader._engine.pool.process import Died, Worker, close_all
from safeloader._engine.resume.cursor import SamplerCursor
from safeloader._engine.scheduler import (
    Command,
    Death,
    Release,
    Revoke,
    Rewind,
    Scheduler,
    Silence,
    Start,
    Task,
    Warn,
    WorkerState,
)
from safeloader._engine.stats import EpochCounters
from safeloader._errors import warn
from safeloader._interrupts import raise_if_from_handler, with_cleanup
from safeloader._machine.resources import private_bytes
from safeloader._process.status import (
    ANSWER,
    BATCH,
    DOING,
    DROPPING,
    FETCHING,
    HAS_MANAGERS_LOCK,
    IDLE,
    INITIALISING,
    POSITION,
    STAGE,
    positions,
)
from safeloader._snapshot.handles.spawning import is_spawn_only
from safeloader._transport.channel import Waiter
from safeloader._user_code import is_user_file

_MEASURING_SECONDS = 60.0  # the longest wait for the first worker, to see how much memory it takes
_SHARED_LOCK = (
    "It is not replaced, whatever max_restarts says, since it shared a lock or a queue with other "
    "processes. It may have left the lock held, or taken samples from the queue."
)


class WorkerGroup:
    """The workers of one iterator.

    The iterator sets `config`, `counters` and `cursor` for each epoch. `notices` holds the warnings
    and log records that are waiting for `announce`.
    """

    config: messages.WorkerConfig
    counters: EpochCounters

    def __init__(self, scheduler: Scheduler, state: LoaderState) -> None:
        self.scheduler = scheduler
        self.notices: deque[Any] = deque()
        self.sender: PayloadSender | None = None
        self._waiting = False  # true only where an interrupt would lose nothing
        self.closed = False
        self.cursor: SamplerCursor | None = None  # the epoch's, which ends with its workers
        self._state = state
        self._loan = Loan(state)
        self._workers: dict[int, Worker] = {}
        self._needs: Needs | None = None
        self._replay_notice: SlowReplayNotice | None = None
        self._has_room = False  # whether the memory for its workers has been checked
        self._waiter = Waiter()
        self._pid = os.getpid()

    def send_dataset(self, loader: DataLoader[Any], counters: EpochCounters) -> None:
        """Pickle the dataset as it is now, for every worker that this group will start."""
        self.sender, self._needs = self._state.share(loader, counters)

    @property
    def shares_lock(self) -> bool:
        """Whether workers are given a lock, queue or value of `multiprocessing`."""
        return self._needs is not None and any(is_spawn_only(type(x)) for x in self._needs.at_start)

    @property
    def is_inherited(self) -> bool:
        """Whether this process is a forked child of the process that made the group."""
        return self._pid != os.getpid()

    @property
    def was_ended_at_exit(self) -> bool:
        """Whether the workers were ended because the program is exiting."""
        return not self.closed and any(worker.ended_at_exit for worker in self._workers.values())

    def was_waiting(self) -> bool:
        """Whether the exception being handled was raised while the group was waiting or warning.

        No message is half handled at such a time, so the epoch can go on. The call resets the flag.
        """
        waiting, self._waiting = self._waiting, False
        return waiting

    def pickle_indices(self, task: Task) -> None:
        """Pickle a task's indices as its message. If that fails, the error becomes its result."""
        assert self.sender is not None
        try:
            task.message = self.sender.dumps(task.indices)
        except Exception as error:
            raise_if_from_handler(error)
            refusal = pickle.PicklingError(
                f"The sampler gave {show(task.indices)}, which cannot be sent to a worker: {error}."
                " Fix: make it yield plain values, such as integers, strings or tuples of them."
            )
            refusal.__cause__ = error
            task.result = messages.Done(task.number, NO_BATCH, LocalFailure(refusal))

    def obey(self) -> None:
        """Carry out the scheduler's commands."""
        waiting = self.scheduler.commands
        while waiting:
            command = waiting.popleft()
            if type(command) is not Task:
                self._carry_out(command)
            else:
                assert command.message is not None
                self._workers[command.worker].send_task(command.number, command.message)

    def _carry_out(self, command: Command) -> None:
        match command:
            case Start():
                self._start(command)
            case Rewind(worker):
                config = self.config._replace(worker_id=worker)
                self._workers[worker].begin_epoch(messages.Rewind(config))
            case Revoke(worker):
                self.scheduler.on_revoked(worker, self._workers[worker].revoke())
            case Release(worker):
                self.counters.worker_bytes.pop(worker, None)
                self._give_back([self._forget(worker)])
            case Warn(text):
                self.counters.restarts = self.scheduler.restarts
                self.notices.append(text)

    def _start(self, command: Start) -> None:
        """Borrow a process for a worker, and send it the dataset."""
        assert self.sender is not None and self._needs is not None
        at, pool = command.worker, shared_pool()
        if at in self._workers:
            close_all([self._forget(at)])
        to_come = sum(type(other) is Start for other in self.scheduler.commands)
        check_room = functools.partial(self._check_room, to_come + 1)
        worker = self._workers[at] = pool.acquire(self._loan, self._needs, to_come, check_room)
        self._waiter.selector.register(worker.channel.socket, selectors.EVENT_READ, (at, worker))
        warm = worker.has_served
        config = self.config._replace(worker_id=at, unthreaded=command.fatal_batch)
        worker.begin_epoch(messages.Load(self.sender.delivery, config, command.log))
        self.scheduler.on_started(at, warm)

    def _check_room(self, missing: int) -> None:
        """Raise OSError if `missing` more workers plainly cannot fit into memory.

        The check is made once, after the group's first worker has started. If the answer is in
        doubt, it waits until that worker has loaded the dataset, and measures the worker's memory.
        """
        state = self._state
        if self._has_room or not self._workers:
            return
        self._has_room = True
        if state.worker_bytes is None:
            if limits.surely_fit(missing):
                return
            first = next(iter(self._workers.values()))
            first.await_message(_MEASURING_SECONDS)
            state.worker_bytes = private_bytes(first.pid) or limits.LEAST_WORKER_BYTES
        wanted, shared = len(self._workers) + missing, state.options.shares_imports()
        limits.require_room(missing, wanted, state.worker_bytes, shared)

    def _forget(self, at: int) -> Worker:
        worker = self._workers.pop(at)
        if worker.channel.socket in self._waiter.selector.get_map():
            self._waiter.selector.unregister(worker.channel.socket)
        return worker

    def listen(self, timeout: float) -> bool:
        """Wait up to `timeout` seconds for messages, and pass them to the scheduler.

        Returns whether any message showed progress. A batch does, for example, and a log record
        does not.
        """
        self._waiting = True
        ready = self._waiter.wait(timeout) if timeout else self._waiter.selector.select(0)
        self._waiting = False
        if self.closed:  # by another thread
            return False
        advanced, counters, scheduler = False, self.counters, self.scheduler
        for key, _ in ready:
            at, worker = key.data
            if worker not in self._workers.values():  # an earlier message has let it go
                continue
            for message in outside_inference_mode(worker.receive):
                if type(message) is messages.Done:
                    counters.made += 1
                    counters.busy += message.busy_seconds
                    counters.cpu += message.cpu_seconds
                    counters.worker_bytes[at] = message.shared_bytes
                    if message.caches:
                        counters.note_caches(message.caches)
                    scheduler.on_result(at, message.number, message)
                    advanced = True
                else:
                    advanced |= self._hear(at, message)
            if scheduler.commands:
                self.obey()
        if timeout and not ready:  # a death need not close the socket, if the worker had forked
            for worker in self._workers.values():
                worker.notice_death()
        return advanced

    def _hear(self, at: int, message: Any) -> bool:
        """Handle any message but a batch, and return whether it was progress."""
        scheduler = self.scheduler
        self.obey()  # what an earlier message has led to
        if at not in scheduler.workers:
            return False
        match message:
            case messages.Ready():
                self._note_ready(self._workers[at], message.time)
                self._replay_notice = None
                if message.refusal:
                    text = f"DataLoader worker {at} cannot carry on."
                    scheduler.on_death(at, Death(text, obstacle=message.refusal))
                else:
                    scheduler.on_ready(at)
            case messages.CatchingUp(done, total):
                self._replay_notice = self._replay_notice or SlowReplayNotice()
                self.notices += filter(None, [self._replay_notice.text(done, total)])
            case messages.Rewound(snapshot):
                scheduler.on_rewound(at, snapshot)
            case messages.Returned(number):
                scheduler.on_returned(at, number)
            case Died():
                worker, tasks = self._workers[at], scheduler.queue.unfinished(at)
                self._waiter.selector.unregister(worker.channel.socket)
                death = _death_of(worker, at, self.config.batching, tasks)
                if self.shares_lock or worker.status.words[HAS_MANAGERS_LOCK]:
                    death = death._replace(obstacle=_SHARED_LOCK)
                scheduler.on_death(at, death)
            case messages.Question(key, fingerprint) if self.sender:
                is_equal = self.sender.kept.matches(key, fingerprint)
                self._workers[at].status.words[ANSWER] = 1 if is_equal else -1
            case _:
                self.notices.append(message)
                return False
        return True

    def _note_ready(self, worker: Worker, clock_time: float) -> None:
        """Count a worker's start-up time. For its first dataset, also measure its memory."""
        counters = self.counters
        before = max(counters.ready, counters.began + counters.pickling)
        counters.note_ready(clock_time)
        if not worker.private_bytes:
            worker.private_bytes = private_bytes(worker.pid) or limits.WORKER_BYTES
            if not worker.is_forked:
                start_costs.note_spawning(max(0.0, counters.ready - before))
        counters.private_bytes = max(counters.private_bytes, worker.private_bytes)
        counters.spawned_bytes = shared_pool().spawned_bytes()

    def announce(self) -> None:
        """Issue the warnings and log records that are waiting in `notices`.

        If a filter turns such a warning into an error, that error does not end the epoch.
        """
        self._waiting = True
        while self.notices:
            if isinstance(notice := self.notices.popleft(), str):
                warn(notice)
            else:
                self._state.announcer.announce(notice)
        self._waiting = False

    def note_silence(self) -> None:
        """Tell the scheduler that a wait has brought nothing, and raise or warn as it decides."""
        scheduler = self.scheduler
        starting = any(self._is_starting(at) for at in scheduler.awaited())
        verdict = scheduler.on_silence(time.monotonic(), starting)
        self.obey()
        if verdict is Silence.GIVE_UP and scheduler.lost:
            raise scheduler.lost.error
        self._waiting = True
        if verdict is Silence.TIMED_OUT:
            raise RuntimeError(
                f"DataLoader timed out after {scheduler.rules.timeout} seconds.\n{self._stacks()}"
                "\nFix: find what holds that line up, or raise timeout."
            )
        if verdict is Silence.STALLED:
            warn(
                f"The DataLoader has had no batch for {scheduler.stall_seconds:.0f} seconds.\n"
                f"{self._stacks()}\nIt goes on waiting. Pass timeout= to make this an error."
            )
        self._waiting = False

    def _is_starting(self, at: int) -> bool:
        """Whether this worker is still importing, loading or replaying."""
        worker = self._workers[at]
        if worker.stage >= FETCHING:
            return worker.status.words[BATCH] == REPLAY
        is_ready = self.scheduler.workers[at].state is WorkerState.READY
        return not is_ready and worker.stage < INITIALISING and worker.stage != DROPPING

    def _stacks(self) -> str:
        """Describe what each awaited worker is doing, with its stack."""
        stuck = [(at, self._workers[at], tasks) for at, tasks in self.scheduler.awaited().items()]
        return _stacks_of(stuck, self.config.batching)

    def close(self, keep_warm: bool = True) -> None:
        """End the epoch.

        With `keep_warm` the workers go back to the pool, and otherwise they are ended.
        """
        if not self.closed:
            end_rest = functools.partial(shared_pool().end_loan, self._loan, patient=False)
            with_cleanup(end_rest, self._close, keep_warm)

    def _close(self, keep_warm: bool) -> None:
        self.closed = True
        self.scheduler.end()
        if self.is_inherited:
            return
        if self.cursor:
            self.cursor.close()
        dead = {at for at, x in self.scheduler.workers.items() if x.state is WorkerState.DEAD}
        # If another thread is waiting on these workers' sockets, it might read messages that are
        # meant for their next user. So they are not reused.
        reuse = keep_warm and not self._waiting
        close_all([worker for at, worker in self._workers.items() if at in dead or not reuse])
        self._give_back(list(self._workers.values()))
        self.sender = self._needs = None

    def _give_back(self, workers: list[Worker]) -> None:
        """Return workers to the pool, or end them if the loader has `reuse_workers=False`."""
        if self._needs is None or self.sender is None:
            return
        if self._needs.fresh:
            close_all(workers)
        elif workers:
            shared_pool().release(self._loan, workers, self.sender.shared)


_FRAME = re.compile(r'File "(.+)", line (\d+) in (.+)')
_ESCAPE = re.compile(r"\\(x[89a-f][0-9a-f]|u[0-9a-f]{4}|U000[0-9a-f]{5})")
_SIGKILL = 9
_WINDOWS_ERRORS = 0xC0000000
_FRAMES_SHOWN = 12
_MEMORY = (
    "SIGKILL most often means that the system ran out of memory. Fix: lower num_workers, "
    "prefetch_factor or batch_size, or look for a sample that needs far more than the others."
)


def _death_of(worker: Worker, worker_id: int, batching: Batching, tasks: list[Task]) -> Death:
    """Describe a worker's death, from its exit code, its status page and its stack dump."""
    code = worker.exit_code()
    stage, batch, position = (worker.status.words[word] for word in (STAGE, BATCH, POSITION))
    dumped = worker.status.new_text()
    lines = [
        f"DataLoader worker (pid {worker.pid}, number {worker_id}) exited unexpectedly: "
        f"{_ending(code)} while {_doing(worker, batching, tasks)}.",
        *(line for line in dumped.splitlines() if line.startswith("Raised ")),
        *_stack(dumped),
        *([_MEMORY] if code == -_SIGKILL else []),
    ]
    cause: object = None
    fatal = None
    if stage >= FETCHING and batch != REPLAY:
        # With fetch threads, the fatal sample is unknown. The batch is retried without threads, so
        # a second death will name the sample.
        cause, fatal = (stage, batch, position if batching.threads == 1 else None), batch
    elif stage != IDLE and code not in (-_SIGKILL, LOST_EXIT_CODE):
        cause = stage, worker_id
    return Death("\n".join(lines), cause, fatal)


def _ending(code: int | None) -> str:
    """Put an exit code into words, as in "it ended with exit code 1"."""
    if code is None:
        return "it closed its connection"
    if code == LOST_EXIT_CODE and os.name != "nt":
        return "it ended, with an exit code that was lost with the importing process,"
    if code >= _WINDOWS_ERRORS:
        return f"it crashed with Windows status {code:#X}"
    if code >= 0:
        return f"it ended with exit code {code}"
    names = {int(known): known.name for known in signal.Signals}
    return f"it was killed by signal {names.get(-code, -code)} ({signal.strsignal(-code)})"


def _stacks_of(stuck: Sequence[tuple[int, Worker, list[Task]]], batching: Batching) -> str:
    """Ask these workers to dump their stacks, and describe what each is doing."""
    for _, worker, _ in stuck:
        worker.status.new_text()
        worker.dump_stack()
    time.sleep(0.2)
    lines = []
    for worker_id, worker, tasks in stuck:
        lines.append(f"Worker {worker_id} (pid {worker.pid}) is {_doing(worker, batching, tasks)}.")
        lines += _stack(worker.status.new_text())
    return "\n".join(lines)


def _doing(worker: Worker, batching: Batching, tasks: list[Task]) -> str:
    """Say what a worker is doing, from its status page. `tasks` are its unfinished tasks."""
    words = worker.status.words
    stage, batch = words[STAGE], words[BATCH]
    if stage >= FETCHING and batch == REPLAY:
        return "replaying batches that were already handed out"
    task = next((task for task in tasks if task.number == batch), None)
    return describe(batching, stage, positions(words), task.indices) if task else DOING[stage]


def _stack(dumped: str) -> list[str]:
    """Pick the frames to show from a faulthandler dump, and return them outermost first.

    A dump may hold the stacks of several threads. A thread that was in the user's code is
    preferred.
    """
    stacks = [
        [[*map(_unescaped, frame)] for frame in _FRAME.findall(text) if frame[0] != "<string>"]
        for text in reversed(dumped.split("(most recent call first)"))
    ]
    in_users = (stack for stack in stacks if any(is_user_file(path) for path, _, _ in stack))
    frames = next(in_users, None) or next(filter(None, stacks), [])
    own = [at for at, (path, _, _) in enumerate(frames) if is_user_file(path)]
    shown = frames[: own[-1] + 1] if own else frames[:_FRAMES_SHOWN]
    if len(shown) > _FRAMES_SHOWN:
        shown = [*shown[:3], *(frames[at] for at in own[:_FRAMES_SHOWN] if at >= 3)]
    return [f"  {path}:{line}, in {name}" for path, line, name in reversed(shown)]


def _unescaped(text: str) -> str:
    """Undo faulthandler's escapes, unless they are the backslashes of a Windows path."""
    return text if os.path.exists(text) else _ESCAPE.sub(lambda x: chr(int(x[1][1:], 16)), text)
