"""The spawn context, which gives any loader built on torch's engine safeloader's kind of worker.

A child imports this package before torch, so whatever needs torch is imported on first use.
"""

from __future__ import annotations

import functools
from multiprocessing.context import SpawnContext
from typing import Any

from safeloader._context.job import SendOptions
from safeloader._context.process import Process


class Context(SpawnContext):
    """Its queues pass `options` on to the workers of a loader that are started with them."""

    Process = Process

    def __init__(self, options: SendOptions) -> None:
        self.options = options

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
        return context_for, tuple(self.options)

    def __repr__(self) -> str:
        return "safeloader.get_context()"


@functools.cache
def context_for(pickling: str, import_script: bool | None, /) -> Context:
    """The one context that carries these options of a loader."""
    return Context(SendOptions(pickling, import_script))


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
