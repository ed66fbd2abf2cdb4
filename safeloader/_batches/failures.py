"""Carries an error from where a batch was made to the `next()` call that raises it.

An exception may not survive pickling, so a worker sends a `Failure`: its class and its text. An
error from the trainer's own process travels as a `LocalFailure`, and is raised as itself.
"""

from __future__ import annotations

import contextlib
import copy
import inspect
import os
import pickle
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

from safeloader._errors import PicklabilityError, WorkerCudaError
from safeloader._process.debugging import debugger_advice
from safeloader._snapshot.program.advice import setup_advice
from safeloader._user_code import is_user_file, user_line

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


class _Verbatim(str):
    """A string that is its own repr. `KeyError` shows the repr of its argument."""

    def __repr__(self) -> str:
        return str(self)


class Failure(NamedTuple):
    """An exception of a worker, in a form that can always be sent."""

    kind: bytes  # the pickled class
    summary: str  # one line: class, message and place
    text: str
    report: Any = None
    # For a probe: the class and the message alone, and the fields of the user's `Line` or None.
    origin: tuple[str, tuple[Any, ...] | None] | None = None

    def exception(self, advice: str = "") -> Exception:
        """Rebuild the error, with `advice` after its text.

        The error has the same class as in the worker. If that class cannot be built from a single
        string, it is a RuntimeError.
        """
        error = self._rebuilt(self.text + advice)
        vars(error)["_in_worker"] = self.origin
        return error

    def _rebuilt(self, text: str) -> Exception:
        if self.report is not None:
            return PicklabilityError(text, self.report)
        with contextlib.suppress(Exception):
            kind = pickle.loads(self.kind)
            error = kind(_Verbatim(text) if issubclass(kind, KeyError) else text)
            if isinstance(error, Exception) and not isinstance(error, StopIteration):
                if self.text.partition("\n")[0] not in str(error):  # it has ignored its argument
                    error.__cause__ = RuntimeError(text)
                return error
        return RuntimeError(text)

    def discard(self) -> None:
        """Do nothing: unlike a `LocalFailure`, this holds no frames."""


class LocalFailure:
    """Holds an exception that was raised in the trainer, until `next()` raises it again.

    `exception` returns it only once, and then forgets it. An exception refers to the frames that it
    has passed through, so keeping it would keep the caller's locals and tensors alive.
    """

    def __init__(self, error: Exception, note: str = "") -> None:
        self._errors, self.note = [error], note

    @property
    def summary(self) -> str:
        return summarise(self._errors[0])

    def exception(self, advice: str = "") -> Exception:
        """Return the error and forget it. Its `note`, followed by `advice`, is added as a note.

        Python shows an exception's notes from 3.11 on.
        """
        if not self._errors:  # an interrupt came between giving it away and raising it
            return RuntimeError(f"This batch failed, and an interrupt hid the error. {self.note}")
        if self.note:
            vars(self._errors[0]).setdefault("__notes__", []).append(self.note + advice)
        return self._errors.pop()

    def discard(self) -> None:
        """Let go of an error that will not be raised."""
        while self._errors:
            clear_own_frames(self._errors.pop())


class ReceivingFailure(LocalFailure):
    """An error in unpickling a worker's batch. The `advice` for it says which batch that was."""


def detached(error: Exception) -> Exception:
    """A copy of an error that refers to no frame, and so may be kept, or raised again."""
    try:
        twin = copy.copy(error)
    except Exception:  # its constructor does not take its `args`
        twin = RuntimeError(summarise(error))
    twin.__suppress_context__ = True
    return twin


def clear_own_frames(error: BaseException) -> None:
    """Empty the locals of safeloader's finished frames that an error refers to.

    Such a local often refers back to the error. The cycle would keep the user's frames alive, with
    all their tensors, until the garbage collector next runs.
    """
    errors, seen = [error], set()
    while errors:
        if id(error := errors.pop()) in seen:
            continue
        seen.add(id(error))
        errors += filter(None, (error.__cause__, error.__context__))
        passed = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        while passed and (caller := passed[0].f_back) and _is_own(caller):
            passed.insert(0, caller)
        for frame in filter(_is_own, passed):
            with contextlib.suppress(RuntimeError):  # it is still running
                frame.clear()


def _is_own(frame: FrameType) -> bool:
    is_generator = frame.f_code.co_flags & inspect.CO_GENERATOR  # clearing would close it
    return str(frame.f_globals.get("__name__")).startswith("safeloader.") and not is_generator


def summarise(error: BaseException) -> str:
    """Describe an error in one line: its class, its message and the user's line."""
    line = user_line(error, or_innermost=True)
    first_line = traceback.format_exception_only(error)[0].strip().partition("\n")[0]
    # A line of safeloader's own, as in its `default_collate`, would look like the cause.
    return f"{first_line} at {line}" if line and not line[0].startswith(_PACKAGE) else first_line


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
    trace = _traceback_for_user(error) + debugger_advice(error)
    trace += "" if isinstance(error, WorkerCudaError | PicklabilityError) else setup_advice(error)
    text = f"{heading}\nIt was {doing}: {summary}\nOriginal {trace}"
    line = user_line(error) or user_line(error.__cause__ or error)
    message = "".join(traceback.format_exception_only(error)).strip()
    return Failure(kind, summary, text, origin=(message, line and tuple(line)))


def _traceback_for_user(error: BaseException) -> str:
    """Format an error and its causes, with each traceback starting at the user's first frame.

    A traceback with no frame of the user's starts at the first frame that is not safeloader's. One
    that lies wholly in safeloader is kept, since it may show a bug of ours.
    """
    whole = traceback.TracebackException.from_exception(error, compact=True)
    parts = [whole]
    while parts:
        part = parts.pop()
        parts += [cause for cause in (part.__cause__, part.__context__) if cause is not None]
        files = [frame.filename for frame in part.stack]
        users = [at for at, file in enumerate(files) if is_user_file(file)]
        others = [at for at, file in enumerate(files) if not file.startswith(_PACKAGE)]
        del part.stack[: (users or others or [0])[0]]
    return "".join(whole.format())
