"""`safeloader bench`."""

from __future__ import annotations

import argparse
import json
import math
import os
import sys
from typing import TYPE_CHECKING, Any

from safeloader._cli import target
from safeloader._errors import PicklabilityError

if TYPE_CHECKING:
    from safeloader._bench import BenchmarkResult


def add_to(subparsers: Any) -> None:
    summary = "measure loading at several worker counts, and recommend one"
    parser = subparsers.add_parser("bench", help=summary, description=summary.capitalize())
    add = parser.add_argument
    add("target", metavar="TARGET", help=target.HELP)
    add(
        "--workers",
        type=_counts_or_auto,
        metavar="N,N,...",
        help="the counts to try, or auto (default: 0 and the powers of two up to the usable CPUs)",
    )
    add("--seconds", type=duration, default=3.0, help="time each count for this long (default: 3)")
    add(
        "--step-ms",
        type=_pause,
        default=0.0,
        metavar="MS",
        help="pause after each batch, in place of a training step",
    )
    add("--compare", action="store_true", help="also measure torch's fork and spawn loaders")
    add("--profile", action="store_true", help="time each line of yours, and each transform")
    add("--device", help="include the transfer to this device, such as cuda or auto")
    add("--batch-size", type=positive_count, metavar="N", help="default: the loader's, or else 1")
    add("--fetch-threads", type=positive_count, metavar="N", help="default: the loader's, or 1")
    add("--json", action="store_true", help="print the result as JSON")
    # Made absolute at once, since the target may change the working directory.
    add(
        "--plot",
        type=os.path.abspath,
        metavar="FILE",
        help="also draw the result, in a .png, .svg or .pdf file",
    )
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    plot = options.plot
    _check_ahead(plot, options.device)
    try:
        with target.output_aside():
            result = _measure(options)
    except PicklabilityError as error:
        print(error, file=sys.stderr)
        return 1
    text = json.dumps(result.to_dict(), indent=2) if options.json else str(result)
    target.print_result(text)
    if plot:
        with target.blaming(f"drawing {plot}"):
            result.plot(plot)
    return 0


def _check_ahead(plot: str | None, device: str | None) -> None:
    """Check the libraries, the device and the plot's file now, rather than after measuring."""
    from safeloader._bench import extras, plotting
    from safeloader._device import resolve_device

    try:
        extras.require("psutil", "rich", *(["matplotlib"] if plot else []))
        resolve_device(device)
        if plot:
            plotting.check_file(plot)
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        raise target.BadCall(str(error)) from error


def _measure(options: argparse.Namespace) -> BenchmarkResult:
    from safeloader._bench import benchmark

    subject = target.load_target(options.target)
    if isinstance(options.target, target.Captured):
        for at in (at for at, loader in options.target.built if loader is subject):
            print(f"safeloader: measuring the loader of {at}", file=sys.stderr)
    own = ("workers", "seconds", "step_ms", "compare", "profile")
    names = (*own, "device", "batch_size", "fetch_threads")
    given = {name: value for name in names if (value := getattr(options, name)) is not None}
    with target.blaming("the benchmark"):
        return benchmark(subject, **given)


def worker_counts(text: str) -> list[int]:
    words = [word.strip() for word in text.split(",")]
    if not all(word.isdecimal() for word in words):
        raise argparse.ArgumentTypeError(f"expected worker counts such as 0,2,4, not {text!r}")
    return [int(word) for word in words]


def _counts_or_auto(text: str) -> list[int | str]:
    words = [word.strip() for word in text.split(",")]
    return [word if word == "auto" else worker_counts(word)[0] for word in words]


def positive_count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, not {text!r}")
    return int(text)


def duration(text: str) -> float:
    if not 0 < _number(text) < math.inf:
        raise argparse.ArgumentTypeError(f"expected a number above 0, not {text!r}")
    return float(text)


def _pause(text: str) -> float:
    if not 0 <= _number(text) < math.inf:
        raise argparse.ArgumentTypeError(f"expected a number, 0 or more, not {text!r}")
    return float(text)


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan
