"""Each loader of the comparison, as a stream over a workload.

The peers run the same `__getitem__` and collate function, keep the order of batches, and prefetch
about as much as torch does. A peer's batch comes with its number of samples. Given `threads`
for each worker, SPDL and Grain get as many in all as safeloader; torch has none to give.
"""

import contextlib
import functools
import multiprocessing
import time
from collections.abc import Callable, Iterator
from multiprocessing.shared_memory import SharedMemory
from typing import Any

import torch
from torch.utils.data import BatchSampler, default_collate

from safeloader._bench import measuring
from safeloader._bench.streams import Counting, OurStream, Stream, TorchStream, large_arrays

OURS, BASELINE = "safeloader", "torch-fork"
Opened = contextlib.AbstractContextManager[Stream]


class PeerStream(Stream):
    """A stream over a peer that yields (number of samples, batch)."""

    def __init__(self, loader: Any) -> None:
        super().__init__(loader, None)

    def _use(self, batch: Any) -> None:
        self.samples += batch[0]
        super()._use(batch[1])


def rate_of_round(stream: Stream, seconds: float, burst: int) -> float:
    """Return the samples per second of one round, as `safeloader bench` times it."""
    before, began = stream.samples, time.perf_counter()
    measuring.run_round(stream, seconds, burst)
    return (stream.samples - before) / (time.perf_counter() - began)


def ours(dataset: Any, workers: int, threads: int, **arguments: Any) -> Opened:
    stream = OurStream(dataset, num_workers=workers, fetch_threads=threads, **arguments)
    return contextlib.closing(stream)


def torchs(
    method: str | None, dataset: Any, workers: int, threads: int, **arguments: Any
) -> Opened:
    if method:
        arguments.update(num_workers=workers, multiprocessing_context=method, timeout=300)
    return contextlib.closing(TorchStream(dataset, **arguments))


def _fetch(dataset: Any, collate_fn: Any, indices: list[int]) -> tuple[int, Any]:
    return Counting(collate_fn or default_collate)([dataset[index] for index in indices])


def _spdl_builder(dataset: Any, threads: int, batch_size: int, collate_fn: Any) -> Any:
    from spdl.pipeline import PipelineBuilder

    fetch = functools.partial(_fetch, dataset, collate_fn)
    builder = PipelineBuilder().add_source(BatchSampler(range(len(dataset)), batch_size, False))
    return builder.pipe(fetch, concurrency=threads, output_order="input").add_sink(2)


@contextlib.contextmanager
def spdl_threads(
    dataset: Any, workers: int, threads: int, batch_size: int, collate_fn: Any
) -> Iterator[Stream]:
    builder = _spdl_builder(dataset, workers * threads, batch_size, collate_fn)
    pipeline = builder.build(num_threads=workers * threads)
    with pipeline.auto_stop():
        yield PeerStream(pipeline)


@contextlib.contextmanager
def spdl_arena(
    dataset: Any, workers: int, threads: int, batch_size: int, collate_fn: Any
) -> Iterator[Stream]:
    """The same threads in one other process, which writes batches into a shared-memory arena."""
    from spdl.pipeline import SharedMemorySegmentPool, run_pipeline_in_subprocess

    multiprocessing.set_start_method("spawn", force=True)  # the arena's lock follows it
    first = _fetch(dataset, collate_fn, list(range(batch_size)))
    room = 2 * sum(array.nbytes for array in large_arrays(first)) + 2**20
    arena = SharedMemorySegmentPool(room, 6, acquire_timeout=3600)
    arena.unlink = functools.partial(_unlink, arena.__getstate__())
    stream = PeerStream(
        run_pipeline_in_subprocess(
            _spdl_builder(dataset, workers * threads, batch_size, collate_fn).get_config(),
            num_threads=workers * threads,
            mp_context="spawn",
            buffer_size=2,
            timeout=300,
            arena=arena,
        )
    )
    with contextlib.closing(stream):
        yield stream


def _unlink(arena: dict[str, Any]) -> None:
    """SPDL's own way makes Python's resource tracker print a traceback for each segment."""
    for name in (arena["ctrl_name"], *arena["seg_names"]):
        with contextlib.suppress(FileNotFoundError):
            SharedMemory(name).unlink()


def _as_numpy(batch: Any) -> Any:
    """Grain sends NumPy arrays through shared memory, which is its fast path."""
    if isinstance(batch, dict):
        return {key: _as_numpy(value) for key, value in batch.items()}
    if isinstance(batch, (list, tuple)):
        return type(batch)(map(_as_numpy, batch))
    return batch.numpy() if isinstance(batch, torch.Tensor) else batch


def _one_thread(worker: int, workers: int) -> None:
    torch.set_num_threads(1)


@contextlib.contextmanager
def grain(
    dataset: Any, workers: int, threads: int, batch_size: int, collate_fn: Any
) -> Iterator[Stream]:
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    reading = grain.ReadOptions(threads, 2 * threads) if threads > 1 else grain.ReadOptions(0, 0)
    samples = grain.MapDataset.source(dataset).to_iter_dataset(reading)
    batches = samples.batch(batch_size, batch_fn=Counting(collate_fn or default_collate))
    options = grain.MultiprocessingOptions(num_workers=workers, per_worker_buffer_size=2)
    iterator = iter(batches.map(_as_numpy).mp_prefetch(options, _one_thread))
    with contextlib.closing(PeerStream(iterator)) as stream, contextlib.closing(iterator):
        yield stream


# Fork comes first, before the others have started threads.
LOADERS: dict[str, Callable[..., Opened]] = {
    BASELINE: functools.partial(torchs, "fork"),
    OURS: ours,
    "torch-spawn": functools.partial(torchs, "spawn"),
    "torch-no-workers": functools.partial(torchs, None),
    "spdl-threads": spdl_threads,
    "spdl-arena": spdl_arena,
    "grain": grain,
}


def needs(name: str) -> str:
    """What this loader cannot run without."""
    return "fork" if name == BASELINE else name.partition("-")[0]
