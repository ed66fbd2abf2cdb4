"""Keeps a user's top level from changing any file when a worker runs it a second time.

A forked worker never runs a top level again. A spawned one must, and a `config.py` that empties the
run's folder would then delete what the run has saved since. So while `unchanged_files` is open,
each function that changes files is replaced by one that follows a rule of `file_rules.py`. Most
rules skip the call or give it a private file, so that the rest of the top level still runs. The few
that cannot do so stop the import.

The rules hold for the thread that opened the guard, and for the threads that it starts. They do not
hold for a library's own top level, which may have a cache to build. When the last guard closes, the
real functions are put back, so making batches costs nothing more.

A worker calls `guard_imports` with the modules that its trainer has run. Each of them is then
guarded however its import comes about: by `import_again`, by unpickling, or by worker code.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import operator
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from safeloader._errors import SafeLoaderWarning
from safeloader._snapshot.pickling.making import unimport
from safeloader._snapshot.program.file_rules import RULES, Call, Rule, Sandbox, Stop
from safeloader._user_code import (
    Line,
    is_user_frame,
    is_user_module,
    namespace_of,
    user_line,
    user_modules,
)


class ImportStopped(RuntimeError):
    """A top level was stopped at `line`, which would have changed a file or needed such a change.

    It is no `ImportError`, which the user's code might take for a missing optional module.
    """

    def __init__(self, text: str, line: Line | None = None) -> None:
        super().__init__(text)
        self.line = line


_sandboxes: list[Sandbox] = []  # one for each open guard
_replaced: list[tuple[object, str, object]] = []  # the owner, name and real value of each function
# A failure keeps the objects of its top level alive. Freeing one, such as an open `ZipFile`, could
# write to a file after the guard has closed.
_failures: list[BaseException] = []
_lock = threading.RLock()
_in_rule = threading.local()  # a rule's own calls are real


def _current_sandbox() -> Sandbox | None:
    thread = threading.current_thread()
    return next((each for each in _sandboxes[:] if thread in each.threads), None)


class _Guarded:
    """Stands for a function that changes files. Outside a guard it just calls that function.

    It can outlive the guard, as a default argument for instance. Like the built-in functions that
    it stands for, it does not become a method when a class holds it.
    """

    def __init__(self, real: Callable[..., Any], rule: Rule) -> None:
        self.__wrapped__, self._rule = real, rule

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        sandbox, caller = _current_sandbox(), sys._getframe(1)
        if sandbox is None or vars(_in_rule).get("active") or not sandbox.covers(caller):
            return self.__wrapped__(*args, **kwargs)
        by_tempfile = caller.f_globals is vars(tempfile)
        if by_tempfile and self._rule is Sandbox.open:  # its opener comes to the rule of `os.open`
            return self.__wrapped__(*args, **kwargs)
        _in_rule.active = True
        try:
            call = Call(self.__wrapped__, args, kwargs, is_user_frame(caller), by_tempfile)
            return self._rule(sandbox, call)
        finally:
            _in_rule.active = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __eq__(self, other: object) -> bool:  # for `os.open in os.supports_dir_fd`
        return self is other or self.__wrapped__ == other

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __reduce__(self) -> tuple[Any, ...]:  # a copy is the real function
        return operator.getitem, ((self.__wrapped__,), 0)


class _GuardedMethod(_Guarded):
    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Any]:
        return self if instance is None else functools.partial(self, instance)


def _replace_functions(modules: Iterable[str]) -> None:
    """Put the rules in place of these modules' functions, as far as the modules are imported."""
    new: dict[int, _Guarded] = {}
    for module in modules:
        for path, rule in RULES[module].items():
            cls, _, name = path.rpartition(".")
            owner: Any = sys.modules.get(module)
            owner = namespace_of(owner).get(cls) if cls else owner
            real = vars(owner).get(name) if owner is not None else None
            if real is None or isinstance(real, _Guarded):
                continue
            kind = _GuardedMethod if cls and hasattr(real, "__get__") else _Guarded
            with contextlib.suppress(TypeError):  # a compiled class may refuse
                setattr(owner, name, new.setdefault(id(real), kind(real, rule)))
                _replaced.append((owner, name, real))
    for namespace in map(namespace_of, user_modules()):  # as after `from os import remove`
        namespace.update({k: new[id(v)] for k, v in [*namespace.items()] if id(v) in new})


