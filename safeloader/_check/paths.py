"""The names that `shipping` imports."""

from safeloader._inspect.paths import Edge, Step, Variable

__all__ = ["Edge", "Step", "Variable"]
