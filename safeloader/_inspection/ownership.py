"""Tells the user's classes and functions from those of libraries, and lists their methods.

`_user_code` decides this for files. Here the answer is carried over to objects: a function belongs
to the file that it was compiled from, a class to the file of its module, and an instance to its
class.
"""

from __future__ import annotations

import functools
import inspect
import sys
import types
from collections.abc import Iterator
from typing import Any

from safeloader._inspection.graph import Edge, Node, Step, class_attribute, per_class, walk
from safeloader._inspection.source import assignments_in_function
from safeloader._user_code import is_user_file, is_user_module, namespace_of

_MAIN = ("__main__", "__mp_main__")


def is_users(obj: Any) -> bool:
    """Whether the user wrote this function, this class, or the class of this object."""
    if type(obj) is types.FunctionType:
        return is_user_file(obj.__code__.co_filename)
    return is_user_class(obj if issubclass(type(obj), type) else type(obj))


@per_class
def is_user_class(cls: type) -> bool:
    """Whether the user wrote this class. If its module is not imported, its methods decide."""
    if cls.__module__ in _MAIN:
        return True
    if cls.__module__ in sys.modules:
        file = module_file(cls)
        return file is not None and is_user_file(file)
    return any(is_user_file(method.__code__.co_filename) for method in methods(cls))


def is_librarys_own(cls: type, attribute: str) -> bool:
    """Whether a library makes this attribute for itself, as a log handler does its lock."""
    return attribute in _own_attributes(cls)


@per_class
def _own_attributes(cls: type) -> set[str]:
    """Name the attributes that a library's class makes for itself.

    These are the attributes that its methods assign, except any that is named like an argument of
    its constructor. The set is empty wherever the user may have supplied any attribute: for a
    container, and for a constructor that takes `**kwargs`. It is also empty if the library ships no
    source.
    """
    if is_user_class(cls) or class_attribute(cls, "__getitem__"):
        return set()
    codes = [method.__code__ for base in cls.__mro__ for method in methods(base)]
    first = next((code for code in codes if code.co_name == "__init__"), None)
    if first is None or first.co_flags & inspect.CO_VARKEYWORDS:
        return set()
    stored = {x.name for code in codes for x in assignments_in_function(code) if not x.fills}
    return stored.difference(first.co_varnames[: first.co_argcount + first.co_kwonlyargcount])


def module_file(cls: type) -> str | None:
    """The file of the module that defines this class, if it is imported and has a file."""
    file = namespace_of(sys.modules.get(cls.__module__)).get("__file__")
    return file if isinstance(file, str) else None


def methods(cls: type) -> Iterator[types.FunctionType]:
    """The functions written in the body of this class, with their decorators peeled off."""
    for member in [*vars(cls).values()]:
        for layer in walk({"": member}, _wrapped):
            if type(layer.obj) is types.FunctionType and not _is_generated_for(cls, layer.obj):
                yield layer.obj


def _wrapped(node: Node) -> Iterator[Edge]:
    """The edges from a decorator's result to the functions that were decorated."""
    layer: Any = node.obj
    if (inner := namespace_of(layer).get("__wrapped__")) is not None:
        yield Step.ATTRIBUTE, "__wrapped__", inner
    if type(layer) is property:
        yield from ((Step.ATTRIBUTE, name, getattr(layer, name)) for name in ("fset", "fget"))
    elif type(layer) is functools.cached_property:
        yield Step.ATTRIBUTE, "func", layer.func
    elif type(layer) in (staticmethod, classmethod):
        yield Step.ATTRIBUTE, "__func__", layer.__func__


def is_generated(function: types.FunctionType) -> bool:
    """Whether a library compiled this function from text of its own, as SQLAlchemy does.

    Such a function has a made-up file name, like a notebook's cell, and may even have its text in
    `linecache`. It differs from a cell in that its globals bear the name of a library's module.
    """
    file, name = function.__code__.co_filename, str(function.__globals__.get("__name__"))
    if file.startswith("<attrs "):  # attrs copies the globals of the user's module
        return True
    if not file.startswith("<") or file.startswith("<frozen") or name in _MAIN:
        return False
    return name in sys.modules and not is_user_module(sys.modules[name])


def _is_generated_for(cls: type, method: types.FunctionType) -> bool:
    """Whether a library, such as dataclasses, wrote this method for the class."""
    if method.__code__.co_filename == "<string>":  # all the code of `python -c` has this name too
        return "__dataclass_fields__" in vars(cls) or module_file(cls) is not None
    return is_generated(method)


def user_methods(cls: type) -> Iterator[types.FunctionType]:
    """The methods of this class and of its bases that the user wrote."""
    for base in cls.__mro__:
        yield from (method for method in methods(base) if is_users(method))


def is_mock(cls: type) -> bool:
    """Whether instances of this class are the mocks of `unittest.mock`."""
    return issubclass(
        cls, namespace_of(sys.modules.get("unittest.mock")).get("NonCallableMock", ())
    )
