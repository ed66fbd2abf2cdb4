"""Chooses the line to show for a cause, and reads `# safeloader: ignore` on it.

The right line is the one that the user would have to change. Python does not record where an object
was made, so that line is a guess from the source. These are tried in order:

1. The definition of a refused function or class, or the line at which pickling raised.
2. The line that assigns the attribute or the variable that holds the object. Then the line that
   assigns its holder, and so on up to the root. Of several assignments, one that stores the result
   of a call beats `self.file = None`.
3. For a part of a sample, the line of `__getitem__` or `collate_fn` that puts it there. For any
   other generator, the line at which its code starts.

The first candidate in the user's own code wins. Failing that, the first in a library is shown, or
else the line that asked for the check.

A guess must not silence a finding. So of several assignments, one without the comment comes first,
and the comment counts only if every line that could be meant has it. Callers still report what no
worker can be given.

A finding never points at a line that the user cannot open. So code without source gives no
candidate, and nor does a function that a library has generated.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
import re
import tokenize
import types
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import PurePath
from typing import Any, NamedTuple

from safeloader import _user_code
from safeloader._check import kinds
from safeloader._check.causes import Cause
from safeloader._inspection import source
from safeloader._inspection.graph import Node, Step, Variable, class_attribute
from safeloader._inspection.ownership import (
    is_generated,
    is_user_class,
    is_users,
    methods,
    module_file,
    user_methods,
)
from safeloader._inspection.source import Assignment, Given
from safeloader._user_code import frames, is_user_file, is_user_frame, namespace_of, unwrapped

_COMMAND_MODULE = "safeloader._cli.cli"  # the module whose function runs the `safeloader` command
_SAMPLE_METHODS = ("__getitems__", "__getitem__", "__iter__", "__call__")
_IGNORE = re.compile(r"#\s*safeloader:\s*ignore\b")


class Place(NamedTuple):
    """A line of source."""

    filename: str
    lineno: int
    text: str  # without its indentation
    scope: str | None = None  # the function that it is in, if that is worth a mention
    columns: tuple[int, int] | None = None  # the characters of `text` to underline


def is_ignored(cause: Cause) -> bool:
    """Whether the line of a cause, and of each repeat that it lists, has `# safeloader: ignore`."""
    places = (locate(replace(cause, named=node)) for node in (cause.named, *cause.others))
    comments = (place and has_ignore_comment(place.filename, place.lineno) for place in places)
    return not cause.is_mixed and all(comments)


def has_ignore_comment(filename: str | None, lineno: int | None) -> bool:
    """Whether a line has `# safeloader: ignore` in its comment, and not merely in a string."""
    lines = source.lines_of(filename) if filename else []
    if not lineno or not _IGNORE.search("".join(lines[lineno - 1 : lineno])):
        return False
    with contextlib.suppress(tokenize.TokenError, SyntaxError):  # the file has since been edited
        for token in tokenize.generate_tokens(iter(lines).__next__):
            if token.type == tokenize.COMMENT and token.start[0] == lineno:
                return bool(_IGNORE.search(token.string))
    return False


def place_at(filename: str, lineno: int, scope: str | None = None) -> Place | None:
    """Return the `Place` for a line of a file, or None if the line is missing or blank."""
    lines = source.lines_of(filename)
    text = lines[lineno - 1].strip() if lineno and 0 < lineno <= len(lines) else ""
    return Place(filename, lineno, text, scope) if text else None


def place_of_caller() -> Place | None:
    """Return the user's innermost running line, which is the line that asked for the check."""
    return _first(place_at(*line) for line in _running_lines())


def place_of_sample(producer: Any, key: str | None = None) -> Place | None:
    """Find the line that puts `key` into a sample or a batch, such as `return {"year": year}`.

    `producer` is a dataset or a `collate_fn`. Without such a line, the result is the `def` line of
    the function that makes the samples, such as `__getitem__`. It is None if the user did not write
    that function.
    """
    producer = unwrapped(producer)
    if type(producer) is types.FunctionType:
        helpers = makers = [producer] if is_users(producer) else []
    else:
        classes = _dataset_classes(producer, set())
        helpers = [method for cls in classes for method in user_methods(cls)]
        found = (class_attribute(cls, name) for cls in classes for name in _SAMPLE_METHODS)
        makers = [method for method in found if method and is_users(method)]
    keyed = None if key is None else _first(_place_of_key(helper, key) for helper in helpers)
    return keyed or _first(map(_place_of_definition, makers))


