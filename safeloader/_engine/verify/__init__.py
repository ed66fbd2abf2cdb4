"""`verify=N`. `verifier` compares an epoch's first batches with those of the forks in `reference`.

This package brings in the whole check, so it is imported only for a loader that asks for it.
"""

from safeloader._engine.verify.verifier import Verifier

__all__ = ["Verifier"]
