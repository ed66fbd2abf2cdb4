"""Estimates which of the trainer's objects the code that workers run will get to.

The estimate only decides what is worth its cost: sending something large, or importing a library
before it is needed. If it misses something, the worker has a stand-in there, and gets the right
value late or else a clear error.

It starts from the dataset's classes and functions, and follows names. A function's globals are
reached if the function is. A member of a module, a class or one of the user's objects waits until
some reached code has its name.

Code may also compute a name, as in `getattr(config, key)`. All that is still waiting then counts as
*possible*, which is enough for a value of moderate size to be sent.
"""

from __future__ import annotations

import collections
import importlib.util
import sys
import types
from collections.abc import Container, Iterable
from typing import Any

from safeloader._inspection import source
from safeloader._inspection.graph import ATOMS, per_class
from safeloader._inspection.ownership import is_user_class
from safeloader._inspection.parts import (
    CACHE_MACHINERY,
    CACHED_FUNCTION,
    attributes_of,
    base_of,
    cache_entries,
    items_of,
    seed_of,
)
from safeloader._snapshot.pickling.training import training_kind
from safeloader._snapshot.program.modules import ModuleIndex
from safeloader._snapshot.usage import is_special, names_used_by
from safeloader._user_code import namespace_of

_LONGEST = 8000  # a longer container is sent as one pickle, which then tells what it holds
_MOST_OBJECTS = 20_000  # beyond these, only code is followed
_CALLED_BY_LOADERS = {"state_dict", "load_state_dict"}
_NOT_RUN = {"__init__", "__post_init__", "__init_subclass__", "__del__", "__annotations__"}
_IMPORTERS = {"import_module", "__import__", "modules"}
_UNPICKLERS = {"pickle", "pkl", "dill", "joblib", "read_pickle"}


