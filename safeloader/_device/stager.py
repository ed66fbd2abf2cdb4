"""Stages batches in a thread, a few ahead of the consumer.

`close` may run inside the garbage collector, on any thread and between any two lines here. So
there is no shared lock: the containers change by single atomic calls, the thread is woken through
a reentrant queue, and `close` takes no ticket's lock.
"""

from __future__ import annotations

import ctypes
import os
import queue
import threading
import weakref
from typing import Any

import torch

from safeloader._device.routes import Route, Staged, choose_route

AHEAD = 3
_JOIN_SECONDS = 5.0  # an object's own `to` may be waiting for a lock that the closing thread holds


class Ticket:
    """One submitted batch. It must be claimed, unless the stager is closed."""

    def __init__(self, batch: Any, order: int) -> None:
        self.order = order
        self.lock = threading.Lock()  # held while it is being staged
        self.host: list[Any] = [batch]  # emptied once it is staged
        self.outcome: Staged | BaseException | None = None


class Stager:
    """Takes batches to `device`, or only pins them. Build it on the thread that will iterate."""

    def __init__(self, device: torch.device | None, pin: bool) -> None:
        self._route = choose_route(device, pin)
        self._line = _Line(self._route)
        weakref.finalize(self, self._line.close)

    def submit(self, batch: Any, order: int) -> Ticket:
        """Queue a batch, from any thread. The lowest `order` is staged first."""
        ticket = Ticket(batch, order)
        self._line.add(ticket)
        return ticket

    def claim(self, ticket: Ticket) -> Any:
        """The ticket's batch, ready for the calling thread's current stream."""
        return self._route.deliver(self._line.take(ticket))

    def move(self, batch: Any) -> Any:
        """`submit` and `claim` in one, without the thread."""
        return self._route.deliver(self._route.stage(batch))

    def close(self) -> None:
        self._line.close()


class _Line:
    """What the thread shares with the stager, which it must not keep alive."""

    def __init__(self, route: Route) -> None:
        self._route = route
        self._waiting: set[Ticket] = set()
        self._staged: set[Ticket] = set()
        self._wake: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._first_use = threading.Lock()
        self._thread: threading.Thread | None = None
        self._closed = False
        self._pid = os.getpid()
        torch.get_num_threads()  # settles this thread's count before the other lowers the default

    def add(self, ticket: Ticket) -> None:
        self._waiting.add(ticket)
        if self._closed:
            self._drop_all()
        elif self._first_use.acquire(blocking=False):
            thread = threading.Thread(target=self._run, name="safeloader-stager", daemon=True)
            thread.start()
            self._thread = thread
        self._wake.put(None)

    def take(self, ticket: Ticket) -> Staged:
        if self._pid != os.getpid():
            raise RuntimeError("A forked process cannot take its parent's batches.")
        self._waiting.discard(ticket)
        with ticket.lock:
            for batch in ticket.host[:]:
                ticket.outcome = self._attempt(batch)
            outcome, ticket.outcome, ticket.host = ticket.outcome, None, []
        self._staged.discard(ticket)
        self._wake.put(None)
        if outcome is None:
            raise RuntimeError("This batch was already taken, or its loader was closed.")
        if isinstance(outcome, Staged):
            return outcome
        try:
            raise outcome
        finally:
            del outcome  # or the error and this frame would keep each other, and the batch, alive

    def close(self) -> None:
        self._closed = True
        if self._pid != os.getpid():
            # A forked child aborts if it frees an event or a tensor that a stream has used.
            for ticket in list(self._staged):
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(ticket.outcome))
            return
        self._wake.put(None)
        thread, self._thread = self._thread, None
        if thread is not None and thread.ident != threading.get_ident():
            thread.join(_JOIN_SECONDS)
        self._drop_all()

    def _drop_all(self) -> None:
        for tickets in (self._waiting, self._staged):
            for ticket in list(tickets):
                ticket.host, ticket.outcome = [], None
                tickets.discard(ticket)

    def _run(self) -> None:
        torch.set_num_threads(1)  # as in torch's pinning thread: the cores belong to the workers
        while not self._closed:
            if not self._stage_next():
                self._wake.get()
        self._drop_all()

    def _stage_next(self) -> bool:
        ticket = min(list(self._waiting), key=lambda each: each.order, default=None)
        if ticket is None or len(self._staged) >= AHEAD:
            return False
        with ticket.lock:
            for batch in ticket.host[:]:
                self._staged.add(ticket)
                try:
                    ticket.outcome = self._attempt(batch)
                except BaseException as error:  # even SystemExit is the consumer's to raise
                    ticket.outcome = error
            ticket.host = []
            self._waiting.discard(ticket)
        return True

    def _attempt(self, batch: Any) -> Staged | Exception:
        try:
            return self._route.stage(batch)
        except Exception as error:
            return error
