"""One row of a benchmark, and how its figures are written."""

from __future__ import annotations

from dataclasses import dataclass

from safeloader._transport.memory import format_bytes

OURS, AUTO = "safeloader", "safeloader auto"
HEADINGS = (
    "workers",
    "samples/s",
    "spread",
    "cold\nstart",
    "later\nstart",
    "median\nwait",
    "p99\nwait",
    "CPU\ncores",
    "memory",
)


@dataclass(frozen=True)
class Row:
    """One loader at one worker count. If it has an `error`, its figures are zero."""

    loader: str
    workers: int
    samples_per_second: float = 0.0
    spread: float = 0.0  # the standard deviation of that rate between rounds
    samples: int = 0
    batches: int = 0
    cold_start_seconds: float = 0.0
    later_start_seconds: float = 0.0
    median_wait_seconds: float = 0.0
    p99_wait_seconds: float = 0.0
    cpu_cores: float = 0.0
    memory_bytes: int = 0
    error: str | None = None
    waiting_share: float | None = None  # of the time that batches take to make; safeloader's only

    def __str__(self) -> str:
        figures = zip(HEADINGS[1:], cells(self)[1:], strict=True)
        text = self.error or ", ".join(f"{' '.join(name.split())} {x}" for name, x in figures)
        return f"{self.loader}, {workers_text(self.workers)}: {text}"


def workers_text(count: int) -> str:
    return f"{count} worker{'' if count == 1 else 's'}"


def format_rate(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"


def format_seconds(seconds: float) -> str:
    if seconds >= 0.1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1000:.{1 if seconds >= 0.001 else 2}f} ms"


def cells(row: Row) -> list[str]:
    if row.error:
        return [str(row.workers), "failed", *[""] * (len(HEADINGS) - 2)]
    return [
        str(row.workers),
        format_rate(row.samples_per_second),
        f"{row.spread / (row.samples_per_second or 1):.0%}",
        format_seconds(row.cold_start_seconds),
        format_seconds(row.later_start_seconds),
        format_seconds(row.median_wait_seconds),
        format_seconds(row.p99_wait_seconds),
        f"{row.cpu_cores:.1f}",
        format_bytes(row.memory_bytes),
    ]
