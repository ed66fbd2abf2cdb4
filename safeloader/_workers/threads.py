"""Fetches the samples of one batch on several threads, for datasets that mostly wait."""

from __future__ import annotations

import contextvars
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from safeloader._workers.status import (
    DROPS_DONE,
    DROPS_SENT,
    MOST_THREADS,
    POSITION,
    SEVERAL,
    THREADS,
)

Result = tuple[Any, Exception | None]  # a sample, or the error in its place


class FetchThreads:
    """Each thread notes its sample in the status page, so that a crash or a stall can name it."""

    def __init__(self, count: int, words: memoryview) -> None:
        self._count = count
        self._words = words
        self._executor = ThreadPoolExecutor(count, "safeloader-fetch")

    def fetch(self, dataset: Any, indices: list[Any]) -> list[Result]:
        """The results in the order of `indices`. If the epoch is abandoned, some are missing."""
        words, waiting = self._words, deque(enumerate(indices))
        results: list[Result] = [(None, None)] * len(indices)
        modes = _torch_modes()

        def work(word: int) -> None:
            if _torch_modes() != modes:
                _set_torch_modes(*modes)
            while words[DROPS_SENT] <= words[DROPS_DONE]:
                try:
                    position, index = waiting.popleft()
                except IndexError:
                    break
                words[word] = position + 1
                try:
                    results[position] = dataset[index], None
                except Exception as error:
                    results[position] = None, error
            words[word] = 0

        words[POSITION] = SEVERAL
        try:
            running = [
                self._executor.submit(
                    contextvars.copy_context().run, work, THREADS + number % MOST_THREADS
                )
                for number in range(min(self._count, len(indices)))
            ]
            for future in running:
                future.result()
        finally:
            waiting.clear()
        return results

    def close(self) -> None:
        self._executor.shutdown(wait=False)


def _torch_modes() -> tuple[bool, bool, torch.dtype]:
    """The settings that torch keeps for each thread."""
    autocast = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")
    return torch.is_grad_enabled(), *autocast


def _set_torch_modes(grad: bool, autocast: bool, dtype: torch.dtype) -> None:
    torch.set_grad_enabled(grad)
    torch.set_autocast_enabled("cpu", autocast)
    torch.set_autocast_dtype("cpu", dtype)
