"""Sends an epoch's dataset to workers, and then indices that may refer to the same classes."""

from __future__ import annotations

import functools
import marshal
from typing import TYPE_CHECKING, Any

from safeloader._inspect import tokens
from safeloader._payload import unpacking
from safeloader._payload.pickler import Payload, pack
from safeloader._payload.store import PayloadCache, SharedPayload
from safeloader._state.bindings import Reduction
from safeloader._state.modules import ModuleIndex
from safeloader._state.settings import Settings
from safeloader._transport.encoding import TokenPickler
from safeloader._transport.memory import with_files
from safeloader._workers.messages import Delivery, ScriptCode

if TYPE_CHECKING:
    import torch


class PayloadSender:
    """Stores a payload and describes it in `delivery`. Workers can load it while `shared` lives."""

    def __init__(self, payload: Payload, cache: PayloadCache, device: torch.device | None) -> None:
        self.shared = [cache.store(payload)]
        script = None
        if payload.script:
            source = payload.script.source
            script = ScriptCode(marshal.dumps(source.code), source.path, payload.script.package)
        destination = None if device is None else str(device)
        self.delivery = Delivery(Settings.capture(), script, self.shared[0].ref, destination)
        self.dumps = functools.partial(
            with_files, TokenPickler(_References(payload, self.shared)).dumps
        )


class _References:
    """Gives the reduction by which a worker finds its copy of a class or function."""

    def __init__(self, payload: Payload, shared: list[SharedPayload]) -> None:
        self._known: dict[int, Reduction] = {
            id(x): (tokens.resolve, (tokens.issue(x),)) for x in payload.definitions
        }
        self._modules = ModuleIndex(payload.script)
        self._shared = shared

    def __call__(self, definition: Any) -> Any:
        key = id(definition)
        if key not in self._known:
            if self._modules.is_library(definition):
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
