"""Chooses the names in libraries whose values workers are given, if their own differ.

Libraries are too large to compare whole, and much of what they keep is right only for one process.
So the comparison covers the places that the user's program can have changed:

1. Each name that the user's code mentions, such as `wandb.config` or `ImageFile.MAXBLOCK`.
2. In a library that workers use, the variables named by the functions that the user's code calls,
   and by the functions that those call in turn. `set_gain()` leads to `_gain` in this way.
3. Any function or method, in any module, that has been replaced by the user's own or by a mock.
4. The variables in the table of `adapters.py`.

Rules 1 and 2 only look at which names occur in the code. Whether a value has changed is left to the
comparison, so a needless name costs a little time and nothing else.

A call into compiled code may change something that Python cannot see. If the library has a getter
for it, the call is repeated in workers. Otherwise its line gets a warning.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import logging
import operator
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from safeloader._inspection import source
from safeloader._inspection.graph import ATOMS, class_attribute
from safeloader._inspection.ownership import is_mock
from safeloader._inspection.parts import attributes_of, base_of, written_in_python
from safeloader._snapshot import first_use
from safeloader._snapshot.nodes import LibraryName, Notice
from safeloader._snapshot.program import adapters
from safeloader._snapshot.program.advice import CORE_PACKAGES, sounds_like_setup
from safeloader._snapshot.program.modules import ModuleIndex, ModuleInfo, find, layers
from safeloader._snapshot.reach import Reach
from safeloader._user_code import is_user_module, namespace_of, user_modules

# Variables with these prefixes are not compared. Their values describe the process itself, or are
# sent with its settings.
_PER_PROCESS = (
    *("sys.", "warnings.", "logging.", "threading.", "multiprocessing.", "os.", "gc.", "signal."),
    *("importlib.", "linecache.", "atexit.", "concurrent.", "asyncio.", "safeloader."),
    *("torch.cuda.", "torch.distributed.", "torch.multiprocessing.", "torch.utils.data._utils."),
    "torch.serialization._package_registry",  # a worker's has the entry of its CUDA guard
    "rasterio.env.local",  # it mirrors the state of GDAL, which `adapters.py` sets up
)
_IN_SYS = frozenset({*vars(sys), "last_exc", "last_traceback", "last_type", "last_value"})
_NEVER_PATCHED = tuple(x for x in _PER_PROCESS if not x.startswith(("os.", "torch.", "linecache.")))
# torch's compiler holds half of all the names in a process, and makes no samples.
_NEVER_PATCHED += (
    *("torch._dynamo.", "torch._inductor.", "torch._functorch.", "torch._export.", "torch._refs."),
    *("torch._decomp.", "torch._higher_order_ops.", "torch.fx.", "torch.onnx.", "torch.ao."),
    *("torch.distributed.tensor.", "torchgen.", "triton.", "sympy.", "mpmath."),
    *("torch._C.", "torch._subclasses.", "torch.export.", "cuda."),
)
_RUN_ON_SAMPLES = {"__call__", "__getitem__", "__getitems__", "__iter__", "forward"}
_DEPTH, _DEPTH_OF_SETUP = 2, 4  # how many calls are followed inside a library
_MOST_FUNCTIONS = 300  # that are followed from one call
_WRAPPERS = {staticmethod: "__func__", classmethod: "__func__", types.MethodType: "__func__"}
_WRAPPERS |= {property: "fget", functools.partial: "func"}
_DEFINITIONS = type, types.FunctionType, types.ModuleType


class Place(NamedTuple):
    """A name in a library's module or class."""

    owner: Any
    name: str

    @property
    def value(self) -> Any:
        return _members(self.owner).get(self.name)

    @property
    def module(self) -> str:
        return _module_name(self.owner)

    @property
    def address(self) -> LibraryName:
        path = self.owner.__qualname__ if issubclass(type(self.owner), type) else ""
        return LibraryName(self.module, path, self.name)


@dataclass
class Watch:
    """The reasons why a name in a library is compared, which decide how a worker treats it."""

    is_named: bool = False  # worker code or the table names it, so even a large value is sent
    is_read: bool = False  # worker code gets to it, perhaps through the library's functions
    is_set_up: bool = False  # the user's code calls a function that may set it
    restore: bool = False  # worker code may set it
    keep_own: bool = False  # worker code registers something there, and a second time would fail
    deletes: bool = False  # the user's code takes entries out of it
    calls: set[tuple[str, str]] = field(default_factory=set)  # the user's files, and what they call


