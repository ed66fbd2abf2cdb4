"""`SharedCache` is a mapping that the trainer and all its workers fill and read.

The entries are in a `Table` in shared memory (`_containers/table.py`), which knows only bytes. This
file turns keys and values into bytes, and takes the table to other processes:

    SharedCache --> _Link: one in each process --> Table: one for all processes

**Reaching another process.** A forked process inherits the table. A pickle holds the table's random
name and a reference to its file, and never the entries. So pickling is cheap and changes nothing,
and two caches never pickle alike. Unpickling looks for a link of that name in this process, and
then for the file. If both have gone, it makes an empty cache.

**Reading back.** `if key not in cache: cache[key] = ...` is followed by `cache[key]`, which must
not fail. But the value may not have fitted, or another process may have removed it in between. So
each thread keeps the last value that it has set, or has found with `in`. `_Held` has the rule.

**Ranks.** A cache that is made before the ranks are spawned or forked reaches all of them. Ranks
often give the same index to different samples, so they must not share it. A process that has got a
cache from outside its own rank therefore takes a copy when it first uses it (`_Link.own`).
"""

from __future__ import annotations

import contextlib
import contextvars
import copy
import decimal
import fractions
import functools
import importlib
import numbers
import operator
import os
import pathlib
import pickle
import reprlib
import sys
import threading
import weakref
from collections.abc import Iterator, MutableMapping
from typing import Any, TypeVar

import numpy as np
import torch

from safeloader._containers.table import NAME_BYTES, Table, Value
from safeloader._machine.ranks import current_rank, local_ranks
from safeloader._machine.resources import free_memory
from safeloader._transport import forks, tokens
from safeloader._transport.backends import bytes_at
from safeloader._transport.encoding import BatchPickler, TokenPickler
from safeloader._transport.memory import SharedFile, format_bytes
from safeloader._user_code import user_line

_K = TypeVar("_K")
_V = TypeVar("_V")
_PICKLE_VERSION = 1
_NO_DEFAULT = object()

# For each cache that was used: its name, hits, misses, bytes, and whether it is full.
CacheUsage = tuple[tuple[bytes, int, int, int, bool], ...]


