"""Lets the ranks of one job on one machine find each other's shared memory, on Linux.

There is no server, and no file in any folder. A process that has something to share posts a
*notice*: an empty memfd, whose name holds a topic and a short text. Another process reads the names
of the open files of all processes in /proc. So a notice goes with its process, however that ends,
and Linux shows it to no other user.

A topic includes the job, so two jobs never read each other's notices. `current_job` says what
counts as one job.
"""

from __future__ import annotations

import contextlib
import errno
import glob
import hashlib
import os
import socket
import sys
import time
import weakref
from collections.abc import Iterator

from safeloader._compat import processes
from safeloader._transport.backends import PREFIX, new_memfd

_LONGEST_WAIT = 20.0  # seconds, for another process to end its turn


def current_job() -> tuple[object, ...] | None:
    """Return what the ranks of this job have in common, and no other running job has.

    Return None if this process is not a rank, or not yet: Lightning's first process becomes a rank
    only as it starts the others. The signs that a rank has from its start are tried first, so that
    all ranks give the same answer whenever they ask.
    """
    get = os.environ.get
    address = get("MASTER_ADDR"), get("MASTER_PORT")
    if run := get("TORCHELASTIC_RUN_ID"):  # torchrun, and accelerate through it
        # A killed torchrun leaves its ranks running, and the next may get the same id and address.
        # But each has a folder of its own, in which a rank's error file is "RANK/error.json".
        return run, *address, get("TORCHELASTIC_ERROR_FILE", "").rsplit(os.sep, 2)[0]
    # A batch script has no step. In a shell that srun has started, each command is its own job.
    step, tasks = get("SLURM_STEP_ID"), get("SLURM_STEP_NUM_TASKS", get("SLURM_NTASKS"))
    if step and tasks != "1" and not get("SLURM_PTY_PORT"):
        return get("SLURM_JOB_ID"), step, sys.argv[:1]  # a step may run several programs in turn
    if call := processes.spawn_call():
        return call
    meeting = processes.group_init_method()
    is_rank = get("LOCAL_RANK") and get("WORLD_SIZE", "1") != "1" and get("MASTER_PORT")
    if is_rank or meeting == "env://":
        return address
    return (meeting,) if meeting else None


class Topic:
    """The notices that this user's processes have posted under one subject."""

    def __init__(self, *subject: object) -> None:
        self._user = os.geteuid()  # type: ignore[attr-defined,unused-ignore]
        self._name = hashlib.sha256(repr((self._user, subject)).encode()).hexdigest()[:32]

    def post(self, text: str, holder: object) -> None:
        """Post a notice of up to 200 characters, which stays for as long as `holder` lives."""
        descriptor = new_memfd(f"{self._name} {text}")
        weakref.finalize(holder, os.close, descriptor).atexit = False

    def notices(self) -> Iterator[str]:
        """Yield the text of each notice."""
        start = f"/memfd:{PREFIX}{self._name} "
        for path in glob.iglob("/proc/[0-9]*/fd/*"):
            with contextlib.suppress(OSError):  # the file was closed just now
                link = os.readlink(path)
                # root is shown the files of every user, and must not believe them.
                if link.startswith(start) and os.lstat(path).st_uid == self._user:
                    yield link.removeprefix(start).removesuffix(" (deleted)")

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Keep other processes and threads out of this block, so that only one is the first.

        The lock is the name of an abstract socket, on which nothing listens. Linux frees the name
        when its holder dies. If the holder is stuck, this raises OSError in the end.
        """
        deadline = time.monotonic() + _LONGEST_WAIT
        with socket.socket(socket.AF_UNIX) as lock:  # type: ignore[attr-defined,unused-ignore]
            while True:
                try:
                    lock.bind(f"\0{PREFIX}{self._name}")
                    break
                except OSError as error:
                    if error.errno != errno.EADDRINUSE or time.monotonic() > deadline:
                        raise
                    time.sleep(0.002)
            yield
