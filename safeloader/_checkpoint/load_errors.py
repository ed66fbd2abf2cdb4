"""What can be wrong with a file that `load` is given, and the message for each case.

The code that finds a problem knows neither the file's name nor the caller's line. So it raises a
private `Problem`, whose text is the rest of a sentence: "is damaged or truncated: ...". `load`
catches that, puts "train.py:12: run.pt " in front, and raises the class in `Problem.public`.
"""

from __future__ import annotations

import pickle

from safeloader._errors import CorruptFileError
from safeloader._user_code import user_line

WITHOUT_CLASSES = (
    'To get the tensors and plain values alone, pass unknown="placeholder"{}. That runs no code, '
    "and leaves a placeholder for each other object."
)


class Problem(Exception):
    """A reason why a file cannot be loaded. Its text follows the file's name in a sentence."""

    public: type[Exception]


class Damaged(Problem):
    """The bytes are not those that were written: the file is corrupt, cut short or empty."""

    public = CorruptFileError

    def __init__(self, detail: object) -> None:
        super().__init__(
            f"is damaged or truncated: {str(detail).rstrip('.') or repr(detail)}.\n"
            "Fix: copy or download it again, or go back to an earlier file."
        )


class Foreign(Problem):
    """The file is in a format that `load` does not read. `kind` is like "an HDF5 file"."""

    public = ValueError

    def __init__(self, kind: str, fix: str) -> None:
        super().__init__(f"is {kind}, so load cannot read it.\nFix: {fix}.")


class SeveralObjects(Problem):
    """The file holds several pickles or archives, and returning one would lose the rest."""

    public = ValueError

    def __init__(self) -> None:
        super().__init__(
            "holds several objects, written one after another, and load returns one.\n"
            "Fix: save them as one list. To read pickles as they are, if you trust the file, "
            "call pickle.load on it until EOFError."
        )


class Refused(Problem):
    """The file needs `trusted=True`.

    `names` are the classes and functions in it that are not allowed, such as "train.Config".
    `other` describes anything else that was refused, such as "state for a torch.Tensor".
    """

    public = pickle.UnpicklingError

    def __init__(self, names: list[str], other: str = "") -> None:
        self.names, self.other = names, other
        listed = ", ".join(dict.fromkeys(names))
        fix = "if you trust where the file came from, pass trusted=True"
        if names and not other:
            fix = (
                "if you know these to be harmless, load it inside "
                f"`with torch.serialization.safe_globals([{listed}]):`. Or, {fix}"
            )
        super().__init__(
            f"holds {', '.join(filter(None, [other, listed]))}. Building anything but tensors, "
            f"NumPy arrays and plain values could run any code.\nFix: {fix}.\n"
            + WITHOUT_CLASSES.format("")
        )


class OverLimit(Problem):
    """An untrusted file nests so deeply, or unfolds so far, that it could crash or hang Python."""

    public = pickle.UnpicklingError

    def __init__(self, what: str) -> None:
        super().__init__(
            f"holds {what}, the limit for a file that is not trusted.\n"
            "Fix: if you trust where the file came from, pass trusted=True."
        )


class Unbuildable(Problem):
    """The file's checksums are right, yet building its content raised an error."""

    public = pickle.UnpicklingError

    def __init__(self, error: Exception) -> None:
        super().__init__(
            f"is intact, but what it holds could not be built: {error!r}.\n"
            "Fix: load it with the versions of torch and NumPy that wrote it."
        )


def this_call() -> str:
    """Return the start of a message, which names the user's line, as in "train.py:12: "."""
    return f"{line}: " if (line := user_line()) else ""
