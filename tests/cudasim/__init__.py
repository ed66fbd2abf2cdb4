"""The tests' side of the CUDA simulator. README.md describes the simulator and its log."""

import contextlib
import ctypes
import os
import platform
import shutil
import tempfile
from pathlib import Path

import pytest
import torch

RUN = Path(__file__).with_name("run")
SIMULATED = "libcudasim" in os.environ.get("LD_PRELOAD", "")

needs_gpu = pytest.mark.skipif(
    not SIMULATED and not torch.cuda.device_count(),
    reason="no GPU: `make test-cuda` runs this on the simulator",
)
needs_simulator = pytest.mark.skipif(not SIMULATED, reason="only the simulator shows this")


def obstacle():
    """Why the simulator cannot run here, or None."""
    if platform.libc_ver()[0] != "glibc":
        return "the simulator needs Linux with glibc"
    if not (torch.version.cuda or "").startswith("13."):
        return "the simulator needs a CUDA 13 build of torch"
    if not shutil.which(os.environ.get("CC", "cc")):
        return "the simulator needs a C compiler"
    return None


@contextlib.contextmanager
def logged(faults=False):
    """Yields a list that gets the block's log lines, split into fields, once the block ends.

    On a real GPU it stays empty.
    """
    lines = []
    with tempfile.NamedTemporaryFile("r") as file, pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDASIM_LOG", file.name)
        yield lines
        torch.cuda.synchronize()
        lines += [line.split() for line in file]
    assert any(line[1] == "fault" for line in lines) == faults, lines


def calls():
    """How many CUDA calls this process has made, on any thread."""
    return ctypes.c_ulong.in_dll(ctypes.CDLL(None), "cudasim_calls").value


def events(lines, *names):
    return [" ".join(line[1:]) for line in lines if line[1] in names]
