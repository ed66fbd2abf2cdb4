"""Finds definitions and assignments in source text.

The questions are of two sorts: which `def`, `class` or `lambda` made this code object, and which
lines assign to an attribute or a global. Both are answered from the syntax tree, which unlike
bytecode is the same on every version of Python.

The text comes from `linecache`, so a notebook's cells count as files. Code that has no text, such
as what `exec` ran, has no definitions and no assignments. A function whose line has moved since it
was imported, because its file was edited, has none either. An empty answer therefore means "not
known", and is no proof that nothing is assigned.

Nothing is run or looked up. A target is recorded as it is spelled, and these all assign to `table`:

    self.table = load()               owner ("self",)    RESULT
    self.table = {}                   owner ("self",)    PLACEHOLDER
    self.table[key] = value           owner ("self",)    VALUE, fills
    self.table.append(load())         owner ("self",)    RESULT, fills
    setattr(lib.cfg, "table", value)  owner ("lib", "cfg")
    options["table"] = value          owner ("options",)
    type(self).table = value          owner ("",), since it does not start from a variable
    global table; table = value       owner ()
    class Rows: table = value         owner ("Rows",)

A function's local variables are not targets, but what they were last given is followed. After
`import torch.nn as layers` in a function, `layers.table = 1` has the owner ("torch", "nn").
"""

from __future__ import annotations

import ast
import dis
import enum
import functools
import linecache
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import NamedTuple

from safeloader._interrupts import without_warnings

Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda

_FILLING_METHODS = {"append", "add", "extend", "insert", "setdefault", "update"}
_SETTERS = {"setattr", "__setattr__", "register_buffer"}
_EMPTY_WITHOUT_ARGUMENTS = {"list", "dict", "set", "defaultdict", "OrderedDict", "deque"}
_UNKNOWN = ("",)  # the dotted name of an expression that does not start from a variable


class Given(enum.IntEnum):
    """What kind of value an assignment stores.

    Among several assignments to a name, the highest kind is the likeliest to have made the object.
    """

    PLACEHOLDER = 0  # a constant or an empty container, such as `None` or `{}`
    VALUE = 1  # anything else, such as an argument
    RESULT = 2  # the result of a call or a comprehension


class Assignment(NamedTuple):
    """One place that sets or fills an attribute or a global. See this file's docstring."""

    owner: tuple[str, ...]  # the dotted name before the attribute; empty for a global
    name: str  # as Python stores it, so `__lock` in the class `Rows` is `_Rows__lock`
    given: Given
    fills: bool  # whether it adds to the container that is there, and does not replace it
    line: int
    in_function: bool  # whether it is inside a function, and so need not run on import


def assignments_in_file(filename: str, name: str | None = None) -> list[Assignment]:
    """The assignments anywhere in a module or a cell, or only those to `name`."""
    return _only(name, _parsed(filename).assignments.found)


def assignments_in_function(code: CodeType, name: str | None = None) -> list[Assignment]:
    """The assignments in a function and in whatever is nested in it, or only those to `name`.

    The file is not even read if the compiled code does not mention `name`.
    """
    node = definition_of(code) if name is None or _mentions(code, name) else None
    return _only(name, _parsed(code.co_filename).assignments.inside(node)) if node else []


def definition_of(code: CodeType) -> Function | None:
    """The `def` statement or the lambda expression that was compiled into `code`."""
    found = _parsed(code.co_filename).functions.get((code.co_name, code.co_firstlineno), [])
    if len(found) > 1:  # only lambdas can share a line
        lambdas = [node for node in found if isinstance(node, ast.Lambda)]
        found = [*(_lambdas_by_position(code, lambdas) or _lambdas_by_steps(code, lambdas))]
    return found[0] if found else None


def nodes_of(filename: str) -> tuple[ast.AST, ...]:
    """Every node of the file's syntax tree, outermost first. The caller must not change them."""
    return _parsed(filename).nodes


def lines_of(filename: str) -> list[str]:
    """The lines of a file or a cell, or an empty list if there is no text for this name."""
    # All code from `exec` shares this name. Some versions of Python keep the text of `python -c`
    # under it, which would lend its lines to the functions that libraries generate.
    return [] if filename == "<string>" else linecache.getlines(filename)


def _only(name: str | None, assignments: list[Assignment]) -> list[Assignment]:
    return [each for each in assignments if name in (None, each.name)]


def _mentions(code: CodeType, name: str) -> bool:
    """Whether the code, or code nested in it, uses `name` as a name or holds it as a string."""
    return name in code.co_names or any(
        _mentions(each, name) if type(each) is CodeType else type(each) is str and each == name
        for each in code.co_consts
    )


