"""`safeloader.benchmark`: measures a dataset at one worker count after another.

1. `Settings` checks the dataset or loader, and works out the loader arguments that all rows share.
2. `_plan` lists the *rows*, each of which is one kind of loader at one worker count. `_Sweep`
   builds a new loader for each, and has `measuring.measure` time it.
3. `results.py` turns the rows into advice.

Three rules keep the figures fair and the caller safe:

- Each row starts cold and runs alone. Idle workers are ended first. Otherwise a row would reuse
  them and show no start-up time.
- The caller's loader is never iterated, and the dataset, samplers and random generators are put
  back afterwards. Training then goes on as if nothing had been measured.
- torch's own loaders are tried only if `obstacle` finds nothing against it. Its spawn loader can
  run the user's script a second time, or hang for good.
"""

from __future__ import annotations

import contextlib
import math
import multiprocessing
import numbers
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, Literal

from torch.utils import data

from safeloader._batches.batches import reads_whole_batches
from safeloader._bench import results
from safeloader._bench.measuring import measure
from safeloader._bench.obstacles import obstacle, one_line
from safeloader._bench.profiling import Profile, profile_samples
from safeloader._bench.results import AUTO, FORK, OURS, SHARED, SPAWN, BenchmarkResult, Row
from safeloader._bench.streams import OurStream, Stream, TorchStream
from safeloader._compat.loading import unwrapped
from safeloader._engine.limits import default_workers
from safeloader._engine.loader_state import state_of
from safeloader._engine.options import AutoWorkers, own_options
from safeloader._engine.pool import shared_pool
from safeloader._engine.resume.samplers import generators_of
from safeloader._importer import shared_imports
from safeloader._lint import unchanged
from safeloader._loader import interception
from safeloader._loader.adoption import adoption
from safeloader._loader.dataloader import DataLoader
from safeloader._machine.resources import usable_cpus

_START_METHODS = {FORK: "fork", SPAWN: "spawn"}  # of torch's loaders


