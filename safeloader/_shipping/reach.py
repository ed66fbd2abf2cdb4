"""Finds the globals, class attributes and captured variables that worker code reads.

The pickler shows each function, class and module that it meets to a `Reach`, and sends the
bindings that it gets back. Pickling their values meets more code, until nothing is new.

A function that is met is taken to run. A member of a class or module waits until running code
names it. What is still waiting at the end is sent with less insistence, in case the code gets to
it in a way that bytecode does not show: see `Need`.
"""

from __future__ import annotations

import enum
import functools
import importlib.util
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from types import FunctionType, GetSetDescriptorType, MemberDescriptorType, ModuleType
from typing import Any

from safeloader._shipping.bindings import ATOMS, Binding, Kind, is_plain
from safeloader._shipping.bytecode import Reads, nested_code, reads
from safeloader._shipping.handles import Handles
from safeloader._shipping.homes import Home, Homes

# Made afresh with each class, or only of use while it is being defined.
_NOT_COPIED = {
    *("__dict__", "__weakref__", "__module__", "__doc__", "__slots__", "__slotnames__"),
    *("__orig_bases__", "__annotate__", "__annotate_func__", "__annotations_cache__", "_abc_impl"),
}
_LOADERS = {"load", "loads", "read_pickle"}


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
        self._library_names: set[str] = set()
        self._waiting: defaultdict[str, list[Binding]] = defaultdict(list)
        self._bound: dict[tuple[int, Kind, Any], list[Binding]] = {}
        self._not_constructed: set[int] = set()

    def meet_instance(self, cls: type) -> None:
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
        found: list[Binding] = []
        for _ in range(16):
            wrapper = getattr(wrapper, "__dict__", {}).get("__wrapped__")
            if isinstance(wrapper, FunctionType):
                found += self._read(wrapper)
        return found

    def meet_class(self, cls: type, by_value: bool) -> list[Binding]:
        parents = [base for base in cls.__mro__[1:] if not self._homes.is_library(base)]
        self._not_constructed.update(map(id, parents))
        found = [Binding(cls, "__bases__", base, "import") for base in parents]
        if not self._homes.is_library(type(cls)):
            found.append(Binding(cls, "__class__", type(cls), "import"))
        inherited = {n for b in cls.__mro__ if self._homes.is_library(b) for n in vars(b)}
        for name, value in list(vars(cls).items()):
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
        if not home.library:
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
            if found := self._wake(self._is_likely):
                return found
            self._need = Need.SPARE
            if found := self._script_classes():
                return found
        return self._wake(lambda member: member.kind != "global")

    def _is_named(self, member: Binding) -> bool:
        on_self = member.kind != "global" and member.name in self._seen.self_attributes
        return on_self or member.name in self._seen.attributes

    def _is_likely(self, member: Binding) -> bool:
        if member.name == "__init__":
            return False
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
        woken = []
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
        self._seen.attributes |= code.attributes
        self._seen.self_attributes |= code.self_attributes
        self._seen.any_attribute |= code.any_attribute
        found = self._wake(self._is_named, (code.attributes | code.self_attributes) - {"__init__"})
        names = {**code.globals, "__package__": False} if code.imports else code.globals
        for name, called in names.items():
            if name in home.namespace:
                value = home.namespace[name]
                found += self._bind(Binding(home, name, value, "global"), called)
                found += _submodules(value, code.attributes)
        if code.any_global:
            self._seen.any_attribute = True
            found += self.meet_module(home)
        for module in filter(None, (_imported(name, home) for name in code.imports)):
            if not self._homes.of_namespace(vars(module)).library:
                found += _package_chain(module) + _submodules(module, code.attributes)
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
        if self._need is Need.SPARE and not is_plain(binding.value):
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
    return not _is_special(name) or type(value) is FunctionType


def _globals_of(home: Home) -> list[Binding]:
    names = [(name, value) for name, value in home.namespace.items() if not _is_special(name)]
    return [Binding(home, name, value, "global") for name, value in names]


@functools.lru_cache(maxsize=1024)
def _names_used_by(cls: type) -> frozenset[str]:
    methods = [value for value in vars(cls).values() if type(value) is FunctionType]
    return frozenset(n for m in methods for code in nested_code(m.__code__) for n in code.co_names)


def _imported(name: str, home: Home) -> ModuleType | None:
    try:
        return sys.modules.get(importlib.util.resolve_name(name, home.namespace.get("__package__")))
    except ImportError:
        return None


def _package_chain(module: ModuleType) -> list[Binding]:
    parent = sys.modules.get(module.__name__.rpartition(".")[0])
    return [
        *(_package_chain(parent) if parent else ()),
        Binding(None, module.__name__, module, "import"),
    ]


def _submodules(package: object, names: set[str]) -> list[Binding]:
    """`import a.b` binds only `a`, yet code that reads `a.b` needs both imported."""
    if not issubclass(type(package), ModuleType):
        return []
    found = []
    for name in sorted(names):
        full_name = f"{getattr(package, '__name__', '')}.{name}"
        module = sys.modules.get(full_name)
        if module is not None and getattr(module, "__name__", None) == full_name:
            found += [Binding(None, full_name, module, "import"), *_submodules(module, names)]
    return found
