"""The table of handles, such as open files, databases and locks, that a worker makes again.

A forked worker inherits the trainer's handles. A spawned one cannot, and pickle refuses them. So
for each class in `_TABLE`, at the end of this file, the pickle holds a recipe in place of the
object: a function that opens the same thing in the worker, and its arguments.

    trainer                                     worker
    -------                                     ------
    the pickler meets an h5py.File
    `reducer_for` finds `_hdf5_file`
    that reads the path and the options  --->   `files.reopen` opens the file, and checks it
                                                the file is closed when the epoch ends

The rule is that a worker reads what the trainer would read, or there is an error. An option of a
handle is therefore treated in one of three ways:

- It is carried, if the handle tells it. An example is a text file's encoding.
- It is refused in the trainer, if a worker cannot repeat it. The reducer raises `PicklingError`
  with a short clause, such as "the lock is held". The check puts that clause into a report, with
  the path to the object, its line and the fix.
- It is caught in the worker, if the handle does not tell it. The reducer sends facts that the
  option would change, such as a raster's coordinates, and `files.reopen` compares them.

To add a kind of handle:

1. Go through every argument of the library's function for opening, and treat each one that can
   change the data in one of those ways.
2. Write a reducer that takes the `Handles` and the object. Most return `files.reopen` with its
   arguments. Get the path from `files.path_of` if the handle tells its descriptor, and otherwise
   from `handles.open_files.path`. Both notice a file that was deleted or replaced. A reducer may
   also return None, to have the object pickled by its attributes.
3. Enter it in `_TABLE` as "package.Class". Classes are known by name, so that no library is
   imported unless the user has imported it.
4. Enter the class in `_TYPE_NAMES` of the check's `kinds.py`, which words the report. A new
   `Kind` must also be listed in `HANDLES` there, or the refusal's clause is not shown. Add it to
   `REOPENED` and `REFUSED` in `test_handles.py`, and to the table in `docs/differences.md`.

Plain files are the one kind that is not in the table. The pickler gives them straight to
`files.reduce_file`.
"""

from __future__ import annotations

import contextlib
import importlib
import io
import mmap
import operator
import pickle
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import torch

from safeloader._inspection.graph import Reduction
from safeloader._inspection.parts import set_attributes
from safeloader._snapshot.arrays.origins import MappedFile, Origins
from safeloader._snapshot.handles import arrow, databases, files, lmdb_files

_LOCK_WAIT = 0.5  # seconds: another thread may hold a lock for a moment
# These say where an HDF5 dataset finds the data that it keeps in other files.
_HDF5_SOURCE_OPTIONS = "efile_prefix", "virtual_prefix", "virtual_view", "virtual_printf_gap"
# GDAL's names for a file in memory, behind `opener=`, and behind a Python file object.
_GDAL_IN_PROCESS = "/vsimem/", "/vsiriopener", "/vsipyopener", "/vsipythonfilelike/"
_held: weakref.WeakSet[Any] = weakref.WeakSet()  # locks that were still held when a wait timed out


class Handles:
    """Holds what the reducers share while one pickle is written, such as the open files."""

    def __init__(self) -> None:
        self.origins = Origins(from_proc=sys.platform == "linux")
        self.open_files = files.OpenFiles()
        self.lmdb = lmdb_files.Lmdb(self.open_files)
        self.hdf5_files: dict[object, Any] = {}  # h5py makes a new File each time that it is asked
        self.met_held_lock = False


Reducer = Callable[[Handles, Any], Reduction | None]


def reducer_for(cls: type) -> Reducer | None:
    """Find the table's reducer for exactly this class, or return None.

    A subclass is not matched, because it may hold more than its base or read differently.
    """
    name = f"{str(cls.__module__).partition('.')[0]}.{cls.__name__}"
    if cls.__module__ == "builtins":  # where LMDB's extension leaves its classes
        name = f"lmdb.{cls.__name__}"
    return _TABLE.get(name)


def is_process_bound(cls: type) -> bool:
    """Tell whether objects of this class work only in the process that made them.

    Even where pickle can copy one, the copy is useless. A `queue.Queue` would wait forever for the
    trainer's threads, and a `ctypes.CDLL` would hold an address in the trainer.
    """
    return any(f"{base.__module__}.{base.__name__}" in _PROCESS_BOUND for base in cls.__mro__)


def refuse(_: object) -> NoReturn:
    """Refuse an object for which `is_process_bound` is true."""
    raise pickle.PicklingError("it belongs to this process")


def _lock(handles: Handles, lock: Any) -> Reduction:
    """Reduce an idle lock to a new one, and refuse a lock that is held.

    Another thread may hold the lock for just a moment, so this waits for it. Once a wait has
    failed, neither that lock nor the pickle's other locks are waited for again.
    """
    reentrant = type(lock).__name__ == "RLock"
    if lock.acquire(timeout=0 if handles.met_held_lock or lock in _held else _LOCK_WAIT):
        lock.release()
        _held.discard(lock)
        # This thread can acquire an RLock that it already holds, so the owner must be checked too.
        if not reentrant or f"owner={threading.get_ident()} " not in repr(lock):
            return _new_lock, (reentrant,)
    _held.add(lock)
    handles.met_held_lock = True
    raise pickle.PicklingError("the lock is held")