class Libraries:
    """Finds the names in libraries that are compared for one payload.

    `watched` has those names, each with its reasons. `registrations` has the calls that workers
    must repeat, and `warnings` covers the set-up calls whose effect cannot be sent.
    """

    def __init__(self, modules: ModuleIndex, reach: Reach) -> None:
        self.watched: dict[Place, Watch] = {}
        self.warnings: list[str] = []
        self.registrations = [*adapters.registrations()]
        self._reach = reach
        self._called_by_workers: set[int] = set()
        self._used = {_module_name(each) for each in reach.from_libraries}
        self._add_workers_code()
        self._in_use = _packages_behind(self._used)
        patched, changed = _patches.current()
        for module in modules.all_users():
            self._add_module(module, changed)
        for place in patched:
            self._watch(place).is_set_up = True
        for owner, name, repeated_by in adapters.variables(self._in_use):
            watch = self._watch(Place(owner, name))
            watch.is_named = watch.is_set_up = watch.restore = True
            watch.keep_own = not reach.names.isdisjoint(repeated_by)
        self.registrations += adapters.late_registrations(self._in_use)

    def _watch(self, place: Place) -> Watch:
        return self.watched.setdefault(place, Watch())

    def _add_workers_code(self) -> None:
        """Watch what worker code names in libraries, and what the functions that it runs name."""
        calls: list[Place] = []
        for function in self._reach.functions:
            reads = source.reads(function.__code__)
            named = {name: function.__globals__.get(name) for name in reads.globals}
            named |= {name: sys.modules.get(name) for name in reads.imports}
            calls += _mentions(named.values(), reads.dotted)
            calls += [_place_of(x) for x in named.values() if _is_library_function(x)]
        for place in calls:
            self._used.add(place.module)
            if _is_variable(place):
                watch = self._watch(place)
                watch.is_named = watch.is_read = watch.restore = True
            self._called_by_workers.add(id(place.value))
            for inner, depth in _variables_behind(place.value, place.owner, _DEPTH + 1):
                watch = self._watch(inner)
                watch.is_read = True
                watch.restore |= sounds_like_setup(place.name) and depth < _DEPTH
                watch.keep_own |= "register" in place.name.lower() and _is_table(inner.value)
        for obj in self._reach.from_libraries:
            is_class = issubclass(type(obj), type)
            names = _methods_of(obj) & (self._reach.names | _RUN_ON_SAMPLES) if is_class else ()
            for run in [class_attribute(obj, name) for name in names] if is_class else [obj]:
                for inner, _ in _variables_behind(run, obj if is_class else None, _DEPTH):
                    self._watch(inner).is_read = True

    def _add_module(self, module: ModuleInfo, changed: set[int]) -> None:
        """Watch what one of the user's modules names in libraries, wherever that code runs."""
        mentions = _mentions_in(module, changed)
        for place in mentions.variables:
            self._watch(place).is_set_up = True
        for place in mentions.emptied:
            self._watch(place).deletes = True
        for package in sorted(mentions.callees.keys() & {"", *self._in_use}):
            for place in mentions.callees[package]:
                self._add_call(module, place, mentions.files, is_stdlib=not package)

    def _add_call(
        self, module: ModuleInfo, place: Place, files: list[str], is_stdlib: bool
    ) -> None:
        """Watch the variables that the library function at `place` may set when `module` calls it.

        If the function seeds or sets up compiled code, have the call repeated or warned of.
        """
        callee = place.value
        is_setup, is_repeated = _is_setup(place), id(callee) in self._called_by_workers
        depth = _DEPTH_OF_SETUP if is_setup and not is_stdlib else _DEPTH
        owners = [place.owner]
        # A class method may set a variable of the subclass that it is called on.
        if type(callee) is classmethod:
            for cls in owners:  # grows
                owners += type.__subclasses__(cls)
            owners[1:] = [cls for cls in owners[1:] if cls.__name__ in module.names()]
        for inner, _ in (y for x in owners for y in _variables_behind(callee, x, depth, is_stdlib)):
            watch = self._watch(inner)
            watch.is_set_up |= is_setup
            if not is_repeated:
                watch.calls.update((file, place.name) for file in files)
        is_seeding = "seed" in place.name.lower() and _is_native(callee)  # as `cv2.setRNGSeed`
        if not (is_repeated or is_stdlib) and (
            is_seeding or (is_setup and _reaches_native_setup(callee))
        ):
            self._add_native_call(module, place)

    def _add_native_call(self, module: ModuleInfo, place: Place) -> None:
        """Handle the user's calls of a function that sets up state in compiled code.

        Workers repeat the call if a getter can read that state. Otherwise each calling line gets a
        warning.
        """
        lines = [x for file in module.files() for x in first_use.call_lines(file, place.name)]
        if issubclass(type(place.owner), type):  # a call on an instance changes only that instance
            lines = [x for x in lines if x[2].split(".")[-2:-1] == [place.owner.__name__]]
        if lines and (repeat := adapters.by_getter(place.owner, place.name)):
            self.registrations.append(repeat)
        else:
            self.warnings += [lost_call(*line, place.module).text for line in lines]

    def notices(self, place: Place, is_flag: bool) -> tuple[Notice, ...]:
        """The warnings for a worker to give if it lacks the trainer's value for this name."""
        watch = self.watched[place]
        calls = sorted(watch.calls) if watch.is_read or is_flag else []
        lines = [line for file, name in calls for line in first_use.call_lines(file, name)]
        if lines:
            return (lost_call(*min(lines), place.module),)
        text = f"the value of {place.module}.{place.name}"
        sets = [x for x in first_use.lines_that_assign(place.name, None) if x.is_later]
        if sets and watch.is_set_up and not is_flag:
            return (_notice(sets[0].filename, sets[0].assignment.line, text),)
        for function in self._reach.functions if watch.is_named else ():
            if place.name in source.reads(code := function.__code__).attributes:
                return (_notice(code.co_filename, code.co_firstlineno, text),)
        return ()


