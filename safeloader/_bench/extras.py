"""The libraries that only the benchmark needs."""

from __future__ import annotations

import importlib.util


def require(*libraries: str) -> None:
    """Raise, with the command to run, if any of these is not installed."""
    if missing := [name for name in libraries if importlib.util.find_spec(name) is None]:
        raise ModuleNotFoundError(
            f"The benchmark needs {' and '.join(missing)}, from safeloader's `bench` extra. "
            f"Fix: pip install {' '.join(missing)}",
            name=missing[0],
        )
