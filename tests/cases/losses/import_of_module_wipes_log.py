"""Must work, or stop before any harm: a helper module opens the run's log with mode="w" as it is
imported. Workers must not wipe what the run has logged."""

import subprocess
import sys
import tempfile
from pathlib import Path

FILES = {
    "logs.py": """
import logging
handler = logging.FileHandler("train.log", mode="w")
log = logging.getLogger("run")
log.addHandler(handler)
log.setLevel(logging.INFO)
""",
    "train.py": """
LOADER_IMPORT
from logs import log
if __name__ == "__main__":
    log.info("seed=7 lr=0.01")
    list(DataLoader(range(4), num_workers=1))
    log.info("epoch 0 done")
""",
}


def outcome(folder):
    return (folder / "train.log").read_bytes()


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

assert expected == b"seed=7 lr=0.01\nepoch 0 done\n", expected
if done.returncode:
    assert "logs.py:3" in done.stderr, done.stderr
    expected = b"seed=7 lr=0.01\n"
assert got == expected, f"the log is {got}; exit {done.returncode}, stderr {done.stderr!r}"
print("OK")
