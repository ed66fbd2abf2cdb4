"""The loader with which the probe of `check_picklable` reads samples in workers."""

from __future__ import annotations

from typing import Any

from torch.utils.data import DataLoader

from safeloader._engine.arguments import ARGUMENTS
from safeloader._engine.iterator import EpochIterator
from safeloader._engine.loader_state import state_of
from safeloader._engine.options import Options


class TrialLoader(DataLoader[Any]):
    """A loader for use in a `with` block.

    It takes torch's arguments and ours, but not the options of `install`, and no summary counts it.
    """

    def __init__(self, dataset: Any, **arguments: Any) -> None:
        ours = {name: arguments.pop(name) for name in ARGUMENTS if name in arguments}
        super().__init__(dataset, **arguments)
        state_of(self).options = Options(**ours)

    def check_worker_number_rationality(self) -> None:
        """Do nothing. It is by this method of torch's that `install` hears of a new loader."""

    def __iter__(self) -> Any:
        return EpochIterator(self)

    def __enter__(self) -> TrialLoader:
        return self

    def __exit__(self, *exception: object) -> None:
        state_of(self).close()
