"""Makes the messages that bring a pickled dataset, and later its indices, to workers."""

from __future__ import annotations

import functools
import marshal
from typing import TYPE_CHECKING, Any

from safeloader._batches.messages import Delivery, Prepare, ScriptCode
from safeloader._engine.pool.pool import Needs
from safeloader._importer import import_list
from safeloader._inspection.graph import Reduction
from safeloader._snapshot.pickling import unpacking
from safeloader._snapshot.pickling.pickler import Payload, pack
from safeloader._snapshot.pickling.store import PayloadCache, SharedPayload
from safeloader._snapshot.program.modules import ModuleIndex
from safeloader._snapshot.program.settings import Settings
from safeloader._transport import tokens
from safeloader._transport.encoding import TokenPickler
from safeloader._transport.memory import with_files

if TYPE_CHECKING:
    import torch


def preparation(payload: Payload) -> Prepare:
    """Make the `Prepare` message, which has a new worker import early what this payload needs."""
    return Prepare(Settings.capture(), _script_code(payload), payload.libraries)


def share_libraries(payload: Payload, needs: Needs) -> None:
    """With `share_imports`, have the importer begin on the libraries that this payload needs."""
    if needs.shared:
        import_list.note_reloads(needs.reloads)
        script = payload.script.source.code if payload.script else None
        import_list.share_needs(payload.libraries, script)


def _script_code(payload: Payload) -> ScriptCode | None:
    if payload.script is None:
        return None
    source = payload.script.source
    return ScriptCode(marshal.dumps(source.code), source.path, payload.script.package)


class PayloadSender:
    """Puts a payload into shared memory, and describes it in `delivery`.

    Workers can load it for as long as `shared` lives. `dumps` pickles anything else for those
    workers, such as a batch's indices, so that its classes are the very ones that came with the
    dataset.
    """

    def __init__(self, payload: Payload, cache: PayloadCache, device: torch.device | None) -> None:
        self.shared, self.kept = [cache.store(payload)], payload.kept
        script = _script_code(payload)
        destination = None if device is None else str(device)
        self.delivery = Delivery(Settings.capture(), script, self.shared[0].ref, destination)
        self.dumps = functools.partial(
            with_files, TokenPickler(_References(payload, self.shared)).dumps
        )


class _References:
    """Says how to pickle a class or function so that a worker finds its own copy of it.

    A call returns the reduction for a definition, or None if a worker can simply import it. A class
    or function of the user's that did not go with the payload is put into shared memory when it is
    first needed.
    """

    def __init__(self, payload: Payload, shared: list[SharedPayload]) -> None:
        self._known: dict[int, Reduction] = {}
        self._described = {*map(id, payload.definitions)}
        self._modules = ModuleIndex(payload.script)
        self._shared = shared

    def __call__(self, definition: Any) -> Any:
        key = id(definition)
        if key in self._described:
            return tokens.resolve, (tokens.issue(definition), unpacking.definition, key)
        if key not in self._known:
            if self._modules.is_library(definition) or self._modules.is_imported(definition):
                return None
            stored = PayloadCache().store(
                pack(definition, import_script=bool(self._modules.script))
            )
            self._shared.append(stored)
            self._known[key] = (
                tokens.resolve,
                (tokens.issue(definition), unpacking.unpack, stored.ref),
            )
        return self._known[key]
