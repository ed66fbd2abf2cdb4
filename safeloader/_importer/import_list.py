"""Decides which libraries the importer is given under `share_imports`, and when.

There are two sources, and both leave out the user's own modules:

- `follow` watches the trainer's imports, and passes each on as it begins. The importer then works
  beside the trainer, with the environment that the trainer had at that very import. This is for
  `safeloader run` and `install`, and lasts until the first worker has been forked.
- `share_needs` gives what a loader's workers would import: what the dataset's pickle names, and
  what the user's modules import at their top level.

Neither has to be complete. A worker imports whatever is missing, as a spawned worker does.

`safeloader run` imports this module before the script, in every Python process. So it imports
little, and starts nothing until the user's code imports torch.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Iterable, Iterator
from importlib.machinery import PathFinder, SourceFileLoader
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

from safeloader._importer.protocol import Step, current_step
from safeloader._user_code import frames, is_user_file, is_user_module, namespace_of, user_modules

if TYPE_CHECKING:
    from safeloader._importer.shared_imports import SharedImports


def _shared_imports() -> SharedImports:
    from safeloader._importer.shared_imports import shared_imports  # it is slow to import

    return shared_imports()


# ---- Following the trainer ----


class _Follower:
    """An import hook that tells the importer of each library that the trainer imports.

    It never finds a module itself, so every import goes on as usual.
    """

    def __init__(self) -> None:
        self.is_active = False
        self.waiting: list[Step] | None = []  # imports before torch's. None once it has begun.
        self._inside = threading.local()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        if self.is_active and not getattr(self._inside, "is_set", False):
            try:
                self._inside.is_set = True  # our own imports come through here too
                with contextlib.suppress(Exception):  # the user's import must not fail for our sake
                    self._notice(name, path, sys._getframe(1))
            finally:
                self._inside.is_set = False

    def _notice(self, name: str, path: Any, caller: FrameType) -> None:
        """Pass an import on to the importer, or keep it for later if torch is not imported yet."""
        # `importlib.util.find_spec` comes here too, and only asks whether a library is installed.
        # This test copies `processes.is_importing`, whose module is too slow to import everywhere.
        if not caller.f_back or caller.f_back.f_code.co_name != "_find_and_load_unlocked":
            return
        if name == "torch" and self.waiting is not None:
            self.is_active = _runs_users_code(caller)
            if self.is_active:
                self.begin()
        elif not _is_inside_library(caller) and not name.startswith(
            ("safeloader._cli", "safeloader._bench")
        ):
            spec = PathFinder.find_spec(name, path)
            if spec and spec.origin and not is_user_file(spec.origin):
                self._pass_on(current_step([name]))

    def begin(self) -> None:
        """Start the importer, with torch and then with what was imported before torch."""
        waiting, self.waiting = self.waiting or [], None
        for step in (current_step([], _users_packages()), *waiting):
            _shared_imports().add(step)

    def _pass_on(self, step: Step) -> None:
        if self.waiting is not None:
            self.waiting.append(step)
        elif _shared_imports().has_forked:
            self.is_active = False
        else:
            _shared_imports().add(step)


_follower = _Follower()


def follow() -> None:
    """From now on, have the importer import each library as this process does."""
    if sys.platform != "linux" or _follower.is_active:
        return
    if _follower not in sys.meta_path:
        sys.meta_path.insert(0, _follower)
        os.register_at_fork(after_in_child=stop_following)  # most such children build no loader
    if "torch" in sys.modules:
        _follower.begin()
        share_needs([], None)
    _follower.is_active = True


def stop_following() -> None:
    """Undo `follow`. The hook stays, since another thread may be going through the hooks."""
    _follower.is_active = False


def _is_inside_library(frame: FrameType | None) -> bool:
    """Whether this import comes from a library's own top-level code.

    Such an import need not be passed on: the importer makes it too as it imports that library.
    """
    while frame and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    if frame is None or frame.f_globals.get("__name__") == "__main__":
        return False
    return not is_user_file(frame.f_code.co_filename)


def _runs_users_code(frame: FrameType) -> bool:
    """Whether a user's file led to this import. If not, this is a launcher such as `torchrun`."""
    files = (each.f_code.co_filename for each, _ in frames(frame))
    return any(file.endswith(".py") and is_user_file(file) for file in files)


# ---- What a loader's workers need ----


def share_needs(named: Iterable[str], script: CodeType | None) -> None:
    """Give the importer the libraries that workers would import. It does not wait.

    `named` are the modules that the dataset's pickle names, and `script` is the code of the main
    script, if workers import that.
    """
    wanted: list[str] = []
    for module in user_modules():
        if module is not sys.modules.get("__main__"):
            wanted += _imported_by(module, _names_in(str(namespace_of(module).get("__file__"))))
        elif script:
            wanted += _imported_by(module, script.co_names)
    libraries = [name for name in dict.fromkeys([*wanted, *named]) if is_library(name)]
    _shared_imports().add(current_step(libraries, _users_packages()))


def _imported_by(module: ModuleType, names: tuple[str, ...]) -> Iterator[str]:
    """Yield the names of the modules that one of the user's modules has probably imported.

    `names` are the names that its top-level code uses, which include `torch.nn` after `import
    torch.nn`. Other imports are found from the values of the module's variables: those by `from
    torch import nn`, and those from lazy packages such as transformers.
    """
    yield from (name for name in names if name in sys.modules)
    for value in list(namespace_of(module).values()):
        kind = type(value)
        if issubclass(kind, ModuleType):
            yield namespace_of(value).get("__name__", "")
        elif kind is FunctionType or issubclass(kind, type):
            home = value.__module__ if kind is FunctionType else vars(value).get("__module__")
            yield home if isinstance(home, str) else ""


@functools.cache
def _names_in(file: str) -> tuple[str, ...]:
    """The names that the top level of a module's code uses."""
    with contextlib.suppress(Exception):  # the file has been edited or deleted
        if file.endswith(".py") and (code := SourceFileLoader("module", file).get_code("module")):
            return code.co_names
    return ()


def is_library(name: str) -> bool:
    """Whether this module has been imported, and neither it nor its package is the user's."""
    modules = [sys.modules.get(each) for each in (name, name.partition(".")[0])]
    is_main = modules[1] is sys.modules.get("__main__")
    return not is_main and all(x is not None and not is_user_module(x) for x in modules)


def _users_packages() -> set[str]:
    """The names of the user's top-level modules, as this process judges them."""
    specs = [namespace_of(module).get("__spec__") for module in user_modules()]
    return {spec.name.partition(".")[0] for spec in specs if spec and spec.has_location}
