"""Reads the source to tell whether worker code would make a value again, if it were missing.

Much code opens a handle when it first needs it:

    if self._client is None:            if not _ready:
        self._client = connect()            native.start()
                                            _ready = True

Such an `if` is a `Guard`: it tests a name that it also assigns. If the handle cannot be sent, the
worker gets the names as they were before their first use, and so runs the guarded lines itself. It
must get the flag `_ready` together with the set-up, or else neither.
"""

from __future__ import annotations

import ast
import builtins
import functools
import logging
import re
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from safeloader._inspection import source
from safeloader._inspection.graph import class_attribute, per_code
from safeloader._inspection.names import names_in, reads
from safeloader._inspection.ownership import is_user_class, is_users, user_methods
from safeloader._inspection.parts import attributes_of, base_of
from safeloader._snapshot.program import lines
from safeloader._snapshot.program.advice import CORE_PACKAGES, sounds_like_setup
from safeloader._snapshot.program.modules import functions_of, is_compiled
from safeloader._user_code import is_user_module

UNSET: Any = ...  # the value of a name that is to be deleted
_CONSTRUCTORS = "__init__", "__post_init__", "__new__"
_LOOKS_FOR_ABSENCE = {"hasattr", "__dict__", "vars", "globals"}


class Guard(NamedTuple):
    """A test with the lines that it controls, such as `if self.db is None: self.db = connect()`.

    If those lines assign a name that the test reads, they are taken to run only on first use.
    """

    tested: frozenset[str]
    assigned: frozenset[str]
    called: tuple[tuple[str, ...], ...]  # the dotted name of each call that is a whole statement
    lines: range
    by_absence: bool  # whether the test is for a name that does not exist, as with `hasattr`


class Setup(NamedTuple):
    """What the lines behind a flag do besides setting a library up."""

    assigned: frozenset[str]  # the names that they assign or fill, with the flag's
    is_compiled: bool  # whether the set-up is a call into compiled code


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
        for function, guard in self._guards(name):
            found = reads(function.__code__)
            is_on_self = name in found.self_attributes and name not in found.attributes
            if is_on_self and is_user_class(cls) and function not in user_methods(cls):
                continue  # it is another class's attribute of the same name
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

    def hidden_setups(self) -> dict[str, Setup]:
        """Find the flags that record set-up in a library, as `_ready` does above, by their names.

        Such a call may change state that the trainer cannot see or send, such as a C library's.
        """
        found = {}
        for flag in set[str]().union(*(_turned_on(each.__code__) for each in self._functions)):
            for function, guard in self._guards(flag):
                callees = [y for x in guard.called for y in _library_calls(x, function)]
                if callees and flag in guard.tested:
                    stores = source.assignments_in_function(function.__code__)
                    filled = {x.name for x in stores if x.fills and x.line in guard.lines}
                    variables = (guard.assigned | filled).difference(function.__code__.co_varnames)
                    found[flag] = Setup(variables, any(map(is_compiled, callees)))
        return found

    def runs(self, filename: str, line: int) -> bool:
        """Whether this line is in a function that workers run."""
        codes = (x.__code__ for x in self._functions if x.__code__.co_filename == filename)
        nodes = filter(None, map(source.definition_of, codes))
        return any(node.lineno <= line <= (node.end_lineno or 0) for node in nodes)

    def marks_as_done(self, flag: str) -> bool:
        """Whether a function sets this flag once, so as to skip its work the next time."""
        files = {x.__code__.co_filename for x in self._functions if flag in x.__code__.co_names}
        is_assigned = re.compile(rf"^[ \t]+(\w+\.)?{flag} = (True|\d)", re.MULTILINE).search
        is_candidate = any(is_assigned(lines.text_of(file)) for file in files)  # spares the parsing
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
    return names_in(function.__code__).union(function.__code__.co_freevars)


def _library_calls(
    dotted: tuple[str, ...], function: types.FunctionType, depth: int = 2
) -> list[object]:
    """The functions that may set a library up when `function` calls this dotted name.

    Any call into a third-party library counts. A call into a core package counts only if its name
    sounds like set-up. A call of the user's own function is followed.
    """
    root = function.__globals__.get(dotted[0], sys.modules.get(dotted[0]))
    if type(root) is types.FunctionType and is_users(root):
        inner = _calls([source.definition_of(root.__code__) or ast.Pass()]) if depth else ()
        return [callee for each in inner for callee in _library_calls(each, root, depth - 1)]
    is_module = issubclass(type(root), types.ModuleType)
    is_own = is_user_module(root) if is_module else is_users(root)
    if root is None or is_own or hasattr(builtins, dotted[0]) or isinstance(root, logging.Logger):
        return []
    is_named = issubclass(type(root), (type, types.FunctionType, types.BuiltinFunctionType))
    package = root.__name__ if is_module else str((root if is_named else type(root)).__module__)
    # What the standard library, NumPy and torch do is mostly done to their arguments.
    is_core = package.partition(".")[0] in CORE_PACKAGES - {"ctypes"}
    if is_core and (package == "builtins" or not sounds_like_setup(dotted[-1])):
        return []
    return [functools.reduce(lambda obj, name: getattr(obj, name, None), dotted[1:], root)]


@functools.lru_cache(maxsize=4096)
def is_done_flag(owner: Any, name: str) -> bool:
    """Whether a library's class or module sets this name so as to skip some work the next time.

    The work may lie where no comparison sees it. A worker that got the flag alone would skip it.
    """
    return FirstUse(functions_of(owner)).marks_as_done(name)


@functools.lru_cache(maxsize=4096)
def set_up_by(owner: Any, function: str) -> frozenset[str]:
    """The names that a library's function assigns, unless the library calls it when it is needed.

    `owner` is the class or module that has the function.
    """
    around = functions_of(owner)
    others = (x for x in around if x.__name__ not in (function, *_CONSTRUCTORS))
    if any(function in each.__code__.co_names for each in others):
        return frozenset()
    return frozenset[str]().union(
        *(assigned_in(x.__code__) for x in around if x.__name__ == function)
    )


def later_methods(cls: type) -> list[types.FunctionType]:
    """The methods that the user wrote for a class, other than its constructors."""
    return [method for method in user_methods(cls) if method.__name__ not in _CONSTRUCTORS]


def methods_that_assign(cls: type, name: str) -> set[str]:
    """Name the class's `later_methods` that assign this attribute, directly or through another."""
    methods = later_methods(cls)
    found = {each.__name__ for each in methods if name in assigned_in(each.__code__)}
    while more := {x.__name__ for x in methods if found & names_in(x.__code__)} - found:
        found |= more
    return found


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
    return any(name in later or lines.that_assign(name, None) for name in plain)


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
        span = range(body[0].lineno, max(x.end_lineno for x in body) + 1) if body else range(0)
        return Guard(tested, _stored(body, code), _calls(body), span, by_absence)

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
    """The names to which a function assigns `True`."""
    if not any(constant is True for constant in code.co_consts):
        return frozenset()
    nodes = ast.walk(source.definition_of(code) or ast.Pass())
    stores = [x for x in nodes if isinstance(x, ast.Assign | ast.AnnAssign | ast.Expr)]
    has_true = (x for x in stores if any(getattr(y, "value", 0) is True for y in ast.walk(x)))
    return _stored([*has_true], code)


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
