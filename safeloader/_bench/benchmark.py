"""`safeloader.benchmark`: measures a dataset at one worker count after another.

1. `Settings` checks the dataset or loader, and works out the loader arguments that all rows share.
2. `_Sweep` builds a new loader for each *row*, which is one kind of loader at one worker count, and
   has `measuring.measure` time it.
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
import inspect
import math
import multiprocessing
import numbers
import pickle
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sized
from multiprocessing.connection import wait
from typing import Any, Literal

from torch.utils import data

from safeloader._batches.batches import reads_whole_batches
from safeloader._bench.measuring import OurStream, Stream, TorchStream, measure
from safeloader._bench.profiling import Profile, profile_samples
from safeloader._bench.results import (
    AUTO,
    OURS,
    SHARED,
    BenchmarkResult,
    Row,
    advice_on_starting,
    recommend_threads,
    recommend_workers,
    remark_on_load,
    require,
    workers_text,
)
from safeloader._check.causes import find_causes
from safeloader._check.findings import report_of
from safeloader._check.picklers import PlainRun
from safeloader._compat.loading import roots, unwrapped
from safeloader._engine.limits import default_workers
from safeloader._engine.loader_state import state_of
from safeloader._engine.options import AutoWorkers, own_options
from safeloader._engine.pool import shared_pool
from safeloader._engine.resume.samplers import generators_of
from safeloader._importer import shared_imports
from safeloader._interrupts import raise_if_from_handler
from safeloader._lint import unchanged
from safeloader._loader import interception
from safeloader._loader.adoption import adoption
from safeloader._loader.dataloader import DataLoader
from safeloader._machine.resources import usable_cpus
from safeloader._process.startup import AtSpawn
from safeloader._snapshot.program.script import MAIN_NAMES, choose_script, frames, main_namespace
from safeloader._user_code import is_user_file

_Show = Callable[[str, float], None]  # what is being measured, and how many rows are done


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
    require("psutil", "rich")
    settings = Settings(dataset_or_loader, loader_arguments)
    auto = settings.is_auto if workers is None else auto
    methods = ("fork", "spawn") if compare else ()
    others = len(methods) + (compare and settings.could_share)
    total = len(counts) + auto + bool(profile) + others * sum(x > 0 for x in counts)
    with (
        _installed_count_ignored(),
        settings.restoring(),
        warnings.catch_warnings(),
        _progress_bar(total, progress) as show,
    ):
        warnings.filterwarnings("ignore", "This DataLoader will create")
        sweep = _Sweep(settings, seconds, step_ms / 1000, show)
        rows = sweep.run(counts, auto, methods)
        found = sweep.profile() if profile else None
    recommended, reason = recommend_workers(rows, step_ms)
    reason += remark_on_load(sweep.free_cpus, cpus)
    if settings.could_share and (advice := advice_on_starting(rows, recommended)):
        settings.notes.append(advice)
    threads, threads_reason = recommend_threads(rows, settings.fetch_threads, settings.batch_size)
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


class _Sweep:
    """Measures the rows of one benchmark. `seconds` is for each row, and `step` is in seconds."""

    def __init__(self, settings: Settings, seconds: float, step: float, show: _Show) -> None:
        self._settings, self._seconds, self._step, self._show = settings, seconds, step, show
        self._rows: list[Row] = []
        self.free_cpus = math.inf  # the fewest that other programs left free for any row

    def run(self, counts: list[int], auto: bool, methods: tuple[str, ...]) -> tuple[Row, ...]:
        """Measure every row, and return them sorted by loader and worker count.

        `methods` are the start methods of torch's loader to compare with. The row without workers
        comes last. It runs the dataset in this process, which may open handles and fill caches that
        workers of later rows would then be given.
        """
        parallel = [count for count in counts if count]
        for count in parallel:
            self._add(OURS, OurStream, self._settings.arguments(count))
        for count in parallel if methods and self._settings.could_share else ():
            self._add(SHARED, OurStream, self._settings.arguments(count) | {"share_imports": True})
        for method in methods if parallel else ():
            # Under install(), torch's loaders would run on our engine.
            with _start_method_left_open(), interception.suspended():
                self._add_torch_rows(method, parallel)
        if auto:
            self._add(AUTO, OurStream, self._settings.arguments(AutoWorkers()))
        if 0 in counts:
            self._add(OURS, OurStream, self._settings.arguments(0))
        return tuple(sorted(self._rows, key=lambda row: (row.loader, row.workers)))

    def profile(self) -> Profile | None:
        """Profile reading samples in this process. If that fails, add a note and return None."""
        self._show("profile", len(self._rows))
        settings = self._settings
        try:
            return profile_samples(settings.dataset, settings.arguments(0), self._seconds)
        except Exception as error:
            problem = one_line(error)
            settings.notes.append(f"No profile: reading samples without workers raised {problem}")
            return None

    def _add(self, name: str, kind: Callable[..., Stream], arguments: dict[str, Any]) -> None:
        """Build a loader as a stream of this `kind`, measure it, and add its row."""
        workers, prefetch = arguments["num_workers"], arguments.get("prefetch_factor") or 2
        title = name if name == AUTO else f"{name}, {workers_text(workers)}"

        def report(share: float) -> None:
            self._show(title, len(self._rows) + share)

        report(0)
        with contextlib.closing(kind(self._settings.dataset, **arguments)) as stream:
            _empty_pool()  # after the loader is built, since building it starts workers early
            try:
                fields, free_cpus = measure(
                    stream, workers, prefetch, self._seconds, self._step, report
                )
                row = Row(name, **fields)
                if kind is OurStream:  # some systems forget the CPU time of torch's ended workers
                    self.free_cpus = min(self.free_cpus, free_cpus)
            except Exception as error:
                if kind is OurStream:  # a failure of torch's loader only marks its row
                    raise
                row = Row(name, workers, error=one_line(error))
        self._rows.append(row)

    def _add_torch_rows(self, method: str, counts: list[int]) -> None:
        """Add a row at each count for torch's loader with this start method, or say why not."""
        name, settings = f"torch {method}", self._settings
        self._show(name, len(self._rows))
        # torch waits for ever on a deadlocked worker, or on a batch that it could not pickle.
        slowest = max(max(row.cold_start_seconds, row.p99_wait_seconds) for row in self._rows)
        timeout = round(20 + 5 * slowest)
        try:
            problem = obstacle(method, settings.dataset, settings.arguments(1), timeout)
        except Exception as error:
            problem = one_line(error)
        for count in counts:
            if problem:
                self._rows.append(Row(name, count, error=problem))
                continue
            arguments = settings.arguments(count) | {"multiprocessing_context": method}
            arguments["timeout"] = arguments.get("timeout") or timeout
            self._add(name, TorchStream, arguments)
            problem = self._rows[-1].error  # more workers would fail too, perhaps after a long wait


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


