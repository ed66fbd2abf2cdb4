"""The summary of `safeloader run`: each loader's line, and whether it held training up.

It has to stay short, even after a sweep that built hundreds of loaders. So the loaders that the
same lines of the script have built share one entry, and a loader that was never iterated has none.
If there are still many entries, those that cost the least time are only counted.

One loop often builds both the training and the validation loader. So two loaders that live at the
same time share an entry only if they are alike in size and in sampler.
"""

from __future__ import annotations

import dataclasses
import functools
import multiprocessing
import os
import textwrap
import weakref
from typing import Any, NamedTuple

from torch.utils import data

from safeloader._batches.batches import length_of
from safeloader._cli import reports
from safeloader._compat import processes
from safeloader._engine.iterator import EpochIterator
from safeloader._engine.loader_state import LoaderState, state_of
from safeloader._engine.stats import Figures, Verdict, Verification
from safeloader._loader import interception
from safeloader._loader.adoption import building_lines, describe
from safeloader._loader.frameworks import original_of
from safeloader._machine.ranks import current_rank
from safeloader._process.startup import is_worker

_RANKS = ("RANK", "LOCAL_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")
_MOST_ENTRIES = 10


class _Totals(NamedTuple):
    """The sums over some epochs."""

    starting: float = 0.0  # seconds
    waiting: float = 0.0
    longest: Figures | None = None  # by batches. A tie goes to the latest, whose workers are warm.

    def plus(self, epoch: Figures) -> _Totals:
        starting = epoch.timeline.startup if epoch.workers.count else 0.0
        both = epoch, self.longest or epoch
        longest = max(both, key=lambda each: (each.handed_out.batches, each.timeline.began))
        return _Totals(self.starting + starting, self.waiting + epoch.timeline.waited, longest)


class Entry:
    """One entry of the summary: the loaders from the same lines, and those rebuilt from them."""

    def __init__(self, place: str, kind: str) -> None:
        self.lines = place.splitlines()  # that built the loaders, innermost first
        self._kind = kind  # such as "torch's DataLoader"
        self._datasets: dict[str, None] = {}  # the names of their classes, in order
        self._loaders = self._epochs = 0
        # The loaders that are alive, each with its `_shape`.
        self.seen: weakref.WeakKeyDictionary[LoaderState, object] = weakref.WeakKeyDictionary()
        # An epoch may go on until its loader begins another, or is gone. Then it is added up.
        self._open: list[tuple[weakref.ref[LoaderState], Figures]] = []
        self._ended = _Totals()
        self._verifications: list[Verification] = []  # of the loaders that have `verify=`

    def add(self, loader: Any, state: LoaderState, shape: object) -> None:
        """Add a loader that is being iterated for the first time."""
        self.seen[state] = shape
        self._loaders += 1
        self._verifications += [state.verification] if state.options.verify else []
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

    def text(self, place: str) -> str:
        """This entry's title, its longest epoch's stats, and the times of all its epochs."""
        title = f"{place}: {self._kind}{' of ' * bool(self._datasets)}{', '.join(self._datasets)}"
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
                longest = dataclasses.replace(longest, verification=each)
        stats = dataclasses.replace(longest.stats(), _on_starting="")  # `_text` gives that once
        return f"{title}, {epochs}\n" + textwrap.indent(f"{stats}\nIn all: {times}.", "  ")


def _shape(loader: Any) -> object:
    """What tells apart the loaders that one loop builds, such as for training and validation."""
    if not isinstance(loader, data.DataLoader):
        return None
    is_stream = isinstance(loader.dataset, data.IterableDataset)  # which may be slow to measure
    return is_stream or length_of(loader.dataset), loader.batch_size, type(loader.sampler)


def _place(entry: Entry, entries: list[Entry]) -> str:
    """The line that built an entry's loaders, and the call that sets it apart if that is needed."""
    first, *callers = entry.lines
    alike = [other.lines for other in entries if other.lines[0] == first]
    caller = next((line for line in callers if any(line not in lines for lines in alike)), None)
    return f"{first}, called from {caller}" if caller else first


