"""Reduces the functions, classes and modules that a pickle meets. These are called *definitions*.

A library's definitions are pickled by name. Any other is only *referred to*: the pickle holds its
id, which is the key of the node that describes it in the trainer's state. So in a worker, the
dataset and the globals have the very same classes.

The values that a lambda or a local function has captured do go into the pickle, as `Binding`s. They
are as much a part of the dataset as its attributes are, so they must be checked and sent in the
same way.
"""

from __future__ import annotations

import builtins
import contextvars
import sys
import types
from collections.abc import Callable, Container
from dataclasses import dataclass
from pkgutil import resolve_name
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

# While a worker unpickles: gives the object for a node's key.
find_reference: contextvars.ContextVar[Callable[[int], Any]] = contextvars.ContextVar("reference")


def reference(definition: object, bindings: list[Binding]) -> Reduction:
    """Reduce a definition to its key, followed by its bindings."""
    named = _referred_to, (id(definition),)
    return (*named, bindings, None, None, _assigned) if bindings else named


def _referred_to(key: int) -> Any:
    return find_reference.get()(key)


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


def is_pickled_by_name(definition: Any, modules: ModuleIndex) -> bool:
    """Whether this is a compiled class, or a library's class or function other than a method."""
    cls = type(definition)
    if issubclass(cls, type) and not written_in_python(definition):
        return True
    # pickle does not look inside a classmethod.
    is_method = cls is types.FunctionType and "." in definition.__qualname__
    is_module = issubclass(cls, types.ModuleType)
    return not (is_method or is_module) and modules.library_name(definition) is not None


def bindings_of(
    definition: Any, modules: ModuleIndex, with_captured: bool, read: Container[int]
) -> list[Binding]:
    """List the names to pickle with a definition.

    With `with_captured`, these are what a local function has captured. The check passes `read`, the
    ids of the values that worker code reads, to add each global and class attribute among those.
    """
    if modules.library_name(definition):
        return []
    is_function = type(definition) in (types.FunctionType, CACHED_FUNCTION)
    is_local = with_captured and is_function and not modules.holds(definition)
    own = _held_by(definition) if is_local else []
    names = {each.name for each in own}
    others = _all_bindings(definition, modules) if read else []
    return own + [x for x in others if id(x.value) in read and x.name not in names]


def _all_bindings(definition: Any, modules: ModuleIndex) -> list[Binding]:
    """List what a definition leads to, such as a class's members or a function's globals."""
    if issubclass(type(definition), type):
        members = attributes_of(definition).items()
        bases = [Binding(definition, "__bases__", x, "import") for x in definition.__mro__[1:]]
        return [*(Binding(definition, name, x, "attribute") for name, x in members), *bases]
    if type(definition) is CACHED_FUNCTION:
        return _held_by(definition)
    if type(definition) is not types.FunctionType:
        return _globals(modules.of_namespace(namespace_of(definition)), None)
    module = modules.of_namespace(definition.__globals__)
    named = reads(definition.__code__)
    imported = [Binding(None, name, sys.modules.get(name), "import") for name in named.imports]
    return [*_held_by(definition), *_globals(module, named.globals), *imported]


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


def reduce_wrapt_wrapper(modules: ModuleIndex, wrapper: Any) -> Reduction:
    """Reduce the proxy that a wrapt decorator made, which poses as the wrapped function."""
    owner = modules.finds(wrapper)
    if owner and owner.library:
        return resolve_name, (f"{owner.name}:{wrapper.__qualname__}",)
    if (instance := wrapper._self_instance) is not None:
        return _bind, (wrapper._self_parent, instance)
    return _wrapt_wrapper, (wrapper.__wrapped__, wrapper._self_wrapper, wrapper._self_enabled)


def _bind(descriptor: Any, instance: object) -> Any:
    """Bind a descriptor to an instance or a class, as looking it up as an attribute would."""
    is_class = isinstance(instance, type)
    return descriptor.__get__(*((None, instance) if is_class else (instance, type(instance))))


def _wrapt_wrapper(*parts: object) -> Any:
    return resolve_name("wrapt:FunctionWrapper")(*parts)


def is_wrapt_wrapper(cls: type) -> bool:
    """Whether wrapt's decorators make objects of this class."""
    module = namespace_of(sys.modules.get("wrapt"))
    kinds = module.get("FunctionWrapper"), module.get("BoundFunctionWrapper")
    return any(base in kinds for base in cls.__mro__)


def reduce_native_class(cls: Any) -> Reduction | None:
    """Reduce a built-in class that has no name in `builtins`, such as the class of functions."""
    is_unnamed = type(cls) is type and cls in _UNNAMED_TYPES and not hasattr(builtins, cls.__name__)
    return (resolve_name, (f"types:{_UNNAMED_TYPES[cls]}",)) if is_unnamed else None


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
    return _NATIVE.get(module, {}).get(name) or resolve_name(f"{module}:{name}")
