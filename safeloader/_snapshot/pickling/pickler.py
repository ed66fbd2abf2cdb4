"""Packs a payload: the pickle of an object for workers, and the trainer's state to go with it."""

from __future__ import annotations

import functools
import io
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from safeloader._inspection.names import may_iterate
from safeloader._interrupts import raise_if_from_handler, without_collector
from safeloader._snapshot.handles.descriptors import files_to_inherit
from safeloader._snapshot.handles.spawning import as_if_spawning
from safeloader._snapshot.keeping.keeper import DatasetPacker, Keeper
from safeloader._snapshot.pickling import identities
from safeloader._snapshot.pickling.packer import Packer
from safeloader._snapshot.pickling.payload import Payload
from safeloader._snapshot.pickling.training import AttributeFilter, AttributeHints
from safeloader._snapshot.program.modules import ModuleIndex
from safeloader._snapshot.program.reach import Reach
from safeloader._snapshot.program.script import Script, choose_script
from safeloader._snapshot.state import capture
from safeloader._snapshot.state.describing import add_state, library_modules
from safeloader._transport.memory import collect_files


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
    keeper = hints.keeper if attributes and with_state and copy_devices else None
    if attributes:
        attributes.goes_on = goes_on
    if keeper:
        keeper.begin_payload()

    def attempt() -> Payload | None:
        kind = DatasetPacker if with_state else Packer
        packer = kind(io.BytesIO(), ModuleIndex(script), attributes, copy_devices, most_instances)
        return _attempt(obj, packer, keeper, hints, goes_on)

    while True:
        try:
            payload, files = as_if_spawning(lambda: collect_files(attempt))
        except Exception as error:
            raise_if_from_handler(error)
            if not attributes or attributes.thorough:
                hints.attributes = AttributeHints()
                raise
            # Try again, and this time leave behind unread attributes that cannot be pickled.
            attributes.thorough = True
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


def _can_pickle(modules: ModuleIndex, value: object) -> bool:
    try:
        Packer(io.BytesIO(), modules).dump(value)
    except Exception as error:
        raise_if_from_handler(error)
        return False
    return True


@without_collector
def _attempt(
    obj: object, packer: Packer, keeper: Keeper | None, hints: Hints, goes_on: bool
) -> Payload | None:
    """Make one attempt at packing. Return None if the caller must try again.

    That happens if the pickle turns out to need substitutes or to hold data that workers can keep,
    or if an attribute was left behind and code found later reads it. `hints` records the reason,
    for the next attempt.
    """
    modules, attributes = packer.modules, packer.attributes
    if attributes:
        attributes.left = []
    positions = keeper.begin_attempt(packer) if keeper else {}
    packer.substitutes = positions | identities.substitutes
    if hints.iterated is not None:
        packer.substitutes |= identities.ordered_sets([obj], hints.iterated, positions)
    packer.dump(obj)
    if (keeper and keeper.reconsider(packer.held)) or (attributes and attributes.reconsider()):
        return None
    reach = Reach(modules)
    reach.add_instances_of(packer.instantiated())
    reach.add([*packer.references, *packer.library_definitions])
    reach.follow()
    if _needs_substitutes(packer.file.getvalue(), reach, hints) and packer.arrays.copies_devices:
        return None
    payload = Payload(
        arrays=packer.arrays,
        script=modules.script,
        at_start=packer.at_start,
        carried=packer.carried,
        left_behind=attributes.left if attributes else [],
        skipped=packer.skipped,
    )
    if isinstance(packer, DatasetPacker):
        packer.held |= keeper.entries if keeper else {}
        packer.keeper = None  # what is pickled from here on is no part of the dataset
        table = add_state(payload, packer, reach, goes_on)
        if _learn_constants(reach):  # some code of the state's has tested them
            return None
        if keeper:
            if not keeper.settle(table.all_objects, modules):
                return None
            payload.plain_data, payload.kept_objects = keeper.stored, [*keeper.entries.values()]
    payload.at_start += files_to_inherit(function.__code__ for function in reach.functions)
    payload.at_start = [*{id(x): x for x in payload.at_start}.values()]
    packer.arrays.met_device |= payload.state_arrays.met_device
    if packer.arrays.met_device:
        payload.carried.add("device tensor")
    payload.data, payload.libraries = packer.file.getvalue(), library_modules(modules, reach)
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
