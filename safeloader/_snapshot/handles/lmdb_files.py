"""Opens LMDB environments, transactions and databases again in a worker, for reading."""

from __future__ import annotations

import contextlib
import gc
import hashlib
import importlib
import itertools
import os
import pickle
import sys
import weakref
from typing import Any

import numpy as np

from safeloader._inspection.graph import Reduction
from safeloader._snapshot.arrays.origins import MappedFile, Origins
from safeloader._snapshot.handles import files
from safeloader._snapshot.handles.files import OpenFiles
from safeloader._snapshot.pickling.making import at_epochs_end

_MOST_NAMED = 128  # databases in one environment

# In a worker: the payload's environments by their data files, each with its open databases.
_environments: dict[str, tuple[Any, list[Any]]] = {}
_found_before: weakref.WeakSet[Any] = weakref.WeakSet()  # environments that modules have opened


class Lmdb:
    """Reduces the LMDB objects of one pickle.

    A transaction or a database does not tell its environment or its name. So it is sent as a list
    of the environments that it may belong to, and a fingerprint of its contents. The worker opens
    the databases of those environments, and picks the one with that fingerprint.
    """

    def __init__(self, open_files: OpenFiles) -> None:
        self._open_files = open_files
        self._met: list[Any] = []

    def environment(self, environment: Any) -> Reduction:
        """Reduce an environment. A worker opens it for reading, even if the trainer's writes."""
        flags, path = environment.flags(), _data_file(environment, self._open_files)
        options = {name: flags[name] for name in ("subdir", "lock", "readahead", "meminit")}
        options["max_readers"] = environment.max_readers()
        options["map_size"] = environment.info()["map_size"]  # the room for a database to grow
        self._met.append(environment)
        return _environment, (path, options)

    def transaction(self, transaction: Any) -> Reduction:
        """Reduce a transaction that reads the newest state of its database."""
        lmdb = importlib.import_module("lmdb")
        for environment in reversed(self._met):
            with contextlib.suppress(lmdb.Error):  # it refuses another environment's database
                transaction.stat(environment.open_db())
                if transaction.id() != environment.info()["last_txnid"]:
                    raise pickle.PicklingError("the transaction writes, or reads an older state")
                candidates = [environment]
                break
        else:
            candidates = self._all_open()
        with transaction.cursor() as cursor:
            buffers = cursor.first() and type(cursor.key()) is not bytes
        return _transaction, (candidates, _fingerprint(transaction), buffers)

    def database(self, database: Any) -> Reduction:
        """Reduce what `open_db` returned. The pickler must have met its environment before."""
        lmdb = importlib.import_module("lmdb")
        for environment in reversed(self._met):
            with contextlib.suppress(lmdb.Error), environment.begin(database) as transaction:
                return _database, (environment, _fingerprint(transaction))
        raise pickle.PicklingError("its environment must be kept too, in an earlier attribute")

    def _all_open(self) -> list[Any]:
        """List the arguments for `_environment` of every environment that this process has open."""
        paths = self._open_files.by_path
        found = [path for path in paths if os.path.basename(path) == "data.mdb"]
        files.require_read_only(found)
        locks = {path: os.path.join(os.path.dirname(path), "lock.mdb") in paths for path in found}
        return [(self._open_files.path(x), {"subdir": True, "lock": locks[x]}) for x in found]


def _fingerprint(transaction: Any) -> tuple[Any, ...]:
    """Summarise a transaction's database by its version, its size, and the records at its ends."""
    digest = hashlib.sha256()
    with transaction.cursor() as cursor:
        for move, items in ((cursor.first, cursor.iternext), (cursor.last, cursor.iterprev)):
            move()
            for key, value in itertools.islice(items(), 4):
                digest.update(key)
                digest.update(value[:4096])
    return transaction.id(), transaction.stat(), digest.digest()


