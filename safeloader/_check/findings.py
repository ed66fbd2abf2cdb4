"""Turns a cause into a `Finding`: it words the cause, and chooses the line to show.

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

A finding never points at a line that the user cannot open. So code without source gives no
candidate, and nor does a function that a library has generated.
"""

from __future__ import annotations

import ast
import functools
import inspect
import pickle
import re
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

from safeloader import _user_code
from safeloader._check import kinds
from safeloader._check.causes import Cause
from safeloader._check.kinds import Kind
from safeloader._check.report import MOST_SHOWN, Finding, Report, place_text, repeats_text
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
from safeloader._snapshot.program.first_use import UNSET, FirstUse
from safeloader._user_code import frames, is_user_file, is_user_frame, namespace_of, unwrapped

WHEN_SAMPLERS_MATTER = (
    "No loader sends its sampler to workers, so this matters only if the loader itself is pickled, "
    "as when it is an argument of torch.multiprocessing.spawn."
)

_LONGEST_LINE = 200
_COMMAND_MODULE = "safeloader._cli.cli"  # the module whose function runs the `safeloader` command
_SAMPLE_METHODS = ("__getitems__", "__getitem__", "__iter__", "__call__")
# The usual fixes are written for a dataset's attributes. Only the fixes of these kinds also suit
# an object in a sample.
_FIX_SUITS_SAMPLES = (kinds.MATCH, kinds.DICT_VIEW, kinds.TOO_DEEP, *kinds.DEFINITIONS)
_SAMPLE_FIX = "return plain data, such as a tensor, an array, a string or a list, in its place."


class Place(NamedTuple):
    """A line of source."""

    filename: str
    lineno: int
    text: str  # without its indentation
    scope: str | None = None  # the function that it is in, if that is worth a mention
    columns: tuple[int, int] | None = None  # the characters of `text` to underline


def report_of(causes: Sequence[Cause], checked: Iterable[str], title: str | None = None) -> Report:
    """Make a report. `checked` names the roots, and any without a cause is listed as fine."""
    faulty = {root for cause in causes for root in cause.roots}
    fine = tuple(name for name in checked if name not in faulty)
    return Report(tuple(_describe(cause, _fix(cause)) for cause in causes), (), fine, title)


def brief_text(causes: Sequence[Cause], title: str) -> str:
    """Write a warning that needs no action. Under its title, each cause gets a single line."""
    lines = [title]
    for cause, finding in zip(causes, report_of(causes[:MOST_SHOWN], ()).findings, strict=False):
        place = f" ({place_text(finding)})" if finding.filename else ""
        how = ", as a copy on the host" if cause.kind is kinds.CUDA_TENSOR else ""
        what = f"{finding.path}: {finding._headline}{place}{how}{repeats_text(finding)}"
        lines.append(f"{what}: {finding.source}" if finding.source else what)
    if len(causes) > MOST_SHOWN:
        lines.append(f"And {len(causes) - MOST_SHOWN:,} more.")
    return "\n  ".join(lines)


def describe_in_sample(cause: Cause, producer: object) -> Finding:
    """Make the finding for a cause in what `producer`, a dataset or a `collate_fn`, returned."""
    suits = cause.kind in _FIX_SUITS_SAMPLES and not cause.is_in_library
    fix = cause.kind.fix if suits else _SAMPLE_FIX
    return _describe(cause, fix, producer)


def new_finding(
    path: str, kind: Kind, place: Place | None, count: int = 1, others: tuple[str, ...] = ()
) -> Finding:
    """Make a finding from a kind whose texts have been filled in."""
    filename, lineno, text, scope, columns = _shortened(place) if place else (None,) * 5
    public = path, kind.name, count, filename, lineno, text, kind.reason, kind.fix
    return Finding(*public, kind.headline, scope, columns, others)


def _shortened(place: Place) -> Place:
    """Cut a very long line, so that it starts at what is underlined."""
    if len(place.text) <= _LONGEST_LINE:
        return place
    start, end = place.columns or (0, 0)
    columns = (0, min(end - start, _LONGEST_LINE)) if place.columns else None
    return place._replace(text=place.text[start : start + _LONGEST_LINE], columns=columns)


def _describe(cause: Cause, fix: str, producer: object = None) -> Finding:
    """Make the finding for a cause: fill in the texts of its kind, and find the line to show."""
    on_sampler = f"\n{WHEN_SAMPLERS_MATTER}" if cause.is_in_sampler else ""
    kind = cause.kind._replace(
        headline=_headline(cause) + _in_which_variable(cause.named),
        reason=_reason(cause) + _bound_method_remark(cause.named) + on_sampler,
        fix=fix,
    )
    others = tuple(node.path() for node in cause.others)
    return new_finding(cause.named.path(), kind, locate(cause, producer), cause.count, others)


# The words


