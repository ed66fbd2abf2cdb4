"""Starts a child of `multiprocessing` without changing anything in this process.

`multiprocessing`'s own spawn takes all its instructions from global state. It makes the child
import the main script, adopt a start method that only this process may know, and enter a working
directory that may be gone. It cannot give the child an environment of its own, and it refuses a
parent that is a daemon. `start` does none of that, and otherwise speaks the same protocol. So the
child is an ordinary one: it is among `active_children()`, and may be given locks and queues.

The protocol: the child runs `multiprocessing.spawn.spawn_main`, which reads two pickles from a
pipe. The first is a dict of settings, and the second is the process object.

This module imports no torch.
"""

from __future__ import annotations

import contextlib
import io
import multiprocessing
import os
import subprocess
import sys
import traceback
import warnings
import weakref
from collections.abc import Callable, Mapping
from multiprocessing import context, reduction, spawn, util
from multiprocessing.process import BaseProcess
from types import FrameType
from typing import Any, TypeVar

from safeloader._interrupts import with_setting

_T = TypeVar("_T")
_children: Any = multiprocessing.process


def start(process: BaseProcess, environment: Mapping[str, str]) -> None:
    """Do what `process.start()` does, and give the child this environment."""
    register(process, _Spawn(process, environment))


def register(process: Any, child: Any) -> None:
    """Make a process object stand for a child that has just been started."""
    _children._cleanup()
    process._popen = child
    process._sentinel = process._popen.sentinel
    del process._target, process._args, process._kwargs
    _children._children.add(process)


def as_if_starting(child: Any, work: Callable[..., _T], *arguments: Any) -> _T:
    """Call `work` while multiprocessing believes that this thread is starting `child`.

    Locks, queues and descriptors can be pickled only while a process is being started, and they ask
    `child` to duplicate their handles. If `child` is None, `work` runs as if no process were being
    started.
    """
    before = context.get_spawning_popen()
    return with_setting(context.set_spawning_popen, before, child, work, *arguments)


def first_message(process: BaseProcess) -> bytes:
    """Return the two pickles that a child reads as it starts: its settings, and `process`."""
    try:
        directory = os.getcwd()
    except OSError:
        directory = os.path.abspath(os.sep)
    first = getattr(multiprocessing.process, "ORIGINAL_DIR", None) or directory
    settings = {
        "name": process.name,
        "authkey": multiprocessing.current_process().authkey,
        "sys_path": [entry or first for entry in sys.path],
        "sys_argv": sys.argv,
        "orig_dir": first,
        "dir": directory,
        "start_method": "spawn",
        "stowaway": _coverage_stowaway(),
    }
    file = io.BytesIO()
    reduction.dump(settings, file)
    reduction.dump(process, file)
    return file.getvalue()


def _coverage_stowaway() -> object:
    """An object that starts coverage.py in the child as it is unpickled, or None.

    With `concurrency = multiprocessing`, coverage.py adds this object to the settings that
    `multiprocessing` makes. Asking for those settings would fix this process's start method.
    """
    stowaway = getattr(sys.modules.get("coverage.multiproc"), "Stowaway", None)
    if stowaway and hasattr(multiprocessing, "_coverage$patched"):
        return stowaway(os.environ.get("COVERAGE_RCFILE", ".coveragerc"))
    return None


if sys.platform == "win32":
    import _winapi
    import msvcrt
    from multiprocessing import popen_spawn_win32

    class _Spawn(popen_spawn_win32.Popen):
        """A running child. It starts before the pickling, which duplicates handles into it."""

        def __init__(self, process: BaseProcess, environment: Mapping[str, str]) -> None:
            theirs, ours = _winapi.CreatePipe(None, 0)
            self.returncode = None
            self.finalizer = util.Finalize(self, _winapi.CloseHandle, (theirs,))
            command = spawn.get_command_line(parent_pid=os.getpid(), pipe_handle=theirs)
            if popen_spawn_win32.WINENV and command[0] == sys.executable:
                # A virtual environment's python.exe only launches another process.
                command[0] = vars(sys)["_base_executable"]
                environment = {**environment, "__PYVENV_LAUNCHER__": sys.executable}
            with open(msvcrt.open_osfhandle(ours, 0), "wb") as pipe:
                child: Any = subprocess.Popen(command, env=environment)
                self._child = child
                self._child.returncode = 0  # this object waits for it, and subprocess does not
                self.pid, self._handle = child.pid, vars(child)["_handle"]
                self.sentinel = int(self._handle)
                try:
                    pipe.write(as_if_starting(self, first_message, process))
                except BaseException:
                    self.kill()
                    raise

        def close(self) -> None:
            super().close()
            self._handle.Close()