class Reach:
    """The objects that worker code is known to reach.

    Call `add` with each object that workers are sure to use. `held` has the ids of the objects in
    the dataset's pickle. They need not be looked into, since pickling has found what they hold.
    """

    def __init__(self, modules: ModuleIndex, held: Container[int] = ()) -> None:
        self.certain: dict[int, Any] = {}  # the objects that worker code is seen to reach, by id
        self.possible: dict[int, Any] = {}  # further objects, which `add_possible` has found
        self.functions: list[types.FunctionType] = []  # the user's, which workers may run
        self.from_libraries: list[Any] = []  # modules, classes and functions
        self.user_modules: set[str] = set()
        self.flags: list[tuple[Any, str]] = []  # the owner and name of each value that is True
        self.labels: dict[str, Any] = {}  # the globals and class attributes, by their full names
        self.names: set[str] = set(_CALLED_BY_LOADERS)  # the names that reached code uses
        self._modules, self._held = modules, held
        self._found = self.certain
        self._pending: collections.deque[Any] = collections.deque()
        # The members whose names no reached code uses yet: for each name, the owners and values.
        self._waiting: dict[str, list[tuple[Any, Any]]] = collections.defaultdict(list)
        self._instantiated: set[int] = set()
        self._computes_names = False
        self._constructs = False  # whether code may call the class of an object that it has

    def add(self, objects: Iterable[Any], instantiated: Iterable[type] = ()) -> None:
        """Mark these objects, and all that they lead to, as certainly reached.

        `instantiated` lists classes whose instances workers get ready-made. These classes are
        followed too, except for their constructors, which workers need not run.
        """
        classes = [*instantiated]
        self._instantiated.update(id(base) for cls in classes for base in cls.__mro__)
        self._found = self.certain
        self._follow([*objects, *classes])

    def add_possible(self) -> None:
        """Mark as possible the waiting members that code could reach without naming them.

        If any code computes a name, as in `getattr(config, key)`, that is every waiting member. If
        code may construct an object, as in `type(self)(...)`, it is the constructors and the other
        members in `_NOT_RUN`.
        """
        self._found = self.possible
        while names := [
            x for x in self._waiting if self._computes_names or (self._constructs and x in _NOT_RUN)
        ]:
            self._wake(names)
            self._follow(())

    def library_modules(self) -> list[str]:
        """The names of the libraries' modules that worker code needs."""
        names = (self._modules.library_name(each) for each in self.from_libraries)
        return [name[0] for name in names if name]

    def _follow(self, objects: Iterable[Any]) -> None:
        """Visit these objects, and then whatever the visits queue, each object only once."""
        self._pending += objects
        while self._pending:
            obj = self._pending.popleft()
            if id(obj) not in self.certain and id(obj) not in self._found:
                self._found[id(obj)] = obj
                self._visit(obj)

    def _visit(self, obj: Any) -> None:
        """Queue what an object leads to, according to its kind."""
        cls = type(obj)
        if cls in ATOMS:
            return
        if cls is types.FunctionType:
            self._visit_function(obj)
        elif issubclass(cls, types.ModuleType):
            module = self._modules.of_namespace(namespace_of(obj))
            if module.library:
                self._note_library(obj)
            else:
                self._note_module(module.name)
                self._wait_for_names(module.namespace, attributes_of(obj))
        elif issubclass(cls, type):
            self._visit_class(obj)
        elif cls is CACHED_FUNCTION and not self._modules.library_name(obj):
            self._wait_for_names(
                obj, {x: y for x, y in vars(obj).items() if x not in CACHE_MACHINERY}
            )
            is_short = obj.cache_info().currsize <= _LONGEST
            self._pending += [
                obj.__wrapped__,
                *(x[2] for x in (cache_entries(obj) if is_short else ())),
            ]
        elif id(obj) not in self._held:
            self._visit_instance(obj)

    def _visit_instance(self, obj: Any) -> None:
        """Queue an instance's class and contents.

        The attributes of a namespace or of the user's object wait until code uses their names. A
        library's object may read any of its attributes, so they are all queued.
        """
        cls, base = type(obj), base_of(type(obj))
        if cls is not base:
            self._instantiated.update(map(id, cls.__mro__))
            self._pending.append(cls)
        if base is None:
            self._pending += [namespace_of(obj).get("__wrapped__")] if callable(obj) else []
            return
        is_long = hasattr(base, "__len__") and base.__len__(obj) > _LONGEST
        if is_long or len(self.certain) + len(self.possible) > _MOST_OBJECTS or training_kind(obj):
            return
        parts, attributes = [*seed_of(obj, base), *items_of(obj)], attributes_of(obj)
        if base is types.SimpleNamespace or cls.__name__ == "Namespace" or is_user_class(cls):
            self._wait_for_names(obj, attributes)
        else:
            parts += attributes.values()
        self._pending += [x for x in parts if type(x) not in ATOMS or sys.getsizeof(x) > 1 << 16]

    def _visit_class(self, cls: type) -> None:
        """Queue the bases and special methods of the user's class. Other members wait for names."""
        if not is_user_class(cls):
            self._note_library(cls)
            return
        self._note_module(cls.__module__)
        self._pending += [type(cls), *cls.__bases__]
        called, members = _called_by_libraries(cls), attributes_of(cls)
        self._wake(called - _NOT_RUN - self.names)
        is_constructed = id(cls) not in self._instantiated
        for name in [name for name in members if is_special(name)]:
            if name not in _NOT_RUN or (is_constructed and name.endswith("init__")):
                self._reach(cls, name, members.pop(name))
        self._wait_for_names(cls, members)
        if "__subclasses__" in self.names:
            self._pending += type.__subclasses__(cls)

    def _visit_function(self, function: types.FunctionType) -> None:
        """Queue a function's closure and defaults and, for the user's, what its code names."""
        scope = self._modules.of_namespace(function.__globals__)
        if scope.library:
            self._note_library(function)
            if self._modules.library_name(function):
                return
        self._pending += [*(function.__closure__ or ()), *attributes_of(function).values()]
        if scope.library:
            return
        if self._found is self.certain:
            self.functions.append(function)
        self._note_module(scope.name)
        scope.compare(function.__code__)
        names, reads = source.names_in(function.__code__), source.reads(function.__code__)
        for name in reads.globals:
            if name in scope.namespace:
                self._reach(scope.namespace, name, scope.namespace[name])
        imports = [*reads.imports, *(() if names.isdisjoint(_IMPORTERS) else sorted(names))]
        self._pending += _modules_named(imports, scope.namespace.get("__package__"))
        finds_own_module = "__name__" in reads.globals and not names.isdisjoint(_IMPORTERS)
        if finds_own_module or not {"globals", "eval", "exec"}.isdisjoint(reads.globals):
            self._wait_for_names(scope.namespace, scope.namespace.copy())
        if not names.isdisjoint(_UNPICKLERS):  # a pickle may name any class
            self._follow_stored_classes(scope.namespace)
        self._computes_names |= reads.any_attribute
        self._constructs |= not names.isdisjoint(("__class__", "type", "replace"))
        self._wake(names - _NOT_RUN - self.names)

    def _follow_stored_classes(self, namespace: dict[str, Any]) -> None:
        """Queue the user's classes among these globals, since a loaded pickle may use them."""
        classes = [
            x for x in [*namespace.values()] if issubclass(type(x), type) and is_user_class(x)
        ]
        self._instantiated.update(map(id, classes))
        self._pending += classes

    def _wait_for_names(self, owner: object, members: dict[str, Any]) -> None:
        """Reach each member whose name code already uses, and put the rest on the waiting list."""
        for name, value in members.items():
            if name in self.names:
                self._reach(owner, name, value)
            else:
                self._waiting[name].append((owner, value))

    def _wake(self, names: Iterable[str]) -> None:
        """Note that code uses these names, and reach the members that were waiting for them."""
        for name in sorted(names):
            if name == "__subclasses__":
                classes = [x for x in self.certain.values() if issubclass(type(x), type)]
                self._pending += [
                    y for x in filter(is_user_class, classes) for y in type.__subclasses__(x)
                ]
            if self._found is self.certain:
                self.names.add(name)
            for owner, value in self._waiting.pop(name, ()):
                self._reach(owner, name, value)

    def _reach(self, owner: Any, name: str, value: object) -> None:
        """Queue the value of `owner`'s member `name`, and record it in `flags` or `labels`."""
        if value is True:
            self.flags.append((owner, name))
        elif type(owner) is dict or issubclass(type(owner), type):
            start = owner.get("__name__") if type(owner) is dict else owner.__qualname__
            self.labels.setdefault(f"{start}.{name}".replace("__mp_main__", "__main__"), value)
        self._pending.append(value)

    def _note_library(self, obj: object) -> None:
        if self._found is self.certain:
            self.from_libraries.append(obj)

    def _note_module(self, name: str) -> None:
        if self._found is self.certain:
            self.user_modules.add(name)


@per_class
def _called_by_libraries(cls: type) -> frozenset[str]:
    """The names that the library classes among a class's bases define or use."""
    bases = [base for base in cls.__mro__[:-1] if not is_user_class(base)]
    return frozenset[str]().union(*map(vars, bases), *map(names_used_by, bases))


def _modules_named(names: Iterable[str], package: str | None) -> list[types.ModuleType]:
    """The imported modules of these names, which may be relative, and the packages above them."""
    found = []
    for name in names:
        try:
            parts = importlib.util.resolve_name(name, package).split(".")
        except ImportError:
            continue
        chain = (".".join(parts[: count + 1]) for count in range(len(parts)))
        found += [module for each in chain if (module := sys.modules.get(each)) is not None]
    return found
