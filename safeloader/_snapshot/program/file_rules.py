"""Stand-ins for the functions that change files, used while a worker imports the user's modules.

For the length of that import, which is called a *guard*, `file_guard.py` replaces each function
that `RULES` lists with a *rule*, which is a method of `Sandbox`:

- Deleting, renaming and making folders are skipped. That goes for new paths too, or each worker
  would add a run folder of its own.
- A file that is opened for writing gets a *draft*: a private file, which reading that path then
  finds too. The null device would break `np.savez`, `np.memmap` and `fsync`. When the guard closes,
  a handle that is still open is pointed at the real file.
- What `tempfile` makes is real, and is the sandbox's own to change. So is a library's lock file.
- A command runs only if its output is read, and the user's exit handlers are dropped.
- Compiled code does not call Python's functions, so its savers are listed by name. One that would
  return a handle for writing stops the top level.
"""

from __future__ import annotations

import contextlib
import functools
import io
import logging
import os
import pathlib
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple, NoReturn

from safeloader._machine.resources import open_descriptors
from safeloader._snapshot.handles.databases import read_only_uri
from safeloader._snapshot.program.loguru_relay import is_relayed
from safeloader._user_code import Line, frames, is_user_frame, user_frame, user_line

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_BINARY = getattr(os, "O_BINARY", 0)
_LARGEST_COPY = 64 << 20  # bytes. A larger file that is opened for updating can only be read.
_PATH_ARGUMENTS = {"f", "file", "filename", "fname", "path", "where", "dest", "base_dir"}
# Commands that change files, whose output is often captured only to keep them quiet.
_CHANGING_COMMAND = re.compile(
    r"(^|[;&|/]\s*|-c\s+|xargs\s+)"
    r"(rm|rmdir|del|mv|cp|ln|mkdir|touch|truncate|tee|dd|tar|g?unzip|g?zip|wget|rsync)\s"
    r"|\bgit\s+(clone|pull|checkout|reset|clean|stash|commit)\b|\bpip3?\s+install\b"
    r"|\bsed\s+-i|\s-delete\b|\bcurl\s.*-[oO]\b|\s>>?\s*(?!/dev/|&)[^\s=]"
)


class Stop(BaseException):
    """Aborts an import before it changes a file. The user's `except Exception` cannot catch it."""

    def __init__(self, action: str, line: Line | None) -> None:
        self.action, self.line = action, line


class Call(NamedTuple):
    """A call that the guard has caught."""

    real: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    by_user: bool  # whether the user's code makes it directly
    by_tempfile: bool

    def run(self) -> Any:
        return self.real(*self.args, **self.kwargs)

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def replacing(self, position: int, name: str, value: object) -> Call:
        if position >= len(self.args):
            return self._replace(kwargs={**self.kwargs, name: value})
        return self._replace(args=(*self.args[:position], value, *self.args[position + 1 :]))

    def path(self, position: int = 0, name: str = "path") -> str | None:
        """An argument as an absolute path, or None if it is a descriptor or an open file."""
        value = self.argument(position, name)
        is_path = isinstance(value, (str, bytes, os.PathLike))
        return os.path.abspath(os.fsdecode(value)) if is_path else None


class _Handle(NamedTuple):
    """A descriptor that the import got when it opened `path` for writing, usually a draft's."""

    descriptor: int
    status: os.stat_result  # tells whether the number still stands for the same file
    path: str
    flags: int
    line: Line | None


