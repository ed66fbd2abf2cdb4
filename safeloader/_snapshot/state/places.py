"""Finds the places in libraries that some code names, itself or through the functions it calls."""

from __future__ import annotations

import functools
import itertools
import logging
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from safeloader._inspection.graph import ATOMS, class_attribute
from safeloader._inspection.names import names_in
from safeloader._inspection.parts import base_of, written_in_python
from safeloader._snapshot.program import adapters
from safeloader._snapshot.program.advice import CORE_PACKAGES
from safeloader._snapshot.program.modules import find, functions_in, is_compiled
from safeloader._snapshot.state.table import Named
from safeloader._user_code import is_user_module, namespace_of

# Variables with these prefixes are not compared. Their values describe the process itself, or are
# sent with its settings.
PER_PROCESS = (
    *("sys.", "warnings.", "logging.", "threading.", "multiprocessing.", "os.", "gc.", "signal."),
    *("importlib.", "linecache.", "atexit.", "concurrent.", "asyncio.", "safeloader."),
    *("torch.cuda.", "torch.distributed.", "torch.multiprocessing.", "torch.utils.data._utils."),
    "torch.serialization._package_registry",  # a worker's has the entry of its CUDA guard
    "rasterio.env.local",  # it mirrors the state of GDAL, which `adapters.py` sets up
)
_IN_SYS = frozenset({*vars(sys), "last_exc", "last_traceback", "last_type", "last_value"})
_DEFINITIONS = type, types.FunctionType, types.ModuleType
_DEPTH = 3  # how many further calls are followed inside a library
_MOST_FUNCTIONS = 300  # that are followed from one call


class Place(NamedTuple):
    """A name in a library's module or class."""

    owner: Any
    name: str

    @property
    def value(self) -> Any:
        return members(self.owner).get(self.name)

    @property
    def package(self) -> str:
        return module_name(self.owner).partition(".")[0]

    @property
    def address(self) -> Named:
        """The name by which a worker finds the module or class."""
        path = self.owner.__qualname__ if issubclass(type(self.owner), type) else ""
        return Named(module_name(self.owner), path)

    def __str__(self) -> str:
        return ".".join(filter(None, (*self.address, self.name)))

    def is_addressable(self) -> bool:
        """Whether a worker can find the module or class by its address, and assign to it."""
        module, path = self.address
        try:
            owner = find(sys.modules[module], path)
        except (AttributeError, KeyError):
            return False
        return owner is self.owner and (not path or written_in_python(owner))

    def is_variable(self) -> bool:
        """Whether this is a variable, whose value is worth sending.

        A function, class or module under its own name is not. Under another name it is, as after
        `_backend = some_module`. Names that are right only for one process never count.
        """
        value, name, module = self.value, self.name, module_name(self.owner)
        cls, is_core = type(value), self.package in CORE_PACKAGES
        is_added = module == "sys" and name not in _IN_SYS  # as by `sys.is_testing = True`
        is_per_process = f"{module}.{name}".startswith(PER_PROCESS) and not is_added
        if name.startswith("__") or is_per_process or not self.is_addressable():
            return False
        if issubclass(cls, _DEFINITIONS):
            own_name = namespace_of(value).get("__name__") or getattr(value, "__name__", name)
            is_alias = is_core and module_name(value).lstrip("_").partition(".")[0] in CORE_PACKAGES
            return str(own_name).rpartition(".")[2] != name and not is_alias
        is_code = class_attribute(cls, "__get__") or cls is types.MethodType or is_compiled(value)
        if is_code or issubclass(cls, logging.Filterer):
            return False
        return cls in ATOMS or not is_core or (base_of(cls) is not None and not callable(value))


