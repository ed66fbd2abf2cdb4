"""Fetches the samples of one batch on several threads, for the loader's `fetch_threads`."""

from __future__ import annotations

import contextvars
import itertools
import queue
import threading
import weakref
from typing import Any

import torch

from safeloader._process import status


class ThreadedBatch:
    """A batch whose samples are fetched on threads. It then serves as a dataset of just those.

    It has the settings that torch keeps for each thread, which a fetching thread must take over.
    """

    def __init__(self, dataset: Any, indices: list[Any]) -> None:
        self.dataset, self.indices = dataset, indices
        self.samples: dict[int, Any] = {}  # these two are by the position in the batch
        self.errors: dict[int, BaseException] = {}
        self.has_grad = torch.is_grad_enabled()
        self.autocast = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")
        self.is_wanted = True
        self.answered = itertools.count(1)
        self.finished: queue.SimpleQueue[None] = queue.SimpleQueue()

    def __getitem__(self, position: int) -> Any:
        if position in self.errors:
            raise self.errors.pop(position)
        return self.samples[position]


_Jobs = queue.SimpleQueue[tuple[ThreadedBatch, int] | None]  # a position in a batch, or the end


class FetchThreads:
    """Threads that fetch the samples of one batch at a time, for datasets that mostly wait.

    Each thread notes its sample in the status page. A `ThreadPoolExecutor` will not do. Python
    waits at exit for its threads, so Ctrl-C would not end a program in which a read is stuck.
    """

    def __init__(self, count: int, words: memoryview) -> None:
        self._words = words
        self._jobs: _Jobs = queue.SimpleQueue()
        self.close = weakref.finalize(self, self._jobs.put, None)
        for number in range(count):
            arguments = _work, self._jobs, words, status.THREADS + number % status.MOST_THREADS
            run = contextvars.copy_context().run
            threading.Thread(None, run, "safeloader-fetch", arguments, daemon=True).start()

    def fetch(self, dataset: Any, indices: list[Any]) -> ThreadedBatch:
        """Fetch these samples. If the epoch is abandoned, some are missing."""
        batch = ThreadedBatch(dataset, indices)
        self._words[status.POSITION] = status.SEVERAL
        try:
            for position in range(len(indices)):
                self._jobs.put((batch, position))
            if indices:
                batch.finished.get()
        finally:
            batch.is_wanted = False
        return batch


def _work(jobs: _Jobs, words: memoryview, word: int) -> None:
    """Fetch samples until told to end. `word` is this thread's word in the status page."""
    while job := jobs.get():
        batch, position = job
        if batch.is_wanted and words[status.DROPS_SENT] <= words[status.DROPS_DONE]:
            torch.set_grad_enabled(batch.has_grad)
            torch.set_autocast_enabled("cpu", batch.autocast[0])
            torch.set_autocast_dtype("cpu", batch.autocast[1])
            words[word] = position + 1
            try:
                batch.samples[position] = batch.dataset[batch.indices[position]]
            except BaseException as error:
                batch.errors[position] = error
            words[word] = 0
        finished = batch.finished if next(batch.answered) == len(batch.indices) else None
        del job, batch  # an idle thread must not keep the dataset
        if finished:
            finished.put(None)
    jobs.put(None)  # for the next thread
