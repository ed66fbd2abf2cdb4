"""Chooses the variables of libraries that workers are given, and adds them to the table.

Libraries are too large to send whole, and much of what they keep is right only for one process. So
workers get the places that the user's program can have changed:

1. Each variable that the user's code names, such as `wandb.config` or `ImageFile.MAXBLOCK`.
2. In a library that workers use, the variables behind the functions that the user's code calls.
   `set_gain()` leads to `_gain` in this way.
3. Any function or method that has been replaced by the user's own or by a mock (`patches.py`).
4. The variables in the table of `adapters.py`.

A library may keep aliases of its tables, so a worker updates these values in place (`merging.py`).

A call into compiled code may change something that Python cannot see. If the library has a getter
for it, the call is repeated in workers. Otherwise it is listed among the `differences`.
"""

from __future__ import annotations

import dis
import functools
import math
import sys
import types
from typing import Any, NamedTuple

from safeloader._inspection.graph import Node, Step, class_attribute
from safeloader._inspection.names import names_in, reads
from safeloader._inspection.ownership import is_mock, is_users
from safeloader._interrupts import raise_if_from_handler
from safeloader._snapshot.program import adapters, first_use, lines
from safeloader._snapshot.program.advice import CORE_PACKAGES, sounds_like_setup
from safeloader._snapshot.program.modules import ModuleInfo, functions_in, functions_of, is_compiled
from safeloader._snapshot.program.reach import Reach
from safeloader._snapshot.state import patches
from safeloader._snapshot.state.capture import Capture
from safeloader._snapshot.state.places import (
    Place,
    is_library,
    mentions,
    module_name,
    packages_behind,
    variables_behind,
)
from safeloader._snapshot.state.records import MODERATE, SMALL, Shadows, has_identity
from safeloader._snapshot.state.table import ITEMS, KEEP, Hole, Named, Use, Variable, at_of

_UNPICKLABLE = (
    'its value cannot be pickled. Fix: set it in worker_init_fn, or pass pickling="quiet" to go on '
    "without it."
)


class _Mentions(NamedTuple):
    """The places in libraries that the code of one of the user's modules names."""

    stamp: tuple[object, int, int]  # its source, and how many globals and modules there were
    files: list[str]
    owners: set[int]  # the ids of the modules and classes that have those names
    variables: list[Place]
    pruned: list[Place]  # the variables from which it deletes entries
    objects: dict[int, Named]  # other objects, which belong to each process
    callees: dict[str, list[Place]]  # by package. The standard library's are under ""


_by_module: dict[str, _Mentions] = {}


