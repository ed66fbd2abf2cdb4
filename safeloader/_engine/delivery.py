"""Pickles a loader's dataset, and makes the messages that bring it and its indices to workers."""

from __future__ import annotations

import functools
import marshal
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader

from safeloader._batches.messages import Delivery, Prepare, ScriptCode
from safeloader._check.packing import present
from safeloader._check.sizes import largest_parts
from safeloader._check.startup import Inspector, sampler_parts
from safeloader._compat import loading
from safeloader._device import resolve_device
from safeloader._engine.options import Options
from safeloader._engine.pool import InitFunction, Needs, shared_pool
from safeloader._engine.stats import Resending, SendingFigures
from safeloader._importer import import_list
from safeloader._inspection.graph import Reduction
from safeloader._snapshot.handles.descriptors import Inherited, needs_spawning
from safeloader._snapshot.pickling import unpacking
from safeloader._snapshot.pickling.payload import Payload
from safeloader._snapshot.pickling.pickler import pack
from safeloader._snapshot.pickling.store import PayloadCache, SharedPayload
from safeloader._snapshot.program.modules import ModuleIndex
from safeloader._snapshot.program.script import note_loader_use
from safeloader._snapshot.program.settings import Settings
from safeloader._transport import tokens
from safeloader._transport.encoding import TokenPickler
from safeloader._transport.memory import with_files

_SHARING = {"multiprocessing.managers", "multiprocessing.shared_memory"}


class Shipment(NamedTuple):
    """A dataset that is ready for workers to load."""

    sender: PayloadSender
    needs: Needs
    figures: SendingFigures
    shares_values: bool  # whether the trainer can still change a value that workers read


class Shipper:
    """Pickles one loader's dataset for each epoch, and keeps what makes the next time cheaper."""

    def __init__(self) -> None:
        self._shared_copy = PayloadCache()
        self._inspector = Inspector()
        self._init = InitFunction()
        self._measured = SendingFigures()  # of the epoch in which the largest parts were found
        # If they are to be found again: the objects that were not pickled, and the large globals.
        self._to_measure: tuple[list[object], list[tuple[str, int]]] | None = None

    def pack(
        self, loader: DataLoader[Any], options: Options, sending: bool
    ) -> tuple[Payload, Needs]:
        """Check and pickle what workers need. Returns the payload, and the `Needs` for the pool.

        Unless `sending`, this is only a quick check, and the payload cannot be loaded.
        """
        if options.workers_for(loader):
            note_loader_use(running=sending)
        payload = self._inspector.pack(
            loading.roots(loader.dataset, loader.collate_fn, loader.worker_init_fn),
            sampler_parts(loader),
            pickling=options.pickling,
            import_script=options.import_script,
            copy_devices=sending,
        )
        inits, reloads = self._init.marks(loader.worker_init_fn), shared_pool().count_reloads()
        fresh, shared = not options.reuse_workers, options.shares_imports()
        shared = shared and not needs_spawning(payload.at_start)
        return payload, Needs(payload.script, payload.at_start, inits, fresh, reloads, shared)

    def ship(
        self, loader: DataLoader[Any], options: Options, warn: Callable[[str], None]
    ) -> Shipment:
        """Put the dataset, as it is now, into shared memory for workers to load."""
        began = time.thread_time()
        payload, needs = self.pack(loader, options, sending=True)
        seconds = time.thread_time() - began
        size = len(payload.data) + sum(size for _, size in payload.large_globals)
        share_libraries(payload, needs)
        for text in payload.warnings:
            warn(text)
        sender = PayloadSender(payload, self._shared_copy, resolve_device(options.device))
        shared_pool().keep(self._shared_copy)
        largest = self._measured.largest
        figures = SendingFigures(seconds, size, sender.shared[0].size, needs.shared, largest)
        figures.kept_bytes = payload.plain_data.size if payload.plain_data else 0
        if options.is_tuned(loader):
            figures.resending = Resending.TUNED
        elif loader.persistent_workers:
            figures.resending = Resending.NEVER
        if figures.is_slow and abs(size - self._measured.pickled_bytes) > size / 4:
            unsent = [*(each.value for each in payload.left_behind), *payload.arrays.shared_owners]
            self._to_measure = [*unsent, *payload.kept_objects], payload.large_globals
        return Shipment(sender, needs, figures, _shares_values(payload))

    def release(self) -> None:
        """Let go of the shared copy, and of the data that workers keep, which they then free."""
        self._shared_copy.clear()
        self._inspector = Inspector()

    def measure(self, loader: DataLoader[Any], figures: SendingFigures) -> None:
        """Add the dataset's largest parts to `figures`, if it was slow to pickle.

        That costs another pickling, so it is repeated only if the size has changed by a quarter.
        """
        wanted, self._to_measure = self._to_measure, None
        if wanted:
            roots = present(loading.roots(loader.dataset, loader.collate_fn, loader.worker_init_fn))
            figures.largest, self._measured = largest_parts(roots, *wanted), figures


def _shares_values(payload: Payload) -> bool:
    """Whether workers get a lock, a queue, a manager's object, or writable shared memory."""
    owners = *payload.arrays.shared_owners, *payload.state_arrays.shared_owners
    return (
        any(isinstance(x, torch.UntypedStorage) for x in owners)
        or any(isinstance(x, np.ndarray) and x.flags.writeable for x in owners)
        or any(type(x) is not Inherited for x in payload.at_start)
        or not _SHARING.isdisjoint(payload.libraries)
    )


def preparation(payload: Payload) -> Prepare:
    """Make the `Prepare` message, which has a new worker import early what this payload needs."""
    return Prepare(Settings.capture(), _script_code(payload), payload.libraries)


def share_libraries(payload: Payload, needs: Needs) -> None:
    """With `share_imports`, have the importer begin on the libraries that this payload needs."""
    if needs.shared:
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
        self.shared, self.withheld = [cache.store(payload)], payload.withheld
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
            return tokens.reduce_original(definition, unpacking.definition, key)
        if key not in self._known:
            if self._modules.is_library(definition) or self._modules.is_imported(definition):
                return None
            stored = PayloadCache().store(
                pack(definition, import_script=bool(self._modules.script))
            )
            self._shared.append(stored)
            self._known[key] = tokens.reduce_original(definition, unpacking.unpack, stored.ref)
        return self._known[key]