def lost_call(filename: str, lineno: int, callee: str, module: str) -> Notice:
    """The warning for a call whose effect in this module does not reach workers."""
    return _notice(filename, lineno, f"what {callee} sets up in {module.partition('.')[0]}")


def _notice(filename: str, lineno: int, what: str) -> Notice:
    text = (
        f"{filename}:{lineno}: {what} cannot be sent to workers, which are new processes and go on "
        "without it. Fix: repeat it in worker_init_fn."
    )
    return Notice(text, filename, lineno)


def is_done_flag(place: Place) -> bool:
    """Whether this name tells a library that set-up is done, as `_initialised = True` does.

    The set-up itself may lie where no comparison sees it. A worker that got the flag alone would
    skip it, so the worker keeps its own flag.
    """
    value = place.value
    return type(value) in (bool, int) and value > 0 and _is_guarded(place)


def done_flags_of(obj: object) -> set[str]:
    """The attributes of a library's object that are flags in the sense of `is_done_flag`.

    A SQLAlchemy mapper's `configured` is an example. A flag that the user's own code assigns does
    not count, since no work of the library's stands behind it.
    """
    return {
        name
        for name, value in attributes_of(obj).items()
        if value is True and type(name) is str and _is_guarded(Place(type(obj), name))
        if not first_use.lines_that_assign(name, None)
    }


def methods_behind_done_flags(obj: object) -> set[str]:
    """The names of the methods of a library's object that test or set any of its done flags."""
    flags = done_flags_of(obj)
    return {
        function.__name__
        for function in (_functions_around(type(obj)) if flags else ())
        if flags & source.names_in(function.__code__)
    }


@functools.lru_cache(maxsize=4096)
def _is_guarded(place: Place) -> bool:
    return first_use.FirstUse(_functions_around(place.owner)).marks_as_done(place.name)


def _functions_around(owner: Any) -> list[types.FunctionType]:
    """A module's functions, or the methods of a class together with its modules' functions."""
    owners = [owner]
    if issubclass(type(owner), type):
        owners = [*owner.__mro__[:-1]]
        owners += [sys.modules.get(name) for name in {*map(_module_name, owners)}]
    return [y for each in owners for x in [*_members(each).values()] for y in _functions_in(x)]


# ---- What code names ----


