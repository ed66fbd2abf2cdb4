"""Keeps Ctrl-C, or an exception from any signal handler, from leaving a step half done.

Python raises such an exception in the main thread between any two instructions. That includes the
first instruction of an `__exit__` method and of a `finally` block, so neither can promise to undo a
change. So the engine holds signals while it deals with workers:

    uninterrupted(work)      handlers do not run until `work` is over,
        interruptible(wait)  except in here, where `work` waits or calls the user's code.

Code under `uninterrupted` is ordinary code, and may rely on `with` and `finally`.

Holding signals takes two system calls. So code that the trainer runs in between the user's own,
such as pickling and making a batch without workers, does not hold them. It undoes its changes by
`with_cleanup`, and takes its locks from `new_lock`.

A worker imports this module before torch.
"""

from __future__ import annotations

import _thread
import contextlib
import functools
import gc
import importlib
import inspect
import itertools
import signal
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any, ParamSpec, TypeVar

_T = TypeVar("_T")
_P = ParamSpec("_P")

# An alarm is not held, since it is how the user's code limits its own time.
_NAMES = "SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU", "SIGBREAK"
_HELD = [int(getattr(signal, name)) for name in _NAMES if hasattr(signal, name)]
_ALL = [*map(int, signal.valid_signals())]
_INSISTING_SECONDS = 1.0  # after which a second signal gets through, should held code ever hang
_signal = importlib.import_module("_signal")  # `signal` adds microseconds, to look up its enums


class _Gate:
    """Lets signals through to their handlers, or holds them. `_gate` is the one instance."""

    def __init__(self) -> None:
        self.closed_by: int | None = None  # the main thread's id, while signals are held
        self.held: dict[int, tuple[Any, float]] = {}  # by signal: its handler, and when it came

    def on_signal(self, handler: Any, number: int, frame: FrameType | None) -> None:
        """Stands in for `handler`."""
        if self.closed_by == _thread.get_ident():
            _, came = self.held.setdefault(number, (handler, time.monotonic()))
            if time.monotonic() - came < _INSISTING_SECONDS:
                return
        self.held.pop(number, None)
        handler(number, frame)

    def open(self, replaced: Iterable[tuple[int, Any]] = ()) -> None:
        """Take these stand-ins away, and call the handlers of the signals that were held."""
        for number, stand_in in replaced:
            if _signal.getsignal(number) is stand_in:  # or the user's code has set another
                _signal.signal(number, stand_in.args[0])
        self.closed_by = None
        while self.held:
            number, (handler, _) = self.held.popitem()
            handler(number, sys._getframe())


_gate = _Gate()


def uninterrupted(work: Callable[..., _T], *arguments: Any) -> _T:
    """Call `work(*arguments)`, and put signals off until it is over or calls `interruptible`.

    Blocking the signals would not be enough. Any other thread could take one, and Python would
    still run its handler in this thread.
    """
    thread = _thread.get_ident()
    if thread == _gate.closed_by or thread != threading.main_thread().ident:
        return work(*arguments)
    replaced = []
    try:
        try:
            for number in _HELD:
                if callable(handler := _signal.getsignal(number)):
                    stand_in = functools.partial(_gate.on_signal, handler)
                    replaced.append((number, stand_in))
                    _signal.signal(number, stand_in)
            _gate.closed_by = thread
            return work(*arguments)
        finally:
            _gate.open(replaced)
    except BaseException:
        _gate.open(replaced)  # a signal may have cut the first call short
        raise


def without_interrupts(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Decorate a function, so that each call of it is `uninterrupted`."""

    @functools.wraps(function)
    def held(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        return uninterrupted(functools.partial(function, *args, **kwargs))

    return held


def interruptible(work: Callable[..., _T], *arguments: Any) -> _T:
    """Call `work(*arguments)` with signals let through, beginning with those that were held."""
    thread = _thread.get_ident()
    if thread != _gate.closed_by:
        return work(*arguments)
    try:
        _gate.open()
        return work(*arguments)
    finally:
        _gate.closed_by = thread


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
    handlers = filter(callable, map(_signal.getsignal, numbers))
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
    if came_from_handler(error, _ALL):
        raise error
