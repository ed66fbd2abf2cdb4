"""Starts a fresh interpreter, and prepares it to be a worker.

The trainer calls `FreshProcess.start`. The new process runs `entry.main`, which calls
`prepare_interpreter` and then enters the worker's loop. With `share_imports` the process is forked
from the importer instead. `WorkerProcess.start_in` takes it over, and it takes the same steps.

CUDA and the thread pools of numerical libraries read their environment variables once, as they are
loaded. So this module, which a worker imports first, must not import torch or NumPy.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from multiprocessing.context import SpawnProcess
from typing import Any, ClassVar

from safeloader._compat import forked, processes
from safeloader._interrupts import uninterrupted
from safeloader._machine.resources import birth_of
from safeloader._process import signals
from safeloader._process.debugging import explain_breakpoints
from safeloader._transport.backends import uses_proc

# Not the empty string: on Windows, assigning that deletes the variable.
HIDDEN = {"CUDA_VISIBLE_DEVICES": "-1", "HIP_VISIBLE_DEVICES": "-1"}
_FOLLOW_OMP = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_OTHER_POOLS = ("VECLIB_MAXIMUM_THREADS", "NUMEXPR_NUM_THREADS", "OPENCV_FOR_THREADS_NUM")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3

# Under `safeloader run`, `boot/sitecustomize.py` keeps here the seed with which a process started.
_FIRST_HASH_SEED = "SAFELOADER_HASH_SEED"

_is_worker = False
_directory_left = os.curdir


class FreshProcess(SpawnProcess):
    """A spawned process that does not import the main script, and sets no global start method."""

    blocked_at_start: ClassVar[frozenset[int]] = frozenset({signal.SIGINT})

    def start(self) -> None:
        start = functools.partial(processes.start, self, starting_environment())
        uninterrupted(signals.with_blocked, self.blocked_at_start, start)

    def kill(self) -> None:
        with contextlib.suppress(PermissionError):  # on Windows, if it is already ending
            super().kill()


class WorkerProcess(FreshProcess):
    """A process of the pool. It survives the signals that its trainer survives."""

    blocked_at_start = FreshProcess.blocked_at_start | signals.NOTICES

    def terminate(self) -> None:
        """Kill the process, since it ignores SIGTERM whenever the trainer handles that signal."""
        self.kill()

    def start_in(self, child: forked.Child) -> None:
        """Start in a process that the importer has forked."""
        if sys.platform == "linux":
            forked.start(self, worker_environment(starting_environment()), child)


def starting_environment() -> dict[str, str]:
    """The environment with which a new interpreter is started."""
    return {**os.environ, "PYTHONHASHSEED": hash_seed()}


@functools.cache
def hash_seed() -> str:
    """The hash seed of all workers. It stays the same if the trainer assigns the variable again."""
    if not sys.flags.hash_randomization:
        return "0"
    chosen = os.environ.get(_FIRST_HASH_SEED) or os.environ.get("PYTHONHASHSEED", "")
    return chosen if chosen.isdigit() else str(1 + int.from_bytes(os.urandom(3), "little"))


def worker_environment(trainers: Mapping[str, str]) -> dict[str, str]:
    """A worker's environment: the trainer's, with one thread in each pool."""
    pools = _OTHER_POOLS if "OMP_NUM_THREADS" in trainers else _OTHER_POOLS + _FOLLOW_OMP
    return {**dict.fromkeys(pools, "1"), **trainers}


def is_worker() -> bool:
    """Whether safeloader started this process, or it is a spawned process still importing a script.

    A loader that is built in such a process must not start workers ahead of time.
    """
    return _is_worker or processes.is_importing_main()


def prepare_interpreter() -> None:
    """Set up this process's signals, environment and allocator. A worker does this first."""
    signal.signal(signal.SIGINT, lambda *_: None)  # unlike SIG_IGN, subprocesses do not inherit it
    signals.unblock({signal.SIGINT})
    prepare_environment()
    _die_with_trainer()
    _keep_freed_memory()
    explain_breakpoints()


def prepare_environment() -> None:
    """Hide CUDA and limit the thread pools, for good. The importer does this too."""
    global _is_worker
    os.environ.update(worker_environment(os.environ))
    if not _is_worker:
        _hide_cuda()
    _is_worker = True


