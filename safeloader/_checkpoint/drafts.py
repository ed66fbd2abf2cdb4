"""Replaces a file in one step, so that a crash at any moment leaves the old file or the new one.

The new bytes go to a *draft*, a hidden file in the same folder. The draft is given the old file's
permissions, is synced to the disk, and only then is renamed over the old file.

A process that is killed cannot delete its draft, so each save deletes the drafts that others have
left in its folder. It must not delete a draft that another rank is still writing, and file locks do
not reach between the machines of every cluster. So a draft's name says who is writing it:

    .safeloader-<machine>-<process id>-<random>.tmp

A draft from this machine has been left once its process has gone. Any other draft has been left
once nothing has been written to it for an hour.
"""

from __future__ import annotations

import contextlib
import errno
import os
import re
import secrets
import shutil
import socket
import stat
import sys
import time
import zlib
from collections.abc import Iterator
from typing import BinaryIO

_DRAFT = re.compile(r"\.safeloader-([0-9a-f]{8})-(\d{1,9})-[0-9a-f]{8}\.tmp")
_LEFT_AFTER = 3600  # seconds
_PAUSES = (0.01, 0.02, 0.05, 0.1, 0.2, 0.4, 0.4, 0.4, 0.4)  # seconds between tries at renaming

# A program may save a million samples into one folder, and must not list them all each time. So
# after listing a folder, this process skips one search for each thousand files in it.
_FILES_PER_SAVE = 1000
_searches_to_skip: dict[str, int] = {}


@contextlib.contextmanager
def replacing(path: str) -> Iterator[BinaryIO]:
    """Open a draft, which replaces `path` if the block succeeds and is deleted otherwise.

    If `path` is a symbolic link, the file that it points to is replaced, and the link stays.
    """
    # A device or a pipe must stay one, and `open` refuses a folder's path such as "runs/".
    if not os.path.basename(path) or (os.path.exists(path) and not os.path.isfile(path)):
        with open(path, "wb") as file:
            yield file
        return
    target = os.path.realpath(path)
    if os.path.exists(target) and not os.access(target, os.W_OK):
        # A rename would replace a read-only file, which `open` would refuse to write.
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)
    folder = os.path.dirname(target)  # a rename is one step only within one file system
    name = f".safeloader-{_this_machine()}-{os.getpid()}-{secrets.token_hex(4)}.tmp"
    draft = os.path.join(folder, name)
    try:
        with open(draft, "xb") as file:
            with contextlib.suppress(OSError):  # there is no old file, or no modes on this disk
                _copy_permissions(target, draft)
            with contextlib.suppress(OSError):  # the folder cannot be listed
                _delete_left_drafts(folder, now=os.fstat(file.fileno()).st_ctime)
            yield file
            file.flush()
            _sync(file.fileno())  # before the rename, or a power cut could leave an empty file
        _replace(draft, target)  # after the draft is closed, which Windows requires
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(draft)
        raise
    _sync_folder(folder)


def _copy_permissions(target: str, draft: str) -> None:
    """Give the draft the old file's group, owner, mode and access control list, where allowed."""
    old = os.stat(target)
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            os.chown(draft, -1, old.st_gid)
            os.chown(draft, old.st_uid, -1)  # only root may give a file away
    shutil.copystat(target, draft)
    if os.stat(draft).st_gid != old.st_gid:
        # This user is not in the old group. The draft's group gets only what everyone else had.
        os.chmod(draft, old.st_mode & ~stat.S_IRWXG | (old.st_mode & stat.S_IRWXO) << 3)


def _this_machine() -> str:
    """Return a tag that is equal for processes which can see each other's process ids."""
    identity = socket.gethostname()
    with contextlib.suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot:
        identity += boot.read() + os.readlink("/proc/self/ns/pid")  # a container has its own ids
    return f"{zlib.crc32(os.fsencode(identity)):08x}"


def _delete_left_drafts(folder: str, now: float) -> None:
    """Delete the drafts that nobody is writing. `now` is the time by the file server's clock."""
    if not (to_skip := _searches_to_skip.pop(folder, 0)):
        names = os.listdir(folder)
        for found in filter(None, map(_DRAFT.fullmatch, names)):
            draft = os.path.join(folder, found[0])
            with contextlib.suppress(OSError):  # it has gone, or belongs to another user
                if found[1] == _this_machine() and sys.platform != "win32":
                    is_left = _has_ended(int(found[2]))
                else:
                    is_left = now - os.stat(draft).st_ctime > _LEFT_AFTER
                if is_left:
                    os.unlink(draft)
        to_skip = len(names) // _FILES_PER_SAVE + 1
    if to_skip > 1:
        _searches_to_skip[folder] = to_skip - 1


def _has_ended(pid: int) -> bool:
    """Tell whether a process has gone. Never call this on Windows, where 0 is a real signal."""
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return True
    return False


def _replace(draft: str, target: str) -> None:
    """Rename the draft over the target, trying for about two seconds.

    Windows and its network shares cannot replace a file while another program has that file open.
    """
    for pause in _PAUSES:
        with contextlib.suppress(PermissionError):
            return os.replace(draft, target)
        time.sleep(pause)
    try:
        os.replace(draft, target)
    except PermissionError as error:
        raise PermissionError(
            errno.EACCES,
            f"The old file is open in some program, or is protected ({error.strerror})\n"
            "Fix: close whatever reads it, such as tensors loaded with mmap=True, "
            "or save under another name",
        ) from error


def _sync(descriptor: int) -> None:
    """Wait until the data is on the disk. On macOS, fsync leaves it in the drive's cache."""
    if sys.platform == "darwin":
        import fcntl

        with contextlib.suppress(OSError):  # not every file system can
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


def _sync_folder(folder: str) -> None:
    """Wait until the rename is on the disk too, where the system has a way to do that."""
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            descriptor = os.open(folder, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