class Sandbox:
    """Keeps one import from changing the user's files.

    Each rule gets an intercepted `Call`, and runs, redirects or skips it. The sandbox records the
    drafts and descriptors that it gives out, so that `close` can clean up when the import ends.
    """

    def __init__(self) -> None:
        self.threads = {threading.current_thread()}
        self.stop: Stop | None = None
        self.has_skipped = False  # whether a file is other than the top level would have left it
        self._own: set[str] = set()  # the files and folders that were really made
        self._drafts: dict[str, str] = {}  # by the real path
        self._folder: str | None = None  # of the drafts
        self._handles: list[_Handle] = []
        self._files: weakref.WeakSet[Any] = weakref.WeakSet()
        self._at_close = contextlib.ExitStack()
        self._outer = {frame for frame, _ in frames() if frame.f_code.co_name == "<module>"}

    def covers(self, frame: FrameType | None) -> bool:
        """Whether the rules apply to a call from this frame.

        They do not while a library that the user's module imports is running its own top level.
        """
        while frame is not None and frame.f_code.co_name != "<module>":
            frame = frame.f_back
        return frame is None or frame in self._outer or is_user_frame(frame)

    def _is_own(self, path: str | None) -> bool:
        return path is not None and any(f"{path}{os.sep}".startswith(x + os.sep) for x in self._own)

    def _may_change(self, path: str | None) -> bool:
        """Whether a call may really change this path. If not, the caller skips the call."""
        self.has_skipped |= not self._is_own(path)
        return self._is_own(path)

    def _is_protected(self, path: str) -> bool:
        """Whether a path must not be written: any but devices, pipes and what this import made."""
        is_device = path == os.path.abspath(os.devnull) or path.startswith(("/dev/std", "/dev/fd/"))
        is_special = is_device or (os.path.exists(path) and not os.path.isfile(path))
        return not (is_special or self._is_own(path))

    def _new_draft(self, path: str) -> str:
        self.has_skipped = True
        self._folder = self._folder or tempfile.mkdtemp(prefix="safeloader-drafts-")
        self._drafts[path] = os.path.join(tempfile.mkdtemp(dir=self._folder), "draft")
        return self._drafts[path]

    def _open_draft(self, path: str, flags: int) -> int:
        """Return a descriptor that behaves like one for `path`, but cannot change that file."""
        target, is_update = self._drafts.get(path), flags & os.O_RDWR and not flags & os.O_TRUNC
        if target is None and not flags & os.O_CREAT:
            os.stat(path)  # raises if it is missing
        is_copied = target is None and is_update and os.path.exists(path)
        if is_copied and os.path.getsize(path) > _LARGEST_COPY:
            descriptor = os.open(path, os.O_RDONLY | _BINARY)
        else:
            target = target or self._new_draft(path)
            if is_copied:
                shutil.copyfile(path, target)
            descriptor = os.open(target, flags & ~os.O_EXCL | os.O_CREAT)
        self._handles.append(_Handle(descriptor, os.fstat(descriptor), path, flags, _line()))
        return descriptor

    def close(self) -> bool:
        """End the guard: make files that are still open write to their real paths, not to drafts.

        Then delete the drafts. Return False, and set `stop`, if one is still used by something that
        cannot be redirected, such as a memory map.
        """
        self._at_close.close()
        for file in self._files:
            with contextlib.suppress(OSError, ValueError):
                file.flush()
        for handle in self._handles:
            with contextlib.suppress(OSError):  # it was closed
                if os.path.samestat(os.fstat(handle.descriptor), handle.status):
                    _point_at_real_file(handle)
        if self._folder is None:
            return True
        drafts = {os.stat(draft)[1:3] for draft in self._drafts.values() if os.path.exists(draft)}
        in_use = drafts & {status[1:3] for status in open_descriptors().values()}
        shutil.rmtree(self._folder, ignore_errors=True)
        for handle in self._handles:
            # On Windows a map has no descriptor, but it keeps its file from being deleted.
            is_kept = os.path.exists(self._drafts.get(handle.path, ""))
            if is_kept or handle.status[1:3] in in_use:  # by its inode and device
                self.stop = self.stop or Stop("would map a file for writing", handle.line)
                return False
        return not in_use

    # ---- Python's own functions ----

    def open(self, call: Call) -> Any:
        path, mode = call.path(0, "file"), call.argument(1, "mode", "r")
        if path is None:
            return call.run()
        if {*mode}.isdisjoint("wax+"):
            if path in self._drafts:
                call.kwargs["opener"] = lambda _, flags: os.open(self._drafts[path], flags)
            return call.run()
        if not self._is_protected(path):
            return call.run()
        call.kwargs["opener"] = lambda _, flags: self._open_draft(path, flags)
        self._files.add(file := call.run())
        return file

    def os_open(self, call: Call) -> Any:
        """Open a draft in place of the file, unless a library is making a file or taking a lock.

        The library would wait for ever for a lock on a draft. A lock file is new, or else empty.
        """
        path, flags = call.path(), call.argument(1, "flags")
        if path is None or not flags & _WRITING or not self._is_protected(path):
            return call.run()
        is_new = not os.path.lexists(path)
        if call.by_user or not (is_new or flags & os.O_EXCL or not os.path.getsize(path)):
            return self._open_draft(path, flags)
        descriptor = call.replacing(1, "flags", flags & ~os.O_TRUNC).run()
        if is_new:
            self._own.add(path)
        return descriptor

    def make_folder(self, call: Call) -> None:
        if call.by_tempfile or self._may_change(call.path()):
            call.run()
            self._own.add(str(call.path()))

    def change(self, call: Call) -> None:
        """Skip a call such as `os.remove(path)`, unless this import has really made that path."""
        if self._may_change(call.path()):
            call.run()

    def copy(self, call: Call) -> Any:
        """Skip a call such as `shutil.copy`, unless its target is a path that this import made."""
        return call.run() if self._may_change(call.path(1, "dst")) else call.argument(1, "dst")

    def rename(self, call: Call) -> Any:
        """Imitate a rename with drafts, so that reading the new path finds what was written."""
        source, target = str(call.path(0, "src")), str(call.path(1, "dst"))
        if self._may_change(source) and self._may_change(target):
            return call.run()
        if self._is_own(source):
            shutil.move(source, self._new_draft(target))
        elif source in self._drafts:
            self._drafts[target] = self._drafts.pop(source)
        return call.argument(1, "dst")

    def system(self, call: Call) -> int:
        self.has_skipped = True
        return 0

    def popen(self, call: Call) -> None:
        """Run a command if its output is read, like that of `git rev-parse`. Else run a no-op."""
        command = call.argument(1, "args")
        words = command if isinstance(command, (list, tuple)) else [command]
        is_read = call.argument(5, "stdout") == subprocess.PIPE
        if is_read and not _CHANGING_COMMAND.search(" ".join(map(os.fsdecode, words))):
            call.run()
        else:
            self.has_skipped = True
            no_op = [sys.executable, "-ISc", ""]
            options = {"args": no_op, "shell": False, "executable": None, "cwd": None}
            call.real(call.args[0], **{**call.kwargs, **options})

    def start_thread(self, call: Call) -> None:
        self.threads.add(call.args[0])
        call.run()

    def at_exit(self, call: Call) -> Any:
        """Drop the user's exit handler, which a forked worker would not run either."""
        return call.args[0] if call.by_user else call.run()

    def finalize(self, call: Call) -> None:
        call.run()
        if call.by_user:
            call.args[0].detach()

    def add_handler(self, call: Call) -> None:
        """Keep a handler from wiping its log, and from repeating what the trainer logs for us."""
        if isinstance(handler := call.argument(1, "hdlr"), logging.FileHandler):
            handler.mode = "a"  # with `delay=True`, it opens the file after the guard has closed
        if call.by_user and is_relayed():
            self._at_close.callback(call.args[0].removeHandler, handler)
        call.run()

    def loguru_sink(self, call: Call) -> None:
        """Keep a log from being compressed or deleted later, when the worker closes it."""
        call.kwargs.update(rotation=None, retention=None, compression=None, mode="a")
        call.run()

    # ---- Compiled code ----

    def save(self, call: Call) -> Any:
        """Skip a function such as `torch.save` if it would write to one of the user's paths.

        It runs if it is given an open file, since the rule for `open` has made that one safe.
        """
        values = [*call.args, *(x for name, x in call.kwargs.items() if name in _PATH_ARGUMENTS)]
        paths = [os.path.abspath(x) for x in values if isinstance(x, (str, os.PathLike))]
        if not paths or any(isinstance(x, io.IOBase) for x in values):
            return call.run()
        return call.run() if self._may_change(paths[0]) else True  # what `cv2.imwrite` returns

    def refuse(self, call: Call) -> NoReturn:
        self.stop = self.stop or Stop("would open a file or a database for writing", _line())
        raise self.stop

    def open_by_mode(self, call: Call, *, at: int, mode: str = "mode") -> Any:
        """Let a function such as `h5py.File` open a file for reading, but refuse it for writing.

        `at` is the position of the path among the arguments. The mode is the next argument, or
        the keyword argument that `mode` names.
        """
        path = call.path(at, "name")
        is_in_memory = path is None and len(call.args) > at
        reads = call.argument(at + 1, mode) in (None, "r", "rb")
        return call.run() if reads or is_in_memory or self._is_own(path) else self.refuse(call)

    def lmdb(self, call: Call) -> Any:
        is_harmless = call.argument(3, "readonly") or self._is_own(call.path())
        return call.run() if is_harmless else self.refuse(call)

    def sqlite(self, call: Call) -> Any:
        """Open a database so that writing to it raises, until the guard closes."""
        name, path = os.fsdecode(call.argument(0, "database")), call.path(0, "database")
        if not name or re.search(":memory:|mode=(memory|ro)", name) or self._is_own(path):
            return call.run()
        if not (name.startswith("file:") or os.path.exists(name)):
            self.refuse(call)
        caller = user_frame()
        if caller and "backup" in caller.f_code.co_names and os.path.exists(name):
            # No pragma keeps `backup` from overwriting its target.
            read_only = read_only_uri(pathlib.Path(name).absolute())
            call = call.replacing(0, "database", read_only).replacing(7, "uri", True)
        connection, self.has_skipped = call.run(), True
        connection.execute("pragma query_only = on")
        self._at_close.callback(_allow_writing, connection)
        return connection

    def memmap(self, call: Call) -> Any:
        """Keep `np.memmap` from changing a file.

        In mode "w+", or if the path has a draft already, it maps the draft. On Windows the import
        stops instead, because a file that stays mapped cannot be deleted there.

        In NumPy's default mode, "r+", it maps the real file, and the array is read-only until the
        import ends. A large file is then not copied, and stays shared with the trainer.
        """
        path, mode = call.path(1, "filename"), call.argument(3, "mode", "r+")
        if path is None or not self._is_protected(path):
            return call.run()
        if path in self._drafts or mode in ("w+", "write"):
            if sys.platform == "win32":
                self.refuse(call)
            flags = os.O_RDWR | os.O_CREAT | _BINARY | (os.O_TRUNC if mode[0] == "w" else 0)
            with open(path, "r+b", opener=lambda *_: self._open_draft(path, flags)) as draft:
                return call.replacing(1, "filename", draft).run()
        array = call.run()
        if mode in ("r+", "readwrite"):
            array.flags.writeable, self.has_skipped = False, True
            self._at_close.callback(array.setflags, write=True)
        return array


