"""Gives `Transfer` the interface of a queue."""

from __future__ import annotations

import itertools
from typing import Any

import torch

from safeloader._device.transfer import Transfer

Ticket = list[Any]


class Stager:
    def __init__(self, device: torch.device | None, pin: bool) -> None:
        self._transfer, self._numbers = Transfer(device, pin), itertools.count()

    def submit(self, batch: Any, order: int) -> Ticket:
        return [batch]

    def claim(self, ticket: Ticket) -> Any:
        return self.move(ticket.pop())

    def move(self, batch: Any) -> Any:
        return self._transfer.deliver(next(self._numbers), batch)

    def close(self) -> None:
        self._transfer.close()
