"""Notices when spawning workers costs a run much time or memory, and says what to do about it.

Both costs belong to the process and not to one epoch: workers are started once, and then serve
every loader. So the time is summed over all epochs, and is compared with the age of the process.
"""

from __future__ import annotations

import os
import sys
import time

from safeloader._importer.shared_imports import obstacle, shared_imports
from safeloader._machine.ranks import local_ranks
from safeloader._machine.resources import birth_of, total_memory
from safeloader._transport import forks
from safeloader._transport.memory import format_bytes

_MUCH_TIME = 0.1  # of a run
_MUCH_MEMORY = 0.25  # of the machine's

_seconds = 0.0  # for which epochs have waited for spawned workers to start


def note_spawning(seconds: float) -> None:
    """Record that an epoch has waited this long for a spawned worker's first dataset."""
    global _seconds
    _seconds += seconds


def advice(is_shared: bool, spawned_bytes: int) -> str:
    """What `stats()` says about the start of workers, or "" if there is nothing to say.

    `spawned_bytes` is the memory that this rank's spawned workers have to themselves.
    """
    if is_shared:
        return shared_imports().explanation()
    if obstacle():
        return ""
    findings = [memory_finding(spawned_bytes)]
    if _seconds > _MUCH_TIME * (age := max(_seconds, _age())):
        findings.append(
            f"Starting new workers has taken {_seconds:.1f} s of the run's {age:.1f} s."
        )
    return with_fix(findings)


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


def _age() -> float:
    """The seconds since this process started."""
    if sys.platform == "linux" and (born := birth_of(os.getpid())) is not None:
        return time.clock_gettime(time.CLOCK_BOOTTIME) - born / os.sysconf("SC_CLK_TCK")
    return 0.0


@forks.in_child
def _forget() -> None:
    global _seconds
    _seconds = 0.0
