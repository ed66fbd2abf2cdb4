"""Captures the trainer's state for one epoch. `__init__.py` says how that fits in.

`Capture` describes each of the user's modules and each watched name in a library, or takes its
section from an earlier epoch if nothing in it has changed. It then goes through the objects that
the sections have set apart, and decides for each:

    small, and can be pickled                      it is sent
    large, and worker code reads it                it is sent
    large, and worker code may compute its name    it is sent if it is of moderate size
    anything else                                  an `Unsent` says where it is, and why it stayed
"""

from __future__ import annotations

import collections
import contextlib
import math
import pickle
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from safeloader._inspection.graph import ATOMS, can_be_typed
from safeloader._inspection.ownership import is_user_class
from safeloader._inspection.parts import (
    CACHED_FUNCTION,
    attributes_of,
    base_of,
    has_identity,
)
from safeloader._snapshot import first_use
from safeloader._snapshot.arrays.buffers import Arrays
from safeloader._snapshot.describing import SMALL, Apart, Describer, Path, Section, Verdict
from safeloader._snapshot.first_use import FirstUse
from safeloader._snapshot.libraries import (
    Libraries,
    Place,
    done_flags_of,
    is_done_flag,
    lost_call,
    methods_behind_done_flags,
)
from safeloader._snapshot.nodes import (
    LibraryName,
    LibraryRule,
    Part,
    Piece,
    State,
    Unsent,
)
from safeloader._snapshot.pickling.training import training_kind
from safeloader._snapshot.pieces import Pickled, PiecePacker, TooLarge
from safeloader._snapshot.program.advice import sounds_like_setup
from safeloader._snapshot.program.modules import ModuleIndex, ModuleInfo
from safeloader._snapshot.reach import Reach
from safeloader._snapshot.stand_ins import fingerprint, is_comparable_iterator
from safeloader._transport import forks

_MODERATE_BYTES = 16 << 20
_SMALL_IN_A_LIBRARY = 10 * SMALL
_SETTINGS_DEPTH = 3
_NOWHERE = Path(None, None, "", False, False)
_NOT_READ = (
    "it is large or belongs to training, no code that workers were seen to run reads it, and the "
    "worker's own differs. Fix: store it on the dataset, or name it in __getitem__."
)
_UNPICKLABLE = (
    "it cannot be pickled ({}). Fix: make it on first use, in worker_init_fn, or at the top level "
    "of a module that workers import."
)

# The sections of earlier epochs, by a module's name or a library's place, with what they describe.
_sections: dict[object, tuple[object, Section]] = {}
forks.in_child(_sections.clear)  # their tokens are the parent's


