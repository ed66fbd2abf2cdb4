"""Reads the source for two facts about a value that cannot be sent.

**Would worker code make it again?** Much code opens a handle when it first needs it:

    if self._client is None:            if not _ready:
        self._client = connect()            native.start()
                                            _ready = True

Such an `if` is a `Guard`: it tests a name that it also assigns. If the handle cannot be sent, the
worker gets the names as they were before their first use, and so runs the guarded lines itself. It
must get the flag `_ready` together with the set-up, or else neither.

**Is the worker's own still the right one?** A worker that imports a module makes its own top-level
handles. They stand for the trainer's, unless a later line has put something else in their place.
`lines_that_assign` looks for such a line, and `calls_on` for a call of a method that does so.
"""

from __future__ import annotations

import ast
import builtins
import functools
import linecache
import logging
import re
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from safeloader._inspection import source
from safeloader._inspection.graph import class_attribute, per_code
from safeloader._inspection.ownership import is_users, user_methods
from safeloader._inspection.parts import attributes_of, base_of
from safeloader._snapshot.nodes import UNSET
from safeloader._snapshot.program.advice import CORE_PACKAGES, sounds_like_setup
from safeloader._snapshot.program.hazards import guarded_lines
from safeloader._user_code import is_user_module, namespace_of, user_modules

_CONSTRUCTORS = "__init__", "__post_init__", "__new__"
_CELL = re.compile(r"python-input-|ipykernel_\d+")  # in the made-up file name of a cell
_LOOKS_FOR_ABSENCE = {"hasattr", "__dict__", "vars", "globals"}


class Guard(NamedTuple):
    """A test with the lines that it controls, such as `if self.db is None: self.db = connect()`.

    If those lines assign a name that the test reads, they are taken to run only on first use.
    """

    tested: frozenset[str]
    assigned: frozenset[str]
    called: tuple[tuple[str, ...], ...]  # the dotted name of each call that is a whole statement
    by_absence: bool  # whether the test is for a name that does not exist, as with `hasattr`


class FirstUse:
    """Finds the guards in the functions that workers run."""

    def __init__(self, functions: Iterable[types.FunctionType]) -> None:
        self._functions = [each for each in functions if each.__name__ not in _CONSTRUCTORS]

    def before_first_use(self, name: str, values: dict[str, Any], cls: type) -> dict[str, Any]:
        """Find the names to reset so that worker code makes `name` again, with the value for each.

        For `if self.db is None: self.db = connect()`, the result is `{"db": None}`. A flag that the
        same guard tests and sets is reset too. `UNSET` means that the name is to be deleted.

        `values` holds all the attributes of the object that has `name`, and `cls` is that object's
        class. The result is empty if no guard or cached property would make the value again.
        """
        member = type(class_attribute(cls, name))
        if hasattr(member, "__get__") and "cached" in member.__name__.lower():
            return {name: UNSET}
        for _, guard in self._guards(name):
            flags = (guard.tested & guard.assigned & values.keys()) | {name}
            return {
                each: UNSET if guard.by_absence else False if values.get(each) is True else None
                for each in flags
            }
        return {}

    def is_filled(self, name: str) -> bool:
        """Whether workers add entries to the container of this name, as to a cache."""
        return any(
            each.fills
            for function in self._functions
            for each in source.assignments_in_function(function.__code__, name)
        )

    def guards_hidden_setup(self, flag: str) -> bool:
        """Whether this flag records that a library has been set up, as `_ready` does above.

        Such a call may change state that the trainer cannot see or send, such as a C library's. A
        worker must then get the flag as False, so that it makes the call itself.
        """
        return any(
            flag in guard.tested and any(_is_hidden(name, function) for name in guard.called)
            for function, guard in self._guards(flag)
        ) and any(flag in _turned_on(function.__code__) for function in self._functions)

    def runs(self, filename: str, line: int) -> bool:
        """Whether this line is in a function that workers run."""
        codes = (x.__code__ for x in self._functions if x.__code__.co_filename == filename)
        nodes = filter(None, map(source.definition_of, codes))
        return any(node.lineno <= line <= (node.end_lineno or 0) for node in nodes)

    def marks_as_done(self, flag: str) -> bool:
        """Whether a function sets this flag once, so as to skip its work the next time."""
        files = {x.__code__.co_filename for x in self._functions if flag in x.__code__.co_names}
        is_assigned = re.compile(rf"^[ \t]+(\w+\.)?{flag} = (True|\d)", re.MULTILINE).search
        is_candidate = any(is_assigned(_text_of(file)) for file in files)  # spares the parsing
        return is_candidate and any(flag in guard.tested for _, guard in self._guards(flag))

    def _guards(self, name: str) -> Iterator[tuple[types.FunctionType, Guard]]:
        """The guards that assign `name`, on their own lines or in a function that they call."""
        setters = [x for x in self._functions if name in _all_names(x)]
        callers = {name, *(each.__name__ for each in setters)}
        for function in self._functions:
            if callers.isdisjoint(_all_names(function)):
                continue
            for guard in guards_in(function.__code__):
                called = {dotted[-1] for dotted in guard.called}
                inner = (assigned_in(x.__code__) for x in setters if x.__name__ in called)
                assigned = guard.assigned.union(*inner)
                if name in assigned and not assigned.isdisjoint(guard.tested):
                    yield function, guard._replace(assigned=assigned)


