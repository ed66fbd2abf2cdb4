"""Draws one epoch's indices from the sampler, and can draw the same ones again."""

from __future__ import annotations

import contextlib
import copy
import random
import zlib
from collections import deque
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from safeloader._epoch.checkpoints import Checkpoint, SamplerCheckpoints
from safeloader._errors import warn
from safeloader._inspect.places import namespace_of
from safeloader._torch.loading import index_sampler
from safeloader._workers import randomness
from safeloader._workers.fetching import is_stateful

END: Any = object()
_ANOTHER_ORDER = (
    "The sampler does not give the order that it gave when this state was saved, so the rest of "
    "the epoch may repeat or miss samples. Fix: call set_epoch before iterating, let the sampler "
    "draw from a generator of its own, or give it state_dict and load_state_dict."
)


class Refused(NamedTuple):
    """Takes the place of indices that the sampler failed to give."""

    error: Exception


class SamplerCursor:
    """Make it just before the sampler's `__iter__` is called, and `attach` the result.

    With `saved`, from `state()`, it first puts the sampler and the generators back.
    """

    def __init__(self, loader: DataLoader[Any], saved: dict[str, Any] | None = None) -> None:
        self.drawn = 0
        self.exhausted = False
        self.uses_global_generators = False  # beyond its first batch; known after catching up
        self._saved = saved or {}
        self._streaming = isinstance(loader.dataset, IterableDataset)
        self._sampler = index_sampler(loader)
        self._iterator: Iterator[Any] = iter(())
        self._ahead: deque[Any] = deque()
        self._last: Any = None
        holders = _samplers(self._sampler)
        self._generator = loader.generator
        origin = Checkpoint(*saved["mark"]) if saved else None
        self._states = origin.states if origin else {}
        set_epochs(self._sampler, self._saved.get("epochs", {}).get("at_start", {}))
        self._epochs = {"at_start": epochs_of(self._sampler)}
        self._set_random(self._saved.get("at_start"))
        self._at_start = self._get_random()
        self._restored: dict[str, Any] = {}  # generators that are part of the sampler's own state
        self._restore(holders)
        self._at_first: dict[str, Any] | None = None
        self.marks = SamplerCheckpoints(holders, origin)
        self.is_stateful = any(map(is_stateful, holders.values()))

    def attach(self, iterator: Iterator[Any]) -> None:
        if type(self._sampler) is BatchSampler:  # it would hide its sampler's own iterator
            watched = _Watched(self._sampler.sampler, self.marks, self._states)
            iterator = iter(
                BatchSampler(watched, self._sampler.batch_size, self._sampler.drop_last)
            )
        self._iterator = self.marks.holders["iterator"] = iterator
        self._restore({"iterator": iterator})

    def _restore(self, holders: dict[str, Any]) -> None:
        """A generator that a state from mid-epoch sets is not put back to the epoch's start."""
        if self._states.keys().isdisjoint(holders):
            return
        before = self._get_random()
        for name, holder in holders.items():
            _load(holder, self._states, name)
        if self._saved["mark"][0]:
            after = self._get_random().items()
            self._restored.update((name, now) for name, now in after if now != before.get(name))
        else:
            self._set_random(before)

    def draw(self) -> Any:
        """The next indices, `Refused` or END."""
        return self._ahead.popleft() if self._ahead else self._draw()

    def _draw(self) -> Any:
        if self.exhausted:
            return END
        if self._at_first is None:
            self._at_first = self._get_random()
        if "at_first" not in self._epochs:
            self._epochs["at_first"] = epochs_of(self._sampler)
        try:
            indices = self._last = next(self._iterator)
        except StopIteration:
            if self._states and not self.drawn:  # that state was the end of the epoch before
                self._states = {}
                self.attach(iter(self._sampler))
                return self._draw()
            self.exhausted = True
            return END
        except Exception as error:
            indices = Refused(error)
        self.drawn += 1
        if self.marks.active and not self._is_short(indices):
            self.marks.note(self.drawn)
        return indices

    def _is_short(self, indices: Any) -> bool:
        """After a short batch the sampler has ended, and its state is the next epoch's."""
        return isinstance(self._sampler, BatchSampler) and (
            isinstance(indices, list) and len(indices) < getattr(self._sampler, "batch_size", 0)
        )

    def close(self) -> None:
        """Let go of the sampler's iterator now: it may reset the sampler as it ends."""
        self._iterator = iter(())
        self.marks.holders.clear()

    def state(self, oldest: int) -> dict[str, Any]:
        """What it takes to draw again from batch number `oldest` on."""
        return {
            "mark": tuple(self.marks.latest(oldest)),
            "drawn": 0 if self._streaming else self.drawn,
            "exhausted": self.exhausted,
            "epochs": self._epochs,
            "checksum": _checksum(self._last),
            "at_start": self._at_start,
            "at_first": self._at_first,
            "now": self._get_random(),
        }

    @contextlib.contextmanager
    def catching_up(self, position: int, wanted: Container[int]) -> Iterator[dict[int, Any]]:
        """Draw as far as the saved sampler had. `draw` then goes on from batch `position`.

        It yields the indices of the `wanted` earlier batches. Afterwards the generators stand
        where they stood when the state was saved.
        """
        saved, found, after_first = self._saved, {}, None
        self._set_random({**(saved.get("at_first") or {}), **self._restored})
        self._at_first = saved.get("at_first")
        set_epochs(self._sampler, saved.get("epochs", {}).get("at_first", {}))
        self.drawn = start = saved["mark"][0]
        while self.drawn < saved["drawn"] and (indices := self._draw()) is not END:
            after_first = after_first or randomness.get_states()
            if self.drawn > position:
                self._ahead.append(indices)
            elif self.drawn - 1 in wanted:
                found[self.drawn - 1] = indices
        self.uses_global_generators = after_first not in (None, randomness.get_states())
        expected = saved["checksum"] if self.drawn > start else None
        if self.drawn < saved["drawn"] or expected not in (None, _checksum(self._last)):
            warn(_ANOTHER_ORDER)
        if saved["exhausted"] and (indices := self._draw()) is not END:
            self._ahead.append(indices)
        yield found
        self._set_random(saved.get("now"))

    def wind_up(self) -> None:
        """After catching up with a finished epoch, take its last step, at which a sampler ends."""
        saved = self._saved
        if self.draw() is not END and saved["mark"][0] == saved["drawn"]:
            # It had started over before its last index, and has now been drawn from too early.
            self.close()
            self._restore(_samplers(self._sampler))
            self._set_random(saved["now"])

    def _get_random(self) -> dict[str, Any]:
        generators = _generators(self._generator, self._sampler)
        states = randomness.get_states(list(generators.values()))
        return dict(zip(generators, states, strict=True), globals=randomness.get_states())

    def _set_random(self, states: dict[str, Any] | None) -> None:
        generators = _generators(self._generator, self._sampler) if states else {}
        for name, state in (states or {}).items():
            if name == "globals":
                randomness.set_states(state)
            elif name in generators:
                randomness.set_states([state], [generators[name]])


