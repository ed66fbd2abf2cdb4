"""Picks a worker count from the rows."""

from __future__ import annotations

import math
from collections.abc import Sequence

from safeloader._bench.result import OURS, Row, format_rate, workers_text

_LEAST_NOISE, _MOST_NOISE = 0.05, 0.2  # of the best rate
_KEEPING_UP = 0.9  # of the time, spent in the training step


def recommend(rows: Sequence[Row], step_ms: float) -> tuple[int, str]:
    """The smallest count of safeloader's that is within noise of its best, and why."""
    ours = sorted((row for row in rows if row.loader == OURS), key=lambda row: row.workers)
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


def _shortfall(row: Row, best: Row) -> float:
    return 1 - row.samples_per_second / (best.samples_per_second or 1) if row is not best else 0.0


def _noise(row: Row, best: Row) -> float:
    spread = math.hypot(row.spread, best.spread) / (best.samples_per_second or 1)
    return min(max(spread, _LEAST_NOISE), _MOST_NOISE)
