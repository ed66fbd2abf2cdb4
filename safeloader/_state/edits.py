"""Finds the places where the user's code assigns to a module's or a class's attribute."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from safeloader._inspect.bytecode import Assignment, assignments, per_code
from safeloader._inspect.places import namespace_of
from safeloader._state.bindings import Binding
from safeloader._state.modules import ModuleIndex, ModuleInfo
from safeloader._state.script import running_main_code
from safeloader._state.sources import compile_quietly

# Their attributes describe the process itself, or are carried with its settings.
_PER_PROCESS = {"sys", "warnings", "logging", "threading", "multiprocessing"}


class Edit(NamedTuple):
    home: ModuleInfo
    assignment: Assignment

    @property
    def place(self) -> str:
        return f"{self.assignment.filename}:{self.assignment.line}"

    def on_import(self, homes: ModuleIndex) -> bool:
        """Whether a worker makes the same assignment as it imports `home`."""
        guarded = homes.script.guarded if homes.script and self.home.name == "__main__" else ()
        top_level = self.assignment.function is None and self.assignment.line not in guarded
        return top_level and self.home.imported

    def owner(self) -> object:
        """What is assigned to: a dict of globals, an object, or None if it cannot be told."""
        if not self.assignment.owner:
            return self.home.namespace
        root, *path = self.assignment.owner
        scope = sys.modules if self.assignment.imported_root else self.home.namespace
        owner = scope.get(root)
        for name in path:
            owner = (vars(owner) if isinstance(owner, type) else namespace_of(owner)).get(name)
        return namespace_of(owner) if issubclass(type(owner), ModuleType) else owner


def edits_named(homes: ModuleIndex, name: object, own: ModuleInfo | None) -> list[Edit]:
    """Assignments to an attribute of this name anywhere, or to such a global in `own`."""
    return [
        Edit(home, assignment)
        for home in homes.all_users()
        for code in _code_of(home, wanted=home is own)
        for assignment in _by_name(code).get(name, ())
    ]


@per_code
def _by_name(code: CodeType) -> dict[object, list[Assignment]]:
    found: dict[object, list[Assignment]] = {}
    for assignment in assignments(code):
        found.setdefault(assignment.name, []).append(assignment)
    return found


@per_code
def _to_attributes(code: CodeType) -> list[Assignment]:
    return [each for each in assignments(code) if each.owner and each.owner[0] != "self"]


def _code_of(home: ModuleInfo, wanted: bool = False) -> list[CodeType]:
    if home.source:
        wanted = wanted or home.name == "__main__" or home.source.may_set_attributes
        return [home.source.code] if wanted and home.source.code else []
    if home.name != "__main__":
        return []
    cells = home.namespace.get("_ih", ())  # IPython's input history
    compiled = (compile_quietly(cell, "<cell>") for cell in cells if isinstance(cell, str))
    functions = [value for value in home.namespace.values() if type(value) is FunctionType]
    own = [function.__code__ for function in functions if function.__globals__ is home.namespace]
    return [*running_main_code(), *filter(None, compiled), *own]


def library_flags(homes: ModuleIndex) -> Iterator[tuple[Binding, Edit]]:
    """The current value of each `library.FLAG` that the user's code assigns."""
    seen = set()
    for home in homes.all_users():
        for assignment in (each for code in _code_of(home) for each in _to_attributes(code)):
            edit = Edit(home, assignment)
            owner = edit.owner()
            if (id(owner), assignment.name) not in seen:
                seen.add((id(owner), assignment.name))
                if flag := _flag(homes, owner, assignment.name):
                    yield flag, edit


def _flag(homes: ModuleIndex, owner: Any, name: str) -> Binding | None:
    if issubclass(type(owner), type) and name in vars(owner):
        home = homes.of_definition(owner)
        binding = Binding(owner, name, vars(owner)[name], "attribute")
    elif type(owner) is dict and name in owner and "__name__" in owner:
        home = homes.of_namespace(owner)
        binding = Binding(home, name, owner[name], "global")
    else:
        return None
    return binding if home and home.library and home.name not in _PER_PROCESS else None
