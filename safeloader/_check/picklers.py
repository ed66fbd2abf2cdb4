"""Dry runs of a pickler: they tell what it would refuse, and keep none of its output.

pickle stops at its first error. A `DryRun` is a real pickler that writes a dummy in place of each
refused object, and goes on. It records what each object was reduced to, so that `causes` can find
the paths to the refused objects without running any of their code again. There is a subclass for
each pickler: `PlainRun` here, `PackerRun` in `packing` and `BatchRun` in `batches`.

"Plain" pickle is what torch's own spawn loader uses: multiprocessing's pickler with torch's
reducers, while a process is being started. Those reducers move tensors into shared memory and
duplicate handles, which a check must not do, so `PlainRun` only imitates them.
"""

from __future__ import annotations

import copyreg
import functools
import inspect
import pickle
import socket
import sys
import types
from collections.abc import Iterable, Mapping
from multiprocessing import connection, synchronize
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import numpy as np
import torch

from safeloader._compat.processes import as_if_starting
from safeloader._inspection.graph import Edge, Reduction, class_attribute
from safeloader._inspection.values import RANDOM_GENERATORS
from safeloader._interrupts import raise_if_from_handler, without_collector
from safeloader._user_code import Line, user_line

PROTOCOL = 5
LEFT_OUT: Reduction = (int, ())  # stands for an object whose contents are not looked at
# The ids of the functions by which pickle makes an empty instance, before it sets the state.
MAKE_BLANKS = {id(getattr(copyreg, name)) for name in ("__newobj__", "__newobj_ex__")}
PICKLE_HOOKS = ("__reduce_ex__", "__reduce__", "__getstate__")
_PIPE_END: Any = getattr(connection, "PipeConnection", connection.Connection)
_LONGEST_MESSAGE = 300


class LookupFailsOnLoad(pickle.UnpicklingError):
    """The object can be dumped, but its `__getattr__` will break the load."""


class Refusal(NamedTuple):
    """What a report needs to know of an error. The error itself would keep the dataset alive."""

    cls: type[BaseException]
    message: str
    raised_at: Line | None  # the innermost line of the user's code in its traceback

    @classmethod
    def of(cls, error: Exception) -> Refusal:
        """Describe an error. If a signal handler raised it, it is no refusal, and is raised."""
        raise_if_from_handler(error)
        try:
            message = str(error)[:_LONGEST_MESSAGE]
        except Exception as failure:
            raise_if_from_handler(failure)
            message = ""
        return cls(type(error), message, user_line(error))


class Sink:
    """A file that counts the bytes written to it, and drops them."""

    def __init__(self) -> None:
        self.size = 0

    def write(self, data: Any) -> None:
        self.size += memoryview(data).nbytes


class _NoProcess:
    """Stands for the process that multiprocessing is starting, and duplicates no handle for it."""

    DupFd = int

    @staticmethod
    def duplicate_for_child(handle: int) -> int:
        return handle


