"""Finds which attributes of an instance the code that workers run reads.

It follows names from what is sure to run: functions that are held as values, bound methods, and
special methods. A method that only a framework in the trainer calls is never reached.
"""

from __future__ import annotations

import argparse
import functools
from collections import defaultdict
from collections.abc import Iterator
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

from safeloader._inspection.graph import captured, class_attribute, nested_code, per_class
from safeloader._inspection.source import reads
from safeloader._snapshot.program.modules import ModuleIndex
from safeloader._user_code import namespace_of

NAMESPACES = SimpleNamespace, argparse.Namespace
_NOT_RUN = {
    *("__init__", "__new__", "__post_init__", "__init_subclass__", "__del__", "__repr__"),
    *("__str__", "__dir__", "__getstate__", "__reduce__", "__reduce_ex__", "__deepcopy__"),
    *("__eq__", "__ne__", "__copy__", "__replace__"),
}
_LOOKUPS = {"__getattr__", "__getattribute__", "__setattr__", "__delattr__", "__setstate__"}
_ONLY_LOOK = {"hasattr", "setattr", "isinstance", "type", "id"}
_WRAPPED_IN = "__wrapped__", "__func__", "func", "fget", "fset"


def is_indexed(cls: type) -> bool:
    """Whether a class has `__getitem__` or `__iter__`, so that its instances may be datasets."""
    return any(class_attribute(cls, name) is not None for name in ("__getitem__", "__iter__"))


