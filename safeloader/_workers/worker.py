"""The trainer's handle on one worker. It owns the process, the socket and the status page."""

from __future__ import annotations

import atexit
import contextlib
import multiprocessing.util  # noqa: F401  its exit handler must be registered first, to run after ours
import os
import selectors
import socket
import time
from collections.abc import Iterable
from typing import Any, NamedTuple

from safeloader._transport.arena import Abandoned, NewSegment
from safeloader._transport.channel import Channel
from safeloader._transport.inbox import Inbox
from safeloader._transport.layouts import decode
from safeloader._transport.memory import SharedFile, explaining_shortage, remove_files_of
from safeloader._transport.waiting import Selector
from safeloader._workers import entry, messages, status
from safeloader._workers.spawning import FreshProcess, disown
from safeloader._workers.status import CANCELLED, STAGE

DESCRIPTORS = 4  # that the trainer holds for each worker
_GRACE = 1.0  # seconds for a worker to finish its sample when it is told to end
_CLEANUP_GRACE = 5.0  # and for the dataset's finalizers

_alive: set[Worker] = set()


class Arrival(NamedTuple):
    """A `Done` message, decoded."""

    done: messages.Done
    batch: Any
    error: Exception | None  # from decoding


class Died(NamedTuple):
    pass


class Worker:
    def __init__(self, at_start: list[object], needed_descriptors: int) -> None:
        self.inbox = Inbox()
        self.reusable = True
        self.closed = False
        self.ended_at_exit = False
        self.at_start = at_start  # their ids stay theirs for as long as this worker lives
        self._dropping: list[object] = []  # for each Drop on its way, what the worker may open
        with explaining_shortage(descriptors=needed_descriptors), contextlib.ExitStack() as undo:
            self._status_file = SharedFile(status.SIZE)
            undo.callback(self._status_file.close)
            self.status = status.Status(self._status_file.path)
            ours, theirs = socket.socketpair()
            undo.enter_context(ours)
            given = entry.AtSpawn({id(obj): obj for obj in at_start})
            arguments = theirs, self._status_file.path, given
            self.process = FreshProcess(target=entry.main, args=arguments, daemon=True)
            undo.callback(_kill, self.process)  # before the path of its status page is reused
            with theirs:
                self.process.start()
            undo.pop_all()
        self.pid = self.process.pid or 0
        self.channel = Channel(ours)
        self.send = self.channel.send
        _alive.add(self)

    def send_task(self, number: int, indices: bytes) -> None:
        self.send(messages.Task(number, indices, self.inbox.take_returned()))

    def rewind(self, shared_seed: int | None) -> None:
        self.send(messages.Rewind(shared_seed, self._wants_new_memory()))

    def drop(self, in_use: object) -> None:
        """End its part in an epoch. Whatever it sends until it has done so is discarded."""
        self.status.words[CANCELLED] = 1
        self._dropping.append(in_use)
        self.send(messages.Drop(self.inbox.take_returned(), self._wants_new_memory()))

    def _wants_new_memory(self) -> bool:
        withheld, self.inbox.withheld = self.inbox.withheld, False
        return withheld

    def receive(self) -> list[Any]:
        """What has come, once the socket is readable."""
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
            if kind is messages.Done:
                message = self._decode(message)
            elif kind is NewSegment:
                if (
                    not self.inbox.add(message)
                    and not self._dropping
                    and self.exit_code() is not None
                ):
                    self.reusable = False
                    return [*events, Died()]  # its memory went with it
                continue
            elif kind is Abandoned:
                self.inbox.abandon()
                continue
            elif kind is messages.Ready:
                self.reusable &= message.reusable
            if kind is messages.Dropped:
                del self._dropping[0]
            elif not self._dropping:
                events.append(message)
        return events

    def _decode(self, done: messages.Done) -> Arrival:
        try:
            return Arrival(done, done.payload and decode(done.payload, self.inbox), None)
        except Exception as error:
            return Arrival(done, None, error)

    def settle(self, deadline: float) -> bool:
        """Whether it can take a new epoch. One that is still inside a sample gets until then."""
        with Selector() as selector:
            selector.register(self.channel.socket, selectors.EVENT_READ)
            while self.reusable:
                stuck = bool(self._dropping) and self.status.words[STAGE] >= status.INITIALISING
                if selector.select(0.01 if stuck else 0):
                    self.receive()
                elif not stuck:
                    return True
                elif time.monotonic() > deadline:
                    break
        return False

    def notice_death(self) -> None:
        """Make the socket end if the process has: one that the worker forked keeps it open."""
        if not self.closed and not self.process.is_alive():
            self.channel.hang_up()

    def exit_code(self) -> int | None:
        """None if the process does not end within a moment."""
        deadline = time.monotonic() + _GRACE
        while self.process.is_alive() and time.monotonic() < deadline:
            time.sleep(0.002)
        return self.process.exitcode

    def dump_stack(self) -> None:
        if status.DUMP_SIGNAL is not None and self.process.is_alive():
            os.kill(self.pid, status.DUMP_SIGNAL)

    def _finish(self, told_at: float) -> None:
        while self.process.is_alive():
            stage = self.status.words[STAGE]
            grace = _CLEANUP_GRACE if stage in (status.IDLE, status.DROPPING) else _GRACE
            if stage <= status.IMPORTING or time.monotonic() > told_at + grace:
                self.process.kill()
            if time.monotonic() > told_at + 2 * _CLEANUP_GRACE:
                break  # not even SIGKILL ends a process that is stuck in the kernel
            time.sleep(0.002)
        else:
            self.process.close()
        self.channel.socket.close()
        self._status_file.close()
        self.inbox.abandon()
        self._dropping.clear()
        del self.status
        remove_files_of(self.pid)


def _kill(process: FreshProcess) -> None:
    if process.is_alive():
        process.kill()
        process.join()


def close_all(workers: Iterable[Worker]) -> None:
    """End these workers side by side."""
    closing = [worker for worker in workers if not worker.closed]
    for worker in closing:
        worker.closed, worker.reusable = True, False
        worker.status.words[CANCELLED] = 1
        worker.channel.hang_up()
    told_at = time.monotonic()
    for worker in closing:
        worker._finish(told_at)
        _alive.discard(worker)


def _disown_all() -> None:
    """A forked child has copies of the handles, but the workers are not its own."""
    for worker in _alive:
        worker.closed, worker.reusable = True, False
        worker.channel.socket.close()
        disown(worker.process)
    _alive.clear()


@atexit.register
def _close_at_exit() -> None:
    workers = list(_alive)
    for worker in workers:
        worker.ended_at_exit = True
    close_all(workers)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_all)
