"""Reads and restores the state that samplers hold: epochs, random generators and `state_dict`s.

A loader's sampler may wrap other samplers, as a `BatchSampler` does. Each function here takes the
outermost, and names the samplers inside it by paths such as "sampler.sampler".
"""

from __future__ import annotations

import copy
import random
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import data
from torch.utils.data import DataLoader

from safeloader._batches.dataset_state import is_stateful
from safeloader._batches.failures import summarise
from safeloader._batches.timing import Pace
from safeloader._compat.loading import index_sampler, is_unpatched
from safeloader._inspection.values import RANDOM_GENERATORS
from safeloader._interrupts import raise_if_from_handler
from safeloader._user_code import namespace_of

_MOST_LISTED = 1 << 20
_DRAW_AT_START = (
    *(data.BatchSampler, data.SequentialSampler, data.RandomSampler, data.SubsetRandomSampler),
    *(data.WeightedRandomSampler, data.DistributedSampler, list, tuple, range),
)
# These fix the whole order at their first index. A list or a `SubsetRandomSampler` does not: it
# reads its indices as it goes, and the training loop may change them.
_FIXED_AT_START = data.SequentialSampler, data.WeightedRandomSampler, data.DistributedSampler


def nested(outermost: object) -> dict[str, Any]:
    """Return a sampler and the samplers that it wraps, by paths such as "sampler.sampler"."""
    found: dict[str, Any] = {}
    name, sampler = "sampler", outermost
    while sampler is not None and len(found) < 8:
        found[name] = sampler
        name, sampler = f"{name}.sampler", namespace_of(sampler).get("sampler")
    return found


def epochs_of(outermost: object) -> dict[str, int]:
    """Return the epoch that `set_epoch` last gave each sampler, by the sampler's path.

    A saved state includes these epochs, because Lightning resumes before it calls `set_epoch`.
    """
    return {
        path: epoch
        for path, sampler in nested(outermost).items()
        if type(epoch := namespace_of(sampler).get("epoch")) is int
        and hasattr(type(sampler), "set_epoch")
    }


def set_epochs(outermost: object, epochs: dict[str, int]) -> None:
    """Restore the `epochs` that `epochs_of` returned, calling `set_epoch` where they differ."""
    for path, epoch in epochs_of(outermost).items():
        if epochs.get(path, epoch) != epoch:
            nested(outermost)[path].set_epoch(epochs[path])


def generators_of(loader: DataLoader[Any]) -> dict[str, Any]:
    """The random generators that the loader and its samplers hold, by path."""
    return held_generators(loader.generator, index_sampler(loader))


def held_generators(loaders_own: object, outermost: object) -> dict[str, Any]:
    """The loader's generator and those of its samplers, by path.

    Look them up each time that they are needed, since a sampler may replace its generator.
    """
    held = {"generator": loaders_own}
    for path, sampler in nested(outermost).items():
        held.update({f"{path}.{name}": value for name, value in namespace_of(sampler).items()})
    return {
        path: value
        for path, value in held.items()
        if isinstance(value, RANDOM_GENERATORS) and type(value) is not random.SystemRandom
    }


def has_state(outermost: object) -> bool:
    """Whether any of the samplers has a `state_dict`."""
    return any(map(is_stateful, nested(outermost).values()))


def draws_only_at_start(outermost: object) -> bool:
    """Whether the sampler is known to leave the global generators alone after its first index."""
    return all(type(sampler) in _DRAW_AT_START for sampler in nested(outermost).values())


def may_be_drawn_early(sampler: Any) -> bool:
    """Whether nothing can tell when the batches between the first and the last are drawn."""
    cls = type(sampler)
    if not is_unpatched(getattr(cls, "__iter__", None)):
        return cls is range
    if cls is data.BatchSampler:
        return may_be_drawn_early(sampler.sampler)
    if cls is data.RandomSampler:  # unless it shuffles only once, it draws from its generator later
        return sampler.generator is None or not (
            sampler.replacement or sampler.num_samples > len(sampler.data_source)
        )
    return cls in _FIXED_AT_START


def is_short_shuffle(sampler: Any) -> bool:
    """Whether this is a `RandomSampler` whose indices are few enough to draw all at once."""
    if type(sampler) is not data.RandomSampler:
        return False
    return sampler.num_samples <= max(
        _MOST_LISTED, 0 if sampler.replacement else len(sampler.data_source)
    )


class Checkpoint(NamedTuple):
    """The samplers' states after `drawn` batches had been drawn."""

    drawn: int
    states: dict[str, Any]  # by the name of the sampler or its iterator


class SamplerCheckpoints:
    """Saves the `state_dict` of a sampler as it goes, since it runs ahead of the training loop.

    Not every such state holds a position in the epoch. A sampler that only counts epochs changes
    its state once, and a sampler that counts after its `yield` is a step behind. So a state is
    trusted only if it changes with every index or batch. Otherwise `active` becomes false, and
    resuming starts from the beginning of the epoch and skips forward.

    `holders` are the samplers and their iterators, by name. `origin` is the checkpoint that this
    epoch was resumed from, if any.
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
        """Yield a sampler's indices, and check that each of the first two changes its state.

        If either does not, `active` becomes false. Checking only after whole batches would miss a
        state that is one index behind.
        """
        self._watched, before = True, self._capture(0)
        for count, index in enumerate(indices, 1):
            if count <= 2:
                last, before = before, self._capture(0)
                self.active &= not _same(before.states, last.states)
            yield index

    def note(self, drawn: int) -> None:
        """Take a checkpoint after `drawn` batches, if one is due."""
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
        """Drop the checkpoints that are not needed to reach batch number `drawn`."""
        while len(self._later) > 1 and self._later[1].drawn <= drawn:
            self._later.popleft()

    def latest(self, drawn: int) -> Checkpoint:
        """The last checkpoint from which batch number `drawn` can be reached."""
        if self._error:
            raise RuntimeError(f"The sampler's state could not be saved: {self._error}")
        trusted = list(self._later) if self.active else ()
        return next((saved for saved in reversed(trusted) if saved.drawn <= drawn), self._origin)

    def _capture(self, drawn: int) -> Checkpoint:
        """Read the states. If `state_dict` fails, the sampler goes on, and only saving fails."""
        try:
            states = {name: x.state_dict() for name, x in self.holders.items() if is_stateful(x)}
            return Checkpoint(drawn, copy.deepcopy(states))
        except Exception as error:
            raise_if_from_handler(error)
            self._error = summarise(error)
            return Checkpoint(drawn, {})


def _same(one: Any, other: Any) -> bool:
    """Whether two states are equal, given that they may hold tensors and arrays."""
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
    except Exception as error:
        raise_if_from_handler(error)
        return False
