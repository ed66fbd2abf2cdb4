"""A multiprocessing context that runs torch's own worker loop in processes that are used again.

Where there is no fork, the hundreds of comparisons with torch's loader would otherwise each wait
for new interpreters. Queues and events stay in this process, and a worker calls them by message.
"""

import functools
import multiprocessing
import queue
import threading
from multiprocessing.context import SpawnContext

import cloudpickle

_idle = []


class Queue(queue.Queue):
    def close(self):
        """There is no pipe to close, and no feeder thread."""

    cancel_join_thread = close


def _send(connection, value):
    connection.send_bytes(cloudpickle.dumps(value))


class Remote:
    """In a worker: the argument at this position, which has stayed in the main process."""

    connection = None

    def __init__(self, position):
        self.position = position

    def __reduce__(self):
        return Remote, (self.position,)

    def __getattr__(self, method):
        return functools.partial(self._call, method)

    def _call(self, method, *arguments, **named):
        _send(self.connection, (self.position, method, arguments, named))
        if isinstance(answer := self.connection.recv(), queue.Empty):
            raise answer
        return answer


def _serve(connection):
    Remote.connection = connection
    while True:
        target, arguments = connection.recv()
        target(*arguments)
        _send(connection, None)


def _new_process():
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=[theirs], daemon=True)
    with theirs:
        process.start()
    return process, ours


class Process(threading.Thread):
    """Starts `target` in a warm process, and answers its calls until it returns."""

    def __init__(self, target, args):
        super().__init__()
        self._arguments = args
        self._process, self._connection = _idle.pop() if _idle else _new_process()
        self.pid, self.terminate = self._process.pid, self._process.terminate
        staying = Queue, threading.Event
        sent = [Remote(at) if isinstance(x, staying) else x for at, x in enumerate(args)]
        _send(self._connection, (target, sent))

    def run(self):
        while call := self._connection.recv():
            position, method, arguments, named = call
            try:
                answer = getattr(self._arguments[position], method)(*arguments, **named)
            except queue.Empty as error:
                answer = error
            _send(self._connection, answer)
        _idle.append((self._process, self._connection))


class Context(SpawnContext):
    Process, Queue, Event = Process, Queue, threading.Event
