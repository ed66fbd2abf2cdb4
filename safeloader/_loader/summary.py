"""The summary of `safeloader run`: each loader's line, and whether it held training up.

It has to stay short, even after a sweep that built hundreds of loaders. So all the loaders
from one line of the script share one entry, and a loader that was never iterated has none. If there
are still many entries, those that cost the least time are only counted.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import sys
import textwrap
import weakref
from typing import Any, NamedTuple

from torch.utils import data

from safeloader._compat import processes
from safeloader._engine.iterator import EpochIterator
from safeloader._engine.loader_state import LoaderState, state_of
from safeloader._engine.stats import Figures, Verdict, Verification
from safeloader._loader import interception
from safeloader._loader.adoption import building_line, describe
from safeloader._loader.frameworks import original_of
from safeloader._machine.ranks import current_rank

_RANKS = ("RANK", "LOCAL_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")
_MOST_ENTRIES = 10
_MOST_NAMES = 3  # of datasets, in an entry's title


class _Totals(NamedTuple):
    """The sums over some epochs."""

    starting: float = 0.0  # seconds
    waiting: float = 0.0
    longest: Figures | None = None  # by batches. A tie goes to the latest, whose workers are warm.

    def plus(self, epoch: Figures) -> _Totals:
        starting = epoch.timeline.startup if epoch.choice.count else 0.0
        both = epoch, self.longest or epoch
        longest = max(both, key=lambda each: (each.handed_out.batches, each.timeline.began))
        return _Totals(self.starting + starting, self.waiting + epoch.timeline.waited, longest)


class Entry:
    """One entry of the summary: the loaders from one line, and those rebuilt from them."""

    def __init__(self, place: str) -> None:
        self._place = place
        self._kind = ""  # such as "torch's DataLoader"
        self._datasets: dict[str, None] = {}  # the names of their classes, in order
        self._loaders = self._epochs = 0
        self._seen: weakref.WeakSet[LoaderState] = weakref.WeakSet()
        # An epoch may go on until its loader begins another, or is gone. Then it is added up.
        self._open: list[tuple[weakref.ref[LoaderState], Figures]] = []
        self._ended = _Totals()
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

    def begin_epoch(self, state: LoaderState, figures: Figures) -> None:
        """Count a loader's new epoch, and add the epochs that have ended to the totals."""
        self._epochs += 1
        earlier, self._open = self._open, [(weakref.ref(state), figures)]
        for owner, epoch in earlier:
            if owner() in (None, state):
                self._ended = self._ended.plus(epoch)
            else:
                self._open.append((owner, epoch))

    def totals(self) -> _Totals:
        return functools.reduce(_Totals.plus, (epoch for _, epoch in self._open), self._ended)

    def seconds(self) -> float:
        """The time for which these loaders have held training up."""
        totals = self.totals()
        return totals.starting + totals.waiting

    def text(self) -> str:
        """This entry's title, its longest epoch's stats, and the times of all its epochs."""
        names = [*self._datasets][:_MOST_NAMES] + ["..."] * (len(self._datasets) > _MOST_NAMES)
        title = f"{self._place}: {self._kind}{' of ' * bool(names)}{', '.join(names)}"
        starting, waiting, longest = self.totals()
        if longest is None:
            return f"{title}. Not measured: it has an engine of its own."
        times = f"{starting:.2f} s starting workers, {max(0.0, waiting):.2f} s waiting for batches"
        if verifying := sum(each.seconds for each in self._verifications):
            verified = sum(each.verdict is Verdict.VERIFIED for each in self._verifications)
            times += f", {verifying:.2f} s verifying ({verified} of {self._loaders} verified)"
        epochs = f"the longest of {self._epochs} epochs" if self._epochs > 1 else "1 epoch"
        epochs += f" of {self._loaders} loaders" if self._loaders > 1 else ""
        for each in self._verifications:  # a doubt matters more than the longest epoch's outcome
            if each.verdict is Verdict.NOT_VERIFIED:
                longest = longest._replace(verification=each)
        stats = dataclasses.replace(longest.stats(), _on_starting="")  # `_text` gives that once
        return f"{title}, {epochs}\n" + textwrap.indent(f"{stats}\nIn all: {times}.", "  ")


def _text(entries: list[Entry]) -> str:
    """The whole summary, with the entries in the order in which they were first iterated."""
    rest = sorted(entries, key=Entry.seconds, reverse=True)[_MOST_ENTRIES:]
    texts = [entry.text() for entry in entries if entry not in rest]
    if rest:
        seconds = sum(map(Entry.seconds, rest))
        texts.append(
            f"{len(rest)} more lines built loaders, which held training up for {seconds:.2f} s."
        )
    epochs = filter(None, (entry.totals().longest for entry in entries))
    advice = next(filter(None, map(Figures.advice_on_starting, epochs)), None)
    summary = "".join(f"safeloader: {text}\n" for text in texts)
    return f"{summary}safeloader run: {advice}\n" if advice else summary


class Summary(interception.Listener):
    """Collects figures while the program runs, and prints them at exit on rank 0.

    It keeps no loader or dataset alive.
    """

    def __init__(self) -> None:
        self._entries: dict[str, Entry] = {}  # by the line that built the loaders
        self._pid: int | None = None
        self._rank: int | None = None

    def built(self, loader: Any) -> None:
        if not (data.get_worker_info() or (state := state_of(loader)).place):
            original = original_of(loader)
            state.place = (original and original.place) or building_line()

    def starting(self, loader: Any, iterator: Any) -> None:
        if not isinstance(iterator, EpochIterator):
            self._entry_of(loader)

    def started(self, loader: Any) -> None:
        state = state_of(loader)
        if state.figures and (entry := self._entry_of(loader)):
            entry.begin_epoch(state, state.figures)

    def _entry_of(self, loader: Any) -> Entry | None:
        """The entry for a loader that is being iterated, or None inside a worker."""
        if data.get_worker_info():
            return None
        if self._pid != os.getpid():  # the first loader, or the first since a fork
            self._pid, self._entries, self._rank = os.getpid(), {}, None
            processes.at_exit(self._print)
        self._note_rank()
        state = state_of(loader)
        place = state.place = state.place or building_line()
        entry = self._entries.setdefault(place, Entry(place))
        entry.note_loader(loader, state)
        return entry

    def _note_rank(self) -> None:
        """Record this process's rank while that can still be found out.

        By the time that the summary is printed, the process group and the launcher's frames are
        gone.
        """
        if (rank := current_rank()) is not None:
            self._rank = rank
        elif self._rank is None:
            self._rank = processes.spawn_index()

    def _print(self) -> None:
        variables = (os.environ[name] for name in _RANKS if os.environ.get(name, "").isdigit())
        if (int(next(variables, 0)) if self._rank is None else self._rank) == 0:
            with contextlib.suppress(OSError, ValueError, AttributeError):  # closed, or None
                sys.stderr.write(_text([*self._entries.values()]))
                sys.stderr.flush()