def _restore_functions(new_modules: Iterable[object]) -> None:
    """Put the real functions back, also where these modules or the user's have taken a copy."""
    while _replaced:
        owner, name, real = _replaced.pop()
        if issubclass(type(vars(owner).get(name)), _Guarded):  # or the user has replaced it again
            setattr(owner, name, real)
    for namespace in map(namespace_of, [*new_modules, *user_modules()]):
        copies = {k: v.__wrapped__ for k, v in [*namespace.items()] if type(v) is _Guarded}
        namespace.update(copies)


@contextlib.contextmanager
def unchanged_files() -> Iterator[None]:
    """Run the block so that it changes no file. It may be a top level, or any other code.

    Raises:
        ImportStopped: The block came to a change that cannot be skipped, and was ended before it.
    """
    if outer := _current_sandbox():
        yield
        if outer.stop:  # a bare `except` has swallowed it
            raise outer.stop
        return
    sandbox, before = Sandbox(), {*sys.modules}
    with _lock:
        if _finder not in sys.meta_path:
            sys.meta_path.insert(0, _finder)
        _sandboxes.append(sandbox)
        _replace_functions(RULES)
    try:
        yield
    except (Stop, Exception) as error:
        _failures.append(error)
        if not (sandbox.stop or sandbox.has_skipped):
            raise
        # It may well have failed for want of what was skipped, such as a new folder.
        action = f"raised {error!r} when it was kept from changing files"
        sandbox.stop = sandbox.stop or Stop(action, user_line(error))
    finally:
        new = {name: module for name, module in sys.modules.copy().items() if name not in before}
        with _lock:
            _sandboxes.remove(sandbox)
            if not _sandboxes:
                _restore_functions(new.values())
        if not sandbox.close():  # any of the new modules may hold the private file
            for name in [name for name, module in new.items() if is_user_module(module)]:
                unimport(name)
    if stop := sandbox.stop:
        raise ImportStopped(f"{stop.line} {stop.action}", stop.line)


def import_again(name: str) -> ModuleType | None:
    """Import a user's module that the trainer has run, without changing any file.

    If the import fails or is stopped, warn and return None. The module is then not in
    `sys.modules`, and the caller builds it from the trainer's values.
    """
    try:
        with unchanged_files():
            return importlib.import_module(name)
    except (Exception, SystemExit) as error:
        warn_of_failed_import(f"the module {name}", error)
        return None


def warn_of_failed_import(what: str, error: BaseException) -> None:
    """Say that workers get `what`, such as "the module config", by value because of this error."""
    if isinstance(error, ImportStopped):
        line, reason = error.line, str(error)
    else:
        line = user_line(error, or_innermost=True)
        reason = f"{line} raised {type(error).__name__}: {error}"
    text = (
        f"Workers could not import {what}: {reason}. They get its values from the main process, "
        "but not what its top level sets up inside libraries. Fix: move that line into a function "
        "that only the main process calls."
    )
    warnings.warn_explicit(text, SafeLoaderWarning, *(line[:2] if line else (what, 0)))


def guard_imports(names: Iterable[str]) -> None:
    """From now on, guard every import of these modules, whose top levels the trainer has run.

    Any other module runs for the first time, and changes files as it would in a forked worker.
    """
    _finder.names = frozenset(names)
    sys.meta_path[:] = [_finder, *(each for each in sys.meta_path if each is not _finder)]


class _Finder:
    """An import hook for the modules to guard, and for libraries that have rules."""

    names: frozenset[str] = frozenset()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        is_reload = target is not None
        if is_reload or not (name in self.names or (_sandboxes and name in RULES)):
            return None
        return wrapped_spec(self, name, path, self._run)

    def _run(self, loader: Any, module: ModuleType) -> None:
        name = getattr(module.__spec__, "name", "")
        with unchanged_files() if name in self.names else contextlib.nullcontext():
            loader.exec_module(module)
        with _lock:
            if _sandboxes and name in RULES:
                _replace_functions([name])


def wrapped_spec(hook: Any, name: str, path: Any, run: Callable[..., None]) -> ModuleSpec | None:
    """Find a module for an import hook, and have `run(loader, module)` execute it."""
    later = sys.meta_path[sys.meta_path.index(hook) + 1 :]  # an earlier hook may be calling this
    specs = (finder.find_spec(name, path) for finder in later if hasattr(finder, "find_spec"))
    spec = next(filter(None, specs), None)
    if spec is not None and hasattr(spec.loader, "exec_module"):
        loader: Any = _Loader(spec.loader, run)
        spec.loader = loader
    return spec


class _Loader:
    """Wraps one module's loader. The module gets the real one back before its code runs."""

    def __init__(self, loader: Any, run: Callable[..., None]) -> None:
        self._loader, self._run = loader, run

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._run(self._loader, module)


_finder = _Finder()
