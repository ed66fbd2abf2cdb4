"""Makes a warm worker forget what an epoch has left in libraries, as a forked one does by ending.

`LibraryRecord` notes, once the dataset is loaded, the libraries' modules and classes that the
user's code names. When the epoch ends it deals with three kinds of change to them:

- A name that the user's code has assigned is put back. Otherwise a `worker_init_fn` that wraps
  `ImageOps.expand` would add one more wrapper in each epoch.
- A cache loses the entries that it has gained for files, which may be rewritten before the next
  epoch. Otherwise `linecache` would serve the last fold's lines.
- A table that has gained one of the user's functions, such as a list of hooks, may be one of
  several that belong together. It cannot be put back safely, so the worker has to be replaced.

Any other change is the library's own business, such as a lazy import, and stays. So seeding a
library's generators in `worker_init_fn` costs no new worker.
"""

from __future__ import annotations

import collections
import dis
import functools
import gc
import itertools
import linecache
import operator
import os
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from safeloader._inspection.graph import nested_code
from safeloader._user_code import (
    is_user_callable,
    is_user_module,
    namespace_of,
    unwrapped,
    user_modules,
)

_FunctoolsCache: Any = type(functools.cache(print))
_TABLES = {dict, list, collections.OrderedDict, collections.defaultdict, _FunctoolsCache}
_PLAIN = {str, int, float, bool, type(None)}
_MOST_PARTS = 64  # of the dataset that are looked at, so that a large one takes no longer
_KEYS_TRIED = 16  # of a cache's new entries, to tell whether its keys are files
_ABSENT = object()


class _Uses(NamedTuple):
    """What the code of one of the user's modules may do to libraries' modules and classes."""

    assigns: Callable[[str], bool]  # whether its code may assign an attribute of this name
    owners: dict[int, Any]  # those that it names, by id


class LibraryRecord:
    """What libraries held at the start of an epoch. One record serves all of a worker's epochs."""

    def __init__(self) -> None:
        self._by_module: dict[ModuleType, _Uses] = {}
        self._module_count = 0
        self._uses: list[_Uses] = []
        self._members: list[tuple[Any, dict[str, Any]]] = []
        self._sizes: list[tuple[Any, int]] = []

    def note(self, roots: list[object]) -> None:
        """Record the libraries that the user's modules use, and the dataset among `roots`."""
        if self._module_count != len(sys.modules):  # a name may now lead to a new module
            self._module_count, self._by_module = len(sys.modules), {}
        self._uses = [_uses_of([linecache, *_parts_of(roots)], every=True)]
        for module in user_modules():
            uses = self._by_module.get(module) or _uses_of([*vars(module).values()])
            self._uses.append(uses)
            if vars(module).get("__spec__"):  # any other module gets new functions in each epoch
                self._by_module[module] = uses
        owners = {key: owner for uses in self._uses for key, owner in uses.owners.items()}
        self._members = [(owner, dict(vars(owner))) for owner in owners.values()]
        self._sizes = [
            (value, _size(value))
            for _, members in self._members
            for value in members.values()
            if type(value) in _TABLES and value is not sys.modules
        ]

    def forget(self) -> bool:
        """Undo what the epoch has left in the libraries, and return whether all could be undone."""
        for owner, before in self._members:
            now = vars(owner)
            if len(now) != len(before) or not all(map(operator.is_, now.values(), before.values())):
                self._put_back(owner, before)
        grown = [(table, size) for table, size in self._sizes if _size(table) > size]
        self._uses, self._members, self._sizes = [], [], []
        return all([_forget_entries(*each) for each in grown])  # noqa: C419

    def _put_back(self, owner: Any, before: dict[str, Any]) -> None:
        for name in before.keys() | vars(owner).keys():
            old, new = before.get(name, _ABSENT), vars(owner).get(name, _ABSENT)
            if old is new or isinstance(new, ModuleType):
                continue
            if is_user_callable(new) or any(uses.assigns(name) for uses in self._uses):
                delattr(owner, name) if old is _ABSENT else setattr(owner, name, old)


