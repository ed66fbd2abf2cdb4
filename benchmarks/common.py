"""How every part takes turns, reads memory and prints. This module does not import torch."""

import contextlib
import importlib.metadata
import importlib.util
import multiprocessing
import os
import platform
import re
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import psutil

warnings.filterwarnings("ignore", "This DataLoader will create")

Row = dict[str, Any]  # the cells, by their column's heading
Rows = Iterator[tuple[str, Row]]  # each with the title of its table
QUIET_SECONDS, QUIET_CORES = 0.2, 0.06
RUN_AHEAD = 16  # the most further batches that a worker of safeloader's holds after a slow sample


# ---- Taking turns ----


def take_turns(
    runs: dict[Any, Callable[[], Any]], rounds: int, untimed: int = 0, once: Collection[Any] = ()
) -> dict[Any, Any]:
    """Call the runs in turn, so that the machine's drift hits all alike, and return their medians.

    A run returns a figure, or a dict of figures. The first `untimed` rounds do not count, and the
    runs that are named in `once` take part in one round only.
    """
    seen: dict[Any, list[Any]] = {name: [] for name in runs}
    for number in range(-untimed, rounds):
        for name, run in runs.items():
            if number <= 0 or name not in once:
                seen[name].append(run())
    return {name: _median(results[untimed:]) for name, results in seen.items()}


def repeat(run: Callable[[], Any], rounds: int, untimed: int = 0) -> Any:
    """Return the median of a run that has nothing to take turns with."""
    return take_turns({"alone": run}, rounds, untimed)["alone"]


class Median(float):
    spread = 0.0  # from the lowest round to the highest, as a share of the median


def _median(results: list[Any]) -> Any:
    if isinstance(results[0], dict):
        return {figure: _median([each[figure] for each in results]) for figure in results[0]}
    median = Median(statistics.median(results))
    median.spread = (max(results) - min(results)) / (median or 1)
    return median


def timed(action: Callable[..., object], *arguments: Any) -> float:
    """Return the seconds that a call takes, without those of freeing its result."""
    began = time.perf_counter()
    _result = action(*arguments)
    return time.perf_counter() - began


@contextlib.contextmanager
def fresh_process() -> Iterator[Callable[..., Any]]:
    """Give a way to call functions in a process where nothing has left threads or memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield lambda function, *arguments: pool.submit(function, *arguments).result()


def in_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with fresh_process() as call:
        return call(function, *arguments)


def wait_for_quiet() -> None:
    """Wait until the loader before has filled its buffers, so that it cannot slow the next."""

    def cpu_seconds() -> float:
        return _over_tree(lambda process: sum(process.cpu_times()[:4]))

    for _ in range(50):
        before = cpu_seconds()
        time.sleep(QUIET_SECONDS)
        if (cores := (cpu_seconds() - before) / QUIET_SECONDS) < QUIET_CORES:
            return
    note(f"Idle loaders keep using {cores:.2f} cores, which slows this round.")


# ---- Reading memory ----


def memory(figure: str = "Pss", pid: int | None = None) -> int:
    """Return the bytes that a process and its descendants have of one of Linux's figures.

    "Pss", the proportional set size, counts a page that several processes share once. Other systems
    have no such figures, and give the processes' private pages instead.
    """

    def read(process: psutil.Process) -> int:
        if sys.platform != "linux":
            return process.memory_full_info().uss
        file = "status" if figure.startswith(("Rss", "Vm")) else "smaps_rollup"
        return proc_bytes(f"{process.pid}/{file}", figure)

    return int(_over_tree(read, pid))


def proc_bytes(file: str, figure: str) -> int:
    """Add up the lines of a file in /proc whose name matches the pattern `figure`."""
    sizes = re.findall(rf"^{figure}:\s*(\d+) kB", Path("/proc", file).read_text(), re.MULTILINE)
    return sum(map(int, sizes)) << 10


def _over_tree(read: Callable[[psutil.Process], float], pid: int | None = None) -> float:
    total = 0.0
    with contextlib.suppress(psutil.Error):  # any of them may have just ended
        top = psutil.Process(pid)
        for process in [top, *top.children(recursive=True)]:
            with contextlib.suppress(psutil.Error, OSError):
                total += read(process)
    return total


# ---- Printing: a figure is rounded in a table, and whole in JSON ----


class Seconds(float):
    def __str__(self) -> str:
        if self < 0.001:
            return f"{self * 1e6:.1f} µs" if self >= 0 else f"-{Seconds(-self)}"
        return f"{self * 1000:.2f} ms" if self < 0.1 else f"{self:.3f} s"


class Bytes(float):
    def __str__(self) -> str:
        return f"{self / 2**20:,.1f} MiB" if abs(self) >= 2**19 else f"{self:,.0f} bytes"


class Rate(float):
    def __str__(self) -> str:
        return f"{self:,.0f}/s"


class Ratio(float):
    def __str__(self) -> str:
        return f"{self:.2f}x"


class Share(float):
    def __str__(self) -> str:
        return f"{self:.0%}"


class Verdict(NamedTuple):
    target: str
    met: bool

    def __str__(self) -> str:
        return f"{self.target}: {'met' if self.met else 'MISSED'}"


def at_most(figure: Any, limit: float | None) -> Verdict | None:
    """Judge a figure, if it has a limit. The limit is shown in the figure's unit."""
    return None if limit is None else Verdict(f"at most {type(figure)(limit)}", figure <= limit)


def at_least(figure: Any, limit: float | None) -> Verdict | None:
    return None if limit is None else Verdict(f"at least {type(figure)(limit)}", figure >= limit)


def compared(ours: Any, other: float, limit: float | None, against: str = "fork") -> Row:
    """Return the cells that set safeloader's figure beside another, with a limit on their ratio."""
    ratio = Ratio(ours / other)
    cells = {"safeloader": ours, "against": against, "its figure": type(ours)(other)}
    return cells | {"ratio": ratio, "target": at_most(ratio, limit)}


def print_table(title: str, rows: list[Row]) -> None:
    headings = list(dict.fromkeys(heading for row in rows for heading in row))
    lines = [["" if row.get(x) is None else str(row[x]) for x in headings] for row in rows]
    print(f"\n{title}\n")
    for cells in (headings, ["---"] * len(headings), *lines):
        print(f"| {' | '.join(cells)} |")


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def can_run(name: str, *needs: str) -> bool:
    """Return whether this system has the modules or "fork", and else say that `name` is skipped."""
    for need in needs:
        is_here = hasattr(os, "fork") if need == "fork" else importlib.util.find_spec(need)
        if not is_here:
            note(f"Skipping {name}: it needs {need}.")
            return False
    return True


def machine() -> Row:
    """Describe the system, the safeloader that is measured, and the libraries that are there."""
    distributions = importlib.metadata.packages_distributions()  # spdl comes in spdl-core
    libraries = "torch", "numpy", "PIL", "torchvision", "transformers", "spdl", "grain"
    affinity = getattr(os, "sched_getaffinity", None)
    return {
        "system": f"{platform.system()} {platform.machine()}",
        "cpus": len(affinity(0)) if affinity else os.cpu_count(),
        "python": platform.python_version(),
        "safeloader": str(Path(importlib.util.find_spec("safeloader").origin).parent),
        **{
            name: importlib.metadata.version(distributions[name][0])
            for name in libraries
            if name in distributions
        },
    }
