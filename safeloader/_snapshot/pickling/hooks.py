"""Sends the attributes that an object's pickle hooks leave out, since a forked worker has them.

A `__getstate__` is often written for checkpoints, and drops an attribute that samples depend on.
Such an attribute travels beside the hook's state, and is set once the hook has run. An attribute
that may be a handle, and that the class makes again by itself, is left to the class.
"""

from __future__ import annotations

import collections
import copyreg
from types import FunctionType
from typing import Any

import numpy as np
import torch

from safeloader._inspection.graph import ATOMS, Reduction, class_attribute, per_class, reachable
from safeloader._inspection.names import names_used_by
from safeloader._inspection.ownership import is_user_class, user_methods
from safeloader._inspection.parts import attributes_of, set_attribute, set_attributes
from safeloader._inspection.source import Given, assignments_in_function
from safeloader._snapshot.pickling.instances import hook_owners
from safeloader._snapshot.pickling.stand_ins import StandIn
from safeloader._snapshot.program.first_use import FirstUse
from safeloader._user_code import namespace_of

_MAKE_BLANK = [getattr(copyreg, x) for x in ("__newobj__", "__newobj_ex__", "_reconstructor")]


@per_class
def has_users_hook(cls: type) -> bool:
    return any(map(is_user_class, hook_owners(cls)))


def dropped_attributes(obj: object, reduction: Reduction) -> dict[str, Any]:
    """The attributes that an object's reduction lacks, and that its class would not make again."""
    cls, state = type(obj), reduction[2] if len(reduction) > 2 else None
    sent = state if type(state) is dict else {}
    if has_users_hook(cls):
        found = {x: y for x, y in attributes_of(obj).items() if sent.get(x, sent) is not y}
        lazy, by_setstate, by_constructor = _made_again(cls)
        computed = by_setstate if reduction[0] in _MAKE_BLANK else by_constructor
        return {
            name: value
            for name, value in found.items()
            if name not in lazy and name != "__dict__" and (name not in computed or _is_data(value))
        }
    # A library knows what its own attributes need. The user may have added others.
    return {
        name: value
        for name, value in namespace_of(obj).items()
        if type(name) is str and name[:1] != "_" and name not in sent
        if type(value) in ATOMS or name not in _librarys_names(cls)
    }


@per_class
def _librarys_names(cls: type) -> frozenset[str]:
    """The attributes that a library's class knows of, other than its methods."""
    bases = [base for base in cls.__mro__ if not is_user_class(base)]
    names = frozenset[str]().union(*map(names_used_by, bases), *map(vars, bases))
    return frozenset(x for x in names if type(class_attribute(cls, x)) is not FunctionType)


def _is_data(value: Any) -> bool:
    """Whether a value can be no handle, and so is better sent than computed a second time."""
    if type(value) in (list, tuple, set, dict):
        return ATOMS.issuperset(map(type, value.values() if type(value) is dict else value))
    return type(value) in (str, float, np.ndarray, torch.Tensor)


@per_class
def _made_again(cls: type) -> tuple[set[str], set[str], set[str]]:
    """The attributes that a class makes on first use, in `__setstate__`, and with `__init__`."""
    methods = [*user_methods(cls)]
    stored = {x.name for each in methods for x in assignments_in_function(each.__code__)}
    lazy = {x for x in {*stored, *vars(cls)} if FirstUse(methods).before_first_use(x, {}, cls)}
    names = collections.defaultdict[str, set[str]](set)  # in the methods of each name
    for each in methods:
        names[each.__name__].update(each.__code__.co_names)

    def made_by(*first: str) -> set[str]:
        called = reachable(first, names.__getitem__)
        run = [each.__code__ for each in methods if each.__name__ in called]
        found = (x for code in run for x in assignments_in_function(code))
        return {x.name for x in found if x.given is Given.RESULT and not x.fills}

    return lazy, made_by("__setstate__"), made_by("__setstate__", "__init__", "__post_init__")


def with_attributes(obj: object, reduction: Reduction, attributes: dict[str, Any]) -> Reduction:
    """Extend a reduction, so that these attributes are set after its own state."""
    make, arguments, state, items, entries, setter = (*reduction, None, None, None, None)[:6]
    extended = state, attributes, setter, has_users_hook(type(obj))
    return make, arguments, extended, items, entries, _set_state


def _set_state(obj: Any, extended: tuple[Any, dict[str, Any], Any, bool]) -> None:
    state, attributes, setter, overwrites = extended
    if state is not None:
        if setter := setter or getattr(type(obj), "__setstate__", None):
            setter(obj, state)
        else:
            for part in state if type(state) is tuple else [state]:
                set_attributes(obj, part or {})
    found = attributes_of(obj)
    for name, value in attributes.items():
        if found.get(name) is None or (overwrites and not issubclass(type(value), StandIn)):
            set_attribute(obj, name, value)