class _Mentions(NamedTuple):
    """The variables and functions of libraries that the code of one of the user's modules names."""

    stamp: tuple[object, int, int]  # its source, and how many globals and modules there were
    files: list[str]
    owners: set[int]  # the ids of the modules and classes that have those names
    variables: list[Place]
    emptied: list[Place]  # the variables from which it deletes entries
    callees: dict[str, list[Place]]  # by package. The standard library's set-up is under ""


_by_module: dict[str, _Mentions] = {}


def _mentions_in(module: ModuleInfo, changed: set[int]) -> _Mentions:
    """Find the variables and functions of libraries that one of the user's modules names.

    `changed` has the ids of the libraries' modules and classes that have changed since the last
    epoch. The last answer is reused if it involves none of them, and nothing has been imported.
    """
    stamp = module.source, len(module.namespace), len(sys.modules)
    known = _by_module.get(module.name)
    if known and module.source and known.stamp == stamp and known.owners.isdisjoint(changed):
        return known
    names = frozenset(name for name in module.names() if not name.startswith("__"))
    places = [*_mentions([*map(module.namespace.get, names), *map(sys.modules.get, names)], names)]
    found = _Mentions(stamp, module.files(), {id(place.owner) for place in places}, [], [], {})
    for place in places:
        package = place.module.partition(".")[0]
        if _is_variable(place):
            found.variables.append(place)
            if _is_table(place.value) and first_use.deletes_from(place.name, found.files):
                found.emptied.append(place)
        elif package not in sys.stdlib_module_names:
            found.callees.setdefault(package, []).append(place)
        elif _is_setup(place) and any(_variables_behind(place.value, place.owner, _DEPTH, True)):
            found.callees.setdefault("", []).append(place)
    _by_module[module.name] = found
    return found


def _is_setup(place: Place) -> bool:
    """Whether this call may set a library up, going by its name or its being a context manager."""
    return sounds_like_setup(place.name) or _is_context_manager(place.value)


def _mentions(roots: Iterable[Any], names: frozenset[str]) -> Iterator[Place]:
    """Yield each place in a library that can be reached from `roots` by attributes in `names`.

    For example, the module `PIL` with the names "ImageFile" and "MAXBLOCK" yields the places
    `PIL.ImageFile` and `PIL.ImageFile.MAXBLOCK`. Only modules and classes are looked into.
    """
    pending, seen = [*roots], set()
    for holder in pending:  # grows
        cls = type(holder)
        if id(holder) in seen or not issubclass(cls, (type, types.ModuleType)):
            continue
        seen.add(id(holder))
        for owner in holder.__mro__[:-1] if issubclass(cls, type) else [holder]:
            if _is_library(_module_name(owner)):
                members = _members(owner)
                for name in sorted(names & members.keys()):
                    yield Place(owner, name)
                    pending.append(members.get(name))


@functools.lru_cache(maxsize=4096)
def _variables_behind_code(
    function: types.FunctionType, owner: type | None, depth: int, in_stdlib: bool, _size: int
) -> list[tuple[Place, int]]:
    """List the variables that a library's function names, itself or through `depth` further calls.

    Each comes with the number of calls that lead to it. `_size` is the number of the owner's
    members. It serves only as part of the cache's key, so that a new member causes a new search.
    """
    found: dict[Place, int] = {}
    pending, seen = [(function, owner, 0)], {function}
    for function, owner, level in itertools.islice(pending, _MOST_FUNCTIONS):  # grows
        module = sys.modules.get(str(function.__globals__.get("__name__")))
        package = _module_name(module).partition(".")[0]
        if module is None or (package in CORE_PACKAGES and not (in_stdlib and level < depth)):
            continue
        if package in ("torch", "numpy") or package in adapters.COVERED:
            continue
        for place in _mentions([module, owner], source.names_in(function.__code__)):
            is_own = place.module.partition(".")[0] not in CORE_PACKAGES or in_stdlib
            if _is_variable(place) and is_own:
                found.setdefault(place, level)
            cls = place.owner if issubclass(type(place.owner), type) else None
            for inner in _functions_in(place.value) if level < depth else ():
                if inner not in seen:
                    seen.add(inner)
                    pending.append((inner, cls, level + 1))
    return [*found.items()]


