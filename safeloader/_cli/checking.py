"""`safeloader check`: checks each TARGET, or each loader of a script, and prints the findings.

The command runs either in its own process, where `options.target` lists strings such as
"data.py:train", or inside the user's script, where it is a `Captured`. Standard output holds only
the result, so that it can be piped: whatever the user's code prints goes to standard error.
"""

from __future__ import annotations

import argparse
import json
import linecache
import os
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import PurePath
from typing import Any, NamedTuple

from safeloader._check import Finding, Report
from safeloader._check.report import ALL_CARRIED, command_is_checking, repeats_text, short_path
from safeloader._cli import target
from safeloader._errors import PicklabilityError


class _Checked(NamedTuple):
    """The report for one TARGET or one loader."""

    name: str  # the TARGET, or the line that built the loader, or "" for a script's error
    report: Report


def check(options: argparse.Namespace) -> int:
    """Print what cannot be sent to a spawned worker. Returns 1 if anything was found."""
    is_script = isinstance(options.target, target.Captured)
    with target.output_aside():
        checked = _check_loaders(options) if is_script else [*_check_targets(options)]
    failed = [report for _, report in checked if not report]
    advice = [ALL_CARRIED] if failed and all(report._is_carried for report in failed) else []
    if options.json:
        target.print_result(json.dumps(_to_dict(checked, is_script), indent=2))
    elif options.format == "full":
        target.print_result("\n\n".join([*_with_headings(checked, is_script), *advice]))
    else:
        # A finding that several targets share is printed once.
        for finding, name in {x: name for name, report in checked for x in report.findings}.items():
            target.print_result(ONE_LINE_FORMATS[options.format](finding, name))
        sys.stderr.writelines(f"{line}\n" for line in advice)
    return 1 if failed else 0


def _check_targets(options: argparse.Namespace) -> Iterator[_Checked]:
    """Load and check each TARGET. All start from the same working directory."""
    directory = os.getcwd()
    for name in options.target:
        command_is_checking.set()
        try:
            report = _check_one(target.load_target(name), options)
        except PicklabilityError as error:  # the target built a loader, which made its own check
            report = _report_in(error)
        finally:
            command_is_checking.clear()
            os.chdir(directory)
        yield _Checked(name, report)


def _check_loaders(options: argparse.Namespace) -> list[_Checked]:
    """Check every loader that the script has built."""
    checked = [_Checked(at, _check_one(loader, options)) for at, loader in options.target.built]
    # The error that ended the script is shown only if no loader's own report explains it.
    if (refusal := options.target.refusal) and all(report for _, report in checked):
        checked.append(_Checked("", _report_in(refusal)))
    return checked


def _check_one(obj: object, options: argparse.Namespace) -> Report:
    from safeloader._lint import check_picklable  # here, so that `--help` needs no torch

    with target.blaming("the check"):
        return check_picklable(
            obj, pickler=options.pickler, probe=options.probe, raise_exception=False
        )


def _report_in(error: PicklabilityError) -> Report:
    """Return the report of a loader's error. An error about set-up has none, and is a `BadCall`."""
    if not isinstance(report := getattr(error, "report", None), Report):
        raise target.BadCall(f"a loader raised PicklabilityError: {error}") from error
    return report


# ---- The formats ----


def _with_headings(checked: list[_Checked], is_script: bool) -> Iterator[str]:
    """Yield each report's text, under the name of its loader or, if there are several, TARGET."""
    seen: Counter[str] = Counter()
    for name, report in checked:
        seen[name] += 1
        text = str(replace(report, _is_carried=False))  # that is said once, for all the reports
        if is_script and name:
            number = f" (number {seen[name]} from that line)" if seen[name] > 1 else ""
            yield f"The loader of {name}{number}:\n{text}"
        else:
            yield f"{name}:\n{text}" if name and len(checked) > 1 else text


def _to_dict(checked: list[_Checked], is_script: bool) -> dict[str, Any]:
    """Merge the reports into one, for JSON. "loaders" or "targets" has the separate reports."""
    findings = dict.fromkeys(finding for _, report in checked for finding in report.findings)
    notes = dict.fromkeys(note for _, report in checked for note in report.notes)
    whole = Report(tuple(findings), tuple(notes)).to_dict()
    key, label = ("loaders", "built_at") if is_script else ("targets", "target")
    parts = [{label: name, **report.to_dict()} for name, report in checked if name]
    return {**whole, key: parts} if len(parts) > (0 if is_script else 1) else whole


def _concise(finding: Finding, name: str) -> str:
    """Write `file:line:column: kind message`. A finding with no line starts with `name`."""
    place = name
    if finding.filename:
        place = f"{short_path(finding.filename)}:{finding.lineno}:{_column(finding)}"
    return " ".join(f"{place}: {finding.kind} {_message(finding)}".splitlines())


def _github(finding: Finding, name: str) -> str:
    """Write a workflow command, which GitHub Actions shows beside the line in a pull request."""
    properties: dict[str, object] = {"title": f"safeloader ({finding.kind})"}
    if finding.filename:
        # GitHub looks for the file from the repository's root, wherever the step has run.
        path, root = PurePath(finding.filename), os.environ.get("GITHUB_WORKSPACE")
        is_in_root = root and path.is_relative_to(root)
        path = path.relative_to(str(root)) if is_in_root else PurePath(short_path(str(path)))
        properties |= {"file": path.as_posix(), "line": finding.lineno, "col": _column(finding)}
    listed = ",".join(f"{key}={_escaped(str(value), ':,')}" for key, value in properties.items())
    return f"::error {listed}::{_escaped(_message(finding))}"


ONE_LINE_FORMATS = {"concise": _concise, "github": _github}


def _message(finding: Finding) -> str:
    """Say what the object is, why it cannot be sent, and what to do, on a line each."""
    what = f"{finding.path}: {finding._headline}{repeats_text(finding)}"
    return f"{what}.\n{finding.reason}\nFix: {finding.fix}"


def _column(finding: Finding) -> int:
    """The column, counted from 1, at which the underlined text or else the statement starts."""
    line = linecache.getline(finding.filename or "", finding.lineno or 0)
    start, _ = finding._columns or (0, 0)
    return max(0, line.find(finding.source or "")) + start + 1


def _escaped(text: str, also: str = "") -> str:
    """Escape what would end a workflow command or start another, and the characters in `also`."""
    return text.translate({ord(letter): f"%{ord(letter):02X}" for letter in f"%\r\n{also}"})
