"""`safeloader check`."""

from __future__ import annotations

import argparse
import json
import warnings
from typing import Any

from safeloader._check import Report
from safeloader._cli import target
from safeloader._errors import PicklabilityError
from safeloader._probe.api import PICKLERS, check_picklable


def add_to(subparsers: Any) -> None:
    summary = "find what cannot be sent to a spawned worker"
    parser = subparsers.add_parser("check", help=summary, description=summary.capitalize())
    parser.add_argument("target", metavar="TARGET", help=target.HELP)
    parser.add_argument(
        "--pickler",
        choices=PICKLERS,
        default="pickle",
        help="pickle: what torch's spawn loader can send (default); safeloader: what ours can",
    )
    parser.add_argument(
        "--probe",
        type=_count,
        default=0,
        metavar="N",
        help="also load the dataset in a real worker, and compare N samples",
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    with target.output_aside():
        report = _report(options)
    text = json.dumps(report.to_dict(), indent=2) if options.json else str(report)
    target.print_result(text)
    return 0 if report else 1


def _report(options: argparse.Namespace) -> Report:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch's spawn loader could not")  # the report will
            obj = target.load_target(options.target)
    except PicklabilityError as error:  # the target built a loader, which made its own check
        return error.report
    with target.blaming("the check"):
        return check_picklable(
            obj, pickler=options.pickler, probe=options.probe, raise_exception=False
        )


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a number of samples, not {text!r}")
    return int(text)