def _empty_pool() -> None:
    """End the idle workers and the importer, and drop the pool's copy of the last dataset."""
    shared_pool().end_idle()
    shared_imports.shared_imports().reset()
    shared_pool().keep(None)


@contextlib.contextmanager
def _progress_bar(rows: int, wanted: bool) -> Iterator[_Show]:
    """Show a progress bar, and yield the function that moves it.

    The bar is redrawn only by that function, between rounds. A thread that redrew it would disturb
    the timing, and would make torch's fork unsafe.
    """
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    if not (wanted and (console.is_terminal or console.is_jupyter)):
        yield lambda text, done: None
        return
    with Progress(
        *Progress.get_default_columns()[:3],
        console=console,
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    ) as bar:
        task = bar.add_task("", total=rows)
        yield lambda text, done: bar.update(
            task, description=text.ljust(24), completed=done, refresh=True
        )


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
# Arguments that the caller may not give, each with what to do instead.
_CHOSEN_BY_ROW = {
    "num_workers": "pass the counts to try as workers=[0, 2, 4]",
    "multiprocessing_context": "leave it out; compare=True adds torch's fork and spawn loaders",
}
_LONGEST_SHUFFLE = 5_000_000  # samples. To shuffle, torch lists them all before the first batch.


class Settings:
    """What to measure: a dataset, and the loader arguments that every row shares.

    `subject` is a dataset, or a loader whose dataset and arguments are used. `overrides` are the
    loader arguments that were given to `benchmark`. `notes` collects, for the result, each way in
    which the measurement differs from the given loader.
    """

    def __init__(self, subject: object, overrides: dict[str, Any]) -> None:
        _check_names(overrides)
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
        self._shorten_shuffle()

    @property
    def batch_size(self) -> int | None:
        return self._model.batch_size

    @property
    def fetch_threads(self) -> int | None:
        """The loader's `fetch_threads`, or None if threads do not apply to it."""
        streaming = isinstance(self.dataset, data.IterableDataset)
        if streaming or self._model.batch_sampler is None or reads_whole_batches(self.dataset):
            return None
        return self._model.fetch_threads

    @property
    def could_share(self) -> bool:
        """Whether `share_imports` is off for these rows, on a system where it would work."""
        return not (state_of(self._model).options.shares_imports() or shared_imports.obstacle())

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
        dataset, name = self.dataset, type(self.dataset).__name__
        if isinstance(dataset, data.IterableDataset):
            return
        if isinstance(dataset, (str, bytes)) or not hasattr(type(dataset), "__getitem__"):
            raise TypeError(
                f"Expected a dataset or a DataLoader, not a {name}. "
                "Fix: pass an object with __getitem__ and __len__, or an IterableDataset."
            )
        given = [self._arguments.get(key) for key in ("sampler", "batch_sampler")]
        samplers = [sampler for sampler in given if sampler is not None]
        if not samplers and not isinstance(dataset, Sized):
            raise TypeError(f"{name} has no __len__. Fix: define it, or pass a sampler.")
        if not samplers and not len(dataset):
            raise ValueError(f"The {name} is empty. Fix: pass a dataset that has samples.")
        for sampler in samplers:
            built_in = type(sampler).__module__ in ("builtins", "itertools")
            if built_in and isinstance(sampler, Iterator):
                raise TypeError(
                    f"The sampler is a {type(sampler).__name__}, which measuring would use up. "
                    "Fix: pass a list, or an object whose __iter__ starts afresh."
                )

    def _shorten_shuffle(self) -> None:
        """Replace a huge dataset's shuffle by draws with replacement, from the same generator."""
        batches: Any = self._model.batch_sampler
        sampler: Any = self._model.sampler
        if type(batches) is data.BatchSampler:
            sampler = batches.sampler
        is_shuffle = type(sampler) is data.RandomSampler and not sampler.replacement
        if not is_shuffle or len(sampler.data_source) <= _LONGEST_SHUFFLE:
            return
        lazy = data.RandomSampler(sampler.data_source, True, sampler.num_samples, sampler.generator)
        self._arguments.update(shuffle=None, sampler=lazy, batch_sampler=None)
        if batches is not None:
            self._arguments.update(batch_size=batches.batch_size, drop_last=batches.drop_last)
        self.notes.append(
            f"The {len(sampler.data_source):,} indices are drawn with replacement. "
            "Shuffling them would add to the start of every epoch."
        )


