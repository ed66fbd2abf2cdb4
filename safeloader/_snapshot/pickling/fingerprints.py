"""Lets a worker find out whether its own object equals the trainer's, without getting that one."""

from __future__ import annotations

import contextlib
import copyreg
import gc
import hashlib
import marshal
import types
import weakref
from collections.abc import Callable, Container
from typing import Any

import numpy as np
import torch

from safeloader._inspection.graph import ATOMS, captured
from safeloader._inspection.parts import (
    CACHED_FUNCTION,
    attributes_of,
    base_of,
    cache_entries,
    items_of,
    seed_of,
)
from safeloader._interrupts import raise_if_from_handler
from safeloader._snapshot.pickling.instances import hook_owners
from safeloader._snapshot.program import adapters
from safeloader._user_code import namespace_of

_OPAQUE = b"opaque"
Compare = Callable[[int, bytes], bool]  # asks the trainer: takes a key and a fingerprint


class Unsent:
    """In the trainer: the objects with which workers may ask to compare their own."""

    def __init__(self) -> None:
        # The objects that workers get as copies, as `Capture` lists them. A worker's own object
        # holds originals in their place, which a dict with the copies as keys would not find.
        self.records: set[int] = set()
        self.inside: dict[int, tuple[int, int]] = {}
        self._objects: dict[int, Callable[[], Any]] = {}
        self._digests: dict[int, bytes] = {}

    def add(self, obj: object) -> None:
        """Keep an object for `matches`, by a weak reference if it allows one."""
        try:
            self._objects[id(obj)] = weakref.ref(obj)
        except TypeError:
            self._objects[id(obj)] = lambda: obj

    def matches(self, key: int, digest: bytes) -> bool:
        """Whether a worker's object with this fingerprint can stand for the one with this key."""
        if key in self._objects and key not in self._digests:
            others = {x for x, (record, _) in self.inside.items() if record != key}
            self._digests[key] = fingerprint(self._objects[key](), others.union(self.records))
        return self._digests.get(key) == digest


def fingerprint(value: object, copied: Container[int] = (), whole: bool = False) -> bytes:
    """Hash all that a value holds. The result is the same in any process that has an equal value.

    If an object can be neither taken apart nor pickled, as with a file, only its class is hashed.
    With `whole`, the result is then empty. It is also empty if the value cannot be read, or holds
    any of `copied` that is hashed by its identity.
    """
    try:
        return _fingerprint(value, copied, whole)
    except Exception as error:  # such as sets that hold each other, or another thread's change
        raise_if_from_handler(error)
        return b""


def _fingerprint(value: object, copied: Container[int] = (), whole: bool = False) -> bytes:
    digest, pending = hashlib.sha256(), [value]
    seen: dict[int, tuple[int, object]] = {}
    while pending:
        obj = pending.pop()
        if id(obj) in seen:
            digest.update(b"%d" % seen[id(obj)][0])
            continue
        if id(obj) in copied and type(obj).__hash__ is object.__hash__ and obj is not value:
            return b""
        content, parts = _content_and_parts(obj)
        if content is _OPAQUE and whole and type(obj).__module__ != "_thread":
            return b""
        if parts and type(obj) not in (tuple, frozenset):  # equal tuples may be one object, or two
            seen[id(obj)] = len(seen), obj
        digest.update(f"{type(obj).__name__} {len(parts)}".encode())
        digest.update(content)
        pending += parts
    return digest.digest()


def are_equal(first: object, second: object, known: dict[tuple[int, int], Any]) -> bool:
    """Whether two values have the same fingerprint. It stops at the first difference.

    `known` has the pairs that are equal by their ids, and gains those that this call finds to be.
    """
    pending, assumed = [(first, second)], {}
    while pending:
        one, other = pending.pop()
        pair = id(one), id(other)
        if one is not other and pair not in known and pair not in assumed:
            if type(one) is not type(other):
                return False
            try:
                (content, parts), (others, other_parts) = map(_content_and_parts, (one, other))
            except Exception:
                return False
            if len(parts) != len(other_parts) or memoryview(content) != memoryview(others):
                return False
            assumed[pair] = one, other
            pending += zip(parts, other_parts, strict=True)
    known.update(assumed)
    return True


