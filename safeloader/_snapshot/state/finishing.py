"""In a worker: the changes that last for one epoch, beside the names in the user's modules."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from safeloader._errors import PicklabilityError
from safeloader._inspection.changes import Saved
from safeloader._inspection.graph import Step
from safeloader._inspection.parts import ABSENT, attributes_of, is_same, set_attribute
from safeloader._snapshot.pickling.making import at_epochs_end
from safeloader._snapshot.pickling.stand_ins import Refusal, StandIn
from safeloader._snapshot.program import settings
from safeloader._snapshot.program.file_guard import wrapped_spec
from safeloader._snapshot.program.modules import find
from safeloader._snapshot.state.overlay import Overlay, set_name
from safeloader._snapshot.state.sections import Later
from safeloader._snapshot.state.table import DELETE, KEEP, Named, Variable


def set_variables(overlay: Overlay) -> None:
    """Set the variables of the libraries that are imported. The others wait for `ImportHook`."""
    waiting = overlay.state.variables
    due = [x for x in waiting if x.owner.module in sys.modules]
    waiting[:] = [x for x in waiting if x.owner.module not in sys.modules]
    for variable in due:
        _set_variable(overlay, variable)


def _set_variable(overlay: Overlay, variable: Variable) -> None:
    (module, path), name, entry, error = variable
    where = ".".join(filter(None, (path, name)))
    try:
        owner = find(sys.modules[module], path)
        own = vars(owner).get(name, ABSENT)
        value = overlay.get(entry) if entry != KEEP else own or Refusal("", "")
    except Later:
        overlay.postpone(functools.partial(_set_variable, overlay, variable))
        return
    except AttributeError:  # the library has not made that class here
        return
    if type(value) is StandIn:  # a library's code would notice the proxy for an equal own object
        value = own
    elif type(value) is Refusal:
        value = Refusal(f"{module}.{where}", error) if error else own
    if entry == KEEP and isinstance(own, dict | list | set):
        at_epochs_end(Saved(own).restore)
    if own is not ABSENT:
        overlay.originals.setdefault(Named(module, where), own)
    at_epochs_end(set_attribute, owner, name, own)  # worker code may assign it too
    if not is_same(own, value):
        set_attribute(owner, name, value)


def reset_names(overlay: Overlay) -> None:
    """Put the names that worker code sets on first use back to how they were before that use."""
    for key, step, name, _, at in reversed(overlay.state.resets):  # so that positions stay right
        if step is Step.ITEM:
            holder = overlay.get([key])
            is_slot = type(holder) is list and name < len(holder) - 1
            if is_slot or overlay.own(at) is None:
                holder[name] = None
            else:
                with contextlib.suppress(LookupError):
                    del holder[name]
    for key, step, name, entry, _ in overlay.state.resets:
        if step is Step.ATTRIBUTE:
            holder = overlay.get([key])
            before = (holder if type(holder) is dict else attributes_of(holder)).get(name, ABSENT)
            if type(before) is bool:  # a flag may be in a section that stays for the next epoch
                at_epochs_end(set_name, holder, name, before)
            set_name(holder, name, ABSENT if entry == DELETE else overlay.get(entry))


def repeat_calls(overlay: Overlay) -> None:
    """Repeat the trainer's set-up calls, such as the registration of a Pillow plug-in."""
    for name, (function, *arguments), is_needed in overlay.state.calls:
        try:
            overlay.get(function)(*map(overlay.get, arguments))
        except Exception as error:
            if is_needed:
                raise PicklabilityError(
                    f"What the main process has set up with {name} cannot be repeated in a worker: "
                    f'{error} Fix: do it in worker_init_fn, and pass pickling="quiet".'
                ) from error


class ImportHook:
    """Gives the trainer's state to the modules that worker code imports in mid-epoch.

    A library is imported, and then gets its variables. A module of the user's is built from the
    table, since its top level would repeat its effects on values that already have them.
    """

    def __init__(self, overlay: Overlay) -> None:
        self._overlay = overlay
        names = {*(x.owner.module for x in overlay.state.variables), *settings.MODULES}
        # A module may be imported half-way through its package, which is watched for that reason.
        self._watched = {*names, *(name.partition(".")[0] for name in names)}
        self._depth = contextvars.ContextVar("imports under way", default=0)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name in self._overlay.state.modules and target is None:
            return ModuleSpec(name, self)  # type: ignore[arg-type]
        return wrapped_spec(self, name, path, self._run) if name in self._watched else None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        self._overlay.get([self._overlay.state.modules[spec.name]])
        return sys.modules[spec.name]

    def exec_module(self, module: ModuleType) -> None:
        """Do nothing, since `create_module` has set all the names."""

    def _run(self, loader: Any, module: ModuleType) -> None:
        """Execute a library's module. If no other watched import encloses it, set the variables."""
        token = self._depth.set(self._depth.get() + 1)
        try:
            loader.exec_module(module)
        finally:
            self._depth.reset(token)
        if not self._depth.get():
            settings.note_defaults()
            set_variables(self._overlay)
