"""What a benchmark found: its rows, the advice that is drawn from them, and how they are shown.

Nothing here measures. The fields of `BenchmarkResult`, of `Row` and of the classes in a `Profile`
are also the keys of `to_dict()` and of `safeloader bench --json`, which users' programs read. So
add a new field at the end, and never rename one. Users also keep pickles of results, which name
these classes by their modules, so a class that moves must still be found under its old name.

The table and the plot need optional libraries. `require`, at the end, says how to install them.
"""

from __future__ import annotations

import importlib.util
import io
import json
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from safeloader._bench.profiling import Profile
from safeloader._engine import limits
from safeloader._transport.memory import format_bytes


@dataclass(frozen=True)
class BenchmarkResult:
    """The rows of a benchmark, and the `num_workers` that they recommend. Print it for a table.

    Attributes:
        rows: A row for each loader and worker count, with `loader`, `workers`,
            `samples_per_second`, `memory_bytes` and the other figures of the table.
        recommended: The smallest `num_workers` whose rate is within noise of the best.
        reason: Why that count is recommended, whether training would still wait with it, and
            whether the machine was too busy to tell.
        cpus: The number of CPUs that this process may use.
        batch_size: The batch size in every row. None with a `batch_sampler`, or without batching.
        seconds: How long each row was timed for.
        step_ms: The pause that followed each batch.
        notes: How the measurement differed from the given loader.
        recommended_threads: The `fetch_threads` to try. It is more than the loader's own if making
            a batch is mostly waiting, as for storage.
        threads_reason: The advice on threads in words, or "" if batches are not mostly waiting.
        profile: With `profile=True`, where a sample's time goes: its `lines` and `transforms`.

    Example:
        >>> from safeloader import benchmark
        >>> result = benchmark(range(1000), workers=[0], seconds=0.1, batch_size=10)
        >>> [(row.loader, row.workers) for row in result.rows], result.recommended
        ([('safeloader', 0)], 0)
    """

    __module__ = "safeloader"

    rows: tuple[Row, ...]
    recommended: int
    reason: str
    cpus: int
    batch_size: int | None
    seconds: float
    step_ms: float
    notes: tuple[str, ...] = ()
    recommended_threads: int = 1
    threads_reason: str = ""
    profile: Profile | None = None

    def __str__(self) -> str:
        failed = {f"{row.loader} failed: {row.error}": None for row in self.rows if row.error}
        verdict = f"Recommended: num_workers={self.recommended}. {self.reason}"
        marked = any(map(self._is_recommended, self.rows))
        legend = ["(< marks the recommended row)"] if marked else []
        lines = [self._conditions(), "", self._table(), *legend, ""]
        lines += [str(self.profile), ""] if self.profile else []
        lines += [*failed, *self.notes, verdict]
        return "\n".join([*lines, self.threads_reason] if self.threads_reason else lines)

    def to_dict(self) -> dict[str, Any]:
        """Return the result as dicts, lists and plain values, ready for JSON."""
        return {"version": 1, **json.loads(json.dumps(asdict(self)))}

    def plot(self, file: str | os.PathLike[str]) -> None:
        """Draw the rows. The file's suffix chooses the format, such as .png, .svg or .pdf.

        Raises:
            ModuleNotFoundError: matplotlib is not installed.
            ValueError, FileNotFoundError: The suffix names no format, or the folder is missing.
        """
        check_plot_file(file)
        _draw(self).savefig(file)

    def _conditions(self) -> str:
        """Describe the run, as in "2 usable CPUs, batches of 32, no training step"."""
        batches = f", batches of {self.batch_size}" if self.batch_size else ""
        step = f"a training step of {self.step_ms:g} ms" if self.step_ms else "no training step"
        return f"{self.cpus} usable CPU{'s' * (self.cpus > 1)}{batches}, {step}"

    def _is_recommended(self, row: Row) -> bool:
        return (row.loader, row.workers) == (OURS, self.recommended)

    def _table(self) -> str:
        """Lay the rows out as plain text, with a `<` beside the recommended row."""
        from rich.console import Console
        from rich.table import Column, Table

        columns = [Column(heading, justify="right") for heading in ("workers", *_COLUMNS)]
        table = Table("loader", *columns, "", box=None, pad_edge=False)
        for row in self.rows:
            cells = ["failed"] if row.error else [show(row) for show in _COLUMNS.values()]
            mark = "<" if self._is_recommended(row) else ""
            table.add_row(row.loader, str(row.workers), *cells, mark)
        text = io.StringIO()
        Console(file=text, width=200, color_system=None, force_jupyter=False).print(table)
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


