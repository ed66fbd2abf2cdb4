"""The unpickler for files that are not trusted, which applies `restrictions.py` to each opcode.

It never stops at something that it may not build. It notes the refusal, and goes on with an inert
placeholder:

    When the pickle                       it gets
    names a global that is not allowed    a placeholder for that name
    calls a placeholder                   a new placeholder, which keeps the `args`
    calls anything with a placeholder     the same, named after that argument. No call is made.
    sets a state that is not allowed      a placeholder, which keeps the `state`
    adds to a placeholder                 more `items`, or as for a dict, more `entries`

So a placeholder is never called, and is never an argument of a call. It can only lie in a container
or an attribute. With `unknown="placeholder"` the caller gets that result. Otherwise the caller gets
an error that lists all of the refusals, and not only the first.

torch's `weights_only` reader cannot do this job: it knows only protocol 2, and can be told about
NumPy only for the whole process. Nor can the unpickler in C, which lets a pickle set the state of
any object.
"""

from __future__ import annotations

import datetime
import pickle
import struct
from collections.abc import Callable
from typing import Any, BinaryIO, ClassVar

import numpy as np
import torch

from safeloader._checkpoint import restrictions
from safeloader._checkpoint.byte_streams import CHUNK
from safeloader._checkpoint.load_errors import Refused
from safeloader._checkpoint.opcodes import BoundedReader
from safeloader._checkpoint.placeholders import Placeholder
from safeloader._compat.serialization import PythonUnpickler, modern_name, rebuild_subclass

_Handler = Callable[[Any], None]

# The callables whose string arguments are really bytes. The last is NumPy's own `scalar`.
_TAKE_BYTES = (
    *(datetime.date, datetime.datetime, datetime.time),
    *(restrictions.numpy_scalar, np.float64().__reduce__()[0]),
)


class Python2Unpickler(PythonUnpickler):
    """An unpickler that copes with Python 2's `str`, which held both text and bytes.

    A string is decoded as text where it can be, so that "café" stays "café". But NumPy and
    `datetime` kept raw data in strings, and need it decoded as Latin-1, one character for each
    byte. Which kind a string is shows only when it is used. So both forms are kept, and the Latin-1
    form is swapped in when the string is passed to NumPy or `datetime`.
    """

    dispatch: ClassVar[dict[int, Any]] = dict(PythonUnpickler.dispatch)

    def __init__(self, stream: BinaryIO, encoding: str) -> None:
        self.source: Any = BoundedReader(stream)
        super().__init__(self.source, encoding=encoding)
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


