"""Names the largest things that a loader sends, for when sending is slow."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from safeloader._check.picklers import Survey

Part = tuple[str, int]  # a path such as "dataset.rows", and its bytes

_MOST_NAMED = 3


def largest_parts(
    roots: Mapping[str, object], not_pickled: Iterable[object] = (), extra: Iterable[Part] = ()
) -> tuple[Part, ...]:
    """The three parts that take most of the pickle, largest first. This pickles the roots once.

    The contents of arrays do not count, since they go through shared memory and cost little time.

    Args:
        roots: What is sent, by the names that paths start with, such as "dataset".
        not_pickled: Objects under the roots that stay in the trainer, or are shared as they are.
        extra: Other things that are sent, such as globals, which the caller has measured.
    """
    measured = [(node.path(), size) for size, node in Survey(roots, not_pickled).pickled_sizes]
    return largest([*measured, *extra])


def largest(measured: Iterable[Part]) -> tuple[Part, ...]:
    """The three largest parts, without any that has under a hundredth of all the bytes."""
    parts = sorted(measured, key=lambda part: -part[1])
    total = sum(size for _, size in parts)
    return tuple(part for part in parts[:_MOST_NAMED] if part[1] > total / 100)