# ---- One row ----


# The values of `Row.loader`.
OURS, AUTO, SHARED = "safeloader", "safeloader auto", "safeloader shared"
FORK, SPAWN = "torch fork", "torch spawn"


@dataclass(frozen=True)
class Row:
    """The figures for one loader at one worker count. If `error` is set, they are all zero."""

    __module__ = "safeloader"

    loader: str
    workers: int
    samples_per_second: float = 0.0
    spread: float = 0.0  # the standard deviation of that rate between rounds
    samples: int = 0
    batches: int = 0
    cold_start_seconds: float = 0.0  # until the first batch, with no worker running beforehand
    later_start_seconds: float = 0.0  # until the first batch of a later epoch
    median_wait_seconds: float = 0.0
    p99_wait_seconds: float = 0.0
    cpu_cores: float = 0.0
    memory_bytes: int = 0
    error: str | None = None
    # The share of a batch's making that is spent waiting, as for storage. None for torch's loaders.
    waiting_share: float | None = None


def workers_text(count: int) -> str:
    return f"{count} worker{'' if count == 1 else 's'}"


def format_rate(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"


def format_seconds(seconds: float) -> str:
    if seconds >= 0.1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1000:.{1 if seconds >= 0.001 else 2}f} ms"


# The heading of each figure in the table, and its text for a row.
_COLUMNS: dict[str, Callable[[Row], str]] = {
    "samples/s": lambda row: format_rate(row.samples_per_second),
    "spread": lambda row: f"{row.spread / (row.samples_per_second or 1):.0%}",
    "cold\nstart": lambda row: format_seconds(row.cold_start_seconds),
    "later\nstart": lambda row: format_seconds(row.later_start_seconds),
    "median\nwait": lambda row: format_seconds(row.median_wait_seconds),
    "p99\nwait": lambda row: format_seconds(row.p99_wait_seconds),
    "CPU\ncores": lambda row: f"{row.cpu_cores:.1f}",
    "memory": lambda row: format_bytes(row.memory_bytes),
}


# ---- Advice ----


_LEAST_NOISE, _MOST_NOISE = 0.05, 0.2  # bounds on what counts as noise, as shares of the best rate
_KEEPING_UP = 0.9  # loading keeps up if the training step takes this share of the time
_MOSTLY_WAITING = 0.6  # threads are advised from this `Row.waiting_share` up
_MOST_THREADS = 32
_QUIET = 0.75  # the machine is too busy if other programs leave less than this share of the CPUs
_SLOW_START = 1.0  # seconds


def recommend_workers(rows: Sequence[Row], step_ms: float) -> tuple[int, str]:
    """Return the worker count to recommend, and the reason in words.

    It is the smallest count at which safeloader is within noise of its best rate.
    """
    ours = sorted((row for row in rows if row.loader == OURS), key=lambda row: row.workers)
    if not ours:
        tuned = next(row for row in rows if row.loader == AUTO)
        reason = 'It is the count that num_workers="auto" chose.'
        return tuned.workers, reason + _remark_on_step(tuned, tuned, step_ms)
    best = max(ours, key=lambda row: row.samples_per_second)
    chosen = next(row for row in ours if _is_within_noise(row, best))
    reason = (
        f"It is the smallest count tried within noise ({_noise(chosen, best):.0%}) of the best "
        f"rate, {format_rate(best.samples_per_second)} samples/s with {workers_text(best.workers)}."
    )
    reason += _remark_on_step(chosen, best, step_ms)
    if chosen is ours[-1] and len(ours) > 1 and _share_stepping(chosen, step_ms) < _KEEPING_UP:
        reason += " No larger count was tried, and one may be faster."
    if max(chosen.spread, best.spread) > _MOST_NOISE * best.samples_per_second:
        reason += " The rates were unsteady: measure for more seconds."
    return chosen.workers, reason


