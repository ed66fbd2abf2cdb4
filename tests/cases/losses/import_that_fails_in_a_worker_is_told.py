"""A module's top level fails when it runs a second time, before it sets up a library. Workers must
give fork's batches, or the user must be told which module's import failed."""

import importlib
import sys
import tempfile
import warnings
from pathlib import Path

from safeloader import DataLoader

MODULE = """
import calendar, os
os.mkdir(os.path.join(os.path.dirname(__file__), "output"))
calendar.setfirstweekday(6)

class Weeks:
    def __len__(self): return 1
    def __getitem__(self, index): return calendar.monthcalendar(2020, 1)[0]
"""

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        Path(folder, "week_data.py").write_text(MODULE)
        sys.path.insert(0, folder)
        weeks = importlib.import_module("week_data").Weeks()
        batches = list(DataLoader(weeks, batch_size=None, num_workers=1))
    assert batches == [weeks[0]] or any("week_data" in str(x.message) for x in told), (
        batches,
        weeks[0],
    )
    print("OK")
