"""Must work without a warning: typeguard checks a transform by its decorator, and a module by its import hook."""

import sys
import tempfile
import warnings
from pathlib import Path

from typeguard import install_import_hook, typechecked

from safeloader import DataLoader, SafeLoaderWarning


@typechecked
def double(x: int) -> int:
    return 2 * x


class Numbers:
    def __init__(self, shift):
        self.shift = shift

    def __len__(self):
        return 3

    def __getitem__(self, i):
        return self.shift(double(i))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as tmp:
        Path(tmp, "shifts.py").write_text("def shift(x: int) -> int:\n    return x + 1\n")
        sys.path.insert(0, tmp)
        with install_import_hook("shifts"):
            import shifts
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            got = next(
                iter(DataLoader(Numbers(shifts.shift), batch_size=3, num_workers=1))
            ).tolist()
    assert got == [1, 3, 5], got
    alarms = [str(w.message) for w in seen if w.category is SafeLoaderWarning]
    assert not alarms, alarms
    print("OK")
