"""The pickler: it chooses, for each class, how its instances are reduced."""

from __future__ import annotations

import collections
import copyreg
import functools
import itertools
import marshal
import pickle
import struct
import types
import typing
from collections.abc import Callable, Container, Hashable
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch.nn.parallel import DistributedDataParallel

from safeloader._containers.shared_list import SharedList, reduce_shared_list
from safeloader._inspection.graph import Reduction
from safeloader._inspection.parts import DEFINITIONS, written_in_python
from safeloader._snapshot.arrays.buffers import Arrays
from safeloader._snapshot.handles import files, fork_locks, spawning
from safeloader._snapshot.handles import reducers as handles
from safeloader._snapshot.handles.spawning import AtStart
from safeloader._snapshot.pickling import definitions, hooks, instances
from safeloader._snapshot.pickling.definitions import Binding
from safeloader._snapshot.pickling.training import AttributeFilter, reduce_distributed
from safeloader._snapshot.program import adapters
from safeloader._snapshot.program.modules import ModuleIndex
from safeloader._user_code import namespace_of

# A reducer takes the packer as an argument. A bound method would form a cycle with the packer, and
# so keep the dataset alive.
Reducer = Callable[["Packer", Any], Reduction | None]

_NOT_DATA = *DEFINITIONS, Binding


