"""Dry runs of a pickler: they tell what it would refuse, and keep none of its output.

A check can run a pickler in two ways:

- Whole. A `Survey` dumps the objects into a `Sink` at the speed of pickle's C code. That is all
  that a clean check costs, but it stops at the first error.
- One object at a time. `Rules.reduce` takes the single step that the pickler would take for an
  object, so that `causes` can follow it and go on past each error. There is a subclass of `Rules`
  for each pickler: `PlainRules` here, `PackerRules` in `packing` and `BatchRules` in `batches`.

"Plain" pickle is what torch's own spawn loader uses: multiprocessing's pickler with torch's
reducers, while a process is being started. Those reducers move tensors into shared memory and
duplicate handles, which a check must not do, so `PlainPickler` only imitates them.
"""

from __future__ import annotations

import copyreg
import inspect
import pickle
import socket
import sys
import types
from collections.abc import Callable, Iterable, Mapping
from multiprocessing import connection, synchronize
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from safeloader._compat.processes import as_if_starting
from safeloader._inspection.graph import ATOMS, Edge, Node, Step, class_attribute, contents, walk
from safeloader._inspection.values import RANDOM_GENERATORS
from safeloader._interrupts import raise_if_from_handler
from safeloader._user_code import Line, namespace_of, user_line

_T = TypeVar("_T")
_Handler = Callable[[Any, Any], Any]
Reduction = tuple[Any, ...]  # what `__reduce__` returns: a callable, its arguments, the state, ...

PROTOCOL = 5
LEFT_OUT: Reduction = (int, ())  # stands for an object whose contents are not looked at
# The ids of the functions by which pickle makes an empty instance, before it sets the state.
MAKE_BLANKS = {id(getattr(copyreg, name)) for name in ("__newobj__", "__newobj_ex__")}
_PICKLE_HOOKS = ("__reduce_ex__", "__reduce__", "__getstate__")
_LONGEST_MESSAGE = 300
_MOST_PARTS = 300
_DEEPEST_PART = 6
_LONGEST_SPLIT = 16  # a container with more items is measured as one part


class LookupFailsOnLoad(pickle.UnpicklingError):
    """The object can be dumped, but its `__getattr__` will break the load."""


class Refusal(NamedTuple):
    """What a report needs to know of an error. The error itself would keep the dataset alive."""

    cls: type[BaseException]
    text: str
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
        text = f"{type(error).__name__}: {message}".removesuffix(": ")
        return cls(type(error), text, user_line(error))


class Sink:
    """A file that counts the bytes written to it, and drops them."""

    def __init__(self) -> None:
        self.size = 0

    def write(self, data: Any) -> None:
        self.size += memoryview(data).nbytes


class Rules:
    """Tells what a pickler would do with a single object. There is a subclass for each pickler."""

    def __init__(self) -> None:
        self._pickler: Any = None
        self._found_by_name: dict[int, object] = {}
        self._refusals: dict[tuple[type, type, str], Refusal] = {}

    def new_pickler(self) -> pickle.Pickler:
        """Make a pickler that changes nothing, copies no array, and writes nowhere."""
        raise NotImplementedError

    def fresh(self) -> Rules:
        """Make the same rules anew for another pass, since a pickler remembers what it has met."""
        return type(self)()

    def veto(self, obj: object, reduction: Reduction) -> None:
        """Raise if `obj` cannot be sent although it was reduced, as when loading it would fail."""

    def variables(self, obj: object, state: Any) -> list[Edge] | None:
        """Return an edge to each variable that is sent along with `obj`, or None if there are none.

        safeloader's pickler sends a function with the globals and captured variables that it reads,
        and lists them in the `state` of the function's reduction. Plain pickle sends no variables.
        """
        return None

    def reduce(self, obj: object) -> Reduction | None:
        """Take the pickler's one step for `obj`, or raise what the pickler would.

        The result is None for an object that is pickled by its name, such as most functions.
        """
        reduction = self._ask_pickler(obj)
        if isinstance(reduction, tuple) and 2 <= len(reduction) <= 6:
            return reduction
        if id(obj) not in self._found_by_name:
            if type(obj) is types.FunctionType and "<" in obj.__qualname__:
                raise pickle.PicklingError("it has no global name")  # as pickle would, but sooner
            pickle.dumps(obj, PROTOCOL)
            self._found_by_name[id(obj)] = obj
        return None

    def refusal(self, obj: object, error: Exception) -> Refusal:
        """Describe an error. Objects that fail alike share the result, as there may be millions."""
        if len(error.args) != 1 or type(error.args[0]) is not str:
            return Refusal.of(error)
        key = type(obj), type(error), error.args[0]
        if key not in self._refusals:
            self._refusals[key] = Refusal.of(error)
        return self._refusals[key]

    def _ask_pickler(self, obj: object) -> object:
        """Try the ways to reduce an object in the order in which pickle tries them."""
        if self._pickler is None:
            self._pickler = self.new_pickler()
        reduction = self._pickler.reducer_override(obj)
        if reduction is not NotImplemented:
            return reduction
        cls = type(obj)
        if cls is type or cls is types.FunctionType:
            return None
        if reducer := self._pickler.dispatch_table.get(cls):
            return reducer(obj)
        return None if issubclass(cls, type) else obj.__reduce_ex__(PROTOCOL)


