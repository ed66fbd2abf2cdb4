"""The inert stand-in that `load(unknown="placeholder")` leaves for an object that it may not build.

A placeholder keeps what the file gave it, since a whole model's weights are in there.
`restricted.py` says where one is made.
"""

from __future__ import annotations

import pickle
from typing import Any, NoReturn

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
