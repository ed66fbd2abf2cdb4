"""The place in an epoch: drawing indices, saving the state and resuming from it.

`cursor` draws an epoch's indices so that they can be drawn again, with the help of `samplers`.
`saved_state` records what has been handed out and saves that, and `resumption` checks a saved state
against the loader that is given it.
"""

from safeloader._engine.resume.cursor import END, Refused, SamplerCursor
from safeloader._engine.resume.resumption import Resumption
from safeloader._engine.resume.saved_state import Delivered, Position, Progress, SavedState

__all__ = [
    "END",
    "Delivered",
    "Position",
    "Progress",
    "Refused",
    "Resumption",
    "SamplerCursor",
    "SavedState",
]
