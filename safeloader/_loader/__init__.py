"""The ways in which a program comes to use safeloader's engine.

- `dataloader` has `safeloader.DataLoader`, a subclass of torch's loader.
- `install` makes every loader of torch's own class use the engine. Both rest on `adoption`, which
  decides which loaders to take over, and on `interception`, the only place that patches torch's
  loader.
- `frameworks` has what accelerate and Lightning force on both.
- `context/` has `get_context`, for a loader that keeps an engine of its own.
- `trial_loader` serves the probe of `check_picklable`.

This file imports none of them, because `context` and `interception` must be importable before
torch.
"""

from safeloader._old_names import finder

__getattr__ = finder(__name__)