def _variables_behind(
    callee: Any, owner: Any, depth: int, in_stdlib: bool = False
) -> Iterator[tuple[Place, int]]:
    """The variables that calling a library's function or entering its context manager may touch."""
    if issubclass(type(callee), type):
        names = ("__init__", "__enter__") if _is_context_manager(callee) else ()
        functions, owner = (
            [y for x in names for y in _functions_in(class_attribute(callee, x))],
            callee,
        )
    else:
        functions = _functions_in(callee)
    for function in functions:
        cls = owner if issubclass(type(owner), type) else None
        yield from _variables_behind_code(function, cls, depth, in_stdlib, len(_members(cls)))


def _functions_in(value: Any) -> list[types.FunctionType]:
    """The Python functions that calling a value runs: its own, and those under its decorators."""
    if type(value) in _WRAPPERS:
        value = getattr(value, _WRAPPERS[type(value)])
    if issubclass(type(value), (type, types.ModuleType)) or type(value) in ATOMS:
        return []
    return [each for each in layers(value) if type(each) is types.FunctionType]


def _is_variable(place: Place) -> bool:
    """Whether a name in a library is a variable, whose value is worth comparing.

    A function, class or module under its own name is not. Under another name it is, as after
    `_backend = some_module`. Names that are right only for one process never count.
    """
    value, name, module = place.value, place.name, place.module
    cls = type(value)
    is_added = module == "sys" and name not in _IN_SYS  # as by `sys.is_testing = True`
    is_per_process = f"{module}.{name}".startswith(_PER_PROCESS) and not is_added
    if name.startswith("__") or is_per_process or not _is_addressable(place):
        return False
    if issubclass(cls, _DEFINITIONS):  # as after `_backend = some_module`
        own_name = namespace_of(value).get("__name__") or getattr(value, "__name__", name)
        is_core = module.partition(".")[0] in CORE_PACKAGES
        is_alias = is_core and _module_name(value).lstrip("_").partition(".")[0] in CORE_PACKAGES
        return str(own_name).rpartition(".")[2] != name and not is_alias
    if class_attribute(cls, "__get__") or issubclass(cls, logging.Filterer) or _is_native(value):
        return False
    is_plain = base_of(cls) is not None and not callable(value)
    return cls in ATOMS or is_plain or module.partition(".")[0] not in CORE_PACKAGES


def _is_addressable(place: Place) -> bool:
    """Whether a worker can find this place's module or class by name, and assign to it."""
    module, path, _ = place.address
    try:
        owner = find(sys.modules[module], path)
    except (AttributeError, KeyError):
        return False
    return owner is place.owner and (not path or written_in_python(owner))


def _is_table(value: object) -> bool:
    return issubclass(type(value), (dict, list, set))


def _is_context_manager(callee: Any) -> bool:
    """Whether this is a class with `__enter__`, or a generator under a decorator.

    A function with `@contextmanager` is of the second kind.
    """
    if issubclass(type(callee), type):
        return type(class_attribute(callee, "__enter__")) is types.FunctionType
    return any(map(inspect.isgeneratorfunction, _functions_in(callee)[1:]))


def _is_native(value: Any) -> bool:
    """Whether this is a compiled function or method."""
    cls = type(value)
    if cls in (staticmethod, classmethod):
        return _is_native(value.__func__)
    compiled = "builtin_function", "cython_function", "classmethod_descriptor", "fused_cython"
    return cls.__name__.startswith(compiled) or str(cls.__module__).startswith(
        ("Boost", "nanobind")
    )


def _reaches_native_setup(callee: Any) -> bool:
    """Whether a function is compiled, or hands its work to a compiled function that sets up."""
    return _is_native(callee) or any(
        _is_native(place.value)
        and sounds_like_setup(place.name.rpartition("_Set")[1].lstrip("_") or place.name)
        and place.module.partition(".")[0] not in CORE_PACKAGES
        for function in _functions_in(callee)
        for names in [source.names_in(function.__code__)]
        for place in _mentions(map(function.__globals__.get, names), names)
    )


def _members(owner: Any) -> Any:
    return vars(owner) if issubclass(type(owner), type) else namespace_of(owner)


def _methods_of(cls: type) -> set[str]:
    return {name for base in cls.__mro__[:-1] for name in vars(base)}


def _module_name(obj: object) -> str:
    """The name of a module, or of the module that a definition or an object's class is from."""
    if issubclass(type(obj), types.ModuleType):
        return str(namespace_of(obj).get("__name__"))
    return str((obj if issubclass(type(obj), _DEFINITIONS) else type(obj)).__module__)


