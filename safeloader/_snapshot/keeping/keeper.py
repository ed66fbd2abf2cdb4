"""In the trainer: chooses the data that workers keep, and pickles it apart from the dataset."""

from __future__ import annotations

import io
import os
import sys
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from safeloader._snapshot.keeping.plain_data import DEFINED, Watch, is_long
from safeloader._snapshot.keeping.shelf import KeptRef
from safeloader._snapshot.pickling import identities
from safeloader._snapshot.pickling.packer import Packer
from safeloader._snapshot.program.modules import ModuleIndex
from safeloader._transport.memory import SharedFile

_MOST_ATTEMPTS = 12  # at one payload, after which nothing is kept


class Stored:
    """The second pickle. Workers keep its data for as long as this object lives."""

    def __init__(self, data: memoryview, references: list[object]) -> None:
        self.token, self._references, self.size = os.urandom(16), references, len(data)
        self._data = data
        self._file: SharedFile | None = None

    def share(self) -> KeptRef:
        """Put the pickle into shared memory, the first time, and say where workers find it."""
        if self._file is None:
            file = SharedFile(1 + self.size)
            file.write(1, self._data)
            weakref.finalize(self, _mark_unused, file, os.getpid()).atexit = False
            self._file, self._data = file, memoryview(b"")
        return KeptRef(self.token, self._file, [*map(id, self._references)])


def _mark_unused(file: SharedFile, owner: int) -> None:
    if os.getpid() == owner:
        file.write_unchecked(0, memoryview(bytearray(b"\1")))


@dataclass
class _Kept:
    watch: Watch
    entries: dict[int, object]  # by their ids
    constants: set[int] = field(default_factory=set)  # the ids of those that have substitutes
    stored: Stored | None = None


