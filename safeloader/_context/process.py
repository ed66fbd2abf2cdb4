"""The context's process, in its parent and as it starts. It must not import torch."""

from __future__ import annotations

import gc
import signal
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from safeloader._context.job import Call, Job
from safeloader._workers import signals
from safeloader._workers.spawning import FreshProcess, prepare_interpreter

if TYPE_CHECKING:
    from safeloader._context.sending import SpawnPayload


# torch's workers handle SIGTERM themselves, and it is how any process is terminated.
_FOLLOWED = signals.NOTICES - {signal.SIGTERM}


class Process(FreshProcess):
    """A process that is prepared as a worker is.

    Its job travels through shared memory, so a child that dies early cannot block `start`.
    """

    blocked_at_start = FreshProcess.blocked_at_start | _FOLLOWED
    _payload: SpawnPayload | None = None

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
        from safeloader._context.sending import store_job

        inherited = {*_BASE_ATTRIBUTES, "_call", "_payload"}
        own = {name: value for name, value in vars(self).items() if name not in inherited}
        self._payload = store_job(Job(type(self), own, self._call))
        try:
            super().start()
        except BaseException:
            self._payload = None
            raise
        del self._call

    def run(self) -> None:
        target, args, kwargs = self._call
        del self._call
        if target is not None:
            target(*args, **kwargs)

    def join(self, timeout: float | None = None) -> None:
        super().join(timeout)
        if self._payload and self.exitcode is not None:
            self._payload.free_memory()

    def close(self) -> None:
        super().close()
        self._payload = None

    def __reduce__(self) -> tuple[Any, ...]:
        if self._payload is None or "_call" not in vars(self):
            raise TypeError("a process cannot be pickled")
        state = {name: vars(self)[name] for name in _BASE_ATTRIBUTES}
        state["_survived"] = signals.survived() if self._payload.is_for_worker else None
        return _blank, (), {**state, "_handles": self._payload.handles}


class _Starting(FreshProcess):
    """Stands for the process until the interpreter is ready to load its class."""

    _handles: tuple[list[Any], bytes]
    _survived: frozenset[int] | None  # by the trainer, if this is a loader's worker

    def run(self) -> None:
        gc.disable()  # importing torch makes a million objects and no garbage
        prepare_interpreter()
        if not self.daemon:  # its parent waits for it at exit, also after Ctrl-C
            signal.signal(signal.SIGINT, signal.default_int_handler)
        if (survived := vars(self).pop("_survived")) is not None:
            signals.note_survived(survived)
            signals.follow_trainer()
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signals.unblock(_FOLLOWED)

        from safeloader._context.receiving import receive

        cls, attributes, call = receive(*vars(self).pop("_handles"))
        process: Any = self
        process.__class__ = cls
        vars(process).update(attributes, _call=call)
        del attributes, call
        process.run()


def _blank() -> _Starting:
    return object.__new__(_Starting)


_BASE_ATTRIBUTES = frozenset(vars(FreshProcess()))
