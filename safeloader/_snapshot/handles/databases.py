"""Opens a SQLite connection again in a worker.

A database on disk is opened for reading, and a database in memory is copied. A connection does not
tell all that it was opened with, so it is asked small queries whose answers give its options away.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import os
import pathlib
import pickle
import sys
import urllib.parse
from collections import Counter
from typing import Any

from safeloader._inspection.graph import Reduction
from safeloader._interrupts import uninterrupted
from safeloader._snapshot.handles import files
from safeloader._snapshot.handles.files import OpenFiles
from safeloader._snapshot.pickling.making import at_epochs_end

_SETTINGS = "row_factory", "text_factory", "isolation_level"
# These pragmas change the order of rows, or the names of columns.
_PRAGMAS = "reverse_unordered_selects", "automatic_index", "full_column_names", "short_column_names"
_DEFAULT_TIMEOUT = 5000  # milliseconds for which `sqlite3.connect` waits for a lock

Types = tuple[dict[type, Any], dict[str, Any]]  # adapters by class, and converters by name


def reduce_connection(open_files: OpenFiles, connection: Any) -> Reduction:
    """Reduce a SQLite connection to its databases and the options that shape its results.

    A connection is refused if it holds something that its databases do not, such as rows that are
    not yet committed to a file, temporary tables or functions of its own.
    """
    import sqlite3

    paths = _paths(connection)
    on_disk = {name for name, path in paths.items() if os.path.isabs(path)}
    has_changes = connection.in_transaction and _has_changes(connection)
    # Only a plain `:memory:` database, which SQLite holds as it does an immutable file, has its
    # uncommitted rows in its bytes. One from `deserialize` or `vfs=memdb` does not.
    if has_changes and (on_disk or not all(_is_immutable(connection, x) for x in paths)):
        raise pickle.PicklingError("the connection has changes that are not committed")
    with contextlib.closing(sqlite3.connect(":memory:")) as fresh:
        if _extensions(connection) - _extensions(fresh):
            raise pickle.PicklingError("the connection has temporary tables or its own functions")
    databases: dict[str, Any] = {}
    for name, path in paths.items():
        if name in on_disk:
            databases[name] = open_files.path(path), _is_immutable(connection, name)
        else:
            databases[name] = _contents(connection, name)
    detect_types = _detect_types(connection)
    pragmas = {x: _rows(connection, f"pragma {x}")[0][0] for x in (*_PRAGMAS, "busy_timeout")}
    pragmas["busy_timeout"] = max(pragmas["busy_timeout"], _DEFAULT_TIMEOUT)
    options = {
        "pragmas": pragmas,
        "databases": databases,
        "detect_types": detect_types,
        "types": users_types(with_converters=bool(detect_types)),
        "authorizer": _authorizer(connection),
        "settings": {name: getattr(connection, name) for name in _SETTINGS},
    }
    # `total_changes` counts rows, so it misses an open transaction's `create`, `alter` and `drop`.
    expected = _schema_versions(connection) if connection.in_transaction else {}
    main = databases["main"][0] if "main" in on_disk else ":memory:"
    return files.reopen, (_connect, main, options, 0, _schema_versions, expected)


def _contents(connection: Any, name: str) -> bytes:
    """Return the bytes of a database that is in memory."""
    if not hasattr(connection, "serialize"):
        raise pickle.PicklingError("a database in memory can be sent only from Python 3.11 on")
    is_empty = _rows(connection, f"pragma {_quoted(name)}.page_count") == [(0,)]
    return b"" if is_empty else bytes(connection.serialize(name=name))


def _authorizer(connection: Any) -> Any:
    """Find the function that `set_authorizer` was given, or return None.

    No attribute has it, and the connection refers to a trace callback in the same way. So the
    authorizer is replaced for a moment, to see which function the connection lets go of.
    """
    import sqlite3

    def callbacks() -> list[Any]:
        return [x for x in gc.get_referents(connection) if callable(x) and not isinstance(x, type)]

    def find() -> Any:
        # Another thread's query must fail in this moment, sooner than see what is hidden from it.
        connection.set_authorizer(lambda *_: sqlite3.SQLITE_DENY)
        gone = Counter(map(id, before)) - Counter(map(id, callbacks()))
        found = next((each for each in before if id(each) in gone), None)
        nothing = None if sys.version_info >= (3, 11) else _allow  # 3.10 cannot remove one
        connection.set_authorizer(nothing if found is None else found)
        return found

    before, usual = callbacks(), (connection, connection.row_factory, connection.text_factory)
    # The connection's cache of statements wraps the connection itself.
    if all(any(getattr(x, "__wrapped__", x) is y or x is y for y in usual) for x in before):
        return None
    return uninterrupted(find)


def _allow(*_: object) -> int:
    return 0  # SQLITE_OK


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
    before = dict(sqlite3.converters)
    try:
        sqlite3.register_converter("INT", lambda _: ...)
        by_name = _rows(connection, 'select 1 as "one [int]"')
        by_type = [row for query in queries for row in _rows(connection, query)]
    finally:
        _restore(sqlite3.converters, before)
    found = (sqlite3.PARSE_COLNAMES, by_name), (sqlite3.PARSE_DECLTYPES, by_type)
    return sum(flag for flag, rows in found if (...,) in rows)


def users_types(with_converters: bool = True) -> Types:
    """Return the adapters and converters that this process has registered with `sqlite3`."""
    if (sqlite3 := sys.modules.get("sqlite3")) is None:
        return {}, {}
    adapters = _users_own({cls: x for (cls, _), x in sqlite3.adapters.items()})
    return adapters, _users_own(sqlite3.converters) if with_converters else {}


def register_types(adapters: dict[type, Any], converters: dict[str, Any]) -> None:
    """In a worker, register what `users_types` returned, until the epoch ends."""
    import sqlite3

    at_epochs_end(_restore, sqlite3.adapters, dict(sqlite3.adapters))
    at_epochs_end(_restore, sqlite3.converters, dict(sqlite3.converters))
    for cls, adapter in adapters.items():
        sqlite3.register_adapter(cls, adapter)
    sqlite3.converters.update(converters)


def _users_own(table: dict[Any, Any]) -> dict[Any, Any]:
    """Copy a table of adapters or converters, without the defaults that `sqlite3` has for dates."""
    return {k: x for k, x in table.items() if getattr(x, "__module__", "") != "sqlite3.dbapi2"}


def _restore(table: dict[Any, Any], before: dict[Any, Any]) -> None:
    """Change `table` in place so that it equals `before` again."""
    table.update(before)
    for key in table.keys() - before.keys():
        del table[key]


def read_only_uri(path: pathlib.PurePath) -> str:
    """Make SQLite's read-only address for an absolute path.

    SQLite takes no host name, so the server of a Windows share goes into the path.
    """
    text = urllib.parse.quote(os.fsencode(path.as_posix()), safe="/:")
    return f"file://{'' if text.startswith('/') else '/'}{text}?mode=ro"


def _connect(
    _main: str,
    databases: dict[str, tuple[str, bool] | bytes],
    pragmas: dict[str, int],
    detect_types: int,
    types: Types,
    authorizer: Any,
    settings: dict[str, Any],
) -> Any:
    """Connect in a worker.

    `databases` has each file's path and whether it is immutable, or else the bytes in memory. Its
    order matters, since a query takes a table from the first database that has it.
    """
    import sqlite3

    addresses = dict.fromkeys(databases, ":memory:")
    for name, file in databases.items():
        if isinstance(file, tuple):
            path, is_immutable = file
            addresses[name] = read_only_uri(pathlib.Path(path)) + "&immutable=1" * is_immutable
    connection: Any = sqlite3.connect(
        addresses.pop("main"), detect_types=detect_types, check_same_thread=False, uri=True
    )
    register_types(*types)
    for name, number in pragmas.items():
        _rows(connection, f"pragma {name} = {number}")
    for name, address in addresses.items():
        connection.execute("attach ? as ?", (address, name))
    for name, contents in databases.items():
        if isinstance(contents, bytes) and contents:
            connection.deserialize(contents, name=name)
    for name, value in settings.items():
        setattr(connection, name, value)
    if authorizer is not None:
        connection.set_authorizer(authorizer)
    return connection


def reduce_cursor(_: OpenFiles, cursor: Any) -> Reduction:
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
