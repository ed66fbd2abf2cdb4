"""Step time with `device=`, beside `pin_memory=True` and `.to(device, non_blocking=True)`.

    python benchmarks/transfer.py [--batch-size 128] [--workers 4] [--steps 200] [--step-ms 10]

Needs a real CUDA device. Samples cost nothing to make, and the step is matrix products tuned to
take `--step-ms` on the GPU, so whatever exceeds that is time spent waiting for data. Each loader
runs one epoch to warm up, then the timed epochs alternate between the loaders.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Iterable

import torch

import safeloader

SAMPLE = (3, 224, 224)


class Images(torch.utils.data.Dataset):
    def __init__(self, length: int) -> None:
        self.length = length
        self.pool = torch.rand(16, *SAMPLE)

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.pool[index % len(self.pool)], index


def make_step(milliseconds: float) -> Callable[[torch.Tensor], None]:
    if not milliseconds:
        return lambda images: images.clone()
    matrix = torch.rand(2048, 2048, device="cuda")

    def products(count: int) -> None:
        for _ in range(count):
            matrix @ matrix

    products(20)
    torch.cuda.synchronize()
    start = time.perf_counter()
    products(100)
    torch.cuda.synchronize()
    count = max(1, round(milliseconds / 1000 / ((time.perf_counter() - start) / 100)))

    def step(images: torch.Tensor) -> None:
        images.clone()
        products(count)

    return step


def seconds_per_step(batches: Iterable, step: Callable[[torch.Tensor], None]) -> float:
    labels = []
    torch.cuda.synchronize()
    start = time.perf_counter()
    for images, indices in batches:
        step(images.to("cuda", non_blocking=True))  # does nothing if they are there already
        labels.append(indices.to("cuda", non_blocking=True))
    torch.cuda.synchronize()
    elapsed = time.perf_counter() - start
    order = torch.cat([each.cpu() for each in labels])
    if not order.equal(torch.arange(len(order))):
        raise AssertionError("the batches arrived with wrong values")
    return elapsed / len(labels)


def make_loaders(options: argparse.Namespace) -> dict[str, Iterable]:
    dataset = Images(options.batch_size * options.steps)
    common = {
        "batch_size": options.batch_size,
        "num_workers": options.workers,
        "persistent_workers": options.workers > 0,
    }
    resident = torch.rand(options.batch_size, *SAMPLE).cuda()
    indices = torch.arange(len(dataset)).cuda().split(options.batch_size)
    return {
        "no loading (the floor)": [(resident, each) for each in indices],
        "torch, pin_memory=True": torch.utils.data.DataLoader(dataset, pin_memory=True, **common),
        "safeloader, pin_memory=True": safeloader.DataLoader(dataset, pin_memory=True, **common),
        'safeloader, device="cuda"': safeloader.DataLoader(dataset, device="cuda", **common),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--step-ms", type=float, default=10.0, help="0 for copies alone")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a CUDA device, and torch sees none.")

    step, loaders = make_step(options.step_ms), make_loaders(options)
    times = {name: [] for name in loaders}
    for name in list(loaders) * (1 + options.repeats):
        times[name].append(seconds_per_step(loaders[name], step))
    if torch.cuda.get_device_name() == "cudasim":
        print("Every loader gave the right batches. The simulator's times mean nothing.")
        return
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {vars(options)}")
    for name, (_, *runs) in times.items():
        median, low, high = (1000 * pick(runs) for pick in (statistics.median, min, max))
        print(f"{name:30} {median:7.2f} ms per step ({low:.2f} to {high:.2f})")


if __name__ == "__main__":
    main()
