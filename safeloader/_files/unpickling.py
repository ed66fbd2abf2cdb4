"""Reads one pickle, with or without trust, and works out why that failed."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, BinaryIO

import torch

from safeloader._files.allowed import PATHS, Allowed
from safeloader._files.nesting import too_deep
from safeloader._files.opcodes import BoundedReader, Outline, outline
from safeloader._files.problems import Damaged, Joblib, OverLimit, Problem, Refused, Unbuildable
from safeloader._files.python2 import Python2Unpickler
from safeloader._files.restricted import RestrictedUnpickler
from safeloader._torch.serialization import storage_kind


@dataclass(frozen=True)
class Rules:
    """How to read the pickles of one file."""

    trusted: bool
    checksummed: bool  # the bytes are known to be those that were written
    replacements: Mapping[str, Any]  # by full name
    encoding: str = "utf-8"  # of strings from Python 2

    def replacement(self, module: str, name: str) -> Any:
        """What stands in for this global whatever the trust, or None."""
        if _is_joblib_array(module, name):
            raise Joblib()
        full_name = f"{module}.{name}"
        found = self.replacements.get(full_name) or PATHS.get(full_name)
        return found or storage_kind(module, name)


def unpickle(
    stream: BinaryIO, rules: Rules, persistent_load: Callable[[Any], Any] | None = None
) -> Any:
    """The pickle at the stream's position, which ends up just after it."""
    start = stream.tell()

    def run(unpickler: Any) -> Any:
        stream.seek(start)
        if persistent_load is not None:
            unpickler.persistent_load = persistent_load
        return unpickler.load()

    def survey() -> Outline:
        stream.seek(start)
        return outline(stream)

    try:
        if not rules.trusted:
            return run(RestrictedUnpickler(stream, rules.encoding, rules.replacement))
        try:
            return run(_Trusting(stream, rules))
        except ValueError:  # as is a failure to decode, or an array of too few bytes
            if rules.encoding == "latin1" or not survey().has_python_2_bytes:
                raise
        return run(_TrustingPython2(stream, rules))
    except (Damaged, Joblib, OverLimit, torch.OutOfMemoryError):
        raise
    except Exception as error:
        if (problem := _diagnose(error, survey(), rules)) is None:
            raise
        raise problem from (None if isinstance(error, Problem) else error)


def _diagnose(error: Exception, found: Outline, rules: Rules) -> Problem | None:
    """What `error` says about the file, or None if it speaks for itself."""
    if any(_is_joblib_array(*name) for name in found.names):
        return Joblib()
    if found.flaw and not rules.checksummed:
        return Damaged(found.flaw)
    if isinstance(error, Refused):
        names = [".".join(name) for name in found.names if not rules.replacement(*name)]
        return Refused([*error.names, *Allowed().refused(names)], error.other)
    is_of_the_system = isinstance(error, OSError) and error.errno is not None
    if is_of_the_system or isinstance(error, MemoryError) or "allocate memory" in str(error):
        return None
    if rules.trusted and not isinstance(error, pickle.UnpicklingError):
        return None  # from the code of what is being built
    if isinstance(error, RecursionError):
        return too_deep()
    return Unbuildable(error) if rules.checksummed else Damaged(error)


def _is_joblib_array(module: str, name: str) -> bool:
    """Whether this is the marker after which joblib writes an array's bytes, outside any opcode."""
    return "joblib.numpy_pickle" in module and name.endswith("ArrayWrapper")


def _current_module(module: str) -> str:
    return "torch._tensor" if module == "torch.tensor" else module  # renamed in torch 1.9


class _Trusting(pickle.Unpickler):
    def __init__(self, stream: BinaryIO, rules: Rules) -> None:
        super().__init__(stream, encoding=rules.encoding)
        self._replacement = rules.replacement

    def find_class(self, module: str, name: str) -> Any:
        return self._replacement(module, name) or super().find_class(_current_module(module), name)


class _TrustingPython2(Python2Unpickler):
    def __init__(self, stream: BinaryIO, rules: Rules) -> None:
        super().__init__(BoundedReader(stream), rules.encoding)
        self._replacement = rules.replacement

    def find_class(self, module: str, name: str) -> Any:
        return self._replacement(module, name) or super().find_class(_current_module(module), name)
