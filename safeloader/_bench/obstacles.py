"""Decides whether `compare=True` may try torch's own loaders.

torch's spawn loader can run the user's script a second time, or hang for good on a dataset that its
workers cannot load. Neither may happen for the sake of a benchmark.
"""

from __future__ import annotations

import multiprocessing
import pickle
import sys
from multiprocessing.connection import wait
from typing import Any

from safeloader._check.causes import find_causes
from safeloader._check.findings import report_of
from safeloader._check.picklers import PlainRun
from safeloader._compat.loading import roots
from safeloader._interrupts import raise_if_from_handler
from safeloader._process.startup import AtSpawn
from safeloader._snapshot.program.script import MAIN_NAMES, choose_script, frames, main_namespace
from safeloader._user_code import is_user_file


def obstacle(method: str, dataset: Any, arguments: dict[str, Any], timeout: float) -> str | None:
    """Return why torch's loader must not be tried with this start method, or None if it may be."""
    if method not in multiprocessing.get_all_start_methods():
        return f"{sys.platform} has no {method}"
    if method == "fork":
        return None
    parts = roots(dataset, arguments.get("collate_fn"), arguments.get("worker_init_fn"))
    problem = _script_problem(arguments.get("import_script")) or _pickling_problem(parts)
    return problem or _loading_problem(parts, timeout)


def one_line(error: Exception) -> str:
    """Return an error's type and its last line, which is where torch puts a worker's own error.

    An error from a signal handler says nothing about a loader, and is raised instead.
    """
    raise_if_from_handler(error)
    last = (str(error).strip().splitlines() or [""])[-1]
    name = type(error).__name__
    return last if last.startswith(name) else f"{name}: {last}"


def _script_problem(import_script: bool | None) -> str | None:
    """Return why torch's spawned workers must not import the user's script, or None."""
    # The benchmark may have been called from the top level of a module that is being imported.
    for frame in frames():
        file = frame.f_code.co_filename
        imported = frame.f_globals.get("__name__") not in MAIN_NAMES
        top = frame.f_code.co_name == "<module>" and file == frame.f_globals.get("__file__")
        if top and imported and is_user_file(file):
            return f"its workers could run {file}:{frame.f_lineno} again, as they import that file"
    main = main_namespace()
    name = getattr(main.get("__spec__"), "name", "")
    if not main.get("__file__") or name.rpartition(".")[2] == "__main__":  # spawn imports neither
        return None
    if choose_script(False if import_script is False else None)[0] is not None:
        return None
    return (
        f"its workers would run the top level of {main['__file__']} again. Fix: put all that must "
        "run only once under a `__main__` guard"
    )


def _pickling_problem(parts: dict[str, Any]) -> str | None:
    """Describe the first object in the parts that plain pickle cannot send, or return None.

    `check_picklable` would not do, since a comment in the user's code can silence its findings.
    """
    for finding in report_of(find_causes(PlainRun(), parts)[:1], ()).findings:
        place = f", {finding.filename}:{finding.lineno}" if finding.filename else ""
        return f"it cannot pickle {finding.path} ({finding.kind}{place})"
    return None


def _loading_problem(parts: dict[str, Any], timeout: float) -> str | None:
    """Try to unpickle the parts in a spawned process. Return what went wrong, or None.

    torch's own loader cannot be left to find out. Its worker unpickles while it reads from a pipe.
    If it dies partway through a large dataset, the trainer blocks on that pipe for good. The trial
    process reads all of the bytes before it unpickles any.
    """
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_try_unpickling, args=(AtSpawn(parts), theirs), daemon=True)
    with ours, theirs:
        process.start()
        try:
            wait([ours, process.sentinel], timeout)
            problem = ours.recv() if ours.poll() else "the process died, or stalled"
        finally:
            process.kill()
            process.join()
    return f"its workers cannot load the dataset: {problem}" if problem else None


def _try_unpickling(payload: bytes, answers: Any) -> None:
    """In the trial process: unpickle the payload, and send back the error or None."""
    try:
        pickle.loads(payload)
    except Exception as error:
        answers.send(one_line(error))
    else:
        answers.send(None)
