"""Chooses the number of workers during a run, for `num_workers="auto"`.

`Tuning` times each batch. `Tuner` decides from those timings alone, so it can be tested on
simulated machines. Time is cut into windows of at least a quarter of a second. After each window
the tuner may make one move, judging by the last few windows:

- up, if the training loop waits and the workers are busy;
- down, if fewer workers would do, though never below one.

The next windows judge the move. A move that did not pay is undone and becomes a bound, so the count
cannot swing. Bounds are dropped when the time of a step or of a sample changes. Otherwise they are
tried again at ever longer intervals, since noise may have set them.
"""

from __future__ import annotations

import math
import time
from collections import deque
from dataclasses import dataclass
from typing import Any

from safeloader._engine import limits
from safeloader._engine.scheduling.strategies import Balancing
from safeloader._engine.stats import Figures

_WAITING = 0.05  # the loop counts as waiting above this share of its time; a move must gain as much
_STARVED = 0.3  # above this share, one window is proof enough
# The number of windows needed to justify an ordinary move, and to justify a small move down.
_SURE, _RECENT = 3, 8
_BUSY = 0.6  # if workers are busy for less of their time, more of them cannot help
_GROWTH = 4  # the first count, and the factor by which one move may raise the count
# A worker that needs a CPU for less than this share of its time is taken to wait for storage.
_MOSTLY_ASLEEP = 0.35
_MOST_FOR_A_CPU = 4  # the most workers for each CPU, if they mostly wait for storage
_MANY = 16  # from this many workers on, the effect of one more or less cannot be measured
_FIRST_RETRY = 40  # windows, after which bounds are first tried again
_OBJECTS_FOR_A_PICKLE = 5  # bytes that a worker's objects take, for each byte of their pickle

_FIRST = "nothing has been measured yet"
_ENOUGH = "the training loop does not wait for them"
_NO_GAIN = "more of them did not help"
_IDLE = "they are often idle, so more would not help"
_TRYING = "the training loop was waiting, so more are being started and tried"
_CPUS = "they use up this rank's share of the CPUs"
_MEMORY = "memory has no room for more"
UNDECIDED = (_FIRST, _TRYING)  # the reasons under which the count is about to change


@dataclass
class Window:
    """Sums over the batches of one stretch of time. Times are in seconds."""

    batches: int = 0
    seconds: float = 0.0
    waited: float = 0.0  # in next()
    made: int = 0  # batches that the workers have finished
    busy: float = 0.0  # that the workers spent on those batches
    cpu: float = 0.0  # the part of `busy` that needed a CPU

    @property
    def period(self) -> float:
        """The time from one batch to the next."""
        return self.seconds / self.batches

    @property
    def wait(self) -> float:
        """The time that the training loop waits for each batch."""
        return self.waited / self.batches

    @property
    def step(self) -> float:
        """The time that the training loop works on each batch."""
        return max(0.0, self.period - self.wait)

    @property
    def cost(self) -> float:
        """The time that a worker takes to make a batch."""
        return self.busy / self.made


def first_count(cpus: int) -> int:
    """The number of workers to begin with, before anything has been measured."""
    return min(cpus, _GROWTH)


