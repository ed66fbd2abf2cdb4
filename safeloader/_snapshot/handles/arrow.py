"""Opens Arrow and Parquet files again in a worker.

Most of pyarrow's objects do not keep their paths. Such an object's file is found by comparing its
contents with those of the files that this process has open, which only Linux lists.
"""

from __future__ import annotations

import gc
import importlib
import inspect
import os
import pickle
import weakref
from typing import Any

from safeloader._inspection.graph import Reduction
from safeloader._snapshot.handles import files
from safeloader._snapshot.handles.files import OpenFiles

_CHUNK = 1 << 16
# A reader's path, once it is known. Finding it reads data.
_paths: weakref.WeakKeyDictionary[Any, files.KnownFile] = weakref.WeakKeyDictionary()


def _pyarrow() -> Any:
    return importlib.import_module("pyarrow")


def reduce_native_file(file: Any, open_files: OpenFiles) -> Reduction:
    """Reduce what `pyarrow.memory_map`, `OSFile` or a local file system has opened."""
    pyarrow = _pyarrow()
    files.require_read_only(not file.closed and file.mode == "rb")
    if type(file) is pyarrow.NativeFile:
        path = _known(_path_by_bytes(file, open_files), open_files)
    else:
        path = files.path_of(file.fileno(), files.name_of(file) or file.fileno())
    opener = pyarrow.memory_map if type(file) is pyarrow.MemoryMappedFile else pyarrow.OSFile
    return files.reopen, (opener, path, {}, file.tell())


def _path_by_bytes(file: Any, open_files: OpenFiles) -> str:
    """Find the path of the open file that has this file's size and bytes.

    Chunks are compared, the last one first, only until a single candidate is left.
    """
    size = file.size()
    paths = open_files.by_size.get(size, [])
    for at in [max(size - _CHUNK, 0), *range(0, size, _CHUNK)]:
        wanted = file.read_at(_CHUNK, at)
        paths = [path for path in paths if _read(open_files, path, _CHUNK, at) == wanted]
        if len(paths) < 2:
            break
    return _one_of(paths)


def _one_of(paths: list[str]) -> str:
    """Choose among open files with equal contents, and prefer one that has not been deleted."""
    if not paths:
        raise pickle.PicklingError(
            "no open file on disk has its contents, so it reads from elsewhere or with options"
        )
    return max(paths, key=os.path.exists)


def _known(path: str, open_files: OpenFiles) -> files.KnownFile:
    """Make a `KnownFile` for one of the open files' paths. Raise if the file has been deleted."""
    return files.path_of(open_files.descriptors[path], path.removesuffix(" (deleted)"))


def _read(open_files: OpenFiles, path: str, size: int, offset: int) -> bytes:
    try:
        return bytes(getattr(os, "pread")(open_files.descriptors[path], size, offset))  # noqa: B009
    except OSError:  # it is open for writing
        return b""


def reduce_parquet_file(file: Any, open_files: OpenFiles) -> Reduction:
    """Reduce a `ParquetFile` to its source.

    The object does not keep its options. `read_dictionary=` is worked out from the schema, and the
    worker checks that no other option has changed the columns or the rows. Workers always verify
    the checksums of pages that have them, since the trainer's handle may have asked for that.
    """
    parts = gc.get_referents(file.reader)
    sources = [each for each in parts if isinstance(each, str) or hasattr(each, "seek")]
    files.require_read_only(sources and not file.closed)
    source = open_files.path(sources[0]) if isinstance(sources[0], str) else sources[0]
    encoded = [x.name for x in file.schema_arrow if _pyarrow().types.is_dictionary(x.type)]
    options = {"read_dictionary": encoded or None, "common_metadata": file.common_metadata}
    if "page_checksum_verification" in inspect.signature(type(file)).parameters:  # pyarrow 15
        options["page_checksum_verification"] = True
    return files.reopen, (type(file), source, options, 0, _parquet_facts, _parquet_facts(file))


def _parquet_facts(file: Any) -> files.Facts:
    return {
        "column types": file.schema_arrow,
        "rows": (file.metadata.num_rows, file.num_row_groups),
    }


def reduce_batch_reader(reader: Any, open_files: OpenFiles) -> Reduction:
    """Reduce what `pyarrow.ipc.open_file` returned, to the open file that has the same batches."""
    known = _paths.get(reader)
    if not known or not known.is_there():
        known = _paths[reader] = _known(_path_by_batches(reader, open_files), open_files)
    return _batch_reader, (known,)


def _path_by_batches(reader: Any, open_files: OpenFiles) -> str:
    """Find the path of the open Arrow file that has the same batches as the reader.

    The first and the last batch are always compared. The batches between them are compared if
    several files still match.
    """
    numbers = range(reader.num_record_batches)
    paths = [path for path in open_files.descriptors if _read(open_files, path, 6, 0) == b"ARROW1"]
    for compared in numbers[:1], numbers[1:][-1:], numbers[1:-1]:
        if len(paths) > 1 or len(compared) < 2:
            paths = [x for x in paths if _has_batches(open_files.link(x), reader, compared)]
    return _one_of(paths)


def _has_batches(path: str, reader: Any, numbers: range) -> bool:
    """Tell whether this file matches the reader in schema, batch count, and batches `numbers`."""
    pyarrow = _pyarrow()
    with pyarrow.memory_map(path) as source:
        try:
            other = pyarrow.ipc.open_file(source)
        except pyarrow.ArrowInvalid:  # it is still being written
            return False
        is_alike = other.schema.equals(reader.schema, check_metadata=True)
        if not is_alike or other.num_record_batches != reader.num_record_batches:
            return False
        return all(_are_equal(other.get_batch(n), reader.get_batch(n)) for n in numbers)


def _are_equal(first: Any, second: Any) -> bool:
    """Compare two batches by their bytes, so that NaN equals NaN. The first row often decides."""
    pairs = (first.slice(0, 1), second.slice(0, 1)), (first, second)
    return all(_serialized(a).equals(_serialized(b)) for a, b in pairs)


def _serialized(batch: Any) -> Any:
    """Write a batch as a stream, which unlike `batch.serialize()` includes its dictionaries."""
    pyarrow = _pyarrow()
    sink = pyarrow.BufferOutputStream()
    with pyarrow.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)
    return sink.getvalue()


def _batch_reader(path: str) -> Any:
    pyarrow = _pyarrow()
    return pyarrow.ipc.open_file(files.closed_later(pyarrow.memory_map(path)))
