"""The summary of `safeloader run`: each loader's line, and whether it held training up.

It has to fit on a screen, even after a sweep that built hundreds of loaders. So all the loaders
from one line of the script share one entry, and a loader that was never iterated has none. If there
are still many entries, those that cost the least time shrink to a line, or are only counted.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import sys
import textwrap
import weakref
from collections.abc import Iterable
from typing import Any

from torch import distributed
from torch.utils import data

from safeloader._compat import processes
from safeloader._engine.iterator import Iterator
from safeloader._engine.loader_state import LoaderState, state_of
from safeloader._engine.stats import EpochCounters, Verdict, Verification
from safeloader._loader import interception
from safeloader._loader.adoption import building_line, describe, original_of

_RANKS = ("RANK", "LOCAL_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")
_MOST_IN_FULL, _MOST_LISTED = 4, 10  # entries
_MOST_NAMES = 3  # of datasets, in an entry's title


class Usage:
    """One entry of the summary: the loaders from one line, and those rebuilt from them."""

    def __init__(self, place: str) -> None:
        self._place = place
        self._kind = ""  # such as "torch's DataLoader"
        self._datasets: dict[str, None] = {}  # the names of their classes, in order
        self._loaders = self._epochs = 0
        self._seen: weakref.WeakSet[LoaderState] = weakref.WeakSet()
        # An epoch may go on until its loader begins another, or is gone. Then it is added up.
        self._open: list[tuple[weakref.ref[LoaderState], EpochCounters]] = []
        self._longest_ended: list[EpochCounters] = []  # at most one
        self._starting = self._waiting = 0.0  # seconds, in the epochs that have ended
        self._verifications: list[Verification] = []  # of the loaders that have `verify=`

    def note_loader(self, loader: Any, state: LoaderState) -> None:
        """Note a loader that is being iterated."""
        if state not in self._seen:
            self._seen.add(state)
            self._loaders += 1
            self._verifications += [state.verification] if state.options.verify else []
            self._kind = self._kind or describe(loader)
            if isinstance(loader, data.DataLoader):
                self._datasets[type(loader.dataset).__name__] = None

    def begin_epoch(self, state: LoaderState, counters: EpochCounters) -> None:
        """Count a loader's new epoch, and add the epochs that have ended to the totals."""
        self._epochs += 1
        ended = [each for owner, each in self._open if owner() in (None, state)]
        self._open = [pair for pair in self._open if pair[1] not in ended]
        self._open.append((weakref.ref(state), counters))
        self._starting += _starting(ended)
        self._waiting += sum(each.waited for each in ended)
        self._longest_ended = _longest([*self._longest_ended, *ended])

    def seconds(self) -> tuple[float, float]:
        """The time spent starting workers, and then waiting for batches, in all epochs."""
        going = [counters for _, counters in self._open]
        waiting = self._waiting + sum(each.waited for each in going)
        return self._starting + _starting(going), max(0.0, waiting)

    def on_starting(self) -> str:
        """The advice on the start of workers. It is about the whole run, and is printed once."""
        return self._open[-1][1].stats()._on_starting if self._open else ""

    def text(self, in_full: bool) -> str:
        """Return this entry's title and times. With `in_full`, add its longest epoch's stats."""
        names = [*self._datasets][:_MOST_NAMES] + ["..."] * (len(self._datasets) > _MOST_NAMES)
        title = f"{self._place}: {self._kind}{' of ' * bool(names)}{', '.join(names)}"
        if not self._epochs:
            return f"{title}. Not measured: it has an engine of its own."
        starting, waiting = self.seconds()
        times = f"{starting:.2f} s starting workers, {waiting:.2f} s waiting for batches"
        if verifying := sum(each.seconds for each in self._verifications):
            verified = sum(each.verdict is Verdict.VERIFIED for each in self._verifications)
            times += f", {verifying:.2f} s verifying ({verified} of {self._loaders} verified)"
        epochs = f"{self._epochs} epoch{'s' * (self._epochs > 1)}"
        epochs += f" of {self._loaders} loaders" if self._loaders > 1 else ""
        if not in_full:
            return f"{title}, {epochs}: {times}"
        (longest,) = _longest([*self._longest_ended, *(counters for _, counters in self._open)])
        stats = dataclasses.replace(longest.stats(), _on_starting="")
        for each in self._verifications:  # a doubt matters more than the longest epoch's outcome
            if each.verdict is Verdict.NOT_VERIFIED:
                stats = dataclasses.replace(stats, _verification=each.text)
        body = textwrap.indent(f"{stats}\nIn all: {times}.", "  ")
        return f"{title}, {'the longest of ' * (self._epochs > 1)}{epochs}\n{body}"


