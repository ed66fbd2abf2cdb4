"""Waits for sockets to become readable."""

from __future__ import annotations

import os
import selectors
import time

# Unlike epoll and kqueue, these need no descriptor.
Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)

_BRIEF = 0.0003  # seconds
_give_way = getattr(os, "sched_yield", None)


class Waiter:
    """Waking a core that has gone to sleep costs as much as a small batch.

    So for as long as waits turn out to be brief, they are spent polling, giving way to any process
    that has work. After one that was not, the next one sleeps.
    """

    def __init__(self) -> None:
        self.selector = Selector()
        self._was_brief = False

    def wait(self, timeout: float | None) -> list[tuple[selectors.SelectorKey, int]]:
        select, until = self.selector.select, time.perf_counter() + _BRIEF
        while self._was_brief and _give_way and time.perf_counter() < until:
            if ready := select(0):
                return ready
            _give_way()
        ready = select(timeout)
        self._was_brief = time.perf_counter() < until + _BRIEF
        return ready
