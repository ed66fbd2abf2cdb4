"""Saved states of a sampler that has `state_dict`, each tied to a number of batches drawn."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from safeloader._workers.failures import summarise
from safeloader._workers.fetching import is_stateful
from safeloader._workers.pacing import Pace


class Checkpoint(NamedTuple):
    drawn: int
    states: dict[str, Any]  # by the name of the sampler or its iterator


class SamplerCheckpoints:
    """Saves a sampler's state as it goes, since it runs ahead of the training loop.

    A state holds a position only if it changes with every index or batch. One that counts epochs
    changes once, and one that counts after its `yield` is a step behind. Such a sampler is resumed
    from where this epoch began, and fast-forwarded.
    """

    def __init__(self, holders: dict[str, Any], origin: Checkpoint | None) -> None:
        self.holders = holders
        self.active = True
        self._watched = False
        self._error: str | None = None
        self._pace = Pace(eager=True)
        self._origin = origin or self._capture(0)
        self._later: deque[Checkpoint] = deque()

    def watching(self, indices: Iterator[Any]) -> Iterator[Any]:
        """Look at the state after the first two indices, which a batch would hide."""
        self._watched, before = True, self._capture(0)
        for count, index in enumerate(indices, 1):
            if count <= 2:
                last, before = before, self._capture(0)
                self.active &= not _same(before.states, last.states)
            yield index

    def note(self, drawn: int) -> None:
        if self._pace.due() or not self._later:
            with self._pace.taking():
                saved = self._capture(drawn)
                if self._later:
                    self.active = not _same(saved.states, self._later[-1].states)
                elif not self._watched:  # an abandoned epoch may have stopped at this very place
                    self.active = not _same(saved.states, self._origin.states)
            if self.active:
                self._later.append(saved)

    def forget_before(self, drawn: int) -> None:
        while len(self._later) > 1 and self._later[1].drawn <= drawn:
            self._later.popleft()

    def latest(self, drawn: int) -> Checkpoint:
        """The last checkpoint from which batch number `drawn` can be reached."""
        if self._error:
            raise RuntimeError(f"The sampler's state could not be saved: {self._error}")
        trusted = list(self._later) if self.active else ()
        return next((saved for saved in reversed(trusted) if saved.drawn <= drawn), self._origin)

    def _capture(self, drawn: int) -> Checkpoint:
        """Read the states. If `state_dict` fails, the sampler still runs, but cannot be resumed."""
        try:
            states = {name: x.state_dict() for name, x in self.holders.items() if is_stateful(x)}
            return Checkpoint(drawn, copy.deepcopy(states))
        except Exception as error:
            self._error = summarise(error)
            return Checkpoint(drawn, {})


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
