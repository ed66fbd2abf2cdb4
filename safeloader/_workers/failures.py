"""Carries an exception from a worker to the trainer."""

from __future__ import annotations

import pickle
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

from safeloader._errors import PicklabilityError, WorkerCudaError
from safeloader._inspect.places import user_line
from safeloader._state.advice import setup_advice

RECEIVING = "The DataLoader was receiving"  # a note that lacks only the indices


class _Verbatim(str):
    """A string that is its own repr, which is what KeyError shows of its argument."""

    def __repr__(self) -> str:
        return str(self)


class Failure(NamedTuple):
    """An exception of a worker, in a form that can always be sent."""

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


class LocalFailure(NamedTuple):
    """An exception of the trainer's own, which is raised as itself."""

    error: Exception
    note: str = ""

    @property
    def summary(self) -> str:
        return summarise(self.error)

    def exception(self, advice: str = "") -> Exception:
        """The error, with its note. Python shows notes from 3.11 on."""
        if self.note:
            vars(self.error).setdefault("__notes__", []).append(self.note + advice)
        return self.error


def _caused(error: Exception, text: str) -> Exception:
    """Attach the text as a cause, for a class whose message ignores its argument."""
    error.__cause__ = RuntimeError(text)
    return error


def summarise(error: BaseException) -> str:
    """One line: the error's class, its message and the user's line."""
    line = user_line(error, or_innermost=True)
    first_line = traceback.format_exception_only(error)[0].strip().partition("\n")[0]
    return f"{first_line} at {line}" if line else first_line


def capture(
    error: BaseException, worker_id: int, doing: str, dumps: Callable[[object], bytes]
) -> Failure:
    """Describe an error that a worker met while `doing` something."""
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
    trace += "" if isinstance(error, WorkerCudaError) else setup_advice(error)
    return Failure(kind, summary, f"{heading}\nIt was {doing}: {summary}\nOriginal {trace}")
