"""Takes objects apart and puts them together again, running none of their own code.

Most objects are nothing but references to other objects. This file sorts those references into
three kinds of *parts*:

- The **seed** is what an object is made from, and cannot be changed afterwards: a tuple's members,
  or a bound method's function and instance.
- The **items** are the contents of a list, a set or a dict, as one flat list. A dict's keys and
  values alternate in it.
- The **attributes** are what is in its `__dict__` and its slots. A module's globals, a class's
  members, a function's defaults and a closure cell's value count as attributes too.

`base_of` tells whether instances of a class can be taken apart in this way. An array or an open
file cannot, since it has memory or a descriptor of its own.

`edges_of` and `follow` go from an object to its parts by the steps of `graph.py`.
"""

from __future__ import annotations

import collections
import contextlib
import contextvars
import functools
import gc
import itertools
import marshal
import operator
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from safeloader._inspection import graph
from safeloader._inspection.graph import Edge, Step, per_class
from safeloader._user_code import namespace_of

ABSENT: Any = object()  # stands for the value of a name that does not exist
CACHED_FUNCTION = type(functools.cache(len))
# The attributes that every cached function has, and that `new_cache` adds.
_CACHE_MACHINERY = {*functools.WRAPPER_ASSIGNMENTS, "__wrapped__", "cache_parameters", "_given"}
ENTRIES = "<entries>"  # the attribute under which a cached function's entries are listed
# The attributes that lead to what a definition is made from. They cannot be assigned.
SHELL_FIELDS = "__closure__", "__globals__", "__class__"
DEFINITIONS = type, types.FunctionType, types.ModuleType, CACHED_FUNCTION
PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes})  # they cannot change

_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9
_FUNCTION_FIELDS = (
    "__defaults__",
    "__kwdefaults__",
    "__name__",
    "__qualname__",
    "__module__",
    "__doc__",
)
# Python makes these for each class or module itself, so they are neither read nor written.
_MACHINERY = frozenset(
    {
        *("__dict__", "__weakref__", "__slots__", "__slotnames__", "_abc_impl"),
        *("__annotate__", "__annotate_func__", "__annotations_cache__"),
        *("__builtins__", "__spec__", "__loader__", "__cached__", "__warningregistry__"),
        *("__file__", "__path__", "__package__", "__conditional_annotations__"),
    }
)
_CLASS_NAME = vars(type)["__name__"]
_FIELD_TYPES = types.MemberDescriptorType, types.GetSetDescriptorType
_MAPPINGS = dict, collections.OrderedDict, collections.defaultdict
COLLECTIONS = list, set, collections.deque


def _new(base: Any) -> Callable[[Any, list[Any]], Any]:
    """Return a function that makes an instance from its seed, with `base.__new__` alone."""
    return lambda cls, seed: base.__new__(cls, *seed)


def _initialised(base: Any) -> Callable[[Any, list[Any]], Any]:
    """Return a function that makes an instance, and passes its seed to `base.__init__`."""

    def make(cls: type, seed: list[Any]) -> Any:
        made = base.__new__(cls)
        base.__init__(made, *seed)
        return made

    return make


def _partial(cls: type, seed: list[Any]) -> Any:
    made: Any = functools.partial.__new__(cls, seed[0])
    functools.partial.__setstate__(made, (*seed, None))  # type: ignore[attr-defined]
    return made


def _context_variable(_: type, seed: list[Any]) -> Any:
    name, *default = seed
    return contextvars.ContextVar(name, **dict(zip(["default"], default, strict=False)))


def _name_and_default(variable: contextvars.ContextVar[Any]) -> list[Any]:
    """The seed of a `ContextVar`: its name, and then its default if it has a default."""
    with contextlib.suppress(LookupError):
        return [variable.name, contextvars.Context().run(variable.get)]
    return [variable.name]