class Capture:
    """The trainer's state at this moment, for workers that get one dataset.

    Args:
        reach: What workers get to from the dataset.
        held: The objects in the dataset's pickle, by their ids.
        arrays: Collects the state's arrays.
        first_span: How many spans of memory the dataset has. Those of the state follow them.
    """

    def __init__(
        self,
        modules: ModuleIndex,
        reach: Reach,
        held: Mapping[int, Any],
        arrays: Arrays,
        first_span: int,
    ) -> None:
        self._first_span = first_span
        self.at_start: list[object] = []
        # The name and bytes of each large value that is sent.
        self.sizes: list[tuple[str, int]] = []
        # Each unsent object that workers read, and whether they will have no replacement for it.
        self.unsent: list[tuple[object, bool]] = []
        self.kept = Kept()
        self._modules, self._reach, self._held, self._arrays = modules, reach, held, arrays
        self._packer = PiecePacker(modules, held, arrays.copies_devices)
        self._loose = Describer(modules, self._packer, held=held)
        self._pieces: dict[int, Piece | Unsent] = {}
        self._resets: dict[int, dict[str, Any]] = collections.defaultdict(dict)
        self._dropped: set[int] = set()
        self._of_modules: dict[str, Section] = {}
        self._of_places: dict[Place, Section] = {}
        self._libraries = Libraries(modules, reach)
        self.warnings = self._libraries.warnings

    def part(self, value: object) -> Part:
        """Describe a value that may belong to no module, such as a lambda in the dataset."""
        return self._loose.part(value, _NOWHERE)

    def finish(self, imports: Iterable[str]) -> tuple[State, list[object], list[object]]:
        """Return the state, the objects that `State.held` lists, and the definitions with tokens.

        `imports` names the libraries that the dataset's own pickle needs.
        """
        calls = []
        for name, function, arguments in self._libraries.registrations:
            self._reach.add(arguments)
            calls.append((name, self.part(function), [*map(self.part, arguments)]))
        # A worker lists only the subclasses that exist there.
        if "__subclasses__" in self._reach.names:
            classes = [x for x in self._reach.certain.values() if issubclass(type(x), type)]
            calls += [
                (x.__name__, self.part(id), [self.part(x)]) for x in classes if is_user_class(x)
            ]
        self._describe_libraries()
        self._decide_all()
        sections = [*self._of_modules.values(), self._loose.finish()]
        held = {
            key: section.objects[key]
            for section in sections
            for key in section.objects.keys() & self._held.keys()
            if has_identity(section.objects[key])
        }
        apart = (each.obj for section in sections for each in section.apart)
        held |= {id(obj): obj for obj in apart if id(obj) in self._held}
        for section in self._of_places.values():
            for key in section.objects.keys() & held.keys():
                del held[key]  # a library keeps its own
        users = [x for x in sorted(self._reach.user_modules) if x in self._of_modules]
        state = State(
            modules={name: section.data for name, section in self._of_modules.items()},
            libraries=dict(self._library_entries()),
            loose=sections[-1].data,
            pieces=self._pieces,
            read={*self._reach.certain},
            imports=[*imports, *(x for x in users if self._module(x).imported)],
            resets=dict(self._resets),
            dropped=self._dropped,
            held=[*held],
            calls=calls,
        )
        sections += self._of_places.values()
        return state, [*held.values()], [x for section in sections for x in section.definitions]

    # ---- Sections ----

    def _module(self, name: str) -> ModuleInfo:
        return self._modules.named(name) or self._modules.main

    def _describe_modules(self) -> None:
        """Describe the user's modules that have a file, and any other that is referred to."""
        names = [x.name for x in self._modules.all_users() if x.file or x is self._modules.main]
        names += [*self._reach.user_modules, *self._loose.section.modules]
        names += [name for section in self._of_places.values() for name in section.modules]
        for name in names:  # grows
            if name not in self._of_modules and name in sys.modules:
                self._of_modules[name] = section = self._module_section(self._module(name))
                names += section.modules

    def _module_section(self, module: ModuleInfo) -> Section:
        """Describe one of the user's modules, or reuse its earlier section if it is unchanged."""
        namespace, section = _sections.get(module.name, (None, None))
        if section and namespace is module.namespace and section.is_current():
            return section
        describer = Describer(self._modules, self._packer, module, held=self._held)
        describer.set_root(describer.namespace(module))
        section = describer.finish()
        _sections.pop(module.name, None)
        # A kept section keeps its objects alive, which must not outlast a `del model`.
        is_heavy = any(
            id(each.obj) in self._held or (each.verdict is Verdict.LARGE and _is_bulk(each.obj))
            for each in section.apart
        )
        if not is_heavy and module is not self._modules.main:
            section.watch()
            _sections[module.name] = module.namespace, section
        return section

    def _describe_libraries(self) -> None:
        """Describe the value of each watched name in a library, reusing unchanged sections."""
        for place, watch in self._libraries.watched.items():
            value, section = _sections.get(place, (None, None))
            if not (section and value is place.value and section.is_current()):
                value = place.value
                describer = Describer(self._modules, self._packer, limit=_SMALL_IN_A_LIBRARY)
                part = describer.part(value, Path(None, place.owner, place.name, True, True))
                describer.set_root(part)
                section = describer.finish()
                section.watch()
                _sections[place] = value, section
            self._of_places[place] = section
            if watch.is_named:
                self._reach.certain[id(value)] = value
            # The library may call whatever the user has put into it.
            own = [x for _, _, x in section.elsewhere] + section.definitions
            self._reach.add(x for x in own if not self._modules.is_library(x) or x is value)
        for place in [x for x in _sections if type(x) is Place and x not in self._of_places]:
            if place.value is not _sections[place][0]:  # such as a patch that has been undone
                del _sections[place]

    def _library_entries(self) -> Iterator[tuple[LibraryName, tuple[bytes, LibraryRule]]]:
        """Yield each watched name's address, with its section and the rule that workers apply."""
        for place, section in self._of_places.items():
            watch = self._libraries.watched[place]
            is_flag = not watch.is_named and is_done_flag(place)
            lacks = any(type(self._pieces.get(id(x.obj))) is Unsent for x in section.apart)
            notices = self._libraries.notices(place, is_flag) if lacks or is_flag else ()
            rule = LibraryRule(
                watch.keep_own or is_flag, watch.restore, watch.is_set_up, watch.deletes, notices
            )
            yield place.address, (section.data, rule)

    # ---- What is set apart ----

    def _decide_all(self) -> None:
        """Send or withhold each object that the sections have set apart.

        This takes several rounds. An object that is sent may bring more code, and that code may
        read further objects, which raises their size limits.
        """
        waiting: dict[int, tuple[Apart, str | None]] = {}  # with its error, if it has failed
        seen: set[int] = set()
        tried: dict[int, float] = {}  # the limit of the last attempt
        while True:
            self._reach.add_possible()
            self._describe_modules()
            sections = *self._of_places.values(), *self._of_modules.values(), self._loose.section
            for each in (each for section in sections for each in section.apart):
                if id(each.obj) not in seen:
                    seen.add(id(each.obj))
                    if id(each.obj) not in self._held or each.path.in_library:
                        waiting[id(each.obj)] = each, None
            due = [(x, self._limit(x)) for x, _ in waiting.values()]
            due = [
                (x, limit)
                for x, limit in due
                if limit > tried.get(id(x.obj), 0 if x.verdict is Verdict.SPARE else -1)
            ]
            if not due:
                break
            for each, limit in due:
                tried[id(each.obj)] = limit
                try:
                    self._send(each, limit)
                    del waiting[id(each.obj)]
                except TooLarge:
                    is_spare = each.verdict is Verdict.SPARE
                    waiting[id(each.obj)] = (
                        each if is_spare else each._replace(verdict=Verdict.LARGE),
                        None,
                    )
                except Exception as error:
                    waiting[id(each.obj)] = each, str(error).rstrip(".")
        making = FirstUse(self._reach.functions)
        for each, problem in waiting.values():
            if each.verdict is not Verdict.SPARE:
                self._withhold(each, problem, making)
        for owner, name in self._reach.flags:
            if making.guards_hidden_setup(name):
                self._resets[_key(owner)][name] = False

    def _limit(self, each: Apart) -> float:
        """Return the most bytes that may be sent for this object. 0 means only if it is small."""
        if id(each.obj) in self._reach.certain:
            return math.inf
        is_possible = id(each.obj) in self._reach.possible and not each.path.in_library
        return _MODERATE_BYTES if is_possible else 0

    def _send(self, each: Apart, limit: float) -> None:
        """Pickle an object that was set apart, and record it as a `Piece`.

        Raises `TooLarge` if it exceeds the `limit` that `_limit` gave, or the error of pickling it.
        """
        pickled: Pickled | None = None
        if each.verdict is not Verdict.LARGE:
            try:
                pickled = self._packer.small_piece(each.obj)
            except (TooLarge, pickle.PicklingError):
                if not limit:
                    raise
        if pickled is None:
            if not limit:
                raise TooLarge
            pickled = self._packer.piece(each.obj, limit)
            self.sizes.append((_name(each.path), len(pickled.data)))
        arrays, first_span = pickled.arrays, self._first_span + len(self._arrays.spans)
        arrays.lost_sharing *= limit == math.inf  # no warning for what nobody reads
        self._arrays.extend(arrays)
        self.at_start += pickled.at_start
        if limit == math.inf:
            self._reach.add(pickled.references)
        self._pieces[id(each.obj)] = Piece(
            pickled.data,
            [self._loose.part(reference, each.path) for reference in pickled.references],
            pickled.modules,
            first_span,
            tuple((span, arrays.spans[span][1]) for span in arrays.buffer_spans),
            not (arrays.spans or arrays.shared_owners or pickled.at_start),
            pickled.opens,
        )

    def _withhold(self, each: Apart, problem: str | None, making: FirstUse) -> None:
        """Record an `Unsent` for an object that workers do not get, which says where it is and why.

        `problem` is the error from pickling the object, or None if it was left out for its size.
        """
        obj, path = each.obj, each.path
        is_librarys = type(obj) is not base_of(type(obj)) and not is_user_class(type(obj))
        # The caches inside a library's object differ from process to process, so it is no use
        # comparing a large object of a library's that cannot be pickled.
        is_large = each.verdict is Verdict.LARGE and not (problem and is_librarys)
        lines = [] if path.in_library else _assigning_lines(path, everywhere=not is_large)
        skipped = None if self._modules.main.imported else self._modules.main.file
        replaced = any(line.is_later or line.filename == skipped for line in lines)
        made = max(lines[::-1], key=lambda x: (x.is_later, x.assignment.given), default=None)
        is_read = id(obj) in self._reach.certain or id(obj) in self._reach.possible
        remade = False
        if is_read and problem and not path.in_library:
            replaced |= _is_reopened(path, making)
            # What the trainer's own code has put there need not be what a first use would make.
            is_given = any(
                line.is_later
                and line.assignment.owner
                and line.assignment.given
                and not (line.assignment.fills or making.runs(line.filename, line.assignment.line))
                for line in lines
            )
            remade = not is_given and self._remake(each, making)
            if id(obj) in self._reach.certain and not (remade or replaced):
                self.warnings += _lost_setup(obj, path, making)
        # Such an iterator cannot be pickled, but its position can be compared as a large value is.
        if is_comparable_iterator(obj) and not (remade or replaced):
            is_large, is_librarys = True, False
        self._dropped.update([id(obj)] if remade else [])  # also from any other container
        self._pieces[id(obj)] = Unsent(
            where=f"{made}: {_name(path)}" if made else _name(path),
            why=_UNPICKLABLE.format(problem) if problem else _NOT_READ,
            class_name=type(obj).__name__,
            is_large=is_large,
            replaced=replaced,
            settings={} if is_large or not is_librarys else dict(_settings_of(obj)),
            companions=_companions(path),
        )
        if is_large:
            self.kept.add(obj, lenient=is_librarys and not replaced)
        if id(obj) in self._reach.certain and not path.in_library:
            lacks = not remade and (replaced or not self._is_imported(path))
            self.unsent.append((obj, lacks))

    def _is_imported(self, path: Path) -> bool:
        """Whether a worker's imports make the module or the definition that a path starts from."""
        *_, first = (step.owner for step in path.upwards() if step.owner is not None)
        if type(first) is dict:
            return self._modules.of_namespace(first).imported
        return self._modules.finds(first, wrapped=True) is not None

    def _remake(self, each: Apart, making: FirstUse) -> bool:
        """Have workers make this object for themselves, if their code makes it on first use.

        For `if self.db is None: self.db = connect()`, workers get `db` as None. An entry of a cache
        is left out of that cache. Returns whether either could be arranged.
        """
        inner = each.obj
        for step in each.path.upwards():
            owner, name = step.owner, _variable_name(step)
            if step.is_attribute:
                if reset := making.before_first_use(name, _members(owner), type(owner)):
                    is_cell = type(owner) is types.CellType
                    self._resets[_key(owner)] |= {step.key: reset[name]} if is_cell else reset
                    return True
                if is_user_class(type(owner)) and first_use.may_have_settings(owner):
                    return False  # making all of it again would lose them
            elif type(owner) in (dict, collections.OrderedDict, list, set, CACHED_FUNCTION):
                is_cache = type(owner) is CACHED_FUNCTION or name.endswith("defaults__")
                if is_cache or making.is_filled(name):
                    self._dropped.add(id(inner))
                    return True
            inner = owner
        return False


