"""Objects that take the place, in a worker, of values that it was not given.

Every use of a stand-in first asks for the real value. That may raise an error which names the
value, or it may succeed, and then the use is passed on. So a wrong guess at what workers read
costs a clear error or a little time, and never a wrong batch.
"""

from __future__ import annotations

import math
import operator
import os
from collections.abc import Callable
from typing import Any, NoReturn

from safeloader._errors import PicklabilityError


class StandIn:
    """Stands for the value that `find()` returns. Any use of it calls that function."""

    __slots__ = ("__find", "__weakref__")

    def __init__(self, find: Callable[[], Any]) -> None:
        object.__setattr__(self, "_StandIn__find", find)

    def __getattribute__(self, name: str) -> Any:
        if name == "__torch_function__":
            return _as_tensor_argument
        return getattr(value_of(self), name)  # even `__class__`, which `isinstance` looks at

    def __get__(self, instance: object, owner: type) -> Any:
        """When a stand-in is read as a class's member, return the real member, bound as usual."""
        value = value_of(self)
        bind = getattr(type(value), "__get__", None)
        return bind(value, instance, owner) if bind else value


def value_of(stand_in: StandIn) -> Any:
    """The value that a stand-in stands for."""
    return object.__getattribute__(stand_in, "_StandIn__find")()


def resolved(value: Any) -> Any:
    """The value itself, or the one that it stands for."""
    return value_of(value) if issubclass(type(value), StandIn) else value


def _pass_on(use: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    """Make a special method for `StandIn`, which calls `use` on the real value.

    With `reflected`, the real value is the right-hand operand, as in `__radd__`.
    """
    if reflected:
        return lambda self, other: use(other, value_of(self))
    return lambda self, *args, **kwargs: use(value_of(self), *args, **kwargs)


_USES: dict[str, Callable[..., Any]] = {
    **{use.__name__: use for use in (len, iter, next, reversed, bool, str, repr, format, hash)},
    **{use.__name__: use for use in (int, float, abs, bytes, dir, setattr, delattr, complex)},
    **{use.__name__: use for use in (round, divmod, math.floor, math.ceil, math.trunc)},
    "fspath": os.fspath,
    "call": lambda value, /, *args, **kwargs: value(*args, **kwargs),
    "enter": lambda value: value.__enter__(),
    "exit": lambda value, *error: value.__exit__(*error),
    "instancecheck": lambda cls, obj: isinstance(obj, cls),
    "subclasscheck": lambda cls, other: issubclass(other, cls),
}
for _name in "getitem setitem delitem contains eq ne lt le gt ge neg pos invert index".split():  # noqa: SIM905
    _USES[_name] = getattr(operator, _name)
for _name in "add sub mul matmul truediv floordiv mod pow and or xor lshift rshift".split():  # noqa: SIM905
    _USES[_name] = getattr(operator, f"__{_name}__")
    _USES[f"i{_name}"] = getattr(operator, f"__i{_name}__")  # as in `names += ["cat"]`
    setattr(StandIn, f"__r{_name}__", _pass_on(_USES[_name], reflected=True))
for _name, _use in _USES.items():
    setattr(StandIn, f"__{_name}__", _pass_on(_use))


def _as_tensor_argument(function: Any, _types: object, args: Any = (), kwargs: Any = None) -> Any:
    """Call a torch function, with each stand-in among its arguments replaced by the real value."""

    def real(value: Any) -> Any:
        return type(value)(map(real, value)) if type(value) in (list, tuple) else resolved(value)

    return function(*real(args), **{name: real(x) for name, x in (kwargs or {}).items()})


StandIn.__torch_function__ = staticmethod(_as_tensor_argument)  # type: ignore[attr-defined]


def refuse(where: str, why: str) -> NoReturn:
    """Raise the error for using a value that a worker does not have."""
    raise PicklabilityError(f"{where} was not sent to this worker: {why}")


class Refusal(StandIn):
    """Stands for a value that a worker does not have. Every use raises an error that names it."""

    __slots__ = ()

    def __init__(self, where: str, why: str) -> None:
        super().__init__(lambda: refuse(where, why))


class Withheld(Refusal):
    """Stands for an attribute of the dataset that has stayed in the trainer. Using it raises.

    Unlike other stand-ins, it can be pickled, hashed and asked for its class, since libraries look
    through a dataset's attributes.
    """

    __slots__ = ("__reason",)

    def __init__(self, where: str, why: str) -> None:
        super().__init__(where, why)
        object.__setattr__(self, "_Withheld__reason", (where, why))

    def __getattribute__(self, name: str) -> Any:
        if name.startswith(("__", "_Withheld")) and not name.startswith("__array"):
            return object.__getattribute__(self, name)
        return value_of(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Withheld, self.__reason

    __repr__, __hash__ = object.__repr__, object.__hash__