def _first(places: Iterable[Place | None]) -> Place | None:
    return next(filter(None, places), None)


def locate(cause: Cause, producer: object = None) -> Place | None:
    """Choose the line to show for a cause, in the order that the top of this file gives."""
    fallback = None
    for place in filter(None, _candidates(cause, producer)):
        if is_user_file(place.filename):
            return place
        fallback = fallback or place
    return fallback or place_of_caller()


def _candidates(cause: Cause, producer: object) -> Iterator[Place | None]:
    """Yield the lines that may be to blame, best first. Each may cost the parsing of a file."""
    if cause.kind in kinds.DEFINITIONS and not cause.is_in_library:
        yield _place_of_definition(cause.offender.obj)
    elif cause.kind is kinds.GETATTR:
        yield _place_of_definition(class_attribute(type(cause.offender.obj), "__getattr__"))
    elif cause.kind is kinds.OTHER and cause.error.raised_at:
        yield place_at(*cause.error.raised_at)
    for node in cause.named.upwards():
        if node.step is Step.BINDING:
            yield from _places_of_variable(node.key)
        elif node.step is Step.ATTRIBUTE and node.parent is not None:
            yield from _places_of_attribute(node.parent, node.key)
    if producer is not None:
        keys = (node.key for node in cause.named.upwards() if node.step is Step.ITEM)
        yield place_of_sample(producer, next((key for key in keys if type(key) is str), None))
    elif type(generator := cause.offender.obj) is types.GeneratorType:
        yield place_at(generator.gi_code.co_filename, generator.gi_code.co_firstlineno)
    elif not _running_lines():  # there will be no caller's line to fall back on
        yield from (_place_of_class(type(x.obj)) for x in cause.named.upwards() if is_users(x.obj))


def _place_of_definition(definition: Any) -> Place | None:
    """Find the line that defines a class, a function or a method.

    If a library's decorator has wrapped the function, the line is that of the wrapped function.
    """
    if issubclass(type(definition), type):
        return _place_of_class(definition)
    definition = unwrapped(definition)
    if type(definition) is not types.FunctionType or not is_users(definition):
        definition = inspect.getattr_static(definition, "__wrapped__", definition)
    return _place_of_function(definition) if type(definition) is types.FunctionType else None


def _place_of_function(function: types.FunctionType) -> Place | None:
    """The `def` line of a function, or the line of a lambda with that very lambda underlined."""
    if is_generated(function):
        return None
    code = function.__code__
    node = source.definition_of(code)
    place = place_at(code.co_filename, node.lineno if node else code.co_firstlineno)
    if place is None or not isinstance(node, ast.Lambda):
        return place
    # A node's columns count the bytes of the whole line, and a place's the characters of its text.
    line = source.lines_of(place.filename)[place.lineno - 1].rstrip().encode()
    end = node.end_col_offset if node.end_lineno == node.lineno else None
    start, stop = (len(line[:at].decode().lstrip()) for at in (node.col_offset, end))
    return place._replace(columns=(start, stop))


