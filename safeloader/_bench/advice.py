"""Picks a worker count from the rows, and a number of threads."""

from __future__ import annotations

import math
from collections.abc import Sequence

from safeloader._bench.rows import AUTO, OURS, Row, format_rate, workers_text

_LEAST_NOISE, _MOST_NOISE = 0.05, 0.2  # of the best rate
_KEEPING_UP = 0.9  # of the time, spent in the training step
_MOSTLY_WAITING = 0.6  # of the time that batches take
_MOST_THREADS = 32


def recommend_workers(rows: Sequence[Row], step_ms: float) -> tuple[int, str]:
    """The smallest count of safeloader's that is within noise of its best, and why."""
    ours = sorted((row for row in rows if row.loader == OURS), key=lambda row: row.workers)
    if not ours:
        tuned = next(row for row in rows if row.loader == AUTO)
        return tuned.workers, 'It is the count that num_workers="auto" chose.'
    best = max(ours, key=lambda row: row.samples_per_second)
    chosen = next(row for row in ours if _shortfall(row, best) <= _noise(row, best))
    rate = f"{format_rate(best.samples_per_second)} samples/s"
    if len(ours) == 1:
        reason = "It is the only count that was tried."
    elif chosen is not best:
        reason = (
            f"It is {_shortfall(chosen, best):.0%} below the best ({rate} with "
            f"{workers_text(best.workers)}), within the noise of {_noise(chosen, best):.0%}."
        )
    elif smaller := [_shortfall(row, best) for row in ours if row.workers < best.workers]:
        reason = f"It is the fastest ({rate}), and fewer are at least {min(smaller):.0%} slower."
    else:
        reason = f"It is the fastest ({rate}), and the smallest count that was tried."

    stepping = chosen.samples_per_second * chosen.batches / (chosen.samples or 1) * step_ms / 1000
    if stepping >= _KEEPING_UP:
        reason += " Loading keeps up with the training step."
    elif chosen is ours[-1] and len(ours) > 1:
        reason += " No larger count was tried, and one may be faster."
    if max(chosen.spread, best.spread) > _MOST_NOISE * best.samples_per_second:
        reason += " The rates were unsteady: measure for more seconds."
    return chosen.workers, reason


def recommend_threads(
    rows: Sequence[Row], threads: int | None, batch_size: int | None
) -> tuple[int, str]:
    """The `fetch_threads` that is worth trying, and why. The reason is empty if nothing waits.

    `threads` is what the rows were measured with, or None if threads do not apply.
    """
    shares = [(row.workers, row.waiting_share) for row in rows if row.waiting_share is not None]
    _, waiting = min(shares, default=(0, 0.0))  # more workers may also wait for each other
    if waiting < _MOSTLY_WAITING:
        return threads or 1, ""
    finding = f"Making a batch is {waiting:.0%} waiting, as for storage, and not computing."
    if threads is None:
        return 1, (
            f"{finding} fetch_threads needs batches of a map-style dataset without "
            "__getitems__, so try more workers than CPUs."
        )
    enough = threads / max(1 - waiting, 1 / _MOST_THREADS)  # to keep one CPU busy
    most = min(batch_size, _MOST_THREADS) if batch_size and batch_size > 1 else _MOST_THREADS
    wanted = min(most, 1 << math.ceil(math.log2(enough)))
    if wanted <= threads:
        return threads, f"{finding} More workers than CPUs may help."
    batches = " and batches of at least as many samples" if batch_size == 1 else ""
    return wanted, (
        f"{finding} Try fetch_threads={wanted}{batches}, if several threads may read the "
        "dataset at once."
    )


def _shortfall(row: Row, best: Row) -> float:
    return 1 - row.samples_per_second / (best.samples_per_second or 1) if row is not best else 0.0


def _noise(row: Row, best: Row) -> float:
    spread = math.hypot(row.spread, best.spread) / (best.samples_per_second or 1)
    return min(max(spread, _LEAST_NOISE), _MOST_NOISE)
