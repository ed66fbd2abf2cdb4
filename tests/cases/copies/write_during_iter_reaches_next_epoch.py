"""If a thread sets a module's global while iter() runs, the epochs that start afterwards must see that value."""

import importlib
import random
import sys
import tempfile
import threading
from pathlib import Path

import safeloader


class Strength:
    def __len__(self):
        return 1

    def __getitem__(self, index):
        import schedule_of_run

        return schedule_of_run.STRENGTH


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "schedule_of_run.py").write_text(
            "STRENGTH = 0\nSTAGES = [{'at': n} for n in range(500)]\n"
        )
        sys.path.insert(0, folder)
        schedule = importlib.import_module("schedule_of_run")
        loader = safeloader.DataLoader(Strength(), batch_size=None, num_workers=1)
        list(loader)
        for value in range(1, 151):
            schedule.STRENGTH = -value
            writer = threading.Timer(
                random.uniform(0, 0.01), setattr, (schedule, "STRENGTH", value)
            )
            writer.start()
            list(loader)  # either value is right here
            writer.join()
            later = [list(loader) for _ in range(3)]
            assert later == [[value]] * 3, (
                f"STRENGTH is {value}, and the next three epochs gave {later}"
            )
    print("OK")