class SharedCache(MutableMapping[_K, _V]):
    """A mapping that the main process and all workers fill and read, across epochs and loaders.

    Use it in place of a `dict` to decode each sample only once. Keys are numbers, strings, bytes,
    paths and tuples of those. Values are anything that can be in a batch, and each read gives a new
    copy. Cache what comes before random augmentation, or every epoch will repeat the first.

    A full cache keeps what it has and stores no more. The thread that has just set a key can read
    it back even then. A copy by `copy.copy` or `copy.deepcopy` is a cache of its own, which starts
    with the same entries. A pickle does not hold the entries.

    Args:
        max_bytes: The most memory that it may take. By default, a quarter of what is free for
            this rank.

    Raises:
        TypeError: A key is not of those kinds.
        pickle.PicklingError: A value cannot be stored. The message gives its key.

    Example:
        self.cache = safeloader.SharedCache()
        ...
        if index not in self.cache:
            self.cache[index] = decode(self.paths[index])
        return augment(self.cache[index])
    """

    __module__ = "safeloader"
    __slots__ = ("__dict__", "__weakref__", "_link")

    def __init__(self, max_bytes: int | None = None) -> None:
        self._link = _Link.create(None if max_bytes is None else _checked_size(max_bytes))

    @property
    def max_bytes(self) -> int:
        """The most memory that the cache may take."""
        return self._link.own().max_bytes

    @property
    def nbytes(self) -> int:
        """The memory that the cache takes now, for its keys, its values and its index."""
        return self._link.own().size()[0]

    def __contains__(self, key: object) -> bool:
        link, encoded = self._link.own(), _encode_key(key)
        held, removals = link.held, link.removals()
        value = link.look_up(encoded)
        link.count(value is not None)
        if value is not None:
            held.keep(encoded, value, removals)
        elif held.removals != removals:
            held.forget()
        held.asked = encoded
        return value is not None

    def __getitem__(self, key: _K) -> _V:
        link, encoded = self._link.own(), _encode_key(key)
        value, held = link.look_up(encoded), link.held
        if held.key != encoded:  # otherwise, this only finishes a look-up that has been counted
            link.count(value is not None)
        elif value is None and (held.asked == encoded or held.removals == link.removals()):
            value = held.value
        if value is None:
            raise link.missing(key)
        return _decode_value(key, value.data)  # type: ignore[no-any-return]

    def get(self, key: _K, default: Any = None) -> Any:
        """Return a copy of the key's value, or `default` if the cache lacks the key."""
        link, encoded = self._link.own(), _encode_key(key)
        value, held = link.look_up(encoded), link.held
        link.count(value is not None)
        if value is None and held.key == encoded and held.removals == link.removals():
            value = held.value
        return default if value is None else _decode_value(key, value.data)

    def __setitem__(self, key: _K, value: _V) -> None:
        link, encoded = self._link.own(), _encode_key(key)
        data, removals = _encode_value(key, value, link.classes), link.removals()
        if (private := _private.get()) is not None:
            private[link.name, encoded] = Value(data)
            return
        stored = link.table.put(encoded, data) if link.table else Value(data)
        link.held.keep(encoded, stored, removals)

    def __delitem__(self, key: _K) -> None:
        link, encoded = self._link.own(), _encode_key(key)
        held = link.held
        was_held = held.key == encoded and held.removals == link.removals()
        if held.key == encoded:
            held.forget()
        if not (link.table and link.table.delete(encoded)) and not was_held:
            raise KeyError(key)

    def pop(self, key: _K, default: Any = _NO_DEFAULT) -> Any:
        """Remove a key and return its value, or return `default` if the cache lacks the key."""
        try:
            value = self[key]
        except KeyError:
            if default is _NO_DEFAULT:
                raise
            return default
        with contextlib.suppress(KeyError):  # it did not fit, or another process has removed it
            del self[key]
        return value

    def __len__(self) -> int:
        table = self._link.own().table
        return table.count() if table else 0

    def __iter__(self) -> Iterator[_K]:
        table = self._link.own().table
        return map(_decode_key, table.keys() if table else ())

    def clear(self) -> None:
        """Remove every entry, for all processes, and make all of the room free again."""
        link = self._link.own()
        link.held.forget()
        if link.table:
            link.table.clear()

    def __repr__(self) -> str:
        size = f"{format_bytes(self.nbytes)} of {format_bytes(self.max_bytes)}"
        return f"<SharedCache of {len(self)} entries, {size}>"

    def __copy__(self) -> SharedCache[_K, _V]:
        return self._fill_copy(type(self).__new__(type(self)), self.__getstate__())

    def __deepcopy__(self, memo: dict[int, Any]) -> SharedCache[_K, _V]:
        twin = memo[id(self)] = type(self).__new__(type(self))
        return self._fill_copy(twin, copy.deepcopy(self.__getstate__(), memo))

    def _fill_copy(self, twin: SharedCache[_K, _V], state: tuple[Any, ...]) -> SharedCache[_K, _V]:
        """Give a blank cache a subclass's attributes, and entries of its own that equal these."""
        twin.__setstate__(state)
        twin._link = self._link.own().duplicate()
        return twin

    def __getstate__(self) -> tuple[Any, ...]:
        """Return plain values that say where the cache is, without its entries.

        Users store such pickles, so every later release must be able to read this format.
        """
        link = self._link.handed_on()
        file = link.table.file.reference() if link.table else None
        place = link.name, link.max_bytes, link.rank, file
        return _PICKLE_VERSION, link.given_bytes, vars(self), place

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        if state[0] != _PICKLE_VERSION:
            raise pickle.UnpicklingError(
                f"This SharedCache was pickled in version {state[0]} of its format, and this "
                f"release reads version {_PICKLE_VERSION}. Fix: upgrade safeloader."
            )
        _, given_bytes, attributes, place = state
        self._link = _Link.find(given_bytes, *place) or _Link.create(given_bytes)
        vars(self).update(attributes)  # those of a subclass


def _checked_size(max_bytes: Any) -> int:
    """Return `max_bytes` as an int, or raise if it is not a number of bytes."""
    problem = f"max_bytes must be a number of bytes, 0 or more, and is {reprlib.repr(max_bytes)}"
    message = f"{problem}. Fix: pass 8 * 2**30 for 8 GiB, or leave it out."
    if isinstance(max_bytes, bool) or not isinstance(max_bytes, numbers.Real):
        raise TypeError(message)
    if not 0 <= float(max_bytes) < float("inf") or 0 < float(max_bytes) < 1:
        raise ValueError(message)
    return int(max_bytes)  # type: ignore[call-overload,no-any-return]


# ---- This process's link to a cache ----


