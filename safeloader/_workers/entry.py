"""A worker's first and last steps. Like `spawning`, it is imported before torch."""

from __future__ import annotations

import atexit
import faulthandler
import gc
import os
import socket
from typing import Any

from safeloader._transport.memory import SharedFile, explaining_shortage
from safeloader._workers import signals
from safeloader._workers.spawning import flush_output, prepare_interpreter
from safeloader._workers.status import Status, record_crashes, record_exit


class AtSpawn:
    """Pickles objects by multiprocessing's rules, to arrive as bytes that are loaded later."""

    def __init__(self, objects: object) -> None:
        self._objects = objects

    def __reduce__(self) -> tuple[Any, ...]:
        from multiprocessing.reduction import ForkingPickler

        return bytes, (bytes(ForkingPickler.dumps(self._objects)),)


def main(
    end: socket.socket, page: SharedFile, log: int, given: bytes, survived: frozenset[int]
) -> None:
    """Run a worker until its socket closes."""
    gc.disable()  # importing torch makes a million objects and no garbage
    prepare_interpreter()
    signals.note_survived(survived)
    signals.follow_trainer()
    record_crashes(log)
    ended_well: list[bool] = []
    atexit.register(_skip_teardown, ended_well)
    end.set_inheritable(False)
    try:
        with explaining_shortage():  # on Windows, importing torch is where memory runs out
            status = Status(page)
            page.close()
            from safeloader._workers.loop import serve

        serve(end, status, given)
    except BaseException as error:
        record_exit(log, error)
        code = error.code if isinstance(error, SystemExit) else 1
        _exit(code if isinstance(code, int) else int(code is not None))
    faulthandler.disable()
    ended_well.append(True)


def _skip_teardown(ended_well: list[bool]) -> None:
    """End at once, after every other exit handler: tearing torch down takes a second."""
    if ended_well:
        _exit(0)


def _exit(code: int) -> None:
    flush_output()
    os._exit(code)
