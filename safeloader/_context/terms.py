"""What a safeloader loader was told, for the loader that a framework builds in its place."""

from __future__ import annotations

import contextlib
import weakref
from typing import NamedTuple

from safeloader._inspect.places import namespace_of

_MOST_WRAPPERS = 8


class Terms(NamedTuple):
    pickling: str = "warn"
    import_script: bool | None = None


_by_dataset: dict[int, Terms] = {}


def pass_on(dataset: object, pickling: str, import_script: bool | None) -> None:
    """A loader over `dataset` is giving out the context. It has said what it had to warn of."""
    if id(dataset) not in _by_dataset:
        with contextlib.suppress(TypeError):  # a list cannot be watched
            weakref.finalize(dataset, _by_dataset.pop, id(dataset), None).atexit = False
    _by_dataset[id(dataset)] = Terms("quiet" if pickling == "warn" else pickling, import_script)


def terms_for(dataset: object) -> Terms:
    """It looks inside wrappers, such as the one with which accelerate shards a stream."""
    for _ in range(_MOST_WRAPPERS):
        if id(dataset) in _by_dataset:
            return _by_dataset[id(dataset)]
        dataset = namespace_of(dataset).get("dataset")
    return Terms()
