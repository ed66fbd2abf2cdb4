"""Applies the trainer's state to a worker for one epoch, and undoes it afterwards.

`Update.apply` goes through the libraries' names and the user's modules, and `resolving.py` does the
work for each object in them.

Each own object that can be taken apart is saved before it is touched, and `undo` puts it back. That
also undoes whatever worker code has done to it, so the next epoch starts as a new fork would. An
own object that cannot be pickled, such as a connection, keeps its changes.

After `undo` the worker is as it was before the epoch, so what it has learnt from comparing a
section stays true. If the same bytes come again, it looks only at the places that differed.
"""

from __future__ import annotations

import contextlib
import itertools
import sys
import warnings
from collections.abc import Callable, Container, Iterator
from typing import Any

from safeloader._errors import SafeLoaderWarning
from safeloader._inspection.parts import (
    ABSENT,
    Ledger,
    Saved,
    base_of,
    can_change,
    set_attribute,
)
from safeloader._snapshot.nodes import (
    Kind,
    LibraryName,
    Node,
    Part,
)
from safeloader._snapshot.pickling import making
from safeloader._snapshot.program.modules import find
from safeloader._snapshot.resolving import (
    NO_RULE,
    Known,
    LeftOut,
    NeedsDataset,
    Resolver,
    is_same,
    known_sections,
)
from safeloader._snapshot.stand_ins import StandIn, fingerprint, value_of
from safeloader._transport import tokens
from safeloader._user_code import namespace_of

_SECONDS_FOR_THE_LOCK = 10


def forget_comparisons() -> None:
    """Forget how the user's modules compared with the trainer's in earlier epochs.

    This is needed after an import, which may have changed the objects that were compared.
    """
    for name in [name for name in known_sections if type(name) is str]:
        del known_sections[name]