class RestrictedUnpickler(Python2Unpickler):
    """Builds only the globals that `allowed` lists, or that `replacement` gives."""

    dispatch: ClassVar[dict[int, Any]] = dict(Python2Unpickler.dispatch)

    replacement: Callable[[str, str], Any]  # `unpickle` sets it

    def __init__(self, stream: BinaryIO, encoding: str, allowed: restrictions.Allowed) -> None:
        super().__init__(stream, encoding)
        self._allowed = allowed
        self._nesting = restrictions.NestingGuard()
        # A name must always give the same placeholder, since a class may be a key of several dicts.
        self._unknown: dict[str, Placeholder] = {}
        self._refused_names: list[str] = []
        self._refused_state = ""

    def load(self) -> Any:
        """Build the object, and return it only once its nesting has been measured."""
        try:
            result = super().load()
            self._nesting.check(result)
        except BaseException:
            self._nesting.dismantle()
            raise
        return result

    def refusal(self) -> Refused | None:
        """Return the error for all that has been refused so far, or None if nothing has."""
        if self._refused_names or self._refused_state:
            return Refused(self._refused_names, self._refused_state)
        return None

    def find_class(self, module: str, name: str) -> Any:
        module, name = modern_name(module, name)
        full_name = f"{module}.{name}"
        if found := self.replacement(module, name):
            return found
        if full_name in self._allowed.by_name:
            return self._allowed.by_name[full_name]
        if full_name not in self._unknown:
            self._refused_names.append(full_name)
            self._unknown[full_name] = Placeholder(full_name)
            self._nesting.add_instance(self._unknown[full_name])  # a file may give it a state
        return self._unknown[full_name]

    def instantiate(self, cls: Any, args: tuple[Any, ...]) -> None:
        """Make the call for INST and OBJ, the old opcodes that build an instance."""
        self.stack += cls, args
        self._call(lambda _: Python2Unpickler.instantiate(self, *self._pop(2)), 2)

    def set_state(self) -> None:
        """Set an object's state only where that is known to be safe."""
        target, state = self.stack[-2:]
        cls = type(target)
        if cls is Placeholder:
            target.state = self.stack.pop()
        elif cls is restrictions.PendingDtype:
            # The memo must get the real dtype too, since later arrays refer to it from there.
            self._replace_below_state(target.finish(state))
        elif getattr(cls, "__setstate__", None) is np.ndarray.__setstate__:
            restrictions.fill_array(target, self.stack.pop())
        elif cls in restrictions.WITH_ATTRIBUTES and isinstance(state, dict):
            vars(target).update(self.stack.pop())
        elif any(cls is each for each in self._allowed.registered):
            super().set_state()
        else:  # the object was safe to make, but must not pass for complete
            made = Placeholder(f"{cls.__module__}.{cls.__qualname__}", (target,))
            made.state, self._refused_state = state, f"state for a {made.name}"
            self._nesting.add_instance(made)
            self._replace_below_state(made)

    def _replace_below_state(self, new: object) -> None:
        """Drop the state on top of the stack, and swap the object below it, in the memo too."""
        old, _ = self._pop(2)
        self.memo[next((key for key in reversed(self.memo) if self.memo[key] is old), -1)] = new
        self.stack.append(new)

    def _pop(self, count: int) -> list[Any]:
        taken, self.stack[-count:] = self.stack[-count:], []
        return taken

    # Each method below handles some opcodes. `usual` is the handler that it takes the place of.

    def _call(self, usual: _Handler, operands: int) -> None:
        """Handle an opcode that calls something, or push a placeholder if the call is not allowed.

        The top `operands` items of the stack are the callable, its arguments, and perhaps its
        keywords.
        """
        below = len(self.stack) - operands
        function, args, kwargs, *_ = *self.stack[-operands:], {}
        if not isinstance(args, tuple):
            raise TypeError(f"the arguments of a call are a {type(args).__name__}")
        given = [each for each in (function, *args, *kwargs.values()) if type(each) is Placeholder]
        if not given:
            restrictions.check_call(function, args)
            try:
                usual(self)
            except Refused as refusal:  # by the stand-in for `getattr`, or a pickle in this pickle
                self._refused_names += refusal.names
                self._refused_state = refusal.other or self._refused_state
                self.stack[below:] = [Placeholder([*refusal.names, refusal.other][0], args, kwargs)]
        elif function is rebuild_subclass and type(args[1]) is Placeholder:
            # The subclass is unknown, but the plain tensor inside is safe to build.
            rebuilder, subclass, arguments, state = args
            self.stack[below:] = rebuilder, arguments
            self.dispatch[pickle.REDUCE[0]](self)
            self.stack[-1] = Placeholder(subclass.name, (self.stack[-1], state))
        else:
            self.stack[below:] = [Placeholder(given[0].name, args, kwargs)]
        self._nesting.add_instance(self.stack[-1])

    def _fill(self, usual: _Handler, operands: int | None, as_dict: bool) -> None:
        """Handle an opcode that adds items to a container, or to a placeholder for a container.

        The items are the top `operands` of the stack, or if that is None, everything since the last
        MARK.
        """
        target = self.metastack[-1][-1] if operands is None else self.stack[-operands - 1]
        if type(target) is not Placeholder:
            if type(target) not in (dict, list) and isinstance(target, torch.Tensor | np.ndarray):
                raise TypeError("a pickle does not assign to the elements of an array")
            return usual(self)
        added = self.pop_mark() if operands is None else self._pop(operands)
        if as_dict:
            target.entries.update(zip(added[::2], added[1::2], strict=True))
        else:
            target.items += added

    def _tuple(self, usual: _Handler) -> None:
        """Handle an opcode that makes a tuple, and measure the tuple."""
        usual(self)
        self._nesting.add_tuple(self.stack[-1])

    def _bytearray(self, usual: _Handler) -> None:
        """Handle BYTEARRAY8. The usual handler allocates whatever length the file claims."""
        (count,) = struct.unpack("<Q", self.read(8))
        self.source.expect(count)
        data = bytearray(count)
        for start in range(0, count, CHUNK):  # in pieces, or a large array would be held twice
            piece = self.read(min(CHUNK, count - start))
            data[start : start + len(piece)] = piece
        self.stack.append(data)


def _override(codes: bytes, method: Callable[..., None], *arguments: object) -> None:
    """Have `method` handle these opcodes. It is given the usual handler, and then `arguments`."""
    handlers = RestrictedUnpickler.dispatch
    for code in codes:
        handlers[code] = lambda self, usual=handlers[code]: method(self, usual, *arguments)


_override(pickle.REDUCE + pickle.NEWOBJ, RestrictedUnpickler._call, 2)
_override(pickle.NEWOBJ_EX, RestrictedUnpickler._call, 3)
_override(pickle.APPEND, RestrictedUnpickler._fill, 1, False)
_override(pickle.APPENDS + pickle.ADDITEMS, RestrictedUnpickler._fill, None, False)
_override(pickle.SETITEM, RestrictedUnpickler._fill, 2, True)
_override(pickle.SETITEMS, RestrictedUnpickler._fill, None, True)
_override(pickle.TUPLE + pickle.TUPLE1 + pickle.TUPLE2 + pickle.TUPLE3, RestrictedUnpickler._tuple)
_override(pickle.BYTEARRAY8, RestrictedUnpickler._bytearray)
