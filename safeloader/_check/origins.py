"""Chooses the line to show for a cause: the one that the user would have to change."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Iterator

from safeloader._check import kinds, sources
from safeloader._check.causes import Cause
from safeloader._check.ownership import is_user_class, is_users, user_methods
from safeloader._check.paths import Node, Step, Variable
from safeloader._check.picklers import class_attribute
from safeloader._check.sources import Place
from safeloader._places import is_user_file, user_frame


def locate(cause: Cause, producer: object = None) -> Place | None:
    """The best of the candidates that is in the user's code, or else the best of them all.

    `producer` is the dataset, when the cause is in one of its samples.
    """
    fallback = None
    for place in filter(None, _candidates(cause, producer)):
        if is_user_file(place.filename):
            return place
        fallback = fallback or place
    return fallback or of_caller()


def of_caller() -> Place | None:
    frame = user_frame()
    return sources.of_line(frame.f_code.co_filename, frame.f_lineno) if frame else None


def of_sample(dataset: object, key: object = None) -> Place | None:
    """The line that puts `key` into a sample, or else the user's method that makes samples."""
    classes = [type(each) for each in _datasets(dataset)]
    for method in (method for cls in classes for method in user_methods(cls)):
        if type(key) is str and (place := sources.of_key(method, key)):
            return place
    for cls in classes:
        for name in ("__getitems__", "__getitem__", "__iter__"):
            if (method := class_attribute(cls, name)) and is_users(method):
                return _of_definition(method)
    return None


def _candidates(cause: Cause, producer: object) -> Iterator[Place | None]:
    if cause.kind in kinds.DEFINITIONS:
        yield _of_definition(cause.offender.obj)
    elif cause.kind is kinds.GETATTR:
        yield _of_definition(class_attribute(type(cause.offender.obj), "__getattr__"))
    elif cause.kind is kinds.OTHER and cause.error.raised_at:
        yield sources.of_line(*cause.error.raised_at)
    for node in cause.named.upwards():
        if node.step is Step.BINDING:
            yield _of_variable(node.key)
        elif node.step is Step.ATTRIBUTE and node.parent is not None:
            yield _of_attribute(type(node.parent.obj), node.key) or _of_outside_assignment(node)
    if producer is not None:
        keys = (node.key for node in cause.named.upwards() if node.step is Step.ITEM)
        yield of_sample(producer, next((key for key in keys if type(key) is str), None))
    elif user_frame() is None:
        yield from (sources.of_class(type(x.obj)) for x in cause.named.upwards() if is_users(x.obj))


def _of_definition(definition: object) -> Place | None:
    if issubclass(type(definition), type):
        assert isinstance(definition, type)
        return sources.of_class(definition)
    if type(definition) is types.MethodType:
        definition = definition.__func__
    if type(definition) is not types.FunctionType or not is_users(definition):
        definition = inspect.getattr_static(definition, "__wrapped__", definition)
    if type(definition) is types.FunctionType:
        return sources.of_function(definition.__code__)
    return None


def _of_attribute(cls: type, name: str) -> Place | None:
    cached = class_attribute(cls, name)
    if type(cached) is functools.cached_property:
        return _of_definition(cached.func)
    found = [each for method in user_methods(cls) for each in sources.assignments(method, name)]
    return next((place for real, place in found if real), None)


def _of_outside_assignment(node: Node) -> Place | None:
    """For an attribute that its class does not set: look in the code that is running."""
    if node.key.startswith("__"):
        return None
    frame = user_frame()
    while frame is not None:
        file = frame.f_code.co_filename
        if is_user_file(file) and (
            place := sources.outside_assignment(file, node.key, frame.f_lineno)
        ):
            return place
        frame = frame.f_back
    cls = type(node.parent.obj) if node.parent else object
    home = sources.of_class(cls) if is_user_class(cls) else None
    return home and sources.outside_assignment(home.filename, node.key, 0)


def _of_variable(variable: Variable) -> Place | None:
    owner = _of_definition(variable.owner)
    if owner is not None and variable.role == "class attribute":
        in_class = getattr(variable.owner, "__name__", None)
        inside = sources.of_variable(owner.filename, variable.name, in_class)
        return inside or sources.outside_assignment(owner.filename, variable.name, 0) or owner
    if variable.role == "global":
        file = owner.filename if owner else variable.file
        return (sources.of_variable(file, variable.name) if file else None) or owner
    return owner


def _datasets(dataset: object, depth: int = 8) -> Iterator[object]:
    """A dataset, after those that it wraps as `Subset` and `ConcatDataset` do."""
    inner = inspect.getattr_static(dataset, "datasets", None)
    if type(inner) not in (list, tuple):
        inner = [inspect.getattr_static(dataset, "dataset", None)]
    for each in inner[:20] if depth else ():
        if each is not None:
            yield from _datasets(each, depth - 1)
    yield dataset
