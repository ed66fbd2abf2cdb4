"""The two functions that a probe gives its worker."""

from __future__ import annotations

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from safeloader._check.batches import can_travel

_SEED = 0


def seed_all() -> None:
    random.seed(_SEED)
    np.random.seed(_SEED)
    torch.default_generator.manual_seed(_SEED)


@dataclass
class Prepare:
    """The `worker_init_fn`: the user's own, and then the seed that the trainer also reads under."""

    own: Callable[[int], object] | None
    seeded: bool

    def __call__(self, worker: int) -> None:
        if self.own is not None:
            self.own(worker)
        if self.seeded:
            seed_all()


@dataclass
class Wrap:
    """The `collate_fn`: it leaves a sample as it is, and tells which worker read it.

    The user's own is called only for a sample that cannot travel, since it may make it fit to.
    """

    own: Any

    def __call__(self, sample: object) -> tuple[int | None, object]:
        info = torch.utils.data.get_worker_info()
        if self.own is not None and not can_travel(sample):
            sample = self.own([sample])
        return info.id if info else None, sample
