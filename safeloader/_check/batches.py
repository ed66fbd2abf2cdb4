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

from safeloader._check.causes import Cause, Causes, FaultFinder, find_causes, unexplained
from safeloader._check.findings import describe_in_sample, place_of_sample
from safeloader._check.kinds import TOO_DEEP
from safeloader._check.picklers import (
    LEFT_OUT,
    PROTOCOL,
    Refusal,
    Rules,
    Sink,
    pickles_itself,
    reduce_array,
)
from safeloader._check.report import Report, count_objects
from safeloader._errors import PicklabilityError
from safeloader._inspection.graph import can_be_typed
from safeloader._transport import tokens

_MOST_INDICES = 8
_TENSOR_TYPES = (torch.Tensor, torch.UntypedStorage, torch.TypedStorage)


class BatchRules(Rules):
    """The rules by which a batch is pickled: cloudpickle's, with any tensor and no open file."""

    def new_pickler(self) -> pickle.Pickler:
        pickler: pickle.Pickler = _BatchPickler(Sink(), PROTOCOL)
        return pickler


class _BatchPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Imitates the pickler that encodes a batch, but copies no tensor and no array."""

    def reducer_override(self, obj: Any) -> Any:
        cls = type(obj)
        # A class or a function that came from the trainer goes back as a token.
        if id(obj) in tokens.by_copy or cls in _TENSOR_TYPES:
            return LEFT_OUT
        if issubclass(cls, np.ndarray) and not pickles_itself(obj):
            return reduce_array(obj)
        if issubclass(cls, io.TextIOWrapper):
            raise pickle.PicklingError("an open file cannot be sent")
        return super().reducer_override(obj)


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
        describe_in_sample(cause, collator if cause.root == "batch" else dataset)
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
    in_batch = find_causes({"batch": batch}, BatchRules())
    if any(cause.kind is TOO_DEEP for cause in in_batch):
        return in_batch  # the unbounded walk below might never end
    faults = [*FaultFinder(BatchRules()).faults("batch", batch)]
    offenders = {id(fault.node.obj) for fault in faults}
    causes, finder = Causes(), FaultFinder(BatchRules())
    # The samples go first, because an object keeps the first path that is added for it.
    for position, sample in enumerate(samples):
        name = _sample_name(position, indices, len(samples))
        for fault in finder.faults(name, sample, bounded=True):
            if id(fault.node.obj) in offenders:  # what `collate_fn` dropped does no harm
                causes.add(fault)
    for fault in faults:
        causes.add(fault)
    return causes.in_order()


def _sample_name(position: int, indices: list[Any] | None, count: int) -> str:
    """Name a sample as `dataset[17]` if its key is known, or else by its place in the batch."""
    if indices is not None and len(indices) == count:
        index = indices[position]
        if isinstance(index, np.integer) or (type(index) is torch.Tensor and index.ndim == 0):
            index = index.item()
        if can_be_typed(index):
            return f"dataset[{index!r}]"
    return f"samples[{position}]"
