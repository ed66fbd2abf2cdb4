"""`get_context`: a multiprocessing context whose processes start as workers do.

It serves loaders that keep an engine of their own, and so start their workers themselves. Starting
such a process differs from plain spawn in these steps:

1. `Process.start` pickles the job with safeloader's pickler, into shared memory. See `jobs.py`.
2. Only a blank `_Starting` object goes through multiprocessing's own pipe.
3. The child hides CUDA, then imports torch and loads the job, and then becomes the real process
   class.

A child imports this module before step 3, so whatever needs torch is imported inside functions.
"""

from __future__ import annotations

import functools
import gc
import signal
from multiprocessing.context import SpawnContext
from typing import TYPE_CHECKING, Any

from safeloader._batches.messages import Call, Job, SendOptions
from safeloader._process import signals
from safeloader._process.startup import FreshProcess, prepare_interpreter

if TYPE_CHECKING:
    from safeloader._loader.context.jobs import SpawnPayload


# torch's workers handle SIGTERM themselves, and it is how any process is terminated.
_FOLLOWED = signals.NOTICES - {signal.SIGTERM}
_BASE_ATTRIBUTES = frozenset(vars(FreshProcess()))
_CALL = "_target", "_args", "_kwargs"  # those of the base attributes that travel with the job


class Process(FreshProcess):
    """A process that is prepared as a worker is.

    Its job travels through shared memory, and not through a pipe, so a child that dies early cannot
    block `start`.
    """

    blocked_at_start = FreshProcess.blocked_at_start | _FOLLOWED
    _payload: SpawnPayload | None = None

    def start(self) -> None:
        if self.pid is not None:
            raise AssertionError("cannot start a process twice")
        from safeloader._loader.context.jobs import store_job

        inherited = {*_BASE_ATTRIBUTES, "_payload"}
        own = {name: value for name, value in vars(self).items() if name not in inherited}
        call = Call(*(vars(self)[name] for name in _CALL))
        self._payload = store_job(Job(type(self), own, call))
        try:
            super().start()
        except BaseException:
            self._payload = None
            raise

    def join(self, timeout: float | None = None) -> None:
        super().join(timeout)
        if self._payload and self.exitcode is not None:
            self._payload.free_memory()

    def close(self) -> None:
        super().close()
        self._payload = None

    def __reduce__(self) -> tuple[Any, ...]:
        if self._payload is None or self.pid is not None:
            raise TypeError("a process cannot be pickled")
        state = {name: vars(self)[name] for name in _BASE_ATTRIBUTES.difference(_CALL)}
        state["_survived"] = signals.survived() if self._payload.is_for_worker else None
        return _blank, (), {**state, "_handles": self._payload.handles}


class _Starting(FreshProcess):
    """Stands for the process in the child, until its real class can be loaded."""

    _handles: tuple[list[Any], bytes]
    # The signals that the trainer survives, or None unless this is a loader's worker.
    _survived: frozenset[int] | None

    def run(self) -> None:
        gc.disable()  # importing torch makes a million objects and no garbage
        prepare_interpreter()
        if not self.daemon:  # its parent waits for it at exit, also after Ctrl-C
            signal.signal(signal.SIGINT, signal.default_int_handler)
        if (survived := vars(self).pop("_survived")) is not None:
            signals.follow_trainer(survived)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signals.unblock(_FOLLOWED)

        from safeloader._loader.context.jobs import receive

        cls, attributes, call = receive(*vars(self).pop("_handles"))
        process: Any = self
        process.__class__ = cls
        vars(process).update(zip(_CALL, call, strict=True), **attributes)
        del attributes, call
        process.run()


def _blank() -> _Starting:
    return object.__new__(_Starting)


class Context(SpawnContext):
    """The multiprocessing context that `get_context` returns.

    Its queues carry its `options`. A loader passes its result queue to each worker, so the options
    can be read from that queue as the worker is started.
    """

    Process = Process

    def __init__(self, options: SendOptions) -> None:
        self.options = options

    def Queue(self, maxsize: int = 0) -> Any:
        from safeloader._loader.context.queues import Queue

        return Queue(maxsize, ctx=self)

    def JoinableQueue(self, maxsize: int = 0) -> Any:
        from safeloader._loader.context.queues import JoinableQueue

        return JoinableQueue(maxsize, ctx=self)

    def SimpleQueue(self) -> Any:
        from safeloader._loader.context.queues import SimpleQueue

        return SimpleQueue(ctx=self)

    def Pool(self, *args: Any, **kwargs: Any) -> Any:
        from safeloader._loader.context.queues import Pool

        return Pool(*args, **{**kwargs, "context": self})

    def __reduce__(self) -> tuple[Any, ...]:
        return context_for, tuple(self.options)

    def __repr__(self) -> str:
        return "safeloader.get_context()"


@functools.cache
def context_for(pickling: str, import_script: bool | None, /) -> Context:
    """The context for these options of a loader. Equal options give the same object."""
    return Context(SendOptions(pickling, import_script))


context_for.__module__ = "safeloader"  # where pickles of a context look for it


def get_context() -> SpawnContext:
    """safeloader's spawn context, for the `multiprocessing_context` of any torch loader.

    Its processes get lambdas, the definitions of notebooks and unguarded scripts, and the current
    state of this process. They cannot use CUDA. What cannot be pickled is a `PicklabilityError`.
    Make with it any `Value`, `Lock` or `Queue` that a dataset holds.

    Example:
        context = safeloader.get_context()
        loader = StatefulDataLoader(dataset, num_workers=4, multiprocessing_context=context)
    """
    return context_for(*SendOptions())