def _fix(cause: Cause) -> str:
    """Choose the advice for a cause.

    The usual advice, to make the object on first use, is no help if its class does so already: the
    trainer has used the attribute, so the object exists. It must be dropped in `__getstate__`.
    """
    kind = kinds.OTHER if cause.is_in_library else cause.kind
    for node in cause.named.upwards() if kind in kinds.MADE_ON_FIRST_USE else ():
        if node.step is not Step.ATTRIBUTE or node.parent is None:
            continue
        cls, name = type(node.parent.obj), node.key
        if reset := FirstUse(user_methods(cls)).before_first_use(name, {}, cls):
            without = f"{{k: v for k, v in vars(self).items() if k != {name!r}}}"
            state = without if reset[name] is UNSET else f"{{**vars(self), {name!r}: None}}"
            return (
                f"{cls.__name__} makes `{name}` when it is first used, and this process has used "
                f"it. Give the class a __getstate__ that drops it, as in `return {state}`."
                + (" safeloader's loader handles that by itself." if cause.is_plain else "")
            )
    return kind.fix


def _headline(cause: Cause) -> str:
    """Say what the object is, as in "a lambda" or "a sched.scheduler, which holds a lock"."""
    kind, named = cause.kind, cause.named.obj
    if cause.is_in_library:
        functions = "lambdas" if kind is kinds.LAMBDA else "local functions"
        return f"{_phrase(kinds.OTHER, named)}, which holds {functions} of its own library"
    if kind in kinds.DEFINITIONS:
        name = kinds.definition_name(cause.offender.obj).rpartition("<locals>.")[2]
        instance = "an instance of " if cause.offender.step is Step.CLASS else ""
        return instance + kind.headline.format(name)
    if cause.named is cause.offender or kinds.of_type(type(named)) is kind:
        return _phrase(kind, named)
    of_that_kind = (x for x in cause.offender.chain() if kinds.of_type(type(x.obj)) is kind)
    inner = next(of_that_kind, cause.offender)
    return f"{_phrase(kinds.OTHER, named)}, which holds {_phrase(kind, inner.obj)}"


def _phrase(kind: Kind, obj: Any) -> str:
    """Fill in a kind's headline for this object, as in "a tensor on cuda:0" or "the module os"."""
    if kind is kinds.CUDA_TENSOR:
        name = str(obj.device)
    elif kind is kinds.MODULE:
        name = str(vars(obj).get("__name__"))
    else:
        name = kinds.type_name(type(obj))
    return re.sub(r"^a (?=[aeioAEIO])", "an ", kind.headline.format(name))


def _in_which_variable(named: Node) -> str:
    """Return words such as ", in the global `CACHE`" if a variable holds the object, or else "".

    The variable may hold the object directly or in a container, but not through an attribute.
    """
    for node in named.upwards():
        if node.step is Step.BINDING and node.key.role == "default":
            return ", in a default argument"
        if node.step is Step.BINDING and node.key.role:
            return f", in the {node.key.role} `{node.key.name}`"
        if node.step is Step.ATTRIBUTE:
            break
    return ""


def _reason(cause: Cause) -> str:
    """Return the reason of the cause's kind, with the pickler's error where that tells more."""
    error = cause.error
    if cause.kind in kinds.HANDLES and error.cls is pickle.PicklingError:
        # safeloader carries most handles, and its error says what is wrong with this one.
        return f"{cause.kind.reason} Here, {error.message.rstrip('.')}."
    return cause.kind.reason.format(f"{error.cls.__name__}: {error.message}".removesuffix(": "))


def _bound_method_remark(named: Node) -> str:
    """Return a remark if the path leads through a bound method's `__self__`, or else "".

    Few users expect that pickling `model.predict` pickles the whole of `model`.
    """
    for node in named.chain()[:-1]:
        if node.step is Step.ATTRIBUTE and node.key == "__self__" and node.parent is not None:
            owner = type(node.obj).__name__
            return f"\n{node.parent.path()} is a bound method, so its whole {owner} goes with it."
    return ""


# The line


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
            cls = type(node.parent.obj)
            yield _set_by_method(cls, node.key) or _set_from_outside(cls, node.key)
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


def _set_by_method(cls: type, name: str) -> Place | None:
    """Find the line in the user's methods of `cls` that most likely assigned attribute `name`."""
    cached = class_attribute(cls, name)
    if type(cached) is functools.cached_property:
        return _place_of_definition(cached.func)
    found = [
        (assignment, method)
        for method in user_methods(cls)
        for assignment in source.assignments_in_function(method.__code__, name)
        if assignment.owner and assignment.given > Given.PLACEHOLDER
    ]
    if not found:
        return None
    assignment, method = max(found, key=lambda pair: pair[0].given)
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
    if place := _best_assignment(filename, name, lambda each: bool(each.owner), reached):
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
    return place_at(filename, max(ranked)[-1]) if ranked else None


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