def _remark_on_step(chosen: Row, best: Row, step_ms: float) -> str:
    """Return a sentence to append, on whether training would wait for batches, or "" if no step."""
    if not (stepping := _share_stepping(chosen, step_ms)):
        return ""
    if stepping >= _KEEPING_UP:
        return " Loading keeps up with the training step."
    if _share_stepping(best, step_ms) >= _KEEPING_UP:
        return f" With {workers_text(best.workers)}, loading keeps up with the training step."
    wait = format_seconds(step_ms / 1000 * (1 / stepping - 1))
    return (
        f" No count keeps up: training would still wait {wait} for each batch, or "
        f"{1 - stepping:.0%} of its time. It needs {format_rate(_needed_rate(chosen, step_ms))} "
        "samples/s."
    )


def _needed_rate(row: Row, step_ms: float) -> float:
    """Return the samples a second that training takes if it never waits for this row's batches."""
    return row.samples / row.batches / step_ms * 1000


def _share_stepping(row: Row, step_ms: float) -> float:
    """Return the share of this row's time that went to the training step."""
    return row.samples_per_second / _needed_rate(row, step_ms) if step_ms and row.samples else 0.0


def remark_on_load(free_cpus: float, cpus: int) -> str:
    """Return a sentence to append if other programs took much of the CPUs, and otherwise ""."""
    if free_cpus >= _QUIET * cpus:
        return ""
    return (
        " The machine was too busy for these figures to mean much: other programs took up to "
        f"{1 - free_cpus / cpus:.0%} of the usable CPUs. Measure again when it is quiet."
    )


def recommend_threads(
    rows: Sequence[Row], threads: int | None, batch_size: int | None
) -> tuple[int, str]:
    """Return the `fetch_threads` that is worth trying, and the reason in words.

    Threads help only if making a batch is mostly waiting. Otherwise the reason is empty. `threads`
    is what the rows were measured with, or None if threads do not apply to the dataset.
    """
    shares = [(row.workers, row.waiting_share) for row in rows if row.waiting_share is not None]
    # Go by the row with the fewest workers. With more, they may also be waiting for each other.
    _, waiting = min(shares, default=(0, 0.0))
    if waiting < _MOSTLY_WAITING:
        return threads or 1, ""
    finding = f"Making a batch is {waiting:.0%} waiting, as for storage, and not computing."
    enough = (threads or 1) / max(1 - waiting, 1 / _MOST_THREADS)  # to keep one CPU busy
    most = min(batch_size, _MOST_THREADS) if batch_size and batch_size > 1 else _MOST_THREADS
    wanted = min(most, 1 << math.ceil(math.log2(enough)))
    if threads is None or wanted <= threads:
        return threads or 1, f"{finding} More workers than CPUs may help."
    batches = " and batches of at least as many samples" if batch_size == 1 else ""
    return wanted, (
        f"{finding} Try fetch_threads={wanted}{batches}, if several threads may read the "
        "dataset at once."
    )


def advice_on_starting(rows: Sequence[Row], recommended: int) -> str:
    """Return a note that names `share_imports` if spawned workers are slow to start or large."""
    by_count = {row.workers: row for row in rows if row.loader in (OURS, AUTO)}
    if not recommended or (row := by_count.get(recommended)) is None:
        return ""
    own = row.memory_bytes - (by_count[0].memory_bytes if 0 in by_count else 0)
    findings = [limits.memory_finding(own)]
    if (seconds := row.cold_start_seconds - row.later_start_seconds) >= _SLOW_START:
        findings.append(
            f"Starting {workers_text(recommended)} takes {seconds:.1f} s, which is over a tenth "
            f"of any run shorter than {10 * seconds:.0f} s."
        )
    return limits.with_fix(findings)


