"""Notices that the trainer has reloaded a module, whose old code a warm worker would still have."""

from __future__ import annotations

import contextlib
import itertools
import sys
from typing import Any

from safeloader._inspection.parts import are_same
from safeloader._user_code import namespace_of


class Reloads:
    """Counts reloads, by the new spec that a module gets each time it is loaded."""

    def __init__(self) -> None:
        self.names: list[str] = []  # of the module, for each reload that `count` has found
        self._by_name: dict[str, object] = {}
        self._modules: list[object] = []
        self._namespaces: list[dict[str, Any]] = []
        self._specs: list[object] = []

    def count(self) -> int:
        """Return a counter, which goes up if any module has been reloaded since the last call."""
        listed = sys.modules.copy()
        modules: list[object] = list(listed.values())
        if not are_same(modules, self._modules):
            self._modules, self._namespaces = modules, [*map(namespace_of, modules)]
        elif are_same(self._current_specs(), self._specs):
            return len(self.names)
        self._specs = self._current_specs()
        specs = dict(zip(listed, self._specs, strict=True))
        self.names += [x for x, old in self._by_name.items() if specs.get(x, old) is not old]
        self._by_name.update(specs)
        return len(self.names)

    def _current_specs(self) -> list[object]:
        return [*map(dict.get, self._namespaces, itertools.repeat("__spec__"))]


def is_autoreloaded(name: str) -> bool:
    """Whether IPython's `%autoreload` has brought this module up to date with its file.

    It often patches the module's functions in place, which leaves no other sign of a reload.
    """
    with contextlib.suppress(AttributeError, KeyError):  # no IPython, or no such extension
        shell = sys.modules["IPython"].get_ipython()
        reloader = shell.magics_manager.registry["AutoreloadMagics"]._reloader
        file, modified = reloader.filename_and_mtime(sys.modules[name])
        return bool(reloader.modules_mtimes[name] == modified != reloader.failed.get(file))
    return False
