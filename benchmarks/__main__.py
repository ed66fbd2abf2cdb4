"""Measures safeloader beside torch's loaders and others.

`python -m benchmarks PART --help` gives a part's method, cases and flags. The tables are Markdown.
The exit status is 1 if a target is missed.
"""

import argparse
import importlib
import inspect
import json
import math
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from benchmarks.common import Verdict, machine, print_table

PARTS = {
    "jobs": "whole training jobs, which make the README's table",
    "throughput": "samples per second, beside torch, SPDL and Grain",
    "startup": "the time and memory of starting workers and epochs",
    "epochs": "a later epoch over datasets of many shapes",
    "state": "what the program's modules and globals add to an epoch",
    "auto": 'num_workers="auto" and seeding="batch"',
    "records": "many small tensors, and SharedList",
    "photos": "epochs over cached images",
    "ranks": "one cache of images for two ranks",
    "entries": "a million entries in a SharedCache",
    "checking": "check_picklable",
    "files": "load and save",
    "training": "training steps on a GPU",
}


def positive(kind: type) -> Callable[[str], Any]:
    def number_above_0(text: str) -> Any:  # argparse puts this name in its error
        if not 0 < kind(text) < math.inf:
            raise ValueError(text)
        return kind(text)

    return number_above_0


def one_of(known: Iterable[str]) -> Callable[[str], str]:
    """Unlike `choices`, this lets a list of positional arguments be empty before Python 3.12."""

    def check(name: str) -> str:
        if name not in known:
            raise argparse.ArgumentTypeError(f"{name!r} is not among {', '.join(known)}")
        return name

    return check


def new_file(name: str) -> Path:
    if not Path(name).parent.is_dir():
        raise argparse.ArgumentTypeError(f"there is no folder {Path(name).parent}")
    return Path(name)


def parse(part: Any, words: list[str]) -> dict[str, Any]:
    """Return the arguments of the part's `run`, and the file for `--json`."""
    flags = {
        "rounds": {"type": positive(int), "help": "of each measurement"},
        "seconds": {"type": positive(float), "help": "of one round"},
        "scale": {"type": positive(float), "help": "multiplies every size"},
        "workers": {"type": positive(int), "nargs": "+", "help": "the counts to try"},
        "loaders": {"choices": getattr(part, "LOADERS", ()), "nargs": "*", "help": "to compare"},
        "plot": {"type": new_file, "help": "an image to draw"},
        "folder": {"help": "to write in, or else a temporary one"},
    }
    parser = argparse.ArgumentParser(
        f"python -m {part.__name__.replace('.', ' ')}",
        description=part.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add, cases = parser.add_argument, list(part.CASES)
    add("cases", nargs="*", type=one_of(cases), default=cases, help=", ".join(cases))
    for name, parameter in list(inspect.signature(part.run).parameters.items())[1:]:
        flags[name]["help"] += " (default: %(default)s)"
        add(f"--{name}", default=parameter.default, **flags[name])
    add("--json", type=new_file, help="a file for the figures, unrounded")
    return vars(parser.parse_args(words))


def main() -> int:
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog="\n".join(f"{name:12}{summary}" for name, summary in PARTS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("part", choices=PARTS, metavar="PART")
    # Only this part is imported: a process that maps torch's files lowers the PSS of all others.
    part = importlib.import_module(f"benchmarks.{parser.parse_args(sys.argv[1:2]).part}")
    arguments = parse(part, sys.argv[2:])
    file, facts, tables = arguments.pop("json"), machine(), {}
    try:
        for title, row in part.run(**arguments):
            tables.setdefault(title, []).append(row)
    finally:  # a long run that is cut short still shows what it has
        print(", ".join(f"{name} {value}" for name, value in facts.items()))
        for title, rows in tables.items():
            print_table(title, rows)
        if file:
            results = {"machine": facts, "arguments": arguments, "tables": tables}
            file.write_text(json.dumps(results, indent=2, default=str) + "\n")
    cells = [cell for rows in tables.values() for row in rows for cell in row.values()]
    return int(any(isinstance(cell, Verdict) and not cell.met for cell in cells))


if __name__ == "__main__":
    sys.exit(main())