def _line() -> Line | None:
    """The user's line. Our own frame is left out, or a cycle would keep the callers' files open."""
    return user_line(sys._getframe(1))


def _allow_writing(connection: Any) -> None:
    with contextlib.suppress(connection.Error):  # it was closed
        connection.execute("pragma query_only = off")


def _point_at_real_file(handle: _Handle) -> None:
    """Switch an open descriptor from its draft to the file that the user asked for.

    If that file cannot be opened, later writes to the descriptor raise `OSError`.
    """
    flags = handle.flags & ~(os.O_CREAT | os.O_EXCL | os.O_TRUNC)
    if handle.flags & os.O_TRUNC or not flags & os.O_RDWR:
        flags |= os.O_APPEND  # so that it overwrites nothing
    try:
        real = os.open(handle.path, flags)
    except OSError:
        real = os.open(os.devnull, os.O_RDONLY)
    os.lseek(real, os.lseek(handle.descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
    os.dup2(real, handle.descriptor, inheritable=False)
    os.close(real)


Rule = Callable[[Sandbox, Call], Any]


def _each(rule: Rule, names: str) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)


_OS_RULES: dict[str, Rule] = {
    **_each(Sandbox.change, "remove unlink rmdir truncate chmod chown utime mkfifo"),
    **_each(Sandbox.rename, "rename replace"),
    **_each(Sandbox.copy, "link symlink"),
    "mkdir": Sandbox.make_folder,
}
_BY_MODE = functools.partial(Sandbox.open_by_mode, at=0)
_METHOD_BY_MODE = functools.partial(Sandbox.open_by_mode, at=1)

# The rule for each function, by its module and then by its name or `Class.name`.
RULES: dict[str, dict[str, Rule]] = {
    "builtins": {"open": Sandbox.open},
    "io": {"open": Sandbox.open},
    "os": {**_OS_RULES, "open": Sandbox.os_open, "system": Sandbox.system},
    # These keep their own references to the functions above. `pathlib` does so in Python 3.10.
    "pathlib": {
        f"_NormalAccessor.{name}": rule
        for name, rule in {**_OS_RULES, "open": Sandbox.open}.items()
    },
    "bz2": {"_builtin_open": Sandbox.open},
    "tarfile": {"bltn_open": Sandbox.open},
    "shutil": {
        **_each(Sandbox.copy, "copy copy2 copyfile copytree copymode copystat"),
        "rmtree": Sandbox.change,
        "move": Sandbox.rename,
    },
    "subprocess": {"Popen.__init__": Sandbox.popen},
    "threading": {"Thread.start": Sandbox.start_thread},
    "logging": {"Logger.addHandler": Sandbox.add_handler},
    "loguru._file_sink": {"FileSink.__init__": Sandbox.loguru_sink},
    "atexit": {"register": Sandbox.at_exit},
    "weakref": {"finalize.__init__": Sandbox.finalize},
    "sqlite3": {"connect": Sandbox.sqlite},
    "sqlite3.dbapi2": {"connect": Sandbox.sqlite},
    "dbm": {"open": functools.partial(_BY_MODE, mode="flag")},
    "numpy": {"memmap.__new__": Sandbox.memmap, "savetxt": Sandbox.save},
    "pandas": _each(Sandbox.save, "DataFrame.to_parquet DataFrame.to_feather DataFrame.to_orc"),
    "torch": {"save": Sandbox.save},
    "torch.serialization": {"save": Sandbox.save},
    "torch.jit": _each(Sandbox.save, "save RecursiveScriptModule.save"),
    "torch.utils.tensorboard": {"SummaryWriter.__init__": Sandbox.refuse},
    "torchvision.io": _each(Sandbox.save, "write_file write_png write_jpeg"),
    "safetensors.torch": {"save_file": Sandbox.save},
    "safetensors.numpy": {"save_file": Sandbox.save},
    "tokenizers": {"Tokenizer.save": Sandbox.save},
    "cv2": {"imwrite": Sandbox.save},
    "faiss": {"write_index": Sandbox.save},
    "SimpleITK": {"WriteImage": Sandbox.save},
    "soundfile": {"write": Sandbox.save, "SoundFile.__init__": _METHOD_BY_MODE},
    "polars": _each(
        Sandbox.save, "DataFrame.write_parquet DataFrame.write_csv DataFrame.write_ipc"
    ),
    "pyarrow.csv": {"write_csv": Sandbox.save},
    "pyarrow.dataset": {"write_dataset": Sandbox.save},
    "pyarrow.feather": {"write_feather": Sandbox.save},
    "pyarrow.parquet": {"write_table": Sandbox.save, "ParquetWriter.__init__": Sandbox.refuse},
    "h5py": {"File.__init__": _METHOD_BY_MODE},
    "rasterio": {"open": _BY_MODE},
    "lmdb": {"open": Sandbox.lmdb},
}
