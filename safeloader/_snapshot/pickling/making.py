"""The small steps by which a worker makes and changes modules, classes and libraries' objects.

`resolving.py` decides what is to be done. Nothing here may run in the trainer.
"""

from __future__ import annotations

import abc
import builtins
import contextlib
import functools
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from safeloader._inspection.graph import ATOMS
from safeloader._inspection.ownership import is_user_class
from safeloader._inspection.parts import (
    ABSENT,
    Saved,
    attributes_of,
    base_of,
    globals_in,
    is_mapping,
    items_of,
    set_attribute,
    set_items,
    written_in_python,
)
from safeloader._inspection.source import assignments_in_file
from safeloader._snapshot.nodes import Kind, Node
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


def attributes_in(obj: Any, is_scope: bool) -> dict[str, Any]:
    """Return an object's attributes by name.

    `is_scope` says that the object holds globals. It may then be a bare dict, whose entries count
    as its attributes.
    """
    return globals_in(obj) if is_scope and type(obj) is dict else attributes_of(obj)


def set_in(obj: Any, name: str, value: object, is_scope: bool) -> None:
    """Set or delete one of the attributes that `attributes_in` lists."""
    if not (is_scope and type(obj) is dict):
        set_attribute(obj, name, value)
    elif value is ABSENT:
        obj.pop(name, None)
    else:
        obj[name] = value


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


def is_managed(owner: object, name: str, own: object) -> bool:
    """Whether a library's metaclass built this member of a class, so that a worker keeps its own.

    `own` is the worker's value of the member `name` of the class `owner`. Only special names count,
    such as pydantic's `__pydantic_validator__`, and only if the value is neither code nor an atom.
    """
    metaclass = type(owner)
    if not issubclass(metaclass, type) or metaclass in (type, abc.ABCMeta) or own is ABSENT:
        return False
    is_code = type(own) in (types.FunctionType, staticmethod, classmethod, property)
    is_special = name.startswith("__") and name.endswith("__")
    return is_special and not (is_code or type(own) in ATOMS or is_user_class(metaclass))


# ---- Other objects ----


def replace_in(holder: Any, old: object, new: object) -> None:
    """Put `new` wherever an object has `old` among its items or attributes."""
    items = items_of(holder)
    if any(item is old for item in items):
        set_items(holder, [new if item is old else item for item in items])
    for name, value in attributes_of(holder).items():
        if value is old:
            set_attribute(holder, name, new)


def apply_settings(obj: object, settings: dict[tuple[str, ...], Any]) -> None:
    """Give a worker's own object the plain attribute values that it has in the trainer.

    This is for a library's object that could not be sent. Each key of `settings` is a path of
    attributes, so `("pool", "size")` sets `obj.pool.size`. The changes last for the epoch.
    """
    for (*above, name), value in settings.items():
        owner = functools.reduce(lambda x, step: attributes_of(x).get(step), above, obj)
        before = attributes_of(owner).get(name, ABSENT)
        is_new = before is ABSENT and base_of(type(owner)) is object and type(owner) is not object
        is_plain = is_new or type(before) in ATOMS or type(before) is type(value)
        with contextlib.suppress(ValueError):  # `!=` fails if the worker's value holds arrays
            if is_plain and before != value:
                at_epochs_end(set_attribute, owner, name, before)
                set_attribute(owner, name, value)


def restore_in_library(saved: Saved, written: set[Any], new_modules: set[str] | None) -> None:
    """Undo the epoch's changes to a library's object, but keep the entries that the library added.

    A library fills its tables when it is first used, and would not do so again. So a new entry
    stays, unless its key is in `written`, the keys that were set from the trainer's state.

    If worker code also adds to this table, the caller passes `new_modules`, the modules that were
    imported during the epoch. A new entry then stays only if its key or its value comes from such a
    module.
    """
    added = {}
    if is_mapping(saved.obj):
        items, before = items_of(saved.obj), {*saved.items[::2]}
        added = {
            key: value
            for key, value in zip(items[::2], items[1::2], strict=True)
            if key not in before and key not in written
            if new_modules is None or any(_module_of(x) in new_modules for x in (key, value))
        }
    saved.restore()
    if added:
        set_items(saved.obj, [*saved.items, *(x for entry in added.items() for x in entry)])


def _module_of(value: Any) -> object:
    """The name of the module that defines this class or function, or else the value's class."""
    return (
        value if issubclass(type(value), (type, types.FunctionType)) else type(value)
    ).__module__


def name_of(owner: Any, attribute: str) -> str:
    """Spell an attribute's name for a message, as in `app.config.FONTS` or `Settings.font`."""
    if owner is None:
        return "A class or function of the dataset's"
    if issubclass(type(owner), (dict, types.ModuleType)):
        start = (owner if type(owner) is dict else namespace_of(owner)).get("__name__")
    else:
        is_definition = issubclass(type(owner), (type, types.FunctionType))
        start = (owner if is_definition else type(owner)).__qualname__
    return f"{start}.{attribute}"


def why_it_failed(error: Exception, node: Node, owner: Any, attribute: str) -> str:
    """Say why a node's object could not be made, with the fix and, for a global, its line."""
    fix = "make it in worker_init_fn, or on first use"
    if node.kind == Kind.CLASS:
        fix = "define it at the top level of a module, or of a script with a `__main__` guard"
    file = namespace_of(owner).get("__file__")
    lines = assignments_in_file(file, attribute) if type(file) is str else []
    line = next((f"\n  {file}:{each.line}" for each in reversed(lines) if not each.owner), "")
    return f"making it here raised {error!r}. Fix: {fix}.{line}"
