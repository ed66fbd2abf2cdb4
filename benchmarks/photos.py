"""Epochs over JPEGs that the dataset caches once decoded, beside torch's fork loader.

The dataset is the same for every loader, and only its cache differs. Each loader runs in a process
of its own. A round is five epochs from an empty cache, and the median round counts. safeloader's
workers are started beforehand. What filling the cache costs is small beside the machine's drift, so
it is measured apart: first epochs with and without a cache take turns in one process.

Memory is read late in each epoch of one more round, which is not timed. It is the PSS of the
process tree without shared memory, plus the growth of the machine's shared memory: PSS would miss
the pages of a cache that no process has mapped just then. Needs Linux and Pillow.
"""

import functools
import io
import statistics
import time
import zlib
from typing import Any

import numpy as np
import torch
from PIL import Image

from benchmarks import common
from benchmarks.common import Ratio, Seconds, Verdict
from benchmarks.workloads import jpeg_files

COUNT, SIDE, CROP, EPOCHS, BATCH_SIZE = 1024, 256, 224, 5, 32
CASES = {
    "shared": "safeloader, SharedCache",
    "uncached": "safeloader, no cache",
    "fork": "fork, dict",
    "persistent": "fork with persistent workers, dict",
}


class Photos:
    def __init__(self, cache: Any) -> None:
        self.cache, self.files = cache, jpeg_files()

    def __len__(self) -> int:
        return COUNT

    def decode(self, index: int) -> np.ndarray:
        image = Image.open(io.BytesIO(self.files[index % 16]))
        return np.array(image.resize((SIDE, SIDE), Image.BILINEAR))

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        if self.cache is not None and index not in self.cache:
            self.cache[index] = self.decode(index)
        pixels = self.decode(index) if self.cache is None else self.cache[index]
        top, left = torch.randint(SIDE - CROP, (2,)).tolist()
        return torch.from_numpy(pixels[top : top + CROP, left : left + CROP]), index


def new_loader(name: str) -> Any:
    if name in ("shared", "uncached"):
        import safeloader

        kind, cache = safeloader.DataLoader, safeloader.SharedCache() if name == "shared" else None
    else:
        options = {"multiprocessing_context": "fork", "persistent_workers": name == "persistent"}
        kind, cache = functools.partial(torch.utils.data.DataLoader, **options), {}
    generator = torch.Generator().manual_seed(0)
    return kind(Photos(cache), BATCH_SIZE, shuffle=True, num_workers=2, generator=generator)


def memory() -> int:
    return common.memory("Pss_(?:Anon|File)") + common.proc_bytes("meminfo", "Shmem")


def watched_round(name: str) -> dict[str, Any]:
    """The peak memory, a checksum of the batches, and the copies of each image in a SharedCache."""
    before = common.proc_bytes("meminfo", "Shmem")
    loader, peak, checksum = new_loader(name), 0, 0
    for _ in range(EPOCHS):
        for number, (pixels, _) in enumerate(loader):
            checksum = zlib.crc32(pixels.numpy().tobytes(), checksum)
            if number == len(loader) - 2:
                peak = max(peak, memory() - before)
    copies = getattr(loader.dataset.cache, "nbytes", 0) / (COUNT * SIDE * SIDE * 3)
    return {"peak_bytes": peak, "checksum": checksum, "copies": copies}


def timed_epoch(loader: Any) -> float:
    began = time.perf_counter()
    for pixels, _ in loader:
        pixels[:, ::16, ::16].sum()
    return time.perf_counter() - began


def timed_round(name: str) -> dict[str, float]:
    """The seconds of the first epoch, and the mean of the later ones."""
    loader = new_loader(name)
    first, *later = (timed_epoch(loader) for _ in range(EPOCHS))
    return {"first": first, "later": statistics.mean(later)}


def filling_ratio() -> float:
    """The time of an epoch that fills a SharedCache, over that of an epoch with no cache."""
    return timed_epoch(new_loader("shared")) / timed_epoch(new_loader("uncached"))


def measure(name: str, rounds: int) -> dict[str, Any]:
    torch.set_num_threads(1)
    figures = watched_round(name) | common.repeat(functools.partial(timed_round, name), rounds)
    if name == "shared":
        figures["filling"] = common.repeat(filling_ratio, 3 * rounds)
    return figures


def run(cases: list[str], rounds: int = 3) -> common.Rows:
    seen = {}
    for name in CASES:
        if name in ("shared", "fork", *cases):  # the targets need these two
            common.note(f"Running {CASES[name]}")
            seen[name] = common.in_fresh_process(measure, name, rounds)
    ours, fork = seen["shared"], seen["fork"]
    for name, figures in seen.items():
        row = {
            "loader": CASES[name],
            "first epoch": Seconds(figures["first"]),
            "later epochs": Seconds(figures["later"]),
            "their speed over fork's": Ratio(fork["later"] / figures["later"]),
            "peak memory": common.Bytes(figures["peak_bytes"]),
        }
        yield f"{COUNT:,} JPEGs, 2 workers", row
    speed, filling = Ratio(fork["later"] / ours["later"]), Ratio(ours["filling"])
    same, copies = ours["checksum"] == fork["checksum"], ours["copies"]
    for what, measured, verdict in [
        ("The batches", "fork's" if same else "different", Verdict("fork's", same)),
        ("Speed of later epochs, over fork's", speed, common.at_least(speed, 10)),
        ("Time of the first epoch, over no cache", filling, common.at_most(filling, 1.15)),
        ("Copies of each image", round(copies, 2), Verdict("1 to 1.1", 1 <= copies <= 1.1)),
    ]:
        yield "With a SharedCache", {"what": what, "measured": measured, "target": verdict}