def _place_of_class(cls: type) -> Place | None:
    """Find a class's `class` line by searching the source, since a class does not record it."""

    def named(filename: str, name: str) -> list[Any]:
        definitions = ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef
        return [
            x for x in source.nodes_of(filename) if isinstance(x, definitions) and x.name == name
        ]

    def statements(filename: str) -> list[ast.ClassDef]:
        return [x for x in named(filename, cls.__name__) if isinstance(x, ast.ClassDef)]

    # The statement around a method is the surest sign. In a notebook nothing else tells the cell.
    for code in (method.__code__ for method in methods(cls)):
        for node in statements(code.co_filename):
            if node.lineno <= code.co_firstlineno <= (node.end_lineno or 0):
                return place_at(code.co_filename, node.lineno)
    if (file := module_file(cls)) and (nodes := statements(file)):
        # Of several classes with this name, prefer the one in the function that it says it is in.
        outer = cls.__qualname__.removesuffix(f".<locals>.{cls.__name__}").rpartition(".")[2]
        inside = [node for scope in named(file, outer) for node in ast.walk(scope) if node in nodes]
        return place_at(file, (inside or nodes)[0].lineno)
    own = (each for each in methods(cls) if each.__qualname__.startswith(cls.__qualname__))
    return _first(map(_place_of_function, own))


def _place_of_key(function: types.FunctionType, key: str) -> Place | None:
    """The line at which a function writes `{key: ...}`, `x[key] = ...` or `dict(key=...)`."""
    for node in ast.walk(source.definition_of(function.__code__) or ast.Pass()):
        keys = node.keys if isinstance(node, ast.Dict) else []
        if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
            keys = [node.slice]
        lines = [x.lineno for x in keys if isinstance(x, ast.Constant) and x.value == key]
        if isinstance(node, ast.keyword) and node.arg == key:
            lines.append(node.lineno)
        if lines:
            return place_at(function.__code__.co_filename, lines[0], function.__qualname__)
    return None


def _places_of_attribute(owner: Node, name: str) -> Iterator[Place | None]:
    """Yield the lines that may have set an object's attribute, best first.

    These are in its own methods, then in those of its holders, as `self.reader.file = ...` is, and
    then anywhere else.
    """
    cls = type(owner.obj)
    if type(cached := class_attribute(cls, name)) is functools.cached_property:
        yield _place_of_definition(cached.func)
    yield _set_by_method(cls, name, lambda each: bool(each.owner))

    def is_on_owner(each: Assignment) -> bool:
        """Whether the target is `x.reader.file`, `item.file` or `items[0].file`."""
        is_named = owner.step is Step.ATTRIBUTE and each.owner[-1:] == (owner.key,)
        return is_named or (len(each.owner) == 1 and each.owner != ("self",))

    for holder in owner.parent.upwards() if owner.parent else ():
        yield _set_by_method(type(holder.obj), name, is_on_owner)
    yield _set_from_outside(cls, name)


def _set_by_method(cls: type, name: str, wanted: Callable[[Assignment], bool]) -> Place | None:
    """Find the line in the user's methods of `cls` that most likely assigned attribute `name`."""
    found = [
        (assignment, method)
        for method in user_methods(cls)
        for assignment in source.assignments_in_function(method.__code__, name)
        if assignment.given > Given.PLACEHOLDER and wanted(assignment)
    ]
    if not found:
        return None
    best, method = max(found, key=lambda pair: pair[0].given)
    rivals = [(each, at) for each, at in found if at is method or each.given == best.given]
    plain = [x for x in rivals if not has_ignore_comment(x[1].__code__.co_filename, x[0].line)]
    assignment, method = max(plain or rivals, key=lambda pair: pair[0].given)
    scope = method.__qualname__.rpartition("<locals>.")[2]
    return place_at(method.__code__.co_filename, assignment.line, scope)


def _set_from_outside(cls: type, name: str) -> Place | None:
    """Find a line outside the class that sets attribute `name`, as `dataset.lock = Lock()` does.

    A line that a running frame has already passed is preferred, innermost frame first.
    """
    running = _running_lines()
    searched = [*running]
    if is_user_class(cls) and (definition := _place_of_class(cls)):
        searched.append((definition.filename, 0))
    if not running:  # the `safeloader` command has imported its target, and that import is over
        searched += [(file, 0) for file in _user_files()[::-1]]
    fallback = None
    for file, reached in searched:
        place = _set_on_any_object(file, name, reached)
        if place and place.lineno <= reached:
            return place
        fallback = fallback or place  # a later line, which an outer frame may have passed
    return fallback


