"""Waits for sockets to become readable."""

from __future__ import annotations

import functools
import os
import selectors
import sys
import time

# Unlike epoll and kqueue, these need no descriptor.
Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)

_BRIEF = 0.0003  # seconds
# On Windows, a sleep of no time gives the rest of the time slice to any thread that is ready.
_give_way = getattr(os, "sched_yield", functools.partial(time.sleep, 0))


class Waiter:
    """Waits on a selector, by polling for as long as waits turn out to be brief.

    Waking a core that has gone to sleep costs as much as a small batch. Polling gives way to any
    process that has work. After a wait that was not brief, the next one sleeps.
    """

    def __init__(self) -> None:
        self.selector = Selector()
        self._was_brief = False

    def wait(self, timeout: float | None) -> list[tuple[selectors.SelectorKey, int]]:
        if sys.platform == "win32" and not self.selector.get_map():  # its select needs a socket
            time.sleep(timeout or 0)
            return []
        select, until = self.selector.select, time.perf_counter() + _BRIEF
        while self._was_brief and time.perf_counter() < until:
            if ready := select(0):
                return ready
            _give_way()
        ready = select(timeout)
        self._was_brief = time.perf_counter() < until + _BRIEF
        return ready
