"""Runs calls on threads that have ended by the time the caller goes on."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable


def run_on_threads(calls: Iterable[Callable[[], object]]) -> None:
    """Run each call on a thread of its own, wait for them all, and raise the first error."""
    errors: list[Exception] = []
    running: list[threading.Event] = []

    def run(call: Callable[[], object], done: threading.Event) -> None:
        try:
            call()
        except Exception as error:
            errors.append(error)
        finally:
            done.set()

    try:
        for call in calls:
            done = threading.Event()
            try:
                threading.Thread(target=run, args=(call, done), name="safeloader-pin").start()
            except RuntimeError:  # at exit, or at the limit of threads
                run(call, done)
            running.append(done)
        for done in running:
            done.wait()
    finally:
        for done in running:  # after Ctrl-C too, since the calls use the caller's memory
            done.wait()
    if errors:
        raise errors.pop(0)