else:
    from multiprocessing import popen_spawn_posix, resource_tracker

    class _Spawn(popen_spawn_posix.Popen):
        """A running child. It starts after the pickling, which lists the descriptors to inherit."""

        _fds: list[int]

        def __init__(self, process: BaseProcess, environment: Mapping[str, str]) -> None:
            self._environment = environment
            super().__init__(process)

        def _launch(self, process: BaseProcess) -> None:
            message = as_if_starting(self, first_message, process)
            tracker = resource_tracker.getfd() or 0
            ours: list[int] = []
            self.finalizer = util.Finalize(self, lambda: [*map(os.close, ours)])
            with contextlib.ExitStack() as theirs:
                # Each process holds one end of both pipes, and so can tell when the other has gone.
                self.sentinel, alive = os.pipe()
                ours.append(self.sentinel)
                theirs.callback(os.close, alive)
                reader, writer = os.pipe()
                ours.append(writer)
                theirs.callback(os.close, reader)
                command = spawn.get_command_line(tracker_fd=tracker, pipe_handle=reader)
                inherited = [*self._fds, tracker, alive, reader]
                child = subprocess.Popen(command, env=self._environment, pass_fds=inherited)
            child.returncode = 0  # this object waits for it, and subprocess does not
            self.pid = child.pid
            # A child that has died already is noticed like any other death.
            with contextlib.suppress(BrokenPipeError), open(writer, "wb", closefd=False) as pipe:
                pipe.write(message)


class Interpreter(subprocess.Popen[bytes]):
    """A new interpreter with spawn's flags, which runs `program` and inherits `descriptors`."""

    def __init__(self, program: str, environment: Mapping[str, str], descriptors: list[int]):
        command = spawn.get_command_line()
        command[command.index("-c") + 1] = program
        super().__init__(command, env=environment, pass_fds=descriptors)

    def __del__(self) -> None:
        """Do not warn that it is still running: it may end at the same time as this process."""


def set_environment(environment: Mapping[str, str]) -> None:
    """Make this process's environment equal to the given one."""
    for name in os.environ.keys() - environment.keys():
        del os.environ[name]
    # `os.environ.update` would check its argument against an abstract class. That walks through
    # many classes, and a forked worker copies every page that it touches.
    for name, value in environment.items() - os.environ.items():
        os.environ[name] = value


def disown(process: BaseProcess) -> None:
    """Remove `process` from `active_children()`, so that multiprocessing does not end it at exit.

    A forked child does this with its parent's workers, which it does not own.
    """
    _children._children.discard(process)


def is_importing_main() -> bool:
    """Whether this is a spawned process that is still importing its parent's main script."""
    return bool(getattr(multiprocessing.current_process(), "_inheriting", False))


def is_importing(caller: FrameType) -> bool:
    """Whether an import hook was called for a real import, and not only by `find_spec`.

    `caller` is the frame that called the hook.
    """
    return bool(caller.f_back and caller.f_back.f_code.co_name == "_find_and_load_unlocked")


def running_frames() -> dict[int, Any]:
    """The innermost frame of each thread, by the thread's identifier."""
    return sys._current_frames()


def spawn_index() -> int | None:
    """Return the rank that `torch.multiprocessing.spawn` gave this process, or else None.

    The rank is read from the stack, so it is found only in code that `spawn` is running.
    """
    for frame, _ in traceback.walk_stack(sys._getframe()):
        name = frame.f_globals.get("__name__"), frame.f_code.co_name
        if name == ("torch.multiprocessing.spawn", "_wrap"):
            return int(frame.f_locals["i"])
    return None


def spawn_call() -> tuple[int, int] | None:
    """Identify the call of `torch.multiprocessing.spawn` that started this rank, or return None.

    A parent numbers its children as it makes them. So the result is the parent's pid, and the
    number of the child that is rank 0.
    """
    parent = multiprocessing.parent_process()
    if parent is None or (rank := spawn_index()) is None:
        return None
    return parent.pid or 0, _children.current_process()._identity[-1] - rank


def group_init_method() -> str | None:
    """Where the ranks of this process's group have met, such as "env://", or else None."""
    module = sys.modules.get("torch.distributed.distributed_c10d")
    return getattr(module, "_default_pg_init_method", None)


def at_exit(function: Callable[[], None]) -> None:
    """Call `function` when this process ends.

    Unlike `atexit`, this also works in a child that multiprocessing has forked.
    """
    util.Finalize(None, function, exitpriority=100)


def run_finalizers() -> None:
    """Remove temporary folders, semaphores and the like, ahead of `os._exit`."""
    util._run_finalizers(0)  # type: ignore[attr-defined]
    weakref.finalize._exitfunc()  # type: ignore[attr-defined]


def finish_child() -> None:
    """Run multiprocessing's finalizers and end this process's children, unless that is done.

    Before Python 3.13, a child does so as its target returns. Since then, only `atexit` does.
    """
    util._exit_function()  # type: ignore[attr-defined]


def warning_filters() -> list[Any]:
    """The warning filters in force. Python 3.14 may keep them in a context variable."""
    return list(getattr(warnings, "_get_filters", lambda: warnings.filters)())


def has_managers_lock_or_queue() -> bool:
    """Whether this process has a proxy for a manager's lock, semaphore, barrier or queue."""
    proxy = getattr(sys.modules.get("multiprocessing.managers"), "BaseProxy", ())
    # Every proxy is in this table, so that it can connect again after a fork.
    registered = [*vars(util)["_afterfork_registry"].values()]
    return any(
        issubclass(type(obj), proxy) and hasattr(type(obj), method)
        for obj in registered
        for method in ("acquire", "abort", "put")
    )


def forget_connections_to_managers() -> None:
    """In a fork, have each manager's proxy connect anew, and not use its parent's connection."""
    proxy = getattr(sys.modules.get("multiprocessing.managers"), "BaseProxy", None)
    for connections, _ in getattr(proxy, "_address_to_local", {}).values():
        vars(connections).clear()