class Packer(cloudpickle.Pickler):  # type: ignore[misc]
    """Writes one pickle.

    Args:
        attributes: Decides which attributes stay behind. With none, all are sent.
        copy_devices: Whether to copy device tensors to the host, so that the pickle can be loaded.
        most_instances: How many instances of each class to look at. The others go to `skipped`.
        read: For the check, the ids of the globals and class attributes to pickle as well.
    """

    sends_captured = True  # whether what a local function has captured is in the pickle
    dump = pickle.Pickler.dump  # cloudpickle's own would hide a RecursionError

    def __init__(
        self,
        file: Any,
        modules: ModuleIndex,
        attributes: AttributeFilter | None = None,
        copy_devices: bool = False,
        most_instances: int | None = None,
        read: Container[int] = (),
    ) -> None:
        self.arrays = Arrays(copy_devices)
        super().__init__(file, protocol=5, buffer_callback=self.arrays.out_of_band)
        self.file, self.modules, self.attributes = file, modules, attributes
        self.handles = handles.Handles()
        self.references: list[object] = []  # the objects that the pickle only refers to
        self.library_definitions: list[object] = []  # the classes and functions that it names
        self.opens = False  # whether loading it opens a file
        self.at_start: list[object] = []  # objects that can reach a worker only as it starts
        # A mark for each kind of thing met that plain pickle may be unable to send. The loader
        # checks the dataset against plain pickle only when a new mark appears.
        self.carried: set[Hashable] = set()
        self.skipped: list[object] = []
        self.substitutes: dict[int, Any] = {}  # by the ids of their originals
        # What a `DatasetPacker` has met, by id. A copy of pickle's memo takes far longer.
        self.held: dict[int, object] = {}
        self._most_instances, self._read = most_instances, read
        self._process_objects = instances.process_object_names()
        self._registered = spawning.registered_reducers()
        self._reducers: dict[type, Reducer | None] = {}

    def reducer_override(self, obj: Any) -> Any:
        """Apply the reducer for an object's class. `NotImplemented` leaves it to pickle."""
        cls: Any = type(obj)
        if id(obj) in self._process_objects:
            self.carried.add(cls)
            return instances.process_object, (self._process_objects[id(obj)],)
        try:
            reducer = self._reducers[cls]
        except KeyError:
            reducer = self.reducer_for(cls)
        return (reducer and reducer(self, obj)) or NotImplemented

    def reducer_for(self, cls: type) -> Reducer | None:
        """Record that the pickle has instances of this class, and return their reducer."""
        if cls not in self._reducers:
            reducer = self._choose_reducer(cls)
            if self._most_instances is not None and not issubclass(cls, (type, Binding)):
                reducer = _bounded(reducer, self._most_instances)
            self._reducers[cls] = reducer
        return self._reducers[cls]

    def instantiated(self) -> list[type]:
        """The classes whose instances have been pickled."""
        return [cls for cls in self._reducers if not issubclass(cls, _NOT_DATA)]

    def reduce_definition(self, definition: Any) -> Reduction | None:
        """Reduce a class, a function, a cached function or a module."""
        cls, modules = type(definition), self.modules
        if issubclass(cls, type) and cls in copyreg.dispatch_table:
            return None
        if definitions.is_pickled_by_name(definition, modules):
            if modules.is_library(definition):
                self.library_definitions.append(definition)
            return definitions.reduce_native_class(definition)
        if issubclass(cls, types.ModuleType):
            self.carried.add(namespace_of(definition).get("__name__"))
        elif not modules.finds(definition):  # closures that are made from one code share a mark
            self.carried.add(getattr(definition, "__code__", None) or id(definition))
        if self.attributes and cls is types.FunctionType:
            self.attributes.reach.add([definition])
        self.references.append(definition)
        bindings = definitions.bindings_of(definition, modules, self.sends_captured, self._read)
        return definitions.reference(definition, bindings)

    def restored_attributes(self, obj: object, dropped: dict[str, Any]) -> dict[str, Any]:
        """Choose which of the attributes that an object's hook has dropped to send after all."""
        return self.attributes.restored(obj, dropped) if self.attributes else {}

    def _choose_reducer(self, cls: type) -> Reducer | None:
        """Choose the reducer for a class's instances. The first rule that applies wins.

        None leaves the instances to cloudpickle.
        """
        if cls in self._registered:
            return _alone(self._registered[cls])
        if adapted := adapters.reducer_for(cls):
            return _noted(adapted)
        if cls is collections.defaultdict:
            return _alone(instances.reduce_default_dict)
        for kinds, reducer in _REDUCERS:
            if issubclass(cls, kinds):
                return reducer
        if cls not in self.dispatch_table and (handle := self._handle_reducer(cls)):
            return handle
        if spawning.is_spawn_only(cls):
            return Packer._spawn_only
        if cls.__module__ == "multiprocessing.sharedctypes" or hasattr(cls, "from_buffer_copy"):
            return Packer._ctypes
        if cls in self.dispatch_table and not instances.forwards_attributes(cls):
            self.carried.add(cls)
            return None
        if self.attributes and self.attributes.applies_to(cls):
            return _filtered(self._instance_reducer(cls), self.attributes)
        return self._instance_reducer(cls)

    def _handle_reducer(self, cls: type) -> Reducer | None:
        """Choose the reducer for a handle, a process-bound object or a wrapt proxy, or None."""
        if handles.is_process_bound(cls) and instances.has_default_pickling(cls):
            return _alone(handles.refuse)
        if reopen := handles.reducer_for(cls):
            opens = cls.__module__ != "_thread"
            return _noted(functools.partial(reopen, self.handles), opens)
        if definitions.is_wrapt_wrapper(cls):
            return _noted(functools.partial(definitions.reduce_wrapt_wrapper, self.modules))
        return None

    def _instance_reducer(self, cls: type) -> Reducer | None:
        """Choose the reducer for an ordinary class, or return None if pickle's own way is right."""
        is_library = self.modules.is_library(cls)
        is_users = written_in_python(cls) and not is_library
        if instances.forwards_attributes(cls):
            return _noted(instances.reduce_by_parts)
        if is_users and instances.loading_runs_own_code(cls):
            return _alone(instances.reduce_by_parts)
        if instances.has_default_pickling(cls):
            return Packer._sentinel if is_library else None
        if spawning.asks_about_spawning(cls):
            return _alone(spawning.reduce_shared_or_copied)
        return Packer._hooked if instances.hook_owners(cls) else None

    def _method(self, method: types.MethodType) -> Reduction | None:
        """Reduce a library's bound method to a lookup by name. Any other is left to cloudpickle."""
        if self.attributes:
            self.attributes.meet_method(method)
        name = getattr(method, "__name__", "")
        if getattr(method.__self__, name, None) != method:
            self.carried.add(name)
        elif self.modules.is_library(method.__func__):
            return getattr, (method.__self__, name)
        return None

    def _tensor(self, tensor: torch.Tensor) -> Reduction | None:
        """Reduce a plain tensor. A subclass's, or a sparse one, is left to torch's own pickling."""
        reduction = self.arrays.tensor(tensor) if type(tensor) is torch.Tensor else None
        if not reduction and tensor.requires_grad and not tensor.is_leaf:
            self.carried.add("non-leaf tensor")
        return reduction

    def _shared_list(self, items: SharedList[Any]) -> Reduction | None:
        self.arrays.shared_owners.append(items)
        return reduce_shared_list(items)

    def _spawn_only(self, obj: object) -> Reduction:
        fork_locks.make_shareable(obj)
        return self._at_start(AtStart(obj))

    def _ctypes(self, obj: object) -> Reduction | None:
        return self._at_start(AtStart(obj)) if spawning.is_shared_ctypes(obj) else None

    def _at_start(self, marked: AtStart) -> Reduction:
        """List an object that workers must be given as they start, and reduce it to its id."""
        self.at_start.append(marked.value)
        return spawning.given_at_start, (id(marked.value),)

    def _sentinel(self, obj: object) -> Reduction | None:
        """Reduce a library's object to its name, if it has no attributes and is a sentinel."""
        return None if namespace_of(obj) else instances.reduce_sentinel(obj)

    def _hooked(self, obj: Any) -> Any:
        """Reduce an instance by its pickle hooks, and add the attributes that they drop.

        A singleton's `__reduce__` may return the name of a global. If a worker could not look that
        up, the object is sent by its attributes.
        """
        cls, reduction = type(obj), obj.__reduce_ex__(5)
        if type(reduction) is not tuple:
            is_found = self.modules.is_library(cls) or self.modules.finds(cls)
            return reduction if is_found else instances.reduce_by_parts(obj)
        dropped = hooks.dropped_attributes(obj, reduction)
        restored = self.restored_attributes(obj, dropped) if dropped else {}
        return hooks.with_attributes(obj, reduction, restored) if restored else reduction


