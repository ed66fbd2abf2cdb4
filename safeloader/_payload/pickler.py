"""Pickles an object for workers, together with the state that its code reads."""

from __future__ import annotations

import enum
import functools
import io
import marshal
import pickle
import struct
import types
import typing
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import cloudpickle
import numpy as np
import torch

from safeloader._inspect.places import namespace_of
from safeloader._payload import definitions, instances, unpacking
from safeloader._payload.arrays import Arrays, AtStart
from safeloader._state.analyzer import GlobalsAnalyzer
from safeloader._state.bindings import Binding, Reduction
from safeloader._state.caches import CACHED_FUNCTION
from safeloader._state.edits import library_flags
from safeloader._state.modules import ModuleIndex
from safeloader._state.script import Script, choose_script
from safeloader._torch.loading import added_collate_functions

Reducer = Callable[[Any], Reduction | None]

# Values that have passed a trial. Trying them again each epoch would double the cost.
_known_picklable: set[tuple[Any, int]] = set()


@dataclass
class Payload:
    """A pickle, and what goes with it. No array has been copied yet."""

    data: bytes
    arrays: Arrays
    script: Script | None
    at_start: list[object]  # can only reach a worker as it is started
    definitions: list[object]  # batches may refer to these
    carried: set[Hashable]  # empty if plain pickle would surely have managed
    warnings: list[str]


class Packer(cloudpickle.Pickler):  # type: ignore[misc]
    """A trial packer only finds out whether a value can be pickled, and follows no global."""

    def __init__(
        self, file: Any, homes: ModuleIndex, *, trial: bool = False, copy_devices: bool = False
    ) -> None:
        self.arrays = Arrays(copy_devices)
        super().__init__(file, protocol=5, buffer_callback=self.arrays.out_of_band)
        self.homes = homes
        self.reach = None if trial else GlobalsAnalyzer(homes, functools.partial(can_pickle, homes))
        self.definitions = definitions.Definitions(homes, self.reach)
        self.at_start: list[object] = []
        self.carried: set[Hashable] = set()
        self._process_objects = instances.process_object_names()
        self._reducers: dict[type, Any] = {}

    def reducer_override(self, obj: Any) -> Any:
        cls: Any = type(obj)
        if id(obj) in self._process_objects:
            self.carried.add(cls)
            return instances.process_object, (self._process_objects[id(obj)],)
        if cls not in self._reducers:
            self._reducers[cls] = self._choose_reducer(cls)
        method = self._reducers[cls]
        return (method and method(self, obj)) or NotImplemented

    def _choose_reducer(self, cls: type) -> Callable[[Packer, Any], Reduction | None] | None:
        """Reducers are unbound: a cycle would keep the dataset alive until the next collection."""
        if self.reach:
            self.reach.meet_instance(cls)
        for kinds, reducer in _REDUCERS:
            if issubclass(cls, kinds):
                return reducer
        is_users_class = instances.written_in_python(cls) and not self.homes.is_library(cls)
        if instances.is_spawn_only(cls):
            return Packer._spawn_only
        if cls.__module__ == "multiprocessing.sharedctypes" or hasattr(cls, "from_buffer_copy"):
            return Packer._ctypes
        if instances.forwards_attributes(cls):
            return _noted(instances.reduce_by_attributes)
        if cls in self.dispatch_table:
            self.carried.add(cls)
        elif is_users_class and instances.loading_runs_own_code(cls):
            return lambda _, obj: instances.reduce_by_attributes(obj)
        elif not instances.has_default_pickling(cls):
            return Packer._named_singleton if is_users_class and not self.homes.finds(cls) else None
        elif self.homes.is_library(cls):
            return Packer._sentinel
        return None

    def _method(self, method: types.MethodType) -> Reduction | None:
        name = getattr(method, "__name__", "")
        if (
            self.homes.is_library(method.__func__)
            and getattr(method.__self__, name, None) == method
        ):
            return getattr, (method.__self__, name)
        if getattr(method.__self__, name, None) != method:
            self.carried.add(name)
        return None

    def _module(self, module: types.ModuleType) -> Reduction:
        self.carried.add(namespace_of(module).get("__name__"))
        return self.definitions.module(module)

    def _tensor(self, tensor: torch.Tensor) -> None:
        if tensor.requires_grad and not tensor.is_leaf:
            self.carried.add("non-leaf tensor")

    def _spawn_only(self, obj: object) -> Reduction:
        instances.refuse_fork_locks(obj)
        return self._at_start(AtStart(obj))

    def _ctypes(self, obj: object) -> Reduction | None:
        return self._at_start(AtStart(obj)) if instances.is_shared_ctypes(obj) else None

    def _at_start(self, marked: AtStart) -> Reduction:
        if not any(known is marked.value for known in self.at_start):
            self.at_start.append(marked.value)
        return unpacking.given_at_start, (id(marked.value),)

    def _sentinel(self, obj: object) -> Reduction | None:
        return None if namespace_of(obj) else instances.reduce_sentinel(obj)

    def _named_singleton(self, obj: Any) -> Reduction:
        """An object that pickles as a global's name, in a module that workers do not import."""
        reduction = obj.__reduce_ex__(5)
        return instances.reduce_by_attributes(obj) if isinstance(reduction, str) else reduction


