"""The queues and the pool of `get_context`.

A standard queue pickles on a thread, where a failure is only printed and the reader then waits for
ever. These queues pickle in `put`, so that the caller gets the error.

Classes and functions keep their identity across them. A child refers to its parent's definitions by
token, and the parent sends by value the definitions that a child cannot import.
"""

from __future__ import annotations

import io
import multiprocessing.pool
import os
import pickle
import types
from collections.abc import Callable
from multiprocessing import queues
from multiprocessing.reduction import ForkingPickler
from typing import Any

from safeloader._batches.messages import SendOptions
from safeloader._check.startup import Inspector
from safeloader._snapshot.pickling import unpacking
from safeloader._snapshot.pickling.store import PayloadCache
from safeloader._snapshot.program.modules import ModuleIndex
from safeloader._snapshot.program.script import choose_script
from safeloader._transport import tokens
from safeloader._transport.encoding import TokenPickler
from safeloader._transport.memory import with_files

Refer = Callable[[Any], Any]  # gives a definition's reduction, or None


class Pickled:
    """Holds a pickle, and itself unpickles as that pickle's contents."""

    def __init__(self, data: bytes) -> None:
        self._data = data

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self._data,)


class _Pickler(ForkingPickler):
    def __init__(self, file: io.BytesIO, refer: Refer) -> None:
        super().__init__(file)
        self._refer = refer

    def reducer_override(self, obj: Any) -> Any:
        if not issubclass(type(obj), (type, types.FunctionType)):
            return NotImplemented
        if reduction := self._refer(obj):
            return reduction
        if "<" in obj.__qualname__:  # a lambda or a local definition that this process made
            return pickle.loads, (TokenPickler(self._refer).dumps(obj),)
        return NotImplemented


def pickle_now(obj: object, refer: Refer = tokens.reduce_copy) -> Pickled:
    """Pickle an object for a queue. `refer` says how to pickle its classes and functions."""
    return Pickled(with_files(_dumps, obj, refer))


def _dumps(obj: object, refer: Refer) -> bytes:
    file = io.BytesIO()
    _Pickler(file, refer).dump(obj)
    return file.getvalue()


class _SentDefinitions:
    """The classes and functions that the process which made a queue has sent by value.

    Each is put into shared memory once, and is kept there so that the queue's readers can load it.
    """

    def __init__(self) -> None:
        self.pid = os.getpid()
        self.import_script: bool | None = None
        self.given: set[int] = set()
        self._known: dict[object, tuple[Any, ...]] = {}  # reduction, then what must stay alive

    def refer(self, definition: Any) -> Any:
        if definition not in self._known:
            self._known[definition] = self._store(definition)
        return self._known[definition][0]

    def _store(self, definition: Any) -> tuple[Any, ...]:
        """Put a definition into shared memory, and return its reduction and that memory.

        For a definition that a child can import, return `(None,)`.
        """
        modules = ModuleIndex(choose_script(self.import_script)[0])
        if modules.is_library(definition) or modules.finds(definition):
            return (None,)
        name = definition.__name__
        payload = Inspector().pack(
            {name: definition}, {}, pickling="quiet", import_script=self.import_script
        )
        if not self.given.issuperset(map(id, payload.at_start)):
            raise pickle.PicklingError(
                f"{name} uses a multiprocessing object, and those reach a process only as it "
                "starts. Fix: pass that object in the process's args, or the pool's initargs."
            )
        stored = PayloadCache().store(payload)
        return tokens.reduce_original(definition, unpacking.unpack, stored.ref), stored


class EagerQueue:
    """A mixin that makes a queue pickle in `put`, so that the caller gets any error.

    It also holds the options of the context that made the queue.
    """

    options = SendOptions()
    _sent: _SentDefinitions | None = None  # only in the process that made the queue

    def __init__(self, *args: Any, ctx: Any) -> None:
        super().__init__(*args, ctx=ctx)  # type: ignore[call-arg]
        self.options = ctx.options
        self._sent = _SentDefinitions()

    def add_reader(self, imports_script: bool, given: list[object]) -> None:
        """Note that a process which reads this queue is about to start.

        `imports_script` says whether it imports the main script, and `given` lists the objects,
        such as locks, that it gets as it starts. Both decide what can be sent to it later.
        """
        if self._sent:
            self._sent.import_script = imports_script
            self._sent.given.update(map(id, given))

    def put(self, obj: Any, *args: Any, **kwargs: Any) -> None:
        sent = self._sent
        pickled = (
            pickle_now(obj, sent.refer) if sent and sent.pid == os.getpid() else pickle_now(obj)
        )
        super().put(pickled, *args, **kwargs)  # type: ignore[misc]


class Queue(EagerQueue, queues.Queue):  # type: ignore[type-arg]
    pass


class JoinableQueue(EagerQueue, queues.JoinableQueue):  # type: ignore[type-arg]
    pass


class SimpleQueue(EagerQueue, queues.SimpleQueue):  # type: ignore[type-arg]
    pass


class Pool(multiprocessing.pool.Pool):
    def _setup_queues(self) -> None:
        """Send tasks through `put`, which the standard pool goes around."""
        super()._setup_queues()  # type: ignore[misc]
        self._quick_put = self._inqueue.put  # type: ignore[attr-defined]
