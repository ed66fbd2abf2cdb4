"""Builds the object in one pickle, with or without trust, and works out why that failed.

`unpickle` is the way in. It uses one of three unpicklers:

    not trusted   `RestrictedUnpickler`, which applies `restrictions.py` to each opcode,
                  (or its subclass in `placeholders.py`, which stands in for what it would refuse)
    trusted       `_Trusting`, Python's fast unpickler in C
    trusted, but that failed on a string of Python 2   `_TrustingPython2`, from the start again

All three ask `ReadOptions.replacement` before they look up a global. That is how the reader puts
its own functions in place of torch's, to choose the device and to check sizes.

An error from an unpickler seldom tells the user what to do: a damaged file can raise almost
anything, and a refusal names only the first class that needs trust. So after a failure `outline`
reads the opcodes again, building nothing, and `_diagnose` chooses the message from what it finds.
A load that succeeds at once never pays for that second pass.
"""

from __future__ import annotations

import datetime
import pickle
import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, BinaryIO, ClassVar

import numpy as np
import torch

from safeloader._checkpoint.byte_streams import CHUNK
from safeloader._checkpoint.load_errors import (
    WITHOUT_CLASSES,
    Damaged,
    FromJoblib,
    OverLimit,
    Problem,
    Refused,
    Unbuildable,
)
from safeloader._checkpoint.opcodes import BoundedReader, Outline, outline
from safeloader._checkpoint.restrictions import (
    PATHS,
    WITH_ATTRIBUTES,
    Allowed,
    NestingGuard,
    PendingDtype,
    check_call,
    fill_array,
    numpy_scalar,
    too_deep,
)
from safeloader._compat.serialization import PythonUnpickler, modern_name, storage_kind
from safeloader._interrupts import raise_if_from_handler


@dataclass(frozen=True)
class ReadOptions:
    """How to read the pickles of one file."""

    trusted: bool
    checksummed: bool  # the bytes are known to be those that were written
    replacements: Mapping[str, Any]  # what to use in place of a global, by its full name
    restricted: type[RestrictedUnpickler]  # the unpickler to use without trust
    encoding: str = "utf-8"  # of strings from Python 2

    def replacement(self, module: str, name: str) -> Any:
        """Return what is used in place of this global, trusted or not, or else None."""
        if _is_joblib_array(module, name):
            raise FromJoblib()
        full_name = f"{module}.{name}"
        found = self.replacements.get(full_name) or PATHS.get(full_name)
        return found or storage_kind(module, name)


