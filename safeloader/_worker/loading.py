"""Loads the trainer's dataset into this worker, and clears it away again.

A warm worker must behave like a new one. `DatasetLoader.clear` undoes what loading did. But a
dataset can leave behind what nothing can undo, such as a running thread. `CleanlinessCheck` looks
for that, and the pool replaces a worker that is not clean.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import logging
import marshal
import multiprocessing
import os
import pickle
import sys
import threading
import time
import traceback
import warnings
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch.utils.data import Dataset

from safeloader._batches.messages import Delivery, Prepare, ScriptCode
from safeloader._compat.processes import running_frames
from safeloader._errors import SafeLoaderWarning
from safeloader._machine.resources import open_descriptors
from safeloader._process import signals
from safeloader._process.startup import leave_directory, return_freed_memory, worker_environment
from safeloader._process.status import IMPORTING, LOADING, STAGE
from safeloader._snapshot.handles import spawning
from safeloader._snapshot.keeping.shelf import shelf
from safeloader._snapshot.pickling import making, unpacking
from safeloader._snapshot.program import file_guard, loguru_relay
from safeloader._snapshot.program.settings import Settings, answer_for_process_group
from safeloader._user_code import is_user_file
from safeloader._worker import cuda_guard
from safeloader._worker.forgetting import LibraryRecord


class DatasetLoader:
    """Imports the main script once, and then loads and clears any number of datasets."""

    def __init__(self, given: bytes, words: memoryview) -> None:
        self._words = words
        self._has_main = False
        self._modules_seen = 0
        self._contents: Any = None
        self._libraries = LibraryRecord()
        self.sound = True  # false once the script has failed half-way
        cuda_guard.install()
        answer_for_process_group()
        spawning.started_with.update(pickle.loads(given))
        leave_directory()

    def prepare(self, message: Prepare) -> None:
        """Import the main script and the dataset's libraries before the dataset itself arrives.

        Whatever fails here is left for `load` to try again and to report.
        """
        with contextlib.suppress(Exception), _importing(message.settings):
            self._words[STAGE] = IMPORTING
            if message.script:
                self._import_main(message.script, message.settings)
            _apply(message.settings)
            for name in message.libraries:
                importlib.import_module(name)
            gc.freeze()
        leave_directory()
        self.sound = True

    def load(self, delivery: Delivery) -> Any:
        """Take on the trainer's settings, and return the dataset and its functions by name."""
        settings = delivery.settings
        cuda_guard.set_destination(delivery.device)
        with _importing(settings):
            if not self._has_main:
                self._import_main(delivery.script, settings)
            self._words[STAGE] = LOADING
            _apply(settings)
            torch.set_num_threads(1)
            file_guard.guard_imports(settings.user_modules)
            modules = len(sys.modules)
            self._contents = unpacking.unpack(delivery.label, self._note_importing)
            if len(sys.modules) != modules:
                _apply(settings)  # the dataset's modules may have changed them on import
            self._libraries.note([*self._contents.values()])
        return self._contents

    def _note_importing(self, is_importing: bool) -> None:
        """Show on the status page whether the worker is importing a module or unpickling.

        The pool ends a worker that is slow to finish unpickling an abandoned dataset, but keeps a
        worker that is importing.
        """
        self._words[STAGE] = IMPORTING if is_importing else LOADING

    def _import_main(self, script: ScriptCode | None, settings: Settings) -> None:
        """Replace `__main__` by the trainer's script, or else by an empty module."""
        self._words[STAGE] = IMPORTING
        loguru_relay.note_relay()
        _apply(settings)
        main = making.blank_module("__mp_main__" if script else "__main__")
        sys.modules["__main__"] = sys.modules["__mp_main__"] = main
        if script:
            main.__file__, main.__package__ = script.path, script.package
            with contextlib.suppress(OSError):
                os.chdir(settings.first_directory or os.curdir)
            multiprocessing.set_start_method(None, force=True)  # the script may choose one
            self.sound = False
            try:
                with file_guard.unchanged_files():
                    exec(marshal.loads(script.code), vars(main))
            except file_guard.ImportStopped as error:
                file_guard.warn_of_failed_import("the script", error)
            main.__name__ = "__main__"
        self._has_main = self.sound = True
        gc.freeze()

    def clear(self) -> bool:
        """Let go of the dataset, undo the changes that came with it, and say if all were undone."""
        signals.cancel_alarm()
        has_forgotten = self._libraries.forget()
        with unpacking.released() as is_clean:
            self._contents = None
        imported_more = len(sys.modules) != self._modules_seen
        self._modules_seen = len(sys.modules)
        shelf.freeze(imported_more)  # or each collection would walk the libraries again
        return_freed_memory()
        leave_directory()
        return is_clean and has_forgotten and self.sound


