"""Runs safeloader's own pickler for a check, and finds the causes when it fails.

This is the only file of the package that knows how `_snapshot` packs an object: its payloads, its
packer, its bindings and its choice of script. The other files get a `Packed`, or a list of causes.

safeloader's pickler differs from plain pickle in two ways that matter to a check. It sends the
trainer's state too, so an offender may be a global that no attribute leads to. And it
may leave behind an attribute that worker code does not read, so such an attribute is no offender.
"""

from __future__ import annotations

import pickle
import types
from collections.abc import Callable, Container, Hashable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from safeloader._check.picklers import (
    Reduction,
    Refusal,
    Rules,
    Sink,
    dump_past_refusals,
    refuse_device,
)
from safeloader._inspection.graph import ATOMS, Edge, Step, Variable, class_attribute
from safeloader._interrupts import raise_if_from_handler
from safeloader._snapshot.handles.spawning import as_if_spawning
from safeloader._snapshot.pickling.definitions import Binding
from safeloader._snapshot.pickling.packer import Packer
from safeloader._snapshot.pickling.payload import Payload
from safeloader._snapshot.pickling.pickler import Hints, attribute_filter, pack
from safeloader._snapshot.pickling.training import AttributeFilter, AttributeHints
from safeloader._snapshot.program.modules import ModuleIndex, ModuleInfo
from safeloader._snapshot.program.script import choose_script

if TYPE_CHECKING:
    from safeloader._check.causes import Cause

__all__ = ["Packed", "Packing", "Payload", "device_causes", "packing_causes", "script_defines"]


class LeftAttribute(NamedTuple):
    """An attribute that stays in the trainer, because no code that workers run reads it."""

    path: str
    reason: str
    owner: object
    name: str
    value: object


class Packed(NamedTuple):
    """A payload, and what a check needs to know about it."""

    payload: Payload
    carried: set[Hashable]  # a mark for each sort of thing in it that plain pickle may refuse
    left_behind: list[LeftAttribute]
    plain_arrays: list[object]  # the arrays and tensors that any pickler can send
    skipped: list[object]  # the instances beyond `most_instances`, which were not looked at
    has_device_tensors: bool


class Packing:
    """Packs one loader's objects, and keeps hints from each packing that speed up the next."""

    def __init__(self) -> None:
        self._hints = Hints()

    def attempt(
        self,
        parts: Mapping[str, object],
        import_script: bool | None,
        *,
        copy_devices: bool = False,
        most_instances: int | None = None,
        leave_attributes: bool = False,
        with_state: bool = True,
        goes_on: bool = False,
    ) -> Packed | list[Cause]:
        """Pack the parts. If that fails, return its causes, of which there is at least one.

        The options are those of `_snapshot.pickling.pickler.pack`.
        """
        try:
            payload = pack(
                parts,
                import_script=import_script,
                copy_devices=copy_devices,
                most_instances=most_instances,
                leave_attributes=leave_attributes,
                with_state=with_state,
                goes_on=goes_on,
                hints=self._hints,
            )
        except Exception as error:
            raise_if_from_handler(error)
            return _explain(present(parts), import_script, leave_attributes, Refusal.of(error))
        left = [LeftAttribute(*each) for each in payload.left_behind]
        arrays = payload.arrays
        return Packed(
            payload, payload.carried, left, arrays.plain, payload.skipped, arrays.met_device
        )


def present(parts: Mapping[str, object]) -> dict[str, object]:
    """Drop the parts that are None, so that a report does not list them as checked."""
    return {name: part for name, part in parts.items() if part is not None}


def packing_causes(roots: Mapping[str, object], import_script: bool | None) -> list[Cause]:
    """Find what safeloader's pickler could not send if it had to send every attribute.

    The result includes each global and class attribute that worker code reads but that cannot be
    pickled, for which workers would get only a stand-in.
    """
    result = Packing().attempt(dict(roots), import_script)
    if not isinstance(result, Packed):
        return result
    unsent = result.payload.unsent
    if not any(is_lacking for _, is_lacking in unsent):
        return []
    from safeloader._check.causes import find_causes

    rules = PackerRules(import_script, None, read=result.payload.read)
    return find_causes(roots, rules, [obj for obj, is_lacking in unsent if not is_lacking])


def device_causes(roots: Mapping[str, object], import_script: bool | None) -> list[Cause]:
    """Find the tensors on a device among all that safeloader would send.

    That includes tensors in closures and globals, where plain pickle does not look.
    """
    from safeloader._check.causes import find_causes

    attributes = _settled_filter(roots, import_script)
    result = Packing().attempt(dict(roots), import_script, leave_attributes=True)
    read, unsent = (
        (result.payload.read, result.payload.unsent) if isinstance(result, Packed) else ((), ())
    )
    rules = PackerRules(import_script, attributes, refuse_devices=True, read=read)
    return find_causes(roots, rules, [obj for obj, _ in unsent])


