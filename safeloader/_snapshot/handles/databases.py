"""Opens SQLite and LMDB databases again in a worker, for reading.

Neither library tells all that an object was opened with. A SQLite connection is therefore asked
small queries whose answers give its options away. An LMDB transaction or database is recognised
by its contents.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import hashlib
import importlib
import itertools
import os
import pathlib
import pickle
import sys
import urllib.parse
import weakref
from typing import Any

from safeloader._inspection.graph import Reduction
from safeloader._snapshot.handles import files
from safeloader._snapshot.handles.files import OpenFiles

_SETTINGS = "row_factory", "text_factory", "isolation_level"
# These pragmas change the order of rows, or the names of columns.
_PRAGMAS = "reverse_unordered_selects", "automatic_index", "full_column_names", "short_column_names"
_DEFAULT_TIMEOUT = 5000  # milliseconds for which `sqlite3.connect` waits for a lock
_MOST_NAMED = 128  # databases in one LMDB environment

# In a worker: the payload's LMDB environments by their data files, each with its open databases.
_environments: dict[str, tuple[Any, list[Any]]] = {}
_found_before: weakref.WeakSet[Any] = weakref.WeakSet()  # environments that modules have opened


def reduce_connection(connection: Any, open_files: OpenFiles) -> Reduction:
    """Reduce a SQLite connection to its files and the options that shape its results.

    A connection is refused if it holds something that its files do not, such as uncommitted rows,
    temporary tables or functions of its own.
    """
    import sqlite3

    if connection.in_transaction and _has_changes(connection):
        raise pickle.PicklingError("the connection has changes that are not committed")
    with contextlib.closing(sqlite3.connect(":memory:")) as fresh:
        if _extensions(connection) - _extensions(fresh):
            raise pickle.PicklingError("the connection has temporary tables or its own functions")
    paths = _paths(connection)
    files.require_read_only(all(map(os.path.isabs, paths.values())))
    databases = {
        name: (open_files.path(path), _is_immutable(connection, name))
        for name, path in paths.items()
    }
    detect_types = _detect_types(connection)
    pragmas = {x: _rows(connection, f"pragma {x}")[0][0] for x in (*_PRAGMAS, "busy_timeout")}
    pragmas["busy_timeout"] = max(pragmas["busy_timeout"], _DEFAULT_TIMEOUT)
    options = {
        "pragmas": pragmas,
        "databases": databases,
        "detect_types": detect_types,
        "adapters": _users_own({cls: x for (cls, _), x in sqlite3.adapters.items()}),
        "converters": _users_own(sqlite3.converters) if detect_types else {},
        "settings": {name: getattr(connection, name) for name in _SETTINGS},
    }
    # `total_changes` counts rows, so it misses an open transaction's `create`, `alter` and `drop`.
    expected = _schema_versions(connection) if connection.in_transaction else {}
    return files.reopen, (_connect, databases["main"][0], options, 0, _schema_versions, expected)


def _schema_versions(connection: Any) -> files.Facts:
    """Read how often the tables of each database have been altered.

    As a worker's first read, this also fails if only the trainer's `nolock=` or `vfs=` can reach
    a file.
    """
    queries = [f"pragma {_quoted(name)}.schema_version" for name in _paths(connection)]
    return {"tables": [_rows(connection, query) for query in queries]}


def _paths(connection: Any) -> dict[str, str]:
    """List the files of the main and the attached databases, by the names that SQL calls them."""
    listed = _rows(connection, "pragma database_list")
    return {name: path for _, name, path in listed if name != "temp"}


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def _is_immutable(connection: Any, name: str) -> bool:
    """Tell whether this database of the connection was opened with `?immutable=1`.

    Python does not keep the address. But SQLite holds an immutable database in exclusive mode for
    good, and otherwise does that only for a write-ahead log that no other process may read.
    """
    pragma = f"pragma {_quoted(name)}."
    if _rows(connection, pragma + "locking_mode") != [("exclusive",)]:
        return False
    _rows(connection, pragma + "schema_version")  # the first read opens the log
    try:
        stays = _rows(connection, pragma + "locking_mode = normal") == [("exclusive",)]
    finally:
        _rows(connection, pragma + "locking_mode = exclusive")
    if stays and _rows(connection, pragma + "journal_mode") == [("wal",)]:
        raise pickle.PicklingError("its exclusive locking mode keeps other processes out")
    return stays


def _has_changes(connection: Any) -> bool:
    """Tell whether the connection's open transaction may have written.

    With `autocommit=False` a transaction is always open, so being in one proves nothing.
    """
    return getattr(connection, "autocommit", None) is not False or bool(connection.total_changes)


def _rows(connection: Any, query: str) -> list[tuple[Any, ...]]:
    """Run a query, and give plain rows whatever factories the connection has."""
    text_factory, connection.text_factory = connection.text_factory, str
    try:
        with contextlib.closing(connection.cursor()) as cursor:
            cursor.row_factory = None
            return list(cursor.execute(query))
    finally:
        connection.text_factory = text_factory


def _extensions(connection: Any) -> set[tuple[Any, ...]]:
    """List what a connection has beside its files: functions, collations and temporary tables."""
    names = {row[:2] for row in _rows(connection, "pragma function_list")}
    names |= {(row[1].upper(),) for row in _rows(connection, "pragma collation_list")}
    # A NOCASE that the user has replaced keeps its name. SQLite's own folds only ASCII.
    names |= {*_rows(connection, "select 'é' > 'É' collate nocase")}
    return names | {*_rows(connection, "select 'temp', cast(name as blob) from temp.sqlite_master")}


def _detect_types(connection: Any) -> int:
    """Find the `detect_types=` argument that the connection was opened with.

    No attribute has it. So this registers a converter that turns integers into `...`, and sees
    whether a column's name or its declared type makes SQLite call that converter.
    """
    import sqlite3

    queries = [
        f"select rootpage from {_quoted(x)}.sqlite_master limit 1" for x in _paths(connection)
    ]
    with _registered({}, {"INT": lambda _: ...}):
        by_name = _rows(connection, 'select 1 as "one [int]"')
        by_type = [row for query in queries for row in _rows(connection, query)]
    found = (sqlite3.PARSE_COLNAMES, by_name), (sqlite3.PARSE_DECLTYPES, by_type)
    return sum(flag for flag, rows in found if (...,) in rows)


def _users_own(table: dict[Any, Any]) -> dict[Any, Any]:
    """Copy a table of adapters or converters, without the defaults that `sqlite3` has for dates."""
    return {k: x for k, x in table.items() if getattr(x, "__module__", "") != "sqlite3.dbapi2"}


def _registered(adapters: dict[type, Any], converters: dict[str, Any]) -> contextlib.ExitStack:
    """Register adapters and converters for the whole process, until the result is closed."""
    import sqlite3

    undo = contextlib.ExitStack()
    tables: list[dict[Any, Any]] = [sqlite3.adapters, sqlite3.converters]
    for table in tables:
        undo.callback(_restore, table, dict(table))
    for cls, adapter in adapters.items():
        sqlite3.register_adapter(cls, adapter)
    for name, converter in converters.items():
        sqlite3.register_converter(name, converter)
    return undo


def _restore(table: dict[Any, Any], before: dict[Any, Any]) -> None:
    """Change `table` in place so that it equals `before` again."""
    table.update(before)
    for key in table.keys() - before.keys():
        del table[key]


def _read_only_uri(path: pathlib.PurePath) -> str:
    """Make SQLite's read-only address for an absolute path.

    SQLite takes no host name, so the server of a Windows share goes into the path.
    """
    text = urllib.parse.quote(os.fsencode(path.as_posix()), safe="/:")
    return f"file://{'' if text.startswith('/') else '/'}{text}?mode=ro"


def _connect(
    _main: str,
    databases: dict[str, tuple[str, bool]],
    pragmas: dict[str, int],
    detect_types: int,
    adapters: dict[type, Any],
    converters: dict[str, Any],
    settings: dict[str, Any],
) -> Any:
    """Connect for reading. `databases` gives each one's path, and whether it is immutable."""
    import sqlite3

    addresses = {
        name: _read_only_uri(pathlib.Path(path)) + "&immutable=1" * is_immutable
        for name, (path, is_immutable) in databases.items()
    }
    connection = sqlite3.connect(
        addresses.pop("main"), detect_types=detect_types, check_same_thread=False, uri=True
    )
    files.closed_later(_registered(adapters, converters))
    for name, number in pragmas.items():
        _rows(connection, f"pragma {name} = {number}")
    for name, address in addresses.items():
        connection.execute("attach ? as ?", (address, name))
    for name, value in settings.items():
        setattr(connection, name, value)
    return connection


