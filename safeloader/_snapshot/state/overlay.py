"""In a worker: lays the trainer's table over the modules that the worker has imported.

The worker keeps each module, class and function that matches the trainer's, and puts copies of the
trainer's values into their names. Undoing that is only putting the names back.

A value is made when its name is set, unless that would import a module or open a file that worker
code is not seen to need. Such a name gets a stand-in, which makes the value on first use.
"""

from __future__ import annotations

import abc
import contextlib
import functools
import importlib
import marshal
import sys
import types
from collections.abc import Callable
from typing import Any, cast

from safeloader._inspection.parts import (
    ABSENT,
    ENTRIES,
    are_same,
    attributes_of,
    base_of,
    globals_in,
    is_same,
    make,
    new_cache,
    set_attribute,
)
from safeloader._snapshot.pickling import making
from safeloader._snapshot.pickling.fingerprints import fingerprint
from safeloader._snapshot.pickling.instances import hook_owners, process_object
from safeloader._snapshot.pickling.making import label_of
from safeloader._snapshot.pickling.stand_ins import Refusal, StandIn, refuse, resolved
from safeloader._snapshot.program.modules import find
from safeloader._snapshot.state.merging import UNMATCHED, Merge
from safeloader._snapshot.state.records import has_identity
from safeloader._snapshot.state.sections import Applied, Later, Sections
from safeloader._snapshot.state.table import (
    KEEP,
    PROCESS,
    At,
    Entry,
    Hole,
    Kind,
    Named,
    Owner,
    Record,
    Scope,
    Use,
)
from safeloader._transport import tokens
from safeloader._user_code import namespace_of

_DEEPEST = 20  # instances that are nested more deeply get their attributes afterwards
_NO_STAND_INS = {"__defaults__", "__kwdefaults__", "__annotations__", ENTRIES}
_TOO_EARLY = (
    "it is used while the dataset is being loaded, and holds a part of the dataset. Fix: use it in "
    "__getitem__, and not in __setstate__."
)
_CIRCULAR = (
    "it holds an object that cannot be pickled, which in turn refers to its holder. Fix: make it "
    "on first use, or in worker_init_fn."
)


