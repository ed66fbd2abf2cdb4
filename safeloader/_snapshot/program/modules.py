"""Tells whether each module is the user's or a library's, and whether a worker can import it."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from importlib.machinery import SourceFileLoader
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from safeloader._inspection.names import names_in
from safeloader._inspection.parts import CACHED_FUNCTION
from safeloader._inspection.sources import Source, compile_quietly, source_of
from safeloader._snapshot.program.reloads import is_autoreloaded
from safeloader._snapshot.program.script import (
    Script,
    main_namespace,
    main_source,
    may_import,
    running_main_code,
)
from safeloader._user_code import is_user_file, is_user_module, namespace_of, user_modules

# The objects that stand for a function, each with the attribute that holds that function.
WRAPPERS: dict[type, str] = {staticmethod: "__func__", classmethod: "__func__", property: "fget"}
WRAPPERS |= {MethodType: "__func__", functools.partial: "func"}
# How the classes of compiled functions begin, and the modules of others.
_COMPILED = "builtin_function", "classmethod_descriptor", "cython_func", "fused_cython", "_FuncPtr"
_BINDERS = "Boost", "nanobind"


@dataclass(eq=False)
class ModuleInfo:
    """What the trainer knows about one dict of globals, which is usually a module's.

    A worker either imports the module, or makes a blank module and fills it.
    """

    name: str
    namespace: dict[str, Any]
    importable: bool | None  # None leaves it to `imported` to find out
    library: bool = False  # whether it is a library's, whose globals a worker makes itself
    listed: bool = True  # whether `sys.modules` has it
    source: Source | None = None

    @functools.cached_property
    def imported(self) -> bool:
        """Whether a worker gets this module by importing it."""
        return _importable(self.name) if self.importable is None else self.importable

    @property
    def file(self) -> str | None:
        file = self.namespace.get("__file__")
        return file if type(file) is str else None

    def code(self) -> list[CodeType]:
        """The module's code or, for a session with no file, as much of it as can be found."""
        if self.source:
            return [self.source.code] if self.source.code else []
        functions = [x for x in [*self.namespace.values()] if type(x) is FunctionType]
        own = [each.__code__ for each in functions if each.__globals__ is self.namespace]
        if self.name != "__main__":
            return own
        cells = self.namespace.get("_ih", ())  # IPython's input history
        compiled = (compile_quietly(cell, "<cell>") for cell in cells if isinstance(cell, str))
        return [*running_main_code(), *filter(None, compiled), *own]

    def names(self) -> frozenset[str]:
        """All the names in the module's code."""
        return frozenset[str]().union(*map(names_in, self.code()))

    def files(self) -> list[str]:
        """The module's file, or the cells of a session whose code is still at hand."""
        return [*dict.fromkeys(code.co_filename for code in self.code())]

    def compare(self, running: CodeType) -> None:
        """Note if this running code is not in the module's file, which means the file was edited.

        A module with a loader of its own is skipped, since that may have rewritten the code.
        """
        if self.source and type(self.namespace.get("__loader__")) is SourceFileLoader:
            self.source.compare(running)