def reduce_cursor(cursor: Any) -> Reduction:
    """Reduce a SQLite cursor to a new one. Rows that were not fetched yet stay behind."""
    had_rows = cursor.description is not None
    return _cursor, (cursor.connection, cursor.row_factory, cursor.arraysize, had_rows)


def _cursor(connection: Any, row_factory: Any, arraysize: int, had_rows: bool) -> Any:
    cursor = connection.cursor(_cursor_without_rows()) if had_rows else connection.cursor()
    cursor.row_factory, cursor.arraysize = row_factory, arraysize
    return cursor


@functools.cache
def _cursor_without_rows() -> type:
    """Make a cursor class that raises if rows are fetched before it has run a query.

    An ordinary new cursor would give no rows, as if the trainer's query had found none.
    """
    import sqlite3

    def guarded(name: str) -> Any:
        def fetch(cursor: Any, *args: Any, **kwargs: Any) -> Any:
            if cursor.description is None and cursor.lastrowid is None:
                raise pickle.PicklingError(
                    "The rows of a query that the main process ran do not reach workers. "
                    "Fix: run the query in __iter__ or __getitem__, or keep cursor.fetchall()."
                )
            return getattr(sqlite3.Cursor, name)(cursor, *args, **kwargs)

        return fetch

    names = "fetchone", "fetchmany", "fetchall", "__next__"
    return type("Cursor", (sqlite3.Cursor,), {name: guarded(name) for name in names})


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
                return _database, ([environment], _fingerprint(transaction))
        raise pickle.PicklingError("its environment must be kept too, in an earlier attribute")

    def _all_open(self) -> list[Any]:
        """List the arguments for `_environment` of every environment that this process has open."""
        paths = self._open_files.descriptors
        found = [path for path in paths if os.path.basename(path) == "data.mdb"]
        files.require_read_only(found)
        locks = {path: os.path.join(os.path.dirname(path), "lock.mdb") in paths for path in found}
        return [(files.path_of(paths[x], x), {"subdir": True, "lock": locks[x]}) for x in found]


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
        files.closers.append(lambda: _environments.pop(path))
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
    name, has_folder = environment.path(), environment.flags()["subdir"]
    return open_files.path(os.path.join(name, "data.mdb") if has_folder else name)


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


def _database(candidates: list[Any], fingerprint: tuple[Any, ...]) -> Any:
    return _find(candidates, fingerprint)[1]