class Tuner:
    """Holds the chosen `count` and the `reason` for it. It lasts from epoch to epoch.

    Add each batch to `window`, and call `decide` when `is_due` says so.
    """

    def __init__(self, cpus: int) -> None:
        self.count, self.most = first_count(cpus), _MOST_FOR_A_CPU * cpus
        self.reason = _FIRST
        self.window = Window()
        self._cpus = self._most_by_cpu = cpus
        self._floor, self._ceiling = 1, math.inf
        # The count and the timings from before the last move, until that move has been judged.
        self._move: tuple[int, Window] | None = None
        # The latest windows, since the count or the workload last changed.
        self._recent: deque[Window] = deque(maxlen=_RECENT)
        self._was_odd = self._doubted = False
        self._retry_after = self._until_retry = _FIRST_RETRY

    def is_due(self) -> bool:
        """Whether the window is long enough to judge by."""
        window = self.window
        return window.seconds > 0.25 and window.batches >= 4 * self.count and window.made > 0

    def decide(self, room: int) -> None:
        """End the current window, and change `count` if the timings call for that.

        `room` is the number of further workers that fit into memory.
        """
        window, self.window = self.window, Window()
        # With more workers than CPUs, they queue for the CPUs, and their share cannot be measured.
        if self.count <= self._cpus:
            share = max(window.cpu / max(window.busy, 1e-9), 1 / _MOST_FOR_A_CPU)
            self._most_by_cpu = int(self._cpus / share) if share < _MOSTLY_ASLEEP else self._cpus
        if self._move and self._undo_if_in_vain(window, *self._move):
            return
        changed = self._differs(window)
        self._was_odd = changed and not self._was_odd
        if self._was_odd:  # one such window may be noise
            return
        self._review_bounds(changed)
        self._recent.append(window)
        usual = self._usual()
        wanted = self._choose(usual, room)
        if wanted == self.count - 1 >= _MANY:  # that is within the noise, and would be undone
            return
        if wanted > self.count:
            proof = 1 if usual.wait > _STARVED * usual.period else _SURE
        else:  # there is no hurry to give back a few
            proof = _SURE if 2 * wanted <= self.count else _RECENT
        if wanted != self.count and len(self._recent) >= proof:
            self._move, self.count = (self.count, usual), wanted
            self._recent.clear()

    def _usual(self) -> Window:
        """The sum of the recent windows."""
        sums: Any = map(sum, zip(*(vars(window).values() for window in self._recent), strict=True))
        return Window(*sums)

    def _undo_if_in_vain(self, window: Window, count: int, before: Window) -> bool:
        """Judge the last move by this `window`, and undo the move if it did not help.

        `count` and `before` are the number of workers and the timings before the move. One bad
        window only raises a doubt, and a second undoes the move. Returns True in both cases, and
        the caller must then decide nothing else from this window.
        """
        doubted, self._doubted, self._move = self._doubted, False, None
        if self.count > count:
            gain = 1 - window.period / before.period
            if gain > _WAITING or (window.wait < before.wait / 2 and gain > -2 * _WAITING):
                self._floor = count + 1
                return False
        elif window.wait <= before.wait + _WAITING * before.period:
            return False
        if not doubted:
            self._doubted, self._move = True, (count, before)
            return True
        if self.count > count:
            self._ceiling, self.reason = count, _NO_GAIN
        else:
            self._floor = self.count + 1
        self.count = count
        return True

    def _differs(self, window: Window) -> bool:
        """Whether the step or the cost of a batch is quite unlike that of the recent windows."""
        usual = self._usual() if self._recent else window
        pairs = (window.step, usual.step), (window.cost, usual.cost)
        return any(max(x) > 2 * min(x) and max(x) - min(x) > window.period / 5 for x in pairs)

    def _review_bounds(self, changed: bool) -> None:
        """Drop the bounds if the workload has `changed`, or if it is time to try them again."""
        self._until_retry -= 1
        if changed or not self._until_retry:
            self._floor, self._ceiling = 1, math.inf
            self._retry_after = _FIRST_RETRY if changed else 4 * self._retry_after
            self._until_retry = self._retry_after
        if changed:
            self._recent.clear()

    def _choose(self, window: Window, room: int) -> int:
        """The count that these timings call for. It also sets `reason`."""
        count, period, cost = self.count, window.period, window.cost
        at_work = cost / period  # workers, on average
        if window.wait <= _WAITING * period:
            self.reason = _ENOUGH
        elif at_work < _BUSY * count:
            self.reason = _IDLE
        else:
            bounds = {_NO_GAIN: self._ceiling, _CPUS: self._most_by_cpu, _MEMORY: count + room}
            reason, most = min(bounds.items(), key=lambda bound: bound[1])
            if most > count:
                self.reason = _TRYING
                needed = cost / max(window.step, 1e-9)
                by_step = math.ceil(needed) if count >= _MANY else _with_margin(needed)
                return int(min(most, max(count + 1, min(by_step, _GROWTH * count))))
            self.reason = reason
        return min(count, max(self._floor, min(_with_margin(at_work), self._most_by_cpu)))


def _with_margin(at_work: float) -> int:
    """Return how many workers to have if on average `at_work` are busy.

    A margin of 30% is added, but no more than 0.7 of a worker, and the sum is rounded up.
    """
    return math.ceil(at_work + min(0.3 * at_work, 0.7))


class Tuning:
    """Times one epoch's batches for the tuner, and has the scheduler follow its choices."""

    def __init__(self, tuner: Tuner, scheduler: Balancing, figures: Figures) -> None:
        self._tuner, self._scheduler, self._figures = tuner, scheduler, figures
        self._to_skip = 1  # batches that say nothing about the present count, such as the first
        self._last = figures.timeline.began, 0, 0.0, 0.0  # the time and figures at the last batch
        figures.workers.reason = tuner.reason

    def note_batch(self, began: float) -> None:
        """Time the batch that is being handed out, by a `next()` that was called at `began`."""
        workers, tuner = self._figures.workers, self._tuner
        then, made, busy, cpu = self._last
        now = time.perf_counter()
        self._last = now, workers.made, workers.busy, workers.cpu
        self._figures.timeline.end_startup()
        if not self._scheduler.is_settled:
            return
        if self._to_skip:
            self._to_skip -= 1
            return
        window = tuner.window
        window.batches += 1
        window.seconds += now - then
        window.waited += now - max(then, began)
        window.made += workers.made - made
        window.busy += workers.busy - busy
        window.cpu += workers.cpu - cpu
        if tuner.is_due():
            self._decide()

    def _decide(self) -> None:
        tuner, scheduler = self._tuner, self._scheduler
        workers, sent = self._figures.workers, self._figures.sending
        usual = limits.usual_worker_bytes(sent.shares_imports)
        pickled = sent.pickled_bytes + sent.kept_bytes
        each = max(usual + _OBJECTS_FOR_A_PICKLE * pickled, workers.private_bytes)
        tuner.decide(limits.room_for_workers(each + max(workers.shared_bytes.values(), default=0)))
        if tuner.count != scheduler.count:
            prefetched = scheduler.limits.prefetch * max(tuner.count, scheduler.count)
            self._to_skip = max(prefetched, len(scheduler.queue.open))
            scheduler.resize(tuner.count)
        workers.count, workers.reason = scheduler.count, tuner.reason
