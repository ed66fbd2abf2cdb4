"""Carries an exception from a worker to the trainer."""

from __future__ import annotations

import pickle
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

from safeloader._errors import PicklabilityError
from safeloader._inspect.places import is_user_file


class _Verbatim(str):
    """KeyError shows the repr of its argument, which would put a traceback on one line."""

    def __repr__(self) -> str:
        return str(self)


class Failure(NamedTuple):
    kind: bytes  # the pickled class
    summary: str  # one line: class, message and place
    text: str
    report: Any = None

    def exception(self, advice: str = "") -> Exception:
        """The same type as in the worker, or RuntimeError if one string cannot make that."""
        text = self.text + advice
        if self.report is not None:
            return PicklabilityError(text, self.report)
        try:
            kind = pickle.loads(self.kind)
            error = kind(_Verbatim(text) if issubclass(kind, KeyError) else text)
            if isinstance(error, Exception) and not isinstance(error, StopIteration):
                return error if self.text.partition("\n")[0] in str(error) else _caused(error, text)
        except Exception:
            pass
        return RuntimeError(text)


def _caused(error: Exception, text: str) -> Exception:
    """For a class whose message ignores its argument."""
    error.__cause__ = RuntimeError(text)
    return error


def noted(error: Exception, note: str, advice: str = "") -> Exception:
    """For an exception that is raised in the trainer. Python shows the note from 3.11 on."""
    vars(error).setdefault("__notes__", []).append(note + advice)
    return error


def summarise(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if is_user_file(frame.filename)] or frames
    first_line = traceback.format_exception_only(error)[0].strip().partition("\n")[0]
    return f"{first_line} at {_place(own[-1])}" if own else first_line


def _place(frame: traceback.FrameSummary) -> str:
    return f"{frame.filename}:{frame.lineno}"


def capture(
    error: BaseException, worker_id: int, doing: str, dumps: Callable[[object], bytes]
) -> Failure:
    try:
        kind = dumps(type(error))
    except Exception:
        kind = b""
    heading = f"Caught {type(error).__name__} in DataLoader worker process {worker_id}."
    report = getattr(error, "report", None) if isinstance(error, PicklabilityError) else None
    summary = summarise(error)
    if report is not None:
        return Failure(kind, summary, f"{heading}\nIt was {doing}.\n{error}", report)
    trace = "".join(traceback.format_exception(error))
    return Failure(kind, summary, f"{heading}\nIt was {doing}: {summary}\nOriginal {trace}")
