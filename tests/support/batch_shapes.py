"""Batches that hold their tensors in every kind of place."""

import collections
import dataclasses
import types
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch


class Pair(NamedTuple):
    x: object
    name: str


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: object
    derived: int = dataclasses.field(init=False, default=3)


class Tagged(tuple):
    def __new__(cls, x, tag):
        self = super().__new__(cls, [x])
        self.tag = tag
        return self


class AttrDict(dict):
    __getattr__ = dict.__getitem__


class Mirrored(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class ReadOnly(Mapping):
    def __init__(self, key, value):
        self._items = {key: value}

    def __getitem__(self, key):
        return self._items[key]

    def __iter__(self):
        return iter(self._items)

    def __len__(self):
        return 1


class Single(Sequence):
    def __init__(self, item):
        self.item = item

    def __getitem__(self, index):
        return [self.item][index]

    def __len__(self):
        return 1


class Forwarding:
    def __init__(self, x):
        self.inner = types.SimpleNamespace(x=x)

    def __getattr__(self, name):
        return getattr(self.inner, name)


class PinsItself:
    def __init__(self, x):
        self.x = x

    def pin_memory(self):
        self.x = self.x.pin_memory()
        return self


class MovesInPlace:
    def __init__(self, x):
        self.x, self.lengths = x, torch.ones(1)

    def to(self, where):
        self.x = self.x.to(where)


class MovesAndPins(PinsItself):
    def to(self, device, non_blocking=False):
        return MovesAndPins(self.x.to(device=device, non_blocking=non_blocking))


class Image(torch.Tensor):
    pass


def boxed(x):
    array = np.empty(1, object)
    array[0] = x
    return array


def with_mask(x):
    image = torch.ones(1).as_subclass(Image)
    image.mask = x
    return image


# By name: how to put a tensor in, and how to get it out.
SHAPES = {
    "nested": (lambda x: {"a": [(x, "text")], "n": 1}, lambda b: b["a"][0][0]),
    "named tuple": (lambda x: Pair(x, "a"), lambda b: b.x),
    "tuple subclass": (lambda x: Tagged(x, "t"), lambda b: b.tag and b[0]),
    "struct sequence": (lambda x: torch.return_types.max([x, x]), lambda b: b.values),
    "dataclass": (Frozen, lambda b: b.derived and b.x),
    "ordered dict": (lambda x: collections.OrderedDict(x=x), lambda b: b["x"]),
    "default dict": (lambda x: collections.defaultdict(list, x=x), lambda b: b["y"] or b["x"]),
    "user dict": (lambda x: collections.UserDict(x=x), lambda b: b["x"]),
    "attribute dict": (lambda x: AttrDict(x=x), lambda b: b.x),
    "mirrored dict": (lambda x: Mirrored(x=x), lambda b: b.x),
    "read-only mapping": (lambda x: ReadOnly("x", x), lambda b: b["x"]),
    "mapping proxy": (lambda x: types.MappingProxyType({"x": x}), lambda b: b["x"]),
    "sequence": (Single, lambda b: b[0]),
    "deque": (lambda x: collections.deque([x], maxlen=2), lambda b: b[0]),
    "set": (lambda x: {x}, lambda b: next(iter(b))),
    "object array": (boxed, lambda b: b[0]),
    "namespace": (lambda x: types.SimpleNamespace(x=x), lambda b: b.x),
    "forwarding": (Forwarding, lambda b: b.x),
    "own pin_memory": (PinsItself, lambda b: b.x),
    "own to": (MovesInPlace, lambda b: b.x),
    "own to and pin_memory": (MovesAndPins, lambda b: b.x),
    "packed": (lambda x: torch.nn.utils.rnn.pack_sequence([x]), lambda b: b.data),
    "tensor attribute": (with_mask, lambda b: b.mask),
}