class _Watched:
    def __init__(self, sampler: Any, marks: SamplerCheckpoints, states: dict[str, Any]) -> None:
        self._sampler, self._marks, self._states = sampler, marks, states

    def __iter__(self) -> Iterator[Any]:
        iterator: Iterator[Any] = iter(self._sampler)
        self._marks.holders["inner iterator"] = iterator
        _load(iterator, self._states, "inner iterator")
        stateful = any(map(is_stateful, self._marks.holders.values()))
        return self._marks.watching(iterator) if stateful else iterator


def _load(holder: Any, states: dict[str, Any], name: str) -> None:
    if name in states:
        holder.load_state_dict(copy.deepcopy(states[name]))


def _samplers(outermost: object) -> dict[str, Any]:
    """A sampler and those that it wraps."""
    found: dict[str, Any] = {}
    name, sampler = "sampler", outermost
    while sampler is not None and len(found) < 8:
        found[name] = sampler
        name, sampler = f"{name}.sampler", namespace_of(sampler).get("sampler")
    return found


def epochs_of(outermost: object) -> dict[str, int]:
    """What `set_epoch` last gave each sampler. Lightning resumes before it calls that."""
    return {
        path: epoch
        for path, sampler in _samplers(outermost).items()
        if type(epoch := namespace_of(sampler).get("epoch")) is int
        and hasattr(type(sampler), "set_epoch")
    }


def set_epochs(outermost: object, epochs: dict[str, int]) -> None:
    for path, epoch in epochs_of(outermost).items():
        if epochs.get(path, epoch) != epoch:
            _samplers(outermost)[path].set_epoch(epochs[path])


def generators_of(loader: DataLoader[Any]) -> dict[str, Any]:
    """The random generators that the loader and its samplers hold, by path."""
    return _generators(loader.generator, index_sampler(loader))


def _generators(loaders_own: object, outermost: object) -> dict[str, Any]:
    """They are looked up each time, since a sampler may replace its own."""
    held = {"generator": loaders_own}
    for path, sampler in _samplers(outermost).items():
        held.update({f"{path}.{name}": value for name, value in namespace_of(sampler).items()})
    return {
        path: value
        for path, value in held.items()
        if isinstance(value, randomness.GENERATOR_TYPES) and type(value) is not random.SystemRandom
    }


def _checksum(indices: Any) -> int | None:
    items = indices if isinstance(indices, (list, tuple)) else [indices]
    if not all(isinstance(item, (int, str)) for item in items):
        return None
    return zlib.crc32(ascii(items).encode())
