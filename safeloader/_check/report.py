"""The results of a check, and their text."""

from __future__ import annotations

import os
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from typing import Any

JSON_VERSION = 1
_MOST_SHOWN = 20


@dataclass(frozen=True)
class Layout:
    """What only the text of a finding shows."""

    headline: str
    scope: str | None = None
    columns: tuple[int, int] | None = None  # the characters of the source to underline
    other_paths: tuple[str, ...] = ()


@dataclass(frozen=True)
class Finding:
    """One reason why something cannot be sent to a worker.

    Attributes:
        path: An expression that gives the object, such as `dataset.transform.steps[1]`.
        kind: A short, stable name for the reason, such as "lambda" or "open-file".
        count: How many objects one edit would mend. `path` is that of the first.
        filename: The file to change, if it is known.
        lineno: The line in that file.
        source: The text of that line.
        reason: Why the object cannot be sent.
        fix: What to do about it.

    Example:
        (finding,) = safeloader.check_picklable([lambda: 0], raise_exception=False).findings
        assert (finding.path, finding.kind) == ("obj[0]", "lambda")
    """

    __module__ = "safeloader"

    path: str
    kind: str
    count: int
    filename: str | None
    lineno: int | None
    source: str | None
    reason: str
    fix: str
    _layout: Layout = field(repr=False, compare=False)

    def __str__(self) -> str:
        return "\n  ".join(self._lines())

    def _lines(self) -> Iterator[str]:
        layout = self._layout
        yield f"{self.path}: {layout.headline}"
        if self.filename is not None:
            scope = f", in {layout.scope}" if layout.scope else ""
            yield f"{_short(self.filename)}:{self.lineno}{scope}"
        if self.source:
            yield f"  {self.source}"
            if layout.columns:
                start, end = layout.columns
                yield (
                    "  " + " " * _width(self.source[:start]) + "^" * _width(self.source[start:end])
                )
        if self.count > 1:
            rest = ", ..." if self.count - 1 > len(layout.other_paths) else ""
            yield f"And {self.count - 1:,} more like it: {', '.join(layout.other_paths)}{rest}"
        yield from self.reason.splitlines()
        yield f"Fix: {self.fix}"


@dataclass(frozen=True)
class Report:
    """What a check found. It is true when there are no findings.

    Attributes:
        findings: One `Finding` for each thing to change.
        notes: Advice that does not make the check fail.
        ok: Whether there are no findings.

    Example:
        report = safeloader.check_picklable(dataset, raise_exception=False)
        if not report:
            print(report)
    """

    __module__ = "safeloader"

    findings: tuple[Finding, ...] = ()
    notes: tuple[str, ...] = ()
    _fine: tuple[str, ...] = field(default=(), repr=False, compare=False)
    _title: str | None = field(default=None, repr=False, compare=False)

    @property
    def ok(self) -> bool:
        return not self.findings

    def __bool__(self) -> bool:
        return self.ok

    def to_dict(self) -> dict[str, Any]:
        """The report as JSON types."""
        names = [each.name for each in fields(Finding) if not each.name.startswith("_")]
        return {
            "version": JSON_VERSION,
            "ok": self.ok,
            "findings": [{name: getattr(one, name) for name in names} for one in self.findings],
            "notes": list(self.notes),
        }

    def __str__(self) -> str:
        return "\n\n".join(self._paragraphs())

    def _paragraphs(self) -> Iterator[str]:
        if self.findings:
            yield self._title or f"{count_objects(self.findings)} cannot be pickled"
        yield from map(str, self.findings[:_MOST_SHOWN])
        if hidden := self.findings[_MOST_SHOWN:]:
            yield f"Not shown: {count_objects(hidden)}. The report's `findings` lists them."
        yield from (f"Note: {note}" for note in self.notes)
        if self._fine:
            yield f"Checked and fine: {', '.join(self._fine)}"
        elif self.ok:
            yield "Checked and fine"


def count_objects(findings: tuple[Finding, ...]) -> str:
    count = sum(finding.count for finding in findings)
    return "1 object" if count == 1 else f"{count:,} objects"


def _short(filename: str) -> str:
    """A path as it would be typed from the working directory."""
    try:
        return filename.removeprefix(os.getcwd() + os.sep)
    except OSError:  # the working directory was deleted
        return filename


def _width(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(letter) in "WF" else 1 for letter in text)
