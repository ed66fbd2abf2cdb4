"""The name that the payload imports."""

from safeloader._inspect.bytecode import per_code

__all__ = ["per_code"]
