"""Ways for a worker to fail, at a chosen stage, a chosen number of times."""

import ctypes
import os
import signal
import time
from pathlib import Path

import toys

from safeloader._transport.channel import Channel

SITE = """
import os, sys
if "--multiprocessing-fork" in sys.orig_argv and os.path.exists(flag := os.environ["FAULT_FLAG"]):
    os.unlink(flag)
    how = os.environ["FAULT_HOW"]
    if how == "exception":
        sys.modules["torch"] = None
    elif how == "exit":
        os._exit(3)
    else:
        os.kill(os.getpid(), 11 if how == "segfault" else 9)
"""


def strike(how):
    if how == "exit":
        os._exit(3)
    if how == "segfault":
        ctypes.string_at(0)  # the line of the segfault
    if how == "sigkill":
        os.kill(os.getpid(), signal.SIGKILL)
    raise ValueError("planted")


SEGFAULT_LINE = f"{__file__}:{strike.__code__.co_firstlineno + 4}"


class Fault:
    """It strikes at its stage while its flag file exists: each time, or `once`."""

    def __init__(self, flag, stage, how, once=True, index=6):
        self.flag, self.stage, self.how, self.once, self.index = Path(flag), stage, how, once, index

    def __setstate__(self, state):
        vars(self).update(state)
        self.at("loading")

    def armed(self, stage):
        if stage != self.stage or not self.flag.exists():
            return False
        try:
            if self.once:  # on Windows, two processes can both delete the flag
                self.flag.with_suffix(".taken").mkdir()
        except FileExistsError:
            return False
        return True

    def at(self, stage):
        if self.armed(stage):
            strike(self.how)

    def init(self, worker):
        self.at("init")

    def read(self, index):
        sample = toys.noisy(index)
        if index == self.index:
            self.at("fetching")
        return sample

    def collate(self, samples):
        if samples[0]["index"] == self.index:
            self.at("collating")
            if self.armed("replying"):
                Channel._send_now = lambda channel, data: self._send_half(channel, data)
        return samples

    def _send_half(self, channel, data):
        channel.socket.sendall(data[: len(data) // 2])
        strike(self.how)


def strike_idle(pid, how):
    """From outside. A worker leaves Ctrl-C to the trainer, so that "exception" changes nothing."""
    number = {"exit": "SIGTERM", "segfault": "SIGSEGV", "sigkill": "SIGKILL", "exception": "SIGINT"}
    os.kill(pid, getattr(signal, number[how]))
    time.sleep(0.2)
