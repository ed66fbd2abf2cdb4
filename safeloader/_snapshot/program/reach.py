"""Follows names from the dataset, to estimate which code workers run and what that code reads.

A function that runs reaches the globals that it names. A member of a class or of a module waits
until some code that runs has its name. A method that only the trainer calls is never reached.

The estimate decides what is worth its cost, such as sending a large value. Where it misses
something, the worker has a stand-in, and gets the right value late or else a clear error.

`Reach` looks only at classes, functions and modules. Any other value is listed in `values`, and
the caller, which knows a quicker way to look inside it, adds what it holds.
"""

from __future__ import annotations

import argparse
import importlib.util
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Set
from functools import partial
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

from safeloader._inspection.graph import captured, class_attribute, per_class
from safeloader._inspection.names import Reads, names_in, names_used_by, reads
from safeloader._inspection.ownership import is_user_class
from safeloader._snapshot.program.modules import ModuleIndex
from safeloader._user_code import namespace_of

NAMESPACES = SimpleNamespace, argparse.Namespace
_CONSTRUCTORS = {"__init__", "__new__", "__post_init__"}
_NOT_RUN = {
    *(*_CONSTRUCTORS, "__init_subclass__", "__del__", "__repr__", "__str__", "__dir__", "__eq__"),
    *("__ne__", "__getstate__", "__reduce__", "__reduce_ex__", "__deepcopy__", "__copy__"),
    *("__replace__", "__annotations__"),
}
_LOOKUPS = {"__getattr__", "__getattribute__", "__setattr__", "__delattr__", "__setstate__"}
_ONLY_LOOK = {"hasattr", "setattr", "isinstance", "type", "id"}
_IMPORTERS = {"import_module", "__import__", "modules"}
_UNPICKLERS = {"pickle", "pkl", "dill", "joblib", "read_pickle"}
_WRAPPED_IN = "__wrapped__", "__func__", "func", "fget", "fset"

_Members = dict[str, list[tuple[Any, Any]]]  # by name: each class or module that has it, its value


