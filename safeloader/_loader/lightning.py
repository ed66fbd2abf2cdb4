"""Keeps a loader's own arguments when Lightning rebuilds it.

Inside its hooks Lightning records constructor calls, but only for the classes that existed as the
hook began. If safeloader's is first imported inside one, all that it sees is the call to torch's.
"""

from __future__ import annotations

from collections.abc import Callable

_RECORD = "__pl_saved_kwargs"


def own_arguments_keeper(loader: object) -> Callable[[], None]:
    """Note the loader's own arguments. The result adds them to the record, after torch's init."""
    own = {name: value for name, value in vars(loader).items() if not name.startswith("_")}
    missing = {} if _RECORD in vars(loader) else own
    return lambda: vars(loader).get(_RECORD, {}).update(missing)
