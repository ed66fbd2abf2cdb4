"""Round trip of one large tensor: time and peak memory of safeloader's load and save, and torch's.

The default is 800x3x480x640 floats, 2.9 GB, which crosses the 2 GiB mark. Each measurement has a
process of its own. The file is in the page cache, so the disk hides none of the checksum's cost.
safeloader.save waits for the disk, and torch.save does not. Needs Linux.
"""

import functools
import tempfile
import time
from pathlib import Path

import torch

import safeloader
from benchmarks import common

FRAME = (3, 480, 640)
LIBRARIES = {"torch": torch, "safeloader": safeloader}


def frame(index: int) -> torch.Tensor:
    return torch.rand(FRAME, generator=torch.Generator().manual_seed(index))


def time_save(library: str, path: Path, frames: int) -> dict[str, float]:
    save = LIBRARIES[library].save
    video = torch.empty(frames, *FRAME)
    for index in range(frames):
        video[index] = frame(index)
    return {"seconds": common.timed(save, video, path), "bytes": common.memory("VmHWM")}


def time_load(library: str, path: Path, frames: int) -> dict[str, float]:
    load = LIBRARIES[library].load
    start = time.perf_counter()
    video = load(path)
    result = {"seconds": time.perf_counter() - start, "bytes": common.memory("VmHWM")}
    if len(video) != frames or not all(video[i].equal(frame(i)) for i in range(frames)):
        raise AssertionError(f"{library}.load returned wrong values")
    return result


CASES = {"save": time_save, "load": time_load}


def run(
    cases: list[str], rounds: int = 3, scale: float = 1.0, folder: str | None = None
) -> common.Rows:
    frames = max(1, round(800 * scale))
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        path = Path(scratch, "video.pt")
        for verb in CASES if "load" in cases else ["save"]:  # loading needs the saved file
            measure = functools.partial(common.in_fresh_process, CASES[verb])
            turns = {name: functools.partial(measure, name, path, frames) for name in LIBRARIES}
            theirs, ours = common.take_turns(turns, rounds).values()
            for figure, unit in ("seconds", common.Seconds), ("bytes", common.Bytes):
                cells = common.compared(unit(ours[figure]), theirs[figure], None, "torch")
                yield f"Time and peak memory for {frames}x3x480x640 floats", {"to": verb, **cells}
