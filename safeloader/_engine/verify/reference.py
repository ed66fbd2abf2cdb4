"""A short-lived fork of the trainer, which makes batches as a worker of torch's fork loader would.

`verify=` compares workers with it, and it is the only fork that safeloader makes of the trainer.
A bare fork shares much with its parent: reading would move the trainer's file offsets, and a write
would show in its shared tensors. So before it runs any of the user's code, the fork

- maps shared memory privately, and opens each file again, for reading only;
- loses its pipes, sockets and logs, and stops if the user's code opens a new connection;
- changes no file, under the guard that also covers a worker's imports;
- takes no signal, since the trainer's handlers might save a checkpoint.
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import logging
import mmap
import multiprocessing
import os
import pickle
import random
import shutil
import signal
import stat
import sys
import tempfile
import warnings
from typing import Any, NamedTuple, NoReturn

import torch
from torch.utils.data import DataLoader

from safeloader._batches import seeding
from safeloader._batches.batches import NO_BATCH, BatchMaker
from safeloader._batches.failures import summarise
from safeloader._batches.messages import WorkerConfig
from safeloader._check.comparing import outline
from safeloader._compat import loading, processes
from safeloader._containers.shared_cache import keep_writes_private
from safeloader._interrupts import without_warnings
from safeloader._machine.resources import open_descriptors
from safeloader._process import signals, startup
from safeloader._snapshot.program.file_guard import unchanged_files
from safeloader._snapshot.program.file_rules import Stop
from safeloader._worker import cuda_guard
from safeloader._worker.loop import become_worker

_MAP_FIXED = 0x10
_PR_SET_PDEATHSIG = 1
_SIGKILL = 9
_NO_FORK = (
    "This system has no safe fork to compare with. `safeloader check --probe N` compares a "
    "worker's samples with the main process's on any system."
)
_UNSEEDED = "The dataset draws from a generator that is made without a seed."
_CONNECTS = "The dataset opens a connection or a pipe. Reading from it could use samples up."


class NoReference(Exception):
    """Says why there is nothing to compare a worker's batch with."""


class Expected(NamedTuple):
    """A batch as a fork has made it."""

    batch: Any  # its `outline`, or None if there was no batch
    samples: int
    exhausted: bool
    may_vary: bool  # whether chance may have had a part in it, even if two forks agree


class ReferenceFork:
    """The trainer's end of one fork. `ask` and `answer` go in turns, and raise `NoReference`."""

    _end: Any  # of the pipe
    _folder: str
    _pid: int
    _parent: int

    def __init__(self, loader: DataLoader[Any], config: WorkerConfig, device: str | None) -> None:
        if sys.platform != "linux":
            raise NoReference(_NO_FORK)
        self._end, theirs = multiprocessing.Pipe()
        self._folder = tempfile.mkdtemp(prefix="safeloader-verify-")  # the fork's temporary files
        self._pid, self._parent = 0, os.getpid()

        def fork() -> None:
            self._pid = without_warnings(os.fork)  # Python warns of a fork beside threads
            if not self._pid:
                _Fork(theirs).run(loader, config, device, self._folder)

        try:
            with theirs:  # a dataset may use an alarm to limit the time of a sample
                signals.with_blocked(signal.valid_signals() - {signal.SIGALRM}, fork)
        except OSError as error:
            self.close()
            raise NoReference(f"This process cannot fork: {error}.") from None

    def ask(self, number: int, indices: Any) -> None:
        """Have the fork begin on a batch."""
        try:
            self._end.send_bytes(pickle.dumps((number, indices)))
        except BrokenPipeError:
            pass  # it may have said why it has ended
        except (OSError, pickle.PicklingError, AttributeError, TypeError) as error:
            raise NoReference(f"The indices cannot be sent to a fork: {error}.") from None

    def answer(self, seconds: float) -> Expected:
        """Wait for the batch that was asked for."""
        try:
            if not self._end.poll(seconds):
                raise NoReference(f"A fork gave no batch in {seconds:g} s, as when a lock is held.")
            answer: Expected | NoReference = pickle.loads(self._end.recv_bytes())
        except (EOFError, ConnectionError):
            raise NoReference("A fork died before it gave its batch.") from None
        if isinstance(answer, NoReference):
            raise NoReference(str(answer))
        return answer

    def close(self) -> None:
        """End the fork, and delete its temporary files."""
        if os.getpid() != self._parent:  # this is a copy, in a later fork of the trainer
            return
        pid, self._pid = self._pid, 0
        if pid:
            with contextlib.suppress(ChildProcessError, ProcessLookupError):
                os.kill(pid, _SIGKILL)
                os.waitpid(pid, 0)
        self._end.close()
        shutil.rmtree(self._folder, ignore_errors=True)


