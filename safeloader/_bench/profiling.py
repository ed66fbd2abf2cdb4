"""Finds out where a sample's time goes."""

from __future__ import annotations

import contextlib
import linecache
import os
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from safeloader._bench.tracing import Timing, Tracer
from safeloader._loader import DataLoader

_LEAST_SHOWN = 0.01  # of a sample's time
_MOST_LINES = 12
_LONGEST_SOURCE = 70


@dataclass(frozen=True)
class LineTime:
    """One line's time for each sample, with that of the libraries that it calls."""

    filename: str
    lineno: int
    function: str
    source: str
    seconds: float
    share: float


@dataclass(frozen=True)
class TransformTime:
    """One transform's time for each sample. Those inside it follow, with a greater `depth`."""

    name: str
    depth: int
    position: int | None  # in the list that holds it
    calls: int
    seconds: float
    share: float


@dataclass(frozen=True)
class Profile:
    """Where a sample's time goes. Lines are sorted by time, and transforms are in their order."""

    samples: int
    seconds_per_sample: float
    lines: tuple[LineTime, ...]
    transforms: tuple[TransformTime, ...]

    def __str__(self) -> str:
        shown = [line for line in self.lines[:_MOST_LINES] if line.share >= _LEAST_SHOWN]
        places = [f"{os.path.basename(line.filename)}:{line.lineno}" for line in shown]
        width = max(map(len, places), default=0)
        text = [
            f"A sample takes {_milliseconds(self.seconds_per_sample)} in the main process, "
            f"over {self.samples:,} samples.",
            "By line:",
        ]
        for line, place in zip(shown, places, strict=True):
            text.append(self._row(line.share, f"{place:{width}}  {line.source[:_LONGEST_SOURCE]}"))
        rest = max(0.0, 1 - sum(line.share for line in shown))
        text.append(self._row(rest, "other lines, collating, and the loader itself"))
        if self.transforms:
            text.append("By transform:")
        for each in self.transforms:
            if each.depth <= 1 or each.share >= _LEAST_SHOWN:
                position = "" if each.position is None else f"[{each.position}] "
                text.append(self._row(each.share, f"{'  ' * each.depth}{position}{each.name}"))
        return "\n".join(text)

    def _row(self, share: float, what: str) -> str:
        return f"{share:6.0%} {_milliseconds(share * self.seconds_per_sample):>11}  {what}".rstrip()


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:.3f} ms"


def profile_samples(dataset: Any, arguments: dict[str, Any], seconds: float) -> Profile:
    """Read batches here for about `seconds`, on one thread as a worker would, under a tracer.

    The first batch is not timed, since it pays for imports and for opening files.
    """
    on_host: dict[str, Any] = {"fetch_threads": 1, "device": None, "pin_memory": False}
    with DataLoader(dataset, **arguments | on_host) as loader, _one_thread():
        sizes = _batch_sizes(loader)
        next(sizes)
        tracer, earlier = Tracer(), sys.gettrace()
        deadline = time.perf_counter() + seconds
        sys.settrace(tracer.on_call)
        try:
            samples = next(sizes)
            while time.perf_counter() < deadline:
                samples += next(sizes)
        finally:
            sys.settrace(earlier)
    return summarise(tracer, max(1, samples))


def summarise(tracer: Tracer, samples: int) -> Profile:
    """What the tracer has timed, for each of so many samples."""
    total = sum(tracer.lines.values()) or 1e-9

    def transforms(outer: Timing, depth: int) -> Iterator[TransformTime]:
        for (at, name, _), timing in sorted(outer.inner.items(), key=lambda item: item[0][0]):
            times = timing.seconds / samples, timing.seconds / total
            yield TransformTime(name, depth, at if at >= 0 else None, timing.calls, *times)
            yield from transforms(timing, depth + 1)

    lines = [
        LineTime(*line, linecache.getline(*line[:2]).strip(), seconds / samples, seconds / total)
        for line, seconds in sorted(tracer.lines.items(), key=lambda item: -item[1])
        if line is not None
    ]
    return Profile(samples, total / samples, tuple(lines), tuple(transforms(tracer.pipelines, 0)))


def _batch_sizes(loader: DataLoader[Any]) -> Iterator[int]:
    """Read one batch after another, through any number of epochs, and give each one's size."""
    while True:
        counted = None
        for _ in loader:
            before, counted = counted or 0, loader.stats().samples
            yield counted - before
        if counted is None:
            raise ValueError("an epoch had no batch")


@contextlib.contextmanager
def _one_thread() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
