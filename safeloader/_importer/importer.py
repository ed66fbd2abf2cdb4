"""The importer: the process that imports libraries once, and from which workers are forked.

It exists only with `share_imports=True`, on Linux. `shared_imports.py` is the trainer's side, and
starts it with three descriptors:

    channel    a socket on which the trainer sends `Step`s to import, and a socket for each worker
               to fork. The importer takes them in order.
    note       a small file in which the importer says what it is doing. The trainer can read it
               while the importer is busy, and after it has died.
    lifeline   a pipe that closes when the trainer ends, at which the kernel kills the importer.

**The rule.** A fork is safe only from a process that has one thread and no CUDA context, and is
right only if that process has run none of the user's code and no import has stopped half-way. CUDA
is hidden, and a context would bring threads too. So after each import, the importer checks the
rest. An import cannot be undone, so an importer that has broken the rule never forks again. It
names the library in its note and retires, and the trainer starts another that leaves the library
out. Each worker then imports that library for itself.

A retired importer stays until its workers have ended, as only their parent learns their exit codes.

This module must not import torch at its top: the environment comes first.
"""

from __future__ import annotations

import atexit
import contextlib
import gc
import importlib
import os
import signal
import socket
import sys
import time
import warnings
from collections.abc import Iterator
from multiprocessing import connection
from typing import Any

from safeloader._compat import forked, processes
from safeloader._importer.protocol import FIRST, Note, Step
from safeloader._process import signals, startup
from safeloader._transport.channel import Channel
from safeloader._transport.memory import SharedFile
from safeloader._user_code import is_user_file

assert sys.platform == "linux"  # so a type checker for another system skips the rest

_IDLE_SECONDS = 300.0  # without a worker or a message, after which the importer ends
_THREAD_GRACE = 0.2  # seconds, for a thread that an import has started and that is about to end
_GENERATED = "_remote_module_"  # torch writes such modules to a temporary folder, and imports them


def main(channel: int, note: int, lifeline: int, trainer: int) -> None:
    """Run the importer. In each worker that it forks, go on to run that worker."""
    gc.disable()  # importing makes a million objects and no garbage
    for descriptor in (channel, note, lifeline):
        os.set_inheritable(descriptor, False)
    startup.die_when_closed(lifeline)
    startup.prepare_environment()
    # The trainer has shown whatever importing prints. Each worker gets its own streams.
    warnings.simplefilter("ignore")
    with open(os.devnull, "r+b") as nowhere:
        for stream in range(3):
            os.dup2(nowhere.fileno(), stream)
    if link := _Importer(note, trainer).serve(socket.socket(fileno=channel)):
        os.close(note)
        os.close(lifeline)
        _draw_new_seeds()
        sys.exit(forked.become_child(link))
    atexit._run_exitfuncs()  # a library may have a temporary folder to remove
    os._exit(0)  # tearing torch down would take a second