class _Held(threading.local):
    """The last value that this thread has set, or has found with `in`.

    A read falls back on this value if the table lacks the key. But once anyone has deleted or
    cleared something, the value may be out of date. From then on it serves only `cache[key]`, and
    only if this thread's last `in` was for that key, since that read has been promised to work.
    """

    key: bytes | None = None
    value: Value | None = None
    removals = 0  # the table's count of removals when the value was kept
    asked: bytes | None = None  # the key of the last `in`

    def keep(self, key: bytes, value: Value, removals: int) -> None:
        self.key = None  # so that an interrupt cannot leave a key with another key's value
        self.value, self.removals = value, removals
        self.key = key

    def forget(self) -> None:
        self.key = self.value = None


_links: weakref.WeakValueDictionary[bytes, _Link] = weakref.WeakValueDictionary()  # by name
# After `keep_writes_private`: the entries that have been set, by their cache's name and their key.
_private: contextvars.ContextVar[dict[tuple[bytes, bytes], Value] | None]
_private = contextvars.ContextVar("private entries", default=None)


def keep_writes_private() -> None:
    """Hide from other contexts and processes whatever this context sets in any cache from now on.

    `verify=` and a probe have two processes make the same samples. If either could take the other's
    samples from a cache, they would always agree.
    """
    _private.set({})


class _Link:
    """This process's connection to one cache. Each unpickled `SharedCache` here shares it."""

    def __init__(
        self, name: bytes, table: Table | None, given_bytes: int | None, max_bytes: int
    ) -> None:
        self.name = name
        self.table = table  # None if the system had no room at all, so that the cache is full
        self.given_bytes, self.max_bytes = given_bytes, max_bytes
        self.rank: int | None = None  # the rank that the table belongs to
        self.is_maker = True  # whether this process made the table
        self.held = _Held()
        self.hits = self.misses = 0  # since `take_usage` was last called
        self.classes: set[type] = set()  # keeps alive the classes that values name by a token
        self._copies: list[_Link] = []  # made by `own`; if two threads race, the first counts
        _links[name] = self

    @classmethod
    def create(cls, given_bytes: int | None) -> _Link:
        """Make an empty cache."""
        size = free_memory() // (4 * local_ranks()) if given_bytes is None else given_bytes
        name = os.urandom(NAME_BYTES)
        return cls(name, Table.create(name, size), given_bytes, size)

    @classmethod
    def find(
        cls, given_bytes: int | None, name: bytes, max_bytes: int, rank: int | None, file: Any
    ) -> _Link | None:
        """Return a link to the cache that a pickle describes, or None if that cache has gone."""
        if (link := _links.get(name)) is None:
            found = file and SharedFile.from_reference(file)
            if not (table := found and Table.open(name, found)):
                return None
            link = cls(name, table, given_bytes, max_bytes)
            link.rank, link.is_maker = rank, False
        return link

    def own(self) -> _Link:
        """Return the link that this process should use.

        That is this link, unless the process has a rank and the cache came from outside that rank.
        The first call then copies the entries into a new cache, whose link is used from then on.
        """
        if self.is_maker:
            return self
        if not self._copies and current_rank() not in (None, self.rank):
            self._copies.append(self.duplicate())
        return self._copies[0].own() if self._copies else self

    def duplicate(self) -> _Link:
        """Make a new cache that starts with the entries of this cache."""
        twin = _Link.create(self.given_bytes)
        twin.classes = set(self.classes)
        for key in self.table.keys() if self.table else ():
            if twin.table and (value := self.look_up(key)):
                twin.table.put(key, value.data)
        return twin

    def handed_on(self) -> _Link:
        """Return the link that another process is about to get, with its rank up to date."""
        if (link := self.own()).is_maker:
            link.rank = current_rank()
        return link

    def look_up(self, key: bytes) -> Value | None:
        """Return the value for an encoded key, or None. Private writes are looked at first."""
        if (private := _private.get()) and (self.name, key) in private:
            return private[self.name, key]
        return self.table.get(key, self.held.value) if self.table else None

    def removals(self) -> int:
        """A counter that goes up when any process deletes an entry or clears the cache."""
        return self.table.removals if self.table else 0

    def size(self) -> tuple[int, bool]:
        """Return the bytes in use, and whether the cache is full."""
        return (self.table.nbytes, self.table.is_full) if self.table else (0, True)

    def count(self, is_hit: bool) -> None:
        if is_hit:
            self.hits += 1
        else:
            self.misses += 1

    def missing(self, key: object) -> KeyError:
        """Return the `KeyError` for a missing key. If the cache is full, its cause says so."""
        error = KeyError(key)
        if self.size()[1]:
            error.__cause__ = LookupError(
                "This SharedCache is full, so a key that was set may not have been stored. Fix: "
                "read each key straight after you set it, or raise max_bytes."
            )
        return error