class _File:
    """The syntax tree of one text, which is empty if the text cannot be parsed."""

    def __init__(self, text: str) -> None:
        try:
            # Python has already given its warnings, when it compiled the file.
            self._tree = without_warnings(ast.parse, text)
        except (SyntaxError, ValueError, RecursionError):
            self._tree = ast.Module([], [])
        self.nodes = tuple(ast.walk(self._tree))

    @functools.cached_property
    def functions(self) -> dict[tuple[str, int], list[Function]]:
        """The functions, by the `co_name` and `co_firstlineno` that their code has."""
        found: dict[tuple[str, int], list[Function]] = {}
        for node in self.nodes:
            if isinstance(node, ast.Lambda):
                found.setdefault(("<lambda>", node.lineno), []).append(node)
            elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                first = node.decorator_list[0] if node.decorator_list else node
                found[node.name, first.lineno] = [node]
        return found

    @functools.cached_property
    def assignments(self) -> _AssignmentFinder:
        finder = _AssignmentFinder()
        try:
            finder.visit(self._tree)
        except RecursionError:  # an expression with hundreds of operators
            return _AssignmentFinder()
        return finder


# The key is the text, and not the name, because a cell or a reloaded module may change its text.
_parse = functools.lru_cache(maxsize=16)(_File)


def _parsed(filename: str) -> _File:
    return _parse("".join(lines_of(filename)))


class _Value(NamedTuple):
    """What is known of the value of an expression."""

    given: Given = Given.VALUE
    dotted: tuple[str, ...] = _UNKNOWN  # ("lib", "cfg") for the name `lib.cfg`
    item_of: tuple[str, ...] = ()  # ("self", "rows") for the item `self.rows[0]`


@dataclass
class _Scope:
    """The module, class body or function that is being read."""

    class_name: str = ""  # the innermost enclosing class, for mangling names such as `__lock`
    is_class_body: bool = False
    in_function: bool = False
    globals: set[str] = field(default_factory=set)  # the names in its `global` statements
    # The local variables so far, with those of enclosing functions, and what each was last given.
    locals: dict[str, _Value] = field(default_factory=dict)