class Kept:
    """The large objects that were not sent, with which workers may ask to compare their own."""

    def __init__(self) -> None:
        self._objects: dict[int, tuple[Callable[[], Any], bool]] = {}
        self._digests: dict[int, bytes | None] = {}  # None: any object of a worker's will do

    def add(self, obj: object, lenient: bool) -> None:
        """Keep an object for `matches`, by a weak reference if it allows one.

        With `lenient`, any object of a worker's counts as a match if this object cannot be pickled.
        """
        try:
            self._objects[id(obj)] = weakref.ref(obj), lenient
        except TypeError:
            self._objects[id(obj)] = lambda: obj, lenient

    def matches(self, key: int, digest: bytes) -> bool:
        """Whether the object with this key has this fingerprint."""
        if key not in self._digests:
            find, lenient = self._objects[key]
            self._digests[key] = b""
            with contextlib.suppress(Exception):  # another thread may be changing it
                self._digests[key] = fingerprint(find())
            if lenient and self._digests[key] != digest:
                try:
                    PiecePacker(ModuleIndex(None)).piece(find())
                except Exception:
                    self._digests[key] = None
        return self._digests[key] in (digest, None)


def _is_bulk(obj: object) -> bool:
    return issubclass(type(obj), (np.ndarray, torch.Tensor)) or training_kind(obj) is not None


