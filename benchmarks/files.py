"""Round trip of one large tensor: time and peak memory of safeloader's load and save, and torch's.

    python benchmarks/files.py [--frames 800] [--repeats 3] [--folder DIR]

The default is 800x3x480x640 floats, 2.9 GB, which crosses the 2 GiB mark. Each measurement has a
process of its own. The file is in the page cache, so the disk hides none of the checksum's cost.
Needs Linux or macOS.
"""

import argparse
import resource
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import torch

import safeloader

FRAME = (3, 480, 640)
LIBRARIES = {"torch": torch, "safeloader": safeloader}


def frame(index: int) -> torch.Tensor:
    return torch.rand(FRAME, generator=torch.Generator().manual_seed(index))


def peak_bytes() -> int:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def time_save(library: str, path: Path, frames: int) -> tuple[float, int]:
    save = LIBRARIES[library].save
    video = torch.empty(frames, *FRAME)
    for index in range(frames):
        video[index] = frame(index)
    start = time.perf_counter()
    save(video, path)
    return time.perf_counter() - start, peak_bytes()


def time_load(library: str, path: Path, frames: int) -> tuple[float, int]:
    load = LIBRARIES[library].load
    start = time.perf_counter()
    video = load(path)
    result = time.perf_counter() - start, peak_bytes()
    if len(video) != frames or not all(video[i].equal(frame(i)) for i in range(frames)):
        raise AssertionError(f"{library}.load returned wrong values")
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--frames", type=int, default=800)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--folder", help="where to write the file; by default a temporary one")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        path = Path(folder, "video.pt")
        print(f"torch {torch.__version__}, {options.frames}x3x480x640 floats, medians")
        for verb, measure in (("save", time_save), ("load", time_load)):
            runs = {library: [] for library in LIBRARIES}
            for library in list(LIBRARIES) * options.repeats:
                with ProcessPoolExecutor(1, get_context("spawn")) as process:
                    job = process.submit(measure, library, path, options.frames)
                    runs[library].append(job.result())
            report(verb, runs)
    print("safeloader.save waits for the disk and torch.save does not. Every value was right.")


def report(verb: str, runs: dict[str, list[tuple[float, int]]]) -> None:
    medians = {
        library: [statistics.median(column) for column in zip(*rows, strict=True)]
        for library, rows in runs.items()
    }
    base_seconds, base_peak = medians["torch"]
    for library, (seconds, peak) in medians.items():
        print(
            f"{library + '.' + verb:16} {seconds:6.2f} s ({seconds / base_seconds:.2f}x)"
            f"   peak {peak / 1e9:5.2f} GB ({peak / base_peak:.2f}x)"
        )


if __name__ == "__main__":
    main()
