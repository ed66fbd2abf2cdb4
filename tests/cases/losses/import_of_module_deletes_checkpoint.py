"""Must work, or stop before any harm: config.py empties the run's folder as it is imported, and the
dataset's module imports it. A worker that starts later must not delete the run's checkpoint."""

import subprocess
import sys
import tempfile
from pathlib import Path

FILES = {
    "config.py": """
import os, shutil
SCALE, RUN = 2, "run"
shutil.rmtree(RUN, ignore_errors=True)
os.makedirs(RUN, exist_ok=True)
""",
    "data.py": """
import config
class Numbers:
    def __len__(self): return 4
    def __getitem__(self, index): return index * config.SCALE
""",
    "train.py": """
LOADER_IMPORT
import config, data
if __name__ == "__main__":
    list(DataLoader(data.Numbers(), num_workers=1))
    with open(config.RUN + "/best.pt", "w") as file:
        file.write("weights")
    print("saved")
    list(DataLoader(data.Numbers(), num_workers=2))  # the final test
""",
}


def outcome(folder):
    return sorted(path.name for path in (folder / "run").iterdir())


def run(loader_import):
    with tempfile.TemporaryDirectory() as folder:
        for name, text in FILES.items():
            Path(folder, name).write_text(text.replace("LOADER_IMPORT", loader_import))
        done = subprocess.run(
            [sys.executable, "-B", "train.py"], cwd=folder, capture_output=True, text=True
        )
        return done, outcome(Path(folder))


_, expected = run(
    'from torch.utils.data import DataLoader\nimport multiprocessing as m\nm.set_start_method("fork")'
)
done, got = run("from safeloader import DataLoader")

assert expected == ["best.pt"], expected
assert not done.returncode or "config.py:4" in done.stderr, done.stderr
assert got == expected or "saved" not in done.stdout, (
    f"run/ holds {got}; exit {done.returncode}, stderr {done.stderr!r}"
)
print("OK")
