"""Tries a dataset in a real worker, and compares its samples with the trainer's.

That a dataset can be pickled does not show that it works in a worker. It may fail as it is loaded,
or quietly give other samples because a new process lacks some state. `Trial.compare` finds both:

1. It reads the first samples in one worker, under a fixed seed.
2. It reads the same samples in this process, under the same seed. `unchanged` then puts back what
   that reading changed.
3. `first_difference` compares each pair, and names the field that differs, as in `dataset[1]['x']`.

A difference is no finding if it has an innocent explanation: a `worker_init_fn`, which runs only in
the worker, or samples that also differ between two readings here. It is then only a note.

`add_probe` carries out the `probe=` of `check_picklable`. It makes that comparison, and also checks
that plain pickle can send the samples back, and that two workers do not repeat each other's stream.
The class of the loader is an argument, because the loader is built on this package.
"""

from __future__ import annotations

import contextlib
import contextvars
import copy
import functools
import itertools
import pickle
import random
import re
import reprlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import data

from safeloader._check import kinds
from safeloader._check.batches import can_travel
from safeloader._check.causes import plain_causes
from safeloader._check.findings import (
    Place,
    describe_in_sample,
    new_finding,
    place_at,
    place_of_caller,
    place_of_sample,
)
from safeloader._check.packing import packing_causes
from safeloader._check.picklers import Survey
from safeloader._check.report import Finding, Report
from safeloader._check.undo import unchanged
from safeloader._containers.shared_cache import keep_writes_private
from safeloader._errors import PicklabilityError, WorkerCudaError
from safeloader._inspection.graph import ATOMS, class_attribute
from safeloader._user_code import is_user_file, namespace_of

_SEED = 0
_SECONDS_PER_SAMPLE = 120
_SAMPLES_TO_SEE_REPEATS = 4
_DEEPEST_FIELD = 50
# A worker computes on one thread, which changes the order of floating-point sums.
_TOLERANCE = 1e-5
# A frame as Python's tracebacks give it, or as safeloader's own errors do.
_FRAME = re.compile(r'File "(.+)", line (\d+), in (\S+)|^\s*(\S+):(\d+), in (\S+)', re.MULTILINE)


def add_probe(report: Report, trial: Trial, pickler: str) -> Report:
    """Try the dataset in real workers, and add their findings and notes to the report."""
    if report.findings and not trial.can_be_sent():
        return replace(report, notes=(*report.notes, "No worker was tried: fix the above first."))
    theirs = trial.read_in_worker()
    findings, notes = trial.compare(theirs)
    if pickler == "pickle":  # torch's loader would have to send the samples back with plain pickle
        samples = Survey({trial.path(n): sample for n, sample in enumerate(theirs.samples)})
        findings += [describe_in_sample(cause, trial.dataset) for cause in plain_causes(samples)]
    if trial.is_stream and theirs.error is None and trial.workers_repeat_each_other():
        notes.append(
            f"Two workers gave the same samples: each one repeats the whole of {trial.name}. "
            "In __iter__, take a share by torch.utils.data.get_worker_info().id."
        )
    if findings:
        count = len(report.findings) + len(findings)
        fine = tuple(name for name in report._fine if name != trial.name)
        report = replace(report, _title=f"{count} problem{'s' * (count > 1)} found", _fine=fine)
    return replace(report, findings=(*report.findings, *findings), notes=(*report.notes, *notes))


class Reading(NamedTuple):
    """The samples that could be read, and the error that ended the reading early, if any."""

    samples: list[Any]
    error: Exception | None

    @classmethod
    def of(cls, samples: Iterator[Any]) -> Reading:
        taken = []
        try:
            for sample in samples:
                taken.append(sample)
        except Exception as error:
            return cls(taken, error)
        return cls(taken, None)


