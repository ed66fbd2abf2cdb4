"""Runs safeloader's own pickler for a check, and finds the causes when it fails.

This is the only file of the package that knows how `_snapshot` packs an object: its packer, its
bindings and its choice of script. The other files get a `Payload`, or a list of causes.

safeloader's pickler differs from plain pickle in two ways that matter to a check. It sends the
trainer's state too, so an offender may be a global that no attribute leads to. And it
may leave behind an attribute that worker code does not read, so such an attribute is no offender.
"""

from __future__ import annotations

import types
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any

import torch

from safeloader._check.causes import Cause, find_causes, unexplained
from safeloader._check.picklers import DryRun, Refusal, Sink, refuse_device
from safeloader._inspection.graph import ATOMS, Edge, Reduction, Step, Variable, class_attribute
from safeloader._snapshot.pickling.definitions import Binding
from safeloader._snapshot.pickling.packer import Packer
from safeloader._snapshot.pickling.payload import Payload
from safeloader._snapshot.pickling.pickler import attribute_filter, pack
from safeloader._snapshot.pickling.training import AttributeFilter, AttributeHints
from safeloader._snapshot.program.modules import ModuleIndex
from safeloader._snapshot.program.script import choose_script


def try_packing(
    parts: Mapping[str, object],
    import_script: bool | None,
    leave_attributes: bool = False,
    copy_devices: bool = False,
    **options: Any,
) -> Payload | list[Cause]:
    """Call `pack` with these options. If that fails, return at least one cause."""
    options |= {"leave_attributes": leave_attributes, "copy_devices": copy_devices}
    try:
        return pack(parts, import_script=import_script, **options)
    except Exception as error:
        refusal = Refusal.of(error)
    roots = present(parts)
    attributes = _settled_filter(roots, import_script) if leave_attributes else None
    causes = find_causes(PackerRun(import_script, attributes), roots)
    return causes or [unexplained(*next(iter(roots.items())), refusal)]


def present(parts: Mapping[str, object]) -> dict[str, object]:
    """Drop the parts that are None, so that a report does not list them as checked."""
    return {name: part for name, part in parts.items() if part is not None}


def packing_causes(roots: Mapping[str, object], import_script: bool | None) -> list[Cause]:
    """Find what safeloader's pickler could not send if it had to send every attribute.

    The result includes each global and class attribute that worker code reads but that cannot be
    pickled, for which workers would get only a stand-in.
    """
    result = try_packing(roots, import_script)
    if not isinstance(result, Payload):
        return result
    if not any(is_lacking for _, is_lacking in result.unsent):
        return []
    skipped = [obj for obj, is_lacking in result.unsent if not is_lacking]
    return find_causes(PackerRun(import_script, None, result.read, skipped), roots)


def device_causes(roots: Mapping[str, object], import_script: bool | None) -> list[Cause]:
    """Find the tensors on a device among all that safeloader would send.

    That includes tensors in closures and globals, where plain pickle does not look.
    """
    result = try_packing(roots, import_script, leave_attributes=True)
    read, unsent = (result.read, result.unsent) if isinstance(result, Payload) else ((), ())
    attributes = _settled_filter(roots, import_script)
    return find_causes(_DeviceRun(import_script, attributes, read, [x for x, _ in unsent]), roots)


def script_defines() -> Callable[[str], bool] | None:
    """Return a function that tells whether importing the main script defines a given name.

    The result is None if there is no script to import: in a notebook, or without a main guard.
    """
    script, refusal = choose_script(None)
    if refusal:  # safeloader would not run this script's top level again, but torch would
        script, _ = choose_script(True)
    return script.defines if script else None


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
        PackerRun(import_script, attributes).try_out(*roots.values())
        if not attributes.reconsider():
            return attributes


class PackerRun(DryRun):
    """A dry run of safeloader's pickler.

    Args:
        import_script: The loader's argument of that name.
        attributes: Decides which attributes stay behind. With None, all are sent.
        read: The ids of the globals and class attributes to follow.
        skipped: Objects to take as fine without looking at them.
    """

    def __init__(
        self,
        import_script: bool | None,
        attributes: AttributeFilter | None,
        read: Container[int] = (),
        skipped: Iterable[object] = (),
    ) -> None:
        modules = ModuleIndex(choose_script(import_script)[0])
        self._packer = Packer(Sink(), modules, attributes, read=read)
        super().__init__(self._packer.dispatch_table, skipped)

    def override(self, obj: Any) -> Any:
        return self._packer.reducer_override(obj)

    def variables(self, obj: object, state: Any) -> list[Edge] | None:
        if type(state) is not list or not state or not issubclass(type(state[0]), Binding):
            return None
        return [
            (Step.BINDING, _variable(obj, binding), binding.value)
            for binding in state
            if type(binding.value) not in ATOMS
        ]


class _DeviceRun(PackerRun):
    """It also refuses the device tensors that safeloader's pickler would copy to the host."""

    def veto(self, obj: object, reduction: Reduction) -> None:
        if issubclass(type(obj), torch.Tensor):
            refuse_device(obj)


def _variable(obj: Any, binding: Binding) -> Variable:
    """Work out how the path goes on from a function, a class or a module to one of its bindings."""
    name = binding.name
    if binding.owner is None:  # a module that the function imports, whose path starts afresh
        return Variable(None, name, "", name, "")
    if binding.kind == "global":
        reader = obj if type(obj) is types.FunctionType else None
        suffix = f".__globals__[{name!r}]" if reader else f".{name}"
        return Variable(
            reader, name, "global", suffix, None, binding.owner.namespace.get("__file__")
        )
    if binding.kind == "closure":
        suffix = f".__closure__[{obj.__code__.co_freevars.index(name)}].cell_contents"
        return Variable(obj, name, "captured variable", suffix)
    if not issubclass(type(obj), type):
        return Variable(obj, name, "" if binding.kind == "import" else binding.kind, f".{name}")
    if binding.kind == "import":
        return Variable(obj, name, "", f".__mro__[{obj.__mro__.index(binding.value)}]")
    cls = type(binding.value)
    is_descriptor = cls is not types.FunctionType and class_attribute(cls, "__get__") is not None
    suffix = f".__dict__[{name!r}]" if is_descriptor else f".{name}"
    return Variable(obj, name, "class attribute", suffix)