class _AssignmentFinder(ast.NodeVisitor):
    """Collects a module's assignments from top to bottom, ignoring branches and loops."""

    def __init__(self) -> None:
        self.found: list[Assignment] = []
        self._spans: dict[ast.AST, slice] = {}  # the part of `found` for each function and class
        self._scope = _Scope()

    def inside(self, definition: ast.AST) -> list[Assignment]:
        return self.found[self._spans.get(definition, slice(0))]

    def visit_ClassDef(self, node: ast.ClassDef) -> None:
        self._read_definition(node, _Scope(node.name, True, self._scope.in_function))

    def _visit_function(self, node: Function) -> None:
        parameters = {x.arg: _Value() for x in ast.walk(node.args) if isinstance(x, ast.arg)}
        self._read_definition(node, _Scope(self._scope.class_name, False, True, locals=parameters))

    visit_FunctionDef = visit_AsyncFunctionDef = visit_Lambda = _visit_function

    def _read_definition(self, node: Function | ast.ClassDef, inner: _Scope) -> None:
        """Visit a function or a class in its own scope, and then bind its name outside it."""
        outer, start = self._scope, len(self.found)
        inner.locals = {**outer.locals, **inner.locals}
        self._scope = inner
        self.generic_visit(node)
        self._scope = outer
        self._spans[node] = slice(start, len(self.found))
        if not isinstance(node, ast.Lambda):
            self._bind(node.name, _Value(), node.lineno)

    def visit_Global(self, node: ast.Global) -> None:
        for name in map(self._mangled, node.names):
            self._scope.globals.add(name)
            self._scope.locals.pop(name, None)

    def visit_Import(self, node: ast.Import) -> None:
        for alias in node.names:
            parts = tuple(alias.name.split("."))
            module = _Value(dotted=parts if alias.asname else parts[:1])
            self._bind(alias.asname or parts[0], module, node.lineno)

    def visit_ImportFrom(self, node: ast.ImportFrom) -> None:
        module = _UNKNOWN if node.level or not node.module else node.module.split(".")
        for alias in node.names:
            if alias.name != "*":
                imported = _Value(dotted=(*module, alias.name))
                self._bind(alias.asname or alias.name, imported, node.lineno)

    def _visit_assignment(self, node: ast.Assign | ast.AnnAssign | ast.NamedExpr) -> None:
        if node.value is not None:  # `name: int` alone assigns nothing
            self.visit(node.value)
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                self._assign(target, node.value)

    visit_Assign = visit_AnnAssign = visit_NamedExpr = _visit_assignment

    def _visit_possible_target(self, node: ast.Name | ast.Attribute | ast.Subscript) -> None:
        """Catch the targets of `for`, `with` and `+=`, whose values are not written out."""
        if isinstance(node.ctx, ast.Store):
            self._store(node, _Value())
        else:
            self.generic_visit(node)

    visit_Name = visit_Attribute = visit_Subscript = _visit_possible_target

    def visit_comprehension(self, node: ast.comprehension) -> None:
        """Skip the loop's variables, which belong to the comprehension alone."""
        for part in (node.iter, *node.ifs):
            self.visit(part)

    def visit_Call(self, node: ast.Call) -> None:
        """Record calls that assign or fill, such as `setattr(x, "name", 1)` or `rows.append(1)`."""
        self.generic_visit(node)
        called, line = self._value(node.func).dotted[-1], node.func.end_lineno or node.lineno
        receiver = node.func.value if isinstance(node.func, ast.Attribute) else None
        if called in _FILLING_METHODS and receiver is not None:
            arguments = [*node.args, *(each.value for each in node.keywords)]
            added = self._value(arguments[-1]).given if arguments else Given.VALUE
            self._fill(receiver, max(added, Given.VALUE), line)
        elif called in _SETTERS and node.args:
            # Either `setattr(owner, "name", value)`, or `owner.__setattr__("name", value)`.
            is_method = receiver is not None and isinstance(node.args[0], ast.Constant)
            match [receiver, *node.args] if is_method else node.args:
                case [ast.expr() as owner, ast.expr() as key, ast.expr() as value, *_]:
                    self._store_by_key(owner, key, self._value(value).given, line)

    def _assign(self, target: ast.expr, value: ast.expr) -> None:
        """Record `target = value`. In `a, b = None, f()` each target gets its own value."""
        for part, known in [*self._pairs(target, value)]:  # all values are read before any store
            self._store(part, known)

    def _pairs(self, target: ast.expr, value: ast.expr) -> Iterator[tuple[ast.expr, _Value]]:
        """Yield each single target in `target = value`, with what is known of the value it gets."""
        if not isinstance(target, ast.Tuple | ast.List):
            yield target.value if isinstance(target, ast.Starred) else target, self._value(value)
        elif isinstance(value, ast.Tuple | ast.List) and len(value.elts) == len(target.elts):
            for pair in zip(target.elts, value.elts, strict=True):
                yield from self._pairs(*pair)
        else:
            for part in target.elts:
                yield from ((x, _Value(known.given)) for x, known in self._pairs(part, value))

    def _store(self, target: ast.expr, value: _Value) -> None:
        """Record that a single target gets a value. It is a name, an attribute or an item."""
        if isinstance(target, ast.Name):
            self._bind(target.id, value, target.lineno)
            return
        self.generic_visit(target)  # `self.rows.setdefault(key, {})[n] = ...` also holds a call
        if isinstance(target, ast.Attribute):
            self._add(self._value(target).dotted, value.given, target.end_lineno or target.lineno)
        elif isinstance(target, ast.Subscript):
            self._fill(target.value, value.given, target.lineno)
            self._store_by_key(target.value, target.slice, value.given, target.lineno)

    def _bind(self, name: str, value: _Value, line: int) -> None:
        """Record that a bare name gets a value, as a global, a class attribute or a local."""
        scope, name = self._scope, self._mangled(name)
        if name in scope.globals or not (scope.is_class_body or scope.in_function):
            self._add((name,), value.given, line)
        elif scope.is_class_body:
            self._add((scope.class_name, name), value.given, line)
        else:
            # A variable that starts as a placeholder may be filled, or set again in a branch.
            scope.locals[name] = value._replace(given=max(value.given, Given.VALUE))

    def _fill(self, container: ast.expr, given: Given, line: int) -> None:
        """Record that something is put into a container, or into a container among its items.

        So `self.rows[0].append(x)` fills `self.rows`. A function's own local container is ignored.
        """
        known = self._value(container)
        dotted = known.item_of or known.dotted
        if len(dotted) > 1 or (dotted != _UNKNOWN and dotted[0] not in self._scope.locals):
            self._add(dotted, given, line, fills=True)

    def _store_by_key(self, owner: ast.expr, key: ast.expr, given: Given, line: int) -> None:
        """Record `owner["name"] = ...` or a `setattr` as an assignment, if the key is a literal."""
        if isinstance(key, ast.Constant) and isinstance(key.value, str):
            self._add((*self._value(owner).dotted, key.value), given, line)

    def _add(self, dotted: tuple[str, ...], given: Given, line: int, fills: bool = False) -> None:
        in_function = self._scope.in_function
        self.found.append(Assignment(dotted[:-1], dotted[-1], given, fills, line, in_function))

    def _value(self, node: ast.expr) -> _Value:
        """Work out what can be known of an expression's value from its text."""
        match node:
            case ast.Name():
                name = self._mangled(node.id)
                known = self._scope.locals.get(name, _Value())
                return known if known.dotted[0] else known._replace(dotted=(name,))
            case ast.Attribute():
                return _Value(dotted=(*self._value(node.value).dotted, self._mangled(node.attr)))
            case ast.Subscript():
                container = self._value(node.value)
                return _Value(item_of=container.item_of or container.dotted)
            case ast.Call(args=[], keywords=[]) if (
                self._value(node.func).dotted[-1] in _EMPTY_WITHOUT_ARGUMENTS
            ):
                return _Value(Given.PLACEHOLDER)
            case ast.Call() | ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp():
                return _Value(Given.RESULT)
            case ast.BoolOp():
                return _Value(max(self._value(each).given for each in node.values))
            case ast.IfExp():
                return _Value(max(self._value(node.body).given, self._value(node.orelse).given))
            case ast.Await() | ast.NamedExpr():
                return _Value(self._value(node.value).given)
        return _Value(Given.PLACEHOLDER if _is_placeholder(node) else Given.VALUE)

    def _mangled(self, name: str) -> str:
        """The name as Python stores it: inside the class `Rows`, `__lock` is `_Rows__lock`."""
        prefix = self._scope.class_name.lstrip("_")
        is_private = name.startswith("__") and not name.endswith("__")
        return f"_{prefix}{name}" if prefix and is_private else name


