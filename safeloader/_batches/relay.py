"""Passes a worker's log records and warnings to the trainer's handlers and filters.

The worker calls `forward_to`. The trainer gives what arrives to an `Announcer`.
"""

from __future__ import annotations

import logging
import sys
import traceback
import warnings
from collections.abc import Callable
from typing import Any

from safeloader._batches.messages import Logged, Warned
from safeloader._errors import SafeLoaderWarning
from safeloader._user_code import frames, namespace_of

_PLAIN = (str, int, float, bool, type(None))


class _Forwarder(logging.Handler):
    def __init__(self, send: Callable[[object], None]) -> None:
        super().__init__()
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        try:
            fields = {name: _portable(value) for name, value in vars(record).items()}
            fields.update(msg=record.getMessage(), args=None, exc_info=None)
            if record.exc_info:
                fields["exc_text"] = "".join(traceback.format_exception(*record.exc_info)).rstrip()
            self._send(Logged(fields))
        except Exception:
            self.handleError(record)


def _portable(value: Any) -> Any:
    """Make a log record's field safe to pickle, by turning all but plain values into strings."""
    if type(value) in (list, tuple):
        return type(value)(map(_portable, value))
    if type(value) is dict:
        return {_portable(key): _portable(item) for key, item in value.items()}
    return value if type(value) in _PLAIN else str(value)


def remove_handlers() -> None:
    """Take away the handlers and filters that importing has given to loggers.

    The trainer has the same handlers, so each record would otherwise be logged twice.
    """
    for logger in (logging.root, *logging.root.manager.loggerDict.values()):
        if isinstance(logger, logging.Logger):
            logger.handlers, logger.filters, logger.propagate = [], [], True


def forward_to(send: Callable[[object], None]) -> None:
    """Send all of this worker's log records and warnings with `send`, and nowhere else."""
    remove_handlers()
    logging.root.addHandler(_Forwarder(send))

    def show(message: Any, category: type, filename: str, lineno: int, *_: Any, **__: Any) -> None:
        names = [(cls.__module__, cls.__qualname__) for cls in category.__mro__]
        send(Warned(str(message), names, filename, lineno, _module_running(filename)))

    warnings.showwarning = show


def _module_running(filename: str) -> str | None:
    """Return the name of the module whose code in this file is on the stack, or None."""
    for frame, _ in frames():
        if frame.f_code.co_filename == filename:
            return frame.f_globals.get("__name__")
    return None


class Announcer:
    """Repeats workers' log records and warnings in the trainer.

    Each of safeloader's own warnings is given only once.
    """

    def __init__(self) -> None:
        self._given: set[str] = set()
        self._registries: dict[str, dict[Any, Any]] = {}

    def is_new(self, text: str) -> bool:
        """Remember this text, and return whether it had not been seen before."""
        new = text not in self._given
        self._given.add(text)
        return new

    def announce(self, message: Logged | Warned) -> None:
        """Log the record, or give the warning, as if it came from the same line in this process."""
        if isinstance(message, Logged):
            record = logging.makeLogRecord(message.record)
            record.levelname = logging.getLevelName(record.levelno)
            logging.getLogger(record.name).handle(record)
            return
        known = (namespace_of(sys.modules.get(home)).get(name) for home, name in message.category)
        category = next(cls for cls in known if isinstance(cls, type) and issubclass(cls, Warning))
        if category is not SafeLoaderWarning or self.is_new(message.text):
            registry = self._registries.setdefault(message.filename, {})
            place = message.filename, message.lineno
            module = message.module or message.filename  # with None, the warning is dropped
            warnings.warn_explicit(message.text, category, *place, module, registry)
