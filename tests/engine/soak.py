"""The programs of test_soak.py: `python soak.py killed|cramped EPOCHS BATCHES KILLS`."""

import contextlib
import itertools
import multiprocessing
import os
import random
import re
import sys
import warnings
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import torch

import safeloader

BATCH_SIZE, WORKERS = 8, 2
SLACK = {"descriptors": 2, "megabytes": 20}  # by which a figure may grow and count as flat
SHARES_IMPORTS = os.environ["SAFELOADER_SHARE_IMPORTS"] == "1"


class Noise:
    """Each batch fills a slot, and depends on all three global generators."""

    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return index, torch.rand(2048), random.random() + np.random.rand()


class Table(Noise):
    """Small batches, from an array that workers share and a file that each opens on first use."""

    def __init__(self, length):
        super().__init__(length)
        self.rows, self.file = np.arange(2**20, dtype=np.float32).reshape(-1, 16), None

    def __getitem__(self, index):
        self.file = self.file or open(__file__, "rb")
        byte = os.pread(self.file.fileno(), 1, index % 1000)[0]
        return index, self.rows[index % len(self.rows)] * random.random(), byte


class Images(Noise):
    """A batch of 64 takes 38 MB."""

    def __init__(self, length):
        super().__init__(length)
        self.images = torch.rand(16, 3, 224, 224)

    def __getitem__(self, index):
        return self.images[index % 16] * 0.5, index


class Epoch(NamedTuple):
    checksum: int
    restarts: int
    pids: frozenset[int]
    held: dict[tuple[str, str], float]  # by process and figure


def workers():
    found = []
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):  # it has just ended
            if "--multiprocessing-fork" in child.cmdline():  # a zombie has no command line
                found.append(child)
    # Workers that have outlived their importer are no longer among this process's descendants.
    orphans = {child.pid for child in multiprocessing.active_children()} - {x.pid for x in found}
    for pid in orphans:
        with contextlib.suppress(psutil.Error):
            found.append(psutil.Process(pid))
    return found


def own_bytes(pid):
    """A process's PSS, less its share of files, which grows whenever another process ends."""
    text = Path(f"/proc/{pid}/smaps_rollup").read_text()
    sizes = {name: int(size) for name, size in re.findall(r"^(Pss\w*):\s*(\d+)", text, re.M)}
    return (sizes.get("Pss", 0) - sizes.get("Pss_File", 0)) << 10


def held(processes):
    figures = {}
    for name, group in processes.items():
        figures[name, "descriptors"] = figures[name, "megabytes"] = 0
        for each in group:
            # It may have been killed at the epoch's last batch.
            with contextlib.suppress(psutil.Error, OSError):
                figures[name, "descriptors"] += each.num_fds()
                figures[name, "megabytes"] += own_bytes(each.pid) / 1e6
    return figures


def soak(count, batches, kills, max_restarts):
    """Run `count` epochs, and kill a worker after each batch whose number is in `kills`."""
    chooser, step, epochs = random.Random(1), itertools.count(), []
    generator = torch.Generator().manual_seed(0)
    arguments = {"num_workers": WORKERS, "max_restarts": max_restarts, "generator": generator}
    for kind in itertools.islice(itertools.cycle((Noise, Table)), count):
        dataset = kind(batches * BATCH_SIZE)
        loader = safeloader.DataLoader(dataset, BATCH_SIZE, shuffle=True, **arguments)
        checksum, seen = 0, []
        for batch in loader:
            for tensor in batch:
                checksum = zlib.crc32(tensor.numpy(), checksum)
            seen += batch[0].tolist()
            if next(step) in kills and (living := workers()):
                with contextlib.suppress(psutil.NoSuchProcess):
                    chooser.choice(living).kill()
        assert sorted(seen) == list(range(len(dataset))), "a sample was lost or repeated"
        processes = {"trainer": [psutil.Process()], "workers": workers()}
        pids = frozenset(worker.pid for worker in processes["workers"])
        epochs.append(Epoch(checksum, loader.stats().restarts, pids, held(processes)))
    return epochs


def assert_flat(epochs, process):
    """Compare the medians of the first and the last tenth, which hold both datasets alike."""
    tenth = 2 * max(1, len(epochs) // 20)
    for figure, slack in SLACK.items():
        values = [epoch.held[process, figure] for epoch in epochs]
        first, last = np.median(values[:tenth]), np.median(values[-tenth:])
        print(f"{process}: from {first:.0f} {figure} to {last:.0f}")
        assert last - first <= slack, f"the {figure} of the {process} grew"


def killed(epochs, batches, kills):
    calm = soak(epochs, batches, set(), kills)
    moments = set(random.Random(0).sample(range(epochs * batches), kills))
    disturbed = soak(epochs, batches, moments, kills)
    assert [epoch.checksum for epoch in disturbed] == [epoch.checksum for epoch in calm]
    assert sum(epoch.restarts for epoch in disturbed), "no kill disturbed an epoch"
    started = frozenset().union(*(epoch.pids for epoch in calm))
    assert len(started) == WORKERS + SHARES_IMPORTS, "undisturbed workers were replaced"
    assert_flat(calm, "trainer")
    assert_flat(disturbed, "trainer")
    # A killed worker's successor starts afresh, so only undisturbed workers can show a leak.
    assert_flat(calm, "workers")


def cramped(epochs, batches, kills):
    images = Images(64 * min(batches, 200))
    with safeloader.DataLoader(images, 64, num_workers=4) as loader:
        intact = [pixels[-1].equal(images[int(indices[-1])][0]) for pixels, indices in loader]
    assert intact == [True] * len(loader)


if __name__ == "__main__":
    warnings.simplefilter("ignore", safeloader.SafeLoaderWarning)
    {"killed": killed, "cramped": cramped}[sys.argv[1]](*map(int, sys.argv[2:]))
    print("OK")
