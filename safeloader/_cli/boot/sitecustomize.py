"""Carries `safeloader run`, `check --` and `bench --` into each Python process below them.

Those commands put this folder first on PYTHONPATH, so Python runs this file before the script.
The script may still want to set variables that torch reads as it is imported, or to shadow a module
with its own. So this file imports almost nothing, and safeloader arrives in three steps:

1. Now, `_AfterImport` is added to the import system.
2. When the script imports torch's `DataLoader`, `_listen` starts listening to every loader.
3. When the first loader is built or iterated, `in_script.start` does the real work.

A process that never imports torch pays for step 1 alone, and under --share-imports for one more
import hook.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False  # type checkers know this name, and `typing` need not be imported
if TYPE_CHECKING:
    from typing import Any

_LOADERS = "torch.utils.data.dataloader"


class _AfterImport:
    """An import hook that calls `_listen` just after torch's loader module has been run."""

    def __init__(self, settings: str) -> None:
        self._settings = settings

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != _LOADERS:
            return None
        import importlib.util

        sys.meta_path.remove(self)  # first, or the search below would come back here
        spec: Any = importlib.util.find_spec(name)
        execute = spec.loader.exec_module

        def exec_module(module: Any) -> None:
            del spec.loader.exec_module
            execute(module)
            _listen(self._settings)

        spec.loader.exec_module = exec_module
        return spec


def _listen(settings: str) -> None:
    """Arrange for `in_script.start` to be called when the first loader is built or iterated.

    It cannot be called now, because torch is only half imported. Nor may it ever be needed.
    """
    try:
        from safeloader._loader import interception
    except ImportError as error:
        sys.stderr.write(
            f"safeloader: loaders in {sys.executable} are left to torch, and may fork: {error}. "
            "Fix: install safeloader for that interpreter too.\n"
        )
        return

    class FirstEvent(interception.Listener):
        """Calls `in_script.start` once, at whichever event of a loader comes first."""

        is_done = False

        def hear(self, *_: Any, **__: Any) -> None:
            if not self.is_done:
                from safeloader._cli.in_script import start

                start(settings)
                self.is_done = True

        built = new_iterator = starting = hear

    interception.add(FirstEvent())


def _share_imports_early(settings: str) -> None:
    """Under --share-imports, have the script's libraries imported for workers as it imports them.

    A child of multiprocessing is left out, since few are trainers. One that is starts to share at
    its first loader.
    """
    if '"share_imports": true' in settings and "--multiprocessing-fork" not in sys.orig_argv:
        try:
            from safeloader._importer import import_list
        except ImportError:  # `_listen` will say so
            return
        import_list.follow()


def _report_if_first(settings: str) -> None:
    """Have the first Python process of `safeloader run` call `reports.finish` at exit."""
    import atexit

    def finish() -> None:
        if os.getpid() == pid:  # and not a fork
            try:
                import json

                from safeloader._cli import reports
            except ImportError:  # `_listen` has said so, if it matters
                return
            given = json.loads(settings)
            reports.finish(given["reports"], given["pid"])

    pid = os.getpid()
    if os.environ.setdefault("SAFELOADER_FIRST_PROCESS", str(pid)) == str(pid):
        atexit.register(finish)


def _run_next_in_line() -> None:
    """Take this folder off `sys.path`, and run any other `sitecustomize` that it was hiding."""
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    this = sys.modules.pop(__name__)  # so that the import below searches again
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)  # the import that is running needs an entry


def _watch() -> None:
    """Start a thread that ends this process when the file "running" leaves the folder.

    That happens once some process has reported for `check --` or `bench --`, or the command has
    been interrupted.
    """
    import threading
    import time

    def wait() -> None:
        while os.path.exists(f"{folder}/running"):
            time.sleep(0.05)
        os._exit(0)

    if folder := os.environ.get("SAFELOADER_CAPTURE"):  # the command's own forks do not have it
        threading.Thread(target=wait, name="safeloader-watch", daemon=True).start()


if __name__ == "sitecustomize":
    if _settings := os.environ.get("SAFELOADER_RUN"):
        # Workers need the seed that is in force, and many scripts assign PYTHONHASHSEED later.
        os.environ["SAFELOADER_HASH_SEED"] = os.environ.get("PYTHONHASHSEED", "")
        sys.meta_path.insert(0, _AfterImport(_settings))
        _share_imports_early(_settings)
        if '"reports": ' in _settings:
            _report_if_first(_settings)
    if "SAFELOADER_CAPTURE" in os.environ:
        _watch()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=_watch)  # a fork keeps no threads
    _run_next_in_line()