# For each built-in class: how to read an instance's seed, and how to make an instance from it.
_BASES: dict[type, tuple[Callable[[Any], Iterable[Any]], Callable[[Any, list[Any]], Any]]] = {
    **{
        base: (lambda _: (), _new(base))
        for base in (object, *_MAPPINGS, list, set, types.SimpleNamespace, threading.local)
    },
    types.CellType: (lambda _: (), _new(types.CellType)),
    collections.deque: (lambda x: ((), x.maxlen), _initialised(collections.deque)),
    tuple: (tuple.__iter__, tuple.__new__),
    frozenset: (frozenset.__iter__, frozenset.__new__),
    int: (int.__getnewargs__, _new(int)),
    float: (float.__getnewargs__, _new(float)),
    str: (str.__getnewargs__, _new(str)),
    bytes: (bytes.__getnewargs__, _new(bytes)),
    property: (operator.attrgetter("fget", "fset", "fdel"), _initialised(property)),
    staticmethod: (lambda x: [x.__func__], _initialised(staticmethod)),
    classmethod: (lambda x: [x.__func__], _initialised(classmethod)),
    functools.partial: (operator.attrgetter("func", "args", "keywords"), _partial),
    types.MethodType: (operator.attrgetter("__func__", "__self__"), _new(types.MethodType)),
    types.BuiltinMethodType: (
        operator.attrgetter("__self__", "__name__"),
        lambda _, x: getattr(*x),
    ),
    types.MappingProxyType: (gc.get_referents, _new(types.MappingProxyType)),
    weakref.ref: (lambda x: [x()], _new(weakref.ref)),
    contextvars.ContextVar: (_name_and_default, _context_variable),
}
_ONLY_SEED = {tuple, frozenset, staticmethod, classmethod, property, types.MethodType}
_ONLY_SEED |= {weakref.ref, types.BuiltinMethodType, types.MappingProxyType}


def written_in_python(cls: type) -> bool:
    """Whether a `class` statement or `type()` made this class."""
    native = isinstance(vars(cls).get("__new__"), types.BuiltinFunctionType)
    return cls.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE and not native


@per_class
def base_of(cls: type) -> type | None:
    """The built-in class that holds the seed and items of this class's instances.

    It is `tuple` for a named tuple, and `object` for an ordinary class. It is None if the instances
    cannot be taken apart, as for `np.ndarray`.
    """
    native = [base for base in cls.__mro__ if not written_in_python(base)]
    known = native[0] in _BASES and all(issubclass(native[0], other) for other in native)
    is_generic = [base.__name__ for base in native] == ["Generic", "object"]  # native since 3.12
    return native[0] if known else object if is_generic else None


def seed_of(obj: Any, base: type) -> list[Any]:
    """The values from which `make` builds an object like `obj`, such as a tuple's members."""
    return [*_BASES[base][0](obj)]


def make(cls: type, base: type, seed: list[Any]) -> Any:
    """Make an instance of `cls` that has this seed, and no items or attributes yet."""
    return _BASES[base][1](cls, seed)


def is_mapping(obj: object) -> bool:
    """Whether an object's items are keys and values."""
    return issubclass(type(obj), dict)


def can_change(obj: object) -> bool:
    """Whether an object may have items or attributes. A tuple, for example, has only its seed.

    The answer only makes sense for an object that can be taken apart.
    """
    return type(obj) not in _ONLY_SEED


def items_of(obj: Any) -> list[Any]:
    """A container's items. A `ContextVar`'s value, if it has one, is its only item."""
    base: Any = base_of(type(obj))
    if base in _MAPPINGS:
        return [*itertools.chain.from_iterable(base.items(obj))]
    if base is contextvars.ContextVar:
        return [obj.get()] if obj in contextvars.copy_context() else []
    return [*base.__iter__(obj)] if base in COLLECTIONS else []


def set_items(obj: Any, items: list[Any]) -> None:
    """Make these the only items of a container."""
    base: Any = base_of(type(obj))
    if base is contextvars.ContextVar:
        if items:
            _first_tokens.setdefault(obj, obj.set(items[0]))
        elif obj in _first_tokens:
            obj.reset(_first_tokens.pop(obj))
    elif base in _MAPPINGS:
        base.clear(obj)
        pairs = zip(items[::2], items[1::2], strict=True)
        if base is collections.OrderedDict:  # its `update` would call a subclass's `__setitem__`
            for key, value in pairs:
                base.__setitem__(obj, key, value)
        else:
            base.update(obj, pairs)
    elif base in COLLECTIONS:
        base.clear(obj)
        (base.update if base is set else base.extend)(obj, items)


# Only the token from setting a `ContextVar` can take its value away again.
_first_tokens: dict[Any, Any] = {}


def attributes_of(obj: Any) -> dict[str, Any]:
    """An object's attributes. For a `threading.local`, they are this thread's."""
    cls = type(obj)
    if cls is types.FunctionType:
        return {**{name: getattr(obj, name) for name in _FUNCTION_FIELDS}, **vars(obj)}
    if issubclass(cls, types.ModuleType):
        return globals_in(namespace_of(obj))
    if issubclass(cls, type):
        members = globals_in(type.__getattribute__(obj, "__dict__"))
        members["__name__"] = _CLASS_NAME.__get__(obj)
        return {name: value for name, value in members.items() if not _is_field_of(obj, value)}
    if cls is CACHED_FUNCTION:
        added = {name: x for name, x in vars(obj).items() if name not in _CACHE_MACHINERY}
        entries = dict(enumerate(cache_entries(obj)))
        return {**added, ENTRIES: entries} if entries else added
    if cls in _ONLY_SEED:
        return {}
    own = _dict(obj)
    found = {"__dict__": obj} if own is obj else dict(own)  # as after `self.__dict__ = self`
    for name, slot in slots_of(cls).items():
        with contextlib.suppress(AttributeError, ValueError):  # it is empty
            found[name] = slot.__get__(obj)
    return found


