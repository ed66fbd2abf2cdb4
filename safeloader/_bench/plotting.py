"""Draws rows against the worker count. It leaves pyplot and its back end alone."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from safeloader._bench.extras import require
from safeloader._bench.rows import AUTO, OURS, Row

COLOURS = {OURS: "#0072b2", AUTO: "#cc79a7", "torch fork": "#555555", "torch spawn": "#e69f00"}
_PANELS: dict[str, Callable[[Row], float]] = {
    "Samples per second, with spread": lambda row: row.samples_per_second,
    "99th-percentile wait (ms)": lambda row: 1000 * row.p99_wait_seconds,
    "First batch of a later epoch (ms)": lambda row: 1000 * row.later_start_seconds,
    "First batch from cold (s)": lambda row: row.cold_start_seconds,
    "CPU (cores)": lambda row: row.cpu_cores,
    "Memory (MiB)": lambda row: row.memory_bytes / 2**20,
}


def check_file(file: str | os.PathLike[str]) -> None:
    """Raise now what saving a plot there would."""
    require("matplotlib")
    from matplotlib.backend_bases import FigureCanvasBase

    path = Path(file)
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"{path} names no image format. Fix: end it in .png, .svg or .pdf.")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"There is no folder {path.parent}. Fix: make it first.")


def draw(rows: Sequence[Row], recommended: int, title: str, file: str | os.PathLike[str]) -> None:
    """Save one panel for each figure."""
    check_file(file)
    from matplotlib.figure import Figure

    counts = sorted({row.workers for row in rows})
    measured = [row for row in rows if not row.error]
    figure = Figure(figsize=(11, 6.5), dpi=120, layout="constrained")
    for at, (heading, value) in enumerate(_PANELS.items()):
        axes = figure.add_subplot(2, 3, at + 1, xlabel="workers")
        for name, marker in zip(COLOURS, "oDs^", strict=True):
            if line := [row for row in measured if row.loader == name]:
                axes.errorbar(
                    [counts.index(row.workers) for row in line],
                    [value(row) for row in line],
                    [row.spread for row in line] if at == 0 else None,
                    label=name,
                    color=COLOURS[name],
                    marker=marker,
                    capsize=3,
                )
        axes.axvline(counts.index(recommended), color="#009e73", ls=":", label="recommended")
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
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.suptitle(title)
    figure.savefig(file)
