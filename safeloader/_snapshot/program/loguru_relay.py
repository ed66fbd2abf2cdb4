"""Passes what a worker logs with loguru to the trainer's sinks.

A worker's `logging` records already travel to the trainer. So each loguru message is wrapped in
such a record, and the trainer logs it again with loguru.
"""

from __future__ import annotations

import importlib
import logging
import traceback
from typing import Any

from safeloader._inspection.graph import Reduction

_NAME = "safeloader.loguru"
_FIELDS = ("name", "module", "function", "line")
_PARTS = {"file": ("name", "path"), "process": ("id", "name")}
_relayed = False


def _logger() -> Any:
    return importlib.import_module("loguru").logger


def _core() -> Any:
    return _logger()._core


def reduce_core(core: object) -> Reduction | None:
    """Reduce the core of loguru's global logger to the worker's own core.

    A logger that the dataset holds, as from `logger.bind(...)`, then logs through the relay too.
    """
    return (_core, ()) if core is _core() else None


class _Receiver(logging.Handler):
    """In the trainer: logs a worker's record with loguru, with its original line and process."""

    def emit(self, record: logging.LogRecord) -> None:
        sent = vars(record)["loguru"]

        def patch(own: dict[str, Any]) -> None:
            own.update({name: sent[name] for name in _FIELDS})
            own["extra"].update(sent["extra"])
            for name in _PARTS:
                own[name] = type(own[name])(*sent[name])

        level = sent["level"] if sent["level"] in _core().levels else record.levelno
        _logger().patch(patch).log(level, record.getMessage())


def receive_records() -> tuple[Any, ...]:
    """In the trainer: listen for records, and return the arguments of `send_records`."""
    logger, core = logging.getLogger(_NAME), _core()
    logger.propagate = logger.disabled = False
    logger.handlers = [_Receiver()]
    levels = {name: level.no for name, level in core.levels.items()}
    return core.min_level, levels, [(name[:-1], on) for name, on in core.activation_list[::-1]]


def note_relay() -> None:
    """In a worker: note whether `logging` records are being passed to the trainer.

    Call this before the user's code is imported, since that code may add root handlers of its own.
    """
    global _relayed
    _relayed = bool(logging.root.handlers)


def is_relayed() -> bool:
    """In a worker: whether `logging` records are being passed to the trainer."""
    return _relayed


def send_records(lowest: float, levels: dict[str, int], activation: list[tuple[str, bool]]) -> None:
    """In a worker: replace loguru's sinks with one that leads to the trainer.

    The arguments are the trainer's lowest level, its levels by name, and the modules for which it
    has enabled or disabled logging.
    """
    if not _relayed:
        return
    handlers = [{"sink": _send, "level": lowest, "format": "{message}"}]
    _logger().configure(
        handlers=handlers if isinstance(lowest, int) else [],  # it is infinite with no sinks
        levels=[
            {"name": name, "no": no} for name, no in levels.items() if name not in _core().levels
        ],
        activation=[("", True), *activation],
    )


def _send(message: Any) -> None:
    """Wrap a loguru message in a `logging` record for the trainer. This is a worker's only sink."""
    record = message.record
    sent = {name: record[name] for name in (*_FIELDS, "extra")} | {"level": record["level"].name}
    sent |= {name: [getattr(record[name], part) for part in _PARTS[name]] for name in _PARTS}
    text = record["message"]
    if record["exception"]:
        text += "\n" + "".join(traceback.format_exception(*record["exception"])).rstrip()
    fields = {"name": _NAME, "levelno": record["level"].no, "msg": text, "loguru": sent}
    logging.root.callHandlers(logging.makeLogRecord(fields))