def globals_in(namespace: dict[str, Any]) -> dict[str, Any]:
    """Copy a module's globals, without the names that Python sets itself, such as `__spec__`."""
    found = namespace.copy()
    for name in _MACHINERY.intersection(found):
        del found[name]
    return found


def set_attribute(obj: Any, name: str, value: Any) -> None:
    """Set an attribute, or delete it if `value` is `ABSENT`."""
    cls = type(obj)
    if issubclass(cls, type):
        _set_member(obj, name, value)
    elif cls is CACHED_FUNCTION and name == ENTRIES:
        fill_cache(obj, value.values())
    elif name == "__dict__" or (
        cls is types.FunctionType and (name in _FUNCTION_FIELDS or name == "__annotations__")
    ):
        object.__setattr__(obj, name, {} if value is ABSENT else value)
    elif slot := slots_of(cls).get(name):
        with contextlib.suppress(AttributeError):  # it is empty already
            slot.__delete__(obj) if value is ABSENT else slot.__set__(obj, value)
    elif value is ABSENT:
        _dict(obj).pop(name, None)
    else:
        _dict(obj)[name] = value


def set_attributes(obj: object, values: dict[str, Any]) -> None:
    """Set several attributes. This is a state setter for pickle's reductions."""
    for name, value in values.items():
        set_attribute(obj, name, value)


def _set_member(cls: type, name: str, value: object) -> None:
    if value is ABSENT:
        with contextlib.suppress(AttributeError, TypeError):  # some members cannot be deleted
            type.__delattr__(cls, name)
        return
    try:
        type.__setattr__(cls, name, value)
    except TypeError:  # a metaclass written in C insists on its own setter
        setattr(cls, name, value)


def _is_field_of(cls: object, member: Any) -> bool:
    """Whether a member is a descriptor that Python made for this class, such as for a slot."""
    return type(member) in _FIELD_TYPES and member.__objclass__ is cls


def _dict(obj: Any) -> dict[str, Any]:
    if issubclass(type(obj), threading.local):
        return threading.local.__getattribute__(obj, "__dict__")  # type: ignore[no-any-return]
    return namespace_of(obj)


@per_class
def _slot_places(cls: type) -> list[tuple[int, str]]:
    """List the slots of a class, each as its defining class's position in the MRO and its name.

    The result is cached. It holds positions because a slot's descriptor would keep the class alive.
    """
    builtin = {types.CellType: "cell_contents", collections.defaultdict: "default_factory"}
    return [
        (position, name)
        for position, base in enumerate(cls.__mro__)
        for name, member in vars(base).items()
        if name not in _MACHINERY and _is_field_of(base, member)
        if "__slots__" in vars(base) or builtin.get(base) == name
    ]


def slots_of(cls: type) -> dict[str, Any]:
    """The descriptors of a class's slots by name. A subclass's slot hides one of the same name."""
    return {name: vars(cls.__mro__[at])[name] for at, name in reversed(_slot_places(cls))}


def edges_of(obj: Any) -> Iterator[Edge]:
    """The edges to what an instance holds. Classes, functions and modules have none."""
    if issubclass(type(obj), DEFINITIONS):
        return
    if issubclass(type(obj), threading.local):
        yield from ((Step.ATTRIBUTE, name, x) for name, x in attributes_of(obj).items())
    yield from (edge for edge in graph.attributes(obj) if type(edge[2]) not in graph.ATOMS)
    yield from graph.contents(obj)
    if issubclass(type(obj), (collections.deque, contextvars.ContextVar)):
        yield from graph.items(items_of(obj))