def shows_its_state(obj: object) -> bool:
    """Whether `fingerprint` sees how far this object has come, although it cannot be pickled.

    That holds for a generator, an `itertools` iterator and a hash.
    """
    return type(obj) is types.GeneratorType or type(obj).__module__ == "itertools" or _is_hash(obj)


def _is_hash(obj: object) -> bool:
    return base_of(type(obj)) is None and hasattr(type(obj), "hexdigest")


def _content_and_parts(obj: Any) -> tuple[Any, list[Any]]:
    """The bytes that an object holds itself, and the objects that it refers to."""
    cls = type(obj)
    if cls in ATOMS or cls is complex:
        return marshal.dumps(obj, 2), []  # later versions also tell which objects are shared
    if cls is types.CodeType:
        return obj.co_code, [obj.co_names, obj.co_consts]
    if cls is types.FunctionType and "<" in obj.__qualname__:
        return b"", [obj.__code__, obj.__defaults__, obj.__kwdefaults__, captured(obj)]
    if issubclass(cls, (type, types.FunctionType)):
        return f"{obj.__module__}.{obj.__qualname__}".replace("__mp_main", "__main").encode(), []
    if issubclass(cls, types.ModuleType):
        return str(namespace_of(obj).get("__name__")).strip("_").removeprefix("mp_").encode(), []
    if cls is types.GeneratorType:
        frame = obj.gi_frame
        place = [frame.f_lasti, obj.gi_yieldfrom, *frame.f_locals.values()] if frame else []
        return obj.__qualname__.encode(), place
    if _is_hash(obj):
        return obj.digest(*[32] * (not obj.digest_size)), []
    if cls.__module__ == "itertools":  # the text of a `count` or a `repeat` has its position
        return repr(obj).partition(" object at ")[0].encode(), gc.get_referents(obj)
    if cls is CACHED_FUNCTION:
        return b"", [obj.__wrapped__, *cache_entries(obj)]
    is_strided = issubclass(cls, torch.Tensor) and obj.layout is torch.strided
    if is_strided and not (obj.is_meta or obj.is_nested):
        flat = obj.detach().as_subclass(torch.Tensor).cpu().contiguous().reshape(-1)
        facts = [str(obj.dtype), tuple(obj.shape), obj.requires_grad, namespace_of(obj)]
        return flat.view(torch.uint8).numpy(), facts
    if cls in (np.ndarray, np.memmap):
        if obj.dtype.hasobject:
            return b"", [obj.shape, obj.tolist()]
        return np.ascontiguousarray(obj).reshape(-1).view(np.uint8), [str(obj.dtype), obj.shape]
    base = base_of(cls)
    reduce = adapters.reducer_for(cls) or copyreg.dispatch_table.get(cls)
    if base is None or reduce or hook_owners(cls):
        # The hook leaves out caches, which differ between processes, but it may miss an attribute.
        public = {name: x for name, x in namespace_of(obj).items() if str(name)[:1] != "_"}
        with contextlib.suppress(Exception):
            reduction: Any = reduce(obj) if reduce else obj.__reduce_ex__(4)
            listed = [[*(x or ())] for x in reduction[3:5]] if type(reduction) is tuple else []
            return b"", [reduction[:3] if type(reduction) is tuple else reduction, *listed, public]
        if base is None:
            return _OPAQUE, [public]
    parts = [*seed_of(obj, base), *items_of(obj)]
    if base in (set, frozenset):  # their order depends on the process's hash seed
        parts = sorted(map(_fingerprint, parts))
    attributes = attributes_of(obj)
    parts += [*attributes, *attributes.values()]
    return (marshal.dumps(parts, 2), []) if ATOMS.issuperset(map(type, parts)) else (b"", parts)
