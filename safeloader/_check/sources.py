"""Finds functions, classes and assignments in source text."""

from __future__ import annotations

import ast
import dis
import functools
import linecache
import types
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace

from safeloader._inspect.ownership import methods, module_file

_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
_FILLERS = {"append", "add", "extend", "insert", "setdefault", "update"}
_EMPTY_CALLS = {"list", "dict", "set", "defaultdict", "OrderedDict", "deque"}


@dataclass(frozen=True)
class Place:
    filename: str
    lineno: int
    scope: str | None = None
    source: str | None = None
    columns: tuple[int, int] | None = None


def of_line(filename: str, lineno: int, scope: str | None = None) -> Place:
    return Place(filename, lineno, scope, linecache.getline(filename, lineno).strip() or None)


def of_function(code: types.CodeType) -> Place:
    """The `def` line, or the very lambda expression."""
    if code.co_name == "<lambda>":
        return _of_lambda(code)
    node = _definition(code)
    return of_line(code.co_filename, node.lineno if node else code.co_firstlineno)


def of_class(cls: type) -> Place | None:
    """The `class` line. In a notebook only its methods tell which cell that is in."""
    for method in methods(cls):
        code = method.__code__
        for node in _classes(code.co_filename, cls):
            if node.lineno <= code.co_firstlineno <= (node.end_lineno or 0):
                return of_line(code.co_filename, node.lineno)
    if (file := module_file(cls)) and (nodes := _classes(file, cls)):
        outer = cls.__qualname__.removesuffix(f".<locals>.{cls.__name__}").rpartition(".")[2]
        scopes = [x for x in _nodes(file) if isinstance(x, _Definition) and x.name == outer]
        inside = [node for scope in scopes for node in ast.walk(scope) if node in nodes]
        return of_line(file, (inside or nodes)[0].lineno)
    own = (each for each in methods(cls) if each.__qualname__.startswith(cls.__qualname__))
    return next((of_function(method.__code__) for method in own), None)


def assignments(function: types.FunctionType, name: str) -> Iterator[tuple[bool, Place]]:
    """Each line that sets or fills the attribute, and whether it gives it a real value."""
    code, scope = function.__code__, function.__qualname__.rpartition("<locals>.")[2]
    if (definition := _definition(code)) is None:
        for real, lineno in _stores(code, name):
            yield real, of_line(code.co_filename, lineno, scope)
        return
    for node in ast.walk(definition):
        for real, lineno in _sets_attribute(node, name):
            yield real, of_line(code.co_filename, lineno, scope)


def outside_assignment(filename: str, name: str, before: int) -> Place | None:
    """The last `thing.name = ...` or `call(name=...)` up to a line, in code that holds `thing`."""
    lines = [n for node in _nodes(filename) for real, n in _sets_attribute(node, name) if real]
    lines = lines or [
        node.lineno
        for node in _nodes(filename)
        if isinstance(node, ast.keyword) and node.arg == name
    ]
    earlier = [lineno for lineno in lines if lineno <= before]
    return of_line(filename, max(earlier or lines)) if lines else None


def of_member(filename: str, owner: str, name: str) -> Place | None:
    """The last line that sets or fills `owner.name`, where `owner` is a module or a class."""
    if not any(f"{owner}.{name}" in line for line in linecache.getlines(filename)):
        return None
    lines = [
        target.lineno
        for node in _nodes(filename)
        for target, real in _changed(node)
        if real and f".{ast.unparse(target)}".endswith(f".{owner}.{name}")
    ]
    return of_line(filename, max(lines)) if lines else None


def of_filling(filename: str, name: str) -> Place | None:
    """The last line, in any function, that puts something into this variable's container."""
    lines = [
        target.lineno
        for node in _nodes(filename)
        for target, real in _changed(node)
        if real and isinstance(target, ast.Name) and target.id == name
        if isinstance(target.ctx, ast.Load)
    ]
    return of_line(filename, max(lines)) if lines else None


def of_variable(filename: str, name: str, in_class: str | None = None) -> Place | None:
    """The line that gives a global, or an attribute in a class body, its value."""
    nodes = _nodes(filename)
    if in_class:
        scopes = [x for x in nodes if isinstance(x, ast.ClassDef) and x.name == in_class]
    else:
        scopes = [*nodes[:1], *(x for x in nodes if _declares_global(x, name))]  # type: ignore[list-item]
    lines = [
        target.lineno
        for scope in scopes
        for node in _own_nodes(scope)
        for target, value in _targets(node)
        if isinstance(target, ast.Name) and target.id == name and _is_real(value)
    ]
    return of_line(filename, max(lines)) if lines else None


def of_key(function: types.FunctionType, key: str) -> Place | None:
    """The line where a function puts this key into a dict."""
    for node in ast.walk(_definition(function.__code__) or ast.Pass()):
        keys = node.keys if isinstance(node, ast.Dict) else []
        keys = [*keys, *(x.slice for x, _ in _targets(node) if isinstance(x, ast.Subscript))]
        found: list[ast.expr | ast.keyword] = [
            x for x in keys if isinstance(x, ast.Constant) and x.value == key
        ]
        if isinstance(node, ast.keyword) and node.arg == key:
            found.append(node)
        if found:
            return of_line(function.__code__.co_filename, found[0].lineno, function.__qualname__)
    return None


def _nodes(filename: str) -> tuple[ast.AST, ...]:
    return _parse("".join(linecache.getlines(filename)))


@functools.lru_cache(maxsize=8)
def _parse(source: str) -> tuple[ast.AST, ...]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python gave them when it compiled the file
            return tuple(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError, RecursionError):
        return ()


