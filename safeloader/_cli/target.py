"""Loads the TARGET of `check` or `bench`, and deals with what the user's code prints or raises.

A TARGET is `file.py:name` or `module:name`. The name may be that of a dataset, a loader, or a
function that returns one. With `-- script.py` there is no name: the command runs inside the script,
and its target is a `Captured` that holds the loaders that the script has built.

Loading a target runs the user's code, which may print or raise. `output_aside` keeps what it prints
off standard output, and `blaming` turns what it raises into a `BadCall` that names the line.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import PathFinder
from pathlib import Path
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from safeloader._errors import PicklabilityError
from safeloader._user_code import user_line, user_module_names

_NOT_TARGETS = (type(None), bool, int, float, str, bytes, ModuleType)


class BadCall(Exception):
    """The command cannot be carried out as given. The message is shown on one line."""


class Captured(NamedTuple):
    """The loaders that a running script has built. It takes the place of a TARGET."""

    built: Sequence[tuple[str, object]]  # the line that built each loader, and that loader
    iterated: object  # the loader that was waited for, or None if the script ended before that
    refusal: PicklabilityError | None = None  # the error that ended the script, if it was ours
    order: Sequence[str] = ()  # a description of each loader that was iterated, in order


def exit_status(command: Callable[[], int]) -> int:
    """Run a command, and turn a bad call or Ctrl-C into its exit status."""
    try:
        return command()
    except BadCall as error:
        print("safeloader: error:", *str(error).split(), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


def is_target(text: str) -> bool:
    """Whether the text has the form `location:name`."""
    location, _, name = text.rpartition(":")
    return bool(location) and all(part.isidentifier() for part in name.split("."))


def load_target(target: str) -> object:
    """Return the dataset or loader that the target names, calling it first if it is a function.

    The module is never imported as `__main__`, so a script's training does not start.
    """
    if not is_target(target):
        raise BadCall(
            f"TARGET must be file.py:name or module:name, not {target!r}. To run a script, put "
            "-- before it"
        )
    location, _, name = target.rpartition(":")
    sys.argv = [location]  # a script that parses its arguments must not see ours
    _search_first(os.getcwd())
    with blaming(f"importing {location}"):
        is_file = location.endswith(".py") or Path(location).name != location
        module = _import_file(Path(location)) if is_file else importlib.import_module(location)
        found: Any = _look_up(module, name, location)
    # Not `callable(found)`: a dataset may have a `__call__` of its own.
    if issubclass(type(found), (FunctionType, MethodType, type, functools.partial)):
        with blaming(f"calling {name}()"):
            found = found()
    if issubclass(type(found), _NOT_TARGETS):
        raise BadCall(f"{target} gives {type(found).__name__}, not a dataset or a loader")
    return found


@contextlib.contextmanager
def blaming(action: str) -> Iterator[None]:
    """Turn an error in the block into a `BadCall` that names the user's line.

    `action` starts the message, as in "importing data.py raised KeyError at data.py:3: 'root'".
    """
    try:
        yield
    except (BadCall, PicklabilityError):
        raise
    except (Exception, SystemExit) as error:
        place = f" at {line}" if (line := user_line(error)) else ""
        if isinstance(error, SyntaxError):
            place = f" at {error.filename}:{error.lineno}"
        raise BadCall(f"{action} raised {type(error).__name__}{place}: {error}") from error


@contextlib.contextmanager
def output_aside() -> Iterator[None]:
    """Send to stderr what the target and its workers print, so that stdout holds only results."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)  # the descriptor too, since workers and native code write straight to it
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def print_result(text: str) -> None:
    """Print the text, with an escape for each character that the terminal's encoding lacks."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def _search_first(folder: str) -> None:
    """Put a folder first on `sys.path`, and forget the user's modules that its own files hide.

    So if two targets in different folders both import `utils`, each gets the one beside it.
    """
    sys.path.insert(0, folder)
    importlib.invalidate_caches()
    names = [name for name in user_module_names() if name in sys.modules and name != "__main__"]
    hidden = {
        name
        for name in names
        if "." not in name
        and (spec := PathFinder.find_spec(name, [folder]))
        and spec.origin not in (None, getattr(sys.modules[name], "__file__", None))
    }
    for name in names:
        if name.partition(".")[0] in hidden:
            del sys.modules[name]


def _import_file(path: Path) -> ModuleType:
    """Import a file as a module, under a name by which workers can import it too.

    For `src/pkg/data.py`, where `pkg` is a package, this puts `src` on `sys.path` and imports
    `pkg.data`. Workers are given the same `sys.path`.
    """
    if not path.is_file():
        raise BadCall(f"there is no file {path}")
    path = path.resolve()
    root, names = path.parent, [] if path.stem == "__init__" else [path.stem]
    while (root / "__init__.py").is_file() and root != root.parent:  # climb out of its packages
        root, names = root.parent, [root.name, *names]
    _search_first(str(root))
    if root != path.parent:
        sys.path.append(str(path.parent))  # run as a script, it would see its neighbours
    name = ".".join(names)
    if _leads_to(name, path):
        return importlib.import_module(name)
    return _import_nameless(path)


def _leads_to(name: str, path: Path) -> bool:
    """Whether importing `name` would load this very file."""
    if "." in path.stem or name == "__main__":
        return False
    try:
        spec = importlib.util.find_spec(name)
    except (ValueError, ModuleNotFoundError):
        return False
    return spec is not None and spec.origin is not None and Path(spec.origin).resolve() == path


def _import_nameless(path: Path) -> ModuleType:
    """Run a file that no import statement can reach, as a module with an invented name.

    Examples are `train.v2.py`, and a `random.py` that the standard library's module hides. Workers
    cannot import such a file either, so its classes and functions are pickled by value.
    """
    module = ModuleType(f"_safeloader_target_{path.stem.replace('.', '_')}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    return module


def _look_up(module: ModuleType, name: str, location: str) -> object:
    """Return the module's attribute with this name, which may be dotted."""
    try:
        return functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        raise BadCall(
            f"{location} does not define {name!r} when it is imported. If the `__main__` block "
            "builds it, move that into a function that returns it, and name the function"
        ) from None