def _places_of_variable(variable: Variable) -> Iterator[Place | None]:
    """Yield the lines that may have set a variable, best first.

    A line such as `settings.HANDLE = ...` goes first, since it runs after the defining module has.
    The last line is the definition of the function or class that the variable belongs to.
    """
    owner, name = _place_of_definition(variable.owner), variable.name
    if owner is not None and variable.role == "class attribute":
        cls = str(getattr(variable.owner, "__name__", None))

        def is_on_class(each: Assignment) -> bool:
            return each.owner in [(cls,), ("cls",)] or (each.fills and each.owner == ("self",))

        yield _set_by_dotted_name(cls, name)
        yield _best_assignment(owner.filename, name, is_on_class)
        yield _set_on_any_object(owner.filename, name)
    elif variable.role == "global" and (file := owner.filename if owner else variable.file):
        path = PurePath(file)
        yield _set_by_dotted_name(path.parent.name if path.stem == "__init__" else path.stem, name)
        yield _best_assignment(file, name, lambda each: not each.owner)
    yield owner


def _set_by_dotted_name(owner: str, name: str) -> Place | None:
    """The line in any of the user's files that sets or fills `owner.name`."""
    files = dict.fromkeys([*(file for file, _ in _running_lines()), *_user_files()])
    return _first(
        _best_assignment(file, name, lambda each: each.owner[-1:] == (owner,))
        for file in files
        if any(f"{owner}.{name}" in line for line in source.lines_of(file))  # saves most parsing
    )


def _set_on_any_object(filename: str, name: str, reached: int = 0) -> Place | None:
    """The line in a file that has `anything.name = ...`, or failing that `anything(name=...)`."""
    if name.startswith("__"):  # any class in the file may define `__init__`, for example
        return None
    # `self.name = ...` is left out, since the object's own methods have been searched already.
    if place := _best_assignment(filename, name, lambda x: x.owner not in [(), ("self",)], reached):
        return place
    nodes = source.nodes_of(filename)
    lines = [x.lineno for x in nodes if isinstance(x, ast.keyword) and x.arg == name]
    earlier = [lineno for lineno in lines if lineno <= reached]
    return place_at(filename, max(earlier or lines)) if lines else None


def _best_assignment(
    filename: str, name: str, wanted: Callable[[Assignment], bool], reached: int = 0
) -> Place | None:
    """Find the assignment to `name` in a file that most likely gave the name its present value.

    Only assignments for which `wanted` is true count. `reached` is the line that the file has run
    up to, or 0 if it is not running. The last assignment up to that line wins. Otherwise a call's
    result beats any other value, and a later line beats an earlier line.
    """
    ranked = [
        (each.line if each.line <= reached else 0, each.given, each.line)
        for each in source.assignments_in_file(filename, name)
        if each.given > Given.PLACEHOLDER and wanted(each)
    ]
    plain = [rank for rank in ranked if not has_ignore_comment(filename, rank[-1])]
    return place_at(filename, max(plain or ranked)[-1]) if ranked else None


def _running_lines() -> list[tuple[str, int]]:
    """The file and line of each running frame of the user's, innermost first."""
    lines = []
    for frame, lineno in frames():
        if frame.f_globals.get("__name__") == _COMMAND_MODULE:
            break  # beyond it is only the command's launcher, which looks like a user's script
        if is_user_frame(frame):
            lines.append((frame.f_code.co_filename, lineno))
    return lines


def _user_files() -> list[str]:
    files = (namespace_of(module).get("__file__") for module in _user_code.user_modules())
    return [file for file in files if isinstance(file, str)]


def _dataset_classes(dataset: object, seen: set[int]) -> list[type]:
    """List the classes of the datasets that a `Subset` or the like wraps, and then its own."""
    if dataset is None or id(dataset) in seen:
        return []
    seen.add(id(dataset))
    inner = inspect.getattr_static(dataset, "datasets", None)
    if type(inner) not in (list, tuple):
        inner = [inspect.getattr_static(dataset, "dataset", None)]
    wrapped = dict.fromkeys(cls for each in inner for cls in _dataset_classes(each, seen))
    return [*wrapped, type(dataset)]
