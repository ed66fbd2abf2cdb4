"""Decides whether workers import the main script, or get its definitions by value."""

from __future__ import annotations

import ast
import functools
import sys
import threading
from collections import Counter
from dataclasses import dataclass
from types import CodeType, FrameType, FunctionType
from typing import Any

from safeloader import _user_code as places
from safeloader._compat.processes import running_frames
from safeloader._inspection.source import assignments_in_file
from safeloader._inspection.sources import Source, source_of
from safeloader._snapshot.program.hazards import find_hazard, guarded_lines

MAIN_NAMES = ("__main__", "__mp_main__")

# Modules whose top level uses a loader. Importing one in a worker would use the loader again.
_never_import: set[str] = set()


@dataclass(frozen=True)
class Script:
    """The main script, as a worker is to import it."""

    source: Source
    package: str | None

    def defines(self, name: str) -> bool:
        """Whether an import of the script binds `name` just as the trainer's run of it did."""
        return name in _bound_once(self.source)


def main_namespace() -> dict[str, Any]:
    """The globals of the main script's functions."""
    listed = vars(sys.modules["__main__"])
    if listed.get("__name__") == "__mp_main__":
        # `multiprocessing` runs a script in one dict, and lists a copy of it as the module.
        scopes = (x.__globals__ for x in [*listed.values()] if type(x) is FunctionType)
        return next((x for x in scopes if x.get("__name__") == "__mp_main__"), listed)
    return listed


def main_source() -> Source | None:
    """The main script's file, or None if there is none that compiles, as in a notebook."""
    path = main_namespace().get("__file__")
    source = source_of(path, None) if isinstance(path, str) else None
    return source if source and source.code else None


def frames() -> list[FrameType]:
    """The running frames of this thread and then of the main thread, innermost first.

    This function's own frame is left out. Holding it in a local variable would make a reference
    cycle, which would keep every caller's locals alive.
    """
    found, main = places.frames(sys._getframe(1)), threading.main_thread().ident or 0
    if main != threading.get_ident() and (innermost := running_frames().get(main)):
        found += places.frames(innermost)
    return [frame for frame, _ in found]


def running_main_code() -> list[CodeType]:
    """The top-level code of `__main__` that is running now, such as the current notebook cell."""
    return [frame.f_code for frame in _top_levels() if frame.f_globals["__name__"] in MAIN_NAMES]


def _top_levels() -> list[FrameType]:
    """The running frames that execute a module's top level, innermost first."""
    return [f for f in frames() if f.f_code.co_name == "<module>" and "__name__" in f.f_globals]


def note_loader_use(running: bool) -> None:
    """Record that a loader is being built or, with `running`, is being run.

    Workers must not import a module whose top level would use the loader again. That rules out the
    script if this call is not under its `__main__` guard. With `running`, it also rules out every
    module that is being imported at this moment.
    """
    if not _under_guard():
        _never_import.add("__main__")
    for frame in _top_levels() if running else ():
        name, file = frame.f_globals["__name__"], frame.f_globals.get("__file__")
        if name not in MAIN_NAMES and frame.f_code.co_filename == file:
            _never_import.add(name)


def may_import(module_name: str) -> bool:
    """Whether workers may import this module, as far as `note_loader_use` has seen."""
    return module_name not in _never_import


def _under_guard() -> bool:
    """Whether the script's top level is now at a line under its `__main__` guard."""
    source = main_source()
    if source is None:
        return False
    own = [frame for frame in _top_levels() if frame.f_code.co_filename == source.path]
    if not own:
        # If multiprocessing spawned this trainer, it has already imported the script without harm.
        return str(main_namespace()["__name__"]) == "__mp_main__"
    source.compare(own[-1].f_code)
    return source.holds(own[-1].f_code) and own[-1].f_lineno in _parse(source)[1]


@functools.cache
def _parse(source: Source) -> tuple[ast.Module, set[int]]:
    """The script's syntax tree, and the numbers of the lines under its `__main__` guard."""
    tree = ast.parse(source.text or "", source.path)
    return tree, guarded_lines(tree)


@functools.cache
def _bound_once(source: Source) -> set[str]:
    """The globals that the script binds in only one place, which also runs on import."""
    bound = [x for x in assignments_in_file(source.path) if not x.owner and not x.fills]
    counts, guarded = Counter(each.name for each in bound), _parse(source)[1]
    on_import = (each for each in bound if not each.in_function and each.line not in guarded)
    return {each.name for each in on_import if counts[each.name] == 1}


@functools.cache
def _hazard_warning(source: Source) -> str | None:
    """A warning if the script's top level does something that workers must not repeat."""
    hazard = find_hazard(_parse(source)[0], main_namespace())
    if hazard is None:
        return None
    return (
        f"{source.path}:{hazard.line} {hazard.action} outside the `__main__` guard, so workers "
        "will not import this script, and get its definitions by value. Fix: move that line "
        "under the guard, or decide with import_script=True or import_script=False."
    )


def choose_script(import_script: bool | None) -> tuple[Script | None, str | None]:
    """Decide whether workers import the main script.

    Return the script, or None if they get its definitions by value. The second result is a warning,
    if the reason is a line outside the `__main__` guard that must not run twice.
    """
    source = main_source()
    if source is None or import_script is False:
        return None, None
    if import_script is None:
        if not (may_import("__main__") and _under_guard()):
            return None, None
        if warning := _hazard_warning(source):
            return None, warning
    return Script(source, main_namespace().get("__package__")), None
