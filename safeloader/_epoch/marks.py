"""Saved states of a sampler that has `state_dict`, each tied to a number of batches drawn."""

from __future__ import annotations

import copy
from collections import deque
from typing import Any, NamedTuple

import numpy as np
import torch

from safeloader._workers.failures import summarise
from safeloader._workers.fetching import is_stateful
from safeloader._workers.pacing import Pace


class Mark(NamedTuple):
    drawn: int
    states: dict[str, Any]  # by the name of the sampler or its iterator


class Marks:
    """The sampler runs ahead of the training loop, so its state is saved as it goes.

    A state that stays the same from one batch to the next holds no position. Such a sampler is
    resumed from where this epoch began, and fast-forwarded.
    """

    def __init__(self, holders: dict[str, Any], origin: Mark | None) -> None:
        self.holders = holders
        self.active = True
        self._error: str | None = None
        self._pace = Pace(eager=True)
        self._origin = origin or self._capture(0)
        self._later: deque[Mark] = deque()

    def note(self, drawn: int) -> None:
        if self._pace.due() or not self._later:
            with self._pace.taking():
                mark = self._capture(drawn)
                last = self._later[-1] if self._later else self._origin
                self.active = not _same(mark.states, last.states)
            if self.active:
                self._later.append(mark)
            else:
                self._later.clear()

    def forget_before(self, drawn: int) -> None:
        while len(self._later) > 1 and self._later[1].drawn <= drawn:
            self._later.popleft()

    def latest(self, drawn: int) -> Mark:
        """The last mark from which batch number `drawn` can be reached."""
        if self._error:
            raise RuntimeError(f"The sampler's state could not be saved: {self._error}")
        return next((mark for mark in reversed(self._later) if mark.drawn <= drawn), self._origin)

    def _capture(self, drawn: int) -> Mark:
        """A sampler whose `state_dict` fails can still be iterated, only not resumed."""
        try:
            states = {name: x.state_dict() for name, x in self.holders.items() if is_stateful(x)}
            return Mark(drawn, copy.deepcopy(states))
        except Exception as error:
            self._error = summarise(error)
            return Mark(drawn, {})


def _same(one: Any, other: Any) -> bool:
    if type(one) is not type(other):
        return False
    if isinstance(one, dict):
        return one.keys() == other.keys() and all(_same(one[key], other[key]) for key in one)
    if isinstance(one, (list, tuple)):
        return len(one) == len(other) and all(map(_same, one, other))
    if isinstance(one, (torch.Tensor, np.ndarray)):
        return one.shape == other.shape and bool((one == other).all())
    try:
        return bool(one == other)
    except Exception:
        return False