def follow(obj: Any, steps: Iterable[tuple[Step, Any]]) -> Any:
    """Go from an object along these steps. A dead end gives `ABSENT`."""
    for step, key in steps:
        if step is Step.ITEM and type(obj) in (dict, list, tuple):
            is_there = key in obj if type(obj) is dict else type(key) is int and key < len(obj)
            obj = obj[key] if is_there else ABSENT
        elif key == "__class__":
            obj = type(obj)
        elif key in SHELL_FIELDS and type(obj) is types.FunctionType:
            obj = getattr(obj, key, ABSENT)
        elif key == "__dict__" or (type(obj) is CACHED_FUNCTION and key == "__wrapped__"):
            obj = namespace_of(obj).get(key, namespace_of(obj))
        elif step is Step.ATTRIBUTE and issubclass(type(obj), (*DEFINITIONS, types.CellType)):
            obj = attributes_of(obj).get(key, ABSENT)
        else:
            obj = next((x for *edge, x in edges_of(obj) if edge == [step, key]), ABSENT)
    return obj


def is_same(own: Any, value: Any) -> bool:
    """Whether two plain values have the same type and value, so that 1 differs from True."""
    if type(own) is not type(value):
        return False
    if type(value) not in (tuple, float, complex):
        return type(value) in graph.ATOMS and bool(own == value)
    is_flat = type(value) is not tuple or PLAIN.issuperset(map(type, (*own, *value)))
    return is_flat and marshal.dumps(own, 2) == marshal.dumps(value, 2)


def are_same(these: Sequence[object], those: Sequence[object]) -> bool:
    """Whether two sequences hold the very same objects. No Python code runs for each."""
    return len(these) == len(those) and all(map(operator.is_, these, those))


# ---- The entries of a `functools.lru_cache` ----
#
# A cached `get_settings()` hands out one object, which the trainer may have changed. A forked
# worker would get that object, and would not call the function again.

Entry = tuple[tuple[Any, ...], dict[str, Any], object]  # the arguments of a call, and its result


def cache_entries(wrapper: Any) -> list[Entry]:
    """List the calls that an `lru_cache` holds, each with its result.

    There is no public way to read them, so they come from `gc.get_referents`.
    """
    table = _cache_table(wrapper)
    pairs = [*table.items()]
    if table and wrapper.cache_parameters()["maxsize"] is not None:
        # A bounded cache's table holds the links of a linked list, and not the results. But the
        # collector lists each link's key and then its result, ahead of the cache's other parts.
        skipped = type(pairs[0][1]), CACHED_FUNCTION
        parts = [x for x in gc.get_referents(wrapper) if not any(x is cls for cls in skipped)]
        pairs = [*zip(parts[::2], parts[1::2], strict=False)][: len(table)]
        if {id(key) for key, _ in pairs} != {*map(id, table)}:
            raise TypeError("the entries of an lru_cache cannot be read on this Python")
    typed = wrapper.cache_parameters()["typed"]
    return [(*_arguments(key, typed), result) for key, result in pairs]


def _cache_table(wrapper: Any) -> dict[Any, Any]:
    """The private dict in which an `lru_cache` looks up its keys."""
    parts = [part for part in gc.get_referents(wrapper) if part is not vars(wrapper)]
    return next((part for part in reversed(parts) if type(part) is dict), {})


@functools.cache
def _keyword_mark() -> object:
    """The private object that separates positional from keyword arguments in a cache's keys."""
    wrapper = functools.cache(lambda name: None)
    wrapper(name=None)
    return next(iter(_cache_table(wrapper)))[0]


def _arguments(key: Any, typed: bool) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Turn a key of an `lru_cache` back into the positional and keyword arguments of its call.

    The key for `f(1)` may be just `1`. The key for `f(1, x=2)` is `(1, mark, "x", 2)`, and a
    `typed` cache appends the type of each argument: `(1, mark, "x", 2, int, int)`.
    """
    if type(key) is not tuple:
        return (key,), {}
    mark = next((at for at, part in enumerate(key) if part is _keyword_mark()), None)
    if mark is None:
        return key[: len(key) // 2] if typed else key, {}
    named = key[mark + 1 :]
    if typed:
        named = named[: (len(named) - mark) // 3 * 2]
    return key[:mark], dict(zip(named[::2], named[1::2], strict=False))


def new_cache(wrapped: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    """Make a cached function into which `fill_cache` can put results without computing them."""
    given: list[object] = []

    @functools.wraps(wrapped)
    def call(*args: Any, **kwargs: Any) -> Any:
        return given.pop() if given else wrapped(*args, **kwargs)

    wrapper: Any = functools.lru_cache(**parameters)(call)
    wrapper.__wrapped__, wrapper._given = wrapped, given
    return wrapper


def fill_cache(wrapper: Any, entries: Iterable[Entry]) -> None:
    """Make these the entries of a cache that `new_cache` has made."""
    wrapper.cache_clear()
    for args, kwargs, result in entries:
        wrapper._given[:] = [result]
        wrapper(*args, **kwargs)
    wrapper._given.clear()