def _all_names(function: types.FunctionType) -> frozenset[str]:
    """The names that a function's code uses, with those of the variables that it captures."""
    return source.names_in(function.__code__).union(function.__code__.co_freevars)


def _is_hidden(dotted: tuple[str, ...], function: types.FunctionType, depth: int = 2) -> bool:
    """Whether calling this dotted name, in `function`, may set a library up.

    Any call into a third-party library counts. A call into a core package counts only if its name
    sounds like set-up. A call of the user's own function is followed, up to `depth` calls deep.
    """
    root = function.__globals__.get(dotted[0], sys.modules.get(dotted[0]))
    if root is None or hasattr(builtins, dotted[0]):
        return False
    if type(root) is types.FunctionType and is_users(root):
        inner = _calls([source.definition_of(root.__code__) or ast.Pass()]) if depth else ()
        return any(_is_hidden(each, root, depth - 1) for each in inner)
    is_named = issubclass(type(root), (type, types.FunctionType, types.BuiltinFunctionType))
    if issubclass(type(root), types.ModuleType):
        if is_user_module(root):
            return False
        package = root.__name__
    elif is_users(root) or issubclass(type(root), logging.Logger):
        return False
    else:
        package = str((root if is_named else type(root)).__module__)
    # What the standard library, NumPy and torch do is mostly done to their arguments.
    is_core = package.partition(".")[0] in CORE_PACKAGES - {"ctypes"}
    return sounds_like_setup(dotted[-1]) and package != "builtins" if is_core else True


def later_methods(cls: type) -> list[types.FunctionType]:
    """The methods that the user wrote for a class, other than its constructors."""
    return [method for method in user_methods(cls) if method.__name__ not in _CONSTRUCTORS]


def may_have_settings(obj: object) -> bool:
    """Whether the user's object may have been configured after its constructor ran.

    That is so if a later method or any other line assigns one of its plain attributes, such as a
    number or a list. Making the object again would lose that setting.
    """
    held = attributes_of(obj).items()
    plain = [
        name for name, x in held if x is None or base_of(type(x)) is type(x) or type(x) is bool
    ]
    later = {x for method in later_methods(type(obj)) for x in assigned_in(method.__code__)}
    return any(name in later or lines_that_assign(name, None) for name in plain)


