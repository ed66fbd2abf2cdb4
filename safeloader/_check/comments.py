"""Reads the comment `# safeloader: ignore`, by which the user accepts the finding on a line.

This only tells whether the comment is there. Callers still report what no worker can be given.
"""

from __future__ import annotations

import contextlib
import re
import tokenize

from safeloader._check.causes import Cause
from safeloader._check.findings import locate
from safeloader._inspection import source

_IGNORE = re.compile(r"#\s*safeloader:\s*ignore\b")


def is_ignored(cause: Cause) -> bool:
    """Whether the line that would be shown for a cause has the comment `# safeloader: ignore`."""
    place = None if cause.is_mixed else locate(cause)
    return place is not None and has_ignore_comment(place.filename, place.lineno)


def has_ignore_comment(filename: str | None, lineno: int | None) -> bool:
    """Whether a line has `# safeloader: ignore` in its comment, and not merely in a string."""
    lines = source.lines_of(filename) if filename else []
    if not lineno or not _IGNORE.search("".join(lines[lineno - 1 : lineno])):
        return False
    with contextlib.suppress(tokenize.TokenError, SyntaxError):  # the file has since been edited
        for token in tokenize.generate_tokens(iter(lines).__next__):
            if token.type == tokenize.COMMENT and token.start[0] == lineno:
                return bool(_IGNORE.search(token.string))
    return False
