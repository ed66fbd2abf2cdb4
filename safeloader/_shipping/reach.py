"""Finds the globals, class attributes and captured variables that worker code reads.

The pickler shows each function, class and module that it meets to a `Reach`, and sends the
bindings that it gets back. Pickling their values meets more code, until nothing is new.

A function that is met is taken to run. A member of a class or module waits until running code
names it. What is still waiting at the end is sent with less insistence, in case the code gets to
it in a way that bytecode does not show: see `Need`.
"""

from __future__ import annotations

import abc
import collections.abc
import contextlib
import enum
import functools
import inspect
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from types import FunctionType, GetSetDescriptorType, MemberDescriptorType, ModuleType
from typing import Any

from safeloader._places import namespace_of
from safeloader._shipping.bindings import ATOMS, Binding, Kind, is_plain
from safeloader._shipping.bytecode import Reads, nested_code, reads
from safeloader._shipping.handles import Handles
from safeloader._shipping.homes import Home, Homes
from safeloader._shipping.imports import Imports, import_of, submodules
from safeloader._shipping.rebuild import layers

# Made afresh with each class, or only of use while it is being defined.
_NOT_COPIED = {
    *("__dict__", "__weakref__", "__module__", "__doc__", "__slots__", "__slotnames__"),
    *("__orig_bases__", "__annotate__", "__annotate_func__", "__annotations_cache__", "_abc_impl"),
}
_LOADERS = {"load", "loads", "read_pickle"}
_COLLECTIONS = collections.abc.Mapping, collections.abc.Sequence  # default_collate asks for these


class Need(enum.Enum):
    CERTAIN = "running code names it: it is sent, or it is a finding"
    LIKELY = "a library or a computed name may get to it: it is sent if it can be pickled"
    SPARE = "nothing is seen to get to it: it is sent if it is code or a small setting"


