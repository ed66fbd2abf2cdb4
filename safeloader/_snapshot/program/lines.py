"""Finds the user's lines that may have changed an object since its module was imported.

A worker that imports a module makes its own top-level handles. They stand for the trainer's only if
no later line has put something else in their place, or has set them up in another way. The search
goes by names, and so also finds a line that has not run yet.
"""

from __future__ import annotations

import ast
import functools
import linecache
import re
import sys
from typing import Any, NamedTuple

from safeloader._inspection import source
from safeloader._snapshot.program.hazards import guarded_lines
from safeloader._user_code import namespace_of, user_modules

_CELL = re.compile(r"python-input-|ipykernel_\d+")  # in the made-up file name of a cell
_STATEMENT = re.compile(r"(?:^|[:;,]|with )[ \t]*(?:\w+\.)*(\w+)\(", re.MULTILINE)


class Line(NamedTuple):
    """A line of the user's that assigns to a name, or adds to the container that is there."""

    filename: str
    assignment: source.Assignment
    is_later: bool  # whether the line may not run when a worker imports the file

    def __str__(self) -> str:
        return f"{self.filename}:{self.assignment.line}"


class Call(NamedTuple):
    """A line of the user's that calls something for its effect."""

    filename: str
    lineno: int
    callee: str  # as it is written, such as "cv2.setNumThreads"

    @property
    def name(self) -> str:
        return self.callee.rpartition(".")[2]

    @property
    def receiver(self) -> str:
        """The name before the last dot."""
        return self.callee.rpartition(".")[0].rpartition(".")[2]

    def lost(self) -> str:
        """Say that workers lack the effect of this call."""
        return (
            f"{self.filename}:{self.lineno}: what {self.callee} sets up cannot be sent to workers. "
            'Fix: repeat that call in worker_init_fn, or pass pickling="quiet" to go on without it.'
        )


def that_assign(name: str, home: str | None, everywhere: bool = True) -> list[Line]:
    """Find the user's lines that assign to a global or an attribute of this name, on any object.

    If `name` is a global, `home` is its module's file: only there does a bare `name = ...` count.
    With `everywhere=False`, only that file and the script are searched. Assignments to `self.name`
    are left out.
    """
    files = _user_files(everywhere)
    at_home = _lines_in(home, name) if home else []
    elsewhere = _lines_that_set_attribute(name, tuple(file for file in files if file != home))
    return [*at_home, *elsewhere]


def _user_files(everywhere: bool) -> list[str]:
    """The script or the notebook's cells and, if `everywhere`, the user's other files."""
    modules = user_modules() if everywhere else [sys.modules["__main__"]]
    files = [str(namespace_of(module).get("__file__")) for module in modules]
    return [*files, *cells()]


def cells() -> dict[str, Any]:
    """Return `linecache`'s entry for each cell of a notebook, whose text is in no file."""
    return {file: entry for file, entry in linecache.cache.copy().items() if _CELL.search(file)}


@functools.lru_cache(maxsize=4096)
def _lines_that_set_attribute(name: str, files: tuple[str, ...]) -> list[Line]:
    """Find the lines in these files that assign `name` on an object, as in `cfg.name = 1`."""
    # Parsing a project takes seconds, so only a file whose text may have such a line is parsed.
    word, changes = re.escape(name), r"\s*([-+|]?=[^=]|[,\[]|\.(append|add|extend|insert|setd|upd))"
    may_set = re.compile(rf"(?<!self)\.{word}\b{changes}|[\"']{word}[\"'](\]\s*=[^=]|,)").search
    chosen = [x for x in dict.fromkeys(files) if name in text_of(x) and may_set(text_of(x))]
    return [line for file in chosen for line in _lines_in(file, name) if line.assignment.owner]


