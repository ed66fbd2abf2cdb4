"""Finds the functions and methods of libraries that the user has replaced, or has mocked."""

from __future__ import annotations

import itertools
import operator
import sys
import types
from collections.abc import Callable
from typing import Any

from safeloader._inspection.ownership import is_mock
from safeloader._inspection.parts import written_in_python
from safeloader._snapshot.program.modules import WRAPPERS
from safeloader._snapshot.state.places import PER_PROCESS, Place, is_library, members, module_name
from safeloader._user_code import namespace_of, user_modules

_NEVER_PATCHED = tuple(x for x in PER_PROCESS if not x.startswith(("os.", "torch.", "linecache.")))
# torch's compiler holds half of all the names in a process, and makes no samples.
_NEVER_PATCHED += (
    *("torch._dynamo.", "torch._inductor.", "torch._functorch.", "torch._export.", "torch._refs."),
    *("torch._decomp.", "torch._higher_order_ops.", "torch.fx.", "torch.onnx.", "torch.ao."),
    *("torch.distributed.tensor.", "torchgen.", "triton.", "sympy.", "mpmath."),
    *("torch._C.", "torch._subclasses.", "torch.export.", "cuda."),
)


class _Patches:
    """Finds the user's functions and mocks in all of the libraries' modules and classes.

    There are a hundred thousand names and more. So their values are listed by C code, and only a
    module or class whose list differs from the last call's is searched again.
    """

    def __init__(self) -> None:
        self._modules: set[str] = set()
        self._owners: dict[int, Any] = {}
        self._views: list[Any] = []
        self._before: list[Any] = []
        self._found: dict[int, list[Place]] = {}

    def current(self) -> tuple[list[Place], set[int]]:
        """The patched places, and the ids of the modules and classes that have changed at all."""
        for name in sys.modules.keys() - self._modules:
            self._modules.add(name)
            if is_library(name) and not f"{name}.".startswith(_NEVER_PATCHED):
                self._add(sys.modules.get(name))
        # Each list is dropped at once, while its objects are still in the processor's cache.
        now = map(list, self._views)
        # Lists compare their items by identity first, so only a new value's `__eq__` runs. It may
        # raise, and then every owner is searched.
        try:
            differ = map(operator.ne, now, self._before)
            positions = [*itertools.compress(itertools.count(), differ)]
        except Exception:
            positions = [*range(len(self._views))]
        is_patch, owners = _patch_test(), [*self._owners.values()]
        for at in positions:
            values, owner = [*self._views[at]], owners[at]
            found = [Place(owner, x) for x, value in [*members(owner).items()] if is_patch(value)]
            self._found.pop(id(owner), None)
            if found := [place for place in found if place.is_addressable()]:
                self._found[id(owner)] = found
            self._before[at] = values
        patched = [place for places in self._found.values() for place in places]
        return patched, {id(owners[at]) for at in positions}

    def _add(self, module: object) -> None:
        """Begin to watch a library's module, and the library's own Python classes in it."""
        classes = [x for x in [*namespace_of(module).values()] if issubclass(type(x), type)]
        name = module_name(module).partition(".")[0].lstrip("_")
        own = [x for x in classes if str(x.__module__).lstrip("_").startswith(name)]
        for owner in [module, *filter(written_in_python, own)]:
            is_holder = issubclass(type(owner), (type, types.ModuleType))
            if is_holder and id(owner) not in self._owners:
                self._before.append(None)
                self._views.append(members(owner).values())
                self._owners[id(owner)] = owner


def _patch_test() -> Callable[[Any], bool]:
    """Make a test of whether a value is a mock, or a callable that the user wrote."""
    users = {"__main__", *(namespace_of(module).get("__name__") for module in user_modules())}

    def is_patch(value: Any) -> bool:
        cls = type(value)
        if cls is types.FunctionType:
            if value.__globals__.get("__name__") in users:
                return True
            own = value.__dict__
            return bool(own) and any(is_patch(own[x]) for x in ("__wrapped__", "mock") if x in own)
        if cls in WRAPPERS:
            return is_patch(getattr(value, WRAPPERS[cls]))
        module = value.__module__ if cls is type else cls.__module__
        if module == "unittest.mock":
            return is_mock(cls)
        return type(module) is str and module in users and callable(value)

    return is_patch


current = _Patches().current
