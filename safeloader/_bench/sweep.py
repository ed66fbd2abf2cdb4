"""`benchmark`: measures one row after another."""

from __future__ import annotations

import contextlib
import math
import numbers
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from safeloader._bench import rivals
from safeloader._bench.advice import recommend
from safeloader._bench.extras import require
from safeloader._bench.measuring import measure
from safeloader._bench.recipe import Recipe
from safeloader._bench.result import OURS, BenchmarkResult, Row, workers_text
from safeloader._bench.streams import OurStream, Stream, TorchStream
from safeloader._epoch.limits import default_workers, usable_cpus

_Show = Callable[[str, float], None]  # what is being measured, and how many rows are done


def benchmark(
    dataset_or_loader: object,
    *,
    workers: Iterable[int] | int | None = None,
    seconds: float = 3.0,
    step_ms: float = 0.0,
    compare: bool = False,
    progress: bool = True,
    **loader_arguments: Any,
) -> BenchmarkResult:
    """Measure loading at several worker counts, and recommend one. Print the result.

    Args:
        dataset_or_loader: a dataset, or a DataLoader whose dataset and arguments are used.
        workers: the counts to try. By default 0 and the powers of two, up to the usable CPUs.
        seconds: for how long each count is timed, start-up aside.
        step_ms: a pause after each batch, which stands in for a training step.
        compare: also measure torch's fork and spawn loaders.
        progress: show a progress bar, if standard error is a terminal.
        loader_arguments: for the DataLoader, such as batch_size. They override a given loader's.
    """
    cpus = usable_cpus()
    counts = default_workers(cpus) if workers is None else _counts(workers)
    seconds, step_ms = _duration("seconds", seconds, True), _duration("step_ms", step_ms, False)
    require("psutil", "rich")
    recipe = Recipe(dataset_or_loader, loader_arguments)
    methods = ("fork", "spawn") if compare else ()
    total = len(counts) + len(methods) * sum(count > 0 for count in counts)
    with recipe.restoring(), warnings.catch_warnings(), _progress_bar(total, progress) as show:
        warnings.filterwarnings("ignore", "This DataLoader will create")
        rows = _Sweep(recipe, seconds, step_ms / 1000, show).run(counts, methods)
    recommended, reason = recommend(rows, step_ms)
    notes = tuple(recipe.notes)
    return BenchmarkResult(
        tuple(rows), recommended, reason, cpus, recipe.batch_size, seconds, step_ms, notes
    )


class _Sweep:
    def __init__(self, recipe: Recipe, seconds: float, step: float, show: _Show) -> None:
        self._recipe, self._seconds, self._step, self._show = recipe, seconds, step, show
        self._rows: list[Row] = []

    def run(self, counts: list[int], methods: tuple[str, ...]) -> list[Row]:
        parallel = [count for count in counts if count]
        for count in parallel:
            self._add(OURS, OurStream, self._recipe.arguments(count))
        for method in methods if parallel else ():
            with rivals.start_method_left_open():
                self._add_torchs(method, parallel)
        if 0 in counts:  # last: a dataset that has been read here may hold handles and caches
            self._add(OURS, OurStream, self._recipe.arguments(0))
        return sorted(self._rows, key=lambda row: (row.loader, row.workers))

    def _add(self, name: str, kind: Callable[..., Stream], arguments: dict[str, Any]) -> None:
        workers, prefetch = arguments["num_workers"], arguments.get("prefetch_factor") or 2

        def report(share: float) -> None:
            self._show(f"{name}, {workers_text(workers)}", len(self._rows) + share)

        report(0)
        with contextlib.closing(kind(self._recipe.dataset, **arguments)) as stream:
            try:
                figures = measure(stream, workers, prefetch, self._seconds, self._step, report)
                row = Row(name, workers, **figures)
            except Exception as error:
                if name == OURS:
                    raise
                row = Row(name, workers, error=rivals.one_line(error))
        self._rows.append(row)

    def _add_torchs(self, method: str, counts: list[int]) -> None:
        name, recipe = f"torch {method}", self._recipe
        self._show(name, len(self._rows))
        # torch waits for ever on a deadlocked worker, or on a batch that it could not pickle.
        slowest = max(max(row.cold_start_seconds, row.p99_wait_seconds) for row in self._rows)
        patience = round(20 + 5 * slowest)
        try:
            problem = rivals.obstacle(method, recipe.dataset, recipe.arguments(1), patience)
        except Exception as error:
            problem = rivals.one_line(error)
        for count in counts:
            if problem:
                self._rows.append(Row(name, count, error=problem))
                continue
            arguments = recipe.arguments(count) | {"multiprocessing_context": method}
            arguments["timeout"] = arguments.get("timeout") or patience
            self._add(name, TorchStream, arguments)
            if "timed out" in (failure := self._rows[-1].error or ""):
                problem = failure  # once is long enough


@contextlib.contextmanager
def _progress_bar(rows: int, wanted: bool) -> Iterator[_Show]:
    """Drawn between rounds. A thread would disturb the timing, and make forking unsafe."""
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    if not (wanted and (console.is_terminal or console.is_jupyter)):
        yield lambda text, done: None
        return
    with Progress(
        *Progress.get_default_columns()[:3],
        console=console,
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    ) as bar:
        task = bar.add_task("", total=rows)
        yield lambda text, done: bar.update(
            task, description=text.ljust(24), completed=done, refresh=True
        )


def _counts(workers: Any) -> list[int]:
    several = isinstance(workers, Iterable) and not isinstance(workers, (str, bytes))
    counts: list[Any] = list(workers) if several else [workers]
    whole = all(isinstance(x, numbers.Integral) and not isinstance(x, bool) for x in counts)
    if not whole or not counts or min(counts) < 0:
        raise (ValueError if whole else TypeError)(
            f"workers={workers!r} does not give worker counts. "
            "Fix: pass integers, 0 or more, as in workers=[0, 2, 4]."
        )
    return sorted(set(map(int, counts)))


def _duration(name: str, value: Any, positive: bool) -> float:
    real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not real or not math.isfinite(value) or value < 0 or (positive and not value):
        raise (ValueError if real else TypeError)(
            f"{name}={value!r} is not a usable duration. "
            f"Fix: pass a finite number{' above 0' if positive else ', 0 or more'}."
        )
    return float(value)
