"""The advice to use `share_imports`, for workers that are slow to start or take much memory."""

from __future__ import annotations

from safeloader._machine.ranks import local_ranks
from safeloader._machine.resources import total_memory
from safeloader._transport.memory import format_bytes

_MUCH_MEMORY = 0.25  # of the machine's


def memory_finding(size: int) -> str:
    """Return a sentence if workers take much of the machine's memory, and otherwise "".

    `size` is the bytes that one rank's workers hold. Every rank on the machine is taken to hold as
    much.
    """
    total, installed = size * local_ranks(), total_memory()
    if total <= _MUCH_MEMORY * installed:
        return ""
    return f"Workers hold {format_bytes(total)} of the machine's {format_bytes(installed)}."


def with_fix(findings: list[str]) -> str:
    """Join the findings and add the advice to use `share_imports`. With no finding, return ""."""
    fix = (
        "Each worker imports every library for itself. Fix: pass share_imports=True, or use "
        "`safeloader run --share-imports`."
    )
    return " ".join([*filter(None, findings), fix]) if any(findings) else ""
