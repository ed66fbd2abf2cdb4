"""What a million small entries cost in a SharedCache, in time and in each worker's own memory.

Two workers fill a cache with integer keys in a shuffled order, and then read every key in a second
epoch. Times are the workers' CPU time for each entry, and include the growth of the index. They
count as flat if the whole number of entries costs at most 1.5 times as much for each as a tenth of
it does. A worker's own memory is its anonymous memory. Needs Linux.
"""

import os
import time

import numpy as np

import safeloader
from benchmarks import common
from benchmarks.common import Bytes, Ratio, Seconds

CASES = ["integers"]
ENTRIES, CHUNK, FLAT, MOST_BYTES = 1_000_000, 5_000, 1.5, 150
FILL, READ, OWN = "miss, set and read", "hit and read", "a worker's own memory"


class Chunks:
    """Each sample looks up a chunk of the keys, and says what that cost."""

    def __init__(self, entries: int) -> None:
        self.cache = safeloader.SharedCache()
        self.keys = np.random.default_rng(0).permutation(entries).reshape(-1, CHUNK)

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, index: int) -> tuple[int, float, int]:
        cache, keys, began = self.cache, self.keys[index].tolist(), time.process_time()
        for key in keys:
            if key not in cache:
                cache[key] = key + 1
            assert cache[key] == key + 1
        return os.getpid(), time.process_time() - began, common.memory("RssAnon")


def measure(entries: int) -> common.Row:
    dataset = Chunks(entries)
    loader = safeloader.DataLoader(dataset, None, num_workers=2)
    epochs = [list(loader), list(loader)]
    assert len(dataset.cache) == loader.stats().cache_hits == entries
    filling, reading = (sum(seconds for _, seconds, _ in epoch) for epoch in epochs)
    sizes: dict[int, list[int]] = {}
    for pid, _, size in epochs[0] + epochs[1]:
        sizes.setdefault(pid, []).append(size)
    return {
        "entries": entries,
        FILL: Seconds(filling / entries),
        READ: Seconds(reading / entries),
        OWN: Bytes(max(max(seen) - seen[0] for seen in sizes.values()) / entries),
        "shared memory": Bytes(dataset.cache.nbytes / entries),
    }


def run(cases: list[str], scale: float = 1.0) -> common.Rows:
    tenth = CHUNK * max(1, round(ENTRIES * scale / 10 / CHUNK))
    few, _, many = rows = [measure(count) for count in (tenth, 3 * tenth, 10 * tenth)]
    yield from (("For each entry", row) for row in rows)
    for what, figure, limit in [
        ("Time to fill, over that for a tenth of the entries", Ratio(many[FILL] / few[FILL]), FLAT),
        ("Time to read, over that for a tenth of the entries", Ratio(many[READ] / few[READ]), FLAT),
        ("A worker's own memory", many[OWN], MOST_BYTES),
    ]:
        row = {"for each entry": what, "measured": figure, "target": common.at_most(figure, limit)}
        yield "Targets", row
