"""Draws one epoch's indices from the sampler, in a way that can be repeated.

To resume in the middle of an epoch, the sampler must give the same order again. Most samplers
cannot save their position. So the cursor records what the order depends on: the states of the
random generators, and each sampler's epoch. It records them at three moments, because samplers
differ in when they draw:

- "at_start", just before `iter(sampler)`;
- "at_first", just before the first index, since a generator function runs only then;
- "now", when the state is saved.

Resuming restores "at_start" and "at_first" at the same moments, draws as many batches as had been
drawn, and then restores "now". Checksums of a few batches show whether the order was the same.
A sampler with a `state_dict` is put back to a later checkpoint instead, so less is drawn again.
"""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Literal, TypedDict, TypeVar

from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from safeloader._batches import seeding
from safeloader._batches.batches import NO_BATCH
from safeloader._batches.checksums import checksum, is_checked
from safeloader._batches.dataset_state import is_stateful
from safeloader._batches.failures import LocalFailure
from safeloader._batches.messages import Done
from safeloader._compat.loading import index_sampler
from safeloader._engine.resume import samplers
from safeloader._engine.resume.samplers import Checkpoint, SamplerCheckpoints
from safeloader._engine.tasks import Position, Task
from safeloader._errors import warn
from safeloader._process.signals import raised_by_handler

_T = TypeVar("_T")
_ANOTHER_ORDER = (
    "The sampler does not give the order that it gave when this state was saved, so the rest of "
    "the epoch may repeat or miss samples. Fix: call set_epoch before iterating, let the sampler "
    "draw from a generator of its own, or give it state_dict and load_state_dict."
)
_OR_TRUST = ' Pass resume="trust" to go on all the same.'


class SavedOrder(TypedDict, total=False):
    """How to draw an epoch's indices again. The states of earlier releases lack some keys."""

    mark: tuple[int, dict[str, Any]]  # the `Checkpoint` to start from
    drawn: int
    exhausted: bool
    epochs: dict[str, dict[str, int]]  # the samplers' epochs "at_start" and "at_first"
    checksums: dict[int, int] | None
    at_start: dict[str, Any] | None  # these three are the generators' states, by path
    at_first: dict[str, Any] | None
    now: dict[str, Any] | None
    seed: int  # only with seeding="batch"


