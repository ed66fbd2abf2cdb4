"""Milliseconds per training step on a real GPU, for each way of feeding it.

    python benchmarks/training.py [JOB...] [--feeds a,b] [--workers 12] [--seconds 1] [--rounds 3]

"floor" is the step on a batch that is already on the GPU, and "bus" is only the copy of a pinned
batch. "torch" is fork with pin_memory=True and .to(non_blocking=True); "torch-prefetch" adds the
usual side-stream prefetcher. Feeds take turns, and the median round counts. "cpu" is the trainer's
CPU time per step. The exit status is 1 if a job fails or misses its target.
"""

import argparse
import itertools
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from training_jobs import JOBS, Job, Step, no_step

import safeloader

FEEDS = ("floor", "bus", "torch", "torch-prefetch", "ours-host", "ours-pin", "ours-device")
OUR_OPTIONS = {"ours-host": {}, "ours-pin": {"pin_memory": True}, "ours-device": {"device": "cuda"}}


def to_gpu(batch: Any) -> Any:
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to("cuda", non_blocking=True), batch)


def prefetched(batches: Iterable[Any]) -> Iterator[Any]:
    """Copies each batch on a side stream, one step before its turn."""
    stream, ready = torch.cuda.Stream(), None
    for batch in batches:
        with torch.cuda.stream(stream):
            following = to_gpu(batch)
        if ready is not None:
            yield ready
        torch.cuda.current_stream().wait_stream(stream)
        for tensor in tree_leaves(following):
            tensor.record_stream(torch.cuda.current_stream())
        ready = following


def start(feed: str, job: Job, workers: int) -> tuple[Any, Iterator[Any]]:
    """A feed's loader, and its endless batches on the GPU."""
    options = {"batch_size": job.batch_size, "collate_fn": job.collate_fn}
    if feed in OUR_OPTIONS:
        options |= {"num_workers": workers, "pickling": "quiet", **OUR_OPTIONS[feed]}
        loader = safeloader.DataLoader(job.dataset(), **options)
        return loader, iter(loader) if feed == "ours-device" else map(to_gpu, loader)
    if feed.startswith("torch"):
        options |= {"num_workers": workers, "multiprocessing_context": "fork"}
    loader = torch.utils.data.DataLoader(job.dataset(), pin_memory=True, **options)
    batches = iter(loader)
    if feed == "floor":
        return loader, itertools.repeat(to_gpu(next(batches)))
    if feed == "bus":
        return loader, map(to_gpu, itertools.repeat(next(batches)))
    return loader, map(to_gpu, batches) if feed == "torch" else prefetched(batches)


def run_round(
    batches: Iterator[Any], step: Step, seconds: float, workers: int
) -> tuple[float, float]:
    """Milliseconds per step, on the clock and of CPU time."""
    for _ in range(2 * workers + 4):  # use up what was prefetched while the others ran
        step(next(batches))
    torch.cuda.synchronize()
    count, began, cpu = 0, time.perf_counter(), time.process_time()
    while time.perf_counter() - began < seconds:
        for _ in range(workers):
            step(next(batches))
        count += workers
    torch.cuda.synchronize()
    return 1000 * (time.perf_counter() - began) / count, 1000 * (time.process_time() - cpu) / count


def measure(name: str, options: argparse.Namespace) -> dict[str, float]:
    """Print a line for each feed of a job, and return the median times."""
    job, torch.backends.cudnn.benchmark = JOBS[name], True
    feeds = {feed: start(feed, job, options.workers) for feed in options.feeds.split(",")}
    step, seen = job.step(), {feed: [] for feed in feeds}
    for _, batches in feeds.values():
        step(next(batches))
    for _ in range(options.rounds):
        for feed, (_, batches) in feeds.items():
            time.sleep(0.3)  # the feed before fills its buffers
            timed = no_step() if feed == "bus" else step
            seen[feed].append(run_round(batches, timed, options.seconds, options.workers))
    medians = {}
    for feed, rounds in seen.items():
        wall, cpu = zip(*rounds, strict=True)
        medians[feed] = statistics.median(wall)
        route = feeds[feed][0].stats().transfer if feed == "ours-device" else ""
        print(
            f"{name:14} {feed:15} {medians[feed]:8.2f} ms ({min(wall):.2f} to {max(wall):.2f})"
            f"  cpu {statistics.median(cpu):7.2f}  {route}",
            flush=True,
        )
    return medians


def meets_target(name: str, times: dict[str, float]) -> bool:
    """Print how `device=` stands against the job's target, if the feeds for that were timed."""
    job, ours = JOBS[name], times.get("ours-device")
    floors = {"floor", "bus"} if job.or_bus else {"floor"}
    if ours and job.over_floor and floors <= times.keys():
        ratio = ours / max(times[feed] for feed in floors)
        met, text = ratio <= job.over_floor, f"the floor's time, at most {job.over_floor}"
    elif ours and job.under_torch and "torch" in times:
        ratio = times["torch"] / ours
        met, text = ratio >= job.under_torch, f"torch's rate, at least {job.under_torch}"
    else:
        return True
    print(f"{name:14} {ratio:.2f}x {text}: {'met' if met else 'MISSED'}", flush=True)
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("jobs", nargs="*", default=list(JOBS), help=", ".join(JOBS))
    parser.add_argument("--feeds", default=",".join(feed for feed in FEEDS if feed != "ours-host"))
    parser.add_argument("--workers", type=int, default=12)
    parser.add_argument("--seconds", type=float, default=1.0)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    for given, known in ((options.jobs, JOBS), (options.feeds.split(","), FEEDS)):
        if unknown := [name for name in given if name not in known]:
            parser.error(f"{', '.join(unknown)}: choose from {', '.join(known)}")
    if min(options.workers, options.seconds, options.rounds) <= 0:
        parser.error("--workers, --seconds and --rounds must be above 0")
    if not torch.cuda.is_available():
        parser.error("this needs a CUDA device")
    warnings.simplefilter("ignore")
    if len(options.jobs) == 1:
        return not meets_target(options.jobs[0], measure(options.jobs[0], options))
    flags = [f"--{name}={value}" for name, value in vars(options).items() if name != "jobs"]
    runs = [subprocess.run([sys.executable, __file__, job, *flags]) for job in options.jobs]
    return any(run.returncode for run in runs)


if __name__ == "__main__":
    sys.exit(main())
