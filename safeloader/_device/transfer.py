"""Takes one epoch's batches to a device, or into pinned memory, on the thread that calls `next()`.

The iterator makes a `Transfer` for each epoch, and passes every batch through its `deliver`. The
transfer picks one route for the epoch. A plain `Route` handles each batch in its own turn: it pins
it, copies it to a device without streams such as MPS, or leaves it alone. A device with streams,
such as CUDA, gets a `SideStream`.

`SideStream` hides the time of a copy behind the training step. When `next()` asks for batch 5, and
batches 6 and 7 have already come from the workers, the work is ordered like this:

    host            queues copy 7, waits for copy 5, returns batch 5, queues step 5
    consumer        ... step 3 | step 4 | step 5 ...
    copying stream  ... copy 5 | copy 6 | copy 7 ...

Two waits make the batch as safe as one from `.to(device)`:

- Copy 7 waits for step 4, the last step queued before it, because it may be given the memory of a
  batch that this step has yet to read. `copying.py` has the details.
- The host waits for copy 5 before it returns batch 5. Having the current stream wait instead would
  not be enough, since the caller may read the batch on another stream.

Copy 5 was queued two calls earlier and waited only for step 2. So the host does not wait for steps
3 and 4, and the GPU stays busy. Nor can the host run further ahead than that.

No CUDA call may come from anywhere but `iter()`, `next()` and `close()`. A call from the garbage
collector could spoil the user's graph capture, and a call in a forked child aborts it. Freeing an
event or a device tensor can be such a call, so a `Transfer` is never their last owner. They belong
to its route, which stays in `_open_routes` until a later call finds that the transfer has gone.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch

from safeloader._device.choice import accelerator, backend, on_device, with_index
from safeloader._device.copying import Copier, PendingCopy
from safeloader._device.direct import Sources, registry
from safeloader._device.pinning import pin_as_torch_does
from safeloader._interrupts import new_lock, raise_if_from_handler
from safeloader._transport import forks

AHEAD = 2  # how many batches may be copied before their turn

# The host batches that have come early, each with its number, in the order of their turns.
Upcoming = Iterable[tuple[int, Any]]

_open_routes: dict[Route, weakref.ref[Transfer]] = {}


class Transfer:
    """Moves the batches of one epoch to `device`, or pins them if it is the host and `pin` is set.

    `route` names the way that most bytes have gone so far: "direct", "pinned" or "plain". `reason`
    says why that way is not "direct". The loader's `stats()` shows both.
    """

    def __init__(self, device: torch.device | None, pin: bool) -> None:
        _close_dropped_routes()
        if not _open_routes:
            registry.release_stale()
        self._lock = new_lock()
        self._route = _choose_route(device, pin)
        _open_routes[self._route] = weakref.ref(self)
        self.route, self.reason = self._route.describe()

    def deliver(self, number: int, batch: Any, upcoming: Upcoming = ()) -> Any:
        """Return `batch`, complete on the device, so that any stream may read it.

        The copies of the first batches in `upcoming` are started too. An error in moving an
        upcoming batch is raised only in that batch's own turn.
        """
        with self._lock:
            # Another thread may have closed this transfer, and what we start needs an owner.
            _open_routes[self._route] = weakref.ref(self)
            _close_dropped_routes()
            moved = self._route.deliver(number, batch, upcoming)
            self.route, self.reason = self._route.describe()
        return moved

    def close(self) -> None:
        """Wait for the copies that were started early, and drop their batches."""
        # This is tested before the lock is taken. In a forked child the route is not open, and
        # the lock may be held by a thread that the child lacks.
        if self._route in _open_routes:
            with self._lock:
                _close_route(self._route)


def release_unused() -> None:
    """Give back all registered memory, unless an epoch is open."""
    _close_dropped_routes()  # first, since memory that their copies read cannot be released
    if not _open_routes:
        registry.release_all()


def _close_dropped_routes() -> None:
    """Close the routes of transfers that were freed without `close`, as after a `break`."""
    for route, owner in list(_open_routes.items()):
        if owner() is None:
            _close_route(route)


def _close_route(route: Route) -> None:
    route.close()
    _open_routes.pop(route, None)  # last, so that a close cut short by Ctrl-C is tried again


def _choose_route(device: torch.device | None, pin: bool) -> Route:
    """Return the best route. A device without an index is the calling thread's current device."""
    if device is not None and device.type != "cpu":
        device = with_index(device)
        needed = ("Stream", "set_stream", "current_stream", "set_device")
        if all(hasattr(backend(device), name) for name in needed):
            return SideStream(device)
        reason = f"the {device.type} device has no streams"
        return Route("plain", reason, lambda batch: Copier(device).copy(batch))
    if not pin or (found := accelerator()) is None or found.type == "mps":
        return Route("plain", "there is no accelerator to pin memory for")
    owner = with_index(found)  # pinning makes a context on the current device, so it matters
    reason = "without device=, pin_memory=True gives the caller a copy on the host"
    return Route("pinned", reason, lambda batch: on_device(owner, lambda: pin_as_torch_does(batch)))