def _environment(data_file: str, options: dict[str, Any]) -> Any:
    """In a worker, open the environment of this data file, or return it if it is already open.

    LMDB does not let a process open an environment twice. If one of the user's modules opened it as
    the worker imported that module, that handle is used, and it stays open after the epoch.
    """
    lmdb, path = importlib.import_module("lmdb"), os.path.realpath(data_file)
    if path not in _environments:
        name = os.path.dirname(data_file) if options["subdir"] else data_file
        try:
            environment = lmdb.open(name, readonly=True, max_dbs=_MOST_NAMED, **options)
            files.closed_later(environment)
        except lmdb.Error as error:
            environment = _workers_own(path) if "already open" in str(error) else None
            if environment is None:
                raise files.not_the_same(name, f"opening it raised {error!r}") from error
        _environments[path] = environment, []
        at_epochs_end(_environments.pop, path)
    return _environments[path][0]


def _workers_own(path: str) -> Any:
    """Find the environment that this worker already has open for a data file, or return None.

    LMDB keeps no list of its environments, and the garbage collector does not track them. So this
    follows references from `sys.modules`. The search is breadth-first, so it soon ends if the
    environment is a global. Later epochs first try the environments found before.
    """
    lmdb, open_files = importlib.import_module("lmdb"), OpenFiles()
    seen: set[int] = set()
    level: list[Any] = [*_found_before, sys.modules]
    while level:
        for environment in [obj for obj in level if type(obj) is lmdb.Environment]:
            with contextlib.suppress(lmdb.Error, pickle.PicklingError):  # it is closed, or gone
                if os.path.samefile(_data_file(environment, open_files).path, path):
                    _found_before.add(environment)
                    return environment
        seen.update(map(id, level))
        level = [*{id(x): x for x in gc.get_referents(*level) if id(x) not in seen}.values()]
    return None


def _data_file(environment: Any, open_files: OpenFiles) -> files.KnownFile:
    """Find an environment's file. If its name fits several, the address of a record decides."""
    name = environment.path()
    if environment.flags()["subdir"]:
        name = os.path.join(name, "data.mdb")
    if len(open_files.fitting(name)) > 1:
        with environment.begin(buffers=True) as transaction, transaction.cursor() as cursor:
            if cursor.first():
                key = np.frombuffer(cursor.key(), np.uint8)  # this lies in the file's mapping
                file, _ = Origins(from_proc=True).find(key, key.ctypes.data) or (None, 0)
                name = file.path if isinstance(file, MappedFile) else name
    return open_files.path(name)


def _open_databases(environment: Any) -> list[Any]:
    """Open the main database and the named ones, whose names are keys of the main one.

    They are all opened now, because a transaction cannot use a database opened after it began.
    """
    lmdb, databases = importlib.import_module("lmdb"), [environment.open_db()]
    if environment.stat()["entries"] <= _MOST_NAMED:
        with environment.begin() as transaction:
            names = list(transaction.cursor().iternext(values=False))
        for name in names:
            with contextlib.suppress(lmdb.Error):  # an ordinary key
                databases.append(environment.open_db(name.rstrip(b"\0"), create=False))
    return databases


def _find(candidates: list[Any], fingerprint: tuple[Any, ...]) -> tuple[Any, Any]:
    """Find the one environment and database with this fingerprint, or raise.

    A candidate is an environment, or the arguments with which `_environment` gives one.
    """
    wanted = [_environment(*each) if type(each) is tuple else each for each in candidates]
    found = []
    for environment, databases in _environments.values():
        if environment not in wanted:
            continue
        if not databases:
            databases += _open_databases(environment)
        for database in databases:
            with environment.begin(database) as transaction:
                if _fingerprint(transaction) == fingerprint:
                    found.append((environment, database))
    if len(found) != 1:
        raise pickle.PicklingError(
            f"An LMDB transaction or database of the dataset matches {len(found)} databases on "
            "disk, so it cannot be opened again. Fix: keep the environment, commit what was "
            "written, and call open_db() and begin() on first use in __getitem__."
        )
    return found[0]


def _transaction(candidates: list[Any], fingerprint: tuple[Any, ...], buffers: bool) -> Any:
    environment, database = _find(candidates, fingerprint)
    return environment.begin(database, buffers=buffers)


def _database(environment: Any, fingerprint: tuple[Any, ...]) -> Any:
    return _find([environment], fingerprint)[1]