class Trial:
    """Reads the first samples of a dataset in a worker and in this process, and compares them.

    Args:
        loader_class: `TrialLoader`, from `_engine/trial_loader.py`.
        sent: What a loader would send, by name. The dataset comes first, and may be followed by
            "collate_fn" and "worker_init_fn".
        kept: The loader's sampler, as `sampler_parts` gives it, or an empty dict.
        count: How many samples to read.
        import_script: The loader's argument of that name.
        has_device: Whether the loader has a device, so that workers may move tensors to CUDA.
    """

    def __init__(
        self,
        loader_class: Callable[..., Any],
        sent: dict[str, Any],
        kept: dict[str, object],
        count: int,
        import_script: bool | None = None,
        has_device: bool = False,
    ) -> None:
        self.name, self.dataset = next(iter(sent.items()))
        self.is_stream = issubclass(type(self.dataset), data.IterableDataset)
        self._loader_class, self._sent, self._kept = loader_class, sent, kept
        self._asked_count, self._import_script, self._has_device = count, import_script, has_device
        self._init = sent.get("worker_init_fn")
        self._tag = _TagSample(sent.get("collate_fn"))

    @functools.cached_property
    def _count(self) -> int:
        """How many samples to read: as many as were asked for, or fewer if the dataset is short."""
        sized = not self.is_stream and class_attribute(type(self.dataset), "__len__") is not None
        return min(self._asked_count, len(self.dataset)) if sized else self._asked_count

    def path(self, position: int) -> str:
        """An expression for the sample at this position."""
        return f"list({self.name})[{position}]" if self.is_stream else f"{self.name}[{position}]"

    def can_be_sent(self) -> bool:
        return not packing_causes(self._sent, self._import_script)

    def read_in_worker(self) -> Reading:
        """Read the samples in one new worker, under the fixed seed."""
        tagged = self._from_workers(1, self._count, seeded=True)
        return Reading.of(sample for _, sample in tagged)

    def read_here(self) -> Reading:
        """Read the samples in this process, and leave the dataset as it was."""
        with unchanged(self.dataset, thorough=True):
            return contextvars.copy_context().run(Reading.of, self._from_trainer())

    def compare(self, theirs: Reading) -> tuple[list[Finding], list[str]]:
        """Read the samples in this process, and compare them with the worker's reading, `theirs`.

        Returns the findings and the notes.
        """
        if isinstance(theirs.error, PicklabilityError) and hasattr(theirs.error, "report"):
            return [*theirs.error.report.findings], []
        ours = self.read_here()
        if theirs.error is not None:
            return self._explain_error(theirs.error, len(theirs.samples), ours)
        if ours.error is not None:
            return [], [f"Samples were not compared: reading here raised {ours.error!r}."]
        if (difference := self._difference(ours, theirs)) is None:
            return [], []
        if self._init is not None:
            return [], [f"{difference.path} differs in a worker, after worker_init_fn."]
        if self._difference(ours, self.read_here()) is not None:
            return [], [
                f"{difference.path} changes from one reading to the next, even under one seed. "
                "It may depend on the clock, or on a generator that is made without a seed."
            ]
        return [difference], []

    def workers_repeat_each_other(self) -> bool:
        """Whether two workers, each with its usual seed, give the same samples of a stream."""
        count = 2 * max(self._count, _SAMPLES_TO_SEE_REPEATS)
        tagged = Reading.of(self._from_workers(2, count, seeded=False)).samples
        first, second = ([sample for who, sample in tagged if who == n] for n in (0, 1))
        return bool(first and second) and not any(map(first_difference, first, second))

    def _from_workers(self, workers: int, count: int, *, seeded: bool) -> Iterator[Any]:
        """Yield samples from new workers, each in a pair with the id of its worker."""
        with self._loader_class(
            self.dataset,
            batch_size=None,
            sampler=None if self.is_stream else range(count),
            num_workers=workers,
            collate_fn=self._tag,
            worker_init_fn=_InitWorker(self._init, seeded),
            timeout=_SECONDS_PER_SAMPLE,
            generator=torch.Generator(),  # or else the loader would draw from the global generator
            device="cpu" if self._has_device else None,
            pickling="quiet",
            reuse_workers=False,
            import_script=self._import_script,
        ) as loader:
            yield from itertools.islice(loader, count)

    def _from_trainer(self) -> Iterator[Any]:
        """Yield a copy of each sample as this process reads it, under the fixed seed."""
        keep_writes_private()
        _seed_all()
        indexed = (self.dataset[index] for index in range(self._count))
        for sample in itertools.islice(self.dataset if self.is_stream else indexed, self._count):
            _, sample = self._tag(sample)
            # The sample may be a part of the dataset, which is about to be restored.
            with contextlib.suppress(Exception):
                sample = copy.deepcopy(sample)
            yield sample

    def _difference(self, ours: Reading, theirs: Reading) -> Finding | None:
        """Make one finding for all the samples that differ between two readings, if any do."""
        pairs = itertools.zip_longest(ours.samples, theirs.samples, fillvalue="no more samples")
        found = [
            (self.path(position), difference)
            for position, pair in enumerate(pairs)
            if (difference := first_difference(*pair))
        ]
        if not found:
            return None
        paths = [path + difference.suffix for path, difference in found[:4]]
        first, kind = found[0][1], kinds.DIFFERENT_SAMPLE
        kind = kind._replace(reason=kind.reason.format(first.left, first.right))
        place = place_of_sample(self.dataset) or place_of_caller()
        return new_finding(paths[0], kind, place, len(found), tuple(paths[1:]))

    def _explain_error(
        self, error: Exception, position: int, ours: Reading
    ) -> tuple[list[Finding], list[str]]:
        """Return the findings and notes for an error that the worker raised at this position.

        If this process got the same type of error at the same sample, the dataset is at fault and
        not the worker. But under a custom sampler that is only a note, because the trial reads the
        keys 0, 1, 2 and so on, which the dataset may not have.
        """
        here_too = type(ours.error) is type(error) and len(ours.samples) == position
        from_zero = data.RandomSampler, data.SequentialSampler  # other samplers may give any keys
        if here_too and not all(type(sampler) in from_zero for sampler in self._kept.values()):
            return [], [
                f"Samples were not compared: {self.path(position)} raised {ours.error!r}. "
                "A check does not ask the sampler which keys the dataset takes."
            ]
        kind = kinds.SAMPLE_ERROR if here_too else kinds.WORKER_ERROR
        text = f"{type(error).__name__}: {error}".strip()
        path = self.path(position) if here_too or position else self.name
        place = _last_user_frame(text) or place_of_sample(self.dataset) or place_of_caller()
        reason, _, own_fix = _without_traceback(text).partition("Fix: ")
        if not isinstance(error, WorkerCudaError):  # other advice is about the trial's own loader
            own_fix = ""
        kind = kind._replace(reason=kind.reason.format(reason.strip()), fix=own_fix or kind.fix)
        return [new_finding(path, kind, place)], []


