"""What datasets of many records cost, beside torch's fork loader in the same run. Needs Linux."""

import functools
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils import data

import safeloader
from benchmarks import common
from benchmarks.common import Row

WORKERS, BATCH_SIZE, TOKENS = 2, 32, 128
ROWS, PATHS = 20_000, 1_300_000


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


def medians(rounds: int, *actions: Callable[[], object]) -> list[float]:
    """The median seconds of each action, after one round that starts the workers."""
    turns = {action: functools.partial(common.timed, action) for action in actions}
    return list(common.take_turns(turns, rounds, untimed=1).values())


def epoch(loader: Any) -> Callable[[], object]:
    return lambda: sum(1 for _ in loader)


def first_batches(loader: Any) -> Callable[[], object]:
    def start() -> object:
        batches = iter(loader)
        return batches, [next(batches) for _ in range(WORKERS)]

    return start


def row(case: str, seconds: float, other: float, limit: float, against: str = "fork") -> Row:
    return {"case": case, **common.compared(common.Seconds(seconds), other, limit, against)}


def tokenised(count: int, make: Callable[[torch.Tensor], Any] = torch.clone) -> Records:
    names = "input_ids", "attention_mask", "labels"
    tokens = torch.randint(30_000, (TOKENS,))
    return Records([{name: make(tokens) for name in names} for _ in range(count)])


def small_tensors(scale: float) -> Iterator[Row]:
    count = int(ROWS * scale)
    rows = tokenised(count)
    with ours(rows) as loader:
        later, forked, building = medians(3, epoch(loader), epoch(fork(rows)), lambda: ours(rows))
        yield row(f"Later epoch, {count:,} rows of three tensors", later, forked, 2.5)
        yield row("Building the loader", building, forked, 1, "fork's epoch")
        rows.records = tokenised(count, lambda tokens: tokens.numpy().copy()).records
        yield row("Later epoch, arrays", *medians(2, epoch(loader), epoch(fork(rows))), 2.5)
        costs = []
        for size in (count // 4, count // 4 * 10):
            rows.records = tokenised(size).records
            costs += medians(2, epoch(loader))
        yield row(f"Later epoch, {size:,} rows", *costs[::-1], 12, "a tenth of the rows")


def private_bytes(_batch: object) -> tuple[int, int]:
    return os.getpid(), common.memory(r"Private_\w+")


def shared_list(scale: float) -> Iterator[Row]:
    count = int(PATHS * scale)
    paths = [
        f"/datasets/imagenet/train/n{n % 1000:08}/n{n % 1000:08}_{n}.JPEG" for n in range(count)
    ]
    shared = safeloader.SharedList(paths)
    dataset = Records(shared)
    with ours(dataset) as loader:
        times = medians(7, first_batches(loader), first_batches(fork(Records(paths))))
        yield row(f"First batches, SharedList of {count:,} paths", *times, 1)
        used = []
        for dataset.records in (paths[:4096], shared):
            used.append(dict(ours(dataset, 2048, collate_fn=private_bytes)))
        added = common.Bytes(max(used[1].values()) - min(used[0].values()))
        case = "Private memory that a worker adds to read all of them"
        yield {"case": case, "safeloader": added, "target": common.at_most(added, 10e6)}


CASES = {"shared-list": shared_list, "small-tensors": small_tensors}


def run(cases: list[str], scale: float = 1.0) -> common.Rows:
    warnings.filterwarnings("ignore", "Sending the dataset")
    for case in cases:
        yield from (("Many records", each) for each in CASES[case](scale))
