"""Tries a dataset in a real worker, and compares its samples with those of this process.

That a dataset can be pickled does not show that it works in a worker. It may fail as it is loaded,
or quietly give other samples because a new process lacks some state. A `Probe` finds both:

1. It reads the first samples in one worker, under a fixed seed.
2. It reads the same samples in this process, under the same seed. `unchanged` then puts back what
   that reading changed. `verify=` reads them in a fork instead, which only Linux can do safely.
3. `first_difference` compares each pair, and names the field that differs, as in `dataset[1]['x']`.

A difference is no finding if it has an innocent explanation: a `worker_init_fn`, which runs only in
the worker, or samples that also differ between two readings here. It is then only a note.

A probe also checks that plain pickle can send the samples back, and that two workers do not repeat
each other's stream.
"""

from __future__ import annotations

import contextvars
import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch.utils import data

from safeloader._check import findings, kinds, places
from safeloader._check.causes import find_causes
from safeloader._check.comparing import first_difference, outline
from safeloader._check.packing import packing_causes
from safeloader._check.picklers import PlainRun
from safeloader._check.report import Finding, Report
from safeloader._errors import PicklabilityError, WorkerCudaError
from safeloader._inspection.graph import class_attribute
from safeloader._interrupts import raise_if_from_handler
from safeloader._lint.undo import unchanged
from safeloader._loader.trial_loader import TrialLoader
from safeloader._worker import probing

_SEED = "probe"
_SECONDS_PER_SAMPLE = 120
_SAMPLES_TO_SEE_REPEATS = 4


class _Reading(NamedTuple):
    """The samples that could be read, and the error that ended the reading early, if any."""

    samples: list[Any]
    error: Exception | None

    @classmethod
    def of(cls, samples: Iterator[Any]) -> _Reading:
        taken: list[Any] = []
        try:
            taken.extend(samples)  # which keeps what came before an error
        except Exception as error:
            raise_if_from_handler(error)
            return cls(taken, error)
        return cls(taken, None)


