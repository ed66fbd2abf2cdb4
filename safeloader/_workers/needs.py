"""Which workers can serve a loader: some of what a process is given or does cannot be undone."""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from safeloader._inspect.places import namespace_of

_MOST_WRAPPERS = 3


class Needs(NamedTuple):
    """What a loader asks of a worker."""

    script: object  # the main script that it imports, or None
    at_start: Sequence[object]  # objects that reach a process only as it starts
    init: Hashable  # `code_of` the worker_init_fn
    fresh: bool  # it must not have served before
    reloads: int  # the trainer's count of reloaded modules


class History(NamedTuple):
    """What a worker has done for good."""

    script: object
    init: Hashable
    reloads: int
    has_served: bool = True  # or else it has only imported

    def allows(self, needs: Needs) -> bool:
        if needs.fresh and self.has_served:
            return False
        return self.script == needs.script and self.init in (None, needs.init)


def code_of(function: object, depth: int = _MOST_WRAPPERS) -> Hashable:
    """A value that is equal for two callables with the same code, that which they wrap included."""
    if function is None:
        return None
    own: Hashable = None
    if isinstance(function, functools.partial):
        parts = [function.func, *function.args, *function.keywords.values()]
    elif isinstance(function, types.MethodType):
        parts = [function.__func__]
    elif isinstance(function, types.FunctionType):
        own, parts = function.__code__, []
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # it is empty
                parts.append(cell.cell_contents)
    elif isinstance(function, (type, types.BuiltinFunctionType)):
        own, parts = (function.__module__, function.__qualname__), []
    else:
        call = type(function).__call__
        own = getattr(call, "__code__", type(function).__qualname__)
        parts = [*namespace_of(function).values()]
    inner = [code_of(part, depth - 1) for part in parts if depth and callable(part)]
    return own, *inner
