"""In the trainer: chooses the data that workers keep, and pickles it apart from the dataset."""

from __future__ import annotations

import collections
import contextlib
import io
import os
import pickle
import sys
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from safeloader._snapshot.keeping.plain_data import DEFINED, NotPlain, Watch, is_long
from safeloader._snapshot.pickling import identities
from safeloader._snapshot.pickling.packer import Packer
from safeloader._snapshot.program.modules import ModuleIndex
from safeloader._transport import forks
from safeloader._transport.memory import SharedFile

_MOST_CHANGES = 2  # a container that changes in this many epochs running goes with the dataset
_MOST_SEARCHES = 4  # for one payload. A container that is not plain may hide others that are


class Stored:
    """The second pickle. Workers keep its data for as long as this object lives."""

    def __init__(self, data: memoryview, references: list[object]) -> None:
        self.token, self.references, self.size = os.urandom(16), references, len(data)
        self._data = data
        self._file: SharedFile | None = None

    def file(self) -> SharedFile:
        """The shared memory: a byte that is set when this object is freed, then the pickle."""
        if self._file is None:
            file = SharedFile(1 + self.size)
            file.write(1, self._data)
            weakref.finalize(self, _mark_unused, file, os.getpid()).atexit = False
            self._file, self._data = file, memoryview(b"")
        return self._file


def _mark_unused(file: SharedFile, owner: int) -> None:
    if os.getpid() == owner:
        file.write_unchecked(0, memoryview(bytearray(b"\1")))


@dataclass
class _Kept:
    watch: Watch
    entries: dict[int, object]  # by their ids
    constants: set[int] = field(default_factory=set)  # the ids of those that have substitutes
    stored: Stored | None = None


# What each dataset's latest loader has kept, by the dataset's id. A new loader begins with that.
_latest: dict[int, _Kept | None] = {}
forks.in_child(_latest.clear)


