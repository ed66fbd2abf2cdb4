"""Waits for what workers say, and for their deaths."""

from __future__ import annotations

import contextlib
import queue
import selectors
import socket
import threading
from typing import Any

from safeloader._device import Stager
from safeloader._transport.memory import explaining_shortage
from safeloader._transport.waiting import Waiter
from safeloader._workers.worker import Arrival, Died, Worker

Event = tuple[int, Any]  # a worker's id, and its message


class Listener:
    """Reads on the caller's thread, and only when asked."""

    def __init__(self) -> None:
        self.waiting = False  # while this is true, an interrupt loses nothing
        self._waiter = Waiter()
        self._selector = self._waiter.selector

    def watch(self, worker_id: int, worker: Worker) -> None:
        self._selector.register(worker.channel.socket, selectors.EVENT_READ, (worker_id, worker))

    def poll(self, timeout: float) -> list[Event]:
        self.waiting = True
        ready = self._waiter.wait(timeout)
        self.waiting = False
        return self._read(ready)

    def _read(self, ready: list[Any]) -> list[Event]:
        events: list[Event] = []
        for key, _ in ready:
            if key.data:
                worker_id, worker = key.data
                for message in worker.receive():
                    events.append((worker_id, message))
                    if type(message) is Died:
                        self._selector.unregister(key.fileobj)
        if not ready:
            for key in list(self._selector.get_map().values()):
                if key.data:
                    key.data[1].notice_death()
        return events

    def close(self) -> None:
        pass


class StagingListener(Listener):
    """Reads in a thread, so that batches are on their way to the device while the caller works.

    An arrival's batch is then the stager's ticket for it.
    """

    def __init__(self, stager: Stager) -> None:
        super().__init__()
        self._stager = stager
        self._events: queue.SimpleQueue[list[Event] | BaseException] = queue.SimpleQueue()
        self._newcomers: queue.SimpleQueue[tuple[int, Worker]] = queue.SimpleQueue()
        with explaining_shortage(descriptors=2):
            self._bell, self._ear = socket.socketpair()
        self._selector.register(self._ear, selectors.EVENT_READ)
        self._thread = threading.Thread(target=self._run, name="safeloader-listen", daemon=True)
        self._thread.start()

    def watch(self, worker_id: int, worker: Worker) -> None:
        self._newcomers.put((worker_id, worker))
        self._bell.send(b".")

    def poll(self, timeout: float) -> list[Event]:
        self.waiting = True
        try:
            events = self._events.get(timeout=timeout)
        except queue.Empty:
            events = []
        self.waiting = False
        if isinstance(events, BaseException):
            raise events
        return events

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._bell.shutdown(socket.SHUT_RDWR)
        if self._thread is not threading.current_thread():
            self._thread.join()
        self._bell.close()

    def _run(self) -> None:
        try:
            with self._ear:
                while self._listen():
                    pass
        except BaseException as error:
            self._events.put(error)

    def _listen(self) -> bool:
        ready = self._selector.select(1.0)
        if any(key.fileobj is self._ear for key, _ in ready):
            if not self._ear.recv(1):
                return False
            super().watch(*self._newcomers.get())
        if events := [(at, self._stage(message)) for at, message in self._read(ready)]:
            self._events.put(events)
        return True

    def _stage(self, message: Any) -> Any:
        if type(message) is not Arrival or message.done.payload is None or message.error:
            return message
        return message._replace(batch=self._stager.submit(message.batch, message.done.number))