class Reach:
    def __init__(self, homes: Homes, can_pickle: Callable[[Binding], bool]) -> None:
        self._homes = homes
        self._can_pickle = can_pickle
        self._handles = Handles(homes, can_pickle)
        self._need = Need.CERTAIN
        self._seen = Reads()
        self._library_names = {"state_dict", "load_state_dict"}  # loaders call these
        self._waiting: defaultdict[str, list[Binding]] = defaultdict(list)
        self._bound: dict[tuple[int, Kind, Any], list[Binding]] = {}
        self._not_constructed: set[int] = set()
        self._classes: list[type] = []
        self._modules: set[Home] = set()
        self.unimported = Imports()

    def meet_instance(self, cls: Any) -> None:
        """An instance is about to be pickled. That does not run its `__init__`, by default."""
        if cls.__reduce__ is object.__reduce__ and cls.__reduce_ex__ is object.__reduce_ex__:
            self._not_constructed.add(id(cls))
        for base in cls.__mro__:
            if self._homes.is_library(base):
                self._library_names |= _names_used_by(base)

    def meet_function(self, function: FunctionType, by_value: bool) -> list[Binding]:
        found = self._read(function)
        if not by_value and self._homes.of_namespace(function.__globals__).library:
            return found + self.meet_wrapped(function)
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            try:
                value = cell.cell_contents
            except ValueError:  # not assigned yet
                continue
            found += self._bind(Binding(function, name, value, "closure"), name != "__class__")
        for name in ("__defaults__", "__kwdefaults__"):
            if value := getattr(function, name):
                found += self._bind(Binding(function, name, value, "default"))
        for name, value in vars(function).items():
            found += self._bind(Binding(function, name, value, "attribute"))
        return found

    def meet_wrapped(self, wrapper: object) -> list[Binding]:
        """The worker has its own copy of this decorated function. What does that read?"""
        inner = [each for each in layers(wrapper)[1:] if type(each) is FunctionType]
        own = [each for each in inner if not self._homes.of_namespace(each.__globals__).library]
        return [Binding(None, each.__qualname__, each, "import") for each in own[:1]]

    def meet_singleton(self, wrapper: Any) -> list[object]:
        """The result of a cached `get_settings()`. The trainer may have changed it in place."""
        inner = wrapper.__wrapped__
        if type(inner) is not FunctionType or self._homes.is_library(inner):
            return []
        if not wrapper.cache_info().currsize or inspect.signature(inner).parameters:
            return []
        result = Binding(wrapper, inner.__name__, wrapper(), "attribute")
        return [result.value] if self._can_pickle(result) else []

    def meet_class(self, cls: type, by_value: bool) -> list[Binding]:
        parents = [base for base in cls.__mro__[1:] if not self._homes.is_library(base)]
        self._not_constructed.update(map(id, parents))
        found = [Binding(cls, "__bases__", base, "import") for base in parents]
        if not self._homes.is_library(type(cls)):
            found.append(Binding(cls, "__class__", type(cls), "import"))
        found += _registrations(cls)
        self._classes.append(cls)
        inherited = {n for b in cls.__mro__ if self._homes.is_library(b) for n in vars(b)}
        for name, value in _members_of(cls).items():
            if not _is_copied(cls, name, value, by_value):
                continue
            member = Binding(cls, name, value, "attribute")
            implied = name in inherited or _is_special(name) or isinstance(cls, enum.EnumMeta)
            if name in ("__init__", "__annotations__") or not (implied or self._is_named(member)):
                self._waiting[name].append(member)
            else:
                found += self._bind(member)
        if id(cls) not in self._not_constructed:
            found += self._construct(cls)
        return found

    def meet_module(self, home: Home) -> list[Binding]:
        found: list[Binding] = []
        if not home.library and home not in self._modules:
            self._modules.add(home)
            for member in _globals_of(home):
                if self._is_named(member):
                    found += self._bind(member)
                else:
                    self._waiting[member.name].append(member)
        return found

    def leftovers(self) -> list[Binding]:
        """More bindings, once everything so far is pickled. Call it until there are none."""
        if self._need is not Need.SPARE:
            self._need = Need.LIKELY
            if found := self._computed_modules() + self._subclasses() + self._wake(self._is_likely):
                return found
            self._need = Need.SPARE
            if found := self._script_classes():
                return found
        for home in self._homes.users():
            if home.imported and (home.met or home is self._homes.main):
                for member in [] if home in self._modules else _globals_of(home):
                    self._waiting[member.name].append(member)
                self._modules.add(home)
        return self._wake(lambda member: member.kind != "global" or self._is_setting(member))

    def _is_setting(self, member: Binding) -> bool:
        """Code that only a library calls, such as a registered codec, may read any of these."""
        key = id(member.owner), member.kind, member.name
        if key not in self._bound and not is_plain(member.value, code=False):
            self._bound[key] = []
        return True

    def _computed_modules(self) -> list[Binding]:
        """`sys.modules[name]` and `import_module(name)` can give any of them."""
        homes = self._homes.all_users() if self._seen.any_module else []
        return [binding for home in homes for binding in self.meet_module(home)]

    def _subclasses(self) -> list[Binding]:
        if "__subclasses__" not in self._seen.attributes:
            return []
        parents, self._classes = self._classes, []
        children: list[type] = [
            child for parent in parents for child in type.__subclasses__(parent)
        ]
        return [Binding(None, child.__qualname__, child, "import") for child in children]

    def _is_named(self, member: Binding) -> bool:
        on_self = member.kind != "global" and member.name in self._seen.self_attributes
        return on_self or member.name in self._seen.attributes

    def _is_likely(self, member: Binding) -> bool:
        if member.name == "__init__":
            return self._seen.own_class
        if member.owner is self._homes.main and not is_plain(member.value, code=True):
            return self._seen.any_global  # the script holds the model
        return self._seen.any_attribute or (
            member.kind != "global" and member.name in self._library_names
        )

    def _script_classes(self) -> list[Binding]:
        """A pickle that the dataset reads may name any of the script's classes."""
        if self._homes.main.imported or _LOADERS.isdisjoint(self._seen.attributes):
            return []
        classes = [m for m in _globals_of(self._homes.main) if issubclass(type(m.value), type)]
        own = [member for member in classes if not self._homes.is_library(member.value)]
        return [binding for member in own for binding in self._bind(member)]

    def _wake(
        self, wanted: Callable[[Binding], bool], names: Iterable[str] | None = None
    ) -> list[Binding]:
        woken: list[Binding] = []
        for name in list(self._waiting) if names is None else self._waiting.keys() & names:
            members, self._waiting[name] = self._waiting[name], []
            for member in members:
                (woken if wanted(member) else self._waiting[name]).append(member)
        woken.sort(key=lambda member: member.name)  # the same pickle each time
        return [binding for member in woken for binding in self._bind(member)]

    def _construct(self, cls: type) -> list[Binding]:
        self._not_constructed.discard(id(cls))
        return self._wake(lambda member: member.owner in cls.__mro__, ["__init__"])

    def _read(self, function: FunctionType) -> list[Binding]:
        home = self._homes.of_namespace(function.__globals__)
        if home.library:
            return []
        home.compare(function.__code__)
        code = reads(function.__code__)
        if self._need is not Need.SPARE:
            self._handles.meet_running(function.__code__, code)
        found: list[Binding] = []
        for each, modules in self.unimported.follow(code, home.namespace.get("__package__")):
            found += self._note(each)
            for module in modules:
                if not self._homes.of_namespace(namespace_of(module)).library:
                    found.append(import_of(module))
                    found += self._inside(module, each.attributes)
        names = {**code.globals, "__package__": False} if code.imports else code.globals
        for name, called in names.items():
            if name in home.namespace:
                value = home.namespace[name]
                found += self._bind(Binding(home, name, value, "global"), called)
                found += self._inside(value, code.attributes)
        if code.any_global:
            self._seen.any_attribute = self._seen.any_global = True
            found += self.meet_module(home)
        return found

    def _note(self, code: Reads) -> list[Binding]:
        seen = self._seen
        seen.attributes |= code.attributes
        seen.self_attributes |= code.self_attributes
        seen.any_attribute |= code.any_attribute
        seen.any_module |= code.any_module
        seen.own_class |= code.own_class
        return self._wake(self._is_named, (code.attributes | code.self_attributes) - {"__init__"})

    def _inside(self, package: object, names: set[str]) -> list[Binding]:
        """The submodules of these names, and the user's functions that were put in a library."""
        if not issubclass(type(package), ModuleType):
            return []
        inner = submodules(package, names)
        found = [import_of(module) for module in inner]
        for home in (self._homes.of_namespace(namespace_of(each)) for each in (package, *inner)):
            for name in sorted(names & home.namespace.keys()) if home.library else ():
                value = home.namespace[name]
                scope = value.__globals__ if type(value) is FunctionType else home.namespace
                if not self._homes.of_namespace(scope).library:
                    found += self._bind(Binding(home, name, value, "global"))
        return found

    def _bind(self, binding: Binding, called: bool = True) -> list[Binding]:
        """The bindings to send for one name. They are the same objects each time it is read."""
        key = id(binding.owner), binding.kind, binding.name
        found: list[Binding] = []
        if key not in self._bound:
            self._bound[key] = []
            self._bound[key] = self._decide(binding)
            if issubclass(type(binding.value), type) and not called:
                self._not_constructed.add(id(binding.value))
        if issubclass(type(binding.value), type) and called:
            found = self._construct(binding.value)
        elif type(binding.value) is classmethod and isinstance(binding.owner, type):
            found = self._construct(binding.owner)
        return self._bound[key] + found

    def _decide(self, binding: Binding) -> list[Binding]:
        if self._need is Need.SPARE and not is_plain(binding.value, code=True):
            return []
        if issubclass(type(binding.value), ATOMS):
            return [binding]
        certain, imported = self._need is Need.CERTAIN, self._handles.is_imported(binding.owner)
        if (certain and not imported) or self._can_pickle(binding):
            return [binding]
        instead = self._handles.leave_to_worker(binding) if imported else None
        if instead is not None and certain:
            return instead + self.meet_wrapped(binding.value)
        return [binding] if certain else []