@per_code
def guards_in(code: types.CodeType) -> list[Guard]:
    """Make a `Guard` of each test in a function: an `if`, a `try`, or `x = x or make()`."""
    function = source.definition_of(code)
    nodes = [*ast.walk(function)] if function else []
    # After `client = self._client`, a test of `client` is a test of `_client` too.
    aliases = {
        target.id: _names(node.value, code)
        for node in reversed(nodes)
        if isinstance(node, ast.Assign)
        for target in node.targets
        if isinstance(target, ast.Name)
    }

    def guard(test: ast.AST, body: list[Any], by_absence: bool = False) -> Guard:
        tested = _names(test, code)
        tested = tested.union(*(aliases.get(name, ()) for name in tested))
        by_absence |= not _LOOKS_FOR_ABSENCE.isdisjoint(tested)
        return Guard(tested, _stored(body, code), _calls(body), by_absence)

    found = []
    for node in nodes:
        if isinstance(node, ast.If):
            leaves = isinstance(node.body[-1], ast.Return)  # then all later lines are guarded
            rest = [x for x in nodes if isinstance(x, ast.stmt) and x.lineno > node.lineno]
            found.append(guard(node.test, rest if leaves else [*node.body, *node.orelse]))
        elif isinstance(node, ast.Try):
            found.append(guard(ast.Module(node.body, []), node.handlers, by_absence=True))
        elif isinstance(node, ast.Assign):  # as in `x = x or make()`
            choices = ast.BoolOp, ast.IfExp, ast.Compare
            found += [guard(x, [node]) for x in ast.walk(node.value) if isinstance(x, choices)]
    return found


@per_code
def assigned_in(code: types.CodeType) -> frozenset[str]:
    """The names of the variables and attributes that a function assigns."""
    return _stored([source.definition_of(code) or ast.Pass()], code)


@per_code
def _turned_on(code: types.CodeType) -> frozenset[str]:
    """The names to which a function assigns anything but a false constant, such as `False`."""
    nodes = ast.walk(source.definition_of(code) or ast.Pass())
    stores = [x for x in nodes if isinstance(x, ast.Assign | ast.AnnAssign | ast.Expr)]
    return _stored([x for x in stores if getattr(x.value, "value", True)], code)


def _names(tree: ast.AST, code: types.CodeType) -> frozenset[str]:
    """The variables, attributes and strings that occur in a syntax tree, other than `self`."""
    found = (_name(node) for node in ast.walk(tree))
    return frozenset(_as_stored(name, code) for name in found if name and name != "self")


def _stored(body: list[Any], code: types.CodeType) -> frozenset[str]:
    """The names that `body` assigns, as in `x = 1`, `a.x = 1`, `a["x"] = 1` or `setattr`."""
    found = []
    for node in (inner for outer in body for inner in ast.walk(outer)):
        if isinstance(getattr(node, "ctx", None), ast.Store):
            found.append(_name(node.slice if isinstance(node, ast.Subscript) else node))
        elif isinstance(node, ast.Call) and str(_name(node.func)).strip("_") == "setattr":
            found += [_name(x) for x in node.args[:2] if isinstance(x, ast.Constant)]
    return frozenset(_as_stored(name, code) for name in found if name)


def _name(node: ast.AST) -> str | None:
    match node:
        case ast.Name(id=name) | ast.Attribute(attr=name) | ast.Constant(value=str(name)):
            return name
    return None


def _as_stored(name: str, code: types.CodeType) -> str:
    """The name as Python stores it: inside the class `Rows`, `__lock` is `_Rows__lock`."""
    if name.startswith("__") and not name.endswith("__"):
        return next((each for each in code.co_names if each.endswith(name)), name)
    return name


def _calls(body: list[Any]) -> tuple[tuple[str, ...], ...]:
    """The dotted name of each call in `body` that is a whole statement, as `native.start()` is."""
    return tuple(
        tuple(ast.unparse(node.value.func).split("."))
        for outer in body
        for node in ast.walk(outer)
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)
    )


# ---- Assignments after the import ----


class Line(NamedTuple):
    """A line of the user's that assigns to a name, or adds to the container that is there."""

    filename: str
    assignment: source.Assignment
    is_later: bool  # whether the line may not run when a worker imports the file

    def __str__(self) -> str:
        return f"{self.filename}:{self.assignment.line}"


def lines_that_assign(name: str, home: str | None, everywhere: bool = True) -> list[Line]:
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
    return files + [file for file in [*linecache.cache] if _CELL.search(file)]


