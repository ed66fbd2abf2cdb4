"""Fetches the samples of one batch on several threads, for the loader's `fetch_threads`."""

from __future__ import annotations

import contextvars
import itertools
import queue
import threading
import weakref
from typing import Any

import torch

from safeloader._process.status import (
    DROPS_DONE,
    DROPS_SENT,
    MOST_THREADS,
    POSITION,
    SEVERAL,
    THREADS,
)

_Result = tuple[Any, BaseException | None]  # a sample, or the error in its place


class _ThreadedBatch:
    """A batch whose samples are being fetched on threads."""

    def __init__(self, dataset: Any, indices: list[Any]) -> None:
        self.dataset, self.indices = dataset, indices
        self.results: list[_Result] = [(None, None)] * len(indices)
        self.modes = _torch_modes()
        self.is_wanted = True
        self.answered = itertools.count(1)
        self.finished: queue.SimpleQueue[None] = queue.SimpleQueue()


class FetchThreads:
    """Threads that fetch the samples of one batch at a time, for datasets that mostly wait.

    Each thread notes its sample in the status page. A `ThreadPoolExecutor` will not do. Python
    waits at exit for its threads, so Ctrl-C would not end a program in which a read is stuck.
    """

    def __init__(self, count: int, words: memoryview) -> None:
        self._words = words
        self._jobs: queue.SimpleQueue[tuple[_ThreadedBatch, int] | None] = queue.SimpleQueue()
        self.close = weakref.finalize(self, self._jobs.put, None)
        for number in range(count):
            arguments = _work, self._jobs, words, THREADS + number % MOST_THREADS
            run = contextvars.copy_context().run
            threading.Thread(None, run, "safeloader-fetch", arguments, daemon=True).start()

    def fetch(self, dataset: Any, indices: list[Any]) -> list[_Result]:
        """Fetch these samples, and return them in order.

        If the epoch is abandoned, some are missing.
        """
        batch = _ThreadedBatch(dataset, indices)
        self._words[POSITION] = SEVERAL
        try:
            for position in range(len(indices)):
                self._jobs.put((batch, position))
            if indices:
                batch.finished.get()
        finally:
            batch.is_wanted = False
        return batch.results


def _work(
    jobs: queue.SimpleQueue[tuple[_ThreadedBatch, int] | None], words: memoryview, word: int
) -> None:
    """Fetch samples until told to end. `word` is this thread's word in the status page."""
    modes = None
    while job := jobs.get():
        batch, position = job
        if batch.modes != modes:
            _set_torch_modes(*(modes := batch.modes))
        if batch.is_wanted and words[DROPS_SENT] <= words[DROPS_DONE]:
            words[word] = position + 1
            try:
                batch.results[position] = batch.dataset[batch.indices[position]], None
            except BaseException as error:
                batch.results[position] = None, error
            words[word] = 0
        finished = batch.finished if next(batch.answered) == len(batch.indices) else None
        del job, batch  # an idle thread must not keep the dataset
        if finished:
            finished.put(None)
    jobs.put(None)  # for the next thread


def _torch_modes() -> tuple[bool, bool, torch.dtype]:
    """The settings that torch keeps for each thread, which a fetching thread must take over."""
    autocast = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")
    return torch.is_grad_enabled(), *autocast


def _set_torch_modes(grad: bool, autocast: bool, dtype: torch.dtype) -> None:
    torch.set_grad_enabled(grad)
    torch.set_autocast_enabled("cpu", autocast)
    torch.set_autocast_dtype("cpu", dtype)
