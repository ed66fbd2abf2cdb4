"""Round trip of one large tensor: time and peak memory of safeloader's load and save, and torch's.

    python benchmarks/files.py [--frames 800] [--repeats 3] [--folder DIR] [--json FILE]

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

import reporting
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
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures there")
    options = parser.parse_args()

    rows = []
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        path = Path(folder, "video.pt")
        for verb, measure in (("save", time_save), ("load", time_load)):
            runs = {library: [] for library in LIBRARIES}
            for library in list(LIBRARIES) * options.repeats:
                with ProcessPoolExecutor(1, get_context("spawn")) as process:
                    job = process.submit(measure, library, path, options.frames)
                    runs[library].append(job.result())
            rows.append({"verb": verb, **{name: medians(x) for name, x in runs.items()}})
    report(rows, f"{options.frames}x3x480x640 floats, in the median of {options.repeats}")
    reporting.save(options.json, {"machine": reporting.machine(), "files": rows})


def medians(runs: list[tuple[float, int]]) -> dict[str, float]:
    seconds, peak = map(statistics.median, zip(*runs, strict=True))
    return {"seconds": seconds, "peak_bytes": peak}


def report(rows: reporting.Rows, title: str) -> None:
    lines = []
    for row in rows:
        seconds = [row[library]["seconds"] for library in LIBRARIES]
        peaks = [f"{row[library]['peak_bytes'] / 1e9:.2f} GB" for library in LIBRARIES]
        times = [f"{each:.2f} s" for each in seconds]
        lines.append([row["verb"], *times, f"{seconds[1] / seconds[0]:.2f}x", *peaks])
    headings = ["", *LIBRARIES, "ratio", *(f"peak memory, {library}" for library in LIBRARIES)]
    reporting.print_table(title, headings, lines)
    print("\nsafeloader.save waits for the disk and torch.save does not. Every value was right.")


if __name__ == "__main__":
    main()
