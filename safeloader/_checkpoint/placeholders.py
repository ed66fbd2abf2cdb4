"""`load(unknown="placeholder")`: an inert stand-in for each object that may not be built.

The restricted unpickler stays in charge, with all its checks. `PlaceholderUnpickler` steps in only
before the few opcodes at which it would refuse, or would hand a placeholder to real code:

    When the pickle                       it gets
    names a global that is not allowed    a placeholder for that name
    calls a placeholder                   a new placeholder, which keeps the `args`
    calls anything with a placeholder     the same, named after that argument. No call is made.
    sets a state that is not allowed      a placeholder, which keeps the `state`
    adds to a placeholder                 more `items`, or as for a dict, more `entries`

So a placeholder is never called, and is never an argument of a call. It can only lie in a container
or an attribute. It keeps what the file gave it, since a whole model's weights are in there.
"""

from __future__ import annotations

import functools
import pickle
from collections.abc import Callable
from typing import Any, ClassVar, NoReturn

from safeloader._checkpoint.load_errors import Refused
from safeloader._checkpoint.restrictions import check_call
from safeloader._checkpoint.unpicklers import RestrictedUnpickler
from safeloader._compat.serialization import rebuild_subclass

_Handler = Callable[[Any], None]
_NOT_BUILT = (
    "since load did not build the object. "
    "Fix: look in the placeholder's .state, .args, .items and .entries."
)


class Placeholder:
    """Takes the place of a class, a function or an instance that `load` did not build.

    Attributes:
        name: The full name of the class, or of the function that would have made the object.
        args, kwargs: What that would have been called with. `args` is None for a class or a
            function itself.
        state: What the object would have been given next. Usually that is a dict of attributes.
        items, entries: What it would have held as a list or a set, and as a dict.
    """

    __slots__ = ("args", "entries", "items", "kwargs", "name", "state")

    def __init__(self, name: str, args: tuple[Any, ...] | None = None, kwargs: Any = None) -> None:
        self.name, self.args, self.kwargs = name, args, kwargs or {}
        self.state: Any = None
        self.items: list[Any] = []
        self.entries: dict[Any, Any] = {}

    def __repr__(self) -> str:
        name = self.name if self.name.isprintable() else repr(self.name)  # the file chose it
        return f"<placeholder for {name}{'' if self.args is None else '(...)'}>"

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"{self!r} has no attribute {name!r}, {_NOT_BUILT}")

    def __getitem__(self, key: object) -> NoReturn:
        raise TypeError(f"{self!r} has no item {key!r}, {_NOT_BUILT}")

    def __deepcopy__(self, memo: object) -> Placeholder:
        return self

    def __reduce__(self) -> NoReturn:
        raise pickle.PicklingError(
            f"{self!r} cannot be saved: the new file would lack the object that it stands for. "
            "Fix: save only the parts that were built, such as the state_dict."
        )


class PlaceholderUnpickler(RestrictedUnpickler):
    """The restricted unpickler, with a placeholder wherever that would refuse."""

    dispatch: ClassVar[dict[int, Any]] = dict(RestrictedUnpickler.dispatch)

    @functools.cached_property
    def _by_name(self) -> dict[str, Placeholder]:
        """The placeholder for each refused class or function, by its full name.

        A name must always give the same placeholder, since a class may be a key of several dicts.
        """
        return {}

    def find_class(self, module: str, name: str) -> Any:
        try:
            return super().find_class(module, name)
        except Refused as refusal:
            if (full_name := refusal.names[0]) not in self._by_name:
                self._by_name[full_name] = Placeholder(full_name)
                self.nesting.add_instance(self._by_name[full_name])  # a file may give it a state
            return self._by_name[full_name]

    def instantiate(self, cls: Any, args: tuple[Any, ...]) -> None:
        self.stack += cls, args
        self.call(2, lambda _: RestrictedUnpickler.instantiate(self, *self._pop(2)))

    def call(self, operands: int, usual: _Handler) -> None:
        """Handle an opcode that calls something, or push a placeholder if the call is not allowed.

        The top `operands` items of the stack are the callable, its arguments, and perhaps its
        keywords. `usual` is the restricted unpickler's handler, which makes the real call.
        """
        below = len(self.stack) - operands
        function, args, kwargs, *_ = *self.stack[-operands:], {}
        check_call(None, args)  # only that they are a tuple
        given = [each for each in (function, *args, *kwargs.values()) if type(each) is Placeholder]
        name = given[0].name if given else None
        if name is None:
            try:
                return usual(self)
            except Refused as refusal:  # as for `getattr`, which is allowed only for one use
                name = next(iter(refusal.names), refusal.other)
        elif function is rebuild_subclass and type(args[1]) is Placeholder:
            # The subclass is unknown, but the plain tensor inside is safe to build.
            name, state = args[1].name, args[3]
            self.stack += args[0], args[2]
            self.dispatch[pickle.REDUCE[0]](self)
            args = self.stack.pop(), state
        self.stack[below:] = [Placeholder(name, args, kwargs)]
        self.nesting.add_instance(self.stack[-1])

    def set_state(self) -> None:
        """Set an object's state. If that is refused, a placeholder holds the object and state."""
        target, state = self.stack[-2:]
        if type(target) is Placeholder:
            target.state = self.stack.pop()
            return
        try:
            super().set_state()
        except Refused:  # the object was safe to make, but must not pass for complete
            cls = type(target)
            made = Placeholder(f"{cls.__module__}.{cls.__qualname__}", (target,))
            made.state = state
            self.nesting.add_instance(made)
            self.replace_below_state(made)

    def fill(self, operands: int | None, as_dict: bool, usual: _Handler) -> None:
        """Handle an opcode that adds items to a container, or to a placeholder for a container.

        The items are the top `operands` of the stack, or if that is None, everything since the last
        MARK. `usual` is the restricted unpickler's handler, which fills a real container.
        """
        target = self.metastack[-1][-1] if operands is None else self.stack[-operands - 1]
        if type(target) is not Placeholder:
            return usual(self)
        added = self.pop_mark() if operands is None else self._pop(operands)
        if as_dict:
            target.entries.update(zip(added[::2], added[1::2], strict=True))
        else:
            target.items += added

    def _pop(self, count: int) -> list[Any]:
        taken, self.stack[-count:] = self.stack[-count:], []
        return taken


def _override(code: bytes, method: Callable[..., None], *arguments: object) -> None:
    """Have `method` handle an opcode. It is given `arguments`, and then the usual handler."""
    usual = RestrictedUnpickler.dispatch[code[0]]
    PlaceholderUnpickler.dispatch[code[0]] = lambda self: method(self, *arguments, usual)


_override(pickle.REDUCE, PlaceholderUnpickler.call, 2)
_override(pickle.NEWOBJ, PlaceholderUnpickler.call, 2)
_override(pickle.NEWOBJ_EX, PlaceholderUnpickler.call, 3)
_override(pickle.APPEND, PlaceholderUnpickler.fill, 1, False)
_override(pickle.APPENDS, PlaceholderUnpickler.fill, None, False)
_override(pickle.ADDITEMS, PlaceholderUnpickler.fill, None, False)
_override(pickle.SETITEM, PlaceholderUnpickler.fill, 2, True)
_override(pickle.SETITEMS, PlaceholderUnpickler.fill, None, True)
