"""Objects that take the place, in a worker, of values that it was not given.

Every use of a stand-in first asks for the real value. That may raise an error which names the
value, or it may succeed, and then the use is passed on. So a wrong guess at what workers read
costs a clear error or a little time, and never a wrong batch.

A large value that was not sent may well be the same as the worker's own. `fingerprint` lets the two
processes find that out.
"""

from __future__ import annotations

import gc
import hashlib
import marshal
import math
import operator
import os
import pickle
import types
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import torch

from safeloader._errors import PicklabilityError
from safeloader._inspection.graph import ATOMS
from safeloader._inspection.parts import (
    CACHED_FUNCTION,
    attributes_of,
    base_of,
    cache_entries,
    items_of,
    seed_of,
)
from safeloader._user_code import namespace_of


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
        if type(value) in (list, tuple):
            return type(value)(map(real, value))
        return value_of(value) if issubclass(type(value), StandIn) else value

    return function(*real(args), **{name: real(x) for name, x in (kwargs or {}).items()})


StandIn.__torch_function__ = staticmethod(_as_tensor_argument)  # type: ignore[attr-defined]


def refuse(where: str, why: str) -> NoReturn:
    """Raise the error for using a value that a worker does not have."""
    raise PicklabilityError(f"{where} was not sent to this worker: {why}")


class Withheld(StandIn):
    """Stands for an attribute of the dataset that has stayed in the trainer. Using it raises.

    Unlike other stand-ins, it can be pickled, hashed and asked for its class, since libraries look
    through a dataset's attributes.
    """

    __slots__ = ("__reason",)

    def __init__(self, where: str, why: str) -> None:
        super().__init__(lambda: refuse(where, why))
        object.__setattr__(self, "_Withheld__reason", (where, why))

    def __getattribute__(self, name: str) -> Any:
        if name.startswith(("__", "_Withheld")) and not name.startswith("__array"):
            return object.__getattribute__(self, name)
        return value_of(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Withheld, self.__reason

    __repr__, __hash__ = object.__repr__, object.__hash__


def fingerprint(value: object) -> bytes:
    """Hash all that a value holds. The result is the same in any process that has an equal value.

    If an object can be neither taken apart nor pickled, as with a lock, only its class is hashed.
    """
    digest, pending = hashlib.sha256(), [value]
    seen: dict[int, tuple[int, object]] = {}
    while pending:
        obj = pending.pop()
        if id(obj) in seen:
            digest.update(b"%d" % seen[id(obj)][0])
            continue
        content, parts = _content_and_parts(obj)
        if parts and type(obj) not in (tuple, frozenset):  # equal tuples may be one object, or two
            seen[id(obj)] = len(seen), obj
        digest.update(f"{type(obj).__name__} {len(parts)}".encode())
        digest.update(content)
        pending += parts
    return digest.digest()


def is_comparable_iterator(obj: object) -> bool:
    """Whether this is a generator or an `itertools` iterator, whose position `fingerprint` hashes.

    A generator cannot be pickled, and since Python 3.14 neither can an `itertools` iterator.
    """
    return type(obj) is types.GeneratorType or type(obj).__module__ == "itertools"


def _content_and_parts(obj: Any) -> tuple[Any, list[Any]]:
    """The bytes that an object holds itself, and the objects that it refers to."""
    cls = type(obj)
    if issubclass(cls, (type, types.FunctionType)):
        return obj.__qualname__.encode(), []
    if issubclass(cls, types.ModuleType):
        return str(namespace_of(obj).get("__name__")).strip("_").removeprefix("mp_").encode(), []
    if cls in ATOMS:
        return marshal.dumps(obj, 2), []  # later versions also tell which objects are shared
    if cls is types.GeneratorType:
        frame = obj.gi_frame
        return obj.__qualname__.encode(), [frame.f_lasti, *frame.f_locals.values()] if frame else []
    if is_comparable_iterator(obj):  # the text of a `count` or a `repeat` has its position
        return repr(obj).partition(" object at ")[0].encode(), gc.get_referents(obj)
    if cls is CACHED_FUNCTION:
        return b"", [obj.__wrapped__, *cache_entries(obj)]
    if issubclass(cls, torch.Tensor) and obj.layout is torch.strided and not obj.is_meta:
        flat = obj.detach().as_subclass(torch.Tensor).cpu().contiguous().reshape(-1)
        return flat.view(torch.uint8).numpy(), [str(obj.dtype), tuple(obj.shape), obj.requires_grad]
    if cls in (np.ndarray, np.memmap):
        if obj.dtype.hasobject:
            return b"", [obj.shape, obj.tolist()]
        return np.ascontiguousarray(obj).reshape(-1).view(np.uint8), [str(obj.dtype), obj.shape]
    if (base := base_of(cls)) is None or issubclass(cls, StandIn):
        try:
            return pickle.dumps(obj, 5), []
        except Exception:
            return b"", []
    parts = [*seed_of(obj, base), *items_of(obj)]
    if base in (set, frozenset):  # their order depends on the process's hash seed
        parts = sorted(map(fingerprint, parts))
    attributes = attributes_of(obj)
    parts += [*attributes, *attributes.values()]
    return (marshal.dumps(parts, 2), []) if ATOMS.issuperset(map(type, parts)) else (b"", parts)
