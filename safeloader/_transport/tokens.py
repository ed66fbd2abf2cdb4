"""Lets a class or function keep its identity between processes.

The process that has the original issues a token for it. A process that rebuilds the definition
adopts its copy under that token. Either can then pickle the token in place of the definition.
"""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable
from typing import Any

copies: dict[int, Any] = {}  # by token
by_copy: dict[int, int] = {}  # the id of a copy: its token
_originals: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def issue(original: object) -> int:
    """Return the token for a class or function of this process. It is valid while that lives."""
    token = os.getpid() << 64 | id(original)
    _originals[token] = original
    return token


def adopt(copy: Any, token: int) -> Any:
    """Record `copy` as this process's copy for `token`, and return it.

    If the token already has a copy, that earlier copy stays and is returned instead.
    """
    copy = copies.setdefault(token, copy)
    by_copy[id(copy)] = token
    return copy


def resolve(token: int, load: Callable[..., object] | None = None, *arguments: object) -> Any:
    """Return this process's class or function for `token`, whether a copy or the original.

    If the process has neither, it calls `load(*arguments)`, which must adopt a copy.
    """
    if token in copies:
        return copies[token]
    if load is None or token in _originals:
        return _originals[token]
    load(*arguments)
    return copies[token]


def reduce_original(definition: object, load: Callable[..., object], source: object) -> Any:
    """Reduce a definition of this process to its token. A receiver that lacks it calls `load`."""
    return resolve, (issue(definition), load, source)


def reduce_copy(definition: object) -> tuple[Any, ...] | None:
    """Reduce an adopted copy to its token, from which the receiver finds its own definition.

    Return None if `definition` is not an adopted copy.
    """
    token = by_copy.get(id(definition))
    return None if token is None else (resolve, (token,))


def forget_copies() -> None:
    """Drop every copy that this process has adopted."""
    copies.clear()
    by_copy.clear()
