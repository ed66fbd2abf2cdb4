"""The context's process, as its parent holds it and as it wakes up. It must not import torch."""

from __future__ import annotations

import gc
import signal
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from safeloader._workers.spawning import FreshProcess, prepare_interpreter

if TYPE_CHECKING:
    from safeloader._context.sending import SpawnPayload


class Call(NamedTuple):
    target: Callable[..., object] | None
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Job(NamedTuple):
    """What a process is to do. A subclass may have a `run` and attributes of its own."""

    cls: type[Process]
    attributes: dict[str, Any]
    call: Call


class Process(FreshProcess):
    """Its job travels through shared memory, so a child that dies early cannot block `start`."""

    _consignment: SpawnPayload | None = None

    def __init__(
        self,
        group: None = None,
        target: Callable[..., object] | None = None,
        name: str | None = None,
        args: Iterable[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        daemon: bool | None = None,
    ) -> None:
        super().__init__(group, name=name, daemon=daemon)
        self._call = Call(target, tuple(args), dict(kwargs or {}))

    def start(self) -> None:
        if self.pid is not None:
            raise AssertionError("cannot start a process twice")
        from safeloader._context.sending import consign

        inherited = {*_BASE_ATTRIBUTES, "_call", "_consignment"}
        own = {name: value for name, value in vars(self).items() if name not in inherited}
        self._consignment = consign(Job(type(self), own, self._call))
        try:
            super().start()
        except BaseException:
            self._consignment = None
            raise
        del self._call

    def run(self) -> None:
        target, args, kwargs = self._call
        del self._call
        if target is not None:
            target(*args, **kwargs)

    def join(self, timeout: float | None = None) -> None:
        super().join(timeout)
        if self._consignment and self.exitcode is not None:
            self._consignment.free_memory()

    def close(self) -> None:
        super().close()
        self._consignment = None

    def __reduce__(self) -> tuple[Any, ...]:
        if self._consignment is None or "_call" not in vars(self):
            raise TypeError("a process cannot be pickled")
        state = {name: vars(self)[name] for name in _BASE_ATTRIBUTES}
        return _blank, (), {**state, "_ticket": self._consignment.ticket}


class _Waking(FreshProcess):
    """Stands for the process until the interpreter is ready to load its class."""

    _ticket: tuple[list[Any], bytes]

    def run(self) -> None:
        gc.disable()  # importing torch makes a million objects and no garbage
        prepare_interpreter()
        if not self.daemon:  # its parent waits for it at exit, also after Ctrl-C
            signal.signal(signal.SIGINT, signal.default_int_handler)

        from safeloader._context.receiving import receive

        cls, attributes, call = receive(*vars(self).pop("_ticket"))
        process: Any = self
        process.__class__ = cls
        vars(process).update(attributes, _call=call)
        del attributes, call
        process.run()


def _blank() -> _Waking:
    return object.__new__(_Waking)


_BASE_ATTRIBUTES = frozenset(vars(FreshProcess()))
