"""Packs a payload: the pickle of an object for workers, and the trainer's state to go with it."""

from __future__ import annotations

import functools
import io
import pickle
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

from safeloader._interrupts import without_collector
from safeloader._snapshot.arrays.buffers import Arrays
from safeloader._snapshot.handles.spawning import as_if_spawning
from safeloader._snapshot.nodes import Piece
from safeloader._snapshot.pickling.packer import NanPacker, Packer, has_pickled_nan
from safeloader._snapshot.pickling.training import AttributeFilter, AttributeHints, LeftBehind
from safeloader._snapshot.program.modules import ModuleIndex
from safeloader._snapshot.program.script import Script, choose_script
from safeloader._snapshot.reach import Reach
from safeloader._snapshot.state import Capture, Kept
from safeloader._transport.memory import SharedFile, collect_files


@dataclass
class Payload:
    """A pickle for workers, with its arrays, the trainer's state, and what packing has found.

    No array has been copied yet. `store.py` does that.
    """

    data: bytes
    arrays: Arrays
    script: Script | None
    at_start: list[object]  # objects, such as locks, that a worker can only get as it starts
    references: list[object]  # the definitions that the pickle refers to
    # A mark for each thing that plain pickle may fail on. If there is none, it would surely work.
    carried: set[Hashable]
    warnings: list[str]
    left_behind: list[LeftBehind]
    skipped: list[object]  # instances beyond `most_instances`; with any, `data` cannot be loaded
    libraries: list[str]  # the modules that a worker will need
    files: list[SharedFile] = field(default_factory=list)  # shared files that the pickles refer to
    # The rest is filled in only if the state is captured.
    state: bytes = b""
    state_arrays: Arrays = field(default_factory=lambda: Arrays(copy_devices=False))
    definitions: list[object] = field(default_factory=list)  # batches may refer to these
    kept: Kept = field(default_factory=Kept)  # large objects that were not sent
    large_globals: list[tuple[str, int]] = field(default_factory=list)  # names, with their bytes
    read: set[int] = field(default_factory=set)  # the ids of the values that worker code reads
    unsent: list[tuple[object, bool]] = field(default_factory=list)  # see `Capture.unsent`


@dataclass
class Hints:
    """What earlier attempts to pack an object have found, so that next time one attempt will do."""

    has_nan: bool = False  # whether the pickle held a NaN, and so needs `NanPacker`
    attributes: AttributeHints = field(default_factory=AttributeHints)


def pack(
    obj: Any,
    *,
    import_script: bool | None = None,
    copy_devices: bool = True,
    most_instances: int | None = None,
    leave_attributes: bool = False,
    with_state: bool = True,
    hints: Hints | None = None,
) -> Payload:
    """Pickle `obj` for workers, or raise whatever pickling raised. `Packer` explains the options.

    With `leave_attributes`, attributes that worker code does not read may stay in the trainer.
    `obj` must then be a mapping, from names such as "dataset", of everything that workers will run.
    A payload can be loaded only if it is made `with_state`.
    """
    script, refusal = choose_script(import_script)
    hints = hints or Hints()
    attributes = attribute_filter(obj, script, hints.attributes) if leave_attributes else None
    options = {"copy_devices": copy_devices, "most_instances": most_instances}
    has_failed = False
    while True:
        try:
            attempt = functools.partial(
                _attempt, obj, script, attributes, hints, with_state, options
            )
            payload, files = as_if_spawning(functools.partial(collect_files, attempt))
        except Exception:
            if has_failed or not attributes:
                hints.attributes = AttributeHints()
                raise
            # Try again, and this time leave behind unread attributes that cannot be pickled.
            has_failed = attributes.thorough = True
            continue
        if payload is not None:
            payload.files = files
            payload.warnings[:0] = filter(None, [refusal])
            return payload


def attribute_filter(
    roots: Mapping[str, object], script: Script | None, hints: AttributeHints
) -> AttributeFilter:
    """Make an `AttributeFilter` that uses `Packer` to test whether an attribute can be pickled."""
    modules = ModuleIndex(script)
    return AttributeFilter(roots, modules, functools.partial(_can_pickle, modules), hints)