class DryRun(pickle.Pickler):
    """Dumps objects as another pickler would, and goes on past each object that it refuses.

    An object is dumped only once, however many calls of `try_out` lead to it.

    Args:
        reducers: The other pickler's `dispatch_table`.
        skipped: Objects to take as fine without looking at them.
    """

    # multiprocessing pickles its locks and queues only while it is starting a process.
    starting: object = _NoProcess()

    def __init__(self, reducers: Mapping[type, Any], skipped: Iterable[object] = ()) -> None:
        self.sink = Sink()
        super().__init__(self.sink, PROTOCOL, buffer_callback=self.sink.write)
        self.dispatch_table = reducers
        # These three are keyed by the id of an object.
        self.skipped = {id(obj): obj for obj in skipped}
        self.reductions: dict[int, Reduction] = {}
        self.refusals: dict[int, Refusal] = {}
        self._alike: dict[tuple[type, type, str], Refusal] = {}
        self.memo = {id(obj): (n, obj) for n, obj in enumerate(self.skipped.values())}

    def override(self, obj: Any) -> Any:
        """Do what the other pickler's `reducer_override` would, but change and copy nothing."""
        raise NotImplementedError

    def veto(self, obj: object, reduction: Reduction) -> None:
        """Raise if `obj` cannot be sent although it was reduced, as when loading it would fail."""

    def variables(self, obj: object, state: Any) -> list[Edge] | None:
        """Return an edge to each variable that is sent along with `obj`, or None if there are none.

        safeloader's pickler sends a function with the globals and captured variables that it reads,
        and lists them in the `state` of the function's reduction. Plain pickle sends no variables.
        """
        return None

    @without_collector
    def try_out(self, *objects: object) -> None:
        """Dump each object. An object counts as refused if pickle gives up inside it."""
        for obj in objects:
            try:
                as_if_starting(self.starting, self.dump, obj)
            except Exception as error:
                self.refusals[id(obj)] = Refusal.of(error)

    def reducer_override(self, obj: object) -> Any:
        try:
            if (reduction := self._reduce(obj)) is not None:
                # It is kept before the veto, since a vetoed object may hold further offenders.
                self.reductions[id(obj)] = reduction
                self.veto(obj, reduction)
        except RecursionError:
            raise  # a reduction may make new objects without end
        except Exception as error:
            self.refusals[id(obj)] = self._refusal(obj, error)
            reduction = self.reductions.get(id(obj), LEFT_OUT)
        return _with_items(reduction, iter) if reduction else NotImplemented

    def _reduce(self, obj: object) -> Reduction | None:
        """Try the ways to reduce an object in pickle's order, or raise what pickle would.

        The result is None for an object that is pickled by its name, such as most functions.
        """
        cls, reduction = type(obj), self.override(obj)
        if reduction is NotImplemented and cls is not type and cls is not types.FunctionType:
            if reducer := self.dispatch_table.get(cls):
                reduction = reducer(obj)
            elif not issubclass(cls, type):
                reduction = obj.__reduce_ex__(PROTOCOL)
        if _can_be_written(obj, reduction):
            return _with_items(reduction, list)
        if type(obj) is types.FunctionType and "<" in obj.__qualname__:
            raise pickle.PicklingError("it has no global name")  # as pickle would, but sooner
        pickle.dumps(obj, PROTOCOL)  # it looks the name up, or says what is wrong
        return None

    def _refusal(self, obj: object, error: Exception) -> Refusal:
        """Describe an error. Objects that fail alike share the result, as there may be millions."""
        if len(error.args) != 1 or type(error.args[0]) is not str:
            return Refusal.of(error)
        key = type(obj), type(error), error.args[0]
        if key not in self._alike:
            self._alike[key] = Refusal.of(error)
        return self._alike[key]


def _can_be_written(obj: object, reduction: Any) -> bool:
    """Whether pickle would accept this as a reduction. If it met any other, it could not go on."""
    if not isinstance(reduction, tuple) or not 2 <= len(reduction) <= 6:
        return False
    if id(reduction[0]) in MAKE_BLANKS:  # a proxy or a mock may pose as another class
        return reduction[1][0] is obj.__class__
    return callable(reduction[0]) and isinstance(reduction[1], tuple)


def _with_items(reduction: Reduction, convert: Any) -> Reduction:
    """Convert the items and the entries of a container's reduction, with `list` or `iter`.

    pickle takes them as iterators and uses those up, so a run records them as lists.
    """
    if reduction[3:5] == (None, None):
        return reduction
    items = [None if part is None else convert(part) for part in reduction[3:5]]
    return *reduction[:3], *items, *reduction[5:]


class PlainRun(DryRun):
    """Imitates the pickler of torch's spawn loader, and refuses what it could dump but not load.

    It counts the bytes, and lists the random generators and the main script's definitions that it
    meets. It is stricter than torch in two things. It refuses a socket, which all workers would
    share, and a tensor on a device, which would start CUDA in each worker.
    """

    def __init__(self, skipped: Iterable[object] = ()) -> None:
        super().__init__(ForkingPickler(Sink()).dispatch_table, skipped)
        self.array_bytes = self.tensor_bytes = 0  # `sink.size` leaves these out
        self.generators: list[object] = []
        self.definitions: list[Any] = []
        self._storages: set[int] = set()
        self._ordinary: set[type] = set()  # the classes for which `override` has nothing to do
        # The cache ends with the run, since a notebook may mend a class in place.
        self._lookup_fails: Any = functools.cache(_lookup_fails)

    @property
    def total_bytes(self) -> int:
        return self.sink.size + self.array_bytes + self.tensor_bytes

    def override(self, obj: Any) -> Any:
        cls = type(obj)
        if cls in self._ordinary:
            return NotImplemented
        if issubclass(cls, torch.Tensor):
            refuse_device(obj)
            if cls in self.dispatch_table:  # torch has none for a subclass
                return self._tensor(obj)
        elif cls is torch.UntypedStorage:
            return self._storage(obj)
        elif issubclass(cls, np.ndarray) and not pickles_itself(obj):
            self.array_bytes += obj.nbytes
            return reduce_array(obj)
        elif issubclass(cls, _PIPE_END):
            obj.fileno()  # raises if it is closed
            return LEFT_OUT
        elif issubclass(cls, synchronize.SemLock):
            # Before Python 3.11.5 such a lock is dumped without complaint, and crashes the child.
            if sys.platform != "win32" and obj.__getstate__()[3] is None:
                raise pickle.PicklingError("the lock is from the fork context")
        elif issubclass(cls, (socket.socket, torch.cuda.Event)):
            raise pickle.PicklingError("it belongs to this process")
        elif issubclass(cls, RANDOM_GENERATORS):
            self.generators.append(obj)
        elif not issubclass(cls, (type, types.FunctionType)):
            self._ordinary.add(cls)
        elif obj.__module__ == "__main__":
            self.definitions.append(obj)
        return NotImplemented

    def veto(self, obj: object, reduction: Reduction) -> None:
        if type(obj) is types.MethodType and _is_misnamed(obj):
            raise pickle.UnpicklingError(f"there is no method named {obj.__name__}")
        has_state = len(reduction) > 2 and reduction[2] is not None
        if has_state and id(reduction[0]) in MAKE_BLANKS and self._lookup_fails(type(obj)):
            raise LookupFailsOnLoad

    def _tensor(self, tensor: torch.Tensor) -> Reduction:
        """Refuse a tensor that cannot be sent, or else count its storage without sharing it."""
        if tensor.requires_grad and not tensor.is_leaf:
            raise pickle.PicklingError("the tensor is not a leaf")
        if tensor.is_cpu and not tensor.is_nested and tensor.layout is torch.strided:
            self._storage(tensor.untyped_storage())
        return LEFT_OUT

    def _storage(self, storage: torch.UntypedStorage) -> Reduction:
        """Count a storage's bytes once, however many tensors share the storage."""
        if storage.device.type != "cpu":
            raise pickle.PicklingError("the storage is not on the host")
        if storage.data_ptr() not in self._storages:
            self._storages.add(storage.data_ptr())
            self.tensor_bytes += storage.nbytes()
        return LEFT_OUT