def _is_placeholder(node: ast.expr) -> bool:
    """Whether an expression is a constant, a tuple of constants, `[]` or `{}`."""
    match node:
        case ast.Constant() | ast.List(elts=[]) | ast.Dict(keys=[]):
            return True
        case ast.UnaryOp():
            return _is_placeholder(node.operand)
        case ast.Tuple():
            return all(isinstance(each, ast.Constant) for each in node.elts)
    return False


def _lambdas_by_position(code: CodeType, lambdas: list[ast.Lambda]) -> list[ast.Lambda]:
    """The lambdas whose body holds an instruction of `code`, innermost first."""
    spans = [
        ((line, column), (end_line, end_column))
        for line, end_line, column, end_column in getattr(code, "co_positions", tuple)()
        if end_column
    ]

    def holds(body: ast.expr) -> bool:
        first, last = (body.lineno, body.col_offset), (body.end_lineno, body.end_col_offset)
        return any(first <= start and end <= last for start, end in spans)

    return sorted((x for x in lambdas if holds(x.body)), key=lambda x: -x.col_offset)


def _lambdas_by_steps(code: CodeType, lambdas: list[ast.Lambda]) -> list[ast.Lambda]:
    """The lambdas that compile to the same steps as `code`.

    This is for Python 3.10, which records no columns. Both sides come from the running compiler,
    so it does not matter what its instructions are.
    """

    def compiled(node: ast.Lambda) -> CodeType:
        outer = compile(ast.Expression(node), code.co_filename, "eval")
        return [x for x in outer.co_consts if isinstance(x, CodeType)][-1]

    return [node for node in lambdas if _steps(compiled(node)) == _steps(code)]


def _steps(code: CodeType) -> list[object]:
    """List what a function loads and computes, in a form by which lambdas can be compared.

    Whether a name is global or captured is left out, since a lambda that is compiled alone captures
    nothing.
    """
    steps: list[object] = [code.co_varnames[: code.co_argcount]]
    for step in dis.get_instructions(code):
        if isinstance(step.argval, CodeType):
            steps.append(_steps(step.argval))
        elif step.opname.startswith(("BINARY", "UNARY", "COMPARE", "CONTAINS", "IS_OP")):
            steps.append((step.opname, step.argval))
        elif step.opname.startswith(("LOAD", "RETURN_CONST")) and step.opname != "LOAD_CLOSURE":
            steps.append(str(step.argval).rpartition("<locals>.")[2])
    return steps
