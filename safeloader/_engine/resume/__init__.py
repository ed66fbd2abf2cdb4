"""The place in an epoch: drawing indices, saving the state and resuming from it.

`cursor` draws an epoch's indices so that they can be drawn again, with the help of `samplers`.
`saved_state` records what has been handed out and saves that, and `resumption` checks a saved state
against the loader that is given it.
"""

from safeloader._engine.resume.cursor import SamplerCursor
from safeloader._engine.resume.resumption import Resumption
from safeloader._engine.resume.saved_state import Delivered, Progress, SavedState

__all__ = ["Delivered", "Progress", "Resumption", "SamplerCursor", "SavedState"]
