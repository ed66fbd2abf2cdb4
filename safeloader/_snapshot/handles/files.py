"""Finds the paths of the trainer's open files, and opens those files again in a worker.

The name that a handle was opened with is not enough. It may be relative to a folder that the
program has left, or another file may have taken its place. So the trainer checks the name against
the files that it has open, and sends a `KnownFile`, which the worker checks once more.

`reducers.py` explains how these parts are used.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import io
import os
import pickle
import stat
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from safeloader._inspection.graph import Reduction
from safeloader._machine.resources import open_descriptors
from safeloader._snapshot.pickling.making import at_epochs_end
from safeloader._user_code import namespace_of

FILE_TYPES = (io.TextIOWrapper, io.BufferedReader, io.FileIO, io.BufferedWriter, io.BufferedRandom)

_OWN = "/proc/self/fd"
_COMPARED_BYTES = 256
_T = TypeVar("_T")

# What is known of a handle's data. An error names the keys whose values differ in a worker.
Facts = dict[str, Any]


def closed_later(handle: _T) -> _T:
    """Return the handle, and close it when the epoch ends, even if something still refers to it."""
    at_epochs_end(_close, handle)
    return handle


def _close(handle: Any) -> None:
    with contextlib.suppress(Exception):  # a view of it is still in use
        handle.close()


def _can_list() -> bool:
    """Tell whether /proc lists this process's descriptors. Under Wine, it lists the host's."""
    return sys.platform == "linux" and os.access(_OWN, os.R_OK)


@dataclass(frozen=True)
class KnownFile:
    """A file that the trainer has open. It unpickles as its path, after a check of its inode.

    A worker may open the file long after the dataset was pickled, as when it takes the place of a
    worker that died. If the file has been deleted or replaced by then, unpickling raises. An inode
    of 0 means that the inode is not known, as on some of Windows' network drives.
    """

    path: str
    inode: int

    def __reduce__(self) -> tuple[Any, ...]:
        return _path_if_same, (self.path, self.inode)

    def is_there(self) -> bool:
        """Tell whether the path still leads to this file."""
        status = _status(self.path)
        return status is not None and (not self.inode or status.st_ino in (0, self.inode))


def _path_if_same(path: str, inode: int) -> str:
    if not KnownFile(path, inode).is_there():
        raise not_the_same(path, "it was deleted or replaced")
    return path


class OpenFile(NamedTuple):
    """A regular file that this process has open."""

    path: str  # it ends in " (deleted)" if the file has been
    descriptor: int
    status: os.stat_result


def list_open_files() -> list[OpenFile]:
    """List the regular files that this process has open. Off Linux, the list is empty."""
    found = []
    for number, status in open_descriptors().items() if _can_list() else ():
        if stat.S_ISREG(status.st_mode):
            with contextlib.suppress(OSError):  # another thread has closed it
                found.append(OpenFile(os.readlink(f"{_OWN}/{number}"), number, status))
    return found


class OpenFiles:
    """Checks names against the files that this process has open when it is first asked.

    Only Linux tells which those are. On other systems, names are trusted.
    """

    @functools.cached_property
    def by_path(self) -> dict[str, OpenFile]:
        return {file.path: file for file in list_open_files()}

    @functools.cached_property
    def _inodes(self) -> set[int]:
        return {file.status.st_ino for file in self.by_path.values()}

    def fitting(self, name: str) -> list[str]:
        """List the open files that a relative name may have meant. An absolute name gives none."""
        if os.path.isabs(name):
            return []
        ending = os.sep + os.path.normpath(name).replace(os.pardir + os.sep, "")
        target = os.path.realpath(name)
        return [each for each in self.by_path if each == target or each.endswith(ending)]

    def path(self, name: Any, kept_open: bool = True) -> KnownFile:
        """Find the full path of the file that a handle opened as `name`.

        The working directory may have changed since then, so a relative name is also looked for
        among the open files. If it fits several of them, the handle is refused. Pass
        `kept_open=False` if the handle may hold no descriptor.
        """
        name = os.fsdecode(name)
        path, target = _full_path(name), os.path.realpath(name)
        if f"{target} (deleted)" in self.by_path:
            raise _gone(name)
        if len(fitting := self.fitting(name)) > 1:
            raise pickle.PicklingError(
                f"{name!r} fits several open files, so it must be opened by its absolute path"
            )
        if fitting and fitting[0] != target:
            path = fitting[0]
        status = _status(path)
        is_closed = status and _can_list() and status.st_ino not in self._inodes
        if not status or (kept_open and is_closed):
            raise _gone(name)
        # Some network file systems keep an inode's number only while the file is open.
        return KnownFile(path, 0 if is_closed else status.st_ino)


def _full_path(name: str) -> str:
    """Make a path that means the same in every process, which `/proc/self/fd/3` does not.

    Links among the folders are resolved, but a link to the file itself is kept. Libraries look for
    a file's companions beside the name that they were given, as GDAL does for a world file.
    """
    folder, base = os.path.split(name)
    return os.path.join(os.path.realpath(folder), base)


def _status(path: str) -> os.stat_result | None:
    try:
        return os.stat(path)
    except OSError:
        return None


def path_of(descriptor: int, name: Any) -> KnownFile:
    """Find a path that leads to the very file behind `descriptor`, which was opened as `name`.

    This is exact, so prefer it to `OpenFiles.path` wherever a handle tells its descriptor.
    """
    candidates = [os.path.realpath(f"{_OWN}/{descriptor}")] if _can_list() else []
    if not isinstance(name, int):
        candidates.insert(0, _full_path(os.fsdecode(name)))
    for path in candidates:
        if os.path.exists(path) and os.path.samestat(os.stat(path), os.fstat(descriptor)):
            return KnownFile(path, os.stat(path).st_ino)
    raise _gone(name)


def _gone(name: object) -> pickle.PicklingError:
    return pickle.PicklingError(f"{name!r} was deleted or replaced after it was opened")


def require_read_only(condition: object) -> None:
    """Refuse a handle unless `condition` says that it reads from a file on disk."""
    if not condition:
        raise pickle.PicklingError("only a file on disk that is open for reading can be sent")


def reduce_file(file: Any) -> Reduction | None:
    """Reduce a file that is open for reading, to be opened again at the same position.

    A subclass may change what it reads, so it is left to pickle, which refuses it unless the class
    says how it is pickled.
    """
    if file.closed:
        return _closed_file, (isinstance(file, io.TextIOBase),)
    if type(file) not in FILE_TYPES:
        return None
    text = type(file) is io.TextIOWrapper
    binary = file.buffer if text else file
    raw = binary.raw if type(binary) is io.BufferedReader else binary
    require_read_only(type(raw) is io.FileIO and not file.writable() and file.seekable())
    options: dict[str, Any] = {"mode": "rb", "buffering": 0 if file is raw else -1}
    if text:
        options = {"encoding": file.encoding, "errors": file.errors, "newline": _newline(file)}
    return reopen, (open, path_of(raw.fileno(), raw.name), options, file.tell())


def reduce_compressed(_: OpenFiles, file: Any) -> Reduction:
    """Reduce a gzip, bz2 or lzma file, such as the one inside a compressed tar archive.

    The object does not say where in the file its stream began, or which filters it was given. So
    the worker checks that the bytes which come next are the same.
    """
    require_read_only(not file.closed and file.readable())
    parts = [part for part in namespace_of(file).values() if type(part) is io.BufferedReader]
    on_disk = [part for part in parts if type(part.raw) is io.FileIO]
    require_read_only(on_disk)
    path, ahead = path_of(on_disk[0].fileno(), on_disk[0].name), file.peek(1)[:_COMPARED_BYTES]
    look_ahead = functools.partial(_next_bytes, size=len(ahead) or 1)
    return reopen, (type(file), path, {}, file.tell(), look_ahead, {"next bytes": ahead})


def _next_bytes(file: Any, size: int) -> Facts:
    """Read the next `size` bytes as a fact to compare, and seek back to where the file was."""
    ahead = file.read(size)
    file.seek(-len(ahead), os.SEEK_CUR)
    return {"next bytes": ahead}


def reopen(
    opener: Callable[..., Any],
    source: Any,
    options: dict[str, Any],
    position: int = 0,
    describe: Callable[[Any], Facts] | None = None,
    expected: Facts | None = None,
) -> Any:
    """In a worker, call `opener(source, **options)`, and keep the result open for the epoch.

    Many handles do not tell every option that they were opened with. For those, `expected` holds
    facts about the trainer's handle that such options would change, and `describe` finds the same
    facts for the new handle. Any difference is an error.
    """
    try:
        handle = closed_later(opener(source, **options))
        if position:
            handle.seek(position)
        found = describe(handle) if describe else {}
    except Exception as error:
        raise not_the_same(source, f"opening it raised {error!r}") from error
    if differing := [name for name, fact in (expected or {}).items() if found[name] != fact]:
        raise not_the_same(source, f"it differs in its {', '.join(differing)}")
    return handle


def name_of(source: Any) -> Any:
    """Return a path as it is, or the name of an open file, or else None.

    pyarrow's files have no `name`, so the strings that the object refers to are tried too.
    """
    parts = source, getattr(source, "name", None), *gc.get_referents(source)
    return next((part for part in parts if isinstance(part, (str, bytes))), None)


def not_the_same(source: Any, reason: str) -> pickle.PicklingError:
    """Make the error for a handle that a worker cannot open as the trainer has it."""
    return pickle.PicklingError(
        f"A worker cannot open {name_of(source) or 'a file'} as the main process has it: "
        f"{reason}. The file may have changed, or the handle may have options that it does not "
        "tell. Fix: keep the path, and open the file on first use in __getitem__."
    )


def _newline(file: io.TextIOWrapper) -> str | None:
    """Find the `newline=` argument that a text file was opened with.

    No attribute has it, but it is among the strings that the file refers to. Where that leaves both
    None and the empty string, the file's decoder shows whether it translates line ends.
    """
    parts = gc.get_referents(file)
    strings = [part for part in parts if type(part) is str]
    strings = [text for text in strings if text is not file.encoding and text is not file.errors]
    decoder = next((part for part in parts if type(part) is io.IncrementalNewlineDecoder), None)
    if decoder is None:
        return strings[0]
    if strings != [""]:  # the other string is the text that has been decoded
        return "" if len(strings) == 2 else None
    state = decoder.getstate()
    decoder.reset()
    translated = decoder.decode("\r".encode(file.encoding), True) == "\n"
    decoder.setstate(state)
    return None if translated else ""


def _closed_file(text: bool) -> io.IOBase:
    """Make a stand-in for a closed file, which raises on use as the original does."""
    with io.StringIO() if text else io.BytesIO() as file:
        return file
