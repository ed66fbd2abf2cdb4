"""Reduces the functions, classes and modules that a pickle meets. These are called *definitions*.

A library's definitions are pickled by name. Any other is only *referred to*: the pickle holds its
position in a list, and the trainer's state describes it. So in a worker, the dataset and the
globals have the very same classes.

The values that a lambda or a local function has captured do go into the pickle, as `Binding`s. They
are as much a part of the dataset as its attributes are, so they must be checked and sent in the
same way.
"""

from __future__ import annotations

import builtins
import contextvars
import importlib
import sys
import types
import typing
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any, Literal

from safeloader._inspection.graph import Reduction, captured
from safeloader._inspection.names import reads
from safeloader._inspection.parts import (
    CACHED_FUNCTION,
    attributes_of,
    globals_in,
    set_attribute,
    written_in_python,
)
from safeloader._snapshot.program.modules import ModuleIndex, ModuleInfo
from safeloader._user_code import namespace_of

_UNNAMED_TYPES = {cls: name for name, cls in vars(types).items() if isinstance(cls, type)}
_NATIVE = {
    name: dict(vars(sys.modules[name])) for name in sys.builtin_module_names if name in sys.modules
}

# While a worker unpickles: gives the object at a position in the list of references.
find_reference: contextvars.ContextVar[Callable[[int], Any]] = contextvars.ContextVar("reference")


def referred_to(position: int) -> Any:
    """In a worker, return the object at this position in the pickle's list of references."""
    return find_reference.get()(position)


@dataclass(eq=False)
class Binding:
    """A name that a definition has or reads, with its value.

    Unpickling a binding assigns a function's captured variable, default or attribute. Other
    bindings, such as those of globals, are made only for the check, which follows them to find the
    path to an object that cannot be pickled.
    """

    owner: Any
    name: Any
    value: Any
    kind: Literal["closure", "default", "attribute", "global", "import"]

    def __reduce__(self) -> Reduction:
        owner = self.owner if type(self.owner) is types.FunctionType else None
        return _assign, (owner, self.kind, self.name, self.value)


def _assign(function: Any, kind: str, name: str, value: object) -> None:
    if kind == "closure":
        function.__closure__[function.__code__.co_freevars.index(name)].cell_contents = value
    else:
        set_attribute(function, name, value)


def _assigned(_owner: object, _bindings: object) -> None:
    """Do nothing. This is the state setter for a list of bindings, which assign themselves."""


class Definitions:
    """Reduces the classes, functions and modules of one pickle.

    The check passes `read`, the ids of the values that worker code reads. A definition's reduction
    then also holds each of its globals and class attributes whose value is in `read`.
    """

    def __init__(self, modules: ModuleIndex, read: Container[int] = ()) -> None:
        self._modules, self._read = modules, read
        self.by_value: list[Any] = []  # the definitions that a worker cannot find by name

    def is_pickled_by_name(self, definition: Any) -> bool:
        """Whether this is a compiled class, or a library's definition other than a method."""
        if issubclass(type(definition), type) and not written_in_python(definition):
            return True
        name = self._modules.library_name(definition)
        is_method = type(definition) is types.FunctionType and "." in definition.__qualname__
        return name is not None and not is_method  # pickle does not look inside a classmethod

    def reduce(self, definition: Any, reference: Reduction, with_captured: bool) -> Reduction:
        """Return `reference`, the reduction that refers to a definition, with its bindings added.

        With `with_captured`, the bindings include what a local function has captured.
        """
        is_module = issubclass(type(definition), types.ModuleType)
        if not is_module and not self._modules.finds(definition):
            self.by_value.append(definition)
        bindings: list[Binding] = []
        if not self._modules.library_name(definition):
            if with_captured and self._is_local(definition):
                bindings += _held_by(definition)
            if self._read:
                names = {each.name for each in bindings}
                found = self._all_bindings(definition)
                bindings += [x for x in found if id(x.value) in self._read and x.name not in names]
        return (*reference, bindings, None, None, _assigned) if bindings else reference

    def _is_local(self, definition: Any) -> bool:
        """Whether this is a function, perhaps a cached one, that its module does not hold."""
        is_function = type(definition) in (types.FunctionType, CACHED_FUNCTION)
        return is_function and not self._modules.holds(definition)

    def _all_bindings(self, definition: Any) -> list[Binding]:
        """List what a definition leads to, such as a class's members or a function's globals."""
        if issubclass(type(definition), type):
            members = attributes_of(definition).items()
            bases = [Binding(definition, "__bases__", x, "import") for x in definition.__mro__[1:]]
            return [*(Binding(definition, name, x, "attribute") for name, x in members), *bases]
        if type(definition) is CACHED_FUNCTION:
            return _held_by(definition)
        if type(definition) is not types.FunctionType:
            return _globals(self._modules.of_namespace(namespace_of(definition)), None)
        module = self._modules.of_namespace(definition.__globals__)
        named = reads(definition.__code__)
        imported = [Binding(None, name, sys.modules.get(name), "import") for name in named.imports]
        return [*_held_by(definition), *_globals(module, named.globals), *imported]

    def wrapt_wrapper(self, wrapper: Any) -> Reduction | None:
        """Reduce the proxy that a wrapt decorator made, which poses as the wrapped function."""
        owner = self._modules.finds(wrapper)
        if owner and owner.library:
            return look_up, (owner.name, wrapper.__qualname__)
        if (instance := wrapper._self_instance) is not None:
            return _bind, (wrapper._self_parent, instance)
        parts = wrapper.__wrapped__, wrapper._self_wrapper, wrapper._self_enabled
        return _wrapt_wrapper, parts


