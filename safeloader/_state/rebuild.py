"""What a worker calls while it unpickles definitions, and how it forgets them again.

Nothing here may run in the trainer: it would overwrite the originals.
"""

from __future__ import annotations

import abc
import builtins
import contextlib
import importlib
import marshal
import pickle
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

from safeloader._inspect import tokens as _tokens
from safeloader._inspect.places import is_user_module, namespace_of
from safeloader._state.withheld import Withheld

tokens, definitions = _tokens.by_copy, _tokens.copies
_before: dict[int, tuple[Any, dict[str, Any]]] = {}  # the user's modules, classes and functions
_replaced: list[tuple[Any, str, object]] = []  # in libraries
_ABSENT = object()
_assigned: dict[tuple[int, str, Any], object] = {}
_passing_modules: list[str] = []  # blank ones, and those that the trainer has not imported
_native = {
    name: dict(vars(sys.modules[name])) for name in sys.builtin_module_names if name in sys.modules
}


def same(value: Any) -> Any:
    return value


def applied(_owner: object, _bindings: object) -> None:
    """The state setter for a list of bindings, each of which was assigned as it was read."""


def blank_module(name: str) -> types.ModuleType:
    made = types.ModuleType(name)
    vars(made)["__builtins__"] = builtins  # native code that imports looks for it there
    return made


def module(name: str, imported: bool, listed: bool) -> types.ModuleType:
    if not listed:
        return blank_module(name)
    if not imported and name not in sys.modules:
        sys.modules[name] = blank_module(name)
        _passing_modules.append(name)
    return sys.modules.get(name) or importlib.import_module(name)


def import_afresh(names: list[str]) -> None:
    """A forked worker would import these each epoch, and they would read the state of the time."""
    _passing_modules.extend(names)


def native_function(home: str, name: str) -> Any:
    """A builtin, as it was before the user's code replaced it."""
    return _native.get(home, {}).get(name) or getattr(importlib.import_module(home), name)


def find(owner: Any, qualname: str) -> Any:
    for name in qualname.split("."):
        owner = getattr(owner, name)
    return owner.__func__ if type(owner) is types.MethodType else owner


def layers(wrapper: Any) -> list[Any]:
    """A decorated function, and each one inside it."""
    found = [wrapper]
    while len(found) < 16 and (inner := namespace_of(found[-1]).get("__wrapped__")) is not None:
        found.append(inner)
    return found


def found(home: types.ModuleType, qualname: str, token: int) -> Any:
    definition = find(home, qualname)
    _remember(definition)
    if getattr(definition, "__module__", None) == "__mp_main__":
        definition.__module__ = "__main__"
    return _tokens.adopt(definition, token)


def arrived(token: int) -> Any:
    return definitions[token]


def builtin_type(name: str) -> Any:
    return getattr(types, name)


def cell() -> types.CellType:
    return types.CellType()


def function(
    code: bytes,
    home: types.ModuleType,
    cells: tuple[types.CellType, ...],
    labels: dict[str, Any],
    token: int,
    named_in: types.ModuleType | None,
) -> Any:
    """The worker's own function of this name if it has the trainer's code, else a new one."""
    compiled, scope = marshal.loads(code), namespace_of(home)
    try:
        own = layers(named_in and find(named_in, labels["__qualname__"]))
    except AttributeError:
        own = []
    own = [each for each in own if type(each) is types.FunctionType and each.__code__ == compiled]
    free = [each for each in own if tokens.get(id(each), token) == token]
    result = free[0] if free else types.FunctionType(compiled, scope, None, None, cells)
    _remember(home)
    _remember(result)
    for name, value in labels.items():
        setattr(result, name, value)
    return _tokens.adopt(result, token)


def empty_class(
    metaclass: type,
    name: str,
    bases: tuple[type, ...],
    body: dict[str, Any],
    user_hooks: list[type],
    token: int,
) -> Any:
    """Make a class without running its metaclass or the user's `__init_subclass__` again.

    What those did to the class in the trainer arrives with its attributes.
    """
    if token in definitions:  # one of its bases refers to it
        return definitions[token]
    maker: Any = next(
        base
        for base in metaclass.__mro__
        if base is abc.ABCMeta or isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)
    )
    with _muted(user_hooks):
        result = maker.__new__(metaclass, name, bases, body)
    maker.__init__(result, name, bases, body)
    return _tokens.adopt(result, token)


@contextlib.contextmanager
def _muted(classes: list[type]) -> Iterator[None]:
    name = "__init_subclass__"
    hooks = {cls: vars(cls)[name] for cls in classes if name in vars(cls)}
    for cls in hooks:
        type.__delattr__(cls, name)
    try:
        yield
    finally:
        for cls, hook in hooks.items():
            type.__setattr__(cls, name, hook)


def enum_member(cls: type, mixin: Any, arguments: tuple[Any, ...], token: int) -> Any:
    return definitions.setdefault(token, mixin.__new__(cls, *arguments))


def derived_property(cls: type[property], accessors: tuple[Any, ...]) -> property:
    result = property.__new__(cls)
    property.__init__(result, *accessors)
    return result


def register_overloads(dispatcher: Any, overloads: dict[type, Callable[..., Any]]) -> None:
    for cls, overload in overloads.items():
        dispatcher.register(cls, overload)