def _text(entries: list[Entry]) -> str:
    """The whole summary, with the entries in the order in which they were first iterated."""
    rest = sorted(entries, key=Entry.seconds, reverse=True)[_MOST_ENTRIES:]
    texts = [entry.text(_place(entry, entries)) for entry in entries if entry not in rest]
    if rest:
        seconds = sum(map(Entry.seconds, rest))
        texts.append(
            f"{len(rest)} more lines built loaders, which held training up for {seconds:.2f} s."
        )
    epochs = filter(None, (entry.totals().longest for entry in entries))
    advice = next(filter(None, map(Figures.advice_on_starting, epochs)), None)
    summary = "".join(f"safeloader: {text}\n" for text in texts)
    return f"{summary}safeloader run: {advice}\n" if advice else summary


def _rank() -> int:
    """This process's rank, by its process group or else by its launcher. A lone process has 0."""
    if (rank := current_rank()) is not None or (rank := processes.spawn_index()) is not None:
        return rank
    return next((int(x) for name in _RANKS if (x := os.environ.get(name, "")).isdigit()), 0)


class Summary(interception.Listener):
    """Collects figures while the program runs, and prints them at exit on rank 0.

    It keeps no loader or dataset alive.
    """

    def __init__(self, reports_prefix: str) -> None:
        self._reports_prefix = reports_prefix
        self._entries: list[Entry] = []
        self._has_printed = False
        self._pid: int | None = None
        # Found out at each epoch, since the process group and the launcher's frames end early.
        self._is_rank_0 = True

    def built(self, loader: Any) -> None:
        if not (data.get_worker_info() or (state := state_of(loader)).place):
            original = original_of(loader)
            state.place = (original and original.place) or "\n".join(building_lines())

    def starting(self, loader: Any, iterator: Any) -> None:
        if not isinstance(iterator, EpochIterator):
            self._entry_of(loader)

    def started(self, loader: Any) -> None:
        state = state_of(loader)
        if state.figures and (entry := self._entry_of(loader)):
            entry.begin_epoch(state, state.figures)
            if not reports.is_first():
                for epoch in (each for each in state.epochs if each.figures is state.figures):
                    weakref.finalize(epoch, self._update_report).atexit = False

    def _entry_of(self, loader: Any) -> Entry | None:
        """The entry for a loader that is being iterated, or None inside a worker."""
        if data.get_worker_info() or is_worker():
            return None
        state = state_of(loader)
        state.place = state.place or "\n".join(building_lines())
        new = Entry(state.place, describe(loader))
        self._is_rank_0 = _rank() == 0
        if self._pid != os.getpid():  # the first loader, or the first since a fork
            self._begin(new.lines[0])
        entries = [entry for entry in self._entries if entry.lines == new.lines]
        if known := next((entry for entry in entries if state in entry.seen), None):
            return known
        shape = _shape(loader)
        entry = next((each for each in entries if {*each.seen.values()} <= {shape}), new)
        if entry is new:
            self._entries.append(new)
        entry.add(loader, state, shape)
        return entry

    def _begin(self, line: str) -> None:
        """Start this process's summary, and its report. `line` has built its first loader."""
        self._pid, self._entries = os.getpid(), []
        processes.at_exit(self._print)
        text = f"safeloader: {line}: This loader ran in a process that ended without a summary.\n"
        reports.begin(self._reports_prefix, text if self._is_rank_0 else reports.OTHER_RANK)

    def _update_report(self) -> None:
        """Put the summary so far into the report. This is called whenever an epoch is freed."""
        if self._pid == os.getpid() and self._is_rank_0 and not self._has_printed:
            reports.update(self._reports_prefix, _text([*self._entries]))

    def _print(self) -> None:
        """At exit, print the summary, or leave it in the report for the first process to print.

        A daemon leaves it, since a `Pool` kills its workers as they exit. One that was killed
        between printing and emptying its report would have its summary printed twice.
        """
        self._has_printed = True
        text = _text(self._entries) if self._is_rank_0 else reports.OTHER_RANK
        if self._is_rank_0 and not multiprocessing.current_process().daemon:
            reports.show(text)
            text = ""
        if not reports.is_first():
            reports.update(self._reports_prefix, text)
