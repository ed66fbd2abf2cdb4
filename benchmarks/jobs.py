"""Whole training jobs, from the start of their process to its exit, beside torch's loaders.

Each job has 2 workers. Memory is the peak PSS of its process tree, read twice a second. The target
is fork's time plus one `import torch`, and less than spawn's. "shared" is the unchanged job under
`safeloader run --share-imports`, whose target is a multiple of fork's time. The photos job caches
its decoded images, and its target is half of fork's time.

safeloader, shared and fork always run. Of torch's other loaders:
- spawn is the default on Windows and macOS. It is far behind and slow to measure, so it runs once.
- forkserver is the default on Linux from Python 3.14. Run this part under 3.14 for that figure,
  since older fork servers import the script again in every worker.
- persistent is fork with persistent workers, which keep their cache. Only the photos job has it.

Needs Linux and the `demo` dependency group. The text job also needs transformers and accelerate,
and downloads DistilBERT once.
"""

import functools
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import common
from benchmarks.common import Bytes, Ratio, Seconds

PROGRAMS = Path(__file__).parent / "programs"
OURS, SHARED = "safeloader", "shared"
LOADERS = (OURS, SHARED, "fork", "persistent", "forkserver", "spawn")
SAMPLING_SECONDS = 0.5
IMPORT_TORCH = "import time; t = time.perf_counter(); import torch; print(time.perf_counter() - t)"
DOWNLOAD = """
import huggingface_hub
files = ["config.json", "model.safetensors", "tokenizer*", "vocab.txt"]
huggingface_hub.snapshot_download("distilbert/distilbert-base-uncased", allow_patterns=files)
"""


class Job(NamedTuple):
    title: str
    needs: tuple[str, ...] = ("sklearn", "torchvision")
    speed_up: float | None = None  # over fork, if the target is that and not the usual one
    shared_target: float = 1.1  # the most of fork's time that it may take with shared imports


CASES = {
    "demo": Job("The demo, five epochs"),
    "folds": Job("Five-fold validation", shared_target=1.0),
    "sweep": Job("A sweep of six trials", shared_target=1.0),
    "photos": Job("Ten epochs over cached JPEGs", ("PIL",), speed_up=2),
    "text": Job("DistilBERT's head, with the Trainer", ("transformers", "accelerate")),
}


def command(job: str, loader: str) -> list[Any]:
    """The arguments for Python."""
    if job == "photos":  # its script names SharedCache, so it chooses its loader itself
        options = ["-m", "safeloader", "run", "--share-imports"] if loader == SHARED else []
        return [*options, PROGRAMS / "cached_photos.py", OURS if loader == SHARED else loader]
    script = [PROGRAMS / "reviews.py"] if job == "text" else [PROGRAMS / "digits.py", job]
    if loader == SHARED:
        return ["-m", "safeloader", "run", "--share-imports", *script]
    if loader == OURS and job == "text":
        return ["-m", "safeloader", "run", *script]
    return [*script, loader]


def python(source: str) -> str:
    return subprocess.check_output([sys.executable, "-c", source], text=True)


def measure(job: str, loader: str) -> dict[str, float]:
    """Run a job once. Returns its time, its peak memory, and the loss that it printed last."""
    common.note(f"Running {job} with {loader}")
    arguments, ended, sizes = [sys.executable, *command(job, loader)], threading.Event(), [0]

    def watch() -> None:
        while not ended.wait(SAMPLING_SECONDS):
            sizes.append(common.memory(pid=process.pid))

    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        began = time.perf_counter()
        with subprocess.Popen(arguments, stdout=output, stderr=errors) as process:
            threading.Thread(target=watch, daemon=True).start()
        seconds = time.perf_counter() - began
        ended.set()
        output.seek(0), errors.seek(0)
        if process.returncode:
            raise RuntimeError(f"{job} failed with {loader}:\n{errors.read()}")
        return {"seconds": seconds, "bytes": max(sizes), "loss": float(output.read().split()[-1])}


def verdicts(job: Job, seconds: dict[str, float], import_torch: float) -> dict[str, Any]:
    """Judge safeloader's time and that with shared imports."""
    fork = seconds["fork"]
    limit = fork / job.speed_up if job.speed_up else fork + import_torch
    return {
        OURS: common.at_most(Seconds(seconds[OURS]), min(limit, seconds.get("spawn", limit))),
        SHARED: common.at_most(Ratio(seconds[SHARED] / fork), job.shared_target),
    }


def run(cases: list[str], loaders: tuple[str, ...] = LOADERS, rounds: int = 1) -> common.Rows:
    import_torch = common.repeat(lambda: float(python(IMPORT_TORCH)), 3)
    title = f"Whole jobs. The usual target adds `import torch`, {import_torch:.1f} s, to fork's"
    for name in cases:
        if not common.can_run(name, *CASES[name].needs):
            continue
        if name == "text":
            python(DOWNLOAD)
        wanted = {OURS, SHARED, "fork", *loaders} - (set() if name == "photos" else {"persistent"})
        turns = {each: functools.partial(measure, name, each) for each in LOADERS if each in wanted}
        medians = common.take_turns(turns, rounds, once=["spawn"])
        seconds = {loader: figures["seconds"] for loader, figures in medians.items()}
        targets = verdicts(CASES[name], seconds, import_torch)
        for loader, figures in medians.items():
            row = {
                "job": CASES[name].title,
                "loader": loader,
                "time": Seconds(seconds[loader]),
                "over fork's": Ratio(seconds[loader] / seconds["fork"]),
                "safeloader's over it": Ratio(seconds[OURS] / seconds[loader]),
                "target": targets.get(loader),
                "peak memory": Bytes(figures["bytes"]),
                "memory over fork's": Ratio(figures["bytes"] / medians["fork"]["bytes"]),
                "final loss": round(figures["loss"], 6),
            }
            yield title, row
