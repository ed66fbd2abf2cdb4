"""Patches torch's loader, so that listeners can watch it and replace its iterator or its context.

This is the only place that changes torch's classes. It wraps six of their methods in place while
there is a listener, and puts the originals back after the last listener has gone. No class is
replaced, so subclasses and earlier imports are affected too. `__init__` is not wrapped: Lightning
swaps that for its own, and later puts back whatever it had found.

It imports nothing of torch until it is needed, as it may itself be imported while torch is.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

from safeloader._compat.view import LoaderView

_listeners: list[Listener] = []
_replaced: list[tuple[type, str, object, object]] = []  # class, name, torch's own, the wrapper


class Listener:
    """The base of objects that watch torch's loaders. A subclass overrides the events it needs.

    A "loader" here may be any object that torch's iterators accept.
    """

    def built(self, loader: Any) -> None:
        """torch's constructor is about to return.

        The event comes again whenever the loader makes an iterator, so a listener must expect
        repeats.
        """

    def new_iterator(self, loader: Any) -> Any:
        """Return an iterator to use in place of torch's, or None."""

    def starting(self, loader: Any, iterator: Any) -> None:
        """An iterator is being constructed, by whichever engine. The event may come twice."""

    def context(self, loader: Any) -> Any:
        """Return a multiprocessing context to use in place of the loader's, or None."""

    def started(self, loader: Any) -> None:
        """torch's `__iter__` has begun an epoch."""


def add(listener: Listener) -> None:
    """Start telling a listener of events. If an event is under way, it hears that event too."""
    if not _replaced:
        _wrap_methods()
    if listener not in _listeners:
        _listeners.append(listener)


def remove(listener: Listener) -> None:
    """Stop telling a listener. Once none is left, torch's classes are as they were."""
    if listener in _listeners:
        _listeners.remove(listener)
    while _replaced and not _listeners:
        cls, name, original, wrapper = _replaced.pop()
        if vars(cls).get(name) is wrapper:  # else another library has wrapped it since
            setattr(cls, name, original)


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """Leave torch's loaders to torch for the time of a block."""
    before = [*_listeners]
    _listeners.clear()
    try:
        yield
    finally:
        since = [*_listeners]
        _listeners.clear()
        for listener in (*before, *since):
            add(listener)


def given_context(loader: Any) -> Any:
    """The context that a loader was given, whatever listeners say."""
    return getattr(loader, "_DataLoader__multiprocessing_context", None)


def makes_own_iterator(cls: type) -> bool:
    """Whether this class, or a base of it, replaces torch's iterator as opposed to wrapping it."""
    for base in cls.__mro__:
        method: Any = vars(base).get("_get_iterator")
        while hasattr(method, "__wrapped__"):
            method = method.__wrapped__
        code = getattr(method, "__code__", None)
        foreign = not base.__module__.startswith(("torch.utils.", "safeloader"))
        if foreign and code and "_get_iterator" not in code.co_names:
            return True
    return False


def _tell(event: str, *arguments: Any) -> Any:
    """Call each listener's method for `event`, and return the first answer that is not None."""
    answers = (getattr(listener, event)(*arguments) for listener in _listeners)
    return next((answer for answer in answers if answer is not None), None)


def _check_worker_count(original: Callable[..., None], loader: Any) -> None:
    """Wraps the last step of torch's constructor, which torchdata's copy of it has too."""
    original(loader)
    _tell("built", loader)


def _get_iterator(original: Callable[..., Any], loader: Any) -> Any:
    iterator = _tell("new_iterator", loader)
    return original(loader) if iterator is None else iterator


def _iterate(original: Callable[..., Any], loader: Any) -> Any:
    iterator = original(loader)
    _tell("started", loader)
    return iterator


def _get_context(original: Callable[..., Any], loader: Any) -> Any:
    return _tell("context", loader) or original(loader)


def _set_up(original: Callable[..., None], iterator: Any, loader: Any) -> None:
    _tell("starting", loader.viewed if type(loader) is LoaderView else loader, iterator)
    original(iterator, loader)


def _set_up_workers(original: Callable[..., None], iterator: Any, loader: Any) -> None:
    _tell("starting", loader, iterator)
    context = _tell("context", loader)
    if context is not None and context is not loader.multiprocessing_context:
        loader = LoaderView(loader, multiprocessing_context=context)  # fastai's cannot be set
    original(iterator, loader)


def _wrap_methods() -> None:
    module = importlib.import_module("torch.utils.data.dataloader")
    _wrap(module.DataLoader, "check_worker_number_rationality", _check_worker_count)
    _wrap(module.DataLoader, "_get_iterator", _get_iterator)
    _wrap(module.DataLoader, "__iter__", _iterate)
    _wrap(module.DataLoader, "multiprocessing_context", _get_context)
    _wrap(module._BaseDataLoaderIter, "__init__", _set_up)
    _wrap(module._MultiProcessingDataLoaderIter, "__init__", _set_up_workers)


def _wrap(cls: type, name: str, around: Callable[..., Any]) -> None:
    """Replace a method or a property's getter, so that calls go to `around(original, ...)`."""
    original = vars(cls)[name]
    function: Any = original.fget if isinstance(original, property) else original

    @functools.wraps(function)
    def method(*args: Any, **kwargs: Any) -> Any:
        return around(function, *args, **kwargs)

    wrapper = original.getter(method) if isinstance(original, property) else method
    setattr(cls, name, wrapper)
    _replaced.append((cls, name, original, wrapper))
