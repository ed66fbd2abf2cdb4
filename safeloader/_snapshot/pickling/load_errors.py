"""Finds which part of the dataset has failed to unpickle in a worker.

Unpickling is repeated by Python's own, slow unpickler, which is made to go on past each failure.
The objects that failed are then looked for in the result, which gives their paths.
"""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Callable
from typing import Any

from safeloader._errors import PicklabilityError
from safeloader._inspection.graph import walk
from safeloader._inspection.parts import edges_of

_PythonUnpickler: Any = pickle._Unpickler
# The opcodes that run an object's code, each with the number of values that it takes.
_CALLS = {pickle.REDUCE[0]: 2, pickle.NEWOBJ[0]: 2, pickle.NEWOBJ_EX[0]: 3, pickle.BUILD[0]: 2}


def _going_on(opcode: int) -> Callable[[Any], None]:
    def load(unpickler: Any) -> None:
        taken = unpickler.stack[-_CALLS[opcode] :]
        below = len(unpickler.stack) - len(taken)
        try:
            _PythonUnpickler.dispatch[opcode](unpickler)
        except Exception as error:
            failed = taken[0] if opcode == pickle.BUILD[0] else type("Failed", (), {})()
            unpickler.stack[below:] = [failed]
            # A state setter's result is dropped, so the object that it was given is blamed too.
            given = taken[1][:1] if opcode == pickle.REDUCE[0] else ()
            for obj in (failed, *given):
                unpickler.failures.setdefault(id(obj), (obj, error))

    return load


class Tolerant(_PythonUnpickler):  # type: ignore[misc]
    """An unpickler that puts a blank object in the place of each that it cannot make."""

    dispatch = {**_PythonUnpickler.dispatch, **{code: _going_on(code) for code in _CALLS}}

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.failures: dict[int, tuple[object, Exception]] = {}

    def persistent_load(self, substitute: object) -> object:
        return substitute

    def explain(self) -> PicklabilityError | None:
        """Load the pickle, a dict of roots, and return an error that names its first failure."""
        with contextlib.suppress(Exception):
            nodes = {id(x.obj): x for x in walk(self.load(), lambda node: edges_of(node.obj))}
            for key, (_, error) in self.failures.items():
                if key in nodes:
                    return PicklabilityError(
                        f"{nodes[key].path()} was pickled, but unpickling it in a worker raised "
                        f"{error!r}. Fix: make it on first use in __getitem__, or keep it at the "
                        "top level of a module, where each worker makes its own."
                    )
        return None
