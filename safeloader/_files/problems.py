"""What can be wrong with a file. `load` adds its name and the caller's line."""

from __future__ import annotations

import pickle

from safeloader._errors import CorruptFileError


class Problem(Exception):
    """Its text continues a sentence that begins with the file's name."""

    public: type[Exception]


class Damaged(Problem):
    public = CorruptFileError

    def __init__(self, detail: object) -> None:
        super().__init__(
            f"is damaged or truncated: {str(detail).rstrip('.') or repr(detail)}.\n"
            "Fix: copy or download it again, or go back to an earlier file."
        )


class Foreign(Problem):
    public = ValueError

    def __init__(self, kind: str, fix: str) -> None:
        super().__init__(f"is {kind}, so load cannot read it.\nFix: {fix}.")


class Joblib(Foreign):
    def __init__(self) -> None:
        super().__init__("a file from joblib.dump", "if you trust it, open it with joblib.load")


class Several(Problem):
    public = ValueError

    def __init__(self) -> None:
        super().__init__(
            "holds several objects, written one after another, and load returns one.\n"
            "Fix: save them as one list. To read pickles as they are, if you trust the file, "
            "call pickle.load on it until EOFError."
        )


class Refused(Problem):
    """The file names globals that need trust, or does some `other` thing that needs it."""

    public = pickle.UnpicklingError

    def __init__(self, names: list[str], other: str = "") -> None:
        self.names, self.other = list(dict.fromkeys(names)), other
        listed = ", ".join(self.names)
        fix = "if you trust where the file came from, pass trusted=True"
        if names and not other:
            fix = (
                "if you know these to be harmless, load it inside "
                f"`with torch.serialization.safe_globals([{listed}]):`. Or, {fix}"
            )
        super().__init__(
            f"holds {', '.join(filter(None, [other, listed]))}. Building anything but tensors, "
            f"NumPy arrays and plain values could run any code.\nFix: {fix}."
        )


class OverLimit(Problem):
    public = pickle.UnpicklingError

    def __init__(self, what: str) -> None:
        super().__init__(
            f"holds {what}, the limit for a file that is not trusted.\n"
            "Fix: if you trust where the file came from, pass trusted=True."
        )


class Unbuildable(Problem):
    public = pickle.UnpicklingError

    def __init__(self, error: Exception) -> None:
        super().__init__(
            f"is intact, but what it holds could not be built: {error!r}.\n"
            "Fix: load it with the versions of torch and NumPy that wrote it."
        )
