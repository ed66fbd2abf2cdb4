"""The trainer's side of `share_imports`: it keeps an importer running, and asks it for workers.

Read `_importer/importer.py` first. It explains the importer, its journal, its note and its rule.

The journal belongs to the trainer, and outlives any one importer. So whatever goes wrong has one
cure, which is to start another importer over the same journal:

    the importer has...                      the next one...
    broken its rule, or made no progress     leaves that library out
    died                                     tries again, and after a second death in the same
                                             library leaves it out
    ended for want of work                   is started when it is needed

If the library to leave out is torch, there can be no importer. Workers are then spawned, and
`explanation` says why.

Each request brings its own socket for the answer. So no lock is held while waiting, and threads,
finalizers and Ctrl-C cannot mix two conversations up.

This module imports no torch, since it may be imported while torch is.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import pickle
import signal
import socket
import sys
import time
import weakref
from collections.abc import Iterable
from multiprocessing import connection, resource_tracker  # noqa: F401 (or under our lock)

from safeloader._compat import processes
from safeloader._compat.forked import NUMBER
from safeloader._importer.importer import CATCH_UP, FIRST, FORK, Note, Step, is_within
from safeloader._interrupts import new_lock, without_interrupts
from safeloader._process import signals, startup
from safeloader._transport import backends, forks

STALL_SECONDS = 30.0  # for which the importer may stay on one module while the trainer waits
_POLL_SECONDS = 0.1
_ENDING_SECONDS = 1.0
_MOST_LEFT_OUT = 3  # faulty libraries, each costing a new importer, before giving up on the rest
_log = logging.getLogger("safeloader")
_PROGRAM = (
    "import sys; sys.path[:] = {path!r}; from safeloader._importer.importer import main; "
    "main({descriptors!r}, {trainer}, {left_out!r})"
)


def obstacle() -> str:
    """Why this system cannot share imports, or "" if it can."""
    if sys.platform != "linux":
        return "only Linux can fork them safely"
    if getattr(sys, "frozen", False):
        return "this program is frozen"
    return "" if os.path.isdir("/proc/self/task") else "/proc is not mounted"


def current_step(libraries: Iterable[str], users: Iterable[str] = ()) -> Step:
    """A step that imports these libraries under the settings that this process has now."""
    directory = os.sep
    with contextlib.suppress(OSError):  # it was deleted
        directory = os.getcwd()
    path = [os.fspath(entry) for entry in sys.path]
    return Step([*libraries], frozenset(users), dict(os.environ), path, [*sys.argv], directory)


def _identity() -> object:
    """Return this process's user, group, session and process group ids.

    A worker must share these with the trainer, and cannot take them on after its fork. So the
    importer is replaced if they change.
    """
    if sys.platform != "linux":
        return None
    return os.getresuid(), os.getresgid(), os.getgroups(), os.getsid(0), os.getpgrp()


class _Process:
    """One importer, and the trainer's ends of its descriptors."""

    def __init__(self, journal: int, left_out: list[str]) -> None:
        self.identity = _identity()
        self._is_reaped = False
        with contextlib.ExitStack() as undo, contextlib.ExitStack() as lent:
            self._note = backends.new_file()
            undo.callback(os.close, self._note)
            lifeline, self._lifeline = os.pipe()
            undo.callback(os.close, self._lifeline)
            lent.callback(os.close, lifeline)
            self.requests, theirs = packet_pair()
            undo.enter_context(self.requests)
            lent.enter_context(theirs)
            descriptors = [journal, theirs.fileno(), self._note, lifeline]
            program = _PROGRAM.format(
                path=[*map(os.fspath, sys.path)],
                descriptors=descriptors,
                trainer=os.getpid(),
                left_out=left_out,
            )
            environment = startup.starting_environment()
            environment.pop("SAFELOADER_CAPTURE", None)  # with which it would start a thread

            def start() -> None:
                self.pid = processes.run_python(program, environment, descriptors)

            signals.with_blocked(startup.WorkerProcess.blocked_at_start, start)
            undo.pop_all()
        _log.debug("Started importer %d, which leaves out %s.", self.pid, left_out or "nothing")
        # At exit, the importer ends while this interpreter does. The kernel kills a slow one.
        weakref.finalize(self, self.requests.close)

    @property
    def note(self) -> Note:
        return Note.read(self._note)

    def send(self, request: bytes, *descriptors: int) -> bool:
        """Send a request, and return False if the importer takes no more.

        Raises BlockingIOError if it has too many waiting.
        """
        if sys.platform == "linux" and self.requests.fileno() >= 0:
            rights = b"".join(x.to_bytes(4, sys.byteorder) for x in descriptors)
            control = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, rights)] if rights else []
            with contextlib.suppress(ConnectionError):
                self.requests.sendmsg([request], control, socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT)
                return True
        return False

    def retire(self) -> None:
        """Have the importer take no more requests, and end once its workers have."""
        with contextlib.suppress(OSError):
            self.requests.shutdown(socket.SHUT_RDWR)

    def kill(self) -> None:
        if sys.platform == "linux" and not self.has_ended():
            with contextlib.suppress(OSError):
                os.kill(self.pid, signal.SIGKILL)

    def has_ended(self) -> bool:
        if sys.platform == "linux" and not self._is_reaped:
            try:
                self._is_reaped = os.waitpid(self.pid, os.WNOHANG)[0] != 0
            except ChildProcessError:  # the user's own code has reaped it
                self._is_reaped = True
        return self._is_reaped

    def close(self) -> None:
        """Close our descriptors. If no other process holds them, that kills the importer."""
        note, lifeline, self._note = self._note, self._lifeline, -1
        if note >= 0:
            self.requests.close()
            os.close(note)
            os.close(lifeline)


