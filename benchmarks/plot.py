"""Draws the throughput ratios, for the README."""

from pathlib import Path

from benchmarks import common
from benchmarks.loaders import OURS
from benchmarks.workloads import TARGET_WORKERS

LOOKS = {
    OURS: ("safeloader", "#0072b2", "o"),
    "torch-spawn": ("torch, spawn", "#e69f00", "^"),
    "torch-no-workers": ("torch, no workers", "#777777", "x"),
    "spdl-threads": ("SPDL, threads", "#009e73", "s"),
    "spdl-arena": ("SPDL, process and arena", "#cc79a7", "D"),
    "grain": ("Grain", "#d55e00", "v"),
}


def draw(rows: list[common.Row], file: Path) -> None:
    """One line of marks for each workload, at the worker count that the targets refer to."""
    from matplotlib.figure import Figure

    rows = [row for row in rows if isinstance(row[OURS], common.Ratio)]
    if not rows:
        common.note(f"{file} is not drawn: there is no throughput ratio to show.")
        return
    workers = min({row["workers"] for row in rows}, key=lambda n: abs(n - TARGET_WORKERS))
    rows = [row for row in rows if row["workers"] == workers]
    names = [row["workload"] for row in rows]
    figure = Figure(figsize=(9, 1.9 + 0.55 * len(names)), dpi=130, layout="constrained")
    axes = figure.add_subplot(xscale="log")
    for at, (loader, (label, colour, marker)) in enumerate(LOOKS.items()):
        cells = [(row.get(loader), place) for place, row in enumerate(rows)]
        points = [(cell, place) for cell, place in cells if isinstance(cell, common.Ratio)]
        ours, shift = loader == OURS, -0.24 if loader == OURS else 0.08 * at - 0.08
        if points:
            ratios, places = zip(*((x, y + shift) for x, y in points), strict=True)
            size = 90 if ours else 30
            axes.scatter(ratios, places, size, colour, marker=marker, label=label, zorder=3)
        for ratio, place in points if ours else ():
            style = {"textcoords": "offset points", "va": "center", "weight": "bold"}
            axes.annotate(f"{ratio:.1f}x", (ratio, place + shift), (8, 0), color=colour, **style)
    for place in range(0, len(names), 2):
        axes.axhspan(place - 0.5, place + 0.5, color="#f2f2f2", zorder=0)
    axes.axvline(1, color="black", linewidth=1, label="torch, fork")
    drawn = [1, *(cell for row in rows for cell in row.values() if isinstance(cell, common.Ratio))]
    low, high = min(drawn) / 1.3, max(drawn) * 1.6
    ticks = [digit * 10.0**power for power in range(-3, 4) for digit in (1, 2, 5)]
    axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
    axes.set_yticks(range(len(names)), names)
    axes.set(xlim=(low, high), ylim=(len(names) - 0.5, -0.5))
    axes.set_xlabel("samples per second over torch fork's, on a log scale: further right is faster")
    axes.set_title(f"Loading speed with num_workers={workers}, on {common.machine()['cpus']} CPUs")
    axes.minorticks_off()
    axes.tick_params(left=False)
    axes.grid(axis="x", alpha=0.4)
    axes.spines[["top", "right", "left"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(file)
