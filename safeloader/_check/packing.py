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
from safeloader._snapshot.program.modules import ModuleIndex, ModuleInfo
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
        # The object's own names go first, so that a value gets the path that leads through it.
        own_first = sorted(state, key=lambda binding: not _belongs_to(obj, binding))
        return [
            (Step.BINDING, _variable(obj, binding), binding.value)
            for binding in own_first
            if type(binding.value) not in ATOMS
        ]


class _DeviceRun(PackerRun):
    """It also refuses the device tensors that safeloader's pickler would copy to the host."""

    def veto(self, obj: object, reduction: Reduction) -> None:
        if issubclass(type(obj), torch.Tensor):
            refuse_device(obj)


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
