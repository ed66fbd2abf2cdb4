"""The spawn context, which gives any loader built on torch's engine safeloader's kind of worker.

A child imports this package before torch, so whatever needs torch is imported on first use.
"""

from __future__ import annotations

from multiprocessing.context import SpawnContext
from typing import Any

from safeloader._context.process import Process


class Context(SpawnContext):
    Process = Process

    def Queue(self, maxsize: int = 0) -> Any:
        from safeloader._context.queues import Queue

        return Queue(maxsize, ctx=self)

    def JoinableQueue(self, maxsize: int = 0) -> Any:
        from safeloader._context.queues import JoinableQueue

        return JoinableQueue(maxsize, ctx=self)

    def SimpleQueue(self) -> Any:
        from safeloader._context.queues import SimpleQueue

        return SimpleQueue(ctx=self)

    def Pool(self, *args: Any, **kwargs: Any) -> Any:
        from safeloader._context.queues import Pool

        return Pool(*args, **{**kwargs, "context": self})

    def __reduce__(self) -> tuple[Any, ...]:
        return get_context, ()

    def __repr__(self) -> str:
        return "safeloader.get_context()"


_CONTEXT = Context()


def get_context() -> SpawnContext:
    """safeloader's spawn context, for the `multiprocessing_context` of any torch loader.

    Its processes get lambdas, the definitions of notebooks and unguarded scripts, and the current
    state of this process. They cannot use CUDA. What cannot be pickled is a `PicklabilityError`.
    Make with it any `Value`, `Lock` or `Queue` that a dataset holds.
    """
    return _CONTEXT
