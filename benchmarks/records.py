"""What datasets of many records cost, beside torch's fork loader in the same run.

    python benchmarks/records.py [--scale 0.1]

Needs Linux and the `bench` extra. The loaders take turns, and the median round counts.
"""

import argparse
import os
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import psutil
import torch
from torch.utils import data

import safeloader

WORKERS, BATCH_SIZE, TOKENS = 2, 32, 128
ROWS, PATHS = 20_000, 1_300_000

Row = tuple[str, str, float, float]  # the case, what was measured, the figure, and its limit


class Records:
    def __init__(self, records: Any) -> None:
        self.records = records

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: int) -> Any:
        return self.records[index]


def ours(dataset: Records, batch_size: int = BATCH_SIZE, **options: Any) -> Any:
    return safeloader.DataLoader(dataset, batch_size, num_workers=WORKERS, **options)


def fork(dataset: Records) -> Any:
    return data.DataLoader(dataset, BATCH_SIZE, num_workers=WORKERS, multiprocessing_context="fork")


def medians(rounds: int, *runs: Callable[[], float]) -> list[float]:
    """The median seconds of each run, after one round that starts the workers."""
    times = [[run() for run in runs] for _ in range(rounds + 1)]
    return [statistics.median(column) for column in zip(*times[1:], strict=True)]


def timed(action: Callable[[], object]) -> Callable[[], float]:
    def run() -> float:
        start = time.perf_counter()
        _kept = action()  # dropping it is not timed
        return time.perf_counter() - start

    return run


def epoch(loader: Any) -> Callable[[], float]:
    return timed(lambda: sum(1 for _ in loader))


def first_batches(loader: Any) -> Callable[[], float]:
    def start() -> object:
        batches = iter(loader)
        return batches, [next(batches) for _ in range(WORKERS)]

    return timed(start)


def ratio(case: str, seconds: float, other: float, limit: float) -> Row:
    return case, f"{seconds:.3f} s against {other:.3f} s", seconds / other, limit


def tokenised(count: int, make: Callable[[torch.Tensor], Any] = torch.clone) -> Records:
    names = "input_ids", "attention_mask", "labels"
    tokens = torch.randint(30_000, (TOKENS,))
    return Records([{name: make(tokens) for name in names} for _ in range(count)])


def small_tensors(scale: float) -> Iterator[Row]:
    count = int(ROWS * scale)
    rows = tokenised(count)
    with ours(rows) as loader:
        later, forked, building = medians(
            3, epoch(loader), epoch(fork(rows)), timed(lambda: ours(rows))
        )
        yield ratio(
            f"Later epoch, {count:,} rows of three tensors, over fork's", later, forked, 2.5
        )
        yield ratio("Building the loader, over fork's epoch", building, forked, 1)
        rows.records = tokenised(count, lambda tokens: tokens.numpy().copy()).records
        yield ratio(
            "Later epoch, arrays, over fork's", *medians(2, epoch(loader), epoch(fork(rows))), 2.5
        )
        costs = []
        for size in (count // 4, count // 4 * 10):
            rows.records = tokenised(size).records
            costs += medians(2, epoch(loader))
        yield ratio(f"Later epoch, {count // 4 * 10:,} rows over {count // 4:,}", *costs[::-1], 12)


def private_bytes(_batch: object) -> tuple[int, int]:
    return os.getpid(), psutil.Process().memory_full_info().uss


def shared_list(scale: float) -> Iterator[Row]:
    count = int(PATHS * scale)
    paths = [
        f"/datasets/imagenet/train/n{n % 1000:08}/n{n % 1000:08}_{n}.JPEG" for n in range(count)
    ]
    shared = safeloader.SharedList(paths)
    dataset = Records(shared)
    with ours(dataset) as loader:
        times = medians(7, first_batches(loader), first_batches(fork(Records(paths))))
        yield ratio(f"First batches, SharedList of {count:,} paths, over fork's", *times, 1)
        used = []
        for dataset.records in (paths[:4096], shared):
            used.append(dict(ours(dataset, 2048, collate_fn=private_bytes)))
        added = (max(used[1].values()) - min(used[0].values())) / 1e6
        yield "Megabytes that a worker adds to read all of them", "private memory", added, 10


def main() -> int:
    parser = argparse.ArgumentParser(description="What datasets of many records cost.")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies every size")
    scale = parser.parse_args().scale
    warnings.filterwarnings("ignore", "Sending the dataset")
    print("| Case | Measured | Figure | At most | Met |\n| --- | --- | --- | --- | --- |")
    verdicts = []
    for measure in (shared_list, small_tensors):
        for case, measured, figure, limit in measure(scale):
            verdicts.append(figure <= limit)
            met = "yes" if verdicts[-1] else "no"
            print(f"| {case} | {measured} | {figure:.2f} | {limit} | {met} |", flush=True)
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
