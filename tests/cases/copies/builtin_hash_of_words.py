"""Under `safeloader run`, hash() gives a word one id in the main process and in workers, as it does under fork."""

import os
import subprocess
import sys
from pathlib import Path

TRAIN = """
import torch

def encode(text):
    return [hash(word) % 50_000 for word in text.split()]

if __name__ == "__main__":
    loader = torch.utils.data.DataLoader(["the cat sat"], batch_size=None, collate_fn=encode, num_workers=1)
    assert list(loader) == [encode("the cat sat")], "the worker has other ids"
"""

if __name__ == "__main__":
    Path("train.py").write_text(TRAIN)
    unseeded = {name: value for name, value in os.environ.items() if name != "PYTHONHASHSEED"}
    done = subprocess.run(
        [sys.executable, "-m", "safeloader", "run", "train.py"],
        env=unseeded,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-300:]
    print("OK")
