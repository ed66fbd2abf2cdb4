"""Rebuilds a stored payload in a worker, and clears it away again.

`unpack` works in this order:

1. It imports the modules that worker code is seen to use, while the worker is still untouched.
2. An `Overlay` gives the user's modules and the libraries' variables the trainer's values.
3. It unpickles the dataset, whose hooks may read those values. Long lists and the like may be
   on the `shelf` already.
4. Each name that refers to a part of the dataset in the trainer is pointed at the same part of the
   worker's dataset, so that the two are one object here too.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import importlib
import io
import itertools
import pickle
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, cast

import numpy as np

from safeloader._snapshot.arrays.buffers import locate_span
from safeloader._snapshot.handles.descriptors import share_position
from safeloader._snapshot.handles.spawning import given_at_start
from safeloader._snapshot.keeping.shelf import KeptRef, shelf
from safeloader._snapshot.pickling import making
from safeloader._snapshot.pickling.definitions import find_reference
from safeloader._snapshot.pickling.fingerprints import Compare, fingerprint
from safeloader._snapshot.pickling.load_errors import Tolerant
from safeloader._snapshot.program import settings
from safeloader._snapshot.program.advice import CORE_PACKAGES
from safeloader._snapshot.program.file_guard import import_again
from safeloader._snapshot.state.finishing import (
    ImportHook,
    repeat_calls,
    reset_names,
    set_variables,
)
from safeloader._snapshot.state.overlay import Overlay
from safeloader._snapshot.state.sections import Later
from safeloader._snapshot.state.table import Record, State
from safeloader._transport import tokens
from safeloader._transport.memory import MemoryMap, SharedFile
from safeloader._user_code import is_user_module, namespace_of


class PayloadRef(NamedTuple):
    """Says where in shared memory a payload is. `places` and `pickle` refer to the first file."""

    files: list[SharedFile]
    attached: list[SharedFile]  # those that the pickle refers to
    places: tuple[int, int]  # offset and length of the table of (file, offset) for each span
    pickle: tuple[int, int]  # offset, size
    state: tuple[SharedFile, int]  # with the offset of its pickle
    kept: KeptRef | None


class _Unpickler(pickle.Unpickler):
    find: Callable[[int], Any]  # gives the object for a node's key
    may_import = True

    def find_class(self, module: str, name: str) -> Any:
        is_cheap = module in sys.modules or module.partition(".")[0] in CORE_PACKAGES
        if not (self.may_import or is_cheap):
            raise Later
        return super().find_class(module, name)

    def persistent_load(self, key: Any) -> Any:
        return self.find(key) if type(key) is int else key  # any other is a substitute


class _Memory:
    """A payload's shared memory, from which its pickles are loaded."""

    def __init__(self, ref: PayloadRef) -> None:
        self._attached = ref.attached
        self._buffers = [MemoryMap(file, private=True).buffer for file in ref.files]
        offset, count = ref.places
        self._places = np.ndarray((count, 2), np.int64, self._buffers[0], offset).tolist()
        self.dataset = _view(self._buffers[0], *ref.pickle)

    def _locate(self, first: int, span: int) -> tuple[Any, int]:
        file, offset = self._places[first + span]
        return self._buffers[file], offset

    @contextlib.contextmanager
    def reading(self, record: Record, kind: Any = _Unpickler) -> Iterator[Any]:
        """Yield an unpickler for a record's data, which finds its arrays until the block ends."""
        locate = functools.partial(self._locate, record.first_span)
        buffers = [_view(*locate(span), size) for span, size in record.buffers]
        token = locate_span.set(locate)
        try:
            yield kind(io.BytesIO(record.data), buffers=buffers)
        finally:
            locate_span.reset(token)

    def load(self, record: Record, find: Callable[[int], Any], may_import: bool) -> tuple[Any, Any]:
        """Unpickle a record's value, and then the objects that are listed after it."""
        with self.reading(record) as unpickler:
            unpickler.find, unpickler.may_import = find, may_import
            return unpickler.load(), unpickler.load()


def _view(buffer: Any, offset: int, size: int) -> memoryview:
    return memoryview(buffer).cast("B")[offset : offset + size]


_overlay = Overlay()  # it lasts as long as the worker
# Those in use: `_overlay` for the dataset, and one for each class or function that was sent later.
_overlays: list[Overlay] = []
_modules_before: set[str] = set()
_failed_imports: set[str] = set()
compare: Compare | None = None  # a worker that can ask its trainer sets this


