"""`SharedCache` is a mapping that the trainer and all its workers fill and read.

The entries are in a `Table` in shared memory (`_containers/table.py`), which knows only the bytes
that `entries.py` makes of keys and values. This file takes the table to other processes:

    SharedCache --> _Link: one in each process --> Table: one for all processes

**Reaching another process.** A forked process inherits the table. A pickle holds the table's random
token and a reference to its file, and never the entries. So pickling is cheap and changes nothing,
and two caches never pickle alike. Unpickling looks for a link with that token in this process, and
then for the file. If both have gone, it makes an empty cache.

**Reading back.** `if key not in cache: cache[key] = ...` is followed by `cache[key]`, which must
not fail. But the value may not have fitted, or another process may have removed it in between. So
each thread keeps the last value that it has set, or has found with `in`. `_Held` has the rule.

**Ranks.** A cache that is made before the ranks are spawned or forked reaches all of them. Ranks
often give the same index to different samples, so they must not share it. A process that has got a
cache from outside its own rank therefore takes a copy when it first uses it (`_Link.own`).

**Names.** A name is the user's word that a key means the same in all ranks. When a process that
knows its job uses the cache, it looks for that job's cache of the name (`jobs.py`). If there is
one, the process moves in, and adds the entries that are missing there. If there is none, its own
cache becomes the job's, or a copy does if the cache came from a parent, which may start other jobs.
"""

from __future__ import annotations

import contextlib
import contextvars
import copy
import json
import numbers
import os
import pickle
import reprlib
import threading
import weakref
from collections.abc import Iterator, MutableMapping
from typing import Any, NamedTuple, TypeVar

from torch.utils.data import get_worker_info

from safeloader._containers.entries import decode_key, decode_value, encode_key, encode_value
from safeloader._containers.jobs import Topic, current_job
from safeloader._containers.table import NAME_BYTES, Table, Value
from safeloader._machine.ranks import current_rank, local_ranks
from safeloader._machine.resources import free_memory
from safeloader._transport import forks
from safeloader._transport.backends import uses_proc
from safeloader._transport.memory import SharedFile, format_bytes

_K = TypeVar("_K")
_V = TypeVar("_V")
_PICKLE_VERSION = 1
_NO_DEFAULT = object()

# For each cache that was used: its token, hits, misses, bytes, and whether it is full.
CacheUsage = tuple[tuple[bytes, int, int, int, bool], ...]