class _Importer:
    """The importer's state. It is also an import hook, which keeps the user's code out."""

    def __init__(self, note: int, trainer: int) -> None:
        self._note, self._trainer = note, trainer
        self._workers: dict[int, socket.socket] = {}  # by pid: where its exit code goes
        self._library = self._fault = ""
        self._users: frozenset[str] = frozenset()
        self._handle_signals()
        signals.unblock(startup.WorkerProcess.blocked_at_start)
        sys.meta_path.insert(0, self)

    def _handle_signals(self) -> None:
        """Survive every signal that the trainer might. If the trainer dies, so do we."""
        for number in startup.WorkerProcess.blocked_at_start:
            signal.signal(number, lambda *_: None)
        signal.signal(signal.SIGCHLD, lambda *_: self._report_exits())

    def serve(self, end: socket.socket) -> socket.socket | None:
        """Act on the trainer's messages until the importer is to end, and then return None.

        In each newly forked worker this call returns too, with that worker's socket to the trainer.
        """
        with end, contextlib.suppress(EOFError):
            for message in self._incoming(Channel(end)):
                if isinstance(message, Step):
                    self._take_step(message)
                elif link := self._fork(message):
                    return link
                if self._fault:
                    break
        while self._workers and os.getppid() == self._trainer:
            time.sleep(0.01)
            self._report_exits()
        return None

    def _incoming(self, channel: Channel) -> Iterator[Step | SharedFile]:
        """Yield each message, until the trainer dies or the importer has long been idle."""
        last_needed = time.monotonic()
        while os.getppid() == self._trainer and time.monotonic() - last_needed < _IDLE_SECONDS:
            self._report_exits()  # in case the signal came just before the wait
            if has_message := connection.wait([channel.socket], 0.25):
                yield from channel.receive()
            if has_message or self._workers:
                last_needed = time.monotonic()

    # ---- Importing ----

    def _take_step(self, step: Step) -> None:
        """Import the step's libraries, up to the first that breaks the rule."""
        _take_on(step)
        self._users |= step.users
        for name in step.libraries:
            if name not in sys.modules and not self._fault:
                self._import(name)
        startup.leave_directory()

    def _import(self, name: str) -> None:
        """Import a library, and set `_fault` if that breaks the rule."""
        self._library = name
        Note(name).write(self._note)
        try:
            importlib.import_module(name)
            if name == FIRST:
                _prepare_torch()
        except BaseException as error:
            # If the module is not there at all, nothing has run. It may be an alias.
            if not (isinstance(error, ModuleNotFoundError) and error.name == name):
                self._fault = self._fault or f"raises {error!r}"
        self._library = ""
        self._handle_signals()  # the library may have set its own handlers
        if not self._fault and not _is_single_threaded():
            self._fault = "starts a thread"
        Note(name if self._fault else "", fault=self._fault).write(self._note)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        """Note progress, and refuse a library's attempt to import one of the user's modules."""
        if not (self._library and processes.is_importing(sys._getframe(1))):
            return
        Note(self._library, name).write(self._note)
        if path is None and (name in self._users or self._is_users(name)):
            # The library may catch the error, and would then differ from the trainer's.
            self._fault = f"imports your module {name}"
            raise ImportError(self._fault)

    def _is_users(self, name: str) -> bool:
        """Whether importing this top-level name would load one of the user's files."""
        if name.startswith(_GENERATED):
            return False
        others = [x for x in sys.meta_path if x is not self and hasattr(x, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, None) for finder in others)), None)
        return bool(spec and spec.has_location and spec.origin and is_user_file(spec.origin))

    # ---- Forking ----

    def _fork(self, sent: SharedFile) -> socket.socket | None:
        """Fork a worker for the socket that was sent. Only in that worker, return the socket."""
        link = socket.socket(fileno=os.dup(sent.handle))
        sent.close()
        link.setblocking(True)  # a library may have set a default timeout
        _spare_pages()
        startup.flush_output()
        # A worker keeps these blocked until it has its own handlers, as a spawned one does.
        blocked = {*startup.WorkerProcess.blocked_at_start, signal.SIGCHLD}
        signal.pthread_sigmask(signal.SIG_BLOCK, blocked)
        if pid := os.fork():
            self._workers[pid] = link
            signals.unblock(blocked)
            return None
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signals.unblock({signal.SIGCHLD})
        sys.meta_path.remove(self)
        for other in self._workers.values():
            other.close()
        return link

    def _report_exits(self) -> None:
        """Send the trainer the exit code of each worker that has ended."""
        for pid in list(self._workers):
            with contextlib.suppress(OSError):  # the signal's handler has got there first
                ended, status = os.waitpid(pid, os.WNOHANG)
                if ended:
                    forked.report_exit(self._workers.pop(pid), status)


def _is_single_threaded() -> bool:
    """Whether this process would have one thread as it forks."""
    if len(os.listdir("/proc/self/task")) == 1:
        return True
    # Some pools, such as OpenBLAS's, stop their threads before every fork. Let them.
    if not (pid := os.fork()):
        os._exit(0)
    os.kill(pid, signal.SIGKILL)
    os.waitpid(pid, 0)
    deadline = time.monotonic() + _THREAD_GRACE
    while len(os.listdir("/proc/self/task")) > 1:
        if time.monotonic() > deadline:
            return False
        time.sleep(0.005)
    return True


def _take_on(step: Step) -> None:
    """Set the environment, `sys.path`, `sys.argv` and directory that the trainer had at this step.

    The environment is a worker's version of it, with its thread pools limited.
    """
    environment = startup.worker_environment(step.environment)
    # pyarrow, which pandas imports, would start a thread for its allocator.
    chosen = environment.get("JE_ARROW_MALLOC_CONF")
    environment["JE_ARROW_MALLOC_CONF"] = f"{chosen}," * bool(chosen) + "background_thread:false"
    processes.set_environment(environment)
    sys.path[:], sys.argv[:] = step.path, step.argv
    with contextlib.suppress(OSError):
        os.chdir(step.directory)
    importlib.invalidate_caches()


def _prepare_torch() -> None:
    """Import safeloader's worker code, and patch torch as a worker does.

    This must come before other libraries are imported, as they may keep torch's original functions.
    """
    import numpy.random  # noqa: F401

    from safeloader._snapshot.program.settings import answer_for_process_group
    from safeloader._worker import cuda_guard, entry, loop  # noqa: F401

    cuda_guard.install()
    answer_for_process_group()


def _spare_pages() -> None:
    """Do some of a worker's start-up before the fork, so that workers copy fewer memory pages.

    These steps touch objects all over the heap. Even reading a Python object writes its reference
    count, so each forked worker that took them would get its own copy of those pages.
    """
    from safeloader._batches.relay import remove_handlers
    from safeloader._snapshot.pickling.unpacking import note_modules

    note_modules()
    remove_handlers()  # the loggers' new lists lie side by side
    sys.path_importer_cache.clear()  # a worker would invalidate each finder in it
    gc.freeze()  # a worker's first collection would go through every object


def _draw_new_seeds() -> None:
    """Give a new worker random states of its own, as a spawned one has until it is seeded."""
    import numpy as np
    import torch

    np.random.seed()
    torch.default_generator.seed()
