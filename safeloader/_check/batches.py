"""Explains, in a worker, why a batch cannot travel back to the trainer.

A path such as `batch['year'][3]` would not tell the user which sample to look at. So each offender
in the batch is also sought in the samples that the batch was made from, and is then reported as
`dataset[17]['year']`. An offender that is in no sample was made by `collate_fn`.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Sequence
from typing import Any

import cloudpickle
import numpy as np
import torch

from safeloader._check.causes import Cause, faults, grouped, unexplained
from safeloader._check.findings import describe_in_sample
from safeloader._check.picklers import LEFT_OUT, DryRun, Refusal, Sink, pickles_itself, reduce_array
from safeloader._check.places import place_of_sample
from safeloader._check.report import Report, count_objects
from safeloader._errors import PicklabilityError
from safeloader._inspection.graph import can_be_typed
from safeloader._transport import tokens

_MOST_INDICES = 8
_TENSOR_TYPES = (torch.Tensor, torch.UntypedStorage, torch.TypedStorage)


class BatchRun(DryRun):
    """Imitates the pickler of batches: it is cloudpickle, with any tensor and no open file."""

    starting = None

    def __init__(self) -> None:
        self._pickler = cloudpickle.Pickler(Sink())
        super().__init__(self._pickler.dispatch_table)

    def override(self, obj: Any) -> Any:
        cls = type(obj)
        # A class or a function that came from the trainer goes back as a token.
        if id(obj) in tokens.by_copy or cls in _TENSOR_TYPES:
            return LEFT_OUT
        if issubclass(cls, np.ndarray) and not pickles_itself(obj):
            return reduce_array(obj)
        if issubclass(cls, io.TextIOWrapper):
            raise pickle.PicklingError("an open file cannot be sent")
        return self._pickler.reducer_override(obj)


def explain_batch(
    batch: object,
    samples: list[Any] | None,
    indices: list[Any] | None,
    error: Exception,
    collate_fn: object = None,
) -> PicklabilityError:
    """Make the error to raise for a batch that could not be pickled.

    Args:
        batch: What `collate_fn` returned.
        samples: The samples that it was given, if they are known.
        indices: The keys of those samples in the dataset, if they have any.
        error: What pickling raised. It is shown only if no offender can be found.
        collate_fn: The function in which to look for the line of an offender that no sample has.
    """
    causes = _find_causes(batch, samples if isinstance(samples, list | tuple) else [], indices)
    info = torch.utils.data.get_worker_info()
    dataset = info.dataset if info else None
    collator = collate_fn if place_of_sample(collate_fn) else dataset  # if the user wrote it
    findings = tuple(
        describe_in_sample(cause, collator if cause.named.chain()[0].key == "batch" else dataset)
        for cause in causes or [unexplained("batch", batch, Refusal.of(error))]
    )
    title = f"{count_objects(findings)} cannot be pickled, so a batch cannot leave its worker"
    if indices and all(map(can_be_typed, shown := [*indices[:_MOST_INDICES]])):
        title += f" (indices {repr(shown)[1:-1]}{', ...' if len(indices) > len(shown) else ''})"
    report = Report(findings, _title=title)
    return PicklabilityError(str(report), report)


def _find_causes(batch: object, samples: Sequence[Any], indices: list[Any] | None) -> list[Cause]:
    """Find the causes in a batch, and trace each offender back to the sample that it came from.

    An offender that is in a sample gets a path such as `dataset[17]['year']`. Any other offender
    keeps its path in the batch.
    """
    run = BatchRun()
    run.try_out(batch)
    offenders = {*run.refusals}  # what `collate_fn` has dropped does no harm
    run.try_out(*samples)
    roots = {_sample_name(at, indices, len(samples)): sample for at, sample in enumerate(samples)}
    in_samples = [fault for fault in faults(run, roots) if id(fault.node.obj) in offenders]
    # The samples go first, because an object keeps the first path that leads to it.
    return grouped([*in_samples, *faults(run, {"batch": batch})])


def _sample_name(position: int, indices: list[Any] | None, count: int) -> str:
    """Name a sample as `dataset[17]` if its key is known, or else by its place in the batch."""
    if indices is not None and len(indices) == count:
        index = indices[position]
        if isinstance(index, np.integer) or (type(index) is torch.Tensor and index.ndim == 0):
            index = index.item()
        if can_be_typed(index):
            return f"dataset[{index!r}]"
    return f"samples[{position}]"