def mentions(roots: Iterable[Any], names: frozenset[str]) -> Iterator[Place]:
    """Yield each place in a library that can be reached from `roots` by attributes in `names`.

    For example, the module `PIL` with the names "ImageFile" and "MAXBLOCK" yields the places
    `PIL.ImageFile` and `PIL.ImageFile.MAXBLOCK`. Only modules and classes are looked into. A bound
    method, such as `jieba.add_word`, also yields the variable that holds its object.
    """
    pending, seen = [*roots], set()
    for holder in pending:  # grows
        cls = type(holder)
        if cls is types.MethodType and is_library(home := module_name(holder.__self__)):
            scope = [*namespace_of(module := sys.modules.get(home)).items()]
            yield from (Place(module, name) for name, x in scope if x is holder.__self__)
        if id(holder) in seen or not issubclass(cls, (type, types.ModuleType)):
            continue
        seen.add(id(holder))
        for owner in holder.__mro__[:-1] if issubclass(cls, type) else [holder]:
            if is_library(module_name(owner)):
                found = members(owner)
                for name in sorted(names & found.keys()):
                    yield Place(owner, name)
                    pending.append(found.get(name))


def variables_behind(callee: Any, owner: Any, in_stdlib: bool = False) -> Iterator[Place]:
    """The variables that calling a library's function or entering its context manager may touch.

    `owner` is the class or module that it is called on.
    """
    functions = functions_in(callee)
    if issubclass(type(callee), type) and class_attribute(callee, "__enter__"):
        methods = (class_attribute(owner := callee, name) for name in ("__init__", "__enter__"))
        functions = [function for method in methods for function in functions_in(method)]
    cls = owner if issubclass(type(owner), type) else None
    for function in functions:
        yield from _variables_behind(function, cls, in_stdlib, len(members(cls)))


@functools.lru_cache(maxsize=4096)
def _variables_behind(
    function: types.FunctionType, owner: type | None, in_stdlib: bool, _size: int
) -> list[Place]:
    """Do the work of `variables_behind` for one function.

    `_size` is the number of the owner's members. It serves only as part of the cache's key, so that
    a new member causes a new search.
    """
    found: dict[Place, None] = {}
    pending, seen = [(function, owner, 0)], {function}
    home = str(function.__globals__.get("__name__")).partition(".")[0] if in_stdlib else None
    for function, owner, depth in itertools.islice(pending, _MOST_FUNCTIONS):  # grows
        module = sys.modules.get(str(function.__globals__.get("__name__")))
        package = module_name(module).partition(".")[0]
        is_skipped = package in adapters.COVERED or (package in CORE_PACKAGES and package != home)
        for place in () if is_skipped else mentions([module, owner], names_in(function.__code__)):
            is_followed = place.package == home or place.package not in CORE_PACKAGES
            if is_followed and place.is_variable():
                found[place] = None
            cls = place.owner if issubclass(type(place.owner), type) else None
            for inner in functions_in(place.value) if depth < _DEPTH else ():
                if inner not in seen:
                    seen.add(inner)
                    pending.append((inner, cls, depth + 1))
    return [*found]


def members(owner: Any) -> Any:
    return vars(owner) if issubclass(type(owner), type) else namespace_of(owner)


def module_name(obj: object) -> str:
    """The name of a module, or of the module that a definition or an object's class is from."""
    if issubclass(type(obj), types.ModuleType):
        return str(namespace_of(obj).get("__name__"))
    return str((obj if issubclass(type(obj), _DEFINITIONS) else type(obj)).__module__)


def is_library(module: str) -> bool:
    top = sys.modules.get(module.partition(".")[0])
    return top is not None and not is_user_module(top)


def packages_behind(modules: set[str]) -> frozenset[str]:
    """Return the third-party packages that these modules belong to or use, two levels deep."""
    reached = {name for name in modules if name.partition(".")[0] not in CORE_PACKAGES}
    for _ in range(2):
        sizes = {name: len(namespace_of(sys.modules.get(name))) for name in reached}
        reached.update(*(_dependencies(name, size) for name, size in sizes.items()))
    return frozenset(name.partition(".")[0] for name in reached if is_library(name))


@functools.lru_cache(maxsize=4096)
def _dependencies(module: str, _size: int) -> set[str]:
    """The third-party modules that a module's globals are from."""
    names = set(map(module_name, [*namespace_of(sys.modules.get(module)).values()]))
    return {name for name in names if name.partition(".")[0] not in CORE_PACKAGES}
