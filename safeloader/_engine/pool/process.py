"""The trainer's handle on one worker process.

A `Worker` owns the process, its socket, its status page and the trainer's view of its shared
memory. Only the pool makes one. `close_all` ends workers in two steps: it closes their sockets,
which lets them finish a sample and run the dataset's finalizers, and after a grace period it kills
what is left.
"""

from __future__ import annotations

import atexit
import contextlib
import logging
import multiprocessing.util  # its exit handler must be registered first, to run after ours
import os
import selectors
import sys
import time
from collections.abc import Iterable
from typing import Any, NamedTuple

from safeloader._batches import messages
from safeloader._batches.batches import NO_BATCH
from safeloader._batches.failures import ReceivingFailure
from safeloader._compat.processes import disown
from safeloader._importer.shared_imports import shared_imports
from safeloader._interrupts import interruptible, without_interrupts
from safeloader._process import signals, startup, status
from safeloader._process.output import current_streams
from safeloader._process.startup import WorkerProcess
from safeloader._process.status import DROPS_SENT, STAGE, TASKS_BEGUN, TASKS_REVOKED
from safeloader._transport import forks
from safeloader._transport.channel import Channel, Selector, socket_pair
from safeloader._transport.encoding import decode
from safeloader._transport.log import SharedLog
from safeloader._transport.memory import SharedFile, explaining_shortage
from safeloader._transport.slots import Inbox, NewSegment
from safeloader._worker import entry

DESCRIPTORS = 6  # that the trainer holds for each worker: four, and one for each segment
_GRACE = 1.0  # seconds for a worker to finish its sample when it is told to end
_CLEANUP_GRACE = 5.0  # and for the dataset's finalizers

_log = logging.getLogger("safeloader")
_alive: set[Worker] = set()
_exit_hook: multiprocessing.util.Finalize[None] | None = None


class Died(NamedTuple):
    """The event by which `Worker.receive` reports that the worker has died."""