@functools.lru_cache(maxsize=4096)
def _lines_in(file: str, name: str) -> list[Line]:
    """Find the lines in one file that assign or fill `name`, other than on `self`."""
    every = _assignments_in(file) if name in text_of(file) else []
    # `table["key"] = value` changes only that key, which has an assignment of its own.
    keyed = {each.line for each in every if each.owner[-1:] == (name,) and not each.fills}
    return [
        Line(file, x, x.in_function or x.line in _guarded(file) or not _is_imported(file))
        for x in every
        if x.name == name and x.owner[:1] != ("self",) and not (x.fills and x.line in keyed)
    ]


_assignments_in = functools.cache(source.assignments_in_file)


@functools.cache
def text_of(file: str) -> str:
    return "".join(source.lines_of(file))


@functools.cache
def _guarded(file: str) -> set[int]:
    """The numbers of the lines that are under this file's `__main__` guard."""
    tree: Any = source.nodes_of(file)[0]
    return guarded_lines(tree)


def calls_of(name: str, file: str) -> list[Call]:
    """Find the calls of `name` in a file that may not run when a worker imports that file.

    Only a call made for its effect counts: a whole statement, or the subject of a `with`.
    """
    return [x for x in _calls_in(file) if x.name == name] if name in called_for_effect(file) else []


@functools.cache
def _calls_in(file: str) -> list[Call]:
    nodes = source.nodes_of(file)
    functions = [x for x in nodes if isinstance(x, ast.FunctionDef | ast.AsyncFunctionDef)]
    later = _guarded(file).union(*(range(x.lineno, (x.end_lineno or 0) + 1) for x in functions))
    calls = [node.value for node in nodes if isinstance(node, ast.Expr)]
    calls += [node.context_expr for node in nodes if isinstance(node, ast.withitem)]
    return [
        Call(file, call.lineno, ast.unparse(call.func))
        for call in calls
        if isinstance(call, ast.Call) and (call.lineno in later or not _is_imported(file))
    ]


@functools.cache
def called_for_effect(file: str) -> frozenset[str]:
    """The names that a file may call as `calls_of` asks. This is quick, since nothing is parsed."""
    return frozenset(_STATEMENT.findall(text_of(file)))


def calls_on(variable: str) -> list[Call]:
    """Find the calls such as `variable.add(x)` and `variable[0].set(x)`, as `calls_of` does."""
    return _calls_on(variable, tuple(_user_files(True)))


@functools.lru_cache(maxsize=4096)
def _calls_on(variable: str, files: tuple[str, ...]) -> list[Call]:
    starts = re.compile(rf"(^|\.){re.escape(variable)}[.\[]").search
    mentioning = [
        file for file in files if re.search(rf"\b{re.escape(variable)}[.\[]", text_of(file))
    ]
    return [call for file in mentioning for call in _calls_in(file) if starts(call.callee)]


def attributes_set_on(variable: str) -> list[Line]:
    """Find the lines that set `variable.name` or `variable["name"]` after a worker's import."""
    return _attributes_set_on(variable, tuple(_user_files(True)))


@functools.lru_cache(maxsize=4096)
def _attributes_set_on(variable: str, files: tuple[str, ...]) -> list[Line]:
    names_in = re.compile(rf"\b{re.escape(variable)}(?:\.|\[.)(\w+)(?:.\])? *[-+*]?=[^=]").findall
    named = [(x, y) for x in files if variable in text_of(x) for y in {*names_in(text_of(x))}]
    found = [line for file, name in sorted(named) for line in _lines_in(file, name)]
    return [x for x in found if x.is_later and x.assignment.owner[-1:] == (variable,)]


def deletes_from(name: str, files: list[str]) -> bool:
    """Whether any of these files has a line that takes entries out of a table of this name."""
    deletes = rf"\bdel [\w.]*\b{name}\[|\b{name}\.(pop|popitem|clear)\(|\.dict\([\w.]*\b{name},"
    return any(re.search(deletes, text) for text in map(text_of, files) if name in text)


def _is_imported(file: str) -> bool:
    """Whether workers run this file's top level. They never run a cell or an unguarded script."""
    is_script = file == namespace_of(sys.modules["__main__"]).get("__file__")
    return not (file.startswith("<") or _CELL.search(file)) and (
        not is_script or bool(_guarded(file))
    )