def _new_lock(reentrant: bool) -> object:
    return threading.RLock() if reentrant else threading.Lock()


def _mmap(handles: Handles, mapping: mmap.mmap) -> Reduction:
    """Reduce a read-only `mmap`. It does not tell its file, so that is found by its address."""
    with memoryview(mapping) as view:
        files.require_read_only(view.readonly)
    address = np.frombuffer(mapping, np.uint8).ctypes.data
    file, offset = handles.origins.find(mapping, address) or (None, 0)
    files.require_read_only(isinstance(file, MappedFile) and not file.path.startswith("/proc/"))
    assert isinstance(file, MappedFile)
    path, options = files.KnownFile(file.path, file.inode), {"size": len(mapping), "offset": offset}
    return files.reopen, (_map, path, options, mapping.tell())


def _map(path: str, size: int, offset: int) -> mmap.mmap:
    with open(path, "rb") as file:
        return mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ, offset=offset)


def _zip(_: Handles, archive: Any) -> None:
    """Refuse a zip archive that writes. Any other is pickled by its attributes."""
    files.require_read_only(archive.mode == "r" or archive.fp is None)


def _tar_stream(_: Handles, stream: Any) -> NoReturn:
    """Refuse the file of `tarfile.open(path, "r|")`, which holds a descriptor as a plain number."""
    raise pickle.PicklingError("the archive was opened in a stream mode, such as 'r|'")


def _npz(_: Handles, archive: Any) -> Reduction:
    """Reduce what `np.load` returns for an `.npz` file, to its open file and its options."""
    files.require_read_only(archive.zip)
    names = "allow_pickle", "pickle_kwargs", "max_header_size"
    options = {name: getattr(archive, name) for name in names}
    return files.reopen, (type(archive), archive.zip.fp, options)


def _hdf5_file(handles: Handles, file: Any) -> Reduction:
    """Reduce an `h5py.File` that reads one ordinary file, with its cache and its locking."""
    files.require_read_only(file and file.mode == "r" and file.driver in ("sec2", "windows"))
    access = file.id.get_access_plist()
    _, slots, size, w0 = access.get_cache()
    options = {"rdcc_nslots": slots, "rdcc_nbytes": size, "rdcc_w0": w0, "swmr": file.swmr_mode}
    if hasattr(access, "get_file_locking"):
        locking, is_optional = access.get_file_locking()
        options["locking"] = "best-effort" if locking and is_optional else bool(locking)
    if sys.platform == "win32":  # where HDF5's descriptors may belong to another C runtime
        path = handles.open_files.path(file.filename)
    else:
        path = files.path_of(file.id.get_vfd_handle(), file.filename)
    return files.reopen, (type(file), path, options, 0)


def _hdf5_object(handles: Handles, node: Any) -> Reduction:
    """Reduce a group or a dataset to the file that stores it, and its name in that file."""
    files.require_read_only(node and node.name)
    file = handles.hdf5_files.setdefault(node.id.fileno, node.file)
    if file.id.fileno != node.id.fileno:
        raise pickle.PicklingError("its file is mounted in another file")
    if type(node).__name__ == "Group":
        return operator.getitem, (file, _hdf5_name(node, file))
    access = node.id.get_access_plist()
    names = [name for name in _HDF5_SOURCE_OPTIONS if hasattr(access, f"get_{name}")]
    options = {name: getattr(access, f"get_{name}")() for name in names}
    return _hdf5_dataset, (file, _hdf5_name(node, file), options, access.get_chunk_cache())


def _hdf5_name(node: Any, file: Any) -> Any:
    """Find a name that leads to `node` in `file`, as bytes.

    `node.name` is the way by which the user reached the node. If that crossed a link into another
    file, the name means something else in `node.file`, and HDF5 has to search for the true name.
    """
    h5py = importlib.import_module("h5py")
    name, own = h5py.h5i.get_name(node.id), h5py.h5g.get_objinfo(node.id)
    with contextlib.suppress(KeyError, RuntimeError, ValueError):  # the name leads nowhere
        named = h5py.h5g.get_objinfo(file.id, name)
        if (named.fileno, named.objno) == (own.fileno, own.objno):
            return name
    return h5py.h5r.get_name(node.ref, file.id)


def _hdf5_dataset(
    file: Any, name: bytes, options: dict[str, Any], cache: tuple[int, int, float]
) -> Any:
    """Open a dataset with the access options that it has in the trainer."""
    h5py = importlib.import_module("h5py")
    access = h5py.h5p.create(h5py.h5p.DATASET_ACCESS)
    access.set_chunk_cache(*cache)
    for option, value in options.items():
        if value != b"":
            getattr(access, f"set_{option}")(value)
    return h5py.Dataset(h5py.h5d.open(file.id, name, access), readonly=True)


