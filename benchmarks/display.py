"""The suite's tables and its plot."""

from typing import Any

from loaders import BASELINE, OURS
from rich import box
from rich.console import Console
from rich.table import Column, Table
from workloads import TARGET_WORKERS

from safeloader._bench.result import format_rate, format_seconds
from safeloader._transport.memory import format_bytes

Rows = list[dict[str, Any]]
LOOKS = {
    OURS: ("safeloader", "#0072b2", "o"),
    "torch-spawn": ("torch, spawn", "#e69f00", "^"),
    "torch-no-workers": ("torch, no workers", "#777777", "x"),
    "spdl-threads": ("SPDL, threads", "#009e73", "s"),
    "spdl-arena": ("SPDL, process and arena", "#cc79a7", "D"),
    "grain": ("Grain", "#d55e00", "v"),
}


def print_throughput(rows: Rows) -> None:
    groups: dict[tuple[str, int], dict[str, Any]] = {}
    for row in rows:
        groups.setdefault((row["workload"], row["workers"]), {})[row["loader"]] = row
    others = [name for name in LOOKS if name != OURS and any(x["loader"] == name for x in rows)]
    lines = []
    for (workload, workers), group in groups.items():
        ours, base = group[OURS], group.get(BASELINE, {}).get("samples_per_second")
        cells = [workload, str(workers), format_rate(base) if base else "", _rate(ours)]
        cells.append(_verdict(ours, lambda ratio, target: ratio >= target))
        lines.append(cells + [_rate(group[name]) for name in others])
    headings = ["workload", "workers", "fork, samples/s", OURS, "target", *others]
    _print("Samples per second, over torch fork's with as many workers", headings, lines)
    for row in rows:
        if row["error"]:
            print(f"{row['loader']} failed on {row['workload']}: {row['error']}")


def print_startup(rows: Rows) -> None:
    lines = []
    for row in rows:
        show = format_bytes if row["figure"] == "bytes" else format_seconds
        cells = [row["title"], show(row["safeloader"]), row["against"], show(row["other"])]
        verdict = _verdict(row, lambda ratio, target: ratio <= target)
        lines.append([*cells, f"{row['ratio']:.2f}x", verdict])
    headings = ["4 workers, 16 batches", OURS, "against", "its figure", "ratio", "at most"]
    _print("Start-up and memory: lower is better", headings, lines)


def _rate(row: dict[str, Any]) -> str:
    if row["error"]:
        return "failed"
    return f"{row['ratio']:.2f}x" if row["ratio"] else f"{format_rate(row['samples_per_second'])}/s"


def _verdict(row: dict[str, Any], meets: Any) -> str:
    if not (row["target"] and row["ratio"]):
        return ""
    return f"{row['target']:g}x, {'met' if meets(row['ratio'], row['target']) else 'MISSED'}"


def _print(title: str, headings: list[str], lines: list[list[str]]) -> None:
    columns = [Column(heading, justify="right") for heading in headings[1:]]
    table = Table(headings[0], *columns, box=box.MARKDOWN)
    for cells in lines:
        table.add_row(*cells)
    print(f"\n{title}", flush=True)
    Console(width=200).print(table)


def plot(rows: Rows, cpus: int, file: str) -> None:
    """One line of marks for each workload, at the worker count that the targets refer to."""
    from matplotlib.figure import Figure

    rows = [row for row in rows if row["ratio"]]
    if not rows:
        print(f"{file} is not drawn: there is no throughput ratio to show.")
        return
    workers = min({row["workers"] for row in rows}, key=lambda n: abs(n - TARGET_WORKERS))
    rows = [row for row in rows if row["workers"] == workers]
    names = list(dict.fromkeys(row["workload"] for row in rows))
    figure = Figure(figsize=(9, 1.9 + 0.55 * len(names)), dpi=130, layout="constrained")
    axes = figure.add_subplot(xscale="log")
    for at, (loader, (label, colour, marker)) in enumerate(LOOKS.items()):
        points = [(x["ratio"], names.index(x["workload"])) for x in rows if x["loader"] == loader]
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
    low, high = min(row["ratio"] for row in rows) / 1.3, max(row["ratio"] for row in rows) * 1.6
    ticks = [digit * 10.0**power for power in range(-3, 4) for digit in (1, 2, 5)]
    axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
    axes.set_yticks(range(len(names)), names)
    axes.set(xlim=(low, high), ylim=(len(names) - 0.5, -0.5))
    axes.set_xlabel("samples per second over torch fork's, on a log scale: further right is faster")
    axes.set_title(f"Loading speed with num_workers={workers}, on {cpus} CPUs")
    axes.minorticks_off()
    axes.tick_params(left=False)
    axes.grid(axis="x", alpha=0.4)
    axes.spines[["top", "right", "left"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(file)