class ModuleIndex:
    """Finds and keeps a `ModuleInfo` for each module that is met while one payload is packed.

    `script` is the main script if workers import it, and otherwise None.
    """

    def __init__(self, script: Script | None) -> None:
        self.script = script
        self.main = ModuleInfo("__main__", main_namespace(), bool(script), source=main_source())
        self._by_name: dict[str, ModuleInfo] = {}
        self._by_id: dict[int, ModuleInfo] = {id(self.main.namespace): self.main}

    def changed_files(self, names: Iterable[str]) -> list[str]:
        """A warning for each of these modules whose file was edited after it was loaded."""
        return [
            f"{module.source.path} has changed on disk since the main process loaded it. "
            + (
                "A worker that starts now runs the new top level, and then gets the main process's "
                "functions and values. Fix: restart the program, or call importlib.reload on it."
                if module.imported and module.name != "__main__"
                else "Workers go on with the code that the main process runs."
            )
            for module in map(self.named, sorted(names))
            if module and module.source and module.source.changed()
            if not is_autoreloaded(module.name)
        ]

    def all_users(self) -> list[ModuleInfo]:
        """List the user's modules, with the main script first."""
        found = [self.main, *(self.of_namespace(namespace_of(m)) for m in user_modules())]
        return [module for module in dict.fromkeys(found) if not module.library]

    def of_namespace(self, namespace: dict[str, Any]) -> ModuleInfo:
        if id(namespace) not in self._by_id:
            self._by_id[id(namespace)] = self._find(namespace)
        return self._by_id[id(namespace)]

    def named(self, name: object) -> ModuleInfo | None:
        if not isinstance(name, str):
            return None
        if name not in self._by_name and (module := sys.modules.get(name)) is not None:
            self._by_name[name] = self.of_namespace(namespace_of(module))
        return self._by_name.get(name)

    def of_definition(self, definition: object) -> ModuleInfo | None:
        return self.named(getattr(definition, "__module__", None))

    def is_library(self, definition: object) -> bool:
        module = self.of_definition(definition)
        return module is not None and module.library

    def finds(self, definition: Any, wrapped: bool = False) -> ModuleInfo | None:
        """Return the module in which a worker finds this very class or function by name, or None.

        With `wrapped`, the name may also lead to a decorator's wrapper around the definition.
        """
        module = self.of_definition(definition)
        qualname = getattr(definition, "__qualname__", None)
        if module is None or not module.imported or not isinstance(qualname, str):
            return None
        if module.name == "__main__":
            assert self.script is not None
            if not self.script.defines(qualname.partition(".")[0]):
                return None
        return module if self.holds(definition, wrapped) else None

    def is_imported(self, definition: Any) -> bool:
        """Whether a worker's import of a module, other than the script, makes this definition."""
        module = self.finds(definition)
        return module is not None and module is not self.main

    def holds(self, definition: Any, wrapped: bool = True) -> bool:
        """Whether, in this process, looking up the definition's name in its module gives it back.

        With `wrapped`, the name may also lead to a decorator's wrapper around the definition.
        """
        try:
            module = self.of_definition(definition)
            first, _, rest = definition.__qualname__.partition(".")
            found = find(module.namespace[first], rest) if module else None
        except Exception:
            return False
        return any(layer is definition for layer in (layers(found) if wrapped else [found]))

    def library_name(self, obj: Any) -> tuple[str, str] | None:
        """Return the module and the path by which a worker finds a library's definition or module.

        For `torch.nn.Linear`, that is `("torch.nn.modules.linear", "Linear")`. A module's own path
        is empty. The result is None for any other object, such as the user's patch of a library's
        function.
        """
        cls = type(obj)
        if issubclass(cls, ModuleType):
            return self._name_of_module(obj)
        if not issubclass(cls, (type, FunctionType, CACHED_FUNCTION)):
            return None
        module = self.of_definition(obj)
        if not (module and module.library and self.holds(obj, wrapped=False)):
            return None
        # With `functools.wraps`, a patch takes the name under which a worker has the original.
        functions = (each for each in layers(obj) if type(each) is FunctionType)
        scopes = (self.of_namespace(each.__globals__) for each in functions)
        is_patch = any(scope.listed and not scope.library for scope in scopes)
        return None if is_patch or "mock" in namespace_of(obj) else (module.name, obj.__qualname__)

    def _name_of_module(self, module: ModuleType) -> tuple[str, str] | None:
        """Do the work of `library_name` for a module."""
        info = self.of_namespace(namespace_of(module))
        root, _, path = info.name.partition(".")
        if info.listed:
            return (info.name, "") if info.library else None
        with contextlib.suppress(AttributeError):  # made on demand, as `torch.ops.aten` is
            package = self.named(root)
            if path and package and package.library and find(sys.modules[root], path) is module:
                return root, path
        return None

    def _find(self, namespace: dict[str, Any]) -> ModuleInfo:
        """Make the `ModuleInfo` for a dict of globals that has not been met before."""
        name, file = str(namespace.get("__name__")), namespace.get("__file__")
        if namespace is namespace_of(sys.modules["__main__"]):
            return self.main  # `multiprocessing` lists a copy of the script's dict as its module
        if not (listed := _listed_name(name, namespace)):  # a library may have listed a wrapper
            is_library = type(file) is str and not is_user_file(file) and name in sys.modules
            return ModuleInfo(name, namespace, is_library, is_library, listed=False)
        package = sys.modules.get(listed.partition(".")[0], sys.modules[listed])
        is_extension = isinstance(file, str) and not file.endswith(".py")
        if is_extension or not is_user_module(package):
            return ModuleInfo(listed, namespace, importable=True, library=True)
        source = source_of(file, namespace.get("__spec__")) if isinstance(file, str) else None
        return ModuleInfo(listed, namespace, importable=None, source=source)