def _sound_file(handles: Handles, file: Any) -> Reduction:
    """Reduce a `SoundFile`. A raw file has no header, so its format is sent along."""
    files.require_read_only(not file.closed and file.mode == "r" and not hasattr(file.name, "read"))
    if "Embedded file offset" in file.extra_info:  # its descriptor was not at the start
        raise pickle.PicklingError("the sound begins in the middle of its file")
    names = ("samplerate", "channels", "subtype", "endian", "format") * (file.format == "RAW")
    if isinstance(file.name, int):
        path = files.path_of(file.name, file.name)
    else:
        path = handles.open_files.path(file.name)
    return files.reopen, (type(file), path, {n: getattr(file, n) for n in names}, file.tell())


def _raster(handles: Handles, raster: Any) -> Reduction:
    """Reduce a rasterio dataset. A name that is no local file, such as a URL, is sent as it is."""
    files.require_read_only(not raster.closed)
    files.require_read_only(not any(prefix in raster.name for prefix in _GDAL_IN_PROCESS))
    is_local = not raster.files or raster.files[0] == raster.name
    is_local &= not raster.name.startswith("/vsi") and "://" not in raster.name
    path = handles.open_files.path(raster.name, kept_open=False) if is_local else raster.name
    options = {"driver": raster.driver, **raster.options}
    return files.reopen, (_open_raster, path, options, 0, _raster_facts, _raster_facts(raster))


def _raster_facts(raster: Any) -> files.Facts:
    """List the properties of a raster that the options of a `rasterio.Env` can change.

    They are given as text, so that a NaN compares equal to a NaN.
    """
    names = "shape", "dtypes", "nodatavals", "scales", "offsets", "transform"
    facts = {name: repr(getattr(raster, name)) for name in names}
    if not raster.crs and "overview_level" in map(str.lower, raster.options):
        del facts["transform"]  # rasterio leaves it uninitialised if the file has none
    return {**facts, "crs": raster.crs and raster.crs.to_wkt()}


def _open_raster(path: str, **options: Any) -> Any:
    return importlib.import_module("rasterio").open(path, **options)


def _scripted(_: Handles, scripted: Any) -> Reduction:
    """Reduce a TorchScript function or module. Either arrives as a module, on the host."""
    return _load_scripted, (scripted.save_to_buffer(),)


def _traced(handles: Handles, module: Any) -> Reduction:
    """Reduce a traced module together with its forward hooks, which saving leaves out.

    Of TorchScript's modules, only a traced one can be given such Python hooks.
    """
    hooks = {name: x for name, x in vars(module).items() if name.startswith("_forward_") and x}
    return *_scripted(handles, module), hooks or None, None, None, set_attributes


def _load_scripted(saved: bytes) -> Any:
    return torch.jit.load(io.BytesIO(saved), map_location="cpu")


def _with_open_files(reduce: Callable[[files.OpenFiles, Any], Reduction]) -> Reducer:
    """Adapt a function that takes the open files and an object to the table."""
    return lambda handles, obj: reduce(handles.open_files, obj)


# A ZipFile or a TarFile is pickled by its attributes: a file, perhaps a lock, and plain values.
_TABLE: dict[str, Reducer] = {
    "_thread.lock": _lock,
    "_thread.RLock": _lock,
    "mmap.mmap": _mmap,
    "gzip.GzipFile": _with_open_files(files.reduce_compressed),
    "bz2.BZ2File": _with_open_files(files.reduce_compressed),
    "lzma.LZMAFile": _with_open_files(files.reduce_compressed),
    "zipfile.ZipFile": _zip,
    "tarfile._LowLevelFile": _tar_stream,
    "numpy.NpzFile": _npz,
    "h5py.File": _hdf5_file,
    "h5py.Group": _hdf5_object,
    "h5py.Dataset": _hdf5_object,
    "sqlite3.Connection": _with_open_files(databases.reduce_connection),
    "sqlite3.Cursor": _with_open_files(databases.reduce_cursor),
    "lmdb.Environment": lambda handles, obj: handles.lmdb.environment(obj),
    "lmdb.Transaction": lambda handles, obj: handles.lmdb.transaction(obj),
    "lmdb._Database": lambda handles, obj: handles.lmdb.database(obj),
    "pyarrow.NativeFile": _with_open_files(arrow.reduce_native_file),
    "pyarrow.OSFile": _with_open_files(arrow.reduce_native_file),
    "pyarrow.MemoryMappedFile": _with_open_files(arrow.reduce_native_file),
    "pyarrow.ParquetFile": _with_open_files(arrow.reduce_parquet_file),
    "pyarrow.RecordBatchFileReader": _with_open_files(arrow.reduce_batch_reader),
    "soundfile.SoundFile": _sound_file,
    "rasterio.DatasetReader": _raster,
    "torch.ScriptFunction": _scripted,
    "torch.RecursiveScriptModule": _scripted,
    "torch.TopLevelTracedModule": _traced,
}
_PROCESS_BOUND = {
    *("threading.Thread", "threading.Barrier", "queue.Queue", "concurrent.futures._base.Future"),
    "ctypes.CDLL",
}
