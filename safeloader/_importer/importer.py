"""The importer: the process that imports libraries once, and from which workers are forked.

It exists only with `share_imports=True`, on Linux. `_importer/shared_imports.py` is the trainer's
side, and starts it with four descriptors:

    journal    a file to which the trainer appends `Step`s: libraries, and the settings under which
               to import them. A new importer reads it from the start, and so ends up the same.
    requests   a socket. Each request makes the importer catch up with the journal. It may then
               answer that it has, or fork a worker.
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
import json
import os
import pickle
import select
import signal
import socket
import sys
import time
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from safeloader._compat import forked, processes
from safeloader._compat.forked import EXIT_CODE, NUMBER
from safeloader._process import signals, startup
from safeloader._user_code import is_user_file

CATCH_UP, FORK = b"c", b"f"  # the requests. Either may come with a socket for the answer.
FIRST = "torch"  # the library that every importer begins with, and cannot do without
IDLE_SECONDS = 300.0  # without a worker or a request, after which the importer ends
_NOTE_BYTES = 4096
_THREAD_GRACE = 0.2  # seconds, for a thread that an import has started and that is about to end
_GENERATED = "_remote_module_"  # torch writes such modules to a temporary folder, and imports them


class Step(NamedTuple):
    """One entry of the journal: libraries to import, and the trainer's settings at that moment."""

    libraries: Sequence[str]
    users: frozenset[str]  # the top-level modules that the trainer knows to be the user's
    environment: dict[str, str]
    path: list[str]
    argv: list[str]
    directory: str


class Note(NamedTuple):
    """What the importer is doing, or was doing when it stopped."""

    library: str = ""  # the library that it is importing, or "" between imports
    module: str = ""  # the module that it has reached within that library, which shows progress
    done: int = -1  # between imports, the bytes of the journal that it has been through
    fault: str = ""  # how the library has broken the rule
    was_idle: bool = False  # whether it has ended because nobody needed it

    @classmethod
    def read(cls, descriptor: int) -> Note:
        if sys.platform == "linux":
            with contextlib.suppress(OSError, ValueError, TypeError):  # empty, or half written
                return cls(*json.loads(os.pread(descriptor, _NOTE_BYTES, 0)))
        return cls()


def is_within(name: str, packages: Iterable[str]) -> bool:
    """Whether a module is one of these, or inside one of them."""
    return any(name == package or name.startswith(f"{package}.") for package in packages)


