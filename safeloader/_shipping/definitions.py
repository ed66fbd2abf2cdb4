"""Reduces functions, classes and modules: by name if a worker can import them, else by value."""

from __future__ import annotations

import enum
import functools
import types
import typing
import weakref
from typing import Any

from safeloader._places import namespace_of
from safeloader._shipping import rebuild
from safeloader._shipping.bindings import Binding, Reduction, with_bindings
from safeloader._shipping.homes import Homes
from safeloader._shipping.reach import Reach

_HEAP_TYPE = 1 << 9
_DISPATCHER_CODE = functools.singledispatch(len).__code__
_UNNAMED_TYPES = {cls: name for name, cls in vars(types).items() if isinstance(cls, type)}
_sent: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def sent_definition(token: int) -> Any:
    """In the trainer, the class or function that a worker's copy stands for."""
    return _sent[token]


class _Cell:
    """Stands for one closure cell, so that functions which share it still do."""

    def __reduce__(self) -> Reduction:
        return rebuild.cell, ()


class Definitions:
    """With no `reach`, it reduces definitions without the state that they read."""

    def __init__(self, homes: Homes, reach: Reach | None) -> None:
        self._homes = homes
        self._reach = reach
        self._cells: dict[int, _Cell] = {}
        self.sent: list[object] = []
        self.by_value: list[Any] = []

    def module(self, module: types.ModuleType) -> Reduction:
        home = self._homes.of_namespace(namespace_of(module))
        bindings = self._reach.meet_module(home) if self._reach else []
        return with_bindings(rebuild.same, (home,), bindings)

    def function(self, function: types.FunctionType) -> Reduction | None:
        home = self._homes.finds(function)
        if home and home.library and _pickle_finds(function):
            return None
        if function.__code__ is _DISPATCHER_CODE:
            return self._dispatcher(function)
        bindings = self._reach.meet_function(function, home is None) if self._reach else []
        token = self._token(function)
        if home:
            return with_bindings(rebuild.found, (home, function.__qualname__, token), bindings)
        self.by_value.append(function)
        if self._reach is None:
            bindings = _captured(function)
        names = "__name__", "__qualname__", "__module__", "__doc__"
        labels = {name: getattr(function, name) for name in names}
        cells = tuple(self._cells.setdefault(id(c), _Cell()) for c in function.__closure__ or ())
        scope = self._homes.of_namespace(function.__globals__)
        return with_bindings(
            rebuild.function, (function.__code__, scope, cells, labels, token), bindings
        )

    def cls(self, cls: type) -> Reduction | None:
        home = self._homes.finds(cls)
        if home is None and type(cls) is type and cls in _UNNAMED_TYPES:
            return rebuild.builtin_type, (_UNNAMED_TYPES[cls],)
        if (home and home.library) or not _written_in_python(cls):
            return None
        bindings = self._reach.meet_class(cls, home is None) if self._reach else []
        token = self._token(cls)
        if home:
            return with_bindings(rebuild.found, (home, cls.__qualname__, token), bindings)
        self.by_value.append(cls)
        home = self._homes.of_definition(cls)
        if home and not home.library and home.namespace.get(cls.__name__) is cls:
            bindings.append(Binding(home, cls.__name__, cls, "global"))  # for plain pickle
        names = "__module__", "__doc__", "__slots__", "__orig_bases__", "_type_", "_length_"
        body = {name: vars(cls)[name] for name in names if name in vars(cls)}
        body["__qualname__"] = cls.__qualname__
        hooks = [base for base in cls.__mro__[1:] if not self._homes.is_library(base)]
        arguments = type(cls), cls.__name__, cls.__bases__, body, hooks, token
        return with_bindings(rebuild.empty_class, arguments, bindings)

    def enum_member(self, member: enum.Enum) -> Reduction | None:
        cls: Any = type(member)
        if self._homes.finds(cls):
            return None
        mixin = next(base for base in cls.__mro__ if not _written_in_python(base))
        arguments = mixin.__getnewargs__(member) if hasattr(mixin, "__getnewargs__") else ()
        state = dict(vars(member))
        return (
            rebuild.enum_member,
            (cls, mixin, arguments),
            state,
            None,
            None,
            rebuild.set_attributes,
        )

    def cached_function(self, wrapper: Any) -> Reduction | None:
        home = self._homes.finds(wrapper)
        if home is None:
            self.by_value.append(wrapper)
            return rebuild.cached, (wrapper.__wrapped__, wrapper.cache_parameters())
        bindings = self._reach.meet_wrapped(wrapper) if self._reach else []
        return with_bindings(rebuild.find, (home, wrapper.__qualname__), bindings)

    def _dispatcher(self, dispatcher: Any) -> Reduction:
        overloads = dict(dispatcher.registry)
        default = (overloads.pop(object),)
        return functools.singledispatch, default, overloads, None, None, rebuild.register_overloads

    def _token(self, definition: object) -> int:
        self.sent.append(definition)
        _sent[id(definition)] = definition
        return id(definition)


def reduce_cached_property(value: Any) -> Reduction:
    return type(value), (value.func,), {"attrname": value.attrname}


def reduce_dispatch_method(value: Any) -> Reduction:
    return type(value), (value.func,), {"dispatcher": value.dispatcher}


def reduce_new_type(value: Any) -> Reduction:
    return typing.NewType, (value.__qualname__, value.__supertype__)


def _written_in_python(cls: type) -> bool:
    native = isinstance(vars(cls).get("__new__"), types.BuiltinFunctionType)
    return bool(cls.__flags__ & _HEAP_TYPE) and not native


def _pickle_finds(function: types.FunctionType) -> bool:
    """pickle does not look inside a classmethod, as `Homes.finds` does."""
    return "." not in function.__qualname__


def _captured(function: types.FunctionType) -> list[Binding]:
    found = [Binding(function, "__defaults__", function.__defaults__, "default")]
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            found.append(Binding(function, name, cell.cell_contents, "closure"))
        except ValueError:  # not assigned yet
            continue
    return found