class Update(Resolver):
    """One state, applied to this worker. `unpacking.unpack` calls these steps in order."""

    def apply(self, unfinished: Container[str] = ()) -> None:
        """Give the trainer's state to each imported module that has not been updated yet.

        The user's modules that cannot be imported are built from their nodes. `unfinished` names
        the modules that other threads are still importing, which are left for a later call.
        """

        def is_ready(module: str) -> bool:
            return module in sys.modules and module not in unfinished

        with self._locked_after_import():
            names = [] if self._only_add else [*self._state.libraries]
            names = [x for x in names if x not in self._applied and is_ready(x.module)]
            modules = [x for x in self._state.modules if x not in self._applied]
            modules = [x for x in modules if is_ready(x) or not self._facts(x).importable]
            self._applied.update(names, modules)
            reused = [
                known for name in (*names, *modules) if self._reuse(known := self._open(name))
            ]
            for name in names:
                self._apply_library_name(name)
            for module in modules:
                self._namespace_of(module, True)
            for key in (key for known in reused for key in known.unsettled):
                if key not in self._saved:
                    self._fill(key, self._node(key), self._made[key], True, False)

    @contextlib.contextmanager
    def _locked_after_import(self) -> Iterator[None]:
        """Take the lock, unless its holder seems to be waiting for this thread.

        The import hook runs under Python's lock for a module. A thread that holds our lock may be
        importing that same module, and then neither would ever go on.
        """
        is_held = self._lock.acquire(timeout=_SECONDS_FOR_THE_LOCK)
        try:
            yield
        finally:
            if is_held:
                self._lock.release()

    def watched_modules(self) -> set[str]:
        """The modules that are to be updated if they are imported later."""
        return {*self._state.modules, *(name.module for name in self._state.libraries)}

    def user_modules(self) -> set[str]:
        return {*self._state.modules}

    def classes(self) -> list[type]:
        """The classes that the update has made or kept."""
        made = [*self._made.values()]
        kinds = {cls for cls in {*map(type, made)} if issubclass(cls, type)}
        return [*itertools.compress(made, map(kinds.__contains__, map(type, made)))]

    def value(self, part: Part) -> Any:
        """Return the real object for a part, never a stand-in, even if that takes an import.

        This is for objects that are needed at once, such as the dataset's class.
        """
        with self._lock:
            self._place = None, ""
            value = self._resolve(part, ABSENT, True)
        return value_of(value) if type(value) is StandIn else value

    def definition(self, key: int) -> Any:
        """The class or function with this key, from whichever section describes it."""
        with self._lock:
            for name in self._state.modules:
                if not any(key in table for table in self._tables):
                    self._open(name)
            return self.value([key])

    def adopt_held(self, objects: list[Any]) -> None:
        """Put the objects that came with the dataset into the places that are waiting for them."""
        self._made.update(zip(self._state.held, objects, strict=True))
        self._awaited.clear()
        for key in self._unfinished:
            with contextlib.suppress(Exception):  # the stand-ins that it has remain
                self._fill(key, self._node(key), self._made[key], key in self._kept, False)

    def repeat_calls(self) -> None:
        """Make the calls by which the trainer has set up well-known libraries."""
        for name, function, arguments in () if self._only_add else self._state.calls:
            try:
                self.value(function)(*map(self.value, arguments))
            except Exception as error:
                text = f"What was set up with {name} cannot be repeated in workers: {error}"
                warnings.warn_explicit(text, SafeLoaderWarning, name, 0)

    def shield(self) -> Callable[[], None]:
        """Save the user's objects as they are now, and return a function that puts them back.

        This is used around a late import of one of the user's modules. The import may add entries
        to another module's registry, which already has those entries from the trainer.
        """
        nodes = ((self._node(key), obj) for key, obj in [*self._made.items()])
        saved = [Saved(obj) for node, obj in nodes if _is_filled(node, obj) and not node.in_library]

        def put_back() -> None:
            for each in saved:
                each.restore()

        return put_back

    def undo(self, new_modules: set[str]) -> bool:
        """Put back the worker's own objects, and return whether that has worked for all of them.

        `new_modules` names the modules that have been imported since the update began.
        """
        for key, saved in self._saved.items():
            if not self._node(key).in_library:
                saved.restore()
            elif key in self._written or key in self._restored:
                written = self._written.get(key, set())
                making.restore_in_library(
                    saved, written, new_modules if key in self._restored else None
                )
        for name, known in self._opened.items():
            is_users = type(name) is str
            if known.matches is None and name in self._applied and not self._only_add:
                self._learn(known, is_users)
                if (name if is_users else name.module) not in new_modules:
                    known_sections[name] = known
            elif known.ledger and not known.ledger.is_unchanged():
                for saved in known.saved:
                    saved.restore()
        return all(fingerprint(obj) == digest for obj, digest in self._borrowed)

    # ---- What is kept from epoch to epoch ----

    def _reuse(self, known: Known) -> bool:
        """Reuse a section's matches from an earlier epoch. Return False if none were recorded."""
        if known.matches is None:
            return False
        self._made.update(known.matches)
        self._kept.update(known.matches)
        self._claimed.update(map(id, known.matches.values()))
        for definition, token in known.adopted:
            tokens.adopt(definition, token)
        return True

    def _learn(self, known: Known, is_users: bool) -> None:
        """Record for later epochs which own objects matched a section's nodes, and which differed.

        For the user's module, also save the objects' contents, so that a later `undo` can find and
        revert what worker code has changed.
        """
        known.matches = {key: self._kept[key] for key in known.nodes.keys() & self._kept.keys()}
        known.unsettled = [key for key in known.matches if key in self._unsettled]
        found = ((obj, tokens.by_copy.get(id(obj))) for obj in known.matches.values())
        known.adopted = [(obj, token) for obj, token in found if token is not None]
        if is_users:
            filled = [(self._node(key), obj) for key, obj in known.matches.items()]
            own = [obj for node, obj in filled if _is_filled(node, obj) and not node.in_library]
            known.saved, known.ledger = [*map(Saved, own)], Ledger(own)

    # ---- Names in libraries ----

    def _apply_library_name(self, name: LibraryName) -> None:
        """Give a library's global or class member the trainer's value, if its rule allows."""
        known, rule = self._open(name), self._state.libraries[name][1]
        try:
            owner = find(sys.modules[name.module], name.owner)
        except AttributeError:
            return
        own = (vars(owner) if name.owner else namespace_of(owner)).get(name.name, ABSENT)
        if known.is_equal:
            return  # whatever the worker's library has made of it since then stays
        part, self._rule = self._root(name), rule
        try:
            if not rule.keep_own:
                value = self._resolve(part, own, True)
            elif type(part) is list:
                self._keep_own_table(part[0], value := own)
            else:
                value = own
                self._warn_unless(is_same(own, part))
        except (LeftOut, NeedsDataset):
            value = own
        finally:
            self._rule = NO_RULE
        known.is_equal = (
            value is own and not (rule.restore or rule.keep_own) and self._is_kept(part)
        )
        if value is not own or rule.restore:
            making.at_epochs_end(set_attribute, owner, name.name, own)
        if value is not own:
            self._originals[name.module, ".".join(filter(None, name[1:]))] = own
            set_attribute(owner, name.name, value)

    def _keep_own_table(self, key: int, own: object) -> None:
        """Keep the worker's own version of a library's table, such as a registry.

        The table is saved, so that `undo` can remove what worker code registers in it.
        """
        if key not in self._made and own is not ABSENT and base_of(type(own)):
            self._made[key], self._saved[key] = own, Saved(own)
            self._restored.add(key)


def _is_filled(node: Node, obj: object) -> bool:
    """Whether this object has items and attributes that an update sets."""
    has_parts = node.kind in (Kind.NAMESPACE, Kind.CLASS, Kind.FUNCTION, Kind.INSTANCE)
    return has_parts and can_change(obj) and type(obj) is not StandIn