if sys.platform == "linux":

    def main(descriptors: Sequence[int], trainer: int, left_out: Sequence[str]) -> None:
        """Run the importer. In each worker that it forks, go on to run that worker."""
        gc.disable()  # importing makes a million objects and no garbage
        link = _Importer(descriptors, trainer, left_out).serve()
        if link is not None:
            _draw_new_seeds()
            sys.exit(forked.become_child(link))
        atexit._run_exitfuncs()  # a library may have a temporary folder to remove
        os._exit(0)  # tearing torch down would take a second

    class _Importer:
        """The importer's state. It is also an import hook, which keeps the user's code out."""

        def __init__(self, descriptors: Sequence[int], trainer: int, left_out: Sequence[str]):
            self._journal, requests, self._note, self._lifeline = descriptors
            self._requests = socket.socket(fileno=requests)
            self._trainer, self._left_out = trainer, left_out
            self._workers: dict[int, socket.socket] = {}  # by pid: where its exit code goes
            self._done = 0
            self._library = self._fault = ""
            self._users: frozenset[str] = frozenset()
            for descriptor in descriptors:
                os.set_inheritable(descriptor, False)
            startup.die_when_closed(self._lifeline)
            startup.prepare_environment()
            self._handle_signals()
            signals.unblock(startup.WorkerProcess.blocked_at_start)
            # The trainer has shown whatever importing prints. Each worker gets its own streams.
            warnings.simplefilter("ignore")
            with open(os.devnull, "r+b") as nowhere:
                for stream in range(3):
                    os.dup2(nowhere.fileno(), stream)
            sys.meta_path.insert(0, self)

        def _handle_signals(self) -> None:
            """Survive every signal that the trainer might. If the trainer dies, so do we."""
            for number in startup.WorkerProcess.blocked_at_start:
                signal.signal(number, lambda *_: None)
            signal.signal(signal.SIGCHLD, lambda *_: self._report_exits())

        def serve(self) -> socket.socket | None:
            """Answer the trainer's requests until the importer is to end, and then return None.

            In each newly forked worker this call returns too, with that worker's socket to the
            trainer.
            """
            for request, link in self._incoming():
                if not self._catch_up():
                    break
                if link and request == FORK:
                    if self._fork(link):
                        return link
                elif link:
                    with link, contextlib.suppress(OSError):
                        link.send(NUMBER.pack(0))
            self._requests.close()
            while self._workers and os.getppid() == self._trainer:
                time.sleep(0.01)
                self._report_exits()
            return None

        def _incoming(self) -> Iterator[tuple[bytes, socket.socket | None]]:
            """Yield each request with the socket for its answer, if it has one.

            It stops when the trainer hangs up or dies, or after `IDLE_SECONDS` without a request or
            a worker.
            """
            waiting = select.poll()
            waiting.register(self._requests, select.POLLIN)
            last_needed = time.monotonic()
            while os.getppid() == self._trainer:
                self._report_exits()  # in case the signal came just before the wait
                if waiting.poll(250):
                    request, descriptors, _, _ = socket.recv_fds(self._requests, 1, 1)
                    if not request:
                        return
                    link = socket.socket(fileno=descriptors[0]) if descriptors else None
                    if link:
                        link.setblocking(True)  # a library may have set a default timeout
                        link.set_inheritable(False)
                    yield request, link
                    last_needed = time.monotonic()
                elif self._workers:
                    last_needed = time.monotonic()
                elif time.monotonic() - last_needed > IDLE_SECONDS:
                    self._write(Note(was_idle=True))
                    return

        def _write(self, note: Note) -> None:
            os.pwrite(self._note, json.dumps(note).encode().ljust(_NOTE_BYTES), 0)

        # ---- Importing ----

        def _catch_up(self) -> bool:
            """Import what is new in the journal, and return whether the rule still holds."""
            while step := self._next_step():
                _take_on(step)
                self._users |= step.users
                for name in step.libraries:
                    if name not in sys.modules and not is_within(name, self._left_out):
                        self._import(name)
                    if self._fault:
                        self._write(Note(self._library, fault=self._fault[:200]))
                        return False
            self._library = ""
            startup.leave_directory()
            self._write(Note(done=self._done))
            return True

        def _next_step(self) -> Step | None:
            """Read the journal's next step, or return None if there is no complete step to read."""
            header = os.pread(self._journal, NUMBER.size, self._done)
            size = NUMBER.unpack(header)[0] if len(header) == NUMBER.size else 1
            data = os.pread(self._journal, size, self._done + NUMBER.size)
            if len(header) < NUMBER.size or len(data) < size:  # the trainer is still writing it
                return None
            self._done += NUMBER.size + size
            return Step(*pickle.loads(data))

        def _import(self, name: str) -> None:
            """Import a library, and set `_fault` if that breaks the rule."""
            self._library = name
            self._write(Note(name))
            try:
                importlib.import_module(name)
                if name == FIRST:
                    _prepare_torch()
            except BaseException as error:
                # If the module is not there at all, nothing has run. It may be an alias.
                if not (isinstance(error, ModuleNotFoundError) and error.name == name):
                    self._fault = self._fault or f"raises {error!r}"
            self._handle_signals()  # the library may have set its own handlers
            if not self._fault and not _is_single_threaded():
                self._fault = "starts a thread"

        def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
            """Note progress, and refuse a library's attempt to import one of the user's modules."""
            if not (self._library and processes.is_importing(sys._getframe(1))):
                return
            self._write(Note(self._library, name[:200]))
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

        def _fork(self, link: socket.socket) -> bool:
            """Fork a worker, and return whether this process is that worker."""
            _spare_pages()
            startup.flush_output()
            # A worker keeps these blocked until it has its own handlers, as a spawned one does.
            blocked = {*startup.WorkerProcess.blocked_at_start, signal.SIGCHLD}
            signal.pthread_sigmask(signal.SIG_BLOCK, blocked)
            if pid := os.fork():
                self._workers[pid] = link
                signals.unblock(blocked)
                return False
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            signals.unblock({signal.SIGCHLD})
            sys.meta_path.remove(self)
            for each in (self._requests, *self._workers.values()):
                each.close()
            for descriptor in (self._journal, self._note, self._lifeline):
                os.close(descriptor)
            return True

        def _report_exits(self) -> None:
            """Send the trainer the exit code of each worker that has ended."""
            for pid in list(self._workers):
                with contextlib.suppress(OSError):  # the signal's handler has got there first
                    ended, status = os.waitpid(pid, os.WNOHANG)
                    if ended:
                        with self._workers.pop(pid) as link:
                            code = EXIT_CODE.pack(os.waitstatus_to_exitcode(status))
                            link.send(code, socket.MSG_NOSIGNAL)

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
    forked.set_environment(environment)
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
