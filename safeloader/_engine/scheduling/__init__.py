"""Decides what workers do, and how many there are. Nothing here does any I/O.

`scheduler` has the commands and all that any scheduler does. `strategies` has its two subclasses,
and `tuner` chooses the number of workers for `num_workers="auto"`.
"""

from safeloader._engine.scheduling import scheduler as commands
from safeloader._engine.scheduling.scheduler import Death, Limits, Lost, Phase, Silence
from safeloader._engine.scheduling.strategies import Balancing, Rotation

__all__ = ["Balancing", "Death", "Limits", "Lost", "Phase", "Rotation", "Silence", "commands"]
