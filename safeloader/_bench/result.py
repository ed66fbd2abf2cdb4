"""What a benchmark found."""

from __future__ import annotations

import io
import os
from dataclasses import asdict, dataclass
from typing import Any

from safeloader._bench.plotting import draw
from safeloader._bench.profiling import Profile
from safeloader._bench.rows import HEADINGS, OURS, Row, cells


@dataclass(frozen=True)
class BenchmarkResult:
    """The rows of a benchmark, and the `num_workers` that they recommend. Print it for a table.

    Attributes:
        rows: One for each loader and worker count, with `loader`, `workers`,
            `samples_per_second`, `memory_bytes` and the other figures of the table.
        recommended: The smallest `num_workers` that is as fast as any.
        reason: Why it is that count.
        cpus: The CPUs that this process may use.
        batch_size: That of every row. None with a `batch_sampler`, or without batching.
        seconds: For how long each row was timed.
        step_ms: The pause that followed each batch.
        notes: How the measurement differed from the given loader.
        recommended_threads: The `fetch_threads` to try. It is raised if batches mostly wait.
        threads_reason: Why, or "" if they do not mostly wait.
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
        lines = [self._conditions(), "", self._table(), ""]
        lines += [str(self.profile), ""] if self.profile else []
        lines += [*failed, *self.notes, verdict]
        return "\n".join([*lines, self.threads_reason] if self.threads_reason else lines)

    def to_dict(self) -> dict[str, Any]:
        """Plain values, ready for JSON."""
        return {"version": 1, **asdict(self, dict_factory=_with_lists)}

    def plot(self, file: str | os.PathLike[str]) -> None:
        """Draw the rows. The file's suffix chooses the format, such as .png, .svg or .pdf.

        Raises:
            ModuleNotFoundError: matplotlib is not installed.
            ValueError, FileNotFoundError: The suffix names no format, or the folder is missing.
        """
        title = f"Recommended: num_workers={self.recommended}\n{self._conditions()}"
        draw(self.rows, self.recommended, title, file)

    def _conditions(self) -> str:
        batches = f", batches of {self.batch_size}" if self.batch_size else ""
        step = f"a training step of {self.step_ms:g} ms" if self.step_ms else "no training step"
        return f"{self.cpus} usable CPU{'s' * (self.cpus > 1)}{batches}, {step}"

    def _table(self) -> str:
        from rich.console import Console
        from rich.table import Column, Table

        columns = [Column(heading, justify="right") for heading in HEADINGS]
        table = Table("loader", *columns, "", box=None, pad_edge=False)
        for row in self.rows:
            chosen = (row.loader, row.workers) == (OURS, self.recommended)
            table.add_row(row.loader, *cells(row), "<" if chosen else "")
        text = io.StringIO()
        Console(file=text, width=200, color_system=None, force_jupyter=False).print(table)
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def _with_lists(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    return {name: list(value) if isinstance(value, tuple) else value for name, value in fields}
