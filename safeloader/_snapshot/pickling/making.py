"""The small steps by which a worker makes modules and classes, and undoes its changes."""

from __future__ import annotations

import abc
import builtins
import contextlib
import functools
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from safeloader._inspection.ownership import is_user_class
from safeloader._inspection.parts import written_in_python
from safeloader._inspection.source import assignments_in_file
from safeloader._user_code import namespace_of

_WELL_BEHAVED = {*sys.stdlib_module_names, "torch"}  # their class hooks leave nothing behind

undos: list[Callable[[], object]] = []  # the calls to make when the epoch ends, last first


def at_epochs_end(undo: Callable[..., object], *arguments: object) -> None:
    """Have this call made when the worker lets go of its dataset."""
    undos.append(functools.partial(undo, *arguments))


# ---- Modules ----


def blank_module(name: str) -> types.ModuleType:
    """Make an empty module, for a worker to fill from the trainer's globals."""
    made = types.ModuleType(name)
    vars(made)["__builtins__"] = builtins  # native code that imports looks for it there
    return made


def unimport(name: str) -> None:
    """Take a module out of `sys.modules`, and out of its package."""
    parent, _, child = name.rpartition(".")
    module, siblings = sys.modules.pop(name, None), namespace_of(sys.modules.get(parent))
    if module is not None and siblings.get(child) is module:
        del siblings[child]


# ---- Classes ----


def empty_class(metaclass: type, name: str, bases: list[type], body: dict[str, Any]) -> Any:
    """Make a class without running its metaclass or the user's `__init_subclass__` again.

    What these did to the class in the trainer arrives with its attributes.
    """
    maker: Any = next(
        base
        for base in metaclass.__mro__
        if base is abc.ABCMeta or isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)
    )
    with without_member("__init_subclass__", (x for base in bases for x in base.__mro__)):
        result = maker.__new__(metaclass, name, tuple(bases), body)
    maker.__init__(result, name, tuple(bases), body)
    return result


@contextlib.contextmanager
def without_member(name: str, classes: Iterable[type]) -> Iterator[None]:
    """Take a method away from the user's classes among these, until the block ends."""
    members = {
        cls: vars(cls)[name]
        for cls in classes
        if name in vars(cls) and written_in_python(cls) and is_user_class(cls)
    }
    del classes  # so that this frame does not keep the other classes alive during the block
    for cls in members:
        type.__delattr__(cls, name)
    try:
        yield
    finally:
        for cls, member in members.items():
            type.__setattr__(cls, name, member)


def runs_a_librarys_code(bases: list[type]) -> bool:
    """Whether making a subclass of these would call a library, which may register the class."""
    return any(
        "__init_subclass__" in vars(each)
        and str(each.__module__).partition(".")[0] not in _WELL_BEHAVED
        and not is_user_class(each)
        for base in bases
        for each in base.__mro__
    )


# ---- Messages ----


def label_of(owner: Any) -> str:
    """What messages call a module, its globals, a definition or an instance."""
    names = owner if type(owner) is dict else namespace_of(owner)
    return str(getattr(owner, "__qualname__", None) or names.get("__name__", type(owner).__name__))


def why_it_failed(error: Exception, owner: Any, name: str) -> str:
    """Say why a class or function could not be made, with the fix and, for a global, its line."""
    file = owner.get("__file__") if type(owner) is dict else None
    lines = assignments_in_file(file, name) if type(file) is str else []
    found = next((each for each in reversed(lines) if not each.owner), None)
    fix = "define it at the top level of a module, or of a script with a `__main__` guard"
    if found and not found.in_function:  # it is at the top level already
        fix = (
            "let workers run this line. They import a script as far as its `__main__` guard, if it "
            "has one, and any module that an `import` statement can find"
        )
    line = f"\n  {file}:{found.line}" if found else ""
    return f"making it here raised {error!r}. Fix: {fix}.{line}"
