"""Two ranks over cached JPEGs, beside torch's fork loader.

The ranks are started by torch.multiprocessing.spawn, and each has one worker. The dataset is that
of `photos`, under a DistributedSampler, so each rank gets other images in each epoch. A round is
two epochs from an empty cache. An epoch is timed from a barrier to a barrier, the loaders take
turns, and the median round counts. An untimed round starts safeloader's workers first.

The copies of each image are the shared memory that the machine gets back when both ranks clear
their caches, over the size of the decoded images. Needs Linux and Pillow.
"""

import functools
import os
import tempfile
import zlib
from pathlib import Path
from typing import Any

import torch
from torch import distributed
from torch.utils import data

import safeloader
from benchmarks import common
from benchmarks.common import Ratio, Seconds, Verdict
from benchmarks.photos import BATCH_SIZE, COUNT, SIDE, Photos

RANKS = 2
CASES = {
    "named": "safeloader, SharedCache with a name",
    "unnamed": "safeloader, SharedCache without",
    "fork": "fork, dict",
    "persistent": "fork with persistent workers, dict",
}


def new_loader(name: str) -> Any:
    if name in ("named", "unnamed"):
        kind = safeloader.DataLoader
        cache = safeloader.SharedCache(name="photos" if name == "named" else None)
    else:
        options = {"multiprocessing_context": "fork", "persistent_workers": name == "persistent"}
        kind, cache = functools.partial(data.DataLoader, **options), {}
    dataset, generator = Photos(cache), torch.Generator().manual_seed(0)
    sampler = data.DistributedSampler(dataset)
    return kind(dataset, BATCH_SIZE, sampler=sampler, num_workers=1, generator=generator)


def over_ranks(number: int) -> int:
    """Add a number up over the ranks. This is also a barrier."""
    total = torch.tensor(number)
    distributed.all_reduce(total)
    return int(total)


def one_round(name: str) -> dict[str, float]:
    loader, checksum, figures = new_loader(name), 0, {}

    def epoch() -> None:
        nonlocal checksum
        for pixels, _ in loader:
            checksum = zlib.crc32(pixels[:, ::16, ::16].numpy().tobytes(), checksum)
        distributed.barrier()

    for number, key in enumerate(("first", "second")):
        loader.sampler.set_epoch(number)
        distributed.barrier()
        figures[key] = common.timed(epoch)
    figures["checksum"] = over_ranks(checksum)
    if isinstance(loader, safeloader.DataLoader):
        figures["misses"] = over_ranks(loader.stats().cache_misses)
        held = common.proc_bytes("meminfo", "Shmem")
        distributed.barrier()
        loader.dataset.cache.clear()
        distributed.barrier()
        figures["copies"] = (held - common.proc_bytes("meminfo", "Shmem")) / (COUNT * SIDE**2 * 3)
    return figures


def rank(number: int, folder: Path, names: list[str], rounds: int) -> None:
    torch.set_num_threads(1)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    store = (folder / "store").as_uri()
    distributed.init_process_group("gloo", store, rank=number, world_size=RANKS)
    one_round("named")
    seen = common.take_turns({name: functools.partial(one_round, name) for name in names}, rounds)
    if number == 0:
        torch.save(seen, folder / "figures")
    distributed.destroy_process_group()


def run(cases: list[str], rounds: int = 3) -> common.Rows:
    names = [name for name in CASES if name in ("named", "fork", *cases)]  # the targets need these
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(rank, (Path(folder), names, rounds), RANKS)
        seen = torch.load(Path(folder, "figures"), weights_only=False)
    ours, fork = seen["named"], seen["fork"]
    for name, figures in seen.items():
        row = {
            "loader": CASES[name],
            "first epoch": Seconds(figures["first"]),
            "second epoch": Seconds(figures["second"]),
            "its speed over fork's": Ratio(fork["second"] / figures["second"]),
        }
        if "misses" in figures:
            row |= {"its misses": int(figures["misses"]), "copies": round(figures["copies"], 2)}
        yield f"{COUNT:,} JPEGs, {RANKS} ranks of 1 worker", row
    speed, same = Ratio(fork["second"] / ours["second"]), ours["checksum"] == fork["checksum"]
    misses, copies = int(ours["misses"]), round(ours["copies"], 2)
    for what, measured, verdict in [
        ("The batches", "fork's" if same else "different", Verdict("fork's", same)),
        ("Misses in the second epoch", misses, Verdict("none", misses == 0)),
        ("Copies of each image", copies, Verdict("0.9 to 1.1", 0.9 <= copies <= 1.1)),
        ("Speed of the second epoch, over fork's", speed, common.at_least(speed, 5)),
    ]:
        yield "With a name", {"what": what, "measured": measured, "target": verdict}