def dump_past_refusals(obj: object, rules: Rules, skipped: Iterable[object] = ()) -> bool:
    """Dump `obj` with each refused object left out. Return False if pickle ran out of stack."""
    pickler = _TolerantPickler(rules)
    _skip(pickler, skipped)
    try:
        pickler.dump(obj)
    except Exception as error:
        return not issubclass(Refusal.of(error).cls, RecursionError)
    return True


class _TolerantPickler(pickle.Pickler):
    """A pickler that follows `rules`, and writes a dummy in place of each object they refuse."""

    def __init__(self, rules: Rules) -> None:
        super().__init__(Sink(), PROTOCOL, buffer_callback=lambda buffer: None)
        self._rules = rules

    def reducer_override(self, obj: object) -> Any:
        try:
            return self._rules.reduce(obj) or NotImplemented
        except RecursionError:
            raise
        except Exception as error:
            self._rules.refusal(obj, error)  # which lets a signal handler's error through
            return LEFT_OUT


def _skip(pickler: pickle.Pickler, objects: Iterable[object]) -> None:
    """Make the pickler take these objects as already written."""
    pickler.memo = {id(obj): (n, obj) for n, obj in enumerate(objects)}


def as_if_spawning(work: Callable[..., _T], *arguments: Any) -> _T:
    """Call `work` as if a process were being started, so that it can pickle locks and queues.

    multiprocessing refuses to pickle them at any other time.
    """
    return as_if_starting(_NoProcess(), work, *arguments)


class _NoProcess:
    """Stands for the process that multiprocessing is starting, and duplicates no handle for it."""

    DupFd = int

    @staticmethod
    def duplicate_for_child(handle: int) -> int:
        return handle


class PlainRules(Rules):
    """The rules of torch's spawn loader. They also refuse objects that dump but fail to load."""

    def __init__(self) -> None:
        super().__init__()
        self._lookup_fails: dict[type, bool] = {}

    def new_pickler(self) -> PlainPickler:
        return PlainPickler()

    def veto(self, obj: object, reduction: Reduction) -> None:
        cls = type(obj)
        if type(obj) is types.MethodType and _is_misnamed(obj):
            raise pickle.UnpicklingError(f"there is no method named {obj.__name__}")
        if cls not in self._lookup_fails:
            self._lookup_fails[cls] = _lookup_fails(cls)
        has_state = len(reduction) > 2 and reduction[2] is not None
        if self._lookup_fails[cls] and has_state and id(reduction[0]) in MAKE_BLANKS:
            raise LookupFailsOnLoad


