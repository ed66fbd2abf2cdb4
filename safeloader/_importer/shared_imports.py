"""The trainer's side of `share_imports`: it keeps an importer running, and asks it for workers.

Read `importer.py` first. It explains the importer, its note and its rule.

The trainer keeps a list of the steps that it has sent. So whatever goes wrong has one cure, which
is to start another importer and send it the same steps:

    the importer has...                      the next one...
    broken its rule, or made no progress     leaves that library out
    died, or ended for want of work          tries again. If it dies in the same library while one
                                             worker is awaited, that library is left out.

If the library to leave out is torch, there can be no importer. Workers are then spawned, and
`explanation` says why.

Each request for a worker brings its own socket for the answer. So no lock is held while waiting,
and threads, finalizers and Ctrl-C cannot mix two conversations up.

This module imports no torch, since it may be imported while torch is.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import socket
import subprocess
import sys
import weakref
from multiprocessing import connection, resource_tracker  # noqa: F401 (or under our lock)

from safeloader._compat import forked, processes
from safeloader._importer.protocol import FIRST, Note, Step, current_step
from safeloader._interrupts import new_lock, uninterrupted, without_interrupts
from safeloader._process import signals, startup
from safeloader._transport import backends, forks
from safeloader._transport.channel import Channel
from safeloader._transport.memory import SharedFile

STALL_SECONDS = 30.0  # for which the importer may stay on one module while the trainer waits
_POLL_SECONDS = 0.1
_ENDING_SECONDS = 1.0
_MOST_FAULTS = 3  # faulty libraries, each costing a new importer, before giving up on the rest
_log = logging.getLogger("safeloader")
_PROGRAM = (
    "import sys; sys.path[:] = {!r}; from safeloader._importer.importer import main; main{!r}"
)


def obstacle() -> str:
    """Why this system cannot share imports, or "" if it can."""
    if sys.platform != "linux":
        return "only Linux can fork them safely"
    if getattr(sys, "frozen", False):
        return "this program is frozen"
    return "" if os.path.isdir("/proc/self/task") else "/proc is not mounted"


def _identity() -> object:
    """Return this process's user, group, session and process group ids.

    A worker must share these with the trainer, and cannot take them on after its fork. So the
    importer is replaced if they change.
    """
    if sys.platform != "linux":
        return None
    return os.getresuid(), os.getresgid(), os.getgroups(), os.getsid(0), os.getpgrp()


class _Importer:
    """The trainer's handle on one importer. Freeing it, or `close`, ends that process at once."""

    def __init__(self) -> None:
        self.identity = _identity()
        with contextlib.ExitStack() as ours, contextlib.ExitStack() as theirs:
            self._note = backends.new_file()
            ours.callback(os.close, self._note)
            lifeline, held = os.pipe()
            theirs.callback(os.close, lifeline)
            ours.callback(os.close, held)
            near, far = socket.socketpair()
            self.channel = Channel(ours.enter_context(near))
            descriptors = [theirs.enter_context(far).fileno(), self._note, lifeline]
            program = _PROGRAM.format([*map(os.fspath, sys.path)], (*descriptors, os.getpid()))
            environment = startup.starting_environment()
            environment.pop("SAFELOADER_CAPTURE", None)  # with which it would start a thread
            start = functools.partial(processes.Interpreter, program, environment, descriptors)
            self.process = signals.with_blocked(startup.WorkerProcess.blocked_at_start, start)
            self.close = weakref.finalize(self, ours.pop_all().close)
        # At exit only the channel closes, so that the importer can run its exit handlers while this
        # interpreter ends. The kernel kills a slow one.
        self.close.atexit = False
        weakref.finalize(self, near.close)

    @property
    def note(self) -> Note:
        return Note.read(self._note)

    def has_failed(self) -> bool:
        return self.process.poll() is not None or bool(self.note.fault)

    def fork(self) -> forked.Child | None:
        """Have a process forked, once all steps are imported. None if the importer fails first."""
        link, far = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with contextlib.ExitStack() as undo:
            undo.enter_context(link).setblocking(True)  # whatever default timeout has been set
            with far:
                uninterrupted(self.channel.send, SharedFile.duplicate(far.fileno()))
            if not (self._await_answer(link) and (pid := forked.read_pid(link))):
                return None
            undo.pop_all()
        return forked.Child(link, pid)

    def _await_answer(self, link: socket.socket) -> bool:
        """Wait until `link` is readable. Return False if the importer fails or stalls first."""
        # Time is counted in rounds, and not by the clock, which runs on while a job is suspended.
        note, rounds = self.note, 0
        while not connection.wait([link], _POLL_SECONDS):
            note, before = self.note, note
            rounds = rounds + 1 if note == before else 0
            if rounds * _POLL_SECONDS > STALL_SECONDS:
                self.process.kill()
                note._replace(fault=f"makes no progress for {STALL_SECONDS:g} s").write(self._note)
            if self.has_failed():
                return False
        return True


_started: list[_Importer] = []  # retired importers too, until they have ended