class SamplerCursor:
    """Draws a task for each of a sampler's batches, and records how to draw them again.

    Make the cursor just before the sampler's `__iter__` is called.

    Args:
        loader: The loader whose sampler it is.
        saved: What `state` returned. The sampler and the generators are put back to that epoch's
            start.
        seed: With `seeding="batch"`, the epoch's seed. The sampler then has its own copy of the
            global generators, so its order does not depend on how far ahead it is drawn from.
    """

    def __init__(
        self, loader: DataLoader[Any], saved: SavedOrder | None = None, seed: int | None = None
    ) -> None:
        self.drawn = 0
        self.exhausted = False
        # Whether the sampler draws from the global generators after its first batch. Only
        # `catch_up` finds this out.
        self.uses_global_generators = False
        self.seed = saved.get("seed") if saved else seed
        self._saved = saved or SavedOrder()
        self._streaming = isinstance(loader.dataset, IterableDataset)
        self._sampler, self._generator = index_sampler(loader), loader.generator
        # Whether drawing runs only torch's own code, and none of the user's.
        self.is_torchs = self._streaming or samplers.draws_only_at_start(self._sampler)
        self._iterator: Iterator[Any] = iter(())
        self._ahead: deque[Task] = deque()  # drawn from the sampler, and not yet given out
        # `drawn` and the last indices. They are one value, since a signal handler may read them.
        self._last: tuple[int, Any] = 0, None
        self._checksums: dict[int, int] = {}  # of the indices of a few batches, counting from 1
        self._own_globals: list[Any] | None = None
        self._isolating = self.seed is not None  # whether the next draw needs those generators
        if self._isolating:
            self._own_globals = seeding.get_states()
            self._on_own_globals(seeding.seed_globals, f"{self.seed} sampler")
        origin = Checkpoint(*saved["mark"]) if saved else None
        self._first, self._states = origin or (0, {})  # where drawing starts again
        self._epochs: dict[str, dict[str, int]] = {}  # these two are by moment, as "at_start"
        self._random: dict[str, dict[str, Any] | None] = {}
        self._restored: dict[str, Any] = {}  # generators that are part of the sampler's own state
        self._go_back_to("at_start")
        self._record("at_start")
        holders = samplers.nested(self._sampler)
        self._restore(holders)
        self.checkpoints = SamplerCheckpoints(holders, origin)

    def _record(self, moment: str) -> None:
        """Record the generators' states and the samplers' epochs, as those of this moment."""
        self._random[moment] = self._random.get(moment) or self._get_random()
        self._epochs[moment] = samplers.epochs_of(self._sampler)

    def _go_back_to(self, moment: Literal["at_start", "at_first", "now"]) -> None:
        """Restore what the saved cursor had recorded at this moment."""
        samplers.set_epochs(self._sampler, self._saved.get("epochs", {}).get(moment, {}))
        self._set_random(self._saved.get(moment))

    def attach(self, iterator: Iterator[Any] | None = None) -> None:
        """Set the sampler's iterator from which batches are drawn.

        `iterator` is the iterator that torch has made. The cursor makes its own if that is None, if
        the sampler is a plain `BatchSampler`, or with `seeding="batch"`.
        """
        sampler, whole = self._sampler, self.seed is not None
        if type(sampler) is BatchSampler:  # it would hide its sampler's own iterator
            inner = _Watched(sampler.sampler, self.checkpoints, self._states, whole)
            iterator = iter(BatchSampler(inner, sampler.batch_size, sampler.drop_last))
        elif iterator is None or whole:
            iterator = self._on_own_globals(_iterate, sampler, whole)
        self._iterator = self.checkpoints.holders["iterator"] = iterator
        self._restore({"iterator": iterator})

    def _on_own_globals(self, work: Callable[..., _T], *arguments: Any) -> _T:
        """Call `work` with the sampler's private copy of the global generators swapped in.

        The sampler has such a copy only with `seeding="batch"`. Otherwise `work` is simply called.
        """
        if (states := self._own_globals) is None:
            return work(*arguments)

        def swapped() -> _T:
            seeding.set_states(states)
            try:
                return work(*arguments)
            finally:
                self._own_globals = seeding.get_states()

        return seeding.undisturbed(swapped)

    def _restore(self, holders: dict[str, Any]) -> None:
        """Load the saved states of these samplers or iterators.

        Loading a state may also move a random generator. That move is kept if the state was saved
        in mid-epoch, and undone otherwise.
        """
        if self._states.keys().isdisjoint(holders):
            return
        before = self._get_random()
        for name, holder in holders.items():
            self._on_own_globals(_load, holder, self._states, name)
        if self._first:
            after = self._get_random().items()
            self._restored.update((name, now) for name, now in after if now != before.get(name))
        else:
            self._set_random(before)

    def draw(self) -> Task | None:
        """Return the next batch's task, or None at the sampler's end.

        If the sampler raises, the error is the task's result.
        """
        return self._ahead.popleft() if self._ahead else self._draw()

    def draw_ahead(self) -> None:
        """Draw from the sampler now what `draw` will give next."""
        if task := self._draw():
            self._ahead.append(task)

    def _draw(self) -> Task | None:
        if self.exhausted:
            return None
        if "at_first" not in self._epochs:
            self._record("at_first")
        task = Task(self.drawn, None)
        try:
            if self._isolating:
                task.indices = self._on_own_globals(next, self._iterator)
                self._isolating = not self.is_torchs
            else:
                task.indices = next(self._iterator)
        except StopIteration:
            # A restored sampler that gives nothing was saved at the end of the previous epoch, so
            # start it over.
            if self._states and not self.drawn:
                self._states = {}
                self.attach()
                return self._draw()
            self.exhausted = True
            return None
        except Exception as error:
            if raised_by_handler(error):
                raise
            task.result = Done(task.number, NO_BATCH, LocalFailure(error))
        self.drawn, self._last = self.drawn + 1, (self.drawn + 1, task.indices)
        if is_checked(self.drawn) and not (self._streaming or task.result):
            self._checksums = {**self._checksums, self.drawn: checksum(task.indices)}
        if self.checkpoints.active and not self._is_short(task.indices):
            self.checkpoints.note(self.drawn)
        return task

    def _is_short(self, indices: Any) -> bool:
        """Whether this is a short last batch, after which the sampler is at the next epoch."""
        return isinstance(self._sampler, BatchSampler) and (
            isinstance(indices, list) and len(indices) < getattr(self._sampler, "batch_size", 0)
        )

    def close(self) -> None:
        """Let go of the sampler's iterator.

        This cannot be left to the garbage collector: ending the iterator may reset the sampler,
        perhaps in the middle of a later epoch.
        """
        self._iterator = iter(())
        self.checkpoints.holders.clear()

    def state(self, oldest: int) -> SavedOrder:
        """All that is needed to draw the same indices again, from batch number `oldest` on.

        It is a copy, which the caller may change.
        """
        drawn, last = self._last
        mark = self.checkpoints.latest(oldest)
        order: SavedOrder = {
            "mark": (mark.drawn, copy.deepcopy(mark.states)),
            "drawn": 0 if self._streaming else drawn,
            "exhausted": self.exhausted,
            "epochs": copy.deepcopy(self._epochs),
            "checksums": {**self._checksums_up_to(drawn, last)},
            "at_start": seeding.copy_of(self._random["at_start"]),
            "at_first": seeding.copy_of(self._random.get("at_first")),
            "now": seeding.copy_of(self._get_random()),
        }
        return order if self.seed is None else {**order, "seed": self.seed}

    def _checksums_up_to(self, drawn: int, last: Any) -> dict[int, int]:
        """The checksums that were taken on the way, and that of the last batch."""
        return self._checksums if last is None else {**self._checksums, drawn: checksum(last)}

    def catch_up(self, position: Position, exact: bool) -> Position:
        """Draw as far as the saved cursor had drawn. Call `restore_generators` afterwards.

        `draw` then gives the batches that are not done at `position`. The result is that position,
        with the indices put into its logs.

        If the sampler gives another order, that is a ValueError with `exact`, and else a warning.
        A sampler that keeps drawing from the global generators cannot help it, since the training
        loop draws from them too. It only ever gets the warning.
        """
        saved, after_first = self._saved, None
        wanted = {number for log in position.logs for number, _ in log.since}
        found: dict[int, Any] = {}
        self._go_back_to("at_first")
        self._set_random(self._restored)
        self._random["at_first"] = saved.get("at_first")
        self.drawn, self._last = self._first, (self._first, None)
        while self.drawn < saved["drawn"] and (task := self._draw()):
            after_first = after_first or seeding.get_states()
            if not position.is_done(task.number):
                self._ahead.append(task)
            elif task.number in wanted:
                found[task.number] = task.indices
        self.uses_global_generators = after_first not in (None, seeding.get_states())
        if position.number and not self._has_repeated(saved):
            if exact and not self.uses_global_generators:
                raise ValueError(_ANOTHER_ORDER + _OR_TRUST)
            warn(_ANOTHER_ORDER)
        if saved["exhausted"]:
            self.draw_ahead()
        if self._streaming:  # its tasks have no indices, and are only counted
            self.drawn = position.number
        logs = [
            log._replace(since=tuple((n, found[n]) for n, _ in log.since if n in found))
            for log in position.logs
        ]
        return position._replace(logs=tuple(logs))

    def restore_generators(self) -> None:
        """Put the generators where they stood when the state was saved."""
        self._go_back_to("now")

    def _has_repeated(self, saved: SavedOrder) -> bool:
        """Whether the batches just drawn are the saved ones, as far as the state can tell."""
        if not (expected := saved.get("checksums")):
            return True
        got = self._checksums_up_to(*self._last)
        is_whole = self.drawn >= saved["drawn"]
        return is_whole and all(expected.get(count, x) == x for count, x in got.items())

    def run_out(self) -> None:
        """Draw once more after catching up with a finished epoch, so that the sampler ends."""
        if self.draw() and self._first == self._saved["drawn"]:
            # The sampler's saved state already belonged to the next epoch, so this draw has taken
            # that epoch's first batch. Undo the draw.
            self.close()
            self._restore(samplers.nested(self._sampler))
            self.restore_generators()

    def _get_random(self) -> dict[str, Any]:
        """The states of the generators that the sampler may draw from, by path."""
        generators = samplers.held_generators(self._generator, self._sampler)
        states = seeding.get_states(list(generators.values()))
        shared = self._own_globals or seeding.get_states()
        return dict(zip(generators, states, strict=True), globals=shared)

    def _set_random(self, states: dict[str, Any] | None) -> None:
        """Restore the generators' states that `_get_random` returned. None changes nothing."""
        generators = samplers.held_generators(self._generator, self._sampler) if states else {}
        for name, state in (states or {}).items():
            if name in generators:
                seeding.set_states([state], [generators[name]])
            elif name == "globals" and self._own_globals:
                self._own_globals = state
            elif name == "globals":
                seeding.set_states(state)


class _Watched:
    """Wraps the sampler inside a `BatchSampler`, so that checkpoints can see its iterator."""

    def __init__(
        self, sampler: Any, checkpoints: SamplerCheckpoints, states: dict[str, Any], whole: bool
    ) -> None:
        self._sampler, self._checkpoints = sampler, checkpoints
        self._states, self._whole = states, whole

    def __iter__(self) -> Iterator[Any]:
        iterator = _iterate(self._sampler, self._whole)
        self._checkpoints.holders["inner iterator"] = iterator
        _load(iterator, self._states, "inner iterator")
        stateful = any(map(is_stateful, self._checkpoints.holders.values()))
        return self._checkpoints.watching(iterator) if stateful else iterator


def _iterate(sampler: Any, whole: bool) -> Iterator[Any]:
    """Make the sampler's iterator.

    With `whole`, a shuffle is drawn all at once. Its generator then ends in the same state,
    wherever the epoch is stopped.
    """
    return iter(list(sampler) if whole and samplers.is_short_shuffle(sampler) else sampler)


def _load(holder: Any, states: dict[str, Any], name: str) -> None:
    if name in states:
        holder.load_state_dict(copy.deepcopy(states[name]))