def _check_names(overrides: dict[str, Any]) -> None:
    """Raise `TypeError` for an argument that `DataLoader` lacks, or that each row sets itself."""
    known = set(inspect.signature(DataLoader.__init__).parameters) - {"self", "dataset"}
    for name in overrides:
        if name in _CHOSEN_BY_ROW:
            raise TypeError(f"benchmark() chooses {name} itself. Fix: {_CHOSEN_BY_ROW[name]}.")
        if name not in known:
            raise TypeError(
                f"{name!r} is not an argument of benchmark() or of DataLoader. "
                "Fix: correct its name, or leave it out."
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


# ---- Whether torch's own loaders can be tried ----


def obstacle(method: str, dataset: Any, arguments: dict[str, Any], timeout: float) -> str | None:
    """Return why torch's loader must not be tried with this start method, or None if it may be."""
    if method not in multiprocessing.get_all_start_methods():
        return f"{sys.platform} has no {method}"
    if method == "fork":
        return None
    parts = roots(dataset, arguments.get("collate_fn"), arguments.get("worker_init_fn"))
    problem = _script_problem(arguments.get("import_script")) or _pickling_problem(parts)
    return problem or _loading_problem(parts, timeout)


def one_line(error: Exception) -> str:
    """Return an error's type and its last line, which is where torch puts a worker's own error.

    An error from a signal handler says nothing about a loader, and is raised instead.
    """
    raise_if_from_handler(error)
    last = (str(error).strip().splitlines() or [""])[-1]
    name = type(error).__name__
    return last if last.startswith(name) else f"{name}: {last}"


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


def _script_problem(import_script: bool | None) -> str | None:
    """Return why torch's spawned workers must not import the user's script, or None."""
    # The benchmark may have been called from the top level of a module that is being imported.
    for frame in frames():
        file = frame.f_code.co_filename
        imported = frame.f_globals.get("__name__") not in MAIN_NAMES
        top = frame.f_code.co_name == "<module>" and file == frame.f_globals.get("__file__")
        if top and imported and is_user_file(file):
            return f"its workers could run {file}:{frame.f_lineno} again, as they import that file"
    main = main_namespace()
    name = getattr(main.get("__spec__"), "name", "")
    if not main.get("__file__") or name.rpartition(".")[2] == "__main__":  # spawn imports neither
        return None
    script, refusal = choose_script(False if import_script is False else None)
    if script is not None:
        return None
    guarded = refusal or import_script is False
    why = "its top level must not run twice" if guarded else "it needs a `__main__` guard"
    return f"its workers would run {main['__file__']} again: {why}"


def _pickling_problem(parts: dict[str, Any]) -> str | None:
    """Describe the first object in the parts that plain pickle cannot send, or return None.

    `check_picklable` would not do, since a comment in the user's code can silence its findings.
    """
    for finding in report_of(find_causes(PlainRun(), parts)[:1], ()).findings:
        place = f", {finding.filename}:{finding.lineno}" if finding.filename else ""
        return f"it cannot pickle {finding.path} ({finding.kind}{place})"
    return None


def _loading_problem(parts: dict[str, Any], timeout: float) -> str | None:
    """Try to unpickle the parts in a spawned process. Return what went wrong, or None.

    torch's own loader cannot be left to find out. Its worker unpickles while it reads from a pipe.
    If it dies partway through a large dataset, the trainer blocks on that pipe for good. The trial
    process reads all of the bytes before it unpickles any.
    """
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_try_unpickling, args=(AtSpawn(parts), theirs), daemon=True)
    with ours, theirs:
        process.start()
        try:
            wait([ours, process.sentinel], timeout)
            problem = ours.recv() if ours.poll() else "the process died, or stalled"
        finally:
            process.kill()
            process.join()
    return f"its workers cannot load the dataset: {problem}" if problem else None


def _try_unpickling(payload: bytes, answers: Any) -> None:
    """In the trial process: unpickle the payload, and send back the error or None."""
    try:
        pickle.loads(payload)
    except Exception as error:
        answers.send(one_line(error))
    else:
        answers.send(None)
