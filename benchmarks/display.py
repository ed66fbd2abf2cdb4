"""The tables of run.py, and its plot."""

from typing import Any

from auto import SEEDINGS
from loaders import BASELINE, OURS
from reporting import Rows, print_table, verdict
from workloads import TARGET_WORKERS

from safeloader._bench.results import format_rate, format_seconds
from safeloader._transport.memory import format_bytes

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
        cells.append(_verdict(ours, at_least=True))
        lines.append(cells + [_rate(group[name]) if name in group else "" for name in others])
    headings = [
        "workload",
        "workers",
        "fork, samples/s",
        OURS,
        "at least",
        *(LOOKS[x][0] for x in others),
    ]
    print_table("Samples per second, over torch fork's with as many workers", headings, lines)
    for row in rows:
        if row["error"]:
            print(f"{row['loader']} failed on {row['workload']}: {row['error']}")


def print_startup(rows: Rows) -> None:
    lines = []
    for row in rows:
        show = format_bytes if row["figure"] == "bytes" else format_seconds
        cells = [row["title"], show(row["safeloader"]), row["against"], show(row["other"])]
        judged = _verdict(row, at_least=False)
        if limit := row.get("limit"):
            judged = verdict(show(limit), row["safeloader"] <= limit)
        lines.append([*cells, f"{row['ratio']:.2f}x", judged])
    headings = ["case", OURS, "against", "its figure", "ratio", "at most"]
    print_table("Start-up and memory with 4 workers: lower is better", headings, lines)


def print_auto(rows: Rows) -> None:
    lines = []
    for row in rows:
        cells = [row["workload"], format_rate(row["samples_per_second"]), row["workers"]]
        for seeding in SEEDINGS:
            rates = _fixed_rates(row, seeding)
            best = max(rates, key=rates.__getitem__)
            ratio = row["samples_per_second"] / rates[best]
            judged = _verdict({"ratio": ratio, "target": row["target"]}, at_least=True)
            cells += [best, f"{ratio:.2f}x", judged]
        lines.append(cells)
    headings = ["workload", "auto, samples/s", "its workers"]
    for seeding in SEEDINGS:
        headings += [f'best count, `seeding="{seeding}"`', "auto over it", "at least"]
    print_table('`num_workers="auto"` against the best fixed count', headings, lines)
    _print_seeding(rows)


def _print_seeding(rows: Rows) -> None:
    lines = []
    for row in rows:
        default, by_batch = (_fixed_rates(row, seeding) for seeding in SEEDINGS)
        costs = {count: 1 - by_batch[count] / default[count] for count in default}
        cost, target = costs.get(TARGET_WORKERS), row["seeding_target"]
        judged = verdict(f"{target:.0%}", cost <= target) if target and cost is not None else ""
        shown = [f"{costs[count]:.0%}" if count in costs else "" for count in (0, TARGET_WORKERS)]
        lines.append([row["workload"], *shown, judged])
    headings = ["workload", "no workers", f"{TARGET_WORKERS} workers", "at most"]
    print_table('The share of the rate that `seeding="batch"` costs', headings, lines)


def _fixed_rates(row: dict[str, Any], seeding: str) -> dict[int, float]:
    return {x["workers"]: x["samples_per_second"] for x in row["fixed"] if x["seeding"] == seeding}


def print_first_batch(rows: Rows) -> None:
    lines = [[*map(format_seconds, (x[OURS], x["other"])), f"{x['ratio']:.2f}x"] for x in rows]
    headings = ["auto", f"fork, {TARGET_WORKERS} workers", "ratio"]
    print_table("From building a process's first loader to its first batch", headings, lines)


def print_slow_step(rows: Rows) -> None:
    lines = [
        [
            *map(format_seconds, (row["step_seconds"], row["batch_seconds"])),
            row["needed"],
            row["workers"],
            verdict(row["target"], row["workers"] <= row["target"]),
        ]
        for row in rows
    ]
    headings = ["step", "a batch takes", "workers needed", "auto ends with", "at most"]
    print_table('`num_workers="auto"` on storage, with a slow training step', headings, lines)


PRINTERS = {
    "throughput": print_throughput,
    "startup": print_startup,
    "auto": print_auto,
    "first-batch": print_first_batch,
    "slow-step": print_slow_step,
}


def _rate(row: dict[str, Any]) -> str:
    if row["error"]:
        return "failed"
    return f"{row['ratio']:.2f}x" if row["ratio"] else f"{format_rate(row['samples_per_second'])}/s"


def _verdict(row: dict[str, Any], at_least: bool) -> str:
    ratio, target = row["ratio"], row["target"]
    if not (target and ratio):
        return ""
    return verdict(f"{target:g}x", ratio >= target if at_least else ratio <= target)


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