def _parts_of(roots: list[object]) -> list[object]:
    """These objects, the first few that they hold, such as transforms, and their classes."""
    found = [*roots]
    for value in itertools.islice(found, _MOST_PARTS):  # the list grows
        inner: Any = value if type(value) in (list, tuple) else namespace_of(value).values()
        if not issubclass(type(value), (type, ModuleType)):
            found += [x for x in itertools.islice(inner, _MOST_PARTS) if type(x) not in _PLAIN]
    return [*map(unwrapped, found), *map(type, found)]


def _uses_of(values: list[Any], every: bool = False) -> _Uses:
    """Find the user's code among a module's values, and follow its names into libraries.

    With `every`, each of the values counts as named.
    """
    functions = [*_user_functions(values)]
    code = [each for function in functions for each in nested_code(function.__code__)]
    words = {word for each in code for word in _words(each)}
    found = [*map(sys.modules.get, words), *(values if every else ())]
    for scope in {id(x.__globals__): x.__globals__ for x in functions}.values():
        found += map(scope.get, words & scope.keys())
    owners: dict[int, Any] = {}
    for value in found:  # grows as the names lead on
        if type(value) in (FunctionType, _FunctoolsCache):  # its cache is in its own module
            found.append(sys.modules.get(value.__module__))
        elif id(value) not in owners and _is_librarys(value):
            owners[id(value)] = value
            found.append(sys.modules.get(str(vars(value).get("__module__"))))
            found += map(vars(value).get, words & vars(value).keys())
    return _Uses(functools.cache(lambda name: any(_assigns(x, name) for x in code)), owners)


def _user_functions(values: list[Any]) -> Iterator[FunctionType]:
    """Yield the user's functions among these values, in the user's classes, and inside wrappers."""
    pending, seen = [*values], set()
    for value in map(unwrapped, pending):  # the list grows
        if callable(value) and id(value) not in seen:
            seen.add(id(value))
            pending.append(namespace_of(value).get("__wrapped__"))
            if type(value) is FunctionType and is_user_callable(value):
                yield value
            elif issubclass(type(value), type) and is_user_callable(value):
                pending += [*vars(value).values(), *value.__bases__]


def _words(code: CodeType) -> Iterator[str]:
    """Yield the names in code, and the parts of its strings, as in `patch("PIL.Image.open")`."""
    for text in (*code.co_names, *code.co_consts):
        if type(text) is str and len(text) < 80:
            yield from (text, *text.split("."))


def _is_librarys(value: Any) -> bool:
    if issubclass(type(value), type):
        return not is_user_callable(value)
    return issubclass(type(value), ModuleType) and not is_user_module(value)


def _assigns(code: CodeType, name: str) -> bool:
    """Whether the code assigns an attribute of this name, or may pass the name to `setattr`."""
    if name in code.co_names:
        steps = dis.get_instructions(code)
        return any(x.argval == name and x.opname in ("STORE_ATTR", "DELETE_ATTR") for x in steps)
    return name in _words(code) and not {"setattr", "patch"}.isdisjoint(code.co_names)


def _size(table: Any) -> int:
    return table.cache_info().currsize if type(table) is _FunctoolsCache else len(table)


def _forget_entries(table: Any, size: int) -> bool:
    """Drop a table's new entries if they are for files. Return False if it must not keep them."""
    if type(table) is _FunctoolsCache:
        parts = gc.get_referents(table)  # its keys are among them, or in a dict that is
        keys = (key for part in parts for key in (part if type(part) is dict else [part]))
        if any(map(_names_a_file, itertools.islice(keys, 4 * _KEYS_TRIED))):
            table.cache_clear()
        return True
    new = [*table][size:]
    if type(table) is list:
        return not any(map(is_user_callable, new))
    if any(map(_names_a_file, new[:_KEYS_TRIED] + new[-_KEYS_TRIED:])):
        for key in new:
            table.pop(key, None)
    return not any(is_user_callable(table.get(key)) for key in new[-_KEYS_TRIED:])


def _names_a_file(key: object) -> bool:
    if type(key) is tuple:
        return any(map(_names_a_file, key))
    return isinstance(key, (str, os.PathLike)) and os.path.isfile(key)
