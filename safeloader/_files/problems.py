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
        super().__init__(f"is {kind}, not a file from pickle.dump or torch.save.\nFix: {fix}.")


class Several(Problem):
    public = ValueError

    def __init__(self) -> None:
        super().__init__(
            "holds several objects, written one after another, and load returns one.\n"
            "Fix: save them as one list. To read pickles as they are, if you trust the file, "
            "call pickle.load on it until EOFError."
        )


class Refused(Problem):
    public = pickle.UnpicklingError

    def __init__(self, name: str) -> None:
        super().__init__(
            f"holds {name}, which is not a tensor, a NumPy array or a plain container. "
            "Building it could run any code.\n"
            "Fix: if you trust where the file came from, pass trusted=True."
        )


class Unbuildable(Problem):
    public = pickle.UnpicklingError

    def __init__(self, error: Exception) -> None:
        super().__init__(
            f"is intact, but what it holds could not be built: {error!r}.\n"
            "Fix: load it with the versions of torch and NumPy that wrote it."
        )
