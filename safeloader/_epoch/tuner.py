"""Chooses the number of workers during a run, from timings. It does no I/O.

Time is cut into windows, and after each the tuner may make one move, by the last few:

- up, if the loop waits and the workers are busy;
- down, if fewer workers would do, or if the trainer would make the batches as quickly itself.

The next windows judge the move. One that did not pay is undone and becomes a bound, so the count
cannot swing. Bounds are dropped when the step or the samples change, and otherwise tried again at
ever longer intervals, since noise may have set them.
"""

from __future__ import annotations

import math
from collections import deque
from dataclasses import dataclass
from typing import Any

_WAITING = 0.05  # of the time: the loop waits if it is more, and a move must gain as much
_STARVED = 0.3  # one window of such waiting is proof enough
_SURE, _RECENT = 3, 8  # windows
_NEGLIGIBLE = 0.03
_BUSY = 0.6  # of the workers' time; below that, more of them cannot help
_BRIEF = 0.005  # seconds: sending such a batch may cost a worker more than making it
_GROWTH = 4
_MOSTLY_ASLEEP = 0.35  # a worker's CPU time, over the time that its batches take
_MOST_FOR_A_CPU = 4  # of such workers
_FIRST_RETRY = 40  # windows

_FIRST = "nothing has been measured yet"
_CHEAP = "the main process makes these batches as quickly as workers would"
_ENOUGH = "the training loop does not wait for them"
_NO_GAIN = "more of them did not help"
_IDLE = "they are often idle, so more would not help"
_TRYING = "the training loop was waiting, so more are being started and tried"
_CPUS = "they use up this rank's share of the CPUs"
_MEMORY = "memory has no room for more"
UNDECIDED = (_FIRST, _TRYING)  # the reasons under which the count is about to change


@dataclass
class Window:
    """Sums over some batches, in seconds."""

    batches: int = 0
    seconds: float = 0.0
    waited: float = 0.0  # in next()
    made: int = 0  # batches, by the workers or the trainer
    busy: float = 0.0  # making those
    cpu: float = 0.0

    @property
    def period(self) -> float:
        return self.seconds / self.batches

    @property
    def wait(self) -> float:
        return self.waited / self.batches

    @property
    def step(self) -> float:
        return max(0.0, self.period - self.wait)

    @property
    def cost(self) -> float:
        return self.busy / self.made


class Tuner:
    """Add each batch to `window`, and call `decide` once it `is_due`. Then read `count`."""

    def __init__(self, cpus: int, least: int = 0) -> None:
        self.least, self.most = least, _MOST_FOR_A_CPU * cpus
        self.count = min(cpus, _GROWTH) if least else 0
        self.reason = _FIRST
        self.window = Window()
        self._cpus = self._most_by_cpu = cpus
        self._floor, self._ceiling = 0, math.inf
        self._move: tuple[int, Window] | None = None  # the count and window before it
        self._recent: deque[Window] = deque(maxlen=_RECENT)  # under this count, step and cost
        self._was_odd = self._doubted = self._has_had_workers = False
        self._retry_after = self._until_retry = _FIRST_RETRY

    def is_due(self) -> bool:
        window, count = self.window, self.count
        long_enough = window.seconds > (0.25 if count else 0.1)
        return long_enough and window.batches >= max(2, 4 * count) and window.made > 0

    def decide(self, room: int) -> None:
        """End the window. `room` is the number of further workers that memory could hold."""
        window, self.window = self.window, Window()
        if self.count <= self._cpus:  # more would be waiting for each other's CPUs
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
        if wanted > self.count:
            proof = 1 if usual.wait > _STARVED * usual.period else _SURE
        else:  # there is no hurry to give back a few
            proof = _SURE if 2 * wanted <= self.count else _RECENT
        if wanted != self.count and len(self._recent) >= proof:
            self._move, self.count = (self.count, usual), wanted
            self._recent.clear()

    def _usual(self) -> Window:
        sums: Any = map(sum, zip(*(vars(window).values() for window in self._recent), strict=True))
        return Window(*sums)

    def _undo_if_in_vain(self, window: Window, count: int, before: Window) -> bool:
        """Judge the last move, on a second window if the first is against it."""
        doubted, self._doubted, self._move = self._doubted, False, None
        if self.count > count:
            gain = 1 - window.period / before.period
            if gain > _WAITING or (window.wait < before.wait / 2 and gain > -2 * _WAITING):
                # Importing workers slowed the first windows, so a count of 0 gets a second try.
                self._floor = count + 1 if count or self._has_had_workers else 0
                self._has_had_workers = True
                return False
        elif window.wait <= before.wait + _WAITING * before.period:
            return False
        if not doubted:
            self._doubted, self._move = True, (count, before)
            return True
        if self.count > count:
            self._ceiling, self.reason = count, _NO_GAIN if count else _CHEAP
        else:
            self._floor = self.count + 1
        self.count = count
        return True

    def _differs(self, window: Window) -> bool:
        usual = self._usual() if self._recent else window
        pairs = (window.step, usual.step), (window.cost, usual.cost)
        return any(max(x) > 2 * min(x) and max(x) - min(x) > window.period / 5 for x in pairs)

    def _review_bounds(self, changed: bool) -> None:
        self._until_retry -= 1
        if changed or not self._until_retry:
            self._floor, self._ceiling = 0, math.inf
            self._retry_after = _FIRST_RETRY if changed else 4 * self._retry_after
            self._until_retry = self._retry_after
        if changed:
            self._recent.clear()

    def _choose(self, window: Window, room: int) -> int:
        count, period, cost = self.count, window.period, window.cost
        at_work = cost / period  # workers, on average
        if window.wait <= _WAITING * period:
            self.reason = _ENOUGH if count else _CHEAP
        elif at_work < _BUSY * count:
            self.reason = _IDLE
        else:
            bounds = {_NO_GAIN: self._ceiling, _CPUS: self._most_by_cpu, _MEMORY: count + room}
            reason, most = min(bounds.items(), key=lambda bound: bound[1])
            if most > count:
                self.reason = _TRYING
                by_step = _with_margin(cost / max(window.step, 1e-9))
                return int(min(most, max(count + 1, min(by_step, _GROWTH * max(1, count)))))
            self.reason = _CHEAP if reason == _NO_GAIN and not count else reason
        floor = max(self._floor, self.least)
        alone = window.step + (cost / 3 if cost < _BRIEF else cost)  # the trainer's time, at best
        if cost < _NEGLIGIBLE * period or (not floor and alone < (1 - _NEGLIGIBLE) * period):
            return min(count, floor)
        return min(count, max(floor, min(_with_margin(at_work), self._most_by_cpu)))


def _with_margin(at_work: float) -> int:
    """The workers for this much work: at most one more than it takes."""
    return math.ceil(at_work + min(0.3 * at_work, 0.7))