def _is_within_noise(row: Row, best: Row) -> bool:
    return row.samples_per_second >= (1 - _noise(row, best)) * best.samples_per_second


def _noise(row: Row, best: Row) -> float:
    """Return the share of the best rate by which the two rows' spreads could set them apart."""
    spread = math.hypot(row.spread, best.spread) / (best.samples_per_second or 1)
    return min(max(spread, _LEAST_NOISE), _MOST_NOISE)


# ---- The plot ----


# Colours that stay apart for colour-blind readers, and a marker, for each loader.
_COLOURS = {OURS: "#0072b2", AUTO: "#cc79a7", SHARED: "#56b4e9", FORK: "#555555", SPAWN: "#e69f00"}
_MARKERS = {OURS: "o", AUTO: "D", SHARED: "v", FORK: "s", SPAWN: "^"}
_PANELS: dict[str, Callable[[Row], float]] = {
    "Samples per second, with spread": lambda row: row.samples_per_second,
    "99th-percentile wait (ms)": lambda row: 1000 * row.p99_wait_seconds,
    "First batch of a later epoch (ms)": lambda row: 1000 * row.later_start_seconds,
    "First batch from cold (s)": lambda row: row.cold_start_seconds,
    "CPU (cores)": lambda row: row.cpu_cores,
    "Memory (MiB)": lambda row: row.memory_bytes / 2**20,
}


def check_plot_file(file: str | os.PathLike[str]) -> None:
    """Raise now, before any measuring, the error that saving a plot to this file would raise."""
    require("matplotlib")
    from matplotlib.backend_bases import FigureCanvasBase

    path = Path(file)
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"{path} names no image format. Fix: end it in .png, .svg or .pdf.")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"There is no folder {path.parent}. Fix: make it first.")


def _draw(result: BenchmarkResult) -> Any:
    """Return a figure with one panel for each of `_PANELS`, against the worker count.

    pyplot is not used, so the caller's own figures and back end are left alone.
    """
    from matplotlib.figure import Figure

    counts = sorted({row.workers for row in result.rows})
    measured = [row for row in result.rows if not row.error]
    figure = Figure(figsize=(11, 6.5), dpi=120, layout="constrained")
    for at, (heading, value) in enumerate(_PANELS.items()):
        axes = figure.add_subplot(2, 3, at + 1, xlabel="workers")
        for name, colour in _COLOURS.items():
            if line := [row for row in measured if row.loader == name]:
                places = [counts.index(row.workers) for row in line]
                spreads = [row.spread for row in line] if at == 0 else None
                style: Any = {"color": colour, "marker": _MARKERS[name], "capsize": 3}
                axes.errorbar(places, [value(row) for row in line], spreads, label=name, **style)
        if at == 0 and result.step_ms:
            needed = _needed_rate(measured[0], result.step_ms)
            axes.axhline(needed, color="#d55e00", ls="--", label="the rate that training needs")
        axes.axvline(counts.index(result.recommended), color="#009e73", ls=":", label="recommended")
        axes.set_title(heading, fontsize=11)
        axes.set_xticks(range(len(counts)), [str(count) for count in counts])
        values = [value(row) for row in measured]
        if heading.endswith("(ms)") and max(values) > 30 * min(values) > 0:
            axes.set_yscale("log")
        else:
            axes.set_ylim(0, axes.get_ylim()[1] * 1.05)
        axes.yaxis.set_major_formatter("{x:,.10g}")
        axes.grid(axis="y", alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.suptitle(f"Recommended: num_workers={result.recommended}\n{result._conditions()}")
    return figure


# ---- Optional libraries ----


def require(*libraries: str) -> None:
    """Raise `ModuleNotFoundError`, with the pip command to run, if any library is not installed."""
    if missing := [name for name in libraries if importlib.util.find_spec(name) is None]:
        raise ModuleNotFoundError(
            f"The benchmark needs {' and '.join(missing)}, from safeloader's `bench` extra. "
            f"Fix: pip install {' '.join(missing)}",
            name=missing[0],
        )