def _definition(code: types.CodeType) -> _Definition | None:
    for node in _nodes(code.co_filename):
        if isinstance(node, _Definition) and node.name == code.co_name:
            first = node.decorator_list[0] if node.decorator_list else node
            if first.lineno == code.co_firstlineno:
                return node
    return None


def _classes(filename: str, cls: type) -> list[ast.ClassDef]:
    return [x for x in _nodes(filename) if isinstance(x, ast.ClassDef) and x.name == cls.__name__]


def _own_nodes(scope: ast.AST) -> Iterator[ast.AST]:
    pending = [*ast.iter_child_nodes(scope)]
    while pending:
        yield (node := pending.pop())
        if not isinstance(node, _Definition):
            pending += ast.iter_child_nodes(node)


def _declares_global(node: ast.AST, name: str) -> bool:
    return isinstance(node, ast.FunctionDef) and any(
        isinstance(x, ast.Global) and name in x.names for x in _own_nodes(node)
    )


def _targets(node: ast.AST) -> Iterator[tuple[ast.expr, ast.expr | None]]:
    """What a statement assigns to or fills, each with the value where there is a single one."""
    match node:
        case ast.Assign(targets=targets, value=value):
            for target in targets:
                parts = target.elts if isinstance(target, ast.Tuple | ast.List) else [target]
                yield from ((part, value) for part in parts)
        case ast.AnnAssign(target=target, value=value) | ast.AugAssign(target=target, value=value):
            if value is not None:
                yield target, value
        case ast.withitem(optional_vars=target) if target is not None:
            yield target, None
        case ast.Call(func=ast.Attribute(value=target, attr=method)) if method in _FILLERS:
            yield target, None


def _changed(node: ast.AST) -> Iterator[tuple[ast.expr, bool]]:
    """The targets without their subscripts, and whether each gets a real value."""
    for target, value in _targets(node):
        while isinstance(target, ast.Subscript):
            target = target.value
        yield target, _is_real(value)


def _sets_attribute(node: ast.AST, name: str) -> Iterator[tuple[bool, int]]:
    for target, real in _changed(node):
        if isinstance(target, ast.Attribute) and _is_spelling(target.attr, name):
            yield real, target.lineno
    match node:
        case ast.Call(func=ast.Name(id=how) | ast.Attribute(attr=how), args=[*_, key, value]):
            is_name = isinstance(key, ast.Constant) and key.value == name
            if is_name and how in ("setattr", "__setattr__", "register_buffer"):
                yield _is_real(value), node.lineno


def _is_spelling(written: str, stored: str) -> bool:
    return written == stored or (written.startswith("__") and stored.endswith(written))


def _is_real(value: ast.expr | None) -> bool:
    """False for a placeholder, such as None or an empty container."""
    match value:
        case ast.Constant() | ast.List(elts=[]) | ast.Tuple(elts=[]) | ast.Dict(keys=[]):
            return False
        case ast.Call(func=ast.Name(id=name), args=[], keywords=[]):
            return name not in _EMPTY_CALLS
    return True


def _stores(code: types.CodeType, name: str) -> Iterator[tuple[bool, int]]:
    """As `_sets_attribute`, from the bytecode: for code that has no source."""
    starts, lineno = dict(dis.findlinestarts(code)), code.co_firstlineno
    steps = [*dis.get_instructions(code)]
    for position, step in enumerate(steps):
        lineno = starts.get(step.offset) or lineno
        if step.opname == "STORE_ATTR" and step.argval == name:
            yield steps[position - 2].opname != "LOAD_CONST", lineno


def _of_lambda(code: types.CodeType) -> Place:
    place = of_line(code.co_filename, code.co_firstlineno)
    nodes = _nodes(code.co_filename)
    on_line = [x for x in nodes if isinstance(x, ast.Lambda) and x.lineno == place.lineno]
    if len(on_line) > 1:
        on_line = _by_position(code, on_line) or _by_bytecode(code, on_line)
    if not on_line:
        return place
    node, line = on_line[0], linecache.getline(place.filename, place.lineno).rstrip()
    end = node.end_col_offset if node.end_lineno == node.lineno else None
    start, stop = (len(line.encode()[:at].decode().lstrip()) for at in (node.col_offset, end))
    return replace(place, columns=(start, stop))


def _by_position(code: types.CodeType, lambdas: list[ast.Lambda]) -> list[ast.Lambda]:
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


def _by_bytecode(code: types.CodeType, lambdas: list[ast.Lambda]) -> list[ast.Lambda]:
    """The lambdas that compile to the same steps. Python 3.10 records no columns."""

    def compiled(node: ast.Lambda) -> types.CodeType:
        outer = compile(ast.Expression(node), code.co_filename, "eval")
        return [x for x in outer.co_consts if isinstance(x, types.CodeType)][-1]

    return [node for node in lambdas if _outline(compiled(node)) == _outline(code)]


def _outline(code: types.CodeType) -> list[object]:
    """What a function does, whichever scopes its names come from."""
    outline: list[object] = [code.co_varnames[: code.co_argcount]]
    for step in dis.get_instructions(code):
        if isinstance(step.argval, types.CodeType):
            outline.append(_outline(step.argval))
        elif step.opname.startswith(("BINARY", "UNARY", "COMPARE", "CONTAINS", "IS_OP")):
            outline.append((step.opname, step.argval))
        elif step.opname.startswith("LOAD") and step.opname != "LOAD_CLOSURE":
            outline.append(str(step.argval).rpartition("<locals>.")[2])
    return outline
