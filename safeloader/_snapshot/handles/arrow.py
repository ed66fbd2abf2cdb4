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
from collections.abc import Callable, Iterable
from typing import Any

from safeloader._inspection.graph import Reduction
from safeloader._snapshot.handles import files
from safeloader._snapshot.handles.files import OpenFile, OpenFiles

_CHUNK = 1 << 16
_Chooser = Callable[[Any, Iterable[OpenFile]], list[OpenFile]]
# A handle's path, once it is known. Finding it reads data.
_paths: weakref.WeakKeyDictionary[Any, files.KnownFile] = weakref.WeakKeyDictionary()


def _pyarrow() -> Any:
    return importlib.import_module("pyarrow")


def _find(handle: Any, open_files: OpenFiles, choose: _Chooser) -> files.KnownFile:
    """Find the file behind a handle. `choose` lists the open files that have its contents."""
    if handle not in _paths or not _paths[handle].is_there():
        equal = choose(handle, open_files.by_path.values())
        if not equal:
            raise pickle.PicklingError(
                "no open file on disk has its contents, so it reads from elsewhere or with options"
            )
        file = max(equal, key=lambda each: os.path.exists(each.path))  # prefer one that is there
        _paths[handle] = files.path_of(file.descriptor, file.path.removesuffix(" (deleted)"))
    return _paths[handle]


def _read(file: OpenFile, size: int, offset: int) -> bytes:
    try:
        return bytes(getattr(os, "pread")(file.descriptor, size, offset))  # noqa: B009
    except OSError:  # it is open for writing
        return b""


def reduce_native_file(open_files: OpenFiles, file: Any) -> Reduction:
    """Reduce what `pyarrow.memory_map`, `OSFile` or a local file system has opened."""
    pyarrow = _pyarrow()
    files.require_read_only(not file.closed and file.mode == "rb")
    if type(file) is pyarrow.NativeFile:
        path = _find(file, open_files, _with_same_bytes)
    else:
        path = files.path_of(file.fileno(), files.name_of(file) or file.fileno())
    opener = pyarrow.memory_map if type(file) is pyarrow.MemoryMappedFile else pyarrow.OSFile
    return files.reopen, (opener, path, {}, file.tell())


def _with_same_bytes(file: Any, candidates: Iterable[OpenFile]) -> list[OpenFile]:
    """Compare sizes and then chunks, the last one first, until a single candidate is left."""
    size = file.size()
    equal = [each for each in candidates if each.status.st_size == size]
    for at in [max(size - _CHUNK, 0), *range(0, size, _CHUNK)]:
        wanted = file.read_at(_CHUNK, at)
        equal = [each for each in equal if _read(each, _CHUNK, at) == wanted]
        if len(equal) < 2:
            break
    return equal


def reduce_parquet_file(open_files: OpenFiles, file: Any) -> Reduction:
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


def reduce_batch_reader(open_files: OpenFiles, reader: Any) -> Reduction:
    """Reduce what `pyarrow.ipc.open_file` returned, to the open file that has the same batches."""
    return _batch_reader, (_find(reader, open_files, _with_same_batches),)


def _with_same_batches(reader: Any, candidates: Iterable[OpenFile]) -> list[OpenFile]:
    """Compare the first and the last batch and, if several files still match, those between."""
    numbers = range(reader.num_record_batches)
    equal = [each for each in candidates if _read(each, 6, 0) == b"ARROW1"]
    for compared in numbers[:1], numbers[1:][-1:], numbers[1:-1]:
        if len(equal) > 1 or len(compared) < 2:
            equal = [each for each in equal if _has_batches(each, reader, compared)]
    return equal


def _has_batches(file: OpenFile, reader: Any, numbers: range) -> bool:
    """Tell whether this file matches the reader in schema, batch count, and batches `numbers`."""
    pyarrow = _pyarrow()
    with pyarrow.memory_map(f"/proc/self/fd/{file.descriptor}") as source:  # it may be deleted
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
