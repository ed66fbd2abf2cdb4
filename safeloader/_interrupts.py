"""Keeps Ctrl-C, or an exception from any signal handler, from leaving a step half done.

Python raises such an exception in the main thread between any two instructions. That includes the
first instruction of an `__exit__` method and of a `finally` block, so neither can promise to undo a
change. Code that changes something which outlives the call therefore uses one of two functions:

- `with_cleanup`, for a change to the process that is undone afterwards, such as switching off the
  garbage collector. The work in between may be long, and can be interrupted.
- `uninterrupted`, for a short step that must be finished once it has begun, such as starting a
  process and writing it down.

For the same reason, every lock that the trainer's main thread takes comes from `new_lock`.

A worker imports this module before torch.
"""

from __future__ import annotations

import _thread
import contextlib
import functools
import gc
import inspect
import itertools
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any, ParamSpec, TypeVar

_T = TypeVar("_T")
_P = ParamSpec("_P")


def with_cleanup(cleanup: Callable[[], object], work: Callable[..., _T], *arguments: Any) -> _T:
    """Call `work(*arguments)` and then `cleanup()`, wherever an interrupt lands.

    The change that `cleanup` undoes belongs inside `work`. `cleanup` must do no harm if that change
    was never made, or if it runs twice: it is repeated whenever there was an exception, because
    the exception may have cut its first run short.
    """
    try:
        result = work(*arguments)
        cleanup()
    except BaseException:
        cleanup()
        raise
    return result


def with_setting(
    change: Callable[[Any], object], now: Any, value: Any, work: Callable[..., _T], *arguments: Any
) -> _T:
    """Call `change(value)`, then `work(*arguments)`, and in any case `change(now)` at the end."""

    def changed() -> _T:
        change(value)
        return work(*arguments)

    return with_cleanup(functools.partial(change, now), changed)


def uninterrupted(work: Callable[..., _T], *arguments: Any) -> _T:
    """Call `work(*arguments)`, and put off Ctrl-C until it has returned.

    Blocking the signal would not be enough. Any other thread could take it, and Python would still
    run the handler in this one.
    """
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        return work(*arguments)
    came: list[int] = []
    set_handler = functools.partial(signal.signal, signal.SIGINT)
    try:
        return with_setting(set_handler, handler, lambda n, _: came.append(n), work, *arguments)
    finally:
        if came:
            handler(signal.SIGINT, None)


def new_lock() -> _thread.RLock:
    """Make a reentrant lock that a `with` block releases, wherever an interrupt lands."""
    return _ReleasingLock() if sys.version_info >= (3, 14) else _thread.RLock()


class _ReleasingLock(_thread.RLock):  # type: ignore[misc]
    """A lock that releases itself if an interrupt lands just as it has been taken.

    Python 3.14 runs signal handlers after a compiled `__enter__` has returned and before the `with`
    block has begun, so `__exit__` is never called. It does not do so after an `__enter__` that is
    written in Python. `__exit__` stays compiled, since a Python method can be cut off at its start.
    """

    def __enter__(self) -> None:  # type: ignore[override]
        taken: list[bool] = []
        try:
            taken.extend(map(self.acquire, [True]))  # takes it and notes that, in one step of C
        except BaseException:
            if taken:
                self.release()
            raise


def without_collector(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Decorate a function that makes many objects and little garbage, as pickling does.

    The garbage collector is off while it runs, since each of its passes would walk the dataset.
    A call that finds the collector off leaves it alone: another thread may be about to turn it on.
    """

    @functools.wraps(function)
    def paused(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        def work() -> _T:
            gc.disable()
            return function(*args, **kwargs)

        return with_cleanup(gc.enable, work) if gc.isenabled() else function(*args, **kwargs)

    return paused


_quiet = threading.local()


class _MatchesInQuietThreads(type):
    def __subclasscheck__(cls, category: type) -> bool:
        return getattr(_quiet, "is_on", False)


class _QuietWarning(Warning, metaclass=_MatchesInQuietThreads):
    """As a filter's category, it matches any warning of a thread inside `without_warnings`."""


def without_warnings(work: Callable[..., _T], *arguments: Any) -> _T:
    """Call `work(*arguments)`, which must be short, and show none of its warnings.

    `warnings.catch_warnings` would hide other threads' warnings too, and two threads that overlap
    in it restore each other's filters. So this adds one filter, and takes that one away again.
    """

    def quietly() -> _T:
        filters: Any = warnings.filters
        filters.insert(0, ignoring := ("ignore", None, _QuietWarning, None, 0))
        _quiet.is_on = True
        try:
            return work(*arguments)
        finally:
            _quiet.is_on = False
            with contextlib.suppress(ValueError):  # another thread has reset the filters
                filters.remove(ignoring)

    return uninterrupted(quietly)


def came_from_handler(error: BaseException, signals: Iterable[int]) -> bool:
    """Whether a handler of one of these signals raised `error`.

    A handler is known by its code. One that is an object, or has uninstalled itself, is known by
    its arguments instead: the signal's number, and the frame that it has interrupted.
    """
    numbers = set(signals)
    handlers = [signal.getsignal(number) for number in numbers]
    codes = [getattr(getattr(each, "func", each), "__code__", None) for each in handlers]
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return any(frame.f_code is code for frame in frames for code in codes) or any(
        second is interrupted and type(first) is int and first in numbers
        for interrupted, frame in itertools.pairwise(frames)
        for first, second in itertools.pairwise(_arguments_of(frame))
    )


def _arguments_of(frame: FrameType) -> list[object]:
    if str(frame.f_globals.get("__name__")).startswith("safeloader."):
        return []  # reading its locals would copy them, and so keep the error alive in a cycle
    names, rest, _, values = inspect.getargvalues(frame)
    more = values.get(rest or "")
    return [*map(values.get, names), *(more if type(more) is tuple else ())]


def raise_if_from_handler(error: Exception) -> None:
    """Raise `error` again if a signal handler raised it. Call this before hiding an error."""
    if came_from_handler(error, signal.valid_signals()):
        raise error