class SharedCache(MutableMapping[_K, _V]):
    """A mapping that the main process and all workers fill and read, across epochs and loaders.

    Use it in place of a `dict` to decode each sample only once. Keys are numbers, strings, bytes,
    paths and tuples of those. Values are anything that can be in a batch, and each read gives a new
    copy. Cache what comes before random augmentation, or every epoch will repeat the first.

    A full cache keeps what it has and stores no more. The thread that has just set a key can read
    it back even then. A copy by `copy.copy` or `copy.deepcopy` is a cache of its own, which starts
    with the same entries and has no name. A pickle does not hold the entries.

    Args:
        max_bytes: The most memory that it may take. By default, a quarter of what is free for
            this rank, or with a name, for the machine.
        name: Caches of one name are one cache, for all the ranks of a job on one machine. Give a
            name only if a key means the same sample in every rank. Sharing needs Linux.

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

    def __init__(self, max_bytes: int | None = None, *, name: str | None = None) -> None:
        if name is not None and not (isinstance(name, str) and name):
            raise (ValueError if isinstance(name, str) else TypeError)(
                f"name must be a string that is not empty, and is {reprlib.repr(name)}. "
                'Fix: pass a name such as "train", or leave it out.'
            )
        self._link = _Link.open(None if max_bytes is None else _checked_size(max_bytes), name)

    @property
    def max_bytes(self) -> int:
        """The most memory that the cache may take."""
        return self._link.own().max_bytes

    @property
    def nbytes(self) -> int:
        """The memory that the cache takes now, for its keys, its values and its index."""
        return self._link.own().size()[0]

    def __contains__(self, key: object) -> bool:
        link, encoded = self._link.own(), encode_key(key)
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
        link, encoded = self._link.own(), encode_key(key)
        value, held = link.look_up(encoded), link.held
        if held.key != encoded:  # otherwise, this only finishes a look-up that has been counted
            link.count(value is not None)
        elif value is None and (held.asked == encoded or held.removals == link.removals()):
            value = held.value
        if value is None:
            raise link.missing(key)
        return decode_value(key, value.data)  # type: ignore[no-any-return]

    def get(self, key: _K, default: Any = None) -> Any:
        """Return a copy of the key's value, or `default` if the cache lacks the key."""
        link, encoded = self._link.own(), encode_key(key)
        value, held = link.look_up(encoded), link.held
        link.count(value is not None)
        if value is None and held.key == encoded and held.removals == link.removals():
            value = held.value
        return default if value is None else decode_value(key, value.data)

    def __setitem__(self, key: _K, value: _V) -> None:
        link, encoded = self._link.own(), encode_key(key)
        data, removals = encode_value(key, value, link.classes), link.removals()
        if (private := _private.get()) is not None:
            private[link.token, encoded] = Value(data)
            return
        stored = link.table.put(encoded, data) if link.table else Value(data)
        link.held.keep(encoded, stored, removals)

    def __delitem__(self, key: _K) -> None:
        link, encoded = self._link.own(), encode_key(key)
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
        return map(decode_key, table.keys() if table else ())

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
        place = link.token, link.max_bytes, link.rank, file
        state = _PICKLE_VERSION, link.given_bytes, vars(self), place
        return state if link.name is None else (*state, link.name)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        if state[0] != _PICKLE_VERSION:
            raise pickle.UnpicklingError(
                f"This SharedCache was pickled in version {state[0]} of its format, and this "
                f"release reads version {_PICKLE_VERSION}. Fix: upgrade safeloader."
            )
        given_bytes, attributes, place = state[1:4]
        name = state[4] if len(state) > 4 else None
        self._link = _Link.find(given_bytes, name, *place) or _Link.open(given_bytes, name)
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


