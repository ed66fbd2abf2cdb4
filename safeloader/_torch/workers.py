"""The arguments of the function that torch's loader, or torchdata's, runs in a worker.

They are read by name: their order and number differ between releases.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

_BOXED = "dataset_holder"  # since torch 2.14 the dataset comes in a list, which the worker empties
_ALWAYS = {"dataset_kind", "collate_fn", "init_fn", "data_queue"}


class WorkerCall(NamedTuple):
    dataset: Any
    collate_fn: Any
    worker_init_fn: Any
    results: object  # the queue that all workers of one iterator share
    rest: dict[str, Any]  # every argument but the first three


def read_worker_call(
    target: Callable[..., object] | None, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> WorkerCall | None:
    """None if this is some other call."""
    if not inspect.isfunction(target):
        return None
    try:
        rest = dict(inspect.signature(target).bind(*args, **kwargs).arguments)
    except TypeError:
        return None
    if not rest.keys() >= _ALWAYS or rest.keys().isdisjoint({"dataset", _BOXED}):
        return None
    dataset = rest.pop(_BOXED)[0] if _BOXED in rest else rest.pop("dataset")
    collate_fn, init_fn = rest.pop("collate_fn"), rest.pop("init_fn")
    return WorkerCall(dataset, collate_fn, init_fn, rest["data_queue"], rest)


def worker_arguments(
    target: Callable[..., object],
    dataset: object,
    collate_fn: object,
    worker_init_fn: object,
    rest: dict[str, Any],
) -> dict[str, Any]:
    boxed = _BOXED in inspect.signature(target).parameters
    held = {_BOXED: [dataset]} if boxed else {"dataset": dataset}
    return {**rest, **held, "collate_fn": collate_fn, "init_fn": worker_init_fn}