class Reach:
    """The code that workers run, and the values that it gets to.

    Answers can only grow as more is added. With `by_class`, `self.name` counts only for the class
    whose method has it, and the methods of libraries' base classes are read too. That is slower,
    and is needed to tell that a dataset's attribute is never read.
    """

    def __init__(self, modules: ModuleIndex, by_class: bool = False) -> None:
        self.values: list[Any] = []  # each object that is reached, in order
        self.labels: dict[str, Any] = {}  # the globals and class attributes, by their full names
        self.functions: dict[FunctionType, None] = {}  # the user's, which workers may run
        self.from_libraries: list[Any] = []  # modules, classes and functions
        self.user_modules: set[str] = set()
        self.names: set[str] = set()  # the names that are read on an object of any class
        self.trusted: set[type] = set()  # libraries' classes whose code counts as the user's does
        self.only_bound: set[type] = set()  # classes that are used through bound methods alone
        self._modules, self._by_class = modules, by_class
        self._seen: set[int] = set()
        self._pending: list[tuple[FunctionType, type | None]] = []
        self._run_with: defaultdict[FunctionType, set[type | None]] = defaultdict(set)
        self._on_self: dict[type, set[str]] = {}
        self._waiting: list[tuple[type | None, _Members]] = []  # None stands for a module
        self._by_libraries = {"state_dict", "load_state_dict"}
        self._library_classes: list[type] = []
        self._computed: set[type] = set()  # classes that read their attributes by computed names
        self._computes = self._constructs = self._is_wide = False

    def add(self, objects: Iterable[Any]) -> None:
        """Record that workers get these objects, and may call those that can be called."""
        for obj in objects:
            self._meet(obj, None)

    def add_method(self, cls: type, member: Any) -> None:
        """Record that workers may run this method, with an instance of `cls` as its `self`."""
        self._meet(member, cls)

    def add_class(self, cls: type) -> None:
        """Record that workers get instances of a class ready-made, and so need no constructor."""
        if cls in self._on_self:
            return
        self._on_self[cls], members = set(), defaultdict(list)
        for base in cls.__mro__[:-1]:
            is_users = is_user_class(base)
            if is_users or self._by_class:
                for name in [*vars(base)]:
                    if is_users or name not in _LOOKUPS:
                        members[name].append((base, vars(base).get(name)))
            self._note(base, base.__module__ if is_users else None)
        self._waiting.append((cls, members))
        if is_user_class(type(cls)):
            self.add_class(type(cls))

    def add_library_class(self, cls: type) -> None:
        """Record that workers get a library's instance, whose code is not to be followed.

        Every name in its methods counts as read on the objects that it holds.
        """
        self._library_classes.append(cls)
        self._note(cls, None)

    def add_instances_of(self, classes: Iterable[type]) -> None:
        for cls in classes:
            self.add_class(cls) if is_user_class(cls) else self.add_library_class(cls)

    def is_read(self, cls: type, name: str) -> bool:
        """Whether the code so far may read this attribute on an instance of `cls`."""
        self.add_class(cls)
        self.follow()
        is_computed = cls in self._computed or (self._is_wide and self._computes)
        return is_computed or any(name in names for names in self._names_on(cls))

    def widen(self) -> None:
        """From now on, also reach what code may get to without naming it.

        After `getattr(config, key)` that is every waiting member, and after `type(self)(...)` the
        constructors. What is found so is not listed among the functions and modules.
        """
        self._is_wide = True

    def follow(self) -> None:
        """Follow all that has been added."""
        while self._pending or self._wake():
            while self._pending:
                self._run(*self._pending.pop())

    def _note(self, obj: Any, module: str | None) -> None:
        """List a class, function or module, with its module's name if it is the user's."""
        if id(obj) not in self._seen:
            self._seen.add(id(obj))
            self.values.append(obj)
            if not self._is_wide:
                self.user_modules.add(module) if module else self.from_libraries.append(obj)

    def _meet(self, obj: Any, cls: type | None) -> None:
        """Record a value that code gets to. `cls` is the class of which it is a member, if any."""
        if issubclass(type(obj), type):
            if not is_user_class(obj):
                self._note(obj, None)
            elif id(obj) not in self._seen:  # no instance has been met, so workers may make some
                self.add_class(obj)
                for base in filter(is_user_class, obj.__mro__):
                    for name in _CONSTRUCTORS & vars(base).keys():
                        self._meet(vars(base)[name], obj)
            return
        for function in _functions_in(obj):
            if cls not in (known := self._run_with[function]) and (cls or not known):
                known.add(cls)
                self._pending.append((function, cls))
        if id(obj) in self._seen or type(obj) is FunctionType:
            return
        if issubclass(type(obj), ModuleType):
            module = self._modules.of_namespace(namespace_of(obj))
            self._note(obj, None if module.library else module.name)
            members = {} if module.library else module.namespace.copy()
            self._waiting.append((None, {name: [(obj, x)] for name, x in members.items()}))
        else:
            self._seen.add(id(obj))
            self.values.append(obj)

    def _meet_member(self, owner: Any, name: str, value: object, cls: type | None) -> None:
        """Record that code reads this global or class attribute."""
        is_class = issubclass(type(owner), type)
        start = owner.__qualname__ if is_class else namespace_of(owner).get("__name__")
        self.labels.setdefault(f"{start}.{name}".replace("__mp_main__", "__main__"), value)
        self._meet(value, cls)

    def _names_on(self, cls: type | None) -> list[Set[str]]:
        """The sets of names that may be read on an instance of `cls`, or for None on a module."""
        if cls is None:
            return [self.names]
        found: list[Set[str]] = [self.names, self._on_self[cls], _LOOKUPS]
        if cls not in self.only_bound:
            found.append(_special_names(cls))
            if cls not in self.trusted:
                found.append(self._by_libraries)
                found += [_names_of_libraries(cls)] * (is_indexed(cls) or not self._by_class)
        return found

    def _wake(self) -> bool:
        """Reach the waiting members whose names are now in use. Tell whether there were any."""
        while self._library_classes:
            self._by_libraries.update(*map(names_used_by, self._library_classes.pop().__mro__))
        count = len(self.values)
        for cls, members in self._waiting:  # grows
            due = set[str]().union(*(members.keys() & names for names in self._names_on(cls)))
            calls_any = self._by_class and self._computes and cls not in self.only_bound
            if cls and (calls_any or cls in self._computed):
                due.update(name for name, found in members.items() if is_user_class(found[0][0]))
            due -= _NOT_RUN
            if self._is_wide and (self._computes or self._constructs):
                due |= members.keys() if self._computes else members.keys() & _CONSTRUCTORS
            for name in sorted(due):
                for owner, value in members.pop(name):
                    self._meet_member(owner, name, value, cls)
            if cls and "__subclasses__" in self.names and is_user_class(cls):
                self.add(type.__subclasses__(cls))
        return bool(self._pending) or count != len(self.values)

    def _run(self, function: FunctionType, cls: type | None) -> None:
        """Record what a function reads. `cls` is the class of its `self`. Nothing is called."""
        scope, code = self._modules.of_namespace(function.__globals__), function.__code__
        self._note(function, None if scope.library else scope.name)
        if self._by_class and (cls or not scope.library):
            self._read_by_class(function, cls, reads(code), not scope.library)
        if scope.library:
            return
        found, names = reads(code), names_in(code)
        if not self._is_wide:
            self.functions[function] = None
            scope.compare(code)
        if not self._by_class:
            self.names |= names
            self._computes |= found.any_attribute
            self._constructs |= not names.isdisjoint(("__class__", "type", "replace"))
        module = (
            sys.modules.get(scope.name) if scope.listed else SimpleNamespace(__name__=scope.name)
        )
        for name in filter(scope.namespace.__contains__, found.globals):
            self._meet_member(module, name, scope.namespace.get(name), None)
        imports_by_text = not names.isdisjoint(_IMPORTERS)
        imports = [*found.imports, *(sorted(names) if imports_by_text else ())]
        self.add(_modules_named(imports, scope.namespace.get("__package__")))
        finds_own_module = imports_by_text and "__name__" in found.globals
        if finds_own_module or not {"globals", "eval", "exec"}.isdisjoint(found.globals):
            self.add([module])
        if not (self._by_class or names.isdisjoint(_UNPICKLERS)):  # a pickle may name any class
            classes = [x for x in [*scope.namespace.values()] if issubclass(type(x), type)]
            self.add_instances_of(filter(is_user_class, classes))

    def _read_by_class(
        self, function: FunctionType, cls: type | None, code: Reads, is_users: bool
    ) -> None:
        """Record the attributes that a function reads on `self`, apart from all other objects'."""
        on_self = set[str]()
        if cls is not None:
            self.add_class(cls)
            on_self = self._on_self[cls]
        on_self |= code.self_attributes
        if is_users or cls in self.trusted:
            self.names |= code.attributes
            if cls is None or _forwards(cls):
                self.names |= code.self_attributes
        is_generic = not is_users and (cls in self.trusted or cls in NAMESPACES)
        if function.__name__ not in _LOOKUPS and not is_generic:
            takers = code.takers_of_self - _ONLY_LOOK
            self._computes |= is_users and code.any_attribute
            if cls and ((takers and code.any_attribute) or "__dict__" in code.self_attributes):
                self._computed.add(cls)
            if "getattr" in takers:
                on_self |= code.attributes  # these include its strings
            if takers - {"getattr"}:
                self.only_bound -= {cls} if cls else {*self.only_bound}