def script_defines() -> Callable[[str], bool] | None:
    """Return a function that tells whether importing the main script defines a given name.

    The result is None if there is no script to import: in a notebook, or without a main guard.
    """
    script, refusal = choose_script(None)
    if refusal:  # safeloader would not run this script's top level again, but torch would
        script, _ = choose_script(True)
    return script.defines if script else None


def _explain(
    roots: Mapping[str, object], import_script: bool | None, leave_attributes: bool, error: Refusal
) -> list[Cause]:
    """Find the causes of a failed packing. If the walk finds none, blame the first root."""
    from safeloader._check.causes import find_causes, unexplained

    attributes = _settled_filter(roots, import_script) if leave_attributes else None
    causes = find_causes(roots, PackerRules(import_script, attributes))
    return causes or [unexplained(*next(iter(roots.items())), error)]


def _settled_filter(roots: Mapping[str, object], import_script: bool | None) -> AttributeFilter:
    """Make the filter that decides which attributes stay behind, from all the code that is sent.

    A filter learns which attributes are read from the code that a dump meets. A failed dump has not
    met the code beyond its failure. So this dumps the roots with each refused object left out, and
    repeats that until the filter learns nothing more.
    """
    attributes = attribute_filter(roots, choose_script(import_script)[0], AttributeHints())
    attributes.thorough = True
    while True:
        attributes.left = []
        as_if_spawning(dump_past_refusals, dict(roots), PackerRules(import_script, attributes))
        if not attributes.reconsider():
            return attributes


class PackerRules(Rules):
    """How safeloader's pickler treats objects.

    Args:
        import_script: The loader's argument of that name.
        attributes: Decides which attributes stay behind. With None, all are sent.
        refuse_devices: Whether to refuse the device tensors that it would copy to the host.
        read: The ids of the globals and class attributes to follow.
    """

    def __init__(
        self,
        import_script: bool | None,
        attributes: AttributeFilter | None,
        refuse_devices: bool = False,
        read: Container[int] = (),
    ) -> None:
        super().__init__()
        self._import_script = import_script
        self._attributes = attributes
        self._refuse_devices = refuse_devices
        self._read = read

    def new_pickler(self) -> pickle.Pickler:
        modules = ModuleIndex(choose_script(self._import_script)[0])
        packer: pickle.Pickler = Packer(Sink(), modules, self._attributes, read=self._read)
        return packer

    def fresh(self) -> Rules:
        return PackerRules(self._import_script, self._attributes, self._refuse_devices, self._read)

    def veto(self, obj: object, reduction: Reduction) -> None:
        if self._refuse_devices and issubclass(type(obj), torch.Tensor):
            refuse_device(obj)

    def variables(self, obj: object, state: Any) -> list[Edge] | None:
        if type(state) is not list or not state or not issubclass(type(state[0]), Binding):
            return None
        # The object's own names go first, so that a value gets the path that leads through it.
        own_first = sorted(state, key=lambda binding: not _belongs_to(obj, binding))
        return [
            (Step.BINDING, _variable(obj, binding), binding.value)
            for binding in own_first
            if type(binding.value) not in ATOMS
        ]


def _belongs_to(obj: Any, binding: Binding) -> bool:
    """Whether the binding is a name of this function, class or module, or one of its globals."""
    if not isinstance(binding.owner, ModuleInfo):
        return binding.owner is obj
    if type(obj) is types.FunctionType:
        return obj.__globals__ is binding.owner.namespace
    return issubclass(type(obj), types.ModuleType) and vars(obj) is binding.owner.namespace


def _variable(obj: Any, binding: Binding) -> Variable:
    """Work out the path to the value of a binding that is sent along with `obj`.

    The path goes on from that of `obj` if the binding belongs to `obj`. Otherwise it starts afresh,
    from the name of the module or the definition that has it, as in `settings.HANDLE`.
    """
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
        return Variable(None, name, "", name, "")  # a module that the function imports
    if not issubclass(type(owner), type):
        role = {"default": "default", "import": ""}.get(binding.kind, "attribute")
        return Variable(owner, name, role, f".{name}", start)
    cls = type(binding.value)
    is_descriptor = cls is not types.FunctionType and class_attribute(cls, "__get__") is not None
    suffix = f".__dict__[{name!r}]" if is_descriptor else f".{name}"
    return Variable(owner, name, "class attribute", suffix, start)
