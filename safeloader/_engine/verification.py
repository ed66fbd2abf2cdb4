"""`verify=N`: before a loader's first epoch, compares a worker's samples with the trainer's.

The comparison is the probe's, in `_check/probe.py`. This file decides whether it can be made, runs
it, and words the outcome. The epoch that follows must not be able to tell that it happened, so the
worker is a new process that ends afterwards, and the trainer's reading is undone.
"""

from __future__ import annotations

import dataclasses
import functools
import time
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from safeloader._check.packing import present
from safeloader._check.report import Report
from safeloader._compat import loading
from safeloader._engine.arguments import ARGUMENTS
from safeloader._engine.loader_state import LoaderState, state_of
from safeloader._engine.options import Options
from safeloader._engine.worker_iterator import WorkerIterator
from safeloader._errors import PicklabilityError

_IF_INTENDED = "If samples are meant to differ in a worker, leave verify out."
# A trial reads every sample in order, under one seed, whatever the user's loader does.
_PLAIN: dict[str, Any] = {
    "num_workers": None,
    "max_skipped": 0,
    "seeding": "worker",
    "fetch_threads": 1,
}


class TrialLoader(DataLoader[Any]):
    """The loader with which a probe reads samples in workers. Use it in a `with` block.

    It takes torch's arguments and ours, but not the options of `install`, and no summary counts it.
    With `like`, it starts workers as that loader does, and does not repeat that loader's warnings.
    """

    def __init__(self, dataset: Any, like: LoaderState | None = None, **arguments: Any) -> None:
        ours = {name: arguments.pop(name) for name in ARGUMENTS if name in arguments}
        super().__init__(dataset, **arguments)
        state = state_of(self)
        state.options = dataclasses.replace(like.options if like else Options(), **_PLAIN | ours)
        if like:
            state.announcer = like.announcer

    def check_worker_number_rationality(self) -> None:
        """Do nothing. It is by this method of torch's that `install` hears of a new loader."""

    def __iter__(self) -> Any:
        state = state_of(self)
        state.iterators.add(iterator := WorkerIterator(self, state))
        return iterator

    def __enter__(self) -> TrialLoader:
        return self

    def __exit__(self, *exception: object) -> None:
        state_of(self).close()


def verify(loader: DataLoader[Any], state: LoaderState, shares_objects: bool) -> None:
    """Compare a worker's first samples with the trainer's, and set `state.verification`.

    Raises `PicklabilityError` if they differ, and warns if they cannot be compared.
    `shares_objects` says that the dataset holds an object of `multiprocessing`, such as a queue.
    """
    from safeloader._check import kinds
    from safeloader._check.probe import Trial

    options, began = state.options, time.perf_counter()
    if shares_objects and isinstance(loader.dataset, IterableDataset):
        doubts = [
            "The dataset is iterable, and shares a queue or a value between processes. "
            "Reading it could use samples up."
        ]
    else:
        sent = present(loading.roots(loader.dataset, loader.collate_fn, loader.worker_init_fn))
        make_loader = functools.partial(TrialLoader, like=state)
        has_device = options.device is not None
        trial = Trial(make_loader, sent, {}, options.verify, options.import_script, has_device)
        theirs = trial.read_in_worker()
        findings, doubts = trial.compare(theirs)
        # A sample that fails in both places is no difference. The epoch will raise or skip it.
        if faults := [each for each in findings if each.kind != kinds.SAMPLE_ERROR.name]:
            title = f"verify={options.verify}: a worker does not give the main process's samples"
            differs = any(each.kind == kinds.DIFFERENT_SAMPLE.name for each in faults)
            report = Report(tuple(faults), (_IF_INTENDED,) if differs else (), (), title)
            raise PicklabilityError(str(report), report)
        doubts += [f"{each.path}: {each._headline}." for each in findings]
    state.verifying_seconds = time.perf_counter() - began
    if doubts:
        text = f"Not verified, despite verify={options.verify}. {' '.join(doubts)}"
        state.warn_once(text)
    else:
        count = len(theirs.samples)
        samples = "sample is" if count == 1 else f"{count} samples are"
        took = f"That took {state.verifying_seconds:.1f} s."
        text = f"Verified: the first {samples} the same in a worker. {took}"
    state.verification = text
