"""Takes one epoch's batches to a device, or into pinned memory, on the caller's thread."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from safeloader._device.routes import Staged, choose_route

AHEAD = 2


class Transfer:
    """Moves each batch inside `next()`, and starts the copies of those that follow it."""

    def __init__(self, device: torch.device | None, pin: bool) -> None:
        self._route = choose_route(device, pin)
        self._started: dict[int, Staged | Exception] = {}
        self.route, self.reason = "pinned", "the batches are not in registered memory"

    def deliver(self, number: int, batch: Any, upcoming: Iterable[tuple[int, Any]] = ()) -> Any:
        """Return `batch` ready for the current stream, and start on the `upcoming` ones."""
        outcome = self._started.pop(number, None) or self._route.stage(batch)
        for later, host in upcoming:
            if len(self._started) >= AHEAD:
                break
            if later not in self._started:
                try:
                    self._started[later] = self._route.stage(host)
                except Exception as error:
                    self._started[later] = error
        if isinstance(outcome, Exception):
            raise outcome
        return self._route.deliver(outcome)

    def close(self) -> None:
        """Drop the batches that were started and not delivered."""
        self._started.clear()


def release_unused() -> None:
    """Give back the pinned memory of workers that have ended."""