class PlainPickler(pickle.Pickler):
    """Imitates the pickler of torch's spawn loader, and keeps none of its output.

    It counts the bytes, and lists the random generators and the main script's definitions that it
    meets. It is stricter than torch in two things. It refuses a socket, which all workers would
    share, and a tensor on a device, which would start CUDA in each worker.
    """

    def __init__(self) -> None:
        self._sink = Sink()
        super().__init__(self._sink, PROTOCOL, buffer_callback=self._sink.write)
        self.dispatch_table = ForkingPickler(self._sink).dispatch_table
        self._handlers: dict[type, _Handler | None] = {}
        self._storages: set[int] = set()
        self.array_bytes = self.tensor_bytes = 0
        self.generators: list[object] = []  # random generators
        self.definitions: list[Any] = []  # the functions and classes of the main script
        self.doubtful = False  # whether it met something that dumps, but may fail to load

    @property
    def pickled_bytes(self) -> int:
        """The bytes so far, without the contents of arrays and tensors."""
        return self._sink.size

    @property
    def total_bytes(self) -> int:
        return self._sink.size + self.array_bytes + self.tensor_bytes

    def reducer_override(self, obj: object) -> Any:
        # This runs for each object of the dataset, so the choice is made once for each class.
        try:
            handler = self._handlers[type(obj)]
        except KeyError:
            handler = self._handlers[type(obj)] = self._choose_handler(type(obj))
        return NotImplemented if handler is None else handler(self, obj)

    def _choose_handler(self, cls: type) -> _Handler | None:
        """Return the method that handles instances of a class, or None to leave them to pickle."""
        if issubclass(cls, torch.Tensor) and cls in self.dispatch_table:
            return PlainPickler._tensor
        for bases, handler in _HANDLERS:
            if issubclass(cls, bases):
                return handler
        return PlainPickler._doubt if _lookup_fails(cls) else None

    def _tensor(self, tensor: torch.Tensor) -> Any:
        """Refuse a tensor that cannot be sent, or else count its storage without sharing it."""
        self._require_host(tensor)
        if tensor.requires_grad and not tensor.is_leaf:
            raise pickle.PicklingError("the tensor is not a leaf")
        if tensor.is_cpu and not tensor.is_nested and tensor.layout is torch.strided:
            self._storage(tensor.untyped_storage())
        return LEFT_OUT

    def _require_host(self, tensor: torch.Tensor) -> Any:
        refuse_device(tensor)
        return NotImplemented

    def _storage(self, storage: Any) -> Any:
        """Count a storage's bytes once, however many tensors share the storage."""
        if type(storage) is not torch.UntypedStorage:
            return NotImplemented  # torch's reducer only unwraps it
        if storage.device.type != "cpu":
            raise pickle.PicklingError("the storage is not on the host")
        if storage.data_ptr() not in self._storages:
            self._storages.add(storage.data_ptr())
            self.tensor_bytes += storage.nbytes()
        return LEFT_OUT

    def _array(self, array: np.ndarray[Any, Any]) -> Any:
        if pickles_itself(array):
            return NotImplemented
        self.array_bytes += array.nbytes
        return reduce_array(array)

    def _semaphore(self, lock: Any) -> Any:
        # Before Python 3.11.5 such a lock is dumped without complaint, and crashes the child.
        if sys.platform != "win32" and lock.__getstate__()[3] is None:
            raise pickle.PicklingError("the lock is from the fork context")
        return NotImplemented

    def _connection(self, end: Any) -> Any:
        end.fileno()  # raises if it is closed
        return LEFT_OUT

    def _refuse(self, obj: object) -> Any:
        raise pickle.PicklingError("it belongs to this process")

    def _generator(self, generator: object) -> Any:
        self.generators.append(generator)
        return NotImplemented

    def _definition(self, definition: Any) -> Any:
        if definition.__module__ == "__main__":
            self.definitions.append(definition)
        return NotImplemented

    def _method(self, method: types.MethodType) -> Any:
        return self._doubt(method) if _is_misnamed(method) else NotImplemented

    def _doubt(self, obj: object) -> Any:
        """Note that an object may fail to load, so that the check goes on to walk the roots."""
        self.doubtful = True
        return NotImplemented


_HANDLERS: tuple[tuple[type | tuple[type, ...], _Handler], ...] = (
    (torch.Tensor, PlainPickler._require_host),  # a subclass for which torch has no reducer
    (torch.UntypedStorage, PlainPickler._storage),
    (np.ndarray, PlainPickler._array),
    (synchronize.SemLock, PlainPickler._semaphore),
    (getattr(connection, "PipeConnection", connection.Connection), PlainPickler._connection),
    ((socket.socket, torch.cuda.Event), PlainPickler._refuse),
    (RANDOM_GENERATORS, PlainPickler._generator),
    ((type, types.FunctionType), PlainPickler._definition),
    (types.MethodType, PlainPickler._method),
)


def is_on_device(tensor: Any) -> bool:
    return not (tensor.is_cpu or tensor.is_meta)


def refuse_device(tensor: Any) -> None:
    if is_on_device(tensor):
        raise pickle.PicklingError("the tensor is not on the host")


def pickles_itself(array: np.ndarray[Any, Any]) -> bool:
    """Whether the array's class, or a base from outside NumPy, has a hook like `__reduce__`."""
    own = (base for base in type(array).__mro__[:-1] if not base.__module__.startswith("numpy"))
    return any(hook in vars(base) for base in own for hook in _PICKLE_HOOKS)


def objects_in(array: np.ndarray[Any, Any]) -> list[Any] | None:
    """The items of an array of Python objects as a flat list, or None for any other array."""
    holds_objects = array.dtype.hasobject and array.dtype.kind in "OV"
    return np.asarray(array).ravel().tolist() if holds_objects else None