def free_unused_data() -> None:
    """Free the data that this worker has kept for datasets which are gone."""
    if shelf.tidy():
        gc.collect()
        shelf.freeze(anyway=False)
        return_freed_memory()


def _apply(settings: Settings) -> None:
    settings.apply(worker_environment(settings.environment))


@contextlib.contextmanager
def _importing(settings: Settings) -> Iterator[None]:
    """Silence what importing logs and warns of, since the trainer has shown that already."""
    gc.disable()  # unpickling and importing make many objects and no garbage
    logging.disable()
    warnings.simplefilter("ignore")
    warnings.simplefilter("default", SafeLoaderWarning)
    try:
        yield
    finally:
        settings.apply_filters()
        gc.enable()


_THREAD_GRACE = 0.1  # seconds, for a thread that has just been told to end
_MOST_NEW_DESCRIPTORS = 32  # some are allowed, since a library may keep what it opened on first use


class CleanlinessCheck:
    """Tells whether this worker is as clean after an epoch as a new process would be."""

    def __init__(self) -> None:
        self._residents: set[int] = set()  # threads that imports have started
        self._at_first: int | None = None
        self._at_load: set[tuple[int, int]] = set()
        self._dataset: Callable[[], object] = lambda: None

    def note_loaded(self, dataset: object) -> None:
        """Record the threads and open files, just after a dataset has been loaded."""
        self._residents, self._at_load = set(running_frames()), _open_files()
        if self._at_first is None:
            self._at_first = len(open_descriptors())
        with contextlib.suppress(TypeError):  # a list cannot be watched
            self._dataset = weakref.ref(dataset)

    def is_clean(self) -> bool:
        """Whether the dataset, now dropped, has left no thread or open file behind."""
        if self._at_first is None:
            return True
        deadline = time.monotonic() + _THREAD_GRACE
        while self._has_stray_thread():
            if time.monotonic() > deadline:
                return False
            time.sleep(0.002)
        if self._dataset() is not None and not _open_files() <= self._at_load:
            return False  # something keeps the dataset, and with it what it has opened
        return len(open_descriptors()) <= self._at_first + _MOST_NEW_DESCRIPTORS

    def _has_stray_thread(self) -> bool:
        """Whether another thread is still at work for the dataset that was dropped.

        A thread counts if it is in a method of a dataset or a timer, or if it runs the user's code
        and was started after the dataset had been loaded.
        """
        frames = running_frames()
        del frames[threading.get_ident()]
        return any(
            _works_for_a_dataset(frame)
            or (thread not in self._residents and is_user_file(frame.f_code.co_filename))
            for thread, innermost in frames.items()
            for frame, _ in traceback.walk_stack(innermost)
        )


def _works_for_a_dataset(frame: FrameType) -> bool:
    """Whether a frame runs a method of any dataset, or of a timer that is set."""
    return issubclass(type(frame.f_locals.get("self")), (Dataset, threading.Timer))


def _open_files() -> set[tuple[int, int]]:
    """The descriptor and inode of each open file that has a name. Shared memory has no name."""
    return {(number, x.st_ino) for number, x in open_descriptors().items() if x.st_nlink}