def _last_user_frame(text: str) -> Place | None:
    """The user's innermost line in a worker's traceback, which arrives as text."""
    for match in reversed([*_FRAME.finditer(text)]):
        filename, lineno, scope = filter(None, match.groups())
        if is_user_file(filename) and (place := place_at(filename, int(lineno), scope)):
            return place
    return None


def _without_traceback(text: str) -> str:
    """The end of an error's text, after the indented lines of its traceback."""
    lines = text.splitlines()
    indented = [n for n, line in enumerate(lines) if line.startswith("  ")]
    return "\n".join(lines[indented[-1] + 1 :] or lines) if indented else text


# What runs in the worker


def _seed_all() -> None:
    random.seed(_SEED)
    np.random.seed(_SEED)
    torch.default_generator.manual_seed(_SEED)


@dataclass
class _InitWorker:
    """The trial's `worker_init_fn`, which calls the user's function first.

    If `seeded`, it then sets the same fixed seed under which the trainer reads its samples.
    """

    users: Callable[[int], object] | None
    seeded: bool

    def __call__(self, worker: int) -> None:
        keep_writes_private()
        if self.users is not None:
            self.users(worker)
        if self.seeded:  # last, since the user's function often sets seeds too
            _seed_all()


@dataclass
class _TagSample:
    """The trial's `collate_fn`. It pairs a sample with the id of the worker that read it.

    The user's `collate_fn` is called only for a sample that cannot be pickled, since it may turn
    that sample into something that can be.
    """

    users: Any

    def __call__(self, sample: object) -> tuple[int | None, object]:
        info = data.get_worker_info()
        if self.users is not None and not can_travel(sample):
            sample = self.users([sample])
        return info.id if info else None, sample


# Comparing two samples


class Difference(NamedTuple):
    """Where two samples differ, and what each has there."""

    suffix: str  # leads from the sample to the field, as `['x'][1]` does
    left: str
    right: str


class Outline(NamedTuple):
    """Stands for an object in a comparison, without needing its class."""

    class_name: str
    fields: dict[str, Any]

    def __repr__(self) -> str:
        return f"a {self.class_name} with {len(self.fields)} parts"


def outline(value: Any, depth: int = 0, seen: dict[int, tuple[Any, Any]] | None = None) -> Any:
    """Reduce a batch to tensors, arrays, plain values and `Outline`s, for `first_difference`.

    Any process can pickle and load the result, whichever classes the batch was made of.
    """
    if isinstance(value, torch.Tensor):
        return value.detach().as_subclass(torch.Tensor) if value.layout is torch.strided else value
    if type(value) in ATOMS or isinstance(value, np.generic | complex | set | frozenset):
        return value
    if isinstance(value, np.ndarray):
        return outline(value.tolist(), depth, seen) if value.dtype.hasobject else np.asarray(value)
    seen = {} if seen is None else seen
    if id(value) not in seen and depth <= _DEEPEST_FIELD:
        seen[id(value)] = value, None  # for a field that refers back to it
        fields = {suffix: outline(x, depth + 1, seen) for suffix, x in _fields(value).items()}
        seen[id(value)] = value, Outline(type(value).__qualname__, fields)
    return seen.get(id(value), (None, None))[1]


