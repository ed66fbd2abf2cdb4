"""Starts a fresh interpreter, and prepares it before torch is imported.

A worker imports this module first, so it must not import torch or NumPy.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from multiprocessing import spawn
from multiprocessing.context import SpawnProcess
from typing import Any

from safeloader._transport.memory import remove_files_of, uses_proc

HIDDEN = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}
_FOLLOW_OMP = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_OTHER_POOLS = ("VECLIB_MAXIMUM_THREADS", "NUMEXPR_NUM_THREADS", "OPENCV_FOR_THREADS_NUM")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3

_start_lock = threading.RLock()


class FreshProcess(SpawnProcess):
    """A spawned process that does not import the main script, nor fix the global start method."""

    def start(self) -> None:
        with (
            _start_lock,
            _interrupts_deferred(),
            _without_script(),
            _with_hash_seed(),
            _interrupts_blocked(),
        ):
            super().start()


@contextlib.contextmanager
def _without_script() -> Iterator[None]:
    original, starter = spawn.get_preparation_data, threading.get_ident()

    def preparation_data(name: str) -> dict[str, Any]:
        data = original(name)
        if threading.get_ident() == starter:
            data.pop("init_main_from_name", None)
            data.pop("init_main_from_path", None)
        return data

    unset = multiprocessing.get_start_method(allow_none=True) is None
    spawn.get_preparation_data = preparation_data
    try:
        yield
    finally:
        spawn.get_preparation_data = original
        if unset:
            multiprocessing.set_start_method(None, force=True)


@functools.cache
def _hash_seed() -> str:
    """One for all workers, even if the trainer assigns the variable again."""
    chosen = os.environ.get("PYTHONHASHSEED", "")
    return chosen if chosen.isdigit() else str(1 + int.from_bytes(os.urandom(3), "little"))


@contextlib.contextmanager
def _with_hash_seed() -> Iterator[None]:
    """The interpreter reads it as it starts, so it cannot be set in the child."""
    chosen = os.environ.get("PYTHONHASHSEED")
    os.environ["PYTHONHASHSEED"] = _hash_seed()
    try:
        yield
    finally:
        if chosen is None:
            del os.environ["PYTHONHASHSEED"]
        else:
            os.environ["PYTHONHASHSEED"] = chosen


@contextlib.contextmanager
def _interrupts_deferred() -> Iterator[None]:
    """A half-started child could not be ended. A mask is not enough: any thread takes a signal."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    came: list[int] = []
    signal.signal(signal.SIGINT, lambda number, _: came.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if came:
            handler(signal.SIGINT, sys._getframe())


@contextlib.contextmanager
def _interrupts_blocked() -> Iterator[None]:
    """The child inherits the mask, and so is quiet on Ctrl-C from its first instruction."""
    if sys.platform == "win32":
        yield
    else:
        from multiprocessing import resource_tracker

        resource_tracker.ensure_running()  # it would lift the mask
        before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        try:
            yield
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)


def disown(process: FreshProcess) -> None:
    """In a forked child: keep multiprocessing from ending the parent's worker at exit."""
    multiprocessing.process._children.discard(process)  # type: ignore[attr-defined]


def worker_environment(trainers: Mapping[str, str]) -> dict[str, str]:
    pools = _OTHER_POOLS if "OMP_NUM_THREADS" in trainers else _OTHER_POOLS + _FOLLOW_OMP
    return {**dict.fromkeys(pools, "1"), **trainers, **HIDDEN}


def prepare_interpreter() -> None:
    """The first thing that a worker does."""
    signal.signal(signal.SIGINT, lambda *_: None)  # unlike SIG_IGN, subprocesses do not inherit it
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})
    os.environ.update(worker_environment(os.environ))
    _keep_cuda_hidden()
    _die_with_trainer()
    _keep_freed_memory()


def _keep_cuda_hidden() -> None:
    base: Any = type(os.environ)

    class Environ(base):  # type: ignore[misc]
        def __setitem__(self, key: str, value: str) -> None:
            super().__setitem__(key, HIDDEN.get(key, value))

        def __delitem__(self, key: str) -> None:
            if key not in HIDDEN:
                super().__delitem__(key)

        def clear(self) -> None:
            for key in list(self):
                del self[key]

    os.environ.__class__ = Environ


def _die_with_trainer() -> None:
    trainer = multiprocessing.parent_process()
    assert trainer is not None and trainer.pid is not None
    if sys.platform == "linux" and uses_proc():
        # The kernel kills us when the trainer's end of this pipe closes, even if a sample holds
        # the GIL. PR_SET_PDEATHSIG would also fire when the thread that started us ends.
        import fcntl

        fcntl.fcntl(trainer.sentinel, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(trainer.sentinel, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(trainer.sentinel, fcntl.F_SETFL, os.O_ASYNC)

    def watch(pid: int) -> None:
        # A process that the trainer forked keeps that pipe open.
        while trainer.is_alive() and (sys.platform == "win32" or os.getppid() == pid):
            time.sleep(0.5)
        remove_files_of(pid)
        remove_files_of(os.getpid())
        os._exit(1)

    threading.Thread(
        target=watch, args=(trainer.pid,), name="safeloader-watch", daemon=True
    ).start()


def _glibc_function(name: str) -> Callable[..., int] | None:
    return getattr(ctypes.CDLL(None), name, None) if sys.platform == "linux" else None


def _keep_freed_memory() -> None:
    """glibc would return each batch's samples to the system, and fault them in again."""
    chosen = any(name.startswith(("MALLOC_TRIM", "MALLOC_MMAP")) for name in os.environ)
    if not chosen and (mallopt := _glibc_function("mallopt")):
        mallopt(_M_MMAP_THRESHOLD, 1 << 25)
        mallopt(_M_TRIM_THRESHOLD, 1 << 30)


def return_freed_memory() -> None:
    if trim := _glibc_function("malloc_trim"):
        trim(0)
