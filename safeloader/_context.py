"""The spawn context."""

from __future__ import annotations

import multiprocessing
from multiprocessing.context import SpawnContext


def get_context() -> SpawnContext:
    return multiprocessing.get_context("spawn")