class _Discard:
    """A file that throws away whatever is written to it."""

    def write(self, data: bytes) -> None:
        pass


def _can_pickle(modules: ModuleIndex, value: object) -> bool:
    try:
        pickle.Pickler.dump(Packer(_Discard(), modules), value)
    except Exception:
        return False
    return True


@without_collector
def _attempt(
    obj: object,
    script: Script | None,
    attributes: AttributeFilter | None,
    hints: Hints,
    with_state: bool,
    options: dict[str, Any],
) -> Payload | None:
    """Make one attempt at packing. Return None if the caller must try again.

    That happens if the pickle turns out to need `NanPacker`, or if an attribute was left behind and
    code found later reads it. `hints` records the reason, for the next attempt.
    """
    modules, file = ModuleIndex(script), io.BytesIO()
    packer = (NanPacker if hints.has_nan else Packer)(file, modules, attributes, **options)
    left: list[LeftBehind] = []
    if attributes:
        attributes.left = left
    pickle.Pickler.dump(packer, obj)  # cloudpickle's own `dump` would hide a RecursionError
    needs_nan = not hints.has_nan and has_pickled_nan(file.getvalue())
    hints.has_nan |= needs_nan
    if (attributes and attributes.reconsider()) or (needs_nan and options["copy_devices"]):
        return None
    held: dict[int, Any] = packer.memo.copy() if with_state else {}
    reach = Reach(modules, held)
    reach.add(packer.references, packer.instantiated())
    reach.add(packer.library_definitions)
    carried = packer.carried | {_identity(item) for item in packer.definitions.by_value}
    payload = Payload(
        data=b"",
        arrays=packer.arrays,
        script=script,
        at_start=packer.at_start,
        references=packer.references,
        carried=carried,
        warnings=[],
        left_behind=left,
        skipped=packer.skipped,
        libraries=[*dict.fromkeys([*packer.libraries, *reach.library_modules()])],
    )
    if with_state:
        _add_state(payload, packer, reach, held)
    packer.arrays.met_device |= payload.state_arrays.met_device
    packer.arrays.lost_sharing += payload.state_arrays.lost_sharing
    if packer.arrays.met_device:
        carried.add("device tensor")
    payload.data = file.getvalue()
    payload.warnings += [*packer.arrays.warnings(), *modules.changed_files(reach.user_modules)]
    return payload


def _add_state(payload: Payload, packer: Packer, reach: Reach, held: dict[int, Any]) -> None:
    """Capture the trainer's state and add it to a payload whose dataset has just been pickled.

    `held` has the objects in the dataset's pickle, by id. The state may refer to some of them too,
    as when a global is also an attribute of the dataset. A list of these shared objects is written
    as a second pickle after the dataset's, so that a worker gets one object for both places.
    """
    arrays = packer.arrays
    payload.state_arrays.copies_devices = arrays.copies_devices
    buffers = tuple((span, arrays.spans[span][1]) for span in arrays.buffer_spans)
    capture = Capture(packer.modules, reach, held, payload.state_arrays, len(arrays.spans))
    references = [*map(capture.part, packer.references)]
    state, shared, payload.definitions = capture.finish(payload.libraries)
    pickle.Pickler.dump(packer, shared)  # the packer has seen them all, so this only points back
    if arrays.copies_devices:  # or else nobody will load it
        payload.state = pickle.dumps((state, Piece(b"", references, [], 0, buffers)), 5)
    payload.at_start += [x for x in capture.at_start if not any(x is y for y in payload.at_start)]
    payload.kept, payload.large_globals = capture.kept, capture.sizes
    payload.read, payload.unsent = state.read, capture.unsent
    payload.warnings += capture.warnings


def _identity(definition: Any) -> Hashable:
    """A key for a class or function. Closures that are made from the same code share a key."""
    return getattr(definition, "__code__", None) or id(definition)