def first_difference(left: Any, right: Any, depth: int = 0) -> Difference | None:
    """Find the first field in which two samples differ, going through both side by side.

    The result is None if they are equal up to rounding, and also if there is no telling, as for
    objects that show no state.
    """
    if left is right or depth > _DEEPEST_FIELD:
        return None
    if _class_name(left) != _class_name(right):
        return _differ_wholly(left, right)
    if isinstance(left, torch.Tensor | np.ndarray | np.generic | float | complex):
        return _numeric_difference(left, right, depth)
    if type(left) in ATOMS or isinstance(left, set | frozenset):
        return None if left == right else _differ_wholly(left, right)
    ours, theirs = _fields(left), _fields(right)
    if ours.keys() != theirs.keys():
        return _differ_wholly(left, right)
    for suffix, part in ours.items():
        if inner := first_difference(part, theirs[suffix], depth + 1):
            return inner._replace(suffix=suffix + inner.suffix)
    return None


def _class_name(value: object) -> str:
    return value.class_name if type(value) is Outline else type(value).__qualname__


def _differ_wholly(left: object, right: object) -> Difference:
    return Difference("", reprlib.repr(left), reprlib.repr(right))


def _fields(value: Any) -> dict[str, Any]:
    """Return the parts of a value to compare, each under its suffix, such as `[0]` or `.label`.

    For a container these are its items. For any other object they are what pickle would save.
    """
    if type(value) is Outline:
        return value.fields
    if isinstance(value, Mapping):
        return {f"[{key!r}]": item for key, item in value.items()}
    if isinstance(value, list | tuple):
        return {f"[{position}]": item for position, item in enumerate(value)}
    try:
        reduction: Any = value.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
    except Exception:
        return {}
    if isinstance(reduction, str):
        return {}
    _, arguments, state, items, *_ = tuple(reduction) + (None,) * 2
    if type(state) is dict and state.keys() <= namespace_of(value).keys():
        fields = {f".{name}": item for name, item in state.items()}
    else:
        fields = {".__reduce_ex__(4)[2]": state}
    return {**fields, ".__reduce_ex__(4)[1]": arguments, "[:]": items and [*items]}


def _numeric_difference(left: Any, right: Any, depth: int) -> Difference | None:
    """Compare two tensors, arrays or numbers: first their dtypes and shapes, then their elements.

    Floating-point elements count as equal within `_TOLERANCE`.
    """
    if isinstance(left, torch.Tensor) and left.is_nested:
        return first_difference([*left.unbind()], [*right.unbind()], depth + 1)
    layouts = [f"{getattr(x, 'dtype', '')} of shape {(*np.shape(x),)}" for x in (left, right)]
    if layouts[0] != layouts[1]:
        return Difference("", *layouts)
    ours, theirs = _as_array(left), _as_array(right)
    if ours.dtype.kind in "fc":
        # The absolute tolerance shrinks with the values, so that tiny values can still differ.
        scale = float(np.abs(ours[np.isfinite(ours)]).max(initial=0))
        same = np.isclose(ours, theirs, _TOLERANCE, _TOLERANCE * min(scale, 1), equal_nan=True)
    elif ours.dtype.kind in "biu":
        same = ours == theirs
    else:
        return first_difference(ours.tolist(), theirs.tolist(), depth + 1)
    if same.all():
        return None
    index = tuple(map(int, np.unravel_index(same.argmin(), same.shape)))
    suffix = f"[{', '.join(map(str, index))}]" if index else ""
    return Difference(suffix, str(ours[index]), str(theirs[index]))


def _as_array(value: Any) -> np.ndarray[Any, Any]:
    """Convert a tensor of any kind, or a number, to a NumPy array that can be compared."""
    if not isinstance(value, torch.Tensor):
        return np.asarray(value)
    if value.is_meta:
        return np.zeros(0)
    tensor = value.detach().cpu().to_dense()
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    return (tensor.double() if tensor.is_floating_point() else tensor).numpy(force=True)