@functools.lru_cache(maxsize=4096)
def _lines_that_set_attribute(name: str, files: tuple[str, ...]) -> list[Line]:
    """Find the lines in these files that assign `name` on an object, as in `cfg.name = 1`."""
    # Parsing a project takes seconds, so only a file whose text may have such a line is parsed.
    word, changes = re.escape(name), r"\s*([-+|]?=[^=]|[,\[]|\.(append|add|extend|insert|setd|upd))"
    may_set = re.compile(rf"(?<!self)\.{word}\b{changes}|[\"']{word}[\"'](\]\s*=[^=]|,)").search
    chosen = [x for x in dict.fromkeys(files) if name in _text_of(x) and may_set(_text_of(x))]
    return [line for file in chosen for line in _lines_in(file, name) if line.assignment.owner]


@functools.lru_cache(maxsize=4096)
def _lines_in(file: str, name: str) -> list[Line]:
    """Find the lines in one file that assign or fill `name`, other than on `self`."""
    every = _assignments_in(file) if name in _text_of(file) else []
    # `table["key"] = value` changes only that key, which has an assignment of its own.
    keyed = {each.line for each in every if each.owner[-1:] == (name,) and not each.fills}
    return [
        Line(file, x, x.in_function or x.line in _guarded(file) or not is_imported(file))
        for x in every
        if x.name == name and x.owner[:1] != ("self",) and not (x.fills and x.line in keyed)
    ]


_assignments_in = functools.cache(source.assignments_in_file)


@functools.cache
def _text_of(file: str) -> str:
    return "".join(source.lines_of(file))


@functools.cache
def _guarded(file: str) -> set[int]:
    """The numbers of the lines that are under this file's `__main__` guard."""
    tree: Any = source.nodes_of(file)[0]
    return guarded_lines(tree)


def call_lines(file: str, name: str) -> list[tuple[str, int, str]]:
    """Find the calls of `name` in a file that may not run when a worker imports that file.

    Only a call made for its effect counts: a whole statement, or the subject of a `with`. Each is
    given as its file, its line, and the callee as written, such as "cv2.setNumThreads".
    """
    nodes = source.nodes_of(file) if name in _text_of(file) else ()
    functions = [x for x in nodes if isinstance(x, ast.FunctionDef | ast.AsyncFunctionDef)]
    calls = [node.value for node in nodes if isinstance(node, ast.Expr)]
    calls += [node.context_expr for node in nodes if isinstance(node, ast.withitem)]
    return [
        (file, call.lineno, ast.unparse(call.func))
        for call in calls
        if isinstance(call, ast.Call) and _name(call.func) == name
        if call.lineno in _guarded(file)
        or any(x.lineno < call.lineno <= (x.end_lineno or 0) for x in functions)
        or not is_imported(file)
    ]


def calls_on(variable: str) -> list[tuple[str, int, str]]:
    """Find the calls such as `variable.method(...)` in the user's files, as `call_lines` does."""
    is_call = re.compile(rf"\b{re.escape(variable)}\.(\w+)\(").findall
    files = [file for file in _user_files(True) if f"{variable}." in _text_of(file)]
    return [
        line
        for file in files
        for method in sorted({*is_call(_text_of(file))})
        for line in call_lines(file, method)
        if line[2].split(".")[-2:-1] == [variable]
    ]


def methods_that_assign(cls: type, name: str) -> set[str]:
    """Name the class's `later_methods` that assign this attribute, directly or through another."""
    methods = later_methods(cls)
    found = {each.__name__ for each in methods if name in assigned_in(each.__code__)}
    while more := {x.__name__ for x in methods if found & source.names_in(x.__code__)} - found:
        found |= more
    return found


def deletes_from(name: str, files: list[str]) -> bool:
    """Whether any of these files has a line that takes entries out of a table of this name."""
    deletes = rf"\bdel [\w.]*\b{name}\[|\b{name}\.(pop|popitem|clear)\(|\.dict\([\w.]*\b{name},"
    return any(re.search(deletes, text) for text in map(_text_of, files) if name in text)


def is_imported(file: str) -> bool:
    """Whether workers run this file's top level. They never run a cell or an unguarded script."""
    is_script = file == namespace_of(sys.modules["__main__"]).get("__file__")
    return not (file.startswith("<") or _CELL.search(file)) and (
        not is_script or bool(_guarded(file))
    )
