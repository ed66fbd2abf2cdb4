"""The time of a training step on a real GPU, for each way of feeding it.

"floor" is the step on a batch that is already on the GPU, and "bus" is only the copy of a pinned
batch. "torch" is fork with pin_memory=True and .to(non_blocking=True); "torch-prefetch" adds the
usual side-stream prefetcher. Feeds take turns, and the median round counts. "cpu" is the trainer's
CPU time per step. Each job has a process of its own.
"""

import functools
import itertools
import time
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import safeloader
from benchmarks import common
from benchmarks.common import Ratio, Row, Seconds
from benchmarks.training_jobs import JOBS, Job, Step, no_step

CASES = JOBS
LOADERS = ("floor", "bus", "torch", "torch-prefetch", "ours-host", "ours-pin", "ours-device")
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


def turn(batches: Iterator[Any], step: Step, seconds: float, workers: int) -> dict[str, float]:
    """Seconds per step, on the clock and of CPU time."""
    time.sleep(0.3)  # the feed before fills its buffers
    for _ in range((2 + common.RUN_AHEAD) * workers + 4):  # use up what was made meanwhile
        step(next(batches))
    torch.cuda.synchronize()
    count, began, cpu = 0, time.perf_counter(), time.process_time()
    while time.perf_counter() - began < seconds:
        for _ in range(workers):
            step(next(batches))
        count += workers
    torch.cuda.synchronize()
    return {
        "time": (time.perf_counter() - began) / count,
        "cpu": (time.process_time() - cpu) / count,
    }


def measure(name: str, names: list[str], workers: int, rounds: int, seconds: float) -> list[Row]:
    """Return a row for each feed of a job."""
    warnings.simplefilter("ignore")
    job, torch.backends.cudnn.benchmark = JOBS[name], True
    feeds = {feed: start(feed, job, workers) for feed in names}
    step, turns, rows = job.step(), {}, {}
    for feed, (_, batches) in feeds.items():
        step(next(batches))
        timed = no_step() if feed == "bus" else step
        turns[feed] = functools.partial(turn, batches, timed, seconds, workers)
    for feed, figures in common.take_turns(turns, rounds).items():
        rows[feed] = {"job": name, "workers": workers, "feed": feed}
        rows[feed] |= {figure: Seconds(value) for figure, value in figures.items()}
        rows[feed]["spread"] = common.Share(figures["time"].spread)
    if "ours-device" in rows:
        rows["ours-device"]["route"] = feeds["ours-device"][0].stats().transfer
        rows["ours-device"] |= judge(job, {feed: row["time"] for feed, row in rows.items()})
    return list(rows.values())


def judge(job: Job, times: dict[str, float]) -> Row:
    """Say how `device=` stands against the job's target, if the feeds for that were timed."""
    ours, floors = times["ours-device"], {"floor", "bus"} if job.or_bus else {"floor"}
    if job.over_floor and floors <= times.keys():
        ratio = Ratio(ours / max(times[feed] for feed in floors))
        return {"time over the floor's": ratio, "target": common.at_most(ratio, job.over_floor)}
    if job.under_torch and "torch" in times:
        ratio = Ratio(times["torch"] / ours)
        return {"rate over torch's": ratio, "target": common.at_least(ratio, job.under_torch)}
    return {}


def run(
    cases: list[str],
    loaders: tuple[str, ...] = tuple(feed for feed in LOADERS if feed != "ours-host"),
    workers: tuple[int, ...] = (12,),
    rounds: int = 3,
    seconds: float = 1.0,
) -> common.Rows:
    if not torch.cuda.is_available():
        raise SystemExit("This part needs a CUDA device.")
    for name, count in itertools.product(cases, workers):
        common.note(f"Measuring {name}, num_workers={count}")
        for row in common.in_fresh_process(measure, name, loaders, count, rounds, seconds):
            yield "A training step", row