def unpack(ref: PayloadRef, importing: Callable[[bool], None] = lambda _: None) -> Any:
    """Rebuild the packed object, and give this process the trainer's state.

    If a payload is loaded already, this one only adds what is missing. `importing` is called with
    True before a module is imported ahead, which may take seconds, and with False afterwards.
    """
    memory, is_first = _Memory(ref), not _overlays
    file, offset = ref.state
    state: State = pickle.loads(_view(MemoryMap(file, private=True).buffer, offset, file.size))
    _overlays.append(overlay := _overlay if is_first else Overlay(only_adds=True))
    if is_first:
        _import_ahead(state, importing)
        for key in state.logs:
            share_position(cast(int, given_at_start(key)))
    overlay.begin(state, memory.load, compare)
    if is_first:
        hook: Any = ImportHook(overlay)
        sys.meta_path.insert(0, hook)
        making.at_epochs_end(sys.meta_path.remove, hook)
        overlay.apply()
        set_variables(overlay)
    record = Record(None, "", memory.dataset, 0, state.buffers, False)
    token = find_reference.set(lambda key: overlay.get([key]))
    try:
        entries = _kept_entries(ref.kept) if ref.kept else []
        obj, shared = memory.load(record, entries.__getitem__, True)
    except pickle.PickleError:  # one of safeloader's own, which names its object
        raise
    except Exception as error:
        with memory.reading(record, Tolerant) as unpickler:
            if explained := unpickler.explain():
                raise explained from error
        raise
    finally:
        find_reference.reset(token)
    overlay.add_dataset(shared)
    if is_first:
        reset_names(overlay)
        repeat_calls(overlay)
    return obj


def _kept_entries(ref: KeptRef) -> list[Any]:
    """Return the data that the dataset's pickle refers to, from an earlier epoch if possible."""
    classes = [*map(find_reference.get(), ref.references)]
    return shelf.take(ref, classes, lambda data: _Unpickler(io.BytesIO(data)).load())


def definition(key: int) -> Any:
    """The trainer's class or function with this id, from the state that came with the dataset."""
    return _overlays[0].get([key])


def _import_ahead(state: State, importing: Callable[[bool], None]) -> None:
    """Import the modules that worker code uses, before the trainer's state is applied."""
    for name in state.imports:
        if name not in sys.modules and name not in _failed_imports:
            importing(True)
            _overlay.drop()  # an import must find other modules as their own imports left them
            if name in state.modules:
                _failed_imports.update([] if import_again(name) else [name])
            else:
                with contextlib.suppress(Exception):  # it is tried again when it is needed
                    importlib.import_module(name)
    importing(False)
    note_modules()
    settings.note_defaults()


def note_modules() -> set[str]:
    """Record which modules are imported now, and return the names that are new to the record."""
    new_modules = _new_modules()
    _modules_before.update(new_modules)
    if len(_modules_before) != len(sys.modules):
        _modules_before.intersection_update(sys.modules)
    return new_modules


def _new_modules() -> set[str]:
    """The modules that have been imported since the last call of `note_modules`.

    They are usually the last in `sys.modules`, so only its end is read. In a worker that was forked
    from the importer, touching every name would copy megabytes of shared pages.
    """
    count = max(0, len(sys.modules) - len(_modules_before))
    *last, before_those = itertools.islice(reversed(sys.modules), count + 1)
    if before_those in _modules_before and _modules_before.isdisjoint(last):
        return {*last}
    return sys.modules.keys() - _modules_before


def _user_modules_among(names: set[str]) -> list[str]:
    """Return the names in `names` whose modules come from the user's source files."""
    new = {name: sys.modules.get(name) for name in names}
    return [
        name
        for name, module in new.items()
        if str(namespace_of(module).get("__file__")).endswith(".py") and is_user_module(module)
        if is_user_module(sys.modules.get(name.partition(".")[0], module))
    ]


@contextlib.contextmanager
def released() -> Iterator[bool]:
    """Undo what unpacking and the epoch have done. Let go of the dataset inside this block.

    It yields False if one of the worker's own objects has been changed and cannot be restored. The
    worker must then be replaced.

    The user's `__del__` methods do not run on the objects that are freed here, just as under fork:
    they must not delete what the trainer's own objects use.
    """
    new_modules = _new_modules() if _overlays else set()
    is_clean = all(fingerprint(x) == digest for each in _overlays for x, digest in each.borrowed)
    made = [each.made.copy() for each in _overlays]  # none may be freed before the block
    classes = [cls for each in _overlays for cls in each.with_finalizers]
    while making.undos:
        making.undos.pop()()
    while _overlays:
        _overlays.pop().end()
    for name in _user_modules_among(new_modules):
        making.unimport(name)
    with making.without_member("__del__", classes):
        del made[:], classes[:]
        tokens.forget_copies()
        yield is_clean
        gc.collect()
        if shelf.put_back():
            gc.collect()