def _starting(epochs: Iterable[EpochCounters]) -> float:
    return sum(each.ready - each.began for each in epochs if each.workers)


def _longest(epochs: list[EpochCounters]) -> list[EpochCounters]:
    """Return the epoch with the most batches in a list, which is empty if there is no epoch.

    A tie goes to the latest epoch, since its figures are those of warm workers.
    """
    return sorted(epochs, key=lambda each: (each.batches, each.began))[-1:]


def _text(usages: list[Usage]) -> str:
    """The whole summary, with the entries in the order in which they were first iterated."""
    ranked = sorted(usages, key=lambda usage: -sum(usage.seconds()))
    in_full, listed, rest = ranked[:_MOST_IN_FULL], ranked[:_MOST_LISTED], ranked[_MOST_LISTED:]
    entries = [usage.text(usage in in_full) for usage in usages if usage in listed]
    if rest:
        seconds = sum(sum(usage.seconds()) for usage in rest)
        entries.append(
            f"{len(rest)} more lines built loaders, which held training up for {seconds:.2f} s."
        )
    advice = next(filter(None, map(Usage.on_starting, usages)), None)
    text = "".join(f"safeloader: {entry}\n" for entry in entries)
    return f"{text}safeloader run: {advice}\n" if advice else text


class Summary(interception.Listener):
    """Collects figures while the program runs, and prints them at exit on rank 0.

    It keeps no loader or dataset alive.
    """

    def __init__(self) -> None:
        self._usages: dict[str, Usage] = {}  # by the line that built the loaders
        self._pid: int | None = None
        self._rank: int | None = None

    def built(self, loader: Any) -> None:
        if not (data.get_worker_info() or (state := state_of(loader)).place):
            original = original_of(loader)
            state.place = (original and original.place) or building_line()

    def starting(self, loader: Any, iterator: Any) -> None:
        if not isinstance(iterator, Iterator):
            self._usage_of(loader)

    def started(self, loader: Any) -> None:
        state = state_of(loader)
        if state.counters and (usage := self._usage_of(loader)):
            usage.begin_epoch(state, state.counters)

    def _usage_of(self, loader: Any) -> Usage | None:
        """The entry for a loader that is being iterated, or None inside a worker."""
        if data.get_worker_info():
            return None
        if self._pid != os.getpid():  # the first loader, or the first since a fork
            self._pid, self._usages, self._rank = os.getpid(), {}, None
            processes.at_exit(self._print)
        self._note_rank()
        state = state_of(loader)
        place = state.place = state.place or building_line()
        usage = self._usages.setdefault(place, Usage(place))
        usage.note_loader(loader, state)
        return usage

    def _note_rank(self) -> None:
        """Record this process's rank while that can still be found out.

        By the time that the summary is printed, the process group and the launcher's frames are
        gone.
        """
        if distributed.is_available() and distributed.is_initialized():
            self._rank = distributed.get_rank()
        elif self._rank is None:
            self._rank = processes.spawn_index()

    def _print(self) -> None:
        variables = (os.environ[name] for name in _RANKS if os.environ.get(name, "").isdigit())
        if (int(next(variables, 0)) if self._rank is None else self._rank) == 0:
            with contextlib.suppress(OSError, ValueError, AttributeError):  # closed, or None
                sys.stderr.write(_text([*self._usages.values()]))
                sys.stderr.flush()
