"""Finds or makes, in a worker, the object for each node that the trainer has described.

The worker's *own* objects are those that its imports have made. It walks the trainer's nodes beside
its own objects, starting from each module's globals. At each place it asks `_resolve` for the
object that belongs there, and offers what it has:

- If its own object is of the same class, and no other node has claimed it, that object is kept.
  Its parts are then compared in the same way, and only those that differ are written. So a settings
  object gets its new values, and keeps its own lock.
- Otherwise a new object is made, and filled from the node.
- If that would import a library which worker code is not seen to use, the place gets a stand-in
  that makes the object on first use.
- If the object was not sent, or fails to load, the place gets a stand-in that raises.

Each node yields one object, so two names that share an object in the trainer share it here too.
"""

from __future__ import annotations

import abc
import contextlib
import functools
import importlib
import marshal
import pickle
import sys
import threading
import types
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from safeloader._errors import SafeLoaderWarning
from safeloader._inspection.ownership import is_user_class
from safeloader._inspection.parts import (
    ABSENT,
    CACHED_FUNCTION,
    Ledger,
    Saved,
    are_same,
    attributes_of,
    base_of,
    cache_entries,
    can_change,
    file_of,
    fill_cache,
    is_mapping,
    is_submodule,
    items_of,
    make,
    new_cache,
    seed_of,
    set_items,
)
from safeloader._snapshot.nodes import (
    UNSET,
    ClassFacts,
    FunctionFacts,
    Kind,
    LibraryRule,
    ModuleFacts,
    Node,
    Part,
    Piece,
    State,
    Unsent,
)
from safeloader._snapshot.pickling import making
from safeloader._snapshot.program.file_guard import import_again
from safeloader._snapshot.program.modules import find
from safeloader._snapshot.stand_ins import StandIn, fingerprint, refuse, value_of
from safeloader._transport import tokens
from safeloader._user_code import namespace_of

# Loads a piece. The second argument gives the object for each of its references.
LoadPiece = Callable[[Piece, list[Any]], Any]
# Pickles an own object as the trainer would. It gives the bytes, and the objects referred to.
DumpPiece = Callable[[Any], tuple[bytes, list[Any]]]
# Asks the trainer whether its large object with this key has this fingerprint.
Compare = Callable[[int, bytes], bool]


class _NeedsImport(Exception):
    """Making this object would import a module, or open a file, for which there may be no need."""


class NeedsDataset(Exception):
    """This object comes with the dataset, which has not been loaded yet."""


class LeftOut(Exception):
    """A library's object was not sent and the worker has no equivalent, so its place is skipped."""


@dataclass
class Known:
    """What this worker has learnt from comparing one section with its own objects."""

    data: bytes
    nodes: dict[int, Any]
    matches: dict[int, Any] | None = None  # the own objects that were kept, by their nodes' keys
    unsettled: list[int] = field(default_factory=list)  # keys of matches to fill in every epoch
    adopted: list[tuple[Any, int]] = field(default_factory=list)  # the matches that have tokens
    saved: list[Saved] = field(default_factory=list)  # the matches' contents, to put back
    ledger: Ledger | None = None  # tells whether those contents have changed
    is_equal: bool = False  # for a library's name: whether its value was the trainer's


NO_RULE = LibraryRule()
known_sections: dict[object, Known] = {}  # by a module's name, or a library's name