class Keeper:
    """Chooses the containers that one loader's workers keep.

    They are found while the dataset is pickled. An attempt that finds any is thrown away, and the
    next attempt refers to them.
    """

    def __init__(self) -> None:
        self._kept: _Kept | None = None
        self._found: dict[int, Any] = {}  # what this attempt has found. All keys here are ids
        self._changed: set[int] = set()  # since the last epoch in which nothing had
        self._refused: set[int] = set()  # the containers that go with the dataset's pickle
        self._met: set[int] = set()  # all the long containers
        self._met_before: set[int] | None = None  # in the last epoch
        self._attempts, self._is_searching = 0, False

    @property
    def entries(self) -> dict[int, object]:
        return self._kept.entries if self._kept else {}

    @property
    def stored(self) -> Stored | None:
        return self._kept.stored if self._kept else None

    def begin_payload(self) -> None:
        self._attempts, self._is_searching, self._found = 0, True, {}

    def begin_attempt(self, packer: Packer) -> dict[int, int]:
        """Take in what the last attempt has found. Return the position of each entry, by its id.

        The packer is told of the kept data's classes, as if it had pickled that data.
        """
        assert isinstance(packer, DatasetPacker)
        packer.keeper = self
        self._attempts += 1
        if self._attempts > _MOST_ATTEMPTS:  # a pickle hook hands out other objects each time
            self._refused |= self._met
            self._kept, self._found, self._is_searching = None, {}, False
        elif self._found:
            self._watch_found()
        watch = self._kept.watch if self._kept else Watch()
        self._met = {*watch.roots}
        for cls in watch.classes:
            packer.reducer_for(cls)
        for definition in watch.definitions.values():
            packer.reduce_definition(definition)
        return {key: at for at, key in enumerate(self.entries)}

    def _watch_found(self) -> None:
        """Watch the containers that were found, together with those that are kept already."""
        found, self._found, control = self._found, {}, {0: object()}
        # A container with no more references than the control was made by a pickle hook.
        roots = [found[x] for x in found if sys.getrefcount(found[x]) > sys.getrefcount(control[0])]
        self._is_searching, watch = bool(roots), Watch()  # a refused one may hold plain ones
        self._refused.update(id(root) for root in roots if not watch.add(root))
        if watch.roots:
            earlier = self._kept.watch.roots.values() if self._kept else ()
            self._refused.update(id(root) for root in earlier if not watch.add(root))
            self._kept = _Kept(watch, dict(watch.roots))

    def wants(self, obj: object) -> bool:
        """Whether to leave this object, which is no entry, out of the attempt and keep it."""
        if not is_long(obj):
            return False
        self._met.add(key := id(obj))
        # A container that is new after the first epoch must wait for an epoch, or a list that is
        # made for each epoch would have all the rest sent again each time.
        is_known = self._met_before is None or key in self._met_before
        if is_known and self._is_searching and key not in self._refused:
            self._found[key] = obj
        return key in self._found

    def reconsider(self, held: Mapping[int, object]) -> bool:
        """Given the objects that an attempt has met, by id, tell whether it must be repeated."""
        if self._found or not self._kept:
            return bool(self._found)
        if unused := self._kept.watch.roots.keys() - held.keys():
            self._refused |= unused
            self._kept, self._is_searching = None, True
            return True
        return self._add_aliases(self._kept, held)

    def settle(self, list_state: Callable[[], Mapping[int, object]], modules: ModuleIndex) -> bool:
        """Make `stored` right for this payload. Return False if the attempt must be repeated.

        `list_state` gives the objects of the trainer's state, by their ids.
        """
        kept = self._kept
        if kept and (self._add_aliases(kept, list_state()) or not self._pickle(kept, modules)):
            return False
        self._met_before = self._met
        self._refused &= self._met
        return True

    def _add_aliases(self, kept: _Kept, held: Mapping[int, object]) -> bool:
        """Make an entry of each of these objects that is kept data. Tell if any was new."""
        keys = {*kept.watch.among(held)} - kept.entries.keys() - identities.substitutes.keys()
        if new := {x: held[x] for x in keys if not issubclass(type(held[x]), DEFINED)}:
            self._kept = _Kept(kept.watch, kept.entries | new)
        return bool(new)

    def _pickle(self, kept: _Kept, modules: ModuleIndex) -> bool:
        """Make the second pickle, unless an earlier one is still right.

        This comes last, since any pickle hook may change the data. Return False if the attempt must
        be repeated: the data has changed, or a hook, such as an enum's, has named a function that
        the dataset's packer was not told of.
        """
        constants = {*kept.watch.among(identities.substitutes)}
        if kept.stored and constants == kept.constants:
            if is_unchanged := self._confirm(kept):
                self._changed.clear()
            return is_unchanged
        packer = (DatasetPacker if constants else Packer)(file := io.BytesIO(), modules)
        packer.substitutes = identities.substitutes
        packer.dump([*kept.entries.values()])
        kept.stored, kept.constants = Stored(file.getbuffer(), packer.references), constants
        unknown = {id(x): x for x in packer.references if id(x) not in kept.watch.definitions}
        kept.watch.definitions |= unknown
        return self._confirm(kept) and not unknown

    def _confirm(self, kept: _Kept) -> bool:
        """Tell whether the kept data is unchanged, and forget it if not.

        Any change has all of the data sent again. So a container that has changed is kept no more,
        unless it is most of the data, and did not change in the epoch before too.
        """
        changed, half = {*kept.watch.changed()}, kept.watch.count / 2
        small = {key for key in changed if kept.watch.counts[key] <= half}
        self._refused |= small | (changed & self._changed)
        self._changed |= changed
        if changed:
            self._kept, self._is_searching = None, True
        return not changed


class DatasetPacker(Packer):
    """Pickles a dataset with its substitutes and without its kept data, and lists what it meets."""

    keeper: Keeper | None = None

    def persistent_id(self, obj: object) -> Any:
        cls = type(obj)
        if cls is int or cls is bool or obj is None:
            return None
        key = id(obj)
        if cls is not float:
            self.held[key] = obj
        if key in self.substitutes:
            return self.substitutes[key]
        is_wanted = cls is not str and cls is not float and self.keeper and self.keeper.wants(obj)
        return "found" if is_wanted else None  # any id will do, as the attempt is thrown away