def _key(owner: Any) -> int:
    """The key of an owner's node. In a `Path` and in `Reach`, a module is its dict of globals."""
    return -id(owner) if type(owner) is dict else id(owner)


def _members(owner: Any) -> dict[str, Any]:
    return owner if type(owner) is dict else attributes_of(owner)


def _variable_name(path: Path) -> str:
    """Return the name of the nearest attribute or variable on the way to the object at a path.

    For `app.SESSION.locks['first']`, that is "locks".
    """
    for step in path.upwards():
        is_captured = type(step.owner) is types.FunctionType and not step.is_attribute
        if is_captured or (step.is_attribute and type(step.owner) is not types.CellType):
            return str(step.key)
    return ""


def _name(path: Path) -> str:
    """Spell a path, as in `app.config.SESSION.locks['first']`."""
    text = ""
    for step in [*path.upwards()][::-1]:
        owner, key = step.owner, step.key
        if owner is None or type(owner) is types.CellType:
            continue
        if not text:
            name = owner.get("__name__") if type(owner) is dict else None
            text = str(
                name or getattr(owner, "__qualname__", None) or getattr(owner, "__name__", "")
            )
        is_named = step.is_attribute or type(owner) is types.FunctionType
        text += f".{key}" if is_named else f"[{key!r}]" if can_be_typed(key) else "[...]"
    return text or "a value"


