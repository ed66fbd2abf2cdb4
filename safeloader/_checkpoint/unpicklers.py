"""Builds the object in one pickle, with or without trust, and works out why that failed.

`unpickle` is the way in. It uses one of three unpicklers:

    not trusted                `RestrictedUnpickler`
    trusted                    `_Trusting`, Python's fast unpickler in C
    trusted, a legacy stream   `_TrustingPython2`, since Python 2 may have written it. It also
                               reads again whatever `_Trusting` has failed to decode.

All three ask `ReadOptions.replacement` before they look up a global. That is how the reader puts
its own functions in place of torch's, to choose the device and to check sizes.

An error from an unpickler seldom tells the user what to do, since a damaged file can raise almost
anything. So after a failure `_diagnose` reads the opcodes again, building nothing, to see whether
they are well formed. A load that succeeds never pays for that second pass.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, BinaryIO

import torch

from safeloader._checkpoint import load_errors
from safeloader._checkpoint.load_errors import Damaged, Foreign, OverLimit, Problem, Refused
from safeloader._checkpoint.opcodes import JOBLIB_ARRAYS, first_flaw
from safeloader._checkpoint.restricted import Python2Unpickler, RestrictedUnpickler
from safeloader._checkpoint.restrictions import PATHS, Allowed, too_deep
from safeloader._compat.serialization import storage_kind
from safeloader._interrupts import raise_if_from_handler


@dataclass
class ReadOptions:
    """How to read the pickles of one file."""

    trusted: bool
    placeholders: bool  # whether a result may have placeholders in it
    checksummed: bool = False  # whether the bytes are known to be those that were written
    replacements: Mapping[str, Any] = field(default_factory=dict)  # for globals, by full name
    allowed: Allowed = field(default_factory=Allowed)

    def replacement(self, module: str, name: str) -> Any:
        """Return what is used in place of this global, trusted or not, or else None."""
        if "joblib" in module and name in JOBLIB_ARRAYS:
            raise Foreign("a file from joblib.dump", "if you trust it, open it with joblib.load")
        full_name = f"{module}.{name}"
        found = self.replacements.get(full_name) or PATHS.get(full_name)
        return found or storage_kind(module, name)


def unpickle(
    stream: BinaryIO,
    options: ReadOptions,
    persistent_load: Callable[[Any], Any] | None = None,
    *,
    encoding: str = "utf-8",
    is_legacy: bool = False,
) -> Any:
    """Build the pickle at the stream's position, and leave the stream just after that pickle.

    `persistent_load` is given each of torch's references to tensor data, and returns the storage.
    `encoding` is that of strings from Python 2.
    """
    start = stream.tell()
    if options.trusted:
        unpickler: Any = (_TrustingPython2 if is_legacy else _Trusting)(stream, encoding=encoding)
    else:
        unpickler = RestrictedUnpickler(stream, encoding, options.allowed)
    unpickler.replacement = options.replacement
    if persistent_load is not None:
        unpickler.persistent_load = persistent_load
    may_refuse = not (options.trusted or options.placeholders)
    try:
        result = unpickler.load()
        if may_refuse and (refusal := unpickler.refusal()):
            raise refusal
        return result
    except (Damaged, Foreign, OverLimit, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise_if_from_handler(error)
        stream.seek(start)
        if isinstance(error, UnicodeDecodeError) and type(unpickler) is _Trusting:
            return unpickle(stream, options, persistent_load, encoding=encoding, is_legacy=True)
        # A refusal explains any later error: a registered class may have tripped on a placeholder.
        reason = (may_refuse and unpickler.refusal()) or error
        if (problem := _diagnose(reason, stream, options)) is None:
            raise
        raise problem from (None if isinstance(reason, Refused) else error)


def _diagnose(error: Exception, stream: BinaryIO, options: ReadOptions) -> Problem | None:
    """Return the `Problem` that explains an unpickler's error, or None to let the error pass."""
    # Damage comes before a refusal. Otherwise a garbled name would ask the user for trust.
    if not options.checksummed and (flaw := first_flaw(stream)):
        return Damaged(flaw)
    if isinstance(error, Refused):
        return error
    is_of_the_system = isinstance(error, OSError) and error.errno is not None
    if is_of_the_system or isinstance(error, MemoryError) or "allocate memory" in str(error):
        return None
    if options.trusted and not isinstance(error, pickle.UnpicklingError):
        return None  # the file's own classes raised it, and the user needs its traceback
    if isinstance(error, RecursionError):
        return too_deep()
    return load_errors.Unbuildable(error) if options.checksummed else Damaged(error)


class _ImportsAnything:
    """A mixin that lets an unpickler import any global that has no replacement."""

    replacement: Callable[[str, str], Any]

    def find_class(self, module: str, name: str) -> Any:
        """Import a global. If it is missing, the error says how to do without it."""
        module = "torch._tensor" if module == "torch.tensor" else module  # renamed in torch 1.9
        try:
            return self.replacement(module, name) or super().find_class(module, name)  # type: ignore[misc]
        except (ImportError, AttributeError) as error:
            instead = load_errors.WITHOUT_CLASSES.format(" in place of trusted=True")
            text = f"{error}\nThe file needs {module}.{name}. Fix: make it importable. {instead}"
            error.args = (text,)
            if isinstance(error, ImportError):
                error.msg = text
            raise


class _Trusting(_ImportsAnything, pickle.Unpickler):
    """Builds anything, with the unpickler in C."""


class _TrustingPython2(_ImportsAnything, Python2Unpickler):
    """Builds anything, more slowly, from a pickle that may hold text and raw bytes of Python 2."""