def _live_links() -> list[_Link]:
    return [link for reference in _links.valuerefs() if (link := reference())]


@forks.before_fork
def _settle_ranks() -> None:
    """Have a rank copy its caches before it forks, or each forked worker would copy them."""
    for link in _live_links():
        link.handed_on()


@forks.in_child
def _note_inherited() -> None:
    """In a forked child, record that every cache was made by another process."""
    for link in _live_links():
        link.is_maker = False


def take_usage() -> CacheUsage:
    """Return how this process has used each cache since the last call, for a loader's `Stats`."""
    usage: CacheUsage = ()
    if _links:
        for link in _live_links():
            if link.hits or link.misses:
                usage += ((link.name, link.hits, link.misses, *link.size()),)
                link.hits = link.misses = 0
    return usage


# ---- Keys ----


def _encode_key(key: object) -> bytes:
    """Return bytes that are equal for keys that are equal, such as 3, 3.0 and `np.int64(3)`."""
    if type(key) is int:
        return b"i%x" % key
    try:
        return _encode_part(key)
    except _BadKey as error:
        (part,) = error.args
    fix = "use a number, a string, bytes, a path or a tuple of those, such as the sample's index"
    if isinstance(part, torch.Tensor | np.ndarray | list):
        fix = "use int(index) for one number, or a tuple for several"
    is_nan = isinstance(part, numbers.Number) and part != part
    what = "NaN equals no key" if is_nan else f"its type is {type(part).__name__}"
    if part is not key:
        what = f"it holds {reprlib.repr(part)}, and {what}"
    raise TypeError(
        f"{reprlib.repr(key)} cannot be a key of a SharedCache{_where()}: {what}. Fix: {fix}."
    )


class _BadKey(Exception):
    """A key cannot be encoded. The exception's argument is the part of the key that is at fault."""


def _encode_part(key: Any) -> bytes:
    """Encode a key, or a member of a tuple key, as a letter for its kind followed by its value.

    Equal keys give equal bytes: 255 and 255.0 are both `b"iff"`.
    """
    if isinstance(key, str):
        return b"s" + str.encode(key, "utf-8", "surrogatepass")
    if isinstance(key, bytes):
        return b"b" + memoryview(key)
    if isinstance(key, tuple):
        return b"t" + b"".join(b"%d:%b" % (len(part), part) for part in map(_encode_part, key))
    if isinstance(key, pathlib.PureWindowsPath):  # these are equal whatever their case
        return b"w" + _encode_part(str(key).lower())
    if isinstance(key, pathlib.PurePath):
        return b"p" + _encode_part(str(key))
    if isinstance(key, numbers.Integral | np.bool_) and not isinstance(key, np.timedelta64):
        return b"i%x" % int(key)
    if isinstance(key, complex | np.complexfloating) and key == key:
        return b"c" + _encode_part((key.real, key.imag)) if key.imag else _encode_part(key.real)
    if isinstance(key, float | np.floating | fractions.Fraction | decimal.Decimal) and key == key:
        if key in (float("inf"), float("-inf")):
            return b"f" + str(float(key)).encode()
        top, bottom = key.as_integer_ratio()
        return b"i%x" % top if bottom == 1 else b"r%x/%x" % (top, bottom)
    raise _BadKey(key)


def _decode_key(data: bytes) -> Any:
    """Turn bytes back into a key, in the plainest type that is equal: 3.0 comes back as 3."""
    kind, rest = data[:1], data[1:]
    match kind:
        case b"i":
            return int(rest, 16)
        case b"s":
            return rest.decode("utf-8", "surrogatepass")
        case b"b":
            return rest
        case b"f":
            return float(rest)
        case b"c":
            return complex(*_decode_key(rest))
        case b"r":
            ratio = fractions.Fraction(*(int(part, 16) for part in rest.split(b"/")))
            return float(ratio) if abs(ratio) < 1 << 53 and float(ratio) == ratio else ratio
        case b"p" | b"w":
            if (kind == b"w") == (os.name == "nt"):
                return pathlib.Path(_decode_key(rest))
            foreign = pathlib.PureWindowsPath if kind == b"w" else pathlib.PurePosixPath
            return foreign(_decode_key(rest))
    parts = []
    while rest:
        size, _, rest = rest.partition(b":")
        parts.append(_decode_key(rest[: int(size)]))
        rest = rest[int(size) :]
    return tuple(parts)


