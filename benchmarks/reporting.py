"""Markdown tables and JSON files, for every script here. It does not import torch."""

import importlib.metadata
import importlib.util
import json
import os
import platform
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

Rows = list[dict[str, Any]]


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def print_table(title: str, headings: Sequence[str], lines: Iterable[Sequence[Any]]) -> None:
    print(f"\n{title}\n")
    for cells in (headings, ["---"] * len(headings), *lines):
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


def verdict(target: str, met: bool) -> str:
    return f"{target}, {'met' if met else 'MISSED'}"


def machine(*libraries: str) -> dict[str, Any]:
    """The system, and the versions of torch, NumPy and those of these libraries that it has."""
    present = [name for name in ("torch", "numpy", *libraries) if importlib.util.find_spec(name)]
    affinity = getattr(os, "sched_getaffinity", None)
    return {
        "system": f"{platform.system()} {platform.machine()}",
        "cpus": len(affinity(0)) if affinity else os.cpu_count(),
        "python": platform.python_version(),
        **{name: version_of(name) for name in present},
    }


def version_of(module: str) -> str:
    """The version of the distribution that has this module, such as spdl-core for spdl."""
    try:
        return importlib.metadata.version(module)
    except importlib.metadata.PackageNotFoundError:
        for distribution in importlib.metadata.distributions():
            if any(file.parts[0] == module for file in distribution.files or ()):
                return distribution.version
        return "unknown"


def print_machine(results: dict[str, Any]) -> None:
    print(", ".join(f"{name} {value}" for name, value in results["machine"].items()))


def save(file: Path | None, results: dict[str, Any]) -> None:
    if file:
        file.write_text(json.dumps({"version": 1, **results}, indent=2) + "\n")