def _noted(reduce: Reducer) -> Callable[[Packer, Any], Reduction | None]:
    """For what plain pickle cannot carry."""

    def reducer(packer: Packer, obj: Any) -> Reduction | None:
        packer.carried.add(id(type(obj)))
        return reduce(obj)

    return reducer


_REDUCERS: list[tuple[Any, Callable[[Packer, Any], Reduction | None]]] = [
    (types.FunctionType, lambda packer, obj: packer.definitions.function(obj)),
    (type, lambda packer, obj: packer.definitions.cls(obj)),
    (enum.Enum, lambda packer, obj: packer.definitions.enum_member(obj)),
    (CACHED_FUNCTION, lambda packer, obj: packer.definitions.cached_function(obj)),
    (np.ndarray, lambda packer, obj: packer.arrays.ndarray(obj)),
    (torch.UntypedStorage, lambda packer, obj: packer.arrays.storage(obj)),
    (torch.TypedStorage, lambda packer, obj: packer.arrays.typed_storage(obj)),
    (torch.Tensor, Packer._tensor),
    # cloudpickle would drop the file name, which tracebacks need.
    (types.CodeType, lambda packer, code: (marshal.loads, (marshal.dumps(code),))),
    (types.MethodType, Packer._method),
    (types.ModuleType, Packer._module),
    (AtStart, Packer._at_start),
    (memoryview, _noted(lambda view: (memoryview, (np.asarray(view),)))),
    (instances.FILE_TYPES, _noted(instances.reduce_file)),
    (types.BuiltinFunctionType, lambda _, obj: definitions.reduce_native_function(obj)),
    (property, _noted(definitions.reduce_property)),
    (functools.cached_property, _noted(definitions.reduce_cached_property)),
    (functools.singledispatchmethod, _noted(definitions.reduce_dispatch_method)),
    (functools.partialmethod, lambda _, obj: instances.reduce_by_attributes(obj)),
    (struct.Struct, _noted(lambda layout: (struct.Struct, (layout.format,)))),
    (typing.NewType, _noted(definitions.reduce_new_type)),
]


class _Discard:
    def write(self, data: bytes) -> None:
        pass


def can_pickle(homes: ModuleIndex, binding: Binding) -> bool:
    key = binding.name, id(binding.value)
    if key not in _known_picklable:
        try:
            pickle.Pickler.dump(Packer(_Discard(), homes, trial=True), binding.value)
        except Exception:
            return False
        if len(_known_picklable) > 100_000:
            _known_picklable.clear()
        _known_picklable.add(key)
    return True


def pack(obj: object, *, import_script: bool | None = None, copy_devices: bool = True) -> Payload:
    """Pickle `obj` for workers. It raises whatever pickling raised."""
    try:
        return _pack(obj, import_script, copy_devices)
    except Exception:
        if not _known_picklable:
            raise
        _known_picklable.clear()  # one of them may hold a handle by now
    return _pack(obj, import_script, copy_devices)


def _pack(obj: object, import_script: bool | None, copy_devices: bool) -> Payload:
    script, refusal = choose_script(import_script)
    homes, file = ModuleIndex(script), io.BytesIO()
    packer = Packer(file, homes, copy_devices=copy_devices)
    assert packer.reach is not None
    # cloudpickle's own `dump` would hide a RecursionError.
    pickle.Pickler.dump(packer, obj)
    carried = packer.carried | {_identity(item) for item in packer.definitions.by_value}
    if packer.arrays.met_device:
        carried.add("device tensor")
    bindings, warnings = _library_state(homes)
    bindings = bindings or packer.reach.leftovers()
    while bindings:
        pickle.Pickler.dump(packer, bindings)
        bindings = packer.reach.leftovers()
    pickle.Pickler.dump(packer, packer.reach.unimported)
    pickle.Pickler.dump(packer, None)
    warnings += [*filter(None, [refusal]), *packer.arrays.warnings(), *_changed_files(homes)]
    sent = packer.definitions.sent
    return Payload(file.getvalue(), packer.arrays, script, packer.at_start, sent, carried, warnings)


def _identity(definition: Any) -> Hashable:
    return getattr(definition, "__code__", None) or id(definition)


def _library_state(homes: ModuleIndex) -> tuple[list[Binding], list[str]]:
    """What the user's code has changed in libraries, and a warning for each that cannot go."""
    changes = [(flag, None if e.on_import(homes) else e.place) for flag, e in library_flags(homes)]
    changes += [
        (Binding(_COLLATE_MAP, kind, function, "item"), "default_collate_fn_map")
        for kind, function in added_collate_functions().items()
    ]
    sendable = [binding for binding, _ in changes if can_pickle(homes, binding)]
    return sendable, [
        f"{place}: the value set for {binding.name} cannot be pickled, so workers keep the "
        "library's own. Fix: set it in worker_init_fn too."
        for binding, place in changes
        if place and binding not in sendable
    ]


class _CollateMap:
    def __reduce__(self) -> Reduction:
        return instances.process_object, ("collate",)


_COLLATE_MAP = _CollateMap()


def _changed_files(homes: ModuleIndex) -> list[str]:
    return [
        f"{home.source.path} has changed on disk since the main process loaded it. "
        + (
            "A worker that starts now imports the new code, while the main process runs the old. "
            "Fix: restart the program, or call importlib.reload on the module."
            if home.imported and home.name != "__main__"
            else "Workers go on with the code that the main process runs."
        )
        for home in homes.users()
        if home.source and home.met and home.source.changed()
    ]
