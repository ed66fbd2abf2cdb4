"""Packs a payload: the pickle of an object for workers, and the trainer's state to go with it."""

from __future__ import annotations

import functools
import io
import pickle
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

from safeloader._inspection.names import may_iterate
from safeloader._interrupts import raise_if_from_handler, without_collector
from safeloader._snapshot.arrays.buffers import Arrays
from safeloader._snapshot.handles.descriptors import files_to_inherit
from safeloader._snapshot.handles.spawning import as_if_spawning
from safeloader._snapshot.keeping.keeper import DatasetPacker, Keeper, Stored
from safeloader._snapshot.pickling import identities
from safeloader._snapshot.pickling.fingerprints import Unsent
from safeloader._snapshot.pickling.packer import Packer
from safeloader._snapshot.pickling.training import AttributeFilter, AttributeHints, LeftBehind
from safeloader._snapshot.program.modules import ModuleIndex
from safeloader._snapshot.program.reach import Reach
from safeloader._snapshot.program.script import Script, choose_script
from safeloader._snapshot.state import capture
from safeloader._snapshot.state.describing import describe, library_modules
from safeloader._snapshot.state.table import Record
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
    # How workers would differ from forked ones. Each is an error, unless the user has accepted it.
    differences: list[str] = field(default_factory=list)
    files: list[SharedFile] = field(default_factory=list)  # shared files that the pickles refer to
    # The rest is filled in only if the state is captured.
    plain_data: Stored | None = None  # what warm workers keep, which `data` only refers to
    kept_objects: list[object] = field(default_factory=list)  # the containers of that data
    state: bytes = b""
    state_arrays: Arrays = field(default_factory=lambda: Arrays(copy_devices=False))
    definitions: list[object] = field(default_factory=list)  # batches may refer to these
    withheld: Unsent = field(default_factory=Unsent)  # large objects that were not sent
    large_globals: list[tuple[str, int]] = field(default_factory=list)  # names, with their bytes
    read: set[int] = field(default_factory=set)  # the ids of the values that worker code reads
    unsent: list[tuple[object, bool]] = field(default_factory=list)  # see `Holes.lacking`


@dataclass
class Hints:
    """What earlier attempts to pack an object have found, so that next time one attempt will do."""

    keeper: Keeper = field(default_factory=Keeper)
    # If the pickle held a set: the names of the attributes that worker code may iterate over.
    iterated: frozenset[str] | None = None
    attributes: AttributeHints = field(default_factory=AttributeHints)


def pack(
    obj: Any,
    *,
    import_script: bool | None = None,
    copy_devices: bool = True,
    most_instances: int | None = None,
    leave_attributes: bool = False,
    with_state: bool = True,
    goes_on: bool = False,
    hints: Hints | None = None,
) -> Payload:
    """Pickle `obj` for workers, or raise whatever pickling raised. `Packer` explains the options.

    With `leave_attributes`, attributes that worker code does not read may stay in the trainer.
    `obj` must then be a mapping, from names such as "dataset", of everything that workers will run.
    A payload can be loaded only if it is made `with_state`. With `goes_on`, workers do without
    set-up and dropped attributes that cannot be sent, where they would otherwise raise.
    """
    script, refusal = choose_script(import_script)
    hints = hints or Hints()
    attributes = attribute_filter(obj, script, hints.attributes) if leave_attributes else None
    options = {"copy_devices": copy_devices, "most_instances": most_instances}
    has_failed = False
    keeper = hints.keeper if attributes and with_state and copy_devices else None
    if attributes:
        attributes.goes_on = goes_on
    if keeper:
        keeper.begin_payload()
    while True:
        try:
            attempt = functools.partial(
                _attempt, obj, script, attributes, keeper, hints, with_state, goes_on, options
            )
            payload, files = as_if_spawning(functools.partial(collect_files, attempt))
        except Exception as error:
            raise_if_from_handler(error)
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
    except Exception as error:
        raise_if_from_handler(error)
        return False
    return True


