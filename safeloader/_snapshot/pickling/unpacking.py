"""Rebuilds a stored payload in a worker, and clears it away again.

`unpack` works in this order:

1. It imports the modules that worker code is seen to use, while the worker is still untouched.
2. An `Update` gives the user's modules and the libraries the trainer's state.
3. It unpickles the dataset, whose hooks may read that state.
4. Each variable that refers to a part of the dataset in the trainer is pointed at the same part of
   the worker's dataset, so that the two are one object here too.

Worker code may import more later. An import hook then has those modules updated too, when the
outermost of their imports ends.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import gc
import importlib
import io
import itertools
import pickle
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from safeloader._snapshot import updating
from safeloader._snapshot.arrays.buffers import locate_span
from safeloader._snapshot.handles import files
from safeloader._snapshot.nodes import Piece, State
from safeloader._snapshot.pickling import making
from safeloader._snapshot.pickling.definitions import find_reference
from safeloader._snapshot.pickling.instances import NANS
from safeloader._snapshot.pieces import PiecePacker
from safeloader._snapshot.program import settings
from safeloader._snapshot.program.modules import ModuleIndex
from safeloader._snapshot.resolving import Compare
from safeloader._snapshot.updating import Update
from safeloader._transport import tokens
from safeloader._transport.memory import Mapping, SharedFile
from safeloader._user_code import is_user_module, namespace_of


class PayloadRef(NamedTuple):
    """Says where in shared memory a payload is. `places` and `pickle` refer to the first file."""

    files: list[SharedFile]
    attached: list[SharedFile]  # those that the pickle refers to
    places: tuple[int, int]  # offset and length of the table of (file, offset) for each span
    pickle: tuple[int, int]  # offset, size
    state: tuple[SharedFile, int]  # with the offset of its pickle


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, position: int) -> float:
        return NANS[position]


class _Memory:
    """A payload's shared memory, from which its pickles are loaded."""

    def __init__(self, ref: PayloadRef) -> None:
        self._attached = ref.attached
        self._buffers = [Mapping(file, private=True).buffer for file in ref.files]
        offset, count = ref.places
        self._places = np.ndarray((count, 2), np.int64, self._buffers[0], offset).tolist()
        self.dataset = _view(self._buffers[0], *ref.pickle)

    def _locate(self, first: int, span: int) -> tuple[Any, int]:
        file, offset = self._places[first + span]
        return self._buffers[file], offset

    def loader(self, piece: Piece, find: Callable[[int], Any]) -> Callable[[], Any]:
        """Make a function that loads the next pickle from a piece's data."""
        locate = functools.partial(self._locate, piece.first_span)
        buffers = [_view(*locate(span), size) for span, size in piece.buffers]
        unpickler = _Unpickler(io.BytesIO(piece.data), buffers=buffers)

        def load() -> Any:
            tokens = locate_span.set(locate), find_reference.set(find)
            try:
                return unpickler.load()
            finally:
                for token in tokens:
                    token.var.reset(token)

        return load

    def load(self, piece: Piece, references: list[Any]) -> Any:
        return self.loader(piece, references.__getitem__)()


def _view(buffer: Any, offset: int, size: int) -> memoryview:
    return memoryview(buffer).cast("B")[offset : offset + size]


class _ImportHook:
    """An import hook that gives the trainer's state to modules that a worker imports late."""

    def __init__(self, update: Update) -> None:
        self._update = update
        self._users = update.user_modules()
        names = {*update.watched_modules(), *settings.MODULES}
        # A module may be imported half-way through its package, which is watched for that reason.
        self._watched = {*names, *(name.partition(".")[0] for name in names)}
        self._depth = contextvars.ContextVar("imports under way", default=0)
        self._unfinished: set[str] = set()  # the modules that any thread is importing

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self._watched:
            return None
        finders: list[Any] = [x for x in sys.meta_path if x is not self and hasattr(x, "find_spec")]
        spec = next(filter(None, (each.find_spec(name, path, target) for each in finders)), None)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader, self)
        return spec

    def run(self, loader: Any, module: ModuleType) -> None:
        """Execute a module, and apply the update if no other watched import encloses this one."""
        put_back = self._update.shield() if module.__name__ in self._users else None
        token = self._depth.set(self._depth.get() + 1)
        self._unfinished.add(name := module.__name__)
        try:
            loader.exec_module(module)
        finally:
            self._unfinished.discard(name)
            self._depth.reset(token)
            if put_back:
                put_back()
        if not self._depth.get():
            settings.note_defaults()
            self._update.apply(self._unfinished)


class _Loader:
    """Wraps one module's loader, so that the import hook executes the module.

    The module gets its real loader back before its code runs.
    """

    def __init__(self, loader: Any, hook: _ImportHook) -> None:
        self._loader, self._hook = loader, hook

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._hook.run(self._loader, module)


# The first update came with the dataset. Any other came with a class or function sent later.
_updates: list[Update] = []
_modules_before: set[str] = set()
compare: Compare | None = None  # a worker that can ask its trainer sets this


def unpack(ref: PayloadRef, importing: Callable[[bool], None] = lambda _: None) -> Any:
    """Rebuild the packed object, and give this process the trainer's state.

    If a payload is loaded already, this one only adds what is missing. `importing` is called with
    True before a module is imported ahead, which may take seconds, and with False afterwards.
    """
    memory = _Memory(ref)
    state: State
    state, piece = pickle.loads(
        memoryview(Mapping(ref.state[0], private=True).buffer).cast("B")[ref.state[1] :]
    )
    is_first = not _updates
    if is_first:
        _import_ahead(state.imports, importing)
    packer = functools.cache(lambda: PiecePacker(ModuleIndex(None)))
    update = Update(
        state, memory.load, lambda own: packer().small_piece_anew(own), compare, not is_first
    )
    _updates.append(update)
    if is_first:
        hook: Any = _ImportHook(update)
        sys.meta_path.insert(0, hook)
        making.at_epochs_end(sys.meta_path.remove, hook)
    update.apply()
    load = memory.loader(
        piece._replace(data=memory.dataset), lambda at: update.value(piece.references[at])
    )
    obj = load()
    update.adopt_held(load())
    update.repeat_calls()
    return obj


def definition(key: int) -> Any:
    """The trainer's class or function with this id, from the state that came with the dataset."""
    return _updates[0].definition(key)


def _import_ahead(names: list[str], importing: Callable[[bool], None]) -> None:
    """Import the modules that worker code uses, before the trainer's state is applied."""
    for name in names:
        if name not in sys.modules:
            with contextlib.suppress(Exception):  # it is tried again once the state is in place
                importing(True)
                importlib.import_module(name)
    importing(False)
    # A new worker has compared nothing yet, and so need not look at every module.
    is_warm = bool(_modules_before)
    new_modules = note_modules()
    if is_warm and _user_modules_among(new_modules):
        updating.forget_comparisons()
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
    files.close_reopened()
    new_modules = _new_modules() if _updates else set()
    is_clean = all([update.undo(new_modules) for update in reversed(_updates)])  # noqa: C419
    while making.undos:
        making.undos.pop()()
    for name in _user_modules_among(new_modules):
        making.unimport(name)
    with making.without_member("__del__", [cls for each in _updates for cls in each.classes()]):
        _updates.clear()
        tokens.forget_copies()
        yield is_clean
        gc.collect()
