"""Must work, or warn at the line: the loader runs inside pandas.option_context, and __getitem__ turns a table into text."""

import warnings

import pandas as pd

from safeloader import DataLoader, SafeLoaderWarning


class Prompts:
    def __len__(self):
        return 1

    def __getitem__(self, i):
        return pd.Series([1 / 3]).to_string(index=False)


if __name__ == "__main__":
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        with pd.option_context("display.precision", 2):
            (got,) = next(iter(DataLoader(Prompts(), num_workers=1)))
    told = any(
        w.category is SafeLoaderWarning and "pd.option_context" in str(w.message) for w in seen
    )
    assert got == "0.33" or told, f"no warning, and got {got}; fork gives 0.33"
    print("OK")