@without_collector
def _attempt(
    obj: object,
    script: Script | None,
    attributes: AttributeFilter | None,
    keeper: Keeper | None,
    hints: Hints,
    with_state: bool,
    goes_on: bool,
    options: dict[str, Any],
) -> Payload | None:
    """Make one attempt at packing. Return None if the caller must try again.

    That happens if the pickle turns out to need substitutes or to hold data that workers can keep,
    or if an attribute was left behind and code found later reads it. `hints` records the reason,
    for the next attempt.
    """
    modules, file = ModuleIndex(script), io.BytesIO()
    positions = keeper.begin_attempt() if keeper else {}
    make: Any = functools.partial(DatasetPacker, keeper=keeper) if with_state else Packer
    packer, left = make(file, modules, attributes, **options), list[LeftBehind]()
    packer.substitutes = positions | identities.substitutes
    if hints.iterated is not None:
        packer.substitutes |= identities.ordered_sets([obj], hints.iterated, positions)
    if attributes:
        attributes.left = left
    if keeper:
        keeper.introduce(packer)
    pickle.Pickler.dump(packer, obj)  # cloudpickle's own `dump` would hide a RecursionError
    if (keeper and keeper.reconsider(packer.held)) or (attributes and attributes.reconsider()):
        return None
    reach = Reach(modules)
    reach.add_instances_of(packer.instantiated())
    reach.add([*packer.references, *packer.library_definitions])
    reach.follow()
    if _needs_substitutes(file.getvalue(), reach, hints) and options["copy_devices"]:
        return None
    payload = Payload(
        data=b"",
        arrays=packer.arrays,
        script=script,
        at_start=packer.at_start,
        references=packer.references,
        carried=packer.carried | {_identity(item) for item in packer.definitions.by_value},
        warnings=[],
        left_behind=left,
        skipped=packer.skipped,
        libraries=library_modules(modules, reach),
    )
    if with_state:
        packer.held |= keeper.entries if keeper else {}
        packer.keeper = None  # what is pickled from here on is no part of the dataset
        list_objects = _add_state(payload, packer, reach, goes_on)
        if _learn_constants(reach):  # some code of the state's has tested them
            return None
        if keeper and keeper.entries and keeper.add_aliases(list_objects()):
            return None
        if keeper and not keeper.pickle_entries(modules):
            return None
        if keeper:
            payload.plain_data = keeper.end_payload()
            payload.kept_objects = [*keeper.entries.values()]
    payload.at_start += files_to_inherit(function.__code__ for function in reach.functions)
    packer.arrays.met_device |= payload.state_arrays.met_device
    if packer.arrays.met_device:
        payload.carried.add("device tensor")
    payload.data = file.getvalue()
    payload.differences += packer.arrays.differences()
    payload.warnings += modules.changed_files(reach.user_modules)
    return payload


def _learn_constants(reach: Reach) -> bool:
    """Record the constants that worker code tests with `is`, and tell whether any is new."""
    libraries = {getattr(x, "__module__", "") for x in reach.from_libraries if isinstance(x, type)}
    if is_new := identities.learn_constants(reach.functions, libraries):
        capture.earlier.clear()  # those sections have plain copies of them
    return is_new


def _needs_substitutes(data: bytes, reach: Reach, hints: Hints) -> bool:
    """Whether a pickle should have had substitutes that it lacks. If so, `hints` is updated."""
    before = hints.iterated
    if identities.sets_in(data):
        names = (may_iterate(function.__code__) for function in reach.functions)
        hints.iterated = frozenset(hints.iterated or ()).union(*names)
    return _learn_constants(reach) or before != hints.iterated


def _add_state(
    payload: Payload, packer: DatasetPacker, reach: Reach, goes_on: bool
) -> Callable[[], dict[int, object]]:
    """Capture the trainer's state and add it to a payload whose dataset has just been pickled.

    The state may refer to objects in the dataset's pickle, as when a global is also an attribute of
    the dataset. A list of these is written as a second pickle after the dataset's, so that a worker
    gets one object for both places.

    Return a function that lists the state's own objects, by their ids.
    """
    arrays, held = packer.arrays, packer.held
    held |= {id(obj): obj for obj in arrays.carried_storages()}
    buffers = tuple((span, arrays.spans[span][1]) for span in arrays.buffer_spans)
    found = describe(packer.modules, reach, held, arrays, packer.references, goes_on)
    pickle.Pickler.dump(packer, found.shared)  # the packer has seen them all, so this points back
    if arrays.copies_devices:  # or else nobody will load it
        record = Record(None, "", b"", 0, buffers, False)
        payload.state = pickle.dumps((found.state, record, found.references), 5)
    payload.at_start += [x for x in found.at_start if not any(x is y for y in payload.at_start)]
    payload.state_arrays, payload.definitions = found.arrays, found.definitions
    payload.withheld, payload.large_globals = found.unsent, found.sizes
    payload.read, payload.unsent = {*found.state.read}, found.lacking
    payload.libraries = library_modules(packer.modules, reach)
    payload.differences += [*found.differences, *found.arrays.differences()]
    return found.list_objects


def _identity(definition: Any) -> Hashable:
    """A key for a class or function. Closures that are made from the same code share a key."""
    return getattr(definition, "__code__", None) or id(definition)