@dataclass
class Probe:
    """Reads the first samples of a dataset in a worker and in this process, and compares them."""

    sent: dict[str, Any]  # what a loader would send, by name. The dataset comes first.
    kept: dict[str, object]  # the loader's sampler, as `sampler_parts` gives it, or nothing
    count: int  # how many samples to read
    import_script: bool | None
    has_device: bool  # whether workers may move tensors to CUDA

    def __post_init__(self) -> None:
        self._name, self._dataset = next(iter(self.sent.items()))
        self._is_stream = issubclass(type(self._dataset), data.IterableDataset)
        self._tag = functools.partial(probing.tagged, self.sent.get("collate_fn"))
        self._findings: list[Finding] = []
        self._in_samples: list[Finding] = []  # what only safeloader can send back from a worker
        self._notes: list[str] = []

    def add_to(self, report: Report, pickler: str) -> Report:
        """Try the dataset in real workers, and add their findings and notes to the report."""
        if report.findings and packing_causes(self.sent, self.import_script):
            self._notes.append("No worker was tried: fix the above first.")
        else:
            self._run(pickler)
        found = *report.findings, *self._findings, *self._in_samples
        if self._findings or self._in_samples:
            title = f"{len(found)} problem{'s' * (len(found) > 1)} found"
            fine = tuple(name for name in report._fine if name != self._name)
            is_carried = not self._findings and (report._is_carried or report.ok)
            report = replace(report, _title=title, _fine=fine, _is_carried=is_carried)
        return replace(report, findings=found, notes=(*report.notes, *self._notes))

    def _run(self, pickler: str) -> None:
        if not self._is_stream and class_attribute(type(self._dataset), "__len__") is not None:
            self.count = min(self.count, len(self._dataset))
        theirs = _Reading.of(sample for _, sample in self._from_workers(1, self.count, _SEED))
        self._compare(theirs)
        if pickler == "pickle":  # torch's loader would send the samples back with plain pickle
            samples = {self._path(n): sample for n, sample in enumerate(theirs.samples)}
            causes = find_causes(PlainRun(), samples)
            found = (findings.describe_in_sample(cause, self._dataset) for cause in causes)
            self._in_samples += itertools.filterfalse(_is_ignored, found)
        if self._is_stream and theirs.error is None and self._workers_repeat_each_other():
            self._notes.append(
                f"Two workers gave the same samples: each one repeats the whole of {self._name}. "
                "In __iter__, take a share by torch.utils.data.get_worker_info().id."
            )

    def _path(self, at: int) -> str:
        """An expression for the sample at this position."""
        return f"list({self._name})[{at}]" if self._is_stream else f"{self._name}[{at}]"

    def _compare(self, theirs: _Reading) -> None:
        """Read the samples in this process, and record how the worker's reading differs."""
        if isinstance(theirs.error, PicklabilityError) and hasattr(theirs.error, "report"):
            self._findings += theirs.error.report.findings
            return
        ours = self._read_here()
        if theirs.error is not None:
            self._explain_error(theirs.error, len(theirs.samples), ours)
        elif ours.error is not None:
            self._notes.append(f"Samples were not compared: reading here raised {ours.error!r}.")
        elif found := self._difference(ours.samples, [*map(outline, theirs.samples)]):
            if "worker_init_fn" in self.sent:
                self._notes.append(f"{found.path} differs in a worker, after worker_init_fn.")
            elif self._difference(ours.samples, self._read_here().samples):
                self._notes.append(
                    f"{found.path} changes from one reading to the next, even under one seed. "
                    "It may depend on the clock, or on a generator that is made without a seed."
                )
            elif not _is_ignored(found):
                self._findings.append(found)

    def _workers_repeat_each_other(self) -> bool:
        """Whether two workers, each with its usual seed, give the same samples of a stream."""
        count = 2 * max(self.count, _SAMPLES_TO_SEE_REPEATS)
        tagged = _Reading.of(self._from_workers(2, count, None)).samples
        first, second = ([outline(sample) for who, sample in tagged if who == n] for n in (0, 1))
        return bool(first and second) and not any(map(first_difference, first, second))

    def _from_workers(self, workers: int, count: int, seed: str | None) -> Iterator[Any]:
        """Yield samples from new workers, each in a pair with the id of its worker."""
        with TrialLoader(
            self._dataset,
            batch_size=None,
            sampler=None if self._is_stream else range(count),
            num_workers=workers,
            collate_fn=self._tag,
            worker_init_fn=functools.partial(probing.begin, self.sent.get("worker_init_fn"), seed),
            timeout=_SECONDS_PER_SAMPLE,
            generator=torch.Generator(),  # or else the loader would draw from the global generator
            device="cpu" if self.has_device else None,
            pickling="quiet",
            reuse_workers=False,
            import_script=self.import_script,
        ) as loader:
            yield from itertools.islice(loader, count)

    def _read_here(self) -> _Reading:
        """Read the outlines of the samples in this process, and leave the dataset as it was."""

        def outlines() -> Iterator[Any]:
            probing.begin(None, _SEED, 0)
            indexed = (self._dataset[index] for index in range(self.count))
            for each in itertools.islice(self._dataset if self._is_stream else indexed, self.count):
                yield outline(self._tag(each)[1])

        with unchanged(self._dataset, thorough=True):
            return contextvars.copy_context().run(_Reading.of, outlines())

    def _difference(self, ours: list[Any], theirs: list[Any]) -> Finding | None:
        """Make one finding for all the outlines that differ between two readings, if any do."""
        pairs = itertools.zip_longest(ours, theirs, fillvalue="no more samples")
        found = {
            self._path(position) + difference.suffix: difference
            for position, pair in enumerate(pairs)
            if (difference := first_difference(*pair))
        }
        if not found:
            return None
        path, *others = found
        kind = kinds.DIFFERENT_SAMPLE
        kind = kind._replace(reason=kind.reason.format(found[path].left, found[path].right))
        return findings.new_finding(path, kind, self._place(), len(found), tuple(others[:3]))

    def _place(self) -> places.Place | None:
        """The line that makes the samples, or else the line that asked for the check."""
        return places.place_of_sample(self._dataset) or places.place_of_caller()

    def _explain_error(self, error: Exception, position: int, ours: _Reading) -> None:
        """Record the error that the worker raised at this position.

        If this process got the same type of error at the same sample, the dataset is at fault and
        not the worker. But under a custom sampler that is only a note, because a probe reads the
        keys 0, 1, 2 and so on, which the dataset may not have.
        """
        here_too = type(ours.error) is type(error) and len(ours.samples) == position
        from_zero = data.RandomSampler, data.SequentialSampler  # other samplers may give any keys
        if here_too and not all(type(sampler) in from_zero for sampler in self.kept.values()):
            self._notes.append(
                f"Samples were not compared: {self._path(position)} raised {ours.error!r}. "
                "A check does not ask the sampler which keys the dataset takes."
            )
            return
        kind = kinds.SAMPLE_ERROR if here_too else kinds.WORKER_ERROR
        if isinstance(error, WorkerCudaError):
            kind = kinds.CUDA_IN_WORKER
        # An error that no worker has raised, such as a time-out, is quoted whole.
        message, line = vars(error).get("_in_worker") or (f"{type(error).__name__}: {error}", None)
        kind = kind._replace(reason=kind.reason.format(message))
        path = self._path(position) if here_too or position else self._name
        place = (line and places.place_at(*line)) or self._place()
        self._findings.append(findings.new_finding(path, kind, place))


def _is_ignored(finding: Finding) -> bool:
    return places.has_ignore_comment(finding.filename, finding.lineno)