def _assigning_lines(path: Path, everywhere: bool) -> list[first_use.Line]:
    """Find the user's lines that may have assigned this object, or an object that holds it."""
    lines, is_item = [], True
    for step in path.upwards():
        if type(step.key) is str and step.owner is not None:
            is_global = step.is_attribute and type(step.owner) is dict
            found = first_use.lines_that_assign(
                step.key, step.owner.get("__file__") if is_global else None, everywhere
            )
            lines += [each for each in found if is_item or not each.assignment.fills]
        is_item = not step.is_attribute
    return lines


def _is_reopened(path: Path, making: FirstUse) -> bool:
    """Whether the trainer calls a method that assigns this attribute, as in `STORE.open(url)`."""
    if not (path.is_attribute and path.parent and is_user_class(type(path.owner))):
        return False
    methods = first_use.methods_that_assign(type(path.owner), path.key)
    calls = first_use.calls_on(_variable_name(path.parent)) if methods else []
    return any(
        x.rpartition(".")[2] in methods and not making.runs(file, line) for file, line, x in calls
    )


def _lost_setup(obj: object, path: Path, making: FirstUse) -> Iterator[str]:
    """Yield a warning for each call on this object whose effect the worker's own object lacks.

    That is a call such as `CLAHE.setClipLimit(4)` on a compiled object, or a call such as
    `CLIENT.connect()` whose work a library has marked as done with a flag.
    """
    is_compiled = base_of(type(obj)) is None
    marked = set() if is_user_class(type(obj)) else methods_behind_done_flags(obj)
    if not (path.is_attribute and (is_compiled or marked)):
        return
    for file, line, callee in first_use.calls_on(_variable_name(path)):
        method = callee.rpartition(".")[2]
        is_lost = method in marked or (is_compiled and sounds_like_setup(method))
        if is_lost and not making.runs(file, line):
            yield lost_call(file, line, callee, type(obj).__module__).text


def _companions(path: Path) -> dict[str, Any]:
    """Return the plain attributes that are assigned together with the attribute at this path.

    For example, a method `open(name)` may assign both `self.name` and `self.file`. A worker may
    then use its own `file` only if its own `name` equals the trainer's.
    """
    if not (path.is_attribute and is_user_class(type(path.owner))):
        return {}
    methods = first_use.later_methods(type(path.owner))
    assigned = [first_use.assigned_in(method.__code__) for method in methods]
    together = {name for names in assigned if path.key in names for name in names}
    attributes = attributes_of(path.owner)
    return {name: x for name, x in attributes.items() if name in together and type(x) in ATOMS}


def _settings_of(obj: Any, above: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yield the path and value of each plain, public attribute in a library's object.

    Nested objects are searched too. File descriptors and done flags are left out, since they are
    right only for the trainer's object.
    """
    left_out = {"fd", "fileno", *done_flags_of(obj)}
    for name, value in attributes_of(obj).items():
        cls = type(value)
        if type(name) is not str or name.startswith("_") or name in left_out:
            continue
        is_container = cls in (dict, list, tuple, set, collections.deque) and len(value) < SMALL
        members = [*value, *(value.values() if cls is dict else ())] if is_container else [value]
        if ATOMS.issuperset(map(type, members)):
            yield (*above, name), value
        elif base_of(cls) in (object, types.SimpleNamespace) and len(above) < _SETTINGS_DEPTH:
            yield from _settings_of(value, (*above, name))