class SharedImports:
    """This process's list of libraries to share, and the importer that has them."""

    def __init__(self) -> None:
        self.has_forked = False
        self._lock = new_lock()
        self._steps: list[Step] = []
        self._libraries: list[str] = []  # those of all steps in order, until there are many faults
        self._faults: dict[str, str] = {}  # for each library that is left out, what it does
        self._obstacle = obstacle()
        self._importer: _Importer | None = None

    @property
    def is_possible(self) -> bool:
        return not self._obstacle

    def explanation(self) -> str:
        """A sentence on what could not be shared, or "" if everything could."""
        if self._obstacle:
            return f"share_imports has no effect, and workers are spawned: {self._obstacle}."
        faults = "; ".join(f"{name}, which {fault}" for name, fault in self._faults.items())
        if len(self._faults) >= _MOST_FAULTS:
            faults += "; and the libraries that were imported after that"
        return faults and f"share_imports leaves these for each worker to import: {faults}."

    @without_interrupts
    def add(self, step: Step) -> None:
        """Have the step's libraries imported, and start an importer if need be. It does not wait.

        Each library comes after the packages that it is in. If descriptors or processes have run
        out, that is left for `fork` to report.
        """
        names = [FIRST]
        for parts in (name.split(".") for name in step.libraries):
            names += [".".join(parts[: count + 1]) for count in range(len(parts))]
        with self._lock, contextlib.suppress(OSError):
            known = set(self._libraries)
            new = [name for name in dict.fromkeys(names) if name not in known]
            if new and len(self._faults) < _MOST_FAULTS:
                self._libraries += new
                self._steps.append(step._replace(libraries=new))
                self._send(self._steps[-1:])
            self._running()

    def _send(self, steps: list[Step]) -> None:
        """Send these steps to the importer, if there is one, without the libraries left out."""
        wanted, faulty = set(self._libraries), tuple(f"{name}." for name in self._faults)
        for step in steps:
            names = [x for x in step.libraries if x in wanted and not f"{x}.".startswith(faulty)]
            if self._importer:
                self._importer.channel.send(step._replace(libraries=names))

    def fork(self) -> forked.Child | None:
        """Have a process forked, and wait for it. None if there can be no importer.

        Ctrl-C may interrupt this.
        """
        if not self._steps:
            self.add(current_step([]))
        died_in: set[str] = set()
        while importer := self._running():
            if child := importer.fork():
                self.has_forked = True
                return child
            library = importer.note.library
            self._replace(importer, "ends the importing process" if library in died_in else "")
            died_in.add(library)
        return None

    @without_interrupts
    def _running(self) -> _Importer | None:
        """The importer, which is started if there is none. None if there cannot be one."""
        with self._lock:
            if self._importer and self._importer.has_failed():
                self._replace(self._importer)
            if self._importer and self._importer.identity != _identity():
                self.retire("the trainer's user, groups or session have changed")
            _started[:] = [each for each in _started if each.process.poll() is None]
            if self._importer is None and self.is_possible:
                self._importer = _Importer()
                _started.append(self._importer)
                _log.debug("Started importer %d.", self._importer.process.pid)
                self._send(self._steps)
            return self._importer

    @without_interrupts
    def _replace(self, importer: _Importer, fault: str = "") -> None:
        """Retire an importer that has failed, and leave out the library that is at fault, if any.

        `fault` counts unless the importer's note has one.
        """
        with self._lock:
            if importer is not self._importer:  # another thread has seen to it
                return
            note = importer.note
            library, fault = note.library, note.fault or fault
            self.retire(f"{library or 'it'} {fault or 'has ended'}")
            if fault and not library:
                self._obstacle = "the importing process fails to start or to fork"
            elif fault and library == FIRST:
                self._obstacle = f"importing {FIRST} {fault}"
            elif fault:
                self._faults[library] = fault
                if len(self._faults) == _MOST_FAULTS:
                    del self._libraries[self._libraries.index(library) :]

    def retire(self, reason: str) -> _Importer | None:
        """Let the importer end once its workers have, and return it. A new one will be started."""
        with self._lock:
            importer, self._importer = self._importer, None
        if importer:
            importer.channel.hang_up()
            _log.debug("Retired importer %d: %s.", importer.process.pid, reason)
        return importer


@functools.cache
def shared_imports() -> SharedImports:
    """This process's one `SharedImports`. A forked child has its own."""
    return SharedImports()


def reset() -> None:
    """Retire the importer and forget its libraries, so that the next start is cold.

    It waits a moment for the importer to end, which it does unless it still has workers.
    """
    if importer := shared_imports().retire("the next start is to be cold"):
        with contextlib.suppress(subprocess.TimeoutExpired):
            importer.process.wait(_ENDING_SECONDS)
        if importer.note.library:  # it would first finish its imports
            importer.process.kill()
    shared_imports.cache_clear()


@forks.in_child
def _renew() -> None:
    """In a forked child: close the descriptors, which would keep the importers alive."""
    while _started:
        _started.pop().close()
    shared_imports.cache_clear()