def unpickle(
    stream: BinaryIO, options: ReadOptions, persistent_load: Callable[[Any], Any] | None = None
) -> Any:
    """Build the pickle at the stream's position, and leave the stream just after that pickle.

    `persistent_load` is given each of torch's references to tensor data, and returns the storage.
    """
    start = stream.tell()

    def run(unpickler: Any) -> Any:
        stream.seek(start)
        unpickler.replacement = options.replacement
        if persistent_load is not None:
            unpickler.persistent_load = persistent_load
        return unpickler.load()

    def survey() -> Outline:
        stream.seek(start)
        return outline(stream)

    try:
        if not options.trusted:
            return run(options.restricted(stream, options.encoding))
        try:
            return run(_Trusting(stream, encoding=options.encoding))
        except ValueError as error:
            raise_if_from_handler(error)
            # Bytes of Python 2 end here: they fail to decode, or leave an array too short.
            if options.encoding == "latin1" or not survey().has_python_2_bytes:
                raise
        return run(_TrustingPython2(stream, options.encoding))
    except (Damaged, FromJoblib, OverLimit, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise_if_from_handler(error)
        if (problem := _diagnose(error, survey(), options)) is None:
            raise
        raise problem from (None if isinstance(error, Problem) else error)


def _diagnose(error: Exception, found: Outline, options: ReadOptions) -> Problem | None:
    """Return the `Problem` that explains an unpickler's error, or None to let the error pass."""
    if any(_is_joblib_array(*name) for name in found.names):
        return FromJoblib()
    # Damage comes before a refusal. Otherwise a garbled name would ask the user for trust.
    if found.flaw and not options.checksummed:
        return Damaged(found.flaw)
    if isinstance(error, Refused):
        names = [".".join(name) for name in found.names if not options.replacement(*name)]
        return Refused([*error.names, *Allowed().refused(names)], error.other)
    is_of_the_system = isinstance(error, OSError) and error.errno is not None
    if is_of_the_system or isinstance(error, MemoryError) or "allocate memory" in str(error):
        return None
    if options.trusted and not isinstance(error, pickle.UnpicklingError):
        return None  # the file's own classes raised it, and the user needs its traceback
    if isinstance(error, RecursionError):
        return too_deep()
    return Unbuildable(error) if options.checksummed else Damaged(error)


def _is_joblib_array(module: str, name: str) -> bool:
    """Whether this global is joblib's marker for raw array bytes, which are not valid opcodes."""
    return "joblib.numpy_pickle" in module and name.endswith("ArrayWrapper")


# ---- Strings of Python 2 ----


# The callables whose string arguments are really bytes. The last is NumPy's own `scalar`.
_TAKE_BYTES = (
    *(datetime.date, datetime.datetime, datetime.time),
    *(numpy_scalar, np.float64().__reduce__()[0]),
)


class _Python2Unpickler(PythonUnpickler):
    """An unpickler that copes with Python 2's `str`, which held both text and bytes.

    A string is decoded as text where it can be, so that "café" stays "café". But NumPy and
    `datetime` kept raw data in strings, and need it decoded as Latin-1, one character for each
    byte. Which kind a string is shows only when it is used. So both forms are kept, and the Latin-1
    form is swapped in when the string is passed to NumPy or `datetime`.
    """

    dispatch: ClassVar[dict[int, Any]] = dict(PythonUnpickler.dispatch)

    replacement: Callable[[str, str], Any]  # `unpickle` sets it

    def __init__(self, stream: BinaryIO, encoding: str) -> None:
        self._source: Any = BoundedReader(stream)
        super().__init__(self._source, encoding=encoding)
        # By the id of a decoded string: the string, kept so that no other object gets that id, and
        # its Latin-1 form.
        self._as_latin1: dict[int, tuple[str, str]] = {}

    def decode(self, data: bytes) -> str:
        """Decode a string of Python 2, and remember its Latin-1 form if that differs."""
        try:
            text = super().decode(data)
        except UnicodeDecodeError:
            return data.decode("latin1")
        if len(text) != len(data):  # otherwise both decodings give the same string
            self._as_latin1[id(text)] = text, data.decode("latin1")
        return text

    def reduce(self) -> None:
        """Handle REDUCE, which calls a function with the tuple on top of the stack."""
        if self._as_latin1 and any(self.stack[-2] is each for each in _TAKE_BYTES):
            self._restore_bytes()
        PythonUnpickler.dispatch[pickle.REDUCE[0]](self)

    def build(self) -> None:
        """Handle BUILD, which sets an object's state."""
        if self._as_latin1 and isinstance(self.stack[-2], np.ndarray):
            self._restore_bytes()
        self.set_state()

    def set_state(self) -> None:
        """Give the state on top of the stack to the object below it."""
        PythonUnpickler.dispatch[pickle.BUILD[0]](self)

    def _restore_bytes(self) -> None:
        """Swap each string in the tuple on top of the stack for its Latin-1 form."""
        if isinstance(items := self.stack[-1], tuple):
            self.stack[-1] = tuple(self._as_latin1.get(id(item), (item,))[-1] for item in items)

    dispatch[pickle.REDUCE[0]] = reduce
    dispatch[pickle.BUILD[0]] = build


# ---- With trust ----


class _ImportsAnything:
    """A mixin that lets an unpickler import any global that has no replacement."""

    replacement: Callable[[str, str], Any]

    def find_class(self, module: str, name: str) -> Any:
        """Import a global. If it is missing, the error says how to do without it."""
        module = "torch._tensor" if module == "torch.tensor" else module  # renamed in torch 1.9
        try:
            return self.replacement(module, name) or super().find_class(module, name)  # type: ignore[misc]
        except (ImportError, AttributeError) as error:
            instead = WITHOUT_CLASSES.format(" in place of trusted=True")
            text = f"{error}\nThe file needs {module}.{name}. Fix: make it importable. {instead}"
            error.args = (text,)
            if isinstance(error, ImportError):
                error.msg = text
            raise


class _Trusting(_ImportsAnything, pickle.Unpickler):
    """Builds anything, with the unpickler in C."""


class _TrustingPython2(_ImportsAnything, _Python2Unpickler):
    """Builds anything, more slowly, from a pickle of Python 2 that holds raw bytes."""


# ---- Without trust ----


_Handler = Callable[["RestrictedUnpickler"], None]


def _making_tuple(handler: _Handler) -> _Handler:
    """Wrap the handler of an opcode that makes a tuple, so that the tuple is measured."""

    def handle(self: RestrictedUnpickler) -> None:
        handler(self)
        self.nesting.add_tuple(self.stack[-1])

    return handle


def _calling(handler: _Handler, operands: int) -> _Handler:
    """Wrap the handler of an opcode that calls something, so that the call is checked.

    The opcode takes `operands` items from the stack: the callable, its arguments, and perhaps
    keywords.
    """

    def handle(self: RestrictedUnpickler) -> None:
        check_call(self.stack[-operands], self.stack[1 - operands])
        handler(self)
        self.nesting.add_instance(self.stack[-1])

    return handle


def _setting_items(handler: _Handler, after_mark: bool) -> _Handler:
    """Wrap the handler of an opcode that does `target[key] = value`, to refuse arrays.

    `after_mark` is true for SETITEMS, whose target lies below the last MARK on the stack.
    """

    def handle(self: RestrictedUnpickler) -> None:
        target = self.metastack[-1][-1] if after_mark else self.stack[-3]
        if type(target) is not dict and isinstance(target, torch.Tensor | np.ndarray):
            raise TypeError("a pickle does not assign to the elements of an array")
        handler(self)

    return handle


class RestrictedUnpickler(_Python2Unpickler):
    """The unpickler for files that are not trusted.

    It builds only the globals that `Allowed` lists, or that `replacement` gives for a module and a
    name.

    torch's `weights_only` reader cannot do this job: it knows only protocol 2, and can be told
    about NumPy only for the whole process. Nor can the unpickler in C, which lets a pickle set the
    state of any object.
    """

    dispatch: ClassVar[dict[int, Any]] = dict(_Python2Unpickler.dispatch)

    def __init__(self, stream: BinaryIO, encoding: str) -> None:
        super().__init__(stream, encoding)
        self._allowed = Allowed()
        self.nesting = NestingGuard()

    def load(self) -> Any:
        """Build the object, and return it only once its nesting has been measured."""
        try:
            result = super().load()
            self.nesting.check(result)
        except BaseException:
            self.nesting.dismantle()
            raise
        return result

    def find_class(self, module: str, name: str) -> Any:
        module, name = modern_name(module, name)
        return self.replacement(module, name) or self._allowed.find(f"{module}.{name}")

    def instantiate(self, cls: Any, args: tuple[Any, ...]) -> None:
        """Check and make the call for INST and OBJ, the old opcodes that build an instance."""
        check_call(cls, args)
        super().instantiate(cls, args)
        self.nesting.add_instance(self.stack[-1])

    def set_state(self) -> None:
        """Set an object's state only where that is known to be safe, or raise `Refused`."""
        target, state = self.stack[-2:]
        cls = type(target)
        if isinstance(target, PendingDtype):
            # The memo must get the real dtype too, since later arrays refer to it from there.
            self.replace_below_state(target.finish(state))
        elif getattr(cls, "__setstate__", None) is np.ndarray.__setstate__:
            fill_array(target, self.stack.pop())
        elif cls in WITH_ATTRIBUTES and isinstance(state, dict):
            vars(target).update(self.stack.pop())
        elif self._allowed.is_registered(cls):
            super().set_state()
        else:
            raise Refused([], f"state for a {cls.__module__}.{cls.__qualname__}")

    def replace_below_state(self, new: object) -> None:
        """Drop the state on top of the stack, and swap the object below it, in the memo too."""
        old = self.stack[-2]
        self.memo[next((key for key in reversed(self.memo) if self.memo[key] is old), -1)] = new
        self.stack[-2:] = [new]

    def _bytearray(self) -> None:
        """Handle BYTEARRAY8. Python's handler allocates whatever length the file claims."""
        (count,) = struct.unpack("<Q", self.read(8))
        self._source.expect(count)
        data = bytearray(count)
        for start in range(0, count, CHUNK):  # in pieces, or a large array would be held twice
            piece = self.read(min(CHUNK, count - start))
            data[start : start + len(piece)] = piece
        self.stack.append(data)


# An unpickler in Python finds each opcode's handler in `dispatch`, so the checks go in there.
_handlers = RestrictedUnpickler.dispatch
_handlers[pickle.BYTEARRAY8[0]] = RestrictedUnpickler._bytearray
for (_code,) in (pickle.TUPLE, pickle.TUPLE1, pickle.TUPLE2, pickle.TUPLE3):
    _handlers[_code] = _making_tuple(_handlers[_code])
for (_code,), _operands in ((pickle.REDUCE, 2), (pickle.NEWOBJ, 2), (pickle.NEWOBJ_EX, 3)):
    _handlers[_code] = _calling(_handlers[_code], _operands)
for (_code,), _after_mark in ((pickle.SETITEM, False), (pickle.SETITEMS, True)):
    _handlers[_code] = _setting_items(_handlers[_code], _after_mark)
