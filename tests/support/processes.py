"""Helpers for tests that look at worker processes."""

import os
import sys
import time

import psutil
import pytest

posix = pytest.mark.skipif(sys.platform == "win32", reason="it needs POSIX signals and limits")
linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


def pid(_):
    return os.getpid()


def pids(loader):
    return {int(batch) for batch in loader}


def is_alive(number):
    try:
        return psutil.Process(number).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def gone(processes, seconds=5):
    deadline = time.monotonic() + seconds
    while any(map(is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.02)
    return not any(map(is_alive, processes))
