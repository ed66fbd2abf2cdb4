"""The public results of a check, `Report` and `Finding`, and their text and JSON.

Users store these objects, so a pickle of one names only public classes, and its fields hold only
built-in types. This file does not import torch.
"""

from __future__ import annotations

import os
import threading
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from typing import Any

JSON_VERSION = 1
PICKLERS = ("pickle", "safeloader")  # the choices for `pickler=` and `--pickler`
MOST_SHOWN = 20
_LONGEST_REPR = 230  # pytest cuts the middle out of a repr of over 240 characters
ALL_CARRIED = (
    "safeloader's DataLoader carries all of these. To check for that loader, pass "
    '--pickler safeloader, or in Python pickler="safeloader".'
)

# This is set while the command `safeloader check` loads its targets. Their loaders then do not warn
# of what they carry, since the command reports the same objects.
command_is_checking = threading.Event()


class Layout:
    """Exists so that older pickles load. They keep a finding's private fields in a `Layout`."""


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
    # The remaining fields appear only in the printed text: what the object is, the function that
    # the line is in, the characters of the source to underline, and the first few repeats' paths.
    _headline: str = field(repr=False, compare=False)
    _scope: str | None = field(repr=False, compare=False)
    _columns: tuple[int, int] | None = field(repr=False, compare=False)
    _other_paths: tuple[str, ...] = field(repr=False, compare=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        own = vars(self)
        own.update(state)
        if layout := own.pop("_layout", None):
            own.update({f"_{name}": value for name, value in vars(layout).items()})

    def __str__(self) -> str:
        return "\n  ".join(self._lines())

    def _lines(self) -> Iterator[str]:
        yield f"{self.path}: {self._headline}"
        if self.filename is not None:
            scope = f", in {self._scope}" if self._scope else ""
            yield f"{place_text(self)}{scope}"
        if self.source:
            yield f"  {self.source}"
            if self._columns:
                start, end = self._columns
                indent, length = _width(self.source[:start]), _width(self.source[start:end])
                yield "  " + " " * indent + "^" * length
        if self.count > 1:
            rest = ", ..." if self.count - 1 > len(self._other_paths) else ""
            yield f"And {self.count - 1:,} more like it: {', '.join(self._other_paths)}{rest}"
        yield from self.reason.splitlines()
        yield f"Fix: {self.fix}"


@dataclass(frozen=True, repr=False)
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
    # These appear only in the printed text: the roots that have no finding, the first line, and
    # whether the check would have passed with `pickler="safeloader"`.
    _fine: tuple[str, ...] = field(default=(), repr=False, compare=False)
    _title: str | None = field(default=None, repr=False, compare=False)
    _is_carried: bool = field(default=False, repr=False, compare=False)

    @property
    def ok(self) -> bool:
        return not self.findings

    def __bool__(self) -> bool:
        return self.ok

    def to_dict(self) -> dict[str, Any]:
        """The report as a dict that `json.dumps` accepts."""
        names = [each.name for each in fields(Finding) if not each.name.startswith("_")]
        return {
            "version": JSON_VERSION,
            "ok": self.ok,
            "findings": [{name: getattr(one, name) for name in names} for one in self.findings],
            "notes": list(self.notes),
        }

    def __str__(self) -> str:
        return "\n\n".join(self._paragraphs())

    def __repr__(self) -> str:
        """List the findings tersely, since a failed `assert` in pytest shows one short line."""
        found = [f"{place_text(x)} {x.kind} {x.path}".lstrip() for x in self.findings]
        if len("; ".join(found)) > _LONGEST_REPR:  # the lines matter more than the paths
            found = [f"{place_text(x) or x.path} {x.kind}" for x in self.findings]
        return f"<Report: {'; '.join(found) or 'ok'}>"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """Show the whole text in IPython and in notebooks."""
        printer.text(str(self))

    def _paragraphs(self) -> Iterator[str]:
        if self.findings:
            yield self._title or f"{count_objects(self.findings)} cannot be pickled"
        yield from map(str, self.findings[:MOST_SHOWN])
        if hidden := self.findings[MOST_SHOWN:]:
            yield f"Not shown: {count_objects(hidden)}. A `Report` lists them all in `findings`."
        yield from (f"Note: {note}" for note in self.notes)
        if self._is_carried:
            yield ALL_CARRIED
        if self._fine:
            yield f"Checked and fine: {', '.join(self._fine)}"
        elif self.ok:
            yield "Checked and fine"


def count_objects(findings: tuple[Finding, ...]) -> str:
    """Say how many objects the findings stand for, as in "1,500 objects"."""
    count = sum(finding.count for finding in findings)
    return "1 object" if count == 1 else f"{count:,} objects"


def place_text(finding: Finding) -> str:
    """Return a finding's line as in "data.py:12", or "" if it has none."""
    return f"{short_path(finding.filename)}:{finding.lineno}" if finding.filename else ""


def repeats_text(finding: Finding) -> str:
    """Return a sentence to append to a finding's one-line text if it stands for several objects."""
    return f". And {finding.count - 1:,} more like it" if finding.count > 1 else ""


def short_path(filename: str) -> str:
    """Shorten the path of a file under the working directory to a relative path."""
    try:
        return filename.removeprefix(os.getcwd() + os.sep)
    except OSError:  # the working directory was deleted
        return filename


def _width(text: str) -> int:
    """How many columns of a terminal the text takes. An East Asian character takes two."""
    return sum(2 if unicodedata.east_asian_width(letter) in "WF" else 1 for letter in text)
