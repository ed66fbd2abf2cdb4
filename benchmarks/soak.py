"""A long run with workers killed at random, and the images workload in a cramped process.

    python benchmarks/soak.py [--epochs 200] [--batches 500] [--kills 50]

The soak is run twice under one seed, the first time undisturbed, and every epoch must give the
same bytes. The cramped run has 256 descriptors and a 64 MB /dev/shm of its own, which needs Linux
and `unshare`.
"""

import argparse
import itertools
import os
import random
import subprocess
import sys
import time
import warnings
import zlib

import numpy as np
import psutil
import torch
from workloads import WORKLOADS

import safeloader

BATCH_SIZE = 8
CRAMPED = "mount -t tmpfs -o size=64m tmpfs /dev/shm && ulimit -n 256 && exec"


class Noise:
    """Each batch fills a slot, and depends on all three global generators."""

    def __init__(self, length: int) -> None:
        self.length = length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> tuple:
        return index, torch.rand(2048), random.random() + np.random.rand()


def workers() -> list[psutil.Process]:
    found = []
    for child in psutil.Process().children():
        if child.status() != psutil.STATUS_ZOMBIE and "--multiprocessing-fork" in child.cmdline():
            found.append(child)
    return found


def held() -> tuple[int, float]:
    """Descriptors and megabytes of this process and its workers."""
    tree = [psutil.Process(), *workers()]
    return sum(p.num_fds() for p in tree), sum(p.memory_full_info().pss for p in tree) / 1e6


def soak(options: argparse.Namespace, kills: set[int]) -> tuple[list[int], list[tuple], int]:
    dataset, chooser = Noise(options.batches * BATCH_SIZE), random.Random(1)
    generator, step = torch.Generator().manual_seed(0), itertools.count()
    sums, footprints, restarts = [], [], 0
    arguments = {"num_workers": 2, "max_restarts": options.kills, "generator": generator}
    with safeloader.DataLoader(dataset, BATCH_SIZE, shuffle=True, **arguments) as loader:
        for _ in range(options.epochs):
            checksum, seen = 0, []
            for batch in loader:
                for tensor in batch:
                    checksum = zlib.crc32(tensor.numpy(), checksum)
                seen += batch[0].tolist()
                if next(step) in kills:
                    chooser.choice(workers()).kill()
            if sorted(seen) != list(range(len(dataset))):
                sys.exit("A sample was lost or repeated.")
            sums.append(checksum)
            restarts += loader.stats().restarts
            footprints.append(held())
    return sums, footprints, restarts


def run_soak(options: argparse.Namespace) -> None:
    warnings.simplefilter("ignore", safeloader.SafeLoaderWarning)
    total, began = options.epochs * options.batches, time.perf_counter()
    expected, _, _ = soak(options, set())
    kills = set(random.Random(0).sample(range(total), options.kills))
    sums, footprints, restarts = soak(options, kills)
    if sums != expected:
        sys.exit("The kills changed the data.")
    print(
        f"{total} batches in {options.epochs} epochs, {len(kills)} kills, {restarts} restarts: "
        f"nothing lost, repeated or changed ({time.perf_counter() - began:.0f} s)"
    )
    tenth = max(1, options.epochs // 10)
    for name, part in (("First", footprints[:tenth]), ("Last", footprints[-tenth:])):
        descriptors, megabytes = np.median(part, axis=0)
        print(f"{name} tenth: {descriptors:.0f} descriptors, {megabytes:.0f} MB (medians)")


def run_images() -> None:
    dataset, batch_size, _ = WORKLOADS["images"][:3]
    images = dataset()
    with safeloader.DataLoader(images, batch_size, num_workers=4) as loader:
        for pixels, indices in itertools.islice(loader, 200):
            if not pixels[-1].equal(images[int(indices[-1])][0]):
                sys.exit("An image has changed.")
        room = os.statvfs("/dev/shm")
        print(
            f"{loader.stats().batches} image batches with {room.f_blocks * room.f_frsize >> 20} MB "
            f"of /dev/shm and {os.sysconf('SC_OPEN_MAX')} descriptors, "
            f"{psutil.Process().num_fds()} in use"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=200)
    parser.add_argument("--batches", type=int, default=500, help="in each epoch")
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--images", action="store_true", help="only run the images workload")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "This DataLoader will create")
    if options.images:
        return run_images()
    run_soak(options)
    namespace = ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() else [])]
    shell = ["sh", "-c", f'{CRAMPED} "$@"', "sh", sys.executable, __file__, "--images"]
    subprocess.run([*namespace, *shell], check=True)


if __name__ == "__main__":
    main()
