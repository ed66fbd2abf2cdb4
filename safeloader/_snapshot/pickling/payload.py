"""What packing makes of a dataset: `pickler.py` begins it, and `state/describing.py` ends it."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field

from safeloader._snapshot.arrays.buffers import Arrays
from safeloader._snapshot.keeping.keeper import Stored
from safeloader._snapshot.pickling.fingerprints import Unsent
from safeloader._snapshot.pickling.training import LeftBehind
from safeloader._snapshot.program.script import Script
from safeloader._transport.memory import SharedFile


@dataclass
class Payload:
    """A pickle for workers, with its arrays, the trainer's state, and what packing has found.

    No array has been copied yet. `store.py` does that.
    """

    arrays: Arrays
    script: Script | None
    at_start: list[object]  # objects, such as locks, that a worker can only get as it starts
    # A mark for each thing that plain pickle may fail on. If there is none, it would surely work.
    carried: set[Hashable]
    left_behind: list[LeftBehind]
    skipped: list[object]  # instances beyond `most_instances`; with any, `data` cannot be loaded
    data: bytes = b""
    libraries: list[str] = field(default_factory=list)  # the modules that a worker will need
    warnings: list[str] = field(default_factory=list)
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
    # Each unsent object that workers read, and whether they have no replacement for it.
    unsent: list[tuple[object, bool]] = field(default_factory=list)
