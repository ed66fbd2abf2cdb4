"""Takes batches to the loader's device, or into pinned memory. Runs in the trainer only."""

from safeloader._device.choice import resolve_device
from safeloader._device.transfer import Transfer, release_unused

__all__ = ["Transfer", "release_unused", "resolve_device"]
