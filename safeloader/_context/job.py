"""What a process of the context is told. It must not import torch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple


class Call(NamedTuple):
    target: Callable[..., object] | None
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Job(NamedTuple):
    """What a process is to do. A subclass may have a `run` and attributes of its own."""

    cls: type[Any]
    attributes: dict[str, Any]
    call: Call


class SendOptions(NamedTuple):
    """The options of a loader that decide how its dataset is checked and sent."""

    pickling: str = "warn"
    import_script: bool | None = None