def _where() -> str:
    line = user_line()
    return f", at {line}" if line else ""


# ---- Values ----

_ATOMS = frozenset({str, bytes, int, float, bool, type(None)})
# Every process can import these packages, and none of them is ever sent by value.
_EVERYWHERE = sys.stdlib_module_names | {"cloudpickle", "numpy", "safeloader", "torch"}


def _encode_value(key: object, value: object, classes: set[type]) -> bytes:
    """Pickle a value. `key` is for the error message, and `classes` is passed on to `_refer`."""
    is_plain_array = type(value) is np.ndarray and value.flags.carray and not value.dtype.hasobject
    if is_plain_array or type(value) in _ATOMS:  # the usual values, which need no rule of ours
        return pickle.dumps(value, 5)
    try:
        return _ValuePickler(functools.partial(_refer, classes, True)).dumps(value)
    except (pickle.PicklingError, TypeError, AttributeError, ValueError, RuntimeError) as error:
        raise pickle.PicklingError(
            f"The {type(value).__name__} for the key {reprlib.repr(key)} cannot be stored in a "
            f"SharedCache{_where()}: {error}. Fix: store plain data in host memory, such as the "
            "pixels in place of an open file."
        ) from error


def _decode_value(key: object, data: bytes) -> Any:
    try:
        return pickle.loads(data)
    except (ImportError, AttributeError) as error:
        raise pickle.UnpicklingError(
            f"The value for the key {reprlib.repr(key)} of a SharedCache cannot be read in this "
            f"process{_where()}: {error}. Fix: define its class at the top level of a module."
        ) from error


class _ValuePickler(BatchPickler):
    """Pickles what a batch may hold, but with the bytes of tensors and arrays in the pickle."""

    def _tensor(self, tensor: torch.Tensor) -> Any:
        if not (tensor.is_cpu or tensor.is_meta):  # no worker could read it
            raise pickle.PicklingError(f"it holds a tensor on {tensor.device}")
        return super()._tensor(tensor)

    def _gap(self, array: Any) -> Any:
        """Put a tensor's or an array's bytes into the pickle, where a batch would use a slot."""
        if type(array) is np.ndarray:  # a read-only array would come back read-only
            return (array if array.flags.writeable else array.copy("K")).__reduce_ex__(5)
        dense = array if array.is_contiguous() else array.clone()  # without a view's holes
        data = bytearray(bytes_at(dense.data_ptr(), dense.nbytes))
        return _tensor, (data, dense.dtype, tuple(dense.shape), dense.stride())


def _tensor(data: bytearray, dtype: torch.dtype, *layout: tuple[int, ...]) -> torch.Tensor:
    """Rebuild a tensor. It is cloned, since a tensor made by `frombuffer` cannot be resized."""
    return torch.frombuffer(data, dtype=dtype).as_strided(*layout).clone()  # type: ignore[arg-type]


def _refer(classes: set[type], may_copy: bool, definition: Any) -> Any:
    """Reduce a class or function so that each process finds its own, or return None to copy it.

    The writer does not know who will read a value. So the pickle gives every way that there is to
    find the definition, and `_definition` tries them in turn.
    """
    module, name = getattr(definition, "__module__", None) or "", definition.__qualname__
    token = tokens.by_copy.get(id(definition))
    has_name = False
    with contextlib.suppress(KeyError, AttributeError):
        has_name = operator.attrgetter(name)(sys.modules[module]) is definition
    if module.partition(".")[0] in _EVERYWHERE and (has_name or module == "builtins"):
        return None
    pickled = None
    if token is None and not has_name:  # a lambda, or something that is local to a function
        if not (isinstance(definition, type) and may_copy):
            return None
        classes.add(definition)  # a token holds only for as long as its class lives
        pickled = TokenPickler(functools.partial(_refer, classes, False)).dumps(definition)
    return _definition, (token or tokens.issue(definition), module, name, pickled)


def _definition(token: int, module: str, name: str, pickled: bytes | None) -> Any:
    """Find a class or function by its token, or else load its copy, or else import it."""
    with contextlib.suppress(KeyError):
        if (found := tokens.resolve(token)).__qualname__ == name:
            return found
    if pickled is not None:
        return pickle.loads(pickled)
    return operator.attrgetter(name)(importlib.import_module(module))
