"""Brings a delivery into this worker, and clears it away again."""

from __future__ import annotations

import contextlib
import gc
import logging
import marshal
import multiprocessing
import os
import pickle
import sys
import types
import warnings
from typing import Any

import torch

from safeloader._errors import SafeLoaderWarning
from safeloader._inspect.places import namespace_of, user_modules
from safeloader._payload import definitions, unpacking
from safeloader._state import rebuild
from safeloader._state.caches import CACHED_FUNCTION
from safeloader._state.settings import answer_for_process_group
from safeloader._workers import cuda_guard
from safeloader._workers.messages import Delivery, ScriptCode
from safeloader._workers.spawning import return_freed_memory, worker_environment
from safeloader._workers.status import IMPORTING, LOADING, STAGE


def refer_to_trainers(definition: object) -> Any:
    """A reduction that gives the trainer its own class or function back."""
    token = rebuild.tokens.get(id(definition))
    return None if token is None else (definitions.sent_definition, (token,))


class PayloadLoader:
    def __init__(self, given: bytes, words: memoryview) -> None:
        self._words = words
        self._has_main = False
        self._modules_seen = 0
        self._contents: Any = None
        self.sound = True  # false once the script has failed half-way
        cuda_guard.install()
        answer_for_process_group()
        unpacking.started_with.update(pickle.loads(given))

    def load(self, delivery: Delivery) -> Any:
        settings = delivery.settings
        environment = worker_environment(settings.environment)
        cuda_guard.set_destination(delivery.device)
        gc.disable()  # unpickling and importing make many objects and no garbage
        _be_quiet()
        try:
            if not self._has_main:
                self._words[STAGE] = IMPORTING
                settings.apply(environment)
                self._make_main(delivery.script, settings.first_directory)
                gc.freeze()
            self._words[STAGE] = LOADING
            settings.apply(environment)
            torch.set_num_threads(1)
            self._contents = unpacking.unpack(delivery.label)
            settings.apply(environment)  # the dataset's modules may have changed them on import
        finally:
            settings.apply_filters()
            gc.enable()
        return self._contents

    def _make_main(self, script: ScriptCode | None, directory: str | None) -> None:
        self._has_main = True
        main = rebuild.blank_module("__mp_main__" if script else "__main__")
        sys.modules["__main__"] = sys.modules["__mp_main__"] = main
        if script:
            main.__file__, main.__package__ = script.path, script.package
            with contextlib.suppress(OSError):
                os.chdir(directory or os.curdir)
            multiprocessing.set_start_method(None, force=True)  # the script may choose one
            self.sound = False
            exec(marshal.loads(script.code), vars(main))
            main.__name__ = "__main__"
            self.sound = True

    def clear(self) -> None:
        """Call it once nothing else refers to the dataset."""
        rebuild.forget()
        self._contents = None
        imported_more = len(sys.modules) != self._modules_seen
        self._modules_seen = len(sys.modules)
        for module in user_modules():
            _clear_caches(namespace_of(module))
        gc.collect()
        if imported_more:
            gc.freeze()  # or each collection would walk the libraries again
        return_freed_memory()


def _be_quiet() -> None:
    """The trainer has already logged and warned about whatever importing gives rise to."""
    logging.disable()
    warnings.simplefilter("ignore")
    warnings.simplefilter("default", SafeLoaderWarning)


def _clear_caches(namespace: dict[str, Any]) -> None:
    for value in list(namespace.values()):
        if issubclass(type(value), type):
            if value.__module__ in (namespace.get("__name__"), "__mp_main__"):
                _clear_class_caches(value)
        else:
            _clear_cache(value)


def _clear_class_caches(cls: type) -> None:
    for value in list(vars(cls).values()):
        if issubclass(type(value), type) and value.__qualname__.startswith(cls.__qualname__ + "."):
            _clear_class_caches(value)
        else:
            _clear_cache(value.fget if type(value) is property else value)


def _clear_cache(function: Any) -> None:
    """Looks through other decorators."""
    while type(function) in (CACHED_FUNCTION, types.FunctionType, staticmethod, classmethod):
        if type(function) is CACHED_FUNCTION:
            function.cache_clear()
        function = getattr(function, "__wrapped__", None)
