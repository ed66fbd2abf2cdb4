"""What the trainer's state adds to a later epoch, with 4 workers, beside fork.

Each case is a script that runs epochs of 16 cheap batches under both loaders in turn. "project" has
a copy of timm's source tree beside the script, so that all of its modules are the user's code.
"unread" has a gigabyte of features and a model in globals that no worker code reads. Needs Linux
and timm.
"""

import importlib.util
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import common
from benchmarks.common import Seconds

TARGET_SECONDS = 0.25  # the most that a large project may add
SCRIPT = """
import json, statistics, sys, time
import numpy as np, torch, safeloader
import timm

class Rows:
    def __len__(self):
        return 512

    def __getitem__(self, index):
        return torch.full((32,), index + epoch) * timm.data.IMAGENET_DEFAULT_MEAN[0]

if __name__ == "__main__":
    if sys.argv[1] == "unread":
        features, model = np.ones(1 << 27), timm.create_model("resnet50")
    epoch, seconds = 0, {"safeloader": [], "fork": []}
    forking = {"num_workers": 4, "multiprocessing_context": "fork"}
    loaders = {
        "safeloader": safeloader.DataLoader(Rows(), 32, num_workers=4),
        "fork": torch.utils.data.DataLoader(Rows(), 32, **forking),
    }
    for epoch in range(2 + int(sys.argv[2])):
        for name, loader in loaders.items():
            time.sleep(0.2)
            began = time.perf_counter()
            assert len(list(loader)) == 16
            seconds[name].append(time.perf_counter() - began)
    print(json.dumps({name: statistics.median(each[2:]) for name, each in seconds.items()}))
"""
CASES = {
    "library": "timm is installed",
    "project": "timm's source is beside the script",
    "unread": "timm is installed, and globals hold 1 GiB and a model",
}


def measure(case: str, rounds: int) -> dict[str, float]:
    """The median seconds of a later epoch under each loader."""
    with tempfile.TemporaryDirectory() as folder:
        if case == "project":
            installed = Path(importlib.util.find_spec("timm").origin).parent
            shutil.copytree(installed, Path(folder, "timm"))
        Path(folder, "train.py").write_text(SCRIPT)
        command = [sys.executable, "-W", "ignore", "train.py", case, str(rounds)]
        return json.loads(subprocess.check_output(command, cwd=folder))


def run(cases: list[str], rounds: int = 9) -> common.Rows:
    library = measure("library", rounds)  # what the other cases add to
    for case in dict.fromkeys(["library", *cases]):
        seconds = library if case == "library" else measure(case, rounds)
        ours, added = Seconds(seconds["safeloader"]), seconds["safeloader"] - library["safeloader"]
        row = {"case": CASES[case], **common.compared(ours, seconds["fork"], None)}
        row |= {"target": common.at_most(Seconds(added), TARGET_SECONDS), "added": Seconds(added)}
        yield "A later epoch. The target is for the time that is added to the first row's", row