def _is_library(module: str) -> bool:
    top = sys.modules.get(module.partition(".")[0])
    return top is not None and not is_user_module(top)


def _is_library_function(value: object) -> bool:
    return type(value) is types.FunctionType and _is_library(_module_name(value))


def _place_of(function: Any) -> Place:
    return Place(sys.modules.get(function.__module__), function.__name__)


def _packages_behind(modules: set[str]) -> frozenset[str]:
    """Return the third-party packages that these modules belong to or use, two levels deep."""
    reached = {name for name in modules if name.partition(".")[0] not in CORE_PACKAGES}
    for _ in range(2):
        sizes = {name: len(namespace_of(sys.modules.get(name))) for name in reached}
        reached.update(*(_dependencies(name, size) for name, size in sizes.items()))
    return frozenset(name.partition(".")[0] for name in reached if _is_library(name))


@functools.lru_cache(maxsize=4096)
def _dependencies(module: str, _size: int) -> set[str]:
    """The third-party modules that a module's globals are from."""
    names = set(map(_module_name, [*namespace_of(sys.modules.get(module)).values()]))
    return {name for name in names if name.partition(".")[0] not in CORE_PACKAGES}


# ---- Patches ----


class _Patches:
    """Finds the user's functions and mocks in all of the libraries' modules and classes.

    There are a hundred thousand names and more. So their values are listed by C code, and only a
    module or class whose list differs from the last call's is searched again.
    """

    def __init__(self) -> None:
        self._modules: set[str] = set()
        self._owners: dict[int, Any] = {}
        self._views: list[Any] = []
        self._before: list[Any] = []
        self._found: dict[int, list[Place]] = {}

    def current(self) -> tuple[list[Place], set[int]]:
        """The patched places, and the ids of the modules and classes that have changed at all."""
        for name in sys.modules.keys() - self._modules:
            self._modules.add(name)
            if _is_library(name) and not f"{name}.".startswith(_NEVER_PATCHED):
                self._add(sys.modules.get(name))
        # Each list is dropped at once, while its objects are still in the processor's cache.
        now = map(list, self._views)
        # Lists compare their items by identity first, so only a new value's `__eq__` runs. It may
        # raise, and then every owner is searched.
        try:
            positions = [
                *itertools.compress(itertools.count(), map(operator.ne, now, self._before))
            ]
        except Exception:
            positions = [*range(len(self._views))]
        is_patch, owners = _patch_test(), [*self._owners.values()]
        for at in positions:
            values, owner = [*self._views[at]], owners[at]
            found = [Place(owner, x) for x, value in [*_members(owner).items()] if is_patch(value)]
            self._found.pop(id(owner), None)
            if found := [*filter(_is_addressable, found)]:
                self._found[id(owner)] = found
            self._before[at] = values
        patched = [place for places in self._found.values() for place in places]
        return patched, {id(owners[at]) for at in positions}

    def _add(self, module: object) -> None:
        """Begin to watch a library's module, and the library's own Python classes in it."""
        classes = [x for x in [*namespace_of(module).values()] if issubclass(type(x), type)]
        name = _module_name(module).partition(".")[0].lstrip("_")
        own = [x for x in classes if str(x.__module__).lstrip("_").startswith(name)]
        for owner in [module, *filter(written_in_python, own)]:
            is_holder = issubclass(type(owner), (type, types.ModuleType))
            if is_holder and id(owner) not in self._owners:
                self._before.append(None)
                self._views.append(_members(owner).values())
                self._owners[id(owner)] = owner


def _patch_test() -> Callable[[Any], bool]:
    """Make a test of whether a value is a mock, or a callable that the user wrote."""
    users = {"__main__", *(namespace_of(module).get("__name__") for module in user_modules())}

    def is_patch(value: Any) -> bool:
        cls = type(value)
        if cls is types.FunctionType:
            if value.__globals__.get("__name__") in users:
                return True
            own = value.__dict__
            return bool(own) and any(is_patch(own[x]) for x in ("__wrapped__", "mock") if x in own)
        if cls in _WRAPPERS:
            return is_patch(getattr(value, _WRAPPERS[cls]))
        module = value.__module__ if cls is type else cls.__module__
        if module == "unittest.mock":
            return is_mock(cls)
        return type(module) is str and module in users and callable(value)

    return is_patch


_patches = _Patches()