class Keeper:
    """Chooses the containers that one loader's workers keep.

    They are found while the dataset is pickled. An attempt that finds any is thrown away, and the
    next attempt refers to them.
    """

    def __init__(self) -> None:
        self._kept: _Kept | None = None
        self._found: dict[int, Any] = {}
        self._changes = collections.Counter[int]()  # by a container's id
        self._met: set[int] = set()  # the ids of the long containers
        self._met_before: set[int] | None = None  # in the last epoch
        self._dataset = self._searches = 0

    def begin(self, dataset: object) -> None:
        """Start on an epoch's payload. Forget what is kept, if any of it has changed."""
        self._dataset, self._searches, self._found = id(dataset), _MOST_SEARCHES, {}
        if self._dataset not in _latest:
            with contextlib.suppress(TypeError):  # a list, for one, has no weak references
                weakref.finalize(dataset, _latest.pop, self._dataset, None).atexit = False
                _latest[self._dataset] = None
        if self._met_before is None:
            self._kept = _latest.get(self._dataset)
        if kept := self._kept:
            for key in kept.watch.roots.keys() - self._drop_if_changed(kept):
                del self._changes[key]

    def _drop_if_changed(self, kept: _Kept) -> list[int]:
        """Forget the kept data if any of it has changed. Return the ids of those containers."""
        self._changes.update(changed := kept.watch.changed())
        self._kept = None if changed else kept
        return changed

    def positions(self) -> dict[int, int]:
        """Start an attempt. Return the position of each entry, by its id."""
        if self._found:
            self._take_found()
        self._met = {*self._kept.watch.roots} if self._kept else set()
        return {key: at for at, key in enumerate(self.entries)}

    def wants(self, obj: object) -> bool:
        """Whether to leave this object, which is no entry, out of the attempt and keep it."""
        if not is_long(obj):
            return False
        self._met.add(key := id(obj))
        # A container that is new after the first epoch must last for an epoch, or a list that is
        # made for each epoch would have all the rest sent again each time.
        is_lasting = self._met_before is None or key in self._met_before
        if is_lasting and self._searches and self._changes[key] < _MOST_CHANGES:
            self._found[key] = obj
        return key in self._found

    def _take_found(self) -> None:
        """Watch the containers that were found, together with those that are kept already."""
        found, self._found, unheld = self._found, {}, {0: object()}
        # What nothing else holds was made by a pickle hook, and is another object the next time.
        lasting = [x for x in found if sys.getrefcount(found[x]) > sys.getrefcount(unheld[0])]
        self._searches = self._searches - 1 if lasting else 0
        watch = Watch(outside=self._dataset)
        for root in map(found.get, lasting):
            self._try_to_add(watch, root)
        if watch.roots:
            for root in self._kept.watch.roots.values() if self._kept else ():
                self._try_to_add(watch, root)
            self._kept = _Kept(watch, dict(watch.roots))

    def _try_to_add(self, watch: Watch, root: object) -> None:
        try:
            watch.add(root)
        except NotPlain:
            self._changes[id(root)] = _MOST_CHANGES

    def reconsider(self, held: Mapping[int, object]) -> bool:
        """Given the objects that an attempt has met, by id, tell whether it must be repeated."""
        if self._found or not self._kept:
            return bool(self._found)
        if unused := self._kept.watch.roots.keys() - held.keys():
            self._changes.update(dict.fromkeys(unused, _MOST_CHANGES))
            self._kept = None
            return True
        return self.add_aliases(held)

    def add_aliases(self, held: Mapping[int, object]) -> bool:
        """Make an entry of each of these objects that is kept data. Tell if any was new."""
        if not (kept := self._kept):
            return False
        keys = {*kept.watch.among(held)} - kept.entries.keys() - identities.substitutes.keys()
        if new := {x: held[x] for x in keys if not issubclass(type(held[x]), DEFINED)}:
            self._kept = _Kept(kept.watch, kept.entries | new)
        return bool(new)

    @property
    def entries(self) -> dict[int, object]:
        return self._kept.entries if self._kept else {}

    def introduce(self, packer: Packer) -> None:
        """Tell the dataset's packer of the kept data's classes, as if it had pickled that data."""
        for cls in self._kept.watch.classes if self._kept else ():
            packer.reducer_for(cls)
        for cls in self._kept.watch.definitions.values() if self._kept else ():
            packer.reduce_definition(cls)

    def pickle_entries(self, modules: ModuleIndex) -> bool:
        """Make the second pickle, unless an earlier one is still right.

        Return False if the attempt must be repeated: another thread has changed the data, or a
        pickle hook, such as an enum's, has named a function that `introduce` did not know of.
        """
        if not (kept := self._kept):
            return True
        constants = {*kept.watch.among(identities.substitutes)}
        if not kept.stored or constants != kept.constants:
            packer = (DatasetPacker if constants else Packer)(file := io.BytesIO(), modules)
            packer.substitutes = identities.substitutes
            pickle.Pickler.dump(packer, [*kept.entries.values()])
            if self._drop_if_changed(kept):
                return False
            kept.stored, kept.constants = Stored(file.getbuffer(), packer.references), constants
            unknown = {id(x): x for x in packer.references if id(x) not in kept.watch.definitions}
            kept.watch.definitions |= unknown
            return not unknown
        return True

    def finish(self) -> Stored | None:
        """End the epoch's payload, and return its second pickle, if it has one."""
        self._met_before = self._met
        self._changes = collections.Counter({key: self._changes[key] for key in self._met})
        if self._dataset in _latest:
            _latest[self._dataset] = self._kept
        return self._kept.stored if self._kept else None


class DatasetPacker(Packer):
    """Pickles a dataset with its substitutes and without its kept data, and lists what it meets."""

    def __init__(self, *arguments: Any, keeper: Keeper | None = None, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.held: dict[int, object] = {}  # by id. A copy of pickle's memo takes far longer
        self._keeper = keeper

    def persistent_id(self, obj: object) -> Any:
        cls = type(obj)
        if cls is int or cls is bool or obj is None:
            return None
        key = id(obj)
        if cls is not float:
            self.held[key] = obj
        if key in self.substitutes:
            return self.substitutes[key]
        is_kept = cls is not str and cls is not float and self._keeper and self._keeper.wants(obj)
        return 0 if is_kept else None