class Overlay(Sections):
    """Makes the worker's object for each node.

    With `only_adds`, the table has come with a class or function that is sent in mid-epoch, and
    only the names that are missing are set.
    """

    def __init__(self, only_adds: bool = False) -> None:
        super().__init__()
        self.borrowed: list[tuple[object, bytes]] = []  # own large values, with their fingerprints
        self.originals: dict[Named, Any] = {}  # libraries' definitions that the user has replaced
        self.with_finalizers: list[type] = []  # the user's classes that have a `__del__`
        self._only_adds = only_adds
        self._claimed: set[int] = set()  # the ids of the own objects that stand for a node
        self._modules: dict[int, types.ModuleType] = {}  # built from the table, by their globals
        self._replaced: list[tuple[int, At | None]] = []  # records that may have stale holders

    def apply(self) -> None:
        """Set the names of each module that the worker has, or can only get from the table."""
        for name, key in self.state.modules.items():
            is_needed = name in self.state.imports or not self._node(key).shell.is_importable
            if is_needed or name in sys.modules:
                self.get([key], force=name not in sys.modules)
        for key in self.state.read:  # `__subclasses__` lists only the classes that exist
            if key in self._section_of and type(self._node(key)) is Owner:
                with contextlib.suppress(Exception):
                    self.get([key])
        self._retry()

    def add_dataset(self, held: list[Any]) -> None:
        """Set the names that refer to these objects of the dataset, which has now been loaded."""
        self._held = held
        self._retry()
        while self._replaced:
            self._update_stale_holders(*self._replaced.pop())

    def end(self) -> None:
        if self._only_adds:
            self.drop()
        super().end()
        self._replaced, self.borrowed, self.originals, self.with_finalizers = [], [], {}, []

    def _make(self, key: int, node: Any, force: bool) -> Any:
        makers = {Owner: self._owner, Named: self._named, Record: self._record, Hole: self._hole}
        return cast(Any, makers[type(node)])(key, node, force)

    # ---- Owners ----

    def _owner(self, key: int, node: Owner, force: bool) -> Any:
        if self._only_adds and node.token in tokens.copies:
            return tokens.copies[node.token]
        section = self._section_of[key]
        if node.at and not force and self._is_in_missing_module(node.at[0]):
            raise Later
        own = self.own(node.at)
        own = own.__func__ if type(own) in (staticmethod, classmethod) else own
        own = ABSENT if id(own) in self._claimed else own
        obj, is_own = self._from_shell(node, own, section, force)
        if key in self.made:  # its shell refers to it
            return self.made[key]
        self.made[key] = obj
        if node.kind is Kind.CLASS and "__del__" in node.names:
            self.with_finalizers.append(obj)
            section.version = 0
        if node.token:
            section.tokens.append((obj, node.token))
            tokens.adopt(obj, node.token)
        if is_own or node.kind is Kind.SCOPE:
            self._before[key] = _names_of(obj) if is_own and node.kind is not Kind.MODULE else {}
        if is_own and node.kind is not Kind.MODULE:
            self._claimed.add(id(obj))
            section.undos.append(functools.partial(self._put_back, obj, self._before[key]))
        # Modules refer to each other in long chains, and so may instances.
        is_imported = node.kind is Kind.SCOPE and is_own and node.shell.is_importable
        if is_imported or (node.kind is Kind.INSTANCE and self._depth > _DEEPEST):
            self._unfilled.append(functools.partial(self._fill, key, node, section))
        elif node.kind is not Kind.MODULE:
            self._fill(key, node, section)
        return obj

    def _is_in_missing_module(self, key: int) -> bool:
        """Whether this node is, or is defined in, a module that the worker has not imported."""
        node = self._node(key) if key in self._section_of else None
        if type(node) is Owner and node.kind is Kind.SCOPE:
            return bool(node.shell.is_importable and node.shell.name not in sys.modules)
        return type(node) is Owner and self._is_in_missing_module((node.at or [0])[0])

    def _put_back(self, obj: object, names: dict[str, Any]) -> None:
        self._claimed.discard(id(obj))
        now = _names_of(obj)
        for name in now.keys() | names.keys() if not self._only_adds else now.keys() - names.keys():
            if now.get(name, ABSENT) is not names.get(name, ABSENT):
                set_name(obj, name, names.get(name, ABSENT))

    def _fill(self, key: int, node: Owner, section: Applied) -> None:
        """Give an owner the trainer's names, and no others."""
        obj, before = self.made[key], self._before.get(key, {})
        for name in () if self._only_adds else before.keys() - node.names.keys():
            set_name(obj, name, ABSENT)

        def is_data(name: str) -> bool:
            entry = node.names[name]
            if type(entry) is not list or entry == KEEP:
                return False
            return entry[0] not in self._section_of or type(self._node(entry[0])) in (Record, Hole)

        for name in sorted(node.names, key=is_data):  # unpickling a value may call the code
            entry = node.names[name]
            if entry == KEEP or (self._only_adds and name in before):
                continue
            if type(entry) is list:
                self._set(obj, name, entry, section)
            elif not is_same(before.get(name, ABSENT), entry):
                set_name(obj, name, entry)
        for parent, child in node.shell[3] if node.kind is Kind.CLASS else ():
            abc.ABCMeta.register(self.get(parent, True, section), self.get(child, True, section))
        if section.version:
            section.ledger.add(obj)

    def _set(self, obj: Any, name: str, entry: Entry, section: Applied | None = None) -> None:
        """Set a name to its value, or to a stand-in that gets the value on first use."""

        def use() -> Any:
            try:
                found = resolved(self.get(entry, True, section))
            except Later:
                refuse(f"{label_of(obj)}.{name}", _TOO_EARLY if self._held is None else _CIRCULAR)
            if _names_of(obj).get(name) is value:
                set_name(obj, name, found)
            return found

        try:
            value = self.get(entry, name.endswith("defaults__"), section)
        except Later:
            self.postpone(functools.partial(self._set, obj, name, entry, section))
            value = StandIn(use)
        except Exception as error:
            value = Refusal(f"{label_of(obj)}.{name}", making.why_it_failed(error, obj, name))
            if entry[0] in self._section_of:  # or each of its holders would try again
                self.made.setdefault(entry[0], value)
        if not (name in _NO_STAND_INS and issubclass(type(value), StandIn)):
            set_name(obj, name, value)

    def _from_shell(self, node: Owner, own: Any, section: Applied, force: bool) -> tuple[Any, bool]:
        """Return the object for an owner's shell, and whether that is the worker's own."""

        def get(entry: Entry, force: bool = force) -> Any:
            return resolved(self.get(entry, force, section))

        match node.kind, node.shell:
            case Kind.SCOPE, scope:
                return self._scope(scope, own, section, force)
            case Kind.MODULE, (entry,):
                if id(scope := get(entry)) in self._modules:
                    section.version = 0
                    return self._modules[id(scope)], False
                listed = sys.modules.get(self._node(entry[0]).shell.name)
                return listed if namespace_of(listed) is scope else own, True
            case Kind.CLASS, shell:
                return _class(shell, own, get, force)
            case Kind.FUNCTION, (code, entry, cells):
                obj = _function(marshal.loads(code), get(entry), [*map(get, cells)], own)
                if obj is not own and id(obj.__globals__) in self._modules:
                    section.version = 0  # those globals last for one epoch
            case Kind.CELL, _:
                obj = own if type(own) is types.CellType else types.CellType()
            case Kind.CACHE, (wrapped, parameters):
                obj = new_cache(get(wrapped), parameters)
            case Kind.INSTANCE, (entry, seed):
                cls, seed = get(entry), [*map(get, seed)]
                obj = own if type(own) is cls else make(cls, base_of(cls) or object, seed)
        return obj, obj is own

    def _scope(self, scope: Scope, own: Any, section: Applied, force: bool) -> tuple[Any, bool]:
        if scope.is_listed and scope.name in sys.modules:
            own = namespace_of(sys.modules[scope.name])
            if not scope.is_importable:
                own.update(scope.machinery)
            return own, True
        if not scope.is_listed and type(own) is dict and own.get("__name__") == scope.name:
            return own, True
        if scope.is_listed and scope.is_importable and not force:
            raise Later
        module = making.blank_module(scope.name)  # its file is not run
        vars(module).update(scope.machinery)
        self._modules[id(vars(module))], section.version = module, 0
        section.undos.append(functools.partial(self._modules.pop, id(vars(module))))
        if scope.is_listed:
            sys.modules[scope.name] = module
            section.undos.append(functools.partial(making.unimport, scope.name))
        return vars(module), False

    # ---- Other values ----

    def _named(self, key: int, node: Named, force: bool) -> Any:
        if node.module == PROCESS:
            self._section_of[key].version = 0  # `sys.stdout`, for one, may be replaced
            return process_object(node.path)
        module, first = sys.modules.get(node.module), node.path.partition(".")[0]
        # Some packages import a submodule only when one of its names is asked for.
        is_there = first in ("", "__dict__") or first in namespace_of(module)
        if not force and (module is None or not is_there):
            raise Later
        if node in self.originals:
            return self.originals[node]
        return find(module or importlib.import_module(node.module), node.path)

    def _load(self, key: int, record: Record, force: bool) -> tuple[Any, set[int]]:
        """Unpickle a record. Return its value, and the ids of the other nodes' objects in it."""
        if (record.opens and not force) or self._inner.get(key, ()) is None:
            raise Later
        section, final = self._section_of[key], set()

        def referred(to: int) -> Any:
            final.add(id(value := self.get([to], force, section)))
            return value

        self._inner[key] = None
        try:
            value, self._inner[key] = self._load_record(record, referred, force)
        finally:
            if self._inner[key] is None:
                del self._inner[key]
        return value, final

    def _record(self, key: int, node: Record, force: bool) -> Any:
        own = self.own(node.at) if key in self.state.digests else ABSENT
        if own is not ABSENT and fingerprint(own) == self.state.digests[key]:
            return own
        try:
            value, _ = self._load(key, node, force)
        except Later:
            raise
        except Exception as error:
            why = f"unpickling it here raised {error!r}. Fix: make it in worker_init_fn."
            self._section_of[key].version = 0
            return self._if_equal(key, self.own(node.at), node.where, why)
        self._watch(key)
        self._replaced.append((key, node.at))
        return value

    def _watch(self, key: int) -> None:
        section = self._section_of[key]
        for obj in self._inner[key] if section.version else ():
            section.ledger.add(obj)

    def _update_stale_holders(self, key: int, at: At | None) -> None:
        """Give the own object that a copy has replaced the same contents, if anything holds it.

        Compiled code, for example, may have been given that object when the module was imported.
        """
        own, fresh, copy = self.own(at), [object()], self.made.get(key)
        unheld = fresh[0]  # as `own` is if only its module's former names hold it
        is_held = sys.getrefcount(own) > sys.getrefcount(unheld)
        can_update = has_identity(type(own)) and not hook_owners(type(own))
        if is_held and can_update and type(own) is type(copy) and id(own) not in self._claimed:
            Merge((), self._claimed, self._section_of[key], True).run(own, copy, True)

    def _hole(self, key: int, node: Hole, force: bool) -> Any:
        own, refusal = self.own(node.at), Refusal(node.where, node.why)
        is_alike = type(own).__name__ == node.class_name and own is not ABSENT
        if node.use is Use.OWN_IF_EQUAL and is_alike:
            return self._if_equal(key, own, node.where, node.why)
        if node.use is not Use.VARIABLE:
            holder = attributes_of(self.own(node.at[:-1])) if node.at and node.companions else {}
            is_current = all(is_same(holder.get(x), y) for x, y in node.companions.items())
            if not (node.use is Use.OWN and is_alike and is_current):
                return refusal
        if node.parts is None:
            return own if is_alike else refusal
        try:
            copy, final = self._load(key, node.parts, True)
        except Later:
            raise
        except Exception as error:
            if node.use is Use.VARIABLE:
                return own if is_alike else refusal
            why = f"unpickling its parts here raised {error!r}. Fix: make it in worker_init_fn."
            return self._if_equal(key, own, node.where, why)
        merge = Merge(final, self._claimed, self._section_of[key], node.prunes)
        result = merge.run(own, copy, in_place=not node.is_rebound)
        self._inner[key] = [merge.results.get(id(x), x) for x in self._inner[key]]
        self._watch(key)
        if lost := sorted(merge.withheld & node.needs.keys()):
            return Refusal(node.where, node.needs[lost[0]])
        return refusal if result is UNMATCHED else result

    def _if_equal(self, key: int, own: object, where: str, why: str) -> StandIn:
        """Make a stand-in for the worker's own object, which raises unless it is equal."""

        @functools.cache
        def checked() -> object:
            digest = b"" if own is ABSENT else fingerprint(own)
            if not (digest and self._compare and self._compare(key, digest)):
                refuse(where, why)
            self.borrowed.append((own, digest))
            return own

        return StandIn(checked)