def set_attributes(obj: object, attributes: dict[str, Any]) -> None:
    """Fill in an object without calling its `__getattr__`, `__setattr__` or properties."""
    for name, value in attributes.items():
        slots = (vars(cls).get(name) for cls in type(obj).__mro__)
        if slot := next((s for s in slots if isinstance(s, types.MemberDescriptorType)), None):
            slot.__set__(obj, value)
        else:
            object.__getattribute__(obj, "__dict__")[name] = value


def fill(obj: Any, contents: tuple[Any, Any, dict[str, Any] | None]) -> None:
    """Fill in a container by the methods of its native base, and then its attributes."""
    base, items, attributes = contents
    if base is list:
        list.__setitem__(obj, slice(None), items)
    elif base is set:
        set.update(obj, items)
    elif issubclass(base, BaseException):
        obj.args = items
    elif items:
        for key, value in items.items():
            base.__setitem__(obj, key, value)
    if attributes is None:  # `self.__dict__ = self`
        object.__setattr__(obj, "__dict__", obj)
    else:
        set_attributes(obj, attributes)


def blank(base: Any, cls: type) -> Any:
    return base.__new__(cls)


def fetch(owner: Any, kind: str, name: Any) -> Any:
    """The worker's own value of a binding."""
    if kind == "closure":
        return _cell_of(owner, name).cell_contents
    if kind == "item":
        return owner[name]
    return vars(owner)[name] if isinstance(owner, type) else getattr(owner, name)


def assign(owner: Any, kind: str, name: Any, value: Any) -> None:
    """A class that comes later, with an index, must not replace what the dataset already has."""
    if kind == "import" or (id(owner), kind, name) in _assigned:
        return
    if type(value) is not Withheld:
        _assigned[id(owner), kind, name] = owner
    if isinstance(owner, (type, types.ModuleType)) and not _remember(owner) and kind != "register":
        _replaced.append((owner, name, vars(owner).get(name, _ABSENT)))
    if kind == "register":
        abc.ABCMeta.register(owner, value)
    elif kind == "closure":
        _cell_of(owner, name).cell_contents = value
    elif kind == "item":
        owner[name] = value
    elif kind == "global":
        namespace_of(owner)[name] = value
    elif isinstance(owner, type) and kind != "import":
        _set_on_class(owner, name, value)
    elif kind == "default":
        setattr(owner, name, value)
    else:
        set_attributes(owner, {name: value})


def describe(value: object) -> str:
    """Enough to tell a handle from a placeholder, and a list of them from a shorter one."""
    sized = type(value) in (list, set, tuple)
    return type(value).__name__ + (f" of {len(value)}" if sized else "")  # type: ignore[arg-type]


def expect_own(owner: Any, kind: str, name: Any, expected: tuple[str, str]) -> None:
    """Make sure that importing has given this worker its own copy of a handle."""
    try:
        own = describe(fetch(owner, kind, name))
    except (AttributeError, LookupError, ValueError):
        own = "nothing"
    description, where = expected
    if own != description:
        raise pickle.PicklingError(
            f"{where} cannot be pickled ({description}), and importing its module gave this "
            f"worker {own} there. Fix: open it in worker_init_fn, or on first use in the dataset."
        )


def _cell_of(owner: types.FunctionType, name: str) -> types.CellType:
    return (owner.__closure__ or ())[owner.__code__.co_freevars.index(name)]


def _set_on_class(cls: type, name: str, value: Any) -> None:
    try:
        type.__setattr__(cls, name, value)
    except TypeError:  # a metaclass written in C insists on its own setter
        setattr(cls, name, value)


def _remember(owner: Any) -> bool:
    """Note how this is now, if it is the user's. A library's own changes are never undone."""
    if id(owner) not in _before:
        is_module = isinstance(owner, types.ModuleType)
        module = owner if is_module else sys.modules.get(str(owner.__module__))
        if module is not None and not is_user_module(module):
            return False
        _before[id(owner)] = owner, dict(vars(owner))
    return True


def _restore(owner: Any, name: str, value: object) -> None:
    if isinstance(owner, type):
        with contextlib.suppress(AttributeError, TypeError):  # some classes cannot be edited
            type.__delattr__(owner, name) if value is _ABSENT else _set_on_class(owner, name, value)
    elif value is not _ABSENT:
        vars(owner)[name] = value
    elif vars(owner).get(name) is not sys.modules.get(f"{owner.__name__}.{name}", _ABSENT):
        vars(owner).pop(name, None)  # all but submodules, which are only bound once


def forget() -> None:
    """Put everything that a payload touched back as this worker first had it.

    Finalizers are taken away: the copies that now go must not delete what the trainer's own use.
    """
    for owner in definitions.values():
        if isinstance(owner, type):
            _before.get(id(owner), (None, {}))[1].pop("__del__", None)
            _restore(owner, "__del__", _ABSENT)
    for owner, before in _before.values():
        now = vars(owner)
        for name in [*before, *(now.keys() - before.keys())]:
            if now.get(name, _ABSENT) is not before.get(name, _ABSENT):
                _restore(owner, name, before.get(name, _ABSENT))
    for replaced in reversed(_replaced):
        _restore(*replaced)
    for name in _passing_modules:
        parent, _, child = name.rpartition(".")
        if sys.modules.pop(name, None):
            namespace_of(sys.modules.get(parent)).pop(child, None)
    _tokens.forget_copies()
    for table in (_before, _replaced, _assigned, _passing_modules):
        table.clear()