def _is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def _is_copied(cls: type, name: str, value: object, by_value: bool) -> bool:
    if name in _NOT_COPIED or type(value) in (MemberDescriptorType, GetSetDescriptorType):
        return False
    if by_value:
        return True
    if isinstance(cls, enum.EnumMeta):
        return name[0] != "_" and name not in cls.__members__
    return not _is_special(name) or type(value) in (FunctionType, staticmethod, classmethod)


def _members_of(cls: type) -> dict[str, Any]:
    members = dict(vars(cls))
    if sys.version_info >= (3, 14) and members.get("__annotate_func__"):
        with contextlib.suppress(Exception):  # they are evaluated now, and may name anything
            members["__annotations__"] = cls.__annotations__
    return members


def _registrations(cls: type) -> list[Binding]:
    """What `register` has made a subclass of this class, and this class a subclass of."""
    pairs: list[tuple[type, Any]] = [
        (kind, cls) for kind in _COLLECTIONS if kind not in cls.__mro__ and issubclass(cls, kind)
    ]
    if isinstance(cls, abc.ABCMeta) and (dump := getattr(abc, "_get_dump", None)):
        pairs += [(cls, child) for reference in dump(cls)[0] if (child := reference())]
    pairs.sort(key=lambda pair: pair[1].__qualname__)
    return [Binding(parent, id(child), child, "register") for parent, child in pairs]


def _globals_of(home: Home) -> list[Binding]:
    names = [(name, value) for name, value in home.namespace.items() if not _is_special(name)]
    return [Binding(home, name, value, "global") for name, value in names]


@functools.lru_cache(maxsize=1024)
def _names_used_by(cls: type) -> frozenset[str]:
    methods = [value for value in vars(cls).values() if type(value) is FunctionType]
    return frozenset(n for m in methods for code in nested_code(m.__code__) for n in code.co_names)
