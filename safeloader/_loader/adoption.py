"""Decides which loaders of torch's own class run on safeloader's engine, and hands them to it.

While options are installed, that is every loader with workers. At any time, it is a loader that a
framework has rebuilt from a `safeloader.DataLoader`, which is known by the options that it carries.

Some libraries' loaders have an engine of their own, which ours cannot replace. They are called
foreign here. They get safeloader's multiprocessing context instead, and a warning.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import threading
from collections.abc import Mapping
from typing import Any
from weakref import WeakSet

from torch.utils import data

from safeloader._engine.iterator import EpochIterator
from safeloader._engine.loader_state import LoaderState, existing_state, state_of
from safeloader._engine.local_epoch import LocalEpoch
from safeloader._engine.options import Options, combine, non_default, own_options
from safeloader._engine.start import prepare
from safeloader._errors import PicklabilityError
from safeloader._loader import interception
from safeloader._loader.context import Context, context_for
from safeloader._loader.frameworks import carried_by, original_of
from safeloader._user_code import frames, is_user_file

_FOLLOWED_BY_CONTEXT = {"pickling", "import_script", "reuse_workers"}


class OwnLoader:
    """Marks `safeloader.DataLoader`, which calls the engine itself and so is not adopted."""


class Adoption(interception.Listener):
    """Listens to torch's loaders, and moves those that safeloader is responsible for to its engine.

    It listens while options are installed, and for good once a `safeloader.DataLoader` exists.
    `adoption` is the one instance.
    """

    def __init__(self) -> None:
        self.installed: Mapping[str, Any] | None = None
        self._measures_all = False
        self._follows_own = False
        # What is known of each loader, which its state stands for.
        self.adopted: WeakSet[LoaderState] = WeakSet()  # of torch's class, and run on our engine
        self.foreign: WeakSet[LoaderState] = WeakSet()  # with an engine of their own
        self._built: WeakSet[LoaderState] = WeakSet()  # whose constructor has finished
        self._rebuilt: WeakSet[LoaderState] = WeakSet()  # by a framework, from another loader

    def install(self, options: Mapping[str, Any] | None, measures_all: bool = False) -> None:
        """Set the options for all loaders. None stops adopting them.

        A loader without workers is adopted only if an option needs that, or if `measures_all` is
        true.
        """
        self.installed, self._measures_all = options, measures_all
        if options is not None:
            interception.add(self)
        elif not self._follows_own:
            interception.remove(self)

    def follow_own(self) -> None:
        """From now on, look out for loaders that are rebuilt from a `safeloader.DataLoader`."""
        self._follows_own = True
        interception.add(self)

    def options_of(self, loader: Any, own: Mapping[str, Any]) -> Options:
        """Combine a loader's `own` options with the installed ones."""
        installed = None if data.get_worker_info() else self.installed
        return combine(loader, own, installed or {}, lambda text: state_of(loader).warn_once(text))

    def built(self, loader: Any) -> None:
        if not self._takes(loader) or (state := state_of(loader)) in self._built:
            return
        self._built.add(state)
        if interception.makes_own_iterator(type(loader)):
            self._note_foreign(loader)
        elif not isinstance(loader, OwnLoader):
            if carried_by(loader) is not None or original_of(loader):
                self._rebuilt.add(state)
            else:
                self._prepare(loader)

    def _prepare(self, loader: Any) -> None:
        """Adopt a loader that has just been built, and start its workers.

        If the dataset cannot be sent, the error is left for `iter()`, since the loader may never be
        iterated. Only `pickling="strict"` raises it here.
        """
        options = self._adopt(loader)
        try:
            prepare(loader)
        except PicklabilityError:
            if options.pickling == "strict":
                raise

    def new_iterator(self, loader: Any) -> Any:
        if isinstance(loader, OwnLoader) or not self._takes(loader):
            return None
        self._built.add(state_of(loader))
        if self._adopt(loader).workers_for(loader):
            loader.check_worker_number_rationality()
        return EpochIterator(loader)

    def started(self, loader: Any) -> None:
        # With `persistent_workers`, torch would rewind this iterator, which has no workers.
        if isinstance(getattr(vars(loader).get("_iterator"), "epoch", None), LocalEpoch):
            loader._iterator = None

    def starting(self, loader: Any, iterator: Any) -> None:
        if not isinstance(iterator, EpochIterator) and self._takes(loader):
            self._note_foreign(loader)

    def context(self, loader: Any) -> Any:
        is_foreign = existing_state(loader) in self.foreign and loader.num_workers
        return self.context_of(loader) if is_foreign and self._takes(loader) else None

    def context_of(self, loader: Any) -> Context:
        """The multiprocessing context that carries this loader's options."""
        options = self._chosen(loader)
        return context_for(options.get("pickling", "warn"), options.get("import_script"))

    def _chosen(self, loader: Any) -> dict[str, Any]:
        """The options, installed or the loader's own, that are not at their defaults."""
        return {**non_default(self.installed or {}), **non_default(_options_on(loader) or {})}

    def _takes(self, loader: Any) -> bool:
        """Whether safeloader is responsible for this loader."""
        if _options_on(loader) is not None:
            return True
        if self.installed is None or data.get_worker_info() or _uses_threads(loader):
            return False
        return bool(loader.num_workers or self._measures_all or non_default(self.installed))

    def _adopt(self, loader: Any) -> Options:
        """Give a loader of torch's class the options that hold now, and return them."""
        state = state_of(loader)
        options = self.options_of(loader, carried_by(loader) or {})
        if state in self._rebuilt and options.pickling == "warn":  # the original has warned
            options = dataclasses.replace(options, pickling="quiet")
        state.options = options
        self.adopted.add(state)
        warn_unless_spawn(loader)
        return options

    def _note_foreign(self, loader: Any) -> None:
        """Mark a loader as having an engine of its own, and warn once of what it goes without."""
        state = state_of(loader)
        if state in self.foreign:
            return
        ignored = [name for name in self._chosen(loader) if name not in _FOLLOWED_BY_CONTEXT]
        if not (loader.num_workers or ignored):
            return
        self.foreign.add(state)
        text = f"{describe(loader)} has an engine of its own, so safeloader's cannot run it."
        if loader.num_workers:
            text += (
                " Its workers are spawned with safeloader's context and cannot touch CUDA, but it "
                "lacks warm workers, reused shared memory, restarts and stats."
            )
        if ignored:
            text += f" These options have no effect on it: {', '.join(ignored)}."
        text += " Fix: use torch's or safeloader's DataLoader"
        restarts = loader.num_workers and not getattr(loader, "persistent_workers", False)
        advice = ", or set persistent_workers=True to import torch only once" if restarts else ""
        state.warn_once(f"{text}{advice}.")