class Usage:
    """Collects the code that workers run, and tells which attributes that code reads.

    The pickler reports each function, method and class that it comes across to a `meet_` method. So
    an answer of `is_read` may change from False to True as more is reported.
    """

    def __init__(self, modules: ModuleIndex) -> None:
        self._modules = modules
        self._pending: list[tuple[FunctionType, type | None]] = []
        self._done: set[tuple[FunctionType, type | None]] = set()
        self._on_any: set[str] = set()  # names read on an object of unknown class
        self._by_libraries: set[str] = set()  # names that a library may use on what it holds
        self._on_self: defaultdict[type, set[str]] = defaultdict(set)
        self._followed: defaultdict[type, set[str]] = defaultdict(set)
        self._computed: set[type] = set()  # classes that read their attributes by computed names
        self._any_method = False  # whether the user's code computes a name on some object
        self._libraries: list[type] = []
        self.trusted: set[type] = set()  # library classes whose code counts as the user's does
        self.only_bound: set[type] = set()  # classes that are used through bound methods alone

    def meet_function(self, function: FunctionType) -> None:
        """Record that workers may run this function.

        A method is ignored here. It counts as run once some code reads its name.
        """
        scope = function.__qualname__.rpartition(".")[0]
        if not scope or scope.endswith(">"):
            self._pending.append((function, None))

    def meet_method(self, cls: type, function: Any) -> None:
        """Record that workers may run this method, with an instance of `cls` as its `self`."""
        self._pending += [(each, cls) for each in _functions_in(function)]

    def meet_class(self, cls: type) -> None:
        """Follow the methods of a class whose instances are sent."""
        self._on_self.setdefault(cls, set())

    def meet_library_class(self, cls: type) -> None:
        """Record that an instance of a library's class is sent.

        Its code is not followed. Instead, every name in its methods counts as an attribute that the
        library may read on the objects that it holds.
        """
        self._libraries.append(cls)

    def is_read(self, cls: type, name: str) -> bool:
        """Whether any of the code so far may read this attribute on an instance of `cls`."""
        self.meet_class(cls)
        while self._libraries:
            self._by_libraries.update(*map(names_used_by, self._libraries.pop().__mro__))
        while self._pending or self._follow_names():
            self._run(*self._pending.pop())
        return cls in self._computed or name in self._names(cls)

    def running(self) -> list[FunctionType]:
        """The functions that have been found to run, by the calls of `is_read` so far."""
        return [*dict.fromkeys(function for function, _ in self._done)]

    def _names(self, cls: type) -> set[str]:
        """The names of the attributes and methods that may be read on an instance of `cls`."""
        names = self._on_self[cls] | self._on_any
        if cls in self.only_bound:
            return names
        names.update(n for base in cls.__mro__ for n in vars(base) if is_special(n))
        if cls in self.trusted:
            return names
        names |= self._by_libraries
        if is_indexed(cls):
            bases = filter(self._modules.is_library, cls.__mro__)
            names.update(("state_dict", "load_state_dict"), *map(names_used_by, bases))
        return names

    def _follow_names(self) -> bool:
        """Queue the methods whose names are newly read, and tell whether there are any."""
        for cls in list(self._on_self):
            names = self._names(cls)
            if cls in self._computed or (self._any_method and cls not in self.only_bound):
                names.update(*(vars(x) for x in cls.__mro__ if not self._modules.is_library(x)))
            names = (names - _NOT_RUN | _LOOKUPS) - self._followed[cls]
            self._followed[cls] |= names
            for base in cls.__mro__:
                skipped = _LOOKUPS if self._modules.is_library(base) else set()
                for name in (names - skipped) & vars(base).keys():
                    self.meet_method(cls, vars(base)[name])
        return bool(self._pending)

    def _run(self, function: FunctionType, cls: type | None) -> None:
        """Record what a function reads, and queue the code that it names. Nothing is called.

        `cls` is the class of its `self`, or None for a plain function.
        """
        if (function, cls) in self._done:
            return
        self._done.add((function, cls))
        code = reads(function.__code__)
        is_users = not self._modules.of_namespace(function.__globals__).library
        if cls is not None:
            self._on_self[cls] |= code.self_attributes
        if is_users or cls in self.trusted:
            self._on_any |= code.attributes
            if cls is None or self._forwards(cls):
                self._on_any |= code.self_attributes
        is_generic = not is_users and (cls in self.trusted or cls in NAMESPACES)
        if function.__name__ not in _LOOKUPS and not is_generic:
            takers = code.takers_of_self - _ONLY_LOOK
            self._any_method |= is_users and code.any_attribute
            if cls and ((takers and code.any_attribute) or "__dict__" in code.self_attributes):
                self._computed.add(cls)
            if cls and "getattr" in takers:
                self._on_self[cls] |= code.attributes  # these include its strings
            if takers - {"getattr"}:
                self.only_bound -= {cls} if cls else {*self.only_bound}
        for name in code.globals if is_users else ():
            self._meet_global(function.__globals__.get(name), {*code.attributes})

    def _forwards(self, cls: type) -> bool:
        """Whether the user's `__getattr__` may pass a name on to another object."""
        own = (base for base in cls.__mro__ if not self._modules.is_library(base))
        return any("__getattr__" in vars(base) for base in own)

    def _meet_global(self, value: Any, attributes: set[str]) -> None:
        """Queue the code behind a global that a function reads.

        For the user's module, that is the members named in `attributes`. For the user's class, it
        is the constructor, and the methods whose names are read.
        """
        if type(value) is ModuleType:
            if not self._modules.of_namespace(vars(value)).library:
                for name in attributes & vars(value).keys():
                    self._meet_global(vars(value)[name], set())
        elif not issubclass(type(value), type):
            self._pending += [(each, None) for each in _functions_in(value)]
        elif not self._modules.is_library(value) and value not in self._on_self:
            self.meet_class(value)
            self.meet_method(value, class_attribute(value, "__init__"))


def _functions_in(member: Any, depth: int = 4) -> Iterator[FunctionType]:
    """Yield the functions that run when `member` is used, including any that decorators wrap."""
    inner: list[Any] = [namespace_of(member).get("__wrapped__")]
    if type(member) is FunctionType:
        yield member
        inner += [each for each in captured(member).values() if type(each) is FunctionType]
    elif hasattr(type(member), "__get__") or type(member) is functools.partial:
        inner += [getattr(member, name, None) for name in _WRAPPED_IN]
    for each in inner if depth else ():
        if each is not None:
            yield from _functions_in(each, depth - 1)


def is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


@per_class
def names_used_by(cls: type) -> frozenset[str]:
    """All the names in the methods that a class itself defines."""
    methods = [value for value in vars(cls).values() if type(value) is FunctionType]
    return frozenset(n for m in methods for code in nested_code(m.__code__) for n in code.co_names)