def _listed_name(name: str, namespace: dict[str, Any]) -> str | None:
    """Find the key in `sys.modules` of the module with these globals. It need not be `name`."""
    module = sys.modules.get(name)
    if module is not None and namespace_of(module) is namespace:
        return name
    if "__spec__" not in namespace:
        return None
    listed = list(sys.modules.items())
    return next((key for key, module in listed if namespace_of(module) is namespace), None)


def _importable(name: str) -> bool:
    """Whether a fresh process would find the same file under this name."""
    module: ModuleType | None = sys.modules.get(name)
    spec = namespace_of(module).get("__spec__")
    parent = name.rpartition(".")[0]
    if spec is None or not may_import(name) or (parent and not _importable(parent)):
        return False
    path = namespace_of(sys.modules[parent]).get("__path__") if parent else None
    for finder in sys.meta_path:
        found = finder.find_spec(name, path) if hasattr(finder, "find_spec") else None
        if found is not None:
            return bool(found.origin == spec.origin)
    return False


def find(owner: Any, path: str) -> Any:
    """Follow a dotted path, which may be empty. A method is given as its function."""
    for name in filter(None, path.split(".")):
        owner = getattr(owner, name)
    return owner.__func__ if type(owner) is MethodType else owner


def layers(wrapper: Any) -> list[Any]:
    """List a function and, outermost first, the functions that its `__wrapped__` leads to."""
    found = [wrapper]
    while len(found) < 16 and (inner := namespace_of(found[-1]).get("__wrapped__")) is not None:
        found.append(inner)
    return found


def functions_in(value: Any) -> list[FunctionType]:
    """The Python functions that calling a value runs: its own, and those under its decorators."""
    if type(value) in WRAPPERS:
        value = getattr(value, WRAPPERS[type(value)])
    if issubclass(type(value), (type, ModuleType)):
        return []
    return [each for each in layers(value) if type(each) is FunctionType]


def functions_of(owner: Any) -> list[FunctionType]:
    """A module's functions, or the methods of a class together with its modules' functions."""
    scopes: list[Any] = [namespace_of(owner)]
    if issubclass(type(owner), type):
        modules = map(sys.modules.get, {base.__module__ for base in owner.__mro__[:-1]})
        scopes = [*map(vars, owner.__mro__[:-1]), *map(namespace_of, modules)]
    return [each for scope in scopes for value in [*scope.values()] for each in functions_in(value)]


def is_compiled(value: Any) -> bool:
    """Whether this is a compiled function or method."""
    cls = type(value)
    if cls in (staticmethod, classmethod):
        return is_compiled(value.__func__)
    return cls.__name__.startswith(_COMPILED) or str(cls.__module__).startswith(_BINDERS)