class Resolver:
    """Resolves the nodes of one state, and records what `Update` needs to undo that.

    With `only_add`, the worker already has an earlier state, and may have changed it. Then nothing
    is overwritten, and only missing names are added. Only `lru_cache` functions start afresh.
    """

    def __init__(
        self,
        state: State,
        load: LoadPiece,
        dump: DumpPiece,
        compare: Compare | None,
        only_add: bool,
    ) -> None:
        self._state, self._load, self._dump, self._compare = state, load, dump, compare
        self._only_add = only_add
        self._lock = threading.RLock()  # fetch threads may use stand-ins at the same time
        # The nodes of libraries, of the user's modules, and of the loose section. If several
        # describe the same object, the first counts.
        self._tables: tuple[dict[int, Any], ...] = {}, {}, pickle.loads(state.loose)
        self._opened: dict[Any, Known] = {}
        self._applied: set[object] = set()  # the sections that have been applied, by name
        self._made: dict[int, Any] = {}  # the object for each node that has been resolved
        self._kept: dict[int, Any] = {}  # the part of `_made` that the worker already had
        self._claimed: set[int] = set()  # the ids of own objects that stand for a node
        self._unsettled: set[int] = set()  # the nodes to fill again even if nothing changes
        self._saved: dict[int, Saved] = {}  # by the key of the node
        self._written: dict[int, set[Any]] = {}  # for a library's objects: the keys that were set
        self._awaited = set(state.held)  # the nodes whose objects will come with the dataset
        self._unfinished: set[int] = set()  # the nodes that refer to an awaited object
        self._holders: dict[int, list[Any]] = {}  # for each stand-in's id, the objects that hold it
        self._stale: set[int] = set()  # the unsent nodes for which the own object will not do
        self._borrowed: list[tuple[Any, bytes]] = []  # large own objects that are in use
        self._originals: dict[tuple[str, str], Any] = {}  # what was in libraries' replaced names
        self._place: tuple[object, str] = None, ""  # the attribute that is being filled
        self._rule = NO_RULE  # of the library's name that is being applied
        self._restored: set[int] = set()  # the library nodes that worker code may change

    # ---- Sections ----

    def _open(self, name: Any) -> Known:
        """Load the nodes of a section, given the name of a user's module or a `LibraryName`.

        What an earlier epoch has learnt about the section is used again if its bytes are the same.
        The exceptions are a section with objects that come with the dataset, and a library's name
        that is restored after each epoch.
        """
        if name not in self._opened:
            is_users = type(name) is str
            data = self._state.modules[name] if is_users else self._state.libraries[name][0]
            known = known_sections.get(name)
            if known is None or known.data != data or self._only_add:
                known = Known(data, pickle.loads(data))
            elif not self._awaited.isdisjoint(known.nodes) or (
                not is_users and self._state.libraries[name][1].restore
            ):
                known = Known(data, known.nodes)
            self._opened[name] = known
            self._tables[is_users].update(known.nodes)
        return self._opened[name]

    def _node(self, key: int) -> Node:
        libraries, modules, loose = self._tables
        return Node._make(libraries.get(key) or modules.get(key) or loose[key])

    def _root(self, name: object) -> Part:
        """The part for a module's globals, or for the value of a library's name."""
        return Node._make(self._open(name).nodes[0]).seed[0]

    def _facts(self, name: str) -> ModuleFacts:
        return ModuleFacts._make(self._node(self._root(name)[0]).info)

    def _namespace_of(self, name: str, force: bool) -> Any:
        """Return the user's module of this name, updated to the trainer's state.

        A missing module is imported or, if that is impossible, built from its nodes. Without
        `force`, this raises `_NeedsImport` in place of importing.
        """
        if name not in sys.modules and self._facts(name).importable:
            if not force:
                raise _NeedsImport
            import_again(name)  # if that fails it is built, like a notebook's module
        self._applied.add(name)
        return self._resolve(self._root(name), sys.modules.get(name, ABSENT), False)

    def _warn_unless(self, is_fine: bool) -> None:
        """Unless `is_fine`, give the warnings of the library's name that is being applied."""
        for text, filename, lineno in () if is_fine else self._rule.notices:
            warnings.warn_explicit(text, SafeLoaderWarning, filename, lineno)

    # ---- One place ----

    def _resolve(self, part: Part, own: Any, force: bool) -> Any:
        """Return the worker's object for a part, which is `own` if that can be kept.

        `own` is what the worker has at this place now, or `ABSENT`. If making the object would take
        an import, this raises `_NeedsImport`, unless `force` is set or worker code reads the
        object. If making it fails, the result is a stand-in that raises on use, though inside a
        library the worker's own object stays. `nodes.py` lists the forms of a part.
        """
        if type(part) is not list:
            if type(part) is dict:
                ((number, file),) = part.items()
                return own if file_of(own) == file else number
            return own if is_same(own, part) else part
        key = part[0]
        force = force or key in self._state.read
        if len(part) > 1 and key not in self._made:
            self._open(part[1])
            if part[1] not in sys.modules:
                self._namespace_of(part[1], force)
            own = namespace_of(sys.modules.get(part[1])).get(part[2], own)
        if key in self._made:
            return self._made[key]
        if key in self._awaited:
            raise NeedsDataset
        node, place = self._node(key), self._place
        # An own object can stand for only one node, unless it is a listed module or a constant.
        if id(own) in self._claimed or type(own) is StandIn:
            is_module = node.kind == Kind.NAMESPACE and ModuleFacts._make(node.info).listed
            own = own if is_module or node.kind == Kind.CONSTANT else ABSENT
        try:
            return self._made.setdefault(key, _MAKERS[node.kind](self, key, node, own, force))
        except (_NeedsImport, NeedsDataset, LeftOut):
            raise
        except Exception as error:
            self._kept.pop(key, None)
            what, why = making.name_of(*place), making.why_it_failed(error, node, *place)
            self._warn_unless(False)
            failed = own if node.in_library and own is not ABSENT else _refusing(what, why)
            self._made[key] = failed
            return failed

    def _at(self, key: int, part: Part, own: Any, force: bool) -> Any:
        """Resolve a part of the object with this key, or return a stand-in that does so later."""
        place = self._place
        try:
            value = self._resolve(part, own, force)
        except NeedsDataset:
            self._unfinished.add(key)
            value = self._lazily(functools.partial(self._make_now, part, own, place))
        except _NeedsImport:
            value = self._lazily(functools.partial(self._make_now, part, own, place))
        if type(part) is list and part[0] not in self._kept:
            self._unsettled.add(key)
        if type(value) is StandIn:
            self._holders.setdefault(id(value), []).append(self._made[key])
        return value

    def _make_now(self, part: Part, own: object, place: tuple[object, str]) -> Any:
        """Resolve a part whose stand-in is being used, even if that takes an import.

        The use may come while the dataset is being unpickled, so this does not wait for the
        dataset's objects either.
        """
        awaited, self._awaited, self._place = self._awaited, set(), place
        try:
            value = self._resolve(part, own, True)
        finally:
            self._awaited = awaited
        return value_of(value) if type(value) is StandIn else value

    def _lazily(self, find_value: Callable[[], Any]) -> StandIn:
        """Make a stand-in that calls `find_value` on first use.

        The value then replaces the stand-in in each object that is known to hold it.
        """
        found: list[Any] = []

        def find_once() -> Any:
            with self._lock:
                if not found:
                    found.append(find_value())
                    for holder in self._holders.pop(id(stand_in), ()):
                        making.replace_in(holder, stand_in, found[0])
            return found[0]

        stand_in = StandIn(find_once)
        return stand_in

    def _is_kept(self, part: Part) -> bool:
        """Whether a part is a plain value, or has resolved to an object that the worker had."""
        return type(part) is not list or part[0] in self._kept

    # ---- Each kind of node ----
    #
    # `_MAKERS` has a method for each `Kind`. It returns the object for the node with this key, and
    # `own` and `force` mean what they do in `_resolve`.

    def _named(self, key: int, node: Node, own: Any, force: bool) -> Any:
        """Look up a library's object by its module and path.

        If this update has replaced that name, the result is the original and not the replacement.
        """
        module, path = node.info
        # Some packages import a submodule only when one of its names is asked for.
        loaded, first = sys.modules.get(module), path.partition(".")[0]
        if not force and (loaded is None or (first and first not in namespace_of(loaded))):
            raise _NeedsImport
        value = self._originals.get((module, path), ABSENT)
        if value is ABSENT:
            value = find(sys.modules.get(module) or importlib.import_module(module), path)
        if not path.startswith("PROCESS."):  # `sys.stdout`, for one, may be replaced
            self._kept[key] = value
        return value

    def _module(self, key: int, node: Node, own: Any, force: bool) -> Any:
        if node.seed:
            return self._resolve(node.seed[0], own, force)
        module = sys.modules.get(node.info) or self._namespace_of(node.info, force)
        if self._facts(node.info).importable:
            self._kept[key] = module
        return module

    def _globals(self, key: int, node: Node, own: Any, force: bool) -> Any:
        return namespace_of(self._resolve(node.seed[0], ABSENT, force))

    def _namespace(self, key: int, node: Node, own: Any, force: bool) -> Any:
        """Fill the globals of a user's module, in a blank module if the worker has none."""
        facts = ModuleFacts._make(node.info)
        is_own = issubclass(type(own), (dict, types.ModuleType))
        if not is_own:
            own = making.blank_module(facts.name)
            if facts.listed:
                sys.modules[facts.name] = own
                making.at_epochs_end(making.unimport, facts.name)
        if not (is_own and facts.importable) and type(own) is not dict:
            namespace_of(own).update(facts.machinery)
        return self._start(key, node, own, is_own, False)

    def _class(self, key: int, node: Node, own: Any, force: bool) -> Any:
        """Keep the worker's class if its name, metaclass and bases match, or else make a class."""
        facts = ClassFacts._make(node.info)
        if self._only_add and facts.token in tokens.copies:
            return tokens.copies[facts.token]
        is_own = issubclass(type(own), type) and own.__qualname__ == facts.body["__qualname__"]
        seed, is_own = self._seed(node, [type(own), *own.__bases__] if is_own else None, force)
        if key in self._made:  # one of its bases refers to it
            return self._made[key]
        if not is_own:
            if not force and making.runs_a_librarys_code(seed):
                raise _NeedsImport
            body = {name: self._resolve(part, ABSENT, True) for name, part in facts.body.items()}
            if key in self._made:
                return self._made[key]
            own = making.empty_class(seed[0], facts.name, seed[1:], body)
        if facts.token:
            tokens.adopt(own, facts.token)
        self._start(key, node, own, is_own, False)
        related = [self._resolve(part, ABSENT, True) for part in node.items]
        for parent, child in zip(related[::2], related[1::2], strict=True):
            abc.ABCMeta.register(parent, child)
        return own

    def _function(self, key: int, node: Node, own: Any, force: bool) -> Any:
        """Keep the worker's function if its code, globals and cells match, or else make one."""
        facts = FunctionFacts._make(node.info)
        if self._only_add and facts.token in tokens.copies:
            return tokens.copies[facts.token]
        code = marshal.loads(facts.code)
        is_own = type(own) is types.FunctionType and own.__code__ == code
        scope = self._resolve(node.seed[0], own.__globals__ if is_own else ABSENT, force)
        scope = scope if type(scope) is dict else namespace_of(scope)
        cells = [*(own.__closure__ or ())] if is_own and own.__globals__ is scope else None
        cells, is_own = self._seed(node._replace(seed=node.seed[1:]), cells, force)
        if key in self._made:  # it is in its own closure
            return self._made[key]
        if not is_own:
            own = types.FunctionType(code, scope, None, None, tuple(cells))
        if facts.token:
            tokens.adopt(own, facts.token)
        self._start(key, node, own, is_own, force)
        if facts.annotations and not is_own:
            with contextlib.suppress(Exception):
                own.__annotations__ = self._resolve(facts.annotations, ABSENT, False)
        return own

    def _cache(self, key: int, node: Node, own: Any, force: bool) -> Any:
        """Return an `lru_cache` function that has the trainer's entries and attributes.

        If there are no entries to add, or with `only_add`, the worker's own is cleared and kept.
        """
        is_own = type(own) is CACHED_FUNCTION and own.cache_parameters() == node.info
        (wrapped,), is_own = self._seed(node, [own.__wrapped__] if is_own else None, force)
        if key in self._made:
            return self._made[key]
        if is_own and (self._only_add or not node.items):
            cache = self._made[key] = own
            own.cache_clear()
            making.at_epochs_end(own.cache_clear)
        else:
            cache = self._made[key] = new_cache(wrapped, node.info)
            self._fill_cache(key, node, cache_entries(own) if is_own else [], force)
        for name, part in node.attributes.items():
            before = vars(own).get(name, ABSENT) if is_own else ABSENT
            making.at_epochs_end(making.set_in, cache, name, before, False)
            making.set_in(cache, name, self._at(key, part, before, force), False)
        return cache

    def _fill_cache(self, key: int, node: Node, own: list[Any], force: bool) -> None:
        """Give a new cache the trainer's entries. Calls compute again any entry that is skipped.

        The node has three items for each entry: its arguments, keyword arguments and result.
        """
        entries = []
        for at in range(0, len(node.items), 3):
            parts, result = node.items[at : at + 3], node.items[at + 2]
            if type(result) is list and result[0] in self._state.dropped:
                continue
            offered = own[at // 3] if at // 3 < len(own) else [ABSENT] * 3
            args, kwargs, result = (
                self._at(key, *x, force) for x in zip(parts, offered, strict=True)
            )
            if type(args) is tuple and StandIn not in map(type, (kwargs, *args)):
                entries.append((args, kwargs, result))
        fill_cache(self._made[key], entries)

    def _instance(self, key: int, node: Node, own: Any, force: bool) -> Any:
        """Keep the worker's instance if its class and seed match, or else make an instance.

        If the trainer has also sent the instance as a pickle, that is loaded instead, unless the
        worker's own instance matches and has usable handles.
        """
        cls = self._resolve(node.seed[0], type(own), force)
        if key in self._made:  # its class holds it, as an enum holds its members
            return self._made[key]
        base: Any = base_of(value_of(cls) if type(cls) is StandIn else cls)
        offered = seed_of(own, base) if type(own) is cls and id(own) not in self._claimed else None
        if base is frozenset and offered and _have_same_members(offered, node.seed[1:]):
            node = node._replace(seed=[node.seed[0], *offered])  # the order differs by process
        seed, is_own = self._seed(node._replace(seed=node.seed[1:]), offered, force)
        if key in self._made:
            return self._made[key]
        has_handles = self._keeps_handles(node, attributes_of(own) if is_own else {})
        piece = self._state.pieces.get(key) if node.info else None
        if type(piece) is Piece and not (is_own and has_handles):
            return self._piece(piece, ABSENT, force)  # its own pickle hooks deal with the handles
        obj = own if is_own else make(cls, base, seed)
        return self._start(key, node, obj, is_own, force and not is_user_class(cls))

    def _keeps_handles(self, node: Node, own: dict[str, Any]) -> bool:
        """Whether the worker's own object has a usable replacement for each unsent attribute."""
        is_fit = True
        for name, part in node.attributes.items():
            unsent = self._state.pieces.get(part[0]) if type(part) is list else None
            if type(unsent) is Unsent and not unsent.is_large:
                if not all(is_same(own.get(x), value) for x, value in unsent.companions.items()):
                    self._stale.add(part[0])
                is_fit &= self._will_do(part[0], unsent, own.get(name, ABSENT))
        return is_fit

    def _constant(self, key: int, node: Node, own: Any, force: bool) -> Any:
        """Return an object that never changes, such as a path: the worker's own if it is equal."""
        value = self._piece(node.info, own, force)
        if value is own and all(map(self._is_kept, node.info.references)):
            self._kept[key] = own
        return value

    def _apart(self, key: int, node: Node, own: Any, force: bool) -> Any:
        """Return the object for a node that the trainer has set apart, and not described.

        If the object was sent, it comes from its piece. Otherwise the worker's own object takes its
        place if that is safe, and a stand-in that raises if it is not. A large own object is
        compared with the trainer's on first use.
        """
        entry = self._state.pieces.get(key)
        if type(entry) is Piece:
            return self._piece(entry, own, force)
        if entry is None:
            return _refusing(
                "A part of the dataset", "it is used while the dataset is being loaded."
            )
        assert type(entry) is Unsent
        is_alike = own is not ABSENT and type(own).__name__ == entry.class_name
        self._warn_unless(is_alike)
        if node.in_library and own is ABSENT:
            if self._rule is NO_RULE:  # it is in something of a library's that the user holds
                return _refusing(entry.where, entry.why)
            raise LeftOut
        if entry.is_large and is_alike and not node.in_library:
            return self._lazily(functools.partial(self._own_if_equal, key, entry, own))
        if self._will_do(key, entry, own):
            making.apply_settings(own, entry.settings)
        elif not node.in_library:
            return _refusing(entry.where, entry.why)
        self._claimed.add(id(own))
        return own

    def _will_do(self, key: int, unsent: Unsent, own: object) -> bool:
        """Whether the worker's own object can replace the trainer's, which cannot be pickled.

        Their classes must have the same name, and there must be no sign that the trainer has put
        another object in that place since the import.
        """
        is_alike = own is not ABSENT and type(own).__name__ == unsent.class_name
        return is_alike and not unsent.replaced and key not in self._stale

    def _own_if_equal(self, key: int, unsent: Unsent, own: object) -> object:
        """Return the worker's large object if it equals the trainer's unsent one, or else raise.

        If the trainer cannot be asked, they count as equal unless its source may have replaced the
        object. The fingerprint is kept, so that `undo` can tell if worker code changes the object.
        """
        digest = fingerprint(own)
        if not (self._compare(key, digest) if self._compare else not unsent.replaced):
            refuse(unsent.where, unsent.why)
        self._borrowed.append((own, digest))
        return own

    def _piece(self, piece: Piece, own: Any, force: bool) -> Any:
        """Return the worker's own object if it pickles to this piece, or else load the piece."""
        data: bytes | None = None
        offered: list[Any] = []
        if own is not ABSENT and piece.comparable:
            with contextlib.suppress(Exception):
                data, offered = self._dump(own)
        is_own = data == piece.data
        if not (is_own or force) and (
            piece.opens or any(x not in sys.modules for x in piece.modules)
        ):
            raise _NeedsImport
        references = Node(0, None, piece.references, [], {}, False)
        objects, is_own = self._seed(references, offered if is_own else None, force)
        if is_own:
            self._claimed.add(id(own))
            return own
        return self._load(piece, [value_of(x) if type(x) is StandIn else x for x in objects])

    def _seed(self, node: Node, offered: list[Any] | None, force: bool) -> tuple[list[Any], bool]:
        """Resolve a node's seed. Return it, and whether it is the very objects in `offered`.

        `offered` is the seed of the worker's own object, if there is such an object. A seed cannot
        be changed, so that object can be kept only if the answer is True.
        """
        fits = offered is not None and len(offered) == len(node.seed)
        own = offered if offered and fits else [ABSENT] * len(node.seed)
        seed = [self._resolve(part, each, force) for part, each in zip(node.seed, own, strict=True)]
        return seed, fits and are_same(seed, own)

    # ---- Filling an object ----

    def _start(self, key: int, node: Node, obj: Any, is_own: bool, force: bool) -> Any:
        """Record `obj` as the object for a node, and then give it the node's items and attributes.

        It is recorded first, so that a part which refers back to it finds it.
        """
        self._made[key] = obj
        if is_own:
            self._claimed.add(id(obj))
            if all(map(self._is_kept, node.seed)):
                self._kept[key] = obj
        if can_change(obj) and not (self._only_add and is_own and node.kind != Kind.NAMESPACE):
            self._fill(key, node, obj, is_own, force)
        return obj

    def _fill(self, key: int, node: Node, obj: Any, is_own: bool, force: bool) -> None:
        """Give an object the items and attributes of its node. An own object is saved first."""
        if node.kind == Kind.CACHE:
            return self._fill_cache(key, node, [], force)
        if is_own and key not in self._saved and not self._only_add:
            self._saved[key] = Saved(obj)
            if node.in_library and self._rule.restore:
                self._restored.add(key)
        saved = self._saved.get(key)
        before = saved.attributes if saved else {}
        if saved and node.kind == Kind.NAMESPACE and type(obj) is dict:
            before = dict(zip(saved.items[::2], saved.items[1::2], strict=True))
        self._fill_attributes(key, node, obj, before, force)
        if node.kind == Kind.INSTANCE and (node.items or (saved and saved.items)):
            own = saved.items if saved else []
            fill = self._entries if is_mapping(obj) else self._members
            items = [*fill(key, node, obj, own, force)]
            if not are_same(items, items_of(obj)):
                self._note_written(key, node, items[::2] if is_mapping(obj) else [])
                set_items(obj, items)

    def _fill_attributes(
        self, key: int, node: Node, obj: Any, own: dict[str, Any], force: bool
    ) -> None:
        """Set the attributes that differ from the node's, and delete any that the node lacks.

        `own` has the attributes from before the update. Nothing is deleted from a library's object.
        """
        is_scope = node.kind == Kind.NAMESPACE
        now = making.attributes_in(obj, is_scope)
        resets = self._state.resets.get(key, {})
        for name in self._in_order(node):
            part, before = node.attributes[name], own.get(name, ABSENT)
            self._place = obj, name
            if self._only_add and key in self._kept and name in now:
                continue
            # Worker code is to set this name on first use. So it keeps the value that the worker's
            # import gave it, or else gets its value from before the first use.
            if name in resets:
                unused = ABSENT if resets[name] is UNSET else resets[name]
                is_imported = key in self._saved and not (is_scope and not node.info[2])
                value = before if is_imported else unused
                self._unsettled.add(key)
            elif type(part) is not list:
                value = self._resolve(part, before, False)
            elif node.kind == Kind.CLASS and making.is_managed(obj, name, before):
                continue
            else:
                try:
                    value = self._at(key, part, before, force or name.endswith("defaults__"))
                except LeftOut:
                    continue
                if (
                    type(value) is StandIn
                    and type(obj) is types.FunctionType
                    and name.startswith("__")
                ):
                    continue  # `__defaults__` cannot be a stand-in; it is set with the dataset
            if value is not now.get(name, ABSENT):
                self._note_written(key, node, [name])
                making.set_in(obj, name, value, is_scope)
        for name in (
            () if node.in_library or self._only_add else now.keys() - node.attributes.keys()
        ):
            if not (is_submodule(obj, name, now[name]) or making.is_managed(obj, name, now[name])):
                self._note_written(key, node, [name])
                making.set_in(obj, name, ABSENT, is_scope)

    def _in_order(self, node: Node) -> list[str]:
        """The names of a node's attributes, in the order in which to set them.

        In a class or a module, code comes before data, since making a value may call that code.
        """
        if node.kind not in (Kind.CLASS, Kind.NAMESPACE):
            return [*node.attributes]

        def is_data(name: str) -> bool:
            part = node.attributes[name]
            is_here = type(part) is list and len(part) == 1
            return is_here and self._node(part[0]).kind in (Kind.INSTANCE, Kind.APART)

        return sorted(node.attributes, key=is_data)

    def _entries(
        self, key: int, node: Node, obj: Any, own: list[Any], force: bool
    ) -> Iterator[Any]:
        """Yield the keys and values that a mapping is to have, alternating.

        A library's mapping also keeps the entries that only the worker has, unless its rule has
        `deletes`.
        """
        before = dict(zip(own[::2], own[1::2], strict=True))
        own_keys = {each: each for each in before}
        for at in range(0, len(node.items), 2):
            name, part = node.items[at : at + 2]
            try:
                offered = own[at] if at < len(own) and type(name) is list else ABSENT
                name = self._resolve(name, offered, not node.in_library or self._rule.is_set_up)
                name = own_keys.get(name, name) if type(node.items[at]) is not list else name
                mine = before.pop(name, ABSENT)
                if mine is ABSENT and self._is_left_out(key, node, obj, part):
                    continue
                yield from (name, self._at(key, part, mine, force))
            except (NeedsDataset, _NeedsImport, LeftOut) as wait:
                self._unsettled.add(key)
                self._unfinished.update([key] if type(wait) is NeedsDataset else [])
        if node.in_library and not self._rule.deletes:
            yield from (each for entry in before.items() for each in entry)

    def _members(
        self, key: int, node: Node, obj: Any, own: list[Any], force: bool
    ) -> Iterator[Any]:
        """Yield the members that a list, a deque or a set is to have."""
        is_set = issubclass(type(obj), set)
        if is_set and _have_same_members(own, node.items):
            yield from own  # in the order that they have here
            return
        for at, part in enumerate(node.items):
            mine = own[at] if at < len(own) and not is_set else ABSENT
            with contextlib.suppress(LeftOut):
                if mine is not ABSENT or not self._is_left_out(key, node, obj, part):
                    value = self._at(key, part, mine, force or is_set)
                    yield from (
                        () if is_set and key in self._unfinished and self._awaited else [value]
                    )

    def _is_left_out(self, key: int, node: Node, obj: Any, part: Part) -> bool:
        """Whether to skip an item of the trainer's container, since the worker will add its own.

        This holds for a cache's entry that worker code makes again, and for a library's entry from
        a module that the worker has not imported yet.
        """
        if type(part) is not list:
            return False
        self._unsettled.add(key)
        if part[0] in self._state.dropped:
            return True
        # A library's module registers itself when it is imported, and a second time would fail.
        entry = self._node(part[0]) if len(part) == 1 else None
        is_librarys = node.in_library and entry is not None and entry.kind == Kind.NAMED
        return bool(
            is_librarys and entry and not self._rule.is_set_up and entry.info[0] not in sys.modules
        )

    def _note_written(self, key: int, node: Node, names: list[Any]) -> None:
        """Record that an object was changed and, if it is a library's, which names or keys."""
        self._unsettled.add(key)
        if node.in_library:
            self._written.setdefault(key, set()).update(names)


_MAKERS: dict[int, Callable[[Resolver, int, Node, Any, bool], Any]] = {
    Kind.NAMED: Resolver._named,
    Kind.MODULE: Resolver._module,
    Kind.GLOBALS: Resolver._globals,
    Kind.NAMESPACE: Resolver._namespace,
    Kind.CLASS: Resolver._class,
    Kind.FUNCTION: Resolver._function,
    Kind.CACHE: Resolver._cache,
    Kind.INSTANCE: Resolver._instance,
    Kind.CONSTANT: Resolver._constant,
    Kind.APART: Resolver._apart,
}


def is_same(own: object, value: object) -> bool:
    """Whether an own object has a plain value's exact type and value.

    This is stricter than `==`: 1 differs from True, and 0.0 from -0.0.
    """
    if type(own) is not type(value):
        return False
    if type(value) not in (tuple, float, complex):
        return own == value
    try:
        return marshal.dumps(own, 2) == marshal.dumps(value, 2)  # type: ignore[arg-type]
    except ValueError:
        return False


def _have_same_members(own: list[Any], parts: list[Part]) -> bool:
    """Whether a set's members are just these plain values, in any order."""
    is_plain = {list, dict}.isdisjoint(map(type, parts))
    return is_plain and {(type(x), x) for x in own} == {(type(x), x) for x in parts}


def _refusing(where: str, why: str) -> StandIn:
    """Make a stand-in for which every use raises an error that says where and why."""
    return StandIn(functools.partial(refuse, where, why))