def is_indexed(cls: type) -> bool:
    """Whether a class has `__getitem__` or `__iter__`, so that its instances may be datasets."""
    return any(class_attribute(cls, name) is not None for name in ("__getitem__", "__iter__"))


def _forwards(cls: type) -> bool:
    """Whether the user's `__getattr__` may pass a name on to another object."""
    return any("__getattr__" in vars(base) for base in filter(is_user_class, cls.__mro__))


@per_class
def _special_names(cls: type) -> frozenset[str]:
    return frozenset(x for base in cls.__mro__ for x in vars(base) if x[:2] == "__" == x[-2:])


@per_class
def _names_of_libraries(cls: type) -> frozenset[str]:
    """The names that libraries' classes use, among the bases and the metaclass of a class."""
    bases = [x for x in (*cls.__mro__[:-1], *type(cls).__mro__) if not is_user_class(x)]
    overridden = (name for base in bases for name in vars(base) if not is_indexed(cls))
    return frozenset(overridden).union(*map(names_used_by, bases))


def _functions_in(member: Any, depth: int = 4) -> Iterator[FunctionType]:
    """Yield the functions that run when `member` is used, including any that decorators wrap."""
    inner: list[Any] = [namespace_of(member).get("__wrapped__")]
    if type(member) is FunctionType:
        yield member
        inner += [each for each in captured(member).values() if type(each) is FunctionType]
    elif hasattr(type(member), "__get__") or type(member) is partial:
        inner += [getattr(member, name, None) for name in _WRAPPED_IN]
    for each in inner if depth else ():
        if each is not None:
            yield from _functions_in(each, depth - 1)


def _modules_named(names: Iterable[str], package: str | None) -> list[ModuleType]:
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