class Libraries:
    """Finds the variables for one payload.

    It is made before the user's modules are described, since a global of the user's may be an alias
    of a library's variable. `describe` follows once it is known what worker code does.
    """

    def __init__(self, table: Capture, modules: list[ModuleInfo]) -> None:
        self.calls = [*adapters.registrations()]
        self.differences: list[str] = []
        self._table = table
        self._patched, changed = patches.current()
        self._mentions = {module: _mentions_in(module, changed) for module in modules}
        self._places = dict.fromkeys(x for each in self._mentions.values() for x in each.variables)
        self._by_workers: set[Place] = set()  # the variables that worker code names
        self._behind_workers: set[Place] = set()  # those behind the functions that it calls
        self._called_by_workers: set[int] = set()
        self._registered: set[Place] = set()  # the tables to which worker code adds
        self._callers: dict[Place, list[tuple[Place, list[str]]]] = {}  # with the calling files
        table.reserved.update(
            id(x.value) for x in self._places if _is_librarys(x) and not _is_rebound(x)
        )
        for each in self._mentions.values():
            table.named |= each.objects

    def describe(self, reach: Reach, goes_on: bool) -> list[Variable]:
        """Add the variables to the table. With `goes_on`, no missing value is an error."""
        in_use = packages_behind(self._add_workers_code(reach))
        for module, found in self._mentions.items():
            for package in sorted(found.callees.keys() & {"", *in_use}):
                for place in found.callees[package]:
                    self._add_call(module, place, found.files)
        for owner, name, repeated_by in adapters.variables(in_use):
            self._places[place := Place(owner, name)] = None
            self._by_workers.add(place)
            self._registered.update([] if reach.names.isdisjoint(repeated_by) else [place])
        self.calls += adapters.late_registrations(in_use)
        read = {*map(id, reach.values)}
        pruned = {place for each in self._mentions.values() for place in each.pruned}
        variables = []
        for place in {**self._places, **dict.fromkeys(self._patched)}:
            value, is_own = place.value, place in self._registered
            if _is_librarys(place):
                is_read = place in self._by_workers or id(value) in read
                unread_limit = MODERATE if place in self._behind_workers else SMALL
                limit = 0 if is_own else math.inf if is_read else unread_limit
                self._add_hole(place, limit, place in pruned)
            is_flag = type(value) in (bool, int) and value > 0 and place not in self._by_workers
            is_flag = is_flag and first_use.is_done_flag(*place)
            entry = KEEP if is_flag or is_own else self._table.entry(value, self._path(place))
            self._table.finish()
            contents = self._table.contents.get(id(value))
            is_cut = id(value) in self._table.gaps or (contents and contents.has_shadows)
            error = self._error(place) if (is_flag or is_cut) and not goes_on else ""
            variables.append(Variable(place.address, place.name, entry, error))
            # The library may call whatever the user has put into it.
            reach.add([value] if is_users(value) or place in self._patched else [])
            reach.add(filter(is_users, [*contents.referred.values()] if contents else []))
        return variables

    def _add_workers_code(self, reach: Reach) -> set[str]:
        """Note what worker code names in libraries. Return the libraries' modules that it uses."""
        places: list[Place] = []
        for function in reach.functions:
            found = reads(function.__code__)
            named = [*map(function.__globals__.get, found.globals)]
            named += map(sys.modules.get, found.imports)
            places += mentions(named, found.dotted)
            for each in named:
                if type(each) is types.FunctionType and is_library(module_name(each)):
                    places.append(Place(sys.modules.get(each.__module__), each.__name__))
        for place in places:
            self._called_by_workers.add(id(place.value))
            if place.is_variable():
                self._places[place] = None
                self._by_workers.add(place)
                continue
            self._behind_workers.update(behind := [*variables_behind(place.value, place.owner)])
            if "register" in place.name.lower():  # a second registration is usually an error
                self._registered.update(x for x in behind if isinstance(x.value, dict | list | set))
        return {*map(module_name, reach.from_libraries), *(x.address.module for x in places)}

    def _add_call(self, module: ModuleInfo, place: Place, files: list[str]) -> None:
        """Add the variables that a library's function may set when `module` calls it."""
        callee, owners = place.value, [place.owner]
        is_repeated = id(callee) in self._called_by_workers
        is_stdlib = place.package in sys.stdlib_module_names
        if type(callee) is classmethod:  # it may set a variable of the subclass that it is given
            for cls in owners:  # grows
                owners += type.__subclasses__(cls)
            owners[1:] = [cls for cls in owners[1:] if cls.__name__ in module.names()]
        for inner in (y for x in owners for y in variables_behind(callee, x, is_stdlib)):
            self._places[inner] = None
            self._callers.setdefault(inner, []).extend([] if is_repeated else [(place, files)])
        if not (is_repeated or is_stdlib) and _is_compiled_setup(place.name, callee):
            calls = [call for file in files for call in lines.calls_of(place.name, file)]
            if issubclass(type(place.owner), type):  # a call on an instance changes only that
                calls = [call for call in calls if call.receiver == place.owner.__name__]
            if calls and (repeat := adapters.by_getter(place.owner, place.name)):
                self.calls.append(repeat)
            else:
                self.differences += [call.lost() for call in calls]

    def _path(self, place: Place) -> Node:
        self._table.entry(place.owner)
        root = Node.root(".".join(filter(None, place.address)), place.owner)
        return Node(place.value, root, Step.ATTRIBUTE, place.name)

    def _add_hole(self, place: Place, limit: float, prunes: bool) -> None:
        """Describe a library's own object. With a `limit` of 0, a worker keeps its own as it is."""
        table, value, name = self._table, place.value, str(place)
        root = id(value), limit, prunes
        if id(value) in table.nodes or id(value) in table.inside:
            return
        table.reserved.discard(id(value))
        if table.reuse(name, root):
            return
        path, section = self._path(place), table.open(name, root)
        try:
            parts = table.pickle(value, path, section, limit, Shadows.HANDLES) if limit else None
        except Exception as error:
            raise_if_from_handler(error)
            parts = None
        why = "it cannot be pickled. Fix: set it in worker_init_fn."
        is_filled = parts and table.contents[id(value)].has_shadows and _later_lines(place)
        hole = Hole(at_of(path), name, why, type(value).__name__, Use.VARIABLE, parts, prunes)
        hole = hole._replace(is_rebound=_is_rebound(place), needs={ITEMS: why} if is_filled else {})
        table.put(value, hole, section)

    def _error(self, place: Place) -> str:
        """The error for using a variable whose value a worker lacks, or "" if it can make that."""
        for callee, files in self._callers.get(place, ()):
            if place.name in first_use.set_up_by(*callee):
                for call in (x for file in files for x in lines.calls_of(callee.name, file)):
                    return call.lost()
        later = "".join(f"{line}: " for line in _later_lines(place)[:1])
        return later + _UNPICKLABLE if later or place in self._by_workers else ""


