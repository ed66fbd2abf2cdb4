"""A later epoch's time over that of torch's fork loader, with 2 workers, for many kinds of dataset.

Most cases have 16 cheap batches, so their time is the fixed cost of an epoch. The last three run
a whole epoch. Each loader runs its epochs in a row, and the last batches must be the same.
"""

import dataclasses
import gc
import pathlib
import random
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils import data

import safeloader
from benchmarks import common


class Rows(data.Dataset):
    def __init__(self, rows: Any, **more: Any) -> None:
        self.rows = rows
        vars(self).update(more)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> int:
        return len(type(self.rows[index]).__name__) + index


@dataclasses.dataclass
class Example:
    path: str
    label: int


class Uneven(data.Dataset):
    """One sample in 200 takes 0.4 s. Two workers could just keep up with a step of 14 ms."""

    slow = frozenset(random.Random(0).sample(range(1600), 8))

    def __len__(self) -> int:
        return 1600

    def __getitem__(self, index: int) -> int:
        time.sleep(0.4 if index in self.slow else 0.008 * (index % 8 == 0))
        return index


def paths(count: int = 100_000) -> list[tuple[str, int]]:
    return [(f"train/n{n % 1000:08d}/{n}.JPEG", n % 1000) for n in range(count)]


def image_folder() -> Rows:
    rows = paths(1_280_000)
    return Rows(rows, imgs=rows, targets=[label for _, label in rows])


def coco() -> Rows:
    """About a twelfth of COCO's annotations, with the index that pycocotools builds."""
    draw, notes, by_image = random.Random(0).random, {}, {n: [] for n in range(10_000)}
    for n in range(72_000):
        outline, box = [draw() for _ in range(40)], [draw() for _ in range(4)]
        notes[n] = {"outline": [outline], "box": box, "id": n}
        by_image[n % 10_000].append(notes[n])
    return Rows(list(by_image), notes=notes, by_image=by_image)


def table() -> data.Dataset:
    return data.TensorDataset(torch.randn(200_000, 32), torch.arange(200_000))


class Shape(NamedTuple):
    target: float  # the most of fork's time that an epoch may take
    dataset: Callable[[], data.Dataset]
    arguments: dict[str, Any] = {"batch_size": 32, "sampler": range(512)}
    edit: Callable[[Any], object] = lambda dataset: None  # before each epoch
    step: float = 0  # seconds of training for each batch; an epoch with steps is timed only once


CASES = {
    "image-folder": Shape(1.5, image_folder),
    "subset": Shape(1.5, lambda: data.Subset(image_folder(), range(600))),
    "pathlib": Shape(1, lambda: Rows([pathlib.Path(path) for path, _ in paths()])),
    "bytes": Shape(1, lambda: Rows([bytes([n % 256]) * 30_000 for n in range(5000)])),
    "new-labels": Shape(
        1.5,
        lambda: Rows(torch.ones(100_000, 1000), labels=torch.zeros(100_000, 4)),
        edit=lambda dataset: dataset.labels.add_(1),
    ),
    "dicts": Shape(1, lambda: Rows([{"path": path, "label": label} for path, label in paths()])),
    "dataclasses": Shape(4, lambda: Rows([Example(*row) for row in paths()])),
    "coco": Shape(2.5, coco),
    "tensors": Shape(0.15, table, {"batch_size": 1024, "shuffle": True}),
    "tensors-no-workers": Shape(
        0.1, table, {"batch_size": 1024, "shuffle": True, "num_workers": 0}
    ),
    "stragglers": Shape(0.75, Uneven, {"batch_size": 8}, step=0.014),
}


def measure(kind: type, dataset: Any, shape: Shape, rounds: int) -> tuple[float, list[Any]]:
    """Return the median time of the epochs after the first, and the last batch."""
    arguments = {"num_workers": 2, **shape.arguments}
    if kind is data.DataLoader and arguments["num_workers"]:
        arguments["multiprocessing_context"] = "fork"
    torch.manual_seed(0)
    loader, batch = kind(dataset, **arguments), ()

    def epoch() -> float:
        nonlocal batch
        shape.edit(dataset)
        began = time.perf_counter()
        for batch in loader:  # noqa: B007
            if shape.step:
                time.sleep(shape.step)
        return time.perf_counter() - began

    return common.repeat(epoch, 1 if shape.step else rounds, untimed=1), [x.tolist() for x in batch]


def run(cases: list[str], rounds: int = 5) -> common.Rows:
    warnings.simplefilter("ignore")
    for name in cases:
        common.note(f"Measuring {name}")
        shape = CASES[name]
        dataset = shape.dataset()
        fork, expected = measure(data.DataLoader, dataset, shape, rounds)
        ours, batch = measure(safeloader.DataLoader, dataset, shape, rounds)
        if batch != expected:
            raise AssertionError(f"{name}: the batches differ")
        cells = common.compared(common.Seconds(ours), fork, shape.target)
        yield "A later epoch", {"dataset": name, **cells}
        del dataset
        gc.collect()