def _hide_cuda() -> None:
    """Hide the GPUs from compiled code and from subprocesses, but not from `os.environ`.

    A dataset may work out its share from `CUDA_VISIBLE_DEVICES`, so Python code reads the trainer's
    value. The driver reads the process's real environment, which is kept at `HIDDEN`.
    """
    base: Any = type(os.environ)
    start_subprocess: Any = subprocess.Popen.__init__

    def hide(*names: str) -> None:
        for name in HIDDEN.keys() & names:
            os.putenv(name, HIDDEN[name])

    class Environ(base):  # type: ignore[misc]
        def __setitem__(self, key: str, value: str) -> None:
            super().__setitem__(key, value)
            hide(key)

        def __delitem__(self, key: str) -> None:
            try:
                super().__delitem__(key)
            finally:
                hide(key)

    @functools.wraps(start_subprocess)
    def start_hidden(*args: Any, **kwargs: Any) -> None:
        """Treat a copy of `os.environ` like the real environment, unless it chooses other GPUs."""
        given = kwargs.get("env")
        if given and all(given.get(name) == os.environ.get(name) for name in HIDDEN):
            kwargs["env"] = {**given, **HIDDEN}
        start_subprocess(*args, **kwargs)

    hide(*HIDDEN)
    os.environ.__class__ = Environ
    subprocess.Popen.__init__ = start_hidden  # type: ignore[method-assign]


def _die_with_trainer() -> None:
    """Arrange for this process to end when the trainer does, even if the trainer is killed."""
    trainer = multiprocessing.parent_process()
    assert trainer is not None and trainer.pid is not None
    if uses_proc():
        die_when_closed(trainer.sentinel)
    is_there = _presence_of(trainer.pid)

    def watch() -> None:
        # A child that the trainer forked keeps the pipe of `is_alive` open, so ask `is_there` too.
        while trainer.is_alive() and is_there():
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, name="safeloader-watch", daemon=True).start()


def die_when_closed(pipe: int) -> None:
    """On Linux, have the kernel kill this process when the far end of the pipe closes.

    That works even while a sample holds the GIL. PR_SET_PDEATHSIG would also fire when the thread
    that started us ends.
    """
    if sys.platform == "linux":
        import fcntl

        fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(pipe, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)


def _presence_of(trainer: int) -> Callable[[], bool]:
    """A function that tells whether the trainer, with this pid, is still running."""
    if sys.platform == "win32":
        return lambda: True
    if os.getppid() == trainer or (born := birth_of(trainer)) is None:
        return lambda: os.getppid() == trainer

    def is_running() -> bool:  # our parent is the importer, which we may outlive
        try:
            return birth_of(trainer) == born
        except OSError:  # the dataset has used up the descriptors
            return True

    return is_running


def _glibc_function(name: str) -> Callable[..., int] | None:
    return getattr(ctypes.CDLL(None), name, None) if sys.platform == "linux" else None


def _keep_freed_memory() -> None:
    """Stop glibc from returning freed memory to the system after each batch.

    The next batch would only have to fault the same pages in again.
    """
    chosen = any(name.startswith(("MALLOC_TRIM", "MALLOC_MMAP")) for name in os.environ)
    if not chosen and (mallopt := _glibc_function("mallopt")):
        mallopt(_M_MMAP_THRESHOLD, 1 << 25)
        mallopt(_M_TRIM_THRESHOLD, 1 << 30)


def return_freed_memory() -> None:
    """Give the memory that this process has freed back to the system."""
    if trim := _glibc_function("malloc_trim"):
        trim(0)


def leave_directory() -> None:
    """Leave the trainer's working directory while idle.

    Windows cannot delete a directory that a process is in, and elsewhere its disk cannot unmount.
    """
    global _directory_left
    with contextlib.suppress(OSError):  # it was deleted
        _directory_left = os.getcwd()
    with contextlib.suppress(OSError):
        os.chdir(os.sep)


def return_to_directory() -> None:
    """Undo `leave_directory`, for exit handlers that use relative paths."""
    with contextlib.suppress(OSError):
        os.chdir(_directory_left)


def flush_output() -> None:
    """Flush standard output and standard error, whatever state they are in."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()


class AtSpawn:
    """Wraps objects that can be pickled only while a process starts, such as locks and queues.

    They arrive as bytes. The child loads those later, since loading them may import torch.
    """

    def __init__(self, objects: object) -> None:
        self._objects = objects

    def __reduce__(self) -> tuple[Any, ...]:
        from multiprocessing.reduction import ForkingPickler

        return bytes, (bytes(ForkingPickler.dumps(self._objects)),)