class QuickRun(PlainRun):
    """Leaves most objects to pickle's C code, once it has seen an instance of their class.

    That takes less than half the time. It tells whether anything is refused, but it may stop at
    the first such object, and it records too little to find a path.
    """

    def reducer_override(self, obj: object) -> Any:
        cls = type(obj)
        if cls in self._ordinary and cls is not types.MethodType and not self._lookup_fails(cls):
            return NotImplemented
        return super().reducer_override(obj)


def is_on_device(tensor: Any) -> bool:
    return not (tensor.is_cpu or tensor.is_meta)


def refuse_device(tensor: Any) -> None:
    if is_on_device(tensor):
        raise pickle.PicklingError("the tensor is not on the host")


def pickles_itself(array: np.ndarray[Any, Any]) -> bool:
    """Whether the array's class, or a base from outside NumPy, has a hook like `__reduce__`."""
    own = (base for base in type(array).__mro__[:-1] if not base.__module__.startswith("numpy"))
    return any(hook in vars(base) for base in own for hook in PICKLE_HOOKS)


def objects_in(array: np.ndarray[Any, Any]) -> list[Any] | None:
    """The items of an array of Python objects as a flat list, or None for any other array."""
    holds_objects = array.dtype.hasobject and array.dtype.kind in "OV"
    return np.asarray(array).ravel().tolist() if holds_objects else None


def reduce_array(array: np.ndarray[Any, Any]) -> Reduction:
    """Reduce an array to its class and the objects that it refers to, without copying its bytes."""
    return list, (type(array),), None, iter(objects_in(array) or ())


def _is_misnamed(method: types.MethodType) -> bool:
    """Whether a bound method would fail to load because its object has no attribute of that name.

    pickle loads a method as `getattr(obj, method.__name__)`. That misses a lambda, and a method
    such as `__private`, whose attribute has a mangled name.
    """
    owner = method.__self__
    if class_attribute(type(owner), "__getattr__") is not None:
        return False
    return inspect.getattr_static(owner, getattr(method, "__name__", ""), None) is None


def _lookup_fails(cls: Any) -> bool:
    """Whether loading an instance of this class would go wrong in its `__getattr__`.

    pickle looks up `__setstate__` on an empty instance. A `__getattr__` that forwards to
    `self.inner` then recurses without end, since there is no `inner` yet. This function makes an
    empty instance and tries the same look-up.
    """
    if class_attribute(cls, "__getattr__") is None:
        return False
    if class_attribute(cls, "__setstate__") or class_attribute(cls, "__del__"):
        return False  # pickle will not ask, or an empty instance is not safe to make
    constructors = (vars(base).get("__new__") for base in cls.__mro__)
    blank = None
    try:
        blank = next(x for x in constructors if isinstance(x, types.BuiltinFunctionType))(cls)
        return not callable(blank.__setstate__)
    except Exception as error:
        raise_if_from_handler(error)
        return blank is not None and not isinstance(error, AttributeError)