def benchmark(
    dataset_or_loader: object,
    *,
    workers: Iterable[int | Literal["auto"]] | int | Literal["auto"] | None = None,
    seconds: float = 3.0,
    step_ms: float = 0.0,
    compare: bool = False,
    profile: bool = False,
    progress: bool = True,
    **loader_arguments: Any,
) -> BenchmarkResult:
    """Measure loading at several worker counts, and recommend one. Print the result.

    Every row starts workers of its own, so this process's idle workers are ended. The dataset,
    the samplers and the random generators are left as they were.

    Args:
        dataset_or_loader: A dataset, or a DataLoader whose dataset and arguments are used.
        workers: The counts to try, among which may be "auto". By default 0 and the powers of two
            up to the usable CPUs, and "auto" if the given loader has that.
        seconds: For how long each count is timed, start-up aside.
        step_ms: A pause after each batch, which stands in for a training step.
        compare: Also measure torch's fork and spawn loaders, and on Linux `share_imports=True`.
        profile: Also read samples in this process, and time each line of yours and each transform.
        progress: Show a progress bar, if standard error is a terminal.
        loader_arguments: For the DataLoader, such as batch_size. They override a given loader's.

    Raises:
        ModuleNotFoundError: psutil or rich is missing. Both are in the `bench` extra.
        PicklabilityError: The dataset cannot be sent to workers.
        TypeError, ValueError: An argument is wrong, or the dataset gives no batch.

    Example:
        >>> result = benchmark(range(1000), workers=[0], seconds=0.1, batch_size=10)
        >>> result.recommended
        0
    """
    cpus = usable_cpus()
    counts, auto = (default_workers(cpus), False) if workers is None else _counts(workers)
    seconds, step_ms = _duration("seconds", seconds, True), _duration("step_ms", step_ms, False)
    results.require("psutil", "rich")
    settings = Settings(dataset_or_loader, loader_arguments)
    rivals = [SHARED, FORK, SPAWN] if settings.could_share else [FORK, SPAWN]
    plan = _plan(counts, settings.is_auto if workers is None else auto, rivals if compare else [])
    sweep = _Sweep(settings, seconds, step_ms / 1000)
    with _installed_count_ignored(), settings.restoring(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This DataLoader will create")
        sweep.run(plan, progress)
        found = sweep.profile() if profile else None
    rows = tuple(sorted(sweep.rows, key=lambda row: (row.loader, row.workers)))
    recommended, reason = results.recommend_workers(rows, step_ms)
    reason += results.remark_on_load(sweep.free_cpus, cpus)
    if settings.could_share and (advice := results.advice_on_starting(rows, recommended)):
        settings.notes.append(advice)
    threads, threads_reason = results.recommend_threads(
        rows, settings.fetch_threads, settings.batch_size
    )
    return BenchmarkResult(
        rows=rows,
        recommended=recommended,
        reason=reason,
        cpus=cpus,
        batch_size=settings.batch_size,
        seconds=seconds,
        step_ms=step_ms,
        notes=tuple(settings.notes),
        recommended_threads=threads,
        threads_reason=threads_reason,
        profile=found,
    )


def _plan(counts: list[int], auto: bool, rivals: list[str]) -> list[tuple[str, int]]:
    """List the loader and the worker count of each row, in the order of measuring.

    The row without workers comes last. It runs the dataset in this process, which may open handles
    and fill caches that workers of later rows would then be given.
    """
    plan = [(name, count) for name in (OURS, *rivals) for count in counts if count]
    if auto:
        plan.append((AUTO, AutoWorkers()))
    return [*plan, (OURS, 0)] if 0 in counts else plan


class _Sweep:
    """Measures the rows of one benchmark. `seconds` is for each row, and `step` is in seconds."""

    def __init__(self, settings: Settings, seconds: float, step: float) -> None:
        self._settings, self._seconds, self._step = settings, seconds, step
        self.rows: list[Row] = []
        self.free_cpus = math.inf  # the fewest that other programs left free for any row

    def run(self, plan: list[tuple[str, int]], show_progress: bool) -> None:
        """Measure each row of the plan.

        The progress bar is redrawn only between rows. A thread that redrew it would disturb the
        timing, and would make torch's fork unsafe.
        """
        from rich.console import Console
        from rich.progress import Progress

        console = Console(stderr=True)
        console.quiet = not (show_progress and (console.is_terminal or console.is_jupyter))
        with Progress(
            *Progress.get_default_columns()[:3],
            console=console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
            disable=console.quiet,
        ) as bar:
            task = bar.add_task("", total=len(plan))
            for name, count in plan:
                title = name if name == AUTO else f"{name}, {results.workers_text(count)}"
                bar.update(task, description=title, completed=len(self.rows), refresh=True)
                measure_row = self._torchs_row if name in _START_METHODS else self._our_row
                self.rows.append(measure_row(name, count))

    def profile(self) -> Profile | None:
        """Profile reading samples in this process. If that fails, add a note and return None."""
        settings = self._settings
        try:
            return profile_samples(settings.dataset, settings.arguments(0), self._seconds)
        except Exception as error:
            problem = one_line(error)
            settings.notes.append(f"No profile: reading samples without workers raised {problem}")
            return None

    def _our_row(self, name: str, count: int) -> Row:
        arguments = self._settings.arguments(count)
        if name == SHARED:
            arguments["share_imports"] = True
        row, free_cpus = self._measure(name, OurStream(self._settings.dataset, **arguments))
        # Only our rows tell, since some systems forget the CPU time of torch's ended workers.
        self.free_cpus = min(self.free_cpus, free_cpus)
        return row

    def _torchs_row(self, name: str, count: int) -> Row:
        """Measure one of torch's loaders. If it cannot run or it fails, the row says why."""
        dataset, method = self._settings.dataset, _START_METHODS[name]
        # torch waits for ever on a deadlocked worker, or on a batch that it could not pickle.
        slowest = max(max(row.cold_start_seconds, row.p99_wait_seconds) for row in self.rows)
        arguments = self._settings.arguments(count) | {"multiprocessing_context": method}
        timeout = round(20 + 5 * slowest)
        arguments["timeout"] = arguments.get("timeout") or timeout
        previous = self.rows[-1]
        try:
            # Under install(), torch's loaders would run on our engine.
            with _start_method_left_open(), interception.suspended():
                if previous.loader == name:  # if it failed, so would this, perhaps after a wait
                    problem = previous.error
                else:
                    problem = obstacle(method, dataset, arguments, timeout)
                if not problem:
                    return self._measure(name, TorchStream(dataset, **arguments))[0]
        except Exception as error:
            problem = one_line(error)
        return Row(name, count, error=problem)

    def _measure(self, name: str, stream: Stream) -> tuple[Row, float]:
        """Measure a stream from cold, without the workers that building its loader has started."""
        with contextlib.closing(stream):
            shared_pool().end_idle()
            shared_imports.reset()
            shared_pool().keep(None)  # the pool's copy of the last dataset
            return measure(name, stream, self._seconds, self._step)


@contextlib.contextmanager
def _installed_count_ignored() -> Iterator[None]:
    """Keep `install(num_workers=...)` from replacing each row's count."""
    installed = adoption.installed
    if installed:
        adoption.installed = {name: x for name, x in installed.items() if name != "num_workers"}
    try:
        yield
    finally:
        adoption.installed = installed


@contextlib.contextmanager
def _start_method_left_open() -> Iterator[None]:
    """Unset the global start method after the block, if it was unset before.

    Spawning a process sets it, and the user's own `set_start_method` would then raise.
    """
    unset = multiprocessing.get_start_method(allow_none=True) is None
    try:
        yield
    finally:
        if unset:
            multiprocessing.set_start_method(None, force=True)


def _counts(workers: Any) -> tuple[list[int], bool]:
    """Check the `workers` argument. Return its fixed counts, and whether it also has "auto"."""
    several = isinstance(workers, Iterable) and not isinstance(workers, (str, bytes))
    given: list[Any] = list(workers) if several else [workers]
    counts = [x for x in given if not (isinstance(x, str) and x == "auto")]
    whole = all(isinstance(x, numbers.Integral) and not isinstance(x, bool) for x in counts)
    if not whole or not given or min(counts, default=0) < 0:
        raise (ValueError if whole else TypeError)(
            f"workers={workers!r} does not give worker counts. "
            'Fix: pass integers, 0 or more, or "auto", as in workers=[0, 2, 4].'
        )
    return sorted(set(map(int, counts))), len(counts) < len(given)


def _duration(name: str, value: Any, positive: bool) -> float:
    """Check an argument that is a length of time. With `positive`, 0 is refused too."""
    real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not real or not math.isfinite(value) or value < 0 or (positive and not value):
        raise (ValueError if real else TypeError)(
            f"{name}={value!r} is not a usable duration. "
            f"Fix: pass a finite number{' above 0' if positive else ', 0 or more'}."
        )
    return float(value)


# ---- The arguments of each row's loader ----


# Arguments that torch refuses with num_workers=0.
_NEED_WORKERS = ("prefetch_factor", "persistent_workers", "timeout")
# Arguments that are copied from a given loader as they are.
_PLAIN = ("pin_memory", "pin_memory_device", "worker_init_fn", "generator", "in_order")
_LONGEST_SHUFFLE = 5_000_000  # samples. To shuffle, torch lists them all before the first batch.


class Settings:
    """What to measure: a dataset, and the loader arguments that every row shares.

    `subject` is a dataset, or a loader whose dataset and arguments are used. `overrides` are the
    loader arguments that were given to `benchmark`. `notes` collects, for the result, each way in
    which the measurement differs from the given loader.
    """

    def __init__(self, subject: object, overrides: dict[str, Any]) -> None:
        if chosen := {"num_workers", "multiprocessing_context"} & overrides.keys():
            raise TypeError(
                f"benchmark() chooses {min(chosen)} itself. Fix: give the counts to try as in "
                "workers=[0, 2, 4], and add torch's fork and spawn loaders with compare=True."
            )
        self.notes: list[str] = []
        self.dataset: Any = subject
        self.is_auto = False  # whether the given loader has num_workers="auto"
        self._arguments = dict(overrides)
        if isinstance(subject, data.DataLoader):
            self.dataset = unwrapped(subject.dataset)
            self.is_auto = isinstance(subject.num_workers, AutoWorkers)
            self._arguments = _arguments_of(subject, overrides) | overrides
            if type(subject).__iter__ not in (data.DataLoader.__iter__, DataLoader.__iter__):
                self.notes.append(f"{type(subject).__name__}'s own __iter__ is not measured.")
        self._check_dataset()
        # This loader is never iterated. It checks the arguments, and makes the samplers.
        self._model: DataLoader[Any] = DataLoader(self.dataset, **self.arguments(0))
        self.batch_size = self._model.batch_size
        # Whether `share_imports` is off for these rows, on a system where it would work.
        shares = state_of(self._model).options.shares_imports()
        self.could_share = not (shares or shared_imports.obstacle())
        self._shorten_shuffle()

    @property
    def fetch_threads(self) -> int | None:
        """The loader's `fetch_threads`, or None if threads do not apply to it."""
        streaming = isinstance(self.dataset, data.IterableDataset)
        if streaming or self._model.batch_sampler is None or reads_whole_batches(self.dataset):
            return None
        return self._model.fetch_threads

    def arguments(self, workers: int) -> dict[str, Any]:
        """Return the keyword arguments for a loader with this `num_workers`."""
        kept = {k: v for k, v in self._arguments.items() if workers or k not in _NEED_WORKERS}
        return kept | {"num_workers": workers}

    def restoring(self) -> contextlib.AbstractContextManager[None]:
        """Return a context manager that undoes what loading does to the caller's objects.

        It covers the dataset, the collate function, the samplers and the random generators.
        """
        model = self._model
        samplers = model.sampler, model.batch_sampler, getattr(model.batch_sampler, "sampler", None)
        return unchanged([self.dataset, model.collate_fn, samplers, generators_of(model)])

    def _check_dataset(self) -> None:
        """Raise for a dataset or a sampler that cannot be measured."""
        kind = type(self.dataset)
        is_indexed = hasattr(kind, "__getitem__") and not issubclass(kind, (str, bytes))
        if not (is_indexed or isinstance(self.dataset, data.IterableDataset)):
            raise TypeError(
                f"Expected a dataset or a DataLoader, not a {kind.__name__}. "
                "Fix: pass an object with __getitem__ and __len__, or an IterableDataset."
            )
        for sampler in map(self._arguments.get, ("sampler", "batch_sampler")):
            built_in = type(sampler).__module__ in ("builtins", "itertools")
            if built_in and isinstance(sampler, Iterator):
                raise TypeError(
                    f"The sampler is a {type(sampler).__name__}, which measuring would use up. "
                    "Fix: pass a list, or an object whose __iter__ starts afresh."
                )

    def _shorten_shuffle(self) -> None:
        """Replace a huge dataset's shuffle by draws with replacement, from the same generator."""
        sampler: Any = self._model.sampler
        is_shuffle = type(sampler) is data.RandomSampler and not sampler.replacement
        if not is_shuffle or len(sampler.data_source) <= _LONGEST_SHUFFLE:
            return
        lazy = data.RandomSampler(sampler.data_source, True, sampler.num_samples, sampler.generator)
        self._arguments.update(shuffle=None, sampler=lazy)
        self.notes.append(
            f"The {len(sampler.data_source):,} indices are drawn with replacement. "
            "Shuffling them would add to the start of every epoch."
        )


def _arguments_of(loader: data.DataLoader[Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments that would build a loader like this one.

    They are read from its attributes, since a subclass may have any constructor.
    """
    own = own_options(loader)
    own.pop("verify", None)  # its time would count as start-up
    names = [*_PLAIN, *_NEED_WORKERS]
    if loader.collate_fn not in (data.default_collate, data.default_convert):
        names.append("collate_fn")
    if "batch_sampler" not in overrides:
        names += _batching_names(loader, overrides)
    return {name: getattr(loader, name) for name in names} | own


def _batching_names(loader: data.DataLoader[Any], overrides: dict[str, Any]) -> list[str]:
    """Name the batching arguments to copy from the loader, without any that clash with overrides.

    torch refuses some pairs, such as `shuffle` with `sampler`, or `batch_size` with
    `batch_sampler`.
    """
    if loader.batch_size is None and loader.batch_sampler is not None:
        if clashes := {"batch_size", "shuffle", "sampler", "drop_last"} & overrides.keys():
            raise ValueError(
                f"{min(clashes)} cannot be set: the loader has a batch_sampler of its own. "
                "Fix: leave it out, or measure the loader's dataset."
            )
        return ["batch_sampler"]
    if "shuffle" in overrides or isinstance(loader.dataset, data.IterableDataset):
        return ["batch_size", "drop_last"]
    return ["batch_size", "drop_last", "sampler"]
