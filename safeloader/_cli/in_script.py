"""The part of the commands that runs inside the user's script, from its first loader on.

`boot/sitecustomize.py` calls `start`. Under `safeloader run`, that just installs safeloader. Under
`check --` or `bench --`, it adds a `_Capture`, which takes these steps:

1. It notes each loader that the script builds.
2. When the script first iterates a loader, it runs the command there and then, on the script's own
   objects. Several ranks or threads may get this far. Only the first runs the command.
   With `bench --loader N`, the script runs on until it comes to its Nth loader.
3. It ends every process of the script, so that no training happens.

If the script exits without iterating a loader, the command runs at exit instead. `launcher.py`
describes the folder through which the result goes back.
"""

from __future__ import annotations

import contextlib
import io
import json
import os
import pickle
import sys
import threading
import traceback
from pathlib import Path
from typing import Any, NoReturn

from torch.utils import data

from safeloader._check.report import command_is_checking
from safeloader._cli import launcher
from safeloader._cli.summary import Summary
from safeloader._cli.target import Captured, exit_status
from safeloader._compat import processes
from safeloader._engine.loader_state import LoaderState, state_of
from safeloader._errors import PicklabilityError
from safeloader._loader import interception
from safeloader._loader.adoption import building_lines
from safeloader._loader.frameworks import original_of
from safeloader._loader.install import install_for_command
from safeloader._process.startup import flush_output

_PARTS = ("num_workers", "collate_fn", "worker_init_fn")  # what is copied from fastai's loader


def start(settings: str) -> None:
    """Install safeloader, or start capturing loaders. `settings` is the JSON from the launcher."""
    given = json.loads(settings)
    if "folder" in given:
        command_is_checking.set()
        interception.add(_Capture(Path(given["folder"])))
    else:
        if "reports" in given:
            interception.add(Summary(given["reports"]))
        install_for_command(given["options"])


class _Capture(interception.Listener):
    """Collects loaders, and runs `check` or `bench` when the chosen one is iterated."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._loaders: list[tuple[str, Any]] = []
        self._options = pickle.loads((folder / "options").read_bytes())
        # A loader that a framework has rebuilt counts as its original. The next two tables are
        # keyed by a loader's `LoaderState`.
        self._originals: dict[LoaderState, LoaderState] = {}
        self._order: dict[LoaderState, str] = {}  # a description of each iterated loader
        self._pid: int | None = None  # the process in which the exit handler was registered
        self._runner: int | None = None  # the thread that runs the command

    def built(self, loader: Any) -> None:
        """Note a loader that the script has built, with the line that built it."""
        if self._runner or data.get_worker_info():
            return
        if self._pid != os.getpid():  # a forked process needs an exit handler of its own
            self._pid = os.getpid()
            processes.at_exit(self._report_unused)
        if not any(loader is known for _, known in self._loaders):
            state = state_of(loader)  # made now, so that `original_of` can find it later
            self._loaders.append((building_lines()[0], loader))
            if isinstance(loader, data.DataLoader) and (original := original_of(loader)):
                self._originals[state] = self._originals.get(original, original)

    def starting(self, loader: Any, iterator: Any) -> None:
        """Run the command and end the script, which is about to iterate this loader.

        The script goes on only in three cases: the loader comes before the one that `--loader`
        chose, the command itself is iterating it, or it is being iterated inside a worker.
        """
        if self._runner == threading.get_ident() or data.get_worker_info():
            return
        state = state_of(loader)
        wanted = getattr(self._options, "loader", None) or 1
        if self._originals.get(state, state) in self._order and len(self._order) < wanted:
            return
        if not isinstance(loader, data.DataLoader):
            # fastai iterates an object that only imitates a DataLoader. Make a real one.
            with interception.suspended():
                parts = {name: getattr(loader, name) for name in _PARTS}
                loader = data.DataLoader(loader.dataset, batch_size=None, **parts)
        self.built(loader)
        at = next((at for at, known in self._loaders if known is loader), "another thread")
        text = f"the loader of {at} ({type(loader.dataset).__name__})"
        self._order[self._originals.get(state, state)] = text
        order = [*self._order.values()]
        if len(order) < wanted:
            return
        if not self._claim("iterated"):
            threading.Event().wait()  # forever: the winner will end this process
        self._report("iterated", Captured(self._loaders, loader, None, order))
        self._stop()

    def _report_unused(self) -> None:
        """At exit, run the command on the loaders that were built and never iterated."""
        error = getattr(sys, "last_value", None)
        refusal = error if isinstance(error, PicklabilityError) else None
        name = "refused" if refusal else "unused"
        if self._runner is None and (refusal or error is None) and self._claim(name):
            self._report(name, Captured(self._loaders, None, refusal, [*self._order.values()]))

    def _claim(self, name: str) -> bool:
        """Try to win the right to run the command, by creating the report's file.

        Returns True only for the first thread, of all the script's processes, that tries this name.
        """
        try:
            (self._folder / name).touch(exist_ok=False)
        except OSError:
            return False
        return True

    def _report(self, name: str, captured: Captured) -> None:
        """Run the command, and write its standard output and its exit status to the folder."""
        self._runner = threading.get_ident()
        # The command builds loaders and starts workers of its own, which must not be captured.
        interception.remove(self)
        for variable in (launcher.SETTINGS_VARIABLE, launcher.FOLDER_VARIABLE):
            os.environ.pop(variable, None)
        self._options.target = captured
        sys.stderr = sys.__stderr__  # the script may have sent it to a log
        flush_output()
        with contextlib.redirect_stdout(io.StringIO()) as output:
            try:
                status = exit_status(lambda: self._options.run(self._options))
            except Exception:
                traceback.print_exc()
                status = 2
        (self._folder / name).write_text(json.dumps([status, output.getvalue()]))

    def _stop(self) -> NoReturn:
        """End every process of the script at once.

        This does not raise `SystemExit`, because a `finally` in the script might then save its
        untrained model over a good checkpoint.
        """
        try:
            flush_output()
            processes.run_finalizers()
        finally:
            (self._folder / launcher.RUNNING).unlink(missing_ok=True)
            os._exit(0)
