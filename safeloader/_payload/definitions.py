"""Reduces functions, classes and modules: by name if a worker can import them, else by value."""

from __future__ import annotations

import contextlib
import enum
import functools
import marshal
import sys
import types
import typing
from typing import Any

from safeloader._inspect import tokens
from safeloader._inspect.places import namespace_of
from safeloader._payload.instances import written_in_python
from safeloader._state import caches, rebuild
from safeloader._state.analyzer import GlobalsAnalyzer
from safeloader._state.bindings import Binding, Reduction, with_bindings
from safeloader._state.bytecode import per_code
from safeloader._state.modules import ModuleIndex, ModuleInfo

_DISPATCHER_CODE = typing.cast(Any, functools.singledispatch(len)).__code__
_UNNAMED_TYPES = {cls: name for name, cls in vars(types).items() if isinstance(cls, type)}
_marshalled = per_code(marshal.dumps)
sent_definition = tokens.resolve


class _Cell:
    """Stands for one closure cell, so that functions which share it still do."""

    def __reduce__(self) -> Reduction:
        return rebuild.cell, ()


class Definitions:
    """With no `reach`, it reduces definitions without the state that they read."""

    def __init__(self, homes: ModuleIndex, reach: GlobalsAnalyzer | None) -> None:
        self._homes = homes
        self._reach = reach
        self._cells: dict[int, _Cell] = {}
        self.sent: list[object] = []
        self.by_value: list[Any] = []

    def module(self, module: types.ModuleType) -> Reduction:
        home = self._homes.of_namespace(namespace_of(module))
        root, _, path = home.name.partition(".")
        package = None if home.listed or not path else self._homes.named(root)
        if package and package.library:
            with contextlib.suppress(AttributeError):  # made on demand, as `torch.ops.aten` is
                if rebuild.find(sys.modules[root], path) is module:
                    return rebuild.find, (package, path)
        bindings = self._reach.meet_module(home) if self._reach else []
        return with_bindings(rebuild.same, (home,), bindings)

    def function(self, function: types.FunctionType) -> Reduction | None:
        scope = self._homes.of_namespace(function.__globals__)
        home = self._home_of_function(function, scope)
        if home and home.library and _pickle_finds(function):
            return None
        if function.__code__ is _DISPATCHER_CODE:
            return self._dispatcher(function)
        bindings = self._reach.meet_function(function, home is None) if self._reach else []
        token = self._token(function)
        if home and scope.library:
            return with_bindings(rebuild.found, (home, function.__qualname__, token), bindings)
        if home is None or not self._homes.finds(function):
            self.by_value.append(function)
        if home is None and self._reach is None:
            bindings = _captured(function)
        names = "__name__", "__qualname__", "__module__", "__doc__"
        labels = {name: getattr(function, name) for name in names}
        cells = tuple(self._cells.setdefault(id(c), _Cell()) for c in function.__closure__ or ())
        arguments = _marshalled(function.__code__), scope, cells, labels, token, home
        return with_bindings(rebuild.function, arguments, bindings)

    def _home_of_function(self, function: Any, scope: ModuleInfo) -> ModuleInfo | None:
        """With `functools.wraps`, a patch takes the name under which a worker has the original."""
        home = self._homes.finds(function, wrapped=not scope.library)
        if home is None or home.library == scope.library:
            return home
        return None if home.library or _wrapped_later(function, home) else home

    def cls(self, cls: type) -> Reduction | None:
        home = self._homes.finds(cls)
        if home is None and type(cls) is type and cls in _UNNAMED_TYPES:
            return rebuild.builtin_type, (_UNNAMED_TYPES[cls],)
        if (home and home.library) or not written_in_python(cls):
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
        mixin = next(base for base in cls.__mro__ if not written_in_python(base))
        arguments = mixin.__getnewargs__(member) if hasattr(mixin, "__getnewargs__") else ()
        state = dict(vars(member))
        return (
            rebuild.enum_member,
            (cls, mixin, arguments, id(member)),
            state,
            None,
            None,
            rebuild.set_attributes,
        )

    def cached_function(self, wrapper: Any) -> Reduction | None:
        home = self._homes.finds(wrapper)
        arguments = wrapper.__wrapped__, wrapper.cache_parameters()
        if self._reach and (held := self._reach.meet_cache(wrapper)):
            return caches.to_be_filled, arguments, held, None, None, caches.fill
        if home is None or _wrapped_later(wrapper, home):
            self.by_value.append(wrapper)
            return caches.cached, arguments
        bindings = self._reach.meet_wrapped(wrapper) if self._reach else []
        return with_bindings(rebuild.find, (home, wrapper.__qualname__), bindings)

    def _dispatcher(self, dispatcher: Any) -> Reduction:
        overloads = dict(dispatcher.registry)
        default = (overloads.pop(object),)
        return functools.singledispatch, default, overloads, None, None, rebuild.register_overloads

    def _token(self, definition: object) -> int:
        self.sent.append(definition)
        return tokens.issue(definition)


def _wrapped_later(wrapper: Any, home: ModuleInfo) -> bool:
    """Whether a function of the user's has a library's wrapper that no decorator gave it."""
    inner = rebuild.layers(wrapper)[-1]
    if inner is wrapper or home.source is None or type(inner) is not types.FunctionType:
        return False
    return not home.source.decorates(inner.__code__)


def reduce_native_function(function: Any) -> Reduction | None:
    """pickle refuses a builtin that has been replaced, such as the `print` inside a new `print`."""
    owner, name = function.__self__, function.__name__
    if type(owner) is not types.ModuleType or namespace_of(owner).get(name, function) is function:
        return None
    return rebuild.native_function, (owner.__name__, name)


def reduce_property(value: property) -> Reduction | None:
    if type(value) is property:
        return None
    parts = value.fget, value.fset, value.fdel
    return rebuild.derived_property, (type(value), parts), dict(namespace_of(value)) or None


def reduce_cached_property(value: Any) -> Reduction:
    return type(value), (value.func,), {"attrname": value.attrname}


def reduce_dispatch_method(value: Any) -> Reduction:
    return type(value), (value.func,), {"dispatcher": value.dispatcher}


def reduce_new_type(value: Any) -> Reduction:
    return typing.NewType, (value.__qualname__, value.__supertype__)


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
