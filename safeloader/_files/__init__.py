"""Loading that verifies and runs no foreign code, and saving that cannot spoil the old file."""

from safeloader._files.loading import load
from safeloader._files.saving import save

__all__ = ["load", "save"]
