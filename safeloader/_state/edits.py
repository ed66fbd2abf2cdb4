"""Finds the places where the user's code assigns to a module's or a class's attribute."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from safeloader._inspect.bytecode import per_code
from safeloader._inspect.places import namespace_of
from safeloader._inspect.statements import (
    Assignment,
    Name,
    assignments,
    assignments_to,
    may_assign_outside,
    scopes,
)
from safeloader._state.bindings import Binding
from safeloader._state.modules import ModuleIndex, ModuleInfo
from safeloader._state.script import running_main_code
from safeloader._state.sources import compile_quietly

# Their attributes describe the process itself, or are carried with its settings.
_PER_PROCESS = {"sys", "warnings", "logging", "threading", "multiprocessing"}


class Site(NamedTuple):
    """A line of the user's code."""

    home: ModuleInfo
    code: CodeType
    in_function: bool
    line: int

    def __str__(self) -> str:
        return f"{self.code.co_filename}:{self.line}"

    def on_import(self, homes: ModuleIndex) -> bool:
        """Whether a worker runs this line as it imports the module."""
        guarded = homes.script.guarded if homes.script and self.home.name == "__main__" else ()
        return self.home.imported and not self.in_function and self.line not in guarded


class Edit(NamedTuple):
    site: Site
    assignment: Assignment

    @property
    def place(self) -> str:
        return str(self.site)

    def on_import(self, homes: ModuleIndex) -> bool:
        return self.site.on_import(homes)

    def owner(self) -> object:
        """What is assigned to: a dict of globals, an object, or None if it cannot be told."""
        target, namespace = self.assignment.target, self.site.home.namespace
        if len(target.parts) == 1:
            return namespace
        owner = follow(target._replace(parts=target.parts[:-1]), namespace)[-1]
        return namespace_of(owner) if issubclass(type(owner), ModuleType) else owner


def follow(name: Name, namespace: dict[str, Any]) -> list[Any]:
    """The object that each part of a dotted name gives, or None. It runs none of their code."""
    found = [(sys.modules if name.imported else namespace).get(name.parts[0])]
    for part in name.parts[1:]:
        found.append(inspect.getattr_static(found[-1], part, None))
    return found


def edits_named(homes: ModuleIndex, name: object) -> list[Edit]:
    """The assignments to a global or an attribute of this name, and what fills one."""
    return [
        Edit(Site(home, code, in_function, each.line), each)
        for home in homes.all_users()
        for whole in code_of(home)
        for code, in_function in _scopes_by_name(whole).get(name, ())
        for each in assignments_to(str(name), code)
    ]


@per_code
def _scopes_by_name(whole: CodeType) -> dict[object, list[tuple[CodeType, bool]]]:
    found: dict[object, list[tuple[CodeType, bool]]] = {}
    for code, in_function in scopes(whole):
        for name in {*code.co_names, *(x for x in code.co_consts if type(x) is str)}:
            found.setdefault(name, []).append((code, in_function))
    return found


@per_code
def _outside_assignments(whole: CodeType) -> list[tuple[CodeType, bool, Assignment]]:
    return [
        (code, in_function, each)
        for code, in_function in scopes(whole)
        if may_assign_outside(code)
        for each in assignments(code)
        if each.owner and each.owner[0] not in ("", "self") and not each.fills
    ]


def code_of(home: ModuleInfo) -> list[CodeType]:
    """The module's code or, for a session with no file, as much of it as can be found."""
    if home.source:
        return [home.source.code] if home.source.code else []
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
        found = (each for whole in code_of(home) for each in _outside_assignments(whole))
        for code, in_function, assignment in found:
            edit = Edit(Site(home, code, in_function, assignment.line), assignment)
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