def _mentions_in(module: ModuleInfo, changed: set[int]) -> _Mentions:
    """Find the places in libraries that one of the user's modules names.

    `changed` has the ids of the libraries' modules and classes that have changed since the last
    epoch. The last answer is reused if it involves none of them, and nothing has been imported.
    """
    stamp = module.source, len(module.namespace), len(sys.modules)
    known = _by_module.get(module.name)
    if known and module.source and known.stamp == stamp and known.owners.isdisjoint(changed):
        return known
    names = frozenset(name for name in module.names() if not name.startswith("__"))
    places = [*mentions([*map(module.namespace.get, names), *map(sys.modules.get, names)], names)]
    found = _Mentions(stamp, module.files(), {id(x.owner) for x in places}, [], [], {}, {})
    for place in places:
        value, is_stdlib = place.value, place.package in sys.stdlib_module_names
        is_descriptor = class_attribute(type(value), "__get__")
        if place.is_variable():
            found.variables.append(place)
            if isinstance(value, dict | list | set) and lines.deletes_from(place.name, found.files):
                found.pruned.append(place)
        elif _is_librarys(place) and place.is_addressable() and not is_descriptor:
            module_of, path = place.address
            found.objects[id(value)] = Named(module_of, f"{path}.{place.name}".lstrip("."))
        elif not is_stdlib:
            found.callees.setdefault(place.package, []).append(place)
        elif any(place.name in lines.called_for_effect(file) for file in found.files):
            found.callees.setdefault("", []).append(place)
    _by_module[module.name] = found
    return found


def _later_lines(place: Place) -> list[lines.Line]:
    """The user's lines that assign or fill a variable, and that a worker's import does not run."""
    found = [line for line in lines.that_assign(place.name, None) if line.is_later]
    return found + lines.attributes_set_on(place.name)


def _is_librarys(place: Place) -> bool:
    """Whether a place holds an object of the library's own, which may be changed in place."""
    cls = type(place.value)
    return has_identity(cls) and not (is_users(place.value) or is_mock(cls))


@functools.lru_cache(maxsize=4096)
def _is_rebound(place: Place) -> bool:
    """Whether any code assigns this variable after the import, and so may swap its object."""
    codes = [x.__code__ for x in functions_of(place.owner) if place.name in x.__code__.co_names]
    steps = (step for code in codes for step in dis.get_instructions(code))
    store = "STORE_ATTR" if issubclass(type(place.owner), type) else "STORE_GLOBAL"
    by_user = (x for x in lines.that_assign(place.name, None) if not x.assignment.fills)
    return any(x.opname == store and x.argval == place.name for x in steps) or any(by_user)


def _is_compiled_setup(name: str, callee: Any) -> bool:
    """Whether a function's name says that it seeds or sets up, and compiled code does the work."""
    if is_compiled(callee):
        return sounds_like_setup(name) or "seed" in name.lower()
    return sounds_like_setup(name) and any(
        is_compiled(place.value)
        and sounds_like_setup(place.name.rpartition("_Set")[1].lstrip("_") or place.name)
        and place.package not in CORE_PACKAGES
        for function in functions_in(callee)
        for names in [names_in(function.__code__)]
        for place in mentions(map(function.__globals__.get, names), names)
    )