def _class(shell: Any, own: Any, get: Callable[..., Any], force: bool) -> tuple[Any, bool]:
    qualname, entries, body, _ = shell
    metaclass, *bases = map(get, entries)
    metaclass = metaclass or type(bases[0])
    if type(own) is metaclass and own.__qualname__ == qualname and are_same(own.__bases__, bases):
        return own, True
    if not force and making.runs_a_librarys_code(bases):
        raise Later
    body = {name: get(entry, True) for name, entry in body.items()} | {"__qualname__": qualname}
    return making.empty_class(metaclass, qualname.rpartition(".")[2], bases, body), False


def _function(code: types.CodeType, scope: dict[str, Any], cells: list[Any], own: Any) -> Any:
    """The worker's own function if it has this code, globals and cells, or else a new one."""
    is_alike = type(own) is types.FunctionType and own.__code__ == code
    if is_alike and own.__globals__ is scope and are_same(own.__closure__ or (), cells):
        return own
    made = types.FunctionType(code, scope, None, None, tuple(cells))
    if is_alike:
        with contextlib.suppress(Exception):  # since Python 3.14, this evaluates them
            made.__annotations__ = own.__annotations__
    return made


def _names_of(obj: Any) -> dict[str, Any]:
    return globals_in(obj) if type(obj) is dict else attributes_of(obj)


def _is_submodule(scope: dict[str, Any], name: str, value: object) -> bool:
    """Whether this value, among a package's globals, is its submodule of the same name.

    Python binds such a name only when it first imports the submodule, so the name must not be
    deleted: a later import would not bring it back.
    """
    is_module = type(value) is types.ModuleType
    return is_module and vars(value).get("__name__") == f"{scope.get('__name__')}.{name}"


def set_name(obj: Any, name: str, value: Any) -> None:
    """Set or delete a name of an owner. A package keeps its submodules."""
    if type(obj) is not dict:
        set_attribute(obj, name, value)
    elif value is not ABSENT:
        obj[name] = value
    elif not _is_submodule(obj, name, obj.get(name)):
        obj.pop(name, None)
