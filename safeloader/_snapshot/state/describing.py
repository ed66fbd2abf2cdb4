"""In the trainer: takes the steps that `__init__.py` lists, and adds the state to a payload."""

from __future__ import annotations

import pickle
import sys

from safeloader._inspection.ownership import is_users
from safeloader._inspection.parts import attributes_of
from safeloader._snapshot.handles.descriptors import logs_among
from safeloader._snapshot.pickling.fingerprints import fingerprint
from safeloader._snapshot.pickling.packer import Packer
from safeloader._snapshot.pickling.payload import Payload
from safeloader._snapshot.program.modules import ModuleIndex
from safeloader._snapshot.program.reach import Reach
from safeloader._snapshot.state.capture import Capture
from safeloader._snapshot.state.choosing import Choice
from safeloader._snapshot.state.holes import Holes
from safeloader._snapshot.state.records import SMALL, out_of_band
from safeloader._snapshot.state.table import Record, State
from safeloader._snapshot.state.watching import Libraries


def add_state(payload: Payload, packer: Packer, reach: Reach, goes_on: bool) -> Capture:
    """Add the trainer's state to a payload whose dataset has just been pickled. Return its table.

    The state may refer to objects in the dataset's pickle, as when a global is also an attribute of
    the dataset. A list of these is written as a second pickle after the dataset's, so that a worker
    gets one object for both places.

    Args:
        packer: Has pickled the dataset.
        reach: Has been given the dataset's classes and functions.
        goes_on: Whether workers do without set-up that cannot be sent, as `pickling="quiet"` asks.
    """
    modules, arrays = packer.modules, packer.arrays
    packer.held |= {id(obj): obj for obj in arrays.carried_storages()}
    table, (main, *others) = Capture(modules, packer.held, arrays), modules.all_users()
    libraries = Libraries(table, [main, *others])
    # The script goes last. Its section is made anew each time, and so should own few objects.
    table.add_modules([*(x for x in others if x.file), main])
    table.add(packer.references)
    orphans = table.add_orphans()
    choice = Choice(table, reach, payload.large_globals)
    choice.follow()
    variables = libraries.describe(reach, goes_on)
    orphans |= table.add_orphans()
    table.add(arguments := [x for call in libraries.calls for x in call.arguments])
    reach.add(arguments)
    choice.follow()
    choice.follow_possible()
    holes = Holes(table, choice, reach, payload, goes_on)
    holes.decide()
    holes.reset_flags()
    calls = [
        (call.name, table.add([call.apply, *call.arguments]), not goes_on)
        for call in (*libraries.calls, *holes.calls)
    ]
    holes.decide()
    sections, inside, shared = table.close()
    records = [key for key in choice.reached if type(table.nodes.get(key)) is Record]
    for key in records:  # in case unpickling fails
        payload.withheld.add(table.objects[key])
    payload.withheld.records, payload.withheld.inside = {*table.contents}, table.inside
    users = [x for x in sorted(reach.user_modules) if (info := modules.named(x)) and info.imported]
    streams = [x for x in (sys.stdout, sys.stderr) if is_users(x)]  # such as a `Tee`
    logs = logs_among([*holes.imported, *(x for y in streams for x in attributes_of(y).values())])
    state = State(
        sections=sections,
        inside=inside,
        modules=table.scopes,
        read=choice.read | dict.fromkeys(orphans),
        imports=[*library_modules(modules, reach), *users],
        variables=variables,
        calls=calls,
        resets=holes.resets,
        logs=[*map(id, logs)],
        buffers=out_of_band(arrays),
        digests=_digests(table, records, {record for record, _ in inside.values()}),
    )
    packer.dump(shared)  # the packer has seen them all, so this points back
    if arrays.copies_devices:  # or else nobody will load it
        payload.state = pickle.dumps(state, 5)
    payload.state_arrays, payload.read = table.arrays, {*state.read}
    payload.definitions = [x for section in table.sections.values() for x in section.definitions]
    payload.at_start += [*table.at_start, *logs]
    payload.differences += [*libraries.differences, *table.arrays.differences()]
    return table


def library_modules(modules: ModuleIndex, reach: Reach) -> list[str]:
    """The names of the libraries' modules that worker code needs."""
    names = map(modules.library_name, reach.from_libraries)
    return [*dict.fromkeys(name[0] for name in names if name)]


def _digests(table: Capture, keys: list[int], shares_parts: set[int | None]) -> dict[int, bytes]:
    """Fingerprint the records whose copies may lack something, since a library has pickled them.

    A worker uses its own object if that is equal. This is left out for a record that is large, or
    that shares objects with another.
    """
    found = {}
    for key in keys:
        contents = table.contents[key]
        is_tied = key in shares_parts or any(
            x not in table.nodes or x in table.contents for x in contents.referred
        )
        if contents.uses_librarys_hook and contents.size <= SMALL and not is_tied:
            found[key] = fingerprint(table.objects[key], whole=True)
    return {key: digest for key, digest in found.items() if digest}