def reduce_array(array: np.ndarray[Any, Any]) -> Reduction:
    """Reduce an array to its class and the objects that it refers to, without copying its bytes."""
    objects = objects_in(array)
    return list, (type(array),), None, None if objects is None else iter(objects)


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
    built_in = next(base for base in cls.__mro__ if _has_native_new(base))
    try:
        blank = built_in.__new__(cls)
    except Exception as error:
        raise_if_from_handler(error)
        return False
    try:
        return not callable(blank.__setstate__)
    except Exception as error:
        raise_if_from_handler(error)
        return not isinstance(error, AttributeError)


def _has_native_new(cls: type) -> bool:
    return isinstance(vars(cls).get("__new__"), types.BuiltinFunctionType)


class Survey:
    """One dump of some objects by plain pickle, and what it showed.

    The objects are dumped part by part by one pickler. Its memo keeps anything from being dumped
    twice, so this costs the same as a single dump, and also gives the size of each part.

    Args:
        roots: The objects, by the names that their paths start with.
        skipped: Objects to take as fine without looking at them.
    """

    def __init__(self, roots: Mapping[str, object], skipped: Iterable[object] = ()) -> None:
        self._seen = {id(obj): obj for obj in skipped}
        self.skipped = [*self._seen.values()]
        self.roots: dict[str, object] = {}
        self.pickler = PlainPickler()
        self.first_error: tuple[str, Refusal] | None = None  # with the name of the root
        self.sizes: list[tuple[int, Node]] = []  # the bytes of each part
        self.pickled_sizes: list[tuple[int, Node]] = []  # the same, without arrays' contents
        self.generators: list[tuple[object, Node]] = []  # each with the part that holds it
        _skip(self.pickler, self.skipped)
        self.add(roots)

    @property
    def is_clean(self) -> bool:
        """Whether torch's spawn loader could surely send all of the roots."""
        return self.first_error is None and not self.pickler.doubtful

    def add(self, roots: Mapping[str, object]) -> None:
        """Dump further roots. What they share with the earlier roots is not dumped again."""
        self.roots.update(roots)
        for part in self._parts(roots):
            as_if_spawning(self._dump, part)

    def _parts(self, roots: Mapping[str, object]) -> list[Node]:
        """Split the upper levels of the roots into parts, in the order in which to dump them."""
        split: list[Node] = []
        room = _MOST_PARTS - len(self._seen) + len(self.skipped)

        def edges(node: Node) -> list[Edge]:
            nonlocal room
            inner = _split(node.obj) if node.depth < _DEEPEST_PART else []
            if not 0 < len(inner) <= room:
                return []
            room -= len(inner)
            split.append(node)
            return inner

        nodes = [*walk(roots, edges, self._seen)]
        # A holder goes after all that it holds. Otherwise it would be charged with their bytes.
        return [node for node in nodes if node not in split] + split[::-1]

    def _dump(self, part: Node) -> None:
        pickler = self.pickler
        size, pickled = pickler.total_bytes, pickler.pickled_bytes
        generators = len(pickler.generators)
        try:
            pickler.dump(part.obj)
        except Exception as error:
            self.first_error = self.first_error or (part.chain()[0].key, Refusal.of(error))
        self.sizes.append((pickler.total_bytes - size, part))
        self.pickled_sizes.append((pickler.pickled_bytes - pickled, part))
        self.generators += [(each, part) for each in pickler.generators[generators:]]


def _split(obj: Any) -> list[Edge]:
    """List the items or attributes of an object that can be dumped and measured separately.

    The list is empty for a long container, and for an object that controls its own pickling, since
    that object might leave some of its attributes out.
    """
    cls = type(obj)
    if cls in (list, tuple, dict):
        return [*contents(obj)] if len(obj) <= _LONGEST_SPLIT else []
    if cls in ATOMS or cls in copyreg.dispatch_table or issubclass(cls, (type, *RANDOM_GENERATORS)):
        return []
    own = namespace_of(obj)
    if len(own) > _MOST_PARTS or not _has_default_pickling(cls) or own.keys() & _PICKLE_HOOKS:
        return []
    return [(Step.ATTRIBUTE, name, value) for name, value in own.items() if type(name) is str]


def _has_default_pickling(cls: type) -> bool:
    """Whether the class leaves pickling to `object`, so that all of its `__dict__` is pickled."""
    if cls.__module__ == "builtins" or class_attribute(cls, "__getattr__"):
        return False
    return all(class_attribute(cls, hook) is vars(object).get(hook) for hook in _PICKLE_HOOKS)
