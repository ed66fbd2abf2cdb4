"""In the trainer: takes the steps that `__init__.py` lists, and returns the finished state."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from safeloader._inspection.ownership import is_users
from safeloader._inspection.parts import attributes_of
from safeloader._snapshot.arrays.buffers import Arrays
from safeloader._snapshot.handles.descriptors import logs_among
from safeloader._snapshot.pickling.fingerprints import Unsent, fingerprint
from safeloader._snapshot.program.modules import ModuleIndex
from safeloader._snapshot.program.reach import Reach
from safeloader._snapshot.state.capture import Capture
from safeloader._snapshot.state.choosing import Choice
from safeloader._snapshot.state.holes import Holes
from safeloader._snapshot.state.records import SMALL
from safeloader._snapshot.state.table import Entry, Record, State
from safeloader._snapshot.state.watching import Libraries


class Described(NamedTuple):
    """The trainer's state, and what the trainer must keep or report about it."""

    state: State
    references: list[Entry]  # for the definitions that the dataset's pickle refers to
    shared: list[object]  # the dataset's objects that the state refers to
    arrays: Arrays
    at_start: list[object]
    definitions: list[object]  # the classes and functions that have tokens
    unsent: Unsent
    sizes: list[tuple[str, int]]  # the name and bytes of each large value that is sent
    lacking: list[tuple[object, bool]]  # as in `Holes`
    differences: list[str]  # the set-up that workers would lack
    list_objects: Callable[[], dict[int, object]]  # those that the state describes, by id


def describe(
    modules: ModuleIndex,
    reach: Reach,
    held: Mapping[int, Any],
    arrays: Arrays,
    references: list[object],
    goes_on: bool,
) -> Described:
    """Describe the state for a dataset that has just been pickled.

    Args:
        reach: Has been given the dataset's classes and functions.
        held: The objects in the dataset's pickle, by their ids.
        arrays: The dataset's arrays.
        references: The definitions that its pickle refers to.
        goes_on: Whether workers do without set-up that cannot be sent, as `pickling="quiet"` asks.
    """
    table, (main, *others) = Capture(modules, held, arrays), modules.all_users()
    libraries = Libraries(table, [main, *others])
    # The script goes last. Its section is made anew each time, and so should own few objects.
    table.add_modules([*(x for x in others if x.file), main])
    entries = [*map(table.entry, references)]
    table.finish()
    orphans = table.add_orphans()
    choice = Choice(table, reach)
    choice.follow()
    variables = libraries.describe(reach, goes_on)
    orphans |= table.add_orphans()
    for call in libraries.calls:
        for argument in call.arguments:
            table.entry(argument)
        reach.add(call.arguments)
    table.finish()
    choice.follow()
    choice.follow_possible()
    holes = Holes(table, choice, reach, goes_on)
    holes.decide()
    holes.reset_flags()
    calls = [
        (call.name, table.entry(call.apply), [*map(table.entry, call.arguments)], not goes_on)
        for call in (*libraries.calls, *holes.calls)
    ]
    table.finish()
    holes.decide()
    sections, inside, shared = table.close()
    records = [key for key in choice.reached if type(table.nodes.get(key)) is Record]
    for key in records:  # in case unpickling fails
        holes.unsent.add(table.objects[key])
    holes.unsent.records, holes.unsent.inside = {*table.contents}, table.inside
    users = [x for x in sorted(reach.user_modules) if (info := modules.named(x)) and info.imported]
    streams = [x for x in (sys.stdout, sys.stderr) if is_users(x)]  # such as a `Tee`
    logs = logs_among([*holes.imported, *(x for y in streams for x in attributes_of(y).values())])
    table.at_start += logs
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
        digests=_digests(table, records, {record for record, _ in inside.values()}),
    )
    definitions = [x for section in table.sections.values() for x in section.definitions]
    return Described(
        *(state, entries, shared, table.arrays, table.at_start, definitions, holes.unsent),
        *(choice.sizes, holes.lacking, libraries.differences, table.all_objects),
    )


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
