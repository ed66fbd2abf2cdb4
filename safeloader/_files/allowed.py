"""The classes and functions that a pickle may name without trust, and what it may pass them.

torch's `weights_only` reader supplies the list of what a tensor needs.
"""

from __future__ import annotations

import argparse
import builtins
import collections
import datetime
import functools
import os
import pathlib
import zoneinfo
from typing import Any

import torch

from safeloader._files import arrays
from safeloader._files.problems import Refused
from safeloader._torch import unpickler
from safeloader._torch.serialization import registered_globals, tensor_globals

WITH_ATTRIBUTES = (collections.OrderedDict, argparse.Namespace)

# Python cannot make a concrete path of another system, so that one becomes a pure path.
PATHS = {
    f"{module}.{name}": cls
    for module in ("pathlib", "pathlib._local")  # the second is Python 3.13's
    for name, cls in {
        "PosixPath": pathlib.PurePosixPath if os.name == "nt" else pathlib.PosixPath,
        "WindowsPath": pathlib.WindowsPath if os.name == "nt" else pathlib.PureWindowsPath,
        "PurePosixPath": pathlib.PurePosixPath,
        "PureWindowsPath": pathlib.PureWindowsPath,
    }.items()
}

_BUILT_IN = "bool bytes dict Ellipsis float frozenset int list object range slice str tuple"
_TIMES = "date datetime time timedelta timezone"
_GETATTR, _ZONE = "builtins.getattr", "zoneinfo.ZoneInfo"
_COLLECTIONS = (
    *(list, tuple, set, frozenset, dict, torch.Size),
    *(collections.OrderedDict, collections.Counter, collections.deque),
)
# These copy their first argument. Given a number or a range, they would fill the memory.
_SOURCES: dict[type, tuple[type, ...]] = {
    **dict.fromkeys(_COLLECTIONS, (list, tuple, set, frozenset, dict)),
    **dict.fromkeys((bytes, bytearray), (bytes, bytearray, str, list)),
    str: (bytes, str, int, float),
}


class Allowed:
    """The fixed list, and what is registered with `torch.serialization` at the moment."""

    @functools.cached_property
    def _registered(self) -> dict[str, Any]:
        return registered_globals()

    def find(self, name: str) -> Any:
        """The global of this full name. Raises Refused if it needs trust."""
        for table in (_always_allowed(), self._registered, {_GETATTR: _zone_constructor}):
            if name in table:
                return table[name]
        raise Refused([name])

    def refused(self, names: list[str]) -> list[str]:
        """Those among the names in one pickle that need trust."""
        known = {*_always_allowed(), *self._registered, *([_GETATTR] if _ZONE in names else [])}
        return [name for name in names if name not in known]

    def is_registered(self, cls: type) -> bool:
        return any(cls is each for each in self._registered.values())


def check_call(function: object, args: object) -> None:
    """Raise TypeError for a call that no pickler writes and that could run without end."""
    if not isinstance(args, tuple):
        raise TypeError(f"the arguments of a call are a {type(args).__name__}")
    if function is unpickler.reconstruct and args[1] is not object:
        function, args = args[1], args[2:]  # it calls that base class
    sources = _SOURCES.get(function) if type(function) is type else None
    if args and sources and not isinstance(args[0], sources):
        raise TypeError(f"{function} cannot be made from a {type(args[0]).__name__}")


def _zone_constructor(owner: object, name: object) -> Any:
    """Stands in for `getattr`, through which a time zone's pickle finds its constructor."""
    if owner is not zoneinfo.ZoneInfo or name != unpickler.ZONE_CONSTRUCTOR:
        raise Refused([_GETATTR])
    return lambda key, cached: zoneinfo.ZoneInfo(key)


@functools.cache
def _always_allowed() -> dict[str, Any]:
    return {
        **tensor_globals(),
        **arrays.GLOBALS,
        **{f"builtins.{name}": getattr(builtins, name) for name in _BUILT_IN.split()},
        **{f"datetime.{name}": getattr(datetime, name) for name in _TIMES.split()},
        "argparse.Namespace": argparse.Namespace,
        "collections.defaultdict": collections.defaultdict,
        "collections.deque": collections.deque,
        "torch.torch_version.TorchVersion": torch.torch_version.TorchVersion,
        unpickler.RECONSTRUCTOR: unpickler.reconstruct,
        _ZONE: zoneinfo.ZoneInfo,
    }