_links: weakref.WeakValueDictionary[bytes, _Link] = weakref.WeakValueDictionary()  # by token
# After `keep_writes_private`: the entries that have been set, by their cache's token and their key.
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
        self,
        given_bytes: int | None,
        name: str | None,
        token: bytes,
        max_bytes: int,
        table: Table | None,
    ) -> None:
        self.given_bytes, self.name = given_bytes, name  # the user's arguments
        self.token, self.max_bytes = token, max_bytes
        self.table = table  # None if the system had no room at all, so that the cache is full
        self.rank: int | None = None  # the rank that an unnamed cache belongs to
        self.job: object = None  # the job that a named cache belongs to
        self.is_shared = False  # whether the other ranks of that job can find it
        self.is_maker = True  # whether this process made the table
        self.held = _Held()
        self.hits = self.misses = 0  # since `take_usage` was last called
        self.epochs = 0  # how many epochs of this process's loaders have used the cache
        self.classes: set[type] = set()  # keeps alive the classes that values name by a token
        self._successors: list[_Link] = []  # see `own`; if two threads race, the first counts
        _links[token] = self

    @classmethod
    def open(cls, given_bytes: int | None, name: str | None) -> _Link:
        """Return the cache that has this name in this process or its job, or else an empty one."""
        if name is not None:
            for link in reversed(_live_links()):
                if link.name == name and link.job in (None, current_job()):
                    return link.own()
        sharers = 1 if name is not None and uses_proc() else local_ranks()
        size = free_memory() // (4 * sharers) if given_bytes is None else given_bytes
        return cls.new(given_bytes, name, size).own()

    @classmethod
    def new(cls, given_bytes: int | None, name: str | None, size: int) -> _Link:
        token = os.urandom(NAME_BYTES)
        return cls(given_bytes, name, token, size, Table.create(token, size))

    @classmethod
    def find(
        cls,
        given_bytes: int | None,
        name: str | None,
        token: bytes,
        max_bytes: int,
        rank: int | None,
        file: Any,
    ) -> _Link | None:
        """Return a link to the cache that a pickle or notice describes, or None if it has gone."""
        if (link := _links.get(token)) is None:
            found = file and SharedFile.from_reference(file)
            if not (table := found and Table.open(token, found)):
                return None
            link = cls(given_bytes, name, token, max_bytes, table)
            link.rank, link.is_maker = rank, False
        return link

    def own(self) -> _Link:
        """Return the link that this process should use: this link, or its successor.

        A named cache gets a successor if its job turns out to have a cache of that name already. An
        unnamed cache gets one if it came from outside this process's rank. A worker keeps the cache
        that its trainer has sent.
        """
        if self._successors:
            return self._successors[0].own()
        if self.name is None:
            if not self.is_maker and current_rank() not in (None, self.rank):
                self._successors.append(self.duplicate())
        elif not self.job and (self.is_maker or not get_worker_info()) and (job := current_job()):
            if uses_proc():
                topic = Topic(job, self.name)
                with contextlib.suppress(OSError), topic.turn():  # `sharing_advice` will tell
                    self._join(topic, job)
            self.job = job
        return self._successors[0] if self._successors else self

    def _join(self, topic: Topic, job: object) -> None:
        """Move this cache's entries into the job's cache. If the job has none, begin one."""
        link = next(filter(None, map(self._from_notice, topic.notices())), None)
        if link is None:
            link = self if self.is_maker else self.new(self.given_bytes, self.name, self.max_bytes)
        if link.table and not link.is_shared:
            # Every rank posts a notice, so that the cache can be found whichever rank ends first.
            place = link.token.hex(), link.max_bytes, *link.table.file.address()
            topic.post(json.dumps(place), link)
            link.job, link.is_shared = job, True
        if link is not self:
            self._copy_into(link)
            self._successors.append(link)
            self.table = None

    def _from_notice(self, notice: str) -> _Link | None:
        token, max_bytes, key, size, path = json.loads(notice)
        file = tuple(key), size, path, False
        return self.find(self.given_bytes, self.name, bytes.fromhex(token), max_bytes, None, file)

    def duplicate(self) -> _Link:
        """Make a new cache with no name, which starts with the entries of this cache."""
        twin = _Link.open(self.given_bytes, None)
        self._copy_into(twin)
        return twin

    def _copy_into(self, other: _Link) -> None:
        other.classes |= self.classes
        for key in self.table.keys() if self.table else ():
            if other.table and not other.table.get(key) and (value := self.look_up(key)):
                other.table.put(key, value.data)

    def handed_on(self) -> _Link:
        """Return the link that another process is about to get, with its rank up to date."""
        if (link := self.own()).is_maker:
            link.rank = current_rank()
        return link

    def look_up(self, key: bytes) -> Value | None:
        """Return the value for an encoded key, or None. Private writes are looked at first."""
        if (private := _private.get()) and (self.token, key) in private:
            return private[self.token, key]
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
    """Have a rank copy or join its caches before it forks, or each forked worker would do so."""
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
                usage += ((link.token, link.hits, link.misses, *link.size()),)
                link.hits = link.misses = 0
    return usage


class SharingAdvice(NamedTuple):
    """What `Stats` should say about sharing a cache between ranks."""

    text: str = ""
    only_if_missing: bool = False  # whether it matters only if many look-ups have missed


def sharing_advice(token: bytes) -> SharingAdvice:
    """Note that one more epoch uses this cache, and say why the ranks do not share it."""
    if (link := _links.get(token)) is None or link.is_shared or local_ranks() == 1:
        return SharingAdvice()
    link.epochs += 1
    if link.name is not None:
        reason = (
            "sharing needs Linux, with /proc and memfd"
            if link.job
            else "no launcher has said which job this process belongs to"
        )
        return SharingAdvice(f"The ranks cannot share the cache {link.name!r}: {reason}.")
    fix = (
        "Each rank fills a cache of its own, and keeps missing. Fix: if a key means the same "
        'sample in all ranks, give the cache a name, as in SharedCache(name="train").'
    )
    return SharingAdvice(fix if link.epochs > 1 else "", only_if_missing=True)