class _Fork:
    """What runs in the fork."""

    def __init__(self, end: Any) -> None:
        self._end = end
        self._may_vary = False

    def run(
        self, loader: DataLoader[Any], config: WorkerConfig, device: str | None, folder: str
    ) -> NoReturn:
        """Answer the trainer until it ends this process. Nothing returns to the trainer's code."""
        try:
            self._isolate(folder)
            cuda_guard.install()
            cuda_guard.set_destination(device)
            with unchanged_files():
                try:
                    self._serve(loader, config)
                except Stop as stop:
                    self._give_up(f"{stop.line or 'The dataset'} {stop.action}.")
                except BaseException as error:  # leaving the guard would open the real files
                    self._give_up(f"A fork raised {summarise(error)}.")
        finally:
            os._exit(1)

    def _serve(self, loader: DataLoader[Any], config: WorkerConfig) -> None:
        self._watch_seeds()
        dataset = become_worker(loading.unwrapped(loader.dataset), loader.worker_init_fn, config)
        batching = config.batching._replace(max_skipped=0)
        maker = BatchMaker(dataset, loader.collate_fn, batching)
        maker.start(config.base_seed)
        while True:
            number, indices = pickle.loads(self._end.recv_bytes())
            before = seeding.get_states()
            done = maker.make(number, indices, threaded=False)
            if done.failure:
                raise done.failure.exception()
            if batching.threads > 1:  # a worker's threads draw in no fixed order
                self._may_vary |= batching.seeded or seeding.get_states() != before
            batch = None if done.batch is NO_BATCH else outline(done.batch)
            expected = Expected(batch, done.samples, done.exhausted, self._may_vary)
            self._end.send_bytes(pickle.dumps(expected))

    def _give_up(self, reason: str) -> NoReturn:
        try:
            self._end.send_bytes(pickle.dumps(NoReference(reason)))
        finally:
            os._exit(0)

    def _isolate(self, folder: str) -> None:
        gc.freeze()  # freeing the trainer's garbage might call CUDA, or delete a folder
        libc = ctypes.CDLL(None)
        libc.prctl(_PR_SET_PDEATHSIG, _SIGKILL)
        torch.set_num_threads(1)
        os.environ.update(startup.HIDDEN)
        tempfile.tempdir = folder
        logging.disable()
        warnings.simplefilter("ignore")
        keep_writes_private()
        descriptors = open_descriptors()
        del descriptors[self._end.fileno()]
        _make_memory_private(libc, descriptors)
        _detach(descriptors)
        processes.forget_connections_to_managers()
        sys.addaudithook(self._refuse_connections)

    def _refuse_connections(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event in ("socket.connect", "socket.sendto"):
            self._give_up(_CONNECTS)
        elif event == "open" and not isinstance(arguments[0], int):
            with contextlib.suppress(OSError, ValueError):
                if stat.S_ISFIFO(os.stat(arguments[0]).st_mode):
                    self._give_up(_CONNECTS)

    def _watch_seeds(self) -> None:
        """Notice a generator that takes its seed from the system. Two forks may agree by chance."""
        seed_python = random.Random.seed

        def note() -> None:
            caller = sys._getframe(2)
            while caller.f_back and caller.f_globals.get("__name__") in ("random", "secrets"):
                caller = caller.f_back
            # Copying a generator takes a seed only to replace it, and `tempfile` makes only names.
            if caller.f_globals.get("__name__") in ("numpy.random._pickle", "copy", "tempfile"):
                return
            if "RandomState" not in caller.f_code.co_names:
                self._give_up(_UNSEEDED)
            self._may_vary = True  # a `RandomState` takes one whether it is given a seed or not

        def urandom(size: int) -> bytes:  # NumPy's generators get their seeds here
            note()
            return os.urandom(size)

        def seed(generator: random.Random, a: Any = None, *rest: Any, **named: Any) -> None:
            if a is None:
                note()
            seed_python(generator, a, *rest, **named)

        vars(random)["_urandom"] = urandom
        type.__setattr__(random.Random, "seed", seed)
        vars(torch)["seed"] = lambda: self._give_up(_UNSEEDED)


def _make_memory_private(libc: Any, descriptors: dict[int, os.stat_result]) -> None:
    """Keep this process's writes out of shared tensors, semaphores and mapped files.

    A mapping whose file is open is made again as a private one, which copies nothing. Of the
    others, a single page is copied, and the rest become read-only, so that a write ends the fork.
    """
    if sys.platform != "linux":
        raise NotImplementedError
    files = {(x.st_dev, x.st_ino): at for at, x in descriptors.items() if stat.S_ISREG(x.st_mode)}
    libc.mmap.argtypes = [ctypes.c_size_t] * 2 + [ctypes.c_int] * 3 + [ctypes.c_long]
    libc.mmap.restype = ctypes.c_size_t
    libc.mprotect.argtypes = [ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int]
    read, write = mmap.PROT_READ, mmap.PROT_WRITE
    with open("/proc/self/maps", errors="replace") as maps:
        shared = [fields for fields in map(str.split, maps) if fields[1] == "rw-s"]
    for span, _, offset, device, inode, *_ in shared:
        start, end = (int(address, 16) for address in span.split("-"))
        major, minor = (int(number, 16) for number in device.split(":"))
        size, flags = end - start, mmap.MAP_PRIVATE | _MAP_FIXED
        file = files.get((os.makedev(major, minor), int(inode)))
        if file is not None:
            is_done = libc.mmap(start, size, read | write, flags, file, int(offset, 16)) == start
        elif size == mmap.PAGESIZE:
            contents = ctypes.string_at(start, size)
            is_done = libc.mmap(start, size, read | write, flags | mmap.MAP_ANON, -1, 0) == start
            if is_done:
                ctypes.memmove(start, contents, size)
        else:
            is_done = False
        if not is_done:
            libc.mprotect(start, size, read)


def _detach(descriptors: dict[int, os.stat_result]) -> None:
    """Give each readable file a position of its own. Point the rest at the null device."""
    if sys.platform != "linux":
        raise NotImplementedError
    import fcntl

    for number, status in descriptors.items():
        if stat.S_ISDIR(status.st_mode):
            continue
        is_readable = fcntl.fcntl(number, fcntl.F_GETFL) & os.O_ACCMODE != os.O_WRONLY
        if stat.S_ISREG(status.st_mode) and is_readable and number > 2:
            substitute = os.open(f"/proc/self/fd/{number}", os.O_RDONLY)
            os.lseek(substitute, os.lseek(number, 0, os.SEEK_CUR), os.SEEK_SET)
        else:
            substitute = os.open(os.devnull, os.O_RDWR)
        os.dup2(substitute, number)
        os.close(substitute)
