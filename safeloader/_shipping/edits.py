"""Finds the places where the user's code assigns to a module's or a class's attribute."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from safeloader._places import is_user_file, namespace_of
from safeloader._shipping.bindings import Binding
from safeloader._shipping.bytecode import Assignment, assignments
from safeloader._shipping.homes import Home, Homes
from safeloader._shipping.script import frames, running_main_code
from safeloader._shipping.sources import compile_quietly

# Their attributes describe the process itself, or are carried with its settings.
_PER_PROCESS = {"sys", "warnings", "logging", "threading", "multiprocessing"}


class Edit(NamedTuple):
    home: Home
    assignment: Assignment
    on_import: bool  # a worker makes the same assignment as it imports `home`

    @property
    def place(self) -> str:
        return f"{self.assignment.code.co_filename}:{self.assignment.line}"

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


def edits(homes: Homes) -> Iterator[Edit]:
    """Assignments in the script, the user's modules that it imports, and code met or running."""
    for value in list(homes.main.namespace.values()):
        if issubclass(type(value), ModuleType):
            homes.of_namespace(namespace_of(value))
        elif issubclass(type(value), (type, FunctionType)):
            homes.of_definition(value)
    for frame in frames():
        if is_user_file(frame.f_code.co_filename):
            homes.of_namespace(frame.f_globals)
    for home in homes.users():
        guarded = homes.script.guarded if homes.script and home.name == "__main__" else set()
        for code in _code_of(home):
            for assignment in assignments(code):
                top_level = assignment.code == code and assignment.line not in guarded
                yield Edit(home, assignment, home.imported and top_level)


def _code_of(home: Home) -> list[CodeType]:
    if home.source and home.source.code:
        return [home.source.code]
    if home.name != "__main__":
        return []
    cells = home.namespace.get("_ih", ())  # IPython's input history
    compiled = (compile_quietly(cell, "<cell>") for cell in cells if isinstance(cell, str))
    functions = [value for value in home.namespace.values() if type(value) is FunctionType]
    own = [function.__code__ for function in functions if function.__globals__ is home.namespace]
    return [*running_main_code(), *filter(None, compiled), *own]


def library_flags(homes: Homes) -> Iterator[tuple[Binding, Edit]]:
    """The current value of each `library.FLAG` that the user's code assigns."""
    seen = set()
    for edit in list(edits(homes)):
        owner: Any = edit.owner() if edit.assignment.owner else None
        name = edit.assignment.name
        if isinstance(owner, type) and name in vars(owner):
            home, binding = (
                homes.of_definition(owner),
                Binding(owner, name, vars(owner)[name], "attribute"),
            )
        elif type(owner) is dict and name in owner and "__name__" in owner:
            home = homes.of_namespace(owner)
            binding = Binding(home, name, owner[name], "global")
        else:
            continue
        if (
            home
            and home.library
            and home.name not in _PER_PROCESS
            and (id(owner), name) not in seen
        ):
            seen.add((id(owner), name))
            yield binding, edit
