"""What safeloader's own pickler can send."""

from __future__ import annotations

import pickle
import types
from typing import Any

import torch

from safeloader._check.paths import Edge, Step, Variable
from safeloader._check.picklers import ATOMS, Reduction, Rules, Sink, class_attribute
from safeloader._inspect.places import namespace_of
from safeloader._payload.pickler import Packer
from safeloader._state.bindings import Binding
from safeloader._state.modules import ModuleIndex, ModuleInfo
from safeloader._state.rebuild import layers
from safeloader._state.script import choose_script


class ShippingRules(Rules):
    def __init__(self, import_script: bool | None, *, refuse_devices: bool = False) -> None:
        super().__init__()
        self._import_script = import_script
        self._refuse_devices = refuse_devices

    def again(self) -> Rules:
        return ShippingRules(self._import_script, refuse_devices=self._refuse_devices)

    def pickler(self) -> pickle.Pickler:
        packer: pickle.Pickler = Packer(Sink(), ModuleIndex(choose_script(self._import_script)[0]))
        return packer

    def object_to(self, obj: Any, reduction: Reduction) -> None:
        refused = self._refuse_devices and issubclass(type(obj), torch.Tensor)
        if refused and not (obj.is_cpu or obj.is_meta):
            raise pickle.PicklingError("the tensor is not on the host")

    def bindings(self, obj: object, state: Any) -> list[Edge] | None:
        if type(state) is not list or not state or not issubclass(type(state[0]), Binding):
            return None
        # Its own names go first, so that a value gets the path that leads through `obj`.
        own_first = sorted(state, key=lambda binding: not _belongs_to(obj, binding))
        return [
            (Step.BINDING, _variable(obj, binding), binding.value)
            for binding in own_first
            if type(binding.value) not in ATOMS
        ]


def _belongs_to(obj: Any, binding: Binding) -> bool:
    if not isinstance(binding.owner, ModuleInfo):
        return binding.owner is obj
    if type(obj) is types.FunctionType:
        return obj.__globals__ is binding.owner.namespace
    return issubclass(type(obj), types.ModuleType) and vars(obj) is binding.owner.namespace


def _variable(obj: Any, binding: Binding) -> Variable:
    """One definition can bring along the members of another, which get a path of their own."""
    owner, name = binding.owner, str(binding.name)
    own = _belongs_to(obj, binding)
    if isinstance(owner, ModuleInfo):
        reader = obj if own and type(obj) is types.FunctionType else None
        suffix = f".__globals__[{name!r}]" if reader else f".{name}"
        start = None if own else owner.name
        return Variable(reader, name, "global", suffix, start, owner.namespace.get("__file__"))
    start = None if own else getattr(owner, "__qualname__", "")
    if binding.kind == "closure":
        position = owner.__code__.co_freevars.index(name)
        suffix = f".__closure__[{position}].cell_contents"
        return Variable(owner, name, "captured variable", suffix, start)
    if binding.kind == "import" and name == "__bases__":
        return Variable(owner, name, "", f".__mro__[{owner.__mro__.index(binding.value)}]", start)
    if owner is None:
        return _by_name(obj, binding.value, name)
    if not issubclass(type(owner), type):
        role = "default" if binding.kind == "default" else "attribute"
        return Variable(owner, name, role, f".{name}", start)
    cls = type(binding.value)
    is_descriptor = cls is not types.FunctionType and class_attribute(cls, "__get__") is not None
    suffix = f".__dict__[{name!r}]" if is_descriptor else f".{name}"
    return Variable(owner, name, "class attribute", suffix, start)


def _by_name(obj: object, definition: Any, name: str) -> Variable:
    """A definition that no variable holds: a subclass, or a function under its decorators."""
    if type(definition) is not types.FunctionType:
        return Variable(None, name, "", name, "")
    for depth, layer in enumerate(layers(obj) if "__wrapped__" in namespace_of(obj) else ()):
        if layer is definition:
            return Variable(None, name, "", ".__wrapped__" * depth)
    return Variable(None, name, "", f"{name}.__wrapped__", "")