class Worker:
    """A running worker process. Signals must be held while it is made.

    Args:
        at_start: Objects that a process can be given only as it starts, such as locks and queues.
        needed_descriptors: The number to give in the error, should file descriptors run out.
        shared: Whether to have it forked from the importer. If there can be none, it is spawned.
    """

    def __init__(
        self, at_start: list[object], needed_descriptors: int, shared: bool = False
    ) -> None:
        self.inbox = Inbox()
        self.reusable = True
        self.closed = False
        self.has_served = False
        self.ended_at_exit = False
        self.private_bytes = 0  # its own memory with its first dataset, once that is known
        self.at_start = at_start  # kept alive, so that no other object can get one of their ids
        # For each `Drop` that is still unanswered, the shared memory that the worker may yet open.
        self._dropping: list[object] = []
        self._tasks_sent = 0
        self._taken_back: set[int] = set()  # the serials of revoked tasks that surely will not run
        with explaining_shortage(descriptors=needed_descriptors), contextlib.ExitStack() as undo:
            if child := interruptible(shared_imports().fork) if shared else None:
                undo.enter_context(child.link)
            self._page, self._log = SharedFile(status.SIZE), SharedLog()
            undo.callback(self._page.close)
            undo.callback(self._log.close)
            self.words = status.shared_words(self._page)
            ours, theirs = socket_pair()
            undo.enter_context(ours)
            given = startup.AtSpawn({id(obj): obj for obj in at_start})
            arguments = theirs, self._page, self._log, given, signals.survived()
            self.process = WorkerProcess(target=entry.main, args=arguments, daemon=True)
            undo.callback(_kill, self.process)
            with theirs:
                if child:
                    self.process.start_in(child)
                else:
                    self.process.start()
            undo.pop_all()
        if sys.platform != "win32":  # there, the worker has yet to open it by name
            self._page.close()
        self.pid = self.process.pid or 0
        self.channel = Channel(ours)
        self.send = self.channel.send
        _alive.add(self)
        _close_when_a_child_exits()

    @property
    def stage(self) -> int:
        return self.words[STAGE]

    def send_task(self, number: int, indices: bytes) -> None:
        """Send a task.

        It also gives back the slots of shared memory that the trainer has finished with.
        """
        self._tasks_sent += 1
        self.send((number, indices, self.inbox.take_returned()))

    def revoke(self) -> int:
        """Take back the tasks that the worker has not begun, and return how many there are.

        They are always the last tasks that it was sent. A task that the worker is just about to
        begin is not counted, but may be left unmade too. The worker then answers that task with
        `Returned`.
        """
        words = self.words
        earlier, words[TASKS_REVOKED] = words[TASKS_REVOKED], self._tasks_sent
        serials = range(max(earlier, words[TASKS_BEGUN]) + 1, self._tasks_sent + 1)
        self._taken_back.update(serials)
        return len(serials)

    def begin_epoch(self, message: messages.Load | messages.Rewind) -> None:
        """Send the message, along with the streams that the worker's output is to go to."""
        self.send(message._replace(output=current_streams(self.process.sentinel)))

    def drop(self, in_use: object) -> None:
        """Tell the worker to drop its dataset. Whatever it sends until it has done so is discarded.

        `in_use` is kept alive until then, as the worker may still open shared memory that belongs
        to it.
        """
        self.words[DROPS_SENT] += 1
        self._dropping.append(in_use)
        self._taken_back.clear()
        self.send(messages.Drop(self.inbox.take_returned()))

    def receive(self) -> list[Any]:
        """Read and decode the messages that have come. Call it once the socket is readable."""
        try:
            received = self.channel.receive()
        except EOFError:
            if self.closed:  # by another thread, or at exit: it must not be replaced
                raise RuntimeError("This worker has been closed.") from None
            self.reusable = False
            return [Died()]
        events: list[Any] = []
        for message in received:
            kind = type(message)
            if kind is tuple:
                message = self._decode(*message)
            elif kind is NewSegment:
                if not (self.inbox.add(message) or self._dropping or self.exit_code() is None):
                    self.reusable = False
                    return [*events, Died()]  # its memory went with it
                continue
            elif kind is messages.Ready:
                self.has_served = True
            elif kind is messages.Returned and message.serial in self._taken_back:
                self._taken_back.remove(message.serial)
                continue
            elif kind is messages.Dropped:
                self.reusable &= message.clean
                del self._dropping[0]
                continue
            if not self._dropping:
                events.append(message)
        return events

    def _decode(self, number: int, encoded: Any, failure: Any, *rest: Any) -> messages.Done:
        """Turn a worker's tuple into `Done`. An error in decoding becomes the batch's failure."""
        try:
            batch = NO_BATCH if encoded is None else decode(encoded, self.inbox)
        except Exception as error:
            if signals.raised_by_handler(error):
                raise
            batch, failure = NO_BATCH, ReceivingFailure(error, "The DataLoader was receiving")
        return messages.Done(number, batch, failure, *rest)

    def settle(self, deadline: float, last_chance: bool = False) -> bool:
        """Wait until the worker has dropped its dataset, and return whether it can take another.

        A worker that is still importing has run none of the dataset's code, and never will. A
        worker that is still unpickling at the deadline may go on, unless this is its `last_chance`.
        """
        while self.reusable:
            busy = bool(self._dropping) and self.stage > status.IMPORTING
            if self.await_message(0.01 if busy else 0):
                self.receive()
            elif not busy:
                return self.process.is_alive()
            elif time.monotonic() > deadline:
                return self.stage == status.LOADING and not last_chance
        return False

    def await_message(self, seconds: float) -> bool:
        """Wait until the worker has sent something or has died, and return whether it has."""
        with Selector() as selector:
            selector.register(self.channel.socket, selectors.EVENT_READ)
            return bool(selector.select(seconds))

    def notice_death(self) -> None:
        """Shut the socket down if the process has ended, so that `receive` reports the death.

        The socket does not end by itself while a child that the worker forked holds it open.
        """
        if not self.closed and not self.process.is_alive():
            self.channel.hang_up()

    def exit_code(self, seconds: float = _GRACE) -> int | None:
        """The process's exit code, or None if it does not end within this time."""
        deadline = time.monotonic() + seconds
        while self.process.is_alive() and time.monotonic() < deadline:
            time.sleep(0.001)
        return self.process.exitcode

    def read_log(self) -> str:
        """The stack dumps that the worker has written since the last call."""
        return self._log.read_new().decode(errors="replace")

    def dump_stack(self) -> None:
        """Ask the worker to write the stacks of its threads to its log."""
        if status.DUMP_SIGNAL is not None and self.process.is_alive():
            os.kill(self.pid, status.DUMP_SIGNAL)

    def _hang_up(self) -> None:
        """Tell the process to end: it leaves its batch, and finds its socket closed."""
        if not self.closed:
            self.closed, self.reusable = True, False
            self.words[DROPS_SENT] += 1
            self.channel.hang_up()

    def _await_end(self, told_at: float) -> None:
        """Give the process time to finish its sample and to run the dataset's finalizers."""
        while self.process.is_alive() and self.stage > status.IMPORTING:
            grace = _CLEANUP_GRACE if self.stage in (status.IDLE, status.DROPPING) else _GRACE
            if time.monotonic() - told_at > grace:
                return
            time.sleep(0.002)

    def _dispose(self, deadline: float) -> None:
        """Wait for the killed process to go, and free all that this object holds."""
        _alive.discard(self)
        # Not even SIGKILL ends a process that is stuck in the kernel.
        if self.exit_code(deadline - time.monotonic()) is not None:
            self.process.close()
        self.channel.socket.close()
        self._page.close()
        self._log.close()
        self.inbox.abandon()
        self._dropping.clear()
        self.at_start = []
        del self.words


def _kill(process: WorkerProcess) -> None:
    if process.is_alive():
        process.kill()
        process.join()


@without_interrupts
def close_all(workers: Iterable[Worker], reason: str, patient: bool = True) -> None:
    """End these workers side by side. If `patient`, they may finish a sample and clean up."""
    closing = [worker for worker in workers if not worker.closed]
    told_at = time.monotonic()
    try:
        for worker in closing:
            worker._hang_up()
            _log.debug("Ending worker %d: %s.", worker.pid, reason)
        for worker in closing if patient else ():
            interruptible(worker._await_end, told_at)
    finally:
        remaining = [worker for worker in closing if worker in _alive]
        for worker in remaining:
            worker._hang_up()
            worker.process.kill()
        deadline = time.monotonic() + _CLEANUP_GRACE
        for worker in remaining:
            worker._dispose(deadline)


@forks.in_child
def _disown_all() -> None:
    """Let go of the workers in a forked child, to which they do not belong."""
    global _exit_hook
    _exit_hook = None
    for worker in _alive:
        worker.closed, worker.reusable = True, False
        worker.channel.socket.close()
        disown(worker.process)
    _alive.clear()


def _close_when_a_child_exits() -> None:
    """Have the workers closed at exit, even in a child of multiprocessing, which skips `atexit`."""
    global _exit_hook
    if _exit_hook is None or not _exit_hook.still_active():
        _exit_hook = multiprocessing.util.Finalize(None, _close_at_exit, exitpriority=0)


@atexit.register
def _close_at_exit() -> None:
    workers = list(_alive)
    for worker in workers:
        worker.ended_at_exit = True
    close_all(workers, "the program is exiting")
