"""The function that a worker process runs from its start to its end.

It prepares the interpreter before it imports the loop, and with it torch. So this module must not
import torch or NumPy at its top.
"""

from __future__ import annotations

import atexit
import faulthandler
import gc
import os
import socket

from safeloader._compat.processes import finish_child
from safeloader._process import signals
from safeloader._process.startup import flush_output, prepare_interpreter, return_to_directory
from safeloader._process.status import record_crashes, record_exit, shared_words
from safeloader._transport.memory import SharedFile, explaining_shortage


def main(
    end: socket.socket, page: SharedFile, log: int, given: bytes, survived: frozenset[int]
) -> None:
    """Run a worker until its socket closes.

    Args:
        end: The worker's end of its socket to the trainer.
        page: The status page.
        log: The descriptor to which stack dumps go.
        given: The pickle that `AtSpawn` made.
        survived: The signals that the trainer handles or ignores.
    """
    gc.disable()  # importing torch makes a million objects and no garbage
    prepare_interpreter()
    signals.follow_trainer(survived)
    record_crashes(log)
    ended_well: list[bool] = []
    atexit.register(_skip_teardown, ended_well)
    end.set_inheritable(False)
    try:
        with explaining_shortage():  # on Windows, importing torch is where memory runs out
            words = shared_words(page)
            page.close()
            from safeloader._worker.loop import serve

        serve(end, words, given)
    except BaseException as error:
        record_exit(log, error)
        code = error.code if isinstance(error, SystemExit) else 1
        _exit(code if isinstance(code, int) else int(code is not None))
    faulthandler.disable()
    return_to_directory()
    ended_well.append(True)


def _skip_teardown(ended_well: list[bool]) -> None:
    """End the process at once if the worker's loop has ended normally.

    This exit handler saves the second that tearing torch down takes. It is registered first, so it
    runs after every other exit handler.
    """
    if ended_well:
        finish_child()
        _exit(0)


def _exit(code: int) -> None:
    flush_output()
    os._exit(code)