def _alone(reduce: Callable[[Any], Reduction | None]) -> Reducer:
    """Turn a function that takes only the object into a `Reducer`."""
    return lambda _, obj: reduce(obj)


def _noted(reduce: Callable[[Any], Reduction | None], opens: bool = False) -> Reducer:
    """Turn a function into a `Reducer` that also adds the object's class to `Packer.carried`.

    Pass `opens` if loading the object opens a file.
    """

    def reducer(packer: Packer, obj: Any) -> Reduction | None:
        packer.carried.add(id(type(obj)))
        packer.opens |= opens
        return reduce(obj)

    return reducer


def _filtered(inner: Reducer | None, attributes: AttributeFilter) -> Reducer:
    """Wrap one class's reducer, so that the filter can leave attributes out."""
    numbers = itertools.count()
    return lambda packer, obj: attributes.apply(obj, inner and inner(packer, obj), next(numbers))


def _bounded(inner: Reducer | None, most: int) -> Reducer:
    """Wrap one class's reducer, so that only the first `most` instances are pickled.

    Each later instance is listed in `Packer.skipped`, and a 0 takes its place in the pickle.
    """
    numbers = itertools.count()

    def reducer(packer: Packer, obj: Any) -> Any:
        if next(numbers) < most:
            return inner and inner(packer, obj)
        packer.skipped.append(obj)
        return int, ()

    return reducer


_REDUCERS: list[tuple[Any, Reducer]] = [
    (DEFINITIONS, lambda packer, obj: packer.reduce_definition(obj)),
    (np.ndarray, lambda packer, obj: packer.arrays.ndarray(obj)),
    (torch.UntypedStorage, lambda packer, obj: packer.arrays.storage(obj)),
    (torch.TypedStorage, lambda packer, obj: packer.arrays.typed_storage(obj)),
    (torch.Tensor, Packer._tensor),
    (SharedList, Packer._shared_list),
    (DistributedDataParallel, _alone(reduce_distributed)),
    # cloudpickle would drop the file name, which tracebacks need.
    (types.CodeType, lambda packer, code: (marshal.loads, (marshal.dumps(code),))),
    (types.MethodType, Packer._method),
    (AtStart, Packer._at_start),
    (memoryview, _noted(lambda view: (memoryview, (np.asarray(view),)))),
    (files.FILE_TYPES, _noted(files.reduce_file, opens=True)),
    (types.BuiltinFunctionType, _alone(definitions.reduce_native_function)),
    (property, _noted(lambda x: None if type(x) is property else instances.reduce_by_parts(x))),
    # Before Python 3.12 it has a lock, which is held while its value is being computed.
    (functools.cached_property, _noted(lambda x: (type(x), (x.func,), {"attrname": x.attrname}))),
    (functools.partialmethod, _alone(instances.reduce_by_parts)),
    (struct.Struct, _noted(lambda layout: (struct.Struct, (layout.format,)))),
    (typing.NewType, _noted(lambda x: (typing.NewType, (x.__qualname__, x.__supertype__)))),
]
