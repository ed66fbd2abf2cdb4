"""What accelerate, Lightning and ignite force on us, by rebuilding loaders and reading ahead.

Nothing here imports a framework. Each is known by what it leaves on a loader, or by its frames on
the stack.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from torch.utils import data

from safeloader._batches.batches import length_of
from safeloader._engine.loader_state import ATTRIBUTE, LoaderState, state_of
from safeloader._loader import interception
from safeloader._loader.context import Context
from safeloader._user_code import frames, is_user_file, namespace_of

_LIGHTNINGS_RECORD = "__pl_saved_kwargs"
_LIGHTNINGS_PACKAGES = "lightning.pytorch", "pytorch_lightning"


class CarriedOptions(str):
    """A loader's `pin_memory_device` string, with that loader's options attached.

    accelerate replaces a loader by one of torch's, and copies only torch's arguments. So the
    options travel on one of those arguments. `pin_memory_device` has no other use, and unlike the
    multiprocessing context it is copied even if there are no workers.
    """

    __module__ = "safeloader"

    options: dict[str, Any]


def carrying(text: str, options: dict[str, Any]) -> str:
    """Attach options to the value of `pin_memory_device`."""
    carrier = CarriedOptions(text)
    carrier.options = options
    return carrier


def carried_by(loader: Any) -> dict[str, Any] | None:
    """The options that a rebuilt loader has taken over from its original, or None."""
    carrier = namespace_of(loader).get("pin_memory_device")
    if not isinstance(carrier, CarriedOptions):
        return None
    has_our_context = isinstance(interception.given_context(loader), Context)
    return carrier.options if has_our_context or not loader.num_workers else None


def original_of(loader: Any) -> LoaderState | None:
    """The state of the loader that a framework is just now rebuilding as `loader`, if there is one.

    Call it from inside the new loader's constructor. It searches the stack: accelerate, Lightning
    and ignite all have the original in an argument named `dataloader`.
    """
    datasets = loader.dataset, namespace_of(loader.dataset).get("dataset")  # perhaps sharded
    for frame, _ in frames():
        code = frame.f_code
        if "dataloader" in code.co_varnames[: code.co_argcount]:
            other = None if is_user_file(code.co_filename) else frame.f_locals.get("dataloader")
            if isinstance(other, data.DataLoader) and any(other.dataset is x for x in datasets):
                found = getattr(other, ATTRIBUTE, None)  # a wrapper forwards it
                if ATTRIBUTE in namespace_of(other) and not isinstance(found, LoaderState):
                    return state_of(other)  # it is a copy
                return found if other is not loader else None
    return None


def keeper_for_lightning(loader: object) -> Callable[[], None]:
    """Note the loader's own arguments, and return a function that adds them to Lightning's record.

    Inside its hooks, Lightning records constructor calls, to rebuild loaders from. It does so only
    for the classes that existed as the hook began. If ours is first imported inside a hook,
    Lightning sees only the call to torch's constructor. So call the returned function after that
    call.
    """
    own = {name: value for name, value in vars(loader).items() if not name.startswith("_")}
    missing = {} if _LIGHTNINGS_RECORD in vars(loader) else own
    return lambda: vars(loader).get(_LIGHTNINGS_RECORD, {}).update(missing)


def is_read_ahead_by_lightning() -> bool:
    """Whether the caller of `iter()` is Lightning, and will always hold one batch in reserve.

    It does so if its loaders have no length, to know which batch is the last.
    """
    if not any(name in sys.modules for name in _LIGHTNINGS_PACKAGES):
        return False
    callers: dict[str, Any] = {}  # the innermost `self` in each of Lightning's files
    for frame, _ in frames():
        module = str(frame.f_globals.get("__name__"))
        if module.startswith(_LIGHTNINGS_PACKAGES) and "self" in frame.f_code.co_varnames:
            callers.setdefault(module.rpartition(".")[2], frame.f_locals.get("self"))
    prefetches = getattr(callers.get("fetchers"), "prefetch_batches", 0)
    return bool(prefetches) and length_of(callers.get("combined_loader")) is None