def packet_pair() -> tuple[socket.socket, socket.socket]:
    """Two connected sockets that keep messages apart, whatever default timeout has been set."""
    pair = socket.socketpair(type=socket.SOCK_SEQPACKET)
    for end in pair:
        end.setblocking(True)
    return pair


class SharedImports:
    """This process's journal of libraries, and the importer that follows it."""

    def __init__(self) -> None:
        self.has_forked = False
        self._lock = new_lock()
        self._journal: int | None = None
        self._asked: dict[str, None] = {}  # the libraries in the journal, in its order
        self._process: _Process | None = None
        self._retired: list[_Process] = []
        self._faults: dict[str, str] = {}  # for each library that is left out, what it does
        self._cut: list[str] | None = None  # the libraries that came after too many faults
        self._died_in: set[str] = set()  # since the last fork
        self._obstacle = obstacle()

    @property
    def is_possible(self) -> bool:
        return not self._obstacle

    def explanation(self) -> str:
        """A sentence on what could not be shared, or "" if everything could."""
        if self._obstacle:
            return f"share_imports has no effect, and workers are spawned: {self._obstacle}."
        faults = "; ".join(f"{name}, which {fault}" for name, fault in self._faults.items())
        rest = "" if self._cut is None else "; and the libraries that were imported after that"
        return faults and f"share_imports leaves these for each worker to import: {faults}{rest}."

    def add(self, step: Step) -> None:
        """Have the step's libraries imported, and start an importer if need be. It does not wait.

        If descriptors or processes have run out, that is left for `wait` to report.
        """
        if self.is_possible:
            with contextlib.suppress(OSError):
                self._record(step)
                if (process := self._running()) and not process.send(CATCH_UP):
                    self._replace(process)
                    if process := self._running():
                        process.send(CATCH_UP)

    @without_interrupts
    def _record(self, step: Step) -> None:
        """Append the libraries that are new to the journal, each after the packages it is in."""
        names = [FIRST]
        for parts in (name.split(".") for name in step.libraries):
            names += [".".join(parts[: count + 1]) for count in range(len(parts))]
        with self._lock:
            if self._journal is None:
                self._journal = backends.new_file()
            new = dict.fromkeys(name for name in names if name not in self._asked)
            if new and self._cut is None:
                data = pickle.dumps(tuple(step._replace(libraries=[*new])))
                data = NUMBER.pack(len(data)) + data
                if os.write(self._journal, data) < len(data):
                    self._obstacle = "there was no room for the list of libraries"
                self._asked.update(new)

    def retire(self) -> None:
        """Let the importer end once its workers have. Later workers will come from a new one."""
        self._retire(self._process, "a library was reloaded")

    def is_ready(self) -> bool:
        """Whether the importer has caught up, so that a worker could be forked at once."""
        process, journal = self._process, self._journal
        if not process or journal is None or process.has_ended() or process.identity != _identity():
            return False
        return process.note.done == os.fstat(journal).st_size

    def wait(self) -> None:
        """Wait until the importer has imported all that is in the journal.

        Ctrl-C can interrupt this wait, whereas it cannot interrupt the start of a worker.
        """
        if not self.is_ready() and (answer := self._ask(CATCH_UP)):
            answer[0].close()

    def fork(self) -> tuple[socket.socket, int] | None:
        """Have a process forked, and return its socket and pid. None if there is no importer."""
        if answer := self._ask(FORK):
            self.has_forked = True
            self._died_in.clear()
        return answer

    def _ask(self, request: bytes) -> tuple[socket.socket, int] | None:
        """Send a request to the importer, and return the answer's socket and the answer.

        An importer that fails is replaced, and its successor is asked. Returns None once there can
        be no importer.
        """
        while process := self._running():
            ours, theirs = packet_pair()
            with contextlib.ExitStack() as undo:
                undo.enter_context(ours)
                with theirs:
                    answer = self._converse(process, request, ours, theirs)
                if answer is not None:
                    undo.pop_all()
                    return ours, answer
        return None

    def _converse(
        self, process: _Process, request: bytes, ours: socket.socket, theirs: socket.socket
    ) -> int | None:
        """Send a request to this importer, and wait for its answer.

        If the importer dies, breaks its rule or stalls, replace it and return None.
        """
        # Time is counted in rounds, and not by the clock, which runs on while a job is suspended.
        is_sent, note, rounds = False, process.note, 0
        while process is self._process and not process.has_ended() and not note.fault:
            if not is_sent:
                with contextlib.suppress(BlockingIOError):
                    if not (is_sent := process.send(request, theirs.fileno())):
                        break
                    theirs.close()
            if connection.wait([ours], _POLL_SECONDS):
                with contextlib.suppress(ConnectionError):
                    if len(answer := ours.recv(NUMBER.size)) == NUMBER.size:
                        return int(NUMBER.unpack(answer)[0])
                break
            note, before = process.note, note
            rounds = rounds + 1 if note == before else 0
            if rounds * _POLL_SECONDS > STALL_SECONDS:
                process.kill()
                self._replace(process, f"makes no progress for {STALL_SECONDS:g} s")
        self._replace(process)
        return None

    @without_interrupts
    def _running(self) -> _Process | None:
        """The importer, which is started if there is none. None if there cannot be one."""
        with self._lock:
            for process in [x for x in self._retired if x.has_ended()]:
                self._retired.remove(process)
                process.close()
            if self._process and self._process.identity != _identity():
                self._retire(self._process, "the trainer's user, groups or session have changed")
            if self._process is None and self.is_possible:
                self._record(current_step([]))
                assert self._journal is not None
                self._process = _Process(self._journal, [*self._faults, *(self._cut or ())])
            return self._process if self.is_possible else None

    def _replace(self, process: _Process, fault: str = "") -> None:
        """Retire an importer that has failed, and decide what the next one leaves out."""
        with self._lock:
            if process is not self._process:  # another thread has seen to it
                return
            note = process.note
            # A stall between two imports is not the fault of a library, and counts as a death.
            library, fault = note.library, note.fault or (fault if note.library else "")
            if not fault and not note.was_idle:
                fault = "ends the importing process" if library in self._died_in else ""
                self._died_in.add(library)
            ending = "it was idle" if note.was_idle else "it has died"
            self._retire(process, f"{library or 'it'} {fault}" if fault else ending)
            if fault and not library:
                self._obstacle = "the importing process has twice failed to start or to fork"
            elif fault and library == FIRST:
                self._obstacle = f"importing {FIRST} {fault}"
            elif fault:
                self._faults[library] = fault
                if len(self._faults) >= _MOST_LEFT_OUT:
                    asked = [*self._asked]
                    later = asked[asked.index(library) :]
                    self._cut = [x for x in later if not is_within(x.rpartition(".")[0], later)]

    def _retire(self, process: _Process | None, reason: str) -> None:
        with self._lock:
            if process and process is self._process:
                self._retired.append(process)
                self._process = None
                process.retire()
                _log.debug("Retired importer %d: %s.", process.pid, reason)

    def reset(self) -> None:
        """Retire the importer and forget the journal, so that the next start is cold.

        It waits a moment for the importer to end, which it does unless it still has workers.
        """
        with self._lock:
            process, was_ready = self._process, self.is_ready()
            self._retire(process, "the next start is to be cold")
            self._close_journal()
        if process and not was_ready:  # it would first finish its imports
            process.kill()
        deadline = time.monotonic() + _ENDING_SECONDS
        while process and not process.has_ended() and time.monotonic() < deadline:
            time.sleep(0.005)

    def _close_journal(self) -> None:
        journal, self._journal = self._journal, None
        self._asked, self._faults, self._cut, self._obstacle = {}, {}, None, obstacle()
        self._died_in.clear()
        if journal is not None:
            os.close(journal)

    def disown(self) -> None:
        """In a forked child: close the descriptors, which would keep the importer alive."""
        for process in filter(None, [self._process, *self._retired]):
            process.close()
        self._close_journal()


@functools.cache
def shared_imports() -> SharedImports:
    """This process's one `SharedImports`. A forked child has its own."""
    return SharedImports()


@forks.in_child
def _renew() -> None:
    if shared_imports.cache_info().currsize:
        shared_imports().disown()
        shared_imports.cache_clear()