adoption = Adoption()


def describe(loader: Any) -> str:
    """Name a loader's class and its library, as in "torch's DataLoader"."""
    library, name = type(loader).__module__.partition(".")[0], type(loader).__name__
    name = name if isinstance(loader, data.DataLoader) else "loader"
    return name if library.startswith("__") else f"{library}'s {name}"


def warn_unless_spawn(loader: Any) -> None:
    """Warn once if the loader was given a context with another start method."""
    given = interception.given_context(loader)
    if given is not None and (method := given.get_start_method()) != "spawn":
        state_of(loader).warn_once(
            f"multiprocessing_context asks for {method}, but safeloader always spawns. "
            "Fix: leave the argument out."
        )


def _options_on(loader: Any) -> dict[str, Any] | None:
    """Return the options of a `safeloader.DataLoader`, or of a loader that was rebuilt from one.

    For any other loader, return None.
    """
    return own_options(loader) if isinstance(loader, OwnLoader) else carried_by(loader)


def _uses_threads(loader: Any) -> bool:
    """Whether the loader's workers are threads, as MONAI offers.

    Such workers are meant to share this process, so the loader is left alone.
    """
    process = getattr(interception.given_context(loader), "Process", None)
    return isinstance(process, type) and issubclass(process, threading.Thread)


def building_lines() -> list[str]:
    """Return the user's lines that are building a loader, innermost first, as in "train.py:12".

    If none of the user's code is on the stack, the one line is the nearest of a library.
    """
    lines = [
        (frame.f_code.co_filename, lineno)
        for frame, lineno in frames()
        if not str(frame.f_globals.get("__name__")).startswith(("safeloader.", "torch."))
        and not _is_loader_constructor(frame)
    ]
    own = [line for line in lines if is_user_file(line[0])] or lines[:1] or [("<unknown>", 0)]
    here = ""
    with contextlib.suppress(OSError):  # the working directory was deleted
        here = os.getcwd() + os.sep
    return [f"{filename.removeprefix(here)}:{lineno}" for filename, lineno in own]


def _is_loader_constructor(frame: Any) -> bool:
    code = frame.f_code
    if code.co_name != "__init__" or not code.co_argcount:
        return False
    return issubclass(type(frame.f_locals.get(code.co_varnames[0])), data.DataLoader)
