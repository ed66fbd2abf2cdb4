"""`verify=N`: compares the first batches of an epoch with those of two forks of the trainer.

The batches are the epoch's own, so the sampler, `worker_init_fn` and `collate_fn` all take part,
and the trainer reads no sample. Each fork plays the first worker, and is given the same indices. If
the two forks agree and the worker does not, a spawned process lacks something, and `next()` raises.
If the forks differ or fail, nothing follows, and the outcome is "not verified".
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader

from safeloader._batches.batches import NO_BATCH
from safeloader._batches.messages import Done
from safeloader._check import kinds
from safeloader._check.comparing import Difference, first_difference, outline
from safeloader._check.findings import new_finding
from safeloader._check.places import place_of_caller, place_of_sample
from safeloader._check.report import Report
from safeloader._device import resolve_device
from safeloader._engine.group import WorkerGroup
from safeloader._engine.loader_state import LoaderState
from safeloader._engine.stats import Verdict
from safeloader._engine.tasks import Task
from safeloader._engine.verify.reference import Expected, NoReference, ReferenceFork
from safeloader._errors import PicklabilityError

_SECONDS = 60.0  # for a fork's batch, unless the loader has a timeout
_IF_INTENDED = "If samples are meant to differ in a worker, leave verify out."
_SHARES = "The dataset shares a queue, lock or value. Reading it could use samples up."
_RESUMED = "The epoch was resumed, and only an epoch's first batches can be compared."


class Verifier:
    """Verifies one epoch, and records the outcome in the loader's `verification`."""

    def __init__(
        self, loader: DataLoader[Any], state: LoaderState, group: WorkerGroup, is_resumed: bool
    ) -> None:
        self._outcome, self._wanted = state.verification, state.options.verify
        self._dataset, self._seconds = loader.dataset, loader.timeout or _SECONDS
        self._warn: Callable[[str], None] = group.notices.append
        self._any_worker = group.config.batching.seeded  # whether any worker may make any batch
        self._forks: list[ReferenceFork] = []
        self._expected: dict[int, Expected] = {}  # by the batch's number
        self._asked = self._compared = 0  # samples
        device, config = resolve_device(state.options.device), group.config
        with self._step():
            if group.shares_lock or is_resumed:
                raise NoReference(_RESUMED if is_resumed else _SHARES)
            for worker in (0, config.num_workers - 1 if self._any_worker else 0):
                as_worker = config._replace(worker_id=worker)
                self._forks.append(
                    ReferenceFork(loader, as_worker, str(device) if device else None)
                )

    def before_sending(self, task: Task) -> None:
        """Have the forks make a task's batch, before a worker can put its samples into a cache."""
        if not self._forks or task.result is not None or not (self._any_worker or task.worker == 0):
            return
        with self._step():
            for fork in self._forks:
                fork.ask(task.number, task.indices)
            expected, again = (fork.answer(self._seconds) for fork in self._forks)
            if difference := first_difference(expected.batch, again.batch):
                path = _path(task.number, difference)
                raise NoReference(f"{path} differs between two forks as well.")
            self._expected[task.number] = expected
            self._asked += expected.samples
            if expected.exhausted or self._asked >= self._wanted:
                self.close()

    def check(self, done: Done, is_last: bool) -> None:
        """Raise `PicklabilityError` if a worker's batch is not the one that the forks have made."""
        if (expected := self._expected.pop(done.number, None)) is not None:
            with self._step():
                self._compare(done, expected)
        is_over = is_last or not (self._forks or self._expected)
        if is_over and self._compared and self._outcome.verdict is Verdict.OPEN:
            self._outcome.verdict = Verdict.VERIFIED

    def _compare(self, done: Done, expected: Expected) -> None:
        if done.failure:
            raise NoReference(f"Batch {done.number} failed in a worker, but not in a fork.")
        got = None if done.batch is NO_BATCH else outline(done.batch)
        if difference := first_difference(expected.batch, got):
            path = _path(done.number, difference)
            if expected.may_vary:
                raise NoReference(f"{path} differs, perhaps only by its random draws.")
            self._outcome.text = ""
            raise self._error(path, difference)
        self._compared = min(self._wanted, self._compared + expected.samples)
        samples = "sample is" if self._compared == 1 else f"{self._compared} samples are"
        self._outcome.text = f"Verified: the first {samples} the same in a worker as in a fork."

    def close(self) -> None:
        """End the forks. The batches that they have made are still compared."""
        while self._forks:
            self._forks.pop().close()

    def _error(self, path: str, difference: Difference) -> PicklabilityError:
        kind = kinds.DIFFERENT_SAMPLE
        kind = kind._replace(reason=kind.reason.format(difference.left, difference.right))
        finding = new_finding(path, kind, place_of_sample(self._dataset) or place_of_caller())
        title = f"verify={self._wanted}: a worker does not give the main process's samples"
        report = Report((finding,), (_IF_INTENDED,), (), title)
        return PicklabilityError(str(report), report)

    @contextlib.contextmanager
    def _step(self) -> Iterator[None]:
        """Time the block. If it raises `NoReference`, stop verifying, and warn."""
        began = time.perf_counter()
        try:
            yield
        except NoReference as doubt:
            self.close()
            self._expected.clear()
            self._outcome.verdict = Verdict.NOT_VERIFIED
            self._outcome.text = f"Not verified, despite verify={self._wanted}. {doubt}"
            self._warn(self._outcome.text)
        finally:
            self._outcome.seconds += time.perf_counter() - began


def _path(number: int, difference: Difference) -> str:
    return f"batches[{number}]{difference.suffix}"