def _held_by(function: Any) -> list[Binding]:
    """List a function's captured variables, defaults and attributes.

    For a cached function, the only binding is the function that it wraps.
    """
    if type(function) is CACHED_FUNCTION:
        return [Binding(function, "__wrapped__", function.__wrapped__, "import")]
    found = [Binding(function, name, x, "closure") for name, x in captured(function).items()]
    for name in ("__defaults__", "__kwdefaults__"):
        if value := getattr(function, name):
            found.append(Binding(function, name, value, "default"))
    return found + [Binding(function, name, x, "attribute") for name, x in vars(function).items()]


def _globals(module: ModuleInfo, names: Container[str] | None) -> list[Binding]:
    """List the globals of a user's module that are in `names`, or all if `names` is None."""
    members = () if module.library else globals_in(module.namespace).items()
    return [
        Binding(module, name, x, "global") for name, x in members if names is None or name in names
    ]


def look_up(module: str, qualname: str) -> Any:
    """Import a module, and return its member of this dotted name."""
    found: Any = importlib.import_module(module)
    for name in qualname.split("."):
        found = getattr(found, name)
    return found


def _bind(descriptor: Any, instance: object) -> Any:
    """Bind a descriptor to an instance or a class, as looking it up as an attribute would."""
    is_class = isinstance(instance, type)
    return descriptor.__get__(*((None, instance) if is_class else (instance, type(instance))))


def _wrapt_wrapper(*parts: object) -> Any:
    return importlib.import_module("wrapt").FunctionWrapper(*parts)


def is_wrapt_wrapper(cls: type) -> bool:
    """Whether wrapt's decorators make objects of this class."""
    module = namespace_of(sys.modules.get("wrapt"))
    kinds = module.get("FunctionWrapper"), module.get("BoundFunctionWrapper")
    return any(base in kinds for base in cls.__mro__)


def reduce_native_class(cls: type) -> Reduction | None:
    """Reduce a built-in class that has no name in `builtins`, such as the class of functions."""
    is_unnamed = type(cls) is type and cls in _UNNAMED_TYPES and not hasattr(builtins, cls.__name__)
    return (look_up, ("types", _UNNAMED_TYPES[cls])) if is_unnamed else None


def reduce_native_function(function: Any) -> Reduction | None:
    """Reduce a built-in function whose name has been given to something else, or return None.

    An example is the original `print`, held by a wrapper that has replaced `builtins.print`. Pickle
    would refuse it, because its name leads to the wrapper.
    """
    owner, name = function.__self__, function.__name__
    if type(owner) is not types.ModuleType or namespace_of(owner).get(name, function) is function:
        return None
    return _native_function, (owner.__name__, name)


def _native_function(module: str, name: str) -> Any:
    """A builtin, as it was before the user's code replaced it."""
    return _NATIVE.get(module, {}).get(name) or look_up(module, name)


def reduce_property(value: property) -> Reduction | None:
    """Reduce an instance of a subclass of `property`. cloudpickle handles a plain `property`."""
    if type(value) is property:
        return None
    parts = value.fget, value.fset, value.fdel
    return _derived_property, (type(value), parts), dict(namespace_of(value)) or None


def _derived_property(cls: type[property], accessors: tuple[Any, ...]) -> property:
    result = property.__new__(cls)
    property.__init__(result, *accessors)
    return result


def reduce_cached_property(value: Any) -> Reduction:
    return type(value), (value.func,), {"attrname": value.attrname}


def reduce_new_type(value: Any) -> Reduction:
    return typing.NewType, (value.__qualname__, value.__supertype__)