class Route:
    """A way from a host batch to the batch that the caller gets, which moves each in its own turn.

    `name` is that of the way, and `reason` says why it is not "direct".
    """

    def __init__(
        self, name: str, reason: str, move: Callable[[Any], Any] = lambda batch: batch
    ) -> None:
        self._description, self._move = (name, reason), move

    def deliver(self, number: int, batch: Any, upcoming: Upcoming) -> Any:
        """Return the batch as the caller gets it. No copy into it may still be under way."""
        return self._move(batch)

    def describe(self) -> tuple[str, str]:
        """Return the name of the way that batches have gone, and why that was not "direct"."""
        return self._description

    def close(self) -> None:
        """Let go of whatever was kept for later batches. This may be called more than once."""


class SideStream(Route):
    """Copies batches on a stream of their own, and starts up to `AHEAD` of them before their turn.

    The consumer is the stream that is current when `deliver` is called.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__("plain", f"memory cannot be pinned for the {device.type} device")
        self._device = device
        self._backend = backend(device)
        self._sources = Sources(device) if on_device(device, _can_pin) else None
        self._consumer: Any = None
        self._pending: dict[int, PendingCopy] = {}  # by the batch's number

    def deliver(self, number: int, batch: Any, upcoming: Upcoming) -> Any:
        return on_device(self._device, lambda: self._deliver(number, batch, upcoming))

    def describe(self) -> tuple[str, str]:
        return super().describe() if self._sources is None else self._sources.describe()

    def close(self) -> None:
        if self._pending:
            with contextlib.suppress(RuntimeError):  # the context is lost, and its copies with it
                on_device(self._device, self._finish_all)
            self._pending.clear()
        if self._sources is not None:
            self._sources.readers = []

    def _deliver(self, number: int, batch: Any, upcoming: Upcoming) -> Any:
        consumer = self._backend.current_stream(self._device)
        switched = self._consumer is not None and consumer != self._consumer
        if switched:
            # The early copies lie in the old consumer's memory, whose reuse would not wait for
            # steps on the new consumer. They are dropped, and each is made again in its turn.
            self._finish_all()
        self._consumer = consumer
        copy = self._pending.get(number)
        if copy is None or copy.host is not batch or not copy.is_queued:
            self._finish(number)  # an early copy that failed, or that was of another batch
            copy = self._start(number, batch)
        if not switched:  # a loop that keeps switching would have every batch copied twice
            self._start_early(number, upcoming)
        # The wait comes last, so that the host prepares the early copies while this one runs.
        self._finish(number)
        return copy.moved

    def _start(self, number: int, batch: Any) -> PendingCopy:
        """Queue the copy of one batch."""
        stream = _copying_stream(self._device, self._consumer)
        # It is recorded before it is queued, so that whatever an error leaves is still waited for.
        copy = self._pending[number] = PendingCopy(batch, self._device, stream, self._consumer)
        copy.queue(self._sources)
        return copy

    def _start_early(self, current: int, upcoming: Upcoming) -> None:
        """Start copying upcoming batches, until `AHEAD` are pending besides the current batch.

        An early copy whose batch is no longer upcoming will never be asked for, and is dropped.
        """
        early = self._pending.keys() - {current}
        gone, unstarted = set(early), []
        for number, batch in upcoming:
            if number in gone:
                gone.remove(number)
            else:
                unstarted.append((number, batch))
            if not gone and len(early) + len(unstarted) >= AHEAD:
                break
        for number in gone:
            self._finish(number)
        for number, batch in unstarted[: AHEAD - len(early - gone)]:
            try:
                self._start(number, batch)
            except Exception as error:
                # The batch is tried again in its turn, and raises then. Keeping this error until
                # then would keep the caller's frames alive. An error from a signal handler has
                # nothing to do with the batch, and would not come again.
                raise_if_from_handler(error)

    def _finish(self, number: int) -> None:
        """Wait for a batch's copy, if one is pending, and then forget it."""
        if copy := self._pending.get(number):
            copy.finish()
            del self._pending[number]  # last, in case Ctrl-C ends the wait

    def _finish_all(self) -> None:
        for number in list(self._pending):
            self._finish(number)


@functools.cache
def _copying_stream(device: torch.device, consumer: Any) -> Any:
    """Return the stream that copies for `consumer`. It is the same in every loader and epoch.

    Some of a batch's memory may belong to the copying stream, and torch gives a freed block only to
    the stream that allocated it. With a copying stream for each consumer, such a block is therefore
    overwritten only by copies that have waited for the steps which read it.

    torch deals out 32 streams of each priority in turn. Ours has a high priority, so that it is not
    also one of the ordinary streams that the user makes.
    """
    return backend(device).Stream(device, priority=-1)


def _can_pin() -> bool:
    """Find out whether torch can pin memory for the current accelerator, by trying it."""
    try:
        return torch.empty(1, device="cpu", pin_memory=True).is_pinned()
    except RuntimeError:
        return False


@forks.in_child
def after_fork_in_child() -> None:
    """Make a forked child forget the parent's copies and registrations, without a CUDA call."""
    # Freeing the routes would destroy their events, and that aborts the child. A reference that is
    # never given back keeps them alive even while the interpreter shuts down.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(list(_open_routes)))
    _open_routes.clear()
    registry.reset()
